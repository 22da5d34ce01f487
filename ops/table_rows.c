/* Ops that change some rows of a stored matrix. Of the rows that their indices name, they take only
 * those from attrs.start up to attrs.end. */
#include "ops/ops.h"

enum { TABLE, INDICES, ROWS };

static lk_status rows_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(&in[TABLE], "the table"));
  LK_TRY(lk_require_rank(&in[TABLE], 2, "the table"));
  LK_TRY(lk_require_type(&in[INDICES], LK_I64, LK_SHAPE(LK_UNKNOWN), "the indices"));
  if (node->input_count <= ROWS) return LK_OK;
  lk_shape rows = LK_SHAPE(in[INDICES].shape.dims[0], in[TABLE].shape.dims[1]);
  return lk_require_type(&in[ROWS], in[TABLE].dtype, rows, "the rows");
}

static lk_status rows_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  const lk_tensor *table = &in[TABLE];
  size_t width = (size_t)table->type.shape.dims[1];
  for (size_t i = 0; i < lk_size(&in[INDICES]); i++) {
    size_t row = 0;
    LK_TRY(lk_resolve_index(lk_get_integer(&in[INDICES], i), table->type.shape.dims[0], &row));
    if ((int64_t)row < node->attrs.start || (int64_t)row >= node->attrs.end) continue;
    for (size_t column = 0; column < width; column++) {
      size_t place = row * width + column;
      bool adds = node->input_count > ROWS;
      lk_set(table, place, adds ? lk_get(table, place) + lk_get(&in[ROWS], i * width + column) : 0);
    }
  }
  return LK_OK;
}

#define ROW_EFFECT(op, arity)                                                                      \
  const lk_op_def lk_op_##op = {.name = #op,                                                       \
                                .input_count = (arity),                                            \
                                .traits = LK_EFFECT,                                               \
                                .infer = rows_infer,                                               \
                                .reference = rows_reference,                                       \
                                .full_inputs = LK_BIT(TABLE),                                      \
                                .written_inputs = LK_BIT(TABLE)};

/* (table, indices, rows), in the order of the indices. */
ROW_EFFECT(add_rows, 3)
/* (table, indices). The range's other rows must be zeros already, so a kernel may write them. */
ROW_EFFECT(clear_rows, 2)
