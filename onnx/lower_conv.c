/* ONNX's convolutions. The primitive is 2-D: a signal is an image of height 1, and a volume is a
 * batch of images, convolved once for each plane of the filter. */
#include "onnx/spatial.h"

#include <inttypes.h>

typedef struct convolution {
  lk_value x, filter, bias;
  lk_onnx_window window;
  int groups;
} convolution;

static lk_status read_convolution(const lk_onnx_call *call, convolution *out) {
  int64_t groups = lk_integer_attribute(call->proto, "group", 1);
  LK_REQUIRE(groups > 0 && groups <= LK_MAX_EXTENT, "its group count is out of range");
  *out = (convolution){call->inputs[0], lk_onnx_input(call, 1), lk_onnx_input(call, 2),
                       .groups = (int)groups};
  LK_REQUIRE(out->filter, "it has no filter");
  LK_TRY(lk_onnx_read_window(call, out->filter, &out->window));
  if (out->window.rank < 3) return LK_OK;
  return lk_onnx_count_unrolled(call, out->window.axes[0].size);
}

/* [N,C,D,H,W] as [N*D,C,H,W], and back. */
static lk_value planes_of(lk_graph *g, lk_value volume) {
  lk_shape shape = lk_shape_of(g, volume);
  const int64_t *dims = shape.dims;
  return lk_reshape(g, lk_move_axis(g, volume, 2, 1),
                    LK_SHAPE(dims[0] * dims[2], dims[1], dims[3], dims[4]));
}

static lk_value volume_of(lk_graph *g, lk_value planes, int64_t samples, int64_t depth) {
  lk_shape shape = lk_shape_of(g, planes);
  const int64_t *dims = shape.dims;
  return lk_move_axis(g, lk_reshape(g, planes, LK_SHAPE(samples, depth, dims[1], dims[2], dims[3])),
                      1, 2);
}

static lk_status convolve_volume(const lk_onnx_call *call, const convolution *conv) {
  lk_graph *g = call->g;
  const lk_slide *deep = &conv->window.axes[0];
  int64_t room = lk_dim(g, conv->x, 2) + deep->before + deep->after - lk_reach(deep);
  LK_REQUIRE(room >= 0, "a window of %" PRId64 " does not fit a depth of %" PRId64, lk_reach(deep),
             lk_dim(g, conv->x, 2));
  lk_value padded = lk_pad_axis(g, conv->x, 2, deep->before, deep->after, lk_number(g, conv->x, 0));
  lk_value sum = LK_NO_VALUE;
  for (int64_t plane = 0; plane < deep->size; plane++) {
    int64_t first = plane * deep->dilation;
    lk_value images = planes_of(g, lk_slice(g, padded, 2, first, first + room + 1, deep->stride));
    lk_value term =
        lk_conv(g, images, lk_entry_of(g, conv->filter, 2, plane), plane ? LK_NO_VALUE : conv->bias,
                lk_planar_window(&conv->window), conv->groups);
    sum = plane ? lk_add(g, sum, term) : term;
  }
  return lk_onnx_give(call, volume_of(g, sum, lk_dim(g, conv->x, 0), room / deep->stride + 1));
}

static lk_status lower_conv(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  convolution conv;
  LK_TRY(read_convolution(call, &conv));
  if (conv.window.rank == 3) return convolve_volume(call, &conv);
  lk_value image = lk_as_image(g, conv.x);
  lk_value y = lk_conv(g, image, lk_as_image(g, conv.filter), conv.bias,
                       lk_planar_window(&conv.window), conv.groups);
  return lk_onnx_give(call, lk_from_image(g, y, conv.window.rank + 2));
}

/* ---- ConvTranspose ---- */

/* The cells that the windows cover, before any are cropped. */
static int64_t covered(const lk_slide *slide, int64_t dim) {
  return (dim - 1) * slide->stride + lk_reach(slide);
}

