#include "ops/pointwise_gradients.h"

#define GRADIENT(name)                                                                             \
  void lk_##name##_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx)

GRADIENT(add) {
  dx[0] = dy;
  dx[1] = dy;
}

GRADIENT(sub) {
  dx[0] = dy;
  dx[1] = lk_neg(g, dy);
}

GRADIENT(mul) {
  dx[0] = lk_mul(g, dy, node->inputs[1]);
  dx[1] = lk_mul(g, dy, node->inputs[0]);
}

GRADIENT(div) {
  dx[0] = lk_div(g, dy, node->inputs[1]);
  dx[1] = lk_neg(g, lk_mul(g, dx[0], node->outputs[0]));
}

/* 0^0 has no slope in its base, and 0^b none in its exponent. */
GRADIENT(pow) {
  lk_value base = node->inputs[0];
  lk_value exponent = node->inputs[1];
  lk_value zero = lk_number(g, base, 0);
  lk_value one = lk_number(g, base, 1);
  lk_value lowered = lk_sub(g, exponent, one);
  lowered = lk_where(g, lk_equal(g, exponent, zero), zero, lowered);
  dx[0] = lk_mul(g, dy, lk_mul(g, exponent, lk_pow(g, base, lowered)));
  lk_value logarithm = lk_log(g, lk_where(g, lk_equal(g, base, zero), one, base));
  dx[1] = lk_mul(g, dy, lk_mul(g, node->outputs[0], logarithm));
}

GRADIENT(where) {
  lk_value zero = lk_number(g, dy, 0);
  dx[1] = lk_where(g, node->inputs[0], dy, zero);
  dx[2] = lk_where(g, node->inputs[0], zero, dy);
}

/* Rounding counts as the identity, and clipping as what it is. The limit is a constant. */
GRADIENT(straight_through) {
  lk_value is_clipped = lk_less(g, node->inputs[1], lk_abs(g, node->inputs[0]));
  dx[0] = lk_where(g, is_clipped, lk_number(g, dy, 0), dy);
}

GRADIENT(cast) {
  dx[0] = lk_cast(g, dy, lk_dtype_of(g, node->inputs[0]));
}

GRADIENT(neg) {
  dx[0] = lk_neg(g, dy);
}

GRADIENT(sqrt) {
  dx[0] = lk_div(g, lk_scale(g, dy, 0.5), node->outputs[0]);
}

GRADIENT(exp) {
  dx[0] = lk_mul(g, dy, node->outputs[0]);
}

GRADIENT(log) {
  dx[0] = lk_div(g, dy, node->inputs[0]);
}

GRADIENT(erf) {
  lk_value bell = lk_exp(g, lk_neg(g, lk_mul(g, node->inputs[0], node->inputs[0])));
  dx[0] = lk_mul(g, dy, lk_scale(g, bell, M_2_SQRTPI));
}

GRADIENT(tanh) {
  lk_value square = lk_mul(g, node->outputs[0], node->outputs[0]);
  dx[0] = lk_mul(g, dy, lk_sub(g, lk_number(g, dy, 1), square));
}

GRADIENT(sigmoid) {
  lk_value rest = lk_sub(g, lk_number(g, dy, 1), node->outputs[0]);
  dx[0] = lk_mul(g, dy, lk_mul(g, node->outputs[0], rest));
}

/* Reads the output, so that the input need not be kept. */
GRADIENT(relu) {
  dx[0] = lk_emit(g, &lk_op_relu_grad, NULL, LK_INPUTS(node->outputs[0], dy));
}

GRADIENT(silu) {
  dx[0] = lk_emit(g, &lk_op_silu_grad, NULL, LK_INPUTS(node->inputs[0], dy));
}

GRADIENT(hard_swish) {
  dx[0] = lk_emit(g, &lk_op_hard_swish_grad, NULL, LK_INPUTS(node->inputs[0], dy));
}

GRADIENT(softplus) {
  dx[0] = lk_mul(g, dy, lk_sigmoid(g, node->inputs[0]));
}

