/* Describes a model or a run as JSON, and that JSON as text. */
#include "trainer/engine.h"

#include "checkpoint/checkpoint.h"
#include "onnx/lower.h"
#include "onnx/onnx.h"
#include "onnx/quantize.h"
#include "trainer/drawing.h"
#include "trainer/footprint.h"
#include "trainer/model.h"
#include "trainer/run_folder.h"

#include <stdlib.h>
#include <string.h>

typedef struct inspection {
  json_t *report;
  int failed; /* Some part of the report could not be added. */
  lk_graph *loaded, *adapted;
  const lk_graph *graph; /* One of those. */
  const char *refusal;   /* Of a model with ops that are not supported. */
  lk_arena scratch;
  lk_settings settings;
  lk_world *world;
  lk_engine engine;
  lk_task task;
} inspection;

static void put(inspection *self, const char *key, json_t *value) {
  self->failed |= json_object_set_new(self->report, key, value);
}

static json_t *describe_tensor(const char *name, const lk_type *type) {
  return json_pack("{s:s, s:s, s:s}", "name", name, "dtype", lk_dtype_name(type->dtype), "shape",
                   LK_SHOW(type->shape));
}

static const char *role_of(const inspection *self, int weight) {
  const lk_engine *engine = &self->engine;
  if (!self->graph->weights[weight].trainable) return "buffer";
  if (!engine->model) return "parameter";
  if (!engine->model->weights[weight].trainable) return "frozen";
  return engine->layouts->slots && engine->layouts->slots[weight].bucket < 0 ? "unused" : "trained";
}

static void describe_model(inspection *self) {
  const lk_graph *graph = self->graph;
  json_t *inputs = json_array();
  json_t *outputs = json_array();
  json_t *weights = json_array();
  json_int_t trained = 0;
  json_int_t frozen = 0;
  for (int i = 0; i < graph->node_count; i++) {
    const lk_node *node = graph->nodes[i];
    if (node->op == &lk_op_input)
      self->failed |= json_array_append_new(
          inputs, describe_tensor(node->name, &lk_info(graph, node->outputs[0])->type));
  }
  for (int i = 0; i < graph->result_count; i++)
    self->failed |= json_array_append_new(
        outputs,
        describe_tensor(graph->results[i].name, &lk_info(graph, graph->results[i].value)->type));
  for (int i = 0; i < graph->weight_count; i++) {
    const lk_weight *weight = &graph->weights[i];
    json_int_t elements = (json_int_t)lk_elements(&weight->shape);
    if (strcmp(role_of(self, i), "trained") == 0) trained += elements;
    if (strcmp(role_of(self, i), "frozen") == 0) frozen += elements;
    self->failed |= json_array_append_new(weights, json_pack("{s:s, s:s, s:s}", "name",
                                                             weight->name, "role", role_of(self, i),
                                                             "shape", LK_SHOW(weight->shape)));
  }
  put(self, "inputs", inputs);
  put(self, "outputs", outputs);
  put(self, "weights", weights);
  if (self->engine.model) put(self, "trained_parameters", json_integer(trained));
  if (frozen) put(self, "frozen_parameters", json_integer(frozen));
  if (graph->objection) put(self, "inference_export", json_string(graph->objection));
  if (graph->remarks) put(self, "remarks", json_string(graph->remarks));
}

static lk_status describe_nodes(inspection *self) {
  json_t *unsupported = json_array();
  json_t *quantized = json_array();
  lk_status status = LK_OK;
  for (int i = 0; status == LK_OK && i < self->graph->node_count; i++) {
    const lk_node *node = self->graph->nodes[i];
    lk_quantizer quantizer = {0};
    status = lk_quantizer_of(node, &self->scratch, &quantizer);
    const lk_node *stored = quantizer.op == &lk_op_quantize_weight
                                ? lk_made_by(self->graph, node->inputs[0], &lk_op_weight)
                                : NULL;
    if (stored) self->failed |= json_array_append_new(quantized, json_string(stored->name));
    const Pb__Node *proto = node->op == &lk_op_onnx ? lk_unpack_node(node, &self->scratch) : NULL;
    if (proto && !lk_find_onnx_op(proto))
      self->failed |= json_array_append_new(
          unsupported, json_pack("{s:s, s:s}", "op", proto->op_type, "node", node->name));
  }
  if (json_array_size(quantized)) put(self, "quantized_weights", json_incref(quantized));
  json_decref(quantized);
  put(self, "unsupported_nodes", unsupported);
  return status;
}

static void count(inspection *self, json_t *counts, const char *key) {
  self->failed |= json_object_set_new(
      counts, key, json_integer(json_integer_value(json_object_get(counts, key)) + 1));
}

