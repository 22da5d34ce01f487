/* Chooses what to drop. It tries several schemes, each on as short a start of the step as will do,
 * and asks the memory planner what they come to.
 *
 * One scheme drops only what a cheap op can make again from values that stay. The others cut the
 * step into segments, and keep only what passes from one into the next. */
#include "executor/recompute.h"

#include "executor/memory.h"
#include "ops/custom.h"
#include "ops/ops.h"
#include "runtime/pulse.h"

#include <string.h>

enum { NORMS_ONLY = -1, CHEAP_OPS_ONLY = 0 };
/* An output that is this much smaller than an input is cheaper to keep than to make again. */
enum { REDUCTION_FACTOR = 16 };

typedef struct life {
  double bytes;                /* 0 for all but a storage in the workspace. */
  int first, last_early, last; /* Places. The early ones are those up to the turn. */
} life;

typedef struct chooser {
  const lk_graph *graph;
  const size_t *scratch_bytes;
  size_t limit;
  int turn;                /* The fullest moment: as a rule, where backward begins. */
  int horizon;             /* Nodes from here on may see changed weights or buffers. */
  life *lives;             /* Per value. */
  double *passing, *saved; /* Per place: the bytes that early nodes after it read, and the bytes
                            * made up to it that late nodes read. */
  int *cuts_before;        /* Per place. A cut lies after a node. */
  bool *dropped;           /* Per value. */
} chooser;

/* A scheme, and what it comes to. */
typedef struct choice {
  int segments;
  int end; /* Nothing is dropped that is made from this place on. */
  size_t workspace_bytes;
  double cost;
} choice;

/* ---- The values' lives ---- */

static lk_value storage_of(const chooser *self, lk_value value) {
  return lk_info(self->graph, value)->storage;
}

static bool is_gradient_state(const chooser *self, lk_value value) {
  const lk_node *state = lk_made_by(self->graph, storage_of(self, value), &lk_op_state);
  return state && state->attrs.index == LK_GRADIENTS;
}

static void find_lives(chooser *self) {
  const lk_graph *g = self->graph;
  self->horizon = g->node_count;
  for (int i = 0; i < g->node_count; i++) {
    const lk_node *node = g->nodes[i];
    if (node->op->view || node->op->traits & LK_LEAF) continue;
    for (int k = 0; k < node->input_count; k++) {
      life *read = &self->lives[storage_of(self, node->inputs[k])];
      read->last = i;
      if (i <= self->turn) read->last_early = i;
      if (lk_mask_has(node->op->written_inputs, k) && !is_gradient_state(self, node->inputs[k]))
        self->horizon = LK_MIN(self->horizon, i);
    }
    for (int k = 0; k < node->output_count; k++)
      self->lives[node->outputs[k]] =
          (life){(double)lk_type_bytes(&lk_info(g, node->outputs[k])->type), i, i, i};
  }
  for (int i = 0; i < g->result_count; i++)
    self->lives[storage_of(self, g->results[i].value)].last = g->node_count;
}

static void add_up(double *changes, int count) {
  for (int i = 1; i < count; i++)
    changes[i] += changes[i - 1];
}

/* `live` has a zero for each place, and for two more. */
static int fullest_place(const chooser *self, double *live) {
  for (lk_value value = 1; value < self->graph->value_count; value++) {
    live[self->lives[value].first] += self->lives[value].bytes;
    live[self->lives[value].last + 1] -= self->lives[value].bytes;
  }
  add_up(live, self->graph->node_count);
  int fullest = 0;
  for (int i = 0; i < self->graph->node_count; i++)
    if (live[i] > live[fullest]) fullest = i;
  return fullest;
}

static bool is_saved(const chooser *self, lk_value storage) {
  return self->lives[storage].first <= self->turn && self->lives[storage].last > self->turn;
}

static void measure_places(chooser *self) {
  for (lk_value value = 1; value < self->graph->value_count; value++) {
    const life *own = &self->lives[value];
    if (own->first > self->turn) continue;
    self->passing[own->first] += own->bytes;
    self->passing[own->last_early] -= own->bytes;
    if (is_saved(self, value)) self->saved[own->first] += own->bytes;
  }
  add_up(self->passing, self->turn + 1);
  add_up(self->saved, self->turn + 1);
}

/* ---- The schemes ---- */

/* A registered op is not known to give the same twice. */
static bool can_drop(const chooser *self, lk_value storage) {
  const life *own = &self->lives[storage];
  const lk_node *node = lk_info(self->graph, storage)->producer;
  if (own->bytes == 0 || own->last >= self->horizon ||
      node->op->traits & (LK_COLLECTIVE | LK_EFFECT) || lk_custom_op_of(node->op))
    return false;
  for (int k = 0; k < node->input_count; k++)
    if (is_gradient_state(self, node->inputs[k]) ||
        self->lives[storage_of(self, node->inputs[k])].bytes > REDUCTION_FACTOR * own->bytes)
      return false;
  return true;
}

static bool is_cheap_to_restore(const chooser *self, lk_value storage) {
  const lk_node *node = lk_info(self->graph, storage)->producer;
  for (int k = 0; k < node->input_count; k++) {
    lk_value input = storage_of(self, node->inputs[k]);
    bool is_large = REDUCTION_FACTOR * self->lives[input].bytes > self->lives[storage].bytes;
    if (self->dropped[input] || (is_large && !is_saved(self, input))) return false;
  }
  return is_saved(self, storage) && !lk_is_costly(node);
}

