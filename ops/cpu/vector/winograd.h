/* 3x3 convolutions by Winograd's minimal filtering, which trades products for sums.
 *
 * The target image is cut into tiles. A tile's patch of the source and the filter are each turned
 * into a square of points. There they meet in one matrix product per point, and the products are
 * turned into the tile's cells. Tiles have two outputs a side, since larger ones round too much. */
#ifndef LK_OPS_CPU_VECTOR_WINOGRAD_H
#define LK_OPS_CPU_VECTOR_WINOGRAD_H

#include "ops/cpu/vector/multiply.h"

enum { LK_TAPS = 3, LK_FILTER_AREA = LK_TAPS * LK_TAPS, LK_MOST_POINTS = 5 };
enum { LK_MERGED_WIDTH = 8 };

/* What each point takes of `size` values along one axis. */
typedef struct lk_transform {
  size_t size;
  float weights[LK_MOST_POINTS][LK_MOST_POINTS];
} lk_transform;

typedef struct lk_scheme {
  size_t points, source_step;
  lk_transform source, filter, target;
} lk_scheme;

/* 16 products for 36 at stride 1, and 25 at stride 2. LK_SPREADING is the latter's input gradient,
 * and like that of stride 1 takes the filter backwards. */
typedef enum lk_scheme_name { LK_UNIT_STRIDE, LK_STRIDED, LK_SPREADING } lk_scheme_name;

static const lk_scheme lk_schemes[] = {
    [LK_UNIT_STRIDE] = {4,
                        2,
                        {4, {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}}},
                        {3, {{1, 0, 0}, {0.5F, 0.5F, 0.5F}, {0.5F, -0.5F, 0.5F}, {0, 0, 1}}},
                        {2, {{1, 0}, {1, 1}, {1, -1}, {0, 1}}}},
    [LK_STRIDED] = {5,
                    4,
                    {5, {{1, 0, -1}, {0, 0, 1}, {0, 0, -1, 0, 1}, {0, 1}, {0, 0, 0, 1}}},
                    {3, {{1, 0, 0}, {1, 0, 1}, {0, 0, 1}, {0, 1, 0}, {0, 1, 0}}},
                    {2, {{1, 0}, {1, 1}, {0, 1}, {1, 0}, {0, 1}}}},
    [LK_SPREADING] = {5,
                      2,
                      {3, {{1, -1, 0}, {0, 1, 0}, {0, -1, 1}, {1, 0, 0}, {0, 1, 0}}},
                      {3, {{1, 0, 0}, {1, 0, 1}, {0, 0, 1}, {0, 1, 0}, {0, 1, 0}}},
                      {4, {{0, 1, 0, 0}, {0, 1, 0, 1}, {0, 0, 0, 1}, {1, 0, 0, 0}, {0, 0, 1, 0}}}},
};

/* ---- Tiles ---- */

typedef struct lk_tiled_image {
  size_t channels;
  int64_t sizes[2];
  int64_t origin[2]; /* Where the first tile's square starts. */
} lk_tiled_image;

typedef struct lk_conv_tiling {
  lk_scheme_name scheme;
  lk_tiled_image source, target;
  size_t down, across, rows; /* Tiles in an image, and rows of them in all samples. */
  size_t count;              /* Of tiles; for a filter's gradient in bf16, of pairs of them. */
  size_t groups;
  bool is_merged;       /* Each of `groups` is two real ones, of LK_MERGED_WIDTH channels. */
  size_t filter_inputs; /* A real group's input channels. */
  size_t tile_parts, channel_parts; /* The threads' grid over the tiles and the target's vectors. */
} lk_conv_tiling;

#define lk_tile_convolution LK_OF_BUILD(lk_tile_convolution)
#define lk_suits_winograd LK_OF_BUILD(lk_suits_winograd)

/* Returns false for a node that minimal filtering does not suit. That never depends on the batch,
 * so that a sample is rounded alike on any rank count. It sets the kernel's part count. */
bool lk_tile_convolution(const lk_cpu_request *request, lk_cpu_kernel *cpu, lk_conv_tiling *out);
bool lk_suits_winograd(const lk_cpu_request *request);

/* Where the filter has the taps between an output channel and an input of its group, or -1. */
LK_INLINE int64_t lk_taps_between(const lk_conv_tiling *tiling, size_t output, size_t input,
                                  bool is_merged) {
  if (is_merged && output / LK_MERGED_WIDTH % 2 != input / LK_MERGED_WIDTH) return -1;
  if (is_merged) input %= LK_MERGED_WIDTH;
  return (int64_t)((output * tiling->filter_inputs + input) * LK_FILTER_AREA);
}

static inline lk_range lk_tiles_of_part(const lk_conv_tiling *tiling, int part) {
  return lk_share(tiling->count, (size_t)part / tiling->channel_parts, tiling->tile_parts);
}

static inline lk_range lk_vectors_of_part(const lk_conv_tiling *tiling, int part) {
  return lk_share(tiling->target.channels / LK_LANES, (size_t)part % tiling->channel_parts,
                  tiling->channel_parts);
}

/* The first group that a range of the target's vectors reaches into. */
typedef struct lk_group {
  lk_range sources, vectors; /* All its source channels, and its vectors within the range. */
} lk_group;

static inline lk_group lk_first_group(const lk_conv_tiling *tiling, lk_range vectors) {
  size_t per_group = tiling->target.channels / tiling->groups / LK_LANES;
  size_t depth = tiling->source.channels / tiling->groups;
  size_t group = vectors.begin / per_group;
  return (lk_group){{group * depth, (group + 1) * depth},
                    {vectors.begin, LK_MIN((group + 1) * per_group, vectors.end)}};
}

/* Tiles that follow each other in one row. Rows are counted through all samples. */
typedef struct lk_run {
  size_t row, column, count;
} lk_run;

/* The first run of a range of tiles. */
static inline lk_run lk_run_from(const lk_conv_tiling *tiling, lk_range tiles) {
  size_t column = tiles.begin % tiling->across;
  return (lk_run){tiles.begin / tiling->across, column,
                  LK_MIN(lk_range_size(tiles), tiling->across - column)};
}

#endif
