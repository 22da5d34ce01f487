/* ONNX's normalizations. */
#include "onnx/builders.h"
#include "onnx/lower.h"

#include <inttypes.h>

static lk_value mean_over(lk_graph *g, lk_value x, unsigned axes) {
  lk_attrs attrs = {.mean = true, .keep_dim = true};
  for (int axis = 0; axis < lk_rank_of(g, x); axis++)
    if (axes & LK_BIT(axis)) attrs.axes[attrs.axis_count++] = axis;
  return lk_emit(g, &lk_op_reduce, &attrs, LK_INPUTS(x));
}

static lk_value variance_over(lk_graph *g, lk_value x, lk_value mean, unsigned axes) {
  lk_value centred = lk_sub(g, x, mean);
  return mean_over(g, lk_mul(g, centred, centred), axes);
}

static lk_attrs epsilon_of(const lk_onnx_call *call) {
  return (lk_attrs){.epsilon = lk_real_attribute(call->proto, "epsilon", 1e-5)};
}

/* ---- Batch norm ---- */

/* The batch's own mean and variance, in the type of the running ones. */
static void measure_batch(const lk_onnx_call *call, lk_value *out) {
  lk_graph *g = call->g;
  lk_value x = lk_widened(g, call->inputs[0]);
  out[0] = mean_over(g, x, ~LK_BIT(1));
  out[1] = variance_over(g, x, out[0], ~LK_BIT(1));
  for (int i = 0; i < 2; i++) {
    lk_type running = lk_info(g, call->inputs[3 + i])->type;
    out[i] = lk_cast(g, lk_reshape(g, out[i], running.shape), running.dtype);
  }
}

/* ONNX's momentum is the share that stays, and ours the share that moves. The further outputs are
 * the running statistics after this batch, and in old opsets also the batch's own. */
static lk_status lower_batch_norm(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  LK_REQUIRE(call->input_count == 5 && call->output_count <= 5,
             "it takes 5 inputs, and gives at most 5 outputs");
  lk_attrs attrs = epsilon_of(call);
  attrs.momentum = 1 - lk_real_attribute(call->proto, "momentum", 0.9);
  attrs.frozen = !lk_is_training_norm(call->proto);
  const lk_value *in = call->inputs;
  call->outputs[0] = lk_emit(g, &lk_op_batch_norm, &attrs, call->input_count, in);
  if (call->output_count == 1 && attrs.frozen) return LK_OK;
  lk_value own[2];
  measure_batch(call, own);
  if (g->as_written && !attrs.frozen)
    call->outputs[0] =
        lk_emit(g, &lk_op_batch_norm, &attrs, LK_INPUTS(in[0], in[1], in[2], own[0], own[1]));
  for (int i = 1; i < call->output_count; i++) {
    lk_value running = in[3 + (i - 1) % 2];
    lk_value change = lk_scale(g, lk_sub(g, own[(i - 1) % 2], running), attrs.momentum);
    call->outputs[i] = i > 2 ? own[i - 3] : lk_add(g, running, change);
  }
  return LK_OK;
}

/* ---- Norms over a sample's last axes ---- */

/* Normalizes x in rows of the given shape. `vectors` are a scale and a bias as long as a row, and
 * either may be absent. */
static lk_value normalize_rows(lk_graph *g, lk_value x, lk_shape rows, const lk_attrs *attrs,
                               const lk_value *vectors) {
  lk_value scale = vectors[0];
  if (!scale) scale = lk_expand(g, lk_number(g, x, 1), LK_SHAPE(rows.dims[rows.rank - 1]));
  lk_value y =
      lk_emit(g, &lk_op_layer_norm, attrs, LK_INPUTS(lk_reshape(g, x, rows), scale, vectors[1]));
  return lk_reshape(g, y, lk_shape_of(g, x));
}

