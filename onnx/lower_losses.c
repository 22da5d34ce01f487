/* ONNX's classification losses, on scores [N,C,...] and labels [N,...]. */
#include "onnx/builders.h"
#include "onnx/lower.h"

enum { MEAN, SUM, NONE };
static const char *const reductions[] = {"mean", "sum", "none", NULL};

/* The scores as [targets, classes], and vectors over the targets. */
typedef struct targets {
  lk_value scores, labels;
  lk_value is_ignored; /* LK_NO_VALUE if none can be. */
  lk_value classes;    /* The labels, with 0 for an ignored one. */
} targets;

static lk_status read_targets(const lk_onnx_call *call, targets *out) {
  lk_graph *g = call->g;
  int rank = lk_rank_of(g, call->inputs[0]);
  LK_REQUIRE(rank >= 2 && lk_onnx_input(call, 1), "it needs scores with a class axis, and labels");
  lk_value scores = lk_move_axis(g, lk_widened(g, call->inputs[0]), 1, -1);
  lk_shape shape = lk_shape_of(g, scores);
  shape.rank = rank - 1;
  lk_dtype dtype = lk_dtype_of(g, call->inputs[1]) == LK_I32 ? LK_I32 : LK_I64;
  LK_TRY(lk_require_type(&lk_info(g, call->inputs[1])->type, dtype, shape, "the labels"));
  *out = (targets){.scores = lk_flatten(g, scores, rank - 1)};
  out->labels = lk_merge_axes(g, lk_cast(g, call->inputs[1], LK_I64), 0, shape.rank);
  out->classes = out->labels;

  const Pb__Attribute *ignored = lk_find_attribute(call->proto, "ignore_index");
  if (!ignored) return LK_OK;
  lk_value label = lk_constant(g, LK_I64, (lk_shape){0}, &ignored->integer);
  out->is_ignored = lk_equal(g, out->labels, label);
  out->classes = lk_where(g, out->is_ignored, lk_scalar(g, LK_I64, 0), out->labels);
  return LK_OK;
}

static lk_value unless_ignored(lk_graph *g, const targets *each, lk_value value, double otherwise) {
  if (!each->is_ignored) return value;
  return lk_where(g, each->is_ignored, lk_number(g, value, otherwise), value);
}

/* `losses` is 0 where a target is ignored. A mean divides by the sum of the targets' weights. */
static lk_value reduced(const lk_onnx_call *call, const targets *each, lk_value losses,
                        int reduction) {
  lk_graph *g = call->g;
  lk_value weights = lk_widened(g, lk_onnx_input(call, 2));
  if (weights) {
    weights = lk_gather(g, weights, each->classes, 0);
    losses = lk_mul(g, losses, weights);
  }
  if (reduction == NONE) return lk_reshape(g, losses, lk_shape_of(g, call->inputs[1]));
  if (reduction == SUM) return lk_reduce_sum(g, losses, 0, NULL, false);
  if (!weights && !each->is_ignored) return lk_reduce_mean(g, losses, 0, NULL, false);
  weights = unless_ignored(g, each, weights ? weights : lk_number(g, losses, 1), 0);
  lk_value total = lk_reduce_sum(g, losses, 0, NULL, false);
  return lk_div(g, total, lk_reduce_sum(g, weights, 0, NULL, false));
}

static lk_status give_loss(const lk_onnx_call *call, const targets *each, lk_value losses) {
  lk_graph *g = call->g;
  int reduction = 0;
  LK_TRY(lk_onnx_choice(call, "reduction", reductions, &reduction));
  lk_dtype dtype = lk_dtype_of(g, call->inputs[0]);
  LK_TRY(lk_require_type(&lk_info(g, lk_onnx_input(call, 2))->type, dtype,
                         LK_SHAPE(lk_dim(g, call->inputs[0], 1)), "the weights"));
  return lk_onnx_give(call, lk_cast(g, reduced(call, each, losses, reduction), dtype));
}

static lk_status lower_likelihood(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  targets each;
  LK_TRY(read_targets(call, &each));
  /* A lookup would count a negative label from the end. This moves it out of range. */
  lk_value beyond = lk_shift(g, each.classes, -(double)lk_dim(g, each.scores, 1));
  lk_value classes = lk_where(g, lk_is_negative(g, each.classes), beyond, each.classes);
  lk_value losses = lk_neg(g, lk_take_along_last(g, each.scores, classes));
  return give_loss(call, &each, unless_ignored(g, &each, losses, 0));
}

static lk_status lower_softmax_loss(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  targets each;
  LK_TRY(read_targets(call, &each));
  if (call->output_count > 1) call->outputs[1] = lk_log_softmax(g, call->inputs[0], 1);
  bool is_ours = lk_integer_attribute(call->proto, "ignore_index", 0) == LK_IGNORED_LABEL;
  lk_value labels = is_ours ? each.labels : unless_ignored(g, &each, each.labels, LK_IGNORED_LABEL);
  return give_loss(call, &each, lk_cross_entropy(g, each.scores, labels, 0));
}

const lk_onnx_op lk_onnx_loss_ops[] = {
    {"NegativeLogLikelihoodLoss", lower_likelihood},
    {"SoftmaxCrossEntropyLoss", lower_softmax_loss, .has_many_outputs = true},
    {0},
};
