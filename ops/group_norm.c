/* Group norm of [N, C, ...], in attrs.groups groups of channels, with a scale and a bias per
 * channel. Its statistics [N * groups, 2] are each group's mean and inverse deviation. */
#include "ops/ops.h"

#include <inttypes.h>

static lk_type statistics_type(const lk_node *node, const lk_type *x) {
  return (lk_type){x->dtype, LK_SHAPE(x->shape.dims[0] * node->attrs.groups, 2)};
}

static lk_status check_channels(const lk_node *node, const lk_type *x, const lk_type *scale) {
  LK_TRY(lk_require_float(x, "the input"));
  LK_REQUIRE(x->shape.rank > 2, "the input needs axes after its channels");
  int64_t channels = x->shape.dims[1];
  LK_REQUIRE(node->attrs.groups > 0 && channels % node->attrs.groups == 0,
             "%" PRId64 " channels do not split into %d groups", channels, node->attrs.groups);
  return lk_require_type(scale, x->dtype, LK_SHAPE(channels), "the scale");
}

static lk_value row_per_group(lk_graph *g, const lk_node *node, lk_value x) {
  lk_shape shape = lk_shape_of(g, x);
  int64_t width = (int64_t)lk_span(&shape, 1, shape.rank) / node->attrs.groups;
  return lk_reshape(g, x, LK_SHAPE(shape.dims[0] * node->attrs.groups, width));
}

static lk_value row_of_ones(lk_graph *g, lk_value rows) {
  return lk_filled(g, lk_dtype_of(g, rows), LK_SHAPE(lk_dim(g, rows, 1)), 1);
}

/* ---- group_norm(x, scale, bias) -> y, statistics; with attrs.epsilon ---- */

static lk_status group_norm_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_channels(node, &in[0], &in[1]));
  out[0] = in[0];
  out[1] = statistics_type(node, in);
  return lk_require_type(&in[2], in->dtype, in[1].shape, "the bias");
}

static void group_norm_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_shape shape = lk_shape_of(g, in[0]);
  lk_value rows = row_per_group(g, node, in[0]);
  lk_emit_all(g, &lk_op_layer_norm, &node->attrs, LK_INPUTS(rows, row_of_ones(g, rows)), out);
  out[0] = lk_reshape(g, out[0], shape);
  out[0] = lk_mul(g, out[0], lk_per_channel(g, in[1], shape.rank));
  if (in[2]) out[0] = lk_add(g, out[0], lk_per_channel(g, in[2], shape.rank));
}

static void group_norm_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_emit_all(g, &lk_op_group_norm_grad, &node->attrs,
              LK_INPUTS(node->inputs[0], dy, node->outputs[1], node->inputs[1]), dx);
}

const lk_op_def lk_op_group_norm = {
    .name = "group_norm",
    .input_count = 3,
    .output_count = 2,
    .optional_inputs = LK_BIT(2),
    .infer = group_norm_infer,
    .grad = group_norm_grad,
    .expand = group_norm_expand,
    .input_layouts = {LK_DENSE},
    .output_layout = LK_ANY_STRIDES,
    .full_inputs = LK_BIT(1) | LK_BIT(2),
    .full_outputs = LK_BIT(1),
    .in_place_inputs = LK_BIT(0),
};

/* ---- group_norm_grad(x, dy, statistics, scale) -> dx, dscale, dbias ---- */

enum { X, DY, STATISTICS, SCALE };

static lk_status gradient_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_channels(node, &in[X], &in[SCALE]));
  out[0] = in[X];
  out[1] = out[2] = in[SCALE];
  LK_TRY(lk_require_type(&in[DY], in->dtype, in[X].shape, "the output's gradient"));
  return lk_require_type(&in[STATISTICS], in->dtype, statistics_type(node, in).shape,
                         "the statistics");
}

static void gradient_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_shape shape = lk_shape_of(g, in[X]);
  lk_value rows = row_per_group(g, node, in[X]);
  lk_value scaled = lk_mul(g, in[DY], lk_per_channel(g, in[SCALE], shape.rank));
  scaled = row_per_group(g, node, scaled);
  lk_value dx = lk_emit(g, &lk_op_layer_norm_grad, &node->attrs,
                        LK_INPUTS(scaled, rows, in[STATISTICS], row_of_ones(g, rows)));
  out[0] = lk_reshape(g, dx, shape);

  lk_value centred = lk_sub(g, rows, lk_slice(g, in[STATISTICS], 1, 0, 1, 1));
  lk_value standard = lk_mul(g, centred, lk_slice(g, in[STATISTICS], 1, 1, 2, 1));
  lk_value terms[] = {lk_mul(g, in[DY], lk_reshape(g, standard, shape)), in[DY]};
  for (int i = 0; i < 2; i++)
    out[1 + i] = lk_reshape(g, lk_sum_axes(g, terms[i], ~LK_BIT(1), 1), LK_SHAPE(shape.dims[1]));
}

const lk_op_def lk_op_group_norm_grad = {
    .name = "group_norm_grad",
    .input_count = 4,
    .output_count = 3,
    .infer = gradient_infer,
    .expand = gradient_expand,
    .input_layouts = {LK_DENSE, LK_LIKE_OUTPUT},
    .output_layout = LK_ANY_STRIDES,
    .full_inputs = LK_BIT(STATISTICS) | LK_BIT(SCALE),
    .full_outputs = LK_BIT(1) | LK_BIT(2),
    .in_place_inputs = LK_BIT(X) | LK_BIT(DY),
};
