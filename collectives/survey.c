#include "collectives/survey.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* The share of a core above which a thread counts as computing. */
static const double least_busy_share = 0.01;

static bool shows_life(const lk_pulse_reading *now, const lk_pulse_reading *before,
                       double seconds) {
  lk_doing doing = now->activity.doing;
  if (doing == LK_FILING || doing == LK_PREPARING) return true;
  return doing == LK_WORKING &&
         now->processor_seconds - before->processor_seconds > least_busy_share * seconds;
}

static lk_sighting sighting_of(const lk_world *world, lk_activity activity) {
  lk_sighting own = {world->rank, activity.doing, world->step, world->collective};
  const char *what = activity.what ? activity.what : "";
  /* A driver's call comes with its arguments. */
  snprintf(own.what, sizeof own.what, "%.*s", (int)strcspn(what, "("), what);
  snprintf(own.collective_name, sizeof own.collective_name, "%s", world->collective_name);
  return own;
}

lk_report lk_take_survey(lk_survey *survey, const lk_world *world, double seconds) {
  bool has_beaten = false;
  bool is_alive = false;
  bool has_waiter = world->waiters > 0;
  lk_activity foremost = {LK_RESTING, NULL};
  lk_pulse_reading now;
  for (int thread = 0; lk_read_pulse(thread, &now); thread++) {
    has_beaten |= now.beats != survey->threads[thread].beats;
    is_alive |= shows_life(&now, &survey->threads[thread], seconds);
    has_waiter |= now.activity.doing == LK_CALLING;
    if (now.activity.doing > foremost.doing) foremost = now.activity;
    survey->threads[thread] = now;
  }
  survey->since_beat = has_beaten ? 0 : survey->since_beat + seconds;
  bool is_excused = is_alive && survey->since_beat < (LK_SLOW_WORK_TIMEOUTS - 1) * world->timeout;
  survey->still_seconds = has_beaten || is_excused ? 0 : survey->still_seconds + seconds;
  return (lk_report){survey->still_seconds, has_waiter, false, sighting_of(world, foremost)};
}

/* Positive if `a` is the likelier cause. A rank that waits for nobody comes first. Then comes the
 * one furthest behind, since a driver's call can also block on another rank's account. */
static int compare_suspects(const lk_sighting *a, const lk_sighting *b) {
  bool a_is_free = a->doing > LK_CALLING;
  bool b_is_free = b->doing > LK_CALLING;
  if (a_is_free != b_is_free) return a_is_free ? 1 : -1;
  if (a->step != b->step) return a->step < b->step ? 1 : -1;
  if (a->collective != b->collective) return a->collective < b->collective ? 1 : -1;
  return (int)a->doing - (int)b->doing;
}

void lk_merge_reports(lk_report *into, const lk_report *other) {
  into->still_seconds = LK_MIN(into->still_seconds, other->still_seconds);
  into->has_waiter |= other->has_waiter;
  int order = compare_suspects(&other->suspect, &into->suspect);
  if (order == 0) into->is_tie = true;
  if (order <= 0) return;
  into->suspect = other->suspect;
  into->is_tie = other->is_tie;
}

static void add_whereabouts(lk_text *text, const lk_sighting *seen) {
  bool waits = seen->doing == LK_WAITING;
  lk_text_add(text, " ", "%s %s", waits ? "waits for" : "is in", seen->what);
  if (seen->step) {
    lk_text_add(text, " ", "at step %" PRId64, seen->step);
  } else {
    lk_text_add(text, " ", "before any training step");
  }
  if (seen->collective)
    lk_text_add(text, ", ", "having reached collective %" PRId64 " (%s)", seen->collective,
                seen->collective_name);
}

lk_text lk_describe_stall(const lk_world *world, const lk_report *report, double seconds) {
  const lk_sighting *suspect = &report->suspect;
  const char *host = lk_world_host(world, suspect->rank);
  lk_text text = {0};
  if (report->is_tie && suspect->doing <= LK_CALLING) {
    lk_text_add(&text, "", "no rank has made progress for %g s, and none is behind all others.",
                seconds);
    lk_text_add(&text, " ", "Rank %d on %s", suspect->rank, host);
  } else {
    lk_text_add(&text, "", "rank %d on %s has made no progress for %g s. It", suspect->rank, host,
                seconds);
  }
  add_whereabouts(&text, suspect);
  return text;
}

lk_text lk_describe_silence(const lk_world *world, int silent_rank, const lk_sighting *own) {
  lk_text text = {0};
  lk_text_add(&text, "", "rank %d on %s has been silent for %g s: it is stopped, dead or cut off.",
              silent_rank, lk_world_host(world, silent_rank), world->timeout);
  lk_text_add(&text, " ", "The job");
  add_whereabouts(&text, own);
  return text;
}
