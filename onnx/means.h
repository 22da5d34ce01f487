/* Outside training, a random draw is replaced by its mean. So is a mask that is cut from a uniform
 * draw, as stochastic depth's is, which then scales by exactly 1. Evaluation and export share this.
 */
#ifndef LK_ONNX_MEANS_H
#define LK_ONNX_MEANS_H

#include "onnx/proto.h"

/* What an imported node becomes as a part of such a mask. It is kept in attrs.step. */
typedef enum lk_mask_part {
  LK_NO_MASK_PART,
  LK_BECOMES_ZERO,
  LK_BECOMES_ONE,
  LK_BECOMES_SUM,
  LK_BECOMES_DIFFERENCE,
  LK_BECOMES_IDENTITY
} lk_mask_part;

/* Finds cast(u < p), cast(u > p) and floor(u + p) among an imported graph's nodes. */
lk_status lk_mark_random_masks(lk_graph *graph);

/* Rewrites a random op or a part of a mask, in `arena`. Other nodes stay as they are. */
lk_status lk_use_mean(Pb__Node *node, lk_mask_part part, lk_arena *arena);

#endif
