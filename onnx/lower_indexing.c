/* ONNX's gathers and scatters. Each becomes a lookup along one axis, whose leading axes have
 * indices of their own; so a sample axis among those stays one. */
#include "onnx/builders.h"
#include "onnx/lower.h"

static lk_value gather_batched(lk_graph *g, lk_value table, lk_value indices, int axis) {
  return lk_emit(g, &lk_op_gather, &(lk_attrs){.axis = axis, .batched = true},
                 LK_INPUTS(table, indices));
}

/* ---- Gather ----
 * TorchScript writes x[arange(len(x)), i], and dynamo writes as_strided(), as a lookup in the
 * flattened batch. That would seem to mix the samples, so each is given its own table again. */

/* Whether `indices` are constant, and on each step of axis 0 are those before plus `pitch`. */
static bool steps_by(const lk_graph *g, lk_value indices, int64_t samples, int64_t pitch,
                     int64_t below) {
  lk_tensor list = lk_constant_of(g, indices);
  size_t each = lk_size(&list) / (size_t)samples;
  bool steps = list.data && !lk_is_float(list.type.dtype) && lk_dim(g, indices, 0) == samples;
  for (size_t i = 0, count = lk_size(&list); steps && i < count; i++) {
    int64_t index = lk_get_integer(&list, i);
    steps =
        i < each ? index >= 0 && index < below : index == lk_get_integer(&list, i - each) + pitch;
  }
  return steps;
}

/* LK_NO_VALUE unless each sample reads its own run of the rows of x. */
static lk_value gather_own_rows(lk_graph *g, lk_value x, lk_value indices) {
  lk_shape shape = lk_shape_of(g, x);
  int64_t samples = lk_dim(g, indices, 0);
  const lk_node *flatten = lk_made_by(g, x, &lk_op_reshape);
  if (!flatten || samples < 2 || lk_dim(g, flatten->inputs[0], 0) != samples ||
      shape.dims[0] % samples != 0 || shape.rank == LK_MAX_RANK)
    return LK_NO_VALUE;
  int64_t pitch = shape.dims[0] / samples;
  memmove(shape.dims + 1, shape.dims, (size_t)shape.rank++ * sizeof(int64_t));
  shape.dims[0] = samples;
  shape.dims[1] = pitch;
  if (steps_by(g, indices, samples, pitch, pitch)) {
    lk_value tables = lk_reshape(g, x, shape);
    return lk_gather(g, tables, lk_entry_of(g, indices, 0, 0), 1);
  }
  const lk_node *sum = g->as_written ? NULL : lk_made_by(g, indices, &lk_op_add);
  for (int side = 0; sum && side < 2; side++) {
    lk_value starts = sum->inputs[side];
    if (lk_rank_of(g, starts) != lk_rank_of(g, indices) || !steps_by(g, starts, samples, pitch, 1))
      continue;
    lk_value own = lk_expand(g, sum->inputs[1 - side], lk_shape_of(g, indices));
    return gather_batched(g, lk_reshape(g, x, shape), own, 1);
  }
  return LK_NO_VALUE;
}

static lk_status lower_gather(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value indices = lk_onnx_input(call, 1);
  int axis = 0;
  LK_TRY(lk_onnx_axis(call, 0, lk_rank_of(g, call->inputs[0]), &axis));
  lk_value own = axis == 0 ? gather_own_rows(g, call->inputs[0], indices) : LK_NO_VALUE;
  return lk_onnx_give(call, own ? own : lk_gather(g, call->inputs[0], indices, axis));
}

/* ---- Writing rows into a table ---- */

/* `indices` has the table's axes before `axis`, and then one for the rows. */
typedef struct scattering {
  lk_value table, indices, rows;
  int axis;
  const lk_op_def *join; /* NULL overwrites, and the last row for a place wins. */
} scattering;

static lk_status read_join(const lk_onnx_call *call, const lk_op_def **out) {
  static const char *const names[] = {"none", "add", "mul", "max", "min", NULL};
  static const lk_op_def *const joins[] = {NULL, &lk_op_add, &lk_op_mul, &lk_op_maximum,
                                           &lk_op_minimum};
  int choice = 0;
  LK_TRY(lk_onnx_choice(call, "reduction", names, &choice));
  *out = joins[choice];
  return LK_OK;
}

