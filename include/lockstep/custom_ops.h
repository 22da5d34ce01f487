/* Ops of a frontend's own. One is registered once per process, on every rank, before a model that
 * has it is built or loaded. A saved model holds only its name and attributes. */
#ifndef LOCKSTEP_CUSTOM_OPS_H
#define LOCKSTEP_CUSTOM_OPS_H

#include <lockstep/graph.h>

enum { LK_MAX_CUSTOM_INPUTS = 8, LK_MAX_CUSTOM_ATTRIBUTES = 8 };

/* An ONNX attribute of type FLOAT, and so rounded to fp32, or of type INT. */
typedef struct lk_custom_attribute {
  const char *name;
  double fallback; /* For a node that leaves it out. */
  bool is_integer;
} lk_custom_attribute;

/* One use of an op, as its callbacks see it. */
typedef struct lk_custom_call {
  lk_array_view inputs[LK_MAX_CUSTOM_INPUTS]; /* Only kernels get their elements. */
  lk_value values[LK_MAX_CUSTOM_INPUTS];      /* The inputs, for callbacks that get a graph. */
  double attributes[LK_MAX_CUSTOM_ATTRIBUTES];
  void *context;
} lk_custom_call;

/* An op has one output. Its operands are row-major, and never 16-bit floats: in mixed precision it
 * computes in fp32. Callbacks run on any replica's thread, several at once, and must depend on
 * their arguments alone. One that fails returns lk_error(). */
typedef struct lk_custom_op {
  /* As in an ONNX node: "com.example" and "Snake". `version` is the domain's; 0 means 1. */
  const char *domain, *name;
  int version;
  int input_count;
  lk_custom_attribute attributes[LK_MAX_CUSTOM_ATTRIBUTES]; /* Up to the first with no name. */

  /* Bit i promises that row r of the output, on axis 0, depends on no other row of input i. If the
   * samples come in any other way, the op mixes them, and each replica runs it on the whole batch.
   */
  unsigned row_inputs;

  /* Checks the inputs, and sets the output's dtype and shape, which start as the first input's.
   * While a model is built, dims may be LK_UNKNOWN. NULL accepts any inputs. */
  lk_status (*infer)(const lk_custom_call *call, lk_dtype *dtype, lk_shape *shape);

  /* Computes the output on the CPU. `y` is zeroed, and has the shape `shape`. */
  lk_status (*kernel)(const lk_custom_call *call, const lk_shape *shape, void *y);

  /* Optional: the same as builder calls, for a GPU, where a kernel cannot run. */
  lk_value (*formula)(lk_graph *g, const lk_custom_call *call);

  /* To be trained through, an op needs one of the next two. This one sets dx[i] to the gradient of
   * input i, by builder calls on known shapes. One that is left in a broadcast shape is summed to
   * its input's, and one that is left LK_NO_VALUE is zero. */
  void (*gradient)(lk_graph *g, const lk_custom_call *call, lk_value y, lk_value dy, lk_value *dx);

  /* This one runs on the CPU, once for each input whose gradient is needed. `dx` is zeroed, and has
   * that input's type. */
  lk_status (*gradient_kernel)(const lk_custom_call *call, const lk_array_view *y, const void *dy,
                               int input, void *dx);

  void *context;
} lk_custom_op;

/* `op` and all that it points to must stay as they are until the process ends. Fails with
 * LK_INVALID if it is incomplete, or its name is taken in that domain. Not collective. */
LK_API LK_MUST_USE lk_status lk_register_op(const lk_custom_op *op);

/* The builder call of a registered op. `attributes` has a value for each of the op's, or is NULL
 * for their fallbacks. */
LK_API lk_value lk_custom(lk_graph *g, const lk_custom_op *op, const lk_value *inputs,
                          const double *attributes);

#endif
