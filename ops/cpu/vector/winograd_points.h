/* The inner loops of minimal filtering: from pixels to points, their products, and back. */
#ifndef LK_OPS_CPU_VECTOR_WINOGRAD_POINTS_H
#define LK_OPS_CPU_VECTOR_WINOGRAD_POINTS_H

#include "ops/cpu/vector/winograd.h"

/* ---- Transforms. With a constant scheme, only their sums are left after compiling. ---- */

typedef lk_real lk_square[LK_MOST_POINTS][LK_MOST_POINTS];

/* Transforms each of `lines` columns of `from` into a row of `to`. */
LK_INLINE void lk_transform_lines(const lk_transform *transform, size_t points, bool to_points,
                                  size_t lines, lk_square from, lk_square to) {
  size_t inputs = to_points ? transform->size : points;
  size_t outputs = to_points ? points : transform->size;
  LK_EACH_CELL(lines, outputs, {
    lk_real sum = -(lk_real){0}; /* Adding to -0 changes nothing, so the compiler drops it. */
    LK_UNROLLED
    for (size_t i = 0; i < inputs; i++) {
      float weight = to_points ? transform->weights[x][i] : transform->weights[i][x];
      if (weight != 0) sum += weight * from[i][y];
    }
    to[y][x] = sum;
  })
}

LK_INLINE void lk_to_points(const lk_transform *transform, size_t points, lk_square values) {
  lk_square half;
  lk_transform_lines(transform, points, true, transform->size, values, half);
  lk_transform_lines(transform, points, true, points, half, values);
}

LK_INLINE void lk_from_points(const lk_transform *transform, size_t points, lk_square values) {
  lk_square half;
  lk_transform_lines(transform, points, false, points, values, half);
  lk_transform_lines(transform, points, false, transform->size, half, values);
}

/* ---- An image's points ---- */

/* Where each of `count` lines of pixels starts that a row of tiles covers: an element's index, or
 * -1 outside the image. */
LK_INLINE void lk_locate_lines(const lk_conv_tiling *tiling, const lk_tiled_image *image,
                               size_t row, size_t step, size_t count, int64_t *out) {
  int64_t sample = (int64_t)(row / tiling->down);
  int64_t y = image->origin[0] + (int64_t)(row % tiling->down * step);
  LK_UNROLLED
  for (size_t i = 0; i < count; i++, y++) {
    bool is_inside = row < tiling->rows && y >= 0 && y < image->sizes[0];
    out[i] = is_inside ? (sample * image->sizes[0] + y) * image->sizes[1] * (int64_t)image->channels
                       : -1;
  }
}

/* Words of two bf16, or else `first` alone. */
LK_INLINE lk_real lk_as_words(lk_real first, lk_real second, bool is_bf16) {
#ifdef __AVX512BF16__
  lk_bits halves = lk_lane_numbers() * 0x10001U + (LK_LANES << 16);
  if (is_bf16)
    return (lk_real)_mm512_permutexvar_epi16((__m512i)halves,
                                             (__m512i)_mm512_cvtne2ps_pbh(second, first));
#endif
  return first;
}

/* Turns one image's tiles into points. If `pairs`, each word holds the bf16 of two rows of tiles,
 * and a run's row counts pairs. The pitches are in bytes. */
typedef struct lk_point_maker {
  const lk_transform *transform;
  size_t points, step;
  bool pairs;
  const lk_tiled_image *image;
  lk_floats from;
  size_t tile_pitch, vector_pitch, point_pitch;
} lk_point_maker;

/* The columns of a patch, each already transformed along its height. */
typedef struct lk_sliding_patch {
  int64_t lines[LK_MOST_POINTS];
  lk_square columns;
} lk_sliding_patch;

/* Loads a patch's columns from `first` on. The patch starts at pixel `left` of its lines. */
LK_INLINE void lk_load_columns(const lk_point_maker *maker, lk_sliding_patch *patch, int64_t left,
                               size_t first, size_t channel) {
  const size_t size = maker->transform->size;
  size_t line_pitch = (size_t)maker->image->sizes[1] * maker->image->channels;
  LK_UNROLLED
  for (size_t column = first; column < size; column++) {
    size_t pixel = (size_t)left + column;
    lk_square pixels;
    LK_EACH_CELL(size, 1, {
      pixels[y][0] = lk_splat(0);
      if (pixel >= (size_t)maker->image->sizes[1] || patch->lines[y] < 0) continue;
      size_t index = (size_t)patch->lines[y] + pixel * maker->image->channels + channel;
      pixels[y][0] = lk_load(maker->from, index, LK_LANES);
      if (y + maker->step >= size)
        lk_fetch_early(maker->from, index + (maker->pairs ? 2 : 1) * maker->step * line_pitch);
    })
    lk_transform_lines(maker->transform, maker->points, true, 1, pixels, patch->columns + column);
  }
}

LK_INLINE void lk_store_points(const lk_point_maker *maker, lk_sliding_patch *patches, char *to) {
  lk_square points[2];
  lk_transform_lines(maker->transform, maker->points, true, maker->points, patches[0].columns,
                     points[0]);
  if (maker->pairs)
    lk_transform_lines(maker->transform, maker->points, true, maker->points, patches[1].columns,
                       points[1]);
  LK_EACH_CELL(maker->points, maker->points, {
    if (maker->pairs) *(lk_real *)to = lk_as_words(points[0][y][x], points[1][y][x], true);
    if (!maker->pairs) lk_store((lk_floats){to, maker->from.is_bf16}, 0, LK_LANES, points[0][y][x]);
    to += maker->point_pitch;
    __asm__("" : "+r"(to)); /* Or each point gets a pointer of its own, kept on the stack. */
  })
}

