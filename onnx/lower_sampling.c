/* ONNX's ops that read or write an image at computed places: GridSample, AffineGrid and Col2Im. */
#include "onnx/spatial.h"

#include <inttypes.h>

/* ---- GridSample ---- */

enum { MOST_TAPS = 4 };
enum { LINEAR, NEAREST, CUBIC };
enum { ZEROS, BORDER, REFLECTION };

typedef struct sampling {
  lk_graph *g;
  int filter, padding;
  bool aligns_corners;
} sampling;

/* The cells that each point reads along one axis, as int64, and their weights. */
typedef struct taps {
  int count;
  lk_value cells[MOST_TAPS], weights[MOST_TAPS];
} taps;

/* The length that the coordinates from -1 to 1 span. */
static double span_of(const sampling *how, int64_t dim) {
  return (double)(dim - how->aligns_corners);
}

static lk_value brought_inside(const sampling *how, lk_value place, int64_t dim) {
  lk_graph *g = how->g;
  double span = span_of(how, dim);
  if (how->padding == ZEROS) return place;
  if (how->padding == REFLECTION && span > 0) {
    double edge = how->aligns_corners ? 0 : -0.5;
    lk_value period = lk_number(g, place, 2 * span);
    lk_value phase = lk_mod(g, lk_shift(g, place, -edge), period);
    place = lk_shift(g, lk_neg(g, lk_abs(g, lk_shift(g, phase, -span))), edge + span);
  }
  return lk_clip_to(g, place, 0, (double)(dim - 1));
}

/* Keys's cubic with a = -0.75, for a distance that is known to be below 1 or not. */
static lk_value cubic_weight(lk_graph *g, lk_value distance, bool is_near) {
  static const double coefficients[2][4] = {{-0.75, 3.75, -6, 3}, {1.25, -2.25, 0, 1}};
  lk_value sum = lk_number(g, distance, coefficients[is_near][0]);
  for (int i = 1; i < 4; i++)
    sum = lk_shift(g, lk_mul(g, sum, distance), coefficients[is_near][i]);
  return sum;
}

static taps taps_along(const sampling *how, lk_value coordinate, int64_t dim) {
  static const int counts[] = {[LINEAR] = 2, [NEAREST] = 1, [CUBIC] = 4};
  lk_graph *g = how->g;
  lk_value place =
      lk_shift(g, lk_scale(g, coordinate, span_of(how, dim) / 2), (double)(dim - 1) / 2);
  lk_value base =
      how->filter == NEAREST ? lk_round(g, brought_inside(how, place, dim)) : lk_floor(g, place);
  lk_value fraction = lk_sub(g, place, base);
  lk_value zero = lk_number(g, place, 0);
  taps out = {counts[how->filter]};
  for (int tap = 0; tap < out.count; tap++) {
    int offset = tap - (how->filter == CUBIC);
    lk_value distance = lk_shift(g, fraction, -offset);
    if (offset > 0) distance = lk_neg(g, distance);
    lk_value weight = lk_number(g, place, 1);
    if (how->filter == LINEAR) weight = lk_sub(g, weight, distance);
    if (how->filter == CUBIC) weight = cubic_weight(g, distance, offset == 0 || offset == 1);
    lk_value cell = brought_inside(how, lk_shift(g, base, offset), dim);
    lk_value is_inside = lk_equal(g, cell, lk_clip_to(g, cell, 0, (double)(dim - 1)));
    out.weights[tap] = lk_where(g, is_inside, weight, zero);
    out.cells[tap] = lk_cast(g, lk_where(g, is_inside, cell, zero), LK_I64);
  }
  return out;
}

/* `table` is [sample, cell, channel], and the result [sample, point, channel]. */
static lk_value blend_corners(lk_graph *g, lk_value table, const lk_shape *image,
                              const taps *axes) {
  int rank = image->rank - 2;
  int corners = 1;
  for (int axis = 0; axis < rank; axis++)
    corners *= axes[axis].count;
  lk_value sum = LK_NO_VALUE;
  for (int corner = 0; corner < corners; corner++) {
    lk_value cell = LK_NO_VALUE;
    lk_value weight = LK_NO_VALUE;
    for (int axis = 0, rest = corner; axis < rank; rest /= axes[axis++].count) {
      int tap = rest % axes[axis].count;
      if (axis) cell = lk_scale(g, cell, (double)image->dims[2 + axis]);
      cell = axis ? lk_add(g, cell, axes[axis].cells[tap]) : axes[axis].cells[tap];
      weight = axis ? lk_mul(g, weight, axes[axis].weights[tap]) : axes[axis].weights[tap];
    }
    lk_value term =
        lk_emit(g, &lk_op_gather, &(lk_attrs){.axis = 1, .batched = true}, LK_INPUTS(table, cell));
    term = lk_mul(g, term, lk_add_axis(g, lk_cast(g, weight, lk_dtype_of(g, table)), 2));
    sum = corner ? lk_add(g, sum, term) : term;
  }
  return sum;
}

