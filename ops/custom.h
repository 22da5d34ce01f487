/* The ops that a frontend has registered. Each gets an lk_op_def, so passes treat it like any. A
 * node's payload is its attributes' values, as doubles. */
#ifndef LK_OPS_CUSTOM_H
#define LK_OPS_CUSTOM_H

#include "runtime/graph.h"

#include <lockstep/custom_ops.h>

/* lk_register_op(), but for the check of the domain, which is ONNX's matter. */
lk_status lk_add_custom_op(const lk_custom_op *op);

/* NULL if there is none. */
const lk_custom_op *lk_find_custom_op(const char *domain, const char *name);

/* The registered op that `def` computes, or computes the gradient of; otherwise NULL. */
const lk_custom_op *lk_custom_op_of(const lk_op_def *def);

int lk_custom_attribute_count(const lk_custom_op *op);

#endif
