/* Sums and means over attrs.axes. */
#include "ops/ops.h"

#include <stdlib.h>

unsigned lk_reduced_axes(const lk_attrs *attrs, int rank) {
  unsigned mask = attrs->axis_count ? 0 : LK_BIT(rank) - 1;
  for (int i = 0; i < attrs->axis_count; i++)
    mask |= LK_BIT(attrs->axes[i]);
  return mask;
}

static lk_shape reduced_shape(const lk_shape *shape, unsigned axes, bool keep_dim) {
  lk_shape out = {0};
  for (int axis = 0; axis < shape->rank; axis++) {
    bool reduced = axes & LK_BIT(axis);
    if (keep_dim || !reduced) out.dims[out.rank++] = reduced ? 1 : shape->dims[axis];
  }
  return out;
}

static lk_status reduce_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the input"));
  unsigned seen = 0;
  for (int i = 0; i < node->attrs.axis_count; i++) {
    int *axis = &node->attrs.axes[i];
    LK_TRY(lk_resolve_axis(*axis, in->shape.rank, axis));
    LK_REQUIRE(!(seen & LK_BIT(*axis)), "axis %d is given twice", *axis);
    seen |= LK_BIT(*axis);
  }
  bool keep_dim = node->attrs.keep_dim || node->op == &lk_op_sum;
  unsigned axes = lk_reduced_axes(&node->attrs, in->shape.rank);
  *out = (lk_type){in->dtype, reduced_shape(&in->shape, axes, keep_dim)};
  return LK_OK;
}

/* ---- sum: times attrs.scale, keeping the dims. attrs.mean marks a scale of 1 / count. ---- */

static lk_status sum_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  double *sums = lk_calloc(lk_size(out), sizeof *sums);
  LK_ALLOCATED(sums);
  lk_view dense = lk_dense_view(&out->type.shape, NULL);
  lk_view spread = lk_broadcast_view(&out->type.shape, &dense, &in->type.shape);
  for (size_t i = 0; i < lk_size(in); i++)
    sums[lk_view_locate(&in->type.shape, &spread, i)] += lk_get(in, i);
  for (size_t i = 0; i < lk_size(out); i++)
    lk_set(out, i, sums[i] * node->attrs.scale);
  free(sums);
  return LK_OK;
}

static int sum_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  unsigned axes = lk_reduced_axes(&node->attrs, lk_rank_of(g, node->inputs[0]));
  return axes & LK_BIT(axis) ? LK_MIXES_SAMPLES : axis;
}

static void sum_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  dx[0] = lk_expand(g, lk_scale(g, dy, node->attrs.scale), lk_shape_of(g, node->inputs[0]));
}

const lk_op_def lk_op_sum = {
    .name = "sum",
    .input_count = 1,
    .output_count = 1,
    .infer = reduce_infer,
    .grad = sum_grad,
    .reference = sum_reference,
    .sample_axis = sum_sample_axis,
    .input_layouts = {LK_DENSE},
    .output_layout = LK_ANY_STRIDES,
    .full_outputs = LK_BIT(0),
};

static lk_value emit_sum(lk_graph *g, lk_value x, unsigned axes, lk_attrs attrs) {
  for (int axis = 0; axis < lk_rank_of(g, x); axis++)
    if (axes & LK_BIT(axis)) attrs.axes[attrs.axis_count++] = axis;
  if (attrs.axis_count == 0) return lk_scale(g, x, attrs.scale);
  return lk_emit(g, &lk_op_sum, &attrs, LK_INPUTS(x));
}

lk_value lk_sum_axes(lk_graph *g, lk_value x, unsigned axes, double scale) {
  return emit_sum(g, x, axes, (lk_attrs){.scale = scale});
}

lk_value lk_sum_to(lk_graph *g, lk_value x, lk_shape shape) {
  int extra = lk_rank_of(g, x) - shape.rank;
  unsigned axes = 0;
  for (int axis = 0; axis < lk_rank_of(g, x); axis++)
    if (lk_dim(g, x, axis) != (axis < extra ? 1 : shape.dims[axis - extra])) axes |= LK_BIT(axis);
  return lk_reshape(g, lk_sum_axes(g, x, axes, 1), shape);
}

/* ---- reduce: with attrs.mean and attrs.keep_dim ---- */

static void reduce_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_shape shape = lk_shape_of(g, node->inputs[0]);
  unsigned axes = lk_reduced_axes(&node->attrs, shape.rank);
  double count = 1;
  for (int axis = 0; node->attrs.mean && axis < shape.rank; axis++)
    if (axes & LK_BIT(axis)) count *= (double)shape.dims[axis];
  lk_value sum =
      emit_sum(g, node->inputs[0], axes, (lk_attrs){.scale = 1 / count, .mean = node->attrs.mean});
  out[0] = lk_reshape(g, sum, reduced_shape(&shape, axes, node->attrs.keep_dim));
}

const lk_op_def lk_op_reduce = {
    .name = "reduce",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_SUGAR,
    .infer = reduce_infer,
    .expand = reduce_expand,
};

static lk_value emit_reduce(lk_graph *g, lk_value x, int count, const int *axes, lk_attrs attrs) {
  if (count < 0 || count > LK_MAX_RANK)
    return lk_graph_fail(g, lk_fail(LK_INVALID, "reduce: %d axes are too many", count));
  for (; attrs.axis_count < count; attrs.axis_count++)
    attrs.axes[attrs.axis_count] = axes[attrs.axis_count];
  return lk_emit(g, &lk_op_reduce, &attrs, LK_INPUTS(x));
}

lk_value lk_reduce_sum(lk_graph *g, lk_value x, int count, const int *axes, bool keep_dim) {
  return emit_reduce(g, x, count, axes, (lk_attrs){.keep_dim = keep_dim});
}

lk_value lk_reduce_mean(lk_graph *g, lk_value x, int count, const int *axes, bool keep_dim) {
  return emit_reduce(g, x, count, axes, (lk_attrs){.keep_dim = keep_dim, .mean = true});
}
