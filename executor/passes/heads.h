/* A head is a projection onto many classes, whose logits go to a cross-entropy and nowhere else. */
#ifndef LK_EXECUTOR_PASSES_HEADS_H
#define LK_EXECUTOR_PASSES_HEADS_H

#include "executor/passes/rewrite.h"

typedef enum lk_head_part {
  LK_PROJECTION,
  LK_HITS,
  LK_LOSSES,
  LK_LOGITS_GRADIENT,
  LK_BIAS_GRADIENT,
  LK_WEIGHT_GRADIENT,
  LK_INPUT_GRADIENT,
  LK_HEAD_PARTS,
} lk_head_part;

typedef struct lk_head {
  const lk_node *nodes[LK_HEAD_PARTS]; /* Only the projection and the losses must be there. */
  lk_value bias;                       /* Added to the projection; optional. */
  bool is_spoiled;                     /* While searching: something else needs the logits. */
  lk_value results[LK_HEAD_PARTS];     /* Left for the caller. */
} lk_head;

/* What a node is to the heads. */
typedef struct lk_head_role {
  lk_head *head; /* The one whose logits it scores, or whose logits' gradient it reads. */
  /* For a cross-entropy of many classes, in a head or not: the place of its gradient, if nothing
   * else that this needs waits for a loss. Otherwise 0. */
  int gradient_place;
} lk_head_role;

/* Gives an entry per node, in the graph's arena, or NULL without memory. `readers` is as in
 * lk_rewrite. */
const lk_head_role *lk_find_heads(const lk_graph *g, const int *readers);

#endif
