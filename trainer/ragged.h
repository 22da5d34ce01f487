/* A task's ragged inputs: their offsets, the room that a batch of them needs, and their feeding. */
#ifndef LK_TRAINER_RAGGED_H
#define LK_TRAINER_RAGGED_H

#include "data/sampler.h"
#include "runtime/tensor.h"

/* How a plan follows the longest sequence in the batch. A later one implies an earlier. */
typedef enum lk_length_need { LK_ANY_LENGTH, LK_ROUNDED_LENGTH, LK_EXACT_LENGTH } lk_length_need;

typedef struct lk_sequence_set {
  const char *name;
  const lk_tensor *offsets;
  int64_t rows, shortest, longest;
  lk_length_need need;
  bool is_one_batch; /* Of many that are fed, which should share plans. */
} lk_sequence_set;

/* Checks the offsets, and fills in the counts. */
lk_status lk_measure_sequences(lk_sequence_set *set);

bool lk_offsets_are_equal(const lk_tensor *a, const lk_tensor *b);

/* The rows of the samples from `begin` up to `end`. With no set, each sample is one row. */
lk_range lk_rows_of_samples(const lk_sequence_set *set, int64_t begin, int64_t end);

/* What a plan is compiled for, per ragged input. */
typedef struct lk_extent {
  int64_t rows, longest;
} lk_extent;

/* Of the samples at some places: their rows in all, and the most in one. */
lk_extent lk_extent_at(const lk_sequence_set *set, const lk_sampler *sampler, lk_batch samples);

/* Rounds up what `samples` sequences of each of `count` sets need. The rows of all sets grow in
 * step, by a factor of 2^(1/4) from a little above their mean, so that few plans serve all batches.
 */
void lk_round_extents(const lk_sequence_set *sets, int count, int64_t samples, lk_extent *extents);

void lk_gather_offsets(const lk_sequence_set *set, const int64_t *samples, const lk_tensor *out);

/* Copies the rows of `count` samples, and returns how many. The spare rows of `out` repeat the
 * last, so a model stays as finite on them as on the data. */
size_t lk_gather_rows(const lk_sequence_set *set, const lk_tensor *array, const int64_t *samples,
                      int64_t count, const lk_tensor *out);

#endif
