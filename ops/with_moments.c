/* gemm_with_moments and conv_with_moments: the op, and as a second output the channel_moments() of
 * its first, which a kernel can take while that is still in cache. They have no gradient, since
 * lk_fuse_moments() makes them last of all. */
#include "ops/ops.h"

static const lk_op_def *plain_op(const lk_node *node) {
  return node->op == &lk_op_gemm_with_moments ? &lk_op_gemm : &lk_op_conv;
}

static lk_status infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(plain_op(node)->infer(node, in, out));
  if (plain_op(node) == &lk_op_gemm) LK_TRY(lk_require_rank(out, 2, "the product"));
  return lk_op_channel_moments.infer(node, &out[0], &out[1]);
}

static void expand(lk_graph *g, const lk_node *node, lk_value *out) {
  out[0] = lk_emit(g, plain_op(node), &node->attrs, node->input_count, node->inputs);
  out[1] = lk_emit(g, &lk_op_channel_moments, NULL, LK_INPUTS(out[0]));
}

static double multiply_adds(const lk_graph *g, const lk_node *node) {
  lk_node plain = *node;
  plain.op = plain_op(node);
  return plain.op->multiply_adds(g, &plain);
}

#define WITH_MOMENTS(op, ...)                                                                      \
  const lk_op_def lk_op_##op##_with_moments = {.name = #op "_with_moments",                        \
                                               .input_count = 4,                                   \
                                               .output_count = 2,                                  \
                                               .optional_inputs = LK_BIT(2) | LK_BIT(3),           \
                                               .traits = LK_NO_GRADIENT,                           \
                                               .infer = infer,                                     \
                                               .expand = expand,                                   \
                                               .multiply_adds = multiply_adds,                     \
                                               .low_inputs = LK_BIT(0) | LK_BIT(1),                \
                                               .full_inputs = LK_BIT(2),                           \
                                               .bias_input = 2,                                    \
                                               .bias_axis = 1,                                     \
                                               .addend_input = 3,                                  \
                                               .in_place_inputs = LK_BIT(3),                       \
                                               __VA_ARGS__}

WITH_MOMENTS(gemm, .input_layouts = {LK_MATRICES, LK_MATRICES});
WITH_MOMENTS(conv, .input_layouts = {LK_CHANNELS_LAST}, .output_layout = LK_CHANNELS_LAST);
