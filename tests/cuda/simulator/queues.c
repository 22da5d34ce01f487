#include "queues.h"

#include "memory.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
  sim_item *first, *last;
  uint64_t given, done;
} work_queue;

typedef struct {
  work_queue queues[SIM_QUEUES];
  int order[SIM_QUEUES], busy; /* The queues with work, from the highest priority down. */
  bool reorder;                /* Work has come since the order was chosen. */
  unsigned contests;           /* How often there was more than one order to choose from. */
  int collectives;
  bool exposed;
} scheduler;

static scheduler schedulers[SIM_MAX_DEVICES];

sim_item *sim_new_item(int queue, sim_point after, sim_work work, const void *job) {
  sim_item *item = sim_allocate(sizeof *item + work.bytes);
  item->queue = queue;
  item->after = after;
  item->work = work;
  if (job) memcpy(item->job, job, work.bytes);
  return item;
}

void sim_push(int device, sim_item *item) {
  scheduler *s = &schedulers[device];
  work_queue *queue = &s->queues[item->queue];
  if (sim_real_cudnn()) item->work = (sim_work){0};
  if (item->work.issue) {
    item->work.issue(item->job);
    s->collectives++;
  }
  *(queue->first ? &queue->last->next : &queue->first) = item;
  queue->last = item;
  queue->given++;
  s->reorder = true;
}

sim_point sim_tail(int device, int queue) {
  return (sim_point){queue, schedulers[device].queues[queue].given};
}

bool sim_idle(int device, int queue) {
  const work_queue *queues = schedulers[device].queues;
  if (queue != SIM_ALL_QUEUES) return !queues[queue].first;
  for (int i = 0; i < SIM_QUEUES; i++)
    if (queues[i].first) return false;
  return true;
}

/* Takes each rotation of the busy queues, forward and backward, in turn. Now and then a turn is
 * skipped, or a step with a fixed number of drains might meet the same order every time. */
static void choose_order(scheduler *s) {
  int busy[SIM_QUEUES];
  unsigned count = 0;
  for (int i = 0; i < SIM_QUEUES; i++)
    if (s->queues[i].first) busy[count++] = i;
  unsigned turn = s->contests + s->contests / 5 + s->contests / 23;
  for (unsigned i = 0; i < count; i++)
    s->order[turn % 2 ? count - 1 - i : i] = busy[(i + turn / 2) % count];
  s->busy = (int)count;
  s->contests += count > 1;
  s->reorder = false;
}

static bool advance(int device, work_queue *queue) {
  scheduler *s = &schedulers[device];
  sim_item *item = queue->first;
  if (!item || s->queues[item->after.queue].done < item->after.count) return false;
  if (item->work.run) {
    if (!s->exposed) sim_expose_memory(device, true);
    s->exposed = true;
    if (!item->work.run(item->job)) return false;
  }
  if (item->work.issue) s->collectives--;
  queue->first = item->next;
  queue->done++;
  free(item);
  return true;
}

bool sim_drain(int device, int queue) {
  scheduler *s = &schedulers[device];
  if (s->reorder) choose_order(s);
  /* Other queues stay behind if they may, but not with a collective that a peer could wait for. */
  int rank = 0;
  while (rank < s->busy && (s->collectives || !sim_idle(device, queue)))
    rank = advance(device, &s->queues[s->order[rank]]) ? 0 : rank + 1;
  if (s->exposed) sim_expose_memory(device, false);
  s->exposed = false;
  return sim_idle(device, queue);
}

void sim_finish(int device, int queue) {
  while (!sim_drain(device, queue))
    sim_pause();
}
