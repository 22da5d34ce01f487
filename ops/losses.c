/* Losses and scores per target, on logits [rows, classes] and int64 labels [rows]. attrs.rate is
 * the label smoothing. The last attrs.index columns are padding, and no classes. */
#include "ops/ops.h"

#include <inttypes.h>
#include <math.h>

lk_status lk_check_label(int64_t label, size_t classes) {
  LK_REQUIRE(label == LK_IGNORED_LABEL || (label >= 0 && (size_t)label < classes),
             "label %" PRId64 " is outside the model's %zu classes", label, classes);
  return LK_OK;
}

static lk_status per_row_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the logits"));
  LK_TRY(lk_require_rank(in, 2, "the logits"));
  LK_REQUIRE(in->shape.dims[1] != 0, "the logits %s have no classes", LK_SHOW(in->shape));
  LK_REQUIRE(
      node->attrs.index == 0 || (node->attrs.index > 0 && node->attrs.index < in->shape.dims[1]),
      "the logits %s cannot have %d columns of padding", LK_SHOW(in->shape), node->attrs.index);
  LK_REQUIRE(node->attrs.rate >= 0 && node->attrs.rate <= 1, "the smoothing must be from 0 to 1");
  for (int i = 0; i < node->output_count; i++)
    out[i] = (lk_type){in->dtype, LK_SHAPE(in->shape.dims[0])};
  return lk_require_type(&in[1], LK_I64, out->shape, "the labels");
}

static double target_share(const lk_node *node, size_t classes, size_t choice, int64_t label) {
  return node->attrs.rate / (double)classes + ((int64_t)choice == label ? 1 - node->attrs.rate : 0);
}

/* ---- cross_entropy(logits, labels) -> losses, log-sum-exp ---- */

static lk_status cross_entropy_reference(const lk_node *node, const lk_tensor *in,
                                         const lk_tensor *out) {
  size_t width = (size_t)in->type.shape.dims[1];
  size_t classes = width - (size_t)node->attrs.index;
  for (size_t row = 0; row < lk_size(out); row++) {
    int64_t label = lk_get_integer(&in[1], row);
    LK_TRY(lk_check_label(label, classes));
    if (label == LK_IGNORED_LABEL) continue;
    double total = lk_log_sum_exp(in, row * width, classes);
    double loss = total;
    for (size_t choice = 0; choice < classes; choice++) {
      double share = target_share(node, classes, choice, label);
      if (share > 0) loss -= share * lk_get(in, row * width + choice);
    }
    lk_set(&out[0], row, loss);
    lk_set(&out[1], row, total);
  }
  return LK_OK;
}

static void cross_entropy_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  dx[0] = lk_emit(g, &lk_op_cross_entropy_grad, &node->attrs,
                  LK_INPUTS(node->inputs[0], node->inputs[1], node->outputs[1], dy));
}

static int per_row_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return axis == 0 ? 0 : LK_MIXES_SAMPLES;
}

const lk_op_def lk_op_cross_entropy = {
    .name = "cross_entropy",
    .input_count = 2,
    .output_count = 2,
    .infer = per_row_infer,
    .grad = cross_entropy_grad,
    .reference = cross_entropy_reference,
    .sample_axis = per_row_sample_axis,
    .full_outputs = ~0U,
};

lk_value lk_cross_entropy(lk_graph *g, lk_value logits, lk_value labels, double smoothing) {
  return lk_emit(g, &lk_op_cross_entropy, &(lk_attrs){.rate = (float)smoothing},
                 LK_INPUTS(logits, labels));
}

/* ---- cross_entropy_grad(logits, labels, log-sum-exp, the losses' gradient) ---- */

static lk_status gradient_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(per_row_infer(node, in, out));
  LK_TRY(lk_require_type(&in[2], out->dtype, out->shape, "the log-sum-exp"));
  LK_TRY(lk_require_type(&in[3], out->dtype, out->shape, "the losses' gradient"));
  *out = in[0];
  return LK_OK;
}

static lk_status gradient_reference(const lk_node *node, const lk_tensor *in,
                                    const lk_tensor *out) {
  size_t width = (size_t)in->type.shape.dims[1];
  size_t classes = width - (size_t)node->attrs.index;
  for (size_t i = 0; i < lk_size(out); i++) {
    size_t row = i / width;
    int64_t label = lk_get_integer(&in[1], row);
    if (label == LK_IGNORED_LABEL || i % width >= classes) continue;
    double probability = exp(lk_get(in, i) - lk_get(&in[2], row));
    lk_set(out, i,
           (probability - target_share(node, classes, i % width, label)) * lk_get(&in[3], row));
  }
  return LK_OK;
}

const lk_op_def lk_op_cross_entropy_grad = {
    .name = "cross_entropy_grad",
    .input_count = 4,
    .output_count = 1,
    .infer = gradient_infer,
    .reference = gradient_reference,
    .full_inputs = LK_BIT(2) | LK_BIT(3),
    .in_place_inputs = LK_BIT(0),
};

/* ---- is_top_class(logits, labels): 1 where the label is the first largest logit, else 0 ---- */

static lk_status top_class_reference(const lk_node *node, const lk_tensor *in,
                                     const lk_tensor *out) {
  size_t width = (size_t)in->type.shape.dims[1];
  size_t classes = width - (size_t)node->attrs.index;
  for (size_t row = 0; row < lk_size(out); row++) {
    size_t best = 0;
    for (size_t choice = 1; choice < classes; choice++)
      if (lk_get(in, row * width + choice) > lk_get(in, row * width + best)) best = choice;
    lk_set(out, row,
           (int64_t)best == lk_get_integer(&in[1], row) && !isnan(lk_get(in, row * width + best)));
  }
  return LK_OK;
}

const lk_op_def lk_op_is_top_class = {
    .name = "is_top_class",
    .input_count = 2,
    .output_count = 1,
    .traits = LK_NO_GRADIENT,
    .infer = per_row_infer,
    .reference = top_class_reference,
    .sample_axis = per_row_sample_axis,
    .full_outputs = ~0U,
};

lk_value lk_squared_error(lk_graph *g, lk_value prediction, lk_value target) {
  lk_value error = lk_sub(g, prediction, target);
  return lk_mul(g, error, error);
}
