/* Freezes quantizers for inference: weights are stored as int8, and the limits become scales. */
#include "onnx/quantize.h"

#include "ops/quantize.h"

#include <math.h>

enum { BYTE_BITS = 8 };

/* The stored values, or no data if they are computed. */
static lk_tensor stored_values(const lk_graph *graph, lk_value value) {
  lk_tensor tensor = lk_constant_of(graph, value);
  const lk_node *weight = lk_made_by(graph, value, &lk_op_weight);
  if (weight) tensor.data = graph->weights[weight->attrs.index].data;
  if (tensor.type.dtype != LK_F32) tensor.data = NULL;
  return tensor;
}

/* ONNX divides by the scale. With a limit of 0 every value is 0, and any scale serves. */
static float scale_for(float limit, int bits) {
  float scale = (float)(limit / lk_quantized_levels(bits));
  return scale > 0 ? scale : 1;
}

static char *add_scalar(lk_onnx_draft *draft, float value) {
  lk_tensor scalar = {{.dtype = LK_F32}, lk_onnx_copy(draft, &value, sizeof value)};
  return lk_onnx_add_constant(draft, NULL, &scalar);
}

static char *add_zero_points(lk_onnx_draft *draft, lk_shape shape) {
  lk_tensor zeros = {{LK_I8, shape}, lk_arena_alloc(&draft->arena, lk_elements(&shape), 1)};
  draft->out_of_memory |= !zeros.data;
  return lk_onnx_add_constant(draft, NULL, &zeros);
}

/* Each op here has three inputs. Returns NULL after an error. */
static Pb__Node *add_op(lk_onnx_draft *draft, const char *type, char *const *inputs, char *output) {
  Pb__Node node = PB__NODE__INIT;
  node.op_type = (char *)type;
  for (int i = 0; i < 3; i++)
    lk_onnx_append(draft, (void *)&node.inputs, &node.n_inputs, inputs[i]);
  lk_onnx_append(draft, (void *)&node.outputs, &node.n_outputs, output);
  Pb__Node *added = lk_onnx_copy(draft, &node, sizeof node);
  lk_onnx_append(draft, (void *)&draft->proto.nodes, &draft->proto.n_nodes, added);
  return added;
}

/* The clip keeps -128 out, which QuantizeLinear would give and training never does. */
static lk_status freeze_activation(lk_onnx_draft *draft, const lk_node *node,
                                   const lk_tensor *range, int bits) {
  float limit = 0;
  LK_TRY(lk_require_type(&range->type, LK_F32, LK_SHAPE(LK_RANGE_SIZE), "the range"));
  LK_TRY(lk_range_limit(range, &limit));
  char *least = add_scalar(draft, -limit);
  char *most = add_scalar(draft, limit);
  char *scale = add_scalar(draft, scale_for(limit, bits));
  char *zero = add_zero_points(draft, (lk_shape){0});
  char *clipped = lk_onnx_spare_name(draft);
  char *bytes = lk_onnx_spare_name(draft);
  add_op(draft, "Clip", (char *[]){draft->names[node->inputs[0]], least, most}, clipped);
  add_op(draft, "QuantizeLinear", (char *[]){clipped, scale, zero}, bytes);
  add_op(draft, "DequantizeLinear", (char *[]){bytes, scale, zero}, draft->names[node->outputs[0]]);
  return LK_OK;
}

/* Fills `bytes`, and `scales` with one per channel. */
static lk_status round_weight(const lk_tensor *weight, lk_quantizer how, const lk_tensor *scales,
                              int8_t *bytes) {
  const float *values = weight->data;
  float *limits = scales->data;
  size_t count = lk_size(weight);
  size_t channels = lk_size(scales);
  size_t run = lk_span(&weight->type.shape, how.axis + 1, weight->type.shape.rank);
  for (size_t i = 0; i < count; i++) {
    LK_REQUIRE(isfinite(values[i]), "its weight holds %g, and so has no scale", (double)values[i]);
    limits[i / run % channels] = fmaxf(limits[i / run % channels], fabsf(values[i]));
  }
  /* In fp32 and in the order of the kernels' formula, so that near ties fall as in training. */
  float levels = (float)lk_quantized_levels(how.bits);
  for (size_t i = 0; i < count; i++) {
    float limit = limits[i / run % channels];
    bytes[i] = (int8_t)(limit > 0 ? nearbyintf(values[i] * levels / limit) : 0);
  }
  for (size_t channel = 0; channel < channels; channel++)
    limits[channel] = scale_for(limits[channel], how.bits);
  return LK_OK;
}

