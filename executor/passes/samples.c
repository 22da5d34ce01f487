#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"

#include <math.h>
#include <string.h>

#define DEPENDS_ON_SPLIT                                                                           \
  "so the result would depend on how the batch is split. Use one replica and no --accumulate, or " \
  "accept that with --per-replica"

/* Sample s + 1 lies `step` places after sample s, along `axis`. A step of 0 means no samples. */
typedef struct samples {
  int axis;
  int64_t step;
} samples;

static const samples none = {0, 0};
static const samples mixed = {LK_MIXES_SAMPLES, 1};

/* The row-major distance between samples stays; find the axis that now spans them all. */
static samples after_reshape(const lk_shape *from, const lk_shape *to, samples in, int64_t rows) {
  int64_t distance = in.step * (int64_t)lk_span(from, in.axis + 1, from->rank);
  for (int axis = 0; axis < to->rank; axis++) {
    int64_t stride = (int64_t)lk_span(to, axis + 1, to->rank);
    if (distance % stride == 0 && to->dims[axis] % (distance / stride * rows) == 0)
      return (samples){axis, distance / stride};
  }
  return mixed;
}

static samples through_input(const lk_graph *g, const lk_node *node, int input, samples in,
                             int64_t rows) {
  const lk_shape *to = &lk_info(g, node->outputs[0])->type.shape;
  if (lk_elements(to) == 0) return none;
  if (rows == 1) return (samples){0, 1};
  if (node->op->traits & LK_KEEPS_ORDER)
    return after_reshape(&lk_info(g, node->inputs[0])->type.shape, to, in, rows);
  int axis = input == 0 && in.axis == 0 ? 0 : LK_MIXES_SAMPLES;
  if (node->op->sample_axis) axis = node->op->sample_axis(g, node, input, in.axis);
  return axis == LK_SUMS_ALL_REPLICAS ? none : (samples){axis, in.step};
}

static samples through_node(const lk_graph *g, const lk_node *node, const samples *known,
                            int64_t rows) {
  if (node->op == &lk_op_input)
    return strcmp(node->name, LK_RANDOM_INPUT) == 0 ? none : (samples){0, 1};
  samples out = none;
  for (int i = 0; i < node->input_count; i++) {
    if (known[node->inputs[i]].step == 0) continue;
    samples own = through_input(g, node, i, known[node->inputs[i]], rows);
    if (own.axis < 0 || (out.step && (own.axis != out.axis || own.step != out.step))) return mixed;
    out = own;
  }
  return out;
}

/* A mask is indexed by sample first, so other layouts are turned that way round and back. */
static lk_value drop_by_sample(lk_graph *g, const lk_node *node, samples where, int64_t rows) {
  lk_value x = node->inputs[0];
  lk_shape shape = lk_shape_of(g, x);
  lk_attrs attrs = node->attrs;
  attrs.step = (int64_t)lk_elements(&shape) / rows;
  int64_t inner = where.step * (int64_t)lk_span(&shape, where.axis + 1, shape.rank);
  bool turns = rows > 1 && inner != attrs.step;
  if (turns) x = lk_move_axis(g, lk_reshape(g, x, LK_SHAPE(LK_UNKNOWN, rows, inner)), 1, 0);
  x = lk_emit(g, node->op, &attrs, LK_INPUTS(x, node->inputs[1]));
  return turns ? lk_reshape(g, lk_move_axis(g, x, 0, 1), shape) : x;
}

static lk_node *dropout_numbered(const lk_graph *g, int index) {
  for (int i = 0; i < g->node_count; i++)
    if (g->nodes[i]->op == &lk_op_random_drop && g->nodes[i]->attrs.index == index)
      return g->nodes[i];
  return NULL;
}

void lk_mark_growing_dropouts(lk_graph *graph, const lk_graph *doubled, int64_t rows) {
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
static samples as_marked(const lk_graph *g, const lk_node *dropout, int64_t rows) {
  if (dropout->attrs.step == 0) return none;
  return (samples){dropout->attrs.axis, lk_dim(g, dropout->inputs[0], dropout->attrs.axis) / rows};
}

lk_status lk_track_samples(lk_graph **graph, int64_t rows, bool allow_mixing) {
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, *graph, (*graph)->arena));
  samples *known = lk_arena_alloc((*graph)->arena, (size_t)(*graph)->value_count, sizeof *known);
  LK_ALLOCATED(known);
  for (const lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    samples out = through_node(rewrite.from, rewrite.old, known, rows);
    if (out.axis == LK_MIXES_SAMPLES && !allow_mixing)
      return lk_node_context(
          lk_fail(LK_UNSUPPORTED, "it mixes the samples of a batch, " DEPENDS_ON_SPLIT), node);
    if (out.axis == LK_MIXES_SAMPLES) out = none;
    known[node->outputs[0]] = out;
    if (node->op == &lk_op_random_drop && !out.step) out = as_marked(rewrite.to, node, rows);
    if (node->op == &lk_op_random_drop && out.step) {
      rewrite.outputs[0] = drop_by_sample(rewrite.to, node, out, rows);
    } else {
      lk_rewrite_keep(&rewrite);
    }
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}

/* ---- Arithmetic on the row count ---- */

typedef struct constant_walk {
  const lk_graph *graph;
  int place, input;
} constant_walk;

/* The next pointwise node that reads a constant, with the constant's least and largest value. */
static const lk_node *next_constant(constant_walk *walk, double *bounds) {
  for (; walk->place < walk->graph->node_count; walk->place++, walk->input = 0) {
    const lk_node *node = walk->graph->nodes[walk->place];
    while (node->op->traits & LK_POINTWISE && walk->input < node->input_count) {
      lk_tensor constant = lk_constant_of(walk->graph, node->inputs[walk->input++]);
      if (!constant.data) continue;
      bounds[0] = INFINITY;
      bounds[1] = -INFINITY;
      for (size_t i = 0; i < lk_size(&constant); i++) {
        bounds[0] = fmin(bounds[0], lk_get(&constant, i));
        bounds[1] = fmax(bounds[1], lk_get(&constant, i));
      }
      return node;
    }
  }
  return NULL;
}

lk_status lk_check_row_arithmetic(const lk_graph *graph, const lk_graph *larger) {
  constant_walk walks[] = {{.graph = graph}, {.graph = larger}};
  for (;;) {
    double bounds[2][2];
    const lk_node *node = next_constant(&walks[0], bounds[0]);
    const lk_node *twin = next_constant(&walks[1], bounds[1]);
    if (!node || !twin) return LK_OK;
    if (bounds[0][0] != bounds[1][0] || bounds[0][1] != bounds[1][1])
      return lk_node_context(
          lk_fail(LK_UNSUPPORTED, "it computes with the size of the batch, " DEPENDS_ON_SPLIT),
          node);
  }
}
