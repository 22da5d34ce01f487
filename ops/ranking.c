/* top_k(x): the attrs.index largest along the last axis, in descending order, and their int64
 * indices. Of equals the lower index comes first, and NaN is largest. */
#include "ops/ops.h"

#include <math.h>
#include <stdlib.h>

static lk_status top_k_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(in->dtype != LK_BOOL && in->shape.rank > 0,
             "the input must have an axis of numbers, but is %s%s", lk_dtype_name(in->dtype),
             LK_SHOW(in->shape));
  LK_REQUIRE(in->dtype != LK_U64, "it takes no uint64: cast the input first");
  int last = in->shape.rank - 1;
  int k = node->attrs.index;
  LK_REQUIRE(k >= 1 && (in->shape.dims[last] == LK_UNKNOWN || k <= in->shape.dims[last]),
             "k is %d, but must be from 1 to the last dim of %s", k, LK_SHOW(in->shape));
  out[0] = in[0];
  out[0].shape.dims[last] = k;
  out[1] = (lk_type){LK_I64, out[0].shape};
  return LK_OK;
}

typedef struct candidate {
  double real;
  int64_t integer, index;
} candidate;

static int by_rank(const void *left, const void *right) {
  const candidate *a = left;
  const candidate *b = right;
  if (!isnan(a->real) != !isnan(b->real)) return isnan(a->real) ? -1 : 1;
  if (a->real > b->real || a->integer > b->integer) return -1;
  if (a->real < b->real || a->integer < b->integer) return 1;
  return a->index < b->index ? -1 : 1;
}

static lk_status top_k_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  size_t width = (size_t)in->type.shape.dims[in->type.shape.rank - 1];
  size_t k = (size_t)node->attrs.index;
  bool is_float = lk_is_float(in->type.dtype);
  candidate *row = lk_calloc(width, sizeof *row);
  LK_ALLOCATED(row);
  for (size_t first = 0, next = 0; first < lk_size(in); first += width) {
    for (size_t i = 0; i < width; i++)
      row[i] = (candidate){lk_get(in, first + i), is_float ? 0 : lk_get_integer(in, first + i),
                           (int64_t)i};
    qsort(row, width, sizeof *row, by_rank);
    for (size_t i = 0; i < k; i++, next++) {
      if (is_float) lk_set(&out[0], next, row[i].real);
      if (!is_float) lk_store_integer(out[0].data, out[0].type.dtype, next, row[i].integer);
      lk_store_integer(out[1].data, LK_I64, next, row[i].index);
    }
  }
  free(row);
  return LK_OK;
}

static void top_k_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_attrs attrs = {.axis = -1, .batched = true, .shape = lk_shape_of(g, node->inputs[0])};
  dx[0] = lk_emit(g, &lk_op_scatter_add, &attrs, LK_INPUTS(dy, node->outputs[1]));
}

const lk_op_def lk_op_top_k = {
    .name = "top_k",
    .input_count = 1,
    .output_count = 2,
    .infer = top_k_infer,
    .grad = top_k_grad,
    .reference = top_k_reference,
    .sample_axis = lk_rows_sample_axis,
};

lk_value lk_top_k(lk_graph *g, lk_value x, int k, lk_value *indices) {
  lk_value outputs[2];
  lk_emit_all(g, &lk_op_top_k, &(lk_attrs){.index = k}, LK_INPUTS(x), outputs);
  if (indices) *indices = outputs[1];
  return outputs[0];
}
