/* For kernels that treat each row of the last axis by itself. */
#ifndef LK_OPS_CPU_VECTOR_ROWS_H
#define LK_OPS_CPU_VECTOR_ROWS_H

#include "ops/cpu/vector/vector.h"

typedef struct lk_row_kernel {
  lk_cpu_kernel cpu;
  size_t rows, width;
} lk_row_kernel;

/* Takes the rows from operand 0, and gives each part `room` fp32 rows of workspace. */
static inline void lk_split_rows(const lk_cpu_request *request, lk_cpu_kernel *cpu, size_t room) {
  lk_row_kernel *kernel = (lk_row_kernel *)cpu;
  const lk_shape *shape = &lk_operand_info(request, 0)->type.shape;
  kernel->width = (size_t)shape->dims[shape->rank - 1];
  kernel->rows = lk_span(shape, 0, shape->rank - 1);
  lk_cpu_split(request, cpu, lk_elements(shape), room * kernel->width * sizeof(float));
}

LK_INLINE size_t lk_row_width(const lk_cpu_call *call) {
  return ((const lk_row_kernel *)call->kernel)->width;
}

LK_INLINE lk_range lk_own_rows(const lk_cpu_call *call) {
  return lk_part_of(call, ((const lk_row_kernel *)call->kernel)->rows);
}

LK_INLINE lk_floats lk_row_of(const lk_cpu_call *call, int operand, size_t row) {
  return lk_skip(lk_operand(call, operand), (int64_t)(row * lk_row_width(call)));
}

/* Four partial results that take turns, so that a step need not wait for the one before. */
typedef struct lk_turns {
  lk_real next, second, third, last;
} lk_turns;

LK_INLINE void lk_add_in_turn(lk_turns *sums, lk_real values) {
  *sums = (lk_turns){sums->second, sums->third, sums->last, sums->next + values};
}

LK_INLINE float lk_sum_of_turns(lk_turns sums) {
  return lk_lane_sum((sums.next + sums.second) + (sums.third + sums.last));
}

LK_INLINE void lk_compare_in_turn(lk_turns *best, lk_real values) {
  *best = (lk_turns){best->second, best->third, best->last, lk_larger(values, best->next)};
}

LK_INLINE float lk_max_of_turns(lk_turns best) {
  return lk_lane_max(
      lk_larger(lk_larger(best.next, best.second), lk_larger(best.third, best.last)));
}

/* Passes over NaN, which shows in the exponentials that follow. */
LK_INLINE float lk_row_max(lk_floats x, size_t width) {
  const lk_real lowest = lk_splat(-INFINITY);
  lk_turns best = {lowest, lowest, lowest, lowest};
  LK_EACH_VECTOR(width, lk_compare_in_turn(&best, lk_first_lanes(lk_load(x, i, n), n, -INFINITY)));
  return lk_max_of_turns(best);
}

/* exp(x * scale), for a softmax's terms. Rounding the exponent costs the small ones a few digits,
 * and saves a third of the work. The polynomial is a minimax fit of 2^f on [0, 1], within 1e-7. */
LK_INLINE lk_real lk_softmax_term(lk_real x, float scale) {
#ifdef __AVX512F__
  lk_real power = x * (scale * (float)M_LOG2E);
  lk_real f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  lk_real series = (f * 0.00186713098F + 0.00901702791F) * f + 0.0557999164F;
  series = ((series * f + 0.240164444F) * f + 0.693151295F) * f + 1.0F;
  __mmask16 is_normal = _mm512_cmp_ps_mask(power, lk_splat(-122), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(is_normal, series, power);
#else
  return lk_real_exp(x * scale);
#endif
}

/* Returns the sum of exp(scale * (x - largest)), and writes the terms to `terms` unless it is NULL.
 */
LK_INLINE float lk_row_exp(lk_floats x, size_t width, float scale, float largest, float *terms) {
  lk_real sum = {0};
  LK_EACH_VECTOR(width, {
    lk_real term = lk_softmax_term(lk_load(x, i, n) - largest, scale);
    if (terms) lk_store(lk_fp32(terms), i, n, term);
    sum += lk_first_lanes(term, n, 0);
  });
  return lk_lane_sum(sum);
}

LK_INLINE float lk_row_dot(lk_floats a, lk_floats b, size_t width) {
  lk_turns sums = {0};
  LK_EACH_VECTOR(width, lk_add_in_turn(&sums, lk_load(a, i, n) * lk_load(b, i, n)));
  return lk_sum_of_turns(sums);
}

LK_INLINE float lk_row_sum(lk_floats x, size_t width) {
  lk_turns sums = {0};
  LK_EACH_VECTOR(width, lk_add_in_turn(&sums, lk_load(x, i, n)));
  return lk_sum_of_turns(sums);
}

LK_INLINE void lk_row_scale(lk_floats to, lk_floats from, size_t width, float factor) {
  LK_EACH_VECTOR(width, lk_store(to, i, n, lk_load(from, i, n) * factor));
}

#endif
