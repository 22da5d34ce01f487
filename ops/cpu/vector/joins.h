/* What reductions share. A `join` is the formula ADD, MAXIMUM or MUL, and a constant wherever speed
 * matters. NaN wins a maximum. */
#ifndef LK_OPS_CPU_VECTOR_JOINS_H
#define LK_OPS_CPU_VECTOR_JOINS_H

#include "ops/chain.h"
#include "ops/cpu/vector/vector.h"

/* What is done to each element on its way from memory. */
typedef enum lk_term { LK_AS_IT_IS, LK_NEGATED, LK_SQUARED } lk_term;

LK_INLINE lk_real lk_load_term(lk_term term, lk_floats from, size_t index, size_t count) {
  lk_real values = lk_load(from, index, count);
  if (term == LK_SQUARED) return values * values;
  return term == LK_NEGATED ? -values : values;
}

LK_INLINE float lk_neutral_of(lk_formula join) {
  if (join == LK_FORMULA_MAXIMUM) return -INFINITY;
  return join == LK_FORMULA_MUL ? 1 : 0;
}

/* This one may pass over a NaN. */
LK_INLINE lk_real lk_join_numbers(lk_formula join, lk_real a, lk_real b) {
  if (join == LK_FORMULA_MAXIMUM) return lk_larger(a, b);
  return join == LK_FORMULA_MUL ? a * b : a + b;
}

LK_INLINE lk_real lk_join(lk_formula join, lk_real a, lk_real b) {
  lk_real joined = lk_join_numbers(join, a, b);
  return join == LK_FORMULA_MAXIMUM ? lk_pick(lk_is_nan(a), a, joined) : joined;
}

LK_INLINE float lk_join_two(lk_formula join, float a, float b) {
  return lk_join(join, lk_splat(a), lk_splat(b))[0];
}

LK_INLINE void lk_join_into(lk_formula join, lk_term term, float *totals, lk_floats from,
                            size_t count) {
  const lk_floats to = lk_fp32(totals);
  LK_EACH_VECTOR(
      count, lk_store(to, i, n, lk_join(join, lk_load(to, i, n), lk_load_term(term, from, i, n))));
}

/* `totals` has room for whole vectors. */
LK_INLINE void lk_start_totals(lk_formula join, float *totals, size_t count) {
  for (size_t i = 0; i < count; i += LK_LANES)
    lk_store(lk_fp32(totals), i, LK_LANES, lk_splat(lk_neutral_of(join)));
}

static inline bool lk_has_nan(lk_floats line, size_t length) {
  lk_mask found = {0};
  LK_EACH_VECTOR(length, found |= lk_is_nan(lk_load(line, i, n)));
  return lk_any_lane(found);
}

/* Several totals take turns, so that a step need not wait for the one before. */
LK_INLINE float lk_join_line(lk_formula join, lk_term term, lk_floats line, size_t length) {
  enum { TURNS = 4, ROUND = TURNS * LK_LANES };
  const lk_real neutral = lk_splat(lk_neutral_of(join));
  lk_real totals[TURNS] = {neutral, neutral, neutral, neutral};
  lk_real sum = {0}; /* For a maximum, the cheapest sign that there may be a NaN. */
  size_t done = 0;
  for (; done + ROUND <= length; done += ROUND) {
    lk_real values[TURNS];
    LK_UNROLLED
    for (size_t turn = 0; turn < TURNS; turn++) {
      values[turn] = lk_load_term(term, line, done + turn * LK_LANES, LK_LANES);
      totals[turn] = lk_join_numbers(join, totals[turn], values[turn]);
    }
    sum += (values[0] + values[1]) + (values[2] + values[3]);
  }
  lk_real total = lk_join_numbers(join, lk_join_numbers(join, totals[0], totals[1]),
                                  lk_join_numbers(join, totals[2], totals[3]));
  LK_EACH_VECTOR(length - done, {
    lk_real values = lk_load_term(term, line, done + i, n);
    total = lk_join_numbers(join, total, lk_first_lanes(values, n, lk_neutral_of(join)));
    sum += values;
  });
  if (join == LK_FORMULA_ADD) return lk_lane_sum(total);
  if (join == LK_FORMULA_MUL) return lk_lane_product(total);
  return lk_any_lane(lk_is_nan(sum)) && lk_has_nan(line, length) ? NAN : lk_lane_max(total);
}

#endif
