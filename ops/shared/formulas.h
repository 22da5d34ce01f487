/* The arithmetic that all backends share, over a number type that the includer defines first:
 *
 *   lk_real                 a double, a float, or a vector of floats
 *   LK_REAL(x)              a scalar as an lk_real
 *   LK_PICK(test, yes, no)  a choice, where `test` compares lk_reals
 *   LK_INLINE               what to put before each function
 *   lk_real_NAME            for exp, expm1, log, log1p, sqrt, pow, erf, tanh, sin, cos, asin, acos,
 *                           atan, abs, floor, round (half to even), fmod and copysign
 */
#ifndef LK_OPS_SHARED_FORMULAS_H
#define LK_OPS_SHARED_FORMULAS_H

#include "ops/shared/update.h"

/* Written so that NaN passes through. */
LK_INLINE lk_real lk_real_relu(lk_real x) {
  return LK_PICK(x < LK_REAL(0), LK_REAL(0), x);
}

LK_INLINE lk_real lk_real_relu_grad(lk_real y, lk_real dy) {
  return LK_PICK(y <= LK_REAL(0), LK_REAL(0), dy);
}

/* NaN passes. If the bounds cross, the high one wins. */
LK_INLINE lk_real lk_real_clip(lk_real x, lk_real low, lk_real high) {
  lk_real raised = LK_PICK(x < low, low, x);
  return LK_PICK(raised > high, high, raised);
}

/* NaN if either is. */
LK_INLINE lk_real lk_real_maximum(lk_real a, lk_real b) {
  return LK_PICK(a > b, a, LK_PICK(a <= b, b, a + b));
}

/* 1 where C's remainder is not 0 and has the other sign than the divisor, or else 0. */
LK_INLINE lk_real lk_real_steps_down(lk_real remainder, lk_real b) {
  return LK_PICK(remainder * lk_real_copysign(LK_REAL(1), b) < LK_REAL(0), LK_REAL(1), LK_REAL(0));
}

LK_INLINE lk_real lk_real_mod(lk_real a, lk_real b) {
  lk_real remainder = lk_real_fmod(a, b);
  return lk_real_copysign(
      LK_PICK(lk_real_steps_down(remainder, b) > LK_REAL(0), remainder + b, remainder), b);
}

/* From the remainder, since a / b can round up to the next whole number, as 1 / 0.1 does. */
LK_INLINE lk_real lk_real_floor_divide(lk_real a, lk_real b) {
  lk_real remainder = lk_real_fmod(a, b);
  lk_real quotient = lk_real_round((a - remainder) / b) - lk_real_steps_down(remainder, b);
  return LK_PICK(b == LK_REAL(0), a / b, quotient);
}

/* The nearest of the multiples of limit / levels from -limit to limit. */
LK_INLINE lk_real lk_real_round_to_levels(lk_real x, lk_real limit, lk_real levels) {
  lk_real clipped = LK_PICK(x < -limit, -limit, LK_PICK(x > limit, limit, x));
  lk_real whole = lk_real_round(clipped * levels / limit);
  return LK_PICK(limit == LK_REAL(0), clipped, whole * (limit / levels));
}

/* LK_ROUGH_SIGMOID is for a GPU's results that end in 16 bits. Its exact division and exponential
 * would take longer than the memory does. */
LK_INLINE lk_real lk_real_sigmoid(lk_real x) {
#ifdef LK_ROUGH_SIGMOID
  return __fdividef(1, 1 + __expf(-x));
#else
  return LK_REAL(1) / (LK_REAL(1) + lk_real_exp(-x));
#endif
}

LK_INLINE lk_real lk_real_silu_slope(lk_real x) {
  lk_real gate = lk_real_sigmoid(x);
  return gate + x * gate * (LK_REAL(1) - gate);
}

LK_INLINE lk_real lk_real_hard_swish(lk_real x) {
  lk_real ramp = lk_real_relu(x * LK_REAL(1.0 / 6) + LK_REAL(0.5));
  return LK_PICK(x >= LK_REAL(3), x, x * ramp);
}

LK_INLINE lk_real lk_real_hard_swish_grad(lk_real x, lk_real dy) {
  lk_real between = dy * (x * LK_REAL(1.0 / 3) + LK_REAL(0.5));
  return LK_PICK(x <= LK_REAL(-3), LK_REAL(0), LK_PICK(x >= LK_REAL(3), dy, between));
}

/* log(1 + exp(x)), without overflow. */
LK_INLINE lk_real lk_real_softplus(lk_real x) {
  return lk_real_relu(x) + lk_real_log1p(lk_real_exp(LK_PICK(x < LK_REAL(0), x, -x)));
}

LK_INLINE lk_real lk_real_normal_cdf(lk_real x) {
  return LK_REAL(0.5) + LK_REAL(0.5) * lk_real_erf(x * LK_REAL(0.7071067811865476));
}

LK_INLINE lk_real lk_real_gelu_slope(lk_real x) {
  lk_real density = LK_REAL(0.3989422804014327) * lk_real_exp(LK_REAL(-0.5) * x * x);
  return lk_real_normal_cdf(x) + x * density;
}

/* (1 + tanh(u)) / 2 is sigmoid(2u), where u = sqrt(2 / pi) * (x + 0.044715 x^3). */
#define LK_GELU_LINEAR 1.5957691216057308
#define LK_GELU_CUBIC (LK_GELU_LINEAR * 0.044715)

LK_INLINE lk_real lk_real_gelu_gate(lk_real x) {
  return lk_real_sigmoid(x * (LK_REAL(LK_GELU_LINEAR) + LK_REAL(LK_GELU_CUBIC) * x * x));
}

LK_INLINE lk_real lk_real_gelu_tanh_slope(lk_real x) {
  lk_real gate = lk_real_gelu_gate(x);
  lk_real inner_slope = LK_REAL(LK_GELU_LINEAR) + LK_REAL(3 * LK_GELU_CUBIC) * x * x;
  return gate + x * gate * (LK_REAL(1) - gate) * inner_slope;
}

#define LK_TERM(name) LK_REAL(terms->name)

LK_INLINE lk_real lk_real_sgd(const lk_update_terms *terms, lk_real weight, lk_real gradient,
                              lk_real *velocity) {
  gradient = gradient * LK_TERM(clip) + weight * LK_TERM(coupled_decay);
  *velocity = *velocity * LK_TERM(beta1) + gradient;
  lk_real direction = gradient * LK_TERM(gradient_share) + *velocity * LK_TERM(velocity_share);
  return weight - LK_TERM(rate) * direction;
}

LK_INLINE lk_real lk_real_adam(const lk_update_terms *terms, lk_real weight, lk_real gradient,
                               lk_real *mean, lk_real *square) {
  gradient = gradient * LK_TERM(clip) + weight * LK_TERM(coupled_decay);
  *mean = *mean * LK_TERM(beta1) + gradient * LK_TERM(rest1);
  *square = *square * LK_TERM(beta2) + gradient * gradient * LK_TERM(rest2);
  lk_real spread = lk_real_sqrt(*square) * LK_TERM(root_correction) + LK_TERM(epsilon);
  return weight * LK_TERM(kept_share) - LK_TERM(rate) * *mean / spread;
}

#endif
