/* Models: built call by call, or loaded from ONNX.
 *
 * The builder is sticky. After its first error every call returns LK_NO_VALUE, so a model reads
 * as a formula and is checked once, by lk_graph_status(). Shapes are checked as far as they are
 * known, and again with the data's own sizes before the first step. Negative axes count from the
 * end. One graph must not be built from two threads at once. */
#ifndef LOCKSTEP_GRAPH_H
#define LOCKSTEP_GRAPH_H

#include <lockstep/status.h>
#include <lockstep/types.h>

typedef struct lk_graph lk_graph;

/* A tensor within one graph. LK_NO_VALUE also stands for an optional input that is left out. */
typedef int32_t lk_value;
enum { LK_NO_VALUE = 0 };

/* The caller owns `*out` and frees it with lk_graph_destroy(), which accepts NULL. */
LK_API LK_MUST_USE lk_status lk_graph_create(lk_graph **out);
LK_API void lk_graph_destroy(lk_graph *graph);

/* The first error in building, which lk_error_message() then describes. */
LK_API LK_MUST_USE lk_status lk_graph_status(const lk_graph *graph);

/* Names the nodes that follow, in error messages and in saved files. */
LK_API void lk_graph_scope(lk_graph *graph, const char *name);

/* Rank LK_UNKNOWN means that nothing is known before the graph meets its data. */
LK_API lk_shape lk_shape_of(const lk_graph *graph, lk_value value);

/* Lists the parameters and buffers, from index 0 until it returns NULL for a name. `out` gets the
 * values, in fp32, which last as long as the graph. */
LK_API const char *lk_graph_weight_at(const lk_graph *graph, int index, lk_array_view *out);

/* Lists the inputs likewise. They have no elements, and dims may be LK_UNKNOWN. */
LK_API const char *lk_graph_input_at(const lk_graph *graph, int index, lk_array_view *out);

/* ---- Files ---- */

/* Loads an ONNX file, or a run folder's model with the weights of its newest whole checkpoint. */
LK_API LK_MUST_USE lk_status lk_graph_load(const char *path, lk_graph **out);

typedef enum lk_purpose {
  LK_FOR_TRAINING, /* Keeps dropout and batch statistics. */
  LK_FOR_INFERENCE /* Drops dropout, uses running statistics, and freezes quantizers. */
} lk_purpose;

/* Writes ONNX. The file is replaced whole or not at all. */
LK_API LK_MUST_USE lk_status lk_graph_save(const lk_graph *graph, lk_purpose purpose,
                                           const char *path);

/* Writes the parameters and buffers as safetensors, under their own names. */
LK_API LK_MUST_USE lk_status lk_graph_save_weights(const lk_graph *graph, const char *path);

/* ---- Inputs, weights and outputs. Names and data are copied. ---- */

/* Axis 0 is the sample. */
LK_API lk_value lk_input(lk_graph *g, const char *name, lk_dtype dtype, lk_shape shape);
LK_API void lk_output(lk_graph *g, const char *name, lk_value value);
LK_API lk_value lk_constant(lk_graph *g, lk_dtype dtype, lk_shape shape, const void *data);
LK_API lk_value lk_scalar(lk_graph *g, lk_dtype dtype, double value);

/* The first values of a weight: `data` if set, else mean + deviation * a standard normal draw
 * that depends only on `seed` and the weight's name. */
typedef struct lk_init {
  const float *data;
  double mean, deviation;
  uint64_t seed;
} lk_init;

/* A parameter is trained. A buffer is only saved, like batch norm's running statistics. */
LK_API lk_value lk_parameter(lk_graph *g, const char *name, lk_shape shape, lk_init init);
LK_API lk_value lk_buffer(lk_graph *g, const char *name, lk_shape shape, lk_init init);

/* ---- Pointwise ops. Operands share a dtype and broadcast as in NumPy. Integers wrap, and
 * dividing one by zero is an error. ---- */

