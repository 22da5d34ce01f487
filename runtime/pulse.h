/* What each thread of this process is doing, for the watchdog to read. It tells slow from stuck:
 * a thread that begins or ends an activity has made progress. None of this allocates or locks. */
#ifndef LK_RUNTIME_PULSE_H
#define LK_RUNTIME_PULSE_H

#include "runtime/base.h"

/* In rising order of suspicion when a job stands still. */
typedef enum lk_doing {
  LK_RESTING,  /* Nobody expects anything of the thread. */
  LK_WAITING,  /* For other replicas, or for a device. What it does meanwhile is no progress. */
  LK_CALLING,  /* In a driver, which should return at once and may spin if it does not. */
  LK_WORKING,  /* Alive for as long as it uses the processor. */
  LK_FILING,   /* In a call to the file system, which may sleep for long. */
  LK_PREPARING /* Compiling, loading or connecting, when a driver's calls may take long too. */
} lk_doing;

typedef struct lk_activity {
  lk_doing doing;
  const char *what; /* A string that lives for ever. */
} lk_activity;

/* Returns the calling thread's activity so far, for lk_end_activity(). */
lk_activity lk_begin_activity(lk_doing doing, const char *what);
void lk_end_activity(lk_activity before);

static inline void lk_end_activity_at(const lk_activity *before) {
  lk_end_activity(*before);
}

/* An activity that lasts until the end of the enclosing block. */
#define LK_DOING(doing, what)                                                                      \
  __attribute__((cleanup(lk_end_activity_at), unused)) const lk_activity lk_done_before =          \
      lk_begin_activity(doing, what)

/* Tells of progress within an activity. */
void lk_pulse(void);

enum { LK_MAX_PULSES = 512 }; /* Further threads go unwatched. */

typedef struct lk_pulse_reading {
  lk_activity activity;
  uint64_t beats;
  double processor_seconds;
} lk_pulse_reading;

/* Reads thread `index`, from any thread. Returns false past the last. */
bool lk_read_pulse(int index, lk_pulse_reading *out);

#endif
