#include "onnx/draft.h"

static void *checked(lk_onnx_draft *draft, void *memory) {
  draft->out_of_memory |= !memory;
  return draft->out_of_memory ? NULL : memory;
}

void *lk_onnx_copy(lk_onnx_draft *draft, const void *initial, size_t bytes) {
  return checked(draft, lk_arena_copy(&draft->arena, initial, bytes));
}

void lk_onnx_append(lk_onnx_draft *draft, void *field, size_t *count, const void *item) {
  void *items = NULL;
  memcpy((void *)&items, field, sizeof items);
  const void **grown =
      (const void **)checked(draft, lk_arena_grow(&draft->arena, items, *count, sizeof item));
  if (!grown) return;
  grown[(*count)++] = item;
  memcpy(field, (const void *)&grown, sizeof grown);
}

char *lk_onnx_spare_name(lk_onnx_draft *draft) {
  return checked(draft, lk_arena_format(&draft->arena, "/lockstep/%d", draft->spare_names++));
}

Pb__Tensor *lk_onnx_tensor(lk_onnx_draft *draft, const char *name, const lk_tensor *tensor) {
  Pb__Tensor proto = PB__TENSOR__INIT;
  if (name) proto.name = (char *)name;
  proto.n_dims = (size_t)tensor->type.shape.rank;
  proto.dims = lk_onnx_copy(draft, tensor->type.shape.dims, sizeof tensor->type.shape.dims);
  proto.has_data_type = true;
  proto.data_type = lk_dtype_to_onnx(tensor->type.dtype);
  proto.has_raw_data = true;
  proto.raw_data = (ProtobufCBinaryData){lk_type_bytes(&tensor->type), tensor->data};
  return lk_onnx_copy(draft, &proto, sizeof proto);
}

void lk_onnx_add_attribute(lk_onnx_draft *draft, Pb__Node *node, const char *name,
                           Pb__Attribute value) {
  Pb__Attribute blank = PB__ATTRIBUTE__INIT;
  value.base = blank.base;
  value.name = (char *)name;
  value.has_type = true;
  value.has_real = value.type == LK_ATTRIBUTE_REAL;
  value.has_integer = value.type == LK_ATTRIBUTE_INTEGER;
  value.integers = lk_onnx_copy(draft, value.integers, value.n_integers * sizeof(int64_t));
  lk_onnx_append(draft, (void *)&node->attributes, &node->n_attributes,
                 lk_onnx_copy(draft, &value, sizeof value));
}

char *lk_onnx_add_constant(lk_onnx_draft *draft, char *name, const lk_tensor *tensor) {
  Pb__Node node = PB__NODE__INIT;
  node.op_type = "Constant";
  if (!name) name = lk_onnx_spare_name(draft);
  lk_onnx_append(draft, (void *)&node.outputs, &node.n_outputs, name);
  lk_onnx_add_attribute(
      draft, &node, "value",
      (Pb__Attribute){.type = LK_ATTRIBUTE_TENSOR, .tensor = lk_onnx_tensor(draft, NULL, tensor)});
  lk_onnx_append(draft, (void *)&draft->proto.nodes, &draft->proto.n_nodes,
                 lk_onnx_copy(draft, &node, sizeof node));
  return name;
}
