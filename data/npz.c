/* NumPy's .npz: a zip archive of .npy files. */
#include "data/formats.h"

#include <string.h>
#include <unistd.h>
#include <zip.h>

bool lk_is_zip(lk_mapping bytes) {
  return bytes.bytes >= 4 && memcmp(bytes.data, "PK", 2) == 0;
}

typedef struct archive {
  const char *path;
  lk_mapping bytes;
  zip_source_t *source;
  zip_t *zip;
} archive;

/* libzip does not tell where an entry's bytes are. But it reads a stored one straight from its
 * source, so after one byte the source's position does. */
static lk_status locate_stored(const archive *from, zip_file_t *file, size_t size,
                               lk_mapping *out) {
  char first = 0;
  LK_REQUIRE(zip_fread(file, &first, 1) == 1, "it is empty or damaged");
  zip_int64_t start = zip_source_tell(from->source) - 1;
  LK_REQUIRE(start >= 0 && size <= from->bytes.bytes - (size_t)start, "it is cut short");
  *out = (lk_mapping){from->bytes.data + start, size};
  return LK_OK;
}

static lk_status unpack(zip_file_t *file, size_t size, lk_arena *arena, lk_mapping *out) {
  unsigned char *data = lk_arena_alloc(arena, size + 1, 1);
  LK_ALLOCATED(data);
  /* Asking for one byte more takes libzip to the end, where it checks the CRC. */
  bool whole =
      zip_fread(file, data, size + 1) == (zip_int64_t)size && zip_fread(file, data + size, 1) == 0;
  LK_REQUIRE(whole, "it is damaged: %s", zip_file_strerror(file));
  *out = (lk_mapping){data, size};
  return LK_OK;
}

static lk_status parse_entry(const archive *from, const zip_stat_t *entry, lk_arena *arena,
                             lk_tensor *out) {
  zip_file_t *file = zip_fopen_index(from->zip, entry->index, 0);
  LK_REQUIRE(file, "%s", zip_strerror(from->zip));
  lk_mapping bytes = {0};
  lk_status status = entry->comp_method == ZIP_CM_STORE
                         ? locate_stored(from, file, entry->size, &bytes)
                         : unpack(file, entry->size, arena, &bytes);
  zip_fclose(file);
  return status == LK_OK ? lk_parse_npy(bytes, arena, out) : status;
}

/* Entries may overlap in the file, so the limit is on their sum. */
static lk_status check_expansion(const archive *from) {
  zip_uint64_t room = (zip_uint64_t)from->bytes.bytes * LK_MAX_EXPANSION;
  for (zip_int64_t index = 0; index < zip_get_num_entries(from->zip, 0); index++) {
    zip_stat_t entry;
    if (zip_stat_index(from->zip, (zip_uint64_t)index, 0, &entry) != 0) continue;
    LK_REQUIRE(entry.size <= room, "%s claims to unpack to more than %d times its size", from->path,
               LK_MAX_EXPANSION);
    room -= entry.size;
  }
  return LK_OK;
}

static lk_status parse_entries(const archive *from, lk_data *data, lk_array_found *found) {
  LK_TRY(check_expansion(from));
  for (zip_int64_t index = 0; index < zip_get_num_entries(from->zip, 0); index++) {
    zip_stat_t entry;
    LK_REQUIRE(zip_stat_index(from->zip, (zip_uint64_t)index, 0, &entry) == 0, "%s: %s", from->path,
               zip_strerror(from->zip));
    if (!lk_ends_with(entry.name, ".npy")) continue;
    lk_path name = lk_path_of("%.*s", (int)(strlen(entry.name) - strlen(".npy")), entry.name);
    lk_tensor tensor = {0};
    lk_status parsed = lk_context(parse_entry(from, &entry, &data->arena, &tensor), "%s: %s",
                                  from->path, entry.name);
    LK_TRY(found(data, name.text, parsed, &tensor));
  }
  return LK_OK;
}

lk_status lk_parse_npz(const char *path, lk_mapping bytes, lk_data *data, lk_array_found *found) {
  zip_error_t error;
  zip_error_init(&error);
  archive from = {.path = path,
                  .bytes = bytes,
                  .source = zip_source_buffer_create(bytes.data, bytes.bytes, 0, &error)};
  if (from.source) from.zip = zip_open_from_source(from.source, ZIP_RDONLY, &error);
  lk_status status = from.zip ? parse_entries(&from, data, found)
                              : lk_fail(LK_INVALID, "%s is cut short or damaged: %s", path,
                                        zip_error_strerror(&error));
  if (from.zip) {
    zip_discard(from.zip);
  } else {
    zip_source_free(from.source);
  }
  zip_error_fini(&error);
  return status;
}

static lk_status add_entry(zip_t *zip, const lk_array *array, lk_arena *arena) {
  char *header = lk_arena_alloc(arena, LK_NPY_HEADER_BYTES, 1);
  LK_ALLOCATED(header);
  LK_TRY(lk_format_npy_header(&array->tensor.type, header));
  zip_buffer_fragment_t pieces[] = {{(zip_uint8_t *)header, LK_NPY_HEADER_BYTES},
                                    {array->tensor.data, lk_type_bytes(&array->tensor.type)}};
  zip_source_t *source = zip_source_buffer_fragment(zip, pieces, LK_COUNT(pieces), 0);
  zip_int64_t index =
      source ? zip_file_add(zip, lk_path_of("%s.npy", array->name).text, source, ZIP_FL_ENC_UTF_8)
             : -1;
  if (index < 0) zip_source_free(source);
  if (index < 0 || zip_set_file_compression(zip, (zip_uint64_t)index, ZIP_CM_STORE, 0) != 0)
    return lk_fail(LK_IO, "%s", zip_strerror(zip));
  return LK_OK;
}

lk_status lk_check_npz_path(const lk_data *data, const char *path) {
  LK_REQUIRE(!data || !lk_data_reads(data, path),
             "%s is the data: write the outputs to another file", path);
  if (access(lk_parent_of(path).text, W_OK) != 0) return lk_fail_errno(LK_INVALID, "write", path);
  LK_REQUIRE(!lk_is_folder(path), "%s is a folder, not the .npz file to write", path);
  return LK_OK;
}

lk_status lk_write_npz(const char *path, int count, const lk_array *arrays) {
  int code = 0;
  zip_t *zip = zip_open(path, ZIP_CREATE | ZIP_TRUNCATE, &code);
  if (!zip) return lk_fail(LK_IO, "cannot write %s", path);
  lk_arena headers = {0};
  lk_status status = LK_OK;
  for (int i = 0; status == LK_OK && i < count; i++)
    status = add_entry(zip, &arrays[i], &headers);
  if (status == LK_OK && zip_close(zip) != 0) status = lk_fail(LK_IO, "%s", zip_strerror(zip));
  if (status != LK_OK) zip_discard(zip);
  lk_arena_free(&headers);
  return lk_context(status, "cannot write %s", path);
}
