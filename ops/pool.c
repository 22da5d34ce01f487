/* 2-D pooling over attrs.window. Padding never wins a maximum, and NaN always does. A maximum's
 * gradient goes to the first cell that holds it. */
#include "ops/ops.h"

#include <math.h>

static lk_status pool_infer(lk_node *node, const lk_type *in, lk_type *out) {
  lk_window *window = &node->attrs.window;
  LK_TRY(lk_require_float(in, "the input"));
  LK_TRY(lk_require_rank(in, 4, "the input"));
  out->dtype = in->dtype;
  LK_TRY(lk_slide_window(window, &in->shape, &out->shape));
  for (int axis = 0; axis < 2; axis++) {
    LK_REQUIRE(window->dilation[axis] == 1, "pooling takes no dilation");
    LK_REQUIRE(LK_MAX(window->pad_before[axis], window->pad_after[axis]) < window->size[axis],
               "the padding must be smaller than the window");
  }
  return LK_OK;
}

/* For max_pool_grad(x, dy) and average_pool_grad(x, dy). */
static lk_status gradient_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(pool_infer(node, in, out));
  LK_TRY(lk_require_type(&in[1], out->dtype, out->shape, "the output's gradient"));
  *out = in[0];
  return LK_OK;
}

/* The cells of x under one window. */
typedef struct patch {
  size_t first, width, pitch, count;
  double divisor;
} patch;

static patch patch_at(const lk_node *node, const lk_tensor *x, const lk_tensor *y, size_t index) {
  const int64_t *from = x->type.shape.dims;
  const int64_t *to = y->type.shape.dims;
  const lk_window *window = &node->attrs.window;
  int64_t at = (int64_t)index;
  lk_pool_span rows = lk_pool_span_at(lk_pool_axis_of(window, 0, from[2]), at / to[3] % to[2]);
  lk_pool_span columns = lk_pool_span_at(lk_pool_axis_of(window, 1, from[3]), at % to[3]);
  size_t width = (size_t)(columns.end - columns.begin);
  return (patch){
      .first = (size_t)((at / (to[2] * to[3]) * from[2] + rows.begin) * from[3] + columns.begin),
      .width = width,
      .pitch = (size_t)from[3],
      .count = width * (size_t)(rows.end - rows.begin),
      .divisor = (double)lk_pool_divisor(window->count_padding, rows, columns)};
}

static size_t cell_of(const patch *cells, size_t number) {
  return cells->first + number / cells->width * cells->pitch + number % cells->width;
}

static size_t largest_cell(const lk_tensor *x, const patch *cells) {
  size_t best = cells->first;
  for (size_t k = 1; k < cells->count; k++) {
    double value = lk_get(x, cell_of(cells, k));
    if (value > lk_get(x, best) || isnan(value)) best = cell_of(cells, k);
  }
  return best;
}

static lk_status max_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  for (size_t i = 0; i < lk_size(out); i++) {
    patch cells = patch_at(node, in, out, i);
    lk_set(out, i, lk_get(in, largest_cell(in, &cells)));
  }
  return LK_OK;
}

static lk_status max_grad_reference(const lk_node *node, const lk_tensor *in,
                                    const lk_tensor *out) {
  for (size_t i = 0; i < lk_size(&in[1]); i++) {
    patch cells = patch_at(node, &in[0], &in[1], i);
    size_t cell = largest_cell(&in[0], &cells);
    lk_set(out, cell, lk_get(out, cell) + lk_get(&in[1], i));
  }
  return LK_OK;
}

static lk_status average_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  for (size_t i = 0; i < lk_size(out); i++) {
    patch cells = patch_at(node, in, out, i);
    double sum = 0;
    for (size_t k = 0; k < cells.count; k++)
      sum += lk_get(in, cell_of(&cells, k));
    lk_set(out, i, sum / cells.divisor);
  }
  return LK_OK;
}

static lk_status average_grad_reference(const lk_node *node, const lk_tensor *in,
                                        const lk_tensor *out) {
  for (size_t i = 0; i < lk_size(&in[1]); i++) {
    patch cells = patch_at(node, &in[0], &in[1], i);
    for (size_t k = 0; k < cells.count; k++)
      lk_set(out, cell_of(&cells, k),
             lk_get(out, cell_of(&cells, k)) + lk_get(&in[1], i) / cells.divisor);
  }
  return LK_OK;
}

static void pool_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  const lk_op_def *op =
      node->op == &lk_op_max_pool ? &lk_op_max_pool_grad : &lk_op_average_pool_grad;
  dx[0] = lk_emit(g, op, &node->attrs, LK_INPUTS(node->inputs[0], dy));
}

#define POOL(op, arity, check, gradient, kernel)                                                   \
  const lk_op_def lk_op_##op = {.name = #op,                                                       \
                                .input_count = (arity),                                            \
                                .output_count = 1,                                                 \
                                .infer = (check),                                                  \
                                .grad = (gradient),                                                \
                                .reference = (kernel),                                             \
                                .input_layouts = {LK_CHANNELS_LAST, LK_CHANNELS_LAST},             \
                                .output_layout = LK_CHANNELS_LAST};

POOL(max_pool, 1, pool_infer, pool_grad, max_reference)
POOL(average_pool, 1, pool_infer, pool_grad, average_reference)
POOL(max_pool_grad, 2, gradient_infer, NULL, max_grad_reference)
POOL(average_pool_grad, 2, gradient_infer, NULL, average_grad_reference)

lk_value lk_max_pool(lk_graph *g, lk_value x, lk_window window) {
  return lk_emit(g, &lk_op_max_pool, &(lk_attrs){.window = window}, LK_INPUTS(x));
}

lk_value lk_average_pool(lk_graph *g, lk_value x, lk_window window) {
  return lk_emit(g, &lk_op_average_pool, &(lk_attrs){.window = window}, LK_INPUTS(x));
}
