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

#endif
