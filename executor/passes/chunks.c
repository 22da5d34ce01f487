/* A language model's logits are its largest value by far. Each row of them is made by a product,
 * scored, turned into its gradient and used by two more products with no regard to the others. So
 * all this can be done for one chunk of rows after another, and no chunk outlives its turn. */
#include "executor/passes/passes.h"

#include "executor/passes/heads.h"

#include <stdlib.h>

enum { ROW_MULTIPLE = 32 };

static int64_t chunk_count(const lk_graph *g, const lk_head *head, lk_chunking least) {
  lk_value logits = head->nodes[LK_PROJECTION]->outputs[0];
  int64_t by_size = (int64_t)lk_size_of(g, logits) / least.logits;
  return LK_MAX(LK_MIN(lk_dim(g, logits, 0) / least.rows, by_size), 1);
}

static int padding_of(const lk_graph *g, const lk_head *head, lk_chunking least) {
  size_t classes = (size_t)lk_dim(g, head->nodes[LK_PROJECTION]->outputs[0], 1);
  return (int)(lk_round_up(classes, (size_t)LK_MAX(least.class_multiple, 1)) - classes);
}

static bool needs_work(const lk_graph *g, const lk_head *head, lk_chunking least) {
  return head && (chunk_count(g, head, least) > 1 || padding_of(g, head, least) > 0);
}

/* ---- The order: a cross-entropy waits for its gradient, and so does all that reads it ---- */

typedef struct turn {
  int after; /* The place in the old order where it runs. */
  lk_node *node;
} turn;

static int by_turn(const void *left, const void *right) {
  const turn *a = left;
  const turn *b = right;
  return a->after != b->after ? a->after - b->after : a->node->place - b->node->place;
}

static lk_node **reordered(const lk_graph *g, const lk_head_role *roles) {
  size_t count = (size_t)g->node_count;
  turn *turns = lk_arena_alloc(g->arena, count, sizeof *turns);
  lk_node **nodes = (lk_node **)lk_arena_alloc(g->arena, count, sizeof(lk_node *));
  if (!turns || !nodes) return NULL;
  for (int i = 0; i < g->node_count; i++) {
    lk_node *node = g->nodes[i];
    turns[i] = (turn){LK_MAX(i, roles[i].gradient_place), node};
    for (int k = 0; k < node->input_count; k++) {
      const lk_node *producer = lk_info(g, node->inputs[k])->producer;
      if (producer) turns[i].after = LK_MAX(turns[i].after, turns[producer->place].after);
    }
  }
  qsort(turns, count, sizeof *turns, by_turn);
  for (size_t i = 0; i < count; i++)
    nodes[i] = turns[i].node;
  return nodes;
}

/* ---- The chunks ---- */

typedef struct chunk {
  const lk_rewrite *rewrite;
  const lk_head *head;
  int padding;
  lk_value weight, bias; /* With zeros for the padding. */
  int64_t first, end;
} chunk;

static lk_value input_of(const chunk *own, lk_head_part part, int input) {
  return own->rewrite->map[own->head->nodes[part]->inputs[input]];
}

static lk_value rows_of(const chunk *own, lk_head_part part, int input) {
  return lk_slice(own->rewrite->to, input_of(own, part, input), 0, own->first, own->end, 1);
}

static lk_value with_padding(const chunk *own, lk_value x, int axis) {
  lk_graph *g = own->rewrite->to;
  if (!x || own->padding == 0) return x;
  lk_attrs attrs = {.shape = lk_shape_of(g, x), .axis = axis, .end = lk_dim(g, x, axis), .step = 1};
  attrs.shape.dims[axis] += own->padding;
  return lk_emit(g, &lk_op_unslice, &attrs, LK_INPUTS(x));
}

static lk_value without_padding(const chunk *own, lk_value x, int axis) {
  lk_graph *g = own->rewrite->to;
  return x ? lk_slice(g, x, axis, 0, lk_dim(g, x, axis) - own->padding, 1) : x;
}

static lk_value emit_on_logits(const chunk *own, lk_head_part part, const lk_value *inputs) {
  lk_node node = *own->head->nodes[part];
  node.attrs.index = own->padding;
  return lk_emit_like(own->rewrite->to, &node, inputs);
}

