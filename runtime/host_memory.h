#ifndef LK_RUNTIME_HOST_MEMORY_H
#define LK_RUNTIME_HOST_MEMORY_H

#include "runtime/base.h"

/* How many more bytes this process and its neighbours can fill before the host, or the limit of
 * their container or batch job, runs out. SIZE_MAX if the system does not say. */
size_t lk_available_memory(void);

#endif
