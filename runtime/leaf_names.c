/* The names of a graph's inputs and weights as a hash set, which catches up when it is asked. */
#include "runtime/graph.h"

#include <string.h>
#include <xxhash.h>

/* Where `name` is, or else the free slot for it. */
static const char **slot_for(const lk_leaf_names *set, const char *name) {
  size_t place = XXH3_64bits(name, strlen(name)) % set->room;
  while (set->slots[place] && strcmp(set->slots[place], name) != 0)
    place = (place + 1) % set->room;
  return &set->slots[place];
}

static void add_name(lk_graph *g, const char *name) {
  lk_leaf_names *set = &g->leaf_names;
  if (2 * set->count >= set->room) {
    lk_leaf_names larger = *set;
    larger.room = LK_MAX(2 * set->room, 16);
    larger.slots = (const char **)lk_graph_alloc(g, larger.room, sizeof *larger.slots);
    if (!larger.slots) return;
    for (size_t i = 0; i < set->room; i++)
      if (set->slots[i]) *slot_for(&larger, set->slots[i]) = set->slots[i];
    *set = larger;
  }
  *slot_for(set, name) = name;
  set->count++;
}

bool lk_has_leaf(lk_graph *g, const char *name) {
  lk_leaf_names *set = &g->leaf_names;
  for (; set->weights_seen < g->weight_count; set->weights_seen++)
    add_name(g, g->weights[set->weights_seen].name);
  for (; set->nodes_seen < g->node_count; set->nodes_seen++) {
    const lk_node *node = g->nodes[set->nodes_seen];
    if (node->op == &lk_op_input) add_name(g, node->name);
  }
  return set->room && *slot_for(set, name);
}
