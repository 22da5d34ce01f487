#include "executor/memory.h"

#include "ops/ops.h"
#include "runtime/device.h"

#include <limits.h>
#include <string.h>

enum { SIDE_LAG = 16 }; /* How many nodes the side lane may fall behind. */

/* Several storages are one buffer when each is computed in the place of the one before. */
typedef struct buffer {
  lk_value owner; /* The first of them. The other fields count only there. */
  int last_use;
  enum { UNPLACED, LIVE, FREED, STORED } state;
} buffer;

typedef struct planner {
  const lk_graph *graph;
  const size_t *scratch_bytes;
  const bool *is_aside;
  lk_memory_plan *plan;
  buffer *buffers;
  lk_range *gaps; /* In the workspace, in order of address. */
  size_t gap_count;
} planner;

static lk_value owner_of(const planner *self, lk_value value) {
  return self->buffers[lk_info(self->graph, value)->storage].owner;
}

static size_t bytes_of(const lk_graph *g, lk_value value) {
  return lk_type_bytes(&lk_info(g, value)->type);
}

static bool runs_aside(const planner *self, const lk_node *node) {
  return self->is_aside && self->is_aside[node->place];
}

/* The side lane's own values stay in order with their readers. */
static void note_use(planner *self, const lk_node *node, lk_value value) {
  lk_value storage = lk_info(self->graph, value)->storage;
  bool lags = value && runs_aside(self, node) && !node->attrs.direct &&
              !runs_aside(self, lk_info(self->graph, storage)->producer);
  int *last_use = &self->buffers[storage].last_use;
  *last_use = LK_MAX(*last_use, node->place + (lags ? SIDE_LAG : 0));
}

static void find_last_uses(planner *self) {
  const lk_graph *g = self->graph;
  for (int i = 0; i < g->node_count; i++) {
    const lk_node *node = g->nodes[i];
    if (node->op->view) continue;
    for (int k = 0; k < node->input_count; k++)
      note_use(self, node, node->inputs[k]);
    for (int k = 0; k < node->output_count; k++)
      self->buffers[node->outputs[k]] = (buffer){node->outputs[k], i, UNPLACED};
  }
  for (int i = 0; i < g->result_count; i++)
    if (g->results[i].role == LK_FETCHED)
      self->buffers[lk_info(g, g->results[i].value)->storage].last_use = INT_MAX;
}

/* Whether `node` is the last to read the buffer of `value`, which fills it as `like` would. */
static bool can_take_over(const planner *self, const lk_node *node, lk_value value, lk_value like) {
  const lk_value_info *have = lk_info(self->graph, value);
  const lk_value_info *want = lk_info(self->graph, like);
  lk_value owner = owner_of(self, value);
  if (!value || self->buffers[owner].state != UNPLACED ||
      self->buffers[owner].last_use != node->place)
    return false;
  if (have->type.dtype != want->type.dtype ||
      !lk_shape_equal(&have->type.shape, &want->type.shape) ||
      bytes_of(self->graph, owner) != bytes_of(self->graph, like))
    return false;
  for (int k = 0; k < node->input_count; k++) {
    lk_value other = node->inputs[k];
    bool same_way = other == value &&
                    (node->op->traits & LK_EFFECT || lk_mask_has(node->op->in_place_inputs, k));
    if (other && owner_of(self, other) == owner && !same_way) return false;
  }
  return lk_same_strides(&want->type.shape, &have->view, &want->view);
}

static void reuse_an_input(planner *self, const lk_node *node) {
  const lk_op_def *op = node->op;
  lk_value out = node->outputs[0];
  /* From the last input, which is the addend where there is one: that saves copying it. */
  for (int k = node->input_count - 1; k >= 0; k--) {
    if (!lk_mask_has(op->in_place_inputs, k) || !can_take_over(self, node, node->inputs[k], out))
      continue;
    lk_value owner = owner_of(self, node->inputs[k]);
    self->buffers[owner].last_use = self->buffers[out].last_use;
    self->buffers[out].owner = owner;
    return;
  }
}

static void store_at(planner *self, lk_value owner, lk_location where) {
  self->buffers[owner].state = STORED;
  self->plan->storages[owner] = where;
}

static void place_stored_values(planner *self, const lk_node *node) {
  if (node->op == &lk_op_state) {
    store_at(self, node->outputs[0],
             (lk_location){(lk_region)node->attrs.index, (size_t)node->attrs.start});
  } else if (node->op == &lk_op_constant) {
    store_at(self, node->outputs[0], (lk_location){LK_CONSTANTS, self->plan->constant_bytes});
    self->plan->constant_bytes += lk_round_up(node->attrs.bytes, LK_ALIGNMENT);
  } else if (node->op == &lk_op_input) {
    store_at(self, node->outputs[0], (lk_location){LK_FEEDS, self->plan->feed_bytes});
    self->plan->feed_bytes += lk_round_up(bytes_of(self->graph, node->outputs[0]), LK_ALIGNMENT);
  } else if (node->op == &lk_op_store && node->attrs.direct &&
             can_take_over(self, node, node->inputs[1], node->inputs[0])) {
    store_at(self, owner_of(self, node->inputs[1]), self->plan->storages[node->inputs[0]]);
  }
}

