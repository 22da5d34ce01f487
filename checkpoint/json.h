/* Jansson, with our errors. */
#ifndef LK_CHECKPOINT_JSON_H
#define LK_CHECKPOINT_JSON_H

#include "runtime/file.h"

#include <jansson.h>

/* Parses text that came from `path`. The caller owns `*out`. */
lk_status lk_json_parse(const void *text, size_t bytes, const char *path, json_t **out);

/* A file that holds one object, with a checksum of the rest of it under "checksum". Reading refuses
 * one that is damaged, or whose "format" is newer than this build knows. */
enum { LK_FORMAT_VERSION = 1 };
lk_status lk_json_write_sealed(const char *path, json_t *object);
lk_status lk_json_read_sealed(const char *path, json_t **out);
lk_status lk_json_parse_sealed(const lk_mapping *file, const char *path, json_t **out);

/* 16 hex digits, since JSON's numbers cannot hold 64 bits. NULL without memory. */
json_t *lk_json_hash(uint64_t hash);
bool lk_json_is_hash(const json_t *value, uint64_t hash);

/* The XXH3 of a file, and the refusal of one that has another than is stored. */
uint64_t lk_checksum(lk_mapping file);
lk_status lk_require_checksum(const json_t *stored, lk_mapping file, const char *path);

#endif