static void give_row_statistics(const lk_onnx_call *call, lk_value x, int axis, double epsilon) {
  lk_graph *g = call->g;
  unsigned axes = ~0U << axis;
  lk_value mean = mean_over(g, x, axes);
  lk_value variance = variance_over(g, x, mean, axes);
  lk_value deviation = lk_sqrt(g, lk_add(g, variance, lk_number(g, x, epsilon)));
  lk_value statistics[] = {mean, lk_div(g, lk_number(g, x, 1), deviation)};
  for (int i = 1; i < call->output_count; i++)
    call->outputs[i] = lk_cast(g, statistics[i > 1], LK_F32);
}

static lk_status lower_layer_norm(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = lk_widened(g, call->inputs[0]);
  lk_shape shape = lk_shape_of(g, x);
  lk_attrs attrs = epsilon_of(call);
  attrs.uncentred = strcmp(call->op->type, "RMSNormalization") == 0;
  int axis = 0;
  LK_TRY(lk_onnx_axis(call, -1, shape.rank, &axis));
  LK_REQUIRE(lk_onnx_input(call, 1), "it has no scale");
  lk_shape normalized = {.rank = shape.rank - axis};
  memcpy(normalized.dims, shape.dims + axis, (size_t)normalized.rank * sizeof(int64_t));
  lk_shape rows = shape;
  rows.rank = axis + 1;
  rows.dims[axis] = (int64_t)lk_elements(&normalized);

  /* A scale or bias with more axes may differ between rows, and is applied afterwards. */
  lk_value scale = lk_cast(g, call->inputs[1], lk_dtype_of(g, x));
  lk_value bias = lk_widened(g, lk_onnx_input(call, 2));
  bool is_inside = LK_MAX(lk_rank_of(g, scale), lk_rank_of(g, bias)) <= normalized.rank;
  lk_value vectors[2] = {is_inside ? scale : LK_NO_VALUE, is_inside ? bias : LK_NO_VALUE};
  for (int i = 0; i < 2; i++)
    if (vectors[i])
      vectors[i] = lk_reshape(g, lk_expand(g, vectors[i], normalized), LK_SHAPE(rows.dims[axis]));
  lk_value y = normalize_rows(g, x, rows, &attrs, vectors);
  if (!is_inside) y = lk_mul(g, y, scale);
  if (!is_inside && bias) y = lk_add(g, y, bias);
  if (call->output_count > 1) give_row_statistics(call, x, axis, attrs.epsilon);
  return lk_onnx_give(call, lk_cast(g, y, lk_dtype_of(g, call->inputs[1])));
}

/* Instance norm has a group per channel. Before opset 21, the scale and bias are per group. */
static lk_status lower_group_norm(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = lk_widened(g, call->inputs[0]);
  lk_shape shape = lk_shape_of(g, x);
  LK_REQUIRE(shape.rank >= 2 && call->input_count == 3, "it takes channels, a scale and a bias");
  int64_t groups = lk_integer_attribute(call->proto, "num_groups", shape.dims[1]);
  LK_REQUIRE(groups > 0 && shape.dims[1] % groups == 0,
             "%" PRId64 " channels do not split into %" PRId64 " groups", shape.dims[1], groups);
  lk_shape rows = LK_SHAPE(shape.dims[0], groups, (int64_t)lk_span(&shape, 1, shape.rank) / groups);
  lk_attrs attrs = epsilon_of(call);
  lk_value y = normalize_rows(g, x, rows, &attrs, (lk_value[2]){LK_NO_VALUE});
  if (call->opset < 21 && groups != shape.dims[1] && lk_dim(g, call->inputs[1], 0) == groups)
    y = lk_reshape(g, y, rows);
  for (int i = 1; i < 3; i++) {
    lk_value vector = lk_widened(g, call->inputs[i]);
    LK_TRY(lk_graph_status(g));
    LK_TRY(lk_require_type(&lk_info(g, vector)->type, lk_dtype_of(g, y), LK_SHAPE(lk_dim(g, y, 1)),
                           i == 1 ? "the scale" : "the bias"));
    /* PyTorch writes group norm as an instance norm with such vectors, and then applies its own. */
    if (lk_is_filled_with(g, vector, i == 1 ? 1 : 0)) continue;
    y = (i == 1 ? lk_mul : lk_add)(g, y, lk_per_channel(g, vector, lk_rank_of(g, y)));
  }
  return lk_onnx_give(call, lk_cast(g, lk_reshape(g, y, shape), lk_dtype_of(g, call->inputs[0])));
}

