/* The parts of the raising pass. A rule returns what stands for its node, or LK_NO_VALUE. */
#ifndef LK_EXECUTOR_PASSES_PATTERNS_H
#define LK_EXECUTOR_PASSES_PATTERNS_H

#include "executor/passes/rewrite.h"

static inline bool lk_same_shape(const lk_graph *g, lk_value a, lk_value b) {
  return lk_shape_equal(&lk_info(g, a)->type.shape, &lk_info(g, b)->type.shape);
}

/* ---- raise.c ---- */

bool lk_is_scalar_constant(const lk_graph *g, lk_value value, double *out);

/* Looks through products and quotients with constants, and multiplies `*scale` by them. */
lk_value lk_without_factors(const lk_graph *g, lk_value value, double *scale);

/* ---- raise_formulas.c ---- */

/* A constant vector. */
lk_value lk_ones(lk_graph *g, int64_t count);

/* Layer and RMS norm, and then their scale and bias. */
lk_value lk_raise_row_norm(lk_graph *g, const lk_node *node);
lk_value lk_raise_gelu(lk_graph *g, const lk_node *node);
lk_value lk_raise_silu(lk_graph *g, const lk_node *node);
lk_value lk_raise_guarded_softmax(lk_graph *g, const lk_node *node);

/* The softmax p, if `node` is where(isnan(p), 0, p); otherwise NULL. */
const lk_node *lk_guarded_softmax(const lk_graph *g, const lk_node *node);

/* ---- raise_attention.c ---- */

lk_status lk_raise_attention(lk_graph **graph);

/* ---- raise_group_norm.c ---- */

/* The norm, and then its scale and bias. */
lk_value lk_raise_group_norm(lk_graph *g, const lk_node *node);

#endif
