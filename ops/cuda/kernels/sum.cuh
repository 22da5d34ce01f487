/* Sums or maxima over any axes of a dense tensor, in the type N. Each part writes a whole output of
 * its own, and where there are several, a second launch adds those. Optional factors lie as the
 * tensor does, and multiply it first. */
#pragma once

#include "ops/cuda/kernels/teams.cuh"

template <int W, class N, class Combine, class In, class Factors, class Out>
__forceinline__ void sum_across_lines(const lk_arguments &a, In *x, Factors *factors, Out *sums) {
  const lk_sum_arguments &job = a.sum;
  int64_t pieces = gridDim.x / job.kept.count;
  int64_t kept = blockIdx.x / pieces;
  tile<W> own(job.tiles, blockIdx.x % pieces);
  int64_t first = locate<1>(job.kept, kept)[0];
  vector<W, N> totals;
  EACH_LANE(lane) totals[lane] = Combine::template start<N>();
  auto add = [&](int64_t, vector<W, N> values, vector<W, N> weights, auto...) {
    if constexpr (is_present<Factors>) EACH_LANE(lane) values[lane] *= weights[lane];
    EACH_LANE(lane) totals[lane] = Combine()(totals[lane], values[lane]);
  };
  /* The usual case, a bias's gradient, has its lines evenly apart. */
  if (job.summed.rank == 1) {
    own.template walk<UP, N>(job.summed.strides[0][0], add, x + first,
                             is_present<Factors> ? factors + first : factors);
  } else {
#pragma unroll 1
    for (int64_t turn = 0; turn < own.row_count; turn++) {
      int64_t at =
          first + own.column + locate<1>(job.summed, own.first_row + turn * own.row_step)[0];
      add(turn, load<W, N>(x, at), load<W, N>(factors, at));
    }
  }
  if (!own.template combine_down<Combine>(totals)) return;
  EACH_LANE(lane) totals[lane] *= (N)job.scale;
  store(sums, (blockIdx.y * job.kept.count + kept) * job.tiles.columns + own.column, totals);
}

template <int W, class N, class Combine, int SIZE, class In, class Factors, class Out>
__forceinline__ void sum_along_lines(const lk_arguments &a, In *x, Factors *factors, Out *sums) {
  const lk_sum_arguments &job = a.sum;
  team<SIZE> own;
  if (own.job >= job.kept.count) return;
  int64_t first = locate<1>(job.kept, own.job)[0];
  int64_t length = job.tiles.columns;
  N total = Combine::template start<N>();
  for (int64_t i = ((int64_t)blockIdx.y * SIZE + own.member) * W; i < job.tiles.rows * length;
       i += (int64_t)gridDim.y * SIZE * W) {
    int64_t line = job.tiles.rows > 1 ? i / length : 0;
    int64_t at = first + locate<1>(job.summed, line)[0] + i - line * length;
    vector<W, N> values = load<W, N>(x, at);
    vector<W, N> weights = load<W, N>(factors, at);
    if constexpr (is_present<Factors>) EACH_LANE(lane) values[lane] *= weights[lane];
    EACH_LANE(lane) total = Combine()(total, values[lane]);
  }
  total = own.combined(total, Combine());
  if (own.member == 0) narrow(sums[blockIdx.y * job.kept.count + own.job], total * (N)job.scale);
}
