/* top_k's order of floats, as that of unsigned keys. */
#ifndef LK_OPS_SHARED_RANKING_H
#define LK_OPS_SHARED_RANKING_H

#include <stdint.h>

/* `bits` are those of a float. NaN of either sign is largest, -0 equals 0, and of equals the lower
 * index is larger. No key is 0. */
static inline uint64_t lk_rank_key(uint32_t bits, uint32_t index) {
  const uint32_t sign = 0x80000000U;
  uint32_t size = bits & ~sign;
  uint32_t rank = bits & sign ? sign - size : sign + size;
  if (size > 0x7F800000U) rank = ~0U;
  return (uint64_t)rank << 32 | ~index;
}

static inline int64_t lk_rank_index(uint64_t key) {
  return ~(uint32_t)key;
}

#endif
