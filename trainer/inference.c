/* Evaluation and prediction with a model's weights as they stand. */
#include "trainer/engine.h"

#include "data/formats.h"
#include "ops/sequences.h"

#include <stdlib.h>
#include <string.h>

/* Only what says how to score a model carries over from its run; the layout is this launch's. */
static lk_status inherit_from_run(lk_settings *settings, const json_t *stored) {
  /* Each with the setting that it depends on, which must not be given either. */
  static const char *const names[][2] = {{"loss", "loss"},
                                         {"label-smoothing", "loss"},
                                         {"batch", "batch"},
                                         {"accumulate", "batch"},
                                         {"per-replica", "per-replica"},
                                         {"context", "context"},
                                         {"image-size", "image-size"},
                                         {"normalize", "normalize"},
                                         {"augment", "augment"}};

  json_t *chosen = json_object();
  for (size_t i = 0; i < LK_COUNT(names); i++)
    if (!lk_settings_given(settings, names[i][1]))
      json_object_set(chosen, names[i][0], json_object_get(stored, names[i][0]));
  lk_status status = lk_settings_inherit(settings, chosen, false);
  json_decref(chosen);

  return status;
}

static lk_status settle(const lk_graph *graph, lk_settings *settings, json_t **stored) {
  const char *text = graph->run_settings;
  LK_TRY(lk_graph_status(graph));
  if (text) LK_TRY(lk_json_parse(text, strlen(text), "the run's settings", stored));
  if (text) LK_TRY(inherit_from_run(settings, *stored));
  return lk_settings_resolve(settings);
}

static lk_status open_engine(lk_engine *engine, lk_task *task, lk_mode mode, lk_world *world,
                             const lk_job *job) {
  lk_settings settings = lk_settings_or_defaults(job->settings);
  LK_REQUIRE(job->graph && job->data, "a graph and data are both needed");
  json_t *stored = NULL;
  lk_status status = lk_world_agree(world, settle(job->graph, &settings, &stored));
  if (status == LK_OK) status = lk_engine_open(engine, world, job->graph, &settings);
  json_t *classes = json_object_get(stored, "classes");
  if (status == LK_OK && classes) {
    json_decref(engine->classes);
    engine->classes = json_incref(classes);
  }
  json_decref(stored);
  LK_TRY(status);
  LK_TRY(lk_engine_add_task(engine, task, mode, job->data, INT64_MAX));
  LK_TRY(lk_engine_reserve(engine));
  return lk_engine_load(engine, job->graph);
}

lk_status lk_evaluate(lk_world *world, const lk_graph *graph, const lk_data *data,
                      const lk_settings *settings, lk_evaluation *out) {
  lk_engine engine = {0};
  lk_task task = {0};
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
  int array_count; /* The outputs, and then the offsets of the ragged ones. */
  lk_array *arrays;
  size_t *row_bytes;  /* Of a sample, or of a ragged row. */
  size_t first_place; /* The sample at the start of the arrays. */
} predictions;

static size_t rows_to_hold(const predictions *self, const lk_sequence_set *set) {
  const lk_sampler *sampler = &self->task.sampler;
  int64_t held = self->engine.world->rank == 0 ? sampler->samples : sampler->batch;
  size_t most = 0;
  for (int64_t first = 0; first < sampler->samples; first += held) {
    lk_range rows = lk_rows_of_samples(set, first, LK_MIN(first + held, sampler->samples));
    most = LK_MAX(most, lk_range_size(rows));
  }
  return most;
}

static lk_status add_output(predictions *self, const lk_graph *forward, int output) {
  lk_arena *arena = &self->engine.arena;
  const lk_sequence_set *set = self->task.output_sets[output];
  const char *name = forward->results[output].name;
  lk_type type = lk_info(forward, forward->results[output].value)->type;
  type.shape.dims[0] /= set ? type.shape.dims[0] : forward->share.rows;
  self->row_bytes[output] = lk_type_bytes(&type);
  type.shape.dims[0] *= (int64_t)rows_to_hold(self, set);
  void *room = lk_arena_alloc(arena, lk_type_bytes(&type), 1);
  if (!room)
    return lk_fail(LK_NO_MEMORY, "the output '%s', %s, does not fit in memory", name,
                   LK_SHOW(type.shape));
  self->arrays[output] = (lk_array){name, {type, room}, NULL};
  if (!set) return LK_OK;
  name = lk_arena_format(arena, "%s" LK_OFFSETS_ENDING, name);
  LK_ALLOCATED(name);
  self->arrays[self->array_count++] = (lk_array){name, *set->offsets, NULL};
  return LK_OK;
}

static lk_status make_room(predictions *self, lk_arena *scratch) {
  lk_arena *arena = &self->engine.arena;
  lk_step_size size = lk_probe_size(&self->task, 0);
  lk_graph *forward = NULL;
  LK_TRY(lk_build_forward(&self->task, &size, scratch, &forward));
  self->count = self->array_count = forward->result_count;
  self->arrays = lk_arena_alloc(arena, (size_t)self->count, 2 * sizeof *self->arrays);
  self->row_bytes = lk_arena_alloc(arena, (size_t)self->count, sizeof *self->row_bytes);
  LK_ALLOCATED(self->arrays && self->row_bytes);
  for (int i = 0; i < self->count; i++)
    LK_TRY(add_output(self, forward, i));
  return LK_OK;
}

/* Where an output has the samples at `places`, in bytes. */
static lk_range span_of(const predictions *self, int output, lk_range places) {
  const lk_sequence_set *set = self->task.output_sets[output];
  size_t first = lk_rows_of_samples(set, (int64_t)self->first_place, 0).begin;
  lk_range rows = lk_rows_of_samples(set, (int64_t)places.begin, (int64_t)places.end);
  return (lk_range){(rows.begin - first) * self->row_bytes[output],
                    (rows.end - first) * self->row_bytes[output]};
}

static void take_outputs(void *context, const lk_plan *plan, lk_range places) {
  const predictions *self = context;
  for (int i = 0; i < self->count; i++) {
    const lk_tensor *result = lk_plan_fetch(plan, self->arrays[i].name);
    lk_range span = span_of(self, i, places);
    memcpy((char *)self->arrays[i].tensor.data + span.begin, result->data,
           LK_MIN(lk_range_size(span), lk_type_bytes(&result->type)));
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
      lk_range span = span_of(self, i, (lk_range){begin, end});
      char *piece = (char *)self->arrays[i].tensor.data + span.begin;
      if (world->rank == 0)
        LK_TRY(lk_world_exchange(world, rank, NULL, 0, rank, piece, lk_range_size(span)));
      if (world->rank == rank)
        LK_TRY(lk_world_exchange(world, 0, piece, lk_range_size(span), 0, NULL, 0));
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
  return lk_world_agree(
      world, world->rank == 0 ? lk_write_npz(path, self->array_count, self->arrays) : LK_OK);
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
