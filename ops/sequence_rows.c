/* The primitives under the ops on ragged tensors. A ragged tensor may have spare rows after its
 * last sequence, so that batches of differing lengths share a plan. Nothing reads them into a
 * result, and their gradient is zero. */
#include "ops/sequences.h"

#include "ops/shared/scalar_formulas.h"

#include <inttypes.h>
#include <string.h>

lk_status lk_require_offsets(const lk_type *type) {
  LK_TRY(lk_require_type(type, LK_I64, LK_SHAPE(LK_UNKNOWN), "the offsets"));
  LK_REQUIRE(type->shape.dims[0] == LK_UNKNOWN || type->shape.dims[0] >= 2,
             "the offsets need two entries or more, but are %s", LK_SHOW(type->shape));
  return LK_OK;
}

int64_t lk_count_sequences(const lk_type *offsets) {
  return offsets->shape.dims[0] == LK_UNKNOWN ? LK_UNKNOWN : offsets->shape.dims[0] - 1;
}

lk_shape lk_with_leading_dims(const lk_shape *shape, int dropped, lk_shape leading) {
  for (int axis = dropped; axis < shape->rank; axis++)
    leading.dims[leading.rank++] = shape->dims[axis];
  return leading;
}

/* ---- check_offsets(offsets, other): a copy ----
 * No sequence may be longer than attrs.step. They must end between attrs.start and attrs.end, and
 * where `other` does, if that is given. */

static lk_status check_infer(lk_node *node, const lk_type *in, lk_type *out) {
  *out = in[0];
  if (node->inputs[1]) LK_TRY(lk_require_offsets(&in[1]));
  return lk_require_offsets(in);
}

lk_offset_rule lk_offset_rule_of(const lk_attrs *attrs, const lk_type *output) {
  return (lk_offset_rule){lk_count_sequences(output), attrs->step, attrs->start, attrs->end};
}

static lk_status check_length(int64_t length, int64_t longest) {
  LK_REQUIRE(length >= 0 && length <= longest,
             "a sequence has %" PRId64 " rows, but must have 0 to %" PRId64, length, longest);
  return LK_OK;
}

static lk_status check_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_offset_rule rule = lk_offset_rule_of(&node->attrs, &out->type);
  int64_t *offsets = memcpy(out->data, in->data, lk_type_bytes(&out->type));
  LK_REQUIRE(offsets[0] == 0, "the offsets start at %" PRId64 ", not at 0", offsets[0]);
  for (int64_t i = 0; i < rule.count; i++) {
    LK_REQUIRE(offsets[i + 1] >= offsets[i], "the offsets fall from %" PRId64 " to %" PRId64,
               offsets[i], offsets[i + 1]);
    LK_TRY(check_length(offsets[i + 1] - offsets[i], rule.longest));
  }
  if (node->inputs[1]) rule.least_end = rule.most_end = lk_get_integer(&in[1], lk_size(&in[1]) - 1);
  int64_t end = offsets[rule.count];
  LK_REQUIRE(end >= rule.least_end && end <= rule.most_end,
             "the offsets end at %" PRId64 ", but there are %" PRId64 " rows", end, rule.most_end);
  return LK_OK;
}

const lk_op_def lk_op_check_offsets = {
    .name = "check_offsets",
    .input_count = 2,
    .output_count = 1,
    .optional_inputs = LK_BIT(1),
    .traits = LK_BRIEF,
    .infer = check_infer,
    .reference = check_reference,
};

/* ---- add_up_lengths(lengths): their offsets. None may be above attrs.step. ---- */

static lk_status add_up_infer(lk_node *node, const lk_type *in, lk_type *out) {
  *out = (lk_type){LK_I64, LK_SHAPE(in->shape.dims[0] + 1)};
  return lk_require_type(in, LK_I64, LK_SHAPE(LK_UNKNOWN), "the lengths");
}

static lk_status add_up_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  int64_t *offsets = out->data;
  offsets[0] = 0;
  for (size_t i = 0; i < lk_size(in); i++) {
    LK_TRY(check_length(lk_get_integer(in, i), node->attrs.step));
    offsets[i + 1] = offsets[i] + lk_get_integer(in, i);
  }
  return LK_OK;
}

const lk_op_def lk_op_add_up_lengths = {
    .name = "add_up_lengths",
    .input_count = 1,
    .output_count = 1,
    .traits = LK_BRIEF,
    .infer = add_up_infer,
    .reference = add_up_reference,
};

/* ---- The three that copy rows, each from (x, offsets) ----
 * pad_rows(x, offsets, filler): to sequences of attrs.end rows. With no filler row, it adds zeros.
 * unpad_rows: back to attrs.end rows. With attrs.direct the spare ones repeat a real one, so that
 * whatever follows stays finite on them.
 * spread_rows: to attrs.end rows, giving row i to those of sequence i that attrs.index chooses. */

static lk_status move_infer(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_offsets(&in[1]));
  int64_t count = lk_count_sequences(&in[1]);
  bool pads = node->op == &lk_op_pad_rows;
  int dropped = node->op == &lk_op_unpad_rows ? 2 : 1;
  LK_REQUIRE(in->shape.rank >= dropped && in->shape.rank + pads <= LK_MAX_RANK,
             "the rows cannot have rank %d", in->shape.rank);
  LK_REQUIRE(pads || lk_dims_agree(in->shape.dims[0], count),
             "the input is %s, but there are %" PRId64 " sequences", LK_SHOW(in->shape), count);
  lk_shape leading = pads ? LK_SHAPE(count, node->attrs.end) : LK_SHAPE(node->attrs.end);
  *out = (lk_type){in->dtype, lk_with_leading_dims(&in->shape, dropped, leading)};
  if (!pads) return LK_OK;
  return lk_require_type(&in[2], in->dtype, lk_with_leading_dims(&in->shape, 1, (lk_shape){0}),
                         "the filler");
}

