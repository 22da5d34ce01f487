/* Batch norm over axis 1, in pieces with an all-reduce between them.
 *
 * Replicas exchange float64 vectors that simply add up, so shards may be uneven or empty. For C
 * channels, the moments are C sums, C sums of squares and the count. Kernels centre the data
 * before they square it in fp32; in float64 the difference of the moments then loses nothing that
 * fp32 data could show. The statistics are C means, C inverse deviations and 1 / count. */
#include "ops/ops.h"

#include <math.h>

static lk_status check_image(const lk_type *x) {
  LK_TRY(lk_require_float(x, "the input"));
  LK_REQUIRE(x->shape.rank >= 2 && x->shape.rank <= 5, "the input must have rank 2 to 5, but is %s",
             LK_SHOW(x->shape));
  return LK_OK;
}

static lk_status check_per_channel(const lk_type *x, const lk_type *vector, const char *what) {
  return lk_require_type(vector, x->dtype, LK_SHAPE(x->shape.dims[1]), what);
}

static lk_status check_statistics(const lk_type *x, const lk_type *statistics) {
  LK_TRY(check_image(x));
  return lk_require_type(statistics, x->dtype, LK_SHAPE(2 * x->shape.dims[1] + 1),
                         "the statistics");
}

static lk_value channel_part(lk_graph *g, lk_value vector, int part, lk_value x) {
  int64_t channels = lk_dim(g, x, 1);
  lk_value values = lk_slice(g, vector, 0, part * channels, (part + 1) * channels, 1);
  return lk_per_channel(g, lk_cast(g, values, lk_dtype_of(g, x)), lk_rank_of(g, x));
}

static lk_value standardize(lk_graph *g, lk_value x, lk_value statistics) {
  lk_value centred = lk_sub(g, x, channel_part(g, statistics, 0, x));
  return lk_mul(g, centred, channel_part(g, statistics, 1, x));
}

static lk_value channel_sums(lk_graph *g, lk_value x) {
  return lk_reshape(g, lk_sum_axes(g, x, ~LK_BIT(1), 1), LK_SHAPE(lk_dim(g, x, 1)));
}

/* ---- channel_moments(x) ---- */

static lk_status moments_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_image(in));
  *out = (lk_type){LK_F64, LK_SHAPE(2 * in->shape.dims[1] + 1)};
  return LK_OK;
}

static void moments_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value x = lk_cast(g, node->inputs[0], LK_F64);
  lk_shape shape = lk_shape_of(g, x);
  double count = (double)(lk_span(&shape, 0, 1) * lk_span(&shape, 2, shape.rank));
  lk_value parts[3];
  parts[0] = channel_sums(g, x);
  parts[1] = channel_sums(g, lk_mul(g, x, x));
  parts[2] = lk_constant(g, LK_F64, LK_SHAPE(1), &count);
  out[0] = lk_concat(g, 3, parts, 0);
}

static int moments_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return axis == 1 ? LK_MIXES_SAMPLES : LK_SUMS_ALL_REPLICAS;
}

const lk_op_def lk_op_channel_moments = {
    .name = "channel_moments",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_NO_GRADIENT,
    .infer = moments_infer,
    .expand = moments_expand,
    .sample_axis = moments_sample_axis,
    .input_layouts = {LK_CHANNELS_LAST},
};

/* ---- batch_statistics(moments, running mean, running var) -> statistics, and the next two ---- */

static lk_status statistics_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_rank(&in[1], 1, "the running mean"));
  LK_TRY(lk_require_type(&in[2], in[1].dtype, in[1].shape, "the running variance"));
  out[0] = (lk_type){in[1].dtype, LK_SHAPE(2 * in[1].shape.dims[0] + 1)};
  out[1] = in[1];
  out[2] = in[2];
  return lk_require_type(&in[0], LK_F64, out[0].shape, "the moments");
}

