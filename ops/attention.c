/* Scaled dot-product attention on [batch, head, position, feature], with attrs.scale and
 * attrs.causal. The probabilities are never stored: the gradient computes them again.
 *
 * The general form is an op of its own, so that a backend can take the plain one alone. It adds:
 * - Fewer heads of keys and values, each of which serves a run of the queries' heads.
 * - A mask that is added to the scaled scores, and broadcasts on all axes but the last. A query
 *   that it leaves nothing but -inf gives zeros. The log-sum-exp leaves out each row's largest
 *   entry of the mask, which might drown it.
 * - Given a key, the random_drop of the probabilities with attrs.rate, index and step. */
#include "ops/attention.h"

#include <inttypes.h>
#include <math.h>

enum { Q, K, V, DY, Y, TOTALS };

static bool is_general(const lk_node *node) {
  return node->op == &lk_op_general_attention || node->op == &lk_op_general_attention_grad;
}

static lk_status check_extras(const lk_node *node, const lk_type *in) {
  const int64_t *queries = in[Q].shape.dims;
  const int64_t *keys = in[K].shape.dims;
  LK_REQUIRE(keys[1] == queries[1] || (keys[1] > 0 && queries[1] % keys[1] == 0),
             "%" PRId64 " query heads cannot share %" PRId64 " heads", queries[1], keys[1]);
  int key = lk_attention_random_key(node);
  if (key) LK_TRY(lk_require_type(&in[key], LK_I64, LK_SHAPE(2), "the key"));
  if (!lk_attention_mask(node)) return LK_OK;
  const lk_type *mask = &in[lk_attention_mask(node)];
  lk_shape shape = LK_SHAPE(queries[0], queries[1], queries[2], keys[2]);
  for (int axis = 0; axis < 3; axis++)
    if (mask->shape.dims[axis] == 1) shape.dims[axis] = 1;
  return lk_require_type(mask, in->dtype, shape, "the mask");
}

static lk_status attention_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the queries"));
  LK_TRY(lk_require_rank(in, 4, "the queries"));
  LK_REQUIRE(node->attrs.scale > 0 && isfinite(node->attrs.scale), "the scale must be positive");
  const int64_t *queries = in[Q].shape.dims;
  int64_t heads = is_general(node) ? in[K].shape.dims[1] : queries[1];
  LK_TRY(lk_require_type(&in[K], in->dtype, LK_SHAPE(queries[0], heads, LK_UNKNOWN, queries[3]),
                         "the keys"));
  lk_shape values = LK_SHAPE(queries[0], heads, in[K].shape.dims[2], LK_UNKNOWN);
  LK_TRY(lk_require_type(&in[V], in->dtype, values, "the values"));
  *out = in[Q];
  out->shape.dims[3] = in[V].shape.dims[3];
  out[1] = (lk_type){in->dtype, LK_SHAPE(queries[0], queries[1], queries[2])};
  return is_general(node) ? check_extras(node, in) : LK_OK;
}

/* A causal mask spares about half. The gradient has twice the forward's. */
static double multiply_adds(const lk_graph *g, const lk_node *node) {
  const lk_value *in = node->inputs;
  double scores =
      (double)lk_span(&lk_info(g, in[Q])->type.shape, 0, 3) * (double)lk_dim(g, in[K], 2);
  double forward = scores * (double)(lk_dim(g, in[Q], 3) + lk_dim(g, in[V], 3));
  return forward * (node->attrs.causal ? 0.5 : 1) * (lk_is_attention_grad(node) ? 2 : 1);
}

/* ---- The parts of the expansions ---- */

lk_value lk_repeat_heads(lk_graph *g, lk_value x, int64_t heads) {
  lk_shape shape = lk_shape_of(g, x);
  const int64_t *dims = shape.dims;
  if (dims[1] == heads || dims[1] == 0) return x;
  x = lk_reshape(g, x, LK_SHAPE(dims[0], dims[1], 1, dims[2], dims[3]));
  x = lk_expand(g, x, LK_SHAPE(heads / dims[1], 1, 1));
  return lk_reshape(g, x, LK_SHAPE(dims[0], heads, dims[2], dims[3]));
}

/* The gradient of that, for `heads` heads before it. */
static lk_value add_up_heads(lk_graph *g, lk_value dx, int64_t heads) {
  lk_shape shape = lk_shape_of(g, dx);
  const int64_t *dims = shape.dims;
  if (dims[1] == heads) return dx;
  dx = lk_reshape(g, dx, LK_SHAPE(dims[0], heads, dims[1] / heads, dims[2], dims[3]));
  return lk_reduce_sum(g, dx, 1, (int[]){2}, false);
}

