/* ONNX's ops that combine or rank the elements along axes. */
#include "onnx/builders.h"
#include "onnx/lower.h"

#include <inttypes.h>
#include <math.h>

/* ---- Reductions. Each keeps the reduced dims, and an empty list of axes means none. ---- */

static lk_shape reduced_shape(lk_shape shape, const lk_attrs *over) {
  for (int i = 0; i < over->axis_count; i++)
    shape.dims[over->axes[i]] = 1;
  return shape;
}

#define REDUCTION(name) static lk_value name(lk_graph *g, lk_value x, const lk_attrs *over)

REDUCTION(sum) {
  return over->axis_count ? lk_reduce_sum(g, x, over->axis_count, over->axes, true) : x;
}

REDUCTION(mean) {
  if (over->axis_count == 0) return x;
  if (lk_is_float(lk_dtype_of(g, x)))
    return lk_reduce_mean(g, x, over->axis_count, over->axes, true);
  lk_value total = sum(g, lk_dtype_of(g, x) == LK_U64 ? x : lk_cast(g, x, LK_I64), over);
  size_t count = lk_size_of(g, x) / LK_MAX(lk_size_of(g, total), 1);
  return lk_div(g, total, lk_number(g, total, (double)count));
}

/* Our maximum and top-k lack uint64. Flipping the top bit maps it to int64 in order, and back. */
static lk_value in_order_as(lk_graph *g, lk_value x, lk_dtype dtype) {
  if (lk_dtype_of(g, x) == dtype) return x;
  lk_value flipped = lk_bit_xor(g, lk_cast(g, x, LK_I64), lk_scalar(g, LK_I64, lk_lowest(LK_I64)));
  return lk_cast(g, flipped, dtype);
}

static lk_value comparable(lk_graph *g, lk_value x) {
  return lk_dtype_of(g, x) == LK_U64 ? in_order_as(g, x, LK_I64) : x;
}

REDUCTION(largest) {
  lk_dtype dtype = lk_dtype_of(g, x);
  if (lk_size_of(g, x) == 0)
    return lk_filled(g, dtype, reduced_shape(lk_shape_of(g, x), over), lk_lowest(dtype));
  if (over->axis_count == 0) return x;
  return in_order_as(g, lk_reduce_max(g, comparable(g, x), over->axis_count, over->axes, true),
                     dtype);
}

REDUCTION(smallest) {
  return lk_mirrored(g, largest(g, lk_mirrored(g, x), over));
}

REDUCTION(product) {
  if (over->axis_count == 0) return x;
  if (lk_dtype_of(g, x) != LK_F32 || lk_size_of(g, x) == 0) return lk_multiply_halves(g, x, over);
  return lk_emit(g, &lk_op_product, over, LK_INPUTS(x));
}

REDUCTION(sum_of_sizes) {
  return sum(g, lk_abs(g, x), over);
}

REDUCTION(sum_of_squares) {
  return sum(g, lk_mul(g, x, x), over);
}

static lk_value as_real(lk_graph *g, lk_value x) {
  return lk_is_float(lk_dtype_of(g, x)) ? x : lk_cast(g, x, LK_F64);
}

/* A vector of zeros gets the gradient 0, as in PyTorch, and not the root's infinite slope. */
REDUCTION(length) {
  lk_value squares = sum_of_squares(g, as_real(g, x), over);
  lk_value zero = lk_number(g, squares, 0);
  lk_value is_zero = lk_equal(g, squares, zero);
  lk_value root = lk_sqrt(g, lk_where(g, is_zero, lk_number(g, squares, 1), squares));
  return lk_where(g, is_zero, zero, root);
}

REDUCTION(log_sum) {
  return lk_log(g, sum(g, as_real(g, x), over));
}

/* What to subtract before exp(), so that it cannot overflow: the maximum, where that is finite. */
REDUCTION(safe_offset) {
  lk_value top = lk_detach(g, largest(g, x, over));
  lk_value size = lk_abs(g, top);
  lk_value is_finite = lk_less(g, size, lk_number(g, top, INFINITY));
  return lk_where(g, is_finite, top, lk_number(g, top, 0));
}

REDUCTION(log_sum_exp) {
  x = as_real(g, x);
  lk_value offset = safe_offset(g, x, over);
  return lk_add(g, log_sum(g, lk_exp(g, lk_sub(g, x, offset)), over), offset);
}

