/* The one parameter of every kernel. The host fills it, so this file is both C and CUDA C.
 *
 * Element types and vector widths are fixed when a program is compiled; sizes come from here, so
 * that layers of different sizes share programs. */
#ifndef LK_OPS_CUDA_KERNELS_ARGUMENTS_H
#define LK_OPS_CUDA_KERNELS_ARGUMENTS_H

#include "ops/shared/layers.h"
#include "ops/shared/sequences.h"
#include "ops/shared/update.h"
#include "runtime/cuda/fault.h"

enum { LK_KERNEL_OPERANDS = 12, LK_KERNEL_RANK = 8, LK_KERNEL_TENSORS = 9 };
enum { LK_BLOCK = 256, LK_WARP = 32, LK_SORT_TILE = 2048, LK_STRETCH = 128 };
enum { LK_TOTAL_LANES = 8 }; /* The columns that a block adds up the parts of. */

/* Axes, innermost first, and a stride along them for each tensor. */
typedef struct lk_axes {
  int rank;
  int64_t count; /* Of the elements, or of the vectors where axis 0 counts those. */
  int64_t dims[LK_KERNEL_RANK];
  int64_t strides[LK_KERNEL_TENSORS][LK_KERNEL_RANK];
} lk_axes;

typedef struct lk_map_arguments {
  lk_axes axes;
  int layer; /* This and the rest are for dropout. */
  int64_t sample_size;
  uint32_t threshold;
  float scale;
  bool draws;
} lk_map_arguments;

/* A matrix, cut up between blocks: `lanes` threads lie across it, with a vector of columns each,
 * and the rest of a block goes down. Grid axis x counts the pieces across, and y the parts, which
 * take turns at the rows. */
typedef struct lk_tiles {
  int64_t rows, columns;
  int lanes, parts;
} lk_tiles;

/* The input is lines of tiles.columns contiguous elements. Each index of `kept` sums the
 * tiles.rows lines that `summed` indexes. */
typedef struct lk_sum_arguments {
  lk_tiles tiles;
  lk_axes kept, summed;
  double scale;
} lk_sum_arguments;

typedef struct lk_norm_arguments {
  lk_tiles tiles;
  lk_norm_rule rule;
  bool relu;
} lk_norm_arguments;

typedef struct lk_row_arguments {
  int64_t rows, width, ignored_label;
  float epsilon, smoothing;
  union {
    int k;       /* Of top-k. */
    int padding; /* Of logits. */
  };
  bool uncentred;
} lk_row_arguments;

typedef struct lk_pool_arguments {
  lk_pool_axis rows, columns;
  int64_t images, channels, out_height, out_width;
  bool count_padding;
} lk_pool_arguments;

/* A table is `tables` blocks of `dim` rows of `width` elements. */
typedef struct lk_lookup_arguments {
  int64_t tables, dim, width, index_count;
  bool is_batched;
  int64_t run, stride; /* One stage of sorting the indices. */
} lk_lookup_arguments;

typedef struct lk_offset_arguments {
  lk_offset_rule rule;
  int64_t other_count;
} lk_offset_arguments;

typedef struct lk_update_arguments {
  lk_update_rule rule;
  int64_t count, square_count;
} lk_update_arguments;

typedef struct lk_arguments {
  void *operands[LK_KERNEL_OPERANDS];
  lk_fault *fault;
  union {
    lk_map_arguments map;
    lk_sum_arguments sum;
    lk_norm_arguments norm;
    lk_row_arguments row;
    lk_pool_arguments pool;
    lk_lookup_arguments lookup;
    lk_sequences sequences;
    lk_offset_arguments offsets;
    lk_update_arguments update;
  };
} lk_arguments;

#endif
