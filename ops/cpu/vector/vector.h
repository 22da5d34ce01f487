/* Vectors of floats, as wide as the instruction set that this folder is being compiled for.
 * LK_BUILD names that set, and keeps the builds' symbols apart. */
#ifndef LK_OPS_CPU_VECTOR_VECTOR_H
#define LK_OPS_CPU_VECTOR_VECTOR_H

#include "ops/cpu/cpu.h"

#include <float.h>
#include <math.h>
#include <sleef.h>
#include <string.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define LK_GLUE(a, b) a##_##b
#define LK_JOIN(a, b) LK_GLUE(a, b)
#define LK_OF_BUILD(name) LK_JOIN(name, LK_BUILD)

/* LK_UNROLLED is for a short loop whose array must stay in registers. With a sanitizer's checks in
 * every copy, these two would take minutes to compile. */
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
#define LK_INLINE static inline
#define LK_UNROLLED
#else
#define LK_INLINE static inline __attribute__((always_inline))
#define LK_UNROLLED _Pragma("GCC unroll 16")
#endif

#if defined(__AVX512F__)
enum { LK_LANES = 16 };
#define LK_SLEEF(name, error) Sleef_##name##f16_##error
#define LK_SLEEF_EXACT(name) Sleef_##name##f16
#elif defined(__AVX2__)
enum { LK_LANES = 8 };
#define LK_SLEEF(name, error) Sleef_##name##f8_##error
#define LK_SLEEF_EXACT(name) Sleef_##name##f8
#else
enum { LK_LANES = 4 };
#define LK_SLEEF(name, error) Sleef_##name##f4_##error
#define LK_SLEEF_EXACT(name) Sleef_##name##f4
#endif

typedef float lk_real __attribute__((vector_size(4 * LK_LANES)));
typedef int32_t lk_mask __attribute__((vector_size(4 * LK_LANES)));
typedef uint32_t lk_bits __attribute__((vector_size(4 * LK_LANES)));
typedef uint16_t lk_halves __attribute__((vector_size(2 * LK_LANES)));

LK_INLINE lk_real lk_splat(float value) {
  return value - (lk_real){0};
}

LK_INLINE lk_real lk_pick(lk_mask test, lk_real yes, lk_real no) {
  return (lk_real)((test & (lk_mask)yes) | (~test & (lk_mask)no));
}

LK_INLINE lk_mask lk_is_nan(lk_real values) {
  return ((lk_mask)values & 0x7FFFFFFF) > 0x7F800000;
}

#define LK_REAL(x) lk_splat((float)(x))
#define LK_PICK(test, yes, no) lk_pick(test, yes, no)

LK_INLINE lk_bits lk_lane_numbers(void) {
  static const uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  lk_bits lanes;
  memcpy(&lanes, numbers, sizeof lanes);
  return lanes;
}

LK_INLINE lk_mask lk_lanes_before(size_t count) {
  return (lk_mask)lk_lane_numbers() < (int32_t)count;
}

/* Keeps the first `count` lanes, and sets the rest to `filler`. */
LK_INLINE lk_real lk_first_lanes(lk_real values, size_t count, float filler) {
  if (count == LK_LANES) return values;
  return lk_pick(lk_lanes_before(count), values, lk_splat(filler));
}

/* ---- Memory. `count` lanes are touched; the others load as 0. ---- */

/* Floats in memory, stored as fp32 or as bf16. */
typedef struct lk_floats {
  char *data;
  bool is_bf16;
} lk_floats;

LK_INLINE lk_floats lk_fp32(const float *data) {
  return (lk_floats){(char *)data, false};
}

LK_INLINE lk_floats lk_operand(const lk_cpu_call *call, int operand) {
  return (lk_floats){call->operands[operand], call->kernel->is_bf16[operand]};
}

LK_INLINE lk_floats lk_skip(lk_floats floats, int64_t count) {
  floats.data += count * (floats.is_bf16 ? 2 : 4);
  return floats;
}

