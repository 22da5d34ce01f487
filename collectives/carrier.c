#include "collectives/carrier.h"

#include "collectives/comm.h"
#include "collectives/watchdog.h"
#include "runtime/dtype.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { PIECE_FLOATS = 1 << 18, QUEUE_LOADS = 256 };

static const double seconds_to_stop = 5;

struct lk_carrier {
  lk_world *world;
  int replicas;
  lk_dtype wire;

  bool has_thread;
  pthread_t thread;
  sem_t wake; /* Posted once per load, and once more to end the thread. */
  atomic_bool is_urgent;
  _Atomic size_t added, carried;
  lk_load queue[QUEUE_LOADS];
  _Atomic lk_status status; /* After a failure, loads are dropped. */
  char message[LK_MESSAGE_BYTES];

  float inbox[PIECE_FLOATS];
  uint16_t narrow_in[PIECE_FLOATS], narrow_out[PIECE_FLOATS];
};

/* ---- Carrying ---- */

/* The elements of a load that the replicas of `group` own. */
static lk_range group_span(const lk_carrier *self, int group, const lk_load *load) {
  lk_range processes = self->world->groups[group].members;
  size_t replicas = (size_t)self->replicas;
  lk_range shards = {processes.begin * replicas, processes.end * replicas};
  if (load->is_join) return shards;
  return lk_shard_span(load->count, shards, (size_t)self->world->size * replicas);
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

static lk_status swap(lk_carrier *self, partners with, const void *send, size_t send_bytes,
                      void *receive, size_t receive_bytes) {
  const lk_group *groups = self->world->groups;
  lk_swap messages = {groups[with.ahead].leader,
                      groups[with.behind].leader,
                      send,
                      receive,
                      send_bytes,
                      receive_bytes};
  return lk_world_exchange_gradients(self->world, &messages, &self->is_urgent);
}

/* Each value goes straight to its owner, so on a narrow wire it is rounded once, and summed in
 * fp32. */
static lk_status swap_gradients(lk_carrier *self, partners with, const float *send, size_t sent,
                                size_t received) {
  size_t size = lk_dtype_size(self->wire);
  if (self->wire == LK_F32)
    return swap(self, with, send, sent * size, self->inbox, received * size);
  lk_convert(self->narrow_out, self->wire, send, LK_F32, sent);
  LK_TRY(swap(self, with, self->narrow_out, sent * size, self->narrow_in, received * size));
  lk_convert(self->inbox, LK_F32, self->narrow_in, self->wire, received);
  return LK_OK;
}

static lk_range piece_of(lk_range whole, size_t done) {
  size_t begin = LK_MIN(whole.begin + done, whole.end);
  return (lk_range){begin, LK_MIN(begin + PIECE_FLOATS, whole.end)};
}

static lk_status sum_round(lk_carrier *self, const lk_load *load, partners with) {
  float *values = load->elements;
  lk_range own = group_span(self, self->world->group, load);
  lk_range theirs = group_span(self, with.ahead, load);
  size_t longer = LK_MAX(lk_range_size(own), lk_range_size(theirs));
  for (size_t done = 0; done < longer; done += PIECE_FLOATS) {
    lk_range out = piece_of(theirs, done);
    lk_range in = piece_of(own, done);
    LK_TRY(swap_gradients(self, with, values + out.begin, lk_range_size(out), lk_range_size(in)));
    lk_add_floats(values + in.begin, self->inbox, lk_range_size(in));
  }
  return LK_OK;
}

static lk_status gather_round(lk_carrier *self, const lk_load *load, partners with) {
  char *bytes = load->elements;
  lk_range own = group_span(self, self->world->group, load);
  lk_range theirs = group_span(self, with.behind, load);
  return swap(self, with, bytes + own.begin * load->size, lk_range_size(own) * load->size,
              bytes + theirs.begin * load->size, lk_range_size(theirs) * load->size);
}

static lk_status carry(lk_carrier *self, const lk_load *load) {
  for (int distance = 1; distance < self->world->group_count; distance++)
    LK_TRY(
        (load->is_sum ? sum_round : gather_round)(self, load, partners_at(self->world, distance)));
  return LK_OK;
}

/* ---- The thread ---- */

static void *serve(void *argument) {
  lk_carrier *self = argument;
  for (;;) {
    if (sem_wait(&self->wake) != 0) continue; /* A signal came. */
    if (self->carried == self->added) return NULL;
    lk_activity before = lk_begin_activity(LK_WORKING, "a sum between hosts");
    if (self->status == LK_OK) {
      lk_status status = carry(self, &self->queue[self->carried % QUEUE_LOADS]);
      if (status != LK_OK) snprintf(self->message, sizeof self->message, "%s", lk_error_message());
      self->status = status;
    }
    lk_end_activity(before);
    self->carried++;
  }
}

lk_status lk_carrier_is_idle(void *carrier, bool *is_done) {
  lk_carrier *self = carrier;
  *is_done = self->carried == self->added;
  if (self->has_thread) self->is_urgent = !*is_done;
  return self->status == LK_OK ? LK_OK : lk_fail(self->status, "%s", self->message);
}

lk_status lk_carrier_add(lk_carrier *carrier, lk_load load) {
  if (!carrier->has_thread) return carry(carrier, &load);
  if (carrier->added - carrier->carried == QUEUE_LOADS)
    LK_TRY(lk_wait_until(carrier->world, (lk_deadline){0}, "the other hosts", lk_carrier_is_idle,
                         carrier));
  carrier->queue[carrier->added % QUEUE_LOADS] = load;
  carrier->added++;
  sem_post(&carrier->wake);
  return LK_OK;
}

static bool may_overlap(const lk_world *world) {
  const char *wish = getenv("LOCKSTEP_OVERLAP");
  return world->has_background && (!wish || strcmp(wish, "0") != 0);
}

lk_status lk_carrier_create(lk_world *world, int replicas, lk_dtype wire, lk_carrier **out) {
  lk_carrier *self = lk_calloc(1, sizeof *self);
  *out = self;
  LK_ALLOCATED(self);
  self->world = world;
  self->replicas = replicas;
  self->wire = wire;
  sem_init(&self->wake, 0, 0);
  /* Without a thread, loads are carried as they are added. */
  self->has_thread = may_overlap(world) && pthread_create(&self->thread, NULL, serve, self) == 0;
  self->is_urgent = !self->has_thread;
  return LK_OK;
}

void lk_carrier_stop(lk_carrier *carrier) {
  if (!carrier || !carrier->has_thread) return;
  /* If this wait fails, the world is broken, and that ends the thread's wait too. */
  if (carrier->carried != carrier->added)
    lk_wait_until(carrier->world, (lk_deadline){.limit = seconds_to_stop}, "the other hosts",
                  lk_carrier_is_idle, carrier);
  sem_post(&carrier->wake);
  pthread_join(carrier->thread, NULL);
  carrier->has_thread = false;
}

void lk_carrier_destroy(lk_carrier *carrier) {
  if (!carrier) return;
  lk_carrier_stop(carrier);
  sem_destroy(&carrier->wake);
  free(carrier);
}
