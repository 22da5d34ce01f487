#ifndef LK_TRAINER_TRAINER_H
#define LK_TRAINER_TRAINER_H

#include "trainer/engine.h"
#include "trainer/feeder.h"
#include "trainer/loss_scaler.h"
#include "trainer/saver.h"

#include <stdatomic.h>

struct lk_trainer {
  lk_engine engine;
  lk_task training, scoring; /* `scoring` has no model if there is nothing to evaluate on. */
  lk_task trial; /* With --keep 1, it scores the weights before they displace the older ones. */
  lk_data *own_data, *own_eval_data;
  lk_feeder feeder;
  lk_fetches fetches;
  bool has_folder;
  lk_run run; /* Open on rank 0 alone. */
  lk_saver saver;

  lk_progress progress;
  lk_loss_scaler scaler;
  int64_t first_step; /* The steps done before this launch. */
  double step_began, saved_at;
  atomic_bool wants_stop;
  bool has_failed, owes_evaluation;
  lk_text description;
};

/* Collective, from timings.c. Writes the trace once its steps are done, and the profile when the
 * launch `ends`. */
lk_status lk_write_timings(lk_trainer *trainer, bool ends);

/* Whether an evaluation follows `progress.step`. */
bool lk_trainer_evaluates(const lk_trainer *trainer);

/* Whether `progress.step` is the last of the run, or of this launch, and nothing is owed. */
bool lk_trainer_is_finished(const lk_trainer *trainer);

#endif
