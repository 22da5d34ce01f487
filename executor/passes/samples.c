#include "executor/passes/samples.h"

#include "ops/sequences.h"

#include <string.h>

static const lk_samples none = {LK_NO_SAMPLES};

static lk_samples mixed(lk_samples in) {
  return (lk_samples){in.holds == LK_RAGGED_ROWS ? LK_MIXED_ROWS : LK_MIXED_SAMPLES};
}

static lk_samples on_axis_0(const lk_graph *g) {
  return (lk_samples){.holds = LK_SAMPLES, .step = 1, .count = g->share.rows};
}

static lk_samples of_input(const lk_graph *g, const lk_node *node) {
  if (strncmp(node->name, LK_RANDOM_INPUT, strlen(LK_RANDOM_INPUT)) == 0) return none;
  if (node->attrs.step == 0) return on_axis_0(g);
  size_t length = lk_sequences_name_length(node->name);
  if (length == 0) return (lk_samples){LK_RAGGED_ROWS, 0, 1, node->attrs.shape.dims[0], node->name};
  return (lk_samples){LK_OFFSETS,
                      .sequences = lk_arena_format(g->arena, "%.*s", (int)length, node->name)};
}

/* The row-major distance between samples stays; find the axis that now spans them all. */
static lk_samples after_reshape(const lk_shape *from, const lk_shape *to, lk_samples in) {
  int64_t distance = in.step * (int64_t)lk_span(from, in.axis + 1, from->rank);
  for (in.axis = 0; in.axis < to->rank; in.axis++) {
    int64_t stride = (int64_t)lk_span(to, in.axis + 1, to->rank);
    in.step = distance / stride;
    if (distance % stride == 0 && to->dims[in.axis] % (in.step * in.count) == 0) return in;
  }
  return mixed(in);
}

/* Offsets without their first or last entry have one per sample. */
static lk_samples from_offsets(const lk_graph *g, const lk_node *node, lk_samples in) {
  if (node->op == &lk_op_check_offsets) return in;
  bool is_per_sample = node->op == &lk_op_slice && lk_dim(g, node->outputs[0], 0) == g->share.rows;
  return is_per_sample ? on_axis_0(g) : mixed(in);
}

static lk_samples through_input(const lk_graph *g, const lk_node *node, int input, lk_samples in) {
  const lk_shape *to = &lk_info(g, node->outputs[0])->type.shape;
  if (lk_elements(to) == 0) return none;
  if (in.holds == LK_OFFSETS) return from_offsets(g, node, in);
  if (node->op == &lk_op_replica_reduce) return none;
  if (in.count == 1) return in;
  if (node->op->traits & LK_KEEPS_ORDER)
    return after_reshape(&lk_info(g, node->inputs[0])->type.shape, to, in);
  int axis = input == 0 && in.axis == 0 ? 0 : LK_MIXES_SAMPLES;
  if (node->op->sample_axis) axis = node->op->sample_axis(g, node, input, in.axis);
  if (axis == LK_SUMS_ALL_REPLICAS && in.holds == LK_SAMPLES) return none;
  in.axis = axis;
  return axis < 0 ? mixed(in) : in;
}

/* For the ops that turn ragged rows into samples, or back. */
static lk_samples through_sequences(const lk_graph *g, const lk_node *node,
                                    const lk_samples *known) {
  lk_samples x = known[node->inputs[0]];
  lk_samples offsets = known[node->inputs[1]];
  bool unpads = node->op == &lk_op_unpad_rows;
  if (offsets.holds != LK_OFFSETS)
    return lk_has_samples(x) || lk_has_samples(offsets) ? mixed(offsets) : none;
  bool suits = x.holds == (unpads ? LK_SAMPLES : LK_RAGGED_ROWS) && x.axis == 0 && x.step == 1;
  if (lk_has_samples(x) && !suits) return mixed(x);
  if (!unpads) return on_axis_0(g);
  return (lk_samples){LK_RAGGED_ROWS, 0, 1, node->attrs.end, offsets.sequences};
}

static bool line_up(lk_samples a, lk_samples b) {
  return a.holds == b.holds && a.axis == b.axis && a.step == b.step && a.count == b.count;
}

static lk_samples through_node(const lk_graph *g, const lk_node *node, const lk_samples *known) {
  const lk_op_def *op = node->op;
  if (op == &lk_op_input) return of_input(g, node);
  if (op == &lk_op_pad_rows || op == &lk_op_unpad_rows || op == &lk_op_pool_rows)
    return through_sequences(g, node, known);
  if (op == &lk_op_add_up_lengths && known[node->inputs[0]].holds == LK_SAMPLES)
    return (lk_samples){LK_OFFSETS};
  lk_samples out = none;
  int input_count = op == &lk_op_check_offsets ? 1 : node->input_count;
  for (int i = 0; i < input_count; i++) {
    if (!lk_has_samples(known[node->inputs[i]])) continue;
    lk_samples own = through_input(g, node, i, known[node->inputs[i]]);
    if (own.holds >= LK_MIXED_SAMPLES) return own;
    if (out.holds && !line_up(own, out)) return mixed(own.holds == LK_RAGGED_ROWS ? own : out);
    if (!out.holds) out = own;
  }
  return out;
}

const lk_samples *lk_locate_samples(const lk_graph *graph) {
  lk_samples *known = lk_arena_alloc(graph->arena, (size_t)graph->value_count, sizeof *known);
  for (int i = 0; known && i < graph->node_count; i++) {
    const lk_node *node = graph->nodes[i];
    lk_samples out = through_node(graph, node, known);
    for (int k = 0; k < node->output_count; k++)
      if (lk_rank_of(graph, node->outputs[k]) == lk_rank_of(graph, node->outputs[0]))
        known[node->outputs[k]] = out;
  }
  return known;
}
