/* Reverse-mode differentiation: each op's rule emits ordinary nodes. */
#include "executor/passes/passes.h"

#include "ops/ops.h"

static void mark_dependents(const lk_graph *g, bool *varies) {
  for (int i = 0; i < g->node_count; i++) {
    const lk_node *node = g->nodes[i];
    if (node->op->traits & LK_NO_GRADIENT || !lk_is_float(lk_dtype_of(g, node->outputs[0])))
      continue;
    for (int k = 0; k < node->input_count; k++)
      varies[node->outputs[0]] |= varies[node->inputs[k]];
  }
}

static lk_status pull_back(lk_graph *g, const lk_node *node, const bool *varies,
                           lk_value *gradients) {
  if (!node->op->grad) return lk_node_context(lk_fail(LK_UNSUPPORTED, "it has no gradient"), node);
  lk_value *dx = lk_arena_alloc(g->arena, (size_t)node->input_count, sizeof *dx);
  LK_ALLOCATED(dx);
  g->scope = node->name;
  node->op->grad(g, node, gradients[node->outputs[0]], dx);
  for (int k = 0; k < node->input_count; k++) {
    lk_value input = node->inputs[k];
    if (!varies[input] || !dx[k]) continue;
    lk_value share = lk_sum_to(g, dx[k], lk_shape_of(g, input));
    gradients[input] = gradients[input] ? lk_add(g, gradients[input], share) : share;
  }
  g->scope = NULL;
  return lk_graph_status(g);
}

lk_status lk_differentiate(lk_graph *graph, lk_value output, lk_value seed, int count,
                           const lk_value *wanted, lk_value *gradients) {
  LK_TRY(lk_graph_status(graph));
  bool *varies = lk_arena_alloc(graph->arena, (size_t)graph->value_count, sizeof *varies);
  lk_value *sums = lk_arena_alloc(graph->arena, (size_t)graph->value_count, sizeof *sums);
  LK_ALLOCATED(varies && sums);
  for (int i = 0; i < count; i++)
    varies[wanted[i]] = wanted[i] != LK_NO_VALUE;
  mark_dependents(graph, varies);

  if (varies[output]) sums[output] = seed;
  for (int i = graph->node_count - 1; i >= 0; i--) {
    const lk_node *node = graph->nodes[i];
    if (node->input_count && sums[node->outputs[0]]) LK_TRY(pull_back(graph, node, varies, sums));
  }
  for (int i = 0; i < count; i++)
    gradients[i] = sums[wanted[i]];
  return lk_graph_verify(graph);
}
