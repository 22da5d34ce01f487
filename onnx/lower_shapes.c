/* ONNX's ops on shapes and positions. */
#include "onnx/builders.h"
#include "onnx/lower.h"

#include <inttypes.h>
#include <math.h>

static lk_status lower_shape(const lk_onnx_call *call) {
  lk_shape shape = lk_shape_of(call->g, call->inputs[0]);
  lk_value dims = lk_constant(call->g, LK_I64, LK_SHAPE(shape.rank), shape.dims);
  return lk_onnx_give(call,
                      lk_slice(call->g, dims, 0, lk_integer_attribute(call->proto, "start", 0),
                               lk_integer_attribute(call->proto, "end", INT64_MAX), 1));
}

static lk_status lower_constant_of_shape(const lk_onnx_call *call) {
  lk_shape shape;
  LK_TRY(lk_onnx_shape(call, 0, &shape));
  const Pb__Attribute *attribute = lk_find_attribute(call->proto, "value");
  lk_tensor value = {{.dtype = LK_F32}, (float[]){0}};
  if (attribute && attribute->tensor)
    LK_TRY(lk_decode_tensor(attribute->tensor, NULL, call->g->arena, &value));
  LK_REQUIRE(lk_size(&value) == 1, "its value must be one number");
  return lk_onnx_give(
      call,
      lk_expand(call->g, lk_constant(call->g, value.type.dtype, (lk_shape){0}, value.data), shape));
}

/* Positions, as in torch.arange(length). They are worked out in double, and so exact to 2^53. */
static lk_status lower_range(const lk_onnx_call *call) {
  enum { MAX_COUNT = 1 << 26 };
  double start = 0;
  double limit = NAN;
  double delta = NAN;
  LK_TRY(lk_onnx_scalar(call, 0, "start", &start));
  LK_TRY(lk_onnx_scalar(call, 1, "limit", &limit));
  LK_TRY(lk_onnx_scalar(call, 2, "delta", &delta));
  lk_dtype dtype = lk_dtype_of(call->g, call->inputs[0]);
  double count = ceil((limit - start) / delta);
  LK_REQUIRE(delta != 0 && count <= MAX_COUNT,
             "it needs a limit and a delta that give at most %d elements", MAX_COUNT);
  if (!lk_is_float(dtype) && fmax(fabs(start), fabs(limit)) >= 0x1p53)
    return lk_fail(LK_UNSUPPORTED, "it is supported on integers below 2^53 only");
  lk_tensor range = {{dtype, LK_SHAPE((int64_t)fmax(count, 0))}, NULL};
  range.data = lk_arena_alloc(call->g->arena, lk_type_bytes(&range.type), 1);
  LK_ALLOCATED(range.data);
  for (size_t i = 0; i < lk_size(&range); i++)
    lk_set(&range, i, start + (double)i * delta);
  return lk_onnx_give(call, lk_graph_add_constant(call->g, &range.type, range.data));
}

static lk_status lower_reshape(const lk_onnx_call *call) {
  lk_shape shape;
  LK_TRY(lk_onnx_shape(call, 1, &shape));
  for (int axis = 0; axis < shape.rank && !lk_integer_attribute(call->proto, "allowzero", 0);
       axis++)
    if (shape.dims[axis] == 0) shape.dims[axis] = LK_SAME_DIM;
  return lk_onnx_give(call, lk_reshape(call->g, call->inputs[0], shape));
}

static lk_status lower_expand(const lk_onnx_call *call) {
  lk_shape shape;
  LK_TRY(lk_onnx_shape(call, 1, &shape));
  return lk_onnx_give(call, lk_expand(call->g, call->inputs[0], shape));
}

static lk_status lower_flatten(const lk_onnx_call *call) {
  int axis = lk_rank_of(call->g, call->inputs[0]);
  if (lk_integer_attribute(call->proto, "axis", 1) != axis)
    LK_TRY(lk_onnx_axis(call, 1, axis, &axis));
  return lk_onnx_give(call, lk_flatten(call->g, call->inputs[0], axis));
}

