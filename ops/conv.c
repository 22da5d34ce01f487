/* 2-D convolution and its gradients, with attrs.window and attrs.groups. */
#include "ops/ops.h"

#include <stdlib.h>

static lk_status convolve_types(lk_attrs *attrs, const lk_type *x, const lk_type *filter,
                                lk_type *out) {
  LK_TRY(lk_require_float(x, "the input"));
  LK_TRY(lk_require_rank(x, 4, "the input"));
  LK_TRY(lk_require_rank(filter, 4, "the filter"));
  LK_TRY(lk_require_type(filter, x->dtype, filter->shape, "the filter"));
  const int64_t *dims = filter->shape.dims;
  LK_REQUIRE(lk_shape_is_known(&filter->shape), "the filter %s has an unknown dim",
             LK_SHOW(filter->shape));
  LK_REQUIRE(attrs->groups >= 1 && dims[0] >= attrs->groups && dims[0] % attrs->groups == 0,
             "the outputs of the filter %s do not split into %d groups", LK_SHOW(filter->shape),
             attrs->groups);
  LK_REQUIRE(lk_dims_agree(x->shape.dims[1], dims[1] * attrs->groups),
             "the input %s must have as many channels as the filter %s takes, in %d group(s)",
             LK_SHOW(x->shape), LK_SHOW(filter->shape), attrs->groups);
  LK_REQUIRE(!attrs->window.ceil_mode && !attrs->window.adaptive,
             "ceil_mode and adaptive are for pooling only");
  attrs->window.size[0] = dims[2];
  attrs->window.size[1] = dims[3];
  out->dtype = x->dtype;
  LK_TRY(lk_slide_window(&attrs->window, &x->shape, &out->shape));
  out->shape.dims[1] = dims[0];
  return LK_OK;
}

/* The three ops sum the same products of x, filter and y, each leaving out one of the three. */
enum role { X, FILTER, Y, ROLES };

/* Finds the element of x that filter element `tap` meets for output `index`, unless it is padding.
 */
static bool locate_input(const lk_attrs *attrs, const lk_tensor *const *tensors, int64_t index,
                         int64_t tap, size_t *out) {
  const int64_t *x = tensors[X]->type.shape.dims;
  const int64_t *filter = tensors[FILTER]->type.shape.dims;
  const int64_t *y = tensors[Y]->type.shape.dims;
  const lk_window *window = &attrs->window;
  int64_t sample = index / (y[1] * y[2] * y[3]);
  int64_t group = index / (y[2] * y[3]) % y[1] / (y[1] / attrs->groups);
  int64_t channel = group * filter[1] + tap / (filter[2] * filter[3]);
  int64_t row = index / y[3] % y[2] * window->stride[0] +
                tap / filter[3] % filter[2] * window->dilation[0] - window->pad_before[0];
  int64_t column = index % y[3] * window->stride[1] + tap % filter[3] * window->dilation[1] -
                   window->pad_before[1];
  *out = (size_t)(((sample * x[1] + channel) * x[2] + row) * x[3] + column);
  return row >= 0 && row < x[2] && column >= 0 && column < x[3];
}

static void sum_products(const lk_attrs *attrs, const lk_tensor *const *tensors, enum role wanted,
                         double *sums) {
  const lk_shape *y = &tensors[Y]->type.shape;
  size_t taps = lk_span(&tensors[FILTER]->type.shape, 1, 4);
  for (size_t i = 0; i < lk_elements(y); i++) {
    size_t channel = i / lk_span(y, 2, 4) % (size_t)y->dims[1];
    for (size_t tap = 0; tap < taps; tap++) {
      size_t at[ROLES] = {[FILTER] = channel * taps + tap, [Y] = i};
      if (!locate_input(attrs, tensors, (int64_t)i, (int64_t)tap, &at[X])) continue;
      double product = 1;
      for (enum role role = X; role < ROLES; role++)
        if (role != wanted) product *= lk_get(tensors[role], at[role]);
      sums[at[wanted]] += product;
    }
  }
}

static lk_status convolve(const lk_node *node, const lk_tensor *in, const lk_tensor *const *tensors,
                          enum role wanted) {
  const lk_tensor *out = tensors[wanted];
  double *sums = lk_calloc(lk_size(out), sizeof *sums);
  LK_ALLOCATED(sums);
  sum_products(&node->attrs, tensors, wanted, sums);
  for (size_t i = 0; i < lk_size(out); i++)
    lk_finish_element(node, in, out, i, sums[i]);
  free(sums);
  return LK_OK;
}

static double multiply_adds(const lk_graph *g, const lk_node *node) {
  lk_value y = node->op == &lk_op_conv ? node->outputs[0] : node->inputs[0];
  lk_value filter = node->op == &lk_op_conv_filter_grad ? node->outputs[0] : node->inputs[1];
  return (double)lk_size_of(g, y) * (double)lk_span(&lk_info(g, filter)->type.shape, 1, 4);
}

