/* Patterns in the forward graph. A node is taken over only if nothing else reads it. */
#include "executor/passes/passes.h"

#include "executor/passes/patterns.h"

#include <math.h>
#include <string.h>

/* ---- Attention: softmax(q * k^T + causal mask) * v, with scalar factors anywhere before the mask
 * ---- */

bool lk_is_scalar_constant(const lk_graph *g, lk_value value, double *out) {
  lk_tensor constant = lk_constant_of(g, value);
  if (!constant.data || lk_size(&constant) != 1) return false;
  *out = lk_get(&constant, 0);
  return true;
}

lk_value lk_without_factors(const lk_graph *g, lk_value value, double *scale) {
  for (const lk_node *node; (node = lk_private_producer(g, value, NULL));) {
    bool multiplies = node->op == &lk_op_mul;
    if (!multiplies && node->op != &lk_op_div) break;
    double factor = 0;
    int kept = multiplies && lk_is_scalar_constant(g, node->inputs[0], &factor) ? 1 : 0;
    if (!lk_is_scalar_constant(g, node->inputs[1 - kept], &factor) ||
        !lk_same_shape(g, node->inputs[kept], value))
      break;
    *scale *= multiplies ? factor : 1 / factor;
    value = node->inputs[kept];
  }
  return value;
}

/* Exporters write -inf or the lowest float; either leaves a weight of exactly 0. */
static bool hides(double score) {
  return score <= -1e30;
}

/* Whether `mask` is constant matrices, each of which is `shown` on and below the diagonal, and
 * above it either hides a score or, as a bool, is the opposite. */
static bool is_causal_mask(const lk_graph *g, lk_value mask, lk_value scores, double shown) {
  lk_tensor constant = lk_constant_of(g, mask);
  size_t rows = (size_t)lk_dim(g, scores, -2);
  size_t columns = (size_t)lk_dim(g, scores, -1);
  if (!constant.data || lk_dim(g, mask, -1) != (int64_t)columns || lk_size(&constant) == 0 ||
      lk_dim(g, mask, -2) != (int64_t)rows)
    return false;
  for (size_t row = 0; row < lk_size(&constant) / columns; row++) {
    for (size_t column = 0; column < columns; column++) {
      double value = lk_get(&constant, row * columns + column);
      bool hidden = constant.type.dtype == LK_BOOL ? value != shown : hides(value);
      if (column <= row % rows ? value != shown : !hidden) return false;
    }
  }
  return true;
}

/* The scores before a causal mask, or LK_NO_VALUE if `masked` is not such. */
static lk_value without_causal_mask(const lk_graph *g, lk_value masked) {
  const lk_node *add = lk_private_producer(g, masked, &lk_op_add);
  const lk_node *where = lk_private_producer(g, masked, &lk_op_where);
  for (int side = 0; side < 2; side++) {
    double fill = 0;
    if (add && lk_same_shape(g, add->inputs[side], masked) &&
        is_causal_mask(g, add->inputs[1 - side], masked, 0))
      return add->inputs[side];
    if (where && lk_same_shape(g, where->inputs[1 + side], masked) &&
        lk_is_scalar_constant(g, where->inputs[2 - side], &fill) && hides(fill) &&
        is_causal_mask(g, where->inputs[0], masked, 1 - side))
      return where->inputs[1 + side];
  }
  return LK_NO_VALUE;
}

static bool is_plain_batched_gemm(const lk_graph *g, const lk_node *node) {
  if (!node || node->attrs.transpose_a || node->attrs.transpose_b ||
      lk_rank_of(g, node->inputs[0]) != 4)
    return false;
  return lk_dim(g, node->inputs[0], 0) == lk_dim(g, node->inputs[1], 0) &&
         lk_dim(g, node->inputs[0], 1) == lk_dim(g, node->inputs[1], 1);
}