/* A launch's accesses end with its last output and its scratch. */
static json_t *describe_fallback(const lk_handle *handle) {
  size_t bytes = lk_range_size(handle->accesses[handle->access_count - 2].bytes);
  return json_pack("{s:s, s:s, s:I}", "op", handle->op->name, "node",
                   handle->name ? handle->name : "", "output_bytes", (json_int_t)bytes);
}

/* The last part of the first batch. */
static const lk_cached_plan *updating_plan(const inspection *self) {
  const lk_cached_plan *cached = self->engine.replicas[0].plans;
  while (!cached->duty.updates)
    cached++;
  return cached;
}

static void describe_step(inspection *self) {
  const lk_engine *engine = &self->engine;
  const lk_plan *plan = updating_plan(self)->plan;
  json_t *handles = json_object();
  json_t *slow = json_array();
  for (int i = 0; i < plan->handle_count; i++) {
    const lk_handle *handle = &plan->handles[i];
    count(self, handles,
          handle->kind == LK_LAUNCH ? handle->op->name
          : handle->kind == LK_FEED ? "feed"
                                    : "fetch");
    if (handle->kernel && handle->kernel->is_slow)
      self->failed |= json_array_append_new(slow, describe_fallback(handle));
  }
  json_t *buckets = json_array();
  for (int i = 0; i < engine->layouts->bucket_count; i++) {
    const lk_bucket *bucket = &engine->layouts->buckets[i];
    self->failed |= json_array_append_new(
        buckets, json_pack("{s:s, s:i, s:I, s:s}", "dtype", lk_dtype_name(bucket->dtype), "tensors",
                           bucket->weight_count, "elements", (json_int_t)bucket->count, "gradient",
                           bucket->by_rows ? "rows" : "dense"));
  }
  put(self, "device", json_string(plan->target->device.name));
  put(self, "handles", handles);
  put(self, "slow_fallbacks", slow);
  if (plan->expanded.length) put(self, "run_as_simpler_ops", json_string(plan->expanded.text));
  if (plan->recomputed) put(self, "recomputed_ops", json_integer(plan->recomputed));
  put(self, "buckets", buckets);
}

static lk_status describe_run(inspection *self, const char *folder) {
  json_t *stored = NULL;
  LK_TRY(lk_run_read(folder, &stored));
  put(self, "settings", json_incref(json_object_get(stored, "settings")));
  put(self, "data", json_incref(json_object_get(json_object_get(stored, "data"), "sources")));
  lk_status status =
      lk_settings_inherit(&self->settings, json_object_get(stored, "settings"), false);
  if (status == LK_OK) status = lk_run_load_model(folder, stored, &self->loaded);
  json_decref(stored);
  LK_TRY(status);

  int64_t *steps = NULL;
  int total = 0;
  LK_TRY(lk_checkpoint_list(folder, &steps, &total));
  json_t *checkpoints = json_array();
  for (int i = 0; i < total; i++)
    self->failed |= json_array_append_new(checkpoints, json_integer(steps[i]));
  free(steps);
  put(self, "checkpoints", checkpoints);
  return LK_OK;
}

typedef struct capture {
  const lk_duty *duty;
  lk_graph **lowered;
} capture;

static lk_status lower_and_capture(lk_graph **graph, const void *context) {
  const capture *self = context;
  LK_TRY(lk_lower_step(graph, self->duty));
  *self->lowered = *graph;
  return LK_OK;
}

/* A plan keeps no graph, so the described one is compiled again. */
static lk_status draw_with_step(inspection *self, const char *path) {
  const lk_cached_plan *cached = updating_plan(self);
  lk_graph *step = NULL;
  lk_graph *lowered = NULL;
  lk_plan *plan = NULL;
  lk_step_size size = lk_probe_size(&self->task, 0);
  size.share = (lk_batch_share){0, cached->duty.rows, cached->duty.rows};
  LK_TRY(lk_build_step(&self->task, &size, &self->scratch, &step));
  LK_TRY(lk_compile_by(step, lower_and_capture, &(capture){&cached->duty, &lowered},
                       cached->plan->target, &plan));
  lk_plan_destroy(plan);
  return lk_draw_graphs(self->engine.model, lowered, path);
}

/* The graphs go first, as they do before a job's first step. */
static lk_status describe_memory(inspection *self, const lk_data *data) {
  lk_graph_destroy(self->adapted);
  lk_graph_destroy(self->loaded);
  self->graph = self->adapted = self->loaded = NULL;
  bool resumes = json_object_get(self->report, "checkpoints") != NULL;
  return lk_predict_memory(&self->engine, &self->task, data, resumes, self->report);
}

