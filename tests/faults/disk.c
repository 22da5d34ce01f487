#include "tests/faults/disk.h"

#include "runtime/arena.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
FILE *__real_fopen(const char *path, const char *mode);
size_t __real_fwrite(const void *data, size_t size, size_t count, FILE *file);
int __real_fflush(FILE *file);
int __real_fclose(FILE *file);
int __real_ftruncate(int descriptor, off_t length);
int __real_rename(const char *from, const char *to);
int __real_mkdir(const char *path, mode_t mode);
int __real_remove(const char *path);

/* A file or folder, as it was when last synced. */
typedef struct node {
  ino_t inode;
  bool is_folder;
  lk_mapping bytes;
  struct entry {
    const char *name;
    struct node *node;
    struct entry *next;
  } *entries;
  struct node *older;
} node;

static struct {
  lk_path folder, failed;
  disk_fault fault;
  int calls;
  void (*before_call)(void);
  lk_arena arena;
  node *nodes, *root;
} disk;

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool background_is_held;

/* These run on any thread, where a test's own assertions cannot. */
static void insist(bool condition, const char *path) {
  if (condition) return;
  perror(path);
  abort();
}

static void *remember(size_t bytes) {
  void *memory = lk_arena_alloc(&disk.arena, bytes, 1);
  insist(memory, "the test's disk");
  return memory;
}

/* The system reuses inodes, so each creation makes a new node, which hides the older ones. */
static node *note_creation(const char *path) {
  struct stat facts;
  insist(stat(path, &facts) == 0, path);
  node *made = remember(sizeof *made);
  *made = (node){facts.st_ino, S_ISDIR(facts.st_mode), .older = disk.nodes};
  return disk.nodes = made;
}

static node *node_at(const char *path) {
  struct stat facts;
  insist(stat(path, &facts) == 0, path);
  node *found = disk.nodes;
  while (found && found->inode != facts.st_ino)
    found = found->older;
  return found ? found : note_creation(path);
}

static struct entry *entries_in(const char *path) {
  struct entry *entries = NULL;
  DIR *folder = opendir(path);
  insist(folder, path);
  for (struct dirent *each = NULL; (each = readdir(folder));) {
    if (each->d_name[0] == '.') continue;
    struct entry *added = remember(sizeof *added);
    *added = (struct entry){lk_arena_format(&disk.arena, "%s", each->d_name),
                            node_at(lk_path_of("%s/%s", path, each->d_name).text), entries};
    entries = added;
  }
  closedir(folder);
  return entries;
}

static void note_sync(const char *path) {
  node *synced = node_at(path);
  lk_mapping file;
  if (synced->is_folder) {
    synced->entries = entries_in(path);
  } else if (lk_map_file(path, &file) == LK_OK) {
    synced->bytes = (lk_mapping){memcpy(remember(file.bytes), file.data, file.bytes), file.bytes};
    lk_unmap(&file);
  }
}

