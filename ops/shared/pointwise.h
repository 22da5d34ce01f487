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
  X(RELU, lk_real_relu(a)) \
  X(GELU, a * lk_real_normal_cdf(a)) \
  X(GELU_TANH, a * lk_real_gelu_gate(a)) \
  X(BINARY_CROSS_ENTROPY, lk_real_softplus(a) - a * b) \
  X(RELU_GRAD, lk_real_relu_grad(a, b)) \
  X(GELU_GRAD, b * lk_real_gelu_slope(a)) \
  X(GELU_TANH_GRAD, b * lk_real_gelu_tanh_slope(a))
// clang-format on

#define LK_NAME_FORMULA(name, expression) LK_FORMULA_##name,
typedef enum lk_formula { LK_FORMULAS(LK_NAME_FORMULA) LK_FORMULA_INTEGER_MOD } lk_formula;
#undef LK_NAME_FORMULA

static inline int64_t lk_divide_integers(lk_formula formula, int64_t a, int64_t b) {
  bool is_quotient = formula == LK_FORMULA_DIV;
  if (b == -1) return is_quotient ? (int64_t)(0 - (uint64_t)a) : 0; /* INT64_MIN / -1 traps. */
  if (is_quotient) return a / b;
  return a % b != 0 && (a % b < 0) != (b < 0) ? a % b + b : a % b;
}

/* The same on integers, which wrap on overflow. Returns false for a zero divisor. */
static inline bool lk_integer_formula(lk_formula formula, int64_t a, int64_t b, int64_t c,
                                      int64_t *out) {
  switch (formula) {
  case LK_FORMULA_DIV:
  case LK_FORMULA_INTEGER_MOD:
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
  default: /* A copy or a cast, which the store completes. */
    *out = a;
  }
  return true;
}

#endif
