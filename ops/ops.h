/* The op table, and the builders that only the library itself uses. The public ones are in
 * <lockstep/graph.h>. Each op's contract stands at its definition. */
#ifndef LK_OPS_OPS_H
#define LK_OPS_OPS_H

#include "ops/semantics.h"
#include "runtime/graph.h"

// clang-format off
#define LK_OPS(X) \
  /* pointwise.c */ \
  X(add) X(sub) X(mul) X(div) X(mod) X(pow) X(equal) X(less) X(where) X(cast) X(copy) X(neg) \
  X(sqrt) X(exp) X(log) X(erf) X(tanh) X(sigmoid) X(relu) X(gelu) X(gelu_tanh) \
  X(abs) X(floor) X(round) X(sin) X(cos) X(asin) X(acos) X(atan) X(log1p) X(maximum) X(minimum) \
  X(floor_divide) X(fmod) X(bit_and) X(bit_or) X(bit_xor) X(detach) \
  X(silu) X(hard_swish) X(silu_grad) X(hard_swish_grad) \
  X(clip) X(leaky_relu) X(elu) X(softplus) X(sign) \
  X(binary_cross_entropy) X(relu_grad) X(gelu_grad) X(gelu_tanh_grad) X(chain) \
  /* views.c, indexing.c, reduce.c */ \
  X(reshape) X(transpose) X(slice) X(expand) X(squeeze) \
  X(concat) X(unslice) X(gather) X(scatter_add) X(reduce) X(sum) X(max) \
  X(product) X(reduce_chain) \
  /* sequences.c, sequence_rows.c */ \
  X(sequence_pad) X(sequence_unpad) X(sequence_pool) X(sequence_lengths) X(sequence_offsets) \
  X(lod_reset) X(check_offsets) X(add_up_lengths) X(pad_rows) X(unpad_rows) X(spread_rows) \
  X(pool_rows) \
  /* links.c, pad.c, ranking.c, running_sum.c, similarity.c */ \
  X(link_indices) X(pad) X(top_k) X(running_sum) X(cosine_similarity) \
  /* matmul.c, panels.c, conv.c, pool.c */ \
  X(matmul) X(gemm) X(pack_panels) X(panel_gemm) X(conv) X(conv_input_grad) X(conv_filter_grad) \
  X(max_pool) X(max_pool_grad) X(average_pool) X(average_pool_grad) \
  /* batch_norm.c, layer_norm.c, group_norm.c */ \
  X(batch_norm) X(channel_moments) X(batch_statistics) X(normalize) X(normalize_sums) \
  X(normalize_grad) X(rectified_sums) X(rectified_grad) \
  X(layer_norm) X(layer_norm_grad) X(group_norm) X(group_norm_grad) \
  /* with_moments.c */ \
  X(gemm_with_moments) X(conv_with_moments) \
  /* softmax.c, attention.c, dropout.c, losses.c */ \
  X(softmax) X(row_softmax) X(row_softmax_grad) X(attention) X(attention_grad) \
  X(general_attention) X(general_attention_grad) \
  X(dropout) X(random_drop) X(cross_entropy) X(cross_entropy_grad) X(is_top_class) \
  /* quantize.c, and its formula in pointwise.c */ \
  X(quantize_weight) X(quantize_activation) X(round_to_levels) \
  /* optimizers.c, table_rows.c, exchange.c */ \
  X(sum_squares) X(update) X(update_and_pack) X(add_rows) X(clear_rows) X(join_replicas) \
  X(replica_reduce) X(state) X(store) X(all_reduce) X(reduce_scatter) X(all_gather) X(barrier)
// clang-format on

#define LK_DECLARE_OP(name) extern const lk_op_def lk_op_##name;
LK_OPS(LK_DECLARE_OP)
#undef LK_DECLARE_OP

/* ---- For the ops' own checks ---- */

lk_status lk_require_float(const lk_type *type, const char *what);
lk_status lk_require_rank(const lk_type *type, int rank, const char *what);
/* Passes an optional input that is absent. Dims that are unknown agree with any. */
lk_status lk_require_type(const lk_type *type, lk_dtype dtype, lk_shape shape, const char *what);

/* Makes attrs->axes non-negative, and refuses one outside the rank or given twice. */
lk_status lk_resolve_axes(lk_attrs *attrs, int rank);

/* Emits `op` with the axes in its attributes. */
lk_value lk_emit_on_axes(lk_graph *g, const lk_op_def *op, lk_attrs attrs, lk_value x, int count,
                         const int *axes);

/* `sample_axis` for ops that broadcast, and for those that treat each last-axis row by itself. */
int lk_aligned_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis);
int lk_rows_sample_axis(const lk_graph *g, const lk_node *node, int input, int axis);

