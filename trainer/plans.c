/* A replica's plans: which one a part of a batch needs, and the bounded cache that holds them.
 *
 * A plan's key depends on the global part alone. So all replicas compile, record and evict at the
 * same steps, which NCCL requires of recorded collectives. */
#include "trainer/engine.h"

#include "runtime/random.h"

enum { CHUNK_LOGITS = 1 << 23 };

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

int lk_parts_of(const lk_task *task, lk_batch batch) {
  return (int)LK_MIN((size_t)task->parts, lk_range_size(batch.places));
}

lk_portion lk_portion_of(lk_engine *engine, int replica, const lk_task *task, lk_batch batch,
                         int part) {
  const lk_target *target = lk_team_target(engine->team, replica);
  const lk_comm *comm = target->comm;
  int parts = lk_parts_of(task, batch);
  lk_portion own = {
      .task = task, .batch = batch, .part = lk_batch_part(batch, part, parts), .number = part};
  own.samples = lk_batch_part(own.part, comm->rank, comm->size);
  own.duty = (lk_duty){.layout = &engine->layouts[replica],
                       .comm = comm,
                       .rule = rule_of(&engine->settings),
                       .rows = (int64_t)lk_range_size(own.samples.places),
                       .accumulates = part > 0,
                       .updates = task->mode == LK_TRAINING && part == parts - 1,
                       .local_norms = engine->settings.no_sync_bn,
                       .chunking = {target->chunk_rows, CHUNK_LOGITS, target->class_multiple},
                       .is_for_gpu = !target->device.is_host};
  if (target->panel_form) own.duty.panel_form = target->panel_form(own.duty.layout->low);
  return own;
}

static int64_t most_samples(const lk_portion *own) {
  return (int64_t)lk_ceil_div(lk_range_size(own->part.places), (size_t)own->duty.comm->size);
}

/* The most that any replica has of each ragged input. */
static void measure(const lk_portion *own, lk_extent *extents) {
  const lk_task *task = own->task;
  int replicas = own->duty.comm->size;
  for (int i = 0; i < task->set_count; i++) {
    extents[i] = (lk_extent){0};
    for (int r = 0; r < replicas; r++) {
      lk_extent one =
          lk_extent_at(&task->sets[i], &task->sampler, lk_batch_part(own->part, r, replicas));
      extents[i].rows = LK_MAX(extents[i].rows, one.rows);
      extents[i].longest = LK_MAX(extents[i].longest, one.longest);
    }
  }
  lk_round_extents(task->sets, task->set_count, most_samples(own), extents);
}

void lk_imagine_large(const lk_portion *own, lk_extent *extents) {
  const lk_task *task = own->task;
  int64_t samples = most_samples(own);
  for (int i = 0; i < task->set_count; i++) {
    const lk_sequence_set *set = &task->sets[i];
    double mean = (double)set->rows / (double)task->sampler.samples;
    int64_t rows = set->longest + (int64_t)(1.5 * mean * (double)samples);
    extents[i] = (lk_extent){LK_MIN(LK_MIN(rows, set->rows), samples * set->longest), set->longest};
  }
  lk_round_extents(task->sets, task->set_count, samples, extents);
}

static uint64_t key_of(const lk_portion *own, const lk_extent *extents) {
  uint64_t kind = 2U * own->duty.accumulates + own->duty.updates;
  uint64_t key = lk_random(kind, lk_range_size(own->part.places));
  for (int i = 0; i < own->task->set_count; i++) {
    key = lk_random(key, (uint64_t)extents[i].rows);
    if (own->task->sets[i].need != LK_ANY_LENGTH)
      key = lk_random(key, (uint64_t)extents[i].longest);
  }
  return key;
}

static lk_cached_plan *find(lk_replica *replica, const lk_portion *own, const lk_extent *extents) {
  uint64_t key = key_of(own, extents);
  for (int i = 0; i < replica->plan_count; i++) {
    lk_cached_plan *cached = &replica->plans[i];
    if (cached->task != own->task || cached->key != key) continue;
    cached->last_use = ++replica->uses;
    return cached;
  }
  return NULL;
}

static lk_cached_plan *make_room(lk_replica *replica) {
  if (replica->plan_count < LK_MAX_PLANS) return &replica->plans[replica->plan_count++];
  lk_cached_plan *oldest = replica->plans;
  for (int i = 1; i < replica->plan_count; i++)
    if (replica->plans[i].last_use < oldest->last_use) oldest = &replica->plans[i];
  lk_plan_destroy(oldest->plan);
  return oldest;
}

