#include "ops/cpu/vector/tiles.h"

#include "ops/cpu/vector/transpose.h"

#include <stdalign.h>

enum { TURNED_AHEAD = 64, REGISTERS = LK_CHAIN_INPUTS + LK_CHAIN_STEPS };

/* While it works, a loop asks for as many elements of `coming`, which a later tile will touch. */
typedef void formula_loop(const lk_tile *out, const lk_tile *in, lk_extent size, lk_floats coming);

LK_INLINE lk_floats row_of(const lk_tile *tile, size_t row, bool is_fp32) {
  lk_floats floats = {tile->floats.data, !is_fp32 && tile->floats.is_bf16};
  return lk_skip(floats, (int64_t)row * tile->row_stride);
}

LK_INLINE bool has_bf16(const lk_tile *out, const lk_tile *in) {
  return out->floats.is_bf16 || in[0].floats.is_bf16 || in[1].floats.is_bf16 ||
         in[2].floats.is_bf16;
}

/* The rows are compiled a second time for operands that are all fp32, without a test per load. */
#define LOOP(name, expression)                                                                     \
  LK_INLINE void rows_of_##name(const lk_tile *out, const lk_tile *in, lk_extent size,             \
                                lk_floats coming, bool is_fp32) {                                  \
    const size_t masks[] = {in[0].column_mask, in[1].column_mask, in[2].column_mask};              \
    for (size_t row = 0; row < size.rows; row++) {                                                 \
      lk_floats first = row_of(&in[0], row, is_fp32);                                              \
      lk_floats second = row_of(&in[1], row, is_fp32);                                             \
      lk_floats third = row_of(&in[2], row, is_fp32);                                              \
      lk_floats result = row_of(out, row, is_fp32);                                                \
      LK_EACH_VECTOR(size.columns, {                                                               \
        lk_real a = lk_load(first, i & masks[0], n);                                               \
        __attribute__((unused)) lk_real b = lk_load(second, i & masks[1], n);                      \
        __attribute__((unused)) lk_real c = lk_load(third, i & masks[2], n);                       \
        lk_fetch_early(coming, LK_TILE + size.columns * row + i);                                  \
        lk_store(result, i, n, expression);                                                        \
      });                                                                                          \
    }                                                                                              \
  }                                                                                                \
  static void loop_##name(const lk_tile *out, const lk_tile *in, lk_extent size,                   \
                          lk_floats coming) {                                                      \
    if (has_bf16(out, in)) {                                                                       \
      rows_of_##name(out, in, size, coming, false);                                                \
    } else {                                                                                       \
      rows_of_##name(out, in, size, coming, true);                                                 \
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

/* Stores whole vectors, since parts of one are slow. */
LK_INLINE void turn_square(lk_floats from, int64_t column_stride, lk_extent size, float *to,
                           size_t pitch) {
  lk_real square[LK_LANES];
  LK_UNROLLED
  for (size_t x = 0; x < LK_LANES; x++) {
    square[x] = lk_splat(0);
    if (x >= size.columns) continue;
    lk_floats column = lk_skip(from, (int64_t)x * column_stride);
    square[x] = lk_load(column, 0, size.rows);
    lk_fetch_early(column, TURNED_AHEAD);
  }
  lk_transpose_square(square);
  LK_UNROLLED
  for (size_t y = 0; y < LK_LANES; y++)
    if (y < size.rows) lk_store(lk_fp32(to), y * pitch, LK_LANES, square[y]);
}

/* The last columns go first, since their vectors reach into the next row, or past the tile. */
static void load_turned(lk_floats from, int64_t column_stride, lk_extent size, float *buffer) {
  for (size_t block = lk_ceil_div(size.columns, LK_LANES); block-- > 0;) {
    size_t column = block * LK_LANES;
    for (size_t row = 0; row < size.rows; row += LK_LANES) {
      lk_floats corner = lk_skip(from, (int64_t)column * column_stride + (int64_t)row);
      float *to = buffer + row * size.columns + column;
      lk_extent rest = {LK_MIN(size.rows - row, LK_LANES), LK_MIN(size.columns - column, LK_LANES)};
      if (rest.rows == LK_LANES && !from.is_bf16) {
        turn_square(lk_fp32((float *)corner.data), column_stride,
                    (lk_extent){LK_LANES, rest.columns}, to, size.columns);
      } else if (rest.rows == LK_LANES && rest.columns == LK_LANES) {
        turn_square(corner, column_stride, (lk_extent){LK_LANES, LK_LANES}, to, size.columns);
      } else {
        turn_square(corner, column_stride, rest, to, size.columns);
      }
    }
  }
}

static lk_tile tile_in(const float *buffer, lk_extent size) {
  return (lk_tile){lk_fp32(buffer), (int64_t)size.columns, SIZE_MAX};
}

static lk_tile load_tile(char *data, lk_dtype dtype, const struct lk_walk_tensor *tensor,
                         lk_extent size, float *buffer) {
  lk_floats floats = {data, dtype == LK_BF16};
  if (is_direct(dtype, tensor)) return (lk_tile){floats, tensor->row_stride, SIZE_MAX};
  if (is_turned(dtype, tensor) && size.rows >= LK_LANES / 2) {
    load_turned(floats, tensor->column_stride, size, buffer);
    return tile_in(buffer, size);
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
  return (lk_tile){lk_fp32(buffer), tensor->row_stride ? (int64_t)width : 0,
                   tensor->column_stride ? SIZE_MAX : 0};
}

void lk_store_tile(const lk_tiling *tiling, const lk_tile_place *place, const float *buffer) {
  const struct lk_walk_tensor *tensor = &tiling->walk.tensors[0];
  const lk_dtype dtype = tiling->dtypes[0];
  const lk_extent size = place->size;
  char *data = place->corners[0];
  for (size_t row = 0; row < size.rows; row++) {
    if (is_direct(dtype, tensor)) {
      lk_floats to =
          lk_skip((lk_floats){data, dtype == LK_BF16}, (int64_t)row * tensor->row_stride);
      lk_floats from = lk_fp32(buffer + row * size.columns);
      LK_EACH_VECTOR(size.columns, lk_store(to, i, n, lk_load(from, i, n)));
      continue;
    }
    if (dtype == LK_BOOL && tensor->column_stride == 1) {
      narrow_to_bools(data + (int64_t)row * tensor->row_stride, buffer + row * size.columns,
                      size.columns);
      continue;
    }
    for (size_t i = 0; i < size.columns; i++) {
      int64_t at = (int64_t)row * tensor->row_stride + (int64_t)i * tensor->column_stride;
      float value = buffer[row * size.columns + i];
      if (dtype == LK_BOOL) {
        data[at] = (char)(value != 0);
      } else {
        lk_store(lk_skip((lk_floats){data, dtype == LK_BF16}, at), 0, 1, lk_splat(value));
      }
    }
  }
}

/* Rows that follow each other in all operands are one long row, which wastes no lanes. */
static lk_extent as_one_row(lk_extent size, const lk_tile *result, const lk_tile *in) {
  bool is_dense = result->row_stride == (int64_t)size.columns;
  for (int k = 0; k < 3; k++)
    is_dense &= in[k].column_mask && in[k].row_stride == (int64_t)size.columns;
  return is_dense ? (lk_extent){1, size.rows * size.columns} : size;
}

/* The last step writes to `out`. */
static void run_steps(const lk_tiling *tiling, const lk_tile_place *place, lk_tile out) {
  alignas(LK_ALIGNMENT) float buffers[REGISTERS][LK_TILE + LK_LANES];
  lk_tile registers[REGISTERS];
  const struct lk_walk_tensor *tensors = tiling->walk.tensors;
  char *const *corners = place->corners;
  const lk_extent size = place->size;
  for (int k = 1; k < tiling->tensor_count; k++)
    registers[k - 1] = load_tile(corners[k], tiling->dtypes[k], &tensors[k], size, buffers[k - 1]);

  /* No chain is empty, but static analysis would take `out` for unwritten. */
  int last = tiling->chain.step_count > 1 ? tiling->chain.step_count - 1 : 0;
  for (int s = 0; s <= last; s++) {
    const struct lk_chain_step *step = &tiling->chain.steps[s];
    lk_tile *result = &registers[LK_CHAIN_INPUTS + s];
    *result = s == last ? out : tile_in(buffers[LK_CHAIN_INPUTS + s], size);
    lk_tile in[] = {registers[step->operands[0]], registers[step->operands[1]],
                    registers[step->operands[2]]};
    int stream = tiling->streams[s];
    lk_floats coming = {corners[stream], tiling->dtypes[stream] == LK_BF16};
    loops[step->formula](result, in, as_one_row(size, result, in), coming);
  }
}

lk_tile lk_compute_tile(const lk_tiling *tiling, const lk_tile_place *place, float *buffer) {
  lk_tile result = tile_in(buffer, place->size);
  run_steps(tiling, place, result);
  return result;
}

/* The first step waits for the inputs and the last for the output, and memory would be idle in
 * between. So the steps take turns to fetch the next tile of each tensor that is one run. */
static void choose_streams(lk_tiling *tiling, bool reduces) {
  const lk_walk *walk = &tiling->walk;
  int runs[LK_WALK_TENSORS] = {0};
  int count = 0;
  /* A reduction that keeps its columns goes down them first, and not to the next in memory. */
  if (reduces && walk->tensors[0].column_stride && tiling->across > 1) return;
  for (int k = reduces; k < tiling->tensor_count; k++)
    if (is_direct(tiling->dtypes[k], &walk->tensors[k]) &&
        (walk->rows == 1 || walk->tensors[k].row_stride == (int64_t)walk->columns))
      runs[count++] = k;
  for (int s = 0; count && s < tiling->chain.step_count; s++)
    tiling->streams[s] = runs[(s + 1) % count];
}

static bool repeats(const lk_shape *shape, const lk_view *view) {
  for (int axis = 0; axis < shape->rank; axis++)
    if (shape->dims[axis] > 1 && view->strides[axis] == 0) return true;
  return false;
}

/* A reduction's output shows no order for the axes that it lacks, so a whole input gives it. */
static lk_walk walk_for_reduction(const lk_shape *shape, int count, const lk_view *views) {
  lk_view leader = lk_dense_view(shape, NULL);
  for (int k = count - 1; k > 0; k--)
    if (!repeats(shape, &views[k])) leader = views[k];
  return lk_walk_like(shape, &leader, count, views);
}

static lk_tiling tiling_for(const lk_chain *chain, const lk_shape *shape, int count,
                            const lk_dtype *dtypes, const lk_view *views, bool reduces) {
  enum { UNBUFFERED_TILE = 8 * LK_TILE, TURNED_WIDTH = 32 };
  lk_tiling tiling = {.chain = *chain, .tensor_count = count};
  tiling.walk = reduces ? walk_for_reduction(shape, count, views) : lk_walk_of(shape, count, views);
  bool needs_buffers = chain->step_count > 1 || reduces;
  bool turns = false;
  for (int k = 0; k < count; k++) {
    tiling.dtypes[k] = dtypes[k];
    needs_buffers |= !is_direct(dtypes[k], &tiling.walk.tensors[k]);
    turns |= is_turned(dtypes[k], &tiling.walk.tensors[k]);
  }
  size_t room = needs_buffers ? LK_TILE : UNBUFFERED_TILE;
  tiling.tile_columns = LK_MAX(LK_MIN(tiling.walk.columns, turns ? TURNED_WIDTH : room), 1);
  tiling.tile_rows = room / tiling.tile_columns;
  tiling.across = lk_ceil_div(tiling.walk.columns, tiling.tile_columns);
  tiling.down = lk_ceil_div(tiling.walk.rows, tiling.tile_rows);
  choose_streams(&tiling, reduces);
  return tiling;
}

lk_tiling lk_tiling_of(const lk_chain *chain, const lk_shape *shape, int count,
                       const lk_dtype *dtypes, const lk_view *views) {
  return tiling_for(chain, shape, count, dtypes, views, false);
}

lk_tiling lk_tiling_of_node(const lk_cpu_request *request, const lk_chain *chain,
                            const lk_shape *shape) {
  int inputs = request->node->input_count;
  lk_dtype dtypes[LK_WALK_TENSORS];
  lk_view views[LK_WALK_TENSORS];
  for (int k = 0; k <= inputs; k++) {
    const lk_value_info *info = lk_operand_info(request, k ? k - 1 : inputs);
    dtypes[k] = info->type.dtype;
    views[k] = lk_broadcast_view(&info->type.shape, &info->view, shape);
    views[k].offset = 0; /* Launches get the address of element 0. */
  }
  bool reduces = !(request->node->op->traits & LK_POINTWISE);
  return tiling_for(chain, shape, inputs + 1, dtypes, views, reduces);
}

lk_tile_place lk_locate_tile(const lk_tiling *tiling, void *const *tensors, size_t number) {
  const lk_walk *walk = &tiling->walk;
  size_t column = number % tiling->across * tiling->tile_columns;
  size_t row = number / tiling->across % tiling->down * tiling->tile_rows;
  size_t block = number / tiling->across / tiling->down;
  lk_tile_place place = {.size = {LK_MIN(tiling->tile_rows, walk->rows - row),
                                  LK_MIN(tiling->tile_columns, walk->columns - column)}};
  for (int k = 0; k < tiling->tensor_count; k++) {
    const struct lk_walk_tensor *tensor = &walk->tensors[k];
    int64_t first = lk_view_locate(&walk->outer, &tensor->outer, block) +
                    (int64_t)row * tensor->row_stride + (int64_t)column * tensor->column_stride;
    place.corners[k] = (char *)tensors[k] + first * (int64_t)lk_dtype_size(tiling->dtypes[k]);
  }
  return place;
}

/* Whether the tiling only moves rows that are long enough to be taken as bytes. */
static bool moves_bytes(const lk_tiling *tiling) {
  const struct lk_walk_tensor *tensors = tiling->walk.tensors;
  return tiling->tensor_count == 2 && tiling->chain.step_count == 1 &&
         tiling->chain.steps[0].formula == LK_FORMULA_COPY &&
         tiling->dtypes[0] == tiling->dtypes[1] && is_direct(tiling->dtypes[0], &tensors[0]) &&
         is_direct(tiling->dtypes[1], &tensors[1]) && tiling->walk.rows > 1 &&
         tiling->walk.columns >= (size_t)2 * LK_LANES;
}

/* The processor would not find the next rows by itself, where they lie apart. */
static void move_rows(const lk_tiling *tiling, const lk_tile_place *place) {
  enum { AHEAD_BYTES = 4096 };
  const size_t size = lk_dtype_size(tiling->dtypes[0]);
  const size_t bytes = place->size.columns * size;
  const int64_t to_pitch = tiling->walk.tensors[0].row_stride * (int64_t)size;
  const int64_t from_pitch = tiling->walk.tensors[1].row_stride * (int64_t)size;
  const size_t ahead = lk_ceil_div(AHEAD_BYTES, bytes);
  for (int64_t row = 0; row < (int64_t)place->size.rows; row++) {
    char *to = place->corners[0] + row * to_pitch;
    char *from = place->corners[1] + row * from_pitch;
    size_t done = 0;
    for (; done + sizeof(lk_real) <= bytes; done += sizeof(lk_real)) {
      lk_fetch_early((lk_floats){to, true}, (ahead * (size_t)to_pitch + done) / 2);
      lk_fetch_early((lk_floats){from, true}, (ahead * (size_t)from_pitch + done) / 2);
      lk_store((lk_floats){to + done, false}, 0, LK_LANES,
               lk_load((lk_floats){from + done, false}, 0, LK_LANES));
    }
    if (done < bytes) memmove(to + done, from + done, bytes - done);
  }
}

void lk_run_tiles(const lk_tiling *tiling, const lk_cpu_call *call, void *const *tensors) {
  alignas(LK_ALIGNMENT) float buffer[LK_TILE];
  const struct lk_walk_tensor *out = &tiling->walk.tensors[0];
  const bool moves = moves_bytes(tiling);
  lk_range tiles =
      lk_part_of(call, lk_elements(&tiling->walk.outer) * tiling->down * tiling->across);
  for (size_t number = tiles.begin; number < tiles.end; number++) {
    lk_tile_place place = lk_locate_tile(tiling, tensors, number);
    if (moves) {
      move_rows(tiling, &place);
    } else if (is_direct(tiling->dtypes[0], out)) {
      lk_floats floats = {place.corners[0], tiling->dtypes[0] == LK_BF16};
      run_steps(tiling, &place, (lk_tile){floats, out->row_stride});
    } else {
      run_steps(tiling, &place, tile_in(buffer, place.size));
      lk_store_tile(tiling, &place, buffer);
    }
  }
}