LK_API lk_value lk_add(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_sub(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_mul(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_div(lk_graph *g, lk_value a, lk_value b); /* Integers truncate. */
LK_API lk_value lk_floor_divide(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_mod(lk_graph *g, lk_value a, lk_value b);  /* Takes b's sign. */
LK_API lk_value lk_fmod(lk_graph *g, lk_value a, lk_value b); /* Takes a's sign. */
LK_API lk_value lk_maximum(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_minimum(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_bit_and(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_bit_or(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_bit_xor(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_pow(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_equal(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_less(lk_graph *g, lk_value a, lk_value b);
LK_API lk_value lk_where(lk_graph *g, lk_value condition, lk_value if_true, lk_value if_false);
LK_API lk_value lk_cast(lk_graph *g, lk_value x, lk_dtype dtype);
LK_API lk_value lk_neg(lk_graph *g, lk_value x);
LK_API lk_value lk_abs(lk_graph *g, lk_value x);
LK_API lk_value lk_floor(lk_graph *g, lk_value x);
LK_API lk_value lk_round(lk_graph *g, lk_value x); /* Half to even. */
LK_API lk_value lk_sin(lk_graph *g, lk_value x);
LK_API lk_value lk_cos(lk_graph *g, lk_value x);
LK_API lk_value lk_asin(lk_graph *g, lk_value x);
LK_API lk_value lk_acos(lk_graph *g, lk_value x);
LK_API lk_value lk_atan(lk_graph *g, lk_value x);
LK_API lk_value lk_log1p(lk_graph *g, lk_value x);
LK_API lk_value lk_sqrt(lk_graph *g, lk_value x);
LK_API lk_value lk_exp(lk_graph *g, lk_value x);
LK_API lk_value lk_log(lk_graph *g, lk_value x);
LK_API lk_value lk_erf(lk_graph *g, lk_value x);
LK_API lk_value lk_tanh(lk_graph *g, lk_value x);
LK_API lk_value lk_sigmoid(lk_graph *g, lk_value x);
LK_API lk_value lk_relu(lk_graph *g, lk_value x);
LK_API lk_value lk_gelu(lk_graph *g, lk_value x);
LK_API lk_value lk_gelu_tanh(lk_graph *g, lk_value x);

/* In training, zeroes a share `rate` of the elements and scales the rest by 1 / (1 - rate). */
LK_API lk_value lk_dropout(lk_graph *g, lk_value x, double rate);

/* ---- Shapes and indexing ---- */

/* One dim may be LK_UNKNOWN, to take what is left, and any may be LK_SAME_DIM. */
LK_API lk_value lk_reshape(lk_graph *g, lk_value x, lk_shape shape);
/* Output axis i is input axis order[i]. */
LK_API lk_value lk_transpose(lk_graph *g, lk_value x, int rank, const int *order);
/* x[start:end:step] along one axis, by Python's rules. */
LK_API lk_value lk_slice(lk_graph *g, lk_value x, int axis, int64_t start, int64_t end,
                         int64_t step);
/* Broadcasts x against `shape`. */
LK_API lk_value lk_expand(lk_graph *g, lk_value x, lk_shape shape);
/* Appends dims of 1, so that x broadcasts from `axis` on against a tensor of `rank` axes. Axis -1
 * leaves it aligned at the right. */
LK_API lk_value lk_align(lk_graph *g, lk_value x, int axis, int rank);
/* Removes the listed axes, which must be 1, or with none every dim of 1. */
LK_API lk_value lk_squeeze(lk_graph *g, lk_value x, int count, const int *axes);
LK_API lk_value lk_concat(lk_graph *g, int count, const lk_value *parts, int axis);
/* NumPy's take(); on axis 0, an embedding lookup. */
LK_API lk_value lk_gather(lk_graph *g, lk_value x, lk_value indices, int axis);

/* NumPy's take_along_axis() on the last axis: the other dims of both are the same. */
LK_API lk_value lk_take_along_last(lk_graph *g, lk_value x, lk_value indices);
/* The k largest along the last axis, descending, and their int64 indices unless that is NULL. Of
 * equals the lower index comes first, and NaN is largest. */
LK_API lk_value lk_top_k(lk_graph *g, lk_value x, int k, lk_value *indices);

/* ---- Reductions. No axes means all. For another output type, lk_cast() the input of a sum or
 * mean, or the result of a maximum. ---- */

LK_API lk_value lk_reduce_sum(lk_graph *g, lk_value x, int count, const int *axes, bool keep_dim);
LK_API lk_value lk_reduce_mean(lk_graph *g, lk_value x, int count, const int *axes, bool keep_dim);

/* NaN wins, and equal maxima share the gradient. */
LK_API lk_value lk_reduce_max(lk_graph *g, lk_value x, int count, const int *axes, bool keep_dim);

/* Combines x, element by element, over the replicas that have samples. It must have one shape on
 * all. Only a sum has a gradient. */
typedef enum lk_reduction { LK_SUM, LK_PRODUCT, LK_MAXIMUM, LK_MINIMUM } lk_reduction;
LK_API lk_value lk_all_reduce(lk_graph *g, lk_value x, lk_reduction reduction);

/* ---- Layers. Images are [N,C,H,W]. ---- */

/* NumPy's rules for batches and vectors. */
LK_API lk_value lk_matmul(lk_graph *g, lk_value a, lk_value b);
/* x * weight^T + bias, with weight [out,in] and an optional bias. */
LK_API lk_value lk_linear(lk_graph *g, lk_value x, lk_value weight, lk_value bias);

/* A sliding window, as {height, width} pairs. A stride or dilation of 0 means 1. */
typedef struct lk_window {
  int64_t size[2]; /* Pooling only: a convolution takes it from its filter. */
  int64_t stride[2], dilation[2], pad_before[2], pad_after[2];
  bool ceil_mode;     /* Pooling only. */
  bool count_padding; /* Average pooling only. */
  bool same_padding; /* Pads so that the output is ceil(input / stride), with any odd cell after. */
  bool adaptive;     /* Pooling only: `size` is the output's, so {1, 1} pools globally. */
} lk_window;

/* `filter` is [out, in / groups, height, width]; `bias` is optional. */
LK_API lk_value lk_conv(lk_graph *g, lk_value x, lk_value filter, lk_value bias, lk_window window,
                        int groups);
LK_API lk_value lk_max_pool(lk_graph *g, lk_value x, lk_window window);
LK_API lk_value lk_average_pool(lk_graph *g, lk_value x, lk_window window);

/* Normalizes each channel (axis 1) over the global batch. `running_mean` and `running_var` are
 * buffers that training moves towards the batch's by `momentum` (0.1 in PyTorch). */
LK_API lk_value lk_batch_norm(lk_graph *g, lk_value x, lk_value scale, lk_value bias,
                              lk_value running_mean, lk_value running_var, double momentum,
                              double epsilon);
/* These two normalize the last axis. `bias` is optional. */
LK_API lk_value lk_layer_norm(lk_graph *g, lk_value x, lk_value scale, lk_value bias,
                              double epsilon);
LK_API lk_value lk_rms_norm(lk_graph *g, lk_value x, lk_value scale, double epsilon);
/* Of each row of x [N,...] with that of y, or with y's only one. It gives [N,1]. */
LK_API lk_value lk_cosine_similarity(lk_graph *g, lk_value x, lk_value y);
LK_API lk_value lk_softmax(lk_graph *g, lk_value x, int axis);
/* softmax(scale * q * k^T) * v on [batch, head, position, feature]. If `causal`, query i sees
 * keys 0 to i. */
LK_API lk_value lk_attention(lk_graph *g, lk_value q, lk_value k, lk_value v, double scale,
                             bool causal);

/* ---- Quantization, simulated in floats. A value is clipped to a limit, and rounded to one of
 * 2^(bits - 1) - 1 steps on either side of 0; bits are 2 to 16. The gradient passes where nothing
 * is clipped. The setting `quantize` adds these to a model that lacks them. ---- */

enum { LK_WHOLE_TENSOR = -1 };

/* The limit is the largest magnitude in each channel along `axis`: 0, 1 or LK_WHOLE_TENSOR. */
LK_API lk_value lk_quantize_weight(lk_graph *g, lk_value weight, int axis, int bits);
/* `range` is from one of the next two. */
LK_API lk_value lk_quantize_activation(lk_graph *g, lk_value x, lk_value range, int bits);
/* A buffer, whose limit training moves towards each global batch's largest magnitude. */
LK_API lk_value lk_moving_range(lk_graph *g, const char *name);
LK_API lk_value lk_fixed_range(lk_graph *g, float limit);

/* Joins int8 or uint8 parts that have scales of their own, and rounds them to `scale`; 0 means the
 * largest of theirs. */
LK_API lk_value lk_concat_int8(lk_graph *g, int count, const lk_value *parts, const float *scales,
                               int axis, float scale);

/* ---- Losses, one per target and not reduced. The trainer adds its own: see `loss`. ---- */

enum { LK_IGNORED_LABEL = -100 };

/* `logits` is [rows, classes] and `labels` int64 [rows]. An ignored label's loss is 0. */
LK_API lk_value lk_cross_entropy(lk_graph *g, lk_value logits, lk_value labels, double smoothing);
LK_API lk_value lk_binary_cross_entropy(lk_graph *g, lk_value logits, lk_value targets);
LK_API lk_value lk_squared_error(lk_graph *g, lk_value prediction, lk_value target);

#endif
