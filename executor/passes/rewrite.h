/* The frame of a pass: it walks the nodes that matter in order, and builds a new graph.
 *
 *   for (const lk_node *node; (node = lk_rewrite_next(&rewrite));)
 *     if (matches) rewrite.outputs[0] = something(rewrite.to, node->inputs[0]);
 *     else lk_rewrite_keep(&rewrite);
 *
 * Errors are sticky in the new graph, and end the walk. */
#ifndef LK_EXECUTOR_PASSES_REWRITE_H
#define LK_EXECUTOR_PASSES_REWRITE_H

#include "ops/ops.h"

typedef struct lk_rewrite {
  const lk_graph *from;
  lk_graph *to;
  const lk_node *old; /* The current node, in `from`. */
  lk_node node;       /* The same with its inputs in `to`. A pass may change them. */
  lk_value *outputs;  /* What stands for its outputs in `to`. The pass sets these. */
  lk_value *map;      /* From values of `from` to values of `to`. */
  int *readers;       /* Of each value of `from`, among the nodes that matter and the results. */
  int place;
} lk_rewrite;

lk_status lk_rewrite_begin(lk_rewrite *rewrite, const lk_graph *from, lk_arena *arena);

/* Whether a result or an effect depends on the node, given `readers`. */
bool lk_matters(const lk_node *node, const int *readers);

/* Skips the nodes that do not matter. Returns NULL at the end. */
lk_node *lk_rewrite_next(lk_rewrite *rewrite);

/* Emits the current node as it now stands. */
void lk_rewrite_keep(lk_rewrite *rewrite);

/* Gives the new graph the old one's results. */
void lk_rewrite_keep_results(lk_rewrite *rewrite);

/* Verifies the new graph, and hands it over. */
lk_status lk_rewrite_end(lk_rewrite *rewrite, lk_graph **out);

/* A whole pass in one call. `rule` returns the new first output, or LK_NO_VALUE to keep the node.
 */
typedef lk_value lk_rewrite_rule(lk_graph *g, const lk_node *node);
lk_status lk_rewrite_by(lk_graph **graph, lk_rewrite_rule *rule);

/* The node of the new graph whose first output is `value`, if one reader alone will read that: so
 * that reader can take over its work. `op` may be NULL, for any. */
const lk_node *lk_private_producer(const lk_graph *g, lk_value value, const lk_op_def *op);

/* lk_emit() with the op, attributes and name of `node`. */
lk_value lk_emit_like(lk_graph *g, const lk_node *node, const lk_value *inputs);

/* The int64 vector that is fed as `name`. It is added if the graph does not read it yet. */
lk_value lk_integer_input(lk_graph *g, const char *name, int64_t length);

#endif
