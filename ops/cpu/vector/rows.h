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

/* Passes over NaN, which shows in the exponentials that follow. */
LK_INLINE float lk_row_max(lk_floats x, size_t width) {
  lk_real largest = lk_splat(-INFINITY);
  LK_EACH_VECTOR(width,
                 largest = lk_larger(lk_first_lanes(lk_load(x, i, n), n, -INFINITY), largest));
  return lk_lane_max(largest);
}

/* Returns the sum of exp(scale * (x - largest)), and writes the terms to `terms` unless it is NULL.
 */
LK_INLINE float lk_row_exp(lk_floats x, size_t width, float scale, float largest, float *terms) {
  lk_real sum = {0};
  LK_EACH_VECTOR(width, {
    lk_real term = lk_real_exp((lk_load(x, i, n) - largest) * scale);
    if (terms) lk_store(lk_fp32(terms), i, n, term);
    sum += lk_first_lanes(term, n, 0);
  });
  return lk_lane_sum(sum);
}

LK_INLINE float lk_row_dot(lk_floats a, lk_floats b, size_t width) {
  lk_real sum = {0};
  LK_EACH_VECTOR(width, sum += lk_load(a, i, n) * lk_load(b, i, n));
  return lk_lane_sum(sum);
}

LK_INLINE float lk_row_sum(lk_floats x, size_t width) {
  lk_real sum = {0};
  LK_EACH_VECTOR(width, sum += lk_load(x, i, n));
  return lk_lane_sum(sum);
}

LK_INLINE void lk_row_scale(lk_floats to, lk_floats from, size_t width, float factor) {
  LK_EACH_VECTOR(width, lk_store(to, i, n, lk_load(from, i, n) * factor));
}

#endif
