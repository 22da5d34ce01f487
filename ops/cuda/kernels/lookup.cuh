/* Lookups, and their gradient. Atomic additions would make its sums depend on timing, so it sorts
 * the indices, and adds up the rows that go to the same place in that order. */
#pragma once

#include "ops/cuda/kernels/vectors.cuh"

/* Gives -1 for an index out of range. */
__forceinline__ int64_t resolve_index(const lk_arguments &a, int64_t index) {
  int64_t dim = a.lookup.dim;
  if (index >= -dim && index < dim) return index < 0 ? index + dim : index;
  report(a, LK_BAD_INDEX, index, dim);
  return -1;
}

/* This thread's vector, in [table][position][column]. */
template <int W> struct looked_up {
  int64_t at, table, position, column;

  __forceinline__ looked_up(const lk_lookup_arguments &lookup) {
    at = thread_number() * W;
    column = at % lookup.width;
    position = at / lookup.width % lookup.index_count;
    table = at / lookup.width / lookup.index_count;
  }
};

template <int W, class T, class Index>
__forceinline__ void gather(const lk_arguments &a, T *table, Index *indices, T *rows) {
  looked_up<W> own(a.lookup);
  if (own.table >= a.lookup.tables) return;
  int64_t index =
      resolve_index(a, indices[a.lookup.is_batched ? own.table * a.lookup.index_count + own.position
                                                   : own.position]);
  stored<W, T> elements = {};
  if (index >= 0)
    elements =
        *(stored<W, T> *)(table + (own.table * a.lookup.dim + index) * a.lookup.width + own.column);
  *(stored<W, T> *)(rows + own.at) = elements;
}

/* ---- A bitonic sort of keys that hold an index above its position ---- */

constexpr int64_t NO_KEY = INT64_MAX;

template <int W, class Index>
__forceinline__ void make_keys(const lk_arguments &a, Index *indices, int64_t *keys) {
  int64_t position = thread_number();
  int64_t table = position / a.lookup.index_count;
  int64_t index = table < (a.lookup.is_batched ? a.lookup.tables : 1)
                      ? resolve_index(a, indices[position])
                      : -1;
  keys[position] = index < 0 ? NO_KEY : (table * a.lookup.dim + index) << 32 | position;
}

/* Orders pair number `pair` of those `stride` apart. keys[0] is number `first` of all. */
__forceinline__ void order_pair(int64_t *keys, int64_t first, int64_t pair, int64_t run,
                                int64_t stride) {
  int64_t low = 2 * pair - (pair & (stride - 1));
  int64_t left = keys[low];
  int64_t right = keys[low + stride];
  bool ascends = ((first + low) & run) == 0;
  if ((left > right) != ascends) return;
  keys[low] = right;
  keys[low + stride] = left;
}

template <int W> __forceinline__ void sort_across_tiles(const lk_arguments &a, int64_t *keys) {
  order_pair(keys, 0, thread_number(), a.lookup.run, a.lookup.stride);
}

/* The stages of one run that stay within a tile. The first launch does all shorter runs too. */
template <int W> __forceinline__ void sort_within_tiles(const lk_arguments &a, int64_t *keys) {
  __shared__ int64_t tile[LK_SORT_TILE];
  int64_t first = (int64_t)blockIdx.x * LK_SORT_TILE;
  for (int i = threadIdx.x; i < LK_SORT_TILE; i += LK_BLOCK)
    tile[i] = keys[first + i];
  __syncthreads();
  for (int64_t run = a.lookup.run == LK_SORT_TILE ? 2 : a.lookup.run; run <= a.lookup.run;
       run *= 2) {
    for (int64_t stride = (run < LK_SORT_TILE ? run : LK_SORT_TILE) / 2; stride > 0; stride /= 2) {
      for (int pair = threadIdx.x; pair < LK_SORT_TILE / 2; pair += LK_BLOCK)
        order_pair(tile, first, pair, run, stride);
      __syncthreads();
    }
  }
  for (int i = threadIdx.x; i < LK_SORT_TILE; i += LK_BLOCK)
    keys[first + i] = tile[i];
}

__forceinline__ int64_t smaller(int64_t left, int64_t right) {
  return left < right ? left : right;
}