/* Neighbours share columns, so each tile of the run loads only its new ones. */
LK_INLINE void lk_make_run_points(const lk_point_maker *maker, lk_sliding_patch *patches,
                                  lk_run run, size_t channel, char *to) {
  const size_t shared = maker->transform->size - maker->step;
  const size_t rows = maker->pairs ? 2 : 1;
  int64_t left = maker->image->origin[1] + (int64_t)(run.column * maker->step);
  LK_EACH_CELL(
      rows, 1,
      lk_load_columns(maker, &patches[y], left - (int64_t)maker->step, maker->step, channel))
  for (size_t tile = 0; tile < run.count; tile++) {
    LK_UNROLLED
    for (size_t row = 0; row < rows; row++) {
      lk_sliding_patch *patch = &patches[row];
      LK_EACH_CELL(shared, maker->points, patch->columns[y][x] = patch->columns[y + maker->step][x])
      lk_load_columns(maker, patch, left, shared, channel);
    }
    lk_store_points(maker, patches, to + tile * maker->tile_pitch);
    left += (int64_t)maker->step;
  }
}

LK_INLINE void lk_make_points(const lk_conv_tiling *tiling, const lk_point_maker *maker,
                              lk_range tiles, lk_range channels, char *to) {
  const size_t rows = maker->pairs ? 2 : 1;
  while (tiles.begin < tiles.end) {
    lk_run run = lk_run_from(tiling, tiles);
    lk_sliding_patch patches[2];
    LK_EACH_CELL(rows, 1,
                 lk_locate_lines(tiling, maker->image, run.row * rows + y, maker->step,
                                 maker->transform->size, patches[y].lines))
    for (size_t vector = 0; vector < lk_range_size(channels) / LK_LANES; vector++)
      lk_make_run_points(maker, patches, run, channels.begin + vector * LK_LANES,
                         to + vector * maker->vector_pitch);
    tiles.begin += run.count;
    to += run.count * maker->tile_pitch;
  }
}

/* ---- Products ---- */

/* The registers hold the sums of this many rows by as many vectors. */
enum { LK_POINT_ROWS = LK_LANES / 2, LK_POINT_VECTORS = LK_LANES == 16 ? 2 : 3 };

/* How many of the vectors that are left to take next. One alone would wait for its own sums. */
static inline size_t lk_next_width(size_t left) {
  return LK_POINT_VECTORS > 2 && left == LK_POINT_VECTORS + 1 ? left - 2
                                                              : LK_MIN(left, LK_POINT_VECTORS);
}

/* The spare vector spreads the points over the cache's sets. */
typedef lk_real lk_point_sums[LK_POINT_VECTORS * LK_POINT_ROWS + 1];

/* Each point's factors follow the last one's. Pitches of a are in bytes, those of b in vectors. */
typedef struct lk_point_factors {
  const char *a;
  size_t row_pitch, a_word_pitch, a_point_pitch;
  const lk_real *b;
  size_t vector_pitch, b_point_pitch;
  size_t words;
} lk_point_factors;

LK_INLINE void lk_multiply_points_by(lk_point_factors own, size_t count, size_t width, bool is_bf16,
                                     lk_point_sums *out) {
  for (size_t point = 0; point < count; point++) {
    const char *a = own.a + point * own.a_point_pitch;
    const lk_real *b = own.b + point * own.b_point_pitch;
    lk_real sums[LK_POINT_ROWS][LK_POINT_VECTORS];
    LK_EACH_CELL(LK_POINT_ROWS, width, sums[y][x] = lk_splat(0))
    for (size_t word = 0; word < own.words; word++) {
      LK_EACH_CELL(LK_POINT_ROWS, width, {
        sums[y][x] = lk_add_product(sums[y][x], a + y * own.row_pitch + word * own.a_word_pitch,
                                    b[x * own.vector_pitch + word], is_bf16);
      })
    }
    LK_EACH_CELL(LK_POINT_ROWS, width, out[point][x * LK_POINT_ROWS + y] = sums[y][x])
  }
}

/* The sums of `count` points, for up to LK_POINT_VECTORS vectors. */
LK_INLINE void lk_multiply_points(lk_point_factors own, size_t count, size_t width,
                                  lk_point_sums *out, bool is_bf16) {
  if (width == 1) {
    lk_multiply_points_by(own, count, 1, is_bf16, out);
  } else if (width == 2 || LK_POINT_VECTORS == 2) {
    lk_multiply_points_by(own, count, 2, is_bf16, out);
  } else {
    lk_multiply_points_by(own, count, LK_POINT_VECTORS, is_bf16, out);
  }
}

/* One row and vector of the sums, turned from points into cells or taps. */
LK_INLINE void lk_finish_sums(const lk_transform *transform, size_t points, lk_point_sums *sums,
                              size_t row, size_t vector, lk_square out) {
  LK_EACH_CELL(points, points, out[y][x] = sums[y * points + x][vector * LK_POINT_ROWS + row])
  lk_from_points(transform, points, out);
}

/* Calls `function(arguments..., is_bf16)` with a constant, and not at all for a type that this
 * build does not multiply. */
#ifdef __AVX512BF16__
#define LK_BY_PRECISION(is_bf16, function, ...)                                                    \
  ((is_bf16) ? function(__VA_ARGS__, true) : function(__VA_ARGS__, false))
#else
#define LK_BY_PRECISION(is_bf16, function, ...) ((void)(is_bf16), function(__VA_ARGS__, false))
#endif

#endif
