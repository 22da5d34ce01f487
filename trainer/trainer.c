/* The step, and what follows it: metrics, evaluation and checkpoints. */
#include "trainer/trainer.h"

#include <inttypes.h>
#include <lockstep/feeding.h>
#include <math.h>

static const double seconds_between_checkpoints = 300;

const lk_progress *lk_trainer_progress(const lk_trainer *trainer) {
  return &trainer->progress;
}

const char *lk_trainer_describe(const lk_trainer *trainer) {
  return trainer->description.text;
}

void lk_trainer_request_stop(lk_trainer *trainer) {
  atomic_store(&trainer->wants_stop, true);
}

static bool reached_stop(const lk_trainer *trainer) {
  int64_t stop_after = trainer->engine.settings.stop_after;
  return stop_after && trainer->progress.step >= stop_after;
}

static bool reached_end(const lk_trainer *trainer) {
  return trainer->progress.total_steps && trainer->progress.step >= trainer->progress.total_steps;
}

bool lk_trainer_is_finished(const lk_trainer *trainer) {
  return (reached_end(trainer) || reached_stop(trainer)) && !trainer->owes_evaluation;
}

static bool is_due(int64_t step, int64_t every) {
  return every > 0 && step % every == 0;
}

bool lk_trainer_evaluates(const lk_trainer *trainer) {
  return trainer->scoring.model &&
         (reached_end(trainer) ||
          is_due(trainer->progress.step, trainer->engine.settings.eval_every));
}

/* Rank 0 alone has the metrics open, and all must learn if writing them fails. */
static lk_status record(lk_trainer *trainer, lk_status (*write)(lk_run *, const lk_progress *)) {
  lk_activity before = lk_begin_activity(LK_FILING, "a write of the metrics");
  lk_status status = trainer->run.metrics ? write(&trainer->run, &trainer->progress) : LK_OK;
  lk_end_activity(before);
  return lk_world_agree(trainer->engine.world, status);
}

static lk_status train_batch(lk_trainer *trainer, const lk_task *task, lk_batch_job *job) {
  lk_progress *progress = &trainer->progress;
  const lk_settings *settings = &trainer->engine.settings;
  if (trainer->step_began == 0) trainer->step_began = lk_seconds();
  lk_world_begin_step(trainer->engine.world, progress->step + 1);
  /* A step that overflows uses up its samples, but the schedule and Adam's count hold still. */
  int64_t updates = progress->step - trainer->scaler.skipped_steps;
  *job = (lk_batch_job){.task = task,
                        .take_results = trainer->fetches.count ? lk_fetches_take : NULL,
                        .context = &trainer->fetches,
                        .index = progress->step,
                        .update = updates + 1,
                        .rate = lk_scheduled_rate(settings, updates, progress->total_steps),
                        .loss_scale = trainer->scaler.scale,
                        .timing =
                            lk_timing_of(progress->step - trainer->first_step, settings->trace[0])};
  job->totals[LK_STOP_VOTES] = atomic_load(&trainer->wants_stop);
  job->totals[LK_SAVE_VOTES] = settings->checkpoint_every == LK_UNDECIDED &&
                               lk_seconds() - trainer->saved_at > seconds_between_checkpoints;
  job->totals[LK_SAVED_VOTES] = lk_saver_is_done(&trainer->saver);
  lk_fetches_reset(&trainer->fetches);
  LK_TRY(lk_context(lk_engine_run(&trainer->engine, job), "step %" PRId64, progress->step + 1));
  const lk_feeder *feeder = &trainer->feeder;
  lk_fetched_step done = {trainer->engine.world, task, lk_batch_at(&task->sampler, job->index),
                          feeder->is_joined ? &feeder->own_places : NULL, job->loss_scale};
  LK_TRY(lk_fetches_join(&trainer->fetches, &done));

  double loss = job->totals[LK_LOSS_SUM] / LK_MAX(job->totals[LK_TARGET_COUNT], 1);
  if (!isfinite(loss))
    return lk_fail(LK_DIVERGED, "the loss of step %" PRId64 " is %s", progress->step + 1,
                   isnan(loss) ? "NaN" : "infinite");
  bool overflowed = job->totals[LK_OVERFLOWS] > 0;
  LK_TRY(lk_loss_scaler_adapt(&trainer->scaler, overflowed));

  double now = lk_seconds();
  *progress = (lk_progress){.step = progress->step + 1,
                            .total_steps = progress->total_steps,
                            .saved_step = progress->saved_step,
                            .samples = (int64_t)lk_range_size(done.batch.places),
                            .loss = loss,
                            .learning_rate = job->rate,
                            .step_ms = 1e3 * (now - trainer->step_began),
                            .loss_scale = job->loss_scale,
                            .skipped = overflowed};
  trainer->step_began = now;
  trainer->owes_evaluation = lk_trainer_evaluates(trainer);
  return record(trainer, lk_run_log_step);
}

