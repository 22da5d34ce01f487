/* Sums, means, maxima and products over attrs.axes. */
#include "ops/chain.h"
#include "ops/ops.h"
#include "ops/shared/scalar_formulas.h"

#include <stdlib.h>

unsigned lk_reduced_axes(const lk_attrs *attrs, int rank) {
  unsigned mask = attrs->axis_count ? 0 : LK_BIT(rank) - 1;
  for (int i = 0; i < attrs->axis_count; i++)
    mask |= LK_BIT(attrs->axes[i]);
  return mask;
}

static lk_shape reduced_shape(const lk_shape *shape, unsigned axes, bool keep_dim) {
  lk_shape out = {0};
  for (int axis = 0; axis < shape->rank; axis++) {
    bool reduced = axes & LK_BIT(axis);
    if (keep_dim || !reduced) out.dims[out.rank++] = reduced ? 1 : shape->dims[axis];
  }
  return out;
}

static lk_status reduce_infer(lk_node *node, const lk_type *in, lk_type *out) {
  bool is_max = node->op == &lk_op_max || node->attrs.largest;
  lk_dtype dtype = in->dtype;
  LK_REQUIRE(!node->attrs.mean || lk_is_float(dtype),
             "a mean needs floats: cast the %s input first", lk_dtype_name(dtype));
  LK_REQUIRE(is_max || dtype != LK_BOOL, "a sum needs numbers: cast the bool input first");
  LK_REQUIRE(!is_max || dtype != LK_U64, "a maximum takes no uint64: cast the input first");
  LK_TRY(lk_resolve_axes(&node->attrs, in->shape.rank));
  bool keep_dim = node->attrs.keep_dim || node->op != &lk_op_reduce;
  unsigned axes = lk_reduced_axes(&node->attrs, in->shape.rank);
  for (int axis = 0; is_max && axis < in->shape.rank; axis++)
    LK_REQUIRE(!(axes & LK_BIT(axis)) || in->shape.dims[axis] != 0,
               "axis %d of %s is empty, and so has no maximum", axis, LK_SHOW(in->shape));
  *out = (lk_type){dtype, reduced_shape(&in->shape, axes, keep_dim)};
  return LK_OK;
}

/* ---- sum: times attrs.scale, keeping the dims. attrs.mean marks a scale of 1 / count. ---- */

/* Where each element of the input goes. */
static lk_view spread_over(const lk_tensor *in, const lk_tensor *out) {
  lk_view dense = lk_dense_view(&out->type.shape, NULL);
  return lk_broadcast_view(&out->type.shape, &dense, &in->type.shape);
}

/* Integers wrap, and take no scale. */
static void sum_integers(const lk_tensor *in, const lk_tensor *out) {
  lk_view spread = spread_over(in, out);
  for (size_t i = 0; i < lk_size(in); i++) {
    size_t place = (size_t)lk_view_locate(&in->type.shape, &spread, i);
    uint64_t sum = (uint64_t)lk_get_integer(out, place) + (uint64_t)lk_get_integer(in, i);
    lk_store_integer(out->data, out->type.dtype, place, (int64_t)sum);
  }
}

static lk_status sum_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  if (!lk_is_float(in->type.dtype)) {
    sum_integers(in, out);
    return LK_OK;
  }
  double *sums = lk_calloc(lk_size(out), sizeof *sums);
  LK_ALLOCATED(sums);
  lk_view spread = spread_over(in, out);
  for (size_t i = 0; i < lk_size(in); i++)
    sums[lk_view_locate(&in->type.shape, &spread, i)] += lk_get(in, i);
  for (size_t i = 0; i < lk_size(out); i++)
    lk_set(out, i, sums[i] * node->attrs.scale);
  free(sums);
  return LK_OK;
}

static int sum_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  unsigned axes = lk_reduced_axes(&node->attrs, lk_rank_of(g, node->inputs[0]));
  return axes & LK_BIT(axis) ? LK_MIXES_SAMPLES : axis;
}

static void sum_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  dx[0] = lk_expand(g, lk_scale(g, dy, node->attrs.scale), lk_shape_of(g, node->inputs[0]));
}

const lk_op_def lk_op_sum = {
    .name = "sum",
    .input_count = 1,
    .output_count = 1,
    .infer = reduce_infer,
    .grad = sum_grad,
    .reference = sum_reference,
    .sample_axis = sum_sample_axis,
    .input_layouts = {LK_DENSE},
    .output_layout = LK_ANY_STRIDES,
    .full_outputs = LK_BIT(0),
};

/* ---- max: keeping the dims. NaN wins, and equal maxima share the gradient. ---- */