/* Each of `into`, joined with the row that its link names; a link of -1 names none. */
static lk_value join_linked(lk_graph *g, const scattering *by, lk_value into, lk_value rows,
                            lk_value links) {
  lk_value is_alone = lk_align(g, lk_is_negative(g, links), 0, lk_rank_of(g, into));
  lk_value linked = gather_batched(g, rows, links, by->axis);
  if (by->join) linked = lk_emit(g, by->join, NULL, LK_INPUTS(into, linked));
  return lk_where(g, is_alone, into, linked);
}

static lk_value scatter(lk_graph *g, const scattering *by) {
  lk_shape shape = lk_shape_of(g, by->table);
  if (lk_size_of(g, by->rows) == 0) return by->table;
  if (by->join == &lk_op_add && lk_dtype_of(g, by->table) == LK_F32) {
    lk_attrs attrs = {.axis = by->axis, .batched = true, .shape = shape};
    return lk_emit(g, &lk_op_scatter_add, &attrs, LK_INPUTS(by->rows, by->indices, by->table));
  }
  enum { LAST, PREVIOUS };
  lk_value links[2];
  lk_emit_all(g, &lk_op_link_indices, &(lk_attrs){.end = shape.dims[by->axis]},
              LK_INPUTS(by->indices), links);
  /* The rows for one place form a list. Each round doubles the stretch that a row has taken in. */
  lk_value rows = by->rows;
  for (int64_t reach = 1; by->join && reach < lk_dim(g, by->indices, -1); reach *= 2) {
    lk_value previous = links[PREVIOUS];
    rows = join_linked(g, by, rows, rows, previous);
    lk_value further = gather_batched(g, previous, previous, by->axis);
    links[PREVIOUS] = lk_where(g, lk_is_negative(g, previous), previous, further);
  }
  return join_linked(g, by, by->table, rows, links[LAST]);
}

/* ---- An index per element ---- */

static lk_status read_element_axis(const lk_onnx_call *call, int *axis) {
  lk_shape data = lk_shape_of(call->g, call->inputs[0]);
  lk_shape indices = lk_shape_of(call->g, lk_onnx_input(call, 1));
  LK_TRY(lk_onnx_axis(call, 0, data.rank, axis));
  bool fits = indices.rank == data.rank;
  for (int other = 0; fits && other < data.rank; other++)
    fits = other == *axis || indices.dims[other] <= data.dims[other];
  LK_REQUIRE(fits, "the indices %s must have the rank of %s, and be no larger but on axis %d",
             LK_SHOW(indices), LK_SHOW(data), *axis);
  return LK_OK;
}

/* The part of the data that the indices cover on the first `count` axes, other than `axis`. */
static lk_value covered_part(const lk_onnx_call *call, int axis, int count) {
  lk_value data = call->inputs[0];
  for (int other = 0; other < count; other++)
    if (other != axis)
      data = lk_slice(call->g, data, other, 0, lk_dim(call->g, call->inputs[1], other), 1);
  return data;
}

static lk_status lower_gather_elements(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  int axis = 0;
  LK_TRY(read_element_axis(call, &axis));
  lk_value table = covered_part(call, axis, lk_rank_of(g, call->inputs[0]));
  table = lk_move_axis(g, table, axis, -1);
  lk_value taken = lk_take_along_last(g, table, lk_move_axis(g, call->inputs[1], axis, -1));
  return lk_onnx_give(call, lk_move_axis(g, taken, -1, axis));
}

static lk_status require_updates(const lk_onnx_call *call, lk_shape shape) {
  LK_REQUIRE(lk_onnx_input(call, 2), "it has no updates");
  return lk_require_type(&lk_info(call->g, call->inputs[2])->type,
                         lk_dtype_of(call->g, call->inputs[0]), shape, "the updates");
}

static lk_status lower_scatter_elements(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  int rank = lk_rank_of(g, call->inputs[0]);
  int axis = 0;
  scattering by = {.axis = rank - 1};
  LK_TRY(read_element_axis(call, &axis));
  LK_TRY(require_updates(call, lk_shape_of(g, call->inputs[1])));
  LK_TRY(read_join(call, &by.join));
  by.table = lk_move_axis(g, covered_part(call, axis, rank), axis, -1);
  by.indices = lk_move_axis(g, call->inputs[1], axis, -1);
  by.rows = lk_move_axis(g, call->inputs[2], axis, -1);
  lk_value y = lk_move_axis(g, scatter(g, &by), -1, axis);
  for (int other = rank - 1; other >= 0; other--) {
    int64_t covered = lk_dim(g, y, other);
    if (covered == lk_dim(g, call->inputs[0], other)) continue;
    lk_value rest = lk_slice(g, covered_part(call, axis, other), other, covered, INT64_MAX, 1);
    y = lk_concat(g, LK_INPUTS(y, rest), other);
  }
  return lk_onnx_give(call, y);
}

