#include "executor/packings.h"

#include "ops/ops.h"

#include <stdlib.h>

/* A smaller matrix stays in cache. */
enum { LEAST_ELEMENTS = 1 << 16, MOST_BYTES = 64 << 20 };

int lk_weight_behind(const lk_graph *g, lk_value value) {
  for (const lk_node *view; (view = lk_made_by(g, value, &lk_op_reshape));)
    value = view->inputs[0];
  const lk_node *weight = lk_made_by(g, value, &lk_op_weight);
  return weight ? weight->attrs.index : -1;
}

/* The trained weight that is worth packing for `node`, or -1. */
static int factor_of(const lk_graph *g, const lk_node *node, const lk_packing_rules *rules,
                     const lk_state_layout *layout) {
  if (node->op != &lk_op_gemm || node->attrs.transpose_a || lk_rank_of(g, node->inputs[1]) != 2)
    return -1;
  lk_value factor = node->inputs[1];
  int weight = lk_weight_behind(g, factor);
  bool suits = weight >= 0 && layout->slots[weight].bucket >= 0 &&
               !lk_goes_by_rows(layout, weight) && lk_weight_dtype(layout, weight) == layout->low &&
               (double)lk_dim(g, node->outputs[0], 0) * rules->growth <= LK_MOST_PACKED_ROWS &&
               lk_dim(g, node->outputs[0], 1) % rules->form.width == 0 &&
               lk_size_of(g, factor) >= LEAST_ELEMENTS &&
               (size_t)lk_dim(g, factor, 0) >= rules->workers * LK_BAND_ROWS;
  return suits ? weight : -1;
}

static void add_panels(lk_packing *own, bool transposed, lk_panel_form form,
                       lk_state_layout *layout) {
  size_t depth = lk_round_up((size_t)own->matrix.dims[transposed], (size_t)form.depth_multiple);
  lk_shape panels = LK_SHAPE(own->matrix.dims[!transposed] / form.width, (int64_t)depth / form.word,
                             form.width, form.word);
  size_t bytes = lk_type_bytes(&(lk_type){layout->low, panels});
  if (own->panels[transposed].rank || layout->bytes[LK_PANELS] + bytes > MOST_BYTES) return;
  own->panels[transposed] = panels;
  own->starts[transposed] = layout->bytes[LK_PANELS];
  layout->bytes[LK_PANELS] += bytes;
}

static int by_slot(const void *left, const void *right) {
  const lk_slot *a = &((const lk_packing *)left)->slot;
  const lk_slot *b = &((const lk_packing *)right)->slot;
  if (a->bucket != b->bucket) return a->bucket - b->bucket;
  return (a->offset > b->offset) - (a->offset < b->offset);
}

lk_status lk_plan_packings(const lk_graph *step, const lk_packing_rules *rules, lk_arena *arena,
                           lk_state_layout *layout) {
  if (rules->form.width == 0) return LK_OK;
  lk_packing *all = lk_arena_alloc(arena, (size_t)step->weight_count, sizeof *all);
  LK_ALLOCATED(all);
  for (int i = 0; i < step->node_count; i++) {
    const lk_node *node = step->nodes[i];
    int weight = factor_of(step, node, rules, layout);
    if (weight < 0) continue;
    lk_packing *own = &all[weight];
    const lk_shape *matrix = &lk_info(step, node->inputs[1])->type.shape;
    if (own->matrix.rank == 0) *own = (lk_packing){weight, layout->slots[weight], *matrix};
    if (lk_shape_equal(&own->matrix, matrix))
      add_panels(own, node->attrs.transpose_b, rules->form, layout);
  }
  for (int weight = 0; weight < step->weight_count; weight++)
    if (all[weight].panels[0].rank || all[weight].panels[1].rank)
      all[layout->packing_count++] = all[weight];
  qsort(all, (size_t)layout->packing_count, sizeof *all, by_slot);
  layout->packings = all;
  for (int i = 0; i < layout->packing_count; i++)
    layout->slots[all[i].weight].packing = &all[i];
  return LK_OK;
}

lk_value lk_panels_of(lk_graph *g, const lk_state_layout *layout, const lk_packing *packing,
                      bool transposed) {
  if (packing->panels[transposed].rank == 0) return LK_NO_VALUE;
  return lk_state_at(g, (lk_location){LK_PANELS, packing->starts[transposed]}, layout->low,
                     packing->panels[transposed]);
}
