/* running_sum(x): each element plus all those before it on attrs.axis. */
#include "ops/ops.h"

/* Each round joins every element with the one `reach` before it, so log2(n) rounds cover all. */
lk_value lk_scan(lk_graph *g, const lk_op_def *join, lk_value x, int axis) {
  int64_t count = lk_dim(g, x, axis);
  for (int64_t reach = 1; reach < count; reach *= 2) {
    lk_value done = lk_slice(g, x, axis, 0, reach, 1);
    lk_value earlier = lk_slice(g, x, axis, 0, count - reach, 1);
    lk_value later = lk_slice(g, x, axis, reach, count, 1);
    lk_value joined = lk_emit(g, join, NULL, LK_INPUTS(earlier, later));
    x = lk_concat(g, LK_INPUTS(done, joined), axis);
  }
  return x;
}

static lk_status running_sum_infer(lk_node *node, const lk_type *in, lk_type *out) {
  *out = in[0];
  LK_TRY(lk_resolve_axis(node->attrs.axis, in->shape.rank, &node->attrs.axis));
  return lk_require_float(in, "the input");
}

static void running_sum_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  out[0] = lk_scan(g, &lk_op_add, node->inputs[0], node->attrs.axis);
}

static void running_sum_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  int axis = node->attrs.axis;
  lk_value reversed = lk_slice(g, dy, axis, -1, INT64_MIN, -1);
  lk_value sums = lk_emit(g, &lk_op_running_sum, &node->attrs, LK_INPUTS(reversed));
  dx[0] = lk_slice(g, sums, axis, -1, INT64_MIN, -1);
}

static int running_sum_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return axis == node->attrs.axis ? LK_MIXES_SAMPLES : axis;
}

const lk_op_def lk_op_running_sum = {
    .name = "running_sum",
    .input_count = 1,
    .output_count = 1,
    .infer = running_sum_infer,
    .grad = running_sum_grad,
    .expand = running_sum_expand,
    .sample_axis = running_sum_sample_axis,
    .full_inputs = LK_BIT(0),
    .full_outputs = LK_BIT(0),
    .in_place_inputs = LK_BIT(0),
};