/* Adds the bias and addend that the node has to `sum`, and stores the result
 * as element `index` of `out`. For reference kernels. */
void lk_finish_element(const lk_node *node, const lk_tensor *in, const lk_tensor *out, size_t index,
                       double sum);
/* Checks that bias and addend against the output's type. */
lk_status lk_check_epilogue(const lk_node *node, const lk_type *in, const lk_type *out);

/* ---- Panels; see panels.c ---- */

/* Turns a gemm whose left factor is not transposed into a panel_gemm. */
void lk_take_panels(lk_node *gemm, lk_value panels);

/* Checks that `panels` can hold a matrix, as it is or transposed. Passes an absent input. */
lk_status lk_require_panels(const lk_type *panels, const lk_type *matrix, bool transposed);

/* The index in `panels` of a factor's element. */
size_t lk_place_in_panels(const lk_shape *panels, int64_t depth, int64_t column);

/* update_and_pack has this many inputs before those of update. It packs whole bands of rows. */
enum { LK_PANEL_INPUTS = 2, LK_BAND_ROWS = 64 };

/* ---- Builders. These need known shapes. ---- */

/* A scalar of x's dtype, x times it, and zeros shaped like x. */
lk_value lk_number(lk_graph *g, lk_value like, double value);
lk_value lk_scale(lk_graph *g, lk_value x, double factor);
lk_value lk_zeros_like(lk_graph *g, lk_value x);

lk_value lk_filled(lk_graph *g, lk_dtype dtype, lk_shape shape, double value);
/* Whether x is a constant with no other element. */
bool lk_is_filled_with(const lk_graph *g, lk_value x, double value);
/* The vector 0, step, 2 * step and so on. */
lk_value lk_positions(lk_graph *g, lk_dtype dtype, int64_t count, int64_t step);

/* x, as a constant to the gradient. */
lk_value lk_detach(lk_graph *g, lk_value x);
/* Emits a random_drop node, as the graph's next layer. */
lk_value lk_emit_random(lk_graph *g, lk_value x, lk_attrs attrs);

/* scale * the sum over the axes in the bit mask `axes`, which stay as dims of 1. */
lk_value lk_sum_axes(lk_graph *g, lk_value x, unsigned axes, double scale);
/* The product over the axes of `over`, which stay as dims of 1, as a tree of pointwise products. */
lk_value lk_multiply_halves(lk_graph *g, lk_value x, const lk_attrs *over);
/* Undoes a broadcast from `shape`, by summing. */
lk_value lk_sum_to(lk_graph *g, lk_value x, lk_shape shape);
/* Takes axis `from` out and puts it back so that it is axis `to`. */
lk_value lk_move_axis(lk_graph *g, lk_value x, int from, int to);
/* Reshapes to a matrix whose columns are the axes from `axis` on. */
lk_value lk_flatten(lk_graph *g, lk_value x, int axis);
/* Reshapes a vector so that it broadcasts along axis 1 of a tensor of rank `rank`. */
lk_value lk_per_channel(lk_graph *g, lk_value vector, int rank);
/* Adds cells that hold the scalar `fill` at both ends of an axis. A negative count crops. */
lk_value lk_pad_axis(lk_graph *g, lk_value x, int axis, int64_t before, int64_t after,
                     lk_value fill);
/* What the `pad` op puts around a tensor: a constant, or the tensor's own cells. */
typedef enum lk_pad_mode { LK_PAD_CONSTANT, LK_PAD_EDGE, LK_PAD_REFLECT, LK_PAD_WRAP } lk_pad_mode;
/* The cell of an axis of `dim` that the latter modes read for `place`, which may be outside. */
int64_t lk_folded_place(lk_pad_mode mode, int64_t place, int64_t dim);
/* The pad op in those modes as a lookup per axis, for any dtype. */
lk_value lk_pad_by_lookups(lk_graph *g, lk_value x, const lk_attrs *attrs);
/* Each element joined with all those before it on an axis, by an associative pointwise op. */
lk_value lk_scan(lk_graph *g, const lk_op_def *join, lk_value x, int axis);
lk_value lk_gemm(lk_graph *g, lk_value a, bool transpose_a, lk_value b, bool transpose_b);
/* lk_all_reduce() by sum, for any dtype. Integers are exact up to 2^53. */
lk_value lk_sum_over_replicas(lk_graph *g, lk_value x);
/* A bool matrix that is true where column - row is at most `diagonal`. */
lk_value lk_lower_triangle(lk_graph *g, int64_t rows, int64_t columns, int64_t diagonal);

/* The name of the int64[2] input that random ops read: this step's key, and the place of the
 * replica's first sample in the global batch. */
#define LK_RANDOM_INPUT "lockstep.random"

#endif
