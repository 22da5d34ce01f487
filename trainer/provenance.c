#include "trainer/provenance.h"

#include "onnx/lower.h"
#include "runtime/pulse.h"
#include "trainer/model.h"
#include "trainer/run_folder.h"

#include <string.h>
#include <xxhash.h>

lk_status lk_record_model(json_t *description, const lk_graph *graph) {
  json_t *hashes =
      json_pack("{s:o, s:o, s:s}", "model", lk_json_hash(lk_hash_weights(graph)), "structure",
                lk_json_hash(lk_hash_structure(graph)), "version", lk_version());
  LK_ALLOCATED(json_object_update_new(description, hashes) == 0);
  return LK_OK;
}

static lk_status compare_weights(const lk_graph *now, const lk_graph *before) {
  for (int i = 0; i < now->weight_count; i++) {
    const lk_weight *weight = &now->weights[i];
    LK_REQUIRE(i < before->weight_count, "'%s' is new", weight->name);
    const lk_weight *old = &before->weights[i];
    LK_REQUIRE(strcmp(weight->name, old->name) == 0, "'%s' stands where '%s' stood", weight->name,
               old->name);
    LK_REQUIRE(lk_shape_equal(&weight->shape, &old->shape), "'%s' is %s, and was %s", weight->name,
               LK_SHOW(weight->shape), LK_SHOW(old->shape));
    LK_REQUIRE(memcmp(weight->data, old->data, lk_elements(&old->shape) * sizeof(float)) == 0,
               "'%s' has other values", weight->name);
  }
  LK_REQUIRE(before->weight_count == now->weight_count, "'%s' is gone",
             before->weights[now->weight_count].name);
  return LK_OK;
}

/* The next node from `*place` on that came from a file, or NULL. */
static const Pb__Node *next_imported(const lk_graph *graph, int *place, lk_arena *arena) {
  ProtobufCAllocator allocator = lk_proto_allocator(arena);
  while (*place < graph->node_count) {
    const lk_node *node = graph->nodes[(*place)++];
    if (node->op == &lk_op_onnx)
      return pb__node__unpack(&allocator, node->attrs.bytes, node->attrs.data);
  }
  return NULL;
}

static lk_status compare_nodes(const lk_graph *now, const lk_graph *before, lk_arena *arena) {
  for (int place = 0, old_place = 0;;) {
    const Pb__Node *node = next_imported(now, &place, arena);
    const Pb__Node *old = next_imported(before, &old_place, arena);
    if (!node || !old) return LK_OK;
    LK_REQUIRE(strcmp(node->op_type, old->op_type) == 0, "node '%s' is %s, and was %s",
               now->nodes[place - 1]->name, node->op_type, old->op_type);
  }
}

/* Fails with the first difference from the run's own graph that can be named. */
static lk_status name_change(const char *folder, const json_t *description, const lk_graph *graph) {
  lk_graph *before = NULL;
  if (lk_run_load_model(folder, description, &before) != LK_OK) return LK_OK;
  lk_arena arena = {0};
  /* A run that quantizes stores another graph than it was given. */
  bool is_original =
      lk_json_is_hash(json_object_get(description, "model"), lk_hash_weights(before));
  lk_status status = is_original ? compare_weights(graph, before) : LK_OK;
  if (is_original && status == LK_OK) status = compare_nodes(graph, before, &arena);
  lk_arena_free(&arena);
  lk_graph_destroy(before);
  return status;
}

lk_status lk_check_model(const char *folder, const json_t *description, const lk_graph *graph) {
  /* Another release may hash the same structure differently. */
  const char *version = json_string_value(json_object_get(description, "version"));
  bool has_same_structure =
      !version || strcmp(version, lk_version()) != 0 ||
      lk_json_is_hash(json_object_get(description, "structure"), lk_hash_structure(graph));
  bool has_same_weights =
      lk_json_is_hash(json_object_get(description, "model"), lk_hash_weights(graph));
  if (has_same_structure && has_same_weights) return LK_OK;
  const char *change = has_same_weights ? "its nodes or constants differ" : "its weights differ";
  if (name_change(folder, description, graph) != LK_OK) change = lk_error_message();
  return lk_fail(LK_INVALID,
                 "%s was started from another model (%s): use `lockstep resume` to go on with that "
                 "one, or choose another --out",
                 folder, change);
}

