/* pad(x, fill): a tensor of attrs.shape that holds the scalar `fill`, with x inside it. x starts
 * attrs.axes[axis] cells into each axis. attrs.index is an lk_pad_mode; the others ignore `fill`.
 */
#include "ops/ops.h"

static lk_status pad_infer(lk_node *node, const lk_type *in, lk_type *out) {
  const lk_attrs *attrs = &node->attrs;
  LK_TRY(lk_require_float(in, "the input"));
  LK_TRY(lk_require_rank(in, attrs->shape.rank, "the input"));
  for (int axis = 0; axis < in->shape.rank; axis++)
    LK_REQUIRE(attrs->axes[axis] >= 0 &&
                   attrs->axes[axis] + in->shape.dims[axis] <= attrs->shape.dims[axis],
               "%s does not fit into %s", LK_SHOW(in->shape), LK_SHOW(attrs->shape));
  LK_REQUIRE(attrs->index == LK_PAD_CONSTANT || lk_elements(&in->shape) > 0,
             "an empty input has no cells to pad with");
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

int64_t lk_folded_place(lk_pad_mode mode, int64_t place, int64_t dim) {
  if (mode == LK_PAD_EDGE || dim == 1) return LK_MAX(0, LK_MIN(place, dim - 1));
  int64_t period = mode == LK_PAD_WRAP ? dim : 2 * (dim - 1);
  place = (place % period + period) % period;
  return place < dim ? place : period - place;
}

/* The constant that lists the cell of x for each cell of a padded axis. */
static lk_value sources_along(lk_graph *g, const lk_attrs *attrs, int axis, int64_t dim) {
  int64_t count = attrs->shape.dims[axis];
  int64_t *places = g->status == LK_OK ? lk_graph_alloc(g, (size_t)count, sizeof *places) : NULL;
  if (!places) return LK_NO_VALUE;
  for (int64_t i = 0; i < count; i++)
    places[i] = lk_folded_place((lk_pad_mode)attrs->index, i - attrs->axes[axis], dim);
  return lk_graph_add_constant(g, &(lk_type){LK_I64, LK_SHAPE(count)}, places);
}

/* Takes x to the padded shape, or a gradient back to `inner`. Images lie channels-last, so with
 * axis 1 moved there a lookup moves whole runs of channels. */
static lk_value look_up_axes(lk_graph *g, const lk_op_def *op, lk_value x, const lk_attrs *attrs,
                             lk_shape inner) {
  bool turns = inner.rank > 3 && inner.dims[1] == attrs->shape.dims[1];
  if (turns) x = lk_move_axis(g, x, 1, -1);
  for (int axis = 0; axis < inner.rank; axis++) {
    if (inner.dims[axis] == attrs->shape.dims[axis]) continue;
    lk_attrs lookup = {.axis = axis - (turns && axis > 1)};
    if (op == &lk_op_scatter_add) {
      lookup.shape = lk_shape_of(g, x);
      lookup.shape.dims[lookup.axis] = inner.dims[axis];
    }
    x = lk_emit(g, op, &lookup, LK_INPUTS(x, sources_along(g, attrs, axis, inner.dims[axis])));
  }
  return turns ? lk_move_axis(g, x, -1, 1) : x;
}

lk_value lk_pad_by_lookups(lk_graph *g, lk_value x, const lk_attrs *attrs) {
  return look_up_axes(g, &lk_op_gather, x, attrs, lk_shape_of(g, x));
}

static void pad_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value x = node->inputs[0];
  if (node->attrs.index != LK_PAD_CONSTANT) {
    out[0] = lk_pad_by_lookups(g, x, &node->attrs);
    return;
  }
  for (int axis = 0; axis < node->attrs.shape.rank; axis++) {
    int64_t before = node->attrs.axes[axis];
    int64_t after = node->attrs.shape.dims[axis] - before - lk_dim(g, x, axis);
    x = lk_pad_axis(g, x, axis, before, after, node->inputs[1]);
  }
  out[0] = x;
}

/* The filler counts as a constant. */
static void pad_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  if (node->attrs.index != LK_PAD_CONSTANT) {
    dx[0] = look_up_axes(g, &lk_op_scatter_add, dy, &node->attrs, lk_shape_of(g, node->inputs[0]));
    return;
  }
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
