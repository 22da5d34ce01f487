/* One matrix product of fixed shapes, c = a * b, for kernels to build on. */
#ifndef LK_OPS_CPU_PRODUCT_H
#define LK_OPS_CPU_PRODUCT_H

#include "ops/cpu/cpu.h"

/* One of the two strides is 1. */
typedef struct lk_matrix {
  lk_dtype dtype;
  int64_t rows, columns, row_stride, column_stride;
} lk_matrix;

static inline lk_matrix lk_transposed(lk_matrix m) {
  return (lk_matrix){m.dtype, m.columns, m.rows, m.column_stride, m.row_stride};
}

static inline lk_matrix lk_one_matrix(const lk_matrices *m, lk_dtype dtype) {
  return (lk_matrix){dtype, m->rows, m->columns, m->row_stride, m->column_stride};
}

typedef struct lk_product_plan {
  lk_matrix a, b, c;
  bool has_bias, adds; /* An fp32 bias per column, and a sum into c. */
  int threads;         /* That one run uses. */
  int callers;         /* That may run it at once. */
} lk_product_plan;

typedef struct lk_product lk_product;

/* Destroying accepts NULL. */
lk_status lk_product_create(const lk_product_plan *plan, lk_product **out);
void lk_product_destroy(lk_product *product);

size_t lk_product_scratch_bytes(const lk_product *product);
bool lk_product_is_slow(const lk_product *product);
lk_status lk_product_run(const lk_product *product, int caller, const void *a, const void *b,
                         void *c, const void *bias, void *scratch);

#endif
