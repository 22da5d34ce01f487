#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"

enum { DY, X, STATISTICS, Y };      /* The inputs of normalize_sums. */
enum { SCALE = 2, BIAS, RESIDUAL }; /* And of normalize. */

/* The normalize node whose ReLU alone masks the gradient that `sums` takes, or NULL. */
static const lk_node *rectifier_of(const lk_graph *g, const lk_node *sums) {
  if (!sums || sums->op != &lk_op_normalize_sums) return NULL;
  const lk_node *norm = lk_made_by(g, sums->inputs[Y], &lk_op_normalize);
  return norm && !norm->inputs[RESIDUAL] ? norm : NULL;
}

lk_status lk_rectify_norms(lk_graph **graph) {
  const lk_graph *from = *graph;
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, from, from->arena));
  for (const lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    bool is_grad = node->op == &lk_op_normalize_grad;
    const lk_node *sums =
        is_grad ? lk_made_by(from, rewrite.old->inputs[DY], &lk_op_normalize_sums) : rewrite.old;
    const lk_node *norm = rectifier_of(from, sums);
    if (!norm) {
      lk_rewrite_keep(&rewrite);
      continue;
    }
    const lk_value *map = rewrite.map;
    lk_value inputs[] = {map[sums->inputs[DY]],    node->inputs[X],
                         node->inputs[STATISTICS], map[norm->inputs[SCALE]],
                         map[norm->inputs[BIAS]],  node->inputs[node->input_count - 1]};
    const lk_op_def *op = is_grad ? &lk_op_rectified_grad : &lk_op_rectified_sums;
    /* Nothing reads the sums' first output any more. */
    lk_emit_all(rewrite.to, op, NULL, op->input_count, inputs, rewrite.outputs + !is_grad);
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}
