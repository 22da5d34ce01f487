#include "onnx/onnx.h"

#include "onnx/functions.h"
#include "onnx/lower.h"
#include "onnx/means.h"
#include "onnx/subgraphs.h"
#include "onnx/survey.h"
#include "runtime/file.h"

#include <inttypes.h>

typedef struct importer {
  lk_graph *g;
  lk_external_data files;
  lk_survey survey;
  int opset;
  const char *untrainable; /* Why a weight had to become a constant. */
  json_t *values;          /* By name. One that cannot be read has the reason in place of its id. */
  json_t *missing;         /* The set of what is not supported. */
  bool misses_foreign_op;
} importer;

static lk_status name_value(importer *self, const char *name, json_t *entry) {
  bool is_taken = name[0] && json_object_get(self->values, name);
  LK_ALLOCATED(json_object_set_new_nocheck(self->values, name, entry) == 0);
  LK_REQUIRE(!is_taken, "two values are named '%s'", name);
  return lk_graph_status(self->g);
}

static lk_status note_missing(importer *self, const char *what) {
  LK_ALLOCATED(json_object_set_new_nocheck(self->missing, what, json_true()) == 0);
  return LK_OK;
}

static lk_status find_value(importer *self, const char *name, lk_value *out) {
  const json_t *entry = name[0] ? json_object_get(self->values, name) : NULL;
  *out = (lk_value)json_integer_value(entry);
  LK_REQUIRE(entry || !name[0], "nothing before it makes '%s'", name);
  return json_is_string(entry) ? note_missing(self, json_string_value(entry)) : LK_OK;
}

static lk_status add_stored(importer *self, const char *name, const lk_tensor *tensor) {
  lk_initializer_role role = lk_role_of(&self->survey, name, &tensor->type);
  self->g->scope = name;
  if (role == LK_IS_PARAMETER && tensor->type.dtype != LK_F32 && !self->untrainable) {
    self->untrainable = lk_arena_format(self->g->arena,
                                        "its weight '%s' holds %s, and only float32 weights train; "
                                        "--precision chooses the type to compute in",
                                        name, lk_dtype_name(tensor->type.dtype));
    LK_ALLOCATED(self->untrainable);
  }
  if (role == LK_IS_CONSTANT || tensor->type.dtype != LK_F32)
    return name_value(self, name,
                      json_integer(lk_graph_add_constant(self->g, &tensor->type, tensor->data)));
  LK_REQUIRE(name[0] && !strchr(name, '\n'), "a weight's name must be one line, and not empty");
  lk_weight weight = {name, tensor->type.shape, role == LK_IS_PARAMETER, tensor->data};
  return name_value(self, name, json_integer(lk_graph_add_weight(self->g, weight)));
}

static lk_status import_initializer(importer *self, const Pb__Tensor *proto) {
  lk_tensor tensor;
  LK_TRY(lk_decode_tensor(proto, &self->files, self->g->arena, &tensor));
  return add_stored(self, proto->name, &tensor);
}

/* Symbols are not trusted to say which dims are equal: each is just unknown. */
static lk_status declared_type(const Pb__Value *value, lk_type *out) {
  const Pb__TensorType *proto = value->type ? value->type->tensor : NULL;
  *out =
      (lk_type){proto ? lk_dtype_from_onnx(proto->elem_type) : LK_NO_DTYPE, {.rank = LK_UNKNOWN}};
  if (!proto || out->dtype == LK_NO_DTYPE)
    return lk_fail(LK_UNSUPPORTED, "it is not a tensor of a supported type");
  if (!proto->shape) return LK_OK;
  LK_REQUIRE(proto->shape->n_dims <= LK_MAX_RANK, "it has more than %d axes", LK_MAX_RANK);
  for (out->shape.rank = 0; out->shape.rank < (int)proto->shape->n_dims; out->shape.rank++) {
    const Pb__Dim *dim = proto->shape->dims[out->shape.rank];
    out->shape.dims[out->shape.rank] = dim->has_value && dim->value >= 0 ? dim->value : LK_UNKNOWN;
  }
  return lk_shape_check(&out->shape);
}

static lk_status import_input(importer *self, const Pb__Value *input) {
  if (json_object_get(self->values, input->name))
    return LK_OK; /* Old files list initializers here. */
  lk_type type;
  LK_TRY(declared_type(input, &type));
  LK_REQUIRE(type.shape.rank != LK_UNKNOWN, "the file does not give its rank");
  return name_value(self, input->name,
                    json_integer(lk_input(self->g, input->name, type.dtype, type.shape)));
}

static lk_status import_constant(importer *self, const Pb__Node *node) {
  lk_tensor tensor;
  LK_TRY(lk_decode_constant(node, &self->files, self->g->arena, &tensor));
  if (tensor.type.dtype == LK_NO_DTYPE)
    return name_value(self, node->outputs[0], json_string("Constant with strings or sparse data"));
  if (lk_is_weight_in_node(&self->survey, node)) return add_stored(self, node->outputs[0], &tensor);
  lk_value constant = lk_graph_add_constant(self->g, &tensor.type, tensor.data);
  return name_value(self, node->outputs[0], json_integer(constant));
}

