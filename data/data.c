/* Finding the arrays in what a user names as data. */
#include "data/formats.h"

#include "checkpoint/safetensors.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

lk_status lk_data_create(lk_data **out) {
  *out = lk_calloc(1, sizeof **out);
  LK_ALLOCATED(*out);
  return LK_OK;
}

void lk_data_destroy(lk_data *data) {
  if (!data) return;
  for (int i = 0; i < data->mapping_count; i++)
    lk_unmap(&data->mappings[i]);
  lk_arena_free(&data->arena);
  free(data);
}

const lk_array *lk_find_array(const lk_data *data, const char *name) {
  for (int i = 0; i < data->array_count; i++)
    if (strcmp(data->arrays[i].name, name) == 0) return &data->arrays[i];
  return NULL;
}

/* An array that could not be parsed is kept with its message: a file of class names beside the
 * data is no reason to stop. */
static lk_status add_array(lk_data *data, const char *name, lk_status parsed,
                           const lk_tensor *tensor) {
  if (parsed != LK_OK && parsed != LK_INVALID) return parsed;
  LK_REQUIRE(data->array_count < LK_MAX_ARRAYS, "the data has more than %d arrays", LK_MAX_ARRAYS);
  lk_array array = {lk_arena_format(&data->arena, "%s", name), *tensor,
                    parsed == LK_OK ? NULL
                                    : lk_arena_format(&data->arena, "%s", lk_error_message())};
  LK_REQUIRE(!lk_find_array(data, name), "the array '%s' is given twice", name);
  lk_array *arrays =
      lk_arena_grow(&data->arena, data->arrays, (size_t)data->array_count, sizeof array);
  LK_ALLOCATED(arrays && array.name && (parsed == LK_OK || array.problem));
  data->arrays = arrays;
  arrays[data->array_count++] = array;
  return LK_OK;
}

lk_status lk_data_add_array(lk_data *data, const char *name, lk_dtype dtype, lk_shape shape,
                            const void *elements) {
  LK_REQUIRE(name && elements, "an array needs a name and elements");
  LK_REQUIRE(dtype > LK_NO_DTYPE && dtype <= LK_BOOL, "the array '%s' has no valid dtype", name);
  LK_TRY(lk_context(lk_shape_check(&shape), "the array '%s'", name));
  LK_REQUIRE(lk_shape_is_known(&shape), "the array '%s' has an unknown dim", name);
  data->has_memory_arrays = true;
  return add_array(data, name, LK_OK, &(lk_tensor){{dtype, shape}, (void *)elements});
}

static lk_status map_file(lk_data *data, const char *path, lk_mapping *out) {
  lk_mapping *mappings =
      lk_arena_grow(&data->arena, data->mappings, (size_t)data->mapping_count, sizeof *out);
  LK_ALLOCATED(mappings);
  data->mappings = mappings;
  LK_TRY(lk_map_file(path, out));
  mappings[data->mapping_count++] = *out;
  return LK_OK;
}

lk_status lk_parse_array(lk_mapping bytes, lk_arena *arena, lk_tensor *out) {
  if (lk_is_gzip(bytes)) LK_TRY(lk_gunzip(bytes, arena, &bytes));
  if (lk_is_npy(bytes)) return lk_parse_npy(bytes, arena, out);
  if (lk_is_idx(bytes)) return lk_parse_idx(bytes, arena, out);
  LK_REQUIRE(!lk_is_zip(bytes),
             "it is an archive, whose arrays have names already: give it without NAME=");
  return lk_fail(LK_INVALID, "it is neither an .npy nor an IDX file");
}

static lk_status read_array(lk_data *data, const char *path, lk_tensor *out) {
  lk_mapping bytes = {0};
  LK_TRY(map_file(data, path, &bytes));
  return lk_context(lk_parse_array(bytes, &data->arena, out), "%s", path);
}

/* The length of the array's name in a file's, or 0 if the file is no array. */
static size_t stem_length(const char *file) {
  static const char *const endings[] = {".npy", ".idx", ".npy.gz", ".idx.gz"};
  for (size_t i = 0; file[0] != '.' && i < LK_COUNT(endings); i++)
    if (lk_ends_with(file, endings[i])) return strlen(file) - strlen(endings[i]);
  return 0;
}

static int is_array_file(const struct dirent *entry) {
  return stem_length(entry->d_name) > 0;
}

static lk_status require_no_stream(const lk_data *data, const char *path) {
  LK_REQUIRE(!data->tokens.data && !data->images.count,
             "%s is a second text, token file or folder of images: join them into one", path);
  return LK_OK;
}