static lk_status statistics_reference(const lk_node *node, const lk_tensor *in,
                                      const lk_tensor *out) {
  size_t channels = lk_size(&in[1]);
  for (size_t c = 0; c < channels; c++) {
    lk_channel_statistics channel =
        lk_channel_statistics_of(lk_norm_rule_of(&node->attrs), in[0].data, channels, c,
                                 lk_get(&in[1], c), lk_get(&in[2], c));
    lk_set(&out[0], c, channel.mean);
    lk_set(&out[0], channels + c, channel.inverse_deviation);
    lk_set(&out[0], 2 * channels, channel.inverse_count);
    lk_set(&out[1], c, channel.running_mean);
    lk_set(&out[2], c, channel.running_var);
  }
  return LK_OK;
}

const lk_op_def lk_op_batch_statistics = {
    .name = "batch_statistics",
    .input_count = 3,
    .output_count = 3,
    .traits = LK_NO_GRADIENT,
    .infer = statistics_infer,
    .reference = statistics_reference,
    .full_inputs = ~0U,
    .full_outputs = ~0U,
};

/* ---- normalize(x, statistics, scale, bias, residual), with attrs.relu ---- */

static lk_status normalize_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_statistics(&in[0], &in[1]));
  LK_TRY(check_per_channel(in, &in[2], "the scale"));
  LK_TRY(check_per_channel(in, &in[3], "the bias"));
  *out = in[0];
  return lk_require_type(&in[4], in->dtype, in->shape, "the residual");
}

static void normalize_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_value y = standardize(g, in[0], in[1]);
  y = lk_mul(g, y, channel_part(g, in[2], 0, y));
  y = lk_add(g, y, channel_part(g, in[3], 0, y));
  if (in[4]) y = lk_add(g, y, in[4]);
  out[0] = node->attrs.relu ? lk_relu(g, y) : y;
}

/* The statistics count as constants, so x's gradient here includes the path through them. */
static void normalize_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  const lk_value *in = node->inputs;
  lk_value y = node->attrs.relu ? node->outputs[0] : LK_NO_VALUE;
  lk_value parts[4];
  lk_emit_all(g, &lk_op_normalize_sums, NULL, LK_INPUTS(dy, in[0], in[1], y), parts);
  lk_value passed = y ? parts[0] : dy;
  lk_value sums = lk_emit(g, &lk_op_all_reduce, NULL, LK_INPUTS(parts[1]));
  dx[0] = lk_emit(g, &lk_op_normalize_grad, NULL, LK_INPUTS(passed, in[0], in[1], in[2], sums));
  dx[2] = parts[2];
  dx[3] = parts[3];
  dx[4] = passed;
}

static int normalize_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return input == 0 || input == 4 ? axis : LK_MIXES_SAMPLES;
}

const lk_op_def lk_op_normalize = {
    .name = "normalize",
    .input_count = 5,
    .output_count = 1,
    .optional_inputs = LK_BIT(4),
    .infer = normalize_infer,
    .grad = normalize_grad,
    .expand = normalize_expand,
    .sample_axis = normalize_sample_axis,
    .input_layouts = {[0] = LK_CHANNELS_LAST, [4] = LK_CHANNELS_LAST},
    .output_layout = LK_CHANNELS_LAST,
    .full_inputs = LK_BIT(1) | LK_BIT(2) | LK_BIT(3),
    .in_place_inputs = LK_BIT(0) | LK_BIT(4),
};

/* ---- normalize_sums(dy, x, statistics, y) ----
 * Gives dy where the ReLU that made y let it pass (empty without y); the float64 sums of that and
 * of its product with the standardized x; and those two as this replica's dscale and dbias. */

static lk_status sums_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_statistics(&in[1], &in[2]));
  LK_TRY(lk_require_type(&in[0], in[1].dtype, in[1].shape, "the output's gradient"));
  LK_TRY(lk_require_type(&in[3], in[1].dtype, in[1].shape, "the output"));
  int64_t channels = in[1].shape.dims[1];
  out[0] = in[0];
  if (!node->inputs[3]) out[0].shape.dims[0] = 0;
  out[1] = (lk_type){LK_F64, LK_SHAPE(2 * channels)};
  out[2] = (lk_type){in->dtype, LK_SHAPE(channels)};
  out[3] = out[2];
  return LK_OK;
}

