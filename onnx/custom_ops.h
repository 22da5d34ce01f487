/* A frontend's registered ops, as nodes of its own domain. */
#ifndef LK_ONNX_CUSTOM_OPS_H
#define LK_ONNX_CUSTOM_OPS_H

#include "onnx/draft.h"
#include "onnx/lower.h"
#include "ops/custom.h"

/* The lowering of all of them. */
extern const lk_onnx_op lk_onnx_custom_op;

/* Gives `proto` the op's name and the node's attributes. */
void lk_write_custom_op(lk_onnx_draft *draft, const lk_node *node, Pb__Node *proto);

/* Adds the domains of the registered ops in a node and its subgraphs to the draft's. */
lk_status lk_note_custom_domains(lk_onnx_draft *draft, Pb__Node *proto);

#endif
