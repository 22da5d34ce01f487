/* The global sample order: a function of seed and epoch, with no state and no table. */
#ifndef LK_DATA_SAMPLER_H
#define LK_DATA_SAMPLER_H

#include "runtime/base.h"

typedef struct lk_sampler {
  int64_t samples, batch;
  uint64_t seed;
  bool shuffles;
  int64_t first_held; /* Without shuffling: the place of the arrays' first sample. */
} lk_sampler;

/* A run of places in one epoch's order. */
typedef struct lk_batch {
  int64_t epoch;
  lk_range places;
} lk_batch;

/* The last batch of an epoch may be short. */
int64_t lk_steps_per_epoch(const lk_sampler *sampler);

/* Batch number `index`, counted from 0 through all epochs. */
lk_batch lk_batch_at(const lk_sampler *sampler, int64_t index);

/* Part `part` of `parts` even ones; it may be empty. */
lk_batch lk_batch_part(lk_batch batch, int part, int parts);

/* Writes the number of each sample in the batch. */
void lk_list_samples(const lk_sampler *sampler, lk_batch batch, int64_t *out);

#endif