static lk_status give_reduced(const lk_onnx_call *call, lk_value kept, const lk_attrs *over) {
  if (lk_integer_attribute(call->proto, "keepdims", 1) || over->axis_count == 0)
    return lk_onnx_give(call, kept);
  return lk_onnx_give(call, lk_squeeze(call->g, kept, over->axis_count, over->axes));
}

static lk_status lower_reduce(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  lk_attrs over = {0};
  LK_TRY(lk_onnx_axes(call, 1, "axes", lk_rank_of(g, x), &over.axis_count, over.axes));
  if (over.axis_count == 0 && !lk_integer_attribute(call->proto, "noop_with_empty_axes", 0))
    for (; over.axis_count < lk_rank_of(g, x); over.axis_count++)
      over.axes[over.axis_count] = over.axis_count;
  lk_value kept = call->op->reduction(g, lk_widened(g, x), &over);
  return give_reduced(call, lk_cast(g, kept, lk_dtype_of(g, x)), &over);
}

/* ---- Softmax's kin ---- */

/* Each reader of the difference has its own, so that it is never stored. */
lk_value lk_log_softmax(lk_graph *g, lk_value x, int axis) {
  lk_attrs over = {.axis_count = 1, .axes = {axis}};
  lk_value wide = lk_widened(g, x);
  lk_value offset = safe_offset(g, wide, &over);
  lk_value total = log_sum(g, lk_exp(g, lk_sub(g, wide, offset)), &over);
  lk_value y = lk_sub(g, lk_sub(g, wide, offset), total);
  return lk_cast(g, y, lk_dtype_of(g, x));
}

/* The place of the first or last maximum, where NaN is largest. The dim is kept. */
static lk_value place_of_largest(lk_graph *g, lk_value x, int axis, bool takes_last) {
  lk_attrs over = {.axis_count = 1, .axes = {axis}};
  if (!takes_last && axis == lk_rank_of(g, x) - 1 && lk_dtype_of(g, x) == LK_F32) {
    lk_value place = LK_NO_VALUE;
    lk_top_k(g, x, 1, &place);
    return place;
  }
  int64_t count = lk_dim(g, x, axis);
  lk_value wins = lk_equal(g, x, largest(g, x, &over));
  if (lk_is_float(lk_dtype_of(g, x))) wins = lk_or(g, wins, lk_is_nan(g, x));
  /* Floats reduce fastest, and hold these counts exactly. */
  lk_dtype dtype = count <= 1 << 24 ? LK_F32 : LK_F64;
  int step = takes_last ? 1 : -1;
  lk_value scores = lk_align(g, lk_positions(g, dtype, count, step), axis, lk_rank_of(g, x));
  scores = lk_where(g, wins, scores, lk_scalar(g, dtype, -INFINITY));
  return lk_cast(g, lk_abs(g, largest(g, scores, &over)), LK_I64);
}

static lk_value one_hot_of_largest(lk_graph *g, lk_value x, int axis) {
  if (lk_size_of(g, x) == 0) return x;
  lk_value places = lk_positions(g, LK_I64, lk_dim(g, x, axis), 1);
  places = lk_align(g, places, axis, lk_rank_of(g, x));
  return lk_cast(g, lk_equal(g, places, place_of_largest(g, x, axis, false)), lk_dtype_of(g, x));
}

/* Before opset 13, these run over all the axes from `axis` on. */
static lk_status lower_along_rows(const lk_onnx_call *call,
                                  lk_value (*function)(lk_graph *, lk_value, int)) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  int axis = 0;
  LK_TRY(lk_onnx_axis(call, call->opset < 13 ? 1 : -1, lk_rank_of(g, x), &axis));
  lk_value rows = call->opset < 13 ? lk_merge_axes(g, x, axis, lk_rank_of(g, x)) : x;
  return lk_onnx_give(call, lk_reshape(g, function(g, rows, axis), lk_shape_of(g, x)));
}

static lk_status lower_log_softmax(const lk_onnx_call *call) {
  return lower_along_rows(call, lk_log_softmax);
}

static lk_status lower_hardmax(const lk_onnx_call *call) {
  return lower_along_rows(call, one_hot_of_largest);
}

/* ---- Ranking ---- */

static lk_status lower_arg_extreme(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  lk_attrs over = {.axis_count = 1};
  LK_TRY(lk_onnx_axis(call, 0, lk_rank_of(g, x), over.axes));
  LK_REQUIRE(lk_dim(g, x, over.axes[0]) > 0, "axis %d is empty", over.axes[0]);
  if (strcmp(call->op->type, "ArgMin") == 0) x = lk_mirrored(g, x);
  bool takes_last = lk_integer_attribute(call->proto, "select_last_index", 0);
  return give_reduced(call, place_of_largest(g, x, over.axes[0], takes_last), &over);
}

