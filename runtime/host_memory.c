#include "runtime/host_memory.h"

#include "runtime/file.h"

#include <malloc.h>
#include <stdlib.h>
#include <string.h>

#define GROUPS "/sys/fs/cgroup"

/* The rest of the first line that starts with `key`, or "". */
static lk_path text_after(const char *path, const char *key) {
  lk_path rest = {""};
  FILE *file = fopen(path, "re");
  if (!file) return rest;
  for (lk_path line; !rest.text[0] && fgets(line.text, sizeof line.text, file);) {
    line.text[strcspn(line.text, "\n")] = '\0';
    if (strncmp(line.text, key, strlen(key)) == 0) rest = lk_path_of("%s", line.text + strlen(key));
  }
  fclose(file);
  return rest;
}

static size_t number_in(const char *folder, const char *name, const char *key, size_t fallback) {
  lk_path rest = text_after(lk_path_of("%s/%s", folder, name).text, key);
  char *end = NULL;
  size_t number = strtoull(rest.text, &end, 10);
  return end == rest.text ? fallback : number;
}

/* Cached files count against a limit too, but give way. */
static size_t left_of(size_t limit, const char *group, const char *own_key,
                      const char *shared_key) {
  size_t used =
      number_in(group, "memory.stat", own_key, 0) + number_in(group, "memory.stat", shared_key, 0);
  return limit - LK_MIN(used, limit);
}

/* In version 2 of control groups, any group above this process's may set the limit. */
static size_t left_in_groups(void) {
  size_t left = SIZE_MAX;
  lk_path group = lk_path_of(GROUPS "%s", text_after("/proc/self/cgroup", "0::").text);
  for (; strlen(group.text) >= strlen(GROUPS); group = lk_parent_of(group.text)) {
    size_t limit = number_in(group.text, "memory.max", "", SIZE_MAX);
    if (limit != SIZE_MAX) left = LK_MIN(left, left_of(limit, group.text, "anon ", "shmem "));
  }
  return left;
}

/* In version 1, a line such as "4:memory:/job" names the group. A container sees its own as the
 * root. */
static size_t left_in_old_group(void) {
  enum { MOST_CONTROLLERS = 32 };
  lk_path group = {GROUPS "/memory"};
  for (int number = 1; number <= MOST_CONTROLLERS; number++) {
    lk_path name = text_after("/proc/self/cgroup", lk_path_of("%d:memory:", number).text);
    lk_path own = lk_path_of(GROUPS "/memory%s", name.text);
    if (name.text[0] && lk_is_folder(own.text)) group = own;
  }
  size_t limit = number_in(group.text, "memory.stat", "hierarchical_memory_limit ", SIZE_MAX);
  return left_of(limit, group.text, "total_rss ", "total_shmem ");
}

size_t lk_available_memory(void) {
  size_t on_host = number_in("/proc", "meminfo", "MemAvailable:", SIZE_MAX >> 10) << 10;
  size_t in_groups = left_in_groups();
  size_t in_old_group = left_in_old_group();
  return LK_MIN(on_host, LK_MIN(in_groups, in_old_group));
}

lk_resident lk_resident_memory(void) {
  return (lk_resident){number_in("/proc/self", "status", "RssAnon:", 0) << 10,
                       number_in("/proc/self", "status", "RssFile:", 0) << 10};
}

void lk_trim_heap(void) {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}
