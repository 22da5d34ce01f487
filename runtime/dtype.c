#include "runtime/dtype.h"

#include "runtime/truncate.h"

#include <math.h>
#include <string.h>

static const struct {
  const char *name;
  size_t size;
} dtypes[LK_DTYPE_COUNT] = {
    [LK_NO_DTYPE] = {"unknown", 1}, [LK_F32] = {"float32", 4},   [LK_F64] = {"float64", 8},
    [LK_F16] = {"float16", 2},      [LK_BF16] = {"bfloat16", 2}, [LK_I8] = {"int8", 1},
    [LK_U8] = {"uint8", 1},         [LK_I16] = {"int16", 2},     [LK_U16] = {"uint16", 2},
    [LK_I32] = {"int32", 4},        [LK_U32] = {"uint32", 4},    [LK_I64] = {"int64", 8},
    [LK_U64] = {"uint64", 8},       [LK_BOOL] = {"bool", 1},
};

typedef union element {
  float f32;
  double f64;
  int8_t i8;
  uint8_t u8;
  int16_t i16;
  uint16_t u16;
  int32_t i32;
  uint32_t u32;
  int64_t i64;
  uint64_t u64;
} element;

size_t lk_dtype_size(lk_dtype dtype) {
  return dtypes[dtype].size;
}

const char *lk_dtype_name(lk_dtype dtype) {
  return dtypes[dtype].name;
}

/* A constant size in each branch lets the compiler use one move in place of a call. */
static inline void move_element(void *to, const void *from, size_t size) {
  if (size == 4) {
    memcpy(to, from, 4);
  } else if (size == 8) {
    memcpy(to, from, 8);
  } else if (size == 2) {
    memcpy(to, from, 2);
  } else {
    memcpy(to, from, 1);
  }
}

static inline element load(const void *elements, lk_dtype dtype, size_t index) {
  element value = {.i64 = 0};
  move_element(&value, (const char *)elements + index * dtypes[dtype].size, dtypes[dtype].size);
  return value;
}

static inline void store(void *elements, lk_dtype dtype, size_t index, element value) {
  move_element((char *)elements + index * dtypes[dtype].size, &value, dtypes[dtype].size);
}

