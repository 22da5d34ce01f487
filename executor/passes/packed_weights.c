#include "executor/passes/passes.h"

#include "executor/packings.h"
#include "executor/passes/rewrite.h"

static lk_value panels_for(lk_graph *g, const lk_state_layout *layout, lk_value factor,
                           bool transposed) {
  int weight = lk_weight_behind(g, factor);
  const lk_packing *packing = weight < 0 ? NULL : layout->slots[weight].packing;
  if (!packing || !lk_shape_equal(&packing->matrix, &lk_info(g, factor)->type.shape))
    return LK_NO_VALUE;
  return lk_panels_of(g, layout, packing, transposed);
}

lk_status lk_use_packed_weights(lk_graph **graph, const lk_state_layout *layout) {
  if (layout->packing_count == 0) return LK_OK;
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, *graph, (*graph)->arena));
  lk_graph *g = rewrite.to;
  for (lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    bool packs = node->op == &lk_op_pack_panels;
    bool multiplies = node->op == &lk_op_gemm && !node->attrs.transpose_a &&
                      lk_size_of(g, node->inputs[0]) > 0 &&
                      lk_dim(g, node->inputs[0], 0) <= LK_MOST_PACKED_ROWS;
    lk_value panels = packs || multiplies
                          ? panels_for(g, layout, node->inputs[multiplies], node->attrs.transpose_b)
                          : LK_NO_VALUE;
    if (panels && packs) {
      rewrite.outputs[0] = panels;
      continue;
    }
    if (panels) lk_take_panels(node, panels);
    lk_rewrite_keep(&rewrite);
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}
