/* ONNX's Pad, Resize and Upsample. They work on one axis at a time, and read it at positions that
 * follow from the shapes alone. */
#include "onnx/spatial.h"

#include <inttypes.h>
#include <math.h>

/* Images lie channels-last, so with axis 1 moved there a lookup copies whole runs of channels. */
typedef struct picture {
  lk_value value;
  bool is_turned;
} picture;

static picture picture_of(lk_graph *g, lk_value x, bool keeps_channels) {
  bool turns = keeps_channels && lk_rank_of(g, x) > 3;
  return (picture){turns ? lk_move_axis(g, x, 1, -1) : x, turns};
}

static int axis_in(const picture *image, int axis) {
  return axis - (image->is_turned && axis > 1);
}

static lk_status give_picture(const lk_onnx_call *call, const picture *image) {
  return lk_onnx_give(call,
                      image->is_turned ? lk_move_axis(call->g, image->value, -1, 1) : image->value);
}

/* The given axes, or else all. */
static lk_status read_axes(const lk_onnx_call *call, int index, int *count, int *axes) {
  int rank = lk_rank_of(call->g, call->inputs[0]);
  LK_TRY(lk_onnx_axes(call, index, "axes", rank, count, axes));
  if (*count == 0)
    for (; *count < rank; (*count)++)
      axes[*count] = *count;
  return LK_OK;
}

/* ---- Pad ---- */

/* `pads` has the counts before each of the axes, and then those after. Negative ones crop first. */
static lk_value pad_with(lk_graph *g, lk_value x, lk_value fill, lk_pad_mode mode, int count,
                         const int *axes, const int64_t *pads) {
  bool is_constant = mode == LK_PAD_CONSTANT;
  bool is_one_op = lk_dtype_of(g, x) == LK_F32 && lk_made_by(g, fill, &lk_op_constant);
  lk_attrs attrs = {.shape = lk_shape_of(g, x), .index = (int)mode};
  for (int i = 0; i < count; i++) {
    int64_t before = pads[i];
    int64_t after = pads[count + i];
    attrs.shape.dims[axes[i]] += before + after;
    attrs.axes[axes[i]] = (int)LK_MAX(before, 0);
    if (!is_constant && LK_MAX(before, after) > 0) lk_limit_places(g, attrs.shape.dims[axes[i]], 1);
    x = is_one_op || !is_constant
            ? lk_pad_axis(g, x, axes[i], LK_MIN(before, 0), LK_MIN(after, 0), fill)
            : lk_pad_axis(g, x, axes[i], before, after, fill);
  }
  if (lk_shape_equal(&lk_info(g, x)->type.shape, &attrs.shape)) return x;
  if (!is_constant && (!is_one_op || lk_size_of(g, x) == 0)) return lk_pad_by_lookups(g, x, &attrs);
  return lk_emit(g, &lk_op_pad, &attrs, LK_INPUTS(x, fill));
}

static lk_status lower_pad(const lk_onnx_call *call) {
  static const char *const modes[] = {"constant", "edge", "reflect", "wrap", NULL};
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  int mode = LK_PAD_CONSTANT;
  int count = 0;
  int axes[LK_MAX_RANK];
  lk_integers pads;
  LK_TRY(lk_onnx_choice(call, "mode", modes, &mode));
  LK_TRY(read_axes(call, 3, &count, axes));
  LK_TRY(lk_onnx_integers(call, 1, "pads", &pads));
  LK_REQUIRE(pads.count == 2 * count, "it has %d pads for %d axes", pads.count, count);
  lk_value fill = lk_onnx_input(call, 2);
  fill = fill && lk_size_of(g, fill) ? lk_reshape(g, fill, (lk_shape){0})
                                     : lk_number(g, x, lk_real_attribute(call->proto, "value", 0));
  for (int i = 0; i < count; i++) {
    int64_t before = pads.values[i];
    int64_t after = pads.values[count + i];
    LK_REQUIRE(LK_MIN(before, after) >= -LK_MAX_EXTENT && LK_MAX(before, after) <= LK_MAX_EXTENT,
               "its pads are out of range");
    int64_t kept = lk_dim(g, x, axes[i]) + LK_MIN(before, 0) + LK_MIN(after, 0);
    LK_REQUIRE(kept >= (mode != LK_PAD_CONSTANT && LK_MAX(before, after) > 0),
               "its pads leave too little of axis %d", axes[i]);
  }
  if (mode != LK_PAD_CONSTANT) fill = lk_number(g, x, 0);
  return lk_onnx_give(call, pad_with(g, x, fill, (lk_pad_mode)mode, count, axes, pads.values));
}

