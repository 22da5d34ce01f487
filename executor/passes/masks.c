/* Tells each dropout where its samples are, so that a mask follows the sample and not the replica.
 */
#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"
#include "executor/passes/samples.h"
#include "runtime/file.h"

/* Ragged rows are numbered through the global batch, apart from its samples. */
static lk_value key_for(lk_graph *g, const lk_node *node, lk_samples where) {
  if (!where.sequences) return node->inputs[1];
  lk_path name = lk_path_of(LK_RANDOM_INPUT ".%s", where.sequences);
  return lk_integer_input(g, name.text, 2);
}

/* A mask is indexed by sample first, so other layouts are turned that way round and back. */
static lk_value drop_by_sample(lk_graph *g, const lk_node *node, lk_samples where) {
  lk_value x = node->inputs[0];
  lk_value key = key_for(g, node, where);
  lk_shape shape = lk_shape_of(g, x);
  lk_attrs attrs = node->attrs;
  attrs.step = (int64_t)lk_elements(&shape) / where.count;
  int64_t inner = where.step * (int64_t)lk_span(&shape, where.axis + 1, shape.rank);
  bool turns = where.count > 1 && inner != attrs.step;
  if (turns) x = lk_move_axis(g, lk_reshape(g, x, LK_SHAPE(LK_UNKNOWN, where.count, inner)), 1, 0);
  x = lk_emit(g, node->op, &attrs, LK_INPUTS(x, key));
  return turns ? lk_reshape(g, lk_move_axis(g, x, 0, 1), shape) : x;
}

static lk_node *dropout_numbered(const lk_graph *g, int index) {
  for (int i = 0; i < g->node_count; i++)
    if (g->nodes[i]->op == &lk_op_random_drop && g->nodes[i]->attrs.index == index)
      return g->nodes[i];
  return NULL;
}

void lk_mark_growing_dropouts(lk_graph *graph, const lk_graph *doubled) {
  int64_t rows = graph->share.rows;
  for (int index = 0; index < graph->random_streams; index++) {
    lk_node *node = dropout_numbered(graph, index);
    const lk_node *twin = dropout_numbered(doubled, index);
    if (!node || !twin) continue;
    lk_shape shape = lk_shape_of(graph, node->inputs[0]);
    lk_shape larger = lk_shape_of(doubled, twin->inputs[0]);
    int axis = 0;
    while (axis + 1 < shape.rank && shape.dims[axis] == larger.dims[axis])
      axis++;
    if (lk_elements(&larger) != 2 * lk_elements(&shape) || shape.dims[axis] % rows != 0) continue;
    node->attrs.axis = axis;
    node->attrs.step = (int64_t)lk_elements(&shape) / rows;
  }
}

/* Within the axis that grows, the samples are taken to be outermost. */
static lk_samples as_marked(const lk_graph *g, const lk_node *dropout) {
  if (dropout->attrs.step == 0) return (lk_samples){LK_NO_SAMPLES};
  int axis = dropout->attrs.axis;
  int64_t rows = g->share.rows;
  return (lk_samples){LK_SAMPLES, axis, lk_dim(g, dropout->inputs[0], axis) / rows, rows, NULL};
}

lk_status lk_place_masks(lk_graph **graph) {
  const lk_samples *known = lk_locate_samples(*graph);
  LK_ALLOCATED(known);
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, *graph, (*graph)->arena));
  for (const lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    bool drops = node->op == &lk_op_random_drop;
    lk_samples where = known[node->outputs[0]];
    if (drops && !lk_has_samples(where)) where = as_marked(rewrite.to, node);
    if (drops && lk_has_samples(where)) {
      rewrite.outputs[0] = drop_by_sample(rewrite.to, node, where);
    } else {
      lk_rewrite_keep(&rewrite);
    }
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}
