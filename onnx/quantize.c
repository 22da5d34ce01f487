/* Puts quantizers into a model. It works before specialization, so that the run stores the
 * quantized model, and evaluation, resuming and export need to know nothing more. */
#include "onnx/quantize.h"

#include "onnx/lower.h"
#include "ops/quantize.h"

lk_status lk_quantizer_of(const lk_node *node, lk_arena *scratch, lk_quantizer *out) {
  static const lk_op_def *const ops[] = {&lk_op_quantize_weight, &lk_op_quantize_activation};
  const Pb__Node *proto = NULL;
  if (node->op == &lk_op_onnx) LK_ALLOCATED(proto = lk_unpack_node(node, scratch));
  *out = (lk_quantizer){0};
  for (size_t i = 0; i < LK_COUNT(ops); i++) {
    if (node->op == ops[i]) *out = (lk_quantizer){ops[i], node->attrs.axis, node->attrs.index};
    if (proto && strcmp(proto->domain, LK_ONNX_DOMAIN) == 0 &&
        strcmp(proto->op_type, ops[i]->name) == 0 && node->input_count == ops[i]->input_count)
      *out = (lk_quantizer){ops[i], (int)lk_integer_attribute(proto, "axis", 0),
                            (int)lk_integer_attribute(proto, "index", 0)};
  }
  return LK_OK;
}

/* What a node is to this pass. */
typedef struct role {
  enum { OTHER, CONVOLUTION, PRODUCT, TRANSPOSE, IDENTITY, QUANTIZER } kind;
  int channel_axes[2]; /* Of a filter, or of either operand as a matrix. */
} role;

static role role_of_imported(const Pb__Node *proto) {
  const char *type = lk_is_standard_domain(proto->domain) ? proto->op_type : "";
  if (strcmp(type, "Conv") == 0) return (role){CONVOLUTION, {0, 0}};
  if (strcmp(type, "ConvTranspose") == 0) return (role){CONVOLUTION, {0, 1}};
  if (strcmp(type, "MatMul") == 0 || strcmp(type, "Gemm") == 0)
    return (role){PRODUCT,
                  {lk_integer_attribute(proto, "transA", 0) != 0,
                   lk_integer_attribute(proto, "transB", 0) == 0}};
  if (strcmp(type, "Identity") == 0) return (role){IDENTITY};
  if (strcmp(type, "Transpose") != 0) return (role){OTHER};
  const Pb__Attribute *order = lk_find_attribute(proto, "perm");
  if (order && order->n_integers != 2) return (role){OTHER};
  return (role){!order || order->integers[0] != 0 ? TRANSPOSE : IDENTITY};
}

static lk_status role_of(const lk_node *node, lk_arena *scratch, role *out) {
  lk_quantizer quantizer;
  LK_TRY(lk_quantizer_of(node, scratch, &quantizer));
  *out = (role){quantizer.op ? QUANTIZER : OTHER};
  if (node->op == &lk_op_conv) *out = (role){CONVOLUTION, {0, 0}};
  if (node->op == &lk_op_matmul) *out = (role){PRODUCT, {0, 1}};
  if (node->op == &lk_op_transpose && node->attrs.axis_count == 2)
    *out = (role){node->attrs.axes[0] != 0 ? TRANSPOSE : IDENTITY};
  if (node->op != &lk_op_onnx || quantizer.op) return LK_OK;
  const Pb__Node *proto = lk_unpack_node(node, scratch);
  LK_ALLOCATED(proto);
  *out = role_of_imported(proto);
  return LK_OK;
}

/* Per value of the model. */
typedef struct origin {
  lk_value copy;         /* For a view of a weight, made only once something reads it in floats. */
  const lk_node *weight; /* If the value is that weight, or a view of it. */
  bool is_transposed, is_quantized;
  lk_value quantized[3]; /* By channel axis, from LK_WHOLE_TENSOR. */
} origin;

typedef struct quantizing {
  const lk_graph *model;
  lk_graph *g;
  int bits, opset, layer_count;
  origin *values;
  lk_arena scratch;
} quantizing;

/* In ONNX's own form, which unlike the builder's can be saved in any opset. ONNX Runtime 1.24
 * fails on a Transpose after a DequantizeLinear unless the order is spelled out. */
