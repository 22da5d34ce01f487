#include "trainer/feeder.h"

#include "ops/sequences.h"
#include "runtime/random.h"
#include "trainer/shares.h"

#include <inttypes.h>

/* The task checks that all arrays agree with it. */
static int64_t count_samples(const lk_data *batch) {
  for (const lk_array *a = batch->arrays; a < batch->arrays + batch->array_count; a++)
    if (lk_sequences_name_length(a->name)) return a->tensor.type.shape.dims[0] - 1;
  return batch->array_count ? batch->arrays->tensor.type.shape.dims[0] : 0;
}

lk_status lk_feeder_open(lk_feeder *feeder, lk_world *world, const lk_job *job, int64_t *samples) {
  feeder->feeding = job->feeding;
  LK_TRY(lk_world_agree(world, lk_check_fed_arrays(job->data)));
  LK_TRY(
      job->feeding == LK_OWN_SHARES
          ? lk_join_shares(world, job->data, &feeder->own_arena, &feeder->example)
          : lk_world_agree(world, lk_copy_batch(job->data, &feeder->own_arena, &feeder->example)));
  *samples = LK_MAX(count_samples(&feeder->example), 1);
  return LK_OK;
}

void lk_feeder_close(lk_feeder *feeder) {
  for (int i = 0; i < feeder->task_count; i++)
    lk_arena_free(&feeder->tasks[i].arena);
  lk_arena_free(&feeder->own_arena);
  lk_arena_free(&feeder->batch_arena);
}

void lk_feeder_adopt(lk_feeder *feeder, lk_task *task) {
  feeder->tasks[feeder->task_count++] =
      (lk_fed_task){.task = task, .shapes = lk_hash_batch_shapes(&feeder->example)};
}

static lk_fed_task *make_room(lk_feeder *feeder, lk_engine *engine) {
  if (feeder->task_count < LK_MAX_PLANS) return &feeder->tasks[feeder->task_count++];
  lk_fed_task *oldest = &feeder->tasks[1];
  for (lk_fed_task *other = oldest; other < feeder->tasks + feeder->task_count; other++)
    if (other->last_use < oldest->last_use) oldest = other;
  lk_forget_plans(engine, oldest->task);
  lk_arena_free(&oldest->arena);
  return oldest;
}

static lk_status check_new_shapes(const lk_task *first, lk_engine *engine, const lk_data *batch,
                                  lk_fed_task *made) {
  made->task = lk_arena_alloc(&made->arena, 1, sizeof(lk_task));
  LK_ALLOCATED(made->task);
  made->task->is_repeat = true;
  made->task->is_fed = true;
  made->task->fetches = first->fetches;
  return lk_engine_check_task(engine, made->task, LK_TRAINING, batch, &made->arena);
}

static lk_status find_task(lk_feeder *feeder, lk_engine *engine, const lk_data *batch,
                           lk_fed_task **out) {
  lk_fed_task made = {.shapes = lk_hash_batch_shapes(batch)};
  for (*out = feeder->tasks; *out < feeder->tasks + feeder->task_count; ++*out)
    if ((*out)->shapes == made.shapes) return LK_OK;
  lk_status status =
      lk_world_agree(engine->world, check_new_shapes(feeder->tasks->task, engine, batch, &made));
  if (status != LK_OK) {
    lk_arena_free(&made.arena);
    return status;
  }
  *out = make_room(feeder, engine);
  **out = made;
  return LK_OK;
}

static lk_status require_same_batch(lk_world *world, const lk_data *batch) {
  uint64_t sum = lk_hash_batch_shapes(batch);
  for (const lk_array *a = batch->arrays; a < batch->arrays + batch->array_count; a++)
    sum += lk_fingerprint(&a->tensor, 0);
  return lk_world_require_same(world, sum,
                               "its batch: feed every rank the same one, or feed them as shares");
}

static int64_t count_rows(const lk_data *share, const char *name) {
  const lk_array *array = lk_find_array(share, name);
  return array ? array->tensor.type.shape.dims[0] : 0;
}

