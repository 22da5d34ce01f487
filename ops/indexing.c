/* Ops that move elements between positions along one axis, attrs.axis. */
#include "ops/ops.h"

#include <inttypes.h>
#include <string.h>

/* ---- concat ---- */

static lk_status concat_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(node->input_count > 0, "there is nothing to join");
  LK_TRY(lk_resolve_axis(node->attrs.axis, in[0].shape.rank, &node->attrs.axis));
  int axis = node->attrs.axis;
  int64_t length = 0;
  *out = in[0];
  out->shape.dims[axis] = LK_UNKNOWN;
  for (int i = 0; i < node->input_count; i++) {
    LK_TRY(lk_require_type(&in[i], out->dtype, out->shape, "each part"));
    for (int other = 0; other < out->shape.rank; other++)
      if (other != axis && out->shape.dims[other] == LK_UNKNOWN)
        out->shape.dims[other] = in[i].shape.dims[other];
    int64_t dim = in[i].shape.dims[axis];
    length = length == LK_UNKNOWN || dim == LK_UNKNOWN ? LK_UNKNOWN : length + dim;
    LK_REQUIRE(length <= LK_MAX_ELEMENTS, "the result has more than 2^48 elements");
  }
  out->shape.dims[axis] = length;
  return LK_OK;
}

static lk_status concat_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_view to = lk_dense_view(&out->type.shape, NULL);
  for (int i = 0; i < node->input_count; i++) {
    lk_view from = lk_dense_view(&in[i].type.shape, NULL);
    lk_copy_strided(&in[i].type, out->data, &to, in[i].data, &from);
    to.offset += in[i].type.shape.dims[node->attrs.axis] * to.strides[node->attrs.axis];
  }
  return LK_OK;
}

static int concat_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return axis == node->attrs.axis && node->input_count > 1 ? LK_MIXES_SAMPLES : axis;
}

static void concat_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  int64_t start = 0;
  for (int i = 0; i < node->input_count; i++) {
    int64_t end = start + lk_dim(g, node->inputs[i], node->attrs.axis);
    dx[i] = lk_slice(g, dy, node->attrs.axis, start, end, 1);
    start = end;
  }
}

const lk_op_def lk_op_concat = {
    .name = "concat",
    .input_count = LK_VARIADIC,
    .output_count = 1,
    .traits = LK_ONE_DTYPE,
    .infer = concat_infer,
    .grad = concat_grad,
    .reference = concat_reference,
    .sample_axis = concat_sample_axis,
    .input_layouts = {LK_ANY_STRIDES},
    .output_layout = LK_ANY_STRIDES,
};

lk_value lk_concat(lk_graph *g, int count, const lk_value *parts, int axis) {
  return lk_emit(g, &lk_op_concat, &(lk_attrs){.axis = axis}, LK_MAX(count, 0), parts);
}

/* ---- unslice(x, addend): zeros of attrs.shape, with x where that slice would read ---- */

static lk_status unslice_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the part"));
  *out = (lk_type){in->dtype, node->attrs.shape};
  lk_type part;
  LK_TRY(lk_op_slice.infer(node, out, &part));
  LK_TRY(lk_require_type(in, part.dtype, part.shape, "the part"));
  return lk_check_epilogue(node, in, out);
}

static void start_from_addend(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  const lk_tensor *addend = &in[node->op->addend_input];
  if (addend->data)
    lk_convert(out->data, out->type.dtype, addend->data, addend->type.dtype, lk_size(out));
}

static lk_status unslice_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_view view = lk_dense_view(&out->type.shape, NULL);
  lk_op_slice.view(node, &out->type.shape, &in->type.shape, &view);
  start_from_addend(node, in, out);
  for (size_t i = 0; i < lk_size(in); i++) {
    size_t place = (size_t)lk_view_locate(&in->type.shape, &view, i);
    lk_set(out, place, lk_get(out, place) + lk_get(in, i));
  }
  return LK_OK;
}

static void unslice_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  dx[0] = lk_slice(g, dy, node->attrs.axis, node->attrs.start, node->attrs.end, node->attrs.step);
  dx[1] = dy;
}

