/* Trading time for memory: values that would wait across the step's fullest moment are dropped,
 * and computed once more where they are next read. The copies of their nodes have the same
 * operands' types and strides, so the step gives the same bits. */
#ifndef LK_EXECUTOR_RECOMPUTE_H
#define LK_EXECUTOR_RECOMPUTE_H

#include "runtime/graph.h"

/* Replaces a laid-out graph by the one that repeats the least work, of those tried whose workspace
 * is within `limit`, or else by the smallest. `scratch_bytes` has an entry per node. `*repeated` is
 * how many kernels run twice. */
lk_status lk_recompute(const lk_graph **graph, const size_t *scratch_bytes, size_t limit,
                       int *repeated);

/* The same with no limit, for the outputs of batch norm whose inputs are kept anyway. */
lk_status lk_recompute_norms(const lk_graph **graph, const size_t *scratch_bytes, int *repeated);

/* ---- repeat.c ---- */

typedef struct lk_repetition {
  lk_graph *graph;
  size_t *scratch_bytes; /* Per node of `graph`. */
  int kernels;           /* That run twice. */
  double cost;           /* Of those: the bytes that they write. A costly one's count more. */
} lk_repetition;

/* Copies `graph` into `arena`. The nodes after place `turn` read the storages that are marked in
 * `dropped` from a second computation. Those must be made by then. */
lk_status lk_repeat_nodes(const lk_graph *graph, const size_t *scratch_bytes, const bool *dropped,
                          int turn, lk_arena *arena, lk_repetition *out);

/* Products and convolutions compute much for each byte, and the rest little. */
static inline bool lk_is_costly(const lk_node *node) {
  return node->op->low_inputs != 0;
}

#endif