/* ---- A tuple of indices per row ---- */

/* The data with its indexed axes merged into axis `batch`, and one index into that per tuple. */
typedef struct tuples {
  lk_value table, indices;
  int batch;
  lk_shape rows; /* The shape of what they name. */
} tuples;

/* Column `column` of the tuples. Where they are joined from parts, that part alone. */
static lk_value column_of(lk_graph *g, lk_value indices, int column) {
  int last = lk_rank_of(g, indices) - 1;
  const lk_node *joined = lk_made_by(g, indices, &lk_op_concat);
  bool is_part =
      joined && joined->attrs.axis == last && joined->input_count == lk_dim(g, indices, last);
  for (int i = 0; is_part && i < joined->input_count; i++)
    is_part = lk_dim(g, joined->inputs[i], last) == 1;
  lk_value part =
      is_part ? joined->inputs[column] : lk_slice(g, indices, last, column, column + 1, 1);
  return lk_drop_axis(g, part, last);
}

/* Whether each tuple's first index is its own place on axis 0, as in x[arange(len(x)), ...]. */
static bool indexes_own_sample(lk_graph *g, lk_value data, lk_value indices) {
  int64_t samples = lk_dim(g, data, 0);
  if (lk_rank_of(g, indices) < 2 || lk_dim(g, indices, -1) < 2 || lk_dim(g, indices, 0) != samples)
    return false;
  lk_tensor first = lk_constant_of(g, column_of(g, indices, 0));
  size_t each = lk_span(&first.type.shape, 1, first.type.shape.rank);
  size_t count = lk_size(&first);
  for (size_t i = 0; first.data && i < count; i++)
    if (lk_get_integer(&first, i) != (int64_t)(i / each)) return false;
  return first.data != NULL;
}

static lk_status read_tuples(const lk_onnx_call *call, tuples *out) {
  lk_graph *g = call->g;
  lk_value indices = lk_onnx_input(call, 1);
  lk_shape data = lk_shape_of(g, call->inputs[0]);
  lk_shape given = lk_shape_of(g, indices);
  int64_t batch = lk_integer_attribute(call->proto, "batch_dims", 0);
  int64_t depth = lk_dim(g, indices, -1);
  LK_REQUIRE(batch >= 0 && batch < given.rank && batch + depth <= data.rank,
             "the indices %s do not fit %s", LK_SHOW(given), LK_SHOW(data));
  int end = (int)(batch + depth);
  LK_REQUIRE(given.rank - 1 + data.rank - end <= LK_MAX_RANK, "it needs more than %d axes",
             LK_MAX_RANK);
  *out = (tuples){.batch = (int)batch, .rows = given};
  out->rows.rank--;
  if (depth == 0) out->indices = lk_filled(g, LK_I64, out->rows, 0);
  for (int axis = end; axis < data.rank; axis++)
    out->rows.dims[out->rows.rank++] = data.dims[axis];
  if (batch == 0 && indexes_own_sample(g, call->inputs[0], indices)) out->batch = 1;

  out->table = lk_merge_axes(g, call->inputs[0], out->batch, end);
  for (int axis = out->batch; axis < end; axis++) {
    lk_value offsets = column_of(g, indices, axis - (int)batch);
    /* Looking the offset up wraps a negative index, and refuses one outside its own axis. */
    int64_t stride = (int64_t)lk_span(&data, axis + 1, end);
    if (end - out->batch > 1)
      offsets = lk_gather(g, lk_positions(g, LK_I64, data.dims[axis], stride), offsets, 0);
    out->indices = out->indices ? lk_add(g, out->indices, offsets) : offsets;
  }
  return LK_OK;
}

static lk_status lower_gather_nd(const lk_onnx_call *call) {
  tuples from;
  LK_TRY(read_tuples(call, &from));
  return lk_onnx_give(call, gather_batched(call->g, from.table, from.indices, from.batch));
}

static lk_status lower_scatter_nd(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  tuples to;
  LK_TRY(read_tuples(call, &to));
  LK_TRY(require_updates(call, to.rows));
  scattering by = {.table = to.table, .axis = to.batch};
  LK_TRY(read_join(call, &by.join));
  int end = lk_rank_of(g, to.indices);
  by.indices = lk_merge_axes(g, to.indices, to.batch, end);
  by.rows = lk_merge_axes(g, call->inputs[2], to.batch, end);
  return lk_onnx_give(call, lk_reshape(g, scatter(g, &by), lk_shape_of(g, call->inputs[0])));
}

