#include "collectives/host_comm.h"

#include "collectives/deadline.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOT_VALUES = 8192, INBOX_FLOATS = 1 << 18, SUM_BLOCK = 2048, CACHE_LINE = 128 };
enum { RUNNING, ABORTING, ABORTED };

/* There are two slots, used in turn: nobody can be two barriers ahead of a reader. */
typedef struct mailbox {
  alignas(CACHE_LINE) _Atomic uint64_t barriers_reached;
  _Atomic int rank;
  alignas(CACHE_LINE) double slots[2][SLOT_VALUES];
} mailbox;

/* Lies in the group's shared memory. */
typedef struct meeting_place {
  _Atomic int state;
  char message[LK_MESSAGE_BYTES];
  double totals[SLOT_VALUES];
  mailbox mailboxes[];
} meeting_place;

typedef struct host_comm {
  lk_comm comm;
  lk_host_comms *owner;
  uint64_t barriers, sums;
} host_comm;

struct lk_host_comms {
  lk_world *world;
  int replicas;
  meeting_place *place;
  size_t place_bytes;
  float *inbox;
  host_comm comms[];
};

static bool claim_abort(lk_host_comms *comms) {
  meeting_place *place = comms->place;
  int expected = RUNNING;
  if (!atomic_compare_exchange_strong(&place->state, &expected, ABORTING)) return false;
  snprintf(place->message, sizeof place->message, "%s", lk_error_message());
  atomic_store(&place->state, ABORTED);
  return true;
}

void lk_host_comms_abort(lk_host_comms *comms) {
  claim_abort(comms);
}

static lk_status wait_for_member(host_comm *self, int member) {
  meeting_place *place = self->owner->place;
  mailbox *other = &place->mailboxes[member];
  lk_deadline deadline = {.limit = self->owner->world->patience};
  while (atomic_load_explicit(&other->barriers_reached, memory_order_acquire) < self->barriers) {
    if (atomic_load(&place->state) == ABORTED) return lk_fail(LK_PEER_FAILED, "%s", place->message);
    if (lk_keep_waiting(&deadline)) continue;
    lk_set_message("rank %d stayed silent for %g s; if that is too short, raise --timeout",
                   atomic_load(&other->rank), deadline.limit);
    return claim_abort(self->owner) ? LK_TIMEOUT : LK_PEER_FAILED;
  }
  return LK_OK;
}

static lk_status keep_waiting(lk_comm *comm, lk_deadline *deadline, const char *for_what) {
  lk_host_comms *comms = ((host_comm *)comm)->owner;
  if (atomic_load(&comms->place->state) == ABORTED)
    return lk_fail(LK_PEER_FAILED, "%s", comms->place->message);
  deadline->limit = comms->world->patience;
  if (lk_keep_waiting(deadline)) return LK_OK;
  lk_set_message("rank %d waited %g s for %s; if that is too short, raise --timeout",
                 comms->world->rank, deadline->limit, for_what);
  return claim_abort(comms) ? LK_TIMEOUT : LK_PEER_FAILED;
}

static lk_status barrier(lk_comm *comm) {
  host_comm *self = (host_comm *)comm;
  mailbox *own = &self->owner->place->mailboxes[comm->member];
  atomic_store_explicit(&own->barriers_reached, ++self->barriers, memory_order_release);
  for (int member = 0; member < comm->members; member++)
    LK_TRY(wait_for_member(self, member));
  return LK_OK;
}

static void sum_slots(const host_comm *self, size_t turn, double *out, size_t count) {
  const mailbox *mailboxes = self->owner->place->mailboxes;
  memcpy(out, mailboxes[0].slots[turn], count * sizeof *out);
  for (int member = 1; member < self->comm.members; member++)
    for (size_t i = 0; i < count; i++)
      out[i] += mailboxes[member].slots[turn][i];
}

static lk_status all_reduce_slot(host_comm *self, const double *in, double *out, size_t count) {
  meeting_place *place = self->owner->place;
  size_t turn = self->sums++ % 2;
  memcpy(place->mailboxes[self->comm.member].slots[turn], in, count * sizeof *in);
  LK_TRY(barrier(&self->comm));
  if (self->owner->world->group_count == 1) {
    sum_slots(self, turn, out, count);
    return LK_OK;
  }
  if (self->comm.member == 0) {
    sum_slots(self, turn, place->totals, count);
    LK_TRY(lk_world_sum_leaders(self->owner->world, place->totals, count));
  }
  LK_TRY(barrier(&self->comm));
  memcpy(out, place->totals, count * sizeof *out);
  return LK_OK;
}

static lk_status all_reduce(lk_comm *comm, const double *in, double *out, size_t count) {
  for (size_t done = 0; done < count; done += SLOT_VALUES)
    LK_TRY(all_reduce_slot((host_comm *)comm, in + done, out + done,
                           LK_MIN(count - done, SLOT_VALUES)));
  return LK_OK;
}

static void add_floats(float *restrict to, const float *restrict from, size_t count) {
  for (size_t i = 0; i < count; i++)
    to[i] += from[i];
}

static void sum_members(const lk_comm *comm, float *first, size_t stride, lk_range range) {
  for (size_t begin = range.begin; begin < range.end; begin += SUM_BLOCK)
    for (size_t member = 1; member < (size_t)comm->members; member++)
      add_floats(first + begin, first + member * stride + begin,
                 LK_MIN(range.end - begin, SUM_BLOCK));
}

