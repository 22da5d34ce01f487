/* The ops on ragged tensors. Each checks its offsets as the step runs, and leaves the rest to the
 * primitives in sequence_rows.c. */
#include "ops/sequences.h"

#include "runtime/file.h"

#include <inttypes.h>
#include <string.h>

static lk_value checked(lk_graph *g, lk_value offsets, int64_t longest, int64_t rows) {
  lk_attrs attrs = {.step = longest, .end = rows};
  return lk_emit(g, &lk_op_check_offsets, &attrs, LK_INPUTS(offsets));
}

static const lk_node *maker_of(const lk_graph *g, lk_value offsets) {
  const lk_node *node = lk_info(g, offsets)->producer;
  while (node && node->op == &lk_op_check_offsets)
    node = lk_info(g, node->inputs[0])->producer;
  return node;
}

const lk_node *lk_offsets_input(const lk_graph *g, lk_value offsets) {
  const lk_node *node = maker_of(g, offsets);
  return node && node->op == &lk_op_input ? node : NULL;
}

size_t lk_sequences_name_length(const char *name) {
  const char *ending = strrchr(name, '.');
  return ending && strcmp(ending, LK_OFFSETS_ENDING) == 0 ? (size_t)(ending - name) : 0;
}

static lk_status check_levels(const char *op, lk_ragged x, int least, int most) {
  LK_REQUIRE(x.levels >= least && x.levels <= most,
             "%s: the input has %d levels of offsets, but must have %d to %d", op, x.levels, least,
             most);
  return LK_OK;
}

lk_ragged lk_ragged_input(lk_graph *g, const char *name, lk_dtype dtype, lk_shape shape) {
  lk_ragged x = {.rows = lk_input(g, name, dtype, shape), .levels = 1};
  if (!x.rows) return x;
  if (shape.rank < 1 || shape.dims[0] != LK_UNKNOWN)
    lk_graph_fail(g, lk_fail(LK_INVALID, "the ragged input '%s' needs an unknown dim 0", name));
  x.offsets[0] =
      lk_input(g, lk_path_of("%s" LK_OFFSETS_ENDING, name).text, LK_I64, LK_SHAPE(LK_UNKNOWN));
  return x;
}

/* ---- sequence_lengths(offsets, rows). The rows only tell lk_sequence_unpad() their count. ---- */

static lk_status lengths_infer(lk_node *node, const lk_type *in, lk_type *out) {
  *out = (lk_type){LK_I64, LK_SHAPE(lk_count_sequences(in))};
  return lk_require_offsets(in);
}

static lk_value lengths_of(lk_graph *g, lk_value offsets) {
  lk_value ends = lk_slice(g, offsets, 0, 1, INT64_MAX, 1);
  return lk_sub(g, ends, lk_slice(g, offsets, 0, 0, -1, 1));
}

static void lengths_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  out[0] = lengths_of(g, node->inputs[0]);
}

/* ---- sequence_pad(rows, offsets, value): to the length attrs.end ---- */

static lk_status pad_infer(lk_node *node, const lk_type *in, lk_type *out) {
  int64_t length = node->attrs.end;
  LK_REQUIRE(in->shape.rank >= 2 && in->shape.rank < LK_MAX_RANK,
             "the rows must have rank 2 to %d, but are %s", LK_MAX_RANK - 1, LK_SHOW(in->shape));
  LK_REQUIRE(length > 0 || length == LK_LONGEST || length == LK_AT_LEAST_LONGEST,
             "%" PRId64 " is not a length", length);
  LK_TRY(lk_require_offsets(&in[1]));
  lk_shape leading = LK_SHAPE(lk_count_sequences(&in[1]), length > 0 ? length : LK_UNKNOWN);
  *out = (lk_type){in->dtype, lk_with_leading_dims(&in->shape, 1, leading)};
  bool is_one = lk_shape_is_known(&in[2].shape) && lk_elements(&in[2].shape) == 1;
  lk_shape row = lk_with_leading_dims(&in->shape, 1, (lk_shape){0});
  return lk_require_type(&in[2], in->dtype, is_one ? in[2].shape : row,
                         "the value, unless it is one element,");
}

int64_t lk_round_length(int64_t length) {
  int64_t power = 1;
  while (2 * power < length)
    power *= 2;
  if (length <= power) return power;
  return length <= power + power / 2 ? power + power / 2 : 2 * power;
}

/* The longest sequence, where that is known before the step runs; otherwise 0. */
static int64_t known_longest(const lk_graph *g, lk_value offsets) {
  const lk_node *input = lk_offsets_input(g, offsets);
  if (input) return input->attrs.step;
  lk_tensor constant = lk_constant_of(g, offsets);
  uint64_t longest = constant.data != NULL;
  for (size_t i = 1; constant.data && i < lk_size(&constant); i++)
    longest = LK_MAX(longest, (uint64_t)lk_get_integer(&constant, i) -
                                  (uint64_t)lk_get_integer(&constant, i - 1));
  return (int64_t)LK_MIN(longest, (uint64_t)LK_MAX_ELEMENTS);
}

