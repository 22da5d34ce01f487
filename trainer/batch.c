/* One batch on one replica: its share of each part, the plan for that, and the plan's inputs. */
#include "trainer/engine.h"

#include "ops/ops.h"
#include "runtime/random.h"

#include <math.h>
#include <string.h>

typedef struct share {
  lk_batch samples;
  lk_duty duty;
} share;

static lk_update_rule rule_of(const lk_settings *settings) {
  return (lk_update_rule){.weight_decay = settings->weight_decay,
                          .momentum = settings->momentum,
                          .beta1 = settings->betas[0],
                          .beta2 = settings->betas[1],
                          .epsilon = settings->eps,
                          .clip_norm = settings->clip_norm,
                          .is_adam = settings->optimizer != LK_SGD,
                          .nesterov = settings->nesterov,
                          .decoupled_decay = settings->optimizer == LK_ADAMW,
                          .skips_overflow = settings->precision == LK_PRECISION_FP16};
}

static int parts_of(const lk_task *task, lk_batch batch) {
  return (int)LK_MIN((size_t)task->parts, lk_range_size(batch.places));
}

static share share_of(lk_engine *engine, int replica, const lk_task *task, lk_batch batch,
                      int part) {
  const lk_comm *comm = lk_team_target(engine->team, replica)->comm;
  int parts = parts_of(task, batch);
  lk_batch samples = lk_batch_part(lk_batch_part(batch, part, parts), comm->rank, comm->size);
  return (share){samples,
                 {.layout = &engine->layouts[replica],
                  .comm = comm,
                  .rule = rule_of(&engine->settings),
                  .rows = (int64_t)lk_range_size(samples.places),
                  .accumulates = part > 0,
                  .updates = task->mode == LK_TRAINING && part == parts - 1,
                  .local_norms = engine->settings.no_sync_bn}};
}

static struct lk_cached_plan *find_plan(lk_replica *own, const lk_task *task, const lk_duty *duty) {
  for (int i = 0; i < own->plan_count; i++) {
    struct lk_cached_plan *cached = &own->plans[i];
    if (cached->task == task && cached->duty.rows == duty->rows &&
        cached->duty.accumulates == duty->accumulates && cached->duty.updates == duty->updates)
      return cached;
  }
  return NULL;
}

static lk_status add_plan(lk_replica *own, lk_target *target, const lk_task *task,
                          const lk_duty *duty, lk_plan **out) {
  if (own->plan_count == LK_MAX_PLANS)
    return lk_fail(LK_FAILED, "a replica needs more than %d plans", LK_MAX_PLANS);
  lk_arena scratch = {0};
  lk_graph *step = NULL;
  lk_status status =
      lk_build_step(task, duty->rows ? duty->rows : lk_probe_rows(task), &scratch, &step);
  if (status == LK_OK) status = lk_compile(step, duty, target, out);
  lk_arena_free(&scratch);
  LK_TRY(status);
  own->plans[own->plan_count++] =
      (struct lk_cached_plan){.task = task, .duty = *duty, .plan = *out};
  own->workspace_bytes = LK_MAX(own->workspace_bytes, (*out)->workspace_bytes);
  own->most_rows = LK_MAX(own->most_rows, (size_t)duty->rows);
  return LK_OK;
}

lk_status lk_prepare_batch(lk_engine *engine, int replica, const lk_task *task, int64_t index) {
  lk_replica *own = &engine->replicas[replica];
  lk_batch batch = lk_batch_at(&task->sampler, index);
  for (int part = 0; part < parts_of(task, batch); part++) {
    share next = share_of(engine, replica, task, batch, part);
    const struct lk_cached_plan *cached = find_plan(own, task, &next.duty);
    lk_plan *plan = cached ? cached->plan : NULL;
    if (!plan)
      LK_TRY(add_plan(own, lk_team_target(engine->team, replica), task, &next.duty, &plan));
    own->collectives = lk_random(own->collectives, plan->collectives);
  }
  return LK_OK;
}

