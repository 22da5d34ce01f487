/* Language data: plain text as bytes, and the token files of nanoGPT and llm.c. */
#include "data/formats.h"

#include <string.h>

static bool starts_with(lk_mapping bytes, const char *mark) {
  return bytes.bytes >= strlen(mark) && memcmp(bytes.data, mark, strlen(mark)) == 0;
}

static lk_tensor tokens_at(const void *data, lk_dtype dtype, size_t count) {
  return (lk_tensor){{dtype, LK_SHAPE((int64_t)count)}, (void *)data};
}

lk_status lk_parse_text(lk_mapping bytes, lk_arena *arena, lk_tensor *out) {
  static const char utf8_mark[] = "\xEF\xBB\xBF";
  LK_REQUIRE(!starts_with(bytes, "\xFF\xFE") && !starts_with(bytes, "\xFE\xFF") &&
                 !memchr(bytes.data, 0, bytes.bytes),
             "it is UTF-16, or not text: save it as UTF-8");
  if (starts_with(bytes, utf8_mark))
    bytes = (lk_mapping){bytes.data + strlen(utf8_mark), bytes.bytes - strlen(utf8_mark)};
  *out = tokens_at(bytes.data, LK_U8, bytes.bytes);
  if (!memchr(bytes.data, '\r', bytes.bytes)) return LK_OK;

  unsigned char *text = lk_arena_alloc(arena, bytes.bytes, 1);
  LK_ALLOCATED(text);
  size_t length = 0;
  for (size_t i = 0; i < bytes.bytes; i++) {
    bool ends_pair = bytes.data[i] == '\n' && i > 0 && bytes.data[i - 1] == '\r';
    if (!ends_pair) text[length++] = bytes.data[i] == '\r' ? '\n' : bytes.data[i];
  }
  *out = tokens_at(text, LK_U8, length);
  return LK_OK;
}

/* llm.c's files start with 256 int32: a mark, a version and the count. nanoGPT's are bare. */
lk_status lk_parse_tokens(lk_mapping bytes, lk_tensor *out) {
  enum { HEADER_BYTES = 1024, MARK_OF_16_BITS = 20240520, MARK_OF_32_BITS = 20240801 };
  uint32_t header[3] = {0};
  memcpy(header, bytes.data, LK_MIN(bytes.bytes, sizeof header));
  if (header[0] != MARK_OF_16_BITS && header[0] != MARK_OF_32_BITS) {
    LK_REQUIRE(!lk_is_zip(bytes) && !lk_is_npy(bytes), "it is not a file of tokens");
    LK_REQUIRE(bytes.bytes % 2 == 0, "it has an odd size, but must hold uint16 tokens");
    *out = tokens_at(bytes.data, LK_U16, bytes.bytes / 2);
    return LK_OK;
  }
  lk_dtype dtype = header[0] == MARK_OF_16_BITS ? LK_U16 : LK_U32;
  size_t wanted = HEADER_BYTES + header[2] * lk_dtype_size(dtype);
  LK_REQUIRE(bytes.bytes == wanted, "its header promises %u tokens in %zu bytes, but it has %zu",
             header[2], wanted, bytes.bytes);
  *out = tokens_at(bytes.data + HEADER_BYTES, dtype, header[2]);
  return LK_OK;
}