static lk_status add(lk_replica *replica, lk_target *target, const lk_portion *own,
                     const lk_extent *extents, lk_cached_plan **out) {
  const lk_task *task = own->task;
  lk_step_size size = {{.first = (int64_t)(own->samples.places.begin - own->part.places.begin),
                        .rows = own->duty.rows,
                        .total = (int64_t)lk_range_size(own->part.places)},
                       extents};
  /* An idle replica keeps only the collectives of some other share's step. */
  if (own->duty.rows == 0) {
    size.share.first = 0;
    size.share.rows = task->fixed_rows ? task->fixed_rows : 1;
  }
  lk_arena scratch = {0};
  lk_graph *step = NULL;
  lk_plan *plan = NULL;
  lk_duty duty = own->duty;
  lk_status status = lk_build_step(task, &size, &scratch, &step);
  if (status == LK_OK) status = lk_agree_on_lookups(task, &size, &scratch, &duty);
  if (status == LK_OK) status = lk_compile(step, &duty, target, &plan);
  lk_arena_free(&scratch);
  LK_TRY(status);
  *out = make_room(replica);
  **out = (lk_cached_plan){.task = task,
                           .duty = own->duty,
                           .plan = plan,
                           .key = key_of(own, extents),
                           .last_use = ++replica->uses};
  return LK_OK;
}

static lk_status prepare(lk_engine *engine, int replica, const lk_portion *own,
                         const lk_extent *extents) {
  lk_replica *self = &engine->replicas[replica];
  lk_cached_plan *cached = find(self, own, extents);
  if (!cached) LK_TRY(add(self, lk_team_target(engine->team, replica), own, extents, &cached));
  self->workspace_bytes = LK_MAX(self->workspace_bytes, cached->plan->workspace_bytes);
  self->most_rows = LK_MAX(self->most_rows, (size_t)own->duty.rows);
  self->collectives = lk_random(self->collectives, cached->plan->collectives);
  return LK_OK;
}

lk_status lk_prepare_batch(lk_engine *engine, int replica, const lk_task *task, int64_t index) {
  lk_batch batch = lk_batch_at(&task->sampler, index);
  for (int part = 0; part < lk_parts_of(task, batch); part++) {
    lk_portion own = lk_portion_of(engine, replica, task, batch, part);
    lk_extent extents[LK_MAX_RAGGED_INPUTS];
    lk_imagine_large(&own, extents);
    LK_TRY(prepare(engine, replica, &own, extents));
  }
  return LK_OK;
}

lk_cached_plan *lk_find_plan(lk_replica *replica, const lk_portion *own) {
  lk_extent extents[LK_MAX_RAGGED_INPUTS];
  measure(own, extents);
  return find(replica, own, extents);
}

/* Recordings hold the workspace's address. Whether it moves differs between replicas, so all of
 * them record anew. */
static lk_status fit_workspace(lk_replica *replica, lk_device *device, size_t bytes) {
  for (int i = 0; i < replica->plan_count; i++)
    lk_plan_discard_recordings(replica->plans[i].plan);
  if (bytes <= replica->workspace_bytes) return LK_OK;
  device->release(device, replica->regions[LK_WORKSPACE], replica->workspace_bytes);
  void *workspace = NULL;
  lk_status status = device->alloc(device, bytes, &workspace);
  replica->regions[LK_WORKSPACE] = workspace;
  replica->workspace_bytes = status == LK_OK ? bytes : 0;
  return lk_context(status, "this batch is unusually large");
}

lk_status lk_obtain_plan(lk_engine *engine, int replica, const lk_portion *own,
                         lk_cached_plan **out) {
  lk_replica *self = &engine->replicas[replica];
  lk_extent extents[LK_MAX_RAGGED_INPUTS];
  measure(own, extents);
  *out = find(self, own, extents);
  if (*out) return LK_OK;
  lk_target *target = lk_team_target(engine->team, replica);
  LK_TRY(add(self, target, own, extents, out));
  return fit_workspace(self, &target->device, (*out)->plan->workspace_bytes);
}

void lk_forget_plans(lk_engine *engine, const lk_task *task) {
  for (lk_replica *own = engine->replicas; own < engine->replicas + engine->settings.replicas;
       own++) {
    for (int i = own->plan_count - 1; i >= 0; i--) {
      if (own->plans[i].task != task) continue;
      lk_plan_destroy(own->plans[i].plan);
      own->plans[i] = own->plans[--own->plan_count];
    }
  }
}
