/* Ops that only change how elements are addressed, and so become strides. */
#include "ops/ops.h"

/* ---- reshape: to attrs.shape ---- */

/* Fills in the target's LK_UNKNOWN dim, where it can. `from` and `to` leave out the dims that are
 * copied while unknown, which cancel. */
static lk_status match_sizes(const lk_shape *from, const lk_shape *to, int open_axis,
                             lk_shape *out) {
  if (!lk_shape_is_known(from)) return LK_OK;
  size_t have = lk_elements(from);
  size_t want = lk_elements(to);
  if (open_axis < 0) return have == want ? LK_OK : LK_INVALID;
  if (want == 0 || have % want != 0) return LK_INVALID;
  out->dims[open_axis] = (int64_t)(have / want);
  return LK_OK;
}

static lk_status reshape_infer(lk_node *node, const lk_type *in, lk_type *out) {
  lk_shape from = in->shape;
  lk_shape to = node->attrs.shape;
  LK_REQUIRE(to.rank >= 0 && to.rank <= LK_MAX_RANK, "rank %d is outside 0 to %d", to.rank,
             LK_MAX_RANK);
  *out = (lk_type){in->dtype, to};
  int open_axis = -1;
  for (int axis = 0; axis < to.rank; axis++) {
    if (to.dims[axis] == LK_UNKNOWN) {
      LK_REQUIRE(open_axis < 0, "the target %s leaves more than one dim open", LK_SHOW(to));
      open_axis = axis;
    } else if (to.dims[axis] == LK_SAME_DIM) {
      LK_REQUIRE(axis < from.rank, "%s has no dim %d to copy", LK_SHOW(from), axis);
      out->shape.dims[axis] = from.dims[axis];
      if (from.dims[axis] == LK_UNKNOWN) from.dims[axis] = 1;
      to.dims[axis] = from.dims[axis];
    }
  }
  LK_TRY(lk_shape_check(&to));
  LK_REQUIRE(match_sizes(&from, &to, open_axis, &out->shape) == LK_OK,
             "the elements of %s do not fill %s", LK_SHOW(in->shape), LK_SHOW(out->shape));
  return LK_OK;
}

/* Walks both shapes from the inside. Each run of input axes that is contiguous must be covered
 * exactly by a run of output axes. */
static bool reshape_view(const lk_node *node, const lk_shape *in, const lk_shape *out,
                         lk_view *view) {
  lk_view old = *view;
  int from = in->rank - 1;
  int64_t stride = 1;
  int64_t left = 1; /* Elements of the current run that no output axis covers yet. */
  for (int to = out->rank - 1; to >= 0; to--) {
    int64_t dim = LK_MAX(out->dims[to], 1);
    for (; left % dim != 0 && from >= 0; from--) {
      if (in->dims[from] == 1) continue;
      if (left == 1) stride = old.strides[from];
      if (old.strides[from] != stride * left) return false;
      left *= in->dims[from];
    }
    view->strides[to] = stride;
    stride *= dim;
    left /= dim;
  }
  return true;
}

static void reshape_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  dx[0] = lk_reshape(g, dy, lk_shape_of(g, node->inputs[0]));
}

const lk_op_def lk_op_reshape = {
    .name = "reshape",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_KEEPS_ORDER | LK_ONE_DTYPE,
    .infer = reshape_infer,
    .grad = reshape_grad,
    .view = reshape_view,
};

static bool has_shape(const lk_graph *g, lk_value x, const lk_shape *shape) {
  const lk_shape *own = &lk_info(g, x)->type.shape;
  return x != LK_NO_VALUE && lk_shape_is_known(own) && lk_shape_equal(own, shape);
}

lk_value lk_reshape(lk_graph *g, lk_value x, lk_shape shape) {
  if (has_shape(g, x, &shape)) return x;
  return lk_emit(g, &lk_op_reshape, &(lk_attrs){.shape = shape}, LK_INPUTS(x));
}

lk_value lk_flatten(lk_graph *g, lk_value x, int axis) {
  lk_shape shape = lk_shape_of(g, x);
  int64_t rows = (int64_t)lk_span(&shape, 0, axis);
  return lk_reshape(g, x, LK_SHAPE(rows, (int64_t)lk_span(&shape, LK_MAX(axis, 0), shape.rank)));
}

