/* Getting the state out of the replicas. Each speaks for 1/N of it, whatever the strategy: its
 * shard of every bucket, and of the weights that are not trained. */
#ifndef LK_EXECUTOR_SHARDS_H
#define LK_EXECUTOR_SHARDS_H

#include "executor/state.h"

/* The shards of this process's replicas, in host memory. A zeroed one is empty. */
typedef struct lk_shard_copy {
  const lk_state *state;
  size_t *starts; /* In floats, per bucket; then of the untrained weights. */
  float **memory; /* Per replica. */
} lk_shard_copy;

/* The size of one replica's copy, in a job of `replicas`. */
size_t lk_shard_copy_bytes(const lk_state_layout *layout, int replicas);

/* Release it even if reserving fails. */
lk_status lk_shard_copy_reserve(lk_shard_copy *copy, const lk_state *state);
void lk_shard_copy_release(lk_shard_copy *copy);

/* The rest is collective, and takes regions as state.h describes. */

lk_status lk_shard_copy_take(lk_shard_copy *copy);

/* Rank 0 gets the elements in `range`; elsewhere `out` is not used. No step may be running. After
 * a failure the ranks are out of step, and the world is broken. */
lk_status lk_state_read(const lk_state *state, int weight, lk_region region, lk_range range,
                        float *out);

/* The same from the copy, for a background thread while steps run. */
lk_status lk_shard_copy_read(const lk_shard_copy *copy, int weight, lk_region region,
                             lk_range range, float *out);

/* Compares a hash of all that several replicas hold, and names one that differs from most. */
lk_status lk_state_compare_replicas(const lk_state *state);

#endif
