/* Rewrites a model so that some nodes, and all that follows from them, see the whole batch.
 *
 * Every replica then computes the same from there on. The gradient stays exact, since the loss is
 * the replicas' mean and a gather's gradient sums over them. */
#include "executor/passes/mixing.h"

#include "executor/passes/rewrite.h"

/* ---- all_samples(x), own_samples(x). The samples lie along attrs.axis, in attrs.step runs. ----
 */

static void all_samples_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value x = node->inputs[0];
  lk_shape shape = lk_shape_of(g, x);
  int axis = node->attrs.axis;
  int64_t outer = node->attrs.step * (int64_t)lk_span(&shape, 0, axis);
  lk_value own = lk_reshape(g, x, LK_SHAPE(outer, g->share.rows, LK_UNKNOWN));
  if (lk_dtype_of(g, own) != LK_F32) own = lk_cast(g, own, LK_F64);
  lk_attrs place = {.shape = LK_SHAPE(outer, g->share.total, lk_dim(g, own, 2)),
                    .axis = 1,
                    .start = g->share.first,
                    .end = g->share.first + g->share.rows,
                    .step = 1};
  lk_value all = lk_sum_over_replicas(g, lk_emit(g, &lk_op_unslice, &place, LK_INPUTS(own)));
  shape.dims[axis] = shape.dims[axis] / g->share.rows * g->share.total;
  out[0] = lk_reshape(g, lk_cast(g, all, lk_dtype_of(g, x)), shape);
}

static void own_samples_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  int64_t each = lk_dim(g, node->inputs[0], 0) / g->share.total;
  int64_t start = g->share.first * each;
  out[0] = lk_slice(g, node->inputs[0], 0, start, start + g->share.rows * each, 1);
}

