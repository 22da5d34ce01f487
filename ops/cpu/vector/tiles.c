#include "ops/cpu/vector/tiles.h"

#include "ops/cpu/vector/transpose.h"

#include <stdalign.h>

enum { TILE = 1024, TURNED_AHEAD = 64, REGISTERS = LK_CHAIN_INPUTS + LK_CHAIN_STEPS };

/* Rows of contiguous floats: a tensor's own memory where it can be, and else a buffer. */
typedef struct tile {
  lk_floats floats;
  int64_t row_stride;
  size_t column_mask; /* All ones, or 0 where a row repeats its first vector. */
} tile;

typedef struct extent {
  size_t rows, columns;
} extent;

/* While it works, a loop asks for as many elements of `coming`, which a later tile will touch. */
typedef void formula_loop(tile out, const tile *in, extent size, lk_floats coming);

#define LOOP(name, expression)                                                                     \
  static void loop_##name(tile out, const tile *in, extent size, lk_floats coming) {               \
    const tile x = in[0], y = in[1], z = in[2];                                                    \
    for (int64_t row = 0; row < (int64_t)size.rows; row++) {                                       \
      lk_floats first = lk_skip(x.floats, row * x.row_stride);                                     \
      lk_floats second = lk_skip(y.floats, row * y.row_stride);                                    \
      lk_floats third = lk_skip(z.floats, row * z.row_stride);                                     \
      lk_floats result = lk_skip(out.floats, row * out.row_stride);                                \
      LK_EACH_VECTOR(size.columns, {                                                               \
        lk_real a = lk_load(first, i & x.column_mask, n);                                          \
        __attribute__((unused)) lk_real b = lk_load(second, i & y.column_mask, n);                 \
        __attribute__((unused)) lk_real c = lk_load(third, i & z.column_mask, n);                  \
        lk_fetch_early(coming, (size_t)row *size.columns + TILE + i);                              \
        lk_store(result, i, n, expression);                                                        \
      });                                                                                          \
    }                                                                                              \
  }
LK_FORMULAS(LOOP)

#define LOOP_ADDRESS(name, expression) loop_##name,
static formula_loop *const loops[] = {LK_FORMULAS(LOOP_ADDRESS)};

static bool is_direct(lk_dtype dtype, const struct lk_walk_tensor *tensor) {
  return lk_is_float(dtype) && tensor->column_stride == 1;
}

static float load_element(const char *data, lk_dtype dtype, int64_t index) {
  if (lk_is_float(dtype)) return lk_load_one((lk_floats){(char *)data, dtype == LK_BF16}, index);
  return (float)((const uint8_t *)data)[index];
}

static void widen_bytes(float *restrict to, const uint8_t *restrict from, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; i++)
    to[i] = from[i];
}

static void narrow_to_bools(char *restrict to, const float *restrict from, size_t count) {
#pragma omp simd
  for (size_t i = 0; i < count; i++)
    to[i] = (char)(from[i] != 0);
}

static bool is_turned(lk_dtype dtype, const struct lk_walk_tensor *tensor) {
  return lk_is_float(dtype) && tensor->row_stride == 1 && tensor->column_stride > 1;
}

LK_INLINE void turn_square(lk_floats from, int64_t column_stride, extent size, float *to,
                           size_t pitch) {
  lk_real square[LK_LANES];
  LK_UNROLLED
  for (size_t x = 0; x < LK_LANES; x++) {
    lk_floats column = lk_skip(from, x < size.columns ? (int64_t)x * column_stride : 0);
    square[x] = lk_load(column, 0, size.rows);
    lk_fetch_early(column, TURNED_AHEAD);
  }
  lk_transpose_square(square);
  LK_UNROLLED
  for (size_t y = 0; y < LK_LANES; y++)
    if (y < size.rows) lk_store(lk_fp32(to), y * pitch, size.columns, square[y]);
}

