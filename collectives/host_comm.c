#include "collectives/host_comm.h"

#include "collectives/carrier.h"
#include "collectives/watchdog.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SLOT_VALUES = 8192, SUM_BLOCK = 2048, CACHE_LINE = 128 };
enum { RUNNING, ABORTING, ABORTED };

/* There are two slots, used in turn: nobody can be two barriers ahead of a reader. */
typedef struct mailbox {
  alignas(CACHE_LINE) _Atomic uint64_t barriers_reached;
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
  int arrived; /* The members known to have reached the current barrier. */
} host_comm;

struct lk_host_comms {
  lk_world *world;
  int replicas;
  meeting_place *place;
  size_t place_bytes;
  lk_carrier *carrier; /* Only a leader has one, and only if there are other groups. */
  host_comm comms[];
};

void lk_host_comms_abort(lk_host_comms *comms) {
  meeting_place *place = comms->place;
  int expected = RUNNING;
  if (!atomic_compare_exchange_strong(&place->state, &expected, ABORTING)) return;
  snprintf(place->message, sizeof place->message, "%s", lk_error_message());
  atomic_store(&place->state, ABORTED);
}

void lk_host_comms_quiesce(lk_host_comms *comms) {
  lk_carrier_stop(comms->carrier);
}

typedef struct group_wait {
  const meeting_place *place;
  lk_poll *poll;
  void *context;
} group_wait;

static lk_status poll_unless_aborted(void *context, bool *is_done) {
  const group_wait *self = context;
  LK_TRY(self->poll(self->context, is_done));
  if (*is_done || atomic_load(&self->place->state) != ABORTED) return LK_OK;
  return lk_fail(LK_PEER_FAILED, "%s", self->place->message);
}

static lk_status wait_until(lk_comm *comm, const char *for_what, lk_poll *poll, void *context) {
  const lk_host_comms *comms = ((host_comm *)comm)->owner;
  return lk_wait_until(comms->world, (lk_deadline){0}, for_what, poll_unless_aborted,
                       &(group_wait){comms->place, poll, context});
}

static lk_status have_all_arrived(void *context, bool *is_done) {
  host_comm *self = context;
  const mailbox *mailboxes = self->owner->place->mailboxes;
  while (self->arrived < self->comm.members &&
         atomic_load_explicit(&mailboxes[self->arrived].barriers_reached, memory_order_acquire) >=
             self->barriers)
    self->arrived++;
  *is_done = self->arrived == self->comm.members;
  return LK_OK;
}

static lk_status meet(host_comm *self) {
  if (self->comm.members == 1) return LK_OK;
  mailbox *own = &self->owner->place->mailboxes[self->comm.member];
  atomic_store_explicit(&own->barriers_reached, ++self->barriers, memory_order_release);
  self->arrived = 0;
  return wait_until(&self->comm, "the replicas on its host", have_all_arrived, self);
}

/* A process's first replica counts for it. */
static host_comm *begin(lk_comm *comm, const char *collective) {
  host_comm *self = (host_comm *)comm;
  if (self == self->owner->comms) lk_world_begin_collective(self->owner->world, collective);
  return self;
}

static lk_carrier *carrier_of(const host_comm *self) {
  return self->comm.member == 0 ? self->owner->carrier : NULL;
}

static lk_status barrier(lk_comm *comm) {
  host_comm *self = begin(comm, "barrier");
  lk_carrier *carrier = carrier_of(self);
  if (carrier) LK_TRY(wait_until(comm, "the other hosts", lk_carrier_is_idle, carrier));
  return meet(self);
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
  LK_TRY(meet(self));
  if (self->owner->world->group_count == 1) {
    sum_slots(self, turn, out, count);
    return LK_OK;
  }
  if (self->comm.member == 0) {
    sum_slots(self, turn, place->totals, count);
    LK_TRY(lk_world_sum_leaders(self->owner->world, place->totals, count));
  }
  LK_TRY(meet(self));
  memcpy(out, place->totals, count * sizeof *out);
  return LK_OK;
}

static lk_status all_reduce(lk_comm *comm, const double *in, double *out, size_t count) {
  host_comm *self = begin(comm, "all-reduce");
  for (size_t done = 0; done < count; done += SLOT_VALUES)
    LK_TRY(all_reduce_slot(self, in + done, out + done, LK_MIN(count - done, SLOT_VALUES)));
  return LK_OK;
}

