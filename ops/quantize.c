/* Symmetric quantization, simulated in floats, and int8 concat. attrs.index holds the bits. */
#include "ops/quantize.h"

#include "ops/ops.h"

#include <math.h>

enum { FEWEST_BITS = 2, MOST_BITS = 16 };

static lk_status check_quantized(const lk_node *node, const lk_type *x) {
  LK_REQUIRE(node->attrs.index >= FEWEST_BITS && node->attrs.index <= MOST_BITS,
             "the bits must be from %d to %d, not %d", FEWEST_BITS, MOST_BITS, node->attrs.index);
  return lk_require_float(x, "the input");
}

static lk_value round_within(lk_graph *g, lk_value x, lk_value limit, int bits) {
  lk_value levels = lk_number(g, x, lk_quantized_levels(bits));
  return lk_emit(g, &lk_op_round_to_levels, NULL, LK_INPUTS(x, limit, levels));
}

/* ---- quantize_weight(w): with a limit per slice along attrs.axis, or LK_WHOLE_TENSOR ---- */

static lk_status weight_infer(lk_node *node, const lk_type *in, lk_type *out) {
  int axis = node->attrs.axis;
  LK_TRY(check_quantized(node, in));
  LK_REQUIRE(axis >= LK_WHOLE_TENSOR && axis < LK_MIN(in->shape.rank, 2),
             "the channels must be axis 0 or 1 of %s, not axis %d", LK_SHOW(in->shape), axis);
  *out = in[0];
  return LK_OK;
}

static void weight_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value weight = node->inputs[0];
  int axes[LK_MAX_RANK];
  int count = 0;
  for (int axis = 0; axis < lk_rank_of(g, weight); axis++)
    if (axis != node->attrs.axis) axes[count++] = axis;
  lk_value limits = lk_abs(g, weight);
  if (count && lk_size_of(g, weight)) limits = lk_reduce_max(g, limits, count, axes, true);
  out[0] = round_within(g, weight, limits, node->attrs.index);
}

const lk_op_def lk_op_quantize_weight = {
    .name = "quantize_weight",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_SUGAR,
    .infer = weight_infer,
    .expand = weight_expand,
};

lk_value lk_quantize_weight(lk_graph *g, lk_value weight, int axis, int bits) {
  return lk_emit(g, &lk_op_quantize_weight, &(lk_attrs){.axis = axis, .index = bits},
                 LK_INPUTS(weight));
}

/* ---- quantize_activation(x, range) ---- */

lk_status lk_range_limit(const lk_tensor *range, float *out) {
  *out = (float)(lk_get(range, LK_RANGE_SUM) / lk_get(range, LK_RANGE_STEPS));
  LK_REQUIRE(isfinite(*out) && *out >= 0, "its limit is %g, but must be finite and not negative",
             (double)*out);
  return LK_OK;
}

static lk_status activation_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(check_quantized(node, in));
  *out = in[0];
  return lk_require_type(&in[1], in->dtype, LK_SHAPE(LK_RANGE_SIZE),
                         "the range, which is one for all channels,");
}

static lk_value range_entry(lk_graph *g, lk_value range, int entry) {
  return lk_reshape(g, lk_slice(g, range, 0, entry, entry + 1, 1), (lk_shape){0});
}

static lk_status check_range(const lk_graph *g, lk_value range) {
  const lk_node *stored = lk_made_by(g, range, &lk_op_weight);
  LK_REQUIRE(!stored || !g->weights[stored->attrs.index].trainable,
             "the range '%s' must be a buffer, not a parameter", stored->name);
  lk_tensor constant = lk_constant_of(g, range);
  float limit = 0;
  return constant.data ? lk_range_limit(&constant, &limit) : LK_OK;
}

/* A step uses the limit that the steps before it left. So it needs no collective here, and does not
 * depend on how its batch is cut. Until a step has measured one, training passes x as it is. */
