/* Turns LK_LANES vectors in the registers. */
#ifndef LK_OPS_CPU_VECTOR_TRANSPOSE_H
#define LK_OPS_CPU_VECTOR_TRANSPOSE_H

#include "ops/cpu/vector/vector.h"

/* The lanes of `a` and `b` in turns: first those of their lower halves, then the rest. AVX2 does
 * so within each half of a vector, since crossing over is slow. */
LK_INLINE void lk_zip(lk_real a, lk_real b, lk_real *out) {
#if defined(__AVX512F__)
  lk_bits lanes = lk_lane_numbers();
  lk_bits from = (lanes >> 1) + ((lanes & 1) << 4);
  out[0] = _mm512_permutex2var_ps(a, (__m512i)from, b);
  out[1] = _mm512_permutex2var_ps(a, (__m512i)(from + LK_LANES / 2), b);
#elif defined(__AVX2__)
  out[0] = _mm256_unpacklo_ps(a, b);
  out[1] = _mm256_unpackhi_ps(a, b);
#else
  out[0] = (lk_real){a[0], b[0], a[1], b[1]};
  out[1] = (lk_real){a[2], b[2], a[3], b[3]};
#endif
}

/* Turns the squares of `side` lanes that lie side by side in as many vectors. */
LK_INLINE void lk_zip_squares(lk_real *square, size_t side) {
  LK_UNROLLED
  for (size_t round = 1; round < side; round *= 2) {
    lk_real zipped[LK_LANES];
    LK_UNROLLED
    for (size_t i = 0; i < side / 2; i++)
      lk_zip(square[i], square[i + side / 2], &zipped[2 * i]);
    LK_UNROLLED
    for (size_t i = 0; i < side; i++)
      square[i] = zipped[i];
  }
}

LK_INLINE void lk_transpose_square(lk_real *square) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  enum { HALF = LK_LANES / 2 };
  LK_UNROLLED
  for (size_t i = 0; i < HALF; i++) {
    lk_real upper = square[i];
    square[i] = _mm256_permute2f128_ps(upper, square[HALF + i], 0x20);
    square[HALF + i] = _mm256_permute2f128_ps(upper, square[HALF + i], 0x31);
  }
  lk_zip_squares(square, HALF);
  lk_zip_squares(square + HALF, HALF);
#else
  lk_zip_squares(square, LK_LANES);
#endif
}

#endif
