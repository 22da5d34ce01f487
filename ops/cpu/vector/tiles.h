/* Runs a chain of pointwise formulas over strided tensors, one cache-sized tile at a time. */
#ifndef LK_OPS_CPU_VECTOR_TILES_H
#define LK_OPS_CPU_VECTOR_TILES_H

#include "ops/cpu/vector/vector.h"
#include "ops/walk.h"

/* The most elements of a tile that passes through a buffer, as those of a reduction do. */
enum { LK_TILE = 1024 };

/* Tensor 0 is the output, and the inputs follow. */
typedef struct lk_tiling {
  lk_chain chain;
  lk_walk walk;
  int tensor_count;
  lk_dtype dtypes[LK_WALK_TENSORS];
  size_t tile_rows, tile_columns;
  size_t down, across;         /* Tiles are numbered by the outer index, then down, then across. */
  int streams[LK_CHAIN_STEPS]; /* The tensor that each step fetches ahead. */
} lk_tiling;

/* Rows of contiguous floats: a tensor's own memory where it can be, and else a buffer. */
typedef struct lk_tile {
  lk_floats floats;
  int64_t row_stride;
  size_t column_mask; /* All ones, or 0 where a row repeats its first vector. */
} lk_tile;

typedef struct lk_extent {
  size_t rows, columns;
} lk_extent;

typedef struct lk_tile_place {
  char *corners[LK_WALK_TENSORS]; /* The tile's first element in each tensor. */
  lk_extent size;
} lk_tile_place;

#define lk_tiling_of_node LK_OF_BUILD(lk_tiling_of_node)
#define lk_locate_tile LK_OF_BUILD(lk_locate_tile)
#define lk_compute_tile LK_OF_BUILD(lk_compute_tile)
#define lk_store_tile LK_OF_BUILD(lk_store_tile)
#define lk_tiling_of LK_OF_BUILD(lk_tiling_of)
#define lk_run_tiles LK_OF_BUILD(lk_run_tiles)

/* The dtypes are fp32, bf16 or bool, and an input's may be uint8. */
lk_tiling lk_tiling_of(const lk_chain *chain, const lk_shape *shape, int count,
                       const lk_dtype *dtypes, const lk_view *views);

/* For a node whose operands all broadcast to `shape`: a pointwise one, or else a reduction. */
lk_tiling lk_tiling_of_node(const lk_cpu_request *request, const lk_chain *chain,
                            const lk_shape *shape);

/* Lists such a node's operands in the order of its tiling. */
static inline void lk_output_first(const lk_tiling *tiling, const lk_cpu_call *call,
                                   void **tensors) {
  tensors[0] = call->operands[tiling->tensor_count - 1];
  for (int k = 1; k < tiling->tensor_count; k++)
    tensors[k] = call->operands[k - 1];
}

/* Does the call's part of the tiles. An input may be the output, if their views are equal. */
void lk_run_tiles(const lk_tiling *tiling, const lk_cpu_call *call, void *const *tensors);

/* ---- One tile at a time, for reductions ---- */

lk_tile_place lk_locate_tile(const lk_tiling *tiling, void *const *tensors, size_t number);

/* The chain's result, in `buffer`. */
lk_tile lk_compute_tile(const lk_tiling *tiling, const lk_tile_place *place, float *buffer);

/* Copies the dense rows in `buffer` to the output. */
void lk_store_tile(const lk_tiling *tiling, const lk_tile_place *place, const float *buffer);

#endif
