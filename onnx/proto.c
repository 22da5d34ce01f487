#include "onnx/proto.h"

#include <stdlib.h>

static void *allocate(void *arena, size_t bytes) {
  return lk_arena_alloc(arena, bytes, 1);
}

static void leave_to_arena(void *arena, void *memory) {}

ProtobufCAllocator lk_proto_allocator(lk_arena *arena) {
  return (ProtobufCAllocator){allocate, leave_to_arena, arena};
}

typedef struct budget {
  lk_arena *arena;
  size_t pieces;
  bool ran_out;
} budget;

static void *allocate_within(void *context, size_t bytes) {
  budget *self = context;
  void *memory = ++self->pieces <= LK_MAX_ONNX_PIECES ? allocate(self->arena, bytes) : NULL;
  self->ran_out |= !memory;
  return memory;
}

/* `*out` is NULL for bytes that are no such message. */
static lk_status unpack_within_limits(const ProtobufCMessageDescriptor *kind, const void *data,
                                      size_t bytes, lk_arena *arena, ProtobufCMessage **out) {
  budget limit = {.arena = arena};
  ProtobufCAllocator allocator = {allocate_within, leave_to_arena, &limit};
  *out = protobuf_c_message_unpack(kind, &allocator, bytes, data);
  LK_REQUIRE(limit.pieces <= LK_MAX_ONNX_PIECES, "it has more than %d names, lists and messages",
             LK_MAX_ONNX_PIECES);
  LK_ALLOCATED(!limit.ran_out);
  return LK_OK;
}

lk_status lk_unpack_graph(ProtobufCBinaryData packed, lk_arena *arena, Pb__Graph **out) {
  ProtobufCMessage *message = NULL;
  LK_TRY(unpack_within_limits(&pb__graph__descriptor, packed.data, packed.len, arena, &message));
  *out = (Pb__Graph *)message;
  LK_REQUIRE(*out, "it is not a graph");
  return LK_OK;
}

lk_status lk_unpack_model(lk_mapping file, lk_arena *arena, Pb__Model **out) {
  LK_REQUIRE(file.bytes <= INT32_MAX, "it is over 2 GiB: export its weights as external data");
  ProtobufCMessage *message = NULL;
  LK_TRY(unpack_within_limits(&pb__model__descriptor, file.data, file.bytes, arena, &message));
  *out = (Pb__Model *)message;
  LK_REQUIRE(*out && (*out)->graph, "it is not an ONNX file, or is cut short");
  LK_REQUIRE((*out)->graph->n_nodes <= LK_MAX_ONNX_NODES, "it has more than %d nodes",
             LK_MAX_ONNX_NODES);
  return LK_OK;
}

static const int32_t codes[LK_DTYPE_COUNT] = {
    [LK_F32] = 1,  [LK_U8] = 2,   [LK_I8] = 3,   [LK_U16] = 4,  [LK_I16] = 5,
    [LK_I32] = 6,  [LK_I64] = 7,  [LK_BOOL] = 9, [LK_F16] = 10, [LK_F64] = 11,
    [LK_U32] = 12, [LK_U64] = 13, [LK_BF16] = 16};

lk_dtype lk_dtype_from_onnx(int64_t code) {
  for (lk_dtype dtype = LK_F32; dtype <= LK_BOOL; dtype++)
    if (codes[dtype] == code) return dtype;
  return LK_NO_DTYPE;
}

int32_t lk_dtype_to_onnx(lk_dtype dtype) {
  return codes[dtype];
}

const char *lk_find_entry(size_t count, Pb__Entry *const *entries, const char *key) {
  for (size_t i = 0; i < count; i++)
    if (strcmp(entries[i]->key, key) == 0) return entries[i]->value;
  return NULL;
}

Pb__Attribute *lk_find_attribute(const Pb__Node *node, const char *name) {
  for (size_t i = 0; i < node->n_attributes; i++)
    if (strcmp(node->attributes[i]->name, name) == 0) return node->attributes[i];
  return NULL;
}

int64_t lk_integer_attribute(const Pb__Node *node, const char *name, int64_t fallback) {
  const Pb__Attribute *attribute = lk_find_attribute(node, name);
  return attribute ? attribute->integer : fallback;
}

double lk_real_attribute(const Pb__Node *node, const char *name, double fallback) {
  const Pb__Attribute *attribute = lk_find_attribute(node, name);
  return attribute ? attribute->real : (float)fallback;
}

const char *lk_text_attribute(const Pb__Node *node, const char *name, const char *fallback) {
  const Pb__Attribute *attribute = lk_find_attribute(node, name);
  return attribute ? attribute->text : fallback;
}

/* Before opset 14 there is no attribute, and the extra outputs tell. */
bool lk_is_training_norm(const Pb__Node *node) {
  return lk_integer_attribute(node, "training_mode", node->n_outputs > 1) != 0;
}