/* At a bound it goes to x. */
GRADIENT(clip) {
  lk_value x = node->inputs[0];
  lk_value low = node->inputs[1];
  lk_value high = node->inputs[2];
  lk_value zero = lk_number(g, dy, 0);
  lk_value unless_below = lk_where(g, lk_less(g, x, low), zero, dy);
  dx[0] = lk_where(g, lk_less(g, high, x), zero, unless_below);
  lk_value if_below = lk_where(g, lk_less(g, x, low), dy, zero);
  dx[1] = lk_where(g, lk_less(g, high, low), zero, if_below);
  dx[2] = lk_where(g, lk_less(g, high, lk_maximum(g, x, low)), dy, zero);
}

GRADIENT(leaky_relu) {
  lk_value zero = lk_number(g, dy, 0);
  lk_value is_positive = lk_less(g, zero, node->inputs[0]);
  dx[0] = lk_where(g, is_positive, dy, lk_mul(g, dy, node->inputs[1]));
  dx[1] = lk_where(g, is_positive, zero, lk_mul(g, dy, node->inputs[0]));
}

/* The depth and the rate are constants. */
GRADIENT(elu) {
  lk_value is_positive = lk_less(g, lk_number(g, dy, 0), node->inputs[0]);
  lk_value curve = lk_exp(g, lk_mul(g, node->inputs[0], node->inputs[2]));
  lk_value slope = lk_mul(g, curve, lk_mul(g, node->inputs[1], node->inputs[2]));
  dx[0] = lk_where(g, is_positive, dy, lk_mul(g, dy, slope));
}

GRADIENT(gelu) {
  dx[0] = lk_emit(g, &lk_op_gelu_grad, NULL, LK_INPUTS(node->inputs[0], dy));
}

GRADIENT(gelu_tanh) {
  dx[0] = lk_emit(g, &lk_op_gelu_tanh_grad, NULL, LK_INPUTS(node->inputs[0], dy));
}

GRADIENT(binary_cross_entropy) {
  dx[0] = lk_mul(g, dy, lk_sub(g, lk_sigmoid(g, node->inputs[0]), node->inputs[1]));
  dx[1] = lk_neg(g, lk_mul(g, dy, node->inputs[0]));
}

GRADIENT(abs) {
  lk_value zero = lk_number(g, dy, 0);
  lk_value if_not_positive = lk_where(g, lk_less(g, node->inputs[0], zero), lk_neg(g, dy), zero);
  dx[0] = lk_where(g, lk_less(g, zero, node->inputs[0]), dy, if_not_positive);
}

/* For what is constant between jumps. */
GRADIENT(flat) {}

GRADIENT(sin) {
  dx[0] = lk_mul(g, dy, lk_cos(g, node->inputs[0]));
}

GRADIENT(cos) {
  dx[0] = lk_neg(g, lk_mul(g, dy, lk_sin(g, node->inputs[0])));
}

GRADIENT(asin) {
  lk_value square = lk_mul(g, node->inputs[0], node->inputs[0]);
  dx[0] = lk_div(g, dy, lk_sqrt(g, lk_sub(g, lk_number(g, dy, 1), square)));
}

GRADIENT(acos) {
  lk_asin_grad(g, node, lk_neg(g, dy), dx);
}

GRADIENT(atan) {
  lk_value square = lk_mul(g, node->inputs[0], node->inputs[0]);
  dx[0] = lk_div(g, dy, lk_add(g, square, lk_number(g, dy, 1)));
}

GRADIENT(log1p) {
  dx[0] = lk_div(g, dy, lk_add(g, node->inputs[0], lk_number(g, dy, 1)));
}

/* For a maximum or a minimum. Equal operands get half each. */
GRADIENT(extreme) {
  lk_value zero = lk_number(g, dy, 0);
  lk_value half = lk_scale(g, dy, 0.5);
  lk_value share = lk_where(g, lk_equal(g, node->inputs[0], node->inputs[1]), half, dy);
  for (int i = 0; i < 2; i++)
    dx[i] = lk_where(g, lk_equal(g, node->inputs[i], node->outputs[0]), share, zero);
}

/* For either remainder, which is a - quotient * b. */
GRADIENT(remainder) {
  lk_value multiple = lk_sub(g, node->inputs[0], node->outputs[0]);
  dx[0] = dy;
  dx[1] = lk_neg(g, lk_mul(g, dy, lk_round(g, lk_div(g, multiple, node->inputs[1]))));
}