static void load_turned(lk_floats from, int64_t column_stride, extent size, float *buffer) {
  for (size_t column = 0; column < size.columns; column += LK_LANES) {
    for (size_t row = 0; row < size.rows; row += LK_LANES) {
      lk_floats corner = lk_skip(from, (int64_t)column * column_stride + (int64_t)row);
      float *to = buffer + row * size.columns + column;
      extent rest = {LK_MIN(size.rows - row, LK_LANES), LK_MIN(size.columns - column, LK_LANES)};
      if (rest.rows == LK_LANES && rest.columns == LK_LANES) {
        turn_square(corner, column_stride, (extent){LK_LANES, LK_LANES}, to, size.columns);
      } else {
        turn_square(corner, column_stride, rest, to, size.columns);
      }
    }
  }
}

static tile load_tile(char *data, lk_dtype dtype, const struct lk_walk_tensor *tensor, extent size,
                      float *buffer) {
  lk_floats floats = {data, dtype == LK_BF16};
  if (is_direct(dtype, tensor)) return (tile){floats, tensor->row_stride, SIZE_MAX};
  if (is_turned(dtype, tensor) && size.rows >= LK_LANES / 2) {
    load_turned(floats, tensor->column_stride, size, buffer);
    return (tile){lk_fp32(buffer), (int64_t)size.columns, SIZE_MAX};
  }
  size_t rows = tensor->row_stride ? size.rows : 1;
  size_t width = tensor->column_stride ? size.columns : LK_MIN(size.columns, LK_LANES);
  for (size_t row = 0; row < rows; row++) {
    float *to = buffer + row * width;
    int64_t start = (int64_t)row * tensor->row_stride;
    if (tensor->column_stride == 0) {
      lk_store(lk_fp32(to), 0, width, lk_splat(load_element(data, dtype, start)));
    } else if (tensor->column_stride == 1) {
      widen_bytes(to, (const uint8_t *)data + start, width);
    } else {
      for (size_t i = 0; i < width; i++)
        to[i] = load_element(data, dtype, start + (int64_t)i * tensor->column_stride);
    }
  }
  return (tile){lk_fp32(buffer), tensor->row_stride ? (int64_t)width : 0,
                tensor->column_stride ? SIZE_MAX : 0};
}

static void store_tile(char *data, lk_dtype dtype, const struct lk_walk_tensor *tensor, extent size,
                       const float *buffer) {
  for (size_t row = 0; row < size.rows; row++) {
    if (dtype == LK_BOOL && tensor->column_stride == 1) {
      narrow_to_bools(data + (int64_t)row * tensor->row_stride, buffer + row * size.columns,
                      size.columns);
      continue;
    }
    for (size_t i = 0; i < size.columns; i++) {
      int64_t place = (int64_t)row * tensor->row_stride + (int64_t)i * tensor->column_stride;
      float value = buffer[row * size.columns + i];
      if (dtype == LK_BOOL) {
        data[place] = (char)(value != 0);
      } else {
        lk_store(lk_skip((lk_floats){data, dtype == LK_BF16}, place), 0, 1, lk_splat(value));
      }
    }
  }
}

/* Rows that follow each other in all operands are one long row, which wastes no lanes. */
static extent as_one_row(extent size, const tile *result, const tile *in) {
  bool is_dense = result->row_stride == (int64_t)size.columns;
  for (int k = 0; k < 3; k++)
    is_dense &= in[k].column_mask && in[k].row_stride == (int64_t)size.columns;
  return is_dense ? (extent){1, size.rows * size.columns} : size;
}

