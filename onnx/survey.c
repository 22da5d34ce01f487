#include "onnx/survey.h"

#include "runtime/file.h"

#include <ctype.h>
#include <stdlib.h>

#define KIND_KEY "pkg.torch.export.graph_signature.InputSpec.kind"
#define SIGNATURE_KEY "pkg.torch.export.ExportedProgram.graph_signature"
#define SOURCE_NODE_KEY "pkg.torch.onnx.fx_node"

static bool starts_with(const char *text, const char *start) {
  return strncmp(text, start, strlen(start)) == 0;
}

static const char *signature_of(const Pb__Graph *graph) {
  return lk_find_entry(graph->n_metadata, graph->metadata, SIGNATURE_KEY);
}

static int set_role(lk_survey *survey, const char *name, size_t length, lk_initializer_role role) {
  return json_object_setn_new_nocheck(survey->roles, name, length, json_integer(role));
}

static int read_kinds(lk_survey *survey, size_t count, Pb__Value *const *values) {
  int failed = 0;
  for (size_t i = 0; i < count; i++) {
    const char *kind = lk_find_entry(values[i]->n_metadata, values[i]->metadata, KIND_KEY);
    if (!kind) continue;
    bool trains = survey->source == LK_BY_DYNAMO && strcmp(kind, "PARAMETER") == 0;
    lk_initializer_role role = trains ? LK_IS_PARAMETER : LK_IS_BUFFER;
    if (strcmp(kind, "CONSTANT_TENSOR") == 0) role = LK_IS_CONSTANT;
    failed |= set_role(survey, values[i]->name, strlen(values[i]->name), role);
  }
  return failed;
}

/* The inputs that decide a shape or a setting, as a mask. */
static unsigned setting_inputs(const Pb__Node *node) {
  static const struct {
    const char *type;
    unsigned inputs;
  } ops[] = {{"Resize", ~1U}, {"Upsample", ~1U},       {"Reshape", ~1U},
             {"Expand", ~1U}, {"Slice", ~1U},          {"Tile", ~1U},
             {"Pad", ~1U},    {"OneHot", ~1U},         {"Dropout", ~1U},
             {"Range", ~0U},  {"ConstantOfShape", ~0U}};
  for (size_t i = 0; i < LK_COUNT(ops); i++)
    if (lk_is_onnx_op(node, ops[i].type)) return ops[i].inputs;
  return 0;
}

/* Some writers store settings, such as a Resize's scales, as they store weights. Walking backwards,
 * this marks all that a setting is computed from. */
static int mark_settings(lk_survey *survey) {
  const Pb__Graph *graph = survey->model->graph;
  int failed = 0;
  for (size_t i = graph->n_nodes; i-- > 0;) {
    const Pb__Node *node = graph->nodes[i];
    const json_t *role = node->n_outputs ? json_object_get(survey->roles, node->outputs[0]) : NULL;
    unsigned inputs = setting_inputs(node);
    if (role && json_integer_value(role) == LK_IS_CONSTANT)
      inputs = lk_is_onnx_op(node, "CastLike") ? 1 : ~0U;
    if (lk_is_onnx_op(node, "Shape") || lk_is_onnx_op(node, "Size")) continue;
    for (size_t k = 0; k < node->n_inputs; k++)
      if (node->inputs[k][0] && lk_mask_has(inputs, (int)LK_MIN(k, 31)))
        failed |= set_role(survey, node->inputs[k], strlen(node->inputs[k]), LK_IS_CONSTANT);
  }
  return failed;
}

