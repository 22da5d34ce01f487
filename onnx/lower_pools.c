/* ONNX's pools. What the 2-D primitives do not cover is pooled one axis at a time, from the last
 * to the first, so that a maximum's gradient still goes to the first cell in row-major order. */
#include "onnx/spatial.h"

#include <inttypes.h>
#include <math.h>

typedef struct pooling {
  lk_onnx_window window;
  const lk_op_def *op;
  bool ceil_mode;
  enum { BY_CELLS, BY_CELLS_AND_PADS, NOT_DIVIDED } divisor; /* Of an average. */
  int64_t counts[LK_MAX_SPATIAL_AXES];                       /* The windows along each axis. */
} pooling;

static lk_status read_pooling(const lk_onnx_call *call, pooling *out) {
  bool counts_pads = lk_integer_attribute(call->proto, "count_include_pad", 0);
  *out = (pooling){.op = call->op->same,
                   .ceil_mode = lk_integer_attribute(call->proto, "ceil_mode", 0),
                   .divisor = counts_pads ? BY_CELLS_AND_PADS : BY_CELLS};
  LK_TRY(lk_onnx_read_window(call, LK_NO_VALUE, &out->window));
  for (int axis = 0; axis < out->window.rank; axis++) {
    lk_window line = lk_planar_window(&(lk_onnx_window){1, {out->window.axes[axis]}});
    line.ceil_mode = out->ceil_mode;
    lk_shape pooled;
    LK_TRY(lk_slide_window(&line, &LK_SHAPE(1, 1, 1, lk_dim(call->g, call->inputs[0], 2 + axis)),
                           &pooled));
    out->counts[axis] = pooled.dims[3];
  }
  return LK_OK;
}

/* Pads an axis so that it holds exactly `count` whole windows. */
static lk_value padded_for(lk_graph *g, lk_value x, int axis, const lk_slide *slide, int64_t count,
                           double fill) {
  int64_t needed = (count - 1) * slide->stride + lk_reach(slide);
  return lk_pad_axis(g, x, axis, slide->before, needed - slide->before - lk_dim(g, x, axis),
                     lk_number(g, x, fill));
}

/* The cells of each window of a padded axis, one window after another. */
static lk_value window_cells(lk_graph *g, lk_value padded, int axis, const lk_slide *slide,
                             int64_t count) {
  int64_t *places = lk_new_places(g, count, slide->size);
  if (!places) return LK_NO_VALUE;
  for (int64_t i = 0; i < count * slide->size; i++)
    places[i] = i / slide->size * slide->stride + i % slide->size * slide->dilation;
  return lk_take_places(g, padded, axis, count * slide->size, places);
}

/* An average is over the whole window, with its padding. */
static lk_value pool_axis(lk_graph *g, const lk_op_def *op, lk_value x, int axis,
                          const lk_slide *slide, int64_t count) {
  x = padded_for(g, x, axis, slide, count, op == &lk_op_max_pool ? -INFINITY : 0);
  lk_attrs attrs = {.window = {.size = {1, slide->size}, .stride = {1, slide->stride}}};
  if (slide->dilation > 1) {
    x = window_cells(g, x, axis, slide, count);
    attrs.window.stride[1] = slide->size;
  }
  lk_shape shape = lk_shape_of(g, x);
  lk_shape lines = LK_SHAPE((int64_t)lk_span(&shape, 0, axis), 1, shape.dims[axis],
                            (int64_t)lk_span(&shape, axis + 1, shape.rank));
  lk_value image = lk_move_axis(g, lk_reshape(g, x, lines), 3, 1);
  shape.dims[axis] = count;
  return lk_reshape(g, lk_move_axis(g, lk_emit(g, op, &attrs, LK_INPUTS(image)), 1, 3), shape);
}

/* How many cells of the window that starts at `first` lie before `end`. */
static int64_t cells_before(const lk_slide *slide, int64_t first, int64_t end) {
  return end <= first ? 0 : LK_MIN(slide->size, (end - first - 1) / slide->dilation + 1);
}

