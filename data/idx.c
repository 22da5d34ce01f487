/* IDX, the format of MNIST: two zeros, a type, a rank, and big-endian dims and elements. */
#include "data/formats.h"

enum { PREFIX_BYTES = 4, DIM_BYTES = 4 };

static lk_dtype dtype_coded(unsigned char code) {
  static const lk_dtype dtypes[] = {[0x08] = LK_U8,  [0x09] = LK_I8,  [0x0B] = LK_I16,
                                    [0x0C] = LK_I32, [0x0D] = LK_F32, [0x0E] = LK_F64};
  return code < LK_COUNT(dtypes) ? dtypes[code] : LK_NO_DTYPE;
}

bool lk_is_idx(lk_mapping bytes) {
  return bytes.bytes >= PREFIX_BYTES && bytes.data[0] == 0 && bytes.data[1] == 0 &&
         dtype_coded(bytes.data[2]) != LK_NO_DTYPE;
}

lk_status lk_parse_idx(lk_mapping bytes, lk_arena *arena, lk_tensor *out) {
  lk_type type = {dtype_coded(bytes.data[2]), {.rank = bytes.data[3]}};
  size_t start = PREFIX_BYTES + (size_t)type.shape.rank * DIM_BYTES;
  LK_REQUIRE(type.shape.rank <= LK_MAX_RANK, "it has more than %d axes", LK_MAX_RANK);
  LK_REQUIRE(bytes.bytes >= start, "it is cut short in its header");
  for (size_t i = PREFIX_BYTES; i < start; i++) {
    int64_t *dim = &type.shape.dims[(i - PREFIX_BYTES) / DIM_BYTES];
    *dim = *dim * 256 + bytes.data[i];
  }
  return lk_adopt_elements((lk_mapping){bytes.data + start, bytes.bytes - start}, type, true, false,
                           arena, out);
}