static lk_status lower_squeeze(const lk_onnx_call *call) {
  lk_shape from = lk_shape_of(call->g, call->inputs[0]);
  lk_attrs listed = {0};
  LK_TRY(lk_onnx_axes(call, 1, "axes", from.rank, &listed.axis_count, listed.axes));
  return lk_onnx_give(call, lk_squeeze(call->g, call->inputs[0], listed.axis_count, listed.axes));
}

static lk_status lower_unsqueeze(const lk_onnx_call *call) {
  lk_shape from = lk_shape_of(call->g, call->inputs[0]);
  lk_integers given;
  LK_TRY(lk_onnx_integers(call, 1, "axes", &given));
  lk_shape to = {.rank = from.rank + LK_MIN(given.count, LK_MAX_RANK + 1)};
  lk_attrs listed = {0};
  LK_TRY(lk_onnx_axes(call, 1, "axes", to.rank, &listed.axis_count, listed.axes));
  unsigned added = listed.axis_count ? lk_reduced_axes(&listed, to.rank) : 0;
  for (int axis = 0, next = 0; axis < to.rank; axis++)
    to.dims[axis] = added & LK_BIT(axis) ? 1 : from.dims[next++];
  return lk_onnx_give(call, lk_reshape(call->g, call->inputs[0], to));
}

static lk_status lower_transpose(const lk_onnx_call *call) {
  int rank = lk_rank_of(call->g, call->inputs[0]);
  int count = 0;
  int order[LK_MAX_RANK];
  LK_TRY(lk_onnx_axes(call, -1, "perm", rank, &count, order));
  for (int axis = 0; count == 0 && axis < rank; axis++)
    order[axis] = rank - 1 - axis;
  return lk_onnx_give(call, lk_transpose(call->g, call->inputs[0], count ? count : rank, order));
}

