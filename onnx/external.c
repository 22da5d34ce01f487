#include "onnx/external.h"

#include <stdlib.h>
#include <string.h>

/* Tensors may share bytes, but a small model must not fill memory with copies of one file. */
enum { MAX_COPIES = 16 };

static bool lies_in(const char *path, const char *folder) {
  char real[PATH_MAX];
  if (!realpath(folder, real)) return false;
  size_t length = strcmp(real, "/") == 0 ? 0 : strlen(real);
  return strncmp(path, real, length) == 0 && path[length] == '/';
}

/* A model cache links the model and its data into one store, so the folder that a linked model
 * really lies in counts as its own too. */
static bool is_beside_model(const char *path, const char *model_path) {
  char model[PATH_MAX];
  return lies_in(path, lk_parent_of(model_path).text) ||
         (realpath(model_path, model) && lies_in(path, lk_parent_of(model).text));
}

static lk_status locate(const char *model_path, const char *location, lk_path *out) {
  lk_path framed = lk_path_of("/%s/", location);
  LK_REQUIRE(location[0] != '/' && !strstr(framed.text, "/../"),
             "its data, '%s', lies outside the model's folder", location);
  lk_path named = lk_path_of("%s/%s", lk_parent_of(model_path).text, location);
  if (!realpath(named.text, out->text)) return lk_fail_errno(LK_INVALID, "read", named.text);
  LK_REQUIRE(is_beside_model(out->text, model_path),
             "its data, '%s', is a link to a file outside the model's folder", location);
  return LK_OK;
}

static lk_status count_copy(lk_external_data *from, const char *path, size_t file_bytes,
                            size_t bytes) {
  if (!from->seen) from->seen = json_object();
  if (!json_object_get(from->seen, path)) from->file_bytes += file_bytes;
  LK_ALLOCATED(json_object_set_new_nocheck(from->seen, path, json_true()) == 0);
  from->copied_bytes += bytes;
  LK_REQUIRE(from->copied_bytes <= MAX_COPIES * from->file_bytes,
             "the tensors take over %d times the size of the files that hold them", MAX_COPIES);
  return LK_OK;
}

static lk_status copy_out(lk_external_data *from, const char *path, lk_mapping file, size_t offset,
                          size_t bytes, lk_arena *arena, void **out) {
  LK_REQUIRE(offset <= file.bytes && bytes <= file.bytes - offset, "%s is cut short", path);
  LK_TRY(count_copy(from, path, file.bytes, bytes));
  *out = lk_arena_copy(arena, bytes ? file.data + offset : NULL, bytes);
  LK_ALLOCATED(*out);
  return LK_OK;
}

lk_status lk_external_read(lk_external_data *from, const char *location, size_t offset,
                           size_t bytes, lk_arena *arena, void **out) {
  if (from->in_memory)
    return copy_out(from, "the external data", *from->in_memory, offset, bytes, arena, out);
  lk_path path;
  lk_mapping file;
  LK_TRY(locate(from->model_path, location, &path));
  LK_TRY(lk_map_file(path.text, &file));
  lk_status status = copy_out(from, path.text, file, offset, bytes, arena, out);
  lk_unmap(&file);
  return status;
}

void lk_external_close(lk_external_data *from) {
  json_decref(from->seen);
  from->seen = NULL;
}