/* Turns averages over whole windows into those with the pooling's own divisor. */
static lk_value redivide(lk_graph *g, const pooling *pool, lk_value y, int spatial, int64_t dim) {
  const lk_slide *slide = &pool->window.axes[spatial];
  if (pool->divisor == NOT_DIVIDED) return lk_scale(g, y, (double)slide->size);
  int64_t count = pool->counts[spatial];
  double *factors = lk_graph_alloc(g, (size_t)count, sizeof *factors);
  if (!factors) return LK_NO_VALUE;
  for (int64_t i = 0; i < count; i++) {
    int64_t first = i * slide->stride - slide->before;
    int64_t cells = pool->divisor == BY_CELLS_AND_PADS
                        ? cells_before(slide, first, dim + slide->after)
                        : cells_before(slide, first, dim) - cells_before(slide, first, 0);
    factors[i] = (double)slide->size / (double)LK_MAX(cells, 1);
  }
  return lk_mul(g, y, lk_factors_along(g, y, 1 + spatial, count, factors));
}

static bool suits_primitive(const pooling *pool) {
  bool suits = pool->window.rank <= 2 && pool->divisor != NOT_DIVIDED;
  for (const lk_slide *slide = pool->window.axes; slide < pool->window.axes + pool->window.rank;
       slide++)
    suits &= slide->dilation == 1 && LK_MAX(slide->before, slide->after) < slide->size;
  return suits;
}

static lk_value pooled(lk_graph *g, const pooling *pool, lk_value x) {
  if (suits_primitive(pool)) {
    lk_attrs attrs = {.window = lk_planar_window(&pool->window)};
    attrs.window.ceil_mode = pool->ceil_mode;
    attrs.window.count_padding = pool->divisor == BY_CELLS_AND_PADS;
    lk_value y = lk_emit(g, pool->op, &attrs, LK_INPUTS(lk_as_image(g, x)));
    return lk_from_image(g, y, pool->window.rank + 2);
  }
  lk_value y = lk_move_axis(g, x, 1, -1);
  for (int axis = pool->window.rank - 1; axis >= 0; axis--) {
    const lk_slide *slide = &pool->window.axes[axis];
    if (slide->size == 1 && slide->stride == 1 && !slide->before && !slide->after) continue;
    y = pool_axis(g, pool->op, y, 1 + axis, slide, pool->counts[axis]);
    if (pool->op != &lk_op_max_pool) y = redivide(g, pool, y, axis, lk_dim(g, x, 2 + axis));
  }
  return lk_move_axis(g, y, -1, 1);
}

static lk_status lower_average_pool(const lk_onnx_call *call) {
  pooling pool;
  LK_TRY(read_pooling(call, &pool));
  return lk_onnx_give(call, pooled(call->g, &pool, call->inputs[0]));
}

/* ---- Maxima, and where they are ---- */

/* Each cell's number within its channel, in row-major order or the reverse. */
static lk_value cell_numbers(lk_graph *g, lk_value x, bool column_major) {
  lk_shape shape = lk_shape_of(g, x);
  lk_value numbers = lk_scalar(g, LK_I64, 0);
  for (int axis = 2; axis < shape.rank; axis++) {
    size_t step = column_major ? lk_span(&shape, 2, axis) : lk_span(&shape, axis + 1, shape.rank);
    lk_value along = lk_positions(g, LK_I64, shape.dims[axis], (int64_t)step);
    numbers = lk_add(g, numbers, lk_align(g, along, axis, shape.rank));
  }
  return numbers;
}

/* The number of each channel's first cell in the whole of a tensor. */
static lk_value channel_starts(lk_graph *g, const lk_shape *shape) {
  lk_value starts = lk_positions(g, LK_I64, shape->dims[0] * shape->dims[1],
                                 (int64_t)lk_span(shape, 2, shape->rank));
  return lk_align(g, lk_reshape(g, starts, LK_SHAPE(shape->dims[0], shape->dims[1])), 0,
                  shape->rank);
}

/* Moves `axis` last, and gives it a row of cells for each window. */
static lk_value window_rows(lk_graph *g, const pooling *pool, lk_value x, int spatial,
                            double fill) {
  const lk_slide *slide = &pool->window.axes[spatial];
  int64_t count = pool->counts[spatial];
  int last = pool->window.rank + 1;
  x = padded_for(g, lk_move_axis(g, x, 2 + spatial, -1), last, slide, count, fill);
  lk_shape shape = lk_shape_of(g, x);
  shape.dims[last] = count;
  shape.dims[shape.rank++] = slide->size;
  return lk_reshape(g, window_cells(g, x, last, slide, count), shape);
}