static lk_status max_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_view spread = spread_over(in, out);
  bool is_float = lk_is_float(in->type.dtype);
  /* The first pass gives each maximum some element to start from. */
  for (int pass = 0; pass < 2; pass++) {
    for (size_t i = 0; i < lk_size(in); i++) {
      size_t place = (size_t)lk_view_locate(&in->type.shape, &spread, i);
      if (is_float) {
        lk_set(out, place,
               pass ? lk_real_maximum(lk_get(out, place), lk_get(in, i)) : lk_get(in, i));
      } else if (!pass || lk_get_integer(in, i) > lk_get_integer(out, place)) {
        lk_store_integer(out->data, out->type.dtype, place, lk_get_integer(in, i));
      }
    }
  }
  return LK_OK;
}

static void max_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_value x = node->inputs[0];
  lk_value wins = lk_cast(g, lk_equal(g, x, node->outputs[0]), lk_dtype_of(g, x));
  lk_value count = lk_sum_axes(g, wins, lk_reduced_axes(&node->attrs, lk_rank_of(g, x)), 1);
  dx[0] = lk_mul(g, wins, lk_div(g, dy, count));
}

const lk_op_def lk_op_max = {
    .name = "max",
    .input_count = 1,
    .output_count = 1,
    .infer = reduce_infer,
    .grad = max_grad,
    .reference = max_reference,
    .sample_axis = sum_sample_axis,
    .input_layouts = {LK_DENSE},
    .output_layout = LK_ANY_STRIDES,
};

/* ---- product: keeping the dims, of floats. No step divides, so zeros have exact gradients. ----
 */

static lk_status product_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the input"));
  return reduce_infer(node, in, out);
}

/* The first axis of `over` that has more than one element, or -1. */
static int long_axis(const lk_graph *g, lk_value x, const lk_attrs *over) {
  unsigned axes = lk_reduced_axes(over, lk_rank_of(g, x));
  for (int axis = 0; axis < lk_rank_of(g, x); axis++)
    if (axes & LK_BIT(axis) && lk_dim(g, x, axis) > 1) return axis;
  return -1;
}

/* One level of the tree. `pairs` is front * back, and then the last element of an odd count. */
typedef struct level {
  int axis;
  lk_value front, back, pairs;
} level;

static level level_of(lk_graph *g, lk_value x, int axis) {
  int64_t count = lk_dim(g, x, axis);
  level out = {axis, lk_slice(g, x, axis, 0, count / 2, 1)};
  out.back = lk_slice(g, x, axis, count / 2, count / 2 * 2, 1);
  out.pairs = lk_mul(g, out.front, out.back);
  if (count % 2 == 0) return out;
  lk_value last = lk_slice(g, x, axis, count - 1, count, 1);
  out.pairs = lk_concat(g, LK_INPUTS(out.pairs, last), axis);
  return out;
}

lk_value lk_multiply_halves(lk_graph *g, lk_value x, const lk_attrs *over) {
  lk_shape shape = lk_shape_of(g, x);
  if (lk_elements(&shape) == 0)
    return lk_filled(g, lk_dtype_of(g, x),
                     reduced_shape(&shape, lk_reduced_axes(over, shape.rank), true), 1);
  for (int axis = 0; (axis = long_axis(g, x, over)) >= 0;)
    x = level_of(g, x, axis).pairs;
  return x;
}

static void product_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  out[0] = lk_multiply_halves(g, node->inputs[0], &node->attrs);
}

/* Goes up the tree, and down again. */
static void product_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  enum { MOST_LEVELS = 64 + LK_MAX_RANK };
  level levels[MOST_LEVELS];
  int depth = 0;
  lk_value x = node->inputs[0];
  if (lk_size_of(g, x) == 0) return;
  for (int axis = 0; (axis = long_axis(g, x, &node->attrs)) >= 0; x = levels[depth++].pairs)
    levels[depth] = level_of(g, x, axis);
  while (depth-- > 0) {
    const level *own = &levels[depth];
    int64_t half = lk_dim(g, own->front, own->axis);
    lk_value of_pairs = lk_slice(g, dy, own->axis, 0, half, 1);
    lk_value parts[3] = {lk_mul(g, of_pairs, own->back)};
    parts[1] = lk_mul(g, of_pairs, own->front);
    bool is_odd = lk_dim(g, dy, own->axis) > half;
    if (is_odd) parts[2] = lk_slice(g, dy, own->axis, half, half + 1, 1);
    dy = lk_concat(g, is_odd ? 3 : 2, parts, own->axis);
  }
  dx[0] = dy;
}

const lk_op_def lk_op_product = {
    .name = "product",
    .input_count = 1,
    .output_count = 1,
    .infer = product_infer,
    .grad = product_grad,
    .expand = product_expand,
    .sample_axis = sum_sample_axis,
    .input_layouts = {LK_DENSE},
    .output_layout = LK_ANY_STRIDES,
    .full_outputs = LK_BIT(0),
};

/* ---- reduce_chain: a chain of attrs.shape and attrs.dtype, and then a sum, max or product. ----
 * attrs.index is the formula that joins two elements: ADD, MAXIMUM or MUL. */

