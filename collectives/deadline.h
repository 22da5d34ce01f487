/* Polling with a time limit. A waiter spins briefly, then yields, then sleeps, so that more ranks
 * than cores still move. */
#ifndef LK_COLLECTIVES_DEADLINE_H
#define LK_COLLECTIVES_DEADLINE_H

#include "runtime/base.h"

typedef struct lk_deadline {
  double limit; /* In seconds. Set this and zero the rest. */
  double started;
  int polls;
} lk_deadline;

/* Pauses between two polls. Returns false once the limit has passed. */
bool lk_keep_waiting(lk_deadline *deadline);

#endif
