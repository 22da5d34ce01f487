/* The optimizer in one pass over memory. What changes from step to step is read from device
 * memory, so that a recorded step stays valid. */
#pragma once

#define LK_REAL_TYPE float
#include "ops/cuda/kernels/vectors.cuh"
#include "ops/shared/scalar_formulas.h"

template <int W, class Gradient>
__forceinline__ void add_gradient(vector<W> &sum, Gradient *gradient, int64_t at) {
  vector<W> values = load<W>(gradient, at);
  EACH_LANE(lane) sum[lane] += values[lane];
}

template <int W, class Squares, class Copy, class First, class Second, class... Gradients>
__forceinline__ void update(const lk_arguments &a, double *factors, Squares *squares, float *master,
                            Copy *copy, First *first, Second *second, Gradients *...gradients) {
  __shared__ lk_update_terms shared_terms;
  if (threadIdx.x == 0)
    shared_terms =
        lk_update_terms_of(&a.update.rule, factors, (const double *)squares, a.update.square_count);
  __syncthreads();
  lk_update_terms terms = shared_terms;
  if (terms.skips) return;
  for (int64_t at = thread_number() * W; at < a.update.count;
       at += (int64_t)gridDim.x * LK_BLOCK * W) {
    vector<W> gradient = {};
    (add_gradient(gradient, gradients, at), ...);
    vector<W> weights = load<W>(master, at);
    vector<W> means = load<W>(first, at);
    vector<W> spreads = load<W>(second, at);
    EACH_LANE(lane) {
      if constexpr (is_present<Second>) {
        weights[lane] =
            lk_real_adam(&terms, weights[lane], gradient[lane], &means[lane], &spreads[lane]);
      } else {
        weights[lane] = lk_real_sgd(&terms, weights[lane], gradient[lane], &means[lane]);
      }
    }
    store(master, at, weights);
    store(copy, at, weights);
    store(first, at, means);
    store(second, at, spreads);
  }
}
