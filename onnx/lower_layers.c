/* ONNX's Softmax, and our cross-entropy. */
#include "onnx/lower.h"

/* Before opset 13, softmax runs over all the axes from `axis` on. */
static lk_status lower_softmax(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  int axis = 0;
  LK_TRY(lk_onnx_axis(call, call->opset < 13 ? 1 : -1, lk_rank_of(g, x), &axis));
  if (call->opset >= 13 || axis == lk_rank_of(g, x) - 1)
    return lk_onnx_give(call, lk_softmax(g, x, axis));
  return lk_onnx_give(call,
                      lk_reshape(g, lk_softmax(g, lk_flatten(g, x, axis), 1), lk_shape_of(g, x)));
}

static lk_status lower_cross_entropy(const lk_onnx_call *call) {
  double smoothing = lk_real_attribute(call->proto, "label_smoothing", 0);
  return lk_onnx_give(
      call, lk_cross_entropy(call->g, call->inputs[0], lk_onnx_input(call, 1), smoothing));
}

const lk_onnx_op lk_onnx_layer_ops[] = {
    {"Softmax", lower_softmax},
    {"CrossEntropy", lower_cross_entropy},
    {0},
};
