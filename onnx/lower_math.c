/* ONNX's arithmetic, casts and products. */
#include "onnx/builders.h"
#include "onnx/lower.h"

static lk_status lower_same(const lk_onnx_call *call) {
  const lk_op_def *op = call->op->same;
  LK_REQUIRE(call->input_count == op->input_count, "it takes %d input(s), not %d", op->input_count,
             call->input_count);
  return lk_onnx_give(call, lk_emit(call->g, op, NULL, call->input_count, call->inputs));
}

static lk_status lower_identity(const lk_onnx_call *call) {
  return lk_onnx_give(call, call->inputs[0]);
}

static lk_value join_inputs(const lk_onnx_call *call, const lk_op_def *op) {
  lk_value y = call->inputs[0];
  for (int i = 1; i < call->input_count; i++)
    y = lk_emit(call->g, op, NULL, LK_INPUTS(y, call->inputs[i]));
  return y;
}

static lk_status lower_variadic(const lk_onnx_call *call) {
  return lk_onnx_give(call, join_inputs(call, call->op->same));
}

static lk_status lower_mean(const lk_onnx_call *call) {
  LK_TRY(lk_require_float(&lk_info(call->g, call->inputs[0])->type, "the input"));
  lk_value sum = join_inputs(call, &lk_op_add);
  return lk_onnx_give(call, lk_div(call->g, sum, lk_number(call->g, sum, call->input_count)));
}

static lk_value clip_bound(const lk_onnx_call *call, int index, const char *name) {
  const Pb__Attribute *bound = lk_find_attribute(call->proto, name);
  return bound ? lk_number(call->g, call->inputs[0], bound->real) : lk_onnx_input(call, index);
}

static lk_status lower_clip(const lk_onnx_call *call) {
  lk_value low = clip_bound(call, 1, "min");
  return lk_onnx_give(call, lk_clip(call->g, call->inputs[0], low, clip_bound(call, 2, "max")));
}

static lk_status lower_relu(const lk_onnx_call *call) {
  lk_value x = call->inputs[0];
  if (lk_is_float(lk_dtype_of(call->g, x))) return lower_same(call);
  return lk_onnx_give(call, lk_maximum(call->g, x, lk_number(call->g, x, 0)));
}

static lk_status lower_mod(const lk_onnx_call *call) {
  bool truncates = lk_integer_attribute(call->proto, "fmod", 0);
  return lk_onnx_give(
      call, (truncates ? lk_fmod : lk_mod)(call->g, call->inputs[0], lk_onnx_input(call, 1)));
}

/* The result has the base's type, and our op takes two operands of one. */
static lk_value any_power(lk_graph *g, lk_value base, lk_value exponent) {
  lk_dtype dtype = lk_dtype_of(g, base);
  lk_dtype wide = lk_is_float(lk_dtype_of(g, exponent)) ? LK_F64 : LK_I64;
  lk_dtype common = lk_is_float(dtype) ? dtype : wide;
  lk_value common_base = lk_cast(g, base, common);
  return lk_cast(g, lk_pow(g, common_base, lk_cast(g, exponent, common)), dtype);
}

/* Squares and cubes, which norms and GELU are spelled with, are far cheaper as products. */
static lk_status lower_pow(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value base = call->inputs[0];
  lk_tensor exponent = lk_constant_of(g, lk_onnx_input(call, 1));
  bool is_scalar =
      exponent.data && lk_size(&exponent) == 1 && exponent.type.shape.rank <= lk_rank_of(g, base);
  double power = is_scalar ? lk_get(&exponent, 0) : 0;
  if (power != 2 && power != 3)
    return lk_onnx_give(call, any_power(g, base, lk_onnx_input(call, 1)));
  lk_value square = lk_mul(g, base, base);
  return lk_onnx_give(call, power == 2 ? square : lk_mul(g, square, base));
}

static lk_status lower_gelu(const lk_onnx_call *call) {
  bool by_tanh = strcmp(lk_text_attribute(call->proto, "approximate", "none"), "tanh") == 0;
  return lk_onnx_give(call, (by_tanh ? lk_gelu_tanh : lk_gelu)(call->g, call->inputs[0]));
}

static lk_status lower_cast(const lk_onnx_call *call) {
  lk_dtype dtype = lk_dtype_from_onnx(lk_integer_attribute(call->proto, "to", 0));
  if (call->input_count > 1) dtype = lk_dtype_of(call->g, call->inputs[1]);
  if (dtype == LK_NO_DTYPE)
    return lk_fail(LK_UNSUPPORTED, "the type that it casts to is not supported");
  return lk_onnx_give(call, lk_cast(call->g, call->inputs[0], dtype));
}

static lk_status lower_gemm(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  const Pb__Node *proto = call->proto;
  LK_TRY(lk_require_rank(&lk_info(g, call->inputs[0])->type, 2, "the left operand"));
  lk_value y = lk_gemm(g, call->inputs[0], lk_integer_attribute(proto, "transA", 0),
                       lk_onnx_input(call, 1), lk_integer_attribute(proto, "transB", 0));
  y = lk_scale(g, y, lk_real_attribute(proto, "alpha", 1));
  if (lk_onnx_input(call, 2))
    y = lk_add(g, y, lk_scale(g, call->inputs[2], lk_real_attribute(proto, "beta", 1)));
  return lk_onnx_give(call, y);
}

const lk_onnx_op lk_onnx_math_ops[] = {
    {"Add", lower_same, &lk_op_add},
    {"Sub", lower_same, &lk_op_sub},
    {"Mul", lower_same, &lk_op_mul},
    {"Div", lower_same, &lk_op_div},
    {"Equal", lower_same, &lk_op_equal},
    {"Less", lower_same, &lk_op_less},
    {"Where", lower_same, &lk_op_where},
    {"Neg", lower_same, &lk_op_neg},
    {"Sqrt", lower_same, &lk_op_sqrt},
    {"Exp", lower_same, &lk_op_exp},
    {"Log", lower_same, &lk_op_log},
    {"Erf", lower_same, &lk_op_erf},
    {"Tanh", lower_same, &lk_op_tanh},
    {"Sigmoid", lower_same, &lk_op_sigmoid},
    {"Relu", lower_relu, &lk_op_relu},
    {"Abs", lower_same, &lk_op_abs},
    {"Floor", lower_same, &lk_op_floor},
    {"Round", lower_same, &lk_op_round},
    {"Sin", lower_same, &lk_op_sin},
    {"Cos", lower_same, &lk_op_cos},
    {"Asin", lower_same, &lk_op_asin},
    {"Acos", lower_same, &lk_op_acos},
    {"Atan", lower_same, &lk_op_atan},
    {"Max", lower_variadic, &lk_op_maximum},
    {"Min", lower_variadic, &lk_op_minimum},
    {"BitwiseAnd", lower_same, &lk_op_bit_and},
    {"BitwiseOr", lower_same, &lk_op_bit_or},
    {"BitwiseXor", lower_same, &lk_op_bit_xor},
    {"MatMul", lower_same, &lk_op_matmul},
    {"BinaryCrossEntropy", lower_same, &lk_op_binary_cross_entropy},
    {"Mod", lower_mod, &lk_op_mod},
    {"Pow", lower_pow, &lk_op_pow},
    {"Gelu", lower_gelu, &lk_op_gelu},
    {"Identity", lower_identity, .takes_sequences = true},
    {"Sum", lower_variadic, &lk_op_add},
    {"Mean", lower_mean},
    {"Clip", lower_clip},
    {"Cast", lower_cast},
    {"CastLike", lower_cast},
    {"Gemm", lower_gemm},
    {0},
};
