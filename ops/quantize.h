/* The numbers behind the quantizers, which training and export must agree on. */
#ifndef LK_OPS_QUANTIZE_H
#define LK_OPS_QUANTIZE_H

#include "runtime/op_def.h"

/* An activation's range. Its limit is the quotient of two moving sums: of each step's largest
 * magnitude, and of 1. The peak is the largest in the parts of this step so far. */
enum { LK_RANGE_SUM, LK_RANGE_STEPS, LK_RANGE_PEAK, LK_RANGE_SIZE };
#define LK_RANGE_DECAY 0.9
/* `--quantize` names a range by adding this to the name of the weight that it meets. */
#define LK_RANGE_SUFFIX ".input_range"

/* The largest whole number that a value becomes: 127 for 8 bits. */
static inline double lk_quantized_levels(int bits) {
  return (double)((1 << (bits - 1)) - 1);
}

/* Refuses a limit that is negative or not finite. */
lk_status lk_range_limit(const lk_tensor *range, float *out);

#endif
