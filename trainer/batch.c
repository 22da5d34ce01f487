/* One batch on one replica: feeding and running its plan for each part. */
#include "trainer/engine.h"

#include "ops/ops.h"
#include "runtime/file.h"
#include "runtime/random.h"

#include <math.h>
#include <string.h>

typedef struct running {
  lk_engine *engine;
  const lk_batch_job *job;
  lk_batch batch;
  double totals[LK_TOTAL_COUNT];
} running;

static size_t count_labels(const lk_task *task, int64_t sample) {
  lk_range rows = lk_rows_of_samples(task->output_sets[0], sample, sample + 1);
  size_t count = 0;
  for (size_t i = rows.begin * task->targets; i < rows.end * task->targets; i++)
    count += lk_get_integer(task->labels, i) != LK_IGNORED_LABEL;
  return count;
}

/* The loss's terms in the whole batch: needed before the first part, since it scales gradients. */
static lk_status count_targets(const running *self, int replica, double *out) {
  const lk_task *task = self->job->task;
  const lk_sequence_set *set = task->output_sets[0];
  size_t rows = lk_range_size(self->batch.places);
  if (set) rows = (size_t)lk_extent_at(set, &task->sampler, self->batch).rows;
  *out = (double)(rows * task->targets);
  if (!task->ignores_labels) return LK_OK;
  int64_t *samples = self->engine->replicas[replica].samples;
  double count = 0;
  for (int part = 0; part < lk_parts_of(task, self->batch); part++) {
    lk_portion own = lk_portion_of(self->engine, replica, task, self->batch, part);
    lk_list_samples(&task->sampler, own.samples, samples);
    for (int64_t i = 0; i < own.duty.rows; i++)
      count += (double)count_labels(task, samples[i]);
  }
  lk_comm *comm = lk_team_target(self->engine->team, replica)->comm;
  return comm->sum_on_host(comm, &count, out, 1);
}

/* Returns how many rows of `input` hold data. */
static size_t fill(const lk_feed *feed, const lk_cached_plan *cached, const int64_t *samples,
                   const lk_tensor *input) {
  if (feed->set && feed->array != feed->set->offsets)
    return lk_gather_rows(feed->set, feed->array, samples, cached->duty.rows, input);
  if (feed->set) {
    lk_gather_offsets(feed->set, samples, input);
  } else {
    lk_gather_samples(feed->array, samples, input);
  }
  return (size_t)input->type.shape.dims[0];
}

static lk_status feed_labels(const lk_replica *own, const lk_cached_plan *cached) {
  const lk_task *task = cached->task;
  const int64_t *samples = own->samples;
  const lk_tensor *input = lk_plan_feed(cached->plan, LK_LABEL_INPUT);
  if (!input) return LK_OK;
  const lk_held_samples *resident = lk_find_resident(own, task, LK_LABEL_INPUT);
  if (resident) return lk_plan_pick(cached->plan, LK_LABEL_INPUT, resident, samples);
  lk_feed labels = {.array = task->labels, .set = task->output_sets[0]};
  for (size_t i = fill(&labels, cached, samples, input) * task->targets; i < lk_size(input); i++)
    lk_set(input, i, LK_IGNORED_LABEL);
  return lk_plan_send(cached->plan, LK_LABEL_INPUT);
}

static lk_status find_prefetcher(lk_engine *engine, int replica, const lk_task *task,
                                 lk_prefetcher **out) {
  lk_replica *own = &engine->replicas[replica];
  struct lk_image_reader *reader = own->readers;
  while (reader->task && reader->task != task)
    reader++;
  if (!reader->task) {
    reader->task = task;
    LK_TRY(lk_prefetcher_create(&task->data->images, &task->recipe, &task->sampler, own->most_rows,
                                engine->threads, &reader->prefetcher));
  }
  *out = reader->prefetcher;
  return LK_OK;
}

/* Gives false where a scoring task ends, since that starts from its first batch each time. */
static bool find_following(lk_engine *engine, int replica, const lk_portion *own, lk_portion *out) {
  const lk_task *task = own->task;
  bool is_last = own->number + 1 == lk_parts_of(task, own->batch);
  int64_t index = own->batch.epoch * lk_steps_per_epoch(&task->sampler) +
                  (int64_t)own->batch.places.begin / task->sampler.batch;
  lk_batch batch = lk_batch_at(&task->sampler, index + is_last);
  *out = lk_portion_of(engine, replica, task, batch, is_last ? 0 : own->number + 1);
  return task->mode == LK_TRAINING || batch.epoch == 0;
}

static lk_status fill_images(lk_engine *engine, int replica, const lk_portion *own,
                             const lk_tensor *input) {
  lk_prefetcher *prefetcher = NULL;
  LK_TRY(find_prefetcher(engine, replica, own->task, &prefetcher));
  LK_TRY(lk_take_prefetched(prefetcher, own->samples, input->data));
  lk_portion next;
  if (find_following(engine, replica, own, &next)) lk_prefetch(prefetcher, next.samples);
  return LK_OK;
}

