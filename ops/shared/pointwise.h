/* The pointwise formulas, each written once. The expressions are over the operands a, b and c, in
 * the terms of formulas.h. Bools are 0 and 1. */
#ifndef LK_OPS_SHARED_POINTWISE_H
#define LK_OPS_SHARED_POINTWISE_H

#include <stdbool.h>
#include <stdint.h>

// clang-format off
#define LK_FORMULAS(X) \
  X(COPY, a) \
  X(NONZERO, LK_PICK(a != LK_REAL(0), LK_REAL(1), LK_REAL(0))) \
  X(ADD, a + b) \
  X(SUB, a - b) \
  X(MUL, a * b) \
  X(DIV, a / b) \
  X(POW, lk_real_pow(a, b)) \
  X(EQUAL, LK_PICK(a == b, LK_REAL(1), LK_REAL(0))) \
  X(LESS, LK_PICK(a < b, LK_REAL(1), LK_REAL(0))) \
  X(WHERE, LK_PICK(a != LK_REAL(0), b, c)) \
  X(NEG, -a) \
  X(SQRT, lk_real_sqrt(a)) \
  X(EXP, lk_real_exp(a)) \
  X(LOG, lk_real_log(a)) \
  X(ERF, lk_real_erf(a)) \
  X(TANH, lk_real_tanh(a)) \
  X(SIGMOID, lk_real_sigmoid(a)) \
  X(ABS, lk_real_abs(a)) \
  X(FLOOR, lk_real_floor(a)) \
  X(ROUND, lk_real_round(a)) \
  X(SIN, lk_real_sin(a)) \
  X(COS, lk_real_cos(a)) \
  X(ASIN, lk_real_asin(a)) \
  X(ACOS, lk_real_acos(a)) \
  X(ATAN, lk_real_atan(a)) \
  X(LOG1P, lk_real_log1p(a)) \
  X(MAXIMUM, lk_real_maximum(a, b)) \
  X(MINIMUM, -lk_real_maximum(-a, -b)) \
  X(FMOD, lk_real_fmod(a, b)) \
  X(MOD, lk_real_mod(a, b)) \
  X(FLOOR_DIVIDE, lk_real_floor_divide(a, b)) \
  X(ROUND_TO_LEVELS, lk_real_round_to_levels(a, b, c)) \
  X(RELU, lk_real_relu(a)) \
  X(CLIP, lk_real_clip(a, b, c)) \
  X(LEAKY_RELU, LK_PICK(a > LK_REAL(0), a, a * b)) \
  X(ELU, LK_PICK(a > LK_REAL(0), a, b * lk_real_expm1(a * c))) \
  X(SOFTPLUS, lk_real_softplus(a)) \
  X(SIGN, LK_PICK(a > LK_REAL(0), LK_REAL(1), LK_PICK(a < LK_REAL(0), LK_REAL(-1), a))) \
  X(GELU, a * lk_real_normal_cdf(a)) \
  X(GELU_TANH, a * lk_real_gelu_gate(a)) \
  X(SILU, a * lk_real_sigmoid(a)) \
  X(HARD_SWISH, lk_real_hard_swish(a)) \
  X(BINARY_CROSS_ENTROPY, lk_real_softplus(a) - a * b) \
  X(RELU_GRAD, lk_real_relu_grad(a, b)) \
  X(SILU_GRAD, b * lk_real_silu_slope(a)) \
  X(HARD_SWISH_GRAD, lk_real_hard_swish_grad(a, b)) \
  X(GELU_GRAD, b * lk_real_gelu_slope(a)) \
  X(GELU_TANH_GRAD, b * lk_real_gelu_tanh_slope(a))
// clang-format on

#define LK_NAME_FORMULA(name, expression) LK_FORMULA_##name,
typedef enum lk_formula {
  LK_FORMULAS(LK_NAME_FORMULA)
  /* These are for integers alone. */
  LK_FORMULA_BIT_AND,
  LK_FORMULA_BIT_OR,
  LK_FORMULA_BIT_XOR,
  /* These are for uint64, where they differ. */
  LK_FORMULA_UNSIGNED_LESS,
  LK_FORMULA_UNSIGNED_MAXIMUM,
  LK_FORMULA_UNSIGNED_MINIMUM,
  LK_FORMULA_UNSIGNED_DIV,
  LK_FORMULA_UNSIGNED_MOD
} lk_formula;
#undef LK_NAME_FORMULA