#define SHARE_OP(op)                                                                               \
  static const lk_op_def op = {.name = #op,                                                        \
                               .input_count = 1,                                                   \
                               .output_count = 1,                                                  \
                               .traits = LK_SUGAR,                                                 \
                               .expand = op##_expand};
SHARE_OP(all_samples)
SHARE_OP(own_samples)

/* ---- The rewrite ---- */

typedef struct gathering {
  lk_rewrite rewrite;
  const lk_graph *probe;
  const lk_samples *samples; /* In the probe. */
  const lk_node_mixing *nodes;
  bool *is_whole;  /* Per node. */
  bool *is_wanted; /* Per value: in its form for the whole batch. */
  lk_value *whole; /* That form. */
} gathering;

static lk_samples samples_of(const gathering *self, lk_value value) {
  return self->samples[self->probe->forms[value]];
}

/* A value with no samples may still follow the batch's size, as a shape does. */
static bool is_computed_again(const gathering *self, const lk_node *node) {
  for (int i = 0; !self->nodes[node->place].sums && i < node->output_count; i++)
    if (self->is_wanted[node->outputs[i]] && !lk_has_samples(samples_of(self, node->outputs[i])))
      return true;
  return false;
}

static void find_wanted(const gathering *self, const lk_graph *model) {
  for (int i = 0; i < model->node_count; i++) {
    const lk_node *node = model->nodes[i];
    self->is_whole[i] = self->nodes[i].is_whole;
    for (int k = 0; k < node->input_count; k++)
      if (node->inputs[k])
        self->is_whole[i] |= self->is_whole[lk_info(model, node->inputs[k])->producer->place];
  }
  for (int i = model->node_count - 1; i >= 0; i--) {
    const lk_node *node = model->nodes[i];
    bool is_live = false;
    for (int k = 0; k < node->output_count; k++)
      is_live |= self->rewrite.readers[node->outputs[k]] > 0;
    if (!is_live || (!self->is_whole[i] && !is_computed_again(self, node))) continue;
    for (int k = 0; k < node->input_count; k++)
      self->is_wanted[node->inputs[k]] = true;
  }
}

static lk_status cannot_gather(const lk_node *node, const char *reason) {
  lk_set_message("it takes part in mixing the samples of a batch, and %s, " LK_DEPENDS_ON_SPLIT,
                 reason);
  return lk_node_context(LK_UNSUPPORTED, node);
}

/* Sets the whole forms of the node's outputs: by running it on those of its inputs, if any differs.
 */
static lk_status run_on_whole(gathering *self, const lk_node *old) {
  lk_rewrite *rewrite = &self->rewrite;
  lk_value *inputs = rewrite->node.inputs;
  bool differs = self->is_whole[old->place];
  for (int k = 0; k < old->input_count; k++) {
    differs |= inputs[k] != self->whole[old->inputs[k]];
    inputs[k] = self->whole[old->inputs[k]];
  }
  if (!differs) return LK_OK;
  if (self->nodes[old->place].stays_local)
    return cannot_gather(old, "cannot run on the gathered batch");
  lk_value *outputs = lk_graph_alloc(rewrite->to, (size_t)old->output_count, sizeof *outputs);
  LK_ALLOCATED(outputs);
  lk_emit_all(rewrite->to, old->op, &old->attrs, old->input_count, inputs, outputs);
  for (int i = 0; i < old->output_count; i++) {
    self->whole[old->outputs[i]] = outputs[i];
    if (self->is_whole[old->place]) rewrite->outputs[i] = outputs[i];
  }
  return LK_OK;
}

static lk_status gather_outputs(const gathering *self, const lk_node *old) {
  for (int i = 0; i < old->output_count; i++) {
    lk_value value = old->outputs[i];
    lk_samples where = samples_of(self, value);
    if (!self->is_wanted[value] || !lk_has_samples(where)) continue;
    if (where.holds != LK_SAMPLES) return cannot_gather(old, "ragged rows cannot be gathered");
    int64_t dim = lk_dim(self->probe, self->probe->forms[value], where.axis);
    lk_attrs attrs = {.axis = where.axis, .step = dim / (where.step * where.count)};
    self->whole[value] =
        lk_emit(self->rewrite.to, &all_samples, &attrs, LK_INPUTS(self->rewrite.outputs[i]));
  }
  return LK_OK;
}

static lk_status rewrite_node(gathering *self, const lk_node *old) {
  if (self->is_whole[old->place]) return run_on_whole(self, old);
  lk_rewrite_keep(&self->rewrite);
  for (int i = 0; i < old->output_count; i++)
    self->whole[old->outputs[i]] = self->rewrite.outputs[i];
  if (is_computed_again(self, old)) LK_TRY(run_on_whole(self, old));
  return gather_outputs(self, old);
}

lk_status lk_gather_for_nodes(const lk_graph **model, const lk_graph *probe,
                              const lk_node_mixing *nodes, bool is_loss, lk_arena *arena) {
  const lk_graph *from = *model;
  size_t values = (size_t)from->value_count;
  gathering self = {.probe = probe,
                    .samples = lk_locate_samples(probe),
                    .nodes = nodes,
                    .is_whole =
                        lk_arena_alloc(probe->arena, (size_t)from->node_count, sizeof(bool)),
                    .is_wanted = lk_arena_alloc(probe->arena, values, sizeof(bool)),
                    .whole = lk_arena_alloc(probe->arena, values, sizeof(lk_value))};
  LK_ALLOCATED(self.samples && self.is_whole && self.is_wanted && self.whole);
  LK_TRY(lk_rewrite_begin(&self.rewrite, from, arena));
  find_wanted(&self, from);
  while (lk_rewrite_next(&self.rewrite))
    LK_TRY(rewrite_node(&self, self.rewrite.old));

  lk_graph *g = self.rewrite.to;
  lk_rewrite_keep_results(&self.rewrite);
  for (int i = 0; !is_loss && i < g->result_count; i++)
    if (self.is_whole[lk_info(from, from->results[i].value)->producer->place])
      g->results[i].value = lk_emit(g, &own_samples, NULL, LK_INPUTS(g->results[i].value));
  *model = g;
  return lk_graph_status(g);
}
