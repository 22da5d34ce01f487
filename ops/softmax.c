#include "ops/ops.h"

#include <math.h>

/* The sum of exp(x - largest). */
static double sum_of_terms(const lk_tensor *x, size_t first, size_t count, double *largest) {
  *largest = -INFINITY;
  for (size_t i = first; i < first + count; i++)
    *largest = fmax(*largest, lk_get(x, i));
  double sum = 0;
  for (size_t i = first; i < first + count; i++)
    sum += exp(lk_get(x, i) - *largest);
  return sum;
}

double lk_log_sum_exp(const lk_tensor *x, size_t first, size_t count) {
  double largest = 0;
  double sum = sum_of_terms(x, first, count, &largest);
  return largest + log(sum);
}

/* ---- row_softmax(x): over the last axis ---- */

static lk_status rows_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the input"));
  LK_REQUIRE(in->shape.rank > 0, "the input must not be a scalar");
  *out = in[0];
  return lk_require_type(&in[node->input_count - 1], in->dtype, in->shape, "the output's gradient");
}

static lk_status rows_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  size_t width = (size_t)in->type.shape.dims[in->type.shape.rank - 1];
  for (size_t first = 0; first < lk_size(in); first += width) {
    double largest = 0;
    double sum = sum_of_terms(in, first, width, &largest);
    for (size_t i = first; i < first + width; i++)
      lk_set(out, i, exp(lk_get(in, i) - largest) / sum);
  }
  return LK_OK;
}

static void rows_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  dx[0] = lk_emit(g, &lk_op_row_softmax_grad, NULL, LK_INPUTS(node->outputs[0], dy));
}

const lk_op_def lk_op_row_softmax = {
    .name = "row_softmax",
    .input_count = 1,
    .output_count = 1,
    .infer = rows_infer,
    .grad = rows_grad,
    .reference = rows_reference,
    .sample_axis = lk_rows_sample_axis,
    .in_place_inputs = LK_BIT(0),
};

/* ---- row_softmax_grad(y, dy) ---- */

static void rows_grad_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value y = node->inputs[0];
  lk_value dy = node->inputs[1];
  lk_value dot = lk_reduce_sum(g, lk_mul(g, y, dy), 1, (int[]){-1}, true);
  out[0] = lk_mul(g, y, lk_sub(g, dy, dot));
}

const lk_op_def lk_op_row_softmax_grad = {
    .name = "row_softmax_grad",
    .input_count = 2,
    .output_count = 1,
    .infer = rows_infer,
    .expand = rows_grad_expand,
    .in_place_inputs = LK_BIT(0) | LK_BIT(1),
};

/* ---- softmax(x): over attrs.axis ---- */

static lk_status softmax_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_resolve_axis(node->attrs.axis, in->shape.rank, &node->attrs.axis));
  return rows_infer(node, in, out);
}

static void softmax_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value rows = lk_move_axis(g, node->inputs[0], node->attrs.axis, -1);
  out[0] =
      lk_move_axis(g, lk_emit(g, &lk_op_row_softmax, NULL, LK_INPUTS(rows)), -1, node->attrs.axis);
}

const lk_op_def lk_op_softmax = {
    .name = "softmax",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_SUGAR,
    .infer = softmax_infer,
    .expand = softmax_expand,
};

lk_value lk_softmax(lk_graph *g, lk_value x, int axis) {
  return lk_emit(g, &lk_op_softmax, &(lk_attrs){.axis = axis}, LK_INPUTS(x));
}
