/* pad(x, fill): a tensor of attrs.shape that holds the scalar `fill`, with x inside it. x starts
 * attrs.axes[axis] cells into each axis. */
#include "ops/ops.h"

static lk_status pad_infer(lk_node *node, const lk_type *in, lk_type *out) {
  const lk_attrs *attrs = &node->attrs;
  LK_TRY(lk_require_float(in, "the input"));
  LK_TRY(lk_require_rank(in, attrs->shape.rank, "the input"));
  for (int axis = 0; axis < in->shape.rank; axis++)
    LK_REQUIRE(attrs->axes[axis] >= 0 &&
                   attrs->axes[axis] + in->shape.dims[axis] <= attrs->shape.dims[axis],
               "%s does not fit into %s", LK_SHOW(in->shape), LK_SHOW(attrs->shape));
  *out = (lk_type){in->dtype, attrs->shape};
  return lk_require_type(&in[1], in->dtype, (lk_shape){0}, "the filler");
}

lk_value lk_pad_axis(lk_graph *g, lk_value x, int axis, int64_t before, int64_t after,
                     lk_value fill) {
  x = lk_slice(g, x, axis, LK_MAX(-before, 0), after < 0 ? after : INT64_MAX, 1);
  if (before <= 0 && after <= 0) return x;
  lk_shape border = lk_shape_of(g, x);
  lk_value parts[3];
  int count = 0;
  border.dims[axis] = before;
  if (before > 0) parts[count++] = lk_expand(g, fill, border);
  parts[count++] = x;
  border.dims[axis] = after;
  if (after > 0) parts[count++] = lk_expand(g, fill, border);
  return lk_concat(g, count, parts, axis);
}

static void pad_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value x = node->inputs[0];
  for (int axis = 0; axis < node->attrs.shape.rank; axis++) {
    int64_t before = node->attrs.axes[axis];
    int64_t after = node->attrs.shape.dims[axis] - before - lk_dim(g, x, axis);
    x = lk_pad_axis(g, x, axis, before, after, node->inputs[1]);
  }
  out[0] = x;
}

/* The filler counts as a constant. */
static void pad_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  for (int axis = 0; axis < node->attrs.shape.rank; axis++) {
    int64_t before = node->attrs.axes[axis];
    dy = lk_slice(g, dy, axis, before, before + lk_dim(g, node->inputs[0], axis), 1);
  }
  dx[0] = dy;
}

static int pad_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  bool grows = lk_dim(g, node->inputs[0], axis) != node->attrs.shape.dims[axis];
  return grows ? LK_MIXES_SAMPLES : axis;
}

const lk_op_def lk_op_pad = {
    .name = "pad",
    .input_count = 2,
    .output_count = 1,
    .infer = pad_infer,
    .grad = pad_grad,
    .expand = pad_expand,
    .sample_axis = pad_sample_axis,
    .input_layouts = {LK_DENSE},
    .output_layout = LK_ANY_STRIDES,
};
