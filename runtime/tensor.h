/* Shapes, strided views of them, and tensors in host memory. */
#ifndef LK_RUNTIME_TENSOR_H
#define LK_RUNTIME_TENSOR_H

#include "runtime/dtype.h"

/* No tensor has more elements, so sizes in bytes cannot overflow. */
#define LK_MAX_ELEMENTS ((int64_t)1 << 48)

typedef struct lk_type {
  lk_dtype dtype;
  lk_shape shape;
} lk_type;

/* Refuses a bad rank, a negative dim other than LK_UNKNOWN, and too many elements. */
lk_status lk_shape_check(const lk_shape *shape);
bool lk_shape_is_known(const lk_shape *shape);
bool lk_shape_equal(const lk_shape *a, const lk_shape *b);

/* Whether two dims or shapes could turn out equal once they are known. */
static inline bool lk_dims_agree(int64_t a, int64_t b) {
  return a == b || a == LK_UNKNOWN || b == LK_UNKNOWN;
}
bool lk_shapes_agree(const lk_shape *a, const lk_shape *b);

/* The product of the known dims from `begin` up to `end`, and of all of them. */
size_t lk_span(const lk_shape *shape, int begin, int end);
size_t lk_elements(const lk_shape *shape);
size_t lk_type_bytes(const lk_type *type);

/* Resolves a negative axis, and refuses one outside the rank. */
lk_status lk_resolve_axis(int axis, int rank, int *out);

/* NumPy's broadcasting. `out` may be one of the operands. */
lk_status lk_broadcast(const lk_shape *a, const lk_shape *b, lk_shape *out);

/* For messages: LK_SHOW(shape) is "[?,3,32]" until the end of the statement. */
typedef struct lk_shape_text {
  char text[LK_MAX_RANK * 21 + 3];
} lk_shape_text;
lk_shape_text lk_show_shape(const lk_shape *shape);
#define LK_SHOW(shape) (lk_show_shape(&(shape)).text)

/* Where a tensor's elements lie within a buffer, in elements. */
typedef struct lk_view {
  int64_t offset;
  int64_t strides[LK_MAX_RANK];
} lk_view;

/* A view with no gaps. `order` lists the axes from the outermost; NULL means row-major. */
lk_view lk_dense_view(const lk_shape *shape, const int *order);
/* Dense, with axis 1 innermost. */
lk_view lk_channels_last_view(const lk_shape *shape);
/* The axes from the largest stride to the smallest. */
void lk_view_order(const lk_shape *shape, const lk_view *view, int *order);
/* Compares strides, on the axes longer than 1. */
bool lk_same_strides(const lk_shape *shape, const lk_view *a, const lk_view *b);
/* Whether the view has no gaps or repeats, in whatever order. */
bool lk_view_is_dense(const lk_shape *shape, const lk_view *view);
/* The view as seen from the shape `to`, which `shape` broadcasts to. */
lk_view lk_broadcast_view(const lk_shape *shape, const lk_view *view, const lk_shape *to);
/* The place of the element that is number `index` in row-major order. */
int64_t lk_view_locate(const lk_shape *shape, const lk_view *view, size_t index);

void lk_copy_strided(const lk_type *type, void *to, const lk_view *to_view, const void *from,
                     const lk_view *from_view);

/* Row-major, and not the owner of its data. */
typedef struct lk_tensor {
  lk_type type;
  void *data;
} lk_tensor;

static inline double lk_get(const lk_tensor *tensor, size_t index) {
  return lk_load_real(tensor->data, tensor->type.dtype, index);
}

static inline int64_t lk_get_integer(const lk_tensor *tensor, size_t index) {
  return lk_load_integer(tensor->data, tensor->type.dtype, index);
}

static inline void lk_set(const lk_tensor *tensor, size_t index, double value) {
  lk_store_real(tensor->data, tensor->type.dtype, index, value);
}

static inline size_t lk_size(const lk_tensor *tensor) {
  return lk_elements(&tensor->type.shape);
}

/* Large tensors move in pieces of bounded size. */
enum { LK_PIECE_FLOATS = 1 << 18 };

static inline lk_range lk_piece_at(size_t begin, size_t count) {
  return (lk_range){begin, LK_MIN(count, begin + LK_PIECE_FLOATS)};
}

#endif