/* A model that cannot be trained like this is still worth describing. */
static lk_status describe_training(inspection *self, const lk_data *data, const char *dot_path) {
  LK_TRY(lk_settings_resolve(&self->settings));
  LK_TRY(lk_adapt_model(&self->settings, &self->graph, &self->adapted));
  LK_TRY(lk_world_create_alone(&self->world));
  LK_TRY(lk_engine_open_as_first_rank(&self->engine, self->world, self->graph, &self->settings));
  int64_t steps = self->settings.steps ? self->settings.steps : INT64_MAX;
  lk_status planned = lk_engine_add_task(&self->engine, &self->task, LK_TRAINING, data, steps);
  const char *cause = lk_arena_format(&self->scratch, "%s", lk_error_message());
  describe_model(self);
  LK_TRY(describe_nodes(self));
  if (planned != LK_OK) {
    put(self, "cannot_plan", json_string(cause));
    return dot_path ? lk_draw_graphs(self->engine.model, NULL, dot_path) : LK_OK;
  }
  describe_step(self);
  LK_TRY(describe_memory(self, data));
  return dot_path ? draw_with_step(self, dot_path) : LK_OK;
}

static lk_status describe(inspection *self, const char *path, const lk_data *data,
                          const char *dot_path) {
  lk_status loaded =
      lk_is_folder(path) ? describe_run(self, path) : lk_onnx_load_to_describe(path, &self->loaded);
  if (loaded != LK_OK && (loaded != LK_UNSUPPORTED || !self->loaded)) return loaded;
  self->graph = self->loaded;
  if (loaded == LK_OK) {
    LK_TRY(describe_training(self, data, dot_path));
  } else {
    LK_ALLOCATED(self->refusal = lk_arena_format(&self->scratch, "%s", lk_error_message()));
    describe_model(self);
    LK_TRY(describe_nodes(self));
    if (dot_path) LK_TRY(lk_draw_graphs(self->graph, NULL, dot_path));
  }
  LK_REQUIRE(!self->failed, "%s holds a name that is not UTF-8", path);
  return LK_OK;
}

static void print_scalar(FILE *out, const json_t *value) {
  if (json_is_string(value)) {
    fputs(json_string_value(value), out);
  } else {
    json_dumpf(value, out, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
  }
}

/* A list's items are rows, and an object's members are. */
static void print_section(FILE *out, json_t *section) {
  if (!json_is_array(section) && !json_is_object(section)) {
    fputc(' ', out);
    print_scalar(out, section);
  }
  if (json_is_array(section) && json_array_size(section) == 0) fputs(" none", out);
  for (size_t i = 0; i < json_array_size(section); i++) {
    json_t *row = json_array_get(section, i);
    fputs("\n  ", out);
    if (!json_is_object(row)) print_scalar(out, row);
    for (void *cell = json_object_iter(row); cell; cell = json_object_iter_next(row, cell)) {
      print_scalar(out, json_object_iter_value(cell));
      if (json_is_integer(json_object_iter_value(cell)))
        fprintf(out, " %s", json_object_iter_key(cell));
      if (json_object_iter_next(row, cell)) fputs("  ", out);
    }
  }
  for (void *member = json_object_iter(section); member;
       member = json_object_iter_next(section, member)) {
    fprintf(out, "\n  %-26s ", json_object_iter_key(member));
    print_scalar(out, json_object_iter_value(member));
  }
}

static lk_status render(json_t *report, bool as_json, char **text) {
  size_t length = 0;
  FILE *out = open_memstream(text, &length);
  LK_ALLOCATED(out);
  if (as_json) {
    json_dumpf(report, out, JSON_INDENT(2) | JSON_REAL_PRECISION(15));
    fputc('\n', out);
  }
  for (void *member = json_object_iter(report); member && !as_json;
       member = json_object_iter_next(report, member)) {
    for (const char *letter = json_object_iter_key(member); *letter; letter++)
      fputc(*letter == '_' ? ' ' : *letter, out);
    fputc(':', out);
    print_section(out, json_object_iter_value(member));
    fputc('\n', out);
  }
  LK_ALLOCATED(fclose(out) == 0);
  return LK_OK;
}

lk_status lk_inspect(const char *path, const lk_data *data, const lk_settings *settings,
                     bool as_json, const char *dot_path, char **out) {
  *out = NULL;
  inspection self = {.report = json_object(), .settings = lk_settings_or_defaults(settings)};
  LK_ALLOCATED(self.report);
  lk_status status = describe(&self, path, data, dot_path);
  if (status == LK_OK) status = render(self.report, as_json, out);
  if (status == LK_OK && self.refusal) status = lk_fail(LK_UNSUPPORTED, "%s", self.refusal);
  lk_engine_close(&self.engine);
  lk_world_destroy(self.world);
  lk_graph_destroy(self.adapted);
  lk_graph_destroy(self.loaded);
  lk_arena_free(&self.scratch);
  json_decref(self.report);
  return status;
}
