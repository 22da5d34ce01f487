/* Kernels that make each element from the same element of their inputs. The program defines
 * LK_REAL_TYPE, and for a chain a function over its inputs' values. */
#pragma once

#include "ops/cuda/kernels/vectors.cuh"
#include "ops/shared/pointwise.h"
#include "ops/shared/scalar_formulas.h"

#define DEFINE_FORMULA(name, expression)                                                           \
  __forceinline__ lk_real formula_##name(lk_real a, lk_real b, lk_real c) {                        \
    return expression;                                                                             \
  }
LK_FORMULAS(DEFINE_FORMULA)

template <int FORMULA>
__forceinline__ int64_t on_integers(const lk_arguments &arguments, int64_t a, int64_t b,
                                    int64_t c) {
  int64_t result = 0;
  if (!lk_integer_formula((lk_formula)FORMULA, a, b, c, &result))
    report(arguments, LK_ZERO_DIVISOR, a, 0);
  return result;
}

template <int W, class N, class T>
__forceinline__ vector<W, N> load_or_repeat(T *from, int64_t index, bool repeats) {
  if (!repeats) return load<W, N>(from, index);
  vector<W, N> values;
  N value = widen<N>(from[index]);
  EACH_LANE(lane) values[lane] = value;
  return values;
}

/* Bit k of REPEATS is set if input k has one value for a whole vector. */
template <int W, class N, unsigned REPEATS, N (*FUNCTION)(const lk_arguments &, const N *),
          class Out, class... In>
__forceinline__ void chain(const lk_arguments &a, Out *out, In *...in) {
  constexpr int COUNT = sizeof...(In);
  if (thread_number() >= a.map.axes.count) return;
  vector<COUNT + 1, int64_t> places = locate<COUNT + 1, W>(a.map.axes, thread_number());
  vector<W, N> inputs[COUNT];
  int next = 0;
  ((inputs[next] = load_or_repeat<W, N>(in, places[next + 1], REPEATS >> next & 1), next++), ...);

  vector<W, N> results;
  EACH_LANE(lane) {
    N x[COUNT];
#pragma unroll
    for (int k = 0; k < COUNT; k++)
      x[k] = inputs[k][lane];
    results[lane] = FUNCTION(a, x);
  }
  store(out, places[0], results);
}

/* The axes' first tensor is the memory of both operands, and the second the logical order. */
template <int W, class In, class Out>
__forceinline__ void random_drop(const lk_arguments &a, In *x, int64_t *key, Out *y) {
  if (thread_number() >= a.map.axes.count) return;
  vector<2, int64_t> places = locate<2, W>(a.map.axes, thread_number());
  lk_mask_origin origin = lk_mask_origin_of(key, a.map.layer, a.map.sample_size);
  vector<W> values = load<W>(x, places[0]);
  EACH_LANE(lane) {
    uint32_t draw = lk_draw_at(origin, places[1] + lane * a.map.axes.strides[1][0]);
    float kept = draw < a.map.threshold ? 0 : values[lane] * a.map.scale;
    values[lane] = a.map.draws ? (float)(draw >> LK_SPARE_DRAW_BITS) * LK_DRAW_UNIT : kept;
  }
  store(y, places[0], values);
}