static lk_status lower_center_crop_pad(const lk_onnx_call *call) {
  lk_value x = call->inputs[0];
  int count = 0;
  int axes[LK_MAX_RANK];
  lk_shape sizes;
  LK_TRY(read_axes(call, -1, &count, axes));
  LK_TRY(lk_onnx_shape(call, 1, &sizes));
  LK_TRY(lk_shape_check(&sizes));
  LK_REQUIRE(sizes.rank == count && lk_shape_is_known(&sizes), "it needs a size for each axis");
  for (int i = 0; i < count; i++) {
    int64_t more = sizes.dims[i] - lk_dim(call->g, x, axes[i]);
    x = lk_pad_axis(call->g, x, axes[i], more / 2, more - more / 2, lk_number(call->g, x, 0));
  }
  return lk_onnx_give(call, x);
}

/* ---- Resize ---- */

enum filter { NEAREST, LINEAR, CUBIC };
enum rounding { HALF_DOWN, HALF_UP, DOWN, UP };
enum mapping { HALF_PIXEL, SYMMETRIC, PYTORCH, ALIGN_CORNERS, ASYMMETRIC, CROP, TF_NEAREST };

/* One axis. `length` is the output's before it is rounded to `count`. */
typedef struct stretch {
  int64_t dim, count;
  double scale, length, start, end;
} stretch;

typedef struct resizing {
  int filter, rounding, mapping;
  bool antialiases, excludes_outside;
  double cubic_a, fill;
  stretch axes[LK_MAX_RANK];
} resizing;

/* Where output cell `cell` lies in the input. */
static double source_of(const resizing *how, const stretch *axis, int64_t cell) {
  double at = (double)cell;
  double last = (double)(axis->dim - 1);
  double centred = (at + 0.5) / axis->scale - 0.5;
  switch (how->mapping) {
  case SYMMETRIC:
    return centred + (double)axis->dim / 2 * (1 - (double)axis->count / axis->length);
  case PYTORCH:
    return axis->count > 1 ? centred : 0;
  case ALIGN_CORNERS:
    return axis->count > 1 ? at * last / (axis->length - 1) : 0;
  case ASYMMETRIC:
    return at / axis->scale;
  case CROP:
    if (axis->count == 1) return (axis->start + axis->end) / 2 * last;
    return axis->start * last + at * (axis->end - axis->start) * last / (axis->length - 1);
  case TF_NEAREST:
    return centred + 0.5;
  default:
    return centred;
  }
}

static int64_t within(const stretch *axis, double place) {
  return (int64_t)fmax(0, fmin(place, (double)(axis->dim - 1)));
}

static lk_value nearest_cells(lk_graph *g, const resizing *how, const stretch *along, lk_value x,
                              int axis) {
  /* A position that is whole or half in exact arithmetic must round as such. */
  static const double slack = 1e-9;
  int64_t *places = lk_new_places(g, along->count, 1);
  if (!places) return LK_NO_VALUE;
  double half = how->rounding == HALF_DOWN || how->rounding == HALF_UP ? 0.5 : 0;
  for (int64_t cell = 0; cell < along->count; cell++) {
    double source = source_of(how, along, cell);
    bool by_ceiling = how->rounding == HALF_DOWN || how->rounding == UP;
    places[cell] =
        within(along, by_ceiling ? ceil(source - half - slack) : floor(source + half + slack));
  }
  return lk_take_places(g, x, axis, along->count, places);
}

