/* Several strided tensors of one shape, walked together with as few axes as can be. */
#ifndef LK_OPS_WALK_H
#define LK_OPS_WALK_H

#include "ops/chain.h"

enum { LK_WALK_TENSORS = LK_CHAIN_INPUTS + 1 };

/* Every index of `outer` names a block of `rows` by `columns` in each tensor. */
typedef struct lk_walk {
  lk_shape outer;
  size_t rows, columns;
  struct lk_walk_tensor {
    lk_view outer;
    int64_t row_stride, column_stride;
  } tensors[LK_WALK_TENSORS];
} lk_walk;

/* Orders the axes as views[0] lies in memory, and merges those that every view steps evenly. */
lk_walk lk_walk_of(const lk_shape *shape, int count, const lk_view *views);
/* The same in the order of `leader`. */
lk_walk lk_walk_like(const lk_shape *shape, const lk_view *leader, int count, const lk_view *views);

/* A sum over some axes of a dense tensor, which is contiguous lines of `length`. Each index of
 * `kept` gathers the lines that `summed` indexes: into one line of the output or, with
 * `sums_lines`, into one element. */
typedef struct lk_summation {
  lk_shape kept, summed;
  lk_view kept_view, summed_view;
  size_t length;
  bool sums_lines;
} lk_summation;

/* The output keeps the summed axes as dims of 1. */
lk_summation lk_summation_of(const lk_shape *in, const lk_view *in_view, const lk_shape *out,
                             const lk_view *out_view);

#endif