/* The first `senders` members each give `bytes` of `in`, and all get them one after another. */
static lk_status pass_around(host_comm *self, int senders, const char *in, char *out,
                             size_t bytes) {
  const size_t slot_bytes = SLOT_VALUES * sizeof(double);
  mailbox *mailboxes = self->owner->place->mailboxes;
  int own = self->comm.member;
  for (size_t done = 0; done < bytes; done += slot_bytes) {
    size_t count = LK_MIN(bytes - done, slot_bytes);
    size_t turn = self->sums++ % 2;
    if (own < senders) memcpy(mailboxes[own].slots[turn], in + done, count);
    LK_TRY(meet(self));
    for (int member = 0; member < senders; member++)
      memcpy(out + (size_t)member * bytes + done, mailboxes[member].slots[turn], count);
  }
  return LK_OK;
}

static lk_status join(lk_comm *comm, const void *in, void *out, size_t bytes) {
  host_comm *self = begin(comm, "join");
  char *all = out;
  size_t group_begin = (size_t)comm->first_shard * bytes;
  size_t group_end = group_begin + (size_t)comm->members * bytes;
  LK_TRY(pass_around(self, comm->members, in, all + group_begin, bytes));
  lk_carrier *carrier = carrier_of(self);
  if (carrier) {
    LK_TRY(lk_carrier_add(carrier, (lk_load){.elements = all, .size = bytes, .is_join = true}));
    LK_TRY(wait_until(comm, "the other hosts", lk_carrier_is_idle, carrier));
  }
  if (comm->members == 1) return LK_OK;
  LK_TRY(pass_around(self, 1, all, all, group_begin));
  return pass_around(self, 1, all + group_end, all + group_end,
                     (size_t)comm->size * bytes - group_end);
}

static void sum_members(const lk_comm *comm, float *first, size_t stride, lk_range range) {
  for (size_t begin = range.begin; begin < range.end; begin += SUM_BLOCK)
    for (size_t member = 1; member < (size_t)comm->members; member++)
      lk_add_floats(first + begin, first + member * stride + begin,
                    LK_MIN(range.end - begin, SUM_BLOCK));
}

static lk_status reduce_scatter(lk_comm *comm, float *first, size_t stride, size_t count) {
  host_comm *self = begin(comm, "reduce-scatter");
  size_t member = (size_t)comm->member;
  LK_TRY(meet(self));
  /* With one group, this is the replica's own shard. */
  lk_range part = lk_shard_span(count, (lk_range){member, member + 1}, (size_t)comm->members);
  sum_members(comm, first, stride, part);
  if (!comm->defers) return LK_OK;
  LK_TRY(meet(self));
  lk_carrier *carrier = carrier_of(self);
  return carrier ? lk_carrier_add(carrier, (lk_load){true, first, sizeof *first, count}) : LK_OK;
}

static lk_status all_gather(lk_comm *comm, void *elements, size_t size, size_t count) {
  host_comm *self = begin(comm, "all-gather");
  LK_TRY(meet(self));
  lk_carrier *carrier = carrier_of(self);
  return carrier ? lk_carrier_add(carrier, (lk_load){false, elements, size, count}) : LK_OK;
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
                    .defers = world->group_count > 1,
                    .all_reduce = all_reduce,
                    .join = join,
                    .reduce_scatter = reduce_scatter,
                    .all_gather = all_gather,
                    .barrier = barrier,
                    .sum_on_host = all_reduce,
                    .wait_until = wait_until};
    comms->comms[replica] = (host_comm){.comm = comm, .owner = comms};
  }
}

lk_status lk_host_comms_create(lk_world *world, int replicas, lk_dtype wire, lk_host_comms **out) {
  *out = NULL;
  size_t members = (size_t)world->group_size * (size_t)replicas;
  size_t bytes = sizeof(meeting_place) + members * sizeof(mailbox);
  void *place = NULL;
  LK_TRY(lk_world_share(world, bytes, &place));
  lk_host_comms *comms = lk_calloc(1, sizeof *comms + (size_t)replicas * sizeof(host_comm));
  if (!comms) lk_world_unshare(world, place, bytes);
  LK_ALLOCATED(comms);
  *comms = (lk_host_comms){world, replicas, place, bytes};
  seat_replicas(comms);
  *out = comms;
  if (world->group_count == 1 || world->group_rank != 0) return LK_OK;
  return lk_carrier_create(world, replicas, wire, &comms->carrier);
}

void lk_host_comms_destroy(lk_host_comms *comms) {
  if (!comms) return;
  lk_world_unshare(comms->world, comms->place, comms->place_bytes);
  lk_carrier_destroy(comms->carrier);
  free(comms);
}

lk_comm *lk_host_comm(lk_host_comms *comms, int replica) {
  return &comms->comms[replica].comm;
}
