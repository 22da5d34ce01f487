/* Memory that processes on one host map together. It is an anonymous file, so it takes no room
 * in /dev/shm and nothing stays behind when the processes die. */
#ifndef LK_COLLECTIVES_SHARED_MEMORY_H
#define LK_COLLECTIVES_SHARED_MEMORY_H

#include "runtime/base.h"

/* What another process needs in order to find the memory. */
typedef struct lk_shared_handle {
  int64_t process, descriptor;
  uint64_t device, inode;
} lk_shared_handle;

/* Makes zeroed memory that has no pages yet. Close the handle once every process has mapped it. */
lk_status lk_shared_create(size_t bytes, lk_shared_handle *out);
void lk_shared_close(const lk_shared_handle *handle);

/* Release `*out` with lk_free_pages(), giving lk_shared_size(bytes). */
lk_status lk_shared_map(const lk_shared_handle *handle, size_t bytes, void **out);
size_t lk_shared_size(size_t bytes);

/* Gives pages to a part of a mapping of `bytes`, and keeps its contents. Parts that meet leave no
 * page out, and take none twice. */
lk_status lk_shared_fill(void *memory, size_t bytes, lk_range part);

#endif