typedef struct stages {
  lk_value keys, values; /* With the queries' heads. */
  lk_value scores, weights;
  lk_value is_blind; /* Per query, if there is a mask: whether it sees nothing. */
} stages;

static stages with_repeated_heads(lk_graph *g, const lk_node *node) {
  int64_t heads = lk_dim(g, node->inputs[Q], 1);
  stages own = {.keys = lk_repeat_heads(g, node->inputs[K], heads)};
  own.values = lk_repeat_heads(g, node->inputs[V], heads);
  return own;
}

static lk_value hide_future(lk_graph *g, const lk_node *node, lk_value x) {
  if (!node->attrs.causal) return x;
  lk_value visible = lk_lower_triangle(g, lk_dim(g, node->inputs[Q], 2), lk_dim(g, x, 3), 0);
  return lk_where(g, visible, x, lk_number(g, x, -INFINITY));
}

/* The sum may be stored in a low type, where a whole row of the lowest fp32 would become -inf. So
 * each row's largest entry is taken out first. */
static void add_mask(lk_graph *g, lk_value mask, stages *own) {
  lk_value zero = lk_number(g, mask, 0);
  lk_value peak = lk_reduce_max(g, mask, 1, (int[]){-1}, true);
  own->is_blind = lk_equal(g, peak, lk_number(g, mask, -INFINITY));
  mask = lk_where(g, own->is_blind, zero, lk_sub(g, mask, peak));
  lk_value counts = lk_less(g, lk_number(g, mask, LK_DROWNING_MASK), peak);
  own->scores = lk_add(g, lk_where(g, counts, own->scores, zero), mask);
}

static stages stages_of(lk_graph *g, const lk_node *node) {
  stages own = with_repeated_heads(g, node);
  own.scores = lk_scale(g, lk_gemm(g, node->inputs[Q], false, own.keys, true), node->attrs.scale);
  int mask = lk_attention_mask(node);
  if (mask) add_mask(g, hide_future(g, node, node->inputs[mask]), &own);
  if (!mask) own.scores = hide_future(g, node, own.scores);
  own.weights = lk_softmax(g, own.scores, -1);
  return own;
}

static lk_value unless_blind(lk_graph *g, const stages *own, lk_value x) {
  return own->is_blind ? lk_where(g, own->is_blind, lk_number(g, x, 0), x) : x;
}

static lk_value dropped(lk_graph *g, const lk_node *node, lk_value x) {
  int key = lk_attention_random_key(node);
  if (!key) return x;
  lk_attrs attrs = {.rate = node->attrs.rate, .index = node->attrs.index, .step = node->attrs.step};
  return lk_emit(g, &lk_op_random_drop, &attrs, LK_INPUTS(x, node->inputs[key]));
}

static lk_value scores_gradient(lk_graph *g, const lk_node *node, const stages *own, lk_value dy) {
  lk_value dweights = dropped(g, node, lk_gemm(g, dy, false, own->values, true));
  return lk_emit(g, &lk_op_row_softmax_grad, NULL, LK_INPUTS(own->weights, dweights));
}

/* Then it expands to the plain op. */
static bool only_shares_heads(const lk_node *node) {
  return is_general(node) && !lk_attention_mask(node) && !lk_attention_random_key(node);
}

/* ---- attention(q, k, v) and general_attention(q, k, v, mask, key) ----
 * They give y, and the log-sum-exp of each query's scores. */

static void attention_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  if (only_shares_heads(node)) {
    stages own = with_repeated_heads(g, node);
    lk_emit_all(g, &lk_op_attention, &node->attrs, LK_INPUTS(node->inputs[Q], own.keys, own.values),
                out);
    return;
  }
  stages own = stages_of(g, node);
  lk_value y = lk_gemm(g, dropped(g, node, own.weights), false, own.values, false);
  out[0] = unless_blind(g, &own, y);
  /* Cross-entropy computes the same sum, whatever its labels. */
  lk_value rows = lk_flatten(g, own.scores, 3);
  lk_value labels = lk_expand(g, lk_scalar(g, LK_I64, 0), LK_SHAPE(lk_dim(g, rows, 0)));
  lk_value parts[2];
  lk_emit_all(g, &lk_op_cross_entropy, NULL, LK_INPUTS(rows, labels), parts);
  lk_shape shape = LK_SHAPE(lk_dim(g, y, 0), lk_dim(g, y, 1), lk_dim(g, y, 2), 1);
  lk_value totals = unless_blind(g, &own, lk_reshape(g, parts[1], shape));
  shape.rank = 3;
  out[1] = lk_reshape(g, totals, shape);
}