typedef struct running {
  lk_engine *engine;
  const lk_batch_job *job;
  lk_batch batch;
  double totals[LK_TOTAL_COUNT];
} running;

/* The loss's terms in the whole batch: needed before the first part, since it scales gradients. */
static lk_status count_targets(const running *self, int replica, double *out) {
  const lk_task *task = self->job->task;
  *out = (double)(lk_range_size(self->batch.places) * task->targets);
  if (!task->ignores_labels) return LK_OK;
  int64_t *samples = self->engine->replicas[replica].samples;
  double count = 0;
  for (int part = 0; part < parts_of(task, self->batch); part++) {
    share own = share_of(self->engine, replica, task, self->batch, part);
    lk_list_samples(&task->sampler, own.samples, samples);
    for (int64_t row = 0; row < own.duty.rows; row++)
      for (size_t i = 0; i < task->targets; i++)
        count += lk_get_integer(task->labels, (size_t)samples[row] * task->targets + i) !=
                 LK_IGNORED_LABEL;
  }
  lk_comm *comm = lk_team_target(self->engine->team, replica)->comm;
  return comm->sum_on_host(comm, &count, out, 1);
}

static lk_status feed_array(lk_plan *plan, const char *name, const lk_tensor *array,
                            const int64_t *samples) {
  const lk_tensor *input = lk_plan_feed(plan, name);
  if (input) lk_gather_samples(array, samples, input);
  return lk_plan_send(plan, name);
}

static lk_status feed_samples(lk_replica *own, struct lk_cached_plan *cached, lk_batch samples) {
  const lk_task *task = cached->task;
  if (cached->is_stocked && cached->stock.epoch == samples.epoch &&
      cached->stock.places.begin == samples.places.begin)
    return LK_OK;
  cached->is_stocked = true;
  cached->stock = samples;
  lk_list_samples(&task->sampler, samples, own->samples);
  for (int i = 0; i < task->input_count; i++)
    LK_TRY(feed_array(cached->plan, task->inputs[i].name, task->inputs[i].array, own->samples));
  return feed_array(cached->plan, LK_LABEL_INPUT, task->labels, own->samples);
}

static lk_status feed_values(lk_plan *plan, const char *name, const void *values) {
  const lk_tensor *input = lk_plan_feed(plan, name);
  if (input) memcpy(input->data, values, lk_type_bytes(&input->type));
  return lk_plan_send(plan, name);
}

static lk_status feed_scalars(const running *self, lk_plan *plan, lk_batch samples,
                              double targets) {
  const lk_batch_job *job = self->job;
  uint64_t key =
      lk_random(lk_random(job->task->sampler.seed, LK_STREAM_DROPOUT), (uint64_t)job->index);
  uint64_t random[] = {key, samples.places.begin - self->batch.places.begin};
  float seed = targets > 0 ? (float)(job->loss_scale / targets) : 0;
  double factors[LK_FACTOR_COUNT] = {[LK_FACTOR_RATE] = job->rate,
                                     [LK_FACTOR_STEP] = (double)job->update,
                                     [LK_FACTOR_LOSS_SCALE] = job->loss_scale};
  LK_TRY(feed_values(plan, LK_RANDOM_INPUT, random));
  LK_TRY(feed_values(plan, LK_LOSS_SCALE_INPUT, &seed));
  return feed_values(plan, LK_FACTORS_INPUT, factors);
}

/* Gathers and sends the samples that follow `part`, while the device is busy with that. */
static lk_status feed_ahead(const running *self, int replica, int part) {
  const lk_task *task = self->job->task;
  bool is_last = part + 1 == parts_of(task, self->batch);
  lk_batch batch = is_last ? lk_batch_at(&task->sampler, self->job->index + 1) : self->batch;
  /* Scoring starts from its first batch each time. */
  if (task->mode != LK_TRAINING && batch.epoch > 0) return LK_OK;
  share next = share_of(self->engine, replica, task, batch, is_last ? 0 : part + 1);
  lk_replica *own = &self->engine->replicas[replica];
  struct lk_cached_plan *cached = find_plan(own, task, &next.duty);
  return cached ? feed_samples(own, cached, next.samples) : LK_OK;
}