LK_INLINE lk_real lk_load(lk_floats from, size_t index, size_t count) {
  if (from.is_bf16) {
    lk_halves halves = {0};
#ifdef __AVX512F__
    const char *address = from.data + 2 * index;
    if (count == LK_LANES) memcpy(&halves, address, sizeof halves);
    if (count != LK_LANES)
      halves = (lk_halves)_mm256_maskz_loadu_epi16((__mmask16)(LK_BIT(count) - 1), address);
    return (lk_real)((lk_bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#else
    memcpy(&halves, from.data + 2 * index, 2 * count);
    return (lk_real)(__builtin_convertvector(halves, lk_bits) << 16);
#endif
  }
#ifdef __AVX512F__
  if (count != LK_LANES)
    return _mm512_maskz_loadu_ps((__mmask16)(LK_BIT(count) - 1), from.data + 4 * index);
#elif defined(__AVX2__)
  if (count != LK_LANES)
    return _mm256_maskload_ps((const float *)from.data + index, (__m256i)lk_lanes_before(count));
#endif
  lk_real values = {0};
  memcpy(&values, from.data + 4 * index, 4 * count);
  return values;
}

/* The element need not exist, so its address is no pointer until the last moment. */
LK_INLINE void lk_fetch_early(lk_floats floats, size_t index) {
  uintptr_t address = (uintptr_t)floats.data + index * (floats.is_bf16 ? 2 : 4);
  __builtin_prefetch((const void *)address, 0, 2); // NOLINT(performance-no-int-to-ptr)
}

LK_INLINE lk_halves lk_round_to_bf16(lk_real values) {
#ifdef __AVX512BF16__
  return (lk_halves)_mm512_cvtneps_pbh(values);
#else
  lk_bits bits = (lk_bits)values;
  lk_bits rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
  return __builtin_convertvector(
      (lk_bits)lk_pick(lk_is_nan(values), lk_splat(NAN), (lk_real)rounded) >> 16, lk_halves);
#endif
}

LK_INLINE void lk_store(lk_floats to, size_t index, size_t count, lk_real values) {
#ifdef __AVX512F__
  if (count != LK_LANES) {
    __mmask16 lanes = (__mmask16)(LK_BIT(count) - 1);
    if (to.is_bf16)
      _mm256_mask_storeu_epi16(to.data + 2 * index, lanes, (__m256i)lk_round_to_bf16(values));
    if (!to.is_bf16) _mm512_mask_storeu_ps(to.data + 4 * index, lanes, values);
    return;
  }
#elif defined(__AVX2__)
  if (count != LK_LANES && !to.is_bf16) {
    _mm256_maskstore_ps((float *)to.data + index, (__m256i)lk_lanes_before(count), values);
    return;
  }
#endif
  if (to.is_bf16) {
    lk_halves halves = lk_round_to_bf16(values);
    memcpy(to.data + 2 * index, &halves, 2 * count);
  } else {
    memcpy(to.data + 4 * index, &values, 4 * count);
  }
}

LK_INLINE void lk_accumulate(lk_floats to, size_t index, size_t count, lk_real values) {
  lk_store(to, index, count, lk_load(to, index, count) + values);
}

LK_INLINE float lk_load_one(lk_floats from, int64_t index) {
  uint32_t bits = 0;
  if (from.is_bf16) {
    uint16_t half = 0;
    memcpy(&half, from.data + 2 * index, sizeof half);
    bits = (uint32_t)half << 16;
  } else {
    memcpy(&bits, from.data + 4 * index, sizeof bits);
  }
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* Runs the statements for `length` elements, a vector at a time: `n` lanes from element `i`. They
 * are compiled twice, so that `n` is a constant in the main loop. */
#define LK_EACH_VECTOR(length, ...)                                                                \
  do {                                                                                             \
    const size_t lk_length = (length);                                                             \
    size_t i = 0;                                                                                  \
    for (; i + LK_LANES <= lk_length; i += LK_LANES) {                                             \
      const size_t n = LK_LANES;                                                                   \
      __VA_ARGS__;                                                                                 \
    }                                                                                              \
    if (i < lk_length) {                                                                           \
      const size_t n = lk_length % LK_LANES;                                                       \
      __VA_ARGS__;                                                                                 \
    }                                                                                              \
  } while (0)

/* ---- Arithmetic ---- */

/* Gives b if either is NaN. */
LK_INLINE lk_real lk_larger(lk_real a, lk_real b) {
#ifdef __AVX512F__
  return _mm512_max_ps(a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#else
  return lk_pick(a > b, a, b);
#endif
}

LK_INLINE bool lk_any_lane(lk_mask test) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)test, (__m512i)test) != 0;
#elif defined(__AVX2__)
  return _mm256_movemask_ps((lk_real)test) != 0;
#else
  return (test[0] | test[1] | test[2] | test[3]) != 0;
#endif
}

LK_INLINE float lk_lane_sum(lk_real values) {
#ifdef __AVX512F__
  return _mm512_reduce_add_ps(values);
#elif defined(__AVX2__)
  __m128 four = _mm256_castps256_ps128(values) + _mm256_extractf128_ps(values, 1);
  return (four[0] + four[2]) + (four[1] + four[3]);
#else
  float sum = 0;
  for (int lane = 0; lane < LK_LANES; lane++)
    sum += values[lane];
  return sum;
#endif
}

LK_INLINE float lk_lane_product(lk_real values) {
#ifdef __AVX512F__
  return _mm512_reduce_mul_ps(values);
#else
  float product = 1;
  for (int lane = 0; lane < LK_LANES; lane++)
    product *= values[lane];
  return product;
#endif
}

LK_INLINE float lk_lane_max(lk_real values) {
#ifdef __AVX512F__
  return _mm512_reduce_max_ps(values);
#else
  float largest = values[0];
  for (int lane = 1; lane < LK_LANES; lane++)
    largest = LK_MAX(largest, values[lane]);
  return largest;
#endif
}

LK_INLINE lk_real lk_real_abs(lk_real x) {
  return (lk_real)((lk_bits)x & 0x7FFFFFFFU);
}

LK_INLINE lk_real lk_real_sqrt(lk_real x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#else
  for (int lane = 0; lane < LK_LANES; lane++)
    x[lane] = sqrtf(x[lane]);
  return x;
#endif
}

/* Softmax and GELU spend their time here, so it is inline where the others call SLEEF. With
 * x = k ln 2 + r it is 2^k times a series in r, within 3 ulp. Results below 1e-37 are 0, which
 * keeps slow denormals out of the products that follow. */
LK_INLINE lk_real lk_real_exp(lk_real x) {
  const float rounder = 0x1.8p23F;
  lk_real bounded = lk_pick(x > 89.0F, lk_splat(89.0F), x);
  lk_real shifted = bounded * (float)M_LOG2E + rounder;
  lk_real k = shifted - rounder;
  lk_real r = bounded - k * 0.693359375F + k * 2.12194440e-4F;
  lk_real series = r * (1.0F / 720) + 1.0F / 120;
  series = ((((series * r + 1.0F / 24) * r + 1.0F / 6) * r + 0.5F) * r + 1.0F) * r + 1.0F;
#ifdef __AVX512F__
  lk_real result = _mm512_scalef_ps(series, k);
#else
  lk_real half_power = (lk_real)(((lk_bits)shifted + 126U) << 23); /* 2^128 is out of range. */
  lk_real result = series * half_power * 2.0F;
#endif
  return lk_pick(x < -85.0F, lk_splat(0), result);
}

/* Near 0, where the difference would cancel, it is the series. */
LK_INLINE lk_real lk_real_expm1(lk_real x) {
  lk_real series = (x * (1.0F / 5040) + 1.0F / 720) * x + 1.0F / 120;
  series = ((((series * x + 1.0F / 24) * x + 1.0F / 6) * x + 0.5F) * x + 1.0F) * x;
  return lk_pick(lk_real_abs(x) < 0.35F, series, lk_real_exp(x) - 1.0F);
}

/* An odd function that levels off at 1 by `limit`, as x P(x^2) / Q(x^2). Each has `terms`
 * coefficients, the lowest first. */
LK_INLINE lk_real lk_saturating_ratio(lk_real x, float limit, int terms, const float *p,
                                      const float *q) {
  lk_real square = x * x;
  lk_real above = lk_splat(p[terms - 1]);
  lk_real below = lk_splat(q[terms - 1]);
  LK_UNROLLED
  for (int i = terms - 2; i >= 0; i--) {
    above = above * square + p[i];
    below = below * square + q[i];
  }
  lk_real size = lk_real_abs(x);
  lk_real ratio = size * above / below;
  lk_real result = lk_pick((size > limit) | (ratio > 1.0F), lk_splat(1), ratio);
  return (lk_real)((lk_bits)result | ((lk_bits)x & 0x80000000U));
}

/* Both are minimax fits, within a relative 4e-7 as computed here. */
LK_INLINE lk_real lk_real_erf(lk_real x) {
  static const float p[] = {1.12837911F,   0.187900186F,    0.0524800234F,
                            0.0036740338F, 0.000285676564F, 2.10825465e-06F};
  static const float q[] = {
      1, 0.499855071F, 0.113129981F, 0.0147851007F, 0.0011455249F, 3.8731745e-05F};
  return lk_saturating_ratio(x, 3.85F, LK_COUNT(p), p, q);
}

LK_INLINE lk_real lk_real_tanh(lk_real x) {
  static const float p[] = {1, 0.134004667F, 0.0035187446F, 2.09938444e-05F, 1.3897651e-08F};
  static const float q[] = {1, 0.467337877F, 0.0259648953F, 0.0003323649F, 7.99653492e-07F};
  return lk_saturating_ratio(x, 8.7F, LK_COUNT(p), p, q);
}

/* u35 is within 3.5 ulp, about as our own functions are. */
#define lk_real_pow LK_SLEEF(pow, u10)
#define lk_real_sin LK_SLEEF(sin, u35)
#define lk_real_cos LK_SLEEF(cos, u35)
#define lk_real_asin LK_SLEEF(asin, u35)
#define lk_real_acos LK_SLEEF(acos, u35)
#define lk_real_atan LK_SLEEF(atan, u35)
#define lk_real_fmod LK_SLEEF_EXACT(fmod)
#define lk_real_copysign LK_SLEEF_EXACT(copysign)

#if defined(__AVX512F__)
#define lk_real_floor(x) _mm512_roundscale_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)
#define lk_real_round(x) _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#elif defined(__AVX2__)
#define lk_real_floor(x) _mm256_round_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)
#define lk_real_round(x) _mm256_round_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)
#else
#define lk_real_floor LK_SLEEF_EXACT(floor)
#define lk_real_round LK_SLEEF_EXACT(rint)
#endif

/* A positive normal number is 2^k (1 + f), with f near 0. This gives k. */
LK_INLINE lk_mask lk_nearest_power(lk_real x) {
  const uint32_t root_of_half = 0x3F3504F3U;
  return (lk_mask)((lk_bits)x - root_of_half) >> 23;
}

LK_INLINE lk_real lk_rest_of_power(lk_real x, lk_mask k) {
  return (lk_real)((lk_bits)x - ((lk_bits)k << 23)) - 1.0F;
}

/* The logarithm of x = 2^k (1 + f) is k ln 2 plus a series in f / (2 + f), within 3 ulp. */
LK_INLINE lk_real lk_log_of_parts(lk_real x, lk_mask k, lk_real f) {
  lk_real ratio = f / (f + 2.0F);
  lk_real square = ratio * ratio;
  lk_real tail = (((square * (2.0F / 9) + 2.0F / 7) * square + 0.4F) * square + 2.0F / 3) * square;
  lk_real result = __builtin_convertvector(k, lk_real) * (float)M_LN2 + (f - ratio * (f - tail));
  lk_real edge = lk_pick(x == 0.0F, lk_splat(-INFINITY), lk_pick(x > 0.0F, x, lk_splat(NAN)));
  return lk_pick((x > 0.0F) & (x < INFINITY), result, edge);
}

LK_INLINE lk_real lk_real_log(lk_real x) {
  lk_mask is_tiny = x < FLT_MIN;
  lk_real normal = lk_pick(is_tiny, x * 0x1p23F, x);
  lk_mask k = lk_nearest_power(normal);
  return lk_log_of_parts(x, k - (is_tiny & 23), lk_rest_of_power(normal, k));
}

LK_INLINE lk_real lk_real_log1p(lk_real x) {
  lk_real sum = x + 1.0F;
  lk_mask k = lk_nearest_power(sum);
  return lk_log_of_parts(sum, k, lk_pick(k == 0, x, lk_rest_of_power(sum, k)));
}

#include "ops/shared/formulas.h"

extern lk_cpu_entries LK_OF_BUILD(lk_attention_entries), LK_OF_BUILD(lk_batch_norm_entries),
    LK_OF_BUILD(lk_dropout_entries), LK_OF_BUILD(lk_gelu_entries), LK_OF_BUILD(lk_gemm_entries),
    LK_OF_BUILD(lk_layer_norm_entries), LK_OF_BUILD(lk_narrow_conv_entries),
    LK_OF_BUILD(lk_pointwise_entries), LK_OF_BUILD(lk_pool_entries),
    LK_OF_BUILD(lk_scatter_entries), LK_OF_BUILD(lk_sequence_entries),
    LK_OF_BUILD(lk_softmax_entries), LK_OF_BUILD(lk_sum_entries), LK_OF_BUILD(lk_top_k_entries),
    LK_OF_BUILD(lk_update_entries), LK_OF_BUILD(lk_winograd_filter_entries),
    LK_OF_BUILD(lk_winograd_image_entries), LK_OF_BUILD(lk_pad_entries),
    LK_OF_BUILD(lk_running_sum_entries), LK_OF_BUILD(lk_group_norm_entries),
    LK_OF_BUILD(lk_reduce_chain_entries), LK_OF_BUILD(lk_amx_filter_entries),
    LK_OF_BUILD(lk_amx_image_entries);

#endif
