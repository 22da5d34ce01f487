/* Reading files by mapping them, and writing them whole or not at all. */
#ifndef LK_RUNTIME_FILE_H
#define LK_RUNTIME_FILE_H

#include "runtime/base.h"

#include <limits.h>
#include <stdio.h>

/* A path that is too long keeps PATH_MAX characters, which the system refuses by name. */
typedef struct lk_path {
  char text[PATH_MAX + 1];
} lk_path;

LK_PRINTF(1) lk_path lk_path_of(const char *format, ...);
lk_path lk_parent_of(const char *path);
bool lk_ends_with(const char *text, const char *ending);
bool lk_exists(const char *path);
bool lk_is_folder(const char *path);

/* Fails with "cannot ACTION PATH: " and errno's text. */
lk_status lk_fail_errno(lk_status status, const char *action, const char *path);

typedef struct lk_mapping {
  const unsigned char *data;
  size_t bytes;
  bool is_file; /* And not bytes that were made or received in memory. */
} lk_mapping;

/* A file that cannot be read is bad input: LK_INVALID. Unmapping accepts a zeroed mapping. */
lk_status lk_map_file(const char *path, lk_mapping *out);
void lk_unmap(lk_mapping *mapping);

/* Leaves the pages read so far to the system's cache, so that they stop counting for this process.
 * They can still be read. */
void lk_drop_pages(lk_mapping mapping);

/* Writes beside `path` and renames over it at the end. Errors are sticky until then. */
typedef struct lk_writer {
  FILE *file;
  lk_status status;
  lk_path path, draft;
} lk_writer;

void lk_writer_open(lk_writer *writer, const char *path);
void lk_writer_write(lk_writer *writer, const void *data, size_t bytes);
/* Syncs and renames if both the writer and `status` are LK_OK; otherwise removes the draft. */
lk_status lk_writer_close(lk_writer *writer, lk_status status);

lk_status lk_write_file(const char *path, const void *data, size_t bytes);

/* Renames, and syncs the folder so that the new name survives a power cut. */
lk_status lk_rename_durably(const char *from, const char *to);
/* Makes the parents too; a folder that exists is fine. */
lk_status lk_make_folder(const char *path);
/* Removes a file or a whole folder, following no links; one that is absent is fine. */
lk_status lk_remove_tree(const char *path);

#endif
