#include "executor/passes/mixing.h"

#include "executor/passes/rewrite.h"

/* What a value's readers need of it. */
typedef enum use {
  UNUSED,
  AVERAGED, /* The loss is linear in it, so each replica's own mean will do. */
  REDUCED,  /* It only feeds the model's own lk_all_reduce(). */
  EXACT,
} use;

typedef struct survey {
  const lk_graph *g;
  const lk_samples *samples;
  use *uses;
  bool *varies; /* With the data. */
} survey;

static bool is_linear_in(const survey *self, const lk_node *node, int input) {
  const lk_op_def *op = node->op;
  if (op == &lk_op_mul) return !self->varies[node->inputs[1 - input]];
  if (op == &lk_op_div) return !self->varies[node->inputs[1]];
  if (op == &lk_op_cast) return lk_is_float(lk_dtype_of(self->g, node->outputs[0]));
  return op == &lk_op_add || op == &lk_op_sub || op == &lk_op_neg || op == &lk_op_sum ||
         op == &lk_op_concat || op->view;
}

static use use_of_node(const survey *self, const lk_node *node) {
  for (int i = 1; i < node->output_count; i++)
    if (self->uses[node->outputs[i]]) return EXACT;
  return self->uses[node->outputs[0]];
}

static use use_of_input(const survey *self, const lk_node *node, int input) {
  use own = use_of_node(self, node);
  if (own == UNUSED) return UNUSED;
  if (node->op == &lk_op_replica_reduce) return REDUCED;
  if (self->samples[node->outputs[0]].holds != LK_NO_SAMPLES) return EXACT;
  return own == AVERAGED && !is_linear_in(self, node, input) ? EXACT : own;
}

static void add_use(const survey *self, lk_value value, use added) {
  use *own = &self->uses[value];
  if (added != UNUSED) *own = *own == UNUSED || *own == added ? added : EXACT;
}

static lk_status take_survey(const lk_graph *g, const lk_mixing_rules *rules, survey *self) {
  size_t count = (size_t)g->value_count;
  *self = (survey){g, lk_locate_samples(g), lk_arena_alloc(g->arena, count, sizeof(use)),
                   lk_arena_alloc(g->arena, count, sizeof(bool))};
  LK_ALLOCATED(self->samples && self->uses && self->varies);
  for (int i = 0; i < g->node_count; i++) {
    const lk_node *node = g->nodes[i];
    bool varies = lk_has_samples(self->samples[node->outputs[0]]);
    for (int k = 0; k < node->input_count; k++)
      varies |= self->varies[node->inputs[k]];
    for (int k = 0; k < node->output_count; k++)
      self->varies[node->outputs[k]] = varies;
  }
  for (const lk_result *result = g->results; result < g->results + g->result_count; result++)
    add_use(self, result->value, rules->is_loss && result->role == LK_FETCHED ? AVERAGED : EXACT);
  for (int i = g->node_count - 1; i >= 0; i--)
    for (int k = 0; k < g->nodes[i]->input_count; k++)
      add_use(self, g->nodes[i]->inputs[k], use_of_input(self, g->nodes[i], k));
  return LK_OK;
}

/* Whether the node mixes samples in a way that its readers cannot take as it is. */
static bool needs_whole_batch(const survey *self, const lk_node *node) {
  use own = use_of_node(self, node);
  if (self->samples[node->outputs[0]].holds != LK_MIXED_SAMPLES) return false;
  bool is_mean = node->op == &lk_op_sum && node->attrs.mean;
  return own == EXACT || (own == AVERAGED && !is_mean);
}

static lk_status refuse(const lk_node *node, const char *reason) {
  return lk_node_context(lk_fail(LK_UNSUPPORTED, "%s", reason), node);
}

static lk_status check_ragged_rows(const survey *self, const lk_node *node, bool is_split) {
  lk_samples own = self->samples[node->outputs[0]];
  if (own.holds == LK_MIXED_ROWS)
    return refuse(node, "it combines the rows of a ragged tensor, whose count is rounded up: pool "
                        "or pad the sequences first");
  if (is_split && node->op == &lk_op_random_drop && own.holds == LK_RAGGED_ROWS && !own.sequences)
    return refuse(node,
                  "these ragged rows have no fixed place in the batch: drop before unpadding");
  return LK_OK;
}