static lk_status feed_samples(lk_engine *engine, int replica, const lk_portion *portion,
                              lk_cached_plan *cached) {
  const lk_task *task = cached->task;
  lk_replica *own = &engine->replicas[replica];
  lk_batch samples = portion->samples;
  if (cached->is_stocked && cached->stock.epoch == samples.epoch &&
      cached->stock.places.begin == samples.places.begin)
    return LK_OK;
  cached->is_stocked = false;
  lk_list_samples(&task->sampler, samples, own->samples);
  for (const lk_feed *feed = task->inputs; feed < task->inputs + task->input_count; feed++) {
    const lk_tensor *input = lk_plan_feed(cached->plan, feed->name);
    if (!input) continue;
    const lk_held_samples *resident = lk_find_resident(own, task, feed->name);
    if (resident) {
      LK_TRY(lk_plan_pick(cached->plan, feed->name, resident, own->samples));
      continue;
    }
    if (feed->name == task->image_input) {
      LK_TRY(fill_images(engine, replica, portion, input));
    } else {
      fill(feed, cached, own->samples, input);
    }
    LK_TRY(lk_plan_send(cached->plan, feed->name));
  }
  LK_TRY(feed_labels(own, cached));
  cached->is_stocked = true;
  cached->stock = samples;
  return LK_OK;
}

static lk_status feed_values(lk_plan *plan, const char *name, const void *values) {
  const lk_tensor *input = lk_plan_feed(plan, name);
  if (input) memcpy(input->data, values, lk_type_bytes(&input->type));
  return lk_plan_send(plan, name);
}

/* Each key comes with how many samples, or ragged rows, the batch has before this replica's. */
static lk_status feed_keys(const running *self, lk_plan *plan, lk_batch samples) {
  const lk_task *task = self->job->task;
  lk_batch earlier = {samples.epoch, {self->batch.places.begin, samples.places.begin}};
  uint64_t key =
      lk_random(lk_random(task->sampler.seed, LK_STREAM_DROPOUT), (uint64_t)self->job->index);
  for (const lk_sequence_set *set = task->sets; set < task->sets + task->set_count; set++) {
    lk_path name = lk_path_of(LK_RANDOM_INPUT ".%s", set->name);
    if (!lk_plan_feed(plan, name.text)) continue;
    uint64_t rows = (uint64_t)lk_extent_at(set, &task->sampler, earlier).rows;
    LK_TRY(feed_values(plan, name.text, (uint64_t[]){key, rows}));
  }
  return feed_values(plan, LK_RANDOM_INPUT, (uint64_t[]){key, lk_range_size(earlier.places)});
}

static lk_status feed_scalars(const running *self, lk_plan *plan, lk_batch samples,
                              double targets) {
  const lk_batch_job *job = self->job;
  float seed = targets > 0 ? (float)(job->loss_scale / targets) : 0;
  double factors[LK_FACTOR_COUNT] = {[LK_FACTOR_RATE] = job->rate,
                                     [LK_FACTOR_STEP] = (double)job->update,
                                     [LK_FACTOR_LOSS_SCALE] = job->loss_scale};
  LK_TRY(feed_keys(self, plan, samples));
  LK_TRY(feed_values(plan, LK_LOSS_SCALE_INPUT, &seed));
  return feed_values(plan, LK_FACTORS_INPUT, factors);
}

/* Gathers and sends the samples that follow, while the device is busy with these. */
static lk_status feed_ahead(lk_engine *engine, int replica, const lk_portion *own) {
  lk_portion next;
  if (own->task->is_fed || !find_following(engine, replica, own, &next)) return LK_OK;
  lk_cached_plan *cached = lk_find_plan(&engine->replicas[replica], &next);
  /* A bad image is for its own step to report. */
  lk_status status = cached ? feed_samples(engine, replica, &next, cached) : LK_OK;
  return status == LK_INVALID ? LK_OK : status;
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
  lk_portion next = lk_portion_of(self->engine, replica, job->task, self->batch, part);
  lk_cached_plan *cached = NULL;
  LK_TRY(lk_obtain_plan(self->engine, replica, &next, &cached));
  lk_plan *plan = cached->plan;
  plan->is_timed = job->timing != LK_UNTIMED && plan->target->device.is_host;
  double began = lk_seconds();
  LK_TRY(feed_samples(self->engine, replica, &next, cached));
  LK_TRY(feed_scalars(self, plan, next.samples, targets));
  LK_TRY(lk_plan_start(plan, own->regions));
  cached->is_stocked = false;
  if (!plan->target->device.is_host) LK_TRY(feed_ahead(self->engine, replica, &next));
  LK_TRY(lk_plan_finish(plan));
  if (plan->is_timed)
    LK_TRY(lk_profile_add(&own->profile, plan, began, job->timing, job->index + 1));
  own->profile.steps += plan->is_timed && part == 0;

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
  for (int part = 0; part < lk_parts_of(self->job->task, self->batch); part++)
    LK_TRY(run_part(self, replica, part, targets, totals));
  lk_comm *comm = lk_team_target(self->engine->team, replica)->comm;
  LK_TRY(comm->sum_on_host(comm, totals, totals, LK_TOTAL_COUNT));
  totals[LK_TARGET_COUNT] = targets;
  if (replica == 0) memcpy(self->totals, totals, sizeof totals);
  return LK_OK;
}

lk_status lk_engine_run(lk_engine *engine, lk_batch_job *job) {
  LK_TRY(lk_engine_settle(engine));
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
