/* A TensorBoard event file. Each launch of a run writes its own. */
#ifndef LK_TRAINER_EVENTS_H
#define LK_TRAINER_EVENTS_H

#include "runtime/file.h"

#include <lockstep/train.h>

/* A zeroed one is closed, and takes no notice of what it is given. */
typedef struct lk_events {
  FILE *file;
  lk_path path;
} lk_events;

/* The launch goes on after `step`. */
lk_status lk_events_open(lk_events *events, const char *folder, int64_t step);
lk_status lk_events_log_step(lk_events *events, const lk_progress *progress);
lk_status lk_events_log_evaluation(lk_events *events, const lk_progress *progress);
void lk_events_close(lk_events *events);

#endif
