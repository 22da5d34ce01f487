/* One constant lk_op_def holds all that is true of an op. Passes read it, and name single ops
 * only where they match a pattern. */
#ifndef LK_RUNTIME_OP_DEF_H
#define LK_RUNTIME_OP_DEF_H

#include "runtime/tensor.h"

#include <lockstep/graph.h>

enum { LK_MAX_FIXED_INPUTS = 8, LK_VARIADIC = -1 };

/* The attributes of all ops. Each op's definition says which it reads; the rest stay zero. */
typedef struct lk_attrs {
  lk_dtype dtype;
  lk_shape shape;
  int axis;
  int axis_count, axes[LK_MAX_RANK];
  int64_t start, end, step;
  lk_window window;
  int groups;
  int index;        /* Which parameter, region, random stream or opset. */
  int output_count; /* For an op with LK_VARIADIC outputs. */
  double scale, epsilon, momentum, rate;
  bool transpose_a, transpose_b, keep_dim, mean, causal, relu, frozen, accumulate, direct;
  bool largest, uncentred, batched, draws;
  const void *data; /* A payload in the graph's arena, such as a constant's elements. */
  size_t bytes;
} lk_attrs;

typedef struct lk_op_def lk_op_def;

typedef struct lk_node {
  const lk_op_def *op;
  const char *name; /* The user's name for it or for the node that it came from; may be NULL. */
  lk_attrs attrs;
  int input_count, output_count;
  lk_value *inputs, *outputs;
  int place;  /* In the graph's order. */
  int origin; /* Right after specializing: the place of the model's node that it came from. */
} lk_node;

enum lk_traits {
  LK_LEAF = LK_BIT(0),        /* Computes nothing: its value is fed or stored. */
  LK_SUGAR = LK_BIT(1),       /* Replaced by its expansion as soon as shapes are known. */
  LK_POINTWISE = LK_BIT(2),   /* Computes `formula` on broadcast operands. */
  LK_NO_GRADIENT = LK_BIT(3), /* Its outputs count as constants. */
  LK_COLLECTIVE = LK_BIT(4),  /* Every replica runs it, in the same order. */
  LK_EFFECT = LK_BIT(5),      /* Runs even if nothing uses its outputs. */
  LK_KEEPS_ORDER = LK_BIT(6), /* Leaves the row-major order of the elements as it is. */
  LK_ONE_DTYPE = LK_BIT(7),   /* Copies bytes, so inputs and output share one storage type. */
  LK_BRIEF = LK_BIT(8), /* One pass over a short vector, so its reference kernel is not slow. */
};

/* How an op's kernels need an operand to lie in memory. */
typedef enum lk_layout {
  LK_ROW_MAJOR,
  LK_ANY_STRIDES,   /* An input as it comes; an output in the order of the inputs. */
  LK_DENSE,         /* No gaps, in any order. */
  LK_CHANNELS_LAST, /* Dense, with axis 1 innermost. */
  LK_MATRICES,      /* The last two axes are a row-major or column-major matrix. */
  LK_HEADS,         /* An input with row-major matrices; an output with axes 1 and 2 swapped. */
  LK_LIKE_OUTPUT,   /* An input that lies as the first output does. */
} lk_layout;

/* What `sample_axis` returns in place of an axis. */
enum { LK_MIXES_SAMPLES = -1, LK_SUMS_ALL_REPLICAS = -2 };

struct lk_op_def {
  const char *name;
  int input_count, output_count;
  unsigned optional_inputs; /* Bit i: input i may be LK_NO_VALUE. The other masks are alike. */
  unsigned traits;
  int formula; /* For LK_POINTWISE. */

  /* Checks the inputs and gives the outputs' types. Dims may be unknown, but no rank is. It also
   * brings node->attrs into normal form. NULL leaves the outputs unknown until `expand`. */
  lk_status (*infer)(lk_node *node, const lk_type *in, lk_type *out);
  /* Emits each input's gradient, given the first output's. Those left unused are dropped, and one
   * that is left in a broadcast shape is summed to its input's. */
  void (*grad)(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx);
  /* An op has one of these three. `reference` is plain and exact, and gets zeroed outputs. */
  lk_status (*reference)(const lk_node *node, const lk_tensor *in, const lk_tensor *out);
  /* Emits other ops in its place. It sees known shapes only, and must not read node->outputs. */
  void (*expand)(lk_graph *g, const lk_node *node, lk_value *out);
  /* Turns the input's view into the output's, or returns false if that takes a copy. */
  bool (*view)(const lk_node *node, const lk_shape *in, const lk_shape *out, lk_view *view);

  /* The first output's axis that holds the samples, if `axis` of input `input` does. NULL passes
   * axis 0 of input 0 and nothing else. */
  int (*sample_axis)(const lk_graph *g, const lk_node *node, int input, int axis);

  /* For the ops whose time goes into products: how many their definition has. */
  double (*multiply_adds)(const lk_graph *g, const lk_node *node);
  /* Variadic inputs all use entry 0, and an addend follows the output. The output layout holds
   * for the outputs of the first one's rank; others are row-major. */
  lk_layout input_layouts[LK_MAX_FIXED_INPUTS];
  lk_layout output_layout;

  /* In mixed precision: the inputs that must be in the low type, and what must stay in fp32. */
  unsigned low_inputs, full_inputs, full_outputs;

  /* Optional inputs that an epilogue may fill; 0 if there is none. The bias runs along
   * `bias_axis`, and the addend is shaped and laid out like the first output. */
  int bias_input, bias_axis, addend_input;

  unsigned in_place_inputs; /* Those that the first output may overwrite. */
  unsigned written_inputs;  /* Those that the op changes: stored state, never computed values. */
};

/* Inputs past a mask's width follow its top bit. */
static inline bool lk_mask_has(unsigned mask, int index) {
  return mask & LK_BIT(LK_MIN(index, 31));
}

#endif