/* ---- Arithmetic on the row count, as in x / x.shape[0] ---- */

static lk_status mark_as_counting(const survey *self, const lk_node *node,
                                  const lk_mixing_rules *rules, lk_node_mixing *nodes) {
  if (use_of_node(self, node) == UNUSED) return LK_OK;
  if (rules->has_parts)
    return refuse(node, "it computes with the size of the batch, " LK_DEPENDS_ON_SPLIT);
  nodes[node->origin].is_whole = true;
  return LK_OK;
}

static bool grows(const lk_graph *probe, const lk_graph *other, lk_value of_model) {
  return lk_size_of(probe, probe->forms[of_model]) != lk_size_of(other, other->forms[of_model]);
}

/* As in weight.expand(n, -1).sum(): there are no samples, but a copy for each. */
static bool sums_copies(const survey *self, const lk_graph *model, const lk_graph *other,
                        const lk_node *node) {
  if (node->op != &lk_op_sum || node->attrs.mean) return false;
  const lk_node *origin = model->nodes[node->origin];
  return self->samples[node->outputs[0]].holds == LK_NO_SAMPLES && origin->input_count > 0 &&
         grows(self->g, other, origin->inputs[0]) && !grows(self->g, other, origin->outputs[0]) &&
         !self->varies[node->inputs[0]];
}

/* Where the model's own nodes bring the count in. */
static lk_status mark_readers_of_count(const survey *self, const lk_graph *model,
                                       const lk_graph *other, const lk_mixing_rules *rules,
                                       lk_node_mixing *nodes) {
  const bool *follows = lk_follow_batch_size(model, self->g, other);
  LK_ALLOCATED(follows);
  for (int i = 0; i < self->g->node_count; i++) {
    const lk_node *node = self->g->nodes[i];
    bool counts = sums_copies(self, model, other, node);
    for (int k = 0; k < node->input_count; k++)
      counts |= follows[node->inputs[k]];
    if (counts) LK_TRY(mark_as_counting(self, node, rules, nodes));
  }
  return LK_OK;
}

typedef struct number_walk {
  const lk_graph *graph;
  int place, input;
} number_walk;

/* The next sum's scale, or the next constant that a pointwise node reads. */
static const lk_node *next_numbers(number_walk *walk, lk_summary *out) {
  for (; walk->place < walk->graph->node_count; walk->place++, walk->input = 0) {
    const lk_node *node = walk->graph->nodes[walk->place];
    if (node->op == &lk_op_sum && !node->attrs.mean && walk->input++ == 0) {
      *out = (lk_summary){node->attrs.scale, node->attrs.scale, node->attrs.scale};
      return node;
    }
    while (node->op->traits & LK_POINTWISE && walk->input < node->input_count) {
      lk_tensor constant = lk_constant_of(walk->graph, node->inputs[walk->input++]);
      if (!constant.data) continue;
      *out = lk_summarize(&constant);
      return node;
    }
  }
  return NULL;
}

/* Where a node's expansion brings it in, which shows only in the numbers. */
static lk_status mark_row_arithmetic(const survey *first, const lk_graph *second,
                                     const lk_mixing_rules *rules, lk_node_mixing *nodes) {
  number_walk walks[] = {{.graph = first->g}, {.graph = second}};
  for (;;) {
    lk_summary numbers[LK_PROBES];
    const lk_node *node = next_numbers(&walks[0], &numbers[0]);
    if (!node || !next_numbers(&walks[1], &numbers[1])) return LK_OK;
    if (lk_summaries_differ(numbers[0], numbers[1]))
      LK_TRY(mark_as_counting(first, node, rules, nodes));
  }
}

/* ---- What to gather ---- */

