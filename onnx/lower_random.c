/* ONNX's random ops. They draw as dropout does, by the run's seed and each sample's place in the
 * global batch; a node's own seed is ignored. Outside training nothing is drawn: see means.h. */
#include "onnx/builders.h"
#include "onnx/lower.h"

#include <math.h>

static bool draws(const lk_graph *g) {
  return g->training || g->as_written;
}

/* In [0, 1), for each element of `like`. Going through bools passes on where the samples are, but
 * neither a gradient nor a low precision. */
static lk_value uniform(lk_graph *g, lk_value like) {
  if (!draws(g)) return lk_filled(g, LK_F32, lk_shape_of(g, like), 0.5);
  lk_value places = lk_cast(g, lk_cast(g, like, LK_BOOL), LK_F32);
  return lk_emit_random(g, places, (lk_attrs){.draws = true});
}

/* Box and Muller's transform. */
static lk_value normal(lk_graph *g, lk_value like) {
  if (!draws(g)) return lk_filled(g, LK_F32, lk_shape_of(g, like), 0);
  lk_value radius = lk_sqrt(g, lk_scale(g, lk_log1p(g, lk_neg(g, uniform(g, like))), -2));
  return lk_mul(g, radius, lk_cos(g, lk_scale(g, uniform(g, like), 2 * M_PI)));
}

static lk_status give_as_dtype(const lk_onnx_call *call, lk_value y, lk_value like) {
  lk_dtype dtype = lk_dtype_of(call->g, like);
  LK_TRY(lk_onnx_dtype(call, "dtype", &dtype));
  return lk_onnx_give(call, lk_cast(call->g, y, dtype));
}

static lk_status lower_random(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value like = lk_onnx_input(call, 0);
  if (!like) {
    lk_shape shape;
    LK_TRY(lk_onnx_shape(call, -1, &shape));
    like = lk_filled(g, LK_F32, shape, 0);
  }
  bool is_normal = strstr(call->op->type, "Normal");
  double offset = lk_real_attribute(call->proto, is_normal ? "mean" : "low", 0);
  double scale = is_normal ? lk_real_attribute(call->proto, "scale", 1)
                           : lk_real_attribute(call->proto, "high", 1) - offset;
  lk_value unit = is_normal ? normal(g, like) : uniform(g, like);
  return give_as_dtype(call, lk_shift(g, lk_scale(g, unit, scale), offset), like);
}

static lk_status lower_bernoulli(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value chance = call->inputs[0];
  lk_dtype dtype = lk_dtype_of(g, chance);
  LK_TRY(lk_onnx_dtype(call, "dtype", &dtype));
  if (!draws(g) && lk_is_float(dtype)) return lk_onnx_give(call, lk_cast(g, chance, dtype));
  lk_value draw = uniform(g, chance);
  return give_as_dtype(call, lk_less(g, draw, lk_cast(g, chance, LK_F32)), chance);
}

/* PyTorch leaves the training_mode input off attention's dropout, so in training a rate alone
 * counts as on. */
static lk_status lower_dropout(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  double rate = lk_real_attribute(call->proto, "ratio", 0.5);
  double is_on = !g->as_written && (call->opset < 12 || lk_onnx_input(call, 1));
  LK_TRY(lk_onnx_scalar(call, 1, "ratio", &rate));
  LK_TRY(lk_onnx_scalar(call, 2, "training_mode", &is_on));
  lk_value y = is_on != 0 ? lk_dropout(g, x, rate) : x;
  if (call->output_count < 2) return lk_onnx_give(call, y);

  /* The same layer draws the same mask again. It is made from x, to have x's samples. */
  const lk_node *drop = y == x ? NULL : lk_made_by(g, y, &lk_op_random_drop);
  lk_value one = lk_scalar(g, LK_F32, 1);
  lk_value kept = lk_where(g, lk_cast(g, x, LK_BOOL), one, one);
  if (drop) kept = lk_emit(g, drop->op, &drop->attrs, LK_INPUTS(kept, drop->inputs[1]));
  kept = lk_cast(g, kept, LK_BOOL);
  call->outputs[1] = call->opset < 10 ? lk_cast(g, kept, lk_dtype_of(g, x)) : kept;
  return lk_onnx_give(call, y);
}

const lk_onnx_op lk_onnx_random_ops[] = {
    {"RandomUniform", lower_random, .may_lack_input = true},
    {"RandomNormal", lower_random, .may_lack_input = true},
    {"RandomUniformLike", lower_random},
    {"RandomNormalLike", lower_random},
    {"Bernoulli", lower_bernoulli},
    {"Dropout", lower_dropout, .has_many_outputs = true},
    {0},
};
