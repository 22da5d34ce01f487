/* Chains of pointwise formulas. */
#ifndef LK_OPS_CHAIN_H
#define LK_OPS_CHAIN_H

#include "ops/shared/pointwise.h"
#include "runtime/op_def.h"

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

/* The formula by which a sum, max, product or reduce_chain joins two elements. */
lk_formula lk_join_of(const lk_node *node);

#endif