static void attention_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  const lk_value *in = node->inputs;
  lk_emit_all(g, &lk_op_attention_grad, &node->attrs,
              LK_INPUTS(in[Q], in[K], in[V], dy, node->outputs[0], node->outputs[1]), dx);
}

/* A mask's own gradient takes all the scores, so masks that are learned are better left unfused. */
static void general_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  enum { MASK = V + 1, KEY };
  const lk_value *in = node->inputs;
  lk_emit_all(
      g, &lk_op_general_attention_grad, &node->attrs,
      LK_INPUTS(in[Q], in[K], in[V], dy, node->outputs[0], node->outputs[1], in[MASK], in[KEY]),
      dx);
  if (!in[MASK] || lk_made_by(g, in[MASK], &lk_op_constant)) return;
  stages own = stages_of(g, node);
  dx[MASK] = scores_gradient(g, node, &own, unless_blind(g, &own, dy));
}

static int attention_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return axis < 2 ? axis : LK_MIXES_SAMPLES;
}

#define FORWARD_FIELDS                                                                             \
  .output_count = 2, .infer = attention_infer, .expand = attention_expand,                         \
  .multiply_adds = multiply_adds, .sample_axis = attention_sample_axis,                            \
  .input_layouts = {LK_HEADS, LK_HEADS, LK_HEADS}, .output_layout = LK_HEADS,                      \
  .low_inputs = LK_BIT(DY) - 1, .full_outputs = LK_BIT(1)

const lk_op_def lk_op_attention = {
    .name = "attention",
    .input_count = 3,
    .grad = attention_grad,
    FORWARD_FIELDS,
};

const lk_op_def lk_op_general_attention = {
    .name = "general_attention",
    .input_count = 5,
    .optional_inputs = LK_BIT(3) | LK_BIT(4),
    .grad = general_grad,
    .full_inputs = LK_BIT(3),
    FORWARD_FIELDS,
};

lk_value lk_attention(lk_graph *g, lk_value q, lk_value k, lk_value v, double scale, bool causal) {
  return lk_emit(g, &lk_op_attention, &(lk_attrs){.scale = (float)scale, .causal = causal},
                 LK_INPUTS(q, k, v));
}

/* ---- attention_grad(q, k, v, dy, y, log-sum-exp), and the general one with a mask and a key ----
 * They give dq, dk and dv. A kernel may use y and the log-sum-exp, or compute them again. */

static lk_status gradient_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(attention_infer(node, in, out));
  LK_TRY(lk_require_type(&in[DY], out->dtype, out->shape, "the output's gradient"));
  LK_TRY(lk_require_type(&in[Y], out->dtype, out->shape, "the output"));
  LK_TRY(lk_require_type(&in[TOTALS], out->dtype, out[1].shape, "the log-sum-exp"));
  for (int i = Q; i <= V; i++)
    out[i] = in[i];
  return LK_OK;
}

static void gradient_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  if (only_shares_heads(node)) {
    stages own = with_repeated_heads(g, node);
    lk_emit_all(g, &lk_op_attention_grad, &node->attrs,
                LK_INPUTS(in[Q], own.keys, own.values, in[DY], in[Y], in[TOTALS]), out);
  } else {
    stages own = stages_of(g, node);
    lk_value dy = unless_blind(g, &own, in[DY]);
    lk_value dscores = lk_scale(g, scores_gradient(g, node, &own, dy), node->attrs.scale);
    out[Q] = lk_gemm(g, dscores, false, own.keys, false);
    out[K] = lk_gemm(g, dscores, true, in[Q], false);
    out[V] = lk_gemm(g, dropped(g, node, own.weights), true, dy, false);
  }
  for (int i = K; i <= V; i++)
    out[i] = add_up_heads(g, out[i], lk_dim(g, in[i], 1));
}

#define GRADIENT_FIELDS                                                                            \
  .output_count = 3, .infer = gradient_infer, .expand = gradient_expand,                           \
  .multiply_adds = multiply_adds,                                                                  \
  .input_layouts = {LK_HEADS, LK_HEADS, LK_HEADS, LK_HEADS, LK_HEADS}, .output_layout = LK_HEADS,  \
  .low_inputs = LK_BIT(TOTALS) - 1

const lk_op_def lk_op_attention_grad = {
    .name = "attention_grad",
    .input_count = 6,
    .full_inputs = LK_BIT(TOTALS),
    GRADIENT_FIELDS,
};

const lk_op_def lk_op_general_attention_grad = {
    .name = "general_attention_grad",
    .input_count = 8,
    .optional_inputs = LK_BIT(6) | LK_BIT(7),
    .full_inputs = LK_BIT(TOTALS) | LK_BIT(6),
    GRADIENT_FIELDS,
};