static lk_status padded_length(const lk_graph *g, const lk_node *node, int64_t *out) {
  int64_t longest = known_longest(g, node->inputs[1]);
  *out = node->attrs.end;
  LK_REQUIRE(*out < 0 || *out >= longest,
             "the longest sequence has %" PRId64 " rows, more than the length %" PRId64, longest,
             *out);
  if (*out > 0) return LK_OK;
  LK_REQUIRE(longest, "these offsets are computed in the step, so it must be given a length");
  *out = *out == LK_LONGEST ? longest : lk_round_length(longest);
  return LK_OK;
}

/* pad_rows keeps the length as it was asked for in attrs.start. */
static void pad_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_attrs attrs = {.start = node->attrs.end};
  lk_graph_fail(g, lk_node_context(padded_length(g, node, &attrs.end), node));
  lk_shape shape = lk_shape_of(g, node->inputs[0]);
  lk_value filler = node->inputs[2];
  if (lk_size_of(g, filler) == 1) filler = lk_reshape(g, filler, (lk_shape){0});
  filler = lk_expand(g, filler, lk_with_leading_dims(&shape, 1, (lk_shape){0}));
  lk_value offsets = checked(g, node->inputs[1], attrs.end, shape.dims[0]);
  out[0] = lk_emit(g, &lk_op_pad_rows, &attrs, LK_INPUTS(node->inputs[0], offsets, filler));
}

lk_value lk_sequence_pad(lk_graph *g, lk_ragged x, lk_value value, int64_t length,
                         lk_value *lengths) {
  lk_graph_fail(g, check_levels("sequence_pad", x, 1, 1));
  if (lengths)
    *lengths = lk_emit(g, &lk_op_sequence_lengths, NULL, LK_INPUTS(x.offsets[0], x.rows));
  return lk_emit(g, &lk_op_sequence_pad, &(lk_attrs){.end = length},
                 LK_INPUTS(x.rows, x.offsets[0], value));
}

/* ---- sequence_offsets(lengths, padded) ---- */

static lk_status require_padded(const lk_type *type) {
  LK_REQUIRE(type->shape.rank >= 2, "the padded input must have rank 2 or more, but is %s",
             LK_SHOW(type->shape));
  return LK_OK;
}

static lk_status offsets_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(require_padded(&in[1]));
  int64_t count = in[1].shape.dims[0];
  *out = (lk_type){LK_I64, LK_SHAPE(count == LK_UNKNOWN ? LK_UNKNOWN : count + 1)};
  return lk_require_type(in, LK_I64, LK_SHAPE(count), "the lengths");
}

static void offsets_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_attrs attrs = {.step = lk_dim(g, node->inputs[1], 1)};
  out[0] = lk_emit(g, &lk_op_add_up_lengths, &attrs, LK_INPUTS(node->inputs[0]));
}

/* ---- sequence_unpad(padded, offsets, like): with as many rows as `like`, if that is given ---- */

static lk_status unpad_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(require_padded(in));
  lk_shape leading = in->shape.rank == 2 ? LK_SHAPE(LK_UNKNOWN, 1) : LK_SHAPE(LK_UNKNOWN);
  *out = (lk_type){in->dtype, lk_with_leading_dims(&in->shape, 2, leading)};
  return lk_require_offsets(&in[1]);
}

static void unpad_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value x = node->inputs[0];
  if (lk_rank_of(g, x) == 2) x = lk_reshape(g, x, LK_SHAPE(LK_SAME_DIM, LK_SAME_DIM, 1));
  lk_attrs attrs = {.end = lk_dim(g, x, 0) * lk_dim(g, x, 1), .direct = true};
  lk_tensor constant = lk_constant_of(g, node->inputs[1]);
  if (constant.data) attrs.end = lk_get_integer(&constant, lk_size(&constant) - 1);
  if (node->inputs[2]) attrs.end = lk_dim(g, node->inputs[2], 0);
  lk_value offsets = checked(g, node->inputs[1], lk_dim(g, x, 1), attrs.end);
  out[0] = lk_emit(g, &lk_op_unpad_rows, &attrs, LK_INPUTS(x, offsets));
}

lk_ragged lk_sequence_unpad(lk_graph *g, lk_value x, lk_value lengths) {
  const lk_node *measured = lk_made_by(g, lengths, &lk_op_sequence_lengths);
  lk_value offsets = measured ? measured->inputs[0]
                              : lk_emit(g, &lk_op_sequence_offsets, NULL, LK_INPUTS(lengths, x));
  lk_value like = measured ? measured->inputs[1] : LK_NO_VALUE;
  return (lk_ragged){
      lk_emit(g, &lk_op_sequence_unpad, NULL, LK_INPUTS(x, offsets, like)), 1, {offsets}};
}