/* ---- The others ---- */

lk_value lk_norm_terms(lk_graph *g, lk_value x, int64_t power) {
  if (power == 2) return lk_mul(g, x, x);
  lk_value magnitude = lk_abs(g, x);
  return power == 1 ? magnitude : lk_pow(g, magnitude, lk_number(g, x, (double)power));
}

lk_value lk_norm_root(lk_graph *g, lk_value sum, int64_t power) {
  if (power == 1) return sum;
  lk_value zero = lk_number(g, sum, 0);
  lk_value is_zero = lk_equal(g, sum, zero);
  lk_value safe = lk_where(g, is_zero, lk_number(g, sum, 1), sum);
  lk_value root =
      power == 2 ? lk_sqrt(g, safe) : lk_pow(g, safe, lk_number(g, sum, 1 / (double)power));
  return lk_where(g, is_zero, zero, root);
}

/* A vector of zeros stays so. */
static lk_status lower_lp_normalization(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = lk_widened(g, call->inputs[0]);
  int64_t power = lk_integer_attribute(call->proto, "p", 2);
  int axis = 0;
  LK_TRY(lk_onnx_axis(call, -1, lk_rank_of(g, x), &axis));
  LK_REQUIRE(power == 1 || power == 2, "its p must be 1 or 2");
  lk_value norm =
      lk_norm_root(g, lk_sum_axes(g, lk_norm_terms(g, x, power), LK_BIT(axis), 1), power);
  lk_value is_zero = lk_equal(g, norm, lk_number(g, x, 0));
  lk_value y = lk_div(g, x, lk_where(g, is_zero, lk_number(g, x, 1), norm));
  return lk_onnx_give(call, lk_cast(g, y, lk_dtype_of(g, call->inputs[0])));
}

static lk_status lower_mean_variance_normalization(const lk_onnx_call *call) {
  static const double epsilon = 1e-9; /* From the op's definition. */
  lk_graph *g = call->g;
  lk_value x = lk_widened(g, call->inputs[0]);
  lk_attrs listed = {.axis_count = 3, .axes = {0, 2, 3}};
  if (lk_find_attribute(call->proto, "axes"))
    LK_TRY(lk_onnx_axes(call, -1, "axes", lk_rank_of(g, x), &listed.axis_count, listed.axes));
  LK_TRY(lk_resolve_axes(&listed, lk_rank_of(g, x)));
  unsigned axes = lk_reduced_axes(&listed, lk_rank_of(g, x));
  lk_value mean = mean_over(g, x, axes);
  lk_value deviation = lk_norm_root(g, variance_over(g, x, mean, axes), 2);
  deviation = lk_add(g, deviation, lk_number(g, x, epsilon));
  lk_value y = lk_div(g, lk_sub(g, x, mean), deviation);
  return lk_onnx_give(call, lk_cast(g, y, lk_dtype_of(g, call->inputs[0])));
}

const lk_onnx_op lk_onnx_norm_ops[] = {
    {"BatchNormalization", lower_batch_norm, .has_many_outputs = true},
    {"LayerNormalization", lower_layer_norm, .has_many_outputs = true},
    {"RMSNormalization", lower_layer_norm},
    {"InstanceNormalization", lower_group_norm},
    {"GroupNormalization", lower_group_norm},
    {"LpNormalization", lower_lp_normalization},
    {"MeanVarianceNormalization", lower_mean_variance_normalization},
    {0},
};
