#include "checkpoint/json.h"

#include "runtime/pulse.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

lk_status lk_json_parse(const void *text, size_t bytes, const char *path, json_t **out) {
  json_error_t error;
  errno = 0;
  *out = json_loadb(text, bytes, JSON_REJECT_DUPLICATES, &error);
  LK_ALLOCATED(*out || errno != ENOMEM);
  LK_REQUIRE(*out, "%s is damaged: %s", path, error.text);
  return LK_OK;
}

json_t *lk_json_hash(uint64_t hash) {
  return json_sprintf("%016" PRIx64, hash);
}

bool lk_json_is_hash(const json_t *value, uint64_t hash) {
  char text[17];
  snprintf(text, sizeof text, "%016" PRIx64, hash);
  return json_is_string(value) && strcmp(json_string_value(value), text) == 0;
}

uint64_t lk_checksum(lk_mapping file) {
  LK_DOING(LK_FILING, "a read from the disk");
  enum { PIECE_BYTES = 4 << 20 };
  XXH3_state_t hash;
  XXH3_64bits_reset(&hash);
  for (size_t done = 0; done < file.bytes; done += PIECE_BYTES) {
    lk_mapping piece = {file.data + done, LK_MIN(file.bytes - done, PIECE_BYTES), file.is_file};
    XXH3_64bits_update(&hash, piece.data, piece.bytes);
    lk_drop_pages(piece);
  }
  return XXH3_64bits_digest(&hash);
}

lk_status lk_require_checksum(const json_t *stored, lk_mapping file, const char *path) {
  LK_REQUIRE(lk_json_is_hash(stored, lk_checksum(file)), "%s is damaged: its checksum is wrong",
             path);
  return LK_OK;
}

/* The checksum is the object's last member, so it covers all the bytes before this tail. */
#define TAIL_FORMAT ",\n  \"checksum\": \"%016" PRIx64 "\"\n}\n"
enum { TAIL_BYTES = sizeof ",\n  \"checksum\": \"0123456789abcdef\"\n}\n" - 1 };
enum { MAX_SEALED_BYTES = 32 << 20 };

static void format_tail(char *tail, const void *text, size_t bytes) {
  snprintf(tail, TAIL_BYTES + 1, TAIL_FORMAT, (uint64_t)XXH3_64bits(text, bytes));
}

lk_status lk_json_write_sealed(const char *path, json_t *object) {
  json_object_del(object, "checksum");
  LK_ALLOCATED(json_object_set_new(object, "format", json_integer(LK_FORMAT_VERSION)) == 0);
  char *text = json_dumps(object, JSON_INDENT(2) | JSON_SORT_KEYS);
  LK_ALLOCATED(text);
  size_t bytes = strlen(text) - strlen("\n}");
  char tail[TAIL_BYTES + 1];
  format_tail(tail, text, bytes);
  lk_writer writer;
  lk_writer_open(&writer, path);
  lk_writer_write(&writer, text, bytes);
  lk_writer_write(&writer, tail, TAIL_BYTES);
  free(text);
  return lk_writer_close(&writer, LK_OK);
}

lk_status lk_json_parse_sealed(const lk_mapping *file, const char *path, json_t **out) {
  *out = NULL;
  char tail[TAIL_BYTES + 1];
  LK_REQUIRE(file->bytes <= MAX_SEALED_BYTES, "%s is damaged: it is over %d MiB", path,
             MAX_SEALED_BYTES >> 20);
  LK_REQUIRE(file->bytes > TAIL_BYTES, "%s is damaged: it is cut short", path);
  size_t bytes = file->bytes - TAIL_BYTES;
  format_tail(tail, file->data, bytes);
  LK_REQUIRE(memcmp(tail, file->data + bytes, TAIL_BYTES) == 0,
             "%s is damaged or was edited: its checksum is wrong", path);
  LK_TRY(lk_json_parse(file->data, file->bytes, path, out));
  json_int_t format = json_integer_value(json_object_get(*out, "format"));
  if (format == LK_FORMAT_VERSION) return LK_OK;
  json_decref(*out);
  *out = NULL;
  return lk_fail(LK_UNSUPPORTED,
                 "%s has format %lld, and this Lockstep reads format %d: use a newer one", path,
                 (long long)format, LK_FORMAT_VERSION);
}

lk_status lk_json_read_sealed(const char *path, json_t **out) {
  *out = NULL;
  lk_mapping file;
  LK_TRY(lk_map_file(path, &file));
  lk_status status = lk_json_parse_sealed(&file, path, out);
  lk_unmap(&file);
  return status;
}
