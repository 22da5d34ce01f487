#include "trainer/engine.h"

#include "checkpoint/safetensors.h"
#include "executor/packings.h"
#include "ops/quantize.h"
#include "runtime/host_memory.h"
#include "runtime/random.h"
#include "trainer/model.h"

#include <fnmatch.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Marks the parameters that match any of the patterns. One that matches none is a mistake. */
static lk_status match_parameters(const lk_graph *model, const char *option, const char *patterns,
                                  bool *matches) {
  for (size_t length = 0; *patterns; patterns += length + (patterns[length] != '\0')) {
    length = strcspn(patterns, "\n");
    lk_path pattern = lk_path_of("%.*s", (int)length, patterns);
    bool matches_any = false;
    for (int i = 0; i < model->weight_count; i++) {
      if (fnmatch(pattern.text, model->weights[i].name, 0) != 0) continue;
      matches[i] = true;
      matches_any = true;
    }
    LK_REQUIRE(matches_any, "--%s '%s' matches no parameter; `lockstep inspect` lists them", option,
               pattern.text);
  }
  return LK_OK;
}

static lk_status adopt_model(lk_engine *engine, const lk_graph *graph) {
  LK_TRY(lk_graph_copy_structure(graph, &engine->model));
  lk_graph *model = engine->model;
  LK_REQUIRE(model->result_count > 0, "the graph has no output: name one with lk_output()");
  bool *frozen = lk_arena_alloc(&engine->arena, (size_t)model->weight_count, sizeof *frozen);
  engine->replicas =
      lk_arena_alloc(&engine->arena, (size_t)engine->settings.replicas, sizeof *engine->replicas);
  engine->layouts =
      lk_arena_alloc(&engine->arena, (size_t)engine->settings.replicas, sizeof *engine->layouts);
  engine->classes = json_array();
  engine->was_trainable = lk_arena_alloc(&engine->arena, (size_t)model->weight_count, sizeof(bool));
  LK_ALLOCATED(frozen && engine->was_trainable && engine->replicas && engine->layouts &&
               engine->classes);
  LK_TRY(match_parameters(model, "freeze", engine->settings.freeze, frozen));
  for (int i = 0; i < model->weight_count; i++) {
    engine->was_trainable[i] = model->weights[i].trainable;
    model->weights[i].trainable &= !frozen[i];
  }
  return LK_OK;
}

/* Ranks that share their state must lay it out alike, and so pack nothing unless they agree. */
static lk_status agree_on_panels(lk_engine *engine) {
  const lk_target *target = lk_team_target(engine->team, 0);
  lk_panel_form form = {0};
  if (target->pack_bands) form = target->panel_form(lk_low_dtype(&engine->settings));
  uint64_t hash =
      lk_random(lk_random((uint64_t)form.width, (uint64_t)form.word), (uint64_t)engine->threads);
  lk_status status = lk_world_require_same(engine->world, hash, "its panels");
  if (status == LK_OK) engine->shared_form = form;
  return status == LK_INVALID ? LK_OK : status;
}

lk_status lk_engine_open(lk_engine *engine, lk_world *world, const lk_graph *graph,
                         const lk_settings *settings) {
  *engine = (lk_engine){.world = world, .settings = *settings};
  int replicas = (int)settings->replicas;
  engine->threads = settings->threads ? (int)settings->threads : LK_MAX(world->cores / replicas, 1);
  world->timeout = settings->timeout;
  LK_TRY(lk_settings_compare(world, settings));
  LK_TRY(lk_world_agree(world, adopt_model(engine, graph)));
  LK_TRY(lk_world_require_same(world, lk_hash_structure(graph), "the model"));
  LK_TRY(lk_world_require_same(world, settings->uses_gpus, "whether it has a GPU; give --device"));
  lk_team_shape shape = {replicas,
                         engine->threads,
                         settings->uses_gpus,
                         {settings->tf32, settings->nondeterministic},
                         settings->gradient_wire == LK_WIRE_BF16 ? LK_BF16 : LK_F32};
  LK_TRY(lk_team_create(world, &shape, &engine->team));
  return agree_on_panels(engine);
}

