/* The step, and what follows it: metrics, evaluation and checkpoints. */
#include "trainer/trainer.h"

#include "trainer/snapshot.h"

#include <inttypes.h>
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
  return trainer->progress.step >= trainer->progress.total_steps;
}

bool lk_trainer_is_finished(const lk_trainer *trainer) {
  return reached_end(trainer) || reached_stop(trainer);
}

static bool is_due(int64_t step, int64_t every) {
  return every > 0 && step % every == 0;
}

/* Rank 0 alone has the metrics open, and all must learn if writing them fails. */
static lk_status record(lk_trainer *trainer, lk_status (*write)(lk_run *, const lk_progress *)) {
  lk_activity before = lk_begin_activity(LK_FILING, "a write of the metrics");
  lk_status status = trainer->run.metrics ? write(&trainer->run, &trainer->progress) : LK_OK;
  lk_end_activity(before);
  return lk_world_agree(trainer->engine.world, status);
}

static lk_status sync_metrics(lk_run *run, const lk_progress *progress) {
  return lk_run_sync(run);
}

static lk_status train_batch(lk_trainer *trainer, lk_batch_job *job) {
  lk_progress *progress = &trainer->progress;
  const lk_settings *settings = &trainer->engine.settings;
  if (trainer->step_began == 0) trainer->step_began = lk_seconds();
  lk_world_begin_step(trainer->engine.world, progress->step + 1);
  /* A step that overflows uses up its samples, but the schedule and Adam's count hold still. */
  int64_t updates = progress->step - trainer->scaler.skipped_steps;
  *job = (lk_batch_job){.task = &trainer->training,
                        .index = progress->step,
                        .update = updates + 1,
                        .rate = lk_scheduled_rate(settings, updates, progress->total_steps),
                        .loss_scale = trainer->scaler.scale};
  job->totals[LK_STOP_VOTES] = atomic_load(&trainer->wants_stop);
  job->totals[LK_SAVE_VOTES] = settings->checkpoint_every == LK_UNDECIDED &&
                               lk_seconds() - trainer->saved_at > seconds_between_checkpoints;
  LK_TRY(lk_context(lk_engine_run(&trainer->engine, job), "step %" PRId64, progress->step + 1));

  double loss = job->totals[LK_LOSS_SUM] / LK_MAX(job->totals[LK_TARGET_COUNT], 1);
  if (!isfinite(loss))
    return lk_fail(LK_DIVERGED, "the loss of step %" PRId64 " is %s", progress->step + 1,
                   isnan(loss) ? "NaN" : "infinite");
  bool overflowed = job->totals[LK_OVERFLOWS] > 0;
  LK_TRY(lk_loss_scaler_adapt(&trainer->scaler, overflowed));

  double now = lk_seconds();
  *progress = (lk_progress){
      .step = progress->step + 1,
      .total_steps = progress->total_steps,
      .samples = (int64_t)lk_range_size(lk_batch_at(&trainer->training.sampler, job->index).places),
      .loss = loss,
      .learning_rate = job->rate,
      .step_ms = 1e3 * (now - trainer->step_began),
      .loss_scale = job->loss_scale,
      .skipped = overflowed};
  trainer->step_began = now;
  progress->finished = lk_trainer_is_finished(trainer);
  return record(trainer, lk_run_log_step);
}

static lk_status take_step(lk_trainer *trainer) {
  lk_progress *progress = &trainer->progress;
  const lk_settings *settings = &trainer->engine.settings;
  lk_batch_job job;
  LK_TRY(train_batch(trainer, &job));

  /* Before the checkpoint, so that a resume neither repeats nor misses it. */
  if (trainer->scoring.model &&
      (reached_end(trainer) || is_due(progress->step, settings->eval_every))) {
    LK_TRY(lk_engine_score(&trainer->engine, &trainer->scoring, &progress->evaluation));
    progress->evaluated = true;
    LK_TRY(record(trainer, lk_run_log_evaluation));
  }
  bool stops = job.totals[LK_STOP_VOTES] > 0 && !progress->finished;
  bool saves = stops || reached_stop(trainer) || job.totals[LK_SAVE_VOTES] > 0 ||
               is_due(progress->step, settings->checkpoint_every) ||
               (reached_end(trainer) && settings->checkpoint_every != 0);
  if (saves && trainer->folder.text[0]) {
    LK_TRY(record(trainer, sync_metrics));
    LK_TRY(lk_snapshot_save(&trainer->engine, &trainer->training, &trainer->scaler,
                            trainer->folder.text, progress->step));
    progress->saved = true;
    trainer->saved_step = progress->step;
    trainer->saved_at = lk_seconds();
  }
  if (progress->saved || progress->evaluated) trainer->step_began = lk_seconds();
  return stops ? lk_fail(LK_STOPPED, "stopped on request after step %" PRId64, progress->step)
               : LK_OK;
}

lk_status lk_trainer_step(lk_trainer *trainer) {
  LK_REQUIRE(!trainer->has_failed && !trainer->progress.finished,
             "this trainer has ended, and takes no more steps");
  lk_status status = take_step(trainer);
  trainer->has_failed = status != LK_OK;
  if (status == LK_DIVERGED)
    lk_set_message("%s; lower --lr, use --clip-norm, or look for NaN in the data",
                   lk_error_message());
  if (status != LK_OK && trainer->saved_step)
    lk_set_message("%s. The newest checkpoint is that of step %" PRId64, lk_error_message(),
                   trainer->saved_step);
  return status;
}

lk_status lk_trainer_read(lk_trainer *trainer, const char *name, float *out, size_t count) {
  lk_engine *engine = &trainer->engine;
  int weight = lk_find_weight(engine->model, name);
  LK_REQUIRE(weight >= 0, "the model has no parameter or buffer '%s'", name);
  const lk_shape *shape = &engine->model->weights[weight].shape;
  LK_REQUIRE(count == lk_elements(shape), "'%s' is %s, which is not %zu elements", name,
             LK_SHOW(*shape), count);
  return lk_world_agree(
      engine->world, lk_state_read(&engine->state, weight, LK_MASTER, (lk_range){0, count}, out));
}
