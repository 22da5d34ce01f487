/* Stored elements: bringing them into the host's order, and picking samples from them. */
#include "data/formats.h"

#include <string.h>
#include <xxhash.h>

static void swap_bytes(unsigned char *data, size_t count, size_t size) {
  for (unsigned char *element = data; element < data + count * size; element += size) {
    for (size_t low = 0, high = size - 1; low < high; low++, high--) {
      unsigned char byte = element[low];
      element[low] = element[high];
      element[high] = byte;
    }
  }
}

lk_status lk_adopt_elements(lk_mapping bytes, lk_type type, bool big_endian, bool column_major,
                            lk_arena *arena, lk_tensor *out) {
  LK_TRY(lk_shape_check(&type.shape));
  LK_REQUIRE(lk_shape_is_known(&type.shape), "its shape has a negative dim");
  size_t size = lk_dtype_size(type.dtype);
  LK_REQUIRE(bytes.bytes >= lk_type_bytes(&type),
             "it is cut short: %s%s takes %zu bytes, and %zu are there", lk_dtype_name(type.dtype),
             LK_SHOW(type.shape), lk_type_bytes(&type), bytes.bytes);
  *out = (lk_tensor){type, (void *)bytes.data};
  if (!column_major && (!big_endian || size == 1)) return LK_OK;

  out->data = lk_arena_alloc(arena, lk_type_bytes(&type), 1);
  LK_ALLOCATED(out->data);
  int reversed[LK_MAX_RANK];
  for (int axis = 0; axis < type.shape.rank; axis++)
    reversed[axis] = type.shape.rank - 1 - axis;
  lk_view from = lk_dense_view(&type.shape, column_major ? reversed : NULL);
  lk_view to = lk_dense_view(&type.shape, NULL);
  lk_copy_strided(&type, out->data, &to, bytes.data, &from);
  if (big_endian) swap_bytes(out->data, lk_size(out), size);
  return LK_OK;
}

static size_t sample_size(const lk_tensor *array) {
  return lk_span(&array->type.shape, 1, array->type.shape.rank);
}

void lk_gather_samples(const lk_tensor *array, const int64_t *samples, const lk_tensor *out) {
  size_t size = sample_size(array);
  size_t from_bytes = size * lk_dtype_size(array->type.dtype);
  size_t to_bytes = size * lk_dtype_size(out->type.dtype);
  for (size_t row = 0; row < (size_t)out->type.shape.dims[0]; row++)
    lk_convert((char *)out->data + row * to_bytes, out->type.dtype,
               (const char *)array->data + (size_t)samples[row] * from_bytes, array->type.dtype,
               size);
}

uint64_t lk_fingerprint(const lk_tensor *array, uint64_t seed) {
  enum { SAMPLES = 256, PIECE = 1024 };
  size_t sizes[] = {(size_t)array->type.shape.dims[0], sample_size(array)};
  uint64_t hash = XXH3_64bits_withSeed(sizes, sizeof sizes, seed);
  size_t count = LK_MIN(sizes[0], SAMPLES);
  for (size_t i = 0; i < count; i++) {
    float piece[PIECE];
    size_t length = LK_MIN(sizes[1], PIECE);
    size_t first = lk_share(sizes[0], i, count).begin * sizes[1] + (sizes[1] - length) / 2;
    lk_convert(piece, LK_F32, (const char *)array->data + first * lk_dtype_size(array->type.dtype),
               array->type.dtype, length);
    hash = XXH3_64bits_withSeed(piece, length * sizeof *piece, hash);
  }
  return hash;
}
