#include "launch/signals.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

static atomic_bool was_signalled;
static lk_trainer *_Atomic listener;
static atomic_int running_handlers; /* They may run on any thread. */

static void note_signal(int number) {
  atomic_fetch_add(&running_handlers, 1);
  atomic_store(&was_signalled, true);
  lk_trainer *trainer = atomic_load(&listener);
  if (trainer) lk_trainer_request_stop(trainer);
  atomic_fetch_sub(&running_handlers, 1);
}

/* A second interrupt takes its usual course. A second SIGTERM must not: a scheduler sends one to
 * every process, and mpirun then sends its own. */
void catch_signals(void) {
  struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESTART};
  sigaction(SIGUSR1, &action, NULL);
  sigaction(SIGTERM, &action, NULL);
  action.sa_flags = (int)(SA_RESTART | SA_RESETHAND);
  sigaction(SIGINT, &action, NULL);
  /* A limit on a file's size then fails the write, which is reported, and does not end the process.
   */
  signal(SIGXFSZ, SIG_IGN);
}

void pass_signals_to(lk_trainer *trainer) {
  atomic_store(&listener, trainer);
  if (trainer && atomic_load(&was_signalled)) lk_trainer_request_stop(trainer);
  while (atomic_load(&running_handlers) > 0) {
  }
}