/* The part of `count` elements that the replicas of `group` own. */
static lk_range group_span(const lk_host_comms *comms, int group, size_t count) {
  lk_range processes = comms->world->groups[group].members;
  size_t replicas = (size_t)comms->replicas;
  lk_range shards = {processes.begin * replicas, processes.end * replicas};
  return lk_shard_span(count, shards, (size_t)comms->world->size * replicas);
}

/* In round `distance`, each leader sends to the group that far ahead and hears from the one that
 * far behind, so all links are busy and the order of the sums is fixed. */
typedef struct partners {
  int ahead, behind;
} partners;

static partners partners_at(const lk_world *world, int distance) {
  return (partners){(world->group + distance) % world->group_count,
                    (world->group + world->group_count - distance) % world->group_count};
}

static lk_status reduce_between_groups(lk_host_comms *comms, float *values, size_t count) {
  lk_world *world = comms->world;
  lk_range own = group_span(comms, world->group, count);
  for (int distance = 1; distance < world->group_count; distance++) {
    partners with = partners_at(world, distance);
    lk_range theirs = group_span(comms, with.ahead, count);
    size_t longer = LK_MAX(lk_range_size(own), lk_range_size(theirs));
    for (size_t done = 0; done < longer; done += INBOX_FLOATS) {
      lk_range out =
          lk_overlap(theirs, (lk_range){theirs.begin + done, theirs.begin + done + INBOX_FLOATS});
      lk_range in = lk_overlap(own, (lk_range){own.begin + done, own.begin + done + INBOX_FLOATS});
      LK_TRY(lk_world_exchange(world, world->groups[with.ahead].leader, values + out.begin,
                               lk_range_size(out) * sizeof(float),
                               world->groups[with.behind].leader, comms->inbox,
                               lk_range_size(in) * sizeof(float)));
      add_floats(values + in.begin, comms->inbox, lk_range_size(in));
    }
  }
  return LK_OK;
}

static lk_status reduce_scatter(lk_comm *comm, float *first, size_t stride, size_t count) {
  lk_host_comms *comms = ((host_comm *)comm)->owner;
  size_t member = (size_t)comm->member;
  LK_TRY(barrier(comm));
  /* With one group, this is the replica's own shard. */
  lk_range part = lk_shard_span(count, (lk_range){member, member + 1}, (size_t)comm->members);
  sum_members(comm, first, stride, part);
  if (comms->world->group_count == 1) return LK_OK;
  LK_TRY(barrier(comm));
  if (member == 0) LK_TRY(reduce_between_groups(comms, first, count));
  return barrier(comm);
}

static lk_status all_gather(lk_comm *comm, void *elements, size_t size, size_t count) {
  lk_host_comms *comms = ((host_comm *)comm)->owner;
  lk_world *world = comms->world;
  LK_TRY(barrier(comm));
  if (world->group_count == 1) return LK_OK;
  lk_range own = group_span(comms, world->group, count);
  for (int distance = 1; comm->member == 0 && distance < world->group_count; distance++) {
    partners with = partners_at(world, distance);
    lk_range theirs = group_span(comms, with.behind, count);
    LK_TRY(lk_world_exchange(world, world->groups[with.ahead].leader,
                             (char *)elements + own.begin * size, lk_range_size(own) * size,
                             world->groups[with.behind].leader,
                             (char *)elements + theirs.begin * size, lk_range_size(theirs) * size));
  }
  return barrier(comm);
}

static void seat_replicas(lk_host_comms *comms) {
  const lk_world *world = comms->world;
  int replicas = comms->replicas;
  for (int replica = 0; replica < replicas; replica++) {
    lk_comm comm = {.rank = world->rank * replicas + replica,
                    .size = world->size * replicas,
                    .member = world->group_rank * replicas + replica,
                    .members = world->group_size * replicas,
                    .first_shard = (int)world->groups[world->group].members.begin * replicas,
                    .all_reduce = all_reduce,
                    .reduce_scatter = reduce_scatter,
                    .all_gather = all_gather,
                    .barrier = barrier,
                    .sum_on_host = all_reduce,
                    .keep_waiting = keep_waiting};
    comms->comms[replica] = (host_comm){.comm = comm, .owner = comms};
    atomic_store(&comms->place->mailboxes[comm.member].rank, world->rank);
  }
}

lk_status lk_host_comms_create(lk_world *world, int replicas, lk_host_comms **out) {
  *out = NULL;
  size_t members = (size_t)world->group_size * (size_t)replicas;
  size_t bytes = sizeof(meeting_place) + members * sizeof(mailbox);
  void *place = NULL;
  LK_TRY(lk_world_share(world, bytes, &place));
  lk_host_comms *comms = lk_calloc(1, sizeof *comms + (size_t)replicas * sizeof(host_comm));
  float *inbox = lk_calloc(INBOX_FLOATS, sizeof *inbox);
  if (!comms || !inbox) {
    lk_world_unshare(world, place, bytes);
    free(comms);
    free(inbox);
    return lk_fail(LK_NO_MEMORY, "out of memory");
  }
  *comms = (lk_host_comms){world, replicas, place, bytes, inbox};
  seat_replicas(comms);
  *out = comms;
  return LK_OK;
}

void lk_host_comms_destroy(lk_host_comms *comms) {
  if (!comms) return;
  lk_world_unshare(comms->world, comms->place, comms->place_bytes);
  free(comms->inbox);
  free(comms);
}

lk_comm *lk_host_comm(lk_host_comms *comms, int replica) {
  return &comms->comms[replica].comm;
}
