#ifndef LK_ONNX_OWN_OPS_H
#define LK_ONNX_OWN_OPS_H

#include "onnx/draft.h"
#include "onnx/lower.h"

/* NULL unless a file may hold the op under this name, in the domain "lockstep". */
const lk_op_def *lk_find_own_op(const char *name);

void lk_write_own_attributes(lk_onnx_draft *draft, const lk_attrs *attrs, Pb__Node *proto);

/* The lowering of all of them. */
extern const lk_onnx_op lk_onnx_own_op;

#endif
