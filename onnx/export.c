#include "onnx/onnx.h"

#include "onnx/lower.h"
#include "onnx/quantize.h"
#include "onnx/subgraphs.h"
#include "runtime/file.h"

#include <jansson.h>
#include <libgen.h>

/* Protobuf's readers stop at 2 GiB. */
#define INLINE_LIMIT ((size_t)1800 << 20)

/* ONNX has one set of names for inputs, weights and outputs. */
static lk_status check_output_name(const lk_onnx_draft *draft, const lk_result *result) {
  for (lk_value value = 1; value < draft->graph->value_count; value++) {
    const char *name = draft->names[value];
    LK_REQUIRE(value == result->value || !name || strcmp(name, result->name) != 0,
               "the output '%s' has the name of an input or weight: give it another", name);
  }
  return LK_OK;
}

/* Subgraphs are saved as they came, so the values that they capture must keep their names. */
static lk_status name_captures(lk_onnx_draft *draft, const lk_node *node) {
  const Pb__Node *proto = lk_unpack_node(node, &draft->arena);
  LK_ALLOCATED(proto);
  for (size_t i = lk_own_input_count(proto); i < proto->n_inputs; i++) {
    draft->names[node->inputs[i]] = proto->inputs[i];
    lk_onnx_append(draft, (void *)&draft->captures, &draft->capture_count, proto->inputs[i]);
  }
  return LK_OK;
}

/* Leaves keep their names, and an output gives its own to the value unless that has one. */
static lk_status name_values(lk_onnx_draft *draft) {
  const lk_graph *graph = draft->graph;
  draft->names = (char **)lk_arena_alloc(&draft->arena, (size_t)graph->value_count, sizeof(char *));
  LK_ALLOCATED(draft->names);
  draft->names[LK_NO_VALUE] = "";
  for (lk_value value = 1; value < graph->value_count; value++) {
    const lk_node *node = lk_info(graph, value)->producer;
    if (node->op == &lk_op_input || node->op == &lk_op_weight)
      draft->names[value] = (char *)node->name;
  }
  for (int i = 0; i < graph->node_count; i++)
    if (graph->nodes[i]->op == &lk_op_onnx) LK_TRY(name_captures(draft, graph->nodes[i]));
  for (int i = 0; i < graph->result_count; i++)
    LK_TRY(check_output_name(draft, &graph->results[i]));
  for (int i = 0; i < graph->result_count; i++)
    if (!draft->names[graph->results[i].value])
      draft->names[graph->results[i].value] = (char *)graph->results[i].name;
  for (lk_value value = 1; value < graph->value_count; value++)
    if (!draft->names[value]) draft->names[value] = lk_onnx_spare_name(draft);
  LK_ALLOCATED(!draft->out_of_memory);
  return LK_OK;
}

/* Runtimes take equal symbols for equal dims, and axis 0 is sure to be the batch in inputs only. */
static Pb__Value *describe_value(lk_onnx_draft *draft, const char *name, const lk_type *type,
                                 bool is_input) {
  Pb__Shape shape = PB__SHAPE__INIT;
  for (int axis = 0; axis < type->shape.rank; axis++) {
    Pb__Dim dim = PB__DIM__INIT;
    dim.value = type->shape.dims[axis];
    dim.has_value = dim.value != LK_UNKNOWN;
    if (!dim.has_value && axis == 0 && is_input) dim.symbol = "batch";
    lk_onnx_append(draft, (void *)&shape.dims, &shape.n_dims,
                   lk_onnx_copy(draft, &dim, sizeof dim));
  }
  Pb__TensorType tensor = PB__TENSOR_TYPE__INIT;
  tensor.has_elem_type = true;
  /* A node built on an imported one has no known type, and what is trained is fp32. */
  tensor.elem_type = lk_dtype_to_onnx(type->dtype == LK_NO_DTYPE ? LK_F32 : type->dtype);
  if (type->shape.rank != LK_UNKNOWN) tensor.shape = lk_onnx_copy(draft, &shape, sizeof shape);
  Pb__Type any = PB__TYPE__INIT;
  any.tensor = lk_onnx_copy(draft, &tensor, sizeof tensor);
  Pb__Value value = PB__VALUE__INIT;
  value.name = (char *)name;
  value.type = lk_onnx_copy(draft, &any, sizeof any);
  return lk_onnx_copy(draft, &value, sizeof value);
}

