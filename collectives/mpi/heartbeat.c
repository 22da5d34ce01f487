/* Heartbeats run along a tree, so a process talks to at most nine others however large the job.
 * Each watches its neighbours for silence. Reports are merged on their way up, and rank 0 judges
 * whether a job whose ranks are all alive still moves. A verdict goes straight to every rank,
 * since the tree may be in pieces by then. Rank 0 reports it if it can. */
#include "collectives/mpi/transport.h"
#include "collectives/survey.h"
#include "collectives/ticker.h"

#include <stdio.h>
#include <stdlib.h>

enum { CHILDREN = 8 };
enum { BEAT, FAREWELL, VERDICT, VERDICT_TO_REPORT }; /* Tags. */

static const double listen_seconds = 0.05;
static const double beat_seconds = 0.2;
/* A neighbour's last beat may precede its silence by this much. */
static const double lateness_seconds = 0.3;
/* A silent parent is left to its own parent, whose verdict comes first, so that one rank reports.
 */
static const double deference_seconds = 1;
static const double seconds_to_send_verdict = 0.25;
/* If another rank exits first, the launcher may kill the author before it has reported. */
static const double seconds_for_author = 2;

typedef struct neighbour {
  int rank;
  bool has_reported, has_left;
  double silent_seconds;
  lk_report heard, sent;
  MPI_Request sending;
} neighbour;

typedef struct lk_heart {
  lk_world *world;
  lk_ticker ticker;
  double since_beat;
  int count;
  neighbour neighbours[1 + CHILDREN]; /* The parent has a lower rank, and children higher ones. */
  char verdict[LK_VERDICT_BYTES];
  lk_survey survey;
} heart;

/* ---- Messages ---- */

static lk_status receive(heart *self, const MPI_Status *envelope) {
  lk_world *world = self->world;
  union {
    lk_report report;
    char verdict[LK_VERDICT_BYTES];
  } message = {0};
  /* It is small, so it has arrived whole, and this does not block. */
  LK_MPI_LOCKED(world, MPI_Recv(&message, sizeof message, MPI_BYTE, envelope->MPI_SOURCE,
                                envelope->MPI_TAG, world->mpi->heartbeats, MPI_STATUS_IGNORE));
  if (envelope->MPI_TAG == VERDICT)
    lk_watchdog_rule(world, message.verdict, false, seconds_for_author);
  if (envelope->MPI_TAG == VERDICT_TO_REPORT) lk_watchdog_rule(world, message.verdict, true, 0);
  for (neighbour *other = self->neighbours; other < self->neighbours + self->count; other++) {
    if (other->rank != envelope->MPI_SOURCE) continue;
    other->silent_seconds = 0;
    other->has_left |= envelope->MPI_TAG == FAREWELL;
    other->has_reported |= envelope->MPI_TAG == BEAT;
    if (envelope->MPI_TAG == BEAT) other->heard = message.report;
  }
  return LK_OK;
}

/* A probe that finds nothing may itself have let a message in, so it takes two to be sure. */
static lk_status receive_all(heart *self) {
  for (int misses = 0; misses < 2;) {
    int found = 0;
    MPI_Status envelope;
    LK_MPI_LOCKED(self->world, MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, self->world->mpi->heartbeats,
                                          &found, &envelope));
    if (found) LK_TRY(receive(self, &envelope));
    misses = found ? 0 : misses + 1;
  }
  return LK_OK;
}

static lk_status beat(heart *self, const lk_report *report) {
  lk_world *world = self->world;
  for (neighbour *other = self->neighbours; other < self->neighbours + self->count; other++) {
    int is_free = other->sending == MPI_REQUEST_NULL;
    if (!is_free) LK_MPI_LOCKED(world, MPI_Test(&other->sending, &is_free, MPI_STATUS_IGNORE));
    if (!is_free) continue;
    other->sent = *report;
    LK_MPI_LOCKED(world, MPI_Isend(&other->sent, sizeof other->sent, MPI_BYTE, other->rank, BEAT,
                                   world->mpi->heartbeats, &other->sending));
  }
  return LK_OK;
}

/* A rank that defers asks rank 0 to report the verdict, and does so itself only if that fails. */
static lk_status announce(heart *self, lk_text verdict, bool defers) {
  lk_world *world = self->world;
  snprintf(self->verdict, sizeof self->verdict, "%.*s", LK_VERDICT_BYTES - 1, verdict.text);
  lk_watchdog_rule(world, self->verdict, true,
                   defers ? seconds_for_author : seconds_to_send_verdict);
  for (int rank = 0; rank < world->size; rank++) {
    if (rank == world->rank) continue;
    int tag = defers && rank == 0 ? VERDICT_TO_REPORT : VERDICT;
    MPI_Request request = MPI_REQUEST_NULL;
    LK_MPI_LOCKED(world, MPI_Isend(self->verdict, sizeof self->verdict, MPI_BYTE, rank, tag,
                                   world->mpi->heartbeats, &request));
    LK_MPI_LOCKED(world, MPI_Request_free(&request));
  }
  return LK_OK;
}