static lk_status lower_grid_sample(const lk_onnx_call *call) {
  static const char *const filters[] = {"linear", "nearest", "cubic", NULL};
  static const char *const old_filters[] = {"bilinear", "nearest", "bicubic", NULL};
  static const char *const paddings[] = {"zeros", "border", "reflection", NULL};
  lk_graph *g = call->g;
  sampling how = {g, .aligns_corners = lk_integer_attribute(call->proto, "align_corners", 0)};
  LK_TRY(lk_onnx_choice(call, "mode", call->opset < 20 ? old_filters : filters, &how.filter));
  LK_TRY(lk_onnx_choice(call, "padding_mode", paddings, &how.padding));
  lk_value grid = lk_widened(g, lk_onnx_input(call, 1));
  lk_shape image = lk_shape_of(g, call->inputs[0]);
  lk_shape shape = lk_shape_of(g, grid);
  int rank = image.rank - 2;
  LK_TRY(lk_require_float(&lk_info(g, call->inputs[0])->type, "the input"));
  LK_REQUIRE(rank >= 1 && rank <= LK_MAX_SPATIAL_AXES && shape.rank == image.rank &&
                 shape.dims[rank + 1] == rank,
             "the grid %s does not suit the input %s", LK_SHOW(shape), LK_SHOW(image));
  /* A point lists its coordinates from the innermost axis on. */
  lk_value points = lk_merge_axes(g, grid, 1, rank + 1);
  taps axes[LK_MAX_SPATIAL_AXES];
  for (int axis = 0; axis < rank; axis++)
    axes[axis] = taps_along(&how, lk_entry_of(g, points, 2, rank - 1 - axis), image.dims[2 + axis]);
  lk_value table = lk_merge_axes(g, lk_move_axis(g, call->inputs[0], 1, -1), 1, rank + 1);
  shape.dims[rank + 1] = image.dims[1];
  lk_value y = lk_reshape(g, blend_corners(g, table, &image, axes), shape);
  return lk_onnx_give(call, lk_move_axis(g, y, -1, 1));
}

/* ---- AffineGrid ---- */

static lk_status lower_affine_grid(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value theta = call->inputs[0];
  lk_shape image;
  LK_TRY(lk_onnx_shape(call, 1, &image));
  int rank = image.rank - 2;
  LK_REQUIRE((rank == 2 || rank == 3) && lk_shape_is_known(&image),
             "its size must be that of 2-D or 3-D images");
  LK_TRY(lk_require_type(&lk_info(g, theta)->type, lk_dtype_of(g, theta),
                         LK_SHAPE(image.dims[0], rank, rank + 1), "theta"));
  sampling how = {.aligns_corners = lk_integer_attribute(call->proto, "align_corners", 0)};
  lk_shape spread = {.rank = image.rank, .dims = {image.dims[0], 1, 1, 1}};
  spread.dims[rank + 1] = rank;
  lk_value grid = lk_reshape(g, lk_entry_of(g, theta, 2, rank), spread);
  for (int axis = 0; axis < rank; axis++) {
    int64_t dim = image.dims[2 + axis];
    lk_value along = lk_shift(g, lk_positions(g, LK_F64, dim, 2), (double)(1 - dim));
    along = dim > 1 ? lk_scale(g, along, 1 / span_of(&how, dim))
                    : lk_shift(g, along, how.aligns_corners ? -1 : 0);
    along = lk_align(g, lk_cast(g, along, lk_dtype_of(g, theta)), 1 + axis, image.rank);
    lk_value column = lk_reshape(g, lk_entry_of(g, theta, 2, rank - 1 - axis), spread);
    grid = lk_add(g, grid, lk_mul(g, along, column));
  }
  return lk_onnx_give(call, grid);
}