static lk_status add_node(lk_onnx_draft *draft, const lk_node *node) {
  Pb__Graph *proto = &draft->proto;
  lk_value value = node->outputs[0];
  lk_tensor tensor = lk_constant_of(draft->graph, value);
  if (draft->is_replaced[value]) return LK_OK;
  if (node->op == &lk_op_input) {
    lk_onnx_append(draft, (void *)&proto->inputs, &proto->n_inputs,
                   describe_value(draft, node->name, &tensor.type, true));
  } else if (node->op == &lk_op_weight) {
    tensor.data = draft->graph->weights[node->attrs.index].data;
    lk_onnx_append(draft, (void *)&proto->initializers, &proto->n_initializers,
                   lk_onnx_tensor(draft, node->name, &tensor));
  } else if (node->op == &lk_op_constant) {
    lk_onnx_add_constant(draft, draft->names[value], &tensor);
  } else {
    bool is_added = false;
    LK_TRY(lk_onnx_freeze_quantizer(draft, node, &is_added));
    return is_added ? LK_OK : lk_onnx_add_node(draft, node);
  }
  return LK_OK;
}

static void add_output(lk_onnx_draft *draft, const lk_result *result) {
  Pb__Graph *proto = &draft->proto;
  if (strcmp(draft->names[result->value], result->name) != 0) {
    Pb__Node alias = PB__NODE__INIT;
    alias.op_type = "Identity";
    lk_onnx_append(draft, (void *)&alias.inputs, &alias.n_inputs, draft->names[result->value]);
    lk_onnx_append(draft, (void *)&alias.outputs, &alias.n_outputs, result->name);
    lk_onnx_append(draft, (void *)&proto->nodes, &proto->n_nodes,
                   lk_onnx_copy(draft, &alias, sizeof alias));
  }
  const lk_type *type = &lk_info(draft->graph, result->value)->type;
  lk_onnx_append(draft, (void *)&proto->outputs, &proto->n_outputs,
                 describe_value(draft, result->name, type, false));
}

/* Dropout leaves its rate behind when it goes, and runtimes warn of each unread constant. */
static lk_status drop_unread_constants(lk_onnx_draft *draft) {
  Pb__Graph *proto = &draft->proto;
  json_t *read = json_object();
  int failed = !read;
  for (size_t i = 0; i < draft->capture_count; i++)
    failed |= json_object_set_new_nocheck(read, draft->captures[i], json_true());
  for (size_t i = 0; i < proto->n_outputs; i++)
    failed |= json_object_set_new_nocheck(read, proto->outputs[i]->name, json_true());
  for (size_t i = 0; i < proto->n_nodes; i++)
    for (size_t k = 0; k < proto->nodes[i]->n_inputs; k++)
      failed |= json_object_set_new_nocheck(read, proto->nodes[i]->inputs[k], json_true());
  size_t kept = 0;
  for (size_t i = 0; i < proto->n_nodes; i++) {
    Pb__Node *node = proto->nodes[i];
    if (!lk_is_constant_node(node) || json_object_get(read, node->outputs[0]))
      proto->nodes[kept++] = node;
  }
  proto->n_nodes = kept;
  json_decref(read);
  LK_ALLOCATED(!failed);
  return LK_OK;
}

static void add_entry(lk_onnx_draft *draft, Pb__Entry ***entries, size_t *count, const char *key,
                      const char *value) {
  Pb__Entry entry = PB__ENTRY__INIT;
  entry.key = (char *)key;
  entry.value = (char *)value;
  draft->out_of_memory |= !value;
  lk_onnx_append(draft, (void *)entries, count, lk_onnx_copy(draft, &entry, sizeof entry));
}

static void add_opset(lk_onnx_draft *draft, Pb__Model *model, const char *domain, int version) {
  Pb__Opset opset = PB__OPSET__INIT;
  opset.domain = (char *)domain;
  opset.has_version = true;
  opset.version = version;
  lk_onnx_append(draft, (void *)&model->opsets, &model->n_opsets,
                 lk_onnx_copy(draft, &opset, sizeof opset));
}

static char *trainable_list(lk_onnx_draft *draft) {
  const lk_graph *graph = draft->graph;
  size_t bytes = 1;
  for (int i = 0; i < graph->weight_count; i++)
    bytes += strlen(graph->weights[i].name) + 1;
  char *list = lk_arena_alloc(&draft->arena, bytes, 1);
  char *end = list;
  for (int i = 0; list && i < graph->weight_count; i++)
    if (graph->weights[i].trainable)
      end = stpcpy(stpcpy(end, end == list ? "" : "\n"), graph->weights[i].name);
  return list;
}

