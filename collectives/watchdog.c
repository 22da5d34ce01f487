#include "collectives/watchdog.h"

#include "collectives/survey.h"
#include "collectives/ticker.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

static const double tick_seconds = 0.1;
/* A feeder judges at about the timeout, and knows better, so it goes first. */
static const double hunger_grace_seconds = 2.5;
static const double seconds_to_unwind = 1;

static lk_fatal_handler *fatal_handler;
static void *fatal_context;

void lk_set_fatal_handler(lk_fatal_handler *handler, void *context) {
  fatal_handler = handler;
  fatal_context = context;
}

enum { WATCHING, RULING, RULED };

struct lk_watchdog {
  lk_ticker ticker;
  _Atomic(const char *) fed_while;
  atomic_bool was_fed, has_escalated;

  atomic_int state;
  /* Fixed once the state is RULED. */
  char verdict[LK_VERDICT_BYTES];
  bool is_author;
  double delay;

  /* The thread's own. */
  double since_food, since_verdict;
  lk_survey survey;
};

/* ---- Verdicts ---- */

void lk_watchdog_rule(lk_world *world, const char *verdict, bool is_author, double delay) {
  struct lk_watchdog *dog = world->watchdog;
  int expected = WATCHING;
  if (!atomic_compare_exchange_strong(&dog->state, &expected, RULING)) return;
  snprintf(dog->verdict, sizeof dog->verdict, "%.450s. If it is only slow, raise --timeout",
           verdict);
  dog->is_author = is_author;
  dog->delay = delay;
  dog->state = RULED;
}

bool lk_watchdog_has_ruled(const lk_world *world) {
  return world->watchdog && world->watchdog->state == RULED;
}

bool lk_watchdog_is_author(const lk_world *world) {
  return lk_watchdog_has_ruled(world) && world->watchdog->is_author;
}

void lk_watchdog_escalate(lk_world *world) {
  struct lk_watchdog *dog = world->watchdog;
  if (fatal_handler && lk_watchdog_has_ruled(world) && !atomic_exchange(&dog->has_escalated, true))
    fatal_handler(dog->verdict, dog->is_author, fatal_context);
}

lk_status lk_world_check(const lk_world *world) {
  if (!world->broken) return LK_OK;
  if (lk_watchdog_has_ruled(world)) return lk_fail(LK_TIMEOUT, "%s", world->watchdog->verdict);
  return lk_fail(LK_TIMEOUT, "rank %d has lost touch with the others", world->rank);
}

/* ---- The thread ---- */

static void enforce(lk_world *world, double seconds) {
  struct lk_watchdog *dog = world->watchdog;
  dog->since_verdict += seconds;
  if (dog->since_verdict >= dog->delay) world->broken = true;
  if (dog->since_verdict >= dog->delay + seconds_to_unwind) lk_watchdog_escalate(world);
}

static void watch_feeder(lk_world *world, const char *doing, double seconds) {
  struct lk_watchdog *dog = world->watchdog;
  dog->since_food = atomic_exchange(&dog->was_fed, false) ? 0 : dog->since_food + seconds;
  if (dog->since_food < world->timeout + hunger_grace_seconds) return;
  lk_text text = {0};
  lk_text_add(&text, "", "rank %d on %s has been stuck %s for over %g s", world->rank,
              world->own_host.text, doing, world->timeout);
  lk_watchdog_rule(world, text.text, true, 0);
}

/* Without heartbeats, the others may be at slow work for all that this process knows. */
static void watch_process(lk_world *world, double seconds) {
  lk_report report = lk_take_survey(&world->watchdog->survey, world, seconds);
  double limit = world->timeout * (world->size > 1 ? LK_SLOW_WORK_TIMEOUTS : 1);
  if (report.has_waiter && report.still_seconds >= limit)
    lk_watchdog_rule(world, lk_describe_stall(world, &report, limit).text, true, 0);
}

static void tick(void *context, double seconds) {
  lk_world *world = context;
  const char *fed_while = world->watchdog->fed_while;
  if (lk_watchdog_has_ruled(world)) {
    enforce(world, seconds);
  } else if (fed_while && !world->broken) {
    watch_feeder(world, fed_while, seconds);
  } else {
    watch_process(world, seconds);
  }
}

lk_status lk_watchdog_start(lk_world *world) {
  world->watchdog = lk_calloc(1, sizeof *world->watchdog);
  LK_ALLOCATED(world->watchdog);
  return lk_ticker_start(&world->watchdog->ticker, tick_seconds, tick, world);
}

void lk_watchdog_stop(lk_world *world) {
  if (world->watchdog) lk_ticker_stop(&world->watchdog->ticker);
  free(world->watchdog);
  world->watchdog = NULL;
}

void lk_watchdog_expect_food(lk_world *world, const char *doing) {
  lk_watchdog_feed(world);
  world->watchdog->fed_while = doing;
}

void lk_watchdog_feed(lk_world *world) {
  world->watchdog->was_fed = true;
}

/* ---- Waiting ---- */

lk_activity lk_begin_wait(lk_world *world, const char *for_what) {
  world->waiters++;
  return lk_begin_activity(LK_WAITING, for_what);
}

void lk_end_wait(lk_world *world, lk_activity before) {
  lk_end_activity(before);
  world->waiters--;
}

static lk_status keep_polling(lk_world *world, lk_deadline deadline, lk_poll *poll, void *context) {
  for (bool is_done = false; !is_done;) {
    if (!lk_keep_waiting(&deadline)) world->broken = true;
    LK_TRY(lk_world_check(world));
    LK_TRY(poll(context, &is_done));
  }
  return LK_OK;
}

lk_status lk_wait_until(lk_world *world, lk_deadline deadline, const char *for_what, lk_poll *poll,
                        void *context) {
  lk_activity before = lk_begin_wait(world, for_what);
  bool is_done = false;
  lk_status status = poll(context, &is_done);
  if (status == LK_OK && !is_done) status = keep_polling(world, deadline, poll, context);
  lk_end_wait(world, before);
  return status;
}
