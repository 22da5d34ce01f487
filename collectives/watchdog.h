/* The watchdog bounds every wait of a process. Waits have no deadlines of their own: they last
 * until it gives a verdict. Its thread calls no library, so it runs whatever else is stuck.
 *
 * By itself it sees only this process. While another thread that knows more feeds it (the roll call
 * at start-up, then the heartbeats), that thread judges, and the watchdog watches that thread. */
#ifndef LK_COLLECTIVES_WATCHDOG_H
#define LK_COLLECTIVES_WATCHDOG_H

#include "collectives/deadline.h"
#include "collectives/world.h"
#include "runtime/pulse.h"

enum { LK_VERDICT_BYTES = 512 };

/* Stopping accepts a world that has none. */
lk_status lk_watchdog_start(lk_world *world);
void lk_watchdog_stop(lk_world *world);

/* From now on it expects feeding, and otherwise reports that the process is stuck `doing` that.
 * NULL makes it judge by itself again. */
void lk_watchdog_expect_food(lk_world *world, const char *doing);
void lk_watchdog_feed(lk_world *world);

/* Ends the job; the first verdict stands. After `delay` seconds every wait fails with it, and soon
 * after that the fatal handler is called. Only a verdict's author reports it. */
void lk_watchdog_rule(lk_world *world, const char *verdict, bool is_author, double delay);
bool lk_watchdog_has_ruled(const lk_world *world);
bool lk_watchdog_is_author(const lk_world *world);

/* Calls the fatal handler now if there is a verdict, where no error can be returned. */
void lk_watchdog_escalate(lk_world *world);

/* LK_TIMEOUT with the verdict once the world is broken, and LK_OK until then. */
lk_status lk_world_check(const lk_world *world);

/* ---- Waiting, on any thread ---- */

/* Polls until done, until `poll` fails, or until the world breaks. When the deadline passes, it
 * breaks the world. `for_what` lives for ever. */
lk_status lk_wait_until(lk_world *world, lk_deadline deadline, const char *for_what, lk_poll *poll,
                        void *context);

/* Around a call that blocks, which only the fatal handler can end. */
lk_activity lk_begin_wait(lk_world *world, const char *for_what);
void lk_end_wait(lk_world *world, lk_activity before);

#endif
