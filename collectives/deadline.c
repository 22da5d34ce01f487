#include "collectives/deadline.h"

#include <sched.h>
#include <time.h>

enum { SPINS = 200, NAP_NANOSECONDS = 100000 };
static const double yield_seconds = 0.02;

bool lk_keep_waiting(lk_deadline *deadline) {
  bool is_urgent = !deadline->is_urgent || *deadline->is_urgent;
  if (is_urgent && deadline->polls < SPINS) {
    deadline->polls++;
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
    return true;
  }
  double now = lk_seconds();
  if (deadline->started == 0) deadline->started = now;
  if (is_urgent && now - deadline->started < yield_seconds) {
    sched_yield();
    return true;
  }
  nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
  /* A job that was suspended as a whole, and woke later, has not been waiting all that time. */
  double overslept = lk_seconds() - now;
  if (overslept > 1) deadline->started += overslept;
  return deadline->limit == 0 || now - deadline->started < deadline->limit;
}