static int unslice_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  return lk_op_slice.sample_axis(g, node, input, axis);
}

const lk_op_def lk_op_unslice = {
    .name = "unslice",
    .input_count = 2,
    .output_count = 1,
    .optional_inputs = LK_BIT(1),
    .infer = unslice_infer,
    .grad = unslice_grad,
    .reference = unslice_reference,
    .sample_axis = unslice_sample_axis,
    .input_layouts = {LK_ANY_STRIDES},
    .output_layout = LK_ANY_STRIDES,
    .addend_input = 1,
    .in_place_inputs = LK_BIT(1),
};

/* ---- gather(x, indices) ----
 * With attrs.batched, the indices start with x's axes before attrs.axis, and each index of those
 * has its own. */

lk_status lk_resolve_index(int64_t index, int64_t dim, size_t *out) {
  LK_REQUIRE(index >= -dim && index < dim, "index %" PRId64 " is outside an axis of %" PRId64,
             index, dim);
  *out = (size_t)(index < 0 ? index + dim : index);
  return LK_OK;
}

static lk_status gather_infer(lk_node *node, const lk_type *in, lk_type *out) {
  const lk_shape *table = &in[0].shape;
  const lk_shape *indices = &in[1].shape;
  LK_TRY(lk_resolve_axis(node->attrs.axis, table->rank, &node->attrs.axis));
  LK_REQUIRE(in[1].dtype == LK_I64 || in[1].dtype == LK_I32,
             "the indices must be int32 or int64, not %s", lk_dtype_name(in[1].dtype));
  int shared = node->attrs.batched ? node->attrs.axis : 0;
  for (int axis = 0; axis < shared; axis++)
    LK_REQUIRE(axis < indices->rank && lk_dims_agree(indices->dims[axis], table->dims[axis]),
               "the indices %s must start with the first %d dims of %s", LK_SHOW(*indices), shared,
               LK_SHOW(*table));
  LK_REQUIRE(table->rank + indices->rank - shared - 1 <= LK_MAX_RANK,
             "the result has more than %d axes", LK_MAX_RANK);
  *out = (lk_type){.dtype = in[0].dtype};
  for (int axis = 0; axis < table->rank; axis++) {
    if (axis != node->attrs.axis) out->shape.dims[out->shape.rank++] = table->dims[axis];
    for (int i = shared; axis == node->attrs.axis && i < indices->rank; i++)
      out->shape.dims[out->shape.rank++] = indices->dims[i];
  }
  return LK_OK;
}

lk_status lk_locate_rows(const lk_lookup *lookup, const void *indices, lk_range rows, size_t *out) {
  const lk_lookup own = *lookup;
  size_t table = rows.begin / own.index_count;
  size_t within = rows.begin % own.index_count;
  for (size_t row = rows.begin; row < rows.end; row++) {
    size_t place = own.is_batched ? row : within;
    int64_t index = 0;
    if (own.index_dtype == LK_I64) memcpy(&index, (const int64_t *)indices + place, sizeof index);
    if (own.index_dtype != LK_I64) index = lk_load_integer(indices, own.index_dtype, place);
    size_t position = (size_t)index;
    if (position >= own.dim) LK_TRY(lk_resolve_index(index, (int64_t)own.dim, &position));
    *out++ = (table * own.dim + position) * own.width;
    table += ++within == own.index_count;
    if (within == own.index_count) within = 0;
  }
  return LK_OK;
}

lk_lookup lk_lookup_of(const lk_node *node, const lk_shape *table, const lk_type *indices) {
  int axis = node->attrs.axis;
  size_t index_count =
      lk_span(&indices->shape, node->attrs.batched ? axis : 0, indices->shape.rank);
  return (lk_lookup){.rows = lk_span(table, 0, axis) * index_count,
                     .width = lk_span(table, axis + 1, table->rank),
                     .dim = (size_t)table->dims[axis],
                     .index_count = index_count,
                     .index_dtype = indices->dtype,
                     .is_batched = node->attrs.batched};
}

