/* What the lowerings of convolution, pooling, padding and resizing share. */
#ifndef LK_ONNX_SPATIAL_H
#define LK_ONNX_SPATIAL_H

#include "onnx/builders.h"
#include "onnx/lower.h"

enum {
  LK_MAX_SPATIAL_AXES = 3,
  LK_MAX_EXTENT = 1 << 24, /* Of a window, a stride, a pad or a resized axis. */
  LK_MAX_PLACES = 1 << 26  /* In one list of positions that a lowering works out. */
};

/* A window that slides along one axis. */
typedef struct lk_slide {
  int64_t size, stride, dilation, before, after;
} lk_slide;

typedef struct lk_onnx_window {
  int rank; /* The spatial axes alone. */
  lk_slide axes[LK_MAX_SPATIAL_AXES];
  enum { LK_PADS_AS_GIVEN, LK_SAME_UPPER, LK_SAME_LOWER } auto_pad;
} lk_onnx_window;

static inline int64_t lk_reach(const lk_slide *slide) {
  return (slide->size - 1) * slide->dilation + 1;
}

/* Reads `count` numbers from `least` to LK_MAX_EXTENT. Leaves `out` alone if they are absent. */
lk_status lk_onnx_extents(const lk_onnx_call *call, const char *name, int count, int64_t least,
                          int64_t *out);

/* Reads the strides, dilations and pads of a window of at most LK_MAX_SPATIAL_AXES `sizes`. */
lk_status lk_onnx_read_slides(const lk_onnx_call *call, const lk_shape *sizes, lk_onnx_window *out);

/* `filter` gives the size, or else is absent. With auto_pad, the pads are those that make the
 * output ceil(input / stride). */
lk_status lk_onnx_read_window(const lk_onnx_call *call, lk_value filter, lk_onnx_window *out);

/* Shares out a total padding, with the odd cell after for `is_upper` and otherwise before. */
void lk_split_padding(lk_slide *slide, int64_t total, bool is_upper);

/* The last two axes of the window. A 1-D window gets a height of 1. */
lk_window lk_planar_window(const lk_onnx_window *window);

/* A 1-D signal as an image of height 1, and an image as a tensor of `rank` 3 or 4 again. */
lk_value lk_as_image(lk_graph *g, lk_value x);
lk_value lk_from_image(lk_graph *g, lk_value image, int rank);

/* Room for rows * columns positions, or NULL after an error. */
int64_t *lk_new_places(lk_graph *g, int64_t rows, int64_t columns);
/* Its refusal alone. */
void lk_limit_places(lk_graph *g, int64_t rows, int64_t columns);

/* x at `count` positions of an axis. They come from lk_new_places(). */
lk_value lk_take_places(lk_graph *g, lk_value x, int axis, int64_t count, const int64_t *places);

/* A constant of x's dtype that broadcasts along `axis` of x. */
lk_value lk_factors_along(lk_graph *g, lk_value x, int axis, int64_t count, const double *factors);

#endif
