#include "onnx/custom_ops.h"
#include "onnx/means.h"
#include "onnx/onnx.h"
#include "onnx/own_ops.h"

#include <inttypes.h>
#include <limits.h>

// clang-format off
const lk_onnx_op *const lk_onnx_tables[] = {
    lk_onnx_math_ops,
    lk_onnx_activation_ops,
    lk_onnx_logic_ops,
    lk_onnx_reduction_ops,
    lk_onnx_shape_ops,
    lk_onnx_indexing_ops,
    lk_onnx_loss_ops,
    lk_onnx_quantized_ops,
    lk_onnx_random_ops,
    lk_onnx_layer_ops,
    lk_onnx_conv_ops,
    lk_onnx_pool_ops,
    lk_onnx_resize_ops,
    lk_onnx_sampling_ops,
    lk_onnx_norm_ops,
    lk_onnx_attention_ops,
    lk_onnx_recurrent_ops,
    lk_onnx_einsum_ops,
    lk_onnx_control_ops,
    lk_onnx_sequence_ops,
    NULL,
};
// clang-format on

const lk_onnx_op *lk_find_onnx_op(const Pb__Node *node) {
  if (lk_is_foreign_domain(node->domain))
    return lk_find_custom_op(node->domain, node->op_type) ? &lk_onnx_custom_op : NULL;
  if (!lk_is_standard_domain(node->domain) && lk_find_own_op(node->op_type)) return &lk_onnx_own_op;
  for (size_t i = 0; lk_onnx_tables[i]; i++)
    for (const lk_onnx_op *op = lk_onnx_tables[i]; op->type; op++)
      if (strcmp(op->type, node->op_type) == 0) return op;
  return NULL;
}

Pb__Node *lk_unpack_node(const lk_node *node, lk_arena *arena) {
  ProtobufCAllocator allocator = lk_proto_allocator(arena);
  return pb__node__unpack(&allocator, node->attrs.bytes, node->attrs.data);
}

lk_status lk_lower_node(lk_onnx_call *call) {
  call->op = lk_find_onnx_op(call->proto);
  if (!call->op) return lk_fail(LK_UNSUPPORTED, "the op %s is not supported", call->proto->op_type);
  if (!lk_is_standard_domain(call->proto->domain)) call->opset = LK_NEWEST_OPSET;
  LK_REQUIRE(lk_onnx_input(call, 0) || call->op->may_lack_input, "it has no input");
  for (int i = 0; !call->op->takes_sequences && i < call->input_count; i++)
    LK_REQUIRE(!lk_made_by(call->g, call->inputs[i], &lk_op_onnx_sequence), "it takes no sequence");
  return call->op->lower(call);
}

lk_status lk_onnx_count_unrolled(const lk_onnx_call *call, int64_t more) {
  enum { MOST_UNROLLED = 100000 };
  call->g->unrolled += more;
  if (call->g->unrolled <= MOST_UNROLLED) return LK_OK;
  return lk_fail(LK_UNSUPPORTED, "the model's loops would be unrolled into over %d ONNX nodes",
                 MOST_UNROLLED);
}

static void expand(lk_graph *g, const lk_node *node, lk_value *out) {
  Pb__Node *proto = lk_unpack_node(node, g->arena);
  if (!proto) {
    lk_graph_fail(g, lk_fail(LK_NO_MEMORY, "out of memory"));
    return;
  }
  lk_onnx_call call = {.g = g,
                       .proto = proto,
                       .opset = node->attrs.index,
                       .input_count = node->input_count,
                       .output_count = node->output_count,
                       .inputs = node->inputs,
                       .outputs = out};
  bool uses_means = !g->training && !g->as_written;
  lk_status status =
      uses_means ? lk_use_mean(proto, (lk_mask_part)node->attrs.step, g->arena) : LK_OK;
  if (status == LK_OK) status = lk_lower_node(&call);
  /* One of our own ops has refused, under a name that the file does not use. */
  if (g->error) g->error = lk_arena_format(g->arena, "in %s, %s", proto->op_type, g->error);
  lk_graph_fail(g, lk_context(status, "node '%s' (%s)", node->name, proto->op_type));
}

const lk_op_def lk_op_onnx = {
    .name = "onnx",
    .input_count = LK_VARIADIC,
    .output_count = LK_VARIADIC,
    .optional_inputs = ~0U,
    .traits = LK_SUGAR,
    .expand = expand,
};

int lk_onnx_find_output(const lk_node *node, const char *name, lk_arena *scratch) {
  const Pb__Node *proto = node->op == &lk_op_onnx ? lk_unpack_node(node, scratch) : NULL;
  for (size_t i = 0; proto && i < proto->n_outputs; i++)
    if (strcmp(proto->outputs[i], name) == 0) return (int)i;
  return -1;
}

