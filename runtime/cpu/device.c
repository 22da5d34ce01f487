#include "runtime/device.h"

#include <string.h>
#include <sys/mman.h>

lk_status lk_alloc_pages(size_t bytes, void **out) {
  bytes = LK_MAX(bytes, 1);
  void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *out = memory == MAP_FAILED ? NULL : memory;
  if (!*out) return lk_fail(LK_NO_MEMORY, "cannot reserve %zu MiB of memory", bytes >> 20);
  madvise(memory, bytes, MADV_HUGEPAGE); /* Only a hint. */
  return LK_OK;
}

void lk_free_pages(void *memory, size_t bytes) {
  if (memory) munmap(memory, LK_MAX(bytes, 1));
}

/* The system may promise more memory than it has, so only an allocation can tell. */
static lk_status require_room(lk_device *device, size_t bytes) {
  return LK_OK;
}

static lk_status alloc(lk_device *device, size_t bytes, void **out) {
  return lk_alloc_pages(bytes, out);
}

static void release(lk_device *device, void *memory, size_t bytes) {
  lk_free_pages(memory, bytes);
}

static lk_status copy(lk_device *device, lk_lane lane, void *to, const void *from, size_t bytes) {
  if (bytes) memcpy(to, from, bytes);
  return LK_OK;
}

static lk_status already_ordered(lk_device *device, lk_lane lane, int event) {
  return LK_OK;
}

static lk_status already_done(lk_device *device) {
  return LK_OK;
}

lk_device lk_cpu_device(int threads) {
  return (lk_device){.name = "cpu",
                     .is_host = true,
                     .threads = threads,
                     .require_room = require_room,
                     .alloc = alloc,
                     .release = release,
                     .alloc_staging = alloc,
                     .release_staging = release,
                     .copy = copy,
                     .record = already_ordered,
                     .wait = already_ordered,
                     .synchronize = already_done};
}
