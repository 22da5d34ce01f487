/* One batch on one replica: its share of each part, the plan for that, and the plan's inputs. */
#include "trainer/engine.h"

#include "ops/ops.h"
#include "runtime/random.h"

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
                          .decoupled_decay = settings->optimizer == LK_ADAMW};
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
                 {.layout = &engine->layout,
                  .comm = comm,
                  .rule = rule_of(&engine->settings),
                  .rows = (int64_t)lk_range_size(samples.places),
                  .accumulates = part > 0,
                  .updates = task->mode == LK_TRAINING && part == parts - 1,
                  .local_norms = engine->settings.no_sync_bn}};
}

static lk_plan *find_plan(const lk_replica *own, const lk_task *task, const lk_duty *duty) {
  for (int i = 0; i < own->plan_count; i++) {
    const struct lk_cached_plan *cached = &own->plans[i];
    if (cached->task == task && cached->duty.rows == duty->rows &&
        cached->duty.accumulates == duty->accumulates && cached->duty.updates == duty->updates)
      return cached->plan;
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
  own->plans[own->plan_count++] = (struct lk_cached_plan){task, *duty, *out};
  own->workspace_bytes = LK_MAX(own->workspace_bytes, (*out)->workspace_bytes);
  own->most_rows = LK_MAX(own->most_rows, (size_t)duty->rows);
  return LK_OK;
}

lk_status lk_prepare_batch(lk_engine *engine, int replica, const lk_task *task, int64_t index) {
  lk_replica *own = &engine->replicas[replica];
  lk_batch batch = lk_batch_at(&task->sampler, index);
  for (int part = 0; part < parts_of(task, batch); part++) {
    share next = share_of(engine, replica, task, batch, part);
    lk_plan *plan = find_plan(own, task, &next.duty);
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
  return comm->all_reduce(comm, &count, out, 1);
}

static void feed_samples(const lk_plan *plan, const char *name, const lk_tensor *array,
                         const int64_t *samples) {
  const lk_tensor *input = lk_plan_feed(plan, name);
  if (input) lk_gather_samples(array, samples, input);
}

static void feed_values(const lk_plan *plan, const char *name, const void *values) {
  const lk_tensor *input = lk_plan_feed(plan, name);
  if (input) memcpy(input->data, values, lk_type_bytes(&input->type));
}

static void feed(const running *self, const lk_plan *plan, const share *own, int64_t *samples,
                 double targets) {
  const lk_batch_job *job = self->job;
  const lk_task *task = job->task;
  lk_list_samples(&task->sampler, own->samples, samples);
  for (int i = 0; i < task->input_count; i++)
    feed_samples(plan, task->inputs[i].name, task->inputs[i].array, samples);
  feed_samples(plan, LK_LABEL_INPUT, task->labels, samples);

  uint64_t key = lk_random(lk_random(task->sampler.seed, LK_STREAM_DROPOUT), (uint64_t)job->index);
  feed_values(plan, LK_RANDOM_INPUT,
              (uint64_t[]){key, own->samples.places.begin - self->batch.places.begin});
  feed_values(plan, LK_LOSS_SCALE_INPUT, (float[]){targets > 0 ? (float)(1 / targets) : 0});
  feed_values(plan, LK_FACTORS_INPUT,
              (double[LK_FACTOR_COUNT]){
                  [LK_FACTOR_RATE] = job->rate, [LK_FACTOR_STEP] = (double)job->index + 1});
}

static double fetched(const lk_plan *plan, const char *name) {
  const lk_tensor *result = lk_plan_fetch(plan, name);
  return result ? lk_get(result, 0) : 0;
}

static lk_status run_replica(void *context, int replica) {
  running *self = context;
  const lk_batch_job *job = self->job;
  lk_replica *own = &self->engine->replicas[replica];
  double targets = 0;
  LK_TRY(count_targets(self, replica, &targets));
  double totals[LK_TOTAL_COUNT];
  memcpy(totals, job->totals, sizeof totals);
  for (int part = 0; part < parts_of(job->task, self->batch); part++) {
    share next = share_of(self->engine, replica, job->task, self->batch, part);
    lk_plan *plan = find_plan(own, job->task, &next.duty);
    if (!plan) return lk_fail(LK_FAILED, "no plan was prepared for this batch");
    feed(self, plan, &next, own->samples, targets);
    LK_TRY(lk_plan_run(plan, own->regions));
    totals[LK_LOSS_SUM] += fetched(plan, LK_LOSS_RESULT);
    totals[LK_HIT_COUNT] += fetched(plan, LK_HITS_RESULT);
    if (job->take_results && next.duty.rows)
      job->take_results(job->context, plan, next.samples.places);
  }
  lk_comm *comm = lk_team_target(self->engine->team, replica)->comm;
  LK_TRY(comm->all_reduce(comm, totals, totals, LK_TOTAL_COUNT));
  totals[LK_TARGET_COUNT] = targets;
  if (replica == 0) memcpy(self->totals, totals, sizeof totals);
  return LK_OK;
}

lk_status lk_engine_run(lk_engine *engine, lk_batch_job *job) {
  running self = {
      .engine = engine, .job = job, .batch = lk_batch_at(&job->task->sampler, job->index)};
  lk_engine_expect(engine, false);
  lk_status status = lk_team_run(engine->team, run_replica, &self);
  lk_engine_expect(engine, true);
  memcpy(job->totals, self.totals, sizeof self.totals);
  return status;
}

lk_status lk_engine_score(lk_engine *engine, const lk_task *task, lk_evaluation *out) {
  double totals[LK_TOTAL_COUNT] = {0};
  for (int64_t index = 0; index < lk_steps_per_epoch(&task->sampler); index++) {
    lk_batch_job job = {.task = task, .index = index};
    LK_TRY(lk_engine_run(engine, &job));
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
