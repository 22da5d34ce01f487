/* The parts of ops' meanings that their reference kernels and the backends' kernels share. */
#ifndef LK_OPS_SEMANTICS_H
#define LK_OPS_SEMANTICS_H

#include "ops/shared/layers.h"
#include "runtime/op_def.h"

/* The positions that a slice reads from an axis of length `dim`. */
typedef struct lk_slice_span {
  int64_t first, step, count;
} lk_slice_span;
lk_slice_span lk_resolve_slice(const lk_attrs *attrs, int64_t dim);

/* The position that a gather's index names on an axis of length `dim`, or an error. */
lk_status lk_resolve_index(int64_t index, int64_t dim, size_t *out);

/* A reduction's axes as a bit mask. */
unsigned lk_reduced_axes(const lk_attrs *attrs, int rank);

/* An operand of a gemm, as the matrices that it gives to each of the product's. */
typedef struct lk_matrices {
  lk_shape batch;
  lk_view batch_view;
  int64_t rows, columns, row_stride, column_stride;
} lk_matrices;
lk_matrices lk_matrices_of(const lk_shape *shape, const lk_view *view, bool transposed,
                           const lk_shape *product);

/* Refuses a label that is neither a class nor LK_IGNORED_LABEL. */
lk_status lk_check_label(int64_t label, size_t classes);

/* A gather as `rows` copies of `width` elements each. */
typedef struct lk_lookup {
  size_t rows, width, dim, index_count;
  lk_dtype index_dtype;
  bool is_batched; /* Each table has `index_count` indices of its own. */
} lk_lookup;
lk_lookup lk_lookup_of(const lk_node *node, const lk_shape *table, const lk_type *indices);
/* Where in the table each of `rows` starts. Refuses an index out of range. */
lk_status lk_locate_rows(const lk_lookup *lookup, const void *indices, lk_range rows, size_t *out);

/* A link_indices node as `rows` rows of `index_count` indices, and the work on one of them. */
lk_lookup lk_links_of(const lk_node *node, const lk_type *indices);
lk_status lk_link_row(const lk_lookup *lookup, const void *indices, size_t row, int64_t *last,
                      int64_t *previous);

/* Axis 0 is the rows, and axis 1 the columns. */
lk_pool_axis lk_pool_axis_of(const lk_window *window, int axis, int64_t dim);

static inline lk_norm_rule lk_norm_rule_of(const lk_attrs *attrs) {
  return (lk_norm_rule){attrs->epsilon, attrs->momentum};
}

double lk_log_sum_exp(const lk_tensor *x, size_t first, size_t count);

/* Moves a window's zeros to ones, checks it, and gives the output's height and width. */
lk_status lk_slide_window(lk_window *window, const lk_shape *image, lk_shape *out);

#endif