/* ---- Judging ---- */

/* Rank 0 has no parent, so rank 1 speaks for it. */
static double longest_silence(const lk_world *world, const neighbour *other) {
  bool defers = other->rank < world->rank && world->rank != 1;
  return world->timeout + lateness_seconds + (defers ? deference_seconds : 0);
}

/* A child that has fallen quiet may be the cause, and is judged by its silence alone. */
static void merge_child(lk_report *report, const neighbour *child) {
  if (child->has_reported) lk_merge_reports(report, &child->heard);
  if (!child->has_reported || child->silent_seconds > deference_seconds) report->still_seconds = 0;
}

static lk_status judge(heart *self, double seconds) {
  lk_world *world = self->world;
  const lk_report own = lk_take_survey(&self->survey, world, seconds);
  lk_report report = own;
  for (neighbour *other = self->neighbours; other < self->neighbours + self->count; other++) {
    if (other->has_left) return LK_OK; /* Then all have reached the end. */
    if (other->silent_seconds > longest_silence(world, other))
      return announce(self, lk_describe_silence(world, other->rank, &own.suspect),
                      world->rank != 0 && other->rank > world->rank);
    if (other->rank > world->rank) merge_child(&report, other);
  }
  if (world->rank == 0 && report.has_waiter && report.still_seconds > world->timeout)
    return announce(self, lk_describe_stall(world, &report, world->timeout), false);
  return beat(self, &report);
}

static void tick(void *context, double seconds) {
  heart *self = context;
  for (int i = 0; i < self->count; i++)
    self->neighbours[i].silent_seconds += seconds;
  self->since_beat += seconds;
  lk_status status = receive_all(self);
  if (status == LK_OK && self->since_beat >= beat_seconds && !lk_watchdog_has_ruled(self->world)) {
    status = judge(self, self->since_beat);
    self->since_beat = 0;
  }
  if (status == LK_OK) lk_watchdog_feed(self->world);
}

/* ---- Starting and stopping ---- */

static void add_neighbour(heart *self, int rank) {
  self->neighbours[self->count++] = (neighbour){.rank = rank, .sending = MPI_REQUEST_NULL};
}

lk_status lk_heartbeats_start(lk_world *world) {
  heart *self = lk_calloc(1, sizeof *self);
  LK_ALLOCATED(self);
  world->mpi->heart = self;
  self->world = world;
  if (world->rank > 0) add_neighbour(self, (world->rank - 1) / CHILDREN);
  for (int child = 1; child <= CHILDREN && world->rank * CHILDREN + child < world->size; child++)
    add_neighbour(self, world->rank * CHILDREN + child);
  lk_watchdog_expect_food(world, "inside MPI");
  return lk_ticker_start(&self->ticker, listen_seconds, tick, self);
}

static lk_status have_all_left(void *context, bool *is_done) {
  heart *self = context;
  LK_TRY(receive_all(self));
  *is_done = true;
  for (int i = 0; i < self->count; i++)
    *is_done &= self->neighbours[i].has_left;
  return LK_OK;
}

/* MPI wants every message received before it ends. A farewell is the last along its edge. */
static lk_status take_leave(heart *self) {
  lk_world *world = self->world;
  for (neighbour *other = self->neighbours; other < self->neighbours + self->count; other++) {
    LK_TRY(lk_mpi_wait(world, (lk_deadline){0}, &other->sending, "a heartbeat to leave"));
    LK_MPI_LOCKED(world, MPI_Isend(NULL, 0, MPI_BYTE, other->rank, FAREWELL, world->mpi->heartbeats,
                                   &other->sending));
  }
  LK_TRY(lk_wait_until(world, (lk_deadline){0}, "the last heartbeats", have_all_left, self));
  for (neighbour *other = self->neighbours; other < self->neighbours + self->count; other++)
    LK_TRY(lk_mpi_wait(world, (lk_deadline){0}, &other->sending, "a heartbeat to leave"));
  return LK_OK;
}

lk_status lk_heartbeats_stop(lk_world *world) {
  heart *self = world->mpi->heart;
  if (!self) return LK_OK;
  lk_ticker_stop(&self->ticker);
  lk_status status = take_leave(self);
  world->mpi->heart = NULL;
  free(self);
  return status;
}