static inline int64_t lk_divide_integers(lk_formula formula, int64_t a, int64_t b) {
  bool is_quotient = formula == LK_FORMULA_DIV || formula == LK_FORMULA_FLOOR_DIVIDE;
  if (b == -1) return is_quotient ? (int64_t)(0 - (uint64_t)a) : 0; /* INT64_MIN / -1 traps. */
  bool floors = formula == LK_FORMULA_FLOOR_DIVIDE || formula == LK_FORMULA_MOD;
  bool steps_down = floors && a % b != 0 && (a % b < 0) != (b < 0);
  if (is_quotient) return a / b - steps_down;
  return steps_down ? a % b + b : a % b;
}

static inline bool lk_unsigned_formula(lk_formula formula, uint64_t a, uint64_t b, int64_t *out) {
  bool divides = formula == LK_FORMULA_UNSIGNED_DIV || formula == LK_FORMULA_UNSIGNED_MOD;
  uint64_t result = a < b;
  if (divides && b) result = formula == LK_FORMULA_UNSIGNED_DIV ? a / b : a % b;
  if (formula == LK_FORMULA_UNSIGNED_MAXIMUM) result = a > b ? a : b;
  if (formula == LK_FORMULA_UNSIGNED_MINIMUM) result = a < b ? a : b;
  *out = (int64_t)result;
  return !divides || b;
}

/* A negative power truncates. */
static inline int64_t lk_integer_power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1;
  uint64_t square = (uint64_t)base;
  for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1, square *= square)
    if (bits & 1) result *= square;
  return (int64_t)result;
}

/* The same on integers, which wrap on overflow. Returns false for a zero divisor. */
static inline bool lk_integer_formula(lk_formula formula, int64_t a, int64_t b, int64_t c,
                                      int64_t *out) {
  if (formula >= LK_FORMULA_UNSIGNED_LESS)
    return lk_unsigned_formula(formula, (uint64_t)a, (uint64_t)b, out);
  switch (formula) {
  case LK_FORMULA_DIV:
  case LK_FORMULA_FLOOR_DIVIDE:
  case LK_FORMULA_FMOD:
  case LK_FORMULA_MOD:
    *out = b ? lk_divide_integers(formula, a, b) : 0;
    return b != 0;
  case LK_FORMULA_ADD:
    *out = (int64_t)((uint64_t)a + (uint64_t)b);
    break;
  case LK_FORMULA_SUB:
    *out = (int64_t)((uint64_t)a - (uint64_t)b);
    break;
  case LK_FORMULA_MUL:
    *out = (int64_t)((uint64_t)a * (uint64_t)b);
    break;
  case LK_FORMULA_NEG:
    *out = (int64_t)(0 - (uint64_t)a);
    break;
  case LK_FORMULA_EQUAL:
    *out = a == b;
    break;
  case LK_FORMULA_LESS:
    *out = a < b;
    break;
  case LK_FORMULA_WHERE:
    *out = a ? b : c;
    break;
  case LK_FORMULA_POW:
    *out = lk_integer_power(a, b);
    break;
  case LK_FORMULA_ABS:
    *out = a < 0 ? (int64_t)(0 - (uint64_t)a) : a;
    break;
  case LK_FORMULA_MAXIMUM:
    *out = a > b ? a : b;
    break;
  case LK_FORMULA_MINIMUM:
    *out = a < b ? a : b;
    break;
  case LK_FORMULA_BIT_AND:
    *out = a & b;
    break;
  case LK_FORMULA_BIT_OR:
    *out = a | b;
    break;
  case LK_FORMULA_BIT_XOR:
    *out = a ^ b;
    break;
  default: /* A copy, or a cast, which the store completes. */
    *out = a;
  }
  return true;
}

#endif