/* ---- Col2Im ---- */

/* `padded` gets the image's dims with their pads, and `blocks` the count of blocks along each. */
static lk_status read_blocks(const lk_onnx_call *call, lk_onnx_window *window, lk_shape *padded,
                             lk_shape *blocks) {
  lk_shape block;
  LK_TRY(lk_onnx_shape(call, 1, padded));
  LK_TRY(lk_onnx_shape(call, 2, &block));
  LK_REQUIRE(block.rank == padded->rank && block.rank >= 1 && block.rank <= LK_MAX_SPATIAL_AXES,
             "its image and its blocks must both be 1-D, 2-D or 3-D");
  LK_TRY(lk_onnx_read_slides(call, &block, window));
  *blocks = block;
  for (int axis = 0; axis < block.rank; axis++) {
    const lk_slide *slide = &window->axes[axis];
    LK_REQUIRE(padded->dims[axis] >= 1 && padded->dims[axis] <= LK_MAX_EXTENT,
               "its image_shape is out of range");
    padded->dims[axis] += slide->before + slide->after;
    LK_REQUIRE(lk_reach(slide) <= padded->dims[axis], "its blocks do not fit its image");
    blocks->dims[axis] = (padded->dims[axis] - lk_reach(slide)) / slide->stride + 1;
  }
  return lk_shape_check(padded);
}

static lk_status lower_col2im(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  lk_onnx_window window;
  lk_shape padded;
  lk_shape blocks;
  LK_TRY(lk_require_rank(&lk_info(g, x)->type, 3, "the input"));
  LK_TRY(read_blocks(call, &window, &padded, &blocks));
  int64_t block_size = 1;
  for (int axis = 0; axis < window.rank; axis++)
    block_size *= window.axes[axis].size;
  LK_REQUIRE(lk_dim(g, x, 1) % block_size == 0 && lk_dim(g, x, 2) == (int64_t)lk_elements(&blocks),
             "its input must hold %zu blocks of %" PRId64 " cells", lk_elements(&blocks),
             block_size);
  /* The padded image's cell for each cell of a block, and each block. */
  lk_value cells = lk_scalar(g, LK_I64, 0);
  for (int axis = 0; axis < window.rank; axis++) {
    const lk_slide *slide = &window.axes[axis];
    int64_t pitch = (int64_t)lk_span(&padded, axis + 1, window.rank);
    lk_value within = lk_positions(g, LK_I64, slide->size, slide->size > 1 ? slide->dilation : 0);
    lk_value starts = lk_positions(g, LK_I64, blocks.dims[axis], slide->stride);
    within = lk_align(g, within, axis, 2 * window.rank);
    lk_value along = lk_add(g, within, lk_align(g, starts, axis, window.rank));
    cells = lk_add(g, cells, lk_scale(g, along, (double)pitch));
  }
  int64_t samples = lk_dim(g, x, 0);
  int64_t channels = lk_dim(g, x, 1) / block_size;
  x = lk_reshape(g, x, LK_SHAPE(samples, channels, block_size * lk_dim(g, x, 2)));
  x = lk_move_axis(g, x, 1, 2);
  cells = lk_reshape(g, cells, LK_SHAPE(LK_UNKNOWN));
  lk_attrs attrs = {.axis = 1, .shape = LK_SHAPE(samples, (int64_t)lk_elements(&padded), channels)};
  lk_value y = lk_move_axis(g, lk_emit(g, &lk_op_scatter_add, &attrs, LK_INPUTS(x, cells)), 2, 1);
  lk_shape shape = {2 + window.rank, {samples, channels}};
  memcpy(shape.dims + 2, padded.dims, (size_t)window.rank * sizeof(int64_t));
  y = lk_reshape(g, y, shape);
  for (int axis = 0; axis < window.rank; axis++)
    y = lk_pad_axis(g, y, 2 + axis, -window.axes[axis].before, -window.axes[axis].after,
                    LK_NO_VALUE);
  return lk_onnx_give(call, y);
}

const lk_onnx_op lk_onnx_sampling_ops[] = {
    {"GridSample", lower_grid_sample},
    {"AffineGrid", lower_affine_grid},
    {"Col2Im", lower_col2im},
    {0},
};
