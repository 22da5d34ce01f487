/* NumPy's .npy: a magic string, a version, a length, and a Python dict that describes the array. */
#include "data/formats.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const char magic[] = "\x93NUMPY";
enum { MAGIC_BYTES = sizeof magic - 1, MAX_HEADER_BYTES = 10000 };

static const char *const codes[LK_DTYPE_COUNT] = {
    [LK_F32] = "f4", [LK_F64] = "f8", [LK_F16] = "f2", [LK_I8] = "i1",
    [LK_U8] = "u1",  [LK_I16] = "i2", [LK_U16] = "u2", [LK_I32] = "i4",
    [LK_U32] = "u4", [LK_I64] = "i8", [LK_U64] = "u8", [LK_BOOL] = "b1"};

bool lk_is_npy(lk_mapping bytes) {
  return bytes.bytes >= MAGIC_BYTES && memcmp(bytes.data, magic, MAGIC_BYTES) == 0;
}

/* The text after `key` and its colon, or "". */
static const char *value_of(const char *header, const char *key) {
  const char *found = strstr(header, key);
  if (!found) return "";
  found += strlen(key);
  return found + strspn(found, "'\": ");
}

static lk_status parse_dtype(const char *text, lk_dtype *out) {
  LK_REQUIRE(strncmp(text, "|O", 2) != 0, "it holds pickled Python objects: save a numeric array");
  LK_REQUIRE(text[0] != '[', "it holds records with named fields: save each field as an array");
  int length = (int)strcspn(text, "'\"");
  for (lk_dtype dtype = LK_F32; length == 3 && dtype <= LK_BOOL; dtype++) {
    if (!codes[dtype] || strncmp(text + 1, codes[dtype], 2) != 0) continue;
    *out = dtype;
    return LK_OK;
  }
  return lk_fail(LK_INVALID, "its dtype '%.*s' is not supported: save floats, integers or bools",
                 length, text);
}

static lk_status parse_shape(const char *text, lk_shape *out) {
  LK_REQUIRE(*text++ == '(', "its header has no shape");
  for (*out = (lk_shape){0}; *(text += strspn(text, " ,L")) != ')';) {
    char *end = NULL;
    LK_REQUIRE(out->rank < LK_MAX_RANK, "it has more than %d axes", LK_MAX_RANK);
    out->dims[out->rank++] = strtoll(text, &end, 10);
    LK_REQUIRE(end != text, "its header's shape is damaged");
    text = end;
  }
  return LK_OK;
}

lk_status lk_parse_npy(lk_mapping bytes, lk_arena *arena, lk_tensor *out) {
  enum { LENGTH_AT = MAGIC_BYTES + 2 };
  LK_REQUIRE(lk_is_npy(bytes) && bytes.bytes >= LENGTH_AT + sizeof(uint32_t),
             "it is not an .npy file, or is cut short");
  int version = bytes.data[MAGIC_BYTES];
  LK_REQUIRE(version >= 1 && version <= 3, "it has .npy version %d, and Lockstep reads 1 to 3",
             version);
  lk_dtype length_type = version == 1 ? LK_U16 : LK_U32;
  size_t length = (size_t)lk_load_integer(bytes.data + LENGTH_AT, length_type, 0);
  size_t start = LENGTH_AT + lk_dtype_size(length_type);
  LK_REQUIRE(length <= MAX_HEADER_BYTES, "its header is longer than %d bytes", MAX_HEADER_BYTES);
  LK_REQUIRE(start + length <= bytes.bytes, "it is cut short in its header");
  char header[MAX_HEADER_BYTES + 1];
  memcpy(header, bytes.data + start, length);
  header[length] = '\0';

  lk_type type = {0};
  const char *descr = value_of(header, "descr");
  LK_TRY(parse_dtype(descr, &type.dtype));
  LK_TRY(parse_shape(value_of(header, "shape"), &type.shape));
  char column_major = value_of(header, "fortran_order")[0];
  LK_REQUIRE(column_major == 'T' || column_major == 'F', "its header has no fortran_order");
  lk_mapping elements = {bytes.data + start + length, bytes.bytes - start - length};
  return lk_adopt_elements(elements, type, descr[0] == '>', column_major == 'T', arena, out);
}

lk_status lk_format_npy_header(const lk_type *type, char *header) {
  enum { TEXT_AT = MAGIC_BYTES + 4, TEXT_BYTES = LK_NPY_HEADER_BYTES - TEXT_AT };
  if (!codes[type->dtype])
    return lk_fail(LK_UNSUPPORTED, "NumPy has no %s", lk_dtype_name(type->dtype));
  lk_text dims = {0};
  for (int axis = 0; axis < type->shape.rank; axis++)
    lk_text_add(&dims, " ", "%" PRId64 ",", type->shape.dims[axis]);
  lk_text text = {0};
  lk_text_add(&text, "", "{'descr': '%c%s', 'fortran_order': False, 'shape': (%s)}",
              lk_dtype_size(type->dtype) == 1 ? '|' : '<', codes[type->dtype], dims.text);
  memset(header, ' ', LK_NPY_HEADER_BYTES);
  memcpy(header, magic, MAGIC_BYTES);
  memcpy(header + MAGIC_BYTES, (unsigned char[]){1, 0, TEXT_BYTES, 0}, TEXT_AT - MAGIC_BYTES);
  memcpy(header + TEXT_AT, text.text, LK_MIN(text.length, TEXT_BYTES));
  header[LK_NPY_HEADER_BYTES - 1] = '\n';
  return LK_OK;
}