static inline uint16_t to_bf16(float value) {
  uint32_t bits = (element){.f32 = value}.u32;
  uint32_t rounded = (bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16;
  return (uint16_t)(isnan(value) ? 0x7FC0U : rounded);
}

static double from_f16(uint16_t bits) {
  int exponent = (bits >> 10) & 0x1F;
  int fraction = bits & 0x3FF;
  double size = ldexp(exponent ? fraction + 0x400 : fraction, LK_MAX(exponent, 1) - 25);
  if (exponent == 0x1F) size = fraction ? NAN : INFINITY;
  return bits & 0x8000 ? -size : size;
}

static uint16_t to_f16(double value) {
  unsigned sign = signbit(value) ? 0x8000U : 0U;
  double size = fabs(value);
  if (isnan(value)) return 0x7E00;
  if (size >= 65520.0) return (uint16_t)(sign | 0x7C00U);
  int exponent = size < 0x1p-14 ? -14 : ilogb(size);
  /* The leading 1 of the fraction carries into the exponent field. */
  int fraction = (int)nearbyint(ldexp(size, 10 - exponent));
  return (uint16_t)(sign | (unsigned)(((exponent + 14) << 10) + fraction));
}

static inline double as_real(element value, lk_dtype dtype) {
  switch (dtype) {
  case LK_F32:
    return value.f32;
  case LK_F16:
    return from_f16(value.u16);
  case LK_BF16:
    return (element){.u32 = (uint32_t)value.u16 << 16}.f32;
  case LK_U64:
    return (double)value.u64;
  default:
    return value.f64;
  }
}

static inline int64_t as_integer(element value, lk_dtype dtype) {
  switch (dtype) {
  case LK_I8:
    return value.i8;
  case LK_I16:
    return value.i16;
  case LK_I32:
    return value.i32;
  case LK_BOOL:
    return value.u8 != 0;
  default:
    return value.i64; /* Unsigned types were loaded into zeros. */
  }
}

double lk_load_real(const void *elements, lk_dtype dtype, size_t index) {
  element value = load(elements, dtype, index);
  return lk_is_float(dtype) || dtype == LK_U64 ? as_real(value, dtype)
                                               : (double)as_integer(value, dtype);
}

int64_t lk_load_integer(const void *elements, lk_dtype dtype, size_t index) {
  element value = load(elements, dtype, index);
  return lk_is_float(dtype) ? lk_truncate(as_real(value, dtype)) : as_integer(value, dtype);
}

static inline element from_real(double value, lk_dtype dtype) {
  switch (dtype) {
  case LK_F32:
    return (element){.f32 = (float)value};
  case LK_F64:
    return (element){.f64 = value};
  case LK_F16:
    return (element){.u16 = to_f16(value)};
  case LK_BF16:
    return (element){.u16 = to_bf16((float)value)};
  case LK_BOOL:
    return (element){.u8 = value != 0};
  case LK_U64:
    return (element){.u64 = lk_truncate_unsigned(value)};
  default:
    return (element){.i64 = lk_truncate(value)};
  }
}

void lk_store_real(void *elements, lk_dtype dtype, size_t index, double value) {
  store(elements, dtype, index, from_real(value, dtype));
}

static inline element from_integer(int64_t value, lk_dtype dtype) {
  bool is_integer = !lk_is_float(dtype) && dtype != LK_BOOL;
  return is_integer ? (element){.i64 = value} : from_real((double)value, dtype);
}

void lk_store_integer(void *elements, lk_dtype dtype, size_t index, int64_t value) {
  store(elements, dtype, index, from_integer(value, dtype));
}

/* With constant dtypes this compiles to a vector loop. */
static inline __attribute__((always_inline)) void
convert_reals(void *to, lk_dtype to_dtype, const void *from, lk_dtype from_dtype, size_t count) {
  for (size_t i = 0; i < count; i++)
    store(to, to_dtype, i, from_real(as_real(load(from, from_dtype, i), from_dtype), to_dtype));
}

static inline __attribute__((always_inline)) void
convert_integers(void *to, lk_dtype to_dtype, const void *from, lk_dtype from_dtype, size_t count) {
  for (size_t i = 0; i < count; i++)
    store(to, to_dtype, i,
          from_integer(as_integer(load(from, from_dtype, i), from_dtype), to_dtype));
}

/* Masks, positions and token ids take these ways, so each has a loop of its own. */
static void convert_from_integers(void *to, lk_dtype to_dtype, const void *from,
                                  lk_dtype from_dtype, size_t count) {
  if (from_dtype == LK_I64 && to_dtype == LK_F32) {
    convert_integers(to, LK_F32, from, LK_I64, count);
  } else if (from_dtype == LK_I64 && to_dtype == LK_BOOL) {
    convert_integers(to, LK_BOOL, from, LK_I64, count);
  } else if (from_dtype == LK_I64 && to_dtype == LK_I32) {
    convert_integers(to, LK_I32, from, LK_I64, count);
  } else if (from_dtype == LK_BOOL && to_dtype == LK_I64) {
    convert_integers(to, LK_I64, from, LK_BOOL, count);
  } else if (from_dtype == LK_I32 && to_dtype == LK_I64) {
    convert_integers(to, LK_I64, from, LK_I32, count);
  } else {
    convert_integers(to, to_dtype, from, from_dtype, count);
  }
}

void lk_convert(void *to, lk_dtype to_dtype, const void *from, lk_dtype from_dtype, size_t count) {
  if (count == 0) return;
  if (to_dtype == from_dtype) {
    memcpy(to, from, count * dtypes[to_dtype].size);
  } else if (to_dtype == LK_F32 && from_dtype == LK_U8) {
    for (size_t i = 0; i < count; i++)
      store(to, LK_F32, i, (element){.f32 = ((const uint8_t *)from)[i]});
  } else if (to_dtype == LK_F32 && from_dtype == LK_F64) {
    convert_reals(to, LK_F32, from, LK_F64, count);
  } else if (to_dtype == LK_BF16 && from_dtype == LK_F32) {
    convert_reals(to, LK_BF16, from, LK_F32, count);
  } else if (to_dtype == LK_F32 && from_dtype == LK_BF16) {
    convert_reals(to, LK_F32, from, LK_BF16, count);
  } else if (to_dtype == LK_I64 && from_dtype == LK_F32) {
    convert_reals(to, LK_I64, from, LK_F32, count);
  } else if (lk_is_float(from_dtype) || (from_dtype == LK_U64 && lk_is_float(to_dtype))) {
    convert_reals(to, to_dtype, from, from_dtype, count);
  } else {
    convert_from_integers(to, to_dtype, from, from_dtype, count);
  }
}
