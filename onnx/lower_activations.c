/* ONNX's activations, and the other functions of one float that are not ops of ours. Every branch
 * of a choice stays finite with a finite slope, since backward multiplies the unused one by 0. */
#include "onnx/builders.h"
#include "onnx/lower.h"

#include <math.h>

static lk_status lower_function(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  lk_value y = call->op->function(g, lk_widened(g, x), call->proto);
  return lk_onnx_give(call, lk_cast(g, y, lk_dtype_of(g, x)));
}

#define FUNCTION(name) static lk_value name(lk_graph *g, lk_value x, const Pb__Node *node)

/* x where it is positive, and else alpha * (exp(x / width) - 1). */
static lk_value exponential_unit(lk_graph *g, lk_value x, double alpha, double width) {
  lk_value depth = lk_number(g, x, alpha);
  return lk_emit(g, &lk_op_elu, NULL, LK_INPUTS(x, depth, lk_number(g, x, 1 / width)));
}

FUNCTION(elu) {
  return exponential_unit(g, x, lk_real_attribute(node, "alpha", 1), 1);
}

FUNCTION(celu) {
  double alpha = lk_real_attribute(node, "alpha", 1);
  return exponential_unit(g, x, alpha, alpha);
}

FUNCTION(selu) {
  lk_value unit = exponential_unit(g, x, lk_real_attribute(node, "alpha", 1.6732632423543772), 1);
  return lk_scale(g, unit, lk_real_attribute(node, "gamma", 1.0507009873554805));
}

static lk_value leak(lk_graph *g, lk_value x, lk_value slope) {
  if (lk_is_float(lk_dtype_of(g, x)))
    return lk_emit(g, &lk_op_leaky_relu, NULL, LK_INPUTS(x, slope));
  lk_value is_positive = lk_less(g, lk_number(g, x, 0), x);
  return lk_where(g, is_positive, x, lk_mul(g, x, slope));
}

FUNCTION(leaky_relu) {
  return leak(g, x, lk_number(g, x, lk_real_attribute(node, "alpha", 0.01)));
}

static lk_status lower_prelu(const lk_onnx_call *call) {
  return lk_onnx_give(call, leak(call->g, call->inputs[0], lk_onnx_input(call, 1)));
}

FUNCTION(thresholded_relu) {
  lk_value passes = lk_less(g, lk_number(g, x, lk_real_attribute(node, "alpha", 1)), x);
  return lk_where(g, passes, x, lk_number(g, x, 0));
}

static lk_value ramp(lk_graph *g, lk_value x, double slope, double offset) {
  return lk_clip_to(g, lk_shift(g, lk_scale(g, x, slope), offset), 0, 1);
}

FUNCTION(hard_sigmoid) {
  return ramp(g, x, lk_real_attribute(node, "alpha", 0.2), lk_real_attribute(node, "beta", 0.5));
}

FUNCTION(hard_swish) {
  return lk_emit(g, &lk_op_hard_swish, NULL, LK_INPUTS(x));
}

FUNCTION(swish) {
  return lk_mul(g, x, lk_sigmoid(g, lk_scale(g, x, lk_real_attribute(node, "alpha", 1))));
}

FUNCTION(softplus) {
  return lk_emit(g, &lk_op_softplus, NULL, LK_INPUTS(x));
}

FUNCTION(mish) {
  return lk_mul(g, x, lk_tanh(g, softplus(g, x, node)));
}

FUNCTION(softsign) {
  return lk_div(g, x, lk_shift(g, lk_abs(g, x), 1));
}

FUNCTION(shrink) {
  lk_value real = lk_is_float(lk_dtype_of(g, x)) ? x : lk_cast(g, x, LK_F64);
  double bias = lk_real_attribute(node, "bias", 0);
  double limit = lk_real_attribute(node, "lambd", 0.5);
  lk_value is_above = lk_less(g, lk_number(g, real, limit), real);
  lk_value is_below = lk_less(g, real, lk_number(g, real, -limit));
  lk_value lowered = lk_shift(g, real, -bias);
  lk_value otherwise = lk_where(g, is_above, lowered, lk_number(g, real, 0));
  return lk_where(g, is_below, lk_shift(g, real, bias), otherwise);
}