static lk_status move_weights_out(lk_onnx_draft *draft, const char *path) {
  lk_path data_path = lk_path_of("%s.data", path);
  lk_writer writer;
  lk_writer_open(&writer, data_path.text);
  const char *location = lk_arena_format(&draft->arena, "%s", basename(data_path.text));
  size_t offset = 0;
  for (size_t i = 0; i < draft->proto.n_initializers; i++) {
    Pb__Tensor *tensor = draft->proto.initializers[i];
    size_t bytes = tensor->raw_data.len;
    lk_writer_write(&writer, tensor->raw_data.data, bytes);
    tensor->has_raw_data = false;
    tensor->has_data_location = true;
    tensor->data_location = LK_DATA_IS_EXTERNAL;
    add_entry(draft, &tensor->external_data, &tensor->n_external_data, "location", location);
    add_entry(draft, &tensor->external_data, &tensor->n_external_data, "offset",
              lk_arena_format(&draft->arena, "%zu", offset));
    add_entry(draft, &tensor->external_data, &tensor->n_external_data, "length",
              lk_arena_format(&draft->arena, "%zu", bytes));
    offset += bytes;
  }
  return lk_writer_close(&writer, LK_OK);
}

typedef struct file_buffer {
  ProtobufCBuffer base;
  lk_writer writer;
} file_buffer;

static void append_to_file(ProtobufCBuffer *buffer, size_t bytes, const uint8_t *data) {
  lk_writer_write(&((file_buffer *)buffer)->writer, data, bytes);
}

/* The oldest IR version that knows the opset, so that older runtimes load the file. */
static int ir_version_for(int opset) {
  static const int first_opset_of[] = {[9] = 19, [10] = 21, [11] = 23, [12] = 24, [13] = 25};
  int version = 8;
  while (version + 1 < (int)LK_COUNT(first_opset_of) && first_opset_of[version + 1] <= opset)
    version++;
  return version;
}

static lk_status write_model(lk_onnx_draft *draft, const char *path, size_t inline_limit) {
  LK_TRY(name_values(draft));
  LK_TRY(lk_onnx_find_replaced(draft));
  for (int i = 0; i < draft->graph->node_count; i++)
    LK_TRY(add_node(draft, draft->graph->nodes[i]));
  for (int i = 0; i < draft->graph->result_count; i++)
    add_output(draft, &draft->graph->results[i]);
  LK_ALLOCATED(!draft->out_of_memory);
  if (draft->purpose == LK_FOR_INFERENCE) LK_TRY(drop_unread_constants(draft));

  Pb__Model model = PB__MODEL__INIT;
  model.has_ir_version = true;
  model.ir_version = ir_version_for(draft->opset);
  model.producer_name = "lockstep";
  model.producer_version = (char *)lk_version();
  model.graph = &draft->proto;
  draft->proto.name = "model";
  add_opset(draft, &model, "", draft->opset);
  if (draft->uses_own_domain) add_opset(draft, &model, LK_ONNX_DOMAIN, 1);
  for (size_t i = 0; i < draft->custom_domain_count; i++) {
    const lk_custom_op *op = draft->custom_domains[i];
    add_opset(draft, &model, op->domain, LK_MAX(op->version, 1));
  }
  add_entry(draft, &model.metadata, &model.n_metadata, LK_TRAINABLE_KEY, trainable_list(draft));
  LK_ALLOCATED(!draft->out_of_memory);
  if (pb__model__get_packed_size(&model) > inline_limit) LK_TRY(move_weights_out(draft, path));
  LK_ALLOCATED(!draft->out_of_memory);

  file_buffer buffer = {.base = {append_to_file}};
  lk_writer_open(&buffer.writer, path);
  pb__model__pack_to_buffer(&model, &buffer.base);
  return lk_writer_close(&buffer.writer, LK_OK);
}

lk_status lk_onnx_save(const lk_graph *graph, lk_purpose purpose, const char *path,
                       size_t inline_limit) {
  LK_TRY(lk_graph_status(graph));
  LK_REQUIRE(graph->result_count > 0, "the graph has no output: name one with lk_output()");
  lk_onnx_draft draft = {.graph = graph,
                         .purpose = purpose,
                         .opset = lk_onnx_opset_for(graph),
                         .proto = PB__GRAPH__INIT};
  lk_status status = write_model(&draft, path, inline_limit);
  lk_arena_free(&draft.arena);
  return status;
}

lk_status lk_graph_save(const lk_graph *graph, lk_purpose purpose, const char *path) {
  return lk_onnx_save(graph, purpose, path, INLINE_LIMIT);
}
