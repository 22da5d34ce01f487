/* Runs a chain of pointwise formulas over strided tensors, one cache-sized tile at a time. */
#ifndef LK_OPS_CPU_VECTOR_TILES_H
#define LK_OPS_CPU_VECTOR_TILES_H

#include "ops/cpu/vector/vector.h"
#include "ops/walk.h"

/* Tensor 0 is the output, and the inputs follow. */
typedef struct lk_tiling {
  lk_chain chain;
  lk_walk walk;
  int tensor_count;
  lk_dtype dtypes[LK_WALK_TENSORS];
  size_t tile_rows, tile_columns;
  int streams[LK_CHAIN_STEPS]; /* The tensor that each step fetches ahead. */
} lk_tiling;

#define lk_tiling_of LK_OF_BUILD(lk_tiling_of)
#define lk_run_tiles LK_OF_BUILD(lk_run_tiles)

/* The dtypes are fp32, bf16 or bool, and an input's may be uint8. */
lk_tiling lk_tiling_of(const lk_chain *chain, const lk_shape *shape, int count,
                       const lk_dtype *dtypes, const lk_view *views);

/* Does the call's part of the tiles. An input may be the output, if their views are equal. */
void lk_run_tiles(const lk_tiling *tiling, const lk_cpu_call *call, void *const *tensors);

#endif