/* Makes each pad the count of covered cells to crop, which is negative where zeros are added. */
static lk_status read_cropping(const lk_onnx_call *call, lk_onnx_window *window) {
  int64_t extra[LK_MAX_SPATIAL_AXES] = {0};
  int64_t wanted[LK_MAX_SPATIAL_AXES] = {0};
  LK_TRY(lk_onnx_extents(call, "output_padding", window->rank, 0, extra));
  LK_TRY(lk_onnx_extents(call, "output_shape", window->rank, 1, wanted));
  for (int axis = 0; axis < window->rank; axis++) {
    lk_slide *slide = &window->axes[axis];
    int64_t dim = lk_dim(call->g, call->inputs[0], 2 + axis);
    LK_REQUIRE(dim >= 1 && dim <= LK_MAX_EXTENT, "its input's size is out of range");
    if (!wanted[axis] && window->auto_pad) wanted[axis] = dim * slide->stride;
    int64_t total = covered(slide, dim) + extra[axis] - wanted[axis];
    if (wanted[axis]) {
      /* An output that is larger than the windows cover grows at its end. */
      lk_split_padding(slide, LK_MAX(total, 0), window->auto_pad == LK_SAME_UPPER);
      slide->after = total - slide->before;
    }
    slide->after -= extra[axis];
    LK_REQUIRE(covered(slide, dim) > slide->before + LK_MAX(slide->after, 0),
               "its pads leave no output");
  }
  return LK_OK;
}

static lk_value spread_images(lk_graph *g, const convolution *conv, lk_value images,
                              lk_value filter) {
  lk_attrs attrs = {.window = lk_planar_window(&conv->window), .groups = conv->groups};
  lk_window *window = &attrs.window;
  int64_t channels = LK_MIN(lk_dim(g, filter, 1), LK_MAX_EXTENT) * conv->groups;
  attrs.shape = LK_SHAPE(lk_dim(g, images, 0), channels, 0, 0);
  int64_t zeros[2];
  for (int axis = 0; axis < 2; axis++) {
    lk_slide slide = {window->size[axis], window->stride[axis], window->dilation[axis]};
    zeros[axis] = LK_MAX(-window->pad_after[axis], 0);
    window->pad_after[axis] += zeros[axis];
    attrs.shape.dims[2 + axis] = covered(&slide, lk_dim(g, images, 2 + axis)) -
                                 window->pad_before[axis] - window->pad_after[axis];
  }
  lk_value y = lk_emit(g, &lk_op_conv_input_grad, &attrs, LK_INPUTS(images, filter));
  for (int axis = 0; axis < 2; axis++)
    y = lk_pad_axis(g, y, 2 + axis, 0, zeros[axis], lk_number(g, y, 0));
  return y;
}

static lk_value spread_volume(lk_graph *g, const convolution *conv) {
  const lk_slide *deep = &conv->window.axes[0];
  int64_t depth = lk_dim(g, conv->x, 2);
  lk_value images = planes_of(g, conv->x);
  lk_value sum = LK_NO_VALUE;
  for (int64_t plane = 0; plane < deep->size; plane++) {
    lk_value term = spread_images(g, conv, images, lk_entry_of(g, conv->filter, 2, plane));
    term = volume_of(g, term, lk_dim(g, conv->x, 0), depth);
    lk_attrs place = {.axis = 2, .start = plane * deep->dilation, .step = deep->stride};
    place.end = place.start + (depth - 1) * deep->stride + 1;
    place.shape = lk_shape_of(g, term);
    place.shape.dims[2] = covered(deep, depth);
    sum = lk_emit(g, &lk_op_unslice, &place, LK_INPUTS(term, sum));
  }
  return lk_pad_axis(g, sum, 2, -deep->before, -deep->after, lk_number(g, sum, 0));
}

static lk_status lower_conv_transpose(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  convolution conv;
  LK_TRY(read_convolution(call, &conv));
  LK_TRY(read_cropping(call, &conv.window));
  int rank = conv.window.rank + 2;
  lk_value y = LK_NO_VALUE;
  if (conv.window.rank == 3) {
    y = spread_volume(g, &conv);
  } else {
    lk_value image = lk_as_image(g, conv.x);
    y = lk_from_image(g, spread_images(g, &conv, image, lk_as_image(g, conv.filter)), rank);
  }
  LK_TRY(lk_graph_status(g));
  LK_TRY(lk_require_type(&lk_info(g, conv.bias)->type, lk_dtype_of(g, y), LK_SHAPE(lk_dim(g, y, 1)),
                         "the bias"));
  return lk_onnx_give(call, conv.bias ? lk_add(g, y, lk_per_channel(g, conv.bias, rank)) : y);
}

const lk_onnx_op lk_onnx_conv_ops[] = {
    {"Conv", lower_conv},
    {"ConvTranspose", lower_conv_transpose},
    {0},
};