void lk_engine_close(lk_engine *engine) {
  LK_DOING(engine->settings.uses_gpus ? LK_CALLING : LK_WORKING, "the release of its device");
  for (int r = 0; engine->team && r < engine->settings.replicas; r++) {
    lk_replica *own = &engine->replicas[r];
    lk_device *device = &lk_team_target(engine->team, r)->device;
    lk_profile_clear(&own->profile);
    for (int i = 0; i < LK_MAX_TASKS; i++)
      lk_prefetcher_destroy(own->readers[i].prefetcher);
    for (int i = 0; i < own->plan_count; i++)
      lk_plan_destroy(own->plans[i].plan);
    device->release(device, own->regions[LK_WORKSPACE], own->workspace_bytes);
    lk_release_samples(own, device);
  }
  lk_state_release(&engine->state);
  lk_team_destroy(engine->team);
  lk_graph_destroy(engine->model);
  json_decref(engine->classes);
  lk_arena_free(&engine->arena);
  *engine = (lk_engine){0};
}

/* `probe` is the share that the step's graph was built for. */
static lk_packing_rules packing_rules(const lk_engine *engine, const lk_task *task,
                                      lk_batch_share probe) {
  const lk_comm *comm = lk_team_target(engine->team, 0)->comm;
  bool has_one_state = comm->size == 1 || (comm->members == comm->size &&
                                           engine->settings.strategy == LK_STRATEGY_REDUCE);
  if (!has_one_state || engine->settings.memory_limit > 0) return (lk_packing_rules){0};
  size_t samples = lk_range_size(lk_batch_at(&task->sampler, 0).places);
  size_t rows = lk_ceil_div(samples, (size_t)comm->size * (size_t)task->parts);
  return (lk_packing_rules){engine->shared_form, (double)rows / (double)probe.rows,
                            (size_t)comm->members * (size_t)engine->threads};
}

static lk_status plan_state(lk_engine *engine, const lk_task *task, lk_arena *scratch) {
  const lk_settings *settings = &engine->settings;
  const lk_graph *model = engine->model;
  bool *decays = lk_arena_alloc(scratch, (size_t)model->weight_count, sizeof *decays);
  bool *by_rows = lk_arena_alloc(scratch, (size_t)model->weight_count, sizeof *by_rows);
  LK_ALLOCATED(decays && by_rows);
  LK_TRY(match_parameters(model, "no-decay", settings->no_decay, decays));
  for (int i = 0; i < model->weight_count; i++)
    decays[i] = !decays[i];

  lk_graph *step = NULL;
  lk_step_size size = lk_probe_size(task, 0);
  LK_TRY(lk_build_step(task, &size, scratch, &step));
  LK_TRY(lk_choose_tables(engine, task, step, by_rows));
  lk_bucket_rules rules = {decays, by_rows, (size_t)(settings->bucket_mb * (1 << 20))};
  lk_packing_rules packing = packing_rules(engine, task, size.share);
  for (int r = 0; r < settings->replicas; r++) {
    engine->layouts[r] = (lk_state_layout){
        .low = lk_low_dtype(settings),
        .sharded = settings->strategy == LK_STRATEGY_REDUCE,
        .moment_count = settings->optimizer == LK_SGD ? settings->momentum > 0 : 2};
    LK_TRY(lk_plan_buckets(step, &rules, lk_team_target(engine->team, r)->comm, &engine->arena,
                           &engine->layouts[r]));
    LK_TRY(lk_plan_packings(step, &packing, &engine->arena, &engine->layouts[r]));
  }
  LK_REQUIRE(task->mode != LK_TRAINING || engine->layouts->bucket_count > 0,
             "there is nothing to train: the loss depends on no parameter that is not frozen");
  return LK_OK;
}

lk_status lk_engine_check_task(lk_engine *engine, lk_task *task, lk_mode mode, const lk_data *data,
                               lk_arena *arena) {
  task->model = task->source = engine->model;
  task->settings = &engine->settings;
  task->mode = mode;
  task->classes = engine->classes;
  LK_TRY(lk_task_init(task, data, lk_team_target(engine->team, 0)->comm->size, arena));
  if (engine->layouts->slots) return LK_OK;
  lk_arena scratch = {0};
  lk_status status = plan_state(engine, task, &scratch);
  lk_arena_free(&scratch);
  return status;
}

