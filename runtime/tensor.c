#include "runtime/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

lk_status lk_shape_check(const lk_shape *shape) {
  LK_REQUIRE(shape->rank >= 0 && shape->rank <= LK_MAX_RANK, "rank %d is outside 0 to %d",
             shape->rank, LK_MAX_RANK);
  int64_t elements = 1;
  for (int axis = 0; axis < shape->rank; axis++) {
    int64_t dim = shape->dims[axis];
    LK_REQUIRE(dim >= LK_UNKNOWN, "shape %s has a negative dim", LK_SHOW(*shape));
    LK_REQUIRE(dim <= LK_MAX_ELEMENTS / elements, "shape %s has more than 2^48 elements",
               LK_SHOW(*shape));
    elements *= LK_MAX(dim, 1);
  }
  return LK_OK;
}

bool lk_shape_is_known(const lk_shape *shape) {
  for (int axis = 0; axis < shape->rank; axis++)
    if (shape->dims[axis] < 0) return false;
  return shape->rank >= 0;
}

bool lk_shape_equal(const lk_shape *a, const lk_shape *b) {
  for (int axis = 0; axis < a->rank; axis++)
    if (a->dims[axis] != b->dims[axis]) return false;
  return a->rank == b->rank;
}

bool lk_shapes_agree(const lk_shape *a, const lk_shape *b) {
  for (int axis = 0; axis < a->rank; axis++)
    if (!lk_dims_agree(a->dims[axis], b->dims[axis])) return false;
  return a->rank == b->rank;
}

size_t lk_span(const lk_shape *shape, int begin, int end) {
  size_t product = 1;
  for (int axis = begin; axis < end; axis++)
    if (shape->dims[axis] >= 0) product *= (size_t)shape->dims[axis];
  return product;
}

size_t lk_elements(const lk_shape *shape) {
  return lk_span(shape, 0, shape->rank);
}

size_t lk_type_bytes(const lk_type *type) {
  return lk_elements(&type->shape) * lk_dtype_size(type->dtype);
}

lk_status lk_resolve_axis(int axis, int rank, int *out) {
  LK_REQUIRE(axis >= -rank && axis < rank, "axis %d is outside rank %d", axis, rank);
  *out = axis < 0 ? axis + rank : axis;
  return LK_OK;
}

lk_status lk_broadcast(const lk_shape *a, const lk_shape *b, lk_shape *out) {
  lk_shape both = {.rank = LK_MAX(a->rank, b->rank)};
  for (int back = 1; back <= both.rank; back++) {
    int64_t left = back <= a->rank ? a->dims[a->rank - back] : 1;
    int64_t right = back <= b->rank ? b->dims[b->rank - back] : 1;
    LK_REQUIRE(left == 1 || right == 1 || lk_dims_agree(left, right),
               "%s and %s do not broadcast: aligned at the right, dims must be equal or 1",
               LK_SHOW(*a), LK_SHOW(*b));
    bool take_right = left == 1 || (left == LK_UNKNOWN && right != 1);
    both.dims[both.rank - back] = take_right ? right : left;
  }
  *out = both;
  return LK_OK;
}

lk_shape_text lk_show_shape(const lk_shape *shape) {
  if (shape->rank < 0) return (lk_shape_text){"[...]"};
  lk_shape_text out = {"["};
  size_t length = 1;
  for (int axis = 0; axis < LK_MIN(shape->rank, LK_MAX_RANK); axis++) {
    if (axis) out.text[length++] = ',';
    if (shape->dims[axis] == LK_UNKNOWN) {
      out.text[length++] = '?';
    } else {
      length += (size_t)snprintf(out.text + length, sizeof out.text - length, "%" PRId64,
                                 shape->dims[axis]);
    }
  }
  out.text[length] = ']';
  return out;
}

lk_view lk_dense_view(const lk_shape *shape, const int *order) {
  lk_view view = {0};
  int64_t stride = 1;
  for (int place = shape->rank - 1; place >= 0; place--) {
    int axis = order ? order[place] : place;
    view.strides[axis] = stride;
    stride *= LK_MAX(shape->dims[axis], 1);
  }
  return view;
}

lk_view lk_channels_last_view(const lk_shape *shape) {
  int order[LK_MAX_RANK] = {0};
  for (int place = 1; place < shape->rank; place++)
    order[place] = place + 1 < shape->rank ? place + 1 : 1;
  return lk_dense_view(shape, order);
}

void lk_view_order(const lk_shape *shape, const lk_view *view, int *order) {
  for (int axis = 0; axis < shape->rank; axis++) {
    int place = axis;
    for (; place > 0 && llabs(view->strides[order[place - 1]]) < llabs(view->strides[axis]);
         place--)
      order[place] = order[place - 1];
    order[place] = axis;
  }
}

bool lk_same_strides(const lk_shape *shape, const lk_view *a, const lk_view *b) {
  for (int axis = 0; axis < shape->rank; axis++)
    if (shape->dims[axis] > 1 && a->strides[axis] != b->strides[axis]) return false;
  return true;
}

bool lk_view_is_dense(const lk_shape *shape, const lk_view *view) {
  int order[LK_MAX_RANK] = {0};
  lk_view_order(shape, view, order);
  lk_view dense = lk_dense_view(shape, order);
  return lk_same_strides(shape, view, &dense);
}

lk_view lk_broadcast_view(const lk_shape *shape, const lk_view *view, const lk_shape *to) {
  lk_view out = {.offset = view->offset};
  for (int axis = 0; axis < shape->rank; axis++) {
    int to_axis = axis + to->rank - shape->rank;
    if (shape->dims[axis] == to->dims[to_axis]) out.strides[to_axis] = view->strides[axis];
  }
  return out;
}

int64_t lk_view_locate(const lk_shape *shape, const lk_view *view, size_t index) {
  int64_t place = view->offset;
  for (int axis = shape->rank - 1; axis >= 0 && index; axis--) {
    size_t dim = (size_t)shape->dims[axis];
    place += (int64_t)(index % dim) * view->strides[axis];
    index /= dim;
  }
  return place;
}

void lk_copy_strided(const lk_type *type, void *to, const lk_view *to_view, const void *from,
                     const lk_view *from_view) {
  const lk_shape *shape = &type->shape;
  int64_t size = (int64_t)lk_dtype_size(type->dtype);
  int last = shape->rank - 1;
  int64_t length = last < 0 ? 1 : shape->dims[last];
  int64_t to_step = last < 0 ? size : to_view->strides[last] * size;
  int64_t from_step = last < 0 ? size : from_view->strides[last] * size;
  size_t elements = lk_elements(shape);

  for (size_t row = 0; row < elements; row += (size_t)length) {
    char *target = (char *)to + lk_view_locate(shape, to_view, row) * size;
    const char *source = (const char *)from + lk_view_locate(shape, from_view, row) * size;
    if (to_step == size && from_step == size) {
      memcpy(target, source, (size_t)(length * size));
      continue;
    }
    for (int64_t i = 0; i < length; i++)
      memcpy(target + i * to_step, source + i * from_step, (size_t)size);
  }
}