lk_sequences lk_sequences_of(const lk_node *node, const lk_shape *in, const lk_type *offsets,
                             const lk_shape *out) {
  bool pads = node->op == &lk_op_pad_rows;
  bool unpads = node->op == &lk_op_unpad_rows;
  lk_row_move move = unpads ? LK_UNPADDING : LK_SPREADING;
  if (pads) move = LK_PADDING;
  return (lk_sequences){.count = lk_count_sequences(offsets),
                        .length = unpads ? in->dims[1] : node->attrs.end,
                        .rows = (int64_t)lk_span(out, 0, 1 + pads),
                        .width = (int64_t)lk_span(out, 1 + pads, out->rank),
                        .move = move,
                        .choice = pads ? LK_ALL_ROWS : (lk_row_choice)node->attrs.index,
                        .repeats = node->attrs.direct};
}

void lk_move_rows(const lk_sequences *job, size_t row_bytes, lk_range rows, const void *x,
                  const int64_t *offsets, const void *filler, void *out) {
  for (size_t row = rows.begin; row < rows.end; row++) {
    int64_t source = lk_source_row(*job, offsets, (int64_t)row);
    const void *from = source == LK_NO_ROW ? filler : (const char *)x + (size_t)source * row_bytes;
    if (from) {
      memcpy((char *)out + row * row_bytes, from, row_bytes);
    } else {
      memset((char *)out + row * row_bytes, 0, row_bytes);
    }
  }
}

static lk_status move_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_sequences job = lk_sequences_of(node, &in->type.shape, &in[1].type, &out->type.shape);
  lk_move_rows(&job, (size_t)job.width * lk_dtype_size(out->type.dtype),
               (lk_range){0, (size_t)job.rows}, in->data, in[1].data,
               node->input_count > 2 ? in[2].data : NULL, out->data);
  return LK_OK;
}

static void pad_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_attrs attrs = {.end = lk_dim(g, node->inputs[0], 0)};
  dx[0] = lk_emit(g, &lk_op_unpad_rows, &attrs, LK_INPUTS(dy, node->inputs[1]));
}

static void unpad_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_attrs attrs = {.end = lk_dim(g, node->inputs[0], 1)};
  dx[0] = lk_emit(g, &lk_op_pad_rows, &attrs, LK_INPUTS(dy, node->inputs[1]));
}

#define ROW_MOVE(op, arity, gradient)                                                              \
  const lk_op_def lk_op_##op = {.name = #op,                                                       \
                                .input_count = (arity),                                            \
                                .output_count = 1,                                                 \
                                .optional_inputs = LK_BIT(2),                                      \
                                .traits = LK_ONE_DTYPE,                                            \
                                .infer = move_infer,                                               \
                                .grad = (gradient),                                                \
                                .reference = move_reference};
ROW_MOVE(pad_rows, 3, pad_grad)
ROW_MOVE(unpad_rows, 2, unpad_grad)
ROW_MOVE(spread_rows, 2, NULL)

/* ---- pool_rows(x, offsets): the sum of the rows that attrs.index chooses in each sequence, or
 * with attrs.largest their maximum ---- */

lk_status lk_infer_pooled_rows(lk_node *node, const lk_type *in, lk_type *out) {
  LK_TRY(lk_require_float(in, "the rows"));
  LK_REQUIRE(in->shape.rank > 0, "the rows must have an axis");
  *out = in[0];
  out->shape.dims[0] = lk_count_sequences(&in[1]);
  return lk_require_offsets(&in[1]);
}

static lk_status pool_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_sequences job = lk_sequences_of(node, &in->type.shape, &in[1].type, &out->type.shape);
  size_t width = (size_t)job.width;
  for (size_t i = 0; i < lk_size(out); i++) {
    const int64_t *span = (const int64_t *)in[1].data + i / width;
    int64_t first = lk_first_chosen(job.choice, span[0], span[1]);
    double total = 0;
    for (int64_t row = first; row < lk_end_of_chosen(job.choice, span[0], span[1]); row++) {
      double value = lk_get(in, (size_t)row * width + i % width);
      total = node->attrs.largest && row > first ? lk_real_maximum(total, value) : total + value;
    }
    lk_set(out, i, total);
  }
  return LK_OK;
}

static lk_value spread(lk_graph *g, const lk_node *pool, lk_value pooled) {
  lk_attrs attrs = {.end = lk_dim(g, pool->inputs[0], 0), .index = pool->attrs.index};
  return lk_emit(g, &lk_op_spread_rows, &attrs, LK_INPUTS(pooled, pool->inputs[1]));
}

/* Equal maxima share the gradient. */
static void pool_grad(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  if (!node->attrs.largest) {
    dx[0] = spread(g, node, dy);
    return;
  }
  lk_value x = node->inputs[0];
  lk_value wins = lk_cast(g, lk_equal(g, x, spread(g, node, node->outputs[0])), lk_dtype_of(g, x));
  lk_value count = lk_emit(g, &lk_op_pool_rows, NULL, LK_INPUTS(wins, node->inputs[1]));
  dx[0] = lk_mul(g, wins, spread(g, node, lk_div(g, dy, count)));
}

const lk_op_def lk_op_pool_rows = {
    .name = "pool_rows",
    .input_count = 2,
    .output_count = 1,
    .infer = lk_infer_pooled_rows,
    .grad = pool_grad,
    .reference = pool_reference,
};
