/* Matrix products. attrs.transpose_a and attrs.transpose_b swap an operand's last two axes. */
#include "ops/ops.h"

typedef struct matrix {
  lk_shape batch;
  int64_t rows, columns;
} matrix;

/* A vector counts as a row if it is on the left, and as a column if it is on the right. */
static matrix matrix_of(const lk_shape *shape, bool transposed, bool on_left) {
  if (shape->rank == 1)
    return on_left ? (matrix){.rows = 1, .columns = shape->dims[0]}
                   : (matrix){.rows = shape->dims[0], .columns = 1};
  matrix out = {*shape, shape->dims[shape->rank - 2 + transposed],
                shape->dims[shape->rank - 1 - transposed]};
  out.batch.rank -= 2;
  return out;
}

static lk_status product_infer(lk_node *node, const lk_type *in, lk_type *out) {
  const lk_shape *left = &in[0].shape;
  const lk_shape *right = &in[1].shape;
  LK_TRY(lk_require_float(in, "the left operand"));
  LK_TRY(lk_require_type(&in[1], in->dtype, *right, "the right operand"));
  LK_REQUIRE(left->rank > 0 && right->rank > 0, "%s times %s: neither may be a scalar",
             LK_SHOW(*left), LK_SHOW(*right));
  matrix a = matrix_of(left, node->attrs.transpose_a, true);
  matrix b = matrix_of(right, node->attrs.transpose_b, false);
  LK_REQUIRE(lk_dims_agree(a.columns, b.rows), "%s%s times %s%s: the inner dims differ",
             LK_SHOW(*left), node->attrs.transpose_a ? " transposed" : "", LK_SHOW(*right),
             node->attrs.transpose_b ? " transposed" : "");
  out->dtype = in->dtype;
  LK_TRY(lk_context(lk_broadcast(&a.batch, &b.batch, &out->shape), "the batch dims"));
  if (left->rank > 1) out->shape.dims[out->shape.rank++] = a.rows;
  if (right->rank > 1) out->shape.dims[out->shape.rank++] = b.columns;
  return LK_OK;
}

/* ---- gemm(a, b, bias, addend): operands of equal rank, at least 2 ---- */

static lk_status gemm_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_rank(&in[0], LK_MAX(in[0].shape.rank, 2), "the left operand"));
  LK_TRY(lk_require_rank(&in[1], in[0].shape.rank, "the right operand"));
  LK_TRY(product_infer(node, in, out));
  return lk_check_epilogue(node, in, out);
}

lk_matrices lk_matrices_of(const lk_shape *shape, const lk_view *view, bool transposed,
                           const lk_shape *product) {
  int last = shape->rank - 1;
  matrix own = matrix_of(shape, transposed, true);
  lk_shape batch = *product;
  batch.rank -= 2;
  lk_matrices out = {
      batch,       lk_broadcast_view(&own.batch, view, &batch), own.rows,
      own.columns, view->strides[last - 1 + transposed],        view->strides[last - transposed]};
  out.batch_view.offset = 0;
  return out;
}

static lk_matrices dense_matrices(const lk_tensor *operand, bool transposed, const lk_tensor *out) {
  lk_view view = lk_dense_view(&operand->type.shape, NULL);
  return lk_matrices_of(&operand->type.shape, &view, transposed, &out->type.shape);
}

static lk_status gemm_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_matrices a = dense_matrices(&in[0], node->attrs.transpose_a, out);
  lk_matrices b = dense_matrices(&in[1], node->attrs.transpose_b, out);
  size_t rows = (size_t)a.rows;
  size_t columns = (size_t)b.columns;
  for (size_t i = 0; i < lk_size(out); i++) {
    size_t batch = i / columns / rows;
    int64_t left = lk_view_locate(&a.batch, &a.batch_view, batch) +
                   (int64_t)(i / columns % rows) * a.row_stride;
    int64_t right =
        lk_view_locate(&b.batch, &b.batch_view, batch) + (int64_t)(i % columns) * b.column_stride;
    double sum = 0;
    for (int64_t k = 0; k < a.columns; k++)
      sum += lk_get(&in[0], (size_t)(left + k * a.column_stride)) *
             lk_get(&in[1], (size_t)(right + k * b.row_stride));
    lk_finish_element(node, in, out, i, sum);
  }
  return LK_OK;
}

