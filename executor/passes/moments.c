/* Batch norm's first pass moves into the product or convolution before it. Only some kernels can
 * take it, so this pass comes after the layout, and asks the target. */
#include "executor/passes/passes.h"

#include "executor/packings.h"
#include "ops/ops.h"

/* The node whose whole output `reader` takes the moments of, with the same channels; or NULL. */
static lk_node *source_of(const lk_graph *g, const lk_node *reader) {
  if (reader->op != &lk_op_channel_moments) return NULL;
  lk_value x = reader->inputs[0];
  lk_value storage = lk_info(g, x)->storage;
  const lk_node *source = lk_info(g, storage)->producer;
  bool suits =
      source->op == &lk_op_conv || (source->op == &lk_op_gemm && lk_rank_of(g, storage) == 2 &&
                                    lk_dim(g, storage, 0) > LK_MOST_PACKED_ROWS);
  if (!suits || lk_size_of(g, x) == 0 || lk_size_of(g, x) != lk_size_of(g, storage) ||
      lk_dim(g, x, 1) != lk_dim(g, storage, 1))
    return NULL;
  return g->nodes[source->place];
}

/* LK_UNSUPPORTED leaves the graph as it was. */
static lk_status take_over(lk_graph *g, lk_target *target, lk_node *source, lk_value moments) {
  lk_node fused = *source;
  fused.op = source->op == &lk_op_conv ? &lk_op_conv_with_moments : &lk_op_gemm_with_moments;
  fused.output_count = 2;
  fused.outputs = lk_arena_alloc(g->arena, 2, sizeof *fused.outputs);
  LK_ALLOCATED(fused.outputs);
  fused.outputs[0] = source->outputs[0];
  fused.outputs[1] = moments;
  lk_kernel *trial = NULL;
  LK_TRY(target->prepare(target, g, &fused, &trial));
  trial->discard(trial);
  *source = fused;
  g->values[moments]->producer = source;
  return LK_OK;
}

lk_status lk_fuse_moments(lk_graph *graph, lk_target *target) {
  int kept = 0;
  for (int i = 0; i < graph->node_count; i++) {
    lk_node *node = graph->nodes[i];
    lk_node *source = source_of(graph, node);
    lk_status status = source ? take_over(graph, target, source, node->outputs[0]) : LK_UNSUPPORTED;
    if (status == LK_OK) continue;
    if (status != LK_UNSUPPORTED) return status;
    node->place = kept;
    graph->nodes[kept++] = node;
  }
  graph->node_count = kept;
  return LK_OK;
}