/* ---- conv(x, filter, bias, addend) ---- */

static lk_status conv_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(convolve_types(&node->attrs, &in[0], &in[1], out));
  return lk_check_epilogue(node, in, out);
}

static lk_status conv_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  return convolve(node, in, (const lk_tensor *[]){&in[0], &in[1], out}, Y);
}

static void conv_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_attrs attrs = node->attrs;
  if (node->inputs[2]) {
    lk_value sums = lk_sum_axes(g, dy, ~LK_BIT(1), 1);
    dx[2] = lk_reshape(g, sums, lk_shape_of(g, node->inputs[2]));
  }
  attrs.shape = lk_shape_of(g, node->inputs[1]);
  dx[1] = lk_emit(g, &lk_op_conv_filter_grad, &attrs, LK_INPUTS(dy, node->inputs[0]));
  attrs.shape = lk_shape_of(g, node->inputs[0]);
  dx[0] = lk_emit(g, &lk_op_conv_input_grad, &attrs, LK_INPUTS(dy, node->inputs[1]));
}

const lk_op_def lk_op_conv = {
    .name = "conv",
    .input_count = 4,
    .output_count = 1,
    .optional_inputs = LK_BIT(2) | LK_BIT(3),
    .infer = conv_infer,
    .grad = conv_grad,
    .reference = conv_reference,
    .multiply_adds = multiply_adds,
    .input_layouts = {LK_CHANNELS_LAST},
    .output_layout = LK_CHANNELS_LAST,
    .low_inputs = LK_BIT(0) | LK_BIT(1),
    .full_inputs = LK_BIT(2),
    .bias_input = 2,
    .bias_axis = 1,
    .addend_input = 3,
    .in_place_inputs = LK_BIT(3),
};

lk_value lk_conv(lk_graph *g, lk_value x, lk_value filter, lk_value bias, lk_window window,
                 int groups) {
  return lk_emit(g, &lk_op_conv, &(lk_attrs){.window = window, .groups = groups},
                 LK_INPUTS(x, filter, bias));
}

/* ---- conv_input_grad(dy, filter, addend) and conv_filter_grad(dy, x): of attrs.shape ---- */

static lk_status gradient_infer(lk_node *node, const lk_type *in, lk_type *out) {
  bool of_input = node->op == &lk_op_conv_input_grad;
  *out = (lk_type){in->dtype, node->attrs.shape};
  lk_type y;
  LK_TRY(convolve_types(&node->attrs, of_input ? out : &in[1], of_input ? &in[1] : out, &y));
  LK_TRY(lk_require_type(in, y.dtype, y.shape, "the output's gradient"));
  return lk_check_epilogue(node, in, out);
}

static lk_status input_grad_reference(const lk_node *node, const lk_tensor *in,
                                      const lk_tensor *out) {
  return convolve(node, in, (const lk_tensor *[]){out, &in[1], &in[0]}, X);
}

static lk_status filter_grad_reference(const lk_node *node, const lk_tensor *in,
                                       const lk_tensor *out) {
  return convolve(node, in, (const lk_tensor *[]){&in[1], out, &in[0]}, FILTER);
}

/* As a layer of its own, it is a transposed convolution. */
static void transposed_conv_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_attrs attrs = node->attrs;
  attrs.shape = lk_shape_of(g, node->inputs[1]);
  dx[1] = lk_emit(g, &lk_op_conv_filter_grad, &attrs, LK_INPUTS(node->inputs[0], dy));
  dx[0] = lk_emit(g, &lk_op_conv, &node->attrs, LK_INPUTS(dy, node->inputs[1]));
  dx[2] = dy;
}

const lk_op_def lk_op_conv_input_grad = {
    .name = "conv_input_grad",
    .input_count = 3,
    .output_count = 1,
    .optional_inputs = LK_BIT(2),
    .infer = gradient_infer,
    .grad = transposed_conv_grad,
    .reference = input_grad_reference,
    .multiply_adds = multiply_adds,
    .input_layouts = {LK_CHANNELS_LAST},
    .output_layout = LK_CHANNELS_LAST,
    .low_inputs = LK_BIT(0) | LK_BIT(1),
    .addend_input = 2,
    .in_place_inputs = LK_BIT(2),
};

const lk_op_def lk_op_conv_filter_grad = {
    .name = "conv_filter_grad",
    .input_count = 2,
    .output_count = 1,
    .infer = gradient_infer,
    .reference = filter_grad_reference,
    .multiply_adds = multiply_adds,
    .input_layouts = {LK_CHANNELS_LAST, LK_CHANNELS_LAST},
    .low_inputs = LK_BIT(0) | LK_BIT(1),
    .full_outputs = LK_BIT(0),
};