static lk_status require_own_rows(const lk_feeder *feeder, int rank, const lk_data *share,
                                  const char *name, const lk_sequence_set *set) {
  lk_range own = feeder->own_places;
  size_t wanted = lk_range_size(lk_rows_of_samples(set, (int64_t)own.begin, (int64_t)own.end));
  LK_REQUIRE(count_rows(share, name) == (int64_t)wanted,
             "'%s' has %" PRId64 " rows on rank %d, but that rank's samples need %zu", name,
             count_rows(share, name), rank, wanted);
  return LK_OK;
}

/* Shares whose arrays disagree could still add up, and would pair samples with others' labels. */
static lk_status locate_share(lk_feeder *feeder, lk_world *world, const lk_task *task,
                              const lk_data *share) {
  int64_t *counts = lk_arena_alloc(&feeder->batch_arena, (size_t)world->size, sizeof *counts);
  LK_TRY(lk_agree_on_memory(world, counts != NULL));
  const lk_feed *first = task->inputs;
  if (first->set) {
    int64_t offsets = count_rows(share, lk_path_of("%s" LK_OFFSETS_ENDING, first->set->name).text);
    counts[world->rank] = LK_MAX(offsets - 1, 0);
  } else {
    counts[world->rank] = count_rows(share, first->name);
  }
  LK_TRY(lk_world_sum(world, counts, world->size));
  lk_range *own = &feeder->own_places;
  *own = (lk_range){0};
  for (int rank = 0; rank <= world->rank; rank++)
    *own = (lk_range){own->end, own->end + (size_t)counts[rank]};
  for (const lk_feed *feed = first; feed < first + task->input_count; feed++)
    if (!lk_sequences_name_length(feed->name))
      LK_TRY(require_own_rows(feeder, world->rank, share, feed->name, feed->set));
  if (!task->labels) return LK_OK;
  return require_own_rows(feeder, world->rank, share, "label", task->output_sets[0]);
}

/* The step would find this too, but could then not go on. */
static lk_status check_portions(lk_engine *engine, const lk_task *task) {
  lk_batch batch = lk_batch_at(&task->sampler, 0);
  for (int part = 0; task->fixed_rows && part < lk_parts_of(task, batch); part++)
    for (int replica = 0; replica < engine->settings.replicas; replica++)
      LK_TRY(
          lk_check_fixed_rows(task, lk_portion_of(engine, replica, task, batch, part).duty.rows));
  return LK_OK;
}

lk_status lk_feeder_take(lk_feeder *feeder, lk_engine *engine, const lk_data *batch,
                         const lk_task **out) {
  lk_world *world = engine->world;
  int replicas = (int)engine->settings.replicas;
  int64_t total = 0; /* Of a batch that stays in shares. */
  lk_arena_free(&feeder->batch_arena);
  LK_TRY(lk_world_agree(world, lk_check_fed_arrays(batch)));
  if (world->size > 1 && feeder->feeding == LK_WHOLE_BATCHES) {
    LK_TRY(require_same_batch(world, batch));
  } else if (world->size > 1) {
    /* Each part of an accumulated batch is dealt out to all replicas. */
    if (engine->settings.accumulate == 1)
      LK_TRY(lk_count_even_shares(world, batch, replicas, &feeder->batch_arena, &total));
    if (!total) LK_TRY(lk_join_shares(world, batch, &feeder->batch_arena, &feeder->joined));
    feeder->is_joined = !total;
  }
  const lk_data *share = batch;
  if (feeder->is_joined) batch = &feeder->joined;
  lk_fed_task *fed = NULL;
  LK_TRY(find_task(feeder, engine, batch, &fed));
  fed->last_use = ++feeder->uses;
  lk_sampler *sampler = &fed->task->sampler;
  lk_status status = lk_task_rebind(fed->task, batch);
  if (total) sampler->samples = total;
  sampler->batch = sampler->samples;
  sampler->first_held = (int64_t)lk_share((size_t)total, (size_t)world->rank * (size_t)replicas,
                                          (size_t)world->size * (size_t)replicas)
                            .begin;
  if (status == LK_OK) status = check_portions(engine, fed->task);
  if (status == LK_OK) status = lk_engine_fit_rows(engine, (size_t)sampler->batch);
  *out = fed->task;
  LK_TRY(lk_world_agree(world, status));
  return feeder->is_joined ? lk_world_agree(world, locate_share(feeder, world, *out, share))
                           : LK_OK;
}
