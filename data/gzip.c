#include "data/formats.h"

#define ZLIB_CONST
#include <zlib.h>

enum { GZIP_WINDOW_BITS = 15 + 16, MAX_STRIDE = 1 << 30 };

bool lk_is_gzip(lk_mapping bytes) {
  return bytes.bytes >= 2 && bytes.data[0] == 0x1F && bytes.data[1] == 0x8B;
}

/* Counts the bytes of all members, and stores the first `room` of them. */
static lk_status inflate_all(z_stream *stream, lk_mapping packed, unsigned char *out, size_t room,
                             size_t *total) {
  unsigned char overflow[1 << 16];
  *total = 0;
  for (int code = Z_STREAM_END; code != Z_STREAM_END || lk_is_gzip(packed);) {
    if (code == Z_STREAM_END) inflateReset(stream);
    uInt offered = (uInt)LK_MIN(packed.bytes, MAX_STRIDE);
    uInt wanted = *total < room ? (uInt)LK_MIN(room - *total, MAX_STRIDE) : sizeof overflow;
    stream->next_in = packed.data;
    stream->avail_in = offered;
    stream->next_out = *total < room ? out + *total : overflow;
    stream->avail_out = wanted;
    code = inflate(stream, Z_NO_FLUSH);
    LK_REQUIRE(code == Z_OK || code == Z_STREAM_END, "its gzip stream is %s",
               code == Z_BUF_ERROR ? "cut short" : "damaged");
    packed = (lk_mapping){stream->next_in, packed.bytes - (offered - stream->avail_in)};
    *total += wanted - stream->avail_out;
  }
  return LK_OK;
}

/* The trailer gives the size, except for a file of several members or over 4 GiB: those take a
 * second pass. */
static lk_status unpack(z_stream *stream, lk_mapping packed, lk_arena *arena, lk_mapping *out) {
  size_t claimed =
      packed.bytes >= 4 ? (size_t)lk_load_integer(packed.data + packed.bytes - 4, LK_U32, 0) : 0;
  size_t room = claimed / LK_MAX_EXPANSION <= packed.bytes ? claimed : 0;
  for (;;) {
    unsigned char *data = lk_arena_alloc(arena, room, 1);
    LK_ALLOCATED(data);
    LK_TRY(inflate_all(stream, packed, data, room, &out->bytes));
    out->data = data;
    if (out->bytes <= room) return LK_OK;
    room = out->bytes;
  }
}

lk_status lk_gunzip(lk_mapping bytes, lk_arena *arena, lk_mapping *out) {
  z_stream stream = {0};
  LK_ALLOCATED(inflateInit2(&stream, GZIP_WINDOW_BITS) == Z_OK);
  lk_status status = unpack(&stream, bytes, arena, out);
  inflateEnd(&stream);
  return status;
}
