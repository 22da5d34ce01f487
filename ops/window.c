/* The geometry of sliding windows, for convolution and pooling. */
#include "ops/ops.h"

#include <inttypes.h>

enum { MAX_EXTENT = 1 << 24 };

static bool within(int64_t value, int64_t least) {
  return value >= least && value <= MAX_EXTENT;
}

static lk_status slide_axis(lk_window *window, int axis, int64_t dim, int64_t *out) {
  if (window->stride[axis] == 0) window->stride[axis] = 1;
  if (window->dilation[axis] == 0) window->dilation[axis] = 1;
  int64_t stride = window->stride[axis];

  LK_REQUIRE(within(window->size[axis], 1) && within(stride, 1) &&
                 within(window->dilation[axis], 1),
             "a window's size, stride and dilation must be from 1 to %d", MAX_EXTENT);
  LK_REQUIRE(within(window->pad_before[axis], 0) && within(window->pad_after[axis], 0),
             "padding must be from 0 to %d", MAX_EXTENT);
  if (window->adaptive) {
    LK_REQUIRE(dim != 0, "an empty image cannot be pooled");
    window->pad_before[axis] = 0;
    window->pad_after[axis] = 0;
    *out = window->size[axis];
    return LK_OK;
  }
  *out = dim;
  if (dim == LK_UNKNOWN) return LK_OK;
  int64_t reach = (window->size[axis] - 1) * window->dilation[axis] + 1;
  if (window->same_padding) {
    int64_t total = LK_MAX(((dim + stride - 1) / stride - 1) * stride + reach - dim, 0);
    window->pad_before[axis] = total / 2;
    window->pad_after[axis] = total - total / 2;
  }
  int64_t before = window->pad_before[axis];
  int64_t padded = dim + before + window->pad_after[axis];
  int64_t room = padded - reach + (window->ceil_mode ? stride - 1 : 0);
  LK_REQUIRE(dim > 0 && room >= 0,
             "a window of %" PRId64 " does not fit a dim of %" PRId64 ", padded to %" PRId64, reach,
             dim, padded);
  *out = room / stride + 1;
  /* Rounding up must not add a window that starts past the input. */
  if (window->ceil_mode && (*out - 1) * stride >= dim + before) *out -= 1;
  return LK_OK;
}

lk_status lk_slide_window(lk_window *window, const lk_shape *image, lk_shape *out) {
  *out = *image;
  for (int axis = 0; axis < 2; axis++)
    LK_TRY(slide_axis(window, axis, image->dims[2 + axis], &out->dims[2 + axis]));
  return LK_OK;
}

lk_pool_axis lk_pool_axis_of(const lk_window *window, int axis, int64_t dim) {
  return (lk_pool_axis){dim,
                        window->size[axis],
                        window->stride[axis],
                        window->pad_before[axis],
                        window->pad_after[axis],
                        window->adaptive};
}
