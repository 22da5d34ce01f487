/* Element types, and access to elements of any type. No pointer here needs to be aligned. */
#ifndef LK_RUNTIME_DTYPE_H
#define LK_RUNTIME_DTYPE_H

#include "runtime/base.h"

enum { LK_DTYPE_COUNT = LK_BOOL + 1 };

size_t lk_dtype_size(lk_dtype dtype);
const char *lk_dtype_name(lk_dtype dtype);

static inline bool lk_is_half(lk_dtype dtype) {
  return dtype == LK_F16 || dtype == LK_BF16;
}

static inline bool lk_is_float(lk_dtype dtype) {
  return dtype == LK_F32 || dtype == LK_F64 || lk_is_half(dtype);
}

/* Floats round to nearest even. A float becomes an integer by truncating, saturated to int64
 * with NaN as 0, and integers wrap. As an int64_t, a uint64 keeps its bits. */
double lk_load_real(const void *elements, lk_dtype dtype, size_t index);
int64_t lk_load_integer(const void *elements, lk_dtype dtype, size_t index);
void lk_store_real(void *elements, lk_dtype dtype, size_t index, double value);
void lk_store_integer(void *elements, lk_dtype dtype, size_t index, int64_t value);

/* Integers never pass through floats on their way to another integer type. */
void lk_convert(void *to, lk_dtype to_dtype, const void *from, lk_dtype from_dtype, size_t count);

#endif
