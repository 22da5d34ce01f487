/* Prints what one x86 core's vector units, or its tiles, can multiply and add per second, in
 * GFLOP/s, from registers alone. */
#include <immintrin.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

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

/* Linux refuses on a processor that has none. */
static bool gets_tiles(void) {
  enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
  return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
}

/* The tries are many and short, since a neighbour on the same core slows the tiles for seconds. */
__attribute__((target("amx-tile,amx-bf16"))) static double tiles_bf16(void) {
  enum { FLOPS = 4 * 2 * 16 * 16 * 32, TILE_TURNS = 1 << 16, TILE_TRIES = 1000 };
  static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } layout = {.palette = 1,
              .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
              .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
  _tile_loadconfig(&layout);
  double best = 0;
  for (int try = 0; try < TILE_TRIES; try++) {
    clock_t began = clock();
    for (int turn = 0; turn < TILE_TURNS; turn++) {
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    double rate = 1e-9 * TILE_TURNS * FLOPS * CLOCKS_PER_SEC / (double)(clock() - began);
    best = rate > best ? rate : best;
  }
  return best;
}

int main(void) {
  double fp32 = __builtin_cpu_supports("avx512f") ? wide_fp32() : narrow_fp32();
  double bf16 = __builtin_cpu_supports("avx512bf16") ? wide_bf16() : 0;
  if (gets_tiles()) bf16 = tiles_bf16();
  printf("{\"fp32\": %.1f, \"bf16\": %.1f}\n", fp32, bf16 > fp32 ? bf16 : fp32);
  return 0;
}
