/* cosine_similarity(x, y): of each row of x with that of y, or with y's only one. Rows are
 * flattened, and each norm is at least 1e-8. */
#include "ops/ops.h"

static const double least_norm = 1e-8;

static lk_status similarity_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the left operand"));
  LK_REQUIRE(in->shape.rank >= 2, "the left operand must have rank 2 or more, but is %s",
             LK_SHOW(in->shape));
  lk_shape like = in->shape;
  if (in[1].shape.rank > 0 && in[1].shape.dims[0] == 1) like.dims[0] = 1;
  *out = (lk_type){in->dtype, LK_SHAPE(in->shape.dims[0], 1)};
  return lk_require_type(&in[1], in->dtype, like, "the right operand, unless it has one row,");
}

static lk_value row_dot(lk_graph *g, lk_value a, lk_value b) {
  return lk_sum_axes(g, lk_mul(g, a, b), LK_BIT(1), 1);
}

/* The floor comes before the root, whose slope at 0 is infinite. */
static lk_value row_norm(lk_graph *g, lk_value x) {
  lk_value squares = row_dot(g, x, x);
  return lk_sqrt(g, lk_maximum(g, squares, lk_number(g, x, least_norm * least_norm)));
}

static void similarity_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_dtype dtype = lk_dtype_of(g, node->inputs[0]);
  lk_value rows[2];
  lk_value norms[2];
  for (int i = 0; i < 2; i++) {
    rows[i] = lk_cast(g, lk_flatten(g, node->inputs[i], 1), lk_is_half(dtype) ? LK_F32 : dtype);
    norms[i] = row_norm(g, rows[i]);
  }
  lk_value dot = row_dot(g, rows[0], rows[1]);
  out[0] = lk_cast(g, lk_div(g, dot, lk_mul(g, norms[0], norms[1])), dtype);
}

const lk_op_def lk_op_cosine_similarity = {
    .name = "cosine_similarity",
    .input_count = 2,
    .output_count = 1,
    .traits = LK_SUGAR,
    .infer = similarity_infer,
    .expand = similarity_expand,
};

lk_value lk_cosine_similarity(lk_graph *g, lk_value x, lk_value y) {
  return lk_emit(g, &lk_op_cosine_similarity, NULL, LK_INPUTS(x, y));
}
