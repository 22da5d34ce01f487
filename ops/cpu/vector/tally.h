/* Batch norm's moments, taken by the kernel that makes its input, a few rows after it stores them.
 * Each part adds up its own in float64: a sum per channel, and then a sum of squares. */
#ifndef LK_OPS_CPU_VECTOR_TALLY_H
#define LK_OPS_CPU_VECTOR_TALLY_H

#include "ops/cpu/vector/vector.h"

enum { LK_MOMENTS_OPERAND = 5 };

/* So many pixels repay the conversion to float64, and add up well in fp32. */
enum { LK_TALLY_PIXELS = 96 };

#define lk_prepare_tally LK_OF_BUILD(lk_prepare_tally)
#define lk_start_tally LK_OF_BUILD(lk_start_tally)
#define lk_tally LK_OF_BUILD(lk_tally)

/* For a node with moments, adds the totals to the workspace and sets `finish`. Call it last. */
void lk_prepare_tally(const lk_cpu_request *request, lk_cpu_kernel *cpu);

/* This part's totals, zeroed; NULL for a node without moments. */
double *lk_start_tally(const lk_cpu_call *call);

/* Adds `width` of the `channels` of pixels that follow each other. `totals` and `corner` are both
 * at the first of those channels. */
void lk_tally(double *totals, lk_floats corner, size_t channels, size_t pixels, size_t width);

#endif
