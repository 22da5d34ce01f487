/* A team per row. Each of its k passes finds the best element that ranks below the last one. */
#pragma once

#include "ops/cuda/kernels/teams.cuh"
#include "ops/shared/ranking.h"

/* Types that a float does not hold exactly are compared as they are. */
template <class T> struct contender {
  T value;
  int64_t index; /* -1 for none. */

  __forceinline__ bool beats(const contender &other) const {
    if (index < 0 || other.index < 0) return index >= 0;
    if constexpr (sizeof(T) == sizeof(float)) {
      return lk_rank_key(__float_as_uint(value), (uint32_t)index) >
             lk_rank_key(__float_as_uint(other.value), (uint32_t)other.index);
    } else {
      bool is_nan = value != value;
      if (is_nan != (other.value != other.value)) return is_nan;
      return value > other.value || (!(value < other.value) && index < other.index);
    }
  }
};

template <int W, int SIZE, class N, class X, class Values>
__forceinline__ void top_k(const lk_arguments &a, X *x, Values *values, int64_t *indices) {
  team<SIZE> own;
  if (own.job >= a.row.rows) return;
  X *row = x + own.job * a.row.width;
  contender<N> last = {0, -1};
  for (int64_t place = 0; place < a.row.k; place++) {
    contender<N> best = {0, -1};
    EACH_VECTOR(i, a.row.width) {
      vector<W, N> elements = load<W, N>(row, i);
      EACH_LANE(lane) {
        contender<N> next = {elements[lane], i + lane};
        if ((place == 0 || last.beats(next)) && next.beats(best)) best = next;
      }
    }
    auto at = [&](int64_t index) {
      return contender<N>{index < 0 ? N(0) : widen<N>(row[index]), index};
    };
    last = at(own.combined(best.index, [&](int64_t left, int64_t right) {
      return at(left).beats(at(right)) ? left : right;
    }));
    if (own.member != 0) continue;
    narrow(values[own.job * a.row.k + place], last.value);
    indices[own.job * a.row.k + place] = last.index;
  }
}