lk_status lk_survey_model(const Pb__Model *model, lk_survey *out) {
  const Pb__Graph *graph = model->graph;
  const char *list = lk_find_entry(model->n_metadata, model->metadata, LK_TRAINABLE_KEY);
  *out = (lk_survey){model,
                     strcmp(model->producer_name, "pytorch") == 0 ? LK_BY_TORCHSCRIPT : LK_BY_GUESS,
                     json_object()};
  if (signature_of(graph)) out->source = LK_BY_DYNAMO;
  if (list) out->source = LK_BY_LIST;

  int failed = !out->roles;
  if (signature_of(graph)) failed |= read_kinds(out, graph->n_values, graph->values);
  if (out->source == LK_BY_GUESS) failed |= mark_settings(out);
  for (size_t length = 0; list && *list; list += length + (list[length] != '\0')) {
    length = strcspn(list, "\n");
    failed |= set_role(out, list, length, LK_IS_PARAMETER);
  }
  for (size_t i = 0; i < graph->n_nodes; i++) {
    const Pb__Node *node = graph->nodes[i];
    for (size_t k = 3; lk_is_onnx_op(node, "BatchNormalization") && k < node->n_inputs; k++)
      failed |= set_role(out, node->inputs[k], strlen(node->inputs[k]), LK_IS_BUFFER);
  }
  LK_ALLOCATED(!failed);
  return LK_OK;
}

lk_initializer_role lk_role_of(const lk_survey *survey, const char *name, const lk_type *type) {
  if (!lk_is_float(type->dtype)) return LK_IS_CONSTANT;
  const json_t *role = json_object_get(survey->roles, name);
  if (role) return (lk_initializer_role)json_integer_value(role);
  /* TorchScript and Lockstep keep their constants in nodes. Other writers keep rates and exponents
   * here, and dynamo tags whatever is not one. */
  const char *producer = survey->model->producer_name;
  bool stores_weights_only = strcmp(producer, "pytorch") == 0 || strcmp(producer, "lockstep") == 0;
  if (signature_of(survey->model->graph) || (type->shape.rank == 0 && !stores_weights_only))
    return LK_IS_CONSTANT;
  return survey->source == LK_BY_LIST ? LK_IS_BUFFER : LK_IS_PARAMETER;
}

/* paddle2onnx leaves weights their names, and starts those of its own values in these ways. */
bool lk_is_weight_in_node(const lk_survey *survey, const Pb__Node *node) {
  const char *name = node->outputs[0];
  return survey->source == LK_BY_GUESS && strstr(survey->model->graph->name, "PaddlePaddle") &&
         !starts_with(name, "helper.") && !starts_with(name, "p2o.") && !starts_with(name, "auto.");
}

/* TorchScript's own values are named by a path or a number. A parameter's name may start with one,
 * as "0.weight" does in an nn.Sequential. */
bool lk_is_merged_parameter(const lk_survey *survey, const Pb__Node *node) {
  const char *name = node->outputs[0];
  return survey->source == LK_BY_TORCHSCRIPT && lk_is_onnx_op(node, "Identity") && name[0] != '/' &&
         name[strspn(name, "0123456789")] != '\0';
}

/* ---- Objections ---- */

static bool has_initializer(const Pb__Graph *graph, const char *name, size_t length) {
  for (size_t i = 0; i < graph->n_initializers; i++)
    if (strlen(graph->initializers[i]->name) == length &&
        strncmp(graph->initializers[i]->name, name, length) == 0)
      return true;
  return false;
}

static bool some_node_reads(const Pb__Graph *graph, const char *placeholder, size_t length) {
  for (size_t i = 0; i < graph->n_nodes; i++) {
    const char *text =
        lk_find_entry(graph->nodes[i]->n_metadata, graph->nodes[i]->metadata, SOURCE_NODE_KEY);
    while (text && (text = strchr(text, '%'))) {
      text++;
      if (strncmp(text, placeholder, length) == 0 && text[length] != '_' &&
          !isalnum((unsigned char)text[length]))
        return true;
    }
  }
  return false;
}

/* The optimizer drops a bias of zeros by rewriting its layer's node, which then names no source. */
static bool is_dropped_bias(const Pb__Graph *graph, const char *name, size_t length) {
  if (!lk_ends_with(lk_path_of(".%.*s", (int)length, name).text, ".bias")) return false;
  lk_path weight = lk_path_of("%.*sweight", (int)(length - strlen("bias")), name);
  for (size_t i = 0; i < graph->n_nodes; i++) {
    const Pb__Node *node = graph->nodes[i];
    if (node->n_inputs > 1 && strcmp(node->inputs[1], weight.text) == 0 &&
        !lk_find_entry(node->n_metadata, node->metadata, SOURCE_NODE_KEY))
      return true;
  }
  return false;
}