static int gemm_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  int last = lk_rank_of(g, node->outputs[0]) - 1;
  if (input > 1) return LK_MIXES_SAMPLES;
  if (axis < last - 1) return axis;
  int kept = input == 0 ? last - 1 + node->attrs.transpose_a : last - node->attrs.transpose_b;
  return axis == kept ? last - 1 + input : LK_MIXES_SAMPLES;
}

/* Each gradient comes out the way its operand is stored, so a weight's needs no transposing. */
static void gemm_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_value a = node->inputs[0];
  lk_value b = node->inputs[1];
  bool flip_a = node->attrs.transpose_a;
  bool flip_b = node->attrs.transpose_b;
  dx[1] = flip_b ? lk_gemm(g, dy, true, a, flip_a) : lk_gemm(g, a, !flip_a, dy, false);
  dx[0] = flip_a ? lk_gemm(g, b, flip_b, dy, true) : lk_gemm(g, dy, false, b, !flip_b);
}

static double gemm_multiply_adds(const lk_graph *g, const lk_node *node) {
  int64_t depth = lk_dim(g, node->inputs[0], node->attrs.transpose_a ? -2 : -1);
  return (double)lk_size_of(g, node->outputs[0]) * (double)depth;
}

const lk_op_def lk_op_gemm = {
    .name = "gemm",
    .input_count = 4,
    .output_count = 1,
    .optional_inputs = LK_BIT(2) | LK_BIT(3),
    .infer = gemm_infer,
    .grad = gemm_grad,
    .reference = gemm_reference,
    .sample_axis = gemm_sample_axis,
    .multiply_adds = gemm_multiply_adds,
    .input_layouts = {LK_MATRICES, LK_MATRICES},
    .low_inputs = LK_BIT(0) | LK_BIT(1),
    .full_inputs = LK_BIT(2),
    .bias_input = 2,
    .bias_axis = -1,
    .addend_input = 3,
    .in_place_inputs = LK_BIT(3),
};

lk_value lk_gemm(lk_graph *g, lk_value a, bool transpose_a, lk_value b, bool transpose_b) {
  lk_attrs attrs = {.transpose_a = transpose_a, .transpose_b = transpose_b};
  return lk_emit(g, &lk_op_gemm, &attrs, LK_INPUTS(a, b));
}

/* ---- matmul(a, b): NumPy's rules ---- */

static lk_value with_rank(lk_graph *g, lk_value x, int rank) {
  lk_shape shape = {.rank = rank};
  for (int back = 1; back <= rank; back++)
    shape.dims[rank - back] = lk_dim(g, x, -back);
  return lk_reshape(g, x, shape);
}

static void matmul_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value a = node->inputs[0];
  lk_value b = node->inputs[1];
  lk_node copy = *node;
  lk_type result = {0};
  lk_graph_fail(
      g, product_infer(&copy, (lk_type[]){lk_info(g, a)->type, lk_info(g, b)->type}, &result));

  bool transpose_b = lk_rank_of(g, b) == 1;
  const lk_node *transpose = lk_made_by(g, b, &lk_op_transpose);
  if (transpose && lk_rank_of(g, b) == 2 && transpose->attrs.axes[0] == 1) {
    b = transpose->inputs[0];
    transpose_b = true;
  }
  /* Against a single matrix, the whole batch is one tall operand. */
  if (lk_rank_of(g, b) <= 2) a = lk_flatten(g, a, lk_rank_of(g, a) - 1);
  int rank = LK_MAX(lk_rank_of(g, a), lk_rank_of(g, b));
  a = with_rank(g, a, rank);
  b = with_rank(g, b, rank);
  out[0] = lk_reshape(g, lk_gemm(g, a, false, b, transpose_b), result.shape);
}

const lk_op_def lk_op_matmul = {
    .name = "matmul",
    .input_count = 2,
    .output_count = 1,
    .traits = LK_SUGAR,
    .infer = product_infer,
    .expand = matmul_expand,
};

lk_value lk_matmul(lk_graph *g, lk_value a, lk_value b) {
  return lk_emit(g, &lk_op_matmul, NULL, LK_INPUTS(a, b));
}

lk_value lk_linear(lk_graph *g, lk_value x, lk_value weight, lk_value bias) {
  lk_value product = lk_matmul(g, x, lk_transpose(g, weight, 2, (int[]){1, 0}));
  return bias ? lk_add(g, product, bias) : product;
}