/* Leaves `*out` alone if the entry is absent. */
static lk_status read_size(const Pb__Tensor *proto, const char *key, size_t *out) {
  const char *text = lk_find_entry(proto->n_external_data, proto->external_data, key);
  if (!text) return LK_OK;
  LK_REQUIRE(text[0] && !text[strspn(text, "0123456789")],
             "its external data's %s, '%s', is no count of bytes", key, text);
  *out = strtoull(text, NULL, 10);
  return LK_OK;
}

static lk_status read_external(const Pb__Tensor *proto, lk_external_data *files, lk_arena *arena,
                               lk_tensor *out) {
  const char *location = lk_find_entry(proto->n_external_data, proto->external_data, "location");
  LK_REQUIRE(files && location, "its data is external, where none can be");
  size_t bytes = lk_type_bytes(&out->type);
  size_t offset = 0;
  size_t length = bytes;
  LK_TRY(read_size(proto, "offset", &offset));
  LK_TRY(read_size(proto, "length", &length));
  LK_REQUIRE(length == bytes, "its external data has the wrong length");
  return lk_external_read(files, location, offset, bytes, arena, &out->data);
}

/* The typed field that holds a tensor without raw data. */
static lk_tensor listed_elements(const Pb__Tensor *proto, lk_dtype dtype) {
  switch (dtype) {
  case LK_F32:
    return (lk_tensor){{LK_F32, LK_SHAPE((int64_t)proto->n_float_data)}, proto->float_data};
  case LK_F64:
    return (lk_tensor){{LK_F64, LK_SHAPE((int64_t)proto->n_double_data)}, proto->double_data};
  case LK_I64:
    return (lk_tensor){{LK_I64, LK_SHAPE((int64_t)proto->n_int64_data)}, proto->int64_data};
  case LK_U32:
  case LK_U64:
    return (lk_tensor){{LK_I64, LK_SHAPE((int64_t)proto->n_uint64_data)}, proto->uint64_data};
  default:
    return (lk_tensor){{LK_I32, LK_SHAPE((int64_t)proto->n_int32_data)}, proto->int32_data};
  }
}

lk_status lk_decode_tensor(const Pb__Tensor *proto, lk_external_data *files, lk_arena *arena,
                           lk_tensor *out) {
  *out = (lk_tensor){.type.dtype = lk_dtype_from_onnx(proto->data_type)};
  if (out->type.dtype == LK_NO_DTYPE)
    return lk_fail(LK_UNSUPPORTED, "its ONNX type %d is not supported", proto->data_type);
  LK_REQUIRE(proto->n_dims <= LK_MAX_RANK, "it has more than %d axes", LK_MAX_RANK);
  for (size_t axis = 0; axis < proto->n_dims; axis++)
    out->type.shape.dims[out->type.shape.rank++] = proto->dims[axis];
  LK_TRY(lk_shape_check(&out->type.shape));
  LK_REQUIRE(lk_shape_is_known(&out->type.shape), "it has a negative dim");
  if (proto->data_location == LK_DATA_IS_EXTERNAL) return read_external(proto, files, arena, out);

  lk_tensor listed = listed_elements(proto, out->type.dtype);
  bool is_raw = proto->raw_data.len > 0;
  LK_REQUIRE(is_raw ? proto->raw_data.len == lk_type_bytes(&out->type)
                    : lk_size(&listed) == lk_size(out),
             "its data does not fill %s", LK_SHOW(out->type.shape));
  out->data = is_raw ? proto->raw_data.data : lk_arena_alloc(arena, lk_type_bytes(&out->type), 1);
  LK_ALLOCATED(out->data);
  /* Half floats are listed as their bits. */
  lk_dtype stored = lk_is_half(out->type.dtype) ? LK_U16 : out->type.dtype;
  if (!is_raw) lk_convert(out->data, stored, listed.data, listed.type.dtype, lk_size(out));
  return LK_OK;
}

lk_status lk_decode_constant(const Pb__Node *node, lk_external_data *files, lk_arena *arena,
                             lk_tensor *out) {
  LK_REQUIRE(node->n_attributes == 1, "it must have one value");
  Pb__Attribute *value = node->attributes[0];
  if (value->tensor) return lk_decode_tensor(value->tensor, files, arena, out);
  const struct {
    const char *name;
    lk_tensor tensor;
  } forms[] = {{"value_int", {{.dtype = LK_I64}, &value->integer}},
               {"value_float", {{.dtype = LK_F32}, &value->real}},
               {"value_ints", {{LK_I64, LK_SHAPE((int64_t)value->n_integers)}, value->integers}},
               {"value_floats", {{LK_F32, LK_SHAPE((int64_t)value->n_reals)}, value->reals}}};
  *out = (lk_tensor){0};
  for (size_t i = 0; i < LK_COUNT(forms); i++)
    if (strcmp(value->name, forms[i].name) == 0) *out = forms[i].tensor;
  out->data = lk_arena_copy(arena, out->data, out->data ? lk_type_bytes(&out->type) : 0);
  LK_ALLOCATED(out->data);
  return LK_OK;
}
