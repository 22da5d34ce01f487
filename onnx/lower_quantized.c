/* ONNX's ops on quantized tensors. They give what integer hardware gives, but compute in floats. */
#include "onnx/builders.h"
#include "onnx/lower.h"

#include <inttypes.h>
#include <math.h>

/* ---- To and from whole levels ---- */

/* Scale or zero point `index`, so that it broadcasts against the first input. */
static lk_status spread(const lk_onnx_call *call, int index, lk_value *out) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  *out = lk_onnx_input(call, index);
  if (lk_size_of(g, *out) == 1) {
    if (*out) *out = lk_reshape(g, *out, (lk_shape){0});
    return LK_OK;
  }
  int axis = 0;
  LK_TRY(lk_onnx_axis(call, 1, lk_rank_of(g, x), &axis));
  int64_t dim = lk_dim(g, x, axis);
  int64_t block = lk_integer_attribute(call->proto, "block_size", 0);
  LK_REQUIRE(block >= 0 && block <= LK_MAX_ELEMENTS, "its block_size is out of range");
  lk_shape shape = block ? lk_shape_of(g, x) : LK_SHAPE(dim);
  if (block) shape.dims[axis] = (dim + block - 1) / block;
  LK_TRY(lk_require_type(&lk_info(g, *out)->type, lk_dtype_of(g, *out), shape,
                         index == 1 ? "the scale" : "the zero point"));
  if (!block) {
    *out = lk_align(g, *out, axis, lk_rank_of(g, x));
    return LK_OK;
  }
  lk_value places = lk_positions(g, LK_I64, dim, 1);
  *out = lk_gather(g, *out, lk_div(g, places, lk_scalar(g, LK_I64, (double)block)), axis);
  return LK_OK;
}

static lk_status read_grid(const lk_onnx_call *call, lk_value *scale, lk_value *zero) {
  LK_TRY(spread(call, 1, scale));
  return spread(call, 2, zero);
}

/* saturate(round(steps) + zero). In training, the gradient passes straight through the rounding,
 * and attrs.direct tells real_levels() that the cast changes no value. */
static lk_value to_levels(lk_graph *g, lk_value steps, lk_value zero, lk_dtype dtype) {
  steps = lk_widened(g, steps);
  lk_value offset = zero ? lk_cast(g, zero, lk_dtype_of(g, steps)) : lk_number(g, steps, 0);
  lk_value low = lk_sub(g, lk_number(g, steps, lk_lowest(dtype)), offset);
  lk_value high = lk_sub(g, lk_number(g, steps, lk_highest(dtype)), offset);
  steps = lk_clip(g, steps, low, high);
  lk_value whole = lk_round(g, steps);
  if (g->training) whole = lk_add(g, steps, lk_detach(g, lk_sub(g, whole, steps)));
  lk_value levels = lk_add(g, whole, offset);
  return lk_emit(g, &lk_op_cast, &(lk_attrs){.dtype = dtype, .direct = true}, LK_INPUTS(levels));
}

/* levels - zero, in float32. */
static lk_value real_levels(lk_graph *g, lk_value levels, lk_value zero) {
  const lk_node *cast = lk_made_by(g, levels, &lk_op_cast);
  if (g->training && cast && cast->attrs.direct) levels = cast->inputs[0];
  lk_value real = lk_cast(g, levels, LK_F32);
  return zero ? lk_sub(g, real, lk_cast(g, zero, LK_F32)) : real;
}

/* For the attributes in which 0 means the default. */
static lk_status read_chosen_dtype(const lk_onnx_call *call, const char *name, lk_dtype *dtype) {
  return lk_integer_attribute(call->proto, name, 0) ? lk_onnx_dtype(call, name, dtype) : LK_OK;
}

