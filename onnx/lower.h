/* An imported node stays as ONNX wrote it until its inputs' shapes are known, and is then lowered
 * to our ops. So a lowering sees real sizes and folded shape arithmetic, and saving gives the node
 * back unchanged. */
#ifndef LK_ONNX_LOWER_H
#define LK_ONNX_LOWER_H

#include "onnx/proto.h"

/* Its payload is the packed node, and attrs.index its file's opset. */
extern const lk_op_def lk_op_onnx;

typedef struct lk_onnx_call {
  lk_graph *g;
  const Pb__Node *proto;
  const struct lk_onnx_op *op;
  int opset, input_count, output_count;
  const lk_value *inputs;
  lk_value *outputs;
} lk_onnx_call;

typedef struct lk_onnx_op {
  const char *type;
  lk_status (*lower)(const lk_onnx_call *);
  const lk_op_def *same; /* The op that it is, for a lowering that serves several. */
  bool has_many_outputs; /* Otherwise only the first may be read. */
} lk_onnx_op;

/* Each table ends with a zeroed entry. */
extern const lk_onnx_op lk_onnx_math_ops[], lk_onnx_shape_ops[], lk_onnx_layer_ops[];

/* NULL if the node's op is not supported. */
const lk_onnx_op *lk_find_onnx_op(const Pb__Node *node);

/* The node behind an lk_op_onnx node, in `arena`; NULL without memory. */
Pb__Node *lk_unpack_node(const lk_node *node, lk_arena *arena);

/* LK_NO_VALUE if it is left out. */
static inline lk_value lk_onnx_input(const lk_onnx_call *call, int index) {
  return index < call->input_count ? call->inputs[index] : LK_NO_VALUE;
}

/* Sets the first output, and returns LK_OK: the graph's own errors are sticky. */
static inline lk_status lk_onnx_give(const lk_onnx_call *call, lk_value value) {
  call->outputs[0] = value;
  return LK_OK;
}

typedef struct lk_integers {
  bool is_given;
  int count;
  const int64_t *values;
} lk_integers;

/* A list that is the attribute `name` in old opsets, and input `index` (or -1) in new ones. */
lk_status lk_onnx_integers(const lk_onnx_call *call, int index, const char *name, lk_integers *out);
/* The same, as distinct axes of `rank` that are not negative. */
lk_status lk_onnx_axes(const lk_onnx_call *call, int index, const char *name, int rank, int *count,
                       int *axes);
/* The attribute "axis", likewise. */
lk_status lk_onnx_axis(const lk_onnx_call *call, int fallback, int rank, int *out);
/* Leaves `*value` alone if the input is left out. */
lk_status lk_onnx_scalar(const lk_onnx_call *call, int index, const char *name, double *value);

#endif
