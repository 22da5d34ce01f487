/* Layer norm over the last axis. Its statistics are each row's mean and inverse deviation. With
 * attrs.uncentred it is RMS norm, whose mean counts as 0. */
#include "ops/ops.h"

static lk_type statistics_type(const lk_type *x) {
  lk_type type = *x;
  type.shape.dims[type.shape.rank - 1] = 2;
  return type;
}

static lk_status check_rows(const lk_type *x, const lk_type *scale) {
  LK_TRY(lk_require_float(x, "the input"));
  LK_REQUIRE(x->shape.rank > 0, "the input must not be a scalar");
  return lk_require_type(scale, x->dtype, LK_SHAPE(x->shape.dims[x->shape.rank - 1]), "the scale");
}

static lk_value row_mean(lk_graph *g, lk_value x) {
  return lk_reduce_mean(g, x, 1, (int[]){-1}, true);
}

static lk_value row_centre(lk_graph *g, const lk_node *node, lk_value x) {
  return node->attrs.uncentred ? lk_zeros_like(g, row_mean(g, x)) : row_mean(g, x);
}

/* ---- layer_norm(x, scale, bias) -> y, statistics; with attrs.epsilon ---- */

static lk_status layer_norm_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_rows(&in[0], &in[1]));
  LK_REQUIRE(node->attrs.epsilon >= 0, "epsilon must not be negative");
  out[0] = in[0];
  out[1] = statistics_type(in);
  return lk_require_type(&in[2], in->dtype, in[1].shape, "the bias");
}

static void layer_norm_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_value mean = row_centre(g, node, in[0]);
  lk_value centred = lk_sub(g, in[0], mean);
  lk_value variance = row_mean(g, lk_mul(g, centred, centred));
  lk_value deviation = lk_sqrt(g, lk_add(g, variance, lk_number(g, mean, node->attrs.epsilon)));
  lk_value inverse = lk_div(g, lk_number(g, mean, 1), deviation);
  out[0] = lk_mul(g, lk_mul(g, centred, inverse), in[1]);
  if (in[2]) out[0] = lk_add(g, out[0], in[2]);
  out[1] = lk_concat(g, 2, (lk_value[]){mean, inverse}, -1);
}

static void layer_norm_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_emit_all(g, &lk_op_layer_norm_grad, &node->attrs,
              LK_INPUTS(dy, node->inputs[0], node->outputs[1], node->inputs[1]), dx);
}

const lk_op_def lk_op_layer_norm = {
    .name = "layer_norm",
    .input_count = 3,
    .output_count = 2,
    .optional_inputs = LK_BIT(2),
    .infer = layer_norm_infer,
    .grad = layer_norm_grad,
    .expand = layer_norm_expand,
    .sample_axis = lk_rows_sample_axis,
    .full_inputs = LK_BIT(1) | LK_BIT(2),
    .full_outputs = LK_BIT(1),
    .in_place_inputs = LK_BIT(0),
};

lk_value lk_layer_norm(lk_graph *g, lk_value x, lk_value scale, lk_value bias, double epsilon) {
  return lk_emit(g, &lk_op_layer_norm, &(lk_attrs){.epsilon = (float)epsilon},
                 LK_INPUTS(x, scale, bias));
}

lk_value lk_rms_norm(lk_graph *g, lk_value x, lk_value scale, double epsilon) {
  return lk_emit(g, &lk_op_layer_norm, &(lk_attrs){.epsilon = (float)epsilon, .uncentred = true},
                 LK_INPUTS(x, scale));
}

/* ---- layer_norm_grad(dy, x, statistics, scale, addend) -> dx, dscale, dbias ---- */

static lk_status gradient_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_rows(&in[1], &in[3]));
  LK_TRY(lk_require_type(&in[0], in[1].dtype, in[1].shape, "the output's gradient"));
  LK_TRY(lk_require_type(&in[2], in[1].dtype, statistics_type(&in[1]).shape, "the statistics"));
  out[0] = in[1];
  out[1] = in[3];
  out[2] = in[3];
  return lk_check_epilogue(node, in, out);
}

static void gradient_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_value inverse = lk_slice(g, in[2], -1, 1, 2, 1);
  lk_value standard = lk_mul(g, lk_sub(g, in[1], lk_slice(g, in[2], -1, 0, 1, 1)), inverse);
  lk_value scaled = lk_mul(g, in[0], in[3]);
  lk_value along = lk_mul(g, standard, row_mean(g, lk_mul(g, scaled, standard)));
  lk_value dx =
      lk_mul(g, inverse, lk_sub(g, lk_sub(g, scaled, row_centre(g, node, scaled)), along));
  out[0] = in[4] ? lk_add(g, dx, in[4]) : dx;
  out[1] = lk_sum_to(g, lk_mul(g, in[0], standard), lk_shape_of(g, in[3]));
  out[2] = lk_sum_to(g, in[0], lk_shape_of(g, in[3]));
}

const lk_op_def lk_op_layer_norm_grad = {
    .name = "layer_norm_grad",
    .input_count = 5,
    .output_count = 3,
    .optional_inputs = LK_BIT(4),
    .infer = gradient_infer,
    .expand = gradient_expand,
    .full_inputs = LK_BIT(2) | LK_BIT(3),
    .full_outputs = LK_BIT(1) | LK_BIT(2),
    .addend_input = 4,
    .in_place_inputs = LK_BIT(0) | LK_BIT(4),
};
