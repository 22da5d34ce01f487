/* Dropout at attrs.rate. A mask depends on the step's key, the layer, the sample's place in the
 * global batch and the element's place in the sample, and on nothing else. */
#include "ops/ops.h"

static lk_status dropout_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(node->attrs.rate >= 0 && node->attrs.rate <= 1, "the rate must be from 0 to 1, not %g",
             node->attrs.rate);
  *out = in[0];
  return lk_require_float(in, "the input");
}

/* ---- random_drop(x, key) ----
 * attrs.index numbers the layer. attrs.step is the size of one sample, which must be outermost in
 * x, or 0 if x is the same on every replica. With attrs.draws it gives the draws themselves, in
 * [0, 1), whatever x holds. */

static lk_status random_drop_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_type(&in[1], LK_I64, LK_SHAPE(2), "the key"));
  return dropout_infer(node, in, out);
}

static lk_status random_drop_reference(const lk_node *node, const lk_tensor *in,
                                       const lk_tensor *out) {
  lk_mask_origin origin = lk_mask_origin_of(in[1].data, node->attrs.index, node->attrs.step);
  for (size_t i = 0; i < lk_size(in); i++) {
    uint32_t draw = lk_draw_at(origin, i);
    bool dropped = draw < lk_drop_threshold(node->attrs.rate);
    double kept = dropped ? 0 : lk_get(in, i) * lk_drop_scale(node->attrs.rate);
    lk_set(out, i, node->attrs.draws ? (float)(draw >> LK_SPARE_DRAW_BITS) * LK_DRAW_UNIT : kept);
  }
  return LK_OK;
}

/* The mask is drawn again rather than stored. */
static void random_drop_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  if (node->attrs.draws) return;
  dx[0] = lk_emit(g, &lk_op_random_drop, &node->attrs, LK_INPUTS(dy, node->inputs[1]));
}

const lk_op_def lk_op_random_drop = {
    .name = "random_drop",
    .input_count = 2,
    .output_count = 1,
    .infer = random_drop_infer,
    .grad = random_drop_grad,
    .reference = random_drop_reference,
    .sample_axis = lk_aligned_sample_axis,
    .input_layouts = {LK_DENSE},
    .output_layout = LK_ANY_STRIDES,
    .in_place_inputs = LK_BIT(0),
};

lk_value lk_emit_random(lk_graph *g, lk_value x, lk_attrs attrs) {
  if (!g->random_key) g->random_key = lk_input(g, LK_RANDOM_INPUT, LK_I64, LK_SHAPE(2));
  attrs.index = g->random_streams++;
  return lk_emit(g, &lk_op_random_drop, &attrs, LK_INPUTS(x, g->random_key));
}

/* ---- dropout(x) ---- */

static void dropout_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  out[0] = node->inputs[0];
  if ((g->training || g->as_written) && node->attrs.rate != 0)
    out[0] = lk_emit_random(g, node->inputs[0], (lk_attrs){.rate = node->attrs.rate});
}

const lk_op_def lk_op_dropout = {
    .name = "dropout",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_SUGAR,
    .infer = dropout_infer,
    .expand = dropout_expand,
};

lk_value lk_dropout(lk_graph *g, lk_value x, double rate) {
  return lk_emit(g, &lk_op_dropout, &(lk_attrs){.rate = (float)rate}, LK_INPUTS(x));
}
