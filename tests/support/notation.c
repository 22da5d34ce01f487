#include "tests/support/notation.h"

static lk_type parse_type(const char **text) {
  static const char *const names[LK_DTYPE_COUNT] = {
      [LK_F32] = "f32[", [LK_F64] = "f64[", [LK_F16] = "f16[", [LK_U8] = "u8[",    [LK_I8] = "i8[",
      [LK_I32] = "i32[", [LK_I64] = "i64[", [LK_U64] = "u64[", [LK_BOOL] = "bool["};
  lk_type type = {0};
  for (lk_dtype dtype = LK_F32; dtype <= LK_BOOL; dtype++)
    if (names[dtype] && strncmp(*text, names[dtype], strlen(names[dtype])) == 0) type.dtype = dtype;
  expect(type.dtype != LK_NO_DTYPE, "no dtype at: %s", *text);
  char *next = strchr(*text, '[') + 1;
  while (*next != ']') {
    type.shape.dims[type.shape.rank++] = strtoll(next, &next, 10);
    next += *next == ',';
  }
  *text = next + 1;
  return type;
}

static lk_tensor parse_values(const char **text, lk_type type) {
  lk_tensor tensor = {type, test_memory(lk_type_bytes(&type), 1)};
  char *next = (char *)*text;
  for (size_t i = 0; i < lk_size(&tensor); i++) {
    expect(*next == (i ? ',' : '='), "too few values in: %s", *text);
    if (lk_is_float(type.dtype)) {
      lk_set(&tensor, i, strtod(next + 1, &next));
    } else {
      lk_store_integer(tensor.data, type.dtype, i, strtoll(next + 1, &next, 10));
    }
  }
  *text = next;
  return tensor;
}

static lk_tensor parse_range(const char **text, lk_type type, lk_dtype exact_in, uint64_t seed) {
  double least = type.dtype == LK_BOOL || type.dtype == LK_U8 ? 0 : -2;
  double most = type.dtype == LK_BOOL ? 1 : 2;
  if (**text == '~') {
    char *next = NULL;
    least = strtod(*text + 1, &next);
    most = strtod(next + 1, &next);
    *text = next;
  }
  lk_tensor drawn = random_tensor(
      (lk_type){type.dtype == LK_F32 ? exact_in : type.dtype, type.shape}, least, most, seed);
  return as_dtype(&drawn, type.dtype);
}

value_list parse_tensors(const char *text, lk_dtype exact_in) {
  value_list list = {0};
  for (; *text && *text != '!'; text += strspn(text, " ")) {
    lk_tensor tensor = {0};
    if (*text == '-') {
      text++;
    } else {
      lk_type type = parse_type(&text);
      tensor = *text == '=' ? parse_values(&text, type)
                            : parse_range(&text, type, exact_in, (uint64_t)list.count);
    }
    add_value(&list, NULL, tensor);
  }
  return list;
}

lk_tensor parse_tensor(const char *text) {
  return parse_tensors(text, LK_F32).items[0].tensor;
}