/* The triangle, or Keys's cubic. */
static double weight_at(const resizing *how, double distance) {
  double a = how->cubic_a;
  if (how->filter == LINEAR) return fmax(0, 1 - distance);
  if (distance <= 1) return ((a + 2) * distance - (a + 3)) * distance * distance + 1;
  return distance < 2 ? a * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

static lk_value blended_cells(lk_graph *g, const resizing *how, const stretch *along, lk_value x,
                              int axis) {
  double squeeze = how->antialiases ? fmin(along->scale, 1) : 1;
  int64_t radius = (int64_t)fmin(ceil((how->filter == CUBIC ? 2 : 1) / squeeze), LK_MAX_PLACES);
  int64_t taps = 2 * radius;
  int64_t *places = lk_new_places(g, along->count, taps);
  double *weights =
      places ? lk_graph_alloc(g, (size_t)(along->count * taps), sizeof(double)) : NULL;
  if (!weights) return LK_NO_VALUE;
  for (int64_t cell = 0; cell < along->count; cell++) {
    double source = source_of(how, along, cell);
    double *row = weights + cell * taps;
    double total = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
      double place = floor(source) + (double)(tap + 1 - radius);
      places[cell * taps + tap] = within(along, place);
      if (how->excludes_outside && (place < 0 || place >= (double)along->dim)) continue;
      row[tap] = weight_at(how, fabs(place - source) * squeeze);
      total += row[tap];
    }
    for (int64_t tap = 0; total != 0 && tap < taps; tap++)
      row[tap] /= total;
  }
  lk_value terms = lk_take_places(g, x, axis, along->count * taps, places);
  terms = lk_mul(g, terms, lk_factors_along(g, x, axis, along->count * taps, weights));
  lk_shape shape = lk_shape_of(g, x);
  shape.dims[axis] = along->count;
  terms = lk_reshape(g, terms,
                     LK_SHAPE((int64_t)lk_span(&shape, 0, axis + 1), taps,
                              (int64_t)lk_span(&shape, axis + 1, shape.rank)));
  return lk_reshape(g, lk_reduce_sum(g, terms, 1, (int[]){1}, false), shape);
}

static lk_value fill_outside(lk_graph *g, const resizing *how, const stretch *along, lk_value y,
                             int axis) {
  double *inside = lk_graph_alloc(g, (size_t)along->count, sizeof *inside);
  if (!inside) return LK_NO_VALUE;
  for (int64_t cell = 0; cell < along->count; cell++) {
    double source = source_of(how, along, cell);
    inside[cell] = source >= 0 && source <= (double)(along->dim - 1);
  }
  lk_value mask = lk_cast(g, lk_factors_along(g, y, axis, along->count, inside), LK_BOOL);
  return lk_where(g, mask, y, lk_number(g, y, how->fill));
}

static bool is_unchanged(const stretch *axis) {
  return axis->scale == 1 && axis->count == axis->dim && axis->start == 0 && axis->end == 1;
}

static lk_status read_method(const lk_onnx_call *call, resizing *how) {
  static const char *const filters[] = {"nearest", "linear", "cubic", NULL};
  static const char *const roundings[] = {"round_prefer_floor", "round_prefer_ceil", "floor",
                                          "ceil", NULL};
  static const char *const mappings[] = {
      "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel",   "align_corners",
      "asymmetric", "tf_crop_and_resize",   "tf_half_pixel_for_nn", NULL};
  *how = (resizing){.antialiases = lk_integer_attribute(call->proto, "antialias", 0),
                    .excludes_outside = lk_integer_attribute(call->proto, "exclude_outside", 0),
                    .cubic_a = lk_real_attribute(call->proto, "cubic_coeff_a", -0.75),
                    .fill = lk_real_attribute(call->proto, "extrapolation_value", 0)};
  LK_TRY(lk_onnx_choice(call, "mode", filters, &how->filter));
  LK_TRY(lk_onnx_choice(call, "nearest_mode", roundings, &how->rounding));
  return lk_onnx_choice(call, "coordinate_transformation_mode", mappings, &how->mapping);
}

/* An input that holds `count` numbers, or is absent or empty and then gives no data. */
static lk_status read_numbers(const lk_onnx_call *call, int index, const char *name, int count,
                              lk_tensor *out) {
  *out = (lk_tensor){0};
  if (!lk_onnx_input(call, index) || lk_size_of(call->g, call->inputs[index]) == 0) return LK_OK;
  LK_TRY(lk_onnx_constant(call, index, name, out));
  LK_REQUIRE(lk_size(out) == (size_t)count, "its %s has %zu entries, not %d", name, lk_size(out),
             count);
  return LK_OK;
}

