/* The gradient of a batch norm with a ReLU and no residual. Whether the ReLU let a value pass
 * follows from x, so neither the output nor a masked copy of dy goes through memory. Both ops start
 * with (dy, x, statistics, scale, bias), and are otherwise like their namesakes in batch_norm.c. */
#include "ops/ops.h"

enum { DY, X, STATISTICS, SCALE, BIAS, SUMS };

static lk_status check_inputs(lk_node *node, const lk_type *in) {
  lk_type y;
  const lk_type forward[] = {in[X], in[STATISTICS], in[SCALE], in[BIAS], {0}};
  LK_TRY(lk_op_normalize.infer(node, forward, &y));
  return lk_require_type(&in[DY], y.dtype, y.shape, "the output's gradient");
}

static lk_value passed_gradient(lk_graph *g, const lk_value *in) {
  lk_value y = lk_emit(g, &lk_op_normalize, NULL, BIAS + 1 - X, in + X);
  return lk_emit(g, &lk_op_relu_grad, NULL, LK_INPUTS(y, in[DY]));
}

/* ---- rectified_sums(...) -> the sums, dscale, dbias ---- */

static lk_status sums_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_inputs(node, in));
  out[0] = (lk_type){LK_F64, LK_SHAPE(2 * in[X].shape.dims[1])};
  out[1] = in[SCALE];
  out[2] = in[BIAS];
  return LK_OK;
}

static void sums_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_value parts[4];
  lk_emit_all(g, &lk_op_normalize_sums, NULL,
              LK_INPUTS(passed_gradient(g, in), in[X], in[STATISTICS]), parts);
  for (int i = 0; i < node->output_count; i++)
    out[i] = parts[i + 1];
}

const lk_op_def lk_op_rectified_sums = {
    .name = "rectified_sums",
    .input_count = 5,
    .output_count = 3,
    .infer = sums_infer,
    .expand = sums_expand,
    .input_layouts = {LK_CHANNELS_LAST, LK_CHANNELS_LAST},
    .full_inputs = LK_BIT(STATISTICS) | LK_BIT(SCALE) | LK_BIT(BIAS),
    .full_outputs = ~0U,
};

/* ---- rectified_grad(..., all replicas' sums) -> dx ---- */

static lk_status grad_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_inputs(node, in));
  *out = in[X];
  return lk_require_type(&in[SUMS], LK_F64, LK_SHAPE(2 * in[X].shape.dims[1]), "the sums");
}

static void grad_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  out[0] = lk_emit(g, &lk_op_normalize_grad, NULL,
                   LK_INPUTS(passed_gradient(g, in), in[X], in[STATISTICS], in[SCALE], in[SUMS]));
}

const lk_op_def lk_op_rectified_grad = {
    .name = "rectified_grad",
    .input_count = 6,
    .output_count = 1,
    .infer = grad_infer,
    .expand = grad_expand,
    .input_layouts = {LK_CHANNELS_LAST, LK_CHANNELS_LAST},
    .output_layout = LK_CHANNELS_LAST,
    .full_inputs = LK_BIT(STATISTICS) | LK_BIT(SCALE) | LK_BIT(BIAS),
    .in_place_inputs = LK_BIT(DY) | LK_BIT(X),
};
