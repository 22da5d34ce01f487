/* The checks that op definitions share. */
#include "ops/ops.h"

lk_status lk_require_float(const lk_type *type, const char *what) {
  LK_REQUIRE(lk_is_float(type->dtype), "%s must hold floats, not %s", what,
             lk_dtype_name(type->dtype));
  return LK_OK;
}

lk_status lk_require_rank(const lk_type *type, int rank, const char *what) {
  LK_REQUIRE(type->shape.rank == rank, "%s must have rank %d, but is %s", what, rank,
             LK_SHOW(type->shape));
  return LK_OK;
}

lk_status lk_require_type(const lk_type *type, lk_dtype dtype, lk_shape shape, const char *what) {
  if (type->dtype == LK_NO_DTYPE) return LK_OK;
  LK_REQUIRE(type->dtype == dtype && lk_shapes_agree(&type->shape, &shape),
             "%s must be %s%s, but is %s%s", what, lk_dtype_name(dtype), LK_SHOW(shape),
             lk_dtype_name(type->dtype), LK_SHOW(type->shape));
  return LK_OK;
}

int lk_aligned_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return axis + lk_rank_of(g, node->outputs[0]) - lk_rank_of(g, node->inputs[input]);
}

int lk_rows_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return input == 0 && axis < lk_rank_of(g, node->inputs[0]) - 1 ? axis : LK_MIXES_SAMPLES;
}

static int bias_axis(const lk_node *node, const lk_shape *shape) {
  return (node->op->bias_axis + shape->rank) % shape->rank;
}

lk_status lk_check_epilogue(const lk_node *node, const lk_type *in, const lk_type *out) {
  const lk_op_def *op = node->op;
  if (op->bias_input) {
    lk_shape shape = LK_SHAPE(out->shape.dims[bias_axis(node, &out->shape)]);
    LK_TRY(lk_require_type(&in[op->bias_input], out->dtype, shape, "the bias"));
  }
  if (!op->addend_input) return LK_OK;
  return lk_require_type(&in[op->addend_input], out->dtype, out->shape, "the addend");
}

void lk_finish_element(const lk_node *node, const lk_tensor *in, const lk_tensor *out, size_t index,
                       double sum) {
  const lk_op_def *op = node->op;
  const lk_shape *shape = &out->type.shape;
  if (op->bias_input && node->inputs[op->bias_input]) {
    int axis = bias_axis(node, shape);
    size_t place = index / lk_span(shape, axis + 1, shape->rank) % (size_t)shape->dims[axis];
    sum += lk_get(&in[op->bias_input], place);
  }
  if (op->addend_input && node->inputs[op->addend_input])
    sum += lk_get(&in[op->addend_input], index);
  lk_set(out, index, sum);
}

lk_status lk_resolve_axes(lk_attrs *attrs, int rank) {
  unsigned seen = 0;
  for (int *axis = attrs->axes; axis < attrs->axes + attrs->axis_count; axis++) {
    LK_TRY(lk_resolve_axis(*axis, rank, axis));
    LK_REQUIRE(!(seen & LK_BIT(*axis)), "axis %d is given twice", *axis);
    seen |= LK_BIT(*axis);
  }
  return LK_OK;
}

lk_value lk_emit_on_axes(lk_graph *g, const lk_op_def *op, lk_attrs attrs, lk_value x, int count,
                         const int *axes) {
  if (count < 0 || count > LK_MAX_RANK)
    return lk_graph_fail(g, lk_fail(LK_INVALID, "%s: %d axes are too many", op->name, count));
  for (attrs.axis_count = 0; attrs.axis_count < count; attrs.axis_count++)
    attrs.axes[attrs.axis_count] = axes[attrs.axis_count];
  return lk_emit(g, op, &attrs, LK_INPUTS(x));
}

lk_value lk_filled(lk_graph *g, lk_dtype dtype, lk_shape shape, double value) {
  return lk_expand(g, lk_scalar(g, dtype, value), shape);
}

lk_value lk_positions(lk_graph *g, lk_dtype dtype, int64_t count, int64_t step) {
  enum { MAX_COUNT = 1 << 28 };
  if (count < 0 || count > MAX_COUNT)
    return lk_graph_fail(g, lk_fail(LK_UNSUPPORTED, "it takes axes of up to 2^28 elements"));
  void *elements = lk_graph_alloc(g, (size_t)count, lk_dtype_size(dtype));
  for (int64_t i = 0; elements && i < count; i++)
    lk_store_integer(elements, dtype, (size_t)i, i * step);
  return lk_graph_add_constant(g, &(lk_type){dtype, LK_SHAPE(count)}, elements);
}

bool lk_is_filled_with(const lk_graph *g, lk_value x, double value) {
  lk_tensor constant = lk_constant_of(g, x);
  size_t count = constant.data ? lk_size(&constant) : 0;
  for (size_t i = 0; i < count; i++)
    if (lk_get(&constant, i) != value) return false;
  return constant.data != NULL;
}