lk_value lk_per_channel(lk_graph *g, lk_value vector, int rank) {
  lk_shape shape = {.rank = rank - 1, .dims = {lk_dim(g, vector, 0), 1, 1, 1, 1, 1, 1}};
  return lk_reshape(g, vector, shape);
}

/* ---- transpose: by attrs.axes ---- */

static lk_status transpose_infer(lk_node *node, const lk_type *in, lk_type *out) {
  int rank = in->shape.rank;
  LK_REQUIRE(node->attrs.axis_count == rank, "%d axes are given for %s", node->attrs.axis_count,
             LK_SHOW(in->shape));
  *out = *in;
  LK_TRY(lk_resolve_axes(&node->attrs, rank));
  for (int i = 0; i < rank; i++)
    out->shape.dims[i] = in->shape.dims[node->attrs.axes[i]];
  return LK_OK;
}

static bool transpose_view(const lk_node *node, const lk_shape *in, const lk_shape *out,
                           lk_view *view) {
  lk_view old = *view;
  for (int i = 0; i < in->rank; i++)
    view->strides[i] = old.strides[node->attrs.axes[i]];
  return true;
}

static int transpose_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  int place = 0;
  while (node->attrs.axes[place] != axis)
    place++;
  return place;
}

static void transpose_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  int inverse[LK_MAX_RANK] = {0};
  for (int i = 0; i < node->attrs.axis_count; i++)
    inverse[node->attrs.axes[i]] = i;
  dx[0] = lk_transpose(g, dy, node->attrs.axis_count, inverse);
}

const lk_op_def lk_op_transpose = {
    .name = "transpose",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_ONE_DTYPE,
    .infer = transpose_infer,
    .grad = transpose_grad,
    .view = transpose_view,
    .sample_axis = transpose_sample_axis,
};

lk_value lk_transpose(lk_graph *g, lk_value x, int rank, const int *order) {
  return lk_emit_on_axes(g, &lk_op_transpose, (lk_attrs){0}, x, rank, order);
}

lk_value lk_move_axis(lk_graph *g, lk_value x, int from, int to) {
  int rank = lk_rank_of(g, x);
  if (from < 0) from += rank;
  if (to < 0) to += rank;
  if (from == to) return x;
  int order[LK_MAX_RANK] = {0};
  for (int place = 0, next = 0; place < rank; place++) {
    next += next == from;
    order[place] = place == to ? from : next++;
  }
  return lk_transpose(g, x, rank, order);
}

/* ---- slice: attrs.start, end and step along attrs.axis ---- */

lk_slice_span lk_resolve_slice(const lk_attrs *attrs, int64_t dim) {
  bool forward = attrs->step > 0;
  int64_t bounds[2] = {attrs->start, attrs->end};
  for (int i = 0; i < 2; i++) {
    if (bounds[i] < 0) bounds[i] += dim;
    bounds[i] =
        forward ? LK_MAX(0, LK_MIN(bounds[i], dim)) : LK_MAX(-1, LK_MIN(bounds[i], dim - 1));
  }
  int64_t step = LK_MAX(-dim - 1, LK_MIN(attrs->step, dim + 1));
  int64_t distance = forward ? bounds[1] - bounds[0] : bounds[0] - bounds[1];
  if (distance <= 0) return (lk_slice_span){0, 1, 0};
  return (lk_slice_span){bounds[0], step, (distance - 1) / (forward ? step : -step) + 1};
}

static lk_status slice_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_resolve_axis(node->attrs.axis, in->shape.rank, &node->attrs.axis));
  LK_REQUIRE(node->attrs.step != 0, "the step must not be 0");
  *out = *in;
  int64_t *dim = &out->shape.dims[node->attrs.axis];
  if (*dim != LK_UNKNOWN) *dim = lk_resolve_slice(&node->attrs, *dim).count;
  return LK_OK;
}

static bool slice_view(const lk_node *node, const lk_shape *in, const lk_shape *out,
                       lk_view *view) {
  int axis = node->attrs.axis;
  lk_slice_span span = lk_resolve_slice(&node->attrs, in->dims[axis]);
  view->offset += span.first * view->strides[axis];
  view->strides[axis] *= span.step;
  return true;
}

static int slice_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return axis == node->attrs.axis ? LK_MIXES_SAMPLES : axis;
}

static void slice_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_attrs attrs = node->attrs;
  attrs.shape = lk_shape_of(g, node->inputs[0]);
  dx[0] = lk_emit(g, &lk_op_unslice, &attrs, LK_INPUTS(dy));
}

