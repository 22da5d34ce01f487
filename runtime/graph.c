#include "runtime/graph.h"

#include <stdlib.h>
#include <string.h>

static const lk_value_info no_value;

static lk_status leaf_infer(lk_node *node, const lk_type *in, lk_type *out) {
  lk_dtype dtype = node->attrs.dtype;
  LK_REQUIRE(dtype > LK_NO_DTYPE && dtype <= LK_BOOL, "%d is not a dtype", (int)dtype);
  out[0] = (lk_type){dtype, node->attrs.shape};
  return LK_OK;
}

#define LEAF(op_name) {.name = (op_name), .output_count = 1, .traits = LK_LEAF, .infer = leaf_infer}
const lk_op_def lk_op_input = LEAF("input");
const lk_op_def lk_op_constant = LEAF("constant");
const lk_op_def lk_op_weight = LEAF("weight");

static bool start_values(lk_graph *g) {
  g->values = (lk_value_info **)lk_arena_grow(g->arena, NULL, 0, sizeof(lk_value_info *));
  g->value_count = 1;
  return g->values != NULL;
}

lk_status lk_graph_create(lk_graph **out) {
  *out = NULL;
  lk_graph *graph = lk_calloc(1, sizeof *graph);
  LK_ALLOCATED(graph);
  graph->arena = &graph->own_arena;
  if (!start_values(graph)) {
    lk_graph_destroy(graph);
    return lk_fail(LK_NO_MEMORY, "out of memory");
  }
  *out = graph;
  return LK_OK;
}

void lk_graph_destroy(lk_graph *graph) {
  if (!graph) return;
  lk_arena_free(&graph->own_arena);
  free(graph);
}

lk_graph *lk_graph_derive(const lk_graph *like, lk_arena *arena) {
  lk_graph *graph = lk_arena_alloc(arena, 1, sizeof *graph);
  if (!graph) return NULL;
  *graph = (lk_graph){.arena = arena,
                      .weights = like->weights,
                      .weight_count = like->weight_count,
                      .concrete = like->concrete,
                      .is_alone = like->is_alone,
                      .share = like->share,
                      .training = like->training,
                      .as_written = like->as_written,
                      .mixed = like->mixed};
  return start_values(graph) ? graph : NULL;
}

lk_status lk_graph_status(const lk_graph *graph) {
  if (graph->status == LK_OK) return LK_OK;
  return lk_fail(graph->status, "%s", graph->error ? graph->error : "out of memory");
}

lk_value lk_graph_fail(lk_graph *g, lk_status status) {
  if (g->status == LK_OK && status != LK_OK) {
    g->status = status;
    g->error = lk_arena_format(g->arena, "%s", lk_error_message());
  }
  return LK_NO_VALUE;
}

static void *checked(lk_graph *g, void *memory) {
  if (!memory) lk_graph_fail(g, lk_fail(LK_NO_MEMORY, "out of memory"));
  return memory;
}

void *lk_graph_alloc(lk_graph *g, size_t count, size_t size) {
  return checked(g, lk_arena_alloc(g->arena, count, size));
}

const char *lk_graph_copy_text(lk_graph *g, const char *text) {
  return text ? checked(g, lk_arena_copy(g->arena, text, strlen(text) + 1)) : NULL;
}

void lk_graph_scope(lk_graph *graph, const char *name) {
  graph->scope = lk_graph_copy_text(graph, name);
}

/* Returns `items` with room for one more, or unchanged if the graph has failed. */
static void *grown(lk_graph *g, void *items, int count, size_t size) {
  if (g->status != LK_OK) return items;
  void *larger = checked(g, lk_arena_grow(g->arena, items, (size_t)count, size));
  return larger ? larger : items;
}

static lk_value add_value(lk_graph *g, const lk_node *producer, const lk_type *type) {
  lk_value_info *info = lk_graph_alloc(g, 1, sizeof *info);
  g->values =
      (lk_value_info **)grown(g, (void *)g->values, g->value_count, sizeof(lk_value_info *));
  if (!info || g->status != LK_OK) return LK_NO_VALUE;
  *info = (lk_value_info){.type = *type, .producer = producer};
  g->values[g->value_count] = info;
  return g->value_count++;
}

lk_node *lk_graph_append(lk_graph *g, const lk_node *draft, const lk_type *types) {
  lk_node *node = lk_graph_alloc(g, 1, sizeof *node);
  size_t id_count = (size_t)draft->input_count + (size_t)draft->output_count;
  lk_value *ids = lk_graph_alloc(g, id_count, sizeof *ids);
  g->nodes = (lk_node **)grown(g, (void *)g->nodes, g->node_count, sizeof(lk_node *));
  if (!node || !ids || g->status != LK_OK) return NULL;

  *node = *draft;
  node->inputs = ids;
  node->outputs = ids + draft->input_count;
  node->place = g->node_count;
  for (int i = 0; i < draft->input_count; i++)
    node->inputs[i] = draft->inputs[i];
  for (int i = 0; i < draft->output_count; i++)
    node->outputs[i] = add_value(g, node, &types[i]);
  if (g->status != LK_OK) return NULL;
  g->nodes[g->node_count++] = node;
  return node;
}