/* Where the sorted keys with the index of key `first` end. */
__forceinline__ int64_t end_of_equals(const int64_t *keys, int64_t first, int64_t count) {
  int64_t last = first;
  auto reaches = [&](int64_t step) {
    return last + step < count && keys[last + step] >> 32 == keys[first] >> 32;
  };
  int64_t step = 1;
  for (; reaches(step); step *= 2)
    last += step;
  for (step /= 2; step > 0; step /= 2)
    if (reaches(step)) last += step;
  return last + 1;
}

/* With their end known, the loads of several rows can be under way at once. */
template <int W, class Rows>
__forceinline__ void add_listed(vector<W> &sums, const lk_lookup_arguments &lookup,
                                const looked_up<W> &own, Rows *rows, const int64_t *keys,
                                int64_t end) {
#pragma unroll 4
  for (int64_t i = own.position; i < end; i++) {
    int64_t row = own.table * lookup.index_count + (keys[i] & 0xFFFFFFFF);
    vector<W> values = load<W>(rows, row * lookup.width + own.column);
    EACH_LANE(lane) sums[lane] += values[lane];
  }
}

/* A frequent index, such as a text's space, would keep one thread at work long after the rest. So
 * the keys are cut into stretches, and this sums the rows that carry a run on into each. */
template <int W, class Rows>
__forceinline__ void add_stretches(const lk_arguments &a, Rows *rows, int64_t *keys,
                                   float *carried) {
  lk_lookup_arguments stretches = a.lookup;
  stretches.index_count = (a.lookup.index_count - 1) / LK_STRETCH;
  looked_up<W> own(stretches);
  own.position = (own.position + 1) * LK_STRETCH;
  if (own.table >= a.lookup.tables || keys[own.position] == NO_KEY ||
      keys[own.position - 1] >> 32 != keys[own.position] >> 32)
    return;
  int64_t limit = smaller(own.position + LK_STRETCH, a.lookup.index_count);
  vector<W> sums = {};
  add_listed(sums, a.lookup, own, rows, keys, end_of_equals(keys, own.position, limit));
  store(carried, own.at, sums);
}

template <int W, class Rows, class Table>
__forceinline__ void add_rows(const lk_arguments &a, Rows *rows, int64_t *keys, float *carried,
                              Table *table) {
  const lk_lookup_arguments &lookup = a.lookup;
  looked_up<W> own(lookup);
  if (own.table >= lookup.tables || keys[own.position] == NO_KEY) return;
  int64_t index = keys[own.position] >> 32;
  if (own.position > 0 && keys[own.position - 1] >> 32 == index) return;
  int64_t to = (own.table * lookup.dim + index) * lookup.width + own.column;
  vector<W> sums = load<W>(table, to);
  int64_t end = end_of_equals(keys, own.position, lookup.index_count);
  int64_t stretch = own.position / LK_STRETCH;
  add_listed(sums, lookup, own, rows, keys, smaller(end, (stretch + 1) * LK_STRETCH));
  int64_t first = own.table * ((lookup.index_count - 1) / LK_STRETCH);
#pragma unroll 4
  for (; stretch < (end - 1) / LK_STRETCH; stretch++) {
    vector<W> values = load<W>(carried, (first + stretch) * lookup.width + own.column);
    EACH_LANE(lane) sums[lane] += values[lane];
  }
  store(table, to, sums);
}

/* ---- link_indices. Among the sorted keys, those for one place are neighbours. ---- */

template <int W>
__forceinline__ void clear_links(const lk_arguments &a, int64_t *last, int64_t *previous) {
  int64_t at = thread_number();
  if (at < a.lookup.tables * a.lookup.dim) last[at] = -1;
  if (at < a.lookup.tables * a.lookup.index_count) previous[at] = -1;
}

template <int W>
__forceinline__ void link_keys(const lk_arguments &a, int64_t *keys, int64_t *last,
                               int64_t *previous) {
  int64_t at = thread_number();
  int64_t count = a.lookup.tables * a.lookup.index_count;
  if (at >= count || keys[at] == NO_KEY) return;
  int64_t place = keys[at] >> 32;
  int64_t position = keys[at] & 0xFFFFFFFF;
  if (at > 0 && keys[at - 1] >> 32 == place)
    previous[position] = (keys[at - 1] & 0xFFFFFFFF) % a.lookup.index_count;
  if (at + 1 == count || keys[at + 1] >> 32 != place) last[place] = position % a.lookup.index_count;
}