/* Returns whether any parameter lacks an initializer. A tied or unused one does too, harmlessly,
 * but then no node came from reading it. */
static bool find_lost_parameters(const Pb__Graph *graph, lk_text *faults) {
  static const char marker[] = ": PARAMETER target='";
  const char *signature = signature_of(graph);
  bool lacks_any = false;
  for (const char *found = signature; (found = strstr(found, marker));) {
    const char *placeholder = found;
    while (placeholder > signature && !isspace((unsigned char)placeholder[-1]))
      placeholder--;
    size_t placeholder_length = (size_t)(found - placeholder);
    found += strlen(marker);
    size_t length = strcspn(found, "'");
    if (has_initializer(graph, found, length)) continue;
    lacks_any = true;
    if (some_node_reads(graph, placeholder, placeholder_length) ||
        is_dropped_bias(graph, found, length)) {
      lk_text_add(faults, "; ", "the parameter '%.*s' was merged with another or folded away",
                  (int)length, found);
      break;
    }
  }
  return lacks_any;
}

/* Dynamo leaves shapes and rates untagged too. So integers are never suspected of coming from a
 * parameter, and single numbers only where one is missing. */
static bool is_folded(const lk_survey *survey, const Pb__Tensor *tensor, bool lacks_parameter) {
  if (!lk_is_float(lk_dtype_from_onnx(tensor->data_type))) return false;
  if (survey->source != LK_BY_DYNAMO) return starts_with(tensor->name, "onnx::");
  return !json_object_get(survey->roles, tensor->name) && (tensor->n_dims > 0 || lacks_parameter);
}

static void find_folded_parameters(const lk_survey *survey, bool lacks_parameter, lk_text *faults) {
  const Pb__Graph *graph = survey->model->graph;
  for (size_t i = 0; i < graph->n_initializers; i++) {
    if (!is_folded(survey, graph->initializers[i], lacks_parameter)) continue;
    const char *name = graph->initializers[i]->name;
    const char *what = starts_with(name, "onnx::Conv")
                           ? "batch norm was folded into convolutions"
                           : "the exporter folded weights into new values";
    lk_text_add(faults, "; ", "%s, such as '%s'", what, name);
    return;
  }
}

/* An optimizer that ran after the export keeps the list, but not what it names. */
static void find_stale_names(const lk_survey *survey, lk_graph *imported, lk_text *faults) {
  json_t *roles = survey->roles;
  for (void *item = json_object_iter(roles); item; item = json_object_iter_next(roles, item)) {
    const char *name = json_object_iter_key(item);
    bool is_listed = name[0] && json_integer_value(json_object_iter_value(item)) == LK_IS_PARAMETER;
    if (is_listed && !lk_has_leaf(imported, name)) {
      lk_text_add(faults, "; ", LK_TRAINABLE_KEY " names '%s', which is no weight of the file",
                  name);
      return;
    }
  }
}

static const char *objection_to(const lk_survey *survey, lk_graph *imported) {
  const Pb__Graph *graph = survey->model->graph;
  size_t norms = 0;
  size_t training_norms = 0;
  for (size_t i = 0; i < graph->n_nodes; i++) {
    if (!lk_is_onnx_op(graph->nodes[i], "BatchNormalization")) continue;
    norms++;
    training_norms += lk_is_training_norm(graph->nodes[i]);
  }
  lk_text faults = {0};
  if (norms && !training_norms)
    lk_text_add(&faults, "; ", "every batch norm is in eval mode, and would stay frozen");
  bool by_dynamo = survey->source == LK_BY_DYNAMO;
  if (by_dynamo && !norms && strstr(signature_of(graph), "running_mean'"))
    lk_text_add(&faults, "; ", "batch norm was folded into convolutions");
  bool lacks_parameter = by_dynamo && find_lost_parameters(graph, &faults);
  find_folded_parameters(survey, lacks_parameter, &faults);
  if (survey->source == LK_BY_LIST) find_stale_names(survey, imported, &faults);
  return faults.length ? lk_graph_copy_text(imported, faults.text) : NULL;
}

