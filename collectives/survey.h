/* Whether a part of the job is moving, and if not, which rank is to blame. */
#ifndef LK_COLLECTIVES_SURVEY_H
#define LK_COLLECTIVES_SURVEY_H

#include "collectives/world.h"
#include "runtime/pulse.h"

/* Work that is slow but shows life gets this many timeouts between two signs of progress. */
enum { LK_SLOW_WORK_TIMEOUTS = 10 };

/* Where a process is. It travels in heartbeats, so it holds no pointer. */
typedef struct lk_sighting {
  int rank;
  lk_doing doing;
  int64_t step, collective;
  char what[48], collective_name[24];
} lk_sighting;

/* Of one process, or of several. */
typedef struct lk_report {
  double still_seconds; /* Since the last progress. */
  bool has_waiter;      /* Standing still is no fault unless somebody waits. */
  bool is_tie;          /* Another rank is as likely to be at fault as the suspect. */
  lk_sighting suspect;
} lk_report;

/* What a watcher remembers of this process's threads. Start with a zeroed one. */
typedef struct lk_survey {
  double since_beat, still_seconds;
  lk_pulse_reading threads[LK_MAX_PULSES];
} lk_survey;

/* Looks at this process again, `seconds` after the last look. */
lk_report lk_take_survey(lk_survey *survey, const lk_world *world, double seconds);

void lk_merge_reports(lk_report *into, const lk_report *other);

/* These put the finding in words. `own` is the process that has noticed the silence. */
lk_text lk_describe_stall(const lk_world *world, const lk_report *report, double seconds);
lk_text lk_describe_silence(const lk_world *world, int silent_rank, const lk_sighting *own);

#endif
