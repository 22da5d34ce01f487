/* dropout(softmax(q * k^T, masked)) * v, with scalar factors anywhere before the softmax, and keys
 * and values whose heads may be repeated. The operands have one batch axis or two. */
#include "executor/passes/patterns.h"

#include "ops/attention.h"

#include <math.h>

enum { MOST_MASKS = 4 };

/* A score that is replaced by this or less has a weight of 0, unless its whole row is. */
static const double highest_fill = -1e4;

/* Floats that are added to the scores, or bools that choose between them and `fill`. */
typedef struct mask {
  lk_value value;
  double factor; /* Of the masked scores, on their way to the softmax. */
  double fill;
  bool shown; /* The bool that keeps a score. */
} mask;

typedef struct match {
  const lk_node *product;
  double scale;
  int mask_count;
  mask masks[MOST_MASKS];
} match;

/* ---- From the weights back to the product ---- */

static const lk_node *private_softmax(const lk_graph *g, lk_value weights) {
  const lk_node *guard = lk_private_producer(g, weights, &lk_op_where);
  if (!guard) return lk_private_producer(g, weights, &lk_op_row_softmax);
  enum { READS_BY_GUARD = 3 };
  bool is_private = lk_private_producer(g, guard->inputs[0], NULL) &&
                    lk_info(g, guard->inputs[2])->readers == READS_BY_GUARD;
  return is_private ? lk_guarded_softmax(g, guard) : NULL;
}

/* The scores, if `node` masks them and they are its operand `side` of two. */
static lk_value before_mask(const lk_graph *g, const lk_node *node, int side, mask *out) {
  if (node->op == &lk_op_add) {
    out->value = node->inputs[1 - side];
    return node->inputs[side];
  }
  if (node->op != &lk_op_where || !lk_is_scalar_constant(g, node->inputs[2 - side], &out->fill))
    return LK_NO_VALUE;
  out->value = node->inputs[0];
  out->shown = side == 0;
  return out->fill * out->factor <= highest_fill ? node->inputs[1 + side] : LK_NO_VALUE;
}

/* Leaves `found` as it is if there is none. */
// NOLINTNEXTLINE(misc-no-recursion): to MOST_MASKS at most.
static bool find_product(const lk_graph *g, lk_value scores, match *found) {
  match own = *found;
  own.product = lk_private_producer(g, lk_without_factors(g, scores, &own.scale), NULL);
  if (!own.product || !(own.scale > 0)) return false;
  const lk_node *node = own.product;
  bool is_found = node->op == &lk_op_gemm;
  if (!is_found && own.mask_count++ == MOST_MASKS) return false;
  for (int side = 0; !is_found && side < 2; side++) {
    mask *next = &own.masks[own.mask_count - 1];
    *next = (mask){.factor = own.scale};
    lk_value inner = before_mask(g, node, side, next);
    is_found = inner && lk_same_shape(g, inner, scores) && find_product(g, inner, &own);
  }
  if (is_found) *found = own;
  return is_found;
}

/* The right operand may have one head for all. */
static bool multiplies_heads(const lk_graph *g, const lk_node *gemm) {
  lk_value a = gemm->inputs[0];
  lk_value b = gemm->inputs[1];
  int rank = lk_rank_of(g, a);
  if (gemm->attrs.transpose_a || gemm->attrs.transpose_b || gemm->inputs[2] || gemm->inputs[3] ||
      lk_dim(g, a, 0) != lk_dim(g, b, 0))
    return false;
  return rank == 3 || (rank == 4 && (lk_dim(g, b, 1) == lk_dim(g, a, 1) || lk_dim(g, b, 1) == 1));
}

/* ---- Masks ---- */

static bool chooses(const lk_graph *g, const mask *own) {
  return lk_dtype_of(g, own->value) == LK_BOOL;
}

/* Whether it is constant matrices, each of which leaves the scores on and below the diagonal as
 * they are, and makes the others `hidden` or less. */
static bool is_causal(const lk_graph *g, const mask *own, lk_value scores, double hidden) {
  lk_tensor constant = lk_constant_of(g, own->value);
  size_t rows = (size_t)lk_dim(g, scores, -2);
  size_t columns = (size_t)lk_dim(g, scores, -1);
  if (!constant.data || lk_dim(g, own->value, -1) != (int64_t)columns || lk_size(&constant) == 0 ||
      lk_dim(g, own->value, -2) != (int64_t)rows)
    return false;
  bool is_choice = chooses(g, own);
  for (size_t row = 0; row < lk_size(&constant) / columns; row++) {
    for (size_t column = 0; column < columns; column++) {
      double value = lk_get(&constant, row * columns + column);
      if (is_choice) value = (value != 0) == own->shown ? 0 : own->fill;
      if (column <= row % rows ? value != 0 : !(value * own->factor <= hidden)) return false;
    }
  }
  return true;
}

