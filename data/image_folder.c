/* Finding the images in a folder. Hidden files and those with other endings are passed over. */
#include "data/images.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* It also ends a loop of links. */
enum { MAX_DEPTH = 16 };

typedef struct listing {
  lk_image_folder *folder;
  lk_arena *arena;
  size_t loose_count; /* Images beside the classes' folders. */
} listing;

static bool is_image(const char *name) {
  const char *ending = strrchr(name, '.');
  return ending && (strcasecmp(ending, ".jpg") == 0 || strcasecmp(ending, ".jpeg") == 0 ||
                    strcasecmp(ending, ".png") == 0);
}

static int is_shown(const struct dirent *entry) {
  return entry->d_name[0] != '.' && strcmp(entry->d_name, "__MACOSX") != 0;
}

/* alphasort() would follow the locale, and so the host. */
static int by_bytes(const struct dirent **a, const struct dirent **b) {
  return strcmp((*a)->d_name, (*b)->d_name);
}

static lk_status add_name(const listing *self, const char ***names, size_t count,
                          const char *name) {
  *names = (const char **)lk_arena_grow(self->arena, (void *)*names, count, sizeof **names);
  LK_ALLOCATED(*names);
  (*names)[count] = lk_arena_format(self->arena, "%s", name);
  LK_ALLOCATED((*names)[count]);
  return LK_OK;
}

static lk_status add_image(const listing *self, const char *file, int64_t label) {
  lk_image_folder *folder = self->folder;
  folder->labels = lk_arena_grow(self->arena, folder->labels, folder->count, sizeof label);
  LK_ALLOCATED(folder->labels);
  folder->labels[folder->count] = label;
  return add_name(self, &folder->files, folder->count++, file);
}

// NOLINTBEGIN(misc-no-recursion): to MAX_DEPTH at most.
static lk_status walk(listing *self, const char *within, int depth);

static lk_status visit(listing *self, const char *within, const struct dirent *entry, int depth) {
  lk_image_folder *folder = self->folder;
  lk_path inner = lk_path_of("%s%s%s", within, depth ? "/" : "", entry->d_name);
  bool is_folder = entry->d_type == DT_DIR;
  if (entry->d_type == DT_LNK || entry->d_type == DT_UNKNOWN)
    is_folder = lk_is_folder(lk_path_of("%s/%s", folder->path, inner.text).text);
  if (!is_folder) {
    if (!is_image(entry->d_name)) return LK_OK;
    self->loose_count += depth == 0;
    return add_image(self, inner.text, depth ? (int64_t)folder->class_count : -1);
  }
  size_t before = folder->count;
  LK_TRY(walk(self, inner.text, depth + 1));
  if (depth > 0 || folder->count == before) return LK_OK;
  return add_name(self, &folder->classes, folder->class_count++, entry->d_name);
}

static lk_status walk(listing *self, const char *within, int depth) {
  lk_path path = lk_path_of("%s/%s", self->folder->path, within);
  LK_REQUIRE(depth <= MAX_DEPTH, "%s is more than %d folders deep", path.text, MAX_DEPTH);
  struct dirent **entries = NULL;
  int count = scandir(path.text, &entries, is_shown, by_bytes);
  if (count < 0) return lk_fail_errno(LK_INVALID, "list", path.text);
  lk_status status = LK_OK;
  for (int i = 0; i < count; i++) {
    if (status == LK_OK) status = visit(self, within, entries[i], depth);
    free(entries[i]);
  }
  free((void *)entries);
  return status;
}
// NOLINTEND(misc-no-recursion)

static void drop_loose_images(lk_image_folder *folder) {
  size_t kept = 0;
  for (size_t i = 0; i < folder->count; i++) {
    if (folder->labels[i] < 0) continue;
    folder->files[kept] = folder->files[i];
    folder->labels[kept++] = folder->labels[i];
  }
  folder->count = kept;
}

lk_status lk_list_images(const char *path, lk_arena *arena, lk_image_folder *out) {
  char absolute[PATH_MAX];
  if (!realpath(path, absolute)) return lk_fail_errno(LK_INVALID, "find", path);
  *out = (lk_image_folder){.path = lk_arena_format(arena, "%s", absolute)};
  LK_ALLOCATED(out->path);
  listing self = {out, arena};
  LK_TRY(walk(&self, "", 0));
  if (out->class_count == 0 || self.loose_count == 0) return LK_OK;
  lk_notice("%s has %zu image(s) outside the classes' folders, which are left out", path,
            self.loose_count);
  drop_loose_images(out);
  return LK_OK;
}
