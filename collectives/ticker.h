/* A thread that calls one function at intervals. */
#ifndef LK_COLLECTIVES_TICKER_H
#define LK_COLLECTIVES_TICKER_H

#include "runtime/base.h"

#include <pthread.h>
#include <semaphore.h>

/* `seconds` have passed since the last call. Time for which the process was suspended does not
 * count, so a job that is stopped as a whole and continued later blames nobody. */
typedef void lk_tick(void *context, double seconds);

typedef struct lk_ticker {
  bool is_running;
  double interval;
  lk_tick *tick;
  void *context;
  pthread_t thread;
  sem_t stop;
} lk_ticker;

/* The ticker must stay where it is. Stopping waits for the thread, and accepts a zeroed ticker. */
lk_status lk_ticker_start(lk_ticker *ticker, double interval, lk_tick *tick, void *context);
void lk_ticker_stop(lk_ticker *ticker);

#endif