/* Under other masks a row may show nothing, and then only -inf still hides the future. */
static bool take_out_causal_masks(const lk_graph *g, match *found) {
  double hidden = found->mask_count == 1 ? highest_fill : -INFINITY;
  int count = found->mask_count;
  found->mask_count = 0;
  for (int i = 0; i < count; i++)
    if (!is_causal(g, &found->masks[i], found->product->outputs[0], hidden))
      found->masks[found->mask_count++] = found->masks[i];
  return found->mask_count < count;
}

static bool is_learned(lk_graph *g, lk_value value) {
  int last = lk_info(g, value)->producer->place;
  bool *is_source = lk_graph_alloc(g, (size_t)last + 1, sizeof *is_source);
  if (!is_source) return true;
  is_source[last] = true;
  for (int place = last; place >= 0; place--) {
    const lk_node *node = g->nodes[place];
    if (!is_source[place] || !lk_is_float(lk_dtype_of(g, node->outputs[0]))) continue;
    if (node->op == &lk_op_weight && g->weights[node->attrs.index].trainable) return true;
    for (int k = 0; k < node->input_count; k++)
      if (node->inputs[k]) is_source[lk_info(g, node->inputs[k])->producer->place] = true;
  }
  return false;
}

static bool has_finite_fill(const lk_graph *g, const mask *own) {
  return chooses(g, own) && isfinite(own->fill);
}

static bool can_fuse_masks(lk_graph *g, const match *found, bool is_also_causal) {
  for (const mask *own = found->masks; own < found->masks + found->mask_count; own++) {
    if (has_finite_fill(g, own) && (found->mask_count > 1 || is_also_causal)) return false;
    if (g->training && is_learned(g, own->value)) return false;
  }
  return true;
}

/* With one batch axis in `like`, each matrix is a sample of one head. */
static lk_value with_four_axes(lk_graph *g, lk_value x, lk_value like) {
  int rank = lk_rank_of(g, like);
  if (lk_rank_of(g, x) == 4) return x;
  return lk_reshape(g, x,
                    LK_SHAPE(lk_dim(g, x, -rank), rank == 4 ? lk_dim(g, x, -3) : 1,
                             lk_dim(g, x, -2), lk_dim(g, x, -1)));
}

static lk_value sum_of_masks(lk_graph *g, const match *found) {
  lk_value scores = found->product->outputs[0];
  lk_value sum = LK_NO_VALUE;
  for (const mask *own = found->masks; own < found->masks + found->mask_count; own++) {
    lk_value term = own->value;
    if (chooses(g, own)) {
      lk_value zero = lk_number(g, scores, 0);
      lk_value fill = lk_number(g, scores, own->fill);
      term = own->shown ? lk_where(g, term, zero, fill) : lk_where(g, term, fill, zero);
    }
    if (own->factor != 1) term = lk_scale(g, term, own->factor);
    sum = sum ? lk_add(g, sum, term) : term;
  }
  if (!sum) return LK_NO_VALUE;
  int64_t keys = lk_dim(g, scores, -1);
  if (lk_dim(g, sum, -1) != keys) sum = lk_expand(g, sum, LK_SHAPE(keys));
  return with_four_axes(g, sum, scores);
}

/* A row that is all fill has even weights whatever its scores, as it does for a query of zeros. */
static lk_value without_filled_rows(lk_graph *g, lk_value q, lk_value sum) {
  lk_value zero = lk_number(g, q, 0);
  lk_value is_filled = lk_less(g, lk_reduce_max(g, sum, 1, (int[]){-1}, true), zero);
  return lk_where(g, is_filled, zero, q);
}

/* ---- Keys and values ---- */

static bool swaps_last_axes(const lk_node *transpose) {
  int rank = transpose->attrs.axis_count;
  for (int axis = 0; axis < rank - 2; axis++)
    if (transpose->attrs.axes[axis] != axis) return false;
  return rank >= 2 && transpose->attrs.axes[rank - 1] == rank - 2;
}

static lk_value before_reshapes(const lk_graph *g, lk_value x) {
  for (const lk_node *node; (node = lk_made_by(g, x, &lk_op_reshape));)
    x = node->inputs[0];
  return x;
}

