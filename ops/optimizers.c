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
      LK_BIT(LK_UPDATE_COPY) | LK_BIT(LK_UPDATE_FIRST_MOMENT) | LK_BIT(LK_UPDATE_SECOND_MOMENT),
  OPTIONAL_INPUTS = LK_BIT(LK_UPDATE_SQUARES) | OPTIONAL_STATE,
  WRITTEN_INPUTS = LK_BIT(LK_UPDATE_MASTER) | OPTIONAL_STATE
};

const lk_op_def lk_op_update = {
    .name = "update",
    .input_count = LK_VARIADIC,
    .traits = LK_EFFECT,
    .optional_inputs = OPTIONAL_INPUTS,
    .infer = update_infer,
    .reference = update_reference,
    .written_inputs = WRITTEN_INPUTS,
};

/* ---- update_and_pack(panels, transposed panels, the inputs of update) ----
 * The vectors are rows of a matrix of attrs.shape, from row attrs.start on: whole bands, but for
 * the matrix's last. The new weights also go to their places in the panels; see panels.c. */

static lk_node without_panels(const lk_node *node) {
  lk_node update = *node;
  update.inputs += LK_PANEL_INPUTS;
  update.input_count -= LK_PANEL_INPUTS;
  return update;
}

static lk_status packing_infer(lk_node *node, const lk_type *in, lk_type *out) {
  lk_node update = without_panels(node);
  LK_TRY(update_infer(&update, in + LK_PANEL_INPUTS, out));
  const lk_type *master = &in[LK_PANEL_INPUTS + LK_UPDATE_MASTER];
  lk_type matrix = {master->dtype, node->attrs.shape};
  LK_TRY(lk_require_rank(&matrix, 2, "the matrix"));
  int64_t columns = LK_MAX(matrix.shape.dims[1], 1);
  int64_t end = node->attrs.start + master->shape.dims[0] / columns;
  LK_REQUIRE(master->shape.dims[0] % columns == 0 && node->attrs.start % LK_BAND_ROWS == 0 &&
                 end <= matrix.shape.dims[0] &&
                 (end % LK_BAND_ROWS == 0 || end == matrix.shape.dims[0]),
             "the weights are not whole bands of the matrix %s", LK_SHOW(matrix.shape));
  LK_TRY(lk_require_panels(&in[0], &matrix, false));
  return lk_require_panels(&in[1], &matrix, true);
}

static lk_status packing_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_node update = without_panels(node);
  LK_TRY(update_reference(&update, in + LK_PANEL_INPUTS, out));
  const lk_tensor *master = &in[LK_PANEL_INPUTS + LK_UPDATE_MASTER];
  int64_t columns = node->attrs.shape.dims[1];
  for (size_t i = 0; i < lk_size(master); i++) {
    int64_t at[] = {node->attrs.start + (int64_t)i / columns, (int64_t)i % columns};
    for (int k = 0; k < LK_PANEL_INPUTS; k++)
      if (in[k].data)
        lk_set(&in[k], lk_place_in_panels(&in[k].type.shape, at[k], at[!k]), lk_get(master, i));
  }
  return LK_OK;
}

const lk_op_def lk_op_update_and_pack = {
    .name = "update_and_pack",
    .input_count = LK_VARIADIC,
    .traits = LK_EFFECT,
    .optional_inputs = LK_BIT(0) | LK_BIT(1) | OPTIONAL_INPUTS << LK_PANEL_INPUTS,
    .infer = packing_infer,
    .reference = packing_reference,
    .written_inputs = LK_BIT(0) | LK_BIT(1) | WRITTEN_INPUTS << LK_PANEL_INPUTS,
};
