/* Counter-based random numbers: each is a pure function of a key and an index, so there is no
 * state to save or to split between ranks. Stored runs depend on these exact bits. */
#ifndef LK_RUNTIME_RANDOM_H
#define LK_RUNTIME_RANDOM_H

#include <stdint.h>

/* Draws number `index` of the stream `key`, by SplitMix64's mixer. The result can key another. */
static inline uint64_t lk_random(uint64_t key, uint64_t index) {
  uint64_t bits = key + (index + 1) * 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return bits ^ (bits >> 31);
}

/* The streams that a run's seed is split into. */
enum { LK_STREAM_SHUFFLE, LK_STREAM_DROPOUT, LK_STREAM_AUGMENT };

/* In [0, 1). */
static inline double lk_random_unit(uint64_t key, uint64_t index) {
  return (double)(lk_random(key, index) >> 11) * 0x1p-53;
}

/* Masks need a draw per element, so theirs uses 32-bit multiplies alone, which vectorize. These
 * are macros so that they serve scalars and vectors of uint32_t alike. */
#define LK_MIX32(bits)                                                                             \
  do {                                                                                             \
    (bits) ^= (bits) >> 16;                                                                        \
    (bits) *= 0x85EBCA6BU;                                                                         \
    (bits) ^= (bits) >> 13;                                                                        \
    (bits) *= 0xC2B2AE35U;                                                                         \
    (bits) ^= (bits) >> 16;                                                                        \
  } while (0)

/* Sets `bits` to the draw of `key` at the index whose halves are `low` and `high`. */
#define LK_RANDOM32(bits, key, low, high)                                                          \
  do {                                                                                             \
    (bits) = (low) ^ (uint32_t)(key);                                                              \
    LK_MIX32(bits);                                                                                \
    (bits) += (high) * 0x9E3779B9U + (uint32_t)((key) >> 32);                                      \
    LK_MIX32(bits);                                                                                \
  } while (0)

#endif
