#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"

#include <string.h>

enum { MAX_VIEWS = 6 };

/* An op with an epilogue, and the reshapes and transposes from its output to a sum's operand. */
typedef struct source {
  const lk_node *node;
  const lk_node *views[MAX_VIEWS]; /* From the operand back to the op. */
  int view_count;
  bool only_reshapes;
} source;

static source source_of(const lk_graph *g, lk_value operand) {
  source from = {.only_reshapes = true};
  const lk_node *node = lk_private_producer(g, operand, NULL);
  while (node && (node->op == &lk_op_reshape || node->op == &lk_op_transpose) &&
         from.view_count < MAX_VIEWS) {
    from.views[from.view_count++] = node;
    from.only_reshapes &= node->op == &lk_op_reshape;
    node = lk_private_producer(g, node->inputs[0], NULL);
  }
  if (node && node->op->addend_input) from.node = node;
  return from;
}

/* Emits the op again with one more input, and the views after it. */
static lk_value refill(lk_graph *g, const source *from, int input, lk_value value) {
  lk_value inputs[LK_MAX_FIXED_INPUTS];
  memcpy(inputs, from->node->inputs, (size_t)from->node->input_count * sizeof *inputs);
  inputs[input] = value;
  lk_value out = lk_emit_like(g, from->node, inputs);
  for (int i = from->view_count - 1; i >= 0; i--)
    out = lk_emit_like(g, from->views[i], &out);
  return out;
}

static lk_value fuse_bias(lk_graph *g, const source *from, lk_value operand, lk_value bias) {
  const lk_op_def *op = from->node->op;
  int64_t width = lk_dim(g, from->node->outputs[0], -1);
  if (op->bias_axis != -1 || from->node->inputs[op->bias_input] || !from->only_reshapes)
    return LK_NO_VALUE;
  bool runs_along = lk_dim(g, operand, -1) == width && lk_dim(g, bias, -1) == width &&
                    lk_size_of(g, bias) == (size_t)width;
  if (!runs_along || lk_rank_of(g, bias) > lk_rank_of(g, operand)) return LK_NO_VALUE;
  return refill(g, from, op->bias_input, lk_reshape(g, bias, LK_SHAPE(width)));
}

static lk_value fuse_addend(lk_graph *g, const source *from, lk_value operand, lk_value addend) {
  const lk_node *node = from->node;
  int input = node->op->addend_input;
  if (node->inputs[input] ||
      !lk_shape_equal(&lk_info(g, operand)->type.shape, &lk_info(g, addend)->type.shape))
    return LK_NO_VALUE;
  if (node->output_count > 1) {
    /* Its other outputs have readers already, so it stays where it is and takes the addend there.
     */
    if (from->view_count || lk_info(g, addend)->producer->place >= node->place) return LK_NO_VALUE;
    node->inputs[input] = addend;
    return operand;
  }
  /* The gradient of such a view is its inverse. */
  for (int i = 0; i < from->view_count; i++)
    from->views[i]->op->grad(g, from->views[i], addend, &addend);
  return refill(g, from, input, addend);
}

static lk_value fuse_sum(lk_graph *g, const lk_node *add) {
  if (add->op != &lk_op_add) return LK_NO_VALUE;
  /* The later operand goes first: fusing the earlier one would delay its op. */
  int later = add->inputs[1] > add->inputs[0];
  for (int turn = 0; turn < 2; turn++) {
    lk_value operand = add->inputs[later ^ turn];
    lk_value other = add->inputs[1 ^ later ^ turn];
    source from = source_of(g, operand);
    lk_value fused = from.node ? fuse_bias(g, &from, operand, other) : LK_NO_VALUE;
    if (from.node && !fused) fused = fuse_addend(g, &from, operand, other);
    if (fused) return fused;
  }
  return LK_NO_VALUE;
}

lk_status lk_fuse_epilogues(lk_graph **graph) {
  return lk_rewrite_by(graph, fuse_sum);
}