typedef struct preparing {
  lk_engine *engine;
  const lk_task *task;
  bool reaches_end; /* Of an epoch, where the batch may be short. */
} preparing;

static lk_status prepare_replica(void *context, int replica) {
  const preparing *self = context;
  lk_engine *engine = self->engine;
  lk_target *target = lk_team_target(engine->team, replica);
  size_t limit = (size_t)(engine->settings.memory_limit * (1 << 20));
  int members = target->comm->members;
  size_t state = lk_state_bytes(&engine->layouts[replica], members) / (size_t)members;
  if (limit) target->workspace_limit = limit > state ? limit - state : 1;

  LK_TRY(lk_prepare_batch(engine, replica, self->task, 0));
  if (self->reaches_end)
    LK_TRY(lk_prepare_batch(engine, replica, self->task,
                            lk_steps_per_epoch(&self->task->sampler) - 1));
  size_t step = engine->replicas[replica].workspace_bytes;
  LK_REQUIRE(!limit || state + step <= limit,
             "--memory-limit %g is too low: a replica needs %zu MiB even with recomputation, of "
             "which the model's state takes %zu. A lower --batch or --accumulate reduces the rest",
             engine->settings.memory_limit, lk_ceil_div(state + step, 1 << 20), state >> 20);
  return LK_OK;
}

lk_status lk_engine_add_task(lk_engine *engine, lk_task *task, lk_mode mode, const lk_data *data,
                             int64_t steps) {
  lk_world *world = engine->world;
  LK_TRY(lk_world_agree(world, lk_engine_check_task(engine, task, mode, data, &engine->arena)));
  LK_TRY(lk_world_require_same(world, task->fingerprint + task->ignores_labels, "the data"));
  preparing self = {engine, task, steps >= lk_steps_per_epoch(&task->sampler)};
  LK_TRY(lk_team_run(engine->team, prepare_replica, &self));

  lk_status status = LK_OK;
  for (int r = 1; r < engine->settings.replicas; r++)
    if (engine->replicas[r].collectives != engine->replicas[0].collectives)
      status = lk_fail(LK_FAILED,
                       "replica %d differs from replica 0 in the order of its collectives", r);
  LK_TRY(lk_world_agree(world, status));
  return lk_world_require_same(world, engine->replicas[0].collectives,
                               "the order of its collectives");
}

static lk_status reserve_workspaces(lk_engine *engine) {
  for (int r = 0; r < engine->settings.replicas; r++) {
    lk_replica *own = &engine->replicas[r];
    lk_device *device = &lk_team_target(engine->team, r)->device;
    void *workspace = NULL;
    LK_TRY(lk_context(device->alloc(device, own->workspace_bytes, &workspace),
                      "a step is too large; lower --batch, or use --accumulate"));
    own->regions[LK_WORKSPACE] = workspace;
    own->samples = lk_arena_alloc(&engine->arena, own->most_rows, sizeof *own->samples);
    LK_ALLOCATED(own->samples);
    own->listed_rows = own->most_rows;
    lk_state_regions(&engine->state, r, own->regions);
  }
  return LK_OK;
}

lk_status lk_engine_fit_rows(lk_engine *engine, size_t samples) {
  size_t rows = lk_ceil_div(samples, (size_t)lk_team_target(engine->team, 0)->comm->size);
  for (lk_replica *own = engine->replicas; own < engine->replicas + engine->settings.replicas;
       own++) {
    if (rows <= own->listed_rows) continue;
    int64_t *larger = lk_arena_alloc(&engine->arena, 2 * rows, sizeof *larger);
    LK_ALLOCATED(larger);
    own->samples = larger;
    own->listed_rows = 2 * rows;
  }
  return LK_OK;
}