/* A stop does not wait for it, and leaves it owed. Its time counts for no step. */
static lk_status evaluate(lk_trainer *trainer, bool *stops) {
  double began = lk_seconds();
  lk_status status = lk_engine_score(&trainer->engine, &trainer->scoring, &trainer->wants_stop,
                                     &trainer->progress.evaluation);
  *stops = status == LK_STOPPED;
  if (status != LK_OK) return *stops ? LK_OK : status;
  if (trainer->step_began != 0) trainer->step_began += lk_seconds() - began;
  trainer->owes_evaluation = false;
  trainer->progress.evaluated = true;
  return record(trainer, lk_run_log_evaluation);
}

/* Finite weights can still overflow. With more than one checkpoint kept, the one before has been
 * trained on from, and so is good. The only one must show that on a batch. */
static lk_status try_weights(lk_trainer *trainer, bool *are_good) {
  lk_batch_job job = {.task = &trainer->trial};
  if (trainer->trial.model) LK_TRY(lk_engine_run(&trainer->engine, &job));
  *are_good = isfinite(job.totals[LK_LOSS_SUM]);
  if (!*are_good)
    lk_notice("the weights after step %" PRId64
              " give a loss that is not finite, so the checkpoints before it are kept",
              trainer->progress.step);
  return LK_OK;
}

static lk_status save(lk_trainer *trainer, bool in_background) {
  lk_save request = {.step = trainer->progress.step, .in_background = in_background};
  LK_TRY(try_weights(trainer, &request.displaces_older));
  lk_batch next = {0};
  if (!trainer->training.is_fed) next = lk_batch_at(&trainer->training.sampler, request.step);
  json_t *scaler = lk_loss_scaler_to_json(&trainer->scaler);
  if (scaler || !trainer->scaler.is_on)
    request.state =
        json_pack("{s:I, s:I, s:o, s:o*}", "epoch", (json_int_t)next.epoch, "place",
                  (json_int_t)next.places.begin, "settings",
                  lk_settings_to_json(&trainer->engine.settings), "loss_scaler", scaler);
  LK_TRY(lk_saver_start(&trainer->saver, request));
  trainer->saved_at = lk_seconds();
  return LK_OK;
}

static lk_status tend_checkpoints(lk_trainer *trainer, const lk_batch_job *job, bool stops) {
  lk_progress *progress = &trainer->progress;
  int64_t every = trainer->engine.settings.checkpoint_every;
  bool saves = stops || reached_stop(trainer) || job->totals[LK_SAVE_VOTES] > 0 ||
               is_due(progress->step, every) || (reached_end(trainer) && every != 0);
  saves &= trainer->has_folder && progress->step > trainer->saver.saved_step;
  bool is_last = stops || progress->finished;
  if (!saves && !is_last && job->totals[LK_SAVED_VOTES] == 0) return LK_OK;
  double began = lk_seconds();
  LK_TRY(saves ? save(trainer, !is_last) : lk_saver_finish(&trainer->saver));
  if (saves) progress->save_ms = 1e3 * (lk_seconds() - began);
  return LK_OK;
}

