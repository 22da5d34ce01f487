/* Patterns in the forward graph. A node is taken over only if nothing else reads it. */
#include "executor/passes/passes.h"

#include "executor/passes/patterns.h"

#include <string.h>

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

/* ---- So is one whose windows tile the image, as in a patch embedding ---- */

static lk_value raise_patch_conv(lk_graph *g, const lk_node *conv) {
  const lk_window *window = &conv->attrs.window;
  lk_shape image = lk_shape_of(g, conv->inputs[0]);
  lk_shape grid = LK_SHAPE(image.dims[0], image.dims[1], 0, window->size[0], 0, window->size[1]);
  for (int axis = 0; axis < 2; axis++) {
    if (window->stride[axis] != window->size[axis] || window->dilation[axis] != 1 ||
        window->pad_before[axis] || window->pad_after[axis] ||
        image.dims[2 + axis] % window->size[axis] != 0)
      return LK_NO_VALUE;
    grid.dims[2 + 2 * axis] = image.dims[2 + axis] / window->size[axis];
  }
  /* Patches are copied in the filter's order, which is quick only for long runs of pixels. */
  enum { NARROWEST_PATCH = 8 };
  if (conv->attrs.groups != 1 || window->size[1] < NARROWEST_PATCH) return LK_NO_VALUE;
  lk_value filters = lk_flatten(g, conv->inputs[1], 1);
  lk_value patches =
      lk_transpose(g, lk_reshape(g, conv->inputs[0], grid), 6, (int[]){0, 2, 4, 1, 3, 5});
  patches = lk_reshape(g, patches,
                       LK_SHAPE(grid.dims[0], grid.dims[2], grid.dims[4], lk_dim(g, filters, 1)));
  return lk_move_axis(g, lk_linear(g, patches, filters, conv->inputs[2]), -1, 1);
}

static lk_value raise_node(lk_graph *g, const lk_node *node) {
  lk_value grouped = lk_raise_group_norm(g, node);
  if (grouped) return grouped;
  if (node->op == &lk_op_where) return lk_raise_guarded_softmax(g, node);
  if (node->op == &lk_op_add || node->op == &lk_op_mul || node->op == &lk_op_div) {
    lk_value raised = lk_raise_row_norm(g, node);
    if (!raised && node->op == &lk_op_add) return raise_residual(g, node);
    if (!raised && node->op == &lk_op_mul) raised = lk_raise_silu(g, node);
    return !raised && node->op == &lk_op_mul ? lk_raise_gelu(g, node) : raised;
  }
  if (node->op == &lk_op_relu) return raise_relu(g, node);
  if (node->op != &lk_op_conv) return LK_NO_VALUE;
  lk_value product = raise_pointwise_conv(g, node);
  return product ? product : raise_patch_conv(g, node);
}

lk_status lk_raise(lk_graph **graph) {
  /* Attention comes first, while its guard against NaN is still as the exporter wrote it. */
  LK_TRY(lk_raise_attention(graph));
  return lk_rewrite_by(graph, raise_node);
}
