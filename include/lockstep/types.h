/* Element types and shapes. */
#ifndef LOCKSTEP_TYPES_H
#define LOCKSTEP_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef enum lk_dtype {
  LK_NO_DTYPE = 0,
  LK_F32,
  LK_F64,
  LK_F16,
  LK_BF16,
  LK_I8,
  LK_U8,
  LK_I16,
  LK_U16,
  LK_I32,
  LK_U32,
  LK_I64,
  LK_U64,
  LK_BOOL
} lk_dtype;

enum {
  LK_MAX_RANK = 8,
  LK_UNKNOWN = -1, /* A dim that is decided by the data, such as the batch. */
  LK_SAME_DIM = -2 /* In lk_reshape(): the input's dim on the same axis. */
};

typedef struct lk_shape {
  int rank;
  int64_t dims[LK_MAX_RANK];
} lk_shape;

/* LK_SHAPE(LK_UNKNOWN, 3, 32, 32). */
#ifdef __cplusplus
extern "C++" template <typename... Dims> constexpr lk_shape lk_shape_from(Dims... dims) {
  return lk_shape{static_cast<int>(sizeof...(dims)), {static_cast<int64_t>(dims)...}};
}
#define LK_SHAPE(...) lk_shape_from(__VA_ARGS__)
#else
#define LK_SHAPE(...)                                                                              \
  ((lk_shape){(int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), {__VA_ARGS__}})
#endif

/* A row-major array that something else owns. */
typedef struct lk_array_view {
  lk_dtype dtype;
  lk_shape shape;
  const void *elements;
} lk_array_view;

#endif