static lk_status lower_top_k(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  int axis = 0;
  double k = (double)lk_integer_attribute(call->proto, "k", -1);
  LK_TRY(lk_onnx_axis(call, -1, lk_rank_of(g, call->inputs[0]), &axis));
  LK_TRY(lk_onnx_scalar(call, 1, "k", &k));
  int64_t dim = lk_dim(g, call->inputs[0], axis);
  LK_REQUIRE(k >= 0 && k <= (double)LK_MIN(dim, INT32_MAX),
             "k is %.15g, but must be from 0 to the axis' %" PRId64, k, dim);
  bool mirrors = !lk_integer_attribute(call->proto, "largest", 1);
  lk_value rows = lk_move_axis(g, comparable(g, call->inputs[0]), axis, -1);
  if (mirrors) rows = lk_mirrored(g, rows);
  lk_value places = LK_NO_VALUE;
  lk_value best = k > 0 ? lk_top_k(g, rows, (int)k, &places) : lk_slice(g, rows, -1, 0, 0, 1);
  if (k == 0) places = lk_cast(g, best, LK_I64);
  if (call->output_count > 1) call->outputs[1] = lk_move_axis(g, places, -1, axis);
  best = in_order_as(g, mirrors ? lk_mirrored(g, best) : best, lk_dtype_of(g, call->inputs[0]));
  return lk_onnx_give(call, lk_move_axis(g, best, -1, axis));
}

/* ---- Running sums and products ---- */

static lk_status lower_cumulative(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = lk_widened(g, call->inputs[0]);
  int count = 0;
  int axes[LK_MAX_RANK];
  LK_TRY(lk_onnx_axes(call, 1, "axis", lk_rank_of(g, x), &count, axes));
  LK_REQUIRE(count == 1, "it takes one axis");
  int axis = axes[0];
  if (lk_size_of(g, x) == 0) return lk_onnx_give(call, call->inputs[0]);
  bool reverses = lk_integer_attribute(call->proto, "reverse", 0);
  if (reverses) x = lk_slice(g, x, axis, -1, INT64_MIN, -1);
  if (lk_integer_attribute(call->proto, "exclusive", 0)) {
    lk_shape first = lk_shape_of(g, x);
    first.dims[axis] = 1;
    lk_value neutral = lk_filled(g, lk_dtype_of(g, x), first, call->op->same == &lk_op_mul);
    x = lk_concat(g, 2, (lk_value[]){neutral, lk_slice(g, x, axis, 0, -1, 1)}, axis);
  }
  bool has_kernel = call->op->same == &lk_op_add && lk_dtype_of(g, x) == LK_F32;
  x = has_kernel ? lk_emit(g, &lk_op_running_sum, &(lk_attrs){.axis = axis}, LK_INPUTS(x))
                 : lk_scan(g, call->op->same, x, axis);
  if (reverses) x = lk_slice(g, x, axis, -1, INT64_MIN, -1);
  return lk_onnx_give(call, lk_cast(g, x, lk_dtype_of(g, call->inputs[0])));
}

const lk_onnx_op lk_onnx_reduction_ops[] = {
    {"ReduceSum", lower_reduce, .reduction = sum},
    {"ReduceMean", lower_reduce, .reduction = mean},
    {"ReduceMax", lower_reduce, .reduction = largest},
    {"ReduceMin", lower_reduce, .reduction = smallest},
    {"ReduceProd", lower_reduce, .reduction = product},
    {"ReduceL1", lower_reduce, .reduction = sum_of_sizes},
    {"ReduceL2", lower_reduce, .reduction = length},
    {"ReduceSumSquare", lower_reduce, .reduction = sum_of_squares},
    {"ReduceLogSum", lower_reduce, .reduction = log_sum},
    {"ReduceLogSumExp", lower_reduce, .reduction = log_sum_exp},
    {"LogSoftmax", lower_log_softmax},
    {"Hardmax", lower_hardmax},
    {"ArgMax", lower_arg_extreme},
    {"ArgMin", lower_arg_extreme},
    {"TopK", lower_top_k, .has_many_outputs = true},
    {"CumSum", lower_cumulative, &lk_op_add},
    {"CumProd", lower_cumulative, &lk_op_mul},
    {0},
};