lk_value lk_graph_add_constant(lk_graph *g, const lk_type *type, const void *data) {
  lk_node draft = {.op = &lk_op_constant, .name = g->scope, .output_count = 1};
  draft.attrs = (lk_attrs){
      .dtype = type->dtype, .shape = type->shape, .data = data, .bytes = lk_type_bytes(type)};
  const lk_node *node = lk_graph_append(g, &draft, type);
  return node ? node->outputs[0] : LK_NO_VALUE;
}

lk_value lk_graph_add_weight(lk_graph *g, lk_weight weight) {
  g->weights = grown(g, g->weights, g->weight_count, sizeof weight);
  lk_node draft = {.op = &lk_op_weight, .name = weight.name, .output_count = 1};
  draft.attrs = (lk_attrs){.dtype = LK_F32, .shape = weight.shape, .index = g->weight_count};
  const lk_node *node = lk_graph_append(g, &draft, &(lk_type){LK_F32, weight.shape});
  if (!node) return LK_NO_VALUE;
  g->weights[g->weight_count++] = weight;
  return node->outputs[0];
}

void lk_graph_add_result(lk_graph *g, lk_result result) {
  g->results = grown(g, g->results, g->result_count, sizeof result);
  if (g->status == LK_OK) g->results[g->result_count++] = result;
}

static void copy_node(lk_graph *copy, const lk_graph *graph, const lk_node *node) {
  if (node->op == &lk_op_weight) {
    lk_weight weight = graph->weights[node->attrs.index];
    weight.name = lk_graph_copy_text(copy, weight.name);
    weight.data = NULL;
    lk_graph_add_weight(copy, weight);
    return;
  }
  lk_node draft = *node;
  draft.name = lk_graph_copy_text(copy, node->name);
  if (node->attrs.data)
    draft.attrs.data =
        checked(copy, lk_arena_copy(copy->arena, node->attrs.data, node->attrs.bytes));
  lk_type *types = lk_graph_alloc(copy, (size_t)node->output_count, sizeof *types);
  for (int i = 0; types && i < node->output_count; i++)
    types[i] = graph->values[node->outputs[i]]->type;
  if (types) lk_graph_append(copy, &draft, types);
}

lk_status lk_graph_copy_structure(const lk_graph *graph, lk_graph **out) {
  LK_TRY(lk_graph_status(graph));
  LK_TRY(lk_graph_create(out));
  lk_graph *copy = *out;
  /* Values keep their ids, because they are numbered in the order of their nodes. */
  for (int i = 0; i < graph->node_count; i++)
    copy_node(copy, graph, graph->nodes[i]);
  for (int i = 0; i < graph->result_count; i++) {
    lk_result result = graph->results[i];
    result.name = lk_graph_copy_text(copy, result.name);
    lk_graph_add_result(copy, result);
  }
  lk_status status = lk_graph_status(copy);
  if (status != LK_OK) {
    lk_graph_destroy(copy);
    *out = NULL;
  }
  return status;
}

const lk_value_info *lk_info(const lk_graph *g, lk_value value) {
  return value > LK_NO_VALUE && value < g->value_count ? g->values[value] : &no_value;
}

const char *lk_graph_weight_at(const lk_graph *graph, int index, lk_array_view *out) {
  if (index < 0 || index >= graph->weight_count) return NULL;
  const lk_weight *weight = &graph->weights[index];
  *out = (lk_array_view){LK_F32, weight->shape, weight->data};
  return weight->name;
}

const char *lk_graph_input_at(const lk_graph *graph, int index, lk_array_view *out) {
  for (int i = 0; i < graph->node_count; i++) {
    const lk_node *node = graph->nodes[i];
    if (node->op != &lk_op_input || index-- != 0) continue;
    *out = (lk_array_view){node->attrs.dtype, node->attrs.shape, NULL};
    return node->name;
  }
  return NULL;
}

lk_shape lk_shape_of(const lk_graph *graph, lk_value value) {
  return lk_info(graph, value)->type.shape;
}

int64_t lk_dim(const lk_graph *g, lk_value value, int axis) {
  const lk_shape *shape = &lk_info(g, value)->type.shape;
  if (axis < 0) axis += shape->rank;
  return axis >= 0 && axis < shape->rank ? shape->dims[axis] : 1;
}

const lk_node *lk_made_by(const lk_graph *g, lk_value value, const lk_op_def *op) {
  const lk_node *node = lk_info(g, value)->producer;
  return node && node->op == op && node->outputs[0] == value ? node : NULL;
}

lk_tensor lk_constant_of(const lk_graph *g, lk_value value) {
  const lk_node *node = lk_made_by(g, value, &lk_op_constant);
  return (lk_tensor){lk_info(g, value)->type, node ? (void *)node->attrs.data : NULL};
}

int lk_find_weight(const lk_graph *g, const char *name) {
  for (int i = 0; i < g->weight_count; i++)
    if (strcmp(g->weights[i].name, name) == 0) return i;
  return -1;
}
