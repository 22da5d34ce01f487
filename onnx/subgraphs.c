#include "onnx/subgraphs.h"

#include <jansson.h>

/* The attributes that hold the node's subgraphs, up to a NULL. */
static const char *const *subgraph_names(const Pb__Node *node) {
  static const char *const names[] = {"then_branch", "else_branch", NULL, "body", NULL};
  if (lk_is_foreign_domain(node->domain)) return &names[2];
  if (strcmp(node->op_type, "If") == 0) return names;
  bool loops = strcmp(node->op_type, "Loop") == 0 || strcmp(node->op_type, "Scan") == 0;
  return loops ? &names[3] : &names[2];
}

bool lk_has_subgraphs(const Pb__Node *node) {
  return subgraph_names(node)[0] != NULL;
}

static lk_status unpack(const Pb__Node *node, const char *name, lk_arena *arena, Pb__Graph **out) {
  const Pb__Attribute *attribute = lk_find_attribute(node, name);
  LK_REQUIRE(attribute && attribute->has_graph, "it has no %s", name);
  return lk_context(lk_unpack_graph(attribute->graph, arena, out), "its %s", name);
}

static lk_status add_captures(Pb__Node *node, lk_arena *arena, int depth);

// NOLINTNEXTLINE(misc-no-recursion): to LK_MAX_NESTING at most.
static lk_status open_at(const Pb__Node *node, const char *name, lk_arena *arena, int depth,
                         Pb__Graph **out) {
  if (depth >= LK_MAX_NESTING)
    return lk_fail(LK_UNSUPPORTED, "its subgraphs are nested more than %d deep", LK_MAX_NESTING);
  LK_TRY(unpack(node, name, arena, out));
  for (size_t i = 0; i < (*out)->n_nodes; i++)
    LK_TRY(add_captures((*out)->nodes[i], arena, depth + 1));
  return LK_OK;
}

lk_status lk_open_subgraph(const Pb__Node *node, const char *name, lk_arena *arena,
                           Pb__Graph **out) {
  return open_at(node, name, arena, 0, out);
}

static int add_name(json_t *set, const char *name) {
  return json_object_set_new_nocheck(set, name, json_true());
}

static lk_status find_captures(const Pb__Graph *graph, json_t *captures) {
  json_t *made = json_object();
  int failed = add_name(made, "");
  for (size_t i = 0; i < graph->n_inputs; i++)
    failed |= add_name(made, graph->inputs[i]->name);
  for (size_t i = 0; i < graph->n_initializers; i++)
    failed |= add_name(made, graph->initializers[i]->name);
  for (size_t i = 0; i < graph->n_nodes; i++) {
    const Pb__Node *node = graph->nodes[i];
    for (size_t k = 0; k < node->n_inputs; k++)
      if (!json_object_get(made, node->inputs[k])) failed |= add_name(captures, node->inputs[k]);
    for (size_t k = 0; k < node->n_outputs; k++)
      failed |= add_name(made, node->outputs[k]);
  }
  for (size_t i = 0; i < graph->n_outputs; i++)
    if (!json_object_get(made, graph->outputs[i]->name))
      failed |= add_name(captures, graph->outputs[i]->name);
  json_decref(made);
  LK_ALLOCATED(!failed);
  return LK_OK;
}

/* An empty name goes between the node's own inputs and its captures, none of which is empty. */
static lk_status append_names(Pb__Node *node, json_t *captures, lk_arena *arena) {
  size_t count = node->n_inputs + 1 + json_object_size(captures);
  char **inputs = (char **)lk_arena_alloc(arena, count, sizeof *inputs);
  LK_ALLOCATED(inputs);
  for (size_t i = 0; i < node->n_inputs; i++)
    inputs[i] = node->inputs[i];
  node->inputs = inputs;
  inputs[node->n_inputs++] = "";
  for (void *item = json_object_iter(captures); item;
       item = json_object_iter_next(captures, item)) {
    inputs[node->n_inputs] = lk_arena_format(arena, "%s", json_object_iter_key(item));
    LK_ALLOCATED(inputs[node->n_inputs++]);
  }
  return LK_OK;
}

size_t lk_own_input_count(const Pb__Node *node) {
  size_t count = node->n_inputs;
  if (!lk_has_subgraphs(node)) return count;
  while (count > 1 && node->inputs[count - 1][0])
    count--;
  return count - 1;
}

// NOLINTNEXTLINE(misc-no-recursion): to LK_MAX_NESTING at most.
static lk_status add_captures(Pb__Node *node, lk_arena *arena, int depth) {
  const char *const *name = subgraph_names(node);
  if (!*name) return LK_OK;
  lk_arena scratch = {0};
  json_t *captures = json_object();
  lk_status status = captures ? LK_OK : lk_fail(LK_NO_MEMORY, "out of memory");
  for (; status == LK_OK && *name; name++) {
    Pb__Graph *graph = NULL;
    status = open_at(node, *name, &scratch, depth, &graph);
    if (status == LK_OK) status = find_captures(graph, captures);
  }
  if (status == LK_OK) status = append_names(node, captures, arena);
  json_decref(captures);
  lk_arena_free(&scratch);
  return status;
}

lk_status lk_add_captures(Pb__Node *node, lk_arena *arena) {
  return add_captures(node, arena, 0);
}

lk_status lk_edit_own_subgraphs(Pb__Node *node, lk_arena *arena,
                                lk_status (*edit)(Pb__Graph *, void *context), void *context) {
  for (const char *const *name = subgraph_names(node); *name; name++) {
    Pb__Graph *graph = NULL;
    LK_TRY(unpack(node, *name, arena, &graph));
    LK_TRY(edit(graph, context));
    uint8_t *packed = lk_arena_alloc(arena, pb__graph__get_packed_size(graph), 1);
    LK_ALLOCATED(packed);
    lk_find_attribute(node, *name)->graph =
        (ProtobufCBinaryData){pb__graph__pack(graph, packed), packed};
  }
  return LK_OK;
}