static void sums_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_value passed = in[3] ? lk_emit(g, &lk_op_relu_grad, NULL, LK_INPUTS(in[3], in[0])) : in[0];
  out[0] = in[3] ? passed : lk_slice(g, passed, 0, 0, 0, 1);
  out[2] = channel_sums(g, lk_mul(g, passed, standardize(g, in[1], in[2])));
  out[3] = channel_sums(g, passed);
  out[1] = lk_cast(g, lk_concat(g, 2, (lk_value[]){out[3], out[2]}, 0), LK_F64);
}

const lk_op_def lk_op_normalize_sums = {
    .name = "normalize_sums",
    .input_count = 4,
    .output_count = 4,
    .optional_inputs = LK_BIT(3),
    .infer = sums_infer,
    .expand = sums_expand,
    .input_layouts = {LK_CHANNELS_LAST, LK_CHANNELS_LAST, LK_ROW_MAJOR, LK_CHANNELS_LAST},
    .output_layout = LK_CHANNELS_LAST,
    .full_inputs = LK_BIT(2),
    .full_outputs = ~LK_BIT(0),
    .in_place_inputs = LK_BIT(0),
};

/* ---- normalize_grad(dy, x, statistics, scale, all replicas' sums) -> dx ---- */

static lk_status input_grad_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_statistics(&in[1], &in[2]));
  LK_TRY(lk_require_type(&in[0], in[1].dtype, in[1].shape, "the output's gradient"));
  LK_TRY(check_per_channel(&in[1], &in[3], "the scale"));
  *out = in[1];
  return lk_require_type(&in[4], LK_F64, LK_SHAPE(2 * in[1].shape.dims[1]), "the sums");
}

static void input_grad_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_value x = in[1];
  lk_value inverse_count = lk_slice(g, in[2], 0, -1, INT64_MAX, 1);
  lk_value shared = standardize(g, x, in[2]);
  shared = lk_mul(g, shared, channel_part(g, in[4], 1, x));
  shared = lk_add(g, shared, channel_part(g, in[4], 0, x));
  lk_value dx = lk_sub(g, in[0], lk_mul(g, shared, inverse_count));
  dx = lk_mul(g, dx, channel_part(g, in[3], 0, x));
  out[0] = lk_mul(g, dx, channel_part(g, in[2], 1, x));
}

const lk_op_def lk_op_normalize_grad = {
    .name = "normalize_grad",
    .input_count = 5,
    .output_count = 1,
    .infer = input_grad_infer,
    .expand = input_grad_expand,
    .input_layouts = {LK_CHANNELS_LAST, LK_CHANNELS_LAST},
    .output_layout = LK_CHANNELS_LAST,
    .full_inputs = LK_BIT(2) | LK_BIT(3),
    .in_place_inputs = LK_BIT(0) | LK_BIT(1),
};

/* ---- batch_norm(x, scale, bias, running mean, running var) ----
 * With attrs.momentum and attrs.epsilon. attrs.frozen uses the running statistics in training too.
 */

static lk_status batch_norm_infer(lk_node *node, const lk_type *in, lk_type *out) {
  static const char *const names[] = {"the scale", "the bias", "the running mean",
                                      "the running variance"};
  LK_TRY(check_image(in));
  for (int i = 1; i < node->input_count; i++)
    LK_TRY(check_per_channel(in, &in[i], names[i - 1]));
  LK_REQUIRE(node->attrs.epsilon >= 0 && node->attrs.momentum >= 0 && node->attrs.momentum <= 1,
             "epsilon must not be negative, and momentum must be from 0 to 1");
  *out = in[0];
  return LK_OK;
}