static lk_status check_room(const lk_engine *engine) {
  for (int r = 0; r < engine->settings.replicas; r++) {
    lk_target *target = lk_team_target(engine->team, r);
    size_t state = lk_state_bytes(&engine->layouts[r], target->comm->members);
    size_t step = engine->replicas[r].workspace_bytes;
    LK_TRY(lk_context(target->device.require_room(&target->device, state + step),
                      "the model's state takes %zu MiB, and a step %zu MiB, which a lower --batch "
                      "or --accumulate reduces",
                      lk_ceil_div(state, 1 << 20), lk_ceil_div(step, 1 << 20)));
  }
  return LK_OK;
}

lk_status lk_engine_reserve(lk_engine *engine) {
  LK_TRY(lk_world_agree(engine->world, check_room(engine)));
  engine->state = (lk_state){.world = engine->world,
                             .team = engine->team,
                             .layouts = engine->layouts,
                             .replicas = (int)engine->settings.replicas};
  LK_TRY(lk_state_reserve(&engine->state));
  return lk_world_agree(engine->world, reserve_workspaces(engine));
}

lk_status lk_engine_settle(lk_engine *engine) {
  if (engine->has_settled) return LK_OK;
  engine->has_settled = true;
  lk_trim_heap();
  LK_TRY(lk_world_agree(engine->world, LK_OK));
  return lk_state_fill_gradients(&engine->state);
}

/* PyTorch's save_model() keeps a tied tensor under one name, and notes the others as metadata.
 * NULL if the file lacks it. */
static const char *stored_name(const lk_safetensors *file, const char *name) {
  if (json_object_get(file->header, name)) return name;
  const json_t *notes = json_object_get(file->header, "__metadata__");
  const char *kept = json_string_value(json_object_get(notes, name));
  return kept && json_object_get(file->header, kept) ? kept : NULL;
}

static lk_status load_weight(lk_engine *engine, int weight, const lk_safetensors *file,
                             const char *name) {
  lk_tensor values;
  LK_TRY(lk_safetensors_find(file, name, &engine->model->weights[weight].shape, &values));
  size_t trained = engine->layouts->slots[weight].bucket < 0 ? 0 : lk_size(&values);
  for (size_t i = 0; i < trained; i++)
    LK_REQUIRE(isfinite(lk_get(&values, i)), "%s holds %g in '%s', which so cannot be trained",
               file->path.text, lk_get(&values, i), name);
  return lk_state_write(&engine->state, weight, LK_MASTER, &values);
}

static lk_status load_weights_file(lk_engine *engine, const lk_safetensors *file) {
  const lk_graph *model = engine->model;
  lk_text absent = {0};
  int found = 0;
  for (int i = 0; i < model->weight_count; i++) {
    const char *wanted = model->weights[i].name;
    /* Weights that were trained in floats have no ranges, and need none. */
    bool is_range = strstr(wanted, LK_RANGE_SUFFIX) != NULL;
    const char *name = stored_name(file, wanted);
    if (name) LK_TRY(load_weight(engine, i, file, name));
    lk_drop_pages(file->file);
    if (!name && !is_range) lk_text_add(&absent, ", ", "%s", wanted);
    found += name != NULL;
  }
  LK_REQUIRE(found, "%s has none of the model's tensors, which are %s", file->path.text,
             absent.text);
  if (absent.length)
    lk_notice("%s lacks these, which keep the model's values: %s", file->path.text, absent.text);
  return LK_OK;
}

lk_status lk_engine_load(lk_engine *engine, const lk_graph *graph) {
  if (engine->world->size > 1)
    LK_TRY(
        lk_world_require_same(engine->world, lk_hash_weights(graph), "the model's first weights"));
  lk_status status = LK_OK;
  for (int i = 0; status == LK_OK && i < graph->weight_count; i++)
    status =
        lk_state_write(&engine->state, i, LK_MASTER,
                       &(lk_tensor){{LK_F32, graph->weights[i].shape}, graph->weights[i].data});
  if (status == LK_OK && engine->settings.weights[0]) {
    lk_safetensors file;
    status = lk_safetensors_open(engine->settings.weights, &file);
    if (status == LK_OK) status = load_weights_file(engine, &file);
    lk_safetensors_close(&file);
  }
  return lk_world_agree(engine->world, status);
}
