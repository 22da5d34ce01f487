/* The two ways in which threads share a sum. Both add in an order that the shapes fix. */
#pragma once

#include "ops/cuda/kernels/vectors.cuh"

/* ---- Ways to combine values, with the value to start from ---- */

struct adding {
  template <class N> static __forceinline__ N start() {
    return 0;
  }
  template <class N> __forceinline__ N operator()(N left, N right) const {
    return left + right;
  }
};

/* NaN wins. */
struct maximizing {
  template <class N> static __forceinline__ N start() {
    if constexpr (is_real<N>) return -INFINITY;
    return INT64_MIN;
  }
  template <class N> __forceinline__ N operator()(N left, N right) const {
    return left > right || left != left ? left : right;
  }
};

/* ---- A warp, or a whole block, per job ---- */

template <int SIZE> struct team {
  int64_t job = thread_number() / SIZE;
  int member = threadIdx.x % SIZE;

  /* Every member must call these, and all get the result. */
  template <class N, class Combine> __forceinline__ N combined(N value, Combine combine) const {
#pragma unroll
    for (int distance = LK_WARP / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(0xFFFFFFFFU, value, distance));
    if constexpr (SIZE > LK_WARP) {
      __shared__ N warps[SIZE / LK_WARP];
      if (member % LK_WARP == 0) warps[member / LK_WARP] = value;
      __syncthreads();
      value = warps[0];
      for (int warp = 1; warp < SIZE / LK_WARP; warp++)
        value = combine(value, warps[warp]);
      __syncthreads();
    }
    return value;
  }

  template <class N> __forceinline__ N sum(N value) const {
    return combined(value, adding());
  }

  /* Passes over NaN. */
  __forceinline__ float largest(float value) const {
    return combined(value, [](float left, float right) { return fmax(left, right); });
  }
};

/* The first element of each of this member's vectors, in a row of `length`. */
#define EACH_VECTOR(index, length)                                                                 \
  for (int64_t index = own.member * W; index < (length); index += SIZE * W)

/* ---- Tiles of a matrix whose columns are summed: see lk_tiles ---- */

template <int W> struct tile {
  int64_t column, first_row, row_count;
  int lanes, row_step;
  bool is_inside;

  __forceinline__ tile(const lk_tiles &tiles, int64_t piece) {
    lanes = tiles.lanes;
    row_step = LK_BLOCK / lanes;
    column = (piece * lanes + threadIdx.x % lanes) * W;
    is_inside = column < tiles.columns;
    first_row = blockIdx.y * tiles.part_rows + threadIdx.x / lanes;
    int64_t end_row = (blockIdx.y + 1) * tiles.part_rows;
    if (end_row > tiles.rows) end_row = tiles.rows;
    row_count = is_inside ? (end_row - first_row + row_step - 1) / row_step : 0;
  }

  /* Stores `scale` times the block's sums from `to[start + column]` on. All threads must call it.
   */
  template <class Combine = adding, class N, class T>
  __forceinline__ void store_sums(T *to, int64_t start, vector<W, N> sums, N scale = 1) const {
    __shared__ N all[W][LK_BLOCK];
    for (int half = LK_BLOCK / 2; half >= lanes; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half)
        EACH_LANE(lane) all[lane][threadIdx.x] = sums[lane];
      __syncthreads();
      if (threadIdx.x < half)
        EACH_LANE(lane) sums[lane] = Combine()(sums[lane], all[lane][threadIdx.x + half]);
    }
    __syncthreads();
    EACH_LANE(lane) sums[lane] *= scale;
    if (threadIdx.x < lanes && is_inside) store(to, start + column, sums);
  }

  /* For two sums per column, as [part][2][column]. */
  __forceinline__ void store_parts(float *parts, const lk_tiles &tiles, vector<W> first,
                                   vector<W> second) const {
    store_sums(parts, 2 * blockIdx.y * tiles.columns, first);
    store_sums(parts, (2 * blockIdx.y + 1) * tiles.columns, second);
  }
};

/* It counts its turns, so that the loads of several can be under way at once. */
#define EACH_ROW(row)                                                                              \
  _Pragma("unroll 2") for (int64_t turn = 0, row = own.first_row; turn < own.row_count;            \
                           turn++, row += own.row_step)

/* Adds up what store_parts() left, with a warp per column. Returns whether this is the one thread
 * that should store the column's totals. */
__forceinline__ bool add_parts(const float *parts, const lk_tiles &tiles, int64_t &column,
                               double &first, double &second) {
  team<LK_WARP> own;
  column = own.job;
  if (column >= tiles.columns) return false;
  first = 0;
  second = 0;
  for (int64_t part = own.member; part < tiles.parts; part += LK_WARP) {
    first += parts[2 * part * tiles.columns + column];
    second += parts[(2 * part + 1) * tiles.columns + column];
  }
  first = own.sum(first);
  second = own.sum(second);
  return own.member == 0;
}