/* ---- The others ---- */

static lk_status lower_one_hot(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value values = lk_onnx_input(call, 2);
  int rank = lk_rank_of(g, call->inputs[0]) + 1;
  int axis = 0;
  double depth = 0;
  LK_TRY(lk_onnx_axis(call, -1, rank, &axis));
  LK_TRY(lk_onnx_scalar(call, 1, "depth", &depth));
  LK_REQUIRE(depth >= 1 && depth < 0x1p48, "its depth must be at least 1");
  LK_REQUIRE(lk_rank_of(g, values) == 1 && lk_size_of(g, values) == 2, "it needs two values");
  lk_value indices = lk_add_axis(g, lk_cast(g, call->inputs[0], LK_I64), axis);
  if (call->opset >= 11) {
    lk_value wrapped = lk_shift(g, indices, depth);
    indices = lk_where(g, lk_is_negative(g, indices), wrapped, indices);
  }
  lk_value places = lk_align(g, lk_positions(g, LK_I64, (int64_t)depth, 1), axis, rank);
  lk_value off = lk_slice(g, values, 0, 0, 1, 1);
  lk_value on = lk_slice(g, values, 0, 1, 2, 1);
  return lk_onnx_give(call, lk_where(g, lk_equal(g, indices, places), on, off));
}

static lk_status lower_reverse_sequence(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  int64_t batch_axis = lk_integer_attribute(call->proto, "batch_axis", 1);
  int64_t time_axis = lk_integer_attribute(call->proto, "time_axis", 0);
  LK_REQUIRE(lk_rank_of(g, call->inputs[0]) >= 2 && (batch_axis == 0 || batch_axis == 1) &&
                 time_axis == 1 - batch_axis,
             "its batch and time axes must be the first two");
  lk_value x = lk_move_axis(g, call->inputs[0], (int)batch_axis, 0);
  lk_value lengths = lk_reshape(g, lk_onnx_input(call, 1), LK_SHAPE(lk_dim(g, x, 0), 1));
  lk_value times = lk_positions(g, LK_I64, lk_dim(g, x, 1), 1);
  lk_value opposite = lk_sub(g, lk_shift(g, lengths, -1), times);
  lk_value sources = lk_where(g, lk_less(g, times, lengths), opposite, times);
  return lk_onnx_give(call, lk_move_axis(g, gather_batched(g, x, sources, 1), 0, (int)batch_axis));
}

/* Writes each sample's update into its cache, from that sample's own position on. */
static lk_status lower_tensor_scatter(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value cache = call->inputs[0];
  int axis = 0;
  LK_TRY(lk_onnx_axis(call, -2, lk_rank_of(g, cache), &axis));
  lk_shape update = lk_shape_of(g, cache);
  update.dims[axis] = lk_dim(g, lk_onnx_input(call, 1), axis);
  LK_REQUIRE(axis > 0 && lk_onnx_input(call, 1), "it needs an update, on an axis after the first");
  LK_TRY(lk_require_type(&lk_info(g, call->inputs[1])->type, lk_dtype_of(g, cache), update,
                         "the update"));
  lk_shape column = LK_SHAPE(update.dims[0], 1);
  lk_value starts = lk_onnx_input(call, 2) ? lk_reshape(g, call->inputs[2], column)
                                           : lk_filled(g, LK_I64, column, 0);
  scattering by = {.table = lk_move_axis(g, cache, axis, 1), .axis = 1};
  by.rows = lk_move_axis(g, call->inputs[1], axis, 1);
  by.indices = lk_add(g, starts, lk_positions(g, LK_I64, update.dims[axis], 1));
  int wraps = 0;
  LK_TRY(lk_onnx_choice(call, "mode", (const char *[]){"linear", "circular", NULL}, &wraps));
  if (wraps)
    by.indices = lk_mod(g, by.indices, lk_scalar(g, LK_I64, (double)lk_dim(g, cache, axis)));
  return lk_onnx_give(call, lk_move_axis(g, scatter(g, &by), 1, axis));
}

const lk_onnx_op lk_onnx_indexing_ops[] = {
    {"Gather", lower_gather},
    {"GatherElements", lower_gather_elements},
    {"GatherND", lower_gather_nd},
    {"Scatter", lower_scatter_elements},
    {"ScatterElements", lower_scatter_elements},
    {"ScatterND", lower_scatter_nd},
    {"TensorScatter", lower_tensor_scatter},
    {"OneHot", lower_one_hot},
    {"ReverseSequence", lower_reverse_sequence},
    {0},
};
