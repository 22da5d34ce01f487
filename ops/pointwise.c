/* Ops that compute each element from the same element of their broadcast operands. */
#include "ops/chain.h"
#include "ops/pointwise_gradients.h"
#include "ops/shared/scalar_formulas.h"

/* ---- Checks ---- */

static lk_status broadcast_inputs(const lk_node *node, const lk_type *in, lk_shape *out) {
  *out = (lk_shape){0};
  for (int i = 0; i < node->input_count; i++)
    LK_TRY(lk_broadcast(out, &in[i].shape, out));
  return LK_OK;
}

/* The operands from `first` on share the output's dtype. attrs.dtype marks uint64. */
static lk_status infer_from(int first, lk_node *node, const lk_type *in, lk_type *out) {
  out->dtype = in[first].dtype;
  node->attrs.dtype = out->dtype == LK_U64 ? LK_U64 : LK_NO_DTYPE;
  for (int i = first + 1; i < node->input_count; i++)
    LK_REQUIRE(in[i].dtype == out->dtype, "the operands are %s and %s: cast one of them",
               lk_dtype_name(out->dtype), lk_dtype_name(in[i].dtype));
  return broadcast_inputs(node, in, &out->shape);
}

static lk_status any_infer(lk_node *node, const lk_type *in, lk_type *out) {
  return infer_from(0, node, in, out);
}

static lk_status number_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(in[0].dtype != LK_BOOL, "the operands must be numbers, not bool");
  return infer_from(0, node, in, out);
}

static lk_status float_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(&in[0], "the operand"));
  return infer_from(0, node, in, out);
}

static lk_status integer_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(!lk_is_float(in[0].dtype), "the operands must be integers, not %s",
             lk_dtype_name(in[0].dtype));
  return number_infer(node, in, out);
}

static lk_status compare_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(infer_from(0, node, in, out));
  out->dtype = LK_BOOL;
  return LK_OK;
}

static lk_status where_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(in[0].dtype == LK_BOOL, "the condition must be bool, not %s",
             lk_dtype_name(in[0].dtype));
  return infer_from(1, node, in, out);
}

/* For a cast and a chain, whose dtype is attrs.dtype. */
static lk_status typed_infer(lk_node *node, const lk_type *in, lk_type *out) {
  out->dtype = node->attrs.dtype;
  LK_REQUIRE(out->dtype > LK_NO_DTYPE && out->dtype <= LK_BOOL, "%d is not a dtype",
             (int)out->dtype);
  return broadcast_inputs(node, in, &out->shape);
}

/* ---- Chains ---- */

static lk_formula without_sign(lk_formula formula) {
  switch (formula) {
  case LK_FORMULA_LESS:
    return LK_FORMULA_UNSIGNED_LESS;
  case LK_FORMULA_MAXIMUM:
    return LK_FORMULA_UNSIGNED_MAXIMUM;
  case LK_FORMULA_MINIMUM:
    return LK_FORMULA_UNSIGNED_MINIMUM;
  case LK_FORMULA_DIV:
  case LK_FORMULA_FLOOR_DIVIDE:
    return LK_FORMULA_UNSIGNED_DIV;
  case LK_FORMULA_MOD:
  case LK_FORMULA_FMOD:
    return LK_FORMULA_UNSIGNED_MOD;
  case LK_FORMULA_ABS:
    return LK_FORMULA_COPY;
  default:
    return formula;
  }
}

lk_chain lk_chain_of(const lk_node *node) {
  if (node->op == &lk_op_chain) return *(const lk_chain *)node->attrs.data;
  lk_chain chain = {.step_count = 1};
  bool to_bool = node->op == &lk_op_cast && node->attrs.dtype == LK_BOOL;
  chain.steps[0].formula = to_bool ? LK_FORMULA_NONZERO : (lk_formula)node->op->formula;
  if (node->attrs.dtype == LK_U64) chain.steps[0].formula = without_sign(chain.steps[0].formula);
  for (int i = 0; i < node->input_count; i++)
    chain.steps[0].operands[i] = i;
  return chain;
}

static bool fits_register(lk_dtype dtype) {
  return dtype == LK_F32 || lk_is_half(dtype) || dtype == LK_BOOL;
}

bool lk_can_chain(const lk_graph *g, const lk_node *node) {
  if (!(node->op->traits & LK_POINTWISE)) return false;
  for (int i = 0; i < node->input_count; i++) {
    lk_dtype dtype = lk_dtype_of(g, node->inputs[i]);
    if (!fits_register(dtype) && dtype != LK_U8) return false;
  }
  return fits_register(lk_dtype_of(g, node->outputs[0]));
}

/* ---- The reference kernel ---- */

