#include "runtime/file.h"

#include "runtime/pulse.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <libgen.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

lk_path lk_path_of(const char *format, ...) {
  lk_path path;
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(path.text, sizeof path.text, format, arguments);
  va_end(arguments);
  return path;
}

lk_path lk_parent_of(const char *path) {
  lk_path copy = lk_path_of("%s", path);
  return lk_path_of("%s", dirname(copy.text));
}

bool lk_ends_with(const char *text, const char *ending) {
  size_t length = strlen(text);
  return length >= strlen(ending) && strcasecmp(text + length - strlen(ending), ending) == 0;
}

bool lk_exists(const char *path) {
  return access(path, F_OK) == 0;
}

bool lk_is_folder(const char *path) {
  struct stat facts;
  return stat(path, &facts) == 0 && S_ISDIR(facts.st_mode);
}

lk_status lk_fail_errno(lk_status status, const char *action, const char *path) {
  return lk_fail(status, "cannot %s %s: %s", action, path, strerror(errno));
}

static lk_status map_descriptor(int descriptor, const char *path, lk_mapping *out) {
  struct stat facts;
  if (fstat(descriptor, &facts) != 0) return lk_fail_errno(LK_INVALID, "read", path);
  LK_REQUIRE(S_ISREG(facts.st_mode), "%s is not a regular file", path);
  LK_REQUIRE(facts.st_size > 0, "%s is empty", path);
  void *data = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (data == MAP_FAILED) return lk_fail_errno(LK_NO_MEMORY, "map", path);
  *out = (lk_mapping){data, (size_t)facts.st_size, true};
  return LK_OK;
}

lk_status lk_map_file(const char *path, lk_mapping *out) {
  LK_DOING(LK_FILING, "a read from the disk");
  *out = (lk_mapping){0};
  int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return lk_fail_errno(LK_INVALID, "read", path);
  lk_status status = map_descriptor(descriptor, path, out);
  close(descriptor);
  return status;
}

void lk_unmap(lk_mapping *mapping) {
  if (mapping->data) munmap((void *)mapping->data, mapping->bytes);
  *mapping = (lk_mapping){0};
}

void lk_drop_pages(lk_mapping mapping) {
  if (mapping.is_file) madvise((void *)mapping.data, mapping.bytes, MADV_DONTNEED);
}

void lk_writer_open(lk_writer *writer, const char *path) {
  LK_DOING(LK_FILING, "a write to the disk");
  writer->path = lk_path_of("%s", path);
  writer->draft = lk_path_of("%s.partial", path);
  writer->file = fopen(writer->draft.text, "wbe");
  writer->status = writer->file ? LK_OK : lk_fail_errno(LK_IO, "write", path);
}

void lk_writer_write(lk_writer *writer, const void *data, size_t bytes) {
  LK_DOING(LK_FILING, "a write to the disk");
  if (writer->status == LK_OK && bytes && fwrite(data, 1, bytes, writer->file) != bytes)
    writer->status = lk_fail_errno(LK_IO, "write", writer->path.text);
}

lk_status lk_writer_close(lk_writer *writer, lk_status status) {
  LK_DOING(LK_FILING, "a write to the disk");
  if (status == LK_OK) status = writer->status;
  if (!writer->file) return status;
  if (status == LK_OK && (fflush(writer->file) != 0 || fsync(fileno(writer->file)) != 0))
    status = lk_fail_errno(LK_IO, "write", writer->path.text);
  if (fclose(writer->file) != 0 && status == LK_OK)
    status = lk_fail_errno(LK_IO, "close", writer->path.text);
  writer->file = NULL;
  if (status == LK_OK) status = lk_rename_durably(writer->draft.text, writer->path.text);
  if (status != LK_OK) unlink(writer->draft.text);
  return status;
}

lk_status lk_write_file(const char *path, const void *data, size_t bytes) {
  lk_writer writer;
  lk_writer_open(&writer, path);
  lk_writer_write(&writer, data, bytes);
  return lk_writer_close(&writer, LK_OK);
}

static lk_status sync_parent(const char *path) {
  lk_path folder = lk_parent_of(path);
  int descriptor = open(folder.text, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return lk_fail_errno(LK_IO, "open", folder.text);
  /* Some file systems cannot sync a folder, and say so with EINVAL. */
  bool synced = fsync(descriptor) == 0 || errno == EINVAL;
  lk_status status = synced ? LK_OK : lk_fail_errno(LK_IO, "sync", folder.text);
  close(descriptor);
  return status;
}

lk_status lk_rename_durably(const char *from, const char *to) {
  LK_DOING(LK_FILING, "a write to the disk");
  if (rename(from, to) != 0) return lk_fail_errno(LK_IO, "rename to", to);
  return sync_parent(to);
}

lk_status lk_make_folder(const char *path) {
  LK_DOING(LK_FILING, "a write to the disk");
  lk_path partial = lk_path_of("%s", path);
  size_t length = strlen(partial.text);
  for (size_t end = 1; end <= length; end++) {
    if (end < length && path[end] != '/') continue;
    partial.text[end] = '\0';
    if (!lk_is_folder(partial.text)) {
      int error = mkdir(partial.text, 0777) == 0 ? 0 : errno;
      if (error && !lk_is_folder(partial.text))
        return lk_fail(LK_IO, "cannot make the folder %s: %s", partial.text, strerror(error));
      LK_TRY(sync_parent(partial.text));
    }
    partial.text[end] = path[end];
  }
  return LK_OK;
}

static int remove_entry(const char *path, const struct stat *facts, int kind, struct FTW *walk) {
  return remove(path);
}

lk_status lk_remove_tree(const char *path) {
  LK_DOING(LK_FILING, "a write to the disk");
  enum { OPEN_FOLDERS = 8 };
  if (nftw(path, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS) != 0 && errno != ENOENT)
    return lk_fail_errno(LK_IO, "remove", path);
  return LK_OK;
}
