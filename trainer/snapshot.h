/* Moves an engine's state to and from checkpoints, under the model's own names. Only rank 0 touches
 * the files. */
#ifndef LK_TRAINER_SNAPSHOT_H
#define LK_TRAINER_SNAPSHOT_H

#include "checkpoint/checkpoint.h"
#include "executor/shards.h"
#include "trainer/engine.h"
#include "trainer/run_folder.h"

/* The tensors of a checkpoint's files. */
typedef struct lk_snapshot {
  const lk_engine *engine;
  struct lk_listing {
    int count;
    struct lk_named_shape *tensors;
    struct lk_origin {
      int weight;
      lk_region region;
    } *origins;
  } files[LK_CHECKPOINT_FILES];
} lk_snapshot;

/* Lists them in the engine's arena. */
lk_status lk_snapshot_init(lk_snapshot *snapshot, lk_engine *engine);

/* Every rank calls it, and learns only of its own failure. Rank 0 commits the checkpoint once it
 * has every shard, and the metrics so far are on the disk. It refuses weights that are not finite,
 * so that those before stay the newest. With a `copy`, this reads that and not the state, and is
 * for a background thread. */
lk_status lk_snapshot_write(const lk_snapshot *snapshot, const lk_shard_copy *copy, lk_run *run,
                            int64_t step, json_t *state);

/* Collective. `checkpoint` is open on rank 0. */
lk_status lk_snapshot_restore(const lk_snapshot *snapshot, const lk_checkpoint *checkpoint);

#endif