static double fetched_sum(const lk_plan *plan, const char *name) {
  const lk_tensor *result = lk_plan_fetch(plan, name);
  double sum = 0;
  for (size_t i = 0; result && i < lk_size(result); i++)
    sum += lk_get(result, i);
  return sum;
}

static lk_status run_part(const running *self, int replica, int part, double targets,
                          double *totals) {
  const lk_batch_job *job = self->job;
  lk_replica *own = &self->engine->replicas[replica];
  share next = share_of(self->engine, replica, job->task, self->batch, part);
  struct lk_cached_plan *cached = find_plan(own, job->task, &next.duty);
  if (!cached) return lk_fail(LK_FAILED, "no plan was prepared for this batch");
  lk_plan *plan = cached->plan;
  LK_TRY(feed_samples(own, cached, next.samples));
  LK_TRY(feed_scalars(self, plan, next.samples, targets));
  LK_TRY(lk_plan_start(plan, own->regions));
  cached->is_stocked = false;
  if (!plan->target->device.is_host) LK_TRY(feed_ahead(self, replica, part));
  LK_TRY(lk_plan_finish(plan));

  totals[LK_LOSS_SUM] += fetched_sum(plan, LK_LOSS_RESULT);
  totals[LK_HIT_COUNT] += fetched_sum(plan, LK_HITS_RESULT);
  totals[LK_OVERFLOWS] += !isfinite(fetched_sum(plan, LK_SQUARES_RESULT));
  if (job->take_results && next.duty.rows)
    job->take_results(job->context, plan, next.samples.places);
  return LK_OK;
}

static lk_status run_replica(void *context, int replica) {
  running *self = context;
  double targets = 0;
  LK_TRY(count_targets(self, replica, &targets));
  double totals[LK_TOTAL_COUNT];
  memcpy(totals, self->job->totals, sizeof totals);
  for (int part = 0; part < parts_of(self->job->task, self->batch); part++)
    LK_TRY(run_part(self, replica, part, targets, totals));
  lk_comm *comm = lk_team_target(self->engine->team, replica)->comm;
  LK_TRY(comm->sum_on_host(comm, totals, totals, LK_TOTAL_COUNT));
  totals[LK_TARGET_COUNT] = targets;
  if (replica == 0) memcpy(self->totals, totals, sizeof totals);
  return LK_OK;
}

lk_status lk_engine_run(lk_engine *engine, lk_batch_job *job) {
  running self = {
      .engine = engine, .job = job, .batch = lk_batch_at(&job->task->sampler, job->index)};
  lk_status status = lk_team_run(engine->team, run_replica, &self);
  memcpy(job->totals, self.totals, sizeof self.totals);
  return status;
}

lk_status lk_engine_score(lk_engine *engine, const lk_task *task, const atomic_bool *wants_stop,
                          lk_evaluation *out) {
  double totals[LK_TOTAL_COUNT] = {0};
  for (int64_t index = 0; index < lk_steps_per_epoch(&task->sampler); index++) {
    lk_batch_job job = {.task = task, .index = index};
    job.totals[LK_STOP_VOTES] = wants_stop && atomic_load(wants_stop);
    LK_TRY(lk_engine_run(engine, &job));
    if (job.totals[LK_STOP_VOTES] > 0) return lk_fail(LK_STOPPED, "stopped on request");
    for (int i = 0; i < LK_TOTAL_COUNT; i++)
      totals[i] += job.totals[i];
  }
  double targets = LK_MAX(totals[LK_TARGET_COUNT], 1);
  *out = (lk_evaluation){.samples = task->sampler.samples,
                         .loss = totals[LK_LOSS_SUM] / targets,
                         .has_accuracy = engine->settings.loss == LK_CROSS_ENTROPY,
                         .accuracy = totals[LK_HIT_COUNT] / targets};
  return LK_OK;
}
