#ifndef LK_RUNTIME_HOST_MEMORY_H
#define LK_RUNTIME_HOST_MEMORY_H

#include "runtime/base.h"

/* How many more bytes this process and its neighbours can fill before the host, or the limit of
 * their container or batch job, runs out. SIZE_MAX if the system does not say. */
size_t lk_available_memory(void);

/* What this process has in memory: its own pages, and those of files, its libraries among them. */
typedef struct lk_resident {
  size_t own, files;
} lk_resident;
lk_resident lk_resident_memory(void);

/* Hands freed memory back to the system. */
void lk_trim_heap(void);

#endif
