/* ONNX's comparisons, and its ops on truth values and bits. */
#include "onnx/builders.h"
#include "onnx/lower.h"

#include <math.h>

static lk_status lower_greater(const lk_onnx_call *call) {
  return lk_onnx_give(call, lk_less(call->g, lk_onnx_input(call, 1), call->inputs[0]));
}

/* Only where there is no NaN is this the opposite of b < a. */
static lk_value at_most(lk_graph *g, lk_value a, lk_value b) {
  if (!lk_is_float(lk_dtype_of(g, a))) return lk_not(g, lk_less(g, b, a));
  lk_value is_less = lk_less(g, a, b);
  return lk_or(g, is_less, lk_equal(g, a, b));
}

static lk_status lower_less_or_equal(const lk_onnx_call *call) {
  return lk_onnx_give(call, at_most(call->g, call->inputs[0], lk_onnx_input(call, 1)));
}

static lk_status lower_greater_or_equal(const lk_onnx_call *call) {
  return lk_onnx_give(call, at_most(call->g, lk_onnx_input(call, 1), call->inputs[0]));
}

static lk_status lower_not(const lk_onnx_call *call) {
  return lk_onnx_give(call, lk_not(call->g, call->inputs[0]));
}

static lk_status lower_and(const lk_onnx_call *call) {
  return lk_onnx_give(call, lk_and(call->g, call->inputs[0], lk_onnx_input(call, 1)));
}

static lk_status lower_or(const lk_onnx_call *call) {
  return lk_onnx_give(call, lk_or(call->g, call->inputs[0], lk_onnx_input(call, 1)));
}

static lk_status lower_xor(const lk_onnx_call *call) {
  lk_value are_equal = lk_equal(call->g, call->inputs[0], lk_onnx_input(call, 1));
  return lk_onnx_give(call, lk_not(call->g, are_equal));
}

static lk_status lower_is_nan(const lk_onnx_call *call) {
  return lk_onnx_give(call, lk_is_nan(call->g, call->inputs[0]));
}

/* Nothing equals NaN, which so stands for an infinity that is not looked for. */
static lk_value equals_if(const lk_onnx_call *call, const char *attribute, double value) {
  bool is_wanted = lk_integer_attribute(call->proto, attribute, 1);
  lk_value x = call->inputs[0];
  return lk_equal(call->g, x, lk_number(call->g, x, is_wanted ? value : NAN));
}

static lk_status lower_is_inf(const lk_onnx_call *call) {
  LK_TRY(lk_require_float(&lk_info(call->g, call->inputs[0])->type, "the input"));
  lk_value is_top = equals_if(call, "detect_positive", INFINITY);
  return lk_onnx_give(call, lk_or(call->g, is_top, equals_if(call, "detect_negative", -INFINITY)));
}

static lk_status lower_bitwise_not(const lk_onnx_call *call) {
  lk_value x = call->inputs[0];
  return lk_onnx_give(call, lk_bit_xor(call->g, x, lk_number(call->g, x, -1)));
}

/* 2^amount wraps to 0 once every bit is shifted out. */
static lk_status lower_bit_shift(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  const char *direction = lk_text_attribute(call->proto, "direction", "");
  LK_REQUIRE(lk_lowest(lk_dtype_of(g, x)) == 0, "it takes unsigned integers");
  lk_value factor = lk_pow(g, lk_number(g, x, 2), lk_onnx_input(call, 1));
  if (strcmp(direction, "LEFT") == 0) return lk_onnx_give(call, lk_mul(g, x, factor));
  LK_REQUIRE(strcmp(direction, "RIGHT") == 0, "its direction must be LEFT or RIGHT");
  lk_value zero = lk_number(g, x, 0);
  lk_value quotient = lk_div(g, x, lk_maximum(g, factor, lk_number(g, x, 1)));
  return lk_onnx_give(call, lk_where(g, lk_equal(g, factor, zero), zero, quotient));
}

const lk_onnx_op lk_onnx_logic_ops[] = {
    {"Greater", lower_greater},
    {"LessOrEqual", lower_less_or_equal},
    {"GreaterOrEqual", lower_greater_or_equal},
    {"Not", lower_not},
    {"And", lower_and},
    {"Or", lower_or},
    {"Xor", lower_xor},
    {"IsNaN", lower_is_nan},
    {"IsInf", lower_is_inf},
    {"BitwiseNot", lower_bitwise_not},
    {"BitShift", lower_bit_shift},
    {0},
};