static lk_status lower_quantize(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value scale = LK_NO_VALUE;
  lk_value zero = LK_NO_VALUE;
  LK_TRY(read_grid(call, &scale, &zero));
  lk_dtype dtype = zero ? lk_dtype_of(g, zero) : LK_U8;
  lk_dtype precision = lk_is_float(lk_dtype_of(g, scale)) ? lk_dtype_of(g, scale) : LK_F32;
  LK_TRY(read_chosen_dtype(call, "output_dtype", &dtype));
  LK_TRY(read_chosen_dtype(call, "precision", &precision));
  LK_REQUIRE(!lk_is_float(dtype) && lk_dtype_size(dtype) <= 2,
             "it gives integers of 8 or 16 bits, not %s", lk_dtype_name(dtype));
  lk_value x = lk_cast(g, call->inputs[0], precision);
  return lk_onnx_give(call, to_levels(g, lk_div(g, x, lk_cast(g, scale, precision)), zero, dtype));
}

static lk_status lower_dequantize(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value scale = LK_NO_VALUE;
  lk_value zero = LK_NO_VALUE;
  LK_TRY(read_grid(call, &scale, &zero));
  lk_dtype dtype = lk_dtype_of(g, scale);
  LK_TRY(read_chosen_dtype(call, "output_dtype", &dtype));
  lk_value steps = real_levels(g, call->inputs[0], zero);
  scale = lk_widened(g, scale);
  return lk_onnx_give(
      call, lk_cast(g, lk_mul(g, lk_cast(g, steps, lk_dtype_of(g, scale)), scale), dtype));
}

/* The range always takes in 0, and a tensor of zeros gets the range 1. */
static lk_status lower_dynamic_quantize(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  LK_REQUIRE(call->output_count == 3, "it has three outputs");
  lk_value above = lk_relu(g, lk_reduce_max(g, x, 0, NULL, false));
  lk_value below = lk_relu(g, lk_reduce_max(g, lk_neg(g, x), 0, NULL, false));
  lk_value range = lk_detach(g, lk_add(g, above, below));
  lk_value is_flat = lk_equal(g, range, lk_number(g, x, 0));
  range = lk_where(g, is_flat, lk_number(g, x, 1), range);
  lk_value scale = call->outputs[1] = lk_div(g, range, lk_number(g, x, UINT8_MAX));
  lk_value zero = call->outputs[2] = to_levels(g, lk_div(g, below, scale), LK_NO_VALUE, LK_U8);
  return lk_onnx_give(call, to_levels(g, lk_div(g, x, scale), zero, LK_U8));
}

/* ---- Products of bytes ---- */

/* Input `index`, with a vector spread along the axis that `after` others follow. */
static lk_value along(const lk_onnx_call *call, int index, int after) {
  lk_value x = lk_onnx_input(call, index);
  if (!x || lk_rank_of(call->g, x) != 1) return x;
  if (lk_size_of(call->g, x) == 1) return lk_reshape(call->g, x, (lk_shape){0});
  return lk_align(call->g, x, 0, after + 1);
}

/* MatMul or Conv, with this node's attributes. */
static lk_status real_product(const lk_onnx_call *call, bool is_conv, lk_value *operands,
                              lk_value *out) {
  Pb__Node proto = *call->proto;
  proto.op_type = is_conv ? "Conv" : "MatMul";
  lk_onnx_call inner = *call;
  inner.op = lk_find_onnx_op(&proto);
  inner.input_count = 2;
  inner.inputs = operands;
  inner.output_count = 1;
  inner.outputs = out;
  LK_TRY(lk_graph_status(call->g));
  return inner.op->lower(&inner);
}

/* Where an op has its operands and their zero points. */
typedef struct operands {
  int left, left_zero, right, right_zero;
} operands;

/* The exact int32 sums. A float holds whole numbers up to 2^24, so where a sum may be larger, the
 * right operand is taken a few bits at a time. */