static lk_status read_stretches(const lk_onnx_call *call, bool is_old, resizing *how) {
  static const char *const policies[] = {"stretch", "not_larger", "not_smaller", NULL};
  int policy = 0;
  int count = 0;
  int axes[LK_MAX_RANK];
  lk_tensor region = {0};
  lk_tensor scales;
  lk_tensor sizes;
  LK_TRY(lk_onnx_choice(call, "keep_aspect_ratio_policy", policies, &policy));
  LK_TRY(read_axes(call, -1, &count, axes));
  if (how->mapping == CROP) LK_TRY(read_numbers(call, 1, "roi", 2 * count, &region));
  LK_TRY(read_numbers(call, is_old ? 1 : 2, "scales", count, &scales));
  LK_TRY(read_numbers(call, 3, "sizes", count, &sizes));
  LK_REQUIRE(!scales.data != !sizes.data, "it needs either scales or sizes");
  double common = NAN;
  for (int i = 0; sizes.data && policy && i < count; i++)
    common = (policy == 1 ? fmin : fmax)(common, lk_get(&sizes, (size_t)i) /
                                                     (double)how->axes[axes[i]].dim);
  for (int i = 0; i < count; i++) {
    stretch *axis = &how->axes[axes[i]];
    double dim = (double)axis->dim;
    if (sizes.data && !policy) {
      axis->length = lk_get(&sizes, (size_t)i);
      axis->scale = axis->length == dim ? 1 : axis->length / dim;
    } else {
      axis->scale = scales.data ? lk_get(&scales, (size_t)i) : common;
      axis->length = axis->scale * dim;
    }
    /* Scales are single floats, and a length is rounded as their product would be. */
    double cells = sizes.data ? round(axis->length) : floorf((float)axis->length);
    LK_REQUIRE(axis->scale == 1 || (dim > 0 && cells >= 1 && cells <= LK_MAX_EXTENT),
               "it would give axis %d a size of %g", axes[i], axis->length);
    axis->count = axis->scale == 1 ? axis->dim : (int64_t)cells;
    /* ONNX's reference aligns corners to the unrounded length. Its text, PyTorch and ONNX Runtime
     * do not, and a model must train as its source does. */
    if (how->mapping == ALIGN_CORNERS && !call->g->as_written) axis->length = cells;
    if (region.data) axis->start = lk_get(&region, (size_t)i);
    if (region.data) axis->end = lk_get(&region, (size_t)count + (size_t)i);
  }
  return LK_OK;
}

static lk_status lower_resize(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  int rank = lk_rank_of(g, x);
  bool is_old = call->opset < 11 || strcmp(call->op->type, "Upsample") == 0;
  resizing how;
  LK_TRY(read_method(call, &how));
  for (int axis = 0; axis < rank; axis++)
    how.axes[axis] = (stretch){lk_dim(g, x, axis), lk_dim(g, x, axis), .scale = 1, .end = 1};
  LK_TRY(read_stretches(call, is_old, &how));
  if (is_old) how.mapping = ASYMMETRIC;
  if (how.filter != NEAREST && !lk_is_float(lk_dtype_of(g, x)))
    return lk_fail(LK_UNSUPPORTED, "on integers, only the mode 'nearest' is supported");

  picture image = picture_of(g, x, is_unchanged(&how.axes[1]));
  for (int axis = rank - 1; axis >= 0; axis--) {
    const stretch *along = &how.axes[axis];
    if (is_unchanged(along)) continue;
    if (is_old) how.rounding = along->scale < 1 ? UP : DOWN;
    int place = axis_in(&image, axis);
    image.value =
        (how.filter == NEAREST ? nearest_cells : blended_cells)(g, &how, along, image.value, place);
    if (how.mapping == CROP) image.value = fill_outside(g, &how, along, image.value, place);
  }
  return give_picture(call, &image);
}

const lk_onnx_op lk_onnx_resize_ops[] = {
    {"Pad", lower_pad},
    {"CenterCropPad", lower_center_crop_pad},
    {"Resize", lower_resize},
    {"Upsample", lower_resize},
    {0},
};
