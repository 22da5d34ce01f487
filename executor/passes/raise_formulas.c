/* The functions that exporters spell out in pointwise ops and means. */
#include "executor/passes/patterns.h"

#include <math.h>
#include <string.h>

static bool is_number(const lk_graph *g, lk_value value, double number) {
  double found = 0;
  return lk_is_scalar_constant(g, value, &found) && found == number;
}

/* The other operand of a sum with a constant, or LK_NO_VALUE. */
static lk_value without_offset(const lk_graph *g, lk_value value, double *offset) {
  const lk_node *add = lk_private_producer(g, value, &lk_op_add);
  for (int side = 0; add && side < 2; side++)
    if (lk_is_scalar_constant(g, add->inputs[side], offset) &&
        lk_same_shape(g, add->inputs[1 - side], value))
      return add->inputs[1 - side];
  return LK_NO_VALUE;
}

/* ---- c / sqrt(mean(c * c) + epsilon), where c is x or x - mean(x) ---- */

/* What `value` is the mean of along one axis, or LK_NO_VALUE. */
static lk_value averaged(const lk_graph *g, lk_value value, int *axis) {
  const lk_node *sum = lk_made_by(g, value, &lk_op_sum);
  if (!sum || !sum->attrs.mean || sum->attrs.axis_count != 1) return LK_NO_VALUE;
  *axis = sum->attrs.axes[0];
  return sum->inputs[0];
}

static lk_value before_centring(const lk_graph *g, lk_value value, int axis) {
  const lk_node *sub = lk_made_by(g, value, &lk_op_sub);
  int along = 0;
  bool centres = sub && averaged(g, sub->inputs[1], &along) == sub->inputs[0] && along == axis;
  return centres ? sub->inputs[0] : LK_NO_VALUE;
}

/* The v of a factor 1 / sqrt(v), or of a divisor sqrt(v). */
static lk_value under_root(const lk_graph *g, lk_value value, bool is_factor) {
  const lk_node *node = lk_private_producer(g, value, NULL);
  if (!node || !node->input_count || !lk_same_shape(g, value, node->inputs[node->op == &lk_op_div]))
    return LK_NO_VALUE;
  if (node->op == &lk_op_pow && is_number(g, node->inputs[1], is_factor ? -0.5 : 0.5))
    return node->inputs[0];
  if (is_factor) {
    if (node->op != &lk_op_div || !is_number(g, node->inputs[0], 1)) return LK_NO_VALUE;
    node = lk_private_producer(g, node->inputs[1], NULL);
  }
  return node && node->op == &lk_op_sqrt ? node->inputs[0] : LK_NO_VALUE;
}

lk_value lk_ones(lk_graph *g, int64_t count) {
  float *ones = lk_graph_alloc(g, (size_t)count, sizeof *ones);
  for (int64_t i = 0; ones && i < count; i++)
    ones[i] = 1;
  return lk_graph_add_constant(g, &(lk_type){LK_F32, LK_SHAPE(count)}, ones);
}

static lk_value raise_normalizing(lk_graph *g, lk_value x, lk_value radicand) {
  lk_attrs attrs = {0};
  int axis = 0;
  lk_value squares = averaged(g, without_offset(g, radicand, &attrs.epsilon), &axis);
  const lk_node *square = lk_private_producer(g, squares, &lk_op_mul);
  if (!square || square->inputs[0] != square->inputs[1] || !(attrs.epsilon >= 0))
    return LK_NO_VALUE;
  /* The difference from the mean may be written twice. */
  lk_value uncentred = before_centring(g, x, axis);
  if (square->inputs[0] != x &&
      (!uncentred || before_centring(g, square->inputs[0], axis) != uncentred))
    return LK_NO_VALUE;
  attrs.uncentred = !uncentred;
  lk_value rows = lk_move_axis(g, uncentred ? uncentred : x, axis, -1);
  lk_value scale = lk_ones(g, lk_dim(g, rows, -1));
  return lk_move_axis(g, lk_emit(g, &lk_op_layer_norm, &attrs, LK_INPUTS(rows, scale)), -1, axis);
}