static double apply_to_reals(lk_formula formula, double a, double b, double c) {
  switch (formula) {
#define CASE(name, expression)                                                                     \
  case LK_FORMULA_##name:                                                                          \
    return expression;
    LK_FORMULAS(CASE)
#undef CASE
  default:
    return NAN;
  }
}

typedef struct operand {
  const lk_tensor *tensor;
  lk_view view;
  size_t size;
} operand;

static size_t place_in(const operand *from, const lk_tensor *out, size_t size, size_t index) {
  if (from->size == size) return index;
  return from->size == 1 ? 0 : (size_t)lk_view_locate(&out->type.shape, &from->view, index);
}

static lk_status integer_reference(lk_formula formula, int count, const operand *from,
                                   const lk_tensor *out) {
  size_t size = lk_size(out);
  for (size_t i = 0; i < size; i++) {
    int64_t operands[LK_CHAIN_INPUTS] = {0};
    int64_t result = 0;
    for (int k = 0; k < count; k++)
      operands[k] = lk_get_integer(from[k].tensor, place_in(&from[k], out, size, i));
    LK_REQUIRE(lk_integer_formula(formula, operands[0], operands[1], operands[2], &result),
               "an integer is divided by zero");
    lk_store_integer(out->data, out->type.dtype, i, result);
  }
  return LK_OK;
}

static void real_reference(const lk_chain *chain, int count, const operand *from,
                           const lk_tensor *out) {
  size_t size = lk_size(out);
  double registers[LK_CHAIN_INPUTS + LK_CHAIN_STEPS] = {0};
  double *results = registers + LK_CHAIN_INPUTS;
  for (size_t i = 0; i < size; i++) {
    for (int k = 0; k < count; k++)
      registers[k] = lk_get(from[k].tensor, place_in(&from[k], out, size, i));
    for (int s = 0; s < chain->step_count; s++) {
      const int *at = chain->steps[s].operands;
      results[s] = apply_to_reals(chain->steps[s].formula, registers[at[0]], registers[at[1]],
                                  registers[at[2]]);
    }
    lk_set(out, i, results[chain->step_count - 1]);
  }
}

static lk_status pointwise_reference(const lk_node *node, const lk_tensor *in,
                                     const lk_tensor *out) {
  operand from[LK_CHAIN_INPUTS];
  bool has_floats = node->op == &lk_op_chain;
  for (int k = 0; k < node->input_count; k++) {
    const lk_shape *shape = &in[k].type.shape;
    lk_view dense = lk_dense_view(shape, NULL);
    from[k] =
        (operand){&in[k], lk_broadcast_view(shape, &dense, &out->type.shape), lk_size(&in[k])};
    has_floats |= lk_is_float(in[k].type.dtype);
    has_floats |= in[k].type.dtype == LK_U64 && lk_is_float(out->type.dtype);
  }
  lk_chain chain = lk_chain_of(node);
  if (!has_floats) return integer_reference(chain.steps[0].formula, node->input_count, from, out);
  real_reference(&chain, node->input_count, from, out);
  return LK_OK;
}

/* ---- Definitions and builders ---- */

#define POINTWISE(op, arity, formula_name, check, gradient)                                        \
  const lk_op_def lk_op_##op = {.name = #op,                                                       \
                                .input_count = (arity),                                            \
                                .output_count = 1,                                                 \
                                .traits = LK_POINTWISE,                                            \
                                .formula = LK_FORMULA_##formula_name,                              \
                                .infer = (check),                                                  \
                                .grad = (gradient),                                                \
                                .reference = pointwise_reference,                                  \
                                .sample_axis = lk_aligned_sample_axis,                             \
                                .input_layouts = {LK_ANY_STRIDES, LK_ANY_STRIDES, LK_ANY_STRIDES}, \
                                .output_layout = LK_ANY_STRIDES,                                   \
                                .in_place_inputs = ~0U};

#define UNARY(op, formula_name, check, gradient)                                                   \
  POINTWISE(op, 1, formula_name, check, gradient)                                                  \
  lk_value lk_##op(lk_graph *g, lk_value x) {                                                      \
    return lk_emit(g, &lk_op_##op, NULL, LK_INPUTS(x));                                            \
  }

#define BINARY(op, formula_name, check, gradient)                                                  \
  POINTWISE(op, 2, formula_name, check, gradient)                                                  \
  lk_value lk_##op(lk_graph *g, lk_value a, lk_value b) {                                          \
    return lk_emit(g, &lk_op_##op, NULL, LK_INPUTS(a, b));                                         \
  }

