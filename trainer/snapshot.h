/* Moves an engine's state to and from checkpoints, under the model's own names. Collective. */
#ifndef LK_TRAINER_SNAPSHOT_H
#define LK_TRAINER_SNAPSHOT_H

#include "trainer/engine.h"
#include "trainer/loss_scaler.h"

/* Refuses weights that are not finite, so that the checkpoints before stay the newest. */
lk_status lk_snapshot_save(lk_engine *engine, const lk_task *task, const lk_loss_scaler *scaler,
                           const char *folder, int64_t step);

lk_status lk_snapshot_restore(lk_engine *engine, lk_loss_scaler *scaler, const char *folder,
                              int64_t step);

#endif