/* Makes `vector` the scale or the bias of a norm that has none. */
static lk_value raise_affine(lk_graph *g, lk_value normalized, lk_value vector, bool scales) {
  const lk_node *norm = lk_private_producer(g, normalized, &lk_op_layer_norm);
  lk_shape row = LK_SHAPE(lk_dim(g, normalized, -1));
  if (!norm || norm->inputs[2] || (scales && !lk_is_filled_with(g, norm->inputs[1], 1)) ||
      !lk_shape_equal(&lk_info(g, vector)->type.shape, &row))
    return LK_NO_VALUE;
  lk_value inputs[] = {norm->inputs[0], norm->inputs[1], LK_NO_VALUE};
  inputs[scales ? 1 : 2] = vector;
  return lk_emit_like(g, norm, inputs);
}

lk_value lk_raise_row_norm(lk_graph *g, const lk_node *node) {
  const lk_value *in = node->inputs;
  if (lk_dtype_of(g, in[0]) != LK_F32) return LK_NO_VALUE;
  if (node->op == &lk_op_div) return raise_normalizing(g, in[0], under_root(g, in[1], false));
  bool multiplies = node->op == &lk_op_mul;
  lk_value raised = LK_NO_VALUE;
  for (int side = 0; side < 2 && !raised; side++) {
    raised = raise_affine(g, in[side], in[1 - side], multiplies);
    if (!raised && multiplies)
      raised = raise_normalizing(g, in[side], under_root(g, in[1 - side], true));
  }
  return raised;
}

/* ---- x / 2 * (1 + erf(p(x))) or the same with tanh, in any order of the factors ---- */

enum { TERMS = 4, MOST_LEVELS = 6 };

/* The coefficients of `value` as a cubic in x, if it is one. */
// NOLINTNEXTLINE(misc-no-recursion): to MOST_LEVELS at most.
static bool as_cubic(const lk_graph *g, lk_value value, lk_value x, int level, double *out) {
  memset(out, 0, TERMS * sizeof *out);
  out[1] = value == x;
  if (value == x || lk_is_scalar_constant(g, value, &out[0])) return true;
  const lk_node *node = lk_private_producer(g, value, NULL);
  bool multiplies = node && (node->op == &lk_op_mul || node->op == &lk_op_div);
  double a[TERMS];
  double b[TERMS];
  if (!node || (!multiplies && node->op != &lk_op_add) || level == MOST_LEVELS ||
      !as_cubic(g, node->inputs[0], x, level + 1, a) ||
      !as_cubic(g, node->inputs[1], x, level + 1, b))
    return false;
  if (node->op == &lk_op_div) {
    if (!lk_is_scalar_constant(g, node->inputs[1], &b[0])) return false;
    b[0] = 1 / b[0];
  }
  for (int i = 0; !multiplies && i < TERMS; i++)
    out[i] = a[i] + b[i];
  for (int i = 0; multiplies && i < TERMS * TERMS; i++) {
    double product = a[i / TERMS] * b[i % TERMS];
    int degree = i / TERMS + i % TERMS;
    if (degree >= TERMS && product != 0) return false;
    if (degree < TERMS) out[degree] += product;
  }
  return true;
}

/* The constants must be right to about the precision of a float. */
static bool is_cubic(const lk_graph *g, lk_value value, lk_value x, double linear, double cubed) {
  const double wanted[TERMS] = {0, linear, 0, cubed};
  double found[TERMS];
  bool matches = as_cubic(g, value, x, 0, found) && lk_same_shape(g, value, x);
  for (int i = 0; matches && i < TERMS; i++)
    matches = fabs(found[i] - wanted[i]) <= 3e-7 * wanted[i];
  return matches;
}

static lk_value raise_gated(lk_graph *g, lk_value x, lk_value gate) {
  static const double slope = M_2_SQRTPI * M_SQRT1_2;
  double offset = 0;
  const lk_node *curve = lk_private_producer(g, without_offset(g, gate, &offset), NULL);
  if (!curve || offset != 1) return LK_NO_VALUE;
  if (curve->op == &lk_op_erf && is_cubic(g, curve->inputs[0], x, M_SQRT1_2, 0))
    return lk_gelu(g, x);
  if (curve->op == &lk_op_tanh && is_cubic(g, curve->inputs[0], x, slope, slope * 0.044715))
    return lk_gelu_tanh(g, x);
  return LK_NO_VALUE;
}

