/* Several strided tensors of one shape, walked together with as few axes as can be. */
#ifndef LK_OPS_CPU_WALK_H
#define LK_OPS_CPU_WALK_H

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

#endif