static lk_value raise_attention(lk_graph *g, const lk_node *mix) {
  const lk_node *softmax = lk_private_producer(g, mix->inputs[0], &lk_op_row_softmax);
  if (!softmax || !is_plain_batched_gemm(g, mix)) return LK_NO_VALUE;
  lk_value unmasked = without_causal_mask(g, softmax->inputs[0]);
  double scale = 1;
  lk_value scores = lk_without_factors(g, unmasked ? unmasked : softmax->inputs[0], &scale);
  const lk_node *product = lk_private_producer(g, scores, &lk_op_gemm);
  if (!is_plain_batched_gemm(g, product)) return LK_NO_VALUE;
  lk_value q = lk_without_factors(g, product->inputs[0], &scale);
  lk_value transposed_k = lk_without_factors(g, product->inputs[1], &scale);
  if (!isnormal((float)scale) || scale < 0) return LK_NO_VALUE;
  return lk_attention(g, q, lk_move_axis(g, transposed_k, 2, 3), mix->inputs[1], scale,
                      unmasked != LK_NO_VALUE);
}

/* ---- Batch norm, then perhaps a residual, then perhaps ReLU ---- */

static lk_value raise_residual(lk_graph *g, const lk_node *add) {
  const lk_node *best = NULL;
  lk_value inputs[LK_MAX_FIXED_INPUTS] = {LK_NO_VALUE};
  for (int side = 0; side < 2 && lk_same_shape(g, add->inputs[0], add->inputs[1]); side++) {
    const lk_node *norm = lk_private_producer(g, add->inputs[side], &lk_op_normalize);
    if (!norm || norm->attrs.relu || norm->inputs[4] || (best && best->place > norm->place))
      continue;
    best = norm;
    memcpy(inputs, norm->inputs, 4 * sizeof *inputs);
    inputs[4] = add->inputs[1 - side];
  }
  return best ? lk_emit_like(g, best, inputs) : LK_NO_VALUE;
}

static lk_value raise_relu(lk_graph *g, const lk_node *relu) {
  const lk_node *norm = lk_private_producer(g, relu->inputs[0], &lk_op_normalize);
  if (!norm) return LK_NO_VALUE;
  lk_node fused = *norm;
  fused.attrs.relu = true;
  return lk_emit_like(g, &fused, norm->inputs);
}

/* ---- A 1x1 convolution is a product of pixels and filters, and needs no repacked filter ---- */

static lk_value raise_pointwise_conv(lk_graph *g, const lk_node *conv) {
  const lk_window *window = &conv->attrs.window;
  for (int axis = 0; axis < 2; axis++)
    if (window->size[axis] != 1 || window->pad_before[axis] || window->pad_after[axis])
      return LK_NO_VALUE;
  if (conv->attrs.groups != 1) return LK_NO_VALUE;
  lk_value pixels = lk_move_axis(g, conv->inputs[0], 1, -1);
  for (int axis = 0; axis < 2; axis++)
    pixels = lk_slice(g, pixels, 1 + axis, 0, INT64_MAX, window->stride[axis]);
  lk_value y = lk_linear(g, pixels, lk_flatten(g, conv->inputs[1], 1), conv->inputs[2]);
  return lk_move_axis(g, y, -1, 1);
}

static lk_value raise_node(lk_graph *g, const lk_node *node) {
  if (node->op == &lk_op_gemm) return raise_attention(g, node);
  if (node->op == &lk_op_where) return lk_raise_guarded_softmax(g, node);
  if (node->op == &lk_op_add || node->op == &lk_op_mul || node->op == &lk_op_div) {
    lk_value raised = lk_raise_row_norm(g, node);
    if (!raised && node->op == &lk_op_add) return raise_residual(g, node);
    if (!raised && node->op == &lk_op_mul) raised = lk_raise_silu(g, node);
    return !raised && node->op == &lk_op_mul ? lk_raise_gelu(g, node) : raised;
  }
  if (node->op == &lk_op_relu) return raise_relu(g, node);
  if (node->op == &lk_op_conv) return raise_pointwise_conv(g, node);
  return LK_NO_VALUE;
}

lk_status lk_raise(lk_graph **graph) {
  return lk_rewrite_by(graph, raise_node);
}
