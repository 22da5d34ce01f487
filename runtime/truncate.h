/* This file is both C and CUDA C. */
#ifndef LK_RUNTIME_TRUNCATE_H
#define LK_RUNTIME_TRUNCATE_H

#include <math.h>
#include <stdint.h>

/* Towards zero, saturating, with NaN as 0. */
static inline int64_t lk_truncate(double value) {
  if (isnan(value)) return 0;
  if (value >= 0x1p63) return INT64_MAX;
  return value <= -0x1p63 ? INT64_MIN : (int64_t)value;
}

/* The same up to 2^64. Negative values wrap. */
static inline uint64_t lk_truncate_unsigned(double value) {
  if (value >= 0x1p64) return ~(uint64_t)0;
  return value >= 0x1p63 ? (uint64_t)value : (uint64_t)lk_truncate(value);
}

#endif