lk_formula lk_join_of(const lk_node *node) {
  if (node->op == &lk_op_reduce_chain) return (lk_formula)node->attrs.index;
  if (node->op == &lk_op_max) return LK_FORMULA_MAXIMUM;
  return node->op == &lk_op_product ? LK_FORMULA_MUL : LK_FORMULA_ADD;
}

static lk_status reduce_chain_infer(lk_node *node, const lk_type *in, lk_type *out) {
  lk_type terms;
  LK_TRY(lk_op_chain.infer(node, in, &terms));
  LK_TRY(lk_require_type(&terms, terms.dtype, node->attrs.shape, "the chain's result"));
  return product_infer(node, &terms, out);
}

static void reduce_chain_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value terms = lk_emit(g, &lk_op_chain, &node->attrs, node->input_count, node->inputs);
  const lk_op_def *op = node->attrs.index == LK_FORMULA_MUL ? &lk_op_product : &lk_op_sum;
  if (node->attrs.index == LK_FORMULA_MAXIMUM) op = &lk_op_max;
  out[0] = lk_emit_on_axes(g, op, (lk_attrs){.scale = node->attrs.scale}, terms,
                           node->attrs.axis_count, node->attrs.axes);
}

const lk_op_def lk_op_reduce_chain = {
    .name = "reduce_chain",
    .input_count = LK_VARIADIC,
    .output_count = 1,
    .infer = reduce_chain_infer,
    .expand = reduce_chain_expand,
    .input_layouts = {LK_ANY_STRIDES},
    .output_layout = LK_ANY_STRIDES,
};

/* A sum, or with attrs.largest a maximum. */
static lk_value emit_sum(lk_graph *g, lk_value x, unsigned axes, lk_attrs attrs) {
  for (int axis = 0; axis < lk_rank_of(g, x); axis++)
    if (axes & LK_BIT(axis)) attrs.axes[attrs.axis_count++] = axis;
  if (attrs.axis_count == 0) return lk_scale(g, x, attrs.scale);
  return lk_emit(g, attrs.largest ? &lk_op_max : &lk_op_sum, &attrs, LK_INPUTS(x));
}

lk_value lk_sum_axes(lk_graph *g, lk_value x, unsigned axes, double scale) {
  return emit_sum(g, x, axes, (lk_attrs){.scale = scale});
}

lk_value lk_sum_to(lk_graph *g, lk_value x, lk_shape shape) {
  int extra = lk_rank_of(g, x) - shape.rank;
  unsigned axes = 0;
  for (int axis = 0; axis < lk_rank_of(g, x); axis++)
    if (lk_dim(g, x, axis) != (axis < extra ? 1 : shape.dims[axis - extra])) axes |= LK_BIT(axis);
  return lk_reshape(g, lk_sum_axes(g, x, axes, 1), shape);
}

/* ---- reduce: with attrs.mean or attrs.largest, and attrs.keep_dim ---- */

static void reduce_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_shape shape = lk_shape_of(g, node->inputs[0]);
  unsigned axes = lk_reduced_axes(&node->attrs, shape.rank);
  double count = 1;
  for (int axis = 0; node->attrs.mean && axis < shape.rank; axis++)
    if (axes & LK_BIT(axis)) count *= (double)shape.dims[axis];
  lk_value x = node->inputs[0];
  lk_dtype dtype = lk_dtype_of(g, x);
  if (lk_is_half(dtype)) x = lk_cast(g, x, LK_F32);
  lk_attrs attrs = {.scale = 1 / count, .mean = node->attrs.mean, .largest = node->attrs.largest};
  lk_value reduced = lk_cast(g, emit_sum(g, x, axes, attrs), dtype);
  /* A kernel may give zeros for an empty sum, whatever its scale. */
  if (count == 0) reduced = lk_scale(g, reduced, NAN);
  out[0] = lk_reshape(g, reduced, reduced_shape(&shape, axes, node->attrs.keep_dim));
}

const lk_op_def lk_op_reduce = {
    .name = "reduce",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_SUGAR,
    .infer = reduce_infer,
    .expand = reduce_expand,
};

lk_value lk_reduce_sum(lk_graph *g, lk_value x, int count, const int *axes, bool keep_dim) {
  return lk_emit_on_axes(g, &lk_op_reduce, (lk_attrs){.keep_dim = keep_dim}, x, count, axes);
}

lk_value lk_reduce_mean(lk_graph *g, lk_value x, int count, const int *axes, bool keep_dim) {
  return lk_emit_on_axes(g, &lk_op_reduce, (lk_attrs){.keep_dim = keep_dim, .mean = true}, x, count,
                         axes);
}

lk_value lk_reduce_max(lk_graph *g, lk_value x, int count, const int *axes, bool keep_dim) {
  return lk_emit_on_axes(g, &lk_op_reduce, (lk_attrs){.keep_dim = keep_dim, .largest = true}, x,
                         count, axes);
}
