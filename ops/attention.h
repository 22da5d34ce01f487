/* The operands of the attention ops. */
#ifndef LK_OPS_ATTENTION_H
#define LK_OPS_ATTENTION_H

#include "ops/ops.h"

/* Beside a mask's entry this low, fp32 keeps nothing of a score. */
#define LK_DROWNING_MASK (-1e9F)

static inline bool lk_is_attention_grad(const lk_node *node) {
  return node->op == &lk_op_attention_grad || node->op == &lk_op_general_attention_grad;
}

/* The general ops have two more inputs after the plain ones'. These give their numbers, or 0 for
 * one that the node lacks. */
static inline int lk_attention_extra(const lk_node *node, int place) {
  int input = (lk_is_attention_grad(node) ? 6 : 3) + place;
  return input < node->input_count && node->inputs[input] ? input : 0;
}

static inline int lk_attention_mask(const lk_node *node) {
  return lk_attention_extra(node, 0);
}

static inline int lk_attention_random_key(const lk_node *node) {
  return lk_attention_extra(node, 1);
}

/* Repeats each head of x, so that there are `heads`. */
lk_value lk_repeat_heads(lk_graph *g, lk_value x, int64_t heads);

#endif
