/* A product packs its right factor each time, which takes a quarter of one with few rows. A
 * recurrence meets the same weights at every time step, so there they are packed once. */
#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"

enum { MOST_ROWS = 128, LEAST_USES = 4 };

/* One value, taken as it is or transposed. */
typedef struct factor {
  int uses;
  lk_value panels;
} factor;

/* NULL for any node but a product with few rows, whose right factor fills whole panels. */
static factor *factor_of(const lk_graph *g, const lk_node *node, lk_panel_form form, factor *all) {
  if (node->op != &lk_op_gemm || node->attrs.transpose_a) return NULL;
  const lk_type *a = &lk_info(g, node->inputs[0])->type;
  const lk_shape *out = &lk_info(g, node->outputs[0])->type.shape;
  bool suits = a->dtype == LK_F32 && out->rank == 2 && out->dims[0] <= MOST_ROWS &&
               lk_elements(&a->shape) > 0 && lk_elements(out) > 0 &&
               a->shape.dims[1] % form.depth_multiple == 0 && out->dims[1] % form.width == 0;
  return suits ? &all[2 * (size_t)node->inputs[1] + node->attrs.transpose_b] : NULL;
}

lk_status lk_pack_shared_factors(lk_graph **graph, lk_panel_form form) {
  if (form.width == 0) return LK_OK;
  const lk_graph *from = *graph;
  factor *factors = lk_arena_alloc(from->arena, 2 * (size_t)from->value_count, sizeof *factors);
  LK_ALLOCATED(factors);
  bool changes = false;
  for (int i = 0; i < from->node_count; i++) {
    factor *own = factor_of(from, from->nodes[i], form, factors);
    if (own) changes |= ++own->uses >= LEAST_USES;
  }
  if (!changes) return LK_OK;

  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, from, from->arena));
  for (lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    factor *own = factor_of(from, rewrite.old, form, factors);
    if (own && own->uses >= LEAST_USES) {
      lk_attrs attrs = {
          .transpose_b = node->attrs.transpose_b, .index = form.width, .step = form.word};
      if (!own->panels)
        own->panels = lk_emit(rewrite.to, &lk_op_pack_panels, &attrs, LK_INPUTS(node->inputs[1]));
      lk_take_panels(node, own->panels);
    }
    lk_rewrite_keep(&rewrite);
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}
