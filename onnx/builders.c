#include "onnx/builders.h"

#include <math.h>

lk_value lk_not(lk_graph *g, lk_value x) {
  return lk_equal(g, x, lk_scalar(g, LK_BOOL, 0));
}

lk_value lk_and(lk_graph *g, lk_value a, lk_value b) {
  return lk_where(g, a, b, lk_scalar(g, LK_BOOL, 0));
}

lk_value lk_or(lk_graph *g, lk_value a, lk_value b) {
  return lk_where(g, a, lk_scalar(g, LK_BOOL, 1), b);
}

lk_value lk_is_nan(lk_graph *g, lk_value x) {
  return lk_not(g, lk_equal(g, x, x));
}

lk_value lk_is_negative(lk_graph *g, lk_value x) {
  return lk_less(g, x, lk_number(g, x, 0));
}

lk_value lk_shift(lk_graph *g, lk_value x, double offset) {
  return offset == 0 ? x : lk_add(g, x, lk_number(g, x, offset));
}

lk_value lk_clip(lk_graph *g, lk_value x, lk_value low, lk_value high) {
  if (!lk_is_float(lk_dtype_of(g, x))) {
    if (low) x = lk_maximum(g, x, low);
    return high ? lk_minimum(g, x, high) : x;
  }
  if (!low) low = lk_number(g, x, -INFINITY);
  if (!high) high = lk_number(g, x, INFINITY);
  return lk_emit(g, &lk_op_clip, NULL, LK_INPUTS(x, low, high));
}

lk_value lk_clip_to(lk_graph *g, lk_value x, double low, double high) {
  lk_value low_bound = lk_number(g, x, low);
  return lk_clip(g, x, low_bound, lk_number(g, x, high));
}

lk_value lk_widened(lk_graph *g, lk_value x) {
  return lk_is_half(lk_dtype_of(g, x)) ? lk_cast(g, x, LK_F32) : x;
}

/* -1 - x is the bitwise complement, with or without a sign. */
lk_value lk_mirrored(lk_graph *g, lk_value x) {
  lk_dtype dtype = lk_dtype_of(g, x);
  if (dtype == LK_BOOL) return lk_not(g, x);
  return lk_is_float(dtype) ? lk_neg(g, x) : lk_sub(g, lk_number(g, x, -1), x);
}

double lk_lowest(lk_dtype dtype) {
  if (lk_is_float(dtype)) return -INFINITY;
  bool is_signed = dtype == LK_I8 || dtype == LK_I16 || dtype == LK_I32 || dtype == LK_I64;
  return is_signed ? -ldexp(1, 8 * (int)lk_dtype_size(dtype) - 1) : 0;
}

double lk_highest(lk_dtype dtype) {
  if (lk_is_float(dtype)) return INFINITY;
  return dtype == LK_BOOL ? 1 : lk_lowest(dtype) + ldexp(1, 8 * (int)lk_dtype_size(dtype)) - 1;
}

lk_value lk_merge_axes(lk_graph *g, lk_value x, int begin, int end) {
  lk_shape from = lk_shape_of(g, x);
  if (g->status != LK_OK) return LK_NO_VALUE;
  lk_shape to = {.rank = from.rank - (end - begin) + 1};
  if (to.rank > LK_MAX_RANK)
    return lk_graph_fail(g, lk_fail(LK_UNSUPPORTED, "it needs more than %d axes", LK_MAX_RANK));
  for (int axis = 0; axis < to.rank; axis++)
    if (axis != begin) to.dims[axis] = from.dims[axis < begin ? axis : axis - begin - 1 + end];
  to.dims[begin] = (int64_t)lk_span(&from, begin, end);
  return lk_reshape(g, x, to);
}

lk_value lk_add_axis(lk_graph *g, lk_value x, int axis) {
  return lk_merge_axes(g, x, axis, axis);
}

lk_value lk_drop_axis(lk_graph *g, lk_value x, int axis) {
  return lk_squeeze(g, x, 1, &axis);
}

lk_value lk_entry_of(lk_graph *g, lk_value x, int axis, int64_t index) {
  return x ? lk_drop_axis(g, lk_slice(g, x, axis, index, index + 1, 1), axis) : LK_NO_VALUE;
}

lk_value lk_stack(lk_graph *g, int count, const lk_value *parts, int axis) {
  lk_value *layers = lk_graph_alloc(g, (size_t)count, sizeof *layers);
  for (int i = 0; layers && i < count; i++) {
    if (lk_rank_of(g, parts[i]) < axis)
      lk_graph_fail(g,
                    lk_fail(LK_INVALID, "node '%s' stacks tensors that differ in rank", g->scope));
    layers[i] = lk_add_axis(g, parts[i], axis);
  }
  if (!layers) return LK_NO_VALUE;
  return count == 1 ? layers[0] : lk_concat(g, count, layers, axis);
}
