/* Evaluation and prediction with a model's weights as they stand. */
#include "trainer/engine.h"

#include "data/formats.h"

#include <stdlib.h>
#include <string.h>

/* Only what says how to score a model carries over from its run; the layout is this launch's. */
static lk_status inherit_from_run(lk_settings *settings, const char *text) {
  /* Each with the setting that it depends on, which must not be given either. */
  static const char *const names[][2] = {{"loss", "loss"},
                                         {"label-smoothing", "loss"},
                                         {"batch", "batch"},
                                         {"accumulate", "batch"},
                                         {"per-replica", "per-replica"}};
  json_t *stored = NULL;
  LK_TRY(lk_json_parse(text, strlen(text), "the run's settings", &stored));
  json_t *chosen = json_object();
  for (size_t i = 0; i < LK_COUNT(names); i++)
    if (!lk_settings_given(settings, names[i][1]))
      json_object_set(chosen, names[i][0], json_object_get(stored, names[i][0]));
  lk_status status = lk_settings_inherit(settings, chosen, false);
  json_decref(chosen);
  json_decref(stored);
  return status;
}

static lk_status settle(const lk_graph *graph, lk_settings *settings) {
  LK_TRY(lk_graph_status(graph));
  if (graph->run_settings) LK_TRY(inherit_from_run(settings, graph->run_settings));
  return lk_settings_resolve(settings);
}

static lk_status open_engine(lk_engine *engine, lk_task *task, lk_mode mode, lk_world *world,
                             const lk_job *job) {
  lk_settings settings = lk_settings_or_defaults(job->settings);
  LK_REQUIRE(job->graph && job->data, "a graph and data are both needed");
  LK_TRY(lk_world_agree(world, settle(job->graph, &settings)));
  LK_TRY(lk_engine_open(engine, world, job->graph, &settings));
  LK_TRY(lk_engine_add_task(engine, task, mode, job->data, INT64_MAX));
  LK_TRY(lk_engine_reserve(engine));
  return lk_engine_load(engine, job->graph);
}

lk_status lk_evaluate(lk_world *world, const lk_graph *graph, const lk_data *data,
                      const lk_settings *settings, lk_evaluation *out) {
  lk_engine engine = {0};
  lk_task task;
  lk_status status = open_engine(&engine, &task, LK_SCORING, world,
                                 &(lk_job){.graph = graph, .data = data, .settings = settings});
  if (status == LK_OK) status = lk_engine_score(&engine, &task, NULL, out);
  lk_engine_close(&engine);
  return status;
}

/* Rank 0 has room for every sample's outputs, and the others for one batch's. */
typedef struct predictions {
  lk_engine engine;
  lk_task task;
  int count;
  lk_array *arrays;
  size_t *sample_bytes;
  size_t first_place; /* The sample at the start of the arrays. */
} predictions;

static lk_status make_room(predictions *self, lk_arena *scratch) {
  lk_arena *arena = &self->engine.arena;
  bool is_root = self->engine.world->rank == 0;
  int64_t rows = lk_probe_rows(&self->task);
  lk_graph *forward = NULL;
  LK_TRY(lk_build_forward(&self->task, rows, scratch, &forward));
  self->count = forward->result_count;
  self->arrays = lk_arena_alloc(arena, (size_t)self->count, sizeof *self->arrays);
  self->sample_bytes = lk_arena_alloc(arena, (size_t)self->count, sizeof *self->sample_bytes);
  LK_ALLOCATED(self->arrays && self->sample_bytes);
  const lk_sampler *sampler = &self->task.sampler;
  for (int i = 0; i < self->count; i++) {
    lk_type type = lk_info(forward, forward->results[i].value)->type;
    self->sample_bytes[i] = lk_type_bytes(&type) / (size_t)rows;
    type.shape.dims[0] = type.shape.dims[0] / rows *
                         (is_root ? sampler->samples : LK_MIN(sampler->batch, sampler->samples));
    self->arrays[i] = (lk_array){
        forward->results[i].name, {type, lk_arena_alloc(arena, lk_type_bytes(&type), 1)}, NULL};
    if (!self->arrays[i].tensor.data)
      return lk_fail(LK_NO_MEMORY, "the output '%s', %s, does not fit in memory",
                     self->arrays[i].name, LK_SHOW(type.shape));
  }
  return LK_OK;
}

static char *row_of(const predictions *self, int output, size_t place) {
  return (char *)self->arrays[output].tensor.data +
         (place - self->first_place) * self->sample_bytes[output];
}

static void take_outputs(void *context, const lk_plan *plan, lk_range places) {
  const predictions *self = context;
  for (int i = 0; i < self->count; i++) {
    const lk_tensor *result = lk_plan_fetch(plan, self->arrays[i].name);
    size_t bytes =
        LK_MIN(lk_range_size(places) * self->sample_bytes[i], lk_type_bytes(&result->type));
    memcpy(row_of(self, i, places.begin), result->data, bytes);
  }
}

/* A process's replicas have neighbouring shares, so it sends one piece per output. */
static lk_status collect(const predictions *self, lk_batch batch) {
  lk_world *world = self->engine.world;
  int replicas = (int)self->engine.settings.replicas;
  for (int rank = 1; rank < world->size; rank++) {
    size_t begin = lk_batch_part(batch, rank * replicas, world->size * replicas).places.begin;
    size_t end = lk_batch_part(batch, (rank + 1) * replicas - 1, world->size * replicas).places.end;
    for (int i = 0; i < self->count; i++) {
      size_t bytes = (end - begin) * self->sample_bytes[i];
      if (world->rank == 0)
        LK_TRY(lk_world_exchange(world, rank, NULL, 0, rank, row_of(self, i, begin), bytes));
      if (world->rank == rank)
        LK_TRY(lk_world_exchange(world, 0, row_of(self, i, begin), bytes, 0, NULL, 0));
    }
  }
  return LK_OK;
}

static lk_status predict_all(predictions *self, const char *path) {
  lk_world *world = self->engine.world;
  lk_arena scratch = {0};
  lk_status status = make_room(self, &scratch);
  lk_arena_free(&scratch);
  LK_TRY(lk_world_agree(world, status));
  for (int64_t index = 0; index < lk_steps_per_epoch(&self->task.sampler); index++) {
    lk_batch batch = lk_batch_at(&self->task.sampler, index);
    if (world->rank != 0) self->first_place = batch.places.begin;
    lk_batch_job job = {
        .task = &self->task, .index = index, .take_results = take_outputs, .context = self};
    LK_TRY(lk_engine_run(&self->engine, &job));
    LK_TRY(collect(self, batch));
  }
  return lk_world_agree(world,
                        world->rank == 0 ? lk_write_npz(path, self->count, self->arrays) : LK_OK);
}

lk_status lk_predict(lk_world *world, const lk_graph *graph, const lk_data *data,
                     const lk_settings *settings, const char *path) {
  LK_TRY(lk_world_agree(world, world->rank == 0 ? lk_check_npz_path(data, path) : LK_OK));
  predictions self = {0};
  lk_status status = open_engine(&self.engine, &self.task, LK_PREDICTING, world,
                                 &(lk_job){.graph = graph, .data = data, .settings = settings});
  if (status == LK_OK) status = predict_all(&self, path);
  lk_engine_close(&self.engine);
  return status;
}