/* ---- Remarks ---- */

static bool equal_or_transposed(const lk_weight *a, const lk_weight *b) {
  size_t rows = (size_t)a->shape.dims[0];
  size_t columns = (size_t)a->shape.dims[1];
  if (lk_shape_equal(&a->shape, &b->shape) &&
      memcmp(a->data, b->data, rows * columns * sizeof(float)) == 0)
    return true;
  if (!lk_shape_equal(&b->shape, &LK_SHAPE(a->shape.dims[1], a->shape.dims[0]))) return false;
  for (size_t i = 0; i < rows * columns; i++)
    if (a->data[i] != b->data[i % columns * rows + i / columns]) return false;
  return true;
}

static int by_first_value(const void *left, const void *right) {
  const lk_weight *a = *(const lk_weight *const *)left;
  const lk_weight *b = *(const lk_weight *const *)right;
  int order = memcmp((const void *)a->data, (const void *)b->data, sizeof(float));
  return order ? order : (a > b) - (a < b);
}

/* Matrices that start from the same random values were probably one tied weight. */
static void find_copies(lk_graph *graph, lk_text *remarks) {
  const lk_weight **matrices =
      (const lk_weight **)lk_graph_alloc(graph, (size_t)graph->weight_count, sizeof *matrices);
  size_t count = 0;
  for (int i = 0; matrices && i < graph->weight_count; i++) {
    const lk_weight *weight = &graph->weights[i];
    size_t size = lk_elements(&weight->shape);
    bool varies = size > 1 && weight->data[0] != weight->data[size - 1];
    if (weight->trainable && weight->shape.rank == 2 && varies) matrices[count++] = weight;
  }
  if (count) qsort((void *)matrices, count, sizeof *matrices, by_first_value);
  for (size_t i = 1; i < count; i++) {
    if (!equal_or_transposed(matrices[i - 1], matrices[i])) continue;
    lk_text_add(remarks, "\n",
                "'%s' and '%s' hold the same values but train apart; if they were one tied weight, "
                "the export lost the tie",
                matrices[i - 1]->name, matrices[i]->name);
    return;
  }
}

static bool has_input(const Pb__Node *node, size_t index) {
  return index < node->n_inputs && node->inputs[index][0];
}

void lk_judge_export(const lk_survey *survey, lk_graph *graph) {
  const Pb__Graph *proto = survey->model->graph;
  size_t dropouts = 0;
  size_t modeless = 0;
  for (size_t i = 0; i < proto->n_nodes; i++) {
    const Pb__Node *node = proto->nodes[i];
    if (!lk_is_onnx_op(node, "Dropout")) continue;
    dropouts++;
    modeless += has_input(node, 1) && !has_input(node, 2);
  }
  lk_text remarks = {0};
  if (modeless)
    lk_text_add(&remarks, "\n",
                "%zu Dropout node(s) have a rate but no training_mode, and count as active",
                modeless);
  if (survey->source != LK_BY_LIST && dropouts == 0)
    lk_text_add(&remarks, "\n", "the model has no Dropout node; an export in eval mode drops them");
  if (survey->source == LK_BY_TORCHSCRIPT || survey->source == LK_BY_GUESS)
    lk_text_add(&remarks, "\n",
                "the file does not say which weights to train, so all but running statistics are: "
                "`lockstep inspect` lists them, and --freeze leaves some out");
  find_copies(graph, &remarks);
  graph->remarks = remarks.length ? lk_graph_copy_text(graph, remarks.text) : NULL;
  graph->objection = objection_to(survey, graph);
}
