/* Follows every wide product through the graph, to see whether it is a head. */
#include "executor/passes/heads.h"

/* With fewer, the logits are no larger than a model's other activations. */
enum { FEWEST_CLASSES = 1024 };
enum { LOGITS, LABELS, TOTALS, SEEDS }; /* The inputs of a cross-entropy's gradient. */

/* What a value is to a head. */
typedef struct trace {
  lk_head *head; /* Set if the value is its logits or their gradient, seen through `view`. */
  lk_view view;
  bool is_gradient, has_bias;
  bool follows_loss; /* It depends on the scoring of any logits. */
} trace;

static const lk_shape *shape_of(const lk_graph *g, lk_value value) {
  return &lk_info(g, value)->type.shape;
}

/* Whether `value` has the projection's rows in their order, on any number of axes. */
static bool is_in_order(const lk_graph *g, lk_value value, const trace *own) {
  lk_view dense = lk_dense_view(shape_of(g, value), NULL);
  return lk_same_strides(shape_of(g, value), &own->view, &dense) &&
         lk_dim(g, value, -1) == lk_dim(g, own->head->nodes[LK_PROJECTION]->outputs[0], 1);
}

static bool is_per_class(const lk_graph *g, lk_value value, lk_value logits) {
  int64_t classes = lk_dim(g, logits, -1);
  return lk_dim(g, value, -1) == classes && lk_size_of(g, value) == (size_t)classes;
}

static bool is_plain_product(const lk_graph *g, const lk_node *node) {
  return node->op == &lk_op_gemm && lk_rank_of(g, node->outputs[0]) == 2 &&
         !node->inputs[node->op->bias_input] && !node->inputs[node->op->addend_input];
}

/* These give the part that `node` plays if it reads `input`, or LK_HEAD_PARTS for none. */
static lk_head_part reader_of_logits(const lk_node *node, int input) {
  if (input != LOGITS) return LK_HEAD_PARTS;
  if (node->op == &lk_op_is_top_class) return LK_HITS;
  if (node->op == &lk_op_cross_entropy) return LK_LOSSES;
  return node->op == &lk_op_cross_entropy_grad ? LK_LOGITS_GRADIENT : LK_HEAD_PARTS;
}

static lk_head_part reader_of_gradient(const lk_graph *g, const lk_node *node, int input,
                                       const lk_node *projection) {
  if (node->op == &lk_op_sum && is_per_class(g, node->outputs[0], node->inputs[0]))
    return LK_BIAS_GRADIENT;
  if (!is_plain_product(g, node)) return LK_HEAD_PARTS;
  bool is_flipped = projection->attrs.transpose_b;
  lk_value other = node->inputs[1 - input];
  if (node->attrs.transpose_a && !node->attrs.transpose_b && input == !is_flipped &&
      other == projection->inputs[0])
    return LK_WEIGHT_GRADIENT;
  if (!node->attrs.transpose_a && input == 0 && other == projection->inputs[1])
    return LK_INPUT_GRADIENT;
  return LK_HEAD_PARTS;
}

/* Returns whether the head can do that node's work, and follows the logits through it. */
static bool takes_on(const lk_graph *g, const lk_node *node, int input, trace *traces) {
  lk_value value = node->inputs[input];
  trace own = traces[value];
  lk_head *head = own.head;
  if (node->op == &lk_op_reshape || node->op == &lk_op_transpose) {
    if (!node->op->view(node, shape_of(g, value), shape_of(g, node->outputs[0]), &own.view))
      return false;
    traces[node->outputs[0]] = own;
    return true;
  }
  if (!is_in_order(g, value, &own)) return false;
  if (node->op == &lk_op_add && !own.is_gradient) {
    if (head->bias || head->nodes[LK_HITS] || head->nodes[LK_LOSSES]) return false;
    head->bias = node->inputs[1 - input];
    own.has_bias = true;
    own.view = lk_dense_view(shape_of(g, node->outputs[0]), NULL);
    traces[node->outputs[0]] = own;
    return is_per_class(g, head->bias, value);
  }
  lk_head_part part = own.is_gradient
                          ? reader_of_gradient(g, node, input, head->nodes[LK_PROJECTION])
                          : reader_of_logits(node, input);
  if (part == LK_HEAD_PARTS || head->nodes[part]) return false;
  head->nodes[part] = node;
  if (own.is_gradient) return true;
  own.is_gradient = true;
  if (part == LK_LOGITS_GRADIENT) traces[node->outputs[0]] = own;
  return own.has_bias == (head->bias != LK_NO_VALUE);
}