/* Of every byte, up to 1 GiB. Of a larger array it covers that much, in evenly spread blocks. */
static uint64_t checksum_of(const lk_tensor *array) {
  enum { BLOCK_BYTES = 1 << 20, MOST_BLOCKS = 1024 };
  size_t bytes = lk_type_bytes(&array->type);
  size_t blocks = LK_MIN(lk_ceil_div(bytes, BLOCK_BYTES), MOST_BLOCKS);
  uint64_t hash = 0;
  for (size_t i = 0; i < blocks; i++) {
    LK_DOING(LK_FILING, "a read of the data");
    lk_range share = lk_share(bytes, i, blocks);
    hash = XXH3_64bits_withSeed((const char *)array->data + share.begin,
                                LK_MIN(lk_range_size(share), BLOCK_BYTES), hash);
  }
  return hash;
}

static bool is_read(const lk_task *task, const lk_array *array) {
  for (int i = 0; i < task->input_count; i++)
    if (task->inputs[i].array == &array->tensor) return true;
  for (int i = 0; i < task->set_count; i++)
    if (task->sets[i].offsets == &array->tensor) return true;
  return task->labels == &array->tensor;
}

lk_status lk_describe_data(const lk_task *task, json_t **out) {
  const lk_data *data = task->data;
  json_t *sources = json_array();
  json_t *arrays = json_object();
  *out = json_pack("{s:o, s:I, s:o, s:o}", "sources", sources, "samples",
                   (json_int_t)task->sampler.samples, "fingerprint",
                   lk_json_hash(task->fingerprint), "arrays", arrays);
  LK_ALLOCATED(*out);
  LK_ALLOCATED(json_array_size(task->classes) == 0 ||
               json_object_set(*out, "classes", task->classes) == 0);
  /* Arrays in memory cannot be reopened, so data with any has no sources. */
  for (int i = 0; !data->has_memory_arrays && i < data->source_count; i++)
    LK_REQUIRE(json_array_append_new(sources, json_string(data->sources[i])) == 0,
               "a run cannot store a path that is not UTF-8");
  for (const lk_array *array = data->arrays; array < data->arrays + data->array_count; array++) {
    if (!is_read(task, array)) continue;
    const lk_type *type = &array->tensor.type;
    json_t *facts =
        json_pack("{s:s, s:s, s:o}", "dtype", lk_dtype_name(type->dtype), "shape",
                  LK_SHOW(type->shape), "checksum", lk_json_hash(checksum_of(&array->tensor)));
    LK_REQUIRE(json_object_set_new(arrays, array->name, facts) == 0,
               "a run cannot store the name '%s', which is not UTF-8", array->name);
  }
  return LK_OK;
}

static bool agree_on(const json_t *a, const json_t *b, const char *key) {
  return json_equal(json_object_get(a, key), json_object_get(b, key));
}

static const char *text_in(const json_t *object, const char *key) {
  const char *text = json_string_value(json_object_get(object, key));
  return text ? text : "";
}

/* The fingerprint is of values, and so decides alone for an array whose element type has changed.
 */
lk_status lk_check_data(const char *folder, const json_t *stored, const json_t *given) {
  bool has_same_fingerprint = agree_on(stored, given, "fingerprint");
  lk_text changes = {0};
  const char *name = NULL;
  json_t *now = NULL;
  json_object_foreach(json_object_get(given, "arrays"), name, now) {
    const json_t *before = json_object_get(json_object_get(stored, "arrays"), name);
    bool has_same_dtype = agree_on(now, before, "dtype");
    if (!before || (has_same_dtype ? agree_on(now, before, "checksum") : has_same_fingerprint))
      continue;
    if (has_same_dtype && agree_on(now, before, "shape")) {
      lk_text_add(&changes, "; ", "'%s' has other values", name);
    } else {
      lk_text_add(&changes, "; ", "'%s' is %s%s, and was %s%s", name, text_in(now, "dtype"),
                  text_in(now, "shape"), text_in(before, "dtype"), text_in(before, "shape"));
    }
  }
  LK_REQUIRE(has_same_fingerprint && !changes.length,
             "the data differs from what %s was started on%s%s", folder, changes.length ? ": " : "",
             changes.text);
  return LK_OK;
}
