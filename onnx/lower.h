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
  bool may_lack_input;   /* Otherwise the first must be given. */
  bool takes_sequences;
  /* What differs between the ops that share one lowering. */
  lk_value (*function)(lk_graph *g, lk_value x, const Pb__Node *node);
  lk_value (*reduction)(lk_graph *g, lk_value x, const lk_attrs *over);
} lk_onnx_op;

/* A table per file, each ending with a zeroed entry; and all of them, up to NULL. */
extern const lk_onnx_op lk_onnx_math_ops[], lk_onnx_activation_ops[], lk_onnx_logic_ops[],
    lk_onnx_reduction_ops[], lk_onnx_shape_ops[], lk_onnx_indexing_ops[], lk_onnx_random_ops[],
    lk_onnx_loss_ops[], lk_onnx_quantized_ops[];

extern const lk_onnx_op lk_onnx_layer_ops[], lk_onnx_conv_ops[], lk_onnx_pool_ops[],
    lk_onnx_resize_ops[], lk_onnx_sampling_ops[], lk_onnx_norm_ops[], lk_onnx_attention_ops[],
    lk_onnx_recurrent_ops[], lk_onnx_einsum_ops[], lk_onnx_control_ops[], lk_onnx_sequence_ops[];

extern const lk_onnx_op *const lk_onnx_tables[];

/* NULL if the node's op is not supported. */
const lk_onnx_op *lk_find_onnx_op(const Pb__Node *node);

/* The node behind an lk_op_onnx node, in `arena`; NULL without memory. */
Pb__Node *lk_unpack_node(const lk_node *node, lk_arena *arena);

/* Finds the call's op, and lowers it. */
lk_status lk_lower_node(lk_onnx_call *call);

/* Counts `more` nodes or steps that a loop is unrolled into, and refuses too many in one graph. */
lk_status lk_onnx_count_unrolled(const lk_onnx_call *call, int64_t more);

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
/* The place of a text attribute in `choices`, which end with NULL and start with its default. */
lk_status lk_onnx_choice(const lk_onnx_call *call, const char *name, const char *const *choices,
                         int *out);
/* Leaves `*value` alone if the input is left out. */
lk_status lk_onnx_scalar(const lk_onnx_call *call, int index, const char *name, double *value);
/* The attribute "shape", or input `index` (or -1). A dim may be LK_UNKNOWN. */
lk_status lk_onnx_shape(const lk_onnx_call *call, int index, lk_shape *out);
/* Leaves `*dtype` alone if the attribute is absent. */
lk_status lk_onnx_dtype(const lk_onnx_call *call, const char *name, lk_dtype *dtype);
/* An input that decides a shape or an attribute. Under `predict --whole` it may follow from data.
 */
lk_status lk_onnx_constant(const lk_onnx_call *call, int index, const char *name, lk_tensor *out);

/* ---- What one family's lowerings lend to others ---- */

/* A value made by this op stands for a sequence, and nothing reads it once all is lowered. */
extern const lk_op_def lk_op_onnx_sequence;
enum { LK_MAX_SEQUENCE = INT16_MAX };
lk_status lk_onnx_give_sequence(const lk_onnx_call *call, int count, const lk_value *items);

/* The terms of a p-norm, and the root of their sum, whose gradient at 0 is 0. */
lk_value lk_norm_terms(lk_graph *g, lk_value x, int64_t power);
lk_value lk_norm_root(lk_graph *g, lk_value sum, int64_t power);

lk_value lk_log_softmax(lk_graph *g, lk_value x, int axis);

#endif
