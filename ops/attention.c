/* Scaled dot-product attention on [batch, head, position, feature], with attrs.scale and
 * attrs.causal. The probabilities are never stored: the gradient computes them again. */
#include "ops/ops.h"

#include <math.h>

static lk_status attention_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the queries"));
  LK_TRY(lk_require_rank(in, 4, "the queries"));
  LK_REQUIRE(node->attrs.scale > 0 && isfinite(node->attrs.scale), "the scale must be positive");
  const int64_t *queries = in[0].shape.dims;
  LK_TRY(lk_require_type(&in[1], in->dtype,
                         LK_SHAPE(queries[0], queries[1], LK_UNKNOWN, queries[3]), "the keys"));
  lk_shape values = LK_SHAPE(queries[0], queries[1], in[1].shape.dims[2], LK_UNKNOWN);
  LK_TRY(lk_require_type(&in[2], in->dtype, values, "the values"));
  *out = in[0];
  out->shape.dims[3] = in[2].shape.dims[3];
  out[1] = (lk_type){in->dtype, LK_SHAPE(queries[0], queries[1], queries[2])};
  return LK_OK;
}

static lk_value scores_of(lk_graph *g, const lk_node *node) {
  lk_value scores =
      lk_scale(g, lk_gemm(g, node->inputs[0], false, node->inputs[1], true), node->attrs.scale);
  if (node->attrs.causal) {
    lk_value visible = lk_lower_triangle(g, lk_dim(g, scores, 2), lk_dim(g, scores, 3), 0);
    scores = lk_where(g, visible, scores, lk_number(g, scores, -INFINITY));
  }
  return scores;
}

/* A causal mask spares about half. The gradient has twice the forward's. */
static double multiply_adds(const lk_graph *g, const lk_node *node) {
  const lk_value *in = node->inputs;
  double scores =
      (double)lk_span(&lk_info(g, in[0])->type.shape, 0, 3) * (double)lk_dim(g, in[1], 2);
  double forward = scores * (double)(lk_dim(g, in[0], 3) + lk_dim(g, in[2], 3));
  return forward * (node->attrs.causal ? 0.5 : 1) * (node->op == &lk_op_attention ? 1 : 2);
}

/* ---- attention(q, k, v) -> y, and the log-sum-exp of each query's scores ---- */

static void attention_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value scores = scores_of(g, node);
  out[0] = lk_gemm(g, lk_softmax(g, scores, -1), false, node->inputs[2], false);
  /* Cross-entropy computes the same sum, whatever its labels. */
  lk_value rows = lk_flatten(g, scores, 3);
  lk_value labels = lk_expand(g, lk_scalar(g, LK_I64, 0), LK_SHAPE(lk_dim(g, rows, 0)));
  lk_value parts[2];
  lk_emit_all(g, &lk_op_cross_entropy, NULL, LK_INPUTS(rows, labels), parts);
  out[1] = lk_reshape(g, parts[1],
                      LK_SHAPE(lk_dim(g, scores, 0), lk_dim(g, scores, 1), lk_dim(g, scores, 2)));
}

static void attention_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  const lk_value *in = node->inputs;
  lk_emit_all(g, &lk_op_attention_grad, &node->attrs,
              LK_INPUTS(in[0], in[1], in[2], dy, node->outputs[0], node->outputs[1]), dx);
}

static int attention_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return axis < 2 ? axis : LK_MIXES_SAMPLES;
}

const lk_op_def lk_op_attention = {
    .name = "attention",
    .input_count = 3,
    .output_count = 2,
    .infer = attention_infer,
    .grad = attention_grad,
    .expand = attention_expand,
    .multiply_adds = multiply_adds,
    .sample_axis = attention_sample_axis,
    .input_layouts = {LK_HEADS, LK_HEADS, LK_HEADS},
    .output_layout = LK_HEADS,
    .low_inputs = ~0U,
    .full_outputs = LK_BIT(1),
};

lk_value lk_attention(lk_graph *g, lk_value q, lk_value k, lk_value v, double scale, bool causal) {
  return lk_emit(g, &lk_op_attention, &(lk_attrs){.scale = (float)scale, .causal = causal},
                 LK_INPUTS(q, k, v));
}

/* ---- attention_grad(q, k, v, dy, y, log-sum-exp) -> dq, dk, dv ----
 * A kernel may use the last two, or compute them again. */

static lk_status gradient_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(attention_infer(node, in, out));
  LK_TRY(lk_require_type(&in[3], out->dtype, out->shape, "the output's gradient"));
  LK_TRY(lk_require_type(&in[4], out->dtype, out->shape, "the output"));
  LK_TRY(lk_require_type(&in[5], out->dtype, out[1].shape, "the log-sum-exp"));
  for (int i = 0; i < 3; i++)
    out[i] = in[i];
  return LK_OK;
}

static void gradient_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_value weights = lk_softmax(g, scores_of(g, node), -1);
  lk_value dweights = lk_gemm(g, in[3], false, in[2], true);
  lk_value dscores = lk_emit(g, &lk_op_row_softmax_grad, NULL, LK_INPUTS(weights, dweights));
  dscores = lk_scale(g, dscores, node->attrs.scale);
  out[0] = lk_gemm(g, dscores, false, in[1], false);
  out[1] = lk_gemm(g, dscores, true, in[0], false);
  out[2] = lk_gemm(g, weights, true, in[3], false);
}

const lk_op_def lk_op_attention_grad = {
    .name = "attention_grad",
    .input_count = 6,
    .output_count = 3,
    .infer = gradient_infer,
    .expand = gradient_expand,
    .multiply_adds = multiply_adds,
    .input_layouts = {LK_HEADS, LK_HEADS, LK_HEADS, LK_HEADS, LK_HEADS},
    .output_layout = LK_HEADS,
    .low_inputs = ~LK_BIT(5),
    .full_inputs = LK_BIT(5),
};