/* Gives the lost name a weight of its own again. */
static lk_status split_parameter(importer *self, const char *name, const lk_node *original) {
  const lk_weight *weight = &self->g->weights[original->attrs.index];
  lk_tensor copy = {{LK_F32, weight->shape}, NULL};
  copy.data = lk_arena_copy(self->g->arena, weight->data, lk_type_bytes(&copy.type));
  LK_ALLOCATED(copy.data);
  return add_stored(self, name, &copy);
}

static lk_status defer_node(importer *self, Pb__Node *node, const lk_value *inputs,
                            lk_value *outputs) {
  Pb__Node bare = *node;
  bare.n_metadata = 0;
  size_t bytes = pb__node__get_packed_size(&bare);
  uint8_t *packed = lk_arena_alloc(self->g->arena, bytes, 1);
  LK_ALLOCATED(packed);
  pb__node__pack(&bare, packed);
  lk_attrs attrs = {
      .index = self->opset, .output_count = (int)node->n_outputs, .data = packed, .bytes = bytes};
  lk_emit_all(self->g, &lk_op_onnx, &attrs, (int)node->n_inputs, inputs, outputs);

  const lk_onnx_op *op = lk_find_onnx_op(node);
  self->misses_foreign_op |= !op && lk_is_foreign_domain(node->domain);
  if (!op)
    LK_TRY(note_missing(
        self, lk_path_of("%s%s%s", node->domain, node->domain[0] ? "." : "", node->op_type).text));
  for (size_t i = 0; i < node->n_outputs; i++) {
    bool is_given = i == 0 || !op || op->has_many_outputs;
    LK_TRY(name_value(self, node->outputs[i],
                      is_given ? json_integer(outputs[i])
                               : json_sprintf("output %zu of %s", i, op->type)));
  }
  return LK_OK;
}

static lk_status import_node(importer *self, Pb__Node *node) {
  LK_REQUIRE(node->n_outputs > 0, "it has no output");
  self->g->scope = node->name[0] ? node->name : node->outputs[0];
  if (lk_is_constant_node(node)) return import_constant(self, node);
  LK_TRY(lk_add_captures(node, self->g->arena));
  lk_value *ids = lk_arena_alloc(self->g->arena, node->n_inputs + node->n_outputs, sizeof *ids);
  LK_ALLOCATED(ids);
  for (size_t i = 0; i < node->n_inputs; i++)
    LK_TRY(find_value(self, node->inputs[i], &ids[i]));
  const lk_node *weight = lk_made_by(self->g, ids[0], &lk_op_weight);
  if (weight && lk_is_merged_parameter(&self->survey, node))
    return split_parameter(self, node->outputs[0], weight);
  return defer_node(self, node, ids, ids + node->n_inputs);
}

static lk_status import_output(importer *self, const Pb__Value *output) {
  lk_value value = LK_NO_VALUE;
  lk_type type;
  LK_TRY(find_value(self, output->name, &value));
  if (json_object_size(self->missing)) return LK_OK;
  LK_TRY(declared_type(output, &type));
  if (value && lk_info(self->g, value)->producer->op == &lk_op_onnx)
    self->g->values[value]->type = type;
  lk_output(self->g, output->name, value);
  return lk_graph_status(self->g);
}

static lk_status refuse_missing(const importer *self) {
  lk_text list = {0};
  for (void *item = json_object_iter(self->missing); item;
       item = json_object_iter_next(self->missing, item))
    lk_text_add(&list, ", ", "%s", json_object_iter_key(item));
  if (self->misses_foreign_op)
    lk_text_add(&list, ". ",
                "An op of another domain runs only in a program that has registered it with "
                "lk_register_op()");
  return list.length ? lk_fail(LK_UNSUPPORTED, "these ops are not supported: %s", list.text)
                     : LK_OK;
}

static lk_status read_opset(const Pb__Model *model, int *out) {
  for (size_t i = 0; i < model->n_opsets; i++) {
    if (!lk_is_standard_domain(model->opsets[i]->domain)) continue;
    int64_t version = model->opsets[i]->version;
    if (version < LK_OLDEST_OPSET || version > LK_NEWEST_OPSET)
      return lk_fail(LK_UNSUPPORTED, "it has opset %" PRId64 ", and Lockstep reads %d to %d",
                     version, LK_OLDEST_OPSET, LK_NEWEST_OPSET);
    *out = (int)version;
    return LK_OK;
  }
  /* A file of other domains alone goes on, to be refused by its ops' names. */
  *out = LK_NEWEST_OPSET;
  if (model->n_opsets) return LK_OK;
  return lk_fail(LK_INVALID, "it names no ONNX opset, so it is probably cut short");
}

static int note_read(json_t *read, const char *name) {
  return name[0] ? json_object_set_new_nocheck(read, name, json_true()) : 0;
}

