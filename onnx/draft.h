/* An ONNX graph under construction. Errors are sticky: after one, the calls do nothing. */
#ifndef LK_ONNX_DRAFT_H
#define LK_ONNX_DRAFT_H

#include "onnx/proto.h"

#include <lockstep/custom_ops.h>

typedef struct lk_onnx_draft {
  const lk_graph *graph;
  lk_purpose purpose;
  int opset;
  bool uses_own_domain, out_of_memory;
  lk_arena arena;
  char **names;      /* Per value. */
  bool *is_replaced; /* Per value: only frozen quantizers read it, so the file goes without it. */
  int spare_names;
  char **captures; /* The names that subgraphs read. */
  size_t capture_count;
  const lk_custom_op **custom_domains; /* One registered op of each domain that the file uses. */
  size_t custom_domain_count;
  Pb__Graph proto;
} lk_onnx_draft;

/* Arena memory that starts as a copy of `initial`; NULL after an error. */
void *lk_onnx_copy(lk_onnx_draft *draft, const void *initial, size_t bytes);

/* Adds a pointer to a repeated field. */
void lk_onnx_append(lk_onnx_draft *draft, void *field, size_t *count, const void *item);

/* A name that no value has. */
char *lk_onnx_spare_name(lk_onnx_draft *draft);

/* The message points at the tensor's data. */
Pb__Tensor *lk_onnx_tensor(lk_onnx_draft *draft, const char *name, const lk_tensor *tensor);

/* Adds a Constant node, and returns the name of its output: `name`, or a new one for NULL. */
char *lk_onnx_add_constant(lk_onnx_draft *draft, char *name, const lk_tensor *tensor);

void lk_onnx_add_attribute(lk_onnx_draft *draft, Pb__Node *node, const char *name,
                           Pb__Attribute value);

/* ---- export_ops.c ---- */

/* That of the graph's imported nodes, or else the oldest that has all its ops. */
int lk_onnx_opset_for(const lk_graph *graph);

/* Adds the ONNX form of a node that is no leaf. */
lk_status lk_onnx_add_node(lk_onnx_draft *draft, const lk_node *node);

#endif
