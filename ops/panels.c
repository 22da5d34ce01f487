/* A matrix product's right factor, packed ahead in the order in which the CPU's registers take it.
 *
 * A matrix [depth, columns] becomes [columns / width, depth / word, width, word]: panels of `width`
 * columns, in which each `word` neighbours along the depth lie together. Panels may be deeper than
 * their matrix, and then end in zeros. */
#include "ops/ops.h"

enum { PANELS, WORDS, WIDTH, WORD, PANEL_RANK };

lk_status lk_require_panels(const lk_type *panels, const lk_type *matrix, bool transposed) {
  if (panels->dtype == LK_NO_DTYPE) return LK_OK;
  LK_TRY(lk_require_rank(panels, PANEL_RANK, "the panels"));
  const int64_t *dims = panels->shape.dims;
  LK_REQUIRE(lk_shape_is_known(&panels->shape) &&
                 matrix->shape.dims[transposed] <= dims[WORDS] * dims[WORD] &&
                 matrix->shape.dims[!transposed] == dims[PANELS] * dims[WIDTH],
             "the panels %s do not hold the matrix %s", LK_SHOW(panels->shape),
             LK_SHOW(matrix->shape));
  return lk_require_type(panels, matrix->dtype, panels->shape, "the panels");
}

size_t lk_place_in_panels(const lk_shape *panels, int64_t depth, int64_t column) {
  const int64_t *dims = panels->dims;
  int64_t word = column / dims[WIDTH] * dims[WORDS] + depth / dims[WORD];
  return (size_t)((word * dims[WIDTH] + column % dims[WIDTH]) * dims[WORD] + depth % dims[WORD]);
}

/* ---- pack_panels(b), with attrs.transpose_b, attrs.index as the width and attrs.step as the word
 */

static lk_status pack_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the factor"));
  LK_TRY(lk_require_rank(in, 2, "the factor"));
  int64_t depth = in->shape.dims[node->attrs.transpose_b];
  int64_t columns = in->shape.dims[!node->attrs.transpose_b];
  int64_t width = node->attrs.index;
  int64_t word = node->attrs.step;
  LK_REQUIRE(lk_shape_is_known(&in->shape) && width > 0 && word > 0 && columns % width == 0 &&
                 depth % word == 0,
             "%s does not split into whole panels", LK_SHOW(in->shape));
  *out = (lk_type){in->dtype, LK_SHAPE(columns / width, depth / word, width, word)};
  return LK_OK;
}

static void pack_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value b = node->inputs[0];
  if (node->attrs.transpose_b) b = lk_transpose(g, b, 2, (int[]){1, 0});
  int64_t width = node->attrs.index;
  int64_t word = node->attrs.step;
  b = lk_reshape(g, b, LK_SHAPE(lk_dim(g, b, 0) / word, word, lk_dim(g, b, 1) / width, width));
  out[0] = lk_transpose(g, b, PANEL_RANK, (int[]){2, 0, 3, 1});
}

const lk_op_def lk_op_pack_panels = {
    .name = "pack_panels",
    .input_count = 1,
    .output_count = 1,
    .infer = pack_infer,
    .expand = pack_expand,
    .input_layouts = {LK_MATRICES},
    .low_inputs = LK_BIT(0),
};

/* ---- panel_gemm(a, panels, bias, addend) ---- */

static lk_status product_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the left operand"));
  LK_TRY(lk_require_rank(in, 2, "the left operand"));
  LK_TRY(lk_require_rank(&in[1], PANEL_RANK, "the panels"));
  const int64_t *dims = in[1].shape.dims;
  int64_t columns = dims[PANELS] * dims[WIDTH];
  LK_TRY(lk_require_panels(&in[1], &(lk_type){in->dtype, LK_SHAPE(in->shape.dims[1], columns)},
                           false));
  *out = (lk_type){in->dtype, LK_SHAPE(in->shape.dims[0], columns)};
  return lk_check_epilogue(node, in, out);
}

static void product_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  const lk_value *in = node->inputs;
  lk_value b = lk_transpose(g, in[1], PANEL_RANK, (int[]){WORDS, WORD, PANELS, WIDTH});
  b = lk_slice(g, lk_flatten(g, b, 2), 0, 0, lk_dim(g, in[0], 1), 1);
  out[0] = lk_emit(g, &lk_op_gemm, NULL, LK_INPUTS(in[0], b, in[2], in[3]));
}

static double product_multiply_adds(const lk_graph *g, const lk_node *node) {
  return (double)lk_size_of(g, node->outputs[0]) * (double)lk_dim(g, node->inputs[0], 1);
}

const lk_op_def lk_op_panel_gemm = {
    .name = "panel_gemm",
    .input_count = 4,
    .output_count = 1,
    .optional_inputs = LK_BIT(2) | LK_BIT(3),
    .infer = product_infer,
    .expand = product_expand,
    .multiply_adds = product_multiply_adds,
    .input_layouts = {LK_MATRICES},
    .low_inputs = LK_BIT(0) | LK_BIT(1),
    .full_inputs = LK_BIT(2),
    .bias_input = 2,
    .bias_axis = -1,
    .addend_input = 3,
    .in_place_inputs = LK_BIT(3),
};

void lk_take_panels(lk_node *gemm, lk_value panels) {
  gemm->op = &lk_op_panel_gemm;
  gemm->attrs = (lk_attrs){0};
  gemm->inputs[1] = panels;
}