static lk_status lower_slice(const lk_onnx_call *call) {
  lk_value x = call->inputs[0];
  lk_integers starts;
  lk_integers ends;
  lk_integers steps;
  int count = 0;
  int axes[LK_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
  LK_TRY(lk_onnx_integers(call, 1, "starts", &starts));
  LK_TRY(lk_onnx_integers(call, 2, "ends", &ends));
  LK_TRY(lk_onnx_axes(call, 3, "axes", lk_rank_of(call->g, x), &count, axes));
  LK_TRY(lk_onnx_integers(call, 4, "steps", &steps));
  LK_REQUIRE(starts.count <= LK_MAX_RANK && ends.count == starts.count &&
                 (!count || count == starts.count) &&
                 (!steps.is_given || steps.count == starts.count),
             "its starts, ends, axes and steps differ in length");
  for (int i = 0; i < starts.count; i++) {
    int64_t step = steps.is_given ? steps.values[i] : 1;
    /* Going backwards from before the start, ONNX still takes element 0, where Python takes none.
     */
    int64_t start = starts.values[i] < -lk_dim(call->g, x, axes[i]) ? 0 : starts.values[i];
    x = lk_slice(call->g, x, axes[i], start, ends.values[i], step);
  }
  return lk_onnx_give(call, x);
}

static lk_status lower_concat(const lk_onnx_call *call) {
  int axis = 0;
  LK_TRY(lk_onnx_axis(call, 0, lk_rank_of(call->g, call->inputs[0]), &axis));
  return lk_onnx_give(call, lk_concat(call->g, call->input_count, call->inputs, axis));
}

static lk_status lower_size(const lk_onnx_call *call) {
  return lk_onnx_give(call,
                      lk_scalar(call->g, LK_I64, (double)lk_size_of(call->g, call->inputs[0])));
}

/* Each axis is repeated as a view with a new axis before it, and the two are then merged. */
static lk_status lower_tile(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  lk_integers repeats;
  LK_TRY(lk_onnx_integers(call, 1, "repeats", &repeats));
  LK_REQUIRE(repeats.count == lk_rank_of(g, x), "it has %d repeats for %d axes", repeats.count,
             lk_rank_of(g, x));
  for (int axis = repeats.count - 1; axis >= 0; axis--) {
    int64_t count = repeats.values[axis];
    LK_REQUIRE(count >= 0, "its repeats must not be negative");
    if (count == 1) continue;
    bool needs_axis = lk_dim(g, x, axis) != 1;
    if (needs_axis) x = lk_add_axis(g, x, axis);
    lk_shape repeated = lk_shape_of(g, x);
    repeated.dims[axis] = count;
    x = lk_expand(g, x, repeated);
    if (needs_axis) x = lk_merge_axes(g, x, axis, axis + 2);
  }
  return lk_onnx_give(call, x);
}

static lk_status read_block(const lk_onnx_call *call, int64_t *out) {
  *out = lk_integer_attribute(call->proto, "blocksize", 0);
  LK_REQUIRE(*out > 0 && *out <= INT16_MAX, "its blocksize is out of range");
  return lk_require_rank(&lk_info(call->g, call->inputs[0])->type, 4, "the input");
}

/* Views x as `split`, permutes that, and views the result as `joined`. */
static lk_status regroup(const lk_onnx_call *call, lk_shape split, const int *order,
                         lk_shape joined) {
  lk_value pieces = lk_reshape(call->g, call->inputs[0], split);
  pieces = lk_transpose(call->g, pieces, split.rank, order);
  return lk_onnx_give(call, lk_reshape(call->g, pieces, joined));
}

static lk_status lower_depth_to_space(const lk_onnx_call *call) {
  int64_t block = 0;
  LK_TRY(read_block(call, &block));
  const int64_t *in = lk_info(call->g, call->inputs[0])->type.shape.dims;
  int64_t channels = in[1] / (block * block);
  lk_shape joined = LK_SHAPE(in[0], channels, in[2] * block, in[3] * block);
  int is_channel_major = 0;
  LK_TRY(lk_onnx_choice(call, "mode", (const char *[]){"DCR", "CRD", NULL}, &is_channel_major));
  if (is_channel_major)
    return regroup(call, LK_SHAPE(in[0], channels, block, block, in[2], in[3]),
                   (int[]){0, 1, 4, 2, 5, 3}, joined);
  return regroup(call, LK_SHAPE(in[0], block, block, channels, in[2], in[3]),
                 (int[]){0, 3, 4, 1, 5, 2}, joined);
}

static lk_status lower_space_to_depth(const lk_onnx_call *call) {
  int64_t block = 0;
  LK_TRY(read_block(call, &block));
  const int64_t *in = lk_info(call->g, call->inputs[0])->type.shape.dims;
  LK_REQUIRE(in[2] >= block && in[3] >= block, "its blocksize is larger than the image");
  int64_t height = in[2] / block;
  int64_t width = in[3] / block;
  return regroup(call, LK_SHAPE(in[0], in[1], height, block, width, block),
                 (int[]){0, 3, 5, 1, 2, 4}, LK_SHAPE(in[0], in[1] * block * block, height, width));
}

static lk_status lower_eye_like(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_type type = lk_info(g, call->inputs[0])->type;
  LK_TRY(lk_require_rank(&type, 2, "the input"));
  LK_TRY(lk_onnx_dtype(call, "dtype", &type.dtype));
  lk_value rows = lk_add_axis(g, lk_positions(g, LK_I64, type.shape.dims[0], 1), 1);
  rows = lk_shift(g, rows, (double)lk_integer_attribute(call->proto, "k", 0));
  lk_value is_diagonal = lk_equal(g, rows, lk_positions(g, LK_I64, type.shape.dims[1], 1));
  return lk_onnx_give(call, lk_cast(g, is_diagonal, type.dtype));
}

static lk_status lower_trilu(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  double diagonal = 0;
  LK_TRY(lk_onnx_scalar(call, 1, "diagonal", &diagonal));
  LK_REQUIRE(lk_rank_of(g, x) >= 2 && diagonal > -0x1p62 && diagonal < 0x1p62,
             "it takes matrices, and a diagonal near them");
  bool upper = lk_integer_attribute(call->proto, "upper", 1);
  lk_value below =
      lk_lower_triangle(g, lk_dim(g, x, -2), lk_dim(g, x, -1), (int64_t)diagonal - upper);
  lk_value zero = lk_number(g, x, 0);
  return lk_onnx_give(call, upper ? lk_where(g, below, zero, x) : lk_where(g, below, x, zero));
}

/* Cuts the input into `count` pieces: of the given sizes, or else of `each` with a short last one.
 */
static lk_status cut(const lk_onnx_call *call, int axis, int count, const int64_t *sizes,
                     int64_t each, lk_value *pieces) {
  int64_t length = lk_dim(call->g, call->inputs[0], axis);
  int64_t start = 0;
  for (int i = 0; i < count; i++) {
    int64_t size = sizes ? sizes[i] : LK_MIN(each, length - start);
    LK_REQUIRE(size >= 0 && size <= length - start, "its pieces do not fit a dim of %" PRId64,
               length);
    pieces[i] = lk_slice(call->g, call->inputs[0], axis, start, start + size, 1);
    start += size;
  }
  LK_REQUIRE(start == length, "its pieces do not fill a dim of %" PRId64, length);
  return LK_OK;
}

static lk_status lower_split(const lk_onnx_call *call) {
  int axis = 0;
  lk_integers sizes;
  LK_TRY(lk_onnx_axis(call, 0, lk_rank_of(call->g, call->inputs[0]), &axis));
  LK_TRY(lk_onnx_integers(call, 1, "split", &sizes));
  LK_REQUIRE(!sizes.is_given || sizes.count == call->output_count, "it has %d sizes for %d outputs",
             sizes.count, call->output_count);
  int64_t each =
      (lk_dim(call->g, call->inputs[0], axis) + call->output_count - 1) / call->output_count;
  return cut(call, axis, call->output_count, sizes.values, each, call->outputs);
}

static lk_status lower_split_to_sequence(const lk_onnx_call *call) {
  int axis = 0;
  lk_integers sizes;
  LK_TRY(lk_onnx_axis(call, 0, lk_rank_of(call->g, call->inputs[0]), &axis));
  LK_TRY(lk_onnx_integers(call, 1, "split", &sizes));
  bool is_list = lk_rank_of(call->g, lk_onnx_input(call, 1)) > 0;
  int64_t each = sizes.count == 1 && !is_list ? sizes.values[0] : 1;
  LK_REQUIRE(each > 0, "its pieces must not be empty");
  size_t count = is_list
                     ? (size_t)sizes.count
                     : lk_ceil_div((size_t)lk_dim(call->g, call->inputs[0], axis), (size_t)each);
  LK_REQUIRE(count <= LK_MAX_SEQUENCE, "it makes more than %d pieces", LK_MAX_SEQUENCE);
  lk_value *pieces = lk_arena_alloc(call->g->arena, count, sizeof *pieces);
  LK_ALLOCATED(pieces);
  LK_TRY(cut(call, axis, (int)count, is_list ? sizes.values : NULL, each, pieces));
  bool drops_axis = !sizes.is_given && !lk_integer_attribute(call->proto, "keepdims", 1);
  for (size_t i = 0; drops_axis && i < count; i++)
    pieces[i] = lk_drop_axis(call->g, pieces[i], axis);
  return lk_onnx_give_sequence(call, (int)count, pieces);
}

const lk_onnx_op lk_onnx_shape_ops[] = {
    {"Shape", lower_shape},
    {"ConstantOfShape", lower_constant_of_shape},
    {"Range", lower_range},
    {"Reshape", lower_reshape},
    {"Expand", lower_expand},
    {"Flatten", lower_flatten},
    {"Squeeze", lower_squeeze},
    {"Unsqueeze", lower_unsqueeze},
    {"Transpose", lower_transpose},
    {"Slice", lower_slice},
    {"Concat", lower_concat},
    {"Size", lower_size},
    {"Tile", lower_tile},
    {"DepthToSpace", lower_depth_to_space},
    {"SpaceToDepth", lower_space_to_depth},
    {"EyeLike", lower_eye_like},
    {"Trilu", lower_trilu},
    {"Split", lower_split, .has_many_outputs = true},
    {"SplitToSequence", lower_split_to_sequence},
    {0},
};
