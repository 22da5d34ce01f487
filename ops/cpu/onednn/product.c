#include "ops/cpu/product.h"

#include "ops/cpu/onednn/primitive.h"

#include <stdlib.h>

struct lk_product {
  lk_primitive primitive;
};

/* A dim of 1 may have any stride, but oneDNN wants a plain matrix's. */
static dnnl_memory_desc_t layout_of(lk_draft *draft, lk_matrix m) {
  if (m.columns == 1) m.column_stride = m.row_stride == 1 && m.rows > 1 ? m.rows : 1;
  if (m.rows == 1) m.row_stride = m.column_stride == 1 ? m.columns : 1;
  if (m.columns == 1 && m.row_stride == 1) m.column_stride = 1;
  return lk_draft_layout(draft, m.dtype, &LK_SHAPE(m.rows, m.columns),
                         (int64_t[]){m.row_stride, m.column_stride});
}

static lk_status create(lk_draft *draft, const lk_product_plan *plan, lk_product *product) {
  static const int ids[] = {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST, DNNL_ARG_BIAS};
  dnnl_memory_desc_t a = layout_of(draft, plan->a);
  dnnl_memory_desc_t b = layout_of(draft, plan->b);
  dnnl_memory_desc_t c = layout_of(draft, plan->c);
  dnnl_memory_desc_t bias =
      plan->has_bias ? layout_of(draft, (lk_matrix){LK_F32, 1, plan->c.columns, 0, 1}) : NULL;
  LK_TRY(draft->status);
  LK_DNNL(dnnl_matmul_primitive_desc_create(&draft->descriptor, draft->engine, a, b, bias, c,
                                            draft->attr));
  return lk_primitive_create(&product->primitive, draft, plan->has_bias ? 4 : 3, ids,
                             plan->callers);
}

lk_status lk_product_create(const lk_product_plan *plan, lk_product **out) {
  *out = NULL;
  lk_product *product = lk_calloc(1, sizeof *product);
  LK_ALLOCATED(product);
  lk_draft draft;
  lk_draft_begin(&draft, plan->threads, plan->adds);
  lk_status status = create(&draft, plan, product);
  lk_draft_end(&draft);
  if (status != LK_OK) {
    lk_product_destroy(product);
    return status;
  }
  *out = product;
  return LK_OK;
}

void lk_product_destroy(lk_product *product) {
  if (!product) return;
  lk_primitive_destroy(&product->primitive);
  free(product);
}

size_t lk_product_scratch_bytes(const lk_product *product) {
  return product->primitive.scratch_bytes;
}

bool lk_product_is_slow(const lk_product *product) {
  return product->primitive.is_reference;
}

lk_status lk_product_run(const lk_product *product, int caller, const void *a, const void *b,
                         void *c, const void *bias, void *scratch) {
  return lk_primitive_run(&product->primitive, caller,
                          (void *[]){(void *)a, (void *)b, c, (void *)bias}, scratch);
}
