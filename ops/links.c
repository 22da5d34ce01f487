/* link_indices(indices) -> last, previous: turns a scatter into gathers, which have one result
 * whatever the timing. Each row of the indices names places on an axis of attrs.end. `last` has,
 * per place, the last position in the row that names it; `previous` has, per position, the one
 * before it that names the same place. Both are int64, with -1 for none. */
#include "ops/ops.h"

static lk_status link_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE((in->dtype == LK_I64 || in->dtype == LK_I32) && in->shape.rank > 0,
             "the indices must be rows of int32 or int64, not %s%s", lk_dtype_name(in->dtype),
             LK_SHOW(in->shape));
  out[0] = out[1] = (lk_type){LK_I64, in->shape};
  out[0].shape.dims[in->shape.rank - 1] = node->attrs.end;
  return LK_OK;
}

lk_status lk_link_row(const lk_lookup *lookup, const void *indices, size_t row, int64_t *last,
                      int64_t *previous) {
  last += row * lookup->dim;
  size_t first = row * lookup->index_count;
  for (size_t place = 0; place < lookup->dim; place++)
    last[place] = -1;
  for (size_t i = 0; i < lookup->index_count; i++) {
    size_t place = 0;
    LK_TRY(lk_resolve_index(lk_load_integer(indices, lookup->index_dtype, first + i),
                            (int64_t)lookup->dim, &place));
    previous[first + i] = last[place];
    last[place] = (int64_t)i;
  }
  return LK_OK;
}

lk_lookup lk_links_of(const lk_node *node, const lk_type *indices) {
  int last = indices->shape.rank - 1;
  return (lk_lookup){.rows = lk_span(&indices->shape, 0, last),
                     .dim = (size_t)node->attrs.end,
                     .index_count = (size_t)indices->shape.dims[last],
                     .index_dtype = indices->dtype};
}

static lk_status link_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_lookup lookup = lk_links_of(node, &in->type);
  for (size_t row = 0; row < lookup.rows; row++)
    LK_TRY(lk_link_row(&lookup, in->data, row, out[0].data, out[1].data));
  return LK_OK;
}

const lk_op_def lk_op_link_indices = {
    .name = "link_indices",
    .input_count = 1,
    .output_count = 2,
    .infer = link_infer,
    .reference = link_reference,
    .sample_axis = lk_rows_sample_axis,
};