// NOLINTNEXTLINE(misc-no-recursion): a run is three folders deep.
static void copy_node(const node *from, power_cut kind, const char *path, const char *copy) {
  if (from->is_folder) {
    insist(__real_mkdir(copy, 0700) == 0, copy);
    for (const struct entry *each = kind == ONLY_SYNCED ? from->entries : entries_in(path); each;
         each = each->next)
      copy_node(each->node, kind, lk_path_of("%s/%s", path, each->name).text,
                lk_path_of("%s/%s", copy, each->name).text);
    return;
  }
  int file = open(copy, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
  insist(file >= 0 && write(file, from->bytes.bytes ? from->bytes.data : (const void *)"",
                            from->bytes.bytes) == (ssize_t)from->bytes.bytes,
         copy);
  struct stat facts;
  if (kind == LENGTHS_AHEAD)
    insist(stat(path, &facts) == 0 && __real_ftruncate(file, facts.st_size) == 0, copy);
  close(file);
}

void copy_after_power_cut(power_cut kind, const char *copy) {
  copy_node(disk.root, kind, disk.folder.text, copy);
}

void watch_disk(const char *folder, disk_fault fault, void (*before_call)(void)) {
  insist(realpath(folder, disk.folder.text), folder);
  disk.failed.text[0] = '\0';
  disk.fault = fault;
  disk.calls = 0;
  disk.before_call = before_call;
  disk.root = note_creation(folder);
}

const char *stop_watching_disk(void) {
  disk.folder.text[0] = '\0';
  disk.nodes = NULL;
  lk_arena_free(&disk.arena);
  return disk.failed.text;
}

void hold_background(bool is_held) {
  atomic_store(&background_is_held, is_held);
}

static lk_path path_of(int descriptor) {
  lk_path path = {""};
  if (readlink(lk_path_of("/proc/self/fd/%d", descriptor).text, path.text, PATH_MAX) < 0)
    path.text[0] = '\0';
  return path;
}

typedef struct call {
  bool is_watched, fails;
} call;

/* Watched calls take turns, so that a copy sees no change half made. */
static call begin_call(const char *name, const char *path) {
  if (!disk.folder.text[0] || strncmp(path, disk.folder.text, strlen(disk.folder.text)) != 0)
    return (call){0};
  bool in_background = gettid() != getpid();
  while (in_background && atomic_load(&background_is_held))
    usleep(1000);
  pthread_mutex_lock(&turn);
  if (disk.before_call) disk.before_call();
  bool fails = in_background == disk.fault.in_background && ++disk.calls == disk.fault.call;
  if (fails) disk.failed = lk_path_of("%s %s", name, path);
  return (call){true, fails};
}

static int end_call(call self, int result) {
  if (self.is_watched) pthread_mutex_unlock(&turn);
  if (self.fails) errno = disk.fault.error;
  return self.fails ? -1 : result;
}

FILE *__wrap_fopen(const char *path, const char *mode) {
  call self = mode[0] == 'r' ? (call){0} : begin_call("open", path);
  bool is_new = self.is_watched && !lk_exists(path);
  FILE *file = self.fails ? NULL : __real_fopen(path, mode);
  if (file && is_new) note_creation(path);
  end_call(self, 0);
  return file;
}

size_t __wrap_fwrite(const void *data, size_t size, size_t count, FILE *file) {
  call self = begin_call("write", path_of(fileno(file)).text);
  size_t written = __real_fwrite(data, size, self.fails ? count / 2 : count, file);
  end_call(self, 0);
  return written;
}

int __wrap_fflush(FILE *file) {
  call self = begin_call("write", path_of(fileno(file)).text);
  if (self.fails) __fpurge(file);
  return end_call(self, __real_fflush(file));
}

int __wrap_fclose(FILE *file) {
  call self = __fwritable(file) ? begin_call("close", path_of(fileno(file)).text) : (call){0};
  return end_call(self, __real_fclose(file));
}

/* Only this disk needs to know, and the real one is slow. */
int __wrap_fsync(int descriptor) {
  lk_path path = path_of(descriptor);
  call self = begin_call("sync", path.text);
  if (self.is_watched && !self.fails) note_sync(path.text);
  return end_call(self, 0);
}

int __wrap_ftruncate(int descriptor, off_t length) {
  call self = begin_call("truncate", path_of(descriptor).text);
  return end_call(self, self.fails ? -1 : __real_ftruncate(descriptor, length));
}

int __wrap_rename(const char *from, const char *to) {
  call self = begin_call("rename", to);
  return end_call(self, self.fails ? -1 : __real_rename(from, to));
}

int __wrap_mkdir(const char *path, mode_t mode) {
  call self = begin_call("make", path);
  int result = self.fails ? -1 : __real_mkdir(path, mode);
  if (self.is_watched && result == 0) note_creation(path);
  return end_call(self, result);
}

int __wrap_remove(const char *path) {
  call self = begin_call("remove", path);
  return end_call(self, self.fails ? -1 : __real_remove(path));
}
// NOLINTEND(bugprone-reserved-identifier)
