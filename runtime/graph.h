/* The graph: nodes in an order in which they can run, and values as integer ids, each written
 * once. Everything lives in one arena, which the graphs derived by passes share. */
#ifndef LK_RUNTIME_GRAPH_H
#define LK_RUNTIME_GRAPH_H

#include "runtime/arena.h"
#include "runtime/op_def.h"

typedef struct lk_value_info {
  lk_type type;
  const lk_node *producer;
  const lk_node *folded_from; /* For a constant: the node that it was computed in place of. */
  lk_value known; /* In a graph that runs as written: a constant with its elements, or none yet. */
  int readers;    /* While a pass builds the graph: how many inputs and results will read it. */
  /* Set by the layout pass: the value that owns the memory, and this one's place in it. */
  lk_value storage;
  lk_view view;
} lk_value_info;

/* A parameter or buffer of the model, in fp32. */
typedef struct lk_weight {
  const char *name;
  lk_shape shape;
  bool trainable;
  float *data; /* NULL in a copy made without weights. */
} lk_weight;

typedef enum lk_role {
  LK_FETCHED,  /* Copied to the host under `name`. */
  LK_GRADIENT, /* The gradient of weight `weight`. */
  LK_UPDATE,   /* The next value of weight `weight`. */
  LK_MEASURED, /* An activation, whose largest magnitude moves the range in weight `weight`. */
  /* In place of LK_GRADIENT, one after the other: rows of the weight, and what each one gets. */
  LK_ROW_INDICES,
  LK_ROW_GRADIENTS,
  LK_KEPT, /* Computed, and then dropped. */
} lk_role;

typedef struct lk_result {
  lk_value value;
  lk_role role;
  const char *name;
  int weight;
} lk_result;

/* The samples that one replica has of a batch. */
typedef struct lk_batch_share {
  int64_t first, rows, total;
} lk_batch_share;

typedef struct lk_leaf_names {
  const char **slots;
  size_t count, room;
  int weights_seen, nodes_seen;
} lk_leaf_names;

struct lk_graph {
  lk_arena *arena;
  lk_arena own_arena; /* Used by a graph that no other one outlives. */
  lk_node **nodes;
  lk_value_info **values; /* Entry 0 stands for LK_NO_VALUE. */
  lk_weight *weights;
  lk_result *results;
  int node_count, value_count, weight_count, result_count;
  lk_leaf_names leaf_names; /* For lk_has_leaf(). */

  const char *scope; /* The name that new nodes get. */
  lk_status status;
  const char *error;

  bool concrete;   /* All shapes are known, so sugar is expanded as it is emitted. */
  bool folding;    /* Nodes with constant inputs are computed as they are emitted. */
  bool is_alone;   /* No other replica exists, so collectives may be folded too. */
  bool training;   /* Whether dropout and batch norm expand to their training forms. */
  bool as_written; /* It runs once, on data that is at hand, and each node's own mode holds. */
  bool mixed;      /* Float values may differ in storage type: inference sees them as fp32. */
  lk_value random_key;
  int random_streams;
  size_t folded_bytes;
  lk_batch_share share;
  const lk_value *forms; /* Right after specializing: what stands for each value of the model. */
  int64_t unrolled;      /* How much work loops have been unrolled into. */

  /* What its source says of a loaded model; each may be NULL. */
  const char *objection;    /* Why training it would go wrong. */
  const char *remarks;      /* What someone who trains it should know, a line each. */
  const char *run_settings; /* Those of the run that it came from, and "classes", as JSON. */
};

/* The leaves. A weight's attrs.index is its place in graph->weights. */
extern const lk_op_def lk_op_input, lk_op_constant, lk_op_weight;

/* An empty graph in `arena`, with the weights and modes of `like`; NULL without memory. */
lk_graph *lk_graph_derive(const lk_graph *like, lk_arena *arena);

/* A copy that owns all its memory, and has no weight data. */
lk_status lk_graph_copy_structure(const lk_graph *graph, lk_graph **out);

/* Makes `status` and the thread's message the graph's error, unless it has one or that is LK_OK.
 * Returns LK_NO_VALUE. */
lk_value lk_graph_fail(lk_graph *g, lk_status status);

/* Arena memory. Running out is the graph's error, and gives NULL. */
void *lk_graph_alloc(lk_graph *g, size_t count, size_t size);
const char *lk_graph_copy_text(lk_graph *g, const char *text);

/* Appends a copy of `draft` with outputs of the given types, unchecked; NULL after an error. Most
 * code wants lk_emit(). */
lk_node *lk_graph_append(lk_graph *g, const lk_node *draft, const lk_type *types);

/* Neither copies the data that it is given. */
lk_value lk_graph_add_constant(lk_graph *g, const lk_type *type, const void *data);
lk_value lk_graph_add_weight(lk_graph *g, lk_weight weight);
void lk_graph_add_result(lk_graph *g, lk_result result);

/* These are safe on any value of a failed graph, where they describe an empty scalar. */
const lk_value_info *lk_info(const lk_graph *g, lk_value value);
int64_t lk_dim(const lk_graph *g, lk_value value, int axis);

static inline lk_dtype lk_dtype_of(const lk_graph *g, lk_value value) {
  return lk_info(g, value)->type.dtype;
}

static inline int lk_rank_of(const lk_graph *g, lk_value value) {
  return lk_info(g, value)->type.shape.rank;
}

static inline size_t lk_size_of(const lk_graph *g, lk_value value) {
  return lk_elements(&lk_info(g, value)->type.shape);
}

/* The node whose first output is `value`, if its op is `op`; otherwise NULL. */
const lk_node *lk_made_by(const lk_graph *g, lk_value value, const lk_op_def *op);

/* The tensor behind a constant. Its data is NULL if `value` is no constant. */
lk_tensor lk_constant_of(const lk_graph *g, lk_value value);

/* The weight's place in graph->weights, or -1. */
int lk_find_weight(const lk_graph *g, const char *name);

/* Whether an input or weight has that name, in constant time. Running out of memory is the graph's
 * error. */
bool lk_has_leaf(lk_graph *g, const char *name);

/* ---- Emitting nodes (emit.c) ---- */

/* Checks a node and adds it, or its expansion or folded result, as the graph's modes say. `attrs`
 * may be NULL. After an error the outputs are LK_NO_VALUE. */
void lk_emit_all(lk_graph *g, const lk_op_def *op, const lk_attrs *attrs, int input_count,
                 const lk_value *inputs, lk_value *outputs);

/* The same, returning the first output only. */
lk_value lk_emit(lk_graph *g, const lk_op_def *op, const lk_attrs *attrs, int input_count,
                 const lk_value *inputs);

/* The last two arguments of both: LK_INPUTS(x, y). Trailing optional inputs may be left out. */
#define LK_INPUTS(...)                                                                             \
  (int)(sizeof((lk_value[]){__VA_ARGS__}) / sizeof(lk_value)), (lk_value[]) {                      \
    __VA_ARGS__                                                                                    \
  }

/* Like lk_constant_of(). In a graph that runs as written, it first computes what it must from the
 * inputs' known elements, for a value that decides a shape. */
lk_tensor lk_evaluate_now(lk_graph *g, lk_value value);

/* Runs the op's reference kernel, or copies through its view. Outputs must be zeroed. */
lk_status lk_run_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out);

/* Checks that values come before their uses, and have the types that their ops infer. */
lk_status lk_graph_verify(const lk_graph *graph);

/* Puts the node's name and op before the message, unless `status` is LK_OK. */
lk_status lk_node_context(lk_status status, const lk_node *node);

#endif