static void run_tile(const lk_tiling *tiling, char *const *corners, extent size) {
  alignas(LK_ALIGNMENT) float buffers[REGISTERS][TILE];
  tile registers[REGISTERS];
  const struct lk_walk_tensor *tensors = tiling->walk.tensors;
  for (int k = 1; k < tiling->tensor_count; k++)
    registers[k - 1] = load_tile(corners[k], tiling->dtypes[k], &tensors[k], size, buffers[k - 1]);

  int last = tiling->chain.step_count - 1;
  bool direct = is_direct(tiling->dtypes[0], &tensors[0]);
  for (int s = 0; s <= last; s++) {
    const struct lk_chain_step *step = &tiling->chain.steps[s];
    tile *result = &registers[LK_CHAIN_INPUTS + s];
    *result = (tile){lk_fp32(buffers[LK_CHAIN_INPUTS + s]), (int64_t)size.columns, SIZE_MAX};
    if (s == last && direct)
      *result = (tile){{corners[0], tiling->dtypes[0] == LK_BF16}, tensors[0].row_stride};
    tile in[] = {registers[step->operands[0]], registers[step->operands[1]],
                 registers[step->operands[2]]};
    int stream = tiling->streams[s];
    lk_floats coming = {corners[stream], tiling->dtypes[stream] == LK_BF16};
    loops[step->formula](*result, in, as_one_row(size, result, in), coming);
  }
  if (!direct)
    store_tile(corners[0], tiling->dtypes[0], &tensors[0], size, buffers[LK_CHAIN_INPUTS + last]);
}

/* The first step waits for the inputs and the last for the output, and memory would be idle in
 * between. So the steps take turns to fetch the next tile of each tensor that is one run. */
static void choose_streams(lk_tiling *tiling) {
  const lk_walk *walk = &tiling->walk;
  int runs[LK_WALK_TENSORS] = {0};
  int count = 0;
  for (int k = 0; k < tiling->tensor_count; k++)
    if (is_direct(tiling->dtypes[k], &walk->tensors[k]) &&
        (walk->rows == 1 || walk->tensors[k].row_stride == (int64_t)walk->columns))
      runs[count++] = k;
  for (int s = 0; count && s < tiling->chain.step_count; s++)
    tiling->streams[s] = runs[(s + 1) % count];
}

lk_tiling lk_tiling_of(const lk_chain *chain, const lk_shape *shape, int count,
                       const lk_dtype *dtypes, const lk_view *views) {
  enum { UNBUFFERED_TILE = 8 * TILE, TURNED_WIDTH = 32 };
  lk_tiling tiling = {
      .chain = *chain, .walk = lk_walk_of(shape, count, views), .tensor_count = count};
  bool needs_buffers = chain->step_count > 1;
  bool turns = false;
  for (int k = 0; k < count; k++) {
    tiling.dtypes[k] = dtypes[k];
    needs_buffers |= !is_direct(dtypes[k], &tiling.walk.tensors[k]);
    turns |= is_turned(dtypes[k], &tiling.walk.tensors[k]);
  }
  size_t room = needs_buffers ? TILE : UNBUFFERED_TILE;
  tiling.tile_columns = LK_MAX(LK_MIN(tiling.walk.columns, turns ? TURNED_WIDTH : room), 1);
  tiling.tile_rows = room / tiling.tile_columns;
  choose_streams(&tiling);
  return tiling;
}

void lk_run_tiles(const lk_tiling *tiling, const lk_cpu_call *call, void *const *tensors) {
  const lk_walk *walk = &tiling->walk;
  size_t across = lk_ceil_div(walk->columns, tiling->tile_columns);
  size_t down = lk_ceil_div(walk->rows, tiling->tile_rows);
  lk_range tiles = lk_part_of(call, lk_elements(&walk->outer) * down * across);
  for (size_t number = tiles.begin; number < tiles.end; number++) {
    size_t column = number % across * tiling->tile_columns;
    size_t row = number / across % down * tiling->tile_rows;
    size_t block = number / across / down;
    char *corners[LK_WALK_TENSORS] = {tensors[0]};
    for (int k = 0; k < tiling->tensor_count; k++) {
      const struct lk_walk_tensor *tensor = &walk->tensors[k];
      int64_t place = lk_view_locate(&walk->outer, &tensor->outer, block) +
                      (int64_t)row * tensor->row_stride + (int64_t)column * tensor->column_stride;
      corners[k] = (char *)tensors[k] + place * (int64_t)lk_dtype_size(tiling->dtypes[k]);
    }
    extent size = {LK_MIN(tiling->tile_rows, walk->rows - row),
                   LK_MIN(tiling->tile_columns, walk->columns - column)};
    run_tile(tiling, corners, size);
  }
}
