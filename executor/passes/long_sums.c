/* Backward turns a value that was read many times into a run of ops that each add to the one
 * before. Two kinds of run are one op in truth, which goes over the sum once and rounds it once. */
#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"

#include <stdlib.h>

/* A longer product has little to gain, and its operands would be kept for longer. */
enum { DEEPEST_MERGED = 256, FEWEST_MERGED = 4 };

static bool is_shallow_gradient(const lk_graph *g, const lk_node *node) {
  return node->op == &lk_op_gemm && node->attrs.transpose_a && !node->attrs.transpose_b &&
         !node->inputs[node->op->bias_input] && lk_rank_of(g, node->inputs[0]) == 2 &&
         lk_dim(g, node->inputs[0], 0) <= DEEPEST_MERGED;
}

static bool can_link(const lk_graph *g, const lk_node *node) {
  return node->op == &lk_op_unslice || is_shallow_gradient(g, node);
}

/* The node that `node` adds to, if it is of the same kind and read by nothing else. */
static const lk_node *link_before(const lk_rewrite *rewrite, const lk_node *node) {
  const lk_graph *g = rewrite->from;
  if (!can_link(g, node)) return NULL;
  lk_value addend = node->inputs[node->op->addend_input];
  const lk_node *before = lk_made_by(g, addend, node->op);
  bool links = before && rewrite->readers[addend] == 1 && can_link(g, before) &&
               before->attrs.axis == node->attrs.axis;
  return links ? before : NULL;
}

typedef struct term {
  const lk_node *node;
  lk_slice_span span;
} term;

static int by_start(const void *a, const void *b) {
  int64_t first = ((const term *)a)->span.first;
  int64_t second = ((const term *)b)->span.first;
  return (first > second) - (first < second);
}

static lk_value concat_inputs(lk_rewrite *rewrite, const term *terms, int count, int input,
                              int axis) {
  lk_value *parts = lk_graph_alloc(rewrite->to, (size_t)count, sizeof *parts);
  for (int i = 0; parts && i < count; i++)
    parts[i] = rewrite->map[terms[i].node->inputs[input]];
  return parts ? lk_concat(rewrite->to, count, parts, axis) : LK_NO_VALUE;
}

/* The gradients of slices that cover an axis exactly are its parts. */
static lk_value join_slices(lk_rewrite *rewrite, term *terms, int count) {
  const lk_node *first = terms[count - 1].node;
  int axis = first->attrs.axis;
  int64_t dim = first->attrs.shape.dims[axis];
  if (first->inputs[first->op->addend_input]) return LK_NO_VALUE;
  for (int i = 0; i < count; i++)
    terms[i].span = lk_resolve_slice(&terms[i].node->attrs, dim);
  qsort(terms, (size_t)count, sizeof *terms, by_start);
  int64_t covered = 0;
  for (int i = 0; i < count; i++) {
    int64_t length = lk_dim(rewrite->from, terms[i].node->inputs[0], axis);
    if (terms[i].span.first != covered || length == 0 || (length > 1 && terms[i].span.step != 1))
      return LK_NO_VALUE;
    covered += length;
  }
  return covered == dim ? concat_inputs(rewrite, terms, count, 0, axis) : LK_NO_VALUE;
}

/* A weight's gradient over the steps of a recurrence is one product of all their rows. */
static lk_value join_products(lk_rewrite *rewrite, const term *terms, int count) {
  if (count < FEWEST_MERGED) return LK_NO_VALUE;
  const lk_node *first = terms[count - 1].node;
  lk_value inputs[LK_MAX_FIXED_INPUTS] = {LK_NO_VALUE};
  for (int input = 0; input < 2; input++)
    inputs[input] = concat_inputs(rewrite, terms, count, input, 0);
  inputs[first->op->addend_input] = rewrite->map[first->inputs[first->op->addend_input]];
  return lk_emit_like(rewrite->to, rewrite->old, inputs);
}

static lk_value join_run(lk_rewrite *rewrite) {
  int count = 0;
  for (const lk_node *node = rewrite->old; node; node = link_before(rewrite, node))
    count++;
  term *terms = count > 1 ? lk_graph_alloc(rewrite->to, (size_t)count, sizeof *terms) : NULL;
  if (!terms) return LK_NO_VALUE;
  terms[0].node = rewrite->old;
  for (int i = 1; i < count; i++)
    terms[i].node = link_before(rewrite, terms[i - 1].node);
  return rewrite->old->op == &lk_op_unslice ? join_slices(rewrite, terms, count)
                                            : join_products(rewrite, terms, count);
}

lk_status lk_join_long_sums(lk_graph **graph) {
  const lk_graph *from = *graph;
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, from, from->arena));
  bool *goes_on = lk_arena_alloc(from->arena, (size_t)from->node_count, sizeof *goes_on);
  LK_ALLOCATED(goes_on);
  for (int i = 0; i < from->node_count; i++) {
    const lk_node *node = from->nodes[i];
    const lk_node *before = link_before(&rewrite, node);
    if (before && rewrite.readers[node->outputs[0]] > 0) goes_on[before->place] = true;
  }
  while (lk_rewrite_next(&rewrite)) {
    lk_value joined = goes_on[rewrite.old->place] ? LK_NO_VALUE : join_run(&rewrite);
    if (joined) rewrite.outputs[0] = joined;
    if (!joined) lk_rewrite_keep(&rewrite);
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}
