/* Finds the constants of a probe that were computed from the size of its batch.
 *
 * Comparing two probes shows where the size enters. From there it is followed through the folded
 * nodes, since a result such as n / 4 or arange(n) < 4 may well be the same in both. */
#include "executor/passes/mixing.h"

#include "ops/ops.h"

#include <math.h>

lk_summary lk_summarize(const lk_tensor *numbers) {
  lk_summary out = {INFINITY, -INFINITY, 0};
  size_t count = lk_size(numbers);
  for (size_t i = 0; i < count; i++) {
    double number = lk_get(numbers, i);
    out.least = fmin(out.least, number);
    out.most = fmax(out.most, number);
    if (isfinite(number)) out.mean += number / (double)count;
  }
  return out;
}

bool lk_summaries_differ(lk_summary a, lk_summary b) {
  double rounding = 1e-9 * fmax(fabs(a.mean), 1);
  return a.least != b.least || a.most != b.most || fabs(a.mean - b.mean) > rounding;
}

static bool constants_differ(lk_tensor a, lk_tensor b) {
  if (!a.data || !b.data || a.data == b.data) return false;
  return lk_summaries_differ(lk_summarize(&a), lk_summarize(&b));
}

/* A lookup or slice may leave the size out, as shape[1] does. Only the comparison can tell. */
static bool passes_size_on(const lk_node *folded, const bool *follows) {
  if (!folded || folded->op == &lk_op_slice || folded->op == &lk_op_gather) return false;
  for (int i = 0; i < folded->input_count; i++)
    if (follows[folded->inputs[i]]) return true;
  return false;
}

const bool *lk_follow_batch_size(const lk_graph *model, const lk_graph *probe,
                                 const lk_graph *other) {
  bool *follows = lk_arena_alloc(probe->arena, (size_t)probe->value_count, sizeof *follows);
  if (!follows) return NULL;
  for (lk_value value = 1; value < model->value_count; value++)
    follows[probe->forms[value]] |= constants_differ(lk_constant_of(probe, probe->forms[value]),
                                                     lk_constant_of(other, other->forms[value]));
  for (lk_value value = 1; value < probe->value_count; value++)
    follows[value] |= passes_size_on(lk_info(probe, value)->folded_from, follows);
  return follows;
}