static lk_status mark_mixing(const survey *self, const lk_mixing_rules *rules,
                             lk_node_mixing *nodes) {
  for (int i = 0; i < self->g->node_count; i++) {
    const lk_node *node = self->g->nodes[i];
    if (use_of_node(self, node) == UNUSED) continue;
    LK_TRY(check_ragged_rows(self, node, rules->is_split));
    lk_node_mixing *origin = &nodes[node->origin];
    bool is_collective = node->op->traits & LK_COLLECTIVE;
    bool is_sum = node->op == &lk_op_sum;
    origin->stays_local |= is_collective || node->op == &lk_op_random_drop;
    origin->sums |=
        is_collective || (is_sum && self->samples[node->outputs[0]].holds == LK_MIXED_SAMPLES);
    if (!rules->is_split || !needs_whole_batch(self, node)) continue;
    if (rules->has_parts || rules->has_fixed_rows)
      return refuse(node, "it mixes the samples of a batch, " LK_DEPENDS_ON_SPLIT);
    origin->is_whole |= !is_sum;
  }
  return LK_OK;
}

lk_status lk_gather_where_mixed(const lk_graph **model, lk_graph *const *probes,
                                const lk_mixing_rules *rules, lk_arena *arena,
                                const lk_node **gatherer) {
  lk_node_mixing *nodes =
      lk_arena_alloc(probes[0]->arena, (size_t)(*model)->node_count, sizeof *nodes);
  LK_ALLOCATED(nodes);
  survey surveys[LK_PROBES];
  for (int i = 0; i < LK_PROBES; i++) {
    LK_TRY(take_survey(probes[i], rules, &surveys[i]));
    LK_TRY(mark_mixing(&surveys[i], rules, nodes));
    if (rules->is_split)
      LK_TRY(mark_readers_of_count(&surveys[i], *model, probes[1 - i], rules, nodes));
  }
  if (rules->is_split) LK_TRY(mark_row_arithmetic(&surveys[0], probes[1], rules, nodes));
  *gatherer = NULL;
  for (int i = (*model)->node_count - 1; i >= 0; i--)
    if (nodes[i].is_whole) *gatherer = (*model)->nodes[i];
  return *gatherer ? lk_gather_for_nodes(model, probes[0], nodes, rules->is_loss, arena) : LK_OK;
}

/* ---- Global sums ---- */

enum { MOST_SUMS = 64 }; /* Per node of the model. */

lk_status lk_find_global_sums(const lk_graph *model, const lk_graph *probe,
                              const lk_mixing_rules *rules, lk_arena *arena,
                              const lk_node_sums **out) {
  *out = NULL;
  if (!rules->is_split) return LK_OK;
  survey self;
  LK_TRY(take_survey(probe, rules, &self));
  lk_node_sums *sums = lk_arena_alloc(arena, (size_t)model->node_count, sizeof *sums);
  LK_ALLOCATED(sums);
  for (int i = 0; i < self.g->node_count; i++) {
    const lk_node *node = self.g->nodes[i];
    if (node->op != &lk_op_sum || use_of_node(&self, node) == UNUSED) continue;
    int number = sums[node->origin].count++;
    if (!needs_whole_batch(&self, node)) continue;
    if (number >= MOST_SUMS)
      return refuse(node, "it has too many sums over samples, " LK_DEPENDS_ON_SPLIT);
    sums[node->origin].global |= (uint64_t)1 << number;
    *out = sums;
  }
  return LK_OK;
}

static lk_value global_sum(lk_graph *g, const lk_node *node) {
  lk_attrs attrs = node->attrs;
  if (attrs.mean) attrs.scale *= (double)g->share.rows / (double)g->share.total;
  lk_value own = lk_emit(g, node->op, &attrs, LK_INPUTS(node->inputs[0]));
  return lk_sum_over_replicas(g, own);
}

lk_status lk_sum_globally(lk_graph **graph, const lk_graph *model, const lk_node_sums *sums) {
  if (!sums) return LK_OK;
  int *seen = lk_arena_alloc((*graph)->arena, (size_t)model->node_count, sizeof *seen);
  LK_ALLOCATED(seen);
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, *graph, (*graph)->arena));
  for (const lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    int number = node->op == &lk_op_sum ? seen[node->origin]++ : MOST_SUMS;
    if (number < MOST_SUMS && sums[node->origin].global >> number & 1) {
      rewrite.outputs[0] = global_sum(rewrite.to, node);
    } else {
      lk_rewrite_keep(&rewrite);
    }
  }
  for (int i = 0; rewrite.to->status == LK_OK && i < model->node_count; i++)
    if (sums[i].global && seen[i] != sums[i].count)
      return refuse(model->nodes[i], "its sums differ with the batch's size, " LK_DEPENDS_ON_SPLIT);
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}