static lk_value transposed(const quantizing *pass, lk_value matrix) {
  Pb__Attribute order = PB__ATTRIBUTE__INIT;
  order.name = "perm";
  order.has_type = true;
  order.type = LK_ATTRIBUTE_INTEGERS;
  order.n_integers = 2;
  order.integers = (int64_t[]){1, 0};
  Pb__Node proto = PB__NODE__INIT;
  proto.n_inputs = 1;
  proto.inputs = (char *[]){"matrix"};
  proto.n_attributes = 1;
  proto.attributes = (Pb__Attribute *[]){&order};
  proto.op_type = "Transpose";
  lk_attrs attrs = {
      .index = pass->opset, .output_count = 1, .bytes = pb__node__get_packed_size(&proto)};
  uint8_t *packed = lk_graph_alloc(pass->g, attrs.bytes, 1);
  if (packed) pb__node__pack(&proto, packed);
  attrs.data = packed;
  return lk_emit(pass->g, &lk_op_onnx, &attrs, LK_INPUTS(matrix));
}

static lk_value copy_of(const quantizing *pass, lk_value value) {
  origin *own = &pass->values[value];
  if (own->copy || !own->weight) return own->copy;
  lk_value stored = pass->values[own->weight->outputs[0]].copy;
  own->copy = own->is_transposed ? transposed(pass, stored) : stored;
  return own->copy;
}

/* The quantizer goes on the stored weight, so that an export can store that as int8. */
static lk_value quantized_weight(const quantizing *pass, lk_value value, int axis) {
  origin *own = &pass->values[value];
  origin *stored = &pass->values[own->weight->outputs[0]];
  int stored_axis = own->is_transposed && axis != LK_WHOLE_TENSOR ? 1 - axis : axis;
  lk_value *source = &stored->quantized[stored_axis - LK_WHOLE_TENSOR];
  if (!*source) *source = lk_quantize_weight(pass->g, stored->copy, stored_axis, pass->bits);
  lk_value *view = &own->quantized[axis - LK_WHOLE_TENSOR];
  if (!*view) *view = own->is_transposed ? transposed(pass, *source) : *source;
  return *view;
}

static bool is_taken(const quantizing *pass, const char *name) {
  return lk_find_weight(pass->model, name) >= 0 || lk_find_weight(pass->g, name) >= 0;
}

/* Its range is named after the weight that first meets it. */
static lk_value quantized_activation(const quantizing *pass, lk_value value, const char *weight) {
  lk_graph *g = pass->g;
  origin *own = &pass->values[value];
  if (own->quantized[0]) return own->quantized[0];
  const char *name = lk_arena_format(g->arena, "%s" LK_RANGE_SUFFIX, weight);
  for (int use = 2; name && is_taken(pass, name); use++)
    name = lk_arena_format(g->arena, "%s" LK_RANGE_SUFFIX "_%d", weight, use);
  if (!name) return lk_graph_fail(g, lk_fail(LK_NO_MEMORY, "out of memory"));
  own->quantized[0] = lk_quantize_activation(g, own->copy, lk_moving_range(g, name), pass->bits);
  return own->quantized[0];
}

static void quantize_operands(quantizing *pass, const lk_node *node, role layer, lk_value *inputs) {
  const origin *operands[] = {&pass->values[node->inputs[0]], &pass->values[node->inputs[1]]};
  const lk_node *weight = operands[1]->weight;
  if (!weight && layer.kind == PRODUCT) weight = operands[0]->weight;
  if (!weight || !node->inputs[0] || !node->inputs[1]) return;
  for (int i = 0; i < 2; i++) {
    if (operands[i]->is_quantized) continue;
    const lk_node *own = operands[i]->weight;
    if (!own) {
      inputs[i] = quantized_activation(pass, node->inputs[i], weight->name);
      continue;
    }
    int rank = own->attrs.shape.rank;
    bool has_channels = layer.kind == PRODUCT ? rank == 2 : i == 1 && rank > 2;
    inputs[i] = quantized_weight(pass, node->inputs[i],
                                 has_channels ? layer.channel_axes[i] : LK_WHOLE_TENSOR);
  }
  pass->layer_count++;
}

