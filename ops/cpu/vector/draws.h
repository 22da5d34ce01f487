/* Dropout's draws, a vector at a time. */
#ifndef LK_OPS_CPU_VECTOR_DRAWS_H
#define LK_OPS_CPU_VECTOR_DRAWS_H

#include "ops/cpu/vector/vector.h"
#include "runtime/random.h"

/* The draws of `key` at the indices `first` + `offsets`. */
LK_INLINE lk_bits lk_draws_at(uint64_t key, uint64_t first, lk_bits offsets) {
  lk_bits low = offsets + (uint32_t)first;
  lk_bits high = (uint32_t)(first >> 32) - (lk_bits)(low < offsets); /* True is -1: a carry. */
  lk_bits draws;
  LK_RANDOM32(draws, key, low, high);
  return draws;
}

#endif
