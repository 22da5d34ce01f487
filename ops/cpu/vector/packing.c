/* Copies an operand of a product into the order in which the registers take it. */
#include "ops/cpu/vector/multiply.h"
#include "ops/cpu/vector/transpose.h"

/* A vector of one line's words, of which `count` elements exist. */
LK_INLINE lk_real load_along(lk_floats from, size_t count) {
#ifdef __AVX512BF16__
  if (from.is_bf16)
    return (lk_real)_mm512_maskz_loadu_epi16((__mmask32)((1ULL << count) - 1), from.data);
#endif
  return lk_load(from, 0, count);
}

/* One word of `count` lines. Its second bf16 is `stride` further on, if `has_second`. */
LK_INLINE lk_real load_across(lk_floats from, int64_t stride, size_t count, bool has_second) {
#ifdef __AVX512BF16__
  if (from.is_bf16)
    return lk_load_pairs(from.data, has_second ? from.data + 2 * stride : NULL, count);
#endif
  return lk_load(from, 0, count);
}

/* Stored panels are not read before the next step. */
typedef enum destination { ROWS, PANELS, STORED_PANELS } destination;

/* LK_LANES lines by as many words, of which `lines` by `depth` elements exist. */
typedef struct square {
  lk_floats corner;
  size_t lines, depth;
  int64_t stride; /* The one that is not 1. */
  lk_real *to;
  size_t pitch;
} square;

/* Past the cache, which then need not read the line first. */
LK_INLINE void stream(lk_real *to, lk_real values) {
#if defined(__AVX512F__)
  _mm512_stream_ps((float *)to, values);
#else
  *to = values;
#endif
}

LK_INLINE void copy_square(square own, bool is_along, destination kind) {
  const size_t per_word = own.corner.is_bf16 ? 2 : 1;
  lk_real vectors[LK_LANES];
  LK_UNROLLED
  for (size_t i = 0; i < LK_LANES; i++) {
    vectors[i] = lk_splat(0);
    if (is_along && i < own.lines)
      vectors[i] = load_along(lk_skip(own.corner, (int64_t)i * own.stride), own.depth);
    if (!is_along && i * per_word < own.depth)
      vectors[i] = load_across(lk_skip(own.corner, (int64_t)(i * per_word) * own.stride),
                               own.stride, own.lines, i * per_word + 1 < own.depth);
  }
  if (is_along == (kind != ROWS)) lk_transpose_square(vectors);
  LK_UNROLLED
  for (size_t i = 0; i < LK_LANES; i++) {
    if (kind == STORED_PANELS) stream(&own.to[i * own.pitch], vectors[i]);
    if (kind != STORED_PANELS) own.to[i * own.pitch] = vectors[i];
  }
}

/* Takes the squares in the order in which they lie in memory. */
LK_INLINE void pack(lk_lines from, lk_real *to, size_t pitch, destination kind, bool is_along,
                    bool is_bf16) {
  const size_t whole_depth = (size_t)LK_LANES * (is_bf16 ? 2 : 1);
  size_t down = lk_ceil_div(from.count, LK_LANES);
  size_t deep = lk_ceil_div(from.depth, whole_depth);
  const bool is_narrow = kind != ROWS && lk_panel_vectors(is_bf16) == 1;
  from.start.is_bf16 = is_bf16;
  for (size_t outer = 0; outer < (is_along ? down : deep); outer++) {
    for (size_t inner = 0; inner < (is_along ? deep : down); inner++) {
      size_t y = is_along ? outer : inner;
      size_t z = is_along ? inner : outer;
      int64_t place =
          (int64_t)(y * LK_LANES) * from.stride + (int64_t)(z * whole_depth) * from.depth_stride;
      square own = {lk_skip(from.start, place),
                    LK_MIN(from.count - y * LK_LANES, LK_LANES),
                    LK_MIN(from.depth - z * whole_depth, whole_depth),
                    is_along ? from.stride : from.depth_stride,
                    to + y * LK_LANES * pitch + z,
                    pitch};
      if (is_narrow) {
        own.to = to + y * pitch + z * LK_LANES;
        own.pitch = 1;
      } else if (kind != ROWS) {
        own.to = to + y / LK_PANEL_VECTORS * pitch + z * LK_PANEL + y % LK_PANEL_VECTORS;
        own.pitch = LK_PANEL_VECTORS;
      }
      if (own.lines == LK_LANES && own.depth == whole_depth) {
        copy_square((square){own.corner, LK_LANES, whole_depth, own.stride, own.to, own.pitch},
                    is_along, kind);
      } else {
        copy_square(own, is_along, kind);
      }
    }
  }
}

LK_INLINE void pack_any(const lk_lines *from, lk_real *to, size_t pitch, destination kind) {
  bool is_along = from->depth_stride == 1;
#ifdef __AVX512BF16__
  if (from->start.is_bf16) {
    if (is_along) pack(*from, to, pitch, kind, true, true);
    if (!is_along) pack(*from, to, pitch, kind, false, true);
    return;
  }
#endif
  if (is_along) pack(*from, to, pitch, kind, true, false);
  if (!is_along) pack(*from, to, pitch, kind, false, false);
}

void lk_pack_rows(const lk_lines *from, lk_real *to, size_t pitch) {
  pack_any(from, to, pitch, ROWS);
}

void lk_pack_panels(const lk_lines *from, lk_real *to, size_t pitch) {
  pack_any(from, to, pitch, PANELS);
}

static void store_panels(const lk_lines *from, lk_real *to, size_t pitch) {
  pack_any(from, to, pitch, STORED_PANELS);
#ifdef __AVX512F__
  _mm_sfence(); /* Nothing else orders streaming stores. */
#endif
}

void lk_pack_bands(const lk_bands *bands) {
  lk_floats start = {(char *)bands->elements, bands->matrix.dtype == LK_BF16};
  const int64_t *dims = bands->matrix.shape.dims;
  size_t rows = lk_range_size(bands->rows);
  size_t vectors = lk_panel_vectors(start.is_bf16);
  size_t pitches[2];
  for (int i = 0; i < 2; i++)
    pitches[i] = lk_round_up(lk_words_in((size_t)dims[i], start.is_bf16), LK_LANES) * vectors;
  if (bands->panels[0]) {
    size_t first = lk_words_in(bands->rows.begin, start.is_bf16) * vectors;
    store_panels(&(lk_lines){start, (size_t)dims[1], rows, 1, dims[1]},
                 (lk_real *)bands->panels[0] + first, pitches[0]);
  }
  if (bands->panels[1]) {
    size_t first = bands->rows.begin / (vectors * LK_LANES) * pitches[1];
    store_panels(&(lk_lines){start, rows, (size_t)dims[1], dims[1], 1},
                 (lk_real *)bands->panels[1] + first, pitches[1]);
  }
}
