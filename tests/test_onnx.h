/* ONNX files for the tests, from a short text. Statements end in ';', and words are set apart by
 * spaces:
 *
 *   input x f32[?,2];   stored w f32[2]{1,2};   y = Mul x w;   output y f32[?,2]
 *
 * A tensor without elements counts up from 0. A node's operands are names, '-' for one left out, or
 * tensors, which become Constant nodes. Attributes are axis=1, alpha=0.5, perm=[1,0], reals=[1.0],
 * mode='text' or value=TENSOR. An op of another domain is DOMAIN:Op. A list of texts is
 * names=(a,b). The statements from `begin` to `end NAME` are a subgraph, for body=@NAME. */
#ifndef TESTS_TEST_ONNX_H
#define TESTS_TEST_ONNX_H

#include "tests/support/evaluate.h"

#include "onnx/draft.h"
#include "onnx/onnx.h"

/* The model being written, and the graph last loaded. */
static lk_onnx_draft draft;
static Pb__Model model;
static lk_graph *graph;

/* The graph that a subgraph interrupts, and the subgraphs so far, as attributes. */
static Pb__Graph outer_proto;
static Pb__Node subgraphs;

#define APPEND(message, field, item)                                                               \
  lk_onnx_append(&draft, (void *)&(message)->field, &(message)->n_##field, item)
// NOLINTNEXTLINE(bugprone-macro-parentheses): a type takes none.
#define NEW(type, initial) ((type *)lk_onnx_copy(&draft, (type[]){initial}, sizeof(type)))

static char *copy_of(const char *text) {
  return lk_arena_copy(test_arena(), text, strlen(text) + 1);
}

/* The numbers between the bracket at `text` and the one that closes it. '?' is LK_UNKNOWN. */
static lk_tensor parse_numbers(const char *text) {
  double *numbers = test_memory(strlen(text), sizeof *numbers);
  int64_t count = 0;
  for (char *next = (char *)text + 1; !strchr("]}", *next); next += *next == ',') {
    expect(strchr("?-0123456789in", *next), "'%s' is no list of numbers", text);
    bool is_unknown = *next == '?';
    numbers[count++] = is_unknown ? LK_UNKNOWN : strtod(next, &next);
    next += is_unknown;
  }
  return (lk_tensor){{LK_F64, LK_SHAPE(count)}, numbers};
}

static void *numbers_as(const lk_tensor *numbers, lk_dtype dtype) {
  void *elements = test_memory(lk_size(numbers), lk_dtype_size(dtype));
  lk_convert(elements, dtype, numbers->data, LK_F64, lk_size(numbers));
  return elements;
}

static lk_tensor tensor_of(const char *word) {
  static const char *const names[LK_DTYPE_COUNT] = {
      [LK_F32] = "f32[", [LK_F64] = "f64[", [LK_F16] = "f16[", [LK_I8] = "i8[",    [LK_U8] = "u8[",
      [LK_I32] = "i32[", [LK_I64] = "i64[", [LK_U64] = "u64[", [LK_BOOL] = "bool["};
  lk_tensor tensor = {0};
  for (lk_dtype dtype = LK_F32; dtype <= LK_BOOL; dtype++)
    if (names[dtype] && strstr(word, names[dtype]) == word) tensor.type.dtype = dtype;
  expect(tensor.type.dtype != LK_NO_DTYPE, "'%s' is no tensor", word);
  lk_tensor dims = parse_numbers(strchr(word, '['));
  for (size_t axis = 0; axis < lk_size(&dims); axis++)
    tensor.type.shape.dims[tensor.type.shape.rank++] = lk_get_integer(&dims, axis);
  tensor.data = test_memory(lk_type_bytes(&tensor.type), 1);
  for (size_t i = 0; i < lk_size(&tensor); i++)
    lk_set(&tensor, i, (double)i);
  if (!strchr(word, '{')) return tensor;
  lk_tensor numbers = parse_numbers(strchr(word, '{'));
  expect(lk_size(&numbers) == lk_size(&tensor), "'%s' is not filled", word);
  return (lk_tensor){tensor.type, numbers_as(&numbers, tensor.type.dtype)};
}

static Pb__Attribute parse_attribute(char *text) {
  bool is_real = strchr(text, '.');
  if (text[0] == '\'') {
    text[strlen(text) - 1] = '\0';
    return (Pb__Attribute){.type = LK_ATTRIBUTE_TEXT, .text = text + 1};
  }
  if (text[0] == '@') return *lk_find_attribute(&subgraphs, text + 1);
  if (text[0] == '(') {
    Pb__Attribute list = {.type = LK_ATTRIBUTE_TEXTS};
    for (char *item; (item = strtok_r(text, "(,)", &text));)
      APPEND(&list, texts, item);
    return list;
  }
  if (text[0] == '[') {
    lk_tensor list = parse_numbers(text);
    size_t count = lk_size(&list);
    if (is_real)
      return (Pb__Attribute){
          .type = LK_ATTRIBUTE_REALS, .n_reals = count, .reals = numbers_as(&list, LK_F32)};
    return (Pb__Attribute){
        .type = LK_ATTRIBUTE_INTEGERS, .n_integers = count, .integers = numbers_as(&list, LK_I64)};
  }
  if (strchr(text, '[')) {
    lk_tensor tensor = tensor_of(text);
    return (Pb__Attribute){.type = LK_ATTRIBUTE_TENSOR,
                           .tensor = lk_onnx_tensor(&draft, NULL, &tensor)};
  }
  if (is_real) return (Pb__Attribute){.type = LK_ATTRIBUTE_REAL, .real = strtof(text, NULL)};
  return (Pb__Attribute){.type = LK_ATTRIBUTE_INTEGER, .integer = strtoll(text, NULL, 10)};
}

static Pb__Value *declared(char *name, lk_type type) {
  Pb__Value *value = NEW(Pb__Value, PB__VALUE__INIT);
  value->name = name;
  value->type = NEW(Pb__Type, PB__TYPE__INIT);
  Pb__TensorType *tensor = value->type->tensor = NEW(Pb__TensorType, PB__TENSOR_TYPE__INIT);
  tensor->has_elem_type = true;
  tensor->elem_type = lk_dtype_to_onnx(type.dtype);
  tensor->shape = NEW(Pb__Shape, PB__SHAPE__INIT);
  for (int axis = 0; axis < type.shape.rank; axis++) {
    Pb__Dim *dim = NEW(Pb__Dim, PB__DIM__INIT);
    dim->value = type.shape.dims[axis];
    dim->has_value = dim->value != LK_UNKNOWN;
    if (!dim->has_value) dim->symbol = "n";
    APPEND(tensor->shape, dims, dim);
  }
  return value;
}

/* NULL at the end. */
static char *next_word(char **rest) {
  return strtok_r(*rest, " ", rest);
}

static void add_operand(Pb__Node *node, char *word) {
  char *value = strchr(word, '=');
  if (value) {
    *value++ = '\0';
    lk_onnx_add_attribute(&draft, node, word, parse_attribute(value));
  } else if (strchr(word, '[')) {
    lk_tensor tensor = tensor_of(word);
    APPEND(node, inputs, lk_onnx_add_constant(&draft, NULL, &tensor));
  } else {
    APPEND(node, inputs, strcmp(word, "-") == 0 ? "" : word);
  }
}

static void add_node(char *first_output, char *rest) {
  Pb__Node *node = NEW(Pb__Node, PB__NODE__INIT);
  for (char *word = first_output; strcmp(word, "=") != 0; word = next_word(&rest))
    APPEND(node, outputs, word);
  node->op_type = next_word(&rest);
  if (strchr(node->op_type, ':')) node->domain = strsep(&node->op_type, ":");
  for (char *word; (word = next_word(&rest));)
    add_operand(node, word);
  APPEND(&draft.proto, nodes, node);
}

static void end_subgraph(const char *name) {
  uint8_t *packed = test_memory(pb__graph__get_packed_size(&draft.proto), 1);
  Pb__Attribute value = {.type = LK_ATTRIBUTE_GRAPH, .has_graph = true};
  value.graph = (ProtobufCBinaryData){pb__graph__pack(&draft.proto, packed), packed};
  lk_onnx_add_attribute(&draft, &subgraphs, name, value);
  draft.proto = outer_proto;
}

static void add_statement(char *rest) {
  char *kind = next_word(&rest);
  if (strcmp(kind, "begin") == 0) {
    outer_proto = draft.proto;
    draft.proto = (Pb__Graph)PB__GRAPH__INIT;
    return;
  }
  if (strcmp(kind, "end") == 0) {
    end_subgraph(next_word(&rest));
    return;
  }
  if (strchr(rest, '=')) {
    add_node(kind, rest);
    return;
  }
  char *name = next_word(&rest);
  lk_tensor tensor = tensor_of(next_word(&rest));
  if (strcmp(kind, "stored") == 0) {
    APPEND(&draft.proto, initializers, lk_onnx_tensor(&draft, name, &tensor));
  } else if (strcmp(kind, "input") == 0) {
    APPEND(&draft.proto, inputs, declared(name, tensor.type));
  } else {
    APPEND(&draft.proto, outputs, declared(name, tensor.type));
  }
}

/* Starts a new model at opset 20. Its messages may be changed until it is loaded. */
static void describe(const char *text) {
  lk_arena_free(&draft.arena);
  draft = (lk_onnx_draft){.proto = PB__GRAPH__INIT};
  model = (Pb__Model)PB__MODEL__INIT;
  subgraphs = (Pb__Node)PB__NODE__INIT;
  model.graph = &draft.proto;
  APPEND(&model, opsets, NEW(Pb__Opset, PB__OPSET__INIT));
  model.opsets[0]->has_version = true;
  model.opsets[0]->version = 20;
  for (char *rest = copy_of(text); rest;)
    add_statement(strsep(&rest, ";"));
}

static lk_status load_file(const char *path) {
  lk_graph_destroy(graph);
  return lk_onnx_load(path, &graph);
}

static lk_status load_bytes(const void *data, size_t bytes) {
  FILE *file = fopen(test_path("model.onnx"), "wb");
  expect(file, "cannot open the model's file");
  size_t written = fwrite(data, 1, bytes, file);
  expect(fclose(file) == 0 && written == bytes, "cannot write the model");
  return load_file(test_path("model.onnx"));
}

static lk_status load(void) {
  uint8_t *packed = test_memory(pb__model__get_packed_size(&model), 1);
  lk_mapping file = {packed, pb__model__pack(&model, packed)};
  keep_as_seed("onnx", file);
  return load_bytes(file.data, file.bytes);
}

static int forget_model(void **state) {
  lk_graph_destroy(graph);
  graph = NULL;
  lk_arena_free(&draft.arena);
  return clean_up(state);
}

#endif
