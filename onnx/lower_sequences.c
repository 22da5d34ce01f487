/* ONNX's sequences of tensors. A sequence is a list of values that exists only during lowering. */
#include "onnx/builders.h"
#include "onnx/lower.h"

/* Sequences that grew from one another share their items. Past the last used one there is room
 * that holds LK_NO_VALUE, so that a loop's appends take constant time. */
typedef struct sequence {
  lk_value *items;
  int count, room;
} sequence;

static lk_status sequence_infer(lk_node *node, const lk_type *in, lk_type *out) {
  *out = (lk_type){.dtype = LK_BOOL};
  return LK_OK;
}

const lk_op_def lk_op_onnx_sequence = {
    .name = "sequence", .output_count = 1, .traits = LK_LEAF, .infer = sequence_infer};

static lk_status give_sequence(const lk_onnx_call *call, sequence list) {
  lk_attrs attrs = {.data = lk_arena_copy(call->g->arena, &list, sizeof list),
                    .bytes = sizeof list};
  LK_ALLOCATED(attrs.data);
  return lk_onnx_give(call, lk_emit(call->g, &lk_op_onnx_sequence, &attrs, 0, NULL));
}

static lk_status read_sequence(const lk_onnx_call *call, sequence *out) {
  const lk_node *node = lk_made_by(call->g, call->inputs[0], &lk_op_onnx_sequence);
  LK_REQUIRE(node, "it takes a sequence");
  *out = *(const sequence *)node->attrs.data;
  return LK_OK;
}

static lk_status copy_items(const lk_onnx_call *call, const lk_value *items, int count,
                            sequence *out) {
  LK_REQUIRE(count <= LK_MAX_SEQUENCE, "a sequence takes at most %d tensors", LK_MAX_SEQUENCE);
  *out = (sequence){.count = count, .room = 2 * count + 1};
  out->items = lk_graph_alloc(call->g, (size_t)out->room, sizeof *items);
  LK_ALLOCATED(out->items);
  for (int i = 0; i < count; i++) {
    LK_REQUIRE(items[i], "its input %d is missing", i);
    out->items[i] = items[i];
  }
  return LK_OK;
}

lk_status lk_onnx_give_sequence(const lk_onnx_call *call, int count, const lk_value *items) {
  sequence list;
  LK_TRY(copy_items(call, items, count, &list));
  return give_sequence(call, list);
}

/* The default is the last of `places`. */
static lk_status read_position(const lk_onnx_call *call, int index, int count, int places,
                               int *out) {
  double position = places - 1;
  LK_TRY(lk_onnx_scalar(call, index, "position", &position));
  LK_REQUIRE(position >= -count && position < places,
             "position %g is outside a sequence of %d tensors", position, count);
  *out = (int)(position < 0 ? position + count : position);
  return LK_OK;
}

static lk_status lower_construct(const lk_onnx_call *call) {
  return lk_onnx_give_sequence(call, call->input_count, call->inputs);
}

static lk_status lower_length(const lk_onnx_call *call) {
  sequence list;
  LK_TRY(read_sequence(call, &list));
  return lk_onnx_give(call, lk_scalar(call->g, LK_I64, list.count));
}

static lk_status lower_at(const lk_onnx_call *call) {
  sequence list;
  int position = 0;
  LK_TRY(read_sequence(call, &list));
  LK_REQUIRE(lk_onnx_input(call, 1), "it has no position");
  LK_TRY(read_position(call, 1, list.count, list.count, &position));
  return lk_onnx_give(call, list.items[position]);
}

static lk_status lower_insert(const lk_onnx_call *call) {
  sequence list;
  int position = 0;
  lk_value item = lk_onnx_input(call, 1);
  LK_TRY(read_sequence(call, &list));
  LK_REQUIRE(item && !lk_made_by(call->g, item, &lk_op_onnx_sequence), "it inserts a tensor");
  LK_TRY(read_position(call, 2, list.count, list.count + 1, &position));
  if (position < list.count || list.count == list.room || list.items[list.count])
    LK_TRY(copy_items(call, list.items, list.count, &list));
  memmove(list.items + position + 1, list.items + position,
          (size_t)(list.count++ - position) * sizeof item);
  list.items[position] = item;
  return give_sequence(call, list);
}

static lk_status lower_erase(const lk_onnx_call *call) {
  sequence list;
  int position = 0;
  LK_TRY(read_sequence(call, &list));
  LK_REQUIRE(list.count > 0, "its sequence is empty");
  LK_TRY(read_position(call, 1, list.count, list.count, &position));
  if (position < list.count - 1) LK_TRY(copy_items(call, list.items, list.count, &list));
  memmove(list.items + position, list.items + position + 1,
          (size_t)(--list.count - position) * sizeof(lk_value));
  return give_sequence(call, list);
}

static lk_status lower_concat_from(const lk_onnx_call *call) {
  sequence list;
  int axis = 0;
  bool stacks = lk_integer_attribute(call->proto, "new_axis", 0);
  LK_TRY(read_sequence(call, &list));
  LK_REQUIRE(list.count > 0, "its sequence is empty");
  LK_TRY(lk_onnx_axis(call, 0, lk_rank_of(call->g, list.items[0]) + stacks, &axis));
  return lk_onnx_give(call, (stacks ? lk_stack : lk_concat)(call->g, list.count, list.items, axis));
}

const lk_onnx_op lk_onnx_sequence_ops[] = {
    {"SequenceEmpty", lower_construct, .may_lack_input = true},
    {"SequenceConstruct", lower_construct},
    {"SequenceLength", lower_length, .takes_sequences = true},
    {"SequenceAt", lower_at, .takes_sequences = true},
    {"SequenceInsert", lower_insert, .takes_sequences = true},
    {"SequenceErase", lower_erase, .takes_sequences = true},
    {"ConcatFromSequence", lower_concat_from, .takes_sequences = true},
    {0},
};