static lk_status add_images(lk_data *data, const char *folder) {
  lk_image_folder images;
  LK_TRY(lk_list_images(folder, &data->arena, &images));
  LK_REQUIRE(
      images.count,
      "%s holds no .npy or .idx file, and no JPEG or PNG image; name other files as NAME=FILE",
      folder);
  LK_TRY(require_no_stream(data, folder));
  data->images = images;
  return LK_OK;
}

static lk_status add_folder(lk_data *data, const char *folder) {
  struct dirent **entries = NULL;
  int count = scandir(folder, &entries, is_array_file, alphasort);
  if (count < 0) return lk_fail_errno(LK_INVALID, "list", folder);
  lk_status status = count ? LK_OK : add_images(data, folder);
  for (int i = 0; i < count; i++) {
    const char *file = entries[i]->d_name;
    lk_tensor tensor = {0};
    if (status == LK_OK) {
      lk_status parsed = read_array(data, lk_path_of("%s/%s", folder, file).text, &tensor);
      status =
          add_array(data, lk_path_of("%.*s", (int)stem_length(file), file).text, parsed, &tensor);
    }
    free(entries[i]);
  }
  free((void *)entries);
  return status;
}

static lk_status add_safetensors(lk_data *data, const char *path, lk_mapping bytes) {
  lk_safetensors file = {lk_path_of("%s", path), bytes};
  lk_status status = lk_safetensors_parse(&file);
  const char *name = NULL;
  json_t *entry = NULL;
  json_object_foreach(file.header, name, entry) {
    lk_tensor tensor = {0};
    if (status == LK_OK && strcmp(name, "__metadata__") != 0)
      status = add_array(data, name, lk_safetensors_tensor(&file, name, &tensor), &tensor);
  }
  json_decref(file.header);
  return status;
}

static lk_status add_file(lk_data *data, const char *path) {
  lk_mapping bytes = {0};
  LK_TRY(map_file(data, path, &bytes));
  const char *ending = strrchr(path, '.');
  if (!ending) ending = "";
  bool is_text = strcasecmp(ending, ".txt") == 0;
  if (is_text || strcasecmp(ending, ".bin") == 0) {
    LK_TRY(require_no_stream(data, path));
    LK_REQUIRE(bytes.bytes > 0, "%s is empty", path);
    return lk_context(is_text ? lk_parse_text(bytes, &data->arena, &data->tokens)
                              : lk_parse_tokens(bytes, &data->tokens),
                      "%s", path);
  }
  if (strcasecmp(ending, ".safetensors") == 0) return add_safetensors(data, path, bytes);
  LK_REQUIRE(lk_is_zip(bytes),
             "%s is not an .npz, .safetensors, .txt or .bin; give a single array as NAME=%s", path,
             path);
  return lk_parse_npz(path, bytes, data, add_array);
}

static lk_status remember(lk_data *data, const char *source, const char *path) {
  char absolute[PATH_MAX];
  if (!realpath(path, absolute)) return lk_fail_errno(LK_INVALID, "find", path);
  const char **sources = (const char **)lk_arena_grow(&data->arena, (void *)data->sources,
                                                      (size_t)data->source_count, sizeof *sources);
  const char *text =
      lk_arena_format(&data->arena, "%.*s%s", (int)(path - source), source, absolute);
  LK_ALLOCATED(sources && text);
  data->sources = sources;
  sources[data->source_count++] = text;
  return LK_OK;
}

bool lk_data_reads(const lk_data *data, const char *path) {
  char absolute[PATH_MAX];
  if (!realpath(path, absolute)) return false;
  for (int i = 0; i < data->source_count; i++)
    if (strcmp(data->sources[i], absolute) == 0) return true;
  return false;
}

lk_status lk_data_add(lk_data *data, const char *source) {
  /* A path may hold '=' too, so one that exists is taken as it is. */
  const char *equals = lk_exists(source) ? NULL : strchr(source, '=');
  if (!equals) {
    LK_TRY(lk_is_folder(source) ? add_folder(data, source) : add_file(data, source));
    return remember(data, source, source);
  }
  LK_REQUIRE(equals > source, "the array in '%s' needs a name before the '='", source);
  LK_REQUIRE(lk_exists(equals + 1), "cannot find %s, as a path or as NAME=FILE", source);
  lk_tensor tensor = {0};
  LK_TRY(read_array(data, equals + 1, &tensor));
  LK_TRY(add_array(data, lk_path_of("%.*s", (int)(equals - source), source).text, LK_OK, &tensor));
  return remember(data, source, equals + 1);
}