/* Sets `*is_live` if something reads the node, and then adds what it reads itself. */
static lk_status follow_node(const Pb__Node *node, json_t *read, lk_arena *arena, bool *is_live) {
  *is_live = node->n_outputs == 0; /* That is malformed, and is refused later. */
  for (size_t i = 0; i < node->n_outputs; i++)
    *is_live |= json_object_get(read, node->outputs[i]) != NULL;
  if (!*is_live) return LK_OK;
  Pb__Node whole = *node;
  LK_TRY(lk_context(lk_add_captures(&whole, arena), "node '%s' (%s)", node->name, node->op_type));
  for (size_t i = 0; i < whole.n_inputs; i++)
    LK_ALLOCATED(note_read(read, whole.inputs[i]) == 0);
  return LK_OK;
}

/* No output depends on a dead branch, so what it holds must not stand in the way. */
static lk_status drop_dead_nodes(Pb__Graph *graph, lk_arena *arena) {
  graph->nodes =
      (Pb__Node **)lk_arena_copy(arena, (void *)graph->nodes, graph->n_nodes * sizeof(void *));
  LK_ALLOCATED(graph->nodes);
  json_t *read = json_object();
  int failed = !read;
  for (size_t i = 0; i < graph->n_outputs; i++)
    failed |= note_read(read, graph->outputs[i]->name);
  lk_status status = failed ? lk_fail(LK_NO_MEMORY, "out of memory") : LK_OK;
  size_t first = graph->n_nodes;
  for (size_t i = graph->n_nodes; status == LK_OK && i-- > 0;) {
    bool is_live = false;
    status = follow_node(graph->nodes[i], read, arena, &is_live);
    if (is_live) graph->nodes[--first] = graph->nodes[i];
  }
  json_decref(read);
  graph->nodes += first;
  graph->n_nodes -= first;
  return status;
}

static bool draws_uniformly(const Pb__Graph *graph) {
  for (size_t i = 0; i < graph->n_nodes; i++)
    if (strstr(graph->nodes[i]->op_type, "RandomUniform")) return true;
  return false;
}

static lk_status import_model(importer *self, Pb__Model *model) {
  LK_TRY(read_opset(model, &self->opset));
  LK_TRY(lk_inline_functions(model, self->g->arena));
  Pb__Graph live = *model->graph;
  const Pb__Graph *graph = &live;
  LK_TRY(drop_dead_nodes(&live, self->g->arena));
  LK_TRY(lk_survey_model(model, &self->survey));
  LK_ALLOCATED(self->values && self->missing);
  for (size_t i = 0; i < graph->n_initializers; i++)
    LK_TRY(lk_context(import_initializer(self, graph->initializers[i]), "initializer '%s'",
                      graph->initializers[i]->name));
  for (size_t i = 0; i < graph->n_inputs; i++)
    LK_TRY(lk_context(import_input(self, graph->inputs[i]), "input '%s'", graph->inputs[i]->name));
  for (size_t i = 0; i < graph->n_nodes; i++)
    LK_TRY(lk_context(import_node(self, graph->nodes[i]), "node '%s' (%s)", graph->nodes[i]->name,
                      graph->nodes[i]->op_type));
  for (size_t i = 0; i < graph->n_outputs; i++)
    LK_TRY(
        lk_context(import_output(self, graph->outputs[i]), "output '%s'", graph->outputs[i]->name));
  LK_TRY(refuse_missing(self));
  LK_REQUIRE(graph->n_outputs > 0, "it has no output");
  self->g->scope = NULL;
  lk_judge_export(&self->survey, self->g);
  if (self->untrainable) self->g->objection = self->untrainable;
  if (draws_uniformly(graph)) LK_TRY(lk_mark_random_masks(self->g));
  return lk_graph_status(self->g);
}

static lk_status parse(const char *path, lk_mapping file, const lk_mapping *external,
                       bool keeps_unsupported, lk_graph **out) {
  *out = NULL;
  importer self = {.files = {path, external}, .values = json_object(), .missing = json_object()};
  lk_status status = lk_graph_create(&self.g);
  Pb__Model *model = NULL;
  if (status == LK_OK) status = lk_unpack_model(file, self.g->arena, &model);
  if (status == LK_OK) status = import_model(&self, model);
  bool is_kept = keeps_unsupported && status == LK_UNSUPPORTED && json_object_size(self.missing);
  lk_external_close(&self.files);
  json_decref(self.values);
  json_decref(self.missing);
  json_decref(self.survey.roles);
  if (status == LK_OK || is_kept) {
    *out = self.g;
  } else {
    lk_graph_destroy(self.g);
  }
  return lk_context(status, "%s", path);
}

lk_status lk_onnx_parse(const char *path, lk_mapping file, const lk_mapping *external,
                        lk_graph **out) {
  return parse(path, file, external, false, out);
}

static lk_status load(const char *path, bool keeps_unsupported, lk_graph **out) {
  *out = NULL;
  lk_mapping file;
  LK_TRY(lk_map_file(path, &file));
  lk_status status = parse(path, file, NULL, keeps_unsupported, out);
  lk_unmap(&file);
  return status;
}

lk_status lk_onnx_load(const char *path, lk_graph **out) {
  return load(path, false, out);
}

lk_status lk_onnx_load_to_describe(const char *path, lk_graph **out) {
  return load(path, true, out);
}