lk_status lk_onnx_constant(const lk_onnx_call *call, int index, const char *name, lk_tensor *out) {
  *out = lk_evaluate_now(call->g, lk_onnx_input(call, index));
  if (out->data) return LK_OK;
  return lk_fail(LK_UNSUPPORTED,
                 "its %s must follow from constants and shapes, not from data or weights", name);
}

lk_status lk_onnx_integers(const lk_onnx_call *call, int index, const char *name,
                           lk_integers *out) {
  const Pb__Attribute *attribute = lk_find_attribute(call->proto, name);
  *out = (lk_integers){0};
  if (attribute) *out = (lk_integers){true, (int)attribute->n_integers, attribute->integers};
  if (attribute || index < 0 || !lk_onnx_input(call, index)) return LK_OK;
  lk_tensor list;
  LK_TRY(lk_onnx_constant(call, index, name, &list));
  LK_REQUIRE(!lk_is_float(list.type.dtype) && lk_size(&list) <= INT_MAX,
             "its %s must be a list of integers", name);
  int64_t *values = lk_arena_alloc(call->g->arena, lk_size(&list), sizeof *values);
  LK_ALLOCATED(values);
  lk_convert(values, LK_I64, list.data, list.type.dtype, lk_size(&list));
  *out = (lk_integers){true, (int)lk_size(&list), values};
  return LK_OK;
}

static lk_status resolve_axis(int64_t axis, int rank, int *out) {
  LK_REQUIRE(axis >= -rank && axis < rank, "axis %" PRId64 " is outside rank %d", axis, rank);
  return lk_resolve_axis((int)axis, rank, out);
}

lk_status lk_onnx_axes(const lk_onnx_call *call, int index, const char *name, int rank, int *count,
                       int *axes) {
  lk_integers list;
  LK_TRY(lk_onnx_integers(call, index, name, &list));
  LK_REQUIRE(rank <= LK_MAX_RANK && list.count <= rank, "it has too many axes");
  unsigned seen = 0;
  for (*count = 0; *count < list.count; (*count)++) {
    LK_TRY(resolve_axis(list.values[*count], rank, &axes[*count]));
    LK_REQUIRE(!(seen & LK_BIT(axes[*count])), "axis %d is given twice", axes[*count]);
    seen |= LK_BIT(axes[*count]);
  }
  return LK_OK;
}

lk_status lk_onnx_axis(const lk_onnx_call *call, int fallback, int rank, int *out) {
  return resolve_axis(lk_integer_attribute(call->proto, "axis", fallback), rank, out);
}

lk_status lk_onnx_choice(const lk_onnx_call *call, const char *name, const char *const *choices,
                         int *out) {
  const char *text = lk_text_attribute(call->proto, name, choices[0]);
  for (*out = 0; choices[*out]; (*out)++)
    if (strcmp(choices[*out], text) == 0) return LK_OK;
  return lk_fail(LK_INVALID, "its %s, '%s', is not one of ONNX's", name, text);
}

lk_status lk_onnx_scalar(const lk_onnx_call *call, int index, const char *name, double *value) {
  if (!lk_onnx_input(call, index)) return LK_OK;
  lk_tensor scalar;
  LK_TRY(lk_onnx_constant(call, index, name, &scalar));
  LK_REQUIRE(lk_size(&scalar) == 1, "its %s must be one number, not %s", name,
             LK_SHOW(scalar.type.shape));
  *value = lk_get(&scalar, 0);
  return LK_OK;
}

lk_status lk_onnx_shape(const lk_onnx_call *call, int index, lk_shape *out) {
  lk_integers dims;
  LK_TRY(lk_onnx_integers(call, index, "shape", &dims));
  LK_REQUIRE(dims.is_given && dims.count <= LK_MAX_RANK,
             "its shape is missing, or has more than %d axes", LK_MAX_RANK);
  for (*out = (lk_shape){0}; out->rank < dims.count; out->rank++) {
    LK_REQUIRE(dims.values[out->rank] >= LK_UNKNOWN, "its shape has the dim %" PRId64,
               dims.values[out->rank]);
    out->dims[out->rank] = dims.values[out->rank];
  }
  return LK_OK;
}

lk_status lk_onnx_dtype(const lk_onnx_call *call, const char *name, lk_dtype *dtype) {
  const Pb__Attribute *code = lk_find_attribute(call->proto, name);
  if (!code) return LK_OK;
  *dtype = lk_dtype_from_onnx(code->integer);
  if (*dtype != LK_NO_DTYPE) return LK_OK;
  return lk_fail(LK_UNSUPPORTED, "its %s, ONNX type %" PRId64 ", is not supported", name,
                 code->integer);
}
