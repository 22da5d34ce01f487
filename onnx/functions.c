#include "onnx/functions.h"

#include "onnx/subgraphs.h"
#include "runtime/file.h"

#include <jansson.h>

// NOLINTBEGIN(misc-no-recursion): to MAX_DEPTH at most.

enum { MAX_DEPTH = 64, MAX_UNFOLDED_BYTES = 1 << 30, MAX_PREFIX = 96 };

typedef struct inliner {
  const Pb__Model *model;
  lk_arena *arena;
  json_t *functions; /* Their places in the model, by key_of(). */
  int depth;
  size_t calls, nodes, bytes;
} inliner;

/* One call of a function. */
typedef struct instance {
  inliner *owner;
  const Pb__Node *call;
  const Pb__Function *function;
  const char *prefix; /* Sets its own values' names apart. */
  json_t *operands;   /* The caller's names, by the function's. */
} instance;

static lk_path key_of(const char *domain, const char *name, const char *overload) {
  return lk_path_of("%s\n%s\n%s", lk_is_standard_domain(domain) ? "" : domain, name, overload);
}

static lk_status descend(inliner *self) {
  LK_REQUIRE(++self->depth <= MAX_DEPTH, "its functions call themselves, or nest more than %d deep",
             MAX_DEPTH);
  return LK_OK;
}

static lk_status charge(inliner *self, size_t nodes, size_t bytes) {
  self->nodes += nodes;
  self->bytes += bytes;
  LK_REQUIRE(self->nodes <= LK_MAX_ONNX_NODES && self->bytes <= MAX_UNFOLDED_BYTES,
             "its functions unfold into more than %d nodes or 1 GiB", LK_MAX_ONNX_NODES);
  return LK_OK;
}

/* ---- Turning a function's node into the caller's ---- */

static lk_status rename_value(const instance *self, char **name) {
  if (!**name) return LK_OK;
  const char *operand = json_string_value(json_object_get(self->operands, *name));
  lk_arena *arena = self->owner->arena;
  *name = operand ? lk_arena_format(arena, "%s", operand)
                  : lk_arena_format(arena, "%s%s", self->prefix, *name);
  LK_ALLOCATED(*name);
  return charge(self->owner, 0, strlen(*name) + sizeof(char *));
}

static lk_status rename_all(const instance *self, size_t count, char ***names) {
  *names = (char **)lk_arena_copy(self->owner->arena, (void *)*names, count * sizeof **names);
  LK_ALLOCATED(*names);
  for (size_t i = 0; i < count; i++)
    LK_TRY(rename_value(self, &(*names)[i]));
  return LK_OK;
}

/* An attribute that refers to one which neither the call nor the function gives is left out. */
static lk_status bind_attributes(const instance *self, Pb__Node *node) {
  lk_arena *arena = self->owner->arena;
  const Pb__Node defaults = {.n_attributes = self->function->n_defaults,
                             .attributes = self->function->defaults};
  const Pb__Node written = *node;
  node->attributes = (Pb__Attribute **)lk_arena_alloc(arena, written.n_attributes, sizeof(void *));
  LK_ALLOCATED(node->attributes);
  node->n_attributes = 0;
  for (size_t i = 0; i < written.n_attributes; i++) {
    const Pb__Attribute *own = written.attributes[i];
    const Pb__Attribute *value =
        own->reference ? lk_find_attribute(self->call, own->reference) : own;
    if (!value) value = lk_find_attribute(&defaults, own->reference);
    if (!value) continue;
    LK_TRY(
        charge(self->owner, 0, sizeof *value + protobuf_c_message_get_packed_size(&value->base)));
    Pb__Attribute *copy = lk_arena_copy(arena, value, sizeof *value);
    LK_ALLOCATED(copy);
    copy->name = own->name;
    node->attributes[node->n_attributes++] = copy;
  }
  return LK_OK;
}

static lk_status adopt_subgraph(Pb__Graph *graph, void *context);

/* `node` may share its lists with the function, and gets its own. */
static lk_status adopt_node(instance *self, Pb__Node *node) {
  LK_TRY(charge(self->owner, 1, 0));
  LK_TRY(rename_value(self, &node->name));
  LK_TRY(rename_all(self, node->n_inputs, &node->inputs));
  LK_TRY(rename_all(self, node->n_outputs, &node->outputs));
  LK_TRY(bind_attributes(self, node));
  return lk_edit_own_subgraphs(node, self->owner->arena, adopt_subgraph, self);
}

