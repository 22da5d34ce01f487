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

/* The same over a row of `width`, with a turn that is a constant where HELD is not 0. */
#define EACH_TURN(turn, index)                                                                     \
  _Pragma("unroll") for (int64_t turn = 0, index = own.member * W;                                 \
                         HELD ? turn < HELD : index < width;                                       \
                         turn++, index += SIZE * W) if (index < width)

/* A member's share of a row that is read several times. It stays in registers if it is HELD vectors
 * at most; with 0, each reading goes to the cache. */
template <int W, int SIZE, int HELD, class T> struct row_share {
  T *row;
  stored<W, T> held[HELD ? HELD : 1];

  __forceinline__ row_share(const team<SIZE> &own, T *rows, int64_t width) {
    row = is_present<T> ? rows + own.job * width : rows;
    if constexpr (HELD > 0) EACH_TURN(turn, i) held[turn] = fetch<W>(row, i);
  }

  __forceinline__ vector<W> at(int turn, int64_t index) const {
    if constexpr (HELD > 0) return widen_all(held[turn]);
    return load<W>(row, index);
  }
};

/* ---- Tiles of a matrix whose columns are summed: see lk_tiles ---- */

/* Sums go up the rows, since the kernel before has left the last ones in the cache. They leave the
 * first ones there for the kernel after. */
enum direction { DOWN, UP };

template <int W> struct tile {
  int64_t column, first_row, row_count;
  int lanes, row_step;
  bool is_inside;

  __forceinline__ tile(const lk_tiles &tiles, int64_t piece) {
    lanes = tiles.lanes;
    row_step = LK_BLOCK / lanes * gridDim.y;
    column = (piece * lanes + threadIdx.x % lanes) * W;
    is_inside = column < tiles.columns;
    first_row = (blockIdx.y * LK_BLOCK + threadIdx.x) / lanes;
    row_count = is_inside ? (tiles.rows - first_row + row_step - 1) / row_step : 0;
  }

  /* Calls use(row, vectors...) for each of this thread's rows, in up to three matrices of that
   * pitch. Several rows' loads are under way at once, and `use` may overwrite the one that it has.
   */
  template <direction WAY, class N = float, class Use, class A, class B = absent, class C = absent>
  __forceinline__ void walk(int64_t pitch, Use use, A *a, B *b = nullptr, C *c = nullptr) const {
    constexpr int BYTES = W * (sizeof(A) + is_present<B> * sizeof(B) + is_present<C> * sizeof(C));
    constexpr int DEPTH = BYTES <= 16 ? 4 : BYTES <= 48 ? 2 : 1;
    int64_t step = WAY == UP ? -row_step : row_step;
    int64_t row = WAY == UP ? first_row + (row_count - 1) * row_step : first_row;
#pragma unroll 1
    for (int64_t left = row_count; left > 0; left -= DEPTH, row += DEPTH * step) {
      stored<W, A> first[DEPTH];
      stored<W, B> second[DEPTH];
      stored<W, C> third[DEPTH];
#pragma unroll
      for (int k = 0; k < DEPTH; k++) {
        if (k >= left) break;
        int64_t at = (row + k * step) * pitch + column;
        first[k] = fetch<W>(a, at);
        second[k] = fetch<W>(b, at);
        third[k] = fetch<W>(c, at);
      }
#pragma unroll
      for (int k = 0; k < DEPTH; k++)
        if (k < left)
          use(row + k * step, widen_all<N>(first[k]), widen_all<N>(second[k]),
              widen_all<N>(third[k]));
    }
  }

  /* Combines the values down each column of the block, and returns whether this thread has the
   * result. All threads must call it, and only once. */
  template <class Combine = adding, int COUNT, class N>
  __forceinline__ bool combine_down(vector<COUNT, N> &values) const {
    __shared__ N warps[COUNT][LK_BLOCK];
#pragma unroll
    for (int k = 0; k < COUNT; k++) {
      for (int distance = LK_WARP / 2; distance >= lanes; distance /= 2)
        values[k] = Combine()(values[k], __shfl_xor_sync(0xFFFFFFFFU, values[k], distance));
      warps[k][threadIdx.x] = values[k];
    }
    __syncthreads();
    if (threadIdx.x >= lanes || !is_inside) return false;
#pragma unroll
    for (int k = 0; k < COUNT; k++) {
#pragma unroll
      for (int warp = 1; warp < LK_BLOCK / LK_WARP; warp++)
        values[k] = Combine()(values[k], warps[k][warp * LK_WARP + threadIdx.x]);
    }
    return true;
  }

  /* Stores the block's two sums per column, as [part][2][column]. */
  __forceinline__ void store_parts(float *parts, const lk_tiles &tiles, vector<W> first,
                                   vector<W> second) const {
    vector<2 * W> both;
    EACH_LANE(lane) {
      both[lane] = first[lane];
      both[W + lane] = second[lane];
    }
    if (!combine_down(both)) return;
    EACH_LANE(lane) {
      first[lane] = both[lane];
      second[lane] = both[W + lane];
    }
    store(parts, 2 * blockIdx.y * tiles.columns + column, first);
    store(parts, (2 * blockIdx.y + 1) * tiles.columns + column, second);
  }
};

/* Adds up what store_parts() left, with a block for LK_TOTAL_LANES columns. Returns whether this is
 * the one thread that should store a column's totals. */
__forceinline__ bool add_parts(float *parts, const lk_tiles &tiles, int64_t &column, double &first,
                               double &second) {
  tile<1> own({tiles.parts, tiles.columns, LK_TOTAL_LANES}, blockIdx.x);
  vector<2, double> sums = {};
  auto add = [&](int64_t, vector<1> left, vector<1> right, vector<1>) {
    sums[0] += left[0];
    sums[1] += right[0];
  };
  own.walk<DOWN>(2 * tiles.columns, add, parts, parts + tiles.columns);
  bool has_sums = own.combine_down(sums);
  column = own.column;
  first = sums[0];
  second = sums[1];
  return has_sums;
}
