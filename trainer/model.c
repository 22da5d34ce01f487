#include "trainer/model.h"

#include "checkpoint/checkpoint.h"
#include "collectives/root.h"
#include "onnx/onnx.h"
#include "onnx/quantize.h"
#include "trainer/run_folder.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

lk_status lk_adapt_model(const lk_settings *settings, const lk_graph **graph, lk_graph **made) {
  if (settings->quantize == LK_QUANTIZE_NONE) return LK_OK;
  LK_TRY(lk_quantize_model(*graph, 8, made));
  *graph = *made;
  return LK_OK;
}

static uint64_t hash_name_and_shape(const char *name, const lk_shape *shape, uint64_t hash) {
  hash = XXH3_64bits_withSeed(name, strlen(name), hash);
  return XXH3_64bits_withSeed(shape->dims, (size_t)LK_MAX(shape->rank, 0) * sizeof(int64_t), hash);
}

uint64_t lk_hash_structure(const lk_graph *graph) {
  uint64_t hash = 0;
  for (int i = 0; i < graph->node_count; i++) {
    const lk_node *node = graph->nodes[i];
    double numbers[] = {node->attrs.scale, node->attrs.epsilon, node->attrs.momentum,
                        node->attrs.rate};
    hash = hash_name_and_shape(node->op == &lk_op_weight ? node->name : node->op->name,
                               &lk_info(graph, node->outputs[0])->type.shape, hash);
    hash = XXH3_64bits_withSeed(node->inputs, (size_t)node->input_count * sizeof(lk_value), hash);
    hash = XXH3_64bits_withSeed(node->attrs.data, node->attrs.bytes, hash);
    hash = XXH3_64bits_withSeed(numbers, sizeof numbers, hash);
  }
  return hash;
}

uint64_t lk_hash_weights(const lk_graph *graph) {
  uint64_t hash = 0;
  for (int i = 0; i < graph->weight_count; i++) {
    const lk_weight *weight = &graph->weights[i];
    hash = hash_name_and_shape(weight->name, &weight->shape, hash);
    hash = XXH3_64bits_withSeed(weight->data, lk_elements(&weight->shape) * sizeof(float), hash);
  }
  return hash;
}

static lk_status copy_weights(const lk_safetensors *file, lk_graph *graph) {
  for (int i = 0; i < graph->weight_count; i++) {
    lk_weight *weight = &graph->weights[i];
    lk_tensor values;
    LK_TRY(lk_safetensors_find(file, weight->name, &weight->shape, &values));
    lk_convert(weight->data, LK_F32, values.data, values.type.dtype, lk_size(&values));
  }
  return LK_OK;
}

lk_status lk_attach_run_settings(lk_graph *graph, json_t *settings, json_t *classes) {
  LK_ALLOCATED(!classes || json_object_set(settings, "classes", classes) == 0);
  char *text = json_dumps(settings, JSON_COMPACT);
  graph->run_settings = lk_graph_copy_text(graph, text);
  free(text);
  LK_ALLOCATED(graph->run_settings);
  return LK_OK;
}

static lk_status load_run(const char *folder, const json_t *description, lk_graph **out) {
  lk_checkpoint checkpoint;
  LK_TRY(lk_checkpoint_open_newest(folder, &checkpoint));
  LK_REQUIRE(checkpoint.step > 0, "%s has no checkpoint yet", folder);
  lk_status status = lk_run_load_model(folder, description, out);
  if (status == LK_OK) status = copy_weights(&checkpoint.files[LK_MODEL_FILE], *out);
  lk_checkpoint_close(&checkpoint);
  LK_TRY(status);
  return lk_attach_run_settings(*out, json_object_get(description, "settings"),
                                json_object_get(json_object_get(description, "data"), "classes"));
}

lk_status lk_graph_load(const char *path, lk_graph **out) {
  *out = NULL;
  if (!lk_is_folder(path)) return lk_onnx_load(path, out);
  json_t *description = NULL;
  lk_status status = lk_run_read(path, &description);
  if (status == LK_OK) status = load_run(path, description, out);
  json_decref(description);
  if (status != LK_OK) {
    lk_graph_destroy(*out);
    *out = NULL;
  }
  return status;
}

static lk_status spread_run(lk_world *world, const char *folder, lk_graph **graph) {
  LK_TRY(lk_world_agree(world, world->rank == 0 ? lk_graph_load(folder, graph) : LK_OK));
  LK_TRY(lk_run_spread_model(world, folder, graph));
  lk_graph *own = *graph;
  for (int i = 0; i < own->weight_count; i++)
    LK_TRY(lk_world_broadcast(world, own->weights[i].data,
                              lk_elements(&own->weights[i].shape) * sizeof(float)));
  lk_mapping settings = {(const unsigned char *)own->run_settings,
                         own->run_settings ? strlen(own->run_settings) + 1 : 0};
  LK_TRY(lk_spread_from_root(world, &settings, own->arena));
  own->run_settings = (const char *)settings.data;
  return LK_OK;
}

lk_status lk_graph_load_on_all(lk_world *world, const char *path, lk_graph **out) {
  *out = NULL;
  bool is_run = world->rank == 0 && lk_is_folder(path);
  LK_TRY(lk_world_broadcast(world, &is_run, sizeof is_run));
  lk_status status =
      is_run ? spread_run(world, path, out) : lk_world_agree(world, lk_graph_load(path, out));
  if (status != LK_OK) {
    lk_graph_destroy(*out);
    *out = NULL;
  }
  return status;
}