/* One with a residual would have twice as much to read. */
static bool is_plain_norm(const chooser *self, lk_value storage) {
  const lk_node *node = lk_made_by(self->graph, storage, &lk_op_normalize);
  return node && !node->inputs[node->input_count - 1];
}

/* The segments have about the same saved bytes. Each cut is at the narrowest place near its mark.
 */
static void place_cuts(chooser *self, int segments) {
  double each = self->saved[self->turn] / segments;
  memset(self->cuts_before, 0, ((size_t)self->turn + 2) * sizeof *self->cuts_before);
  for (int cut = 1, place = 0; cut < segments; cut++) {
    int best = -1;
    for (; place <= self->turn && self->saved[place] < (cut + 0.5) * each; place++)
      if (self->saved[place] >= (cut - 0.5) * each &&
          (best < 0 || self->passing[place] < self->passing[best]))
        best = place;
    if (best >= 0) self->cuts_before[best + 1] = 1;
  }
  for (int place = 1; place <= self->turn; place++)
    self->cuts_before[place] += self->cuts_before[place - 1];
}

static void mark_dropped(chooser *self, const choice *scheme) {
  if (scheme->segments > 0) place_cuts(self, scheme->segments);
  for (lk_value value = 1; value < self->graph->value_count; value++) {
    const life *own = &self->lives[value];
    self->dropped[value] = false;
    if (own->first >= scheme->end || !can_drop(self, value)) continue;
    if (scheme->segments == NORMS_ONLY && !is_plain_norm(self, value)) continue;
    self->dropped[value] =
        scheme->segments <= CHEAP_OPS_ONLY
            ? is_cheap_to_restore(self, value)
            : self->cuts_before[own->first] == self->cuts_before[own->last_early];
  }
}

/* ---- The search ---- */

static lk_status assess(chooser *self, choice *scheme) {
  LK_DOING(LK_PREPARING, "the planning of memory");
  lk_arena arena = {0};
  lk_repetition trial;
  lk_memory_plan memory = {0};
  mark_dropped(self, scheme);
  lk_status status =
      lk_repeat_nodes(self->graph, self->scratch_bytes, self->dropped, self->turn, &arena, &trial);
  if (status == LK_OK) status = lk_plan_memory(trial.graph, trial.scratch_bytes, NULL, &memory);
  scheme->workspace_bytes = memory.workspace_bytes;
  scheme->cost = trial.cost;
  lk_arena_free(&arena);
  return status;
}

static bool is_better(const chooser *self, const choice *one, const choice *other) {
  bool both_fit = one->workspace_bytes <= self->limit && other->workspace_bytes <= self->limit;
  return both_fit ? one->cost < other->cost : one->workspace_bytes < other->workspace_bytes;
}

/* The values made first wait longest, so they go first. */
static lk_status try_scheme(chooser *self, int segments, choice *best) {
  int too_few = 0;
  int enough = self->turn + 1;
  for (int end = enough; end > too_few; end = too_few + (enough - too_few) / 2) {
    choice trial = {segments, end};
    LK_TRY(assess(self, &trial));
    if (is_better(self, &trial, best)) *best = trial;
    *(trial.workspace_bytes <= self->limit ? &enough : &too_few) = end;
  }
  return LK_OK;
}

static lk_status survey(chooser *self) {
  const lk_graph *g = self->graph;
  size_t places = (size_t)g->node_count + 2;
  double *live = lk_arena_alloc(g->arena, places, sizeof *live);
  self->lives = lk_arena_alloc(g->arena, (size_t)g->value_count, sizeof(life));
  self->passing = lk_arena_alloc(g->arena, places, sizeof(double));
  self->saved = lk_arena_alloc(g->arena, places, sizeof(double));
  self->cuts_before = lk_arena_alloc(g->arena, places, sizeof(int));
  self->dropped = lk_arena_alloc(g->arena, (size_t)g->value_count, sizeof(bool));
  LK_ALLOCATED(live && self->lives && self->passing && self->saved && self->cuts_before &&
               self->dropped);
  find_lives(self);
  self->turn = fullest_place(self, live);
  find_lives(self); /* Now with the early reads. */
  measure_places(self);
  return LK_OK;
}

static lk_status carry_out(chooser *self, const choice *scheme, const lk_graph **graph,
                           int *repeated) {
  mark_dropped(self, scheme);
  lk_repetition chosen;
  LK_TRY(lk_repeat_nodes(self->graph, self->scratch_bytes, self->dropped, self->turn,
                         self->graph->arena, &chosen));
  *graph = chosen.graph;
  *repeated = chosen.kernels;
  return lk_graph_verify(chosen.graph);
}

lk_status lk_recompute(const lk_graph **graph, const size_t *scratch_bytes, size_t limit,
                       int *repeated) {
  static const int segment_counts[] = {CHEAP_OPS_ONLY, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128};
  chooser self = {*graph, scratch_bytes, limit};
  LK_TRY(survey(&self));
  choice best = {0};
  LK_TRY(assess(&self, &best));
  for (size_t i = 0; i < LK_COUNT(segment_counts); i++)
    LK_TRY(try_scheme(&self, segment_counts[i], &best));
  return carry_out(&self, &best, graph, repeated);
}

lk_status lk_recompute_norms(const lk_graph **graph, const size_t *scratch_bytes, int *repeated) {
  chooser self = {*graph, scratch_bytes};
  LK_TRY(survey(&self));
  return carry_out(&self, &(choice){NORMS_ONLY, self.turn + 1}, graph, repeated);
}
