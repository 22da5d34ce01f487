/* The gradient rules of the ops in pointwise.c. */
#ifndef LK_OPS_POINTWISE_GRADIENTS_H
#define LK_OPS_POINTWISE_GRADIENTS_H

#include "ops/ops.h"

typedef void lk_gradient_rule(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx);

lk_gradient_rule lk_add_grad, lk_sub_grad, lk_mul_grad, lk_div_grad, lk_pow_grad, lk_where_grad,
    lk_cast_grad, lk_neg_grad, lk_sqrt_grad, lk_exp_grad, lk_log_grad, lk_erf_grad, lk_tanh_grad,
    lk_sigmoid_grad, lk_relu_grad, lk_silu_grad, lk_hard_swish_grad, lk_gelu_grad,
    lk_gelu_tanh_grad, lk_binary_cross_entropy_grad, lk_abs_grad, lk_flat_grad, lk_sin_grad,
    lk_cos_grad, lk_asin_grad, lk_acos_grad, lk_atan_grad, lk_log1p_grad, lk_extreme_grad,
    lk_remainder_grad, lk_straight_through_grad, lk_softplus_grad, lk_clip_grad, lk_leaky_relu_grad,
    lk_elu_grad;

#endif
