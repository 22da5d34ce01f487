/* Lowering a subgraph, once for a branch or many times for a loop. */
#ifndef LK_ONNX_BODY_H
#define LK_ONNX_BODY_H

#include "onnx/lower.h"

#include <jansson.h>

typedef struct lk_body {
  const lk_onnx_call *call;
  Pb__Graph *proto;
  int own_inputs; /* Of the node that holds it. */
  json_t *values; /* By name: its captures and constants, and what its last run made. */
} lk_body;

/* Opens the attribute `name`, calls `use` on it, and closes it. */
lk_status lk_with_body(const lk_onnx_call *call, const char *name, lk_status (*use)(lk_body *));

/* LK_NO_VALUE if nothing of that name is made yet. */
lk_value lk_body_value(const lk_body *body, const char *name);

/* Emits its nodes. The arrays have an entry for each of its inputs and outputs. */
lk_status lk_body_run(lk_body *body, const lk_value *inputs, lk_value *outputs);

/* ---- lower_bags.c ---- */

/* If a Loop's body is the one that PyTorch writes for an embedding bag, lowers all `bags` trips at
 * once and sets the loop's output. Otherwise it leaves that alone. */
lk_status lk_lower_embedding_bag(const lk_body *body, int64_t bags);

#endif