static lk_value places_of_maxima(lk_graph *g, const pooling *pool, lk_value x, bool column_major) {
  lk_shape shape = lk_shape_of(g, x);
  lk_value places = lk_expand(g, cell_numbers(g, x, column_major), shape);
  for (int axis = pool->window.rank - 1; axis >= 0; axis--) {
    lk_value winners = LK_NO_VALUE;
    x = lk_top_k(g, window_rows(g, pool, x, axis, -INFINITY), 1, &winners);
    places = lk_take_along_last(g, window_rows(g, pool, places, axis, 0), winners);
    x = lk_move_axis(g, lk_squeeze(g, x, 1, (int[]){-1}), -1, 2 + axis);
    places = lk_move_axis(g, lk_squeeze(g, places, 1, (int[]){-1}), -1, 2 + axis);
  }
  return lk_add(g, places, channel_starts(g, &shape));
}

static lk_status lower_max_pool(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  pooling pool;
  LK_TRY(read_pooling(call, &pool));
  LK_REQUIRE(call->output_count <= 2, "it has more than 2 outputs");
  lk_dtype dtype = lk_dtype_of(g, call->inputs[0]);
  lk_value x = lk_cast(g, call->inputs[0], lk_dtype_size(dtype) == 1 ? LK_F32 : dtype);
  if (call->output_count == 2)
    call->outputs[1] =
        places_of_maxima(g, &pool, x, lk_integer_attribute(call->proto, "storage_order", 0));
  return lk_onnx_give(call, lk_cast(g, pooled(g, &pool, x), dtype));
}

/* ---- The others ---- */

static lk_value spatial_reduction(lk_graph *g, lk_value x, lk_attrs attrs) {
  attrs.keep_dim = true;
  return lk_emit_on_axes(g, &lk_op_reduce, attrs, x, lk_rank_of(g, x) - 2,
                         (int[]){2, 3, 4, 5, 6, 7});
}

static lk_status lower_global_pool(const lk_onnx_call *call) {
  LK_REQUIRE(lk_rank_of(call->g, call->inputs[0]) > 2, "its input has no spatial axes");
  lk_attrs attrs = {.largest = call->op->same == &lk_op_max_pool,
                    .mean = call->op->same == &lk_op_average_pool};
  return lk_onnx_give(call, spatial_reduction(call->g, call->inputs[0], attrs));
}

static lk_status lower_lp_pool(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  int64_t power = lk_integer_attribute(call->proto, "p", 2);
  LK_REQUIRE(power >= 1, "its p must be positive, not %" PRId64, power);
  LK_REQUIRE(lk_rank_of(g, call->inputs[0]) > 2, "its input has no spatial axes");
  lk_value terms = lk_norm_terms(g, call->inputs[0], power);
  if (!call->op->same)
    return lk_onnx_give(call, lk_norm_root(g, spatial_reduction(g, terms, (lk_attrs){0}), power));
  pooling pool;
  LK_TRY(read_pooling(call, &pool));
  pool.divisor = NOT_DIVIDED;
  return lk_onnx_give(call, lk_norm_root(g, pooled(g, &pool, terms), power));
}

/* It pools squares along the channels. */
static lk_status lower_lrn(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  int64_t size = lk_integer_attribute(call->proto, "size", 0);
  LK_REQUIRE(size >= 1 && size <= LK_MAX_EXTENT, "its size is missing or out of range");
  LK_REQUIRE(lk_rank_of(g, x) >= 2, "its input has no channels");
  lk_slide slide = {size, 1, 1, (size - 1) / 2, size / 2};
  lk_value mean = pool_axis(g, &lk_op_average_pool, lk_mul(g, x, x), 1, &slide, lk_dim(g, x, 1));
  lk_value base = lk_scale(g, mean, lk_real_attribute(call->proto, "alpha", 1e-4));
  base = lk_add(g, base, lk_number(g, x, lk_real_attribute(call->proto, "bias", 1)));
  lk_value exponent = lk_number(g, x, -lk_real_attribute(call->proto, "beta", 0.75));
  return lk_onnx_give(call, lk_mul(g, x, lk_pow(g, base, exponent)));
}

const lk_onnx_op lk_onnx_pool_ops[] = {
    {"MaxPool", lower_max_pool, &lk_op_max_pool, .has_many_outputs = true},
    {"AveragePool", lower_average_pool, &lk_op_average_pool},
    {"LpPool", lower_lp_pool, &lk_op_average_pool},
    {"GlobalMaxPool", lower_global_pool, &lk_op_max_pool},
    {"GlobalAveragePool", lower_global_pool, &lk_op_average_pool},
    {"GlobalLpPool", lower_lp_pool},
    {"LRN", lower_lrn},
    {0},
};