/* The update that an earlier use of the same layer made to a running statistic, or NULL. */
static lk_result *pending_update(const lk_graph *g, lk_value statistic) {
  const lk_node *weight = lk_made_by(g, statistic, &lk_op_weight);
  for (int i = 0; weight && i < g->result_count; i++)
    if (g->results[i].role == LK_UPDATE && g->results[i].weight == weight->attrs.index)
      return &g->results[i];
  return NULL;
}

static lk_value current_value(const lk_graph *g, lk_value statistic) {
  const lk_result *pending = pending_update(g, statistic);
  return pending ? pending->value : statistic;
}

static void record_update(lk_graph *g, lk_value statistic, lk_value next) {
  const lk_node *weight = lk_made_by(g, statistic, &lk_op_weight);
  lk_result *pending = pending_update(g, statistic);
  if (pending) {
    pending->value = next;
  } else if (weight && g->weights[weight->attrs.index].trainable) {
    lk_graph_fail(g, lk_fail(LK_INVALID,
                             "the running statistic '%s' must be a buffer, not a parameter",
                             weight->name));
  } else if (weight) {
    lk_graph_add_result(
        g, (lk_result){.value = next, .role = LK_UPDATE, .weight = weight->attrs.index});
  }
}

static bool all_are_fp32(const lk_graph *g, const lk_node *node) {
  for (int i = 0; i < node->input_count; i++)
    if (lk_dtype_of(g, node->inputs[i]) != LK_F32) return false;
  return true;
}

static lk_value normalize_by_running(lk_graph *g, const lk_node *node) {
  const lk_value *in = node->inputs;
  lk_value deviation = lk_sqrt(g, lk_add(g, in[4], lk_number(g, in[4], node->attrs.epsilon)));
  /* `normalize` fuses with what follows, but its gradient is that of the batch's own statistics. */
  if (!g->training && !g->as_written && all_are_fp32(g, node)) {
    lk_value one = lk_number(g, deviation, 1);
    lk_value parts[] = {in[3], lk_div(g, one, deviation), lk_reshape(g, one, LK_SHAPE(1))};
    return lk_emit(g, &lk_op_normalize, NULL,
                   LK_INPUTS(in[0], lk_concat(g, 3, parts, 0), in[1], in[2]));
  }
  lk_value factor = channel_part(g, lk_div(g, in[1], deviation), 0, in[0]);
  lk_value y = lk_mul(g, lk_sub(g, in[0], channel_part(g, in[3], 0, in[0])), factor);
  return lk_add(g, y, channel_part(g, in[2], 0, y));
}

static void batch_norm_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  if (!g->training || node->attrs.frozen) {
    out[0] = normalize_by_running(g, node);
    return;
  }
  lk_value moments = lk_emit(g, &lk_op_channel_moments, NULL, LK_INPUTS(in[0]));
  moments = lk_emit(g, &lk_op_all_reduce, NULL, LK_INPUTS(moments));
  lk_value statistics[3];
  lk_emit_all(g, &lk_op_batch_statistics, &node->attrs,
              LK_INPUTS(moments, current_value(g, in[3]), current_value(g, in[4])), statistics);
  record_update(g, in[3], statistics[1]);
  record_update(g, in[4], statistics[2]);
  out[0] = lk_emit(g, &lk_op_normalize, NULL, LK_INPUTS(in[0], statistics[0], in[1], in[2]));
}

const lk_op_def lk_op_batch_norm = {
    .name = "batch_norm",
    .input_count = 5,
    .output_count = 1,
    .traits = LK_SUGAR,
    .infer = batch_norm_infer,
    .expand = batch_norm_expand,
};

lk_value lk_batch_norm(lk_graph *g, lk_value x, lk_value scale, lk_value bias,
                       lk_value running_mean, lk_value running_var, double momentum,
                       double epsilon) {
  /* ONNX keeps 1 - momentum and epsilon in fp32. Rounding alike makes a saved graph train alike. */
  lk_attrs attrs = {.momentum = 1.0 - (float)(1 - momentum), .epsilon = (float)epsilon};
  return lk_emit(g, &lk_op_batch_norm, &attrs,
                 LK_INPUTS(x, scale, bias, running_mean, running_var));
}
