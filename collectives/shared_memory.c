#include "collectives/shared_memory.h"

#include "runtime/file.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { HUGE_PAGE = 2 << 20 };

/* Older C libraries do not name these. Linux has the first since 5.14. Since 6.1 the second gives
 * shared memory huge pages, even where transparent ones are off for it. */
enum { ADVICE_POPULATE_WRITE = 23, ADVICE_COLLAPSE = 25 };

size_t lk_shared_size(size_t bytes) {
  return bytes < HUGE_PAGE ? LK_MAX(bytes, 1) : lk_round_up(bytes, HUGE_PAGE);
}

/* A huge page needs an address that is aligned as its place in the file is. */
static void *map_aligned(int descriptor, size_t bytes) {
  size_t page = (size_t)sysconf(_SC_PAGESIZE);
  size_t span = lk_round_up(bytes, page);
  char *area = mmap(NULL, span + HUGE_PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (area == MAP_FAILED) return NULL;
  size_t lead = lk_round_up((uintptr_t)area, HUGE_PAGE) - (uintptr_t)area;
  char *memory =
      mmap(area + lead, span, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0);
  if (memory == MAP_FAILED) {
    munmap(area, span + HUGE_PAGE);
    return NULL;
  }
  if (lead) munmap(area, lead);
  munmap(memory + span, HUGE_PAGE - lead);
  return memory;
}

/* Collapsing fills a huge page's holes, but wants one small page to be there. It is only a hint. */
static void prefer_huge_pages(char *memory, size_t bytes) {
  if (bytes < HUGE_PAGE) return;
  for (size_t offset = 0; offset < bytes; offset += HUGE_PAGE)
    madvise(memory + offset, 1, ADVICE_POPULATE_WRITE);
  madvise(memory, bytes, ADVICE_COLLAPSE);
}

lk_status lk_shared_fill(void *memory, size_t bytes, lk_range part) {
  size_t begin = LK_MIN(lk_round_up(part.begin, HUGE_PAGE), lk_shared_size(bytes));
  size_t end = LK_MIN(lk_round_up(part.end, HUGE_PAGE), lk_shared_size(bytes));
  if (begin == end) return LK_OK;
  prefer_huge_pages((char *)memory + begin, end - begin);
  /* An older system does not know the advice, and hands out each page at its first use. */
  if (madvise((char *)memory + begin, end - begin, ADVICE_POPULATE_WRITE) == 0 || errno == EINVAL)
    return LK_OK;
  return lk_fail(LK_NO_MEMORY, "cannot reserve %zu MiB of shared memory", bytes >> 20);
}

lk_status lk_shared_create(size_t bytes, lk_shared_handle *out) {
  bytes = lk_shared_size(bytes);
  *out = (lk_shared_handle){.descriptor = -1};
  int descriptor = memfd_create("lockstep", MFD_CLOEXEC);
  if (descriptor < 0) return lk_fail_errno(LK_NO_MEMORY, "create", "shared memory");
  struct stat facts;
  /* Asking for more than there is would not fail, but wake the out-of-memory killer. */
  bool fits = bytes / (size_t)sysconf(_SC_PAGESIZE) < (size_t)sysconf(_SC_PHYS_PAGES);
  if (!fits || fstat(descriptor, &facts) != 0 || ftruncate(descriptor, (off_t)bytes) != 0) {
    close(descriptor);
    return lk_fail(LK_NO_MEMORY, "cannot reserve %zu MiB of shared memory", bytes >> 20);
  }
  *out = (lk_shared_handle){getpid(), descriptor, facts.st_dev, facts.st_ino};
  return LK_OK;
}

void lk_shared_close(const lk_shared_handle *handle) {
  if (handle->descriptor >= 0) close((int)handle->descriptor);
}

lk_status lk_shared_map(const lk_shared_handle *handle, size_t bytes, void **out) {
  *out = NULL;
  lk_path path = lk_path_of("/proc/%" PRId64 "/fd/%" PRId64, handle->process, handle->descriptor);
  /* In another process-id namespace the same path names some other file: look before opening. */
  struct stat facts;
  if (stat(path.text, &facts) != 0 || facts.st_dev != handle->device ||
      facts.st_ino != handle->inode)
    return lk_fail(LK_FAILED, "the shared memory of process %" PRId64 " is out of reach",
                   handle->process);
  int descriptor = open(path.text, O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return lk_fail_errno(LK_FAILED, "open", path.text);
  *out = map_aligned(descriptor, lk_shared_size(bytes));
  lk_status status = *out ? LK_OK : lk_fail_errno(LK_NO_MEMORY, "map", "shared memory");
  close(descriptor);
  return status;
}
