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
  lk_real first = lk_load(from, 0, count);
  if (!from.is_bf16) return first;
  lk_real second = has_second ? lk_load(lk_skip(from, stride), 0, count) : lk_splat(0);
  return (lk_real)((lk_bits)first >> 16 | (lk_bits)second);
}

/* LK_LANES lines by as many words, of which `lines` by `depth` elements exist. */
typedef struct square {
  lk_floats corner;
  size_t lines, depth;
  int64_t stride; /* The one that is not 1. */
  lk_real *to;
  size_t pitch;
} square;

LK_INLINE void copy_square(square own, bool is_along, bool transposes) {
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
  if (transposes) lk_transpose_square(vectors);
  LK_UNROLLED
  for (size_t i = 0; i < LK_LANES; i++)
    own.to[i * own.pitch] = vectors[i];
}

/* Takes the squares in the order in which they lie in memory. */
LK_INLINE void pack(lk_lines from, lk_real *to, size_t pitch, bool as_panels, bool is_along,
                    bool is_bf16) {
  const size_t whole_depth = (size_t)LK_LANES * (is_bf16 ? 2 : 1);
  size_t down = lk_ceil_div(from.count, LK_LANES);
  size_t deep = lk_ceil_div(from.depth, whole_depth);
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
      if (as_panels) {
        own.to = to + y / LK_PANEL_VECTORS * pitch + z * LK_PANEL + y % LK_PANEL_VECTORS;
        own.pitch = LK_PANEL_VECTORS;
      }
      if (own.lines == LK_LANES && own.depth == whole_depth) {
        copy_square((square){own.corner, LK_LANES, whole_depth, own.stride, own.to, own.pitch},
                    is_along, is_along == as_panels);
      } else {
        copy_square(own, is_along, is_along == as_panels);
      }
    }
  }
}

LK_INLINE void pack_any(const lk_lines *from, lk_real *to, size_t pitch, bool as_panels) {
  bool is_along = from->depth_stride == 1;
#ifdef __AVX512BF16__
  if (from->start.is_bf16) {
    if (is_along) pack(*from, to, pitch, as_panels, true, true);
    if (!is_along) pack(*from, to, pitch, as_panels, false, true);
    return;
  }
#endif
  if (is_along) pack(*from, to, pitch, as_panels, true, false);
  if (!is_along) pack(*from, to, pitch, as_panels, false, false);
}

void lk_pack_rows(const lk_lines *from, lk_real *to, size_t pitch) {
  pack_any(from, to, pitch, false);
}

void lk_pack_panels(const lk_lines *from, lk_real *to, size_t pitch) {
  pack_any(from, to, pitch, true);
}
