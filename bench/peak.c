/* Prints what one x86 core's vector units can multiply and add per second, in GFLOP/s, from
 * registers alone. It knows nothing of AMX. */
#include <immintrin.h>
#include <stdio.h>
#include <time.h>

enum { SUMS = 12, TURNS = 1 << 22, TRIES = 20 };

/* The empty asm keeps the compiler from merging the sums, or dropping them. */
#define RATE(name, features, type, flops, step)                                                    \
  __attribute__((target(features))) static double name(void) {                                     \
    double best = 0;                                                                               \
    for (int try = 0; try < TRIES; try++) {                                                        \
      type sums[SUMS] = {0};                                                                       \
      type a = {1};                                                                                \
      __asm__ volatile("" : "+v"(a));                                                              \
      clock_t began = clock();                                                                     \
      for (int turn = 0; turn < TURNS; turn++) {                                                   \
        _Pragma("GCC unroll 12") for (int i = 0; i < SUMS; i++) {                                  \
          type sum = sums[i];                                                                      \
          sum = step;                                                                              \
          __asm__ volatile("" : "+v"(sum));                                                        \
          sums[i] = sum;                                                                           \
        }                                                                                          \
      }                                                                                            \
      double rate = 1e-9 * TURNS * SUMS * (flops) * CLOCKS_PER_SEC / (double)(clock() - began);    \
      best = rate > best ? rate : best;                                                            \
    }                                                                                              \
    return best;                                                                                   \
  }

RATE(narrow_fp32, "avx2,fma", __m256, 16, _mm256_fmadd_ps(a, a, sum))
RATE(wide_fp32, "avx512f", __m512, 32, _mm512_fmadd_ps(a, a, sum))
RATE(wide_bf16, "avx512bf16", __m512, 64, _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)a))

int main(void) {
  double fp32 = __builtin_cpu_supports("avx512f") ? wide_fp32() : narrow_fp32();
  double bf16 = __builtin_cpu_supports("avx512bf16") ? wide_bf16() : 0;
  printf("{\"fp32\": %.1f, \"bf16\": %.1f}\n", fp32, bf16 > fp32 ? bf16 : fp32);
  return 0;
}