/* ---- The workspace: the tightest gap that fits, or else the end ---- */

static void remove_gap(planner *self, size_t index) {
  memmove(&self->gaps[index], &self->gaps[index + 1],
          (--self->gap_count - index) * sizeof *self->gaps);
}

static size_t take(planner *self, size_t bytes) {
  bytes = lk_round_up(bytes, LK_ALIGNMENT);
  if (bytes == 0) return 0;
  size_t *end = &self->plan->workspace_bytes;
  size_t best = self->gap_count;
  for (size_t i = 0; i < self->gap_count; i++) {
    size_t size = lk_range_size(self->gaps[i]);
    if (size >= bytes && (best == self->gap_count || size < lk_range_size(self->gaps[best])))
      best = i;
  }
  if (best == self->gap_count) {
    bool ends_in_gap = self->gap_count && self->gaps[self->gap_count - 1].end == *end;
    size_t offset = ends_in_gap ? self->gaps[--self->gap_count].begin : *end;
    *end = offset + bytes;
    return offset;
  }
  size_t offset = self->gaps[best].begin;
  self->gaps[best].begin += bytes;
  if (lk_range_size(self->gaps[best]) == 0) remove_gap(self, best);
  return offset;
}

static void give_back(planner *self, size_t offset, size_t bytes) {
  lk_range gap = {offset, offset + lk_round_up(bytes, LK_ALIGNMENT)};
  if (bytes == 0) return;
  size_t index = 0;
  while (index < self->gap_count && self->gaps[index].end < gap.begin)
    index++;
  while (index < self->gap_count && self->gaps[index].begin <= gap.end) {
    gap = (lk_range){LK_MIN(gap.begin, self->gaps[index].begin),
                     LK_MAX(gap.end, self->gaps[index].end)};
    remove_gap(self, index);
  }
  memmove(&self->gaps[index + 1], &self->gaps[index],
          (self->gap_count++ - index) * sizeof *self->gaps);
  self->gaps[index] = gap;
}

static void free_if_done(planner *self, int place, lk_value value) {
  lk_value owner = owner_of(self, value);
  if (!value || self->buffers[owner].state != LIVE || self->buffers[owner].last_use > place) return;
  self->buffers[owner].state = FREED;
  give_back(self, self->plan->storages[owner].offset, bytes_of(self->graph, owner));
}

/* Frees what `node` has used, as far as the nodes after `place` do not. */
static void free_after(planner *self, const lk_node *node, int place) {
  give_back(self, self->plan->scratch[node->place], self->scratch_bytes[node->place]);
  for (int k = 0; k < node->input_count; k++)
    free_if_done(self, place, node->inputs[k]);
  for (int k = 0; k < node->output_count; k++)
    free_if_done(self, place, node->outputs[k]);
}

static void place_temporaries(planner *self, const lk_node *node) {
  for (int k = 0; k < node->output_count; k++) {
    lk_value out = node->outputs[k];
    lk_value owner = owner_of(self, out);
    if (self->buffers[owner].state == UNPLACED) {
      self->buffers[owner].state = LIVE;
      self->plan->storages[owner] =
          (lk_location){LK_WORKSPACE, take(self, bytes_of(self->graph, owner))};
    }
    self->plan->storages[out] = self->plan->storages[owner];
  }
  self->plan->scratch[node->place] = take(self, self->scratch_bytes[node->place]);
  if (!runs_aside(self, node)) free_after(self, node, node->place);
}

lk_status lk_plan_memory(const lk_graph *graph, const size_t *scratch_bytes, const bool *is_aside,
                         lk_memory_plan *out) {
  size_t values = (size_t)graph->value_count;
  *out = (lk_memory_plan){
      .storages = lk_arena_alloc(graph->arena, values, sizeof(lk_location)),
      .scratch = lk_arena_alloc(graph->arena, (size_t)graph->node_count, sizeof(size_t))};
  planner self = {.graph = graph,
                  .scratch_bytes = scratch_bytes,
                  .is_aside = is_aside,
                  .plan = out,
                  .buffers = lk_arena_alloc(graph->arena, values, sizeof(buffer)),
                  .gaps = lk_arena_alloc(graph->arena, values + SIDE_LAG + 1, sizeof(lk_range))};
  LK_ALLOCATED(out->storages && out->scratch && self.buffers && self.gaps);
  find_last_uses(&self);
  for (int i = 0; i < graph->node_count; i++) {
    if (graph->nodes[i]->op->in_place_inputs) reuse_an_input(&self, graph->nodes[i]);
    place_stored_values(&self, graph->nodes[i]);
  }
  for (int i = 0; i < graph->node_count; i++) {
    if (!graph->nodes[i]->op->view) place_temporaries(&self, graph->nodes[i]);
    if (is_aside && i >= SIDE_LAG && is_aside[i - SIDE_LAG])
      free_after(&self, graph->nodes[i - SIDE_LAG], i);
  }
  return LK_OK;
}

lk_location lk_value_location(const lk_graph *graph, const lk_memory_plan *plan, lk_value value) {
  const lk_value_info *info = lk_info(graph, value);
  lk_location where = plan->storages[info->storage];
  where.offset += (size_t)info->view.offset * lk_dtype_size(info->type.dtype);
  return where;
}
