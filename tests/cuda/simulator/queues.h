/* Deferred work, and the adversary that decides in which order a device runs it. */
#ifndef SIMULATOR_QUEUES_H
#define SIMULATOR_QUEUES_H

#include "simulator.h"

/* A device has a queue for each stream, then one for each side lane of a replayed graph. */
enum {
  SIM_STREAMS = 192,
  SIM_LANES = 8,
  SIM_QUEUES = SIM_STREAMS + SIM_LANES,
  SIM_ALL_QUEUES = -1
};

/* What to do with a job, which is `bytes` of plain data and is copied for each replay. */
typedef struct {
  bool (*run)(void *job); /* False if it waits for a peer, and must be tried again. */
  size_t bytes;
  void (*issue)(void *job); /* For collectives: called on entering a queue, in program order. */
  int *graph_uses;          /* If not NULL, counts the copies that graphs hold. */
} sim_work;

/* The moment when a queue has finished its first `count` items. */
typedef struct {
  int queue;
  uint64_t count;
} sim_point;

/* A job, or with no `work.run` a wait. In a graph, queues are numbered by lane. */
typedef struct sim_item {
  struct sim_item *next;
  int queue;
  sim_point after;
  sim_work work;
  max_align_t job[];
} sim_item;

sim_item *sim_new_item(int queue, sim_point after, sim_work work, const void *job);
/* Takes ownership of the item. */
void sim_push(int device, sim_item *item);
/* The end of what a queue has been given so far. */
sim_point sim_tail(int device, int queue);
bool sim_idle(int device, int queue);
/* Runs what can run until `queue` is idle, and says whether it is. Never blocks. */
bool sim_drain(int device, int queue);
/* Blocks until `queue` is idle, letting go of the lock while it waits for peers. */
void sim_finish(int device, int queue);

#endif
