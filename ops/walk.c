#include "ops/walk.h"

static bool steps_evenly(int count, const lk_view *merged, int last, const lk_view *views, int axis,
                         int64_t dim) {
  for (int k = 0; k < count; k++)
    if (merged[k].strides[last] != views[k].strides[axis] * dim) return false;
  return true;
}

lk_walk lk_walk_of(const lk_shape *shape, int count, const lk_view *views) {
  return lk_walk_like(shape, &views[0], count, views);
}

lk_walk lk_walk_like(const lk_shape *shape, const lk_view *leader, int count,
                     const lk_view *views) {
  int order[LK_MAX_RANK];
  lk_view_order(shape, leader, order);
  lk_shape dims = {0};
  lk_view merged[LK_WALK_TENSORS] = {0};
  for (int place = 0; place < shape->rank; place++) {
    int axis = order[place];
    int64_t dim = shape->dims[axis];
    if (dim == 1) continue;
    if (dims.rank == 0 || !steps_evenly(count, merged, dims.rank - 1, views, axis, dim))
      dims.dims[dims.rank++] = 1;
    dims.dims[dims.rank - 1] *= dim;
    for (int k = 0; k < count; k++)
      merged[k].strides[dims.rank - 1] = views[k].strides[axis];
  }

  int rank = dims.rank;
  lk_walk walk = {.outer = dims,
                  .rows = rank > 1 ? (size_t)dims.dims[rank - 2] : 1,
                  .columns = rank > 0 ? (size_t)dims.dims[rank - 1] : 1};
  walk.outer.rank = LK_MAX(rank - 2, 0);
  for (int k = 0; k < count; k++) {
    merged[k].offset = views[k].offset;
    walk.tensors[k] = (struct lk_walk_tensor){merged[k], rank > 1 ? merged[k].strides[rank - 2] : 0,
                                              rank > 0 ? merged[k].strides[rank - 1] : 1};
  }
  return walk;
}

static void add_axis(lk_summation *sum, int64_t dim, int64_t in_stride, int64_t out_stride) {
  if (dim == 1) return;
  lk_shape *shape = out_stride ? &sum->kept : &sum->summed;
  lk_view *view = out_stride ? &sum->kept_view : &sum->summed_view;
  view->strides[shape->rank] = in_stride;
  shape->dims[shape->rank++] = dim;
}

lk_summation lk_summation_of(const lk_shape *in, const lk_view *in_view, const lk_shape *out,
                             const lk_view *out_view) {
  lk_view views[] = {*in_view, lk_broadcast_view(out, out_view, in)};
  lk_walk walk = lk_walk_of(in, 2, views);
  const struct lk_walk_tensor *from = &walk.tensors[0];
  const struct lk_walk_tensor *to = &walk.tensors[1];
  lk_summation sum = {.length = walk.columns,
                      .sums_lines = to->column_stride == 0 || walk.columns == 1};
  for (int axis = 0; axis < walk.outer.rank; axis++)
    add_axis(&sum, walk.outer.dims[axis], from->outer.strides[axis], to->outer.strides[axis]);
  add_axis(&sum, (int64_t)walk.rows, from->row_stride, to->row_stride);
  return sum;
}