static lk_status take_step(lk_trainer *trainer, const lk_task *task) {
  lk_progress *progress = &trainer->progress;
  lk_batch_job job = {0};
  bool stops = false;
  /* A batch that is fed must not go unused. */
  if (task->is_fed && trainer->owes_evaluation) LK_TRY(evaluate(trainer, &stops));
  bool trains = !trainer->owes_evaluation && !lk_trainer_is_finished(trainer);
  if (trains) LK_TRY(train_batch(trainer, task, &job));
  stops |= job.totals[LK_STOP_VOTES] > 0;
  if (trainer->owes_evaluation && !stops) LK_TRY(evaluate(trainer, &stops));
  progress->finished = lk_trainer_is_finished(trainer);
  stops &= !progress->finished;
  LK_TRY(tend_checkpoints(trainer, &job, stops));
  LK_TRY(lk_write_timings(trainer, stops || progress->finished));
  return stops ? lk_fail(LK_STOPPED, "stopped on request after step %" PRId64, progress->step)
               : LK_OK;
}

/* Lets a checkpoint that is under way finish, so that the message can name the newest. */
static void explain_end(lk_trainer *trainer, lk_status status) {
  char message[LK_MESSAGE_BYTES];
  snprintf(message, sizeof message, "%s%s", lk_error_message(),
           status == LK_DIVERGED ? "; lower --lr, use --clip-norm, or look for NaN in the data"
                                 : "");
  lk_status saved = lk_saver_finish(&trainer->saver);
  if (saved == LK_IO) lk_notice("%s", lk_error_message());
  lk_set_message("%s", message);
  if (trainer->saver.saved_step)
    lk_set_message("%s. The newest checkpoint is that of step %" PRId64, message,
                   trainer->saver.saved_step);
}

static lk_status conclude(lk_trainer *trainer, lk_status status) {
  lk_progress *progress = &trainer->progress;
  trainer->has_failed = status != LK_OK;
  if (status != LK_OK) explain_end(trainer, status);
  progress->saved = trainer->saver.saved_step != progress->saved_step;
  progress->saved_step = trainer->saver.saved_step;
  return status;
}

static lk_status require_going(const lk_trainer *trainer) {
  LK_REQUIRE(!trainer->has_failed && !trainer->progress.finished,
             "this trainer has ended, and takes no more steps");
  return LK_OK;
}

lk_status lk_trainer_step(lk_trainer *trainer) {
  LK_TRY(require_going(trainer));
  LK_REQUIRE(!trainer->training.is_fed, "this trainer takes its batches from lk_trainer_feed()");
  return conclude(trainer, take_step(trainer, &trainer->training));
}

lk_status lk_trainer_feed(lk_trainer *trainer, const lk_data *batch) {
  LK_TRY(require_going(trainer));
  LK_REQUIRE(trainer->training.is_fed,
             "this trainer draws its own batches: set the job's `feeding`");
  const lk_task *task = NULL;
  lk_status status = lk_feeder_take(&trainer->feeder, &trainer->engine, batch, &task);
  if (status == LK_INVALID || status == LK_UNSUPPORTED) return status;
  return conclude(trainer, status == LK_OK ? take_step(trainer, task) : status);
}

lk_status lk_trainer_run(lk_trainer *trainer, lk_step_callback *callback, void *context) {
  while (!trainer->progress.finished) {
    LK_TRY(lk_trainer_step(trainer));
    if (callback) callback(trainer, &trainer->progress, context);
  }
  return LK_OK;
}

lk_status lk_trainer_save(lk_trainer *trainer) {
  LK_REQUIRE(trainer->has_folder, "this job has no run folder to save in");
  if (trainer->progress.step == trainer->saver.saved_step) return LK_OK;
  LK_REQUIRE(!trainer->has_failed, "this trainer has failed, so its state is not fit to be saved");
  lk_status status = lk_saver_finish(&trainer->saver);
  if (status == LK_OK && trainer->progress.step > trainer->saver.saved_step)
    status = save(trainer, false);
  return conclude(trainer, status);
}