static lk_status integer_product(const lk_onnx_call *call, operands at, lk_value *out) {
  enum { BYTE = 8, MOST_TERMS = 1 << 15 };
  lk_graph *g = call->g;
  bool is_conv = strstr(call->op->type, "Conv");
  lk_value right = lk_onnx_input(call, at.right);
  LK_REQUIRE(right && lk_dtype_size(lk_dtype_of(g, right)) == 1 &&
                 lk_dtype_size(lk_dtype_of(g, call->inputs[at.left])) == 1,
             "it takes two tensors of bytes");
  lk_shape filter = lk_shape_of(g, right);
  int64_t terms =
      is_conv ? (int64_t)lk_span(&filter, 1, filter.rank) : lk_dim(g, call->inputs[0], -1);
  if (terms > MOST_TERMS)
    return lk_fail(LK_UNSUPPORTED, "it sums %" PRId64 " terms, and %d is the most", terms,
                   MOST_TERMS);
  int bits = BYTE;
  while (terms << (BYTE + bits) > 1 << 24)
    bits /= 2;

  lk_value left = real_levels(g, call->inputs[at.left], along(call, at.left_zero, 1));
  lk_value rest = real_levels(g, right, along(call, at.right_zero, is_conv ? filter.rank - 1 : 0));
  *out = LK_NO_VALUE;
  for (int shift = 0; shift < BYTE; shift += bits) {
    lk_value digits = rest;
    if (shift + bits < BYTE) {
      rest = lk_floor(g, lk_scale(g, digits, ldexp(1, -bits)));
      digits = lk_sub(g, digits, lk_scale(g, rest, ldexp(1, bits)));
    }
    lk_value part = LK_NO_VALUE;
    LK_TRY(real_product(call, is_conv, (lk_value[]){left, digits}, &part));
    part = lk_scale(g, lk_cast(g, lk_round(g, part), LK_I32), ldexp(1, shift));
    *out = shift ? lk_add(g, *out, part) : part;
  }
  return LK_OK;
}

static lk_status lower_integer_product(const lk_onnx_call *call) {
  return integer_product(call, (operands){0, 2, 1, 3}, call->outputs);
}

static lk_status lower_linear_product(const lk_onnx_call *call) {
  enum { X, X_SCALE, X_ZERO, W, W_SCALE, W_ZERO, Y_SCALE, Y_ZERO, BIAS };
  lk_graph *g = call->g;
  lk_value sums = LK_NO_VALUE;
  LK_REQUIRE(lk_onnx_input(call, Y_ZERO), "it needs a scale and a zero point for each tensor");
  if (!strstr(call->op->type, "Conv") && lk_dtype_of(g, call->inputs[Y_ZERO]) == LK_I8)
    return lk_fail(LK_UNSUPPORTED,
                   "an int8 output is not supported, since ONNX's text saturates it and ONNX's "
                   "test data wraps it: quantize to QuantizeLinear and DequantizeLinear instead");
  LK_TRY(integer_product(call, (operands){X, X_ZERO, W, W_ZERO}, &sums));
  int after_channels = strstr(call->op->type, "Conv") ? lk_rank_of(g, sums) - 2 : 0;
  if (lk_onnx_input(call, BIAS)) sums = lk_add(g, sums, along(call, BIAS, after_channels));
  lk_value factor = lk_widened(g, along(call, X_SCALE, 1));
  factor = lk_mul(g, factor, lk_widened(g, along(call, W_SCALE, after_channels)));
  factor = lk_div(g, factor, lk_widened(g, along(call, Y_SCALE, 1)));
  lk_value steps = lk_mul(g, lk_cast(g, sums, LK_F32), factor);
  lk_value zero = along(call, Y_ZERO, 1);
  return lk_onnx_give(call, to_levels(g, steps, zero, lk_dtype_of(g, zero)));
}

const lk_onnx_op lk_onnx_quantized_ops[] = {
    {"QuantizeLinear", lower_quantize},
    {"DequantizeLinear", lower_dequantize},
    {"DynamicQuantizeLinear", lower_dynamic_quantize, .has_many_outputs = true},
    {"MatMulInteger", lower_integer_product},
    {"ConvInteger", lower_integer_product},
    {"QLinearMatMul", lower_linear_product},
    {"QLinearConv", lower_linear_product},
    {0},
};