const lk_op_def lk_op_slice = {
    .name = "slice",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_ONE_DTYPE,
    .infer = slice_infer,
    .grad = slice_grad,
    .view = slice_view,
    .sample_axis = slice_sample_axis,
};

lk_value lk_slice(lk_graph *g, lk_value x, int axis, int64_t start, int64_t end, int64_t step) {
  int rank = lk_rank_of(g, x);
  /* x[:4] stays a slice even of fewer rows, since it would cut a larger batch. */
  bool takes_all = start == 0 && step == 1 && (end == lk_dim(g, x, axis) || end >= INT32_MAX);
  if (g->concrete && takes_all && axis >= -rank && axis < rank) return x;
  lk_attrs attrs = {.axis = axis, .start = start, .end = end, .step = step};
  return lk_emit(g, &lk_op_slice, &attrs, LK_INPUTS(x));
}

/* ---- expand: broadcasts against attrs.shape ---- */

static lk_status expand_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_shape_check(&node->attrs.shape));
  LK_REQUIRE(lk_shape_is_known(&node->attrs.shape),
             "the target %s has an unknown dim: give 1 to keep one", LK_SHOW(node->attrs.shape));
  out->dtype = in->dtype;
  return lk_broadcast(&in->shape, &node->attrs.shape, &out->shape);
}

static bool expand_view(const lk_node *node, const lk_shape *in, const lk_shape *out,
                        lk_view *view) {
  *view = lk_broadcast_view(in, view, out);
  return true;
}

static void expand_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  dx[0] = dy;
}

const lk_op_def lk_op_expand = {
    .name = "expand",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_ONE_DTYPE,
    .infer = expand_infer,
    .grad = expand_grad,
    .view = expand_view,
    .sample_axis = lk_aligned_sample_axis,
};

lk_value lk_expand(lk_graph *g, lk_value x, lk_shape shape) {
  if (has_shape(g, x, &shape)) return x;
  return lk_emit(g, &lk_op_expand, &(lk_attrs){.shape = shape}, LK_INPUTS(x));
}

/* ---- squeeze: removes attrs.axes, or with none every dim of 1 ---- */

static lk_status squeeze_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_resolve_axes(&node->attrs, in->shape.rank));
  bool is_listed = node->attrs.axis_count > 0;
  LK_REQUIRE(is_listed || lk_shape_is_known(&in->shape),
             "%s has an unknown dim, so the axes must be listed", LK_SHOW(in->shape));
  unsigned axes = lk_reduced_axes(&node->attrs, in->shape.rank);
  *out = (lk_type){.dtype = in->dtype};
  for (int axis = 0; axis < in->shape.rank; axis++) {
    bool is_one = lk_dims_agree(in->shape.dims[axis], 1);
    LK_REQUIRE(is_one || !is_listed || !(axes & LK_BIT(axis)), "axis %d of %s is not 1", axis,
               LK_SHOW(in->shape));
    if (!is_one || !(axes & LK_BIT(axis)))
      out->shape.dims[out->shape.rank++] = in->shape.dims[axis];
  }
  return LK_OK;
}

static void squeeze_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_node copy = *node;
  lk_type squeezed = {0};
  lk_graph_fail(g, squeeze_infer(&copy, &lk_info(g, node->inputs[0])->type, &squeezed));
  out[0] = lk_reshape(g, node->inputs[0], squeezed.shape);
}

const lk_op_def lk_op_squeeze = {
    .name = "squeeze",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_SUGAR,
    .infer = squeeze_infer,
    .expand = squeeze_expand,
};

lk_value lk_squeeze(lk_graph *g, lk_value x, int count, const int *axes) {
  return lk_emit_on_axes(g, &lk_op_squeeze, (lk_attrs){0}, x, count, axes);
}

lk_value lk_align(lk_graph *g, lk_value x, int axis, int rank) {
  int own = lk_rank_of(g, x);
  if (axis == -1) return x;
  if (own < 0 || axis < 0 || rank > LK_MAX_RANK || axis + own > rank)
    return lk_graph_fail(g, lk_fail(LK_INVALID, "align: %s does not fit from axis %d on in rank %d",
                                    LK_SHOW(lk_info(g, x)->type.shape), axis, rank));
  lk_shape shape = {.rank = rank - axis};
  for (int i = 0; i < shape.rank; i++)
    shape.dims[i] = i < own ? LK_SAME_DIM : 1;
  return lk_reshape(g, x, shape);
}
