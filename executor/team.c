#include "executor/team.h"

#include "collectives/watchdog.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct member {
  lk_team *team;
  int index;
  pthread_t thread;
  lk_target target;
  lk_status status;
  char message[LK_MESSAGE_BYTES];
} member;

struct lk_team {
  lk_world *world;
  lk_host_comms *comms;
  int size, started;

  pthread_mutex_t lock;
  pthread_cond_t changed;
  uint64_t round; /* Each new round sets the members to work. */
  int busy;
  lk_team_work *work; /* NULL tells them to end. */
  void *context;

  member members[];
};

static void do_work(member *self) {
  LK_DOING(LK_WORKING, "a replica's work");
  self->status = self->team->work(self->team->context, self->index);
  if (self->status == LK_OK) return;
  snprintf(self->message, sizeof self->message, "%s", lk_error_message());
  lk_host_comms_abort(self->team->comms);
  if (self->target.abandon) self->target.abandon(&self->target);
}

static void *serve(void *argument) {
  member *self = argument;
  lk_team *team = self->team;
  for (uint64_t round = 1;; round++) {
    pthread_mutex_lock(&team->lock);
    while (team->round < round)
      pthread_cond_wait(&team->changed, &team->lock);
    pthread_mutex_unlock(&team->lock);
    if (!team->work) return NULL;
    do_work(self);
    pthread_mutex_lock(&team->lock);
    if (--team->busy == 0) pthread_cond_broadcast(&team->changed);
    pthread_mutex_unlock(&team->lock);
  }
}

static void start_round(lk_team *team, lk_team_work *work, void *context) {
  pthread_mutex_lock(&team->lock);
  team->work = work;
  team->context = context;
  team->busy = team->started;
  team->round++;
  pthread_cond_broadcast(&team->changed);
  pthread_mutex_unlock(&team->lock);
}

static lk_status start_members(lk_team *team, const lk_team_shape *shape) {
  LK_TRY(lk_host_comms_create(team->world, team->size, shape->wire, &team->comms));
  for (int i = 0; i < team->size; i++) {
    member *own = &team->members[i];
    own->team = team;
    own->index = i;
    own->target = lk_cpu_target(shape->threads, lk_host_comm(team->comms, i));
    if (i == 0) continue;
    int error = pthread_create(&own->thread, NULL, serve, own);
    if (error)
      return lk_fail(LK_FAILED, "cannot start a thread for replica %d: %s", i, strerror(error));
    team->started++;
  }
  return LK_OK;
}

typedef struct opening {
  lk_team *team;
  const lk_cuda_options *options;
  lk_cuda_ticket ticket;
} opening;

static lk_status open_gpu(void *context, int replica) {
  const opening *self = context;
  lk_target *target = lk_team_target(self->team, replica);
  lk_cuda_seat seat = {self->team->world->host_rank, replica, self->team->size};
  LK_DOING(LK_PREPARING, "the set-up of its GPU");
  return lk_cuda_open(target, seat, self->options);
}

static lk_status connect_gpu(void *context, int replica) {
  const opening *self = context;
  return lk_cuda_connect(lk_team_target(self->team, replica), &self->ticket);
}

/* All must have their GPU before any starts to connect, since that waits for the others. */
static lk_status move_to_gpus(lk_team *team, const lk_cuda_options *options) {
  lk_world *world = team->world;
  opening self = {.team = team, .options = options};
  LK_TRY(lk_team_run(team, open_gpu, &self));
  if (world->size * team->size == 1) return LK_OK;
  LK_TRY(lk_world_agree(world, world->rank == 0 ? lk_cuda_issue_ticket(&self.ticket) : LK_OK));
  LK_TRY(lk_world_broadcast(world, &self.ticket, sizeof self.ticket));
  return lk_team_run(team, connect_gpu, &self);
}

lk_status lk_team_create(lk_world *world, const lk_team_shape *shape, lk_team **out) {
  *out = NULL;
  int replicas = shape->replicas;
  lk_team *team = lk_calloc(1, sizeof *team + (size_t)replicas * sizeof(member));
  LK_ALLOCATED(team);
  team->world = world;
  team->size = replicas;
  pthread_mutex_init(&team->lock, NULL);
  pthread_cond_init(&team->changed, NULL);
  lk_status status = lk_world_agree(world, start_members(team, shape));
  if (status == LK_OK && shape->uses_gpus) status = move_to_gpus(team, &shape->cuda);
  if (status != LK_OK) {
    lk_team_destroy(team);
    return status;
  }
  *out = team;
  return LK_OK;
}

void lk_team_destroy(lk_team *team) {
  if (!team) return;
  start_round(team, NULL, NULL);
  for (int i = 1; i <= team->started; i++)
    pthread_join(team->members[i].thread, NULL);
  for (int i = 0; i < team->size; i++)
    if (team->members[i].target.close) team->members[i].target.close(&team->members[i].target);
  pthread_cond_destroy(&team->changed);
  pthread_mutex_destroy(&team->lock);
  lk_host_comms_destroy(team->comms);
  free(team);
}

lk_target *lk_team_target(lk_team *team, int replica) {
  return &team->members[replica].target;
}

static void finish_round(lk_team *team) {
  lk_activity before = lk_begin_wait(team->world, "its other replicas");
  pthread_mutex_lock(&team->lock);
  while (team->busy)
    pthread_cond_wait(&team->changed, &team->lock);
  pthread_mutex_unlock(&team->lock);
  lk_end_wait(team->world, before);
}

/* Keeps the message. */
static lk_status spoil(lk_team *team, lk_status status) {
  char message[LK_MESSAGE_BYTES];
  snprintf(message, sizeof message, "%s", lk_error_message());
  lk_host_comms_quiesce(team->comms);
  return lk_fail(status, "%s", message);
}

lk_status lk_team_run(lk_team *team, lk_team_work *work, void *context) {
  start_round(team, work, context);
  do_work(&team->members[0]);
  finish_round(team);

  const member *cause = NULL;
  for (int i = 0; i < team->size; i++) {
    const member *own = &team->members[i];
    if (own->status != LK_OK && (!cause || cause->status == LK_PEER_FAILED)) cause = own;
  }
  lk_status status = cause ? lk_fail(cause->status, "%s", cause->message) : LK_OK;
  status = lk_world_agree(team->world, status);
  return status == LK_OK ? LK_OK : spoil(team, status);
}
