/* From a differentiated step to a plan. */
#include "executor/plan.h"

lk_status lk_lower_step(lk_graph **graph, const void *context) {
  const lk_duty *duty = context;
  LK_TRY(lk_keep_rows_apart(graph, duty));
  LK_TRY(lk_update_ranges(graph, duty->updates));
  LK_TRY(lk_chunk_logits(graph, duty->chunking));
  if (duty->is_for_gpu) LK_TRY(lk_rectify_norms(graph));
  LK_TRY(lk_fuse_epilogues(graph));
  LK_TRY(lk_join_long_sums(graph));
  LK_TRY(lk_pack_shared_factors(graph, duty->panel_form));
  LK_TRY(lk_set_precision(graph, duty->layout));
  LK_TRY(lk_use_packed_weights(graph, duty->layout));
  LK_TRY(lk_parallelize(graph, duty));
  LK_TRY(lk_fuse_chains(graph));
  LK_TRY(lk_fuse_reductions(graph, duty->is_for_gpu));
  return lk_lay_out(graph);
}

static bool uses(const lk_graph *graph, const lk_op_def *op) {
  for (int i = 0; i < graph->node_count; i++)
    if (graph->nodes[i]->op == op) return true;
  return false;
}

lk_status lk_compile_by(lk_graph *step, lk_lowering *lower, const void *context, lk_target *target,
                        lk_plan **out) {
  lk_text expanded = {0};
  for (;;) {
    lk_graph *lowered = step;
    const lk_op_def *refused = NULL;
    LK_TRY(lower(&lowered, context));
    LK_TRY(lk_fuse_moments(lowered, target));
    lk_status status = lk_plan_create(lowered, target, out, &refused);
    if (status == LK_OK) (*out)->expanded = expanded;
    if (status != LK_UNSUPPORTED || !refused || !refused->expand || !uses(step, refused))
      return status;
    lk_text_add(&expanded, ", ", "%s", refused->name);
    LK_TRY(lk_expand_op(&step, refused));
  }
}

lk_status lk_compile(lk_graph *step, const lk_duty *duty, lk_target *target, lk_plan **out) {
  return lk_compile_by(step, lk_lower_step, duty, target, out);
}
