#include "executor/passes/rewrite.h"

#include <string.h>

bool lk_matters(const lk_node *node, const int *readers) {
  for (int i = 0; i < node->output_count; i++)
    if (readers[node->outputs[i]]) return true;
  return node->op->traits & LK_EFFECT;
}

lk_status lk_rewrite_begin(lk_rewrite *rewrite, const lk_graph *from, lk_arena *arena) {
  LK_TRY(lk_graph_status(from));
  int most_inputs = 0;
  int most_outputs = 0;
  for (int i = 0; i < from->node_count; i++) {
    most_inputs = LK_MAX(most_inputs, from->nodes[i]->input_count);
    most_outputs = LK_MAX(most_outputs, from->nodes[i]->output_count);
  }
  *rewrite = (lk_rewrite){.from = from, .to = lk_graph_derive(from, arena)};
  rewrite->node.inputs = lk_arena_alloc(arena, (size_t)most_inputs, sizeof(lk_value));
  rewrite->outputs = lk_arena_alloc(arena, (size_t)most_outputs, sizeof(lk_value));
  rewrite->map = lk_arena_alloc(arena, (size_t)from->value_count, sizeof(lk_value));
  rewrite->readers = lk_arena_alloc(arena, (size_t)from->value_count, sizeof(int));
  LK_ALLOCATED(rewrite->to && rewrite->node.inputs && rewrite->outputs && rewrite->map &&
               rewrite->readers);

  for (int i = 0; i < from->result_count; i++)
    rewrite->readers[from->results[i].value]++;
  for (int i = from->node_count - 1; i >= 0; i--) {
    const lk_node *node = from->nodes[i];
    if (!lk_matters(node, rewrite->readers)) continue;
    for (int k = 0; k < node->input_count; k++)
      rewrite->readers[node->inputs[k]]++;
  }
  return LK_OK;
}

static void commit(lk_rewrite *rewrite) {
  for (int i = 0; i < rewrite->old->output_count; i++) {
    lk_value old = rewrite->old->outputs[i];
    lk_value now = rewrite->outputs[i];
    rewrite->map[old] = now;
    if (now == LK_NO_VALUE) continue;
    /* A value that had readers already was an input of this node, which no longer reads it. */
    int *readers = &rewrite->to->values[now]->readers;
    *readers = LK_MAX(*readers - 1, 0) + rewrite->readers[old];
  }
}

lk_node *lk_rewrite_next(lk_rewrite *rewrite) {
  if (rewrite->to->status != LK_OK) return NULL;
  if (rewrite->old) commit(rewrite);
  rewrite->old = NULL;
  rewrite->to->scope = NULL;
  while (!rewrite->old && rewrite->place < rewrite->from->node_count) {
    const lk_node *node = rewrite->from->nodes[rewrite->place++];
    if (lk_matters(node, rewrite->readers)) rewrite->old = node;
  }
  if (!rewrite->old) return NULL;

  lk_value *inputs = rewrite->node.inputs;
  rewrite->node = *rewrite->old;
  rewrite->node.inputs = inputs;
  for (int i = 0; i < rewrite->old->input_count; i++)
    inputs[i] = rewrite->map[rewrite->old->inputs[i]];
  for (int i = 0; i < rewrite->old->output_count; i++)
    rewrite->outputs[i] = LK_NO_VALUE;
  rewrite->to->scope = rewrite->old->name;
  return &rewrite->node;
}

void lk_rewrite_keep(lk_rewrite *rewrite) {
  const lk_node *node = &rewrite->node;
  lk_emit_all(rewrite->to, node->op, &node->attrs, node->input_count, node->inputs,
              rewrite->outputs);
  for (int i = 0; rewrite->from->mixed && rewrite->to->status == LK_OK && i < node->output_count;
       i++)
    rewrite->to->values[rewrite->outputs[i]]->type.dtype =
        lk_dtype_of(rewrite->from, node->outputs[i]);
}

void lk_rewrite_keep_results(lk_rewrite *rewrite) {
  for (int i = 0; i < rewrite->from->result_count; i++) {
    lk_result result = rewrite->from->results[i];
    result.value = rewrite->map[result.value];
    lk_graph_add_result(rewrite->to, result);
  }
}

lk_status lk_rewrite_end(lk_rewrite *rewrite, lk_graph **out) {
  LK_TRY(lk_graph_status(rewrite->to));
  lk_status status = lk_graph_verify(rewrite->to);
  if (status == LK_NO_MEMORY) return status;
  if (status != LK_OK) return lk_context(LK_FAILED, "a pass broke the graph");
  *out = rewrite->to;
  return LK_OK;
}

lk_status lk_rewrite_by(lk_graph **graph, lk_rewrite_rule *rule) {
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, *graph, (*graph)->arena));
  for (const lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    if (node->output_count == 1) rewrite.outputs[0] = rule(rewrite.to, node);
    if (node->output_count != 1 || !rewrite.outputs[0]) lk_rewrite_keep(&rewrite);
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}

const lk_node *lk_private_producer(const lk_graph *g, lk_value value, const lk_op_def *op) {
  const lk_value_info *info = lk_info(g, value);
  if (!info->producer || info->readers > 1) return NULL;
  return lk_made_by(g, value, op ? op : info->producer->op);
}

lk_value lk_emit_like(lk_graph *g, const lk_node *node, const lk_value *inputs) {
  const char *scope = g->scope;
  g->scope = node->name;
  lk_value out = lk_emit(g, node->op, &node->attrs, node->input_count, inputs);
  g->scope = scope;
  return out;
}

lk_value lk_integer_input(lk_graph *g, const char *name, int64_t length) {
  for (int i = 0; i < g->node_count; i++)
    if (g->nodes[i]->op == &lk_op_input && strcmp(g->nodes[i]->name, name) == 0)
      return g->nodes[i]->outputs[0];
  return lk_input(g, name, LK_I64, LK_SHAPE(length));
}