FUNCTION(sign) {
  if (lk_is_float(lk_dtype_of(g, x))) return lk_emit(g, &lk_op_sign, NULL, LK_INPUTS(x));
  lk_value is_negative = lk_is_negative(g, x);
  lk_value at_most_one = lk_minimum(g, x, lk_number(g, x, 1));
  return lk_where(g, is_negative, lk_number(g, x, -1), at_most_one);
}

FUNCTION(ceiling) {
  return lk_neg(g, lk_floor(g, lk_neg(g, x)));
}

FUNCTION(reciprocal) {
  return lk_div(g, lk_number(g, x, 1), x);
}

FUNCTION(tangent) {
  lk_value sine = lk_sin(g, x);
  return lk_div(g, sine, lk_cos(g, x));
}

/* Halving in the exponent overflows no sooner than the result does. */
FUNCTION(hyperbolic_cosine) {
  lk_value rising = lk_exp(g, lk_shift(g, x, -M_LN2));
  return lk_add(g, rising, lk_exp(g, lk_shift(g, lk_neg(g, x), -M_LN2)));
}

FUNCTION(hyperbolic_sine) {
  lk_value ratio = lk_tanh(g, x);
  return lk_mul(g, ratio, hyperbolic_cosine(g, x, node));
}

FUNCTION(inverse_tanh) {
  lk_value rising = lk_log1p(g, x);
  return lk_scale(g, lk_sub(g, rising, lk_log1p(g, lk_neg(g, x))), 0.5);
}

/* Beyond this, asinh and acosh grow as the logarithm does, and squares may overflow. */
static const double far = 0x1p28;

static lk_value plus_far_part(lk_graph *g, lk_value near_part, lk_value x) {
  lk_value excess = lk_scale(g, lk_maximum(g, x, lk_number(g, x, far)), 1 / far);
  return lk_add(g, near_part, lk_log(g, excess));
}

FUNCTION(inverse_sinh) {
  lk_value is_negative = lk_is_negative(g, x);
  lk_value size = lk_where(g, is_negative, lk_neg(g, x), x);
  lk_value near = lk_minimum(g, size, lk_number(g, x, far));
  lk_value square = lk_mul(g, near, near);
  lk_value root_minus_one = lk_div(g, square, lk_shift(g, lk_sqrt(g, lk_shift(g, square, 1)), 1));
  lk_value y = plus_far_part(g, lk_log1p(g, lk_add(g, near, root_minus_one)), size);
  return lk_where(g, is_negative, lk_neg(g, y), y);
}

FUNCTION(inverse_cosh) {
  lk_value above_one = lk_shift(g, lk_minimum(g, x, lk_number(g, x, far)), -1);
  lk_value root = lk_sqrt(g, above_one);
  root = lk_mul(g, root, lk_sqrt(g, lk_shift(g, above_one, 2)));
  return plus_far_part(g, lk_log1p(g, lk_add(g, above_one, root)), x);
}

const lk_onnx_op lk_onnx_activation_ops[] = {
    {"Elu", lower_function, .function = elu},
    {"Celu", lower_function, .function = celu},
    {"Selu", lower_function, .function = selu},
    {"LeakyRelu", lower_function, .function = leaky_relu},
    {"PRelu", lower_prelu},
    {"ThresholdedRelu", lower_function, .function = thresholded_relu},
    {"HardSigmoid", lower_function, .function = hard_sigmoid},
    {"HardSwish", lower_function, .function = hard_swish},
    {"Swish", lower_function, .function = swish},
    {"Softplus", lower_function, .function = softplus},
    {"Mish", lower_function, .function = mish},
    {"Softsign", lower_function, .function = softsign},
    {"Shrink", lower_function, .function = shrink},
    {"Sign", lower_function, .function = sign},
    {"Ceil", lower_function, .function = ceiling},
    {"Reciprocal", lower_function, .function = reciprocal},
    {"Tan", lower_function, .function = tangent},
    {"Cosh", lower_function, .function = hyperbolic_cosine},
    {"Sinh", lower_function, .function = hyperbolic_sine},
    {"Atanh", lower_function, .function = inverse_tanh},
    {"Asinh", lower_function, .function = inverse_sinh},
    {"Acosh", lower_function, .function = inverse_cosh},
    {0},
};
