/* The pointwise formulas, each written once, and chains of them. The expressions are over the
 * operands a, b and c, in the terms of formulas.h. Bools are 0 and 1. */
#ifndef LK_OPS_CHAIN_H
#define LK_OPS_CHAIN_H

#include "runtime/op_def.h"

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

enum { LK_CHAIN_INPUTS = 8, LK_CHAIN_STEPS = 16, LK_FORMULA_OPERANDS = 3 };

/* The payload of a chain op. Register i holds input i, and register LK_CHAIN_INPUTS + s the
 * result of step s. The last step gives the output. */
typedef struct lk_chain {
  int step_count;
  struct lk_chain_step {
    lk_formula formula;
    int operands[LK_FORMULA_OPERANDS]; /* Those that the formula does not read are 0. */
  } steps[LK_CHAIN_STEPS];
} lk_chain;

/* Any LK_POINTWISE node as a chain over its own inputs. */
lk_chain lk_chain_of(const lk_node *node);

/* Whether a chain computes the node exactly, in fp32 registers. */
bool lk_can_chain(const lk_graph *g, const lk_node *node);

#endif