/* Returns whether the node is a view of a weight in floats. */
static bool follow_weight(const quantizing *pass, const lk_node *node, role own) {
  const origin *in = &pass->values[node->input_count ? node->inputs[0] : LK_NO_VALUE];
  bool is_matrix = in->weight && in->weight->attrs.shape.rank == 2;
  bool passes_on =
      own.kind == QUANTIZER || own.kind == IDENTITY || (own.kind == TRANSPOSE && is_matrix);
  if (!passes_on || node->output_count != 1) return false;
  origin *out = &pass->values[node->outputs[0]];
  out->weight = in->weight;
  out->is_transposed = in->is_transposed != (own.kind == TRANSPOSE);
  out->is_quantized = in->is_quantized || own.kind == QUANTIZER;
  return out->weight && !out->is_quantized;
}

static lk_status copy_node(quantizing *pass, const lk_node *node, role own) {
  lk_node draft = *node;
  draft.inputs = lk_arena_alloc(&pass->scratch, (size_t)node->input_count, sizeof(lk_value));
  lk_type *types = lk_arena_alloc(&pass->scratch, (size_t)node->output_count, sizeof *types);
  LK_ALLOCATED(draft.inputs && types);
  if ((own.kind == CONVOLUTION || own.kind == PRODUCT) && node->input_count >= 2)
    quantize_operands(pass, node, own, draft.inputs);
  for (int i = 0; i < node->input_count; i++)
    if (!draft.inputs[i]) draft.inputs[i] = copy_of(pass, node->inputs[i]);
  for (int i = 0; i < node->output_count; i++)
    types[i] = lk_info(pass->model, node->outputs[i])->type;
  const lk_node *copy = lk_graph_append(pass->g, &draft, types);
  for (int i = 0; copy && i < node->output_count; i++)
    pass->values[node->outputs[i]].copy = copy->outputs[i];
  return lk_graph_status(pass->g);
}

static lk_status quantize_node(quantizing *pass, const lk_node *node) {
  if (node->op == &lk_op_weight) {
    lk_value copy = lk_graph_add_weight(pass->g, pass->model->weights[node->attrs.index]);
    pass->values[node->outputs[0]] = (origin){.copy = copy, .weight = node};
    return lk_graph_status(pass->g);
  }
  role own;
  LK_TRY(role_of(node, &pass->scratch, &own));
  pass->g->scope = node->name;
  return follow_weight(pass, node, own) ? LK_OK : copy_node(pass, node, own);
}

static lk_status quantize_all(quantizing *pass) {
  const lk_graph *model = pass->model;
  pass->opset = lk_onnx_opset_for(model);
  LK_REQUIRE(pass->opset >= LK_QUANTIZED_OPSET,
             "the model has opset %d, which has no scales per channel: export it with %d or later",
             pass->opset, LK_QUANTIZED_OPSET);
  pass->values = lk_arena_alloc(&pass->scratch, (size_t)model->value_count, sizeof *pass->values);
  LK_ALLOCATED(pass->values);
  for (int i = 0; i < model->node_count; i++)
    LK_TRY(quantize_node(pass, model->nodes[i]));
  LK_REQUIRE(
      pass->layer_count,
      "the model has no convolution or matrix product with a weight, so nothing to quantize");
  for (int i = 0; i < model->result_count; i++) {
    lk_result result = model->results[i];
    result.value = copy_of(pass, result.value);
    lk_graph_add_result(pass->g, result);
  }
  pass->g->scope = NULL;
  pass->g->objection = model->objection;
  pass->g->remarks = model->remarks;
  return lk_graph_status(pass->g);
}

lk_status lk_quantize_model(const lk_graph *model, int bits, lk_graph **out) {
  LK_TRY(lk_graph_status(model));
  LK_TRY(lk_graph_create(out));
  quantizing pass = {.model = model, .g = *out, .bits = bits};
  lk_status status = quantize_all(&pass);
  lk_arena_free(&pass.scratch);
  if (status != LK_OK) {
    lk_graph_destroy(*out);
    *out = NULL;
  }
  return lk_context(status, "--quantize");
}
