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
  return LK_OK;
}

static lk_value probabilities(lk_graph *g, const lk_node *node) {
  lk_value scores =
      lk_scale(g, lk_gemm(g, node->inputs[0], false, node->inputs[1], true), node->attrs.scale);
  if (node->attrs.causal) {
    lk_value visible = lk_lower_triangle(g, lk_dim(g, scores, 2), lk_dim(g, scores, 3), 0);
    scores = lk_where(g, visible, scores, lk_number(g, scores, -INFINITY));
  }
  return lk_softmax(g, scores, -1);
}

/* ---- attention(q, k, v) ---- */

static void attention_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  out[0] = lk_gemm(g, probabilities(g, node), false, node->inputs[2], false);
}

static void attention_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  const lk_value *in = node->inputs;
  lk_emit_all(g, &lk_op_attention_grad, &node->attrs, LK_INPUTS(in[0], in[1], in[2], dy), dx);
}

static int attention_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return axis < 2 ? axis : LK_MIXES_SAMPLES;
}

const lk_op_def lk_op_attention = {
    .name = "attention",
    .input_count = 3,
    .output_count = 1,
    .infer = attention_infer,
    .grad = attention_grad,
    .expand = attention_expand,
    .sample_axis = attention_sample_axis,
    .input_layouts = {LK_HEADS, LK_HEADS, LK_HEADS},
    .output_layout = LK_HEADS,
    .low_inputs = ~0U,
};

lk_value lk_attention(lk_graph *g, lk_value q, lk_value k, lk_value v, double scale, bool causal) {
  return lk_emit(g, &lk_op_attention, &(lk_attrs){.scale = (float)scale, .causal = causal},
                 LK_INPUTS(q, k, v));
}

/* ---- attention_grad(q, k, v, dy) -> dq, dk, dv ---- */

static lk_status gradient_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(attention_infer(node, in, out));
  LK_TRY(lk_require_type(&in[3], out->dtype, out->shape, "the output's gradient"));
  for (int i = 0; i < 3; i++)
    out[i] = in[i];
  return LK_OK;
}

static void gradient_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_value weights = probabilities(g, node);
  lk_value dweights = lk_gemm(g, in[3], false, in[2], true);
  lk_value dscores = lk_emit(g, &lk_op_row_softmax_grad, NULL, LK_INPUTS(weights, dweights));
  dscores = lk_scale(g, dscores, node->attrs.scale);
  out[0] = lk_gemm(g, dscores, false, in[1], false);
  out[1] = lk_gemm(g, dscores, true, in[0], false);
  out[2] = lk_gemm(g, weights, true, in[3], false);
}

const lk_op_def lk_op_attention_grad = {
    .name = "attention_grad",
    .input_count = 4,
    .output_count = 3,
    .infer = gradient_infer,
    .expand = gradient_expand,
    .input_layouts = {LK_HEADS, LK_HEADS, LK_HEADS, LK_HEADS},
    .output_layout = LK_HEADS,
    .low_inputs = ~0U,
};