BINARY(add, ADD, number_infer, lk_add_grad)
BINARY(sub, SUB, number_infer, lk_sub_grad)
BINARY(mul, MUL, number_infer, lk_mul_grad)
BINARY(div, DIV, number_infer, lk_div_grad)
BINARY(mod, MOD, number_infer, lk_remainder_grad)
BINARY(fmod, FMOD, number_infer, lk_remainder_grad)
BINARY(floor_divide, FLOOR_DIVIDE, number_infer, lk_flat_grad)
BINARY(maximum, MAXIMUM, number_infer, lk_extreme_grad)
BINARY(minimum, MINIMUM, number_infer, lk_extreme_grad)
BINARY(bit_and, BIT_AND, integer_infer, NULL)
BINARY(bit_or, BIT_OR, integer_infer, NULL)
BINARY(bit_xor, BIT_XOR, integer_infer, NULL)
BINARY(pow, POW, number_infer, lk_pow_grad)
BINARY(equal, EQUAL, compare_infer, NULL)
BINARY(less, LESS, compare_infer, NULL)
BINARY(binary_cross_entropy, BINARY_CROSS_ENTROPY, float_infer, lk_binary_cross_entropy_grad)
UNARY(neg, NEG, number_infer, lk_neg_grad)
UNARY(sqrt, SQRT, float_infer, lk_sqrt_grad)
UNARY(exp, EXP, float_infer, lk_exp_grad)
UNARY(log, LOG, float_infer, lk_log_grad)
UNARY(erf, ERF, float_infer, lk_erf_grad)
UNARY(tanh, TANH, float_infer, lk_tanh_grad)
UNARY(sigmoid, SIGMOID, float_infer, lk_sigmoid_grad)
UNARY(abs, ABS, number_infer, lk_abs_grad)
UNARY(floor, FLOOR, float_infer, lk_flat_grad)
UNARY(detach, COPY, any_infer, lk_flat_grad)
UNARY(round, ROUND, float_infer, lk_flat_grad)
UNARY(sin, SIN, float_infer, lk_sin_grad)
UNARY(cos, COS, float_infer, lk_cos_grad)
UNARY(asin, ASIN, float_infer, lk_asin_grad)
UNARY(acos, ACOS, float_infer, lk_acos_grad)
UNARY(atan, ATAN, float_infer, lk_atan_grad)
UNARY(log1p, LOG1P, float_infer, lk_log1p_grad)
UNARY(relu, RELU, float_infer, lk_relu_grad)
UNARY(gelu, GELU, float_infer, lk_gelu_grad)
UNARY(gelu_tanh, GELU_TANH, float_infer, lk_gelu_tanh_grad)
POINTWISE(silu, 1, SILU, float_infer, lk_silu_grad)
POINTWISE(hard_swish, 1, HARD_SWISH, float_infer, lk_hard_swish_grad)
POINTWISE(softplus, 1, SOFTPLUS, float_infer, lk_softplus_grad)
POINTWISE(sign, 1, SIGN, float_infer, lk_flat_grad)
/* (x, low, high) */
POINTWISE(clip, 3, CLIP, float_infer, lk_clip_grad)
/* (x, the slope below 0) */
POINTWISE(leaky_relu, 2, LEAKY_RELU, float_infer, lk_leaky_relu_grad)
/* (x, depth, rate): x where it is positive, and else depth * (exp(rate * x) - 1). */
POINTWISE(elu, 3, ELU, float_infer, lk_elu_grad)
POINTWISE(where, 3, WHERE, where_infer, lk_where_grad)
/* (x, limit, levels) */
POINTWISE(round_to_levels, 3, ROUND_TO_LEVELS, float_infer, lk_straight_through_grad)
POINTWISE(cast, 1, COPY, typed_infer, lk_cast_grad)
POINTWISE(copy, 1, COPY, any_infer, NULL)
/* (the activation's output for ReLU and its input for the others, dy) */
POINTWISE(silu_grad, 2, SILU_GRAD, float_infer, NULL)
POINTWISE(hard_swish_grad, 2, HARD_SWISH_GRAD, float_infer, NULL)
POINTWISE(relu_grad, 2, RELU_GRAD, float_infer, NULL)
POINTWISE(gelu_grad, 2, GELU_GRAD, float_infer, NULL)
POINTWISE(gelu_tanh_grad, 2, GELU_TANH_GRAD, float_infer, NULL)
/* Runs the lk_chain in its payload. */
POINTWISE(chain, LK_VARIADIC, COPY, typed_infer, NULL)

lk_value lk_where(lk_graph *g, lk_value condition, lk_value if_true, lk_value if_false) {
  return lk_emit(g, &lk_op_where, NULL, LK_INPUTS(condition, if_true, if_false));
}

lk_value lk_cast(lk_graph *g, lk_value x, lk_dtype dtype) {
  if (dtype != LK_NO_DTYPE && lk_dtype_of(g, x) == dtype) return x;
  return lk_emit(g, &lk_op_cast, &(lk_attrs){.dtype = dtype}, LK_INPUTS(x));
}

lk_value lk_scale(lk_graph *g, lk_value x, double factor) {
  return factor == 1 ? x : lk_mul(g, x, lk_number(g, x, factor));
}