static void activation_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value x = node->inputs[0];
  lk_value range = node->inputs[1];
  lk_graph_fail(g, lk_node_context(check_range(g, range), node));
  lk_value steps = range_entry(g, range, LK_RANGE_STEPS);
  lk_value limit = lk_div(g, range_entry(g, range, LK_RANGE_SUM), steps);
  out[0] = round_within(g, x, limit, node->attrs.index);

  const lk_node *stored = lk_made_by(g, range, &lk_op_weight);
  if (!g->training || !stored) return;
  lk_graph_add_result(g,
                      (lk_result){.value = x, .role = LK_MEASURED, .weight = stored->attrs.index});
  out[0] = lk_where(g, lk_less(g, lk_number(g, steps, 1), steps), out[0], x);
}

const lk_op_def lk_op_quantize_activation = {
    .name = "quantize_activation",
    .input_count = 2,
    .output_count = 1,
    .traits = LK_SUGAR,
    .infer = activation_infer,
    .expand = activation_expand,
};

lk_value lk_quantize_activation(lk_graph *g, lk_value x, lk_value range, int bits) {
  return lk_emit(g, &lk_op_quantize_activation, &(lk_attrs){.index = bits}, LK_INPUTS(x, range));
}

lk_value lk_moving_range(lk_graph *g, const char *name) {
  static const float unmeasured[LK_RANGE_SIZE] = {[LK_RANGE_SUM] = 1, [LK_RANGE_STEPS] = 1};
  return lk_buffer(g, name, LK_SHAPE(LK_RANGE_SIZE), (lk_init){.data = unmeasured});
}

lk_value lk_fixed_range(lk_graph *g, float limit) {
  float range[LK_RANGE_SIZE] = {[LK_RANGE_SUM] = limit, [LK_RANGE_STEPS] = 1};
  return lk_constant(g, LK_F32, LK_SHAPE(LK_RANGE_SIZE), range);
}

/* ---- int8 concat, which is saved as the standard ops that it is made of ---- */

static lk_status check_bytes(const lk_graph *g, int count, const lk_value *parts,
                             const float *scales, float scale) {
  LK_REQUIRE(count > 0 && parts && scales, "it needs parts, and a scale for each");
  LK_REQUIRE(isfinite(scale) && scale >= 0, "the output's scale is %g", (double)scale);
  for (int i = 0; i < count; i++) {
    lk_dtype dtype = lk_dtype_of(g, parts[i]);
    LK_REQUIRE((dtype == LK_I8 || dtype == LK_U8) && dtype == lk_dtype_of(g, parts[0]),
               "the parts must be all int8 or all uint8, but part %d is %s", i,
               lk_dtype_name(dtype));
    LK_REQUIRE(isfinite(scales[i]) && scales[i] > 0, "part %d needs a finite scale above 0, not %g",
               i, (double)scales[i]);
  }
  return LK_OK;
}

static lk_value rescale(lk_graph *g, lk_value bytes, float from, float to) {
  lk_dtype dtype = lk_dtype_of(g, bytes);
  lk_value x = lk_scale(g, lk_cast(g, bytes, LK_F32), from);
  x = lk_round(g, lk_div(g, x, lk_number(g, x, to)));
  x = lk_maximum(g, x, lk_number(g, x, dtype == LK_I8 ? INT8_MIN : 0));
  x = lk_minimum(g, x, lk_number(g, x, dtype == LK_I8 ? INT8_MAX : UINT8_MAX));
  return lk_cast(g, x, dtype);
}

lk_value lk_concat_int8(lk_graph *g, int count, const lk_value *parts, const float *scales,
                        int axis, float scale) {
  lk_node subject = {.op = &lk_op_concat, .name = g->scope};
  lk_graph_fail(g, lk_node_context(check_bytes(g, count, parts, scales, scale), &subject));
  if (g->status != LK_OK) return LK_NO_VALUE;
  lk_value *rescaled = lk_graph_alloc(g, (size_t)count, sizeof *rescaled);
  if (!rescaled) return LK_NO_VALUE;
  float common = scale;
  for (int i = 0; scale == 0 && i < count; i++)
    common = LK_MAX(common, scales[i]);
  for (int i = 0; i < count; i++)
    rescaled[i] = scales[i] == common ? parts[i] : rescale(g, parts[i], scales[i], common);
  return lk_concat(g, count, rescaled, axis);
}
