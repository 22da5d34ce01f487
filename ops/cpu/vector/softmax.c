/* Softmax, and the cross-entropy that is built on it. */
#include "ops/cpu/vector/rows.h"

static lk_status run_softmax(const lk_cpu_call *call) {
  size_t width = lk_row_width(call);
  float *terms = lk_part_room(call, call->part);
  lk_range rows = lk_own_rows(call);
  for (size_t row = rows.begin; row < rows.end; row++) {
    lk_floats x = lk_row_of(call, 0, row);
    float sum = lk_row_exp(x, width, 1, lk_row_max(x, width), terms);
    lk_row_scale(lk_row_of(call, 1, row), lk_fp32(terms), width, 1 / sum);
  }
  return LK_OK;
}

static lk_status run_softmax_grad(const lk_cpu_call *call) {
  size_t width = lk_row_width(call);
  lk_range rows = lk_own_rows(call);
  for (size_t row = rows.begin; row < rows.end; row++) {
    lk_floats y = lk_row_of(call, 0, row);
    lk_floats dy = lk_row_of(call, 1, row);
    lk_floats dx = lk_row_of(call, 2, row);
    float dot = lk_row_dot(y, dy, width);
    LK_EACH_VECTOR(width, lk_store(dx, i, n, lk_load(y, i, n) * (lk_load(dy, i, n) - dot)));
  }
  return LK_OK;
}

enum { LOGITS, LABELS };

static lk_status run_cross_entropy(const lk_cpu_call *call) {
  size_t classes = lk_row_width(call);
  const int64_t *labels = call->operands[LABELS];
  float *losses = call->operands[2];
  float *totals = call->operands[3];
  float smoothing = (float)call->kernel->attrs.rate;
  lk_range rows = lk_own_rows(call);
  for (size_t row = rows.begin; row < rows.end; row++) {
    LK_TRY(lk_check_label(labels[row], classes));
    losses[row] = 0;
    totals[row] = 0;
    if (labels[row] == LK_IGNORED_LABEL) continue;
    lk_floats logits = lk_row_of(call, LOGITS, row);
    float largest = lk_row_max(logits, classes);
    float logarithm = logf(lk_row_exp(logits, classes, 1, largest, NULL));
    float target = lk_load_one(logits, labels[row]);
    if (smoothing > 0)
      target += smoothing * (lk_row_sum(logits, classes) / (float)classes - target);
    totals[row] = largest + logarithm;
    losses[row] = (largest - target) + logarithm;
  }
  return LK_OK;
}

static lk_status run_cross_entropy_grad(const lk_cpu_call *call) {
  size_t classes = lk_row_width(call);
  const int64_t *labels = call->operands[LABELS];
  const float *totals = call->operands[2];
  const float *weights = call->operands[3];
  float smoothing = (float)call->kernel->attrs.rate;
  float spread = smoothing / (float)classes;
  lk_range rows = lk_own_rows(call);
  for (size_t row = rows.begin; row < rows.end; row++) {
    lk_floats logits = lk_row_of(call, LOGITS, row);
    lk_floats out = lk_row_of(call, 4, row);
    if (labels[row] == LK_IGNORED_LABEL) {
      LK_EACH_VECTOR(classes, lk_store(out, i, n, lk_splat(0)));
      continue;
    }
    float total = totals[row];
    float weight = weights[row];
    /* Read first: the output may overwrite the logits. */
    float at_label = expf(lk_load_one(logits, labels[row]) - total) - spread - (1 - smoothing);
    LK_EACH_VECTOR(
        classes,
        lk_store(out, i, n, (lk_softmax_term(lk_load(logits, i, n) - total, 1) - spread) * weight));
    lk_store(out, (size_t)labels[row], 1, lk_splat(at_label * weight));
  }
  return LK_OK;
}

static lk_status run_is_top_class(const lk_cpu_call *call) {
  size_t classes = lk_row_width(call);
  const int64_t *labels = call->operands[LABELS];
  float *hits = call->operands[2];
  lk_range rows = lk_own_rows(call);
  for (size_t row = rows.begin; row < rows.end; row++) {
    hits[row] = 0;
    if (labels[row] < 0 || (size_t)labels[row] >= classes) continue;
    lk_floats logits = lk_row_of(call, LOGITS, row);
    float own = lk_load_one(logits, labels[row]);
    bool beats_earlier = labels[row] == 0 || own > lk_row_max(logits, (size_t)labels[row]);
    if (beats_earlier && own >= lk_row_max(logits, classes)) hits[row] = 1;
  }
  return LK_OK;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  const lk_op_def *op = request->node->op;
  if (request->node->attrs.index) return lk_no_kernel(); /* Only a GPU's logits are padded. */
  if (op == &lk_op_row_softmax) cpu->run = run_softmax;
  if (op == &lk_op_row_softmax_grad) cpu->run = run_softmax_grad;
  if (op == &lk_op_cross_entropy) cpu->run = run_cross_entropy;
  if (op == &lk_op_cross_entropy_grad) cpu->run = run_cross_entropy_grad;
  if (op == &lk_op_is_top_class) cpu->run = run_is_top_class;
  lk_split_rows(request, cpu, op == &lk_op_row_softmax ? 1 : 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_softmax_entries) = {
    {&lk_op_row_softmax, prepare, sizeof(lk_row_kernel), 0},
    {&lk_op_row_softmax_grad, prepare, sizeof(lk_row_kernel), 0},
    {&lk_op_cross_entropy, prepare, sizeof(lk_row_kernel), 0},
    {&lk_op_cross_entropy_grad, prepare, sizeof(lk_row_kernel), 0},
    {&lk_op_is_top_class, prepare, sizeof(lk_row_kernel), 0},
    {0},
};