/* ---- lod_reset(offsets, other): as int64. attrs.index says where they must end. ---- */

enum { AT_ROW_COUNT, AT_LAST_OFFSET, AT_SEQUENCE_COUNT };

static lk_status reset_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(in->dtype == LK_I64 || in->dtype == LK_I32,
             "the offsets must be int32 or int64, not %s", lk_dtype_name(in->dtype));
  LK_REQUIRE(in[1].shape.rank > 0, "the rows must have an axis");
  *out = (lk_type){LK_I64, in->shape};
  return lk_require_offsets(out);
}

static void reset_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_value offsets = lk_cast(g, node->inputs[0], LK_I64);
  lk_attrs attrs = {.step = INT64_MAX};
  attrs.start = attrs.end =
      lk_dim(g, node->inputs[1], 0) - (node->attrs.index == AT_SEQUENCE_COUNT);
  lk_value other = node->attrs.index == AT_LAST_OFFSET ? node->inputs[1] : LK_NO_VALUE;
  out[0] = lk_emit(g, &lk_op_check_offsets, &attrs, LK_INPUTS(offsets, other));
}

static lk_value ending(lk_graph *g, lk_value offsets, int where, lk_value other) {
  return lk_emit(g, &lk_op_lod_reset, &(lk_attrs){.index = where}, LK_INPUTS(offsets, other));
}

lk_ragged lk_lod_reset(lk_graph *g, lk_ragged x, lk_value offsets, bool append) {
  lk_graph_fail(g, check_levels("lod_reset", x, 0, LK_MAX_LEVELS - append));
  if (g->status != LK_OK) return (lk_ragged){0};
  if (x.levels > 0 && !append)
    return (lk_ragged){x.rows, 1, {ending(g, offsets, AT_LAST_OFFSET, x.offsets[x.levels - 1])}};
  offsets = ending(g, offsets, AT_ROW_COUNT, x.rows);
  if (x.levels > 0)
    x.offsets[x.levels - 1] = ending(g, x.offsets[x.levels - 1], AT_SEQUENCE_COUNT, offsets);
  x.offsets[x.levels++] = offsets;
  return x;
}

/* ---- sequence_pool(rows, offsets): by the lk_pooling in attrs.index ---- */

static lk_status pool_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_REQUIRE(node->attrs.index >= LK_POOL_SUM && node->attrs.index <= LK_POOL_LAST,
             "%d is not a way to pool", node->attrs.index);
  return lk_infer_pooled_rows(node, in, out);
}

static void pool_expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_pooling pooling = (lk_pooling)node->attrs.index;
  lk_value x = node->inputs[0];
  lk_value offsets = checked(g, node->inputs[1], INT64_MAX, lk_dim(g, x, 0));
  lk_attrs attrs = {.largest = pooling == LK_POOL_MAX};
  if (pooling == LK_POOL_FIRST) attrs.index = LK_FIRST_ROW;
  if (pooling == LK_POOL_LAST) attrs.index = LK_LAST_ROW;
  out[0] = lk_emit(g, &lk_op_pool_rows, &attrs, LK_INPUTS(x, offsets));
  if (pooling != LK_POOL_MEAN && pooling != LK_POOL_SQRT) return;

  lk_value divisors = lk_cast(g, lengths_of(g, offsets), lk_dtype_of(g, x));
  divisors = lk_maximum(g, divisors, lk_number(g, x, 1));
  if (pooling == LK_POOL_SQRT) divisors = lk_sqrt(g, divisors);
  out[0] = lk_div(g, out[0], lk_align(g, divisors, 0, lk_rank_of(g, x)));
}

lk_value lk_sequence_pool(lk_graph *g, lk_ragged x, lk_pooling pooling) {
  lk_graph_fail(g, check_levels("sequence_pool", x, 1, LK_MAX_LEVELS));
  if (g->status != LK_OK) return LK_NO_VALUE;
  return lk_emit(g, &lk_op_sequence_pool, &(lk_attrs){.index = (int)pooling},
                 LK_INPUTS(x.rows, x.offsets[x.levels - 1]));
}

#define SEQUENCE_OP(op, arity, optional, prefix)                                                   \
  const lk_op_def lk_op_##op = {.name = #op,                                                       \
                                .input_count = (arity),                                            \
                                .output_count = 1,                                                 \
                                .optional_inputs = (optional),                                     \
                                .traits = LK_SUGAR,                                                \
                                .infer = prefix##_infer,                                           \
                                .expand = prefix##_expand};
SEQUENCE_OP(sequence_lengths, 2, 0, lengths)
SEQUENCE_OP(sequence_pad, 3, 0, pad)
SEQUENCE_OP(sequence_offsets, 2, 0, offsets)
SEQUENCE_OP(sequence_unpad, 3, LK_BIT(2), unpad)
SEQUENCE_OP(lod_reset, 2, 0, reset)
SEQUENCE_OP(sequence_pool, 2, 0, pool)