static lk_status freeze_weight(lk_onnx_draft *draft, const lk_node *node, const lk_tensor *weight,
                               lk_quantizer how) {
  const lk_shape *shape = &weight->type.shape;
  lk_tensor scales = {{.dtype = LK_F32}, NULL};
  if (how.axis != LK_WHOLE_TENSOR) scales.type.shape = LK_SHAPE(shape->dims[how.axis]);
  scales.data = lk_arena_alloc(&draft->arena, lk_size(&scales), sizeof(float));
  lk_tensor bytes = {{LK_I8, *shape}, lk_arena_alloc(&draft->arena, lk_size(weight), 1)};
  char *name =
      lk_arena_format(&draft->arena, "%s/int8/%d", draft->names[node->inputs[0]], node->place);
  LK_ALLOCATED(scales.data && bytes.data && name);
  LK_TRY(round_weight(weight, how, &scales, bytes.data));

  lk_onnx_append(draft, (void *)&draft->proto.initializers, &draft->proto.n_initializers,
                 lk_onnx_tensor(draft, name, &bytes));
  char *scale = lk_onnx_add_constant(draft, NULL, &scales);
  char *zero = add_zero_points(draft, scales.type.shape);
  Pb__Node *added = add_op(draft, "DequantizeLinear", (char *[]){name, scale, zero},
                           draft->names[node->outputs[0]]);
  if (added && how.axis != LK_WHOLE_TENSOR)
    lk_onnx_add_attribute(draft, added, "axis",
                          (Pb__Attribute){.type = LK_ATTRIBUTE_INTEGER, .integer = how.axis});
  return LK_OK;
}

/* A loaded quantizer's attributes have not been checked yet. */
static lk_status check_attributes(const lk_graph *graph, const lk_node *node, lk_quantizer how) {
  lk_node built = {.op = how.op, .attrs = {.axis = how.axis, .index = how.bits}};
  lk_type types[] = {{.dtype = LK_F32}, {LK_F32, LK_SHAPE(LK_RANGE_SIZE)}};
  if (how.op == &lk_op_quantize_weight) types[0] = lk_info(graph, node->inputs[0])->type;
  lk_type out;
  return how.op->infer(&built, types, &out);
}

/* The weight or the range. */
static lk_value source_of(const lk_node *quantizer) {
  return quantizer->inputs[quantizer->input_count - 1];
}

/* Gives no op unless the node is a quantizer that ONNX's ops can express. */
static lk_status find_freezable(lk_onnx_draft *draft, const lk_node *node, lk_quantizer *out) {
  *out = (lk_quantizer){0};
  if (draft->purpose != LK_FOR_INFERENCE || draft->opset < LK_QUANTIZED_OPSET) return LK_OK;
  LK_TRY(lk_quantizer_of(node, &draft->arena, out));
  if (out->op && (out->bits > BYTE_BITS || !stored_values(draft->graph, source_of(node)).data))
    out->op = NULL;
  return LK_OK;
}

lk_status lk_onnx_find_replaced(lk_onnx_draft *draft) {
  const lk_graph *graph = draft->graph;
  draft->is_replaced = lk_arena_alloc(&draft->arena, (size_t)graph->value_count, sizeof(bool));
  bool *is_read = lk_arena_alloc(&draft->arena, (size_t)graph->value_count, sizeof(bool));
  LK_ALLOCATED(draft->is_replaced && is_read);
  for (int i = 0; i < graph->result_count; i++)
    is_read[graph->results[i].value] = true;
  for (int i = 0; i < graph->node_count; i++) {
    const lk_node *node = graph->nodes[i];
    lk_quantizer how;
    LK_TRY(find_freezable(draft, node, &how));
    if (how.op) draft->is_replaced[source_of(node)] = true;
    for (int k = 0; k < node->input_count - (how.op != NULL); k++)
      is_read[node->inputs[k]] = true;
  }
  for (lk_value value = 1; value < graph->value_count; value++)
    draft->is_replaced[value] &= !is_read[value];
  return LK_OK;
}

lk_status lk_onnx_freeze_quantizer(lk_onnx_draft *draft, const lk_node *node, bool *is_added) {
  lk_quantizer how;
  LK_TRY(find_freezable(draft, node, &how));
  *is_added = how.op != NULL;
  if (!how.op) return LK_OK;
  lk_tensor stored = stored_values(draft->graph, source_of(node));
  lk_status status = check_attributes(draft->graph, node, how);
  if (status == LK_OK)
    status = how.op == &lk_op_quantize_weight ? freeze_weight(draft, node, &stored, how)
                                              : freeze_activation(draft, node, &stored, how.bits);
  return lk_node_context(status, node);
}
