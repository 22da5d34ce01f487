/* A global batch that the processes hold in shares, one after another in rank order. */
#ifndef LK_TRAINER_SHARES_H
#define LK_TRAINER_SHARES_H

#include "collectives/world.h"
#include "data/data.h"

/* Equal for batches that differ only in their values, dtypes and counts of samples or ragged rows.
 */
uint64_t lk_hash_batch_shapes(const lk_data *batch);

/* Fails unless the batch is made of arrays with an axis 0. */
lk_status lk_check_fed_arrays(const lk_data *batch);

/* A copy in `arena`, as are its arrays. */
lk_status lk_copy_batch(const lk_data *batch, lk_arena *arena, lk_data *out);

/* The rest is collective. */

/* The global batch's samples if the shares are dense and just those that each process's `replicas`
 * would be dealt, so that nothing has to travel. Otherwise 0. */
lk_status lk_count_even_shares(lk_world *world, const lk_data *share, int replicas, lk_arena *arena,
                               int64_t *out);

/* Gives every process the global batch, in `arena`. */
lk_status lk_join_shares(lk_world *world, const lk_data *share, lk_arena *arena, lk_data *out);

#endif
