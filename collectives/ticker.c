#include "collectives/ticker.h"

#include <math.h>
#include <string.h>
#include <time.h>

/* A longer gap between two ticks is taken for a suspension. */
static const double longest_gap = 1;

static void *run(void *argument) {
  lk_ticker *self = argument;
  pthread_setname_np(pthread_self(), "watchdog");
  for (double last = lk_seconds();;) {
    double whole = 0;
    double fraction = modf(lk_seconds() + self->interval, &whole);
    struct timespec until = {(time_t)whole, (long)(fraction * 1e9)};
    if (sem_clockwait(&self->stop, CLOCK_MONOTONIC, &until) == 0) return NULL;
    double now = lk_seconds();
    self->tick(self->context, LK_MIN(now - last, longest_gap));
    last = now;
  }
}

lk_status lk_ticker_start(lk_ticker *ticker, double interval, lk_tick *tick, void *context) {
  *ticker = (lk_ticker){.interval = interval, .tick = tick, .context = context};
  sem_init(&ticker->stop, 0, 0);
  int error = pthread_create(&ticker->thread, NULL, run, ticker);
  if (error) return lk_fail(LK_FAILED, "cannot start the watchdog: %s", strerror(error));
  ticker->is_running = true;
  return LK_OK;
}

void lk_ticker_stop(lk_ticker *ticker) {
  if (!ticker->is_running) return;
  sem_post(&ticker->stop);
  pthread_join(ticker->thread, NULL);
  sem_destroy(&ticker->stop);
  ticker->is_running = false;
}