static bool can_be_projection(const lk_graph *g, const lk_node *node) {
  return is_plain_product(g, node) && !node->attrs.transpose_a &&
         lk_dim(g, node->outputs[0], 1) >= FEWEST_CLASSES;
}

/* A loss that is weighted by itself, say, has no gradient until all of it is known. */
static void note_gradient(const lk_graph *g, const lk_node *node, const trace *traces,
                          lk_head_role *roles) {
  for (int k = 0; k < node->input_count; k++)
    if (k != TOTALS && traces[node->inputs[k]].follows_loss) return;
  const lk_node *losses = lk_info(g, node->inputs[TOTALS])->producer;
  if (losses->op == &lk_op_cross_entropy && lk_dim(g, node->inputs[LOGITS], 1) >= FEWEST_CLASSES)
    roles[losses->place].gradient_place = node->place;
}

static lk_status follow(const lk_graph *g, const lk_node *node, trace *traces,
                        lk_head_role *roles) {
  bool scores = reader_of_logits(node, LOGITS) != LK_HEAD_PARTS;
  bool follows_loss = scores;
  for (int k = 0; k < node->input_count; k++) {
    const trace *own = &traces[node->inputs[k]];
    follows_loss |= own->follows_loss;
    if (!own->head) continue;
    own->head->is_spoiled |= !takes_on(g, node, k, traces);
    if (scores || own->is_gradient) roles[node->place].head = own->head;
  }
  for (int k = 0; k < node->output_count; k++)
    traces[node->outputs[k]].follows_loss = follows_loss;
  if (node->op == &lk_op_cross_entropy_grad) note_gradient(g, node, traces, roles);
  if (follows_loss || !can_be_projection(g, node)) return LK_OK;
  trace *own = &traces[node->outputs[0]];
  own->view = lk_dense_view(shape_of(g, node->outputs[0]), NULL);
  own->head = lk_arena_copy(g->arena, &(lk_head){.nodes[LK_PROJECTION] = node}, sizeof(lk_head));
  LK_ALLOCATED(own->head);
  return LK_OK;
}

/* It scores, or it trains and its log-sum-exp goes to the gradient alone. */
static bool is_whole(const lk_head *head, const int *readers, const lk_head_role *roles) {
  const lk_node *losses = head->nodes[LK_LOSSES];
  const lk_node *hits = head->nodes[LK_HITS];
  const lk_node *gradient = head->nodes[LK_LOGITS_GRADIENT];
  if (head->is_spoiled || !losses || readers[losses->outputs[1]] != (gradient != NULL))
    return false;
  if (gradient) return !hits && roles[losses->place].gradient_place == gradient->place;
  return !hits || hits->inputs[LABELS] == losses->inputs[LABELS];
}

const lk_head_role *lk_find_heads(const lk_graph *g, const int *readers) {
  trace *traces = lk_arena_alloc(g->arena, (size_t)g->value_count, sizeof *traces);
  lk_head_role *roles = lk_arena_alloc(g->arena, (size_t)g->node_count, sizeof *roles);
  if (!traces || !roles) return NULL;
  for (int i = 0; i < g->node_count; i++)
    if (lk_matters(g->nodes[i], readers) && follow(g, g->nodes[i], traces, roles) != LK_OK)
      return NULL;
  for (int i = 0; i < g->result_count; i++) {
    lk_head *head = traces[g->results[i].value].head;
    if (head) head->is_spoiled = true;
  }
  for (int i = 0; i < g->node_count; i++)
    if (roles[i].head && !is_whole(roles[i].head, readers, roles)) roles[i].head = NULL;
  return roles;
}