static lk_status adopt_subgraph(Pb__Graph *graph, void *context) {
  instance *self = context;
  LK_TRY(descend(self->owner));
  for (size_t i = 0; i < graph->n_inputs; i++)
    LK_TRY(rename_value(self, &graph->inputs[i]->name));
  for (size_t i = 0; i < graph->n_outputs; i++)
    LK_TRY(rename_value(self, &graph->outputs[i]->name));
  for (size_t i = 0; i < graph->n_initializers; i++)
    LK_TRY(rename_value(self, &graph->initializers[i]->name));
  for (size_t i = 0; i < graph->n_nodes; i++)
    LK_TRY(adopt_node(self, graph->nodes[i]));
  graph->n_values = 0;
  self->owner->depth--;
  return LK_OK;
}

/* ---- Unfolding calls ---- */

static lk_status add_node(inliner *self, Pb__Node *node, Pb__Graph *into);

/* An input that the call leaves out is left out within, and such an output is the function's own.
 */
static lk_status bind_operands(const instance *self) {
  const Pb__Function *function = self->function;
  const Pb__Node *call = self->call;
  LK_REQUIRE(call->n_inputs <= function->n_inputs && call->n_outputs <= function->n_outputs,
             "it has more inputs or outputs than the function");
  LK_TRY(charge(self->owner, 1, function->n_inputs * sizeof(Pb__Node)));
  int failed = 0;
  for (size_t i = 0; i < function->n_inputs; i++)
    failed |=
        json_object_set_new_nocheck(self->operands, function->inputs[i],
                                    json_string_nocheck(i < call->n_inputs ? call->inputs[i] : ""));
  for (size_t i = 0; i < call->n_outputs; i++)
    if (call->outputs[i][0])
      failed |= json_object_set_new_nocheck(self->operands, function->outputs[i],
                                            json_string_nocheck(call->outputs[i]));
  LK_ALLOCATED(!failed);
  return LK_OK;
}

static lk_status add_body(instance *self, Pb__Graph *into) {
  LK_ALLOCATED(self->prefix && self->operands);
  LK_TRY(bind_operands(self));
  for (size_t i = 0; i < self->function->n_nodes; i++) {
    Pb__Node *node = lk_arena_copy(self->owner->arena, self->function->nodes[i], sizeof *node);
    LK_ALLOCATED(node);
    LK_TRY(adopt_node(self, node));
    LK_TRY(add_node(self->owner, node, into));
  }
  return LK_OK;
}

static lk_status inline_graph(Pb__Graph *graph, void *context) {
  inliner *self = context;
  const Pb__Graph written = *graph;
  graph->nodes = NULL;
  graph->n_nodes = 0;
  LK_TRY(descend(self));
  for (size_t i = 0; i < written.n_nodes; i++)
    LK_TRY(lk_context(add_node(self, written.nodes[i], graph), "node '%s' (%s)",
                      written.nodes[i]->name, written.nodes[i]->op_type));
  self->depth--;
  return LK_OK;
}

static lk_status add_node(inliner *self, Pb__Node *node, Pb__Graph *into) {
  const json_t *place = json_object_get(
      self->functions,
      key_of(node->domain, node->op_type, node->overload ? node->overload : "").text);
  if (!place) {
    into->nodes =
        (Pb__Node **)lk_arena_grow(self->arena, (void *)into->nodes, into->n_nodes, sizeof(void *));
    LK_ALLOCATED(into->nodes);
    into->nodes[into->n_nodes++] = node;
    return lk_edit_own_subgraphs(node, self->arena, inline_graph, self);
  }
  LK_TRY(descend(self));
  instance call = {
      self, node, self->model->functions[json_integer_value(place)],
      lk_arena_format(self->arena, "/%.*s#%zu/", MAX_PREFIX, node->op_type, self->calls++),
      json_object()};
  lk_status status = add_body(&call, into);
  json_decref(call.operands);
  self->depth--;
  return status;
}

// NOLINTEND(misc-no-recursion)

lk_status lk_inline_functions(Pb__Model *model, lk_arena *arena) {
  if (model->n_functions == 0) return LK_OK;
  inliner self = {.model = model, .arena = arena, .functions = json_object()};
  int failed = 0;
  for (size_t i = 0; i < model->n_functions; i++) {
    const Pb__Function *function = model->functions[i];
    lk_path key = key_of(function->domain, function->name, function->overload);
    failed |= json_object_set_new_nocheck(self.functions, key.text, json_integer((json_int_t)i));
  }
  lk_status status =
      failed ? lk_fail(LK_NO_MEMORY, "out of memory") : inline_graph(model->graph, &self);
  json_decref(self.functions);
  return status;
}
