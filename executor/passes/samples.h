/* Where a batch's samples are in each value of a specialized graph. */
#ifndef LK_EXECUTOR_PASSES_SAMPLES_H
#define LK_EXECUTOR_PASSES_SAMPLES_H

#include "runtime/graph.h"

typedef enum lk_holding {
  LK_NO_SAMPLES,
  LK_SAMPLES,
  LK_RAGGED_ROWS,
  LK_OFFSETS,
  /* The value combines samples, or ragged rows. To its readers it has no samples. */
  LK_MIXED_SAMPLES,
  LK_MIXED_ROWS,
} lk_holding;

/* Each of `count` samples or ragged rows lies `step` places after the one before, along `axis`. */
typedef struct lk_samples {
  lk_holding holds;
  int axis;
  int64_t step, count;
  /* The ragged input that the rows or offsets line up with, if there is one. */
  const char *sequences;
} lk_samples;

static inline bool lk_has_samples(lk_samples where) {
  return where.holds != LK_NO_SAMPLES && where.holds < LK_MIXED_SAMPLES;
}

/* Follows the samples from axis 0 of the inputs. Gives an entry per value, in the graph's arena, or
 * NULL without memory. One sample can hardly mix, so a model must be checked with more. */
const lk_samples *lk_locate_samples(const lk_graph *graph);

#endif
