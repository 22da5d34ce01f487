/* The pace of polling. A waiter spins briefly, then yields, then sleeps, so that more ranks than
 * cores still move. */
#ifndef LK_COLLECTIVES_DEADLINE_H
#define LK_COLLECTIVES_DEADLINE_H

#include "runtime/base.h"

#include <stdatomic.h>

/* Looks once, without blocking. */
typedef lk_status lk_poll(void *context, bool *is_done);

/* Zero all but the first two. */
typedef struct lk_deadline {
  double limit; /* In seconds. 0 is none, which leaves the wait to the watchdog. */
  /* Optional. While it is false the waiter only sleeps, and leaves its core to the kernels. */
  const atomic_bool *is_urgent;
  double started;
  int polls;
} lk_deadline;

/* Pauses between two polls. Returns false once the limit has passed. */
bool lk_keep_waiting(lk_deadline *deadline);

#endif