/* PyTorch merges the batch axes around the transposition, which would take a copy. */
static lk_value untransposed(lk_graph *g, lk_value x) {
  lk_value inner = before_reshapes(g, x);
  const lk_node *transpose = lk_made_by(g, inner, &lk_op_transpose);
  if (!transpose || !swaps_last_axes(transpose) || lk_dim(g, inner, -1) != lk_dim(g, x, -1) ||
      lk_dim(g, inner, -2) != lk_dim(g, x, -2))
    return lk_move_axis(g, x, -2, -1);
  lk_shape shape = lk_shape_of(g, x);
  shape.dims[shape.rank - 2] = lk_dim(g, x, -1);
  shape.dims[shape.rank - 1] = lk_dim(g, x, -2);
  return lk_reshape(g, before_reshapes(g, transpose->inputs[0]), shape);
}

/* Undoes lk_repeat_heads(), or the broadcast of a single head. */
static lk_value unrepeated(lk_graph *g, lk_value x) {
  lk_value repeated = before_reshapes(g, x);
  const lk_node *expand = lk_made_by(g, repeated, &lk_op_expand);
  if (!expand || lk_size_of(g, x) == 0) return x;
  lk_value source = expand->inputs[0];
  int64_t repeats = lk_dim(g, repeated, -3);
  lk_shape shape = lk_shape_of(g, x);
  bool repeats_heads = lk_dim(g, source, -3) == 1 && shape.dims[1] % repeats == 0 &&
                       lk_size_of(g, source) * (size_t)repeats == lk_size_of(g, x) &&
                       lk_dim(g, source, -2) == shape.dims[2] &&
                       lk_dim(g, source, -1) == shape.dims[3];
  shape.dims[1] /= repeats;
  return repeats_heads ? lk_reshape(g, source, shape) : x;
}

/* Leaves both with the same heads, and as few as can be. */
static void share_heads(lk_graph *g, lk_value *k, lk_value *v) {
  lk_value few_keys = unrepeated(g, *k);
  lk_value few_values = unrepeated(g, *v);
  if (lk_dim(g, few_keys, 1) == lk_dim(g, few_values, 1)) {
    *k = few_keys;
    *v = few_values;
    return;
  }
  int64_t heads = LK_MAX(lk_dim(g, *k, 1), lk_dim(g, *v, 1));
  *k = lk_repeat_heads(g, *k, heads);
  *v = lk_repeat_heads(g, *v, heads);
}

/* ---- The whole ---- */

static lk_value raise_mix(lk_graph *g, const lk_node *mix) {
  if (mix->op != &lk_op_gemm || !multiplies_heads(g, mix)) return LK_NO_VALUE;
  const lk_node *drop = lk_private_producer(g, mix->inputs[0], &lk_op_random_drop);
  const lk_node *softmax = private_softmax(g, drop ? drop->inputs[0] : mix->inputs[0]);
  match found = {.scale = 1};
  if (!softmax || (drop && drop->attrs.draws) || !find_product(g, softmax->inputs[0], &found) ||
      !multiplies_heads(g, found.product))
    return LK_NO_VALUE;
  lk_value q = lk_without_factors(g, found.product->inputs[0], &found.scale);
  lk_value k = lk_without_factors(g, found.product->inputs[1], &found.scale);
  lk_attrs attrs = drop ? drop->attrs : (lk_attrs){0};
  attrs.scale = (float)found.scale;
  attrs.causal = take_out_causal_masks(g, &found);
  /* Masks are read as fp32 has them. */
  if (!isnormal((float)found.scale) || found.scale < 0 ||
      !can_fuse_masks(g, &found, attrs.causal) || (found.mask_count && lk_dtype_of(g, q) != LK_F32))
    return LK_NO_VALUE;

  lk_value scores = softmax->inputs[0];
  lk_value sum = sum_of_masks(g, &found);
  q = with_four_axes(g, q, scores);
  if (sum && has_finite_fill(g, found.masks)) q = without_filled_rows(g, q, sum);
  k = with_four_axes(g, untransposed(g, k), scores);
  lk_value v = with_four_axes(g, mix->inputs[1], scores);
  share_heads(g, &k, &v);
  bool is_plain = !sum && !drop && lk_dim(g, k, 1) == lk_dim(g, q, 1);
  lk_value y = lk_emit(g, is_plain ? &lk_op_attention : &lk_op_general_attention, &attrs,
                       LK_INPUTS(q, k, v, sum, drop ? drop->inputs[1] : LK_NO_VALUE));
  if (lk_rank_of(g, scores) == 4) return y;
  return lk_reshape(g, y, LK_SHAPE(lk_dim(g, y, 0), lk_dim(g, y, 2), lk_dim(g, y, 3)));
}

lk_status lk_raise_attention(lk_graph **graph) {
  for (int i = 0; i < (*graph)->node_count; i++)
    if ((*graph)->nodes[i]->op == &lk_op_row_softmax) return lk_rewrite_by(graph, raise_mix);
  return LK_OK;
}
