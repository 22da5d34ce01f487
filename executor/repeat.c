/* Builds the graph that computes dropped values again. */
#include "executor/recompute.h"

#include <stdlib.h>

enum { COSTLY_FACTOR = 16 };

typedef struct repeater {
  const lk_graph *from;
  const size_t *scratch_bytes;
  const bool *dropped;
  lk_repetition *out;
  lk_value *first, *second; /* Per old value: what its first and second computation give. */
  bool *is_queued;          /* Per old node: whether it is or has been due to run again. */
  int *queue;               /* Of old nodes' places. */
  lk_value *inputs;         /* These two have room for any one node's. */
  lk_type *types;
} repeater;

static bool is_dropped(const repeater *self, lk_value value) {
  return value && self->dropped[lk_info(self->from, value)->storage];
}

/* `made` gets the outputs. A late node reads dropped values from their second computation. */
static void copy_node(repeater *self, const lk_node *node, bool is_late, lk_value *made) {
  lk_graph *g = self->out->graph;
  lk_node draft = *node;
  draft.inputs = self->inputs;
  for (int k = 0; k < node->input_count; k++) {
    lk_value input = node->inputs[k];
    draft.inputs[k] = is_late && is_dropped(self, input) ? self->second[input] : self->first[input];
  }
  for (int k = 0; k < node->output_count; k++)
    self->types[k] = lk_info(self->from, node->outputs[k])->type;
  const lk_node *copy = lk_graph_append(g, &draft, self->types);
  if (!copy) return;
  self->out->scratch_bytes[copy->place] = self->scratch_bytes[node->place];
  for (int k = 0; k < node->output_count; k++) {
    lk_value_info *info = g->values[copy->outputs[k]];
    info->view = lk_info(self->from, node->outputs[k])->view;
    info->storage = node->op->view ? lk_info(g, copy->inputs[0])->storage : copy->outputs[k];
    made[node->outputs[k]] = copy->outputs[k];
  }
}

/* Returns the queue's new length. */
static int queue_producers(repeater *self, const lk_node *node, int count) {
  for (int k = 0; k < node->input_count; k++) {
    if (!is_dropped(self, node->inputs[k])) continue;
    int place = lk_info(self->from, node->inputs[k])->producer->place;
    if (!self->is_queued[place]) self->queue[count++] = place;
    self->is_queued[place] = true;
  }
  return count;
}

static int by_place(const void *left, const void *right) {
  return *(const int *)left - *(const int *)right;
}

static void restore_inputs(repeater *self, const lk_node *reader) {
  int count = queue_producers(self, reader, 0);
  for (int i = 0; i < count; i++)
    count = queue_producers(self, self->from->nodes[self->queue[i]], count);
  qsort(self->queue, (size_t)count, sizeof *self->queue, by_place);
  for (int i = 0; i < count; i++) {
    const lk_node *node = self->from->nodes[self->queue[i]];
    copy_node(self, node, true, self->second);
    if (node->op->view) continue;
    double bytes = (double)lk_type_bytes(&lk_info(self->from, node->outputs[0])->type);
    self->out->cost += lk_is_costly(node) ? COSTLY_FACTOR * bytes : bytes;
    self->out->kernels++;
  }
}

lk_status lk_repeat_nodes(const lk_graph *graph, const size_t *scratch_bytes, const bool *dropped,
                          int turn, lk_arena *arena, lk_repetition *out) {
  size_t nodes = (size_t)graph->node_count;
  size_t values = (size_t)graph->value_count;
  size_t widest = 0;
  for (size_t i = 0; i < nodes; i++)
    widest = LK_MAX(widest, (size_t)(graph->nodes[i]->input_count + graph->nodes[i]->output_count));
  *out = (lk_repetition){lk_graph_derive(graph, arena),
                         lk_arena_alloc(arena, 2 * nodes, sizeof(size_t))};
  repeater self = {graph,
                   scratch_bytes,
                   dropped,
                   out,
                   .first = lk_arena_alloc(arena, values, sizeof(lk_value)),
                   .second = lk_arena_alloc(arena, values, sizeof(lk_value)),
                   .is_queued = lk_arena_alloc(arena, nodes, sizeof(bool)),
                   .queue = lk_arena_alloc(arena, nodes, sizeof(int)),
                   .inputs = lk_arena_alloc(arena, widest, sizeof(lk_value)),
                   .types = lk_arena_alloc(arena, widest, sizeof(lk_type))};
  LK_ALLOCATED(out->graph && out->scratch_bytes && self.first && self.second && self.is_queued &&
               self.queue && self.inputs && self.types);

  for (int i = 0; i < graph->node_count && out->graph->status == LK_OK; i++) {
    const lk_node *node = graph->nodes[i];
    bool is_late = i > turn;
    /* A view of a dropped value waits for its first reader. */
    if (is_late && node->op->view && is_dropped(&self, node->outputs[0])) continue;
    if (is_late) restore_inputs(&self, node);
    copy_node(&self, node, is_late, self.first);
  }
  for (int i = 0; i < graph->result_count; i++) {
    lk_result result = graph->results[i];
    result.value = self.first[result.value];
    lk_graph_add_result(out->graph, result);
  }
  return lk_graph_status(out->graph);
}