static lk_status gather_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_lookup lookup = lk_lookup_of(node, &in[0].type.shape, &in[1].type);
  size_t size = lk_dtype_size(out->type.dtype);
  for (size_t row = 0; row < lookup.rows; row++) {
    size_t from = 0;
    LK_TRY(lk_locate_rows(&lookup, in[1].data, (lk_range){row, row + 1}, &from));
    memcpy((char *)out->data + row * lookup.width * size, (char *)in[0].data + from * size,
           lookup.width * size);
  }
  return LK_OK;
}

static int gather_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  int shared = node->attrs.batched ? node->attrs.axis : 0;
  if (input == 1) return node->attrs.axis - shared + axis;
  if (axis == node->attrs.axis) return LK_MIXES_SAMPLES;
  return axis < node->attrs.axis ? axis : axis + lk_rank_of(g, node->inputs[1]) - shared - 1;
}

static void gather_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_attrs attrs = {.axis = node->attrs.axis,
                    .batched = node->attrs.batched,
                    .shape = lk_shape_of(g, node->inputs[0])};
  dx[0] = lk_emit(g, &lk_op_scatter_add, &attrs, LK_INPUTS(dy, node->inputs[1]));
}

const lk_op_def lk_op_gather = {
    .name = "gather",
    .input_count = 2,
    .output_count = 1,
    .traits = LK_ONE_DTYPE,
    .infer = gather_infer,
    .grad = gather_grad,
    .reference = gather_reference,
    .sample_axis = gather_sample_axis,
};

lk_value lk_gather(lk_graph *g, lk_value x, lk_value indices, int axis) {
  return lk_emit(g, &lk_op_gather, &(lk_attrs){.axis = axis}, LK_INPUTS(x, indices));
}

lk_value lk_take_along_last(lk_graph *g, lk_value x, lk_value indices) {
  return lk_emit(g, &lk_op_gather, &(lk_attrs){.axis = -1, .batched = true}, LK_INPUTS(x, indices));
}

/* ---- scatter_add(x, indices, addend): zeros of attrs.shape, plus x where a gather would read ----
 */

static lk_status scatter_add_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the rows"));
  *out = (lk_type){in->dtype, node->attrs.shape};
  lk_type rows;
  LK_TRY(gather_infer(node, (lk_type[]){*out, in[1]}, &rows));
  LK_TRY(lk_require_type(in, rows.dtype, rows.shape, "the rows"));
  return lk_check_epilogue(node, in, out);
}

static lk_status scatter_add_reference(const lk_node *node, const lk_tensor *in,
                                       const lk_tensor *out) {
  lk_lookup lookup = lk_lookup_of(node, &out->type.shape, &in[1].type);
  start_from_addend(node, in, out);
  for (size_t row = 0; row < lookup.rows; row++) {
    size_t to = 0;
    LK_TRY(lk_locate_rows(&lookup, in[1].data, (lk_range){row, row + 1}, &to));
    for (size_t i = 0; i < lookup.width; i++)
      lk_set(out, to + i, lk_get(out, to + i) + lk_get(in, row * lookup.width + i));
  }
  return LK_OK;
}

static void scatter_add_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  dx[0] = lk_emit(g, &lk_op_gather, &node->attrs, LK_INPUTS(dy, node->inputs[1]));
  dx[2] = dy;
}

/* The samples stay where they are, if that is before the axis that is indexed. */
static int scatter_add_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  if (input == 2) return axis == node->attrs.axis ? LK_MIXES_SAMPLES : axis;
  return axis < node->attrs.axis && (input == 0 || node->attrs.batched) ? axis : LK_MIXES_SAMPLES;
}

const lk_op_def lk_op_scatter_add = {
    .name = "scatter_add",
    .input_count = 3,
    .output_count = 1,
    .optional_inputs = LK_BIT(2),
    .infer = scatter_add_infer,
    .grad = scatter_add_grad,
    .reference = scatter_add_reference,
    .sample_axis = scatter_add_sample_axis,
    .addend_input = 2,
    .in_place_inputs = LK_BIT(2),
};
