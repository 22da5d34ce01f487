#ifndef LK_TRAINER_TRAINER_H
#define LK_TRAINER_TRAINER_H

#include "trainer/engine.h"
#include "trainer/loss_scaler.h"
#include "trainer/run_folder.h"

#include <stdatomic.h>

struct lk_trainer {
  lk_engine engine;
  lk_task training, scoring; /* `scoring` has no model if there is nothing to evaluate on. */
  lk_data *own_data, *own_eval_data;
  lk_path folder; /* Empty if nothing is written. */
  lk_run run;     /* Open on rank 0 alone. */

  lk_progress progress;
  lk_loss_scaler scaler;
  int64_t saved_step;
  double step_began, saved_at;
  atomic_bool wants_stop;
  bool has_failed;
  lk_text description;
};

/* Whether `progress.step` is the last of the run, or of this launch. */
bool lk_trainer_is_finished(const lk_trainer *trainer);

#endif
