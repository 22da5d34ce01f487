#include "onnx/spatial.h"

lk_status lk_onnx_extents(const lk_onnx_call *call, const char *name, int count, int64_t least,
                          int64_t *out) {
  lk_integers list;
  LK_TRY(lk_onnx_integers(call, -1, name, &list));
  LK_REQUIRE(!list.is_given || list.count == count, "its %s has %d entries, not %d", name,
             list.count, count);
  for (int i = 0; i < list.count; i++) {
    LK_REQUIRE(list.values[i] >= least && list.values[i] <= LK_MAX_EXTENT, "its %s is out of range",
               name);
    out[i] = list.values[i];
  }
  return LK_OK;
}

void lk_split_padding(lk_slide *slide, int64_t total, bool is_upper) {
  int64_t half = (total - (total < 0)) / 2;
  slide->before = is_upper ? half : total - half;
  slide->after = total - slide->before;
}

static lk_status read_auto_pad(const lk_onnx_call *call, lk_onnx_window *window) {
  const char *mode = lk_text_attribute(call->proto, "auto_pad", "NOTSET");
  if (strcmp(mode, "SAME_UPPER") == 0) window->auto_pad = LK_SAME_UPPER;
  if (strcmp(mode, "SAME_LOWER") == 0) window->auto_pad = LK_SAME_LOWER;
  LK_REQUIRE(window->auto_pad || !mode[0] || strcmp(mode, "NOTSET") == 0 ||
                 strcmp(mode, "VALID") == 0,
             "its auto_pad, '%s', is not one of ONNX's", mode);
  for (int axis = 0; window->auto_pad && axis < window->rank; axis++) {
    lk_slide *slide = &window->axes[axis];
    int64_t dim = lk_dim(call->g, call->inputs[0], 2 + axis);
    int64_t last_start = ((dim + slide->stride - 1) / slide->stride - 1) * slide->stride;
    lk_split_padding(slide, LK_MAX(last_start + lk_reach(slide) - dim, 0),
                     window->auto_pad == LK_SAME_UPPER);
  }
  return LK_OK;
}

lk_status lk_onnx_read_slides(const lk_onnx_call *call, const lk_shape *sizes,
                              lk_onnx_window *out) {
  int rank = sizes->rank;
  int64_t strides[LK_MAX_SPATIAL_AXES] = {1, 1, 1};
  int64_t dilations[LK_MAX_SPATIAL_AXES] = {1, 1, 1};
  int64_t pads[2 * LK_MAX_SPATIAL_AXES] = {0};
  LK_TRY(lk_onnx_extents(call, "strides", rank, 1, strides));
  LK_TRY(lk_onnx_extents(call, "dilations", rank, 1, dilations));
  LK_TRY(lk_onnx_extents(call, "pads", 2 * rank, 0, pads));
  *out = (lk_onnx_window){.rank = rank};
  for (int axis = 0; axis < rank; axis++) {
    int64_t size = sizes->dims[axis];
    LK_REQUIRE(size >= 1 && size <= LK_MAX_EXTENT, "its window's size is out of range");
    out->axes[axis] =
        (lk_slide){size, strides[axis], dilations[axis], pads[axis], pads[rank + axis]};
  }
  return LK_OK;
}

lk_status lk_onnx_read_window(const lk_onnx_call *call, lk_value filter, lk_onnx_window *out) {
  int rank = lk_rank_of(call->g, call->inputs[0]) - 2;
  if (rank < 1 || rank > LK_MAX_SPATIAL_AXES)
    return lk_fail(LK_UNSUPPORTED, "it is supported in 1-D to 3-D only, not on rank %d", rank + 2);
  LK_REQUIRE(filter || lk_find_attribute(call->proto, "kernel_shape"), "it has no kernel_shape");
  if (filter) LK_TRY(lk_require_rank(&lk_info(call->g, filter)->type, rank + 2, "the filter"));
  lk_shape own = {.rank = rank};
  for (int axis = 0; axis < rank; axis++)
    own.dims[axis] = lk_dim(call->g, filter, 2 + axis);
  lk_shape sizes = own;
  LK_TRY(lk_onnx_extents(call, "kernel_shape", rank, 1, sizes.dims));
  LK_REQUIRE(!filter || lk_shape_equal(&sizes, &own), "its kernel_shape is not that of its filter");
  LK_TRY(lk_onnx_read_slides(call, &sizes, out));
  return read_auto_pad(call, out);
}

lk_window lk_planar_window(const lk_onnx_window *window) {
  lk_window out = {.size = {1, 1}, .stride = {1, 1}, .dilation = {1, 1}};
  for (int axis = window->rank == 1; axis < 2; axis++) {
    const lk_slide *slide = &window->axes[window->rank - 2 + axis];
    out.size[axis] = slide->size;
    out.stride[axis] = slide->stride;
    out.dilation[axis] = slide->dilation;
    out.pad_before[axis] = slide->before;
    out.pad_after[axis] = slide->after;
  }
  return out;
}

lk_value lk_as_image(lk_graph *g, lk_value x) {
  if (lk_rank_of(g, x) != 3) return x;
  return lk_reshape(g, x, LK_SHAPE(LK_SAME_DIM, LK_SAME_DIM, 1, lk_dim(g, x, 2)));
}

lk_value lk_from_image(lk_graph *g, lk_value image, int rank) {
  if (rank != 3) return image;
  return lk_reshape(g, image, LK_SHAPE(LK_SAME_DIM, LK_SAME_DIM, lk_dim(g, image, 3)));
}

void lk_limit_places(lk_graph *g, int64_t rows, int64_t columns) {
  if (columns > 0 && rows > LK_MAX_PLACES / columns)
    lk_graph_fail(g, lk_fail(LK_UNSUPPORTED, "node '%s' reads more than %d positions of one axis",
                             g->scope, LK_MAX_PLACES));
}

int64_t *lk_new_places(lk_graph *g, int64_t rows, int64_t columns) {
  lk_limit_places(g, rows, columns);
  return g->status == LK_OK ? lk_graph_alloc(g, (size_t)(rows * columns), sizeof(int64_t)) : NULL;
}

lk_value lk_take_places(lk_graph *g, lk_value x, int axis, int64_t count, const int64_t *places) {
  return lk_gather(g, x, lk_graph_add_constant(g, &(lk_type){LK_I64, LK_SHAPE(count)}, places),
                   axis);
}

lk_value lk_factors_along(lk_graph *g, lk_value x, int axis, int64_t count, const double *factors) {
  lk_value vector = lk_constant(g, LK_F64, LK_SHAPE(count), factors);
  return lk_align(g, lk_cast(g, vector, lk_dtype_of(g, x)), axis, lk_rank_of(g, x));
}