lk_value lk_raise_gelu(lk_graph *g, const lk_node *node) {
  double scale = 1;
  const lk_node *product = node;
  for (int side = 0; side < 2 && product == node; side++) {
    lk_value other = node->inputs[1 - side];
    if (lk_rank_of(g, node->inputs[side]) <= lk_rank_of(g, other) &&
        lk_is_scalar_constant(g, node->inputs[side], &scale))
      product = lk_private_producer(g, other, &lk_op_mul);
  }
  if (!product) return LK_NO_VALUE;
  lk_value a = lk_without_factors(g, product->inputs[0], &scale);
  lk_value b = lk_without_factors(g, product->inputs[1], &scale);
  if (scale != 0.5) return LK_NO_VALUE;
  lk_value raised = raise_gated(g, a, b);
  return raised ? raised : raise_gated(g, b, a);
}

/* ---- x * sigmoid(x) ---- */

lk_value lk_raise_silu(lk_graph *g, const lk_node *node) {
  for (int side = 0; side < 2; side++) {
    const lk_node *gate = lk_private_producer(g, node->inputs[side], &lk_op_sigmoid);
    if (gate && gate->inputs[0] == node->inputs[1 - side])
      return lk_emit(g, &lk_op_silu, NULL, LK_INPUTS(gate->inputs[0]));
  }
  return LK_NO_VALUE;
}

/* ---- where(isnan(p), 0, p), where p = softmax(scores + mask) ----
 * PyTorch gives zeros for a row that is wholly masked. Taken literally, its gradient would be NaN,
 * so such rows are found first and never reach the softmax. */

static bool tests_for_nan(const lk_graph *g, lk_value test, lk_value x) {
  const lk_node *negation = lk_made_by(g, test, &lk_op_equal);
  const lk_node *same = negation ? lk_made_by(g, negation->inputs[0], &lk_op_equal) : NULL;
  return same && is_number(g, negation->inputs[1], 0) && same->inputs[0] == x &&
         same->inputs[1] == x;
}

static bool is_product(const lk_graph *g, lk_value value) {
  double scale = 1;
  return lk_made_by(g, lk_without_factors(g, value, &scale), &lk_op_gemm) != NULL;
}

static bool shows_some_of_each_row(const lk_graph *g, lk_value mask) {
  lk_tensor constant = lk_constant_of(g, mask);
  size_t width = (size_t)lk_dim(g, mask, -1);
  bool shows = constant.data != NULL;
  for (size_t first = 0; shows && first < lk_size(&constant); first += width) {
    shows = false;
    for (size_t i = first; !shows && i < first + width; i++)
      shows = lk_get(&constant, i) > -INFINITY;
  }
  return shows;
}

const lk_node *lk_guarded_softmax(const lk_graph *g, const lk_node *node) {
  const lk_node *softmax = lk_made_by(g, node->inputs[2], &lk_op_row_softmax);
  if (!softmax || !tests_for_nan(g, node->inputs[0], node->inputs[2]) ||
      !is_number(g, node->inputs[1], 0) || lk_size_of(g, node->inputs[2]) == 0 ||
      lk_rank_of(g, node->inputs[1]) > lk_rank_of(g, node->inputs[2]))
    return NULL;
  return softmax;
}

lk_value lk_raise_guarded_softmax(lk_graph *g, const lk_node *node) {
  const lk_node *softmax = lk_guarded_softmax(g, node);
  if (!softmax) return LK_NO_VALUE;
  /* A mask is smaller than the scores, and so is the cheaper to search. */
  lk_value mask = softmax->inputs[0];
  const lk_node *add = lk_made_by(g, mask, &lk_op_add);
  bool is_apart = add && is_product(g, add->inputs[0]) && lk_rank_of(g, add->inputs[1]) > 0;
  if (is_apart) mask = add->inputs[1];
  if (is_product(g, softmax->inputs[0]) || shows_some_of_each_row(g, mask))
    return lk_emit_like(g, softmax, softmax->inputs);

  lk_value zero = lk_number(g, mask, 0);
  lk_value largest = lk_reduce_max(g, mask, 1, (int[]){-1}, true);
  lk_value is_hidden = lk_equal(g, largest, lk_number(g, mask, -INFINITY));
  lk_value scores = lk_where(g, is_hidden, zero, mask);
  if (is_apart) scores = lk_add(g, add->inputs[0], scores);
  return lk_where(g, is_hidden, zero, lk_emit_like(g, softmax, &scores));
}
