/* The optimizer's ops, on flat vectors. They follow PyTorch's SGD, Adam and AdamW. */
#include "ops/ops.h"
#include "ops/shared/scalar_formulas.h"

/* ---- sum_squares(x) -> float64 [1] ---- */

static lk_status sum_squares_infer(lk_node *node, const lk_type *in, lk_type *out) {
  *out = (lk_type){LK_F64, LK_SHAPE(1)};
  LK_TRY(lk_require_rank(in, 1, "the input"));
  return lk_require_float(in, "the input");
}

static void sum_squares_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value x = lk_cast(g, node->inputs[0], LK_F64);
  out[0] = lk_sum_axes(g, lk_mul(g, x, x), ~0U, 1);
}

const lk_op_def lk_op_sum_squares = {
    .name = "sum_squares",
    .input_count = 1,
    .output_count = 1,
    .infer = sum_squares_infer,
    .expand = sum_squares_expand,
};

/* ---- update: see update.h ---- */

static lk_status update_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(node->input_count > LK_UPDATE_GRADIENTS, "there is no gradient");
  const lk_type *master = &in[LK_UPDATE_MASTER];
  LK_TRY(lk_require_type(&in[LK_UPDATE_FACTORS], LK_F64, LK_SHAPE(LK_FACTOR_COUNT), "the factors"));
  LK_TRY(lk_require_type(&in[LK_UPDATE_SQUARES], LK_F64, LK_SHAPE(LK_UNKNOWN), "the squares"));
  LK_TRY(lk_require_rank(master, 1, "the weights"));
  for (int i = LK_UPDATE_COPY; i < node->input_count; i++)
    LK_TRY(lk_require_type(&in[i], master->dtype, master->shape, "each vector"));
  return LK_OK;
}

static lk_status update_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  const lk_update_rule *rule = node->attrs.data;
  const lk_tensor *squares = &in[LK_UPDATE_SQUARES];
  const lk_tensor *moments = &in[LK_UPDATE_FIRST_MOMENT];
  lk_update_terms terms =
      lk_update_terms_of(rule, in[LK_UPDATE_FACTORS].data, squares->data, lk_size(squares));
  if (terms.skips) return LK_OK;
  for (size_t i = 0; i < lk_size(&in[LK_UPDATE_MASTER]); i++) {
    double gradient = 0;
    for (int k = LK_UPDATE_GRADIENTS; k < node->input_count; k++)
      gradient += lk_get(&in[k], i);
    double first = moments[0].data ? lk_get(&moments[0], i) : 0;
    double second = moments[1].data ? lk_get(&moments[1], i) : 0;
    double weight = lk_get(&in[LK_UPDATE_MASTER], i);
    weight = rule->is_adam ? lk_real_adam(&terms, weight, gradient, &first, &second)
                           : lk_real_sgd(&terms, weight, gradient, &first);
    double written[] = {weight, weight, first, second};
    for (int k = LK_UPDATE_MASTER; k < LK_UPDATE_GRADIENTS; k++)
      if (in[k].data) lk_set(&in[k], i, written[k - LK_UPDATE_MASTER]);
  }
  return LK_OK;
}

enum {
  OPTIONAL_STATE =
      LK_BIT(LK_UPDATE_COPY) | LK_BIT(LK_UPDATE_FIRST_MOMENT) | LK_BIT(LK_UPDATE_SECOND_MOMENT)
};

const lk_op_def lk_op_update = {
    .name = "update",
    .input_count = LK_VARIADIC,
    .traits = LK_EFFECT,
    .optional_inputs = LK_BIT(LK_UPDATE_SQUARES) | OPTIONAL_STATE,
    .infer = update_infer,
    .reference = update_reference,
    .written_inputs = LK_BIT(LK_UPDATE_MASTER) | OPTIONAL_STATE,
};
