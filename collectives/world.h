/* The processes of a job, and the transport between them. Processes that can share memory form a
 * group: as a rule, those on one host. Only the thread that created the world may call these,
 * except where a comment says otherwise. The watchdog bounds all their waits. */
#ifndef LK_COLLECTIVES_WORLD_H
#define LK_COLLECTIVES_WORLD_H

#include "runtime/pulse.h"

#include <lockstep/world.h>

#include <stdatomic.h>

typedef struct lk_group {
  int leader;       /* The rank of its first process. */
  lk_range members; /* Its processes, numbered through all groups in order. */
} lk_group;

typedef struct lk_host_name {
  char text[72];
} lk_host_name;

struct lk_world {
  _Atomic int rank, size; /* The watchdog may read them while MPI starts. */
  int group, group_count, group_rank, group_size;
  lk_group *groups;
  int host_rank;       /* Among the processes on this host, those of other worlds included. */
  int cores;           /* This process's share of the cores that it may run on. */
  bool has_background; /* The same on all. False if the program started MPI for one thread. */
  lk_host_name own_host, *hosts;
  struct lk_mpi *mpi;

  struct lk_watchdog *watchdog;
  _Atomic double timeout; /* In seconds. */
  atomic_bool broken;     /* A wait was given up, so messages no longer pair up. */
  atomic_int waiters;
  /* Where this process is. Collectives count from 1 within each step. */
  _Atomic int64_t step, collective;
  _Atomic(const char *) collective_name;
};

/* A world of this process alone, whatever launched it. */
lk_status lk_world_create_alone(lk_world **out);

/* Of this process from the start, and of the others once MPI runs. Any thread may call it. */
static inline const char *lk_world_host(const lk_world *world, int rank) {
  return rank == world->rank ? world->own_host.text : world->hosts[rank].text;
}

/* These two tell the watchdog how far this process has come. `name` lives for ever. */
static inline void lk_world_begin_step(lk_world *world, int64_t step) {
  world->step = step;
  world->collective = 0;
}

static inline void lk_world_begin_collective(lk_world *world, const char *name) {
  atomic_store_explicit(&world->collective_name, name, memory_order_relaxed);
  atomic_store_explicit(&world->collective, world->collective + 1, memory_order_release);
}

/* Fails on every process unless all have it. */
static inline lk_status lk_agree_on_memory(lk_world *world, bool has_it) {
  LK_TRY(lk_world_agree(world, has_it ? LK_OK : lk_fail(LK_NO_MEMORY, "out of memory")));
  LK_ALLOCATED(has_it);
  return LK_OK;
}

/* Sends and receives at once. A side with no bytes is skipped. */
lk_status lk_world_exchange(lk_world *world, int to_rank, const void *send, size_t send_bytes,
                            int from_rank, void *receive, size_t receive_bytes);

/* The same for one background thread per process, while training goes on: its messages have a
 * communicator of their own, and it sleeps rather than spins. It needs `has_background`.
 *
 * Messages between two ranks arrive in order, and both sides give the same size. A send returns
 * only once its receive has begun, so nothing piles up at rank 0. The wait lasts for as long as
 * the job makes progress, and ends with LK_TIMEOUT otherwise: wrap calls to the file system in
 * lk_begin_activity(LK_FILING, ...), so that a slow disk counts as progress. A rank whose own work
 * fails should still send or receive all that it owes. Join the thread before the world ends. */
lk_status lk_world_exchange_in_background(lk_world *world, int to_rank, const void *send,
                                          size_t send_bytes, int from_rank, void *receive,
                                          size_t receive_bytes);

/* One message each way. */
typedef struct lk_swap {
  int to_rank, from_rank;
  const void *send;
  void *receive;
  size_t send_bytes, receive_bytes;
} lk_swap;

/* The same again for the thread that carries gradients between groups. It spins only while
 * `*is_urgent`. */
lk_status lk_world_exchange_gradients(lk_world *world, const lk_swap *swap,
                                      const atomic_bool *is_urgent);

/* Makes every wait of this process for another, now or later, fail with LK_TIMEOUT: for ending a
 * background thread whose peers are lost. Any thread may call it. */
void lk_world_give_up(lk_world *world);

/* Sums in place over the groups' leaders, which alone call it. */
lk_status lk_world_sum_leaders(lk_world *world, double *values, size_t count);

/* Zeroed memory that the whole group maps; its processes all ask for the same size. */
lk_status lk_world_share(lk_world *world, size_t bytes, void **out);
void lk_world_unshare(const lk_world *world, void *memory, size_t bytes);

/* The same in two steps, for memory that should take no room before it is needed. Each process
 * fills its share of `part`. */
lk_status lk_world_share_unfilled(lk_world *world, size_t bytes, void **out);
lk_status lk_world_fill(lk_world *world, void *memory, size_t bytes, lk_range part);

#endif
