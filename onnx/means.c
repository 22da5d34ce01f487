#include "onnx/means.h"

#include "onnx/lower.h"

static bool starts_with(const Pb__Node *node, const char *prefix) {
  return lk_is_standard_domain(node->domain) && strncmp(node->op_type, prefix, strlen(prefix)) == 0;
}

/* ---- Finding masks ---- */

typedef struct finder {
  lk_graph *graph;
  lk_arena arena;
  struct use {
    int count;
    lk_node *reader;
  } *uses;                 /* Per value. */
  const Pb__Node **protos; /* Per node; NULL for one that was not imported. */
} finder;

/* The node that alone reads the output of `node`, if its type starts with `prefix`. */
static lk_node *sole_reader(const finder *self, const lk_node *node, const char *prefix) {
  struct use use = node ? self->uses[node->outputs[0]] : (struct use){0};
  const Pb__Node *proto = use.count == 1 && use.reader ? self->protos[use.reader->place] : NULL;
  return proto && starts_with(proto, prefix) ? use.reader : NULL;
}

/* CastLike is taken to give floats, as it does wherever an exporter scales by a mask. */
static const lk_node *cast_to_float(const finder *self, const lk_node *node) {
  const lk_node *cast = sole_reader(self, node, "Cast");
  if (!cast || cast->inputs[0] != node->outputs[0]) return NULL;
  int64_t code = lk_integer_attribute(self->protos[cast->place], "to", lk_dtype_to_onnx(LK_F32));
  return lk_is_float(lk_dtype_from_onnx(code)) ? cast : NULL;
}

static const lk_node *past_casts(const finder *self, const lk_node *node) {
  for (const lk_node *cast; (cast = cast_to_float(self, node));)
    node = cast;
  return node;
}

static void mark_mask(const finder *self, lk_node *draw) {
  const lk_node *last = past_casts(self, draw);
  lk_node *rounding = sole_reader(self, past_casts(self, sole_reader(self, last, "Add")), "Floor");
  if (rounding) {
    draw->attrs.step = LK_BECOMES_ZERO;
    rounding->attrs.step = LK_BECOMES_IDENTITY;
  }
  lk_node *less = sole_reader(self, last, "Less");
  lk_node *test = less ? less : sole_reader(self, last, "Greater");
  if (!cast_to_float(self, test)) return;
  bool is_first = test->inputs[0] == last->outputs[0];
  if (is_first == (less != NULL)) {
    draw->attrs.step = LK_BECOMES_ZERO;
    test->attrs.step = LK_BECOMES_SUM;
  } else if (is_first) {
    draw->attrs.step = LK_BECOMES_ONE;
    test->attrs.step = LK_BECOMES_DIFFERENCE;
  }
}

static lk_status mark_masks(finder *self) {
  const lk_graph *g = self->graph;
  self->uses = lk_arena_alloc(&self->arena, (size_t)g->value_count, sizeof *self->uses);
  self->protos =
      (const Pb__Node **)lk_arena_alloc(&self->arena, (size_t)g->node_count, sizeof(void *));
  LK_ALLOCATED(self->uses && self->protos);
  for (int i = 0; i < g->result_count; i++)
    self->uses[g->results[i].value].count++;
  for (int i = 0; i < g->node_count; i++) {
    lk_node *node = g->nodes[i];
    if (node->op != &lk_op_onnx) continue;
    self->protos[i] = lk_unpack_node(node, &self->arena);
    LK_ALLOCATED(self->protos[i]);
    /* CastLike reads only the type of its second input. */
    int read =
        starts_with(self->protos[i], "CastLike") ? LK_MIN(node->input_count, 1) : node->input_count;
    for (int k = 0; k < read; k++)
      self->uses[node->inputs[k]] = (struct use){self->uses[node->inputs[k]].count + 1, node};
  }
  for (int i = 0; i < g->node_count; i++) {
    const Pb__Node *proto = self->protos[i];
    if (proto && starts_with(proto, "RandomUniform") && lk_real_attribute(proto, "low", 0) == 0 &&
        lk_real_attribute(proto, "high", 1) == 1)
      mark_mask(self, g->nodes[i]);
  }
  return LK_OK;
}

lk_status lk_mark_random_masks(lk_graph *graph) {
  finder self = {.graph = graph};
  lk_status status = mark_masks(&self);
  lk_arena_free(&self.arena);
  return status;
}

/* ---- Rewriting nodes ---- */

static lk_status set_real(Pb__Node *node, const char *name, double value, lk_arena *arena) {
  Pb__Attribute *attribute = lk_find_attribute(node, name);
  if (!attribute) {
    attribute = lk_arena_alloc(arena, 1, sizeof *attribute);
    Pb__Attribute **list =
        (Pb__Attribute **)lk_arena_alloc(arena, node->n_attributes + 1, sizeof(void *));
    LK_ALLOCATED(attribute && list);
    for (size_t i = 0; i < node->n_attributes; i++)
      list[i] = node->attributes[i];
    list[node->n_attributes++] = attribute;
    node->attributes = list;
  }
  pb__attribute__init(attribute);
  attribute->name = (char *)name;
  attribute->has_type = attribute->has_real = true;
  attribute->type = LK_ATTRIBUTE_REAL;
  attribute->real = (float)value;
  return LK_OK;
}

/* Whole numbers cannot hold a chance, so such a node stays. */
static void use_chance(Pb__Node *node) {
  Pb__Attribute *dtype = lk_find_attribute(node, "dtype");
  if (dtype && !lk_is_float(lk_dtype_from_onnx(dtype->integer))) return;
  node->op_type = dtype ? "Cast" : "Identity";
  node->n_attributes = dtype != NULL;
  if (!dtype) return;
  dtype->name = "to";
  node->attributes[0] = dtype;
}

lk_status lk_use_mean(Pb__Node *node, lk_mask_part part, lk_arena *arena) {
  if (part == LK_BECOMES_SUM) node->op_type = "Add";
  if (part == LK_BECOMES_DIFFERENCE) node->op_type = "Sub";
  if (part == LK_BECOMES_IDENTITY) node->op_type = "Identity";
  if (starts_with(node, "Bernoulli")) use_chance(node);
  if (starts_with(node, "RandomNormal")) return set_real(node, "scale", 0, arena);
  if (!starts_with(node, "RandomUniform")) return LK_OK;
  double mean = (lk_real_attribute(node, "low", 0) + lk_real_attribute(node, "high", 1)) / 2;
  if (part != LK_NO_MASK_PART) mean = part == LK_BECOMES_ONE;
  LK_TRY(set_real(node, "low", mean, arena));
  return set_real(node, "high", mean, arena);
}
