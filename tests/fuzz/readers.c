#include "tests/fuzz/readers.h"

#include "checkpoint/safetensors.h"
#include "data/formats.h"
#include "executor/passes/passes.h"
#include "onnx/onnx.h"
#include "trainer/loss_scaler.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

/* Reads every byte, so that the sanitizer checks them all. */
static void touch(const lk_tensor *tensor) {
  volatile unsigned char byte = 0;
  for (size_t i = 0; i < lk_type_bytes(&tensor->type); i++)
    byte = ((const unsigned char *)tensor->data)[i];
  (void)byte;
}

static lk_status read_array(lk_mapping bytes) {
  lk_arena arena = {0};
  lk_tensor tensor;
  lk_status status = lk_parse_array(bytes, &arena, &tensor);
  if (status == LK_OK) touch(&tensor);
  lk_arena_free(&arena);
  return status;
}

static lk_status touch_entry(lk_data *data, const char *name, lk_status parsed,
                             const lk_tensor *tensor) {
  if (parsed == LK_OK) touch(tensor);
  return parsed;
}

static lk_status read_npz(lk_mapping bytes) {
  lk_data data = {0};
  lk_status status = lk_parse_npz("input", bytes, &data, touch_entry);
  lk_arena_free(&data.arena);
  return status;
}

/* Asks for each tensor in the shape that the file claims, as a model that matches it would. */
static lk_status touch_tensors(const lk_safetensors *file) {
  const char *name = NULL;
  json_t *entry = NULL;
  json_object_foreach(file->header, name, entry) {
    if (strcmp(name, "__metadata__") == 0) continue;
    const json_t *dims = json_object_get(entry, "shape");
    lk_shape shape = {.rank = (int)LK_MIN(json_array_size(dims), LK_MAX_RANK)};
    for (int axis = 0; axis < shape.rank; axis++)
      shape.dims[axis] = json_integer_value(json_array_get(dims, (size_t)axis));
    LK_TRY(lk_shape_check(&shape));
    lk_tensor tensor;
    LK_TRY(lk_safetensors_find(file, name, &shape, &tensor));
    touch(&tensor);
  }
  return LK_OK;
}

static lk_status read_safetensors(lk_mapping bytes) {
  lk_safetensors file = {.path = lk_path_of("input"), .file = bytes};
  lk_status status = lk_safetensors_parse(&file);
  if (status == LK_OK) status = touch_tensors(&file);
  json_decref(file.header);
  return status;
}

static lk_status use_state(json_t *state) {
  lk_settings settings = lk_settings_or_defaults(NULL);
  LK_TRY(lk_settings_inherit(&settings, json_object_get(state, "settings"), true));
  lk_loss_scaler scaler = lk_loss_scaler_for(&settings);
  LK_TRY(lk_loss_scaler_restore(&scaler, json_object_get(state, "loss_scaler")));
  settings.device = LK_DEVICE_CPU;
  settings.precision = LK_PRECISION_FP32;
  LK_TRY(lk_settings_resolve(&settings));
  return lk_scheduled_rate(&settings, 1, 2) >= 0 ? LK_OK : lk_fail(LK_INVALID, "a negative rate");
}

/* Any change breaks the checksum, so this mends it first, to let the change reach the parser. */
static lk_status read_state(lk_mapping bytes) {
  enum { DIGITS = 16, TAIL = sizeof ",\n  \"checksum\": \"0123456789abcdef\"\n}\n" - 1 };
  lk_arena arena = {0};
  char *text = lk_arena_copy(&arena, bytes.data, bytes.bytes);
  LK_ALLOCATED(text);
  if (bytes.bytes > TAIL) {
    char digits[DIGITS + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64, (uint64_t)XXH3_64bits(text, bytes.bytes - TAIL));
    memcpy(text + bytes.bytes - strlen("\"\n}\n") - DIGITS, digits, DIGITS);
  }
  json_t *state = NULL;
  lk_status status =
      lk_json_parse_sealed(&(lk_mapping){(unsigned char *)text, bytes.bytes}, "input", &state);
  if (status == LK_OK) status = use_state(state);
  json_decref(state);
  lk_arena_free(&arena);
  return status;
}

/* Nodes are checked and lowered only when the graph gets its shapes: 2 for each unknown dim. */
static lk_status lower(const lk_graph *model, lk_arena *arena) {
  lk_binding *bindings = lk_arena_alloc(arena, (size_t)model->node_count, sizeof *bindings);
  LK_ALLOCATED(bindings);
  int count = 0;
  for (int i = 0; i < model->node_count; i++) {
    const lk_node *node = model->nodes[i];
    if (node->op != &lk_op_input) continue;
    lk_type type = lk_info(model, node->outputs[0])->type;
    for (int axis = 0; axis < type.shape.rank; axis++)
      if (type.shape.dims[axis] == LK_UNKNOWN) type.shape.dims[axis] = 2;
    bindings[count++] = (lk_binding){node->name, {type, NULL}};
  }
  lk_graph *lowered = NULL;
  return lk_specialize(model, count, bindings, true, arena, &lowered);
}

/* The file is its own external data, so no other is opened. */
static lk_status read_onnx(lk_mapping bytes) {
  lk_graph *model = NULL;
  LK_TRY(lk_onnx_parse("input", bytes, &bytes, &model));
  lk_arena arena = {0};
  lk_status status = lower(model, &arena);
  lk_arena_free(&arena);
  lk_graph_destroy(model);
  return status;
}

const reader readers[] = {{"npy", read_array},
                          {"idx", read_array},
                          {"npz", read_npz},
                          {"safetensors", read_safetensors},
                          {"state", read_state},
                          {"onnx", read_onnx},
                          {0}};
