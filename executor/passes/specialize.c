#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"

#include <string.h>

static lk_status bind(lk_rewrite *rewrite, int count, const lk_binding *bindings) {
  lk_node *node = &rewrite->node;
  const lk_binding *binding = NULL;
  for (int i = 0; i < count; i++)
    if (strcmp(bindings[i].name, node->name) == 0) binding = &bindings[i];
  LK_REQUIRE(binding, "nothing is given for the input '%s'", node->name);
  const lk_tensor *tensor = &binding->tensor;
  node->attrs.step = binding->longest;
  LK_TRY(lk_node_context(
      lk_require_type(&tensor->type, node->attrs.dtype, node->attrs.shape, "its data"), node));
  node->attrs.shape = tensor->type.shape;
  lk_graph *g = rewrite->to;
  lk_value known =
      tensor->data ? lk_graph_add_constant(g, &tensor->type, tensor->data) : LK_NO_VALUE;
  if (known && !g->as_written) {
    rewrite->outputs[0] = known;
    return LK_OK;
  }
  lk_rewrite_keep(rewrite);
  if (rewrite->outputs[0]) g->values[rewrite->outputs[0]]->known = known;
  return LK_OK;
}

static lk_status check_results(const lk_graph *g) {
  for (int i = 0; g->status == LK_OK && i < g->result_count; i++) {
    const lk_node *node = lk_info(g, g->results[i].value)->producer;
    /* A leaf with no dtype of its own only stands for something, and holds no elements. */
    LK_REQUIRE(!node || !(node->op->traits & LK_LEAF) || node->attrs.dtype != LK_NO_DTYPE,
               "the output '%s' is a %s, not a tensor", g->results[i].name, node->op->name);
  }
  return LK_OK;
}

lk_status lk_specialize(const lk_graph *model, int binding_count, const lk_binding *bindings,
                        bool training, lk_arena *arena, lk_graph **out) {
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, model, arena));
  lk_graph *g = rewrite.to;
  g->concrete = true;
  g->folding = true;
  g->training = training;
  for (const lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    int first = g->node_count;
    if (node->op == &lk_op_input) {
      LK_TRY(bind(&rewrite, binding_count, bindings));
    } else if (node->op == &lk_op_weight && g->as_written) {
      const lk_weight *weight = &g->weights[node->attrs.index];
      rewrite.outputs[0] =
          lk_graph_add_constant(g, &(lk_type){LK_F32, weight->shape}, weight->data);
    } else {
      lk_rewrite_keep(&rewrite);
    }
    for (int i = first; i < g->node_count; i++)
      g->nodes[i]->origin = node->place;
  }
  g->forms = rewrite.map;
  g->folding = false;
  lk_rewrite_keep_results(&rewrite);
  LK_TRY(check_results(g));
  return lk_rewrite_end(&rewrite, out);
}

lk_status lk_expand_op(lk_graph **graph, const lk_op_def *op) {
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, *graph, (*graph)->arena));
  for (const lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    if (node->op == op) {
      op->expand(rewrite.to, node, rewrite.outputs);
    } else {
      lk_rewrite_keep(&rewrite);
    }
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}