/* Gives the chunk's rows of each result, or for the parameters' gradients, `out` plus its share. */
static void emit_chunk(const chunk *own, lk_value *out) {
  enum { INPUTS = 4 };
  lk_graph *g = own->rewrite->to;
  const lk_node *const *nodes = own->head->nodes;
  lk_value x = rows_of(own, LK_PROJECTION, 0);
  lk_value logits =
      lk_emit_like(g, nodes[LK_PROJECTION], (lk_value[INPUTS]){x, own->weight, own->bias});
  lk_value labels = rows_of(own, LK_LOSSES, 1);
  if (nodes[LK_HITS]) out[LK_HITS] = emit_on_logits(own, LK_HITS, (lk_value[]){logits, labels});
  out[LK_LOSSES] = emit_on_logits(own, LK_LOSSES, (lk_value[]){logits, labels});
  if (!nodes[LK_LOGITS_GRADIENT] || !out[LK_LOSSES]) return;

  lk_value totals = lk_info(g, out[LK_LOSSES])->producer->outputs[1];
  lk_value seeds = rows_of(own, LK_LOGITS_GRADIENT, 3);
  lk_value dy =
      emit_on_logits(own, LK_LOGITS_GRADIENT, (lk_value[]){logits, labels, totals, seeds});
  if (nodes[LK_BIAS_GRADIENT]) {
    g->scope = nodes[LK_BIAS_GRADIENT]->name;
    lk_value share = lk_sum_axes(g, dy, LK_BIT(0), nodes[LK_BIAS_GRADIENT]->attrs.scale);
    out[LK_BIAS_GRADIENT] = out[LK_BIAS_GRADIENT] ? lk_add(g, out[LK_BIAS_GRADIENT], share) : share;
  }
  if (nodes[LK_WEIGHT_GRADIENT]) {
    bool is_flipped = nodes[LK_PROJECTION]->attrs.transpose_b;
    lk_value inputs[INPUTS] = {is_flipped ? dy : x, is_flipped ? x : dy};
    inputs[lk_op_gemm.addend_input] = out[LK_WEIGHT_GRADIENT];
    out[LK_WEIGHT_GRADIENT] = lk_emit_like(g, nodes[LK_WEIGHT_GRADIENT], inputs);
  }
  if (nodes[LK_INPUT_GRADIENT])
    out[LK_INPUT_GRADIENT] =
        lk_emit_like(g, nodes[LK_INPUT_GRADIENT], (lk_value[INPUTS]){dy, own->weight});
}

/* Sets what stands for each of the head's results. */
static void emit_chunks(const lk_rewrite *rewrite, lk_head *head, lk_chunking least) {
  static const lk_head_part by_rows[] = {LK_HITS, LK_LOSSES, LK_INPUT_GRADIENT};
  lk_graph *g = rewrite->to;
  int64_t count = chunk_count(rewrite->from, head, least);
  lk_value *parts = lk_graph_alloc(g, (size_t)count, sizeof(lk_value[LK_COUNT(by_rows)]));
  if (!parts) return;
  int64_t rows = lk_dim(rewrite->from, head->nodes[LK_PROJECTION]->outputs[0], 0);
  int64_t size = (int64_t)lk_round_up(lk_ceil_div((size_t)rows, (size_t)count), ROW_MULTIPLE);
  int class_axis = head->nodes[LK_PROJECTION]->attrs.transpose_b ? 0 : 1;
  chunk own = {rewrite, head, padding_of(rewrite->from, head, least)};
  own.weight = with_padding(&own, input_of(&own, LK_PROJECTION, 1), class_axis);
  if (head->bias)
    own.bias = with_padding(&own, lk_reshape(g, rewrite->map[head->bias], LK_SHAPE(LK_UNKNOWN)), 0);
  int made = 0;
  for (; own.first < rows; own.first += size, made++) {
    own.end = LK_MIN(own.first + size, rows);
    emit_chunk(&own, head->results);
    for (int k = 0; k < (int)LK_COUNT(by_rows); k++)
      parts[k * count + made] = head->results[by_rows[k]];
  }
  for (int k = 0; k < (int)LK_COUNT(by_rows); k++)
    if (head->nodes[by_rows[k]])
      head->results[by_rows[k]] =
          made == 1 ? parts[k * count] : lk_concat(g, made, parts + k * count, 0);
  lk_value *results = head->results;
  results[LK_WEIGHT_GRADIENT] = without_padding(&own, results[LK_WEIGHT_GRADIENT], class_axis);
  results[LK_BIAS_GRADIENT] = without_padding(&own, results[LK_BIAS_GRADIENT], -1);
}

/* A result gets a node where it had one, since that is where a gradient's exchange may begin. */
static lk_value result_for(const lk_rewrite *rewrite, lk_head *head, lk_chunking least) {
  if (!head->results[LK_LOSSES]) emit_chunks(rewrite, head, least);
  lk_attrs attrs = {.shape = lk_shape_of(rewrite->from, rewrite->old->outputs[0])};
  for (int part = 0; part < LK_HEAD_PARTS; part++)
    if (head->nodes[part] == rewrite->old && head->results[part])
      return lk_emit(rewrite->to, &lk_op_reshape, &attrs, LK_INPUTS(head->results[part]));
  return LK_NO_VALUE;
}

lk_status lk_chunk_logits(lk_graph **graph, lk_chunking least) {
  lk_graph from = **graph;
  bool is_shared = false;
  bool has_logits = false;
  for (int i = 0; i < from.node_count; i++) {
    is_shared |= (from.nodes[i]->op->traits & LK_COLLECTIVE) != 0;
    has_logits |= from.nodes[i]->op == &lk_op_cross_entropy;
  }
  if (!has_logits || least.rows == 0) return LK_OK;
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, &from, from.arena));
  const lk_head_role *roles = lk_find_heads(&from, rewrite.readers);
  LK_ALLOCATED(roles);
  /* A replica with too few rows for chunks still takes their order, as its collectives must. */
  bool changes = false;
  for (int i = 0; i < from.node_count; i++) {
    changes |= is_shared && roles[i].gradient_place;
    changes |= needs_work(&from, roles[i].head, least);
  }
  if (!changes) return LK_OK;
  from.nodes = reordered(&from, roles);
  LK_ALLOCATED(from.nodes);

  for (const lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    lk_head *head = roles[node->place].head;
    lk_value result =
        needs_work(&from, head, least) ? result_for(&rewrite, head, least) : LK_NO_VALUE;
    lk_rewrite_keep(&rewrite); /* The next pass finds the whole logits unread. */
    if (result) rewrite.outputs[0] = result;
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}
