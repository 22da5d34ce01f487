/* The values that a frontend wants to see of each step. */
#ifndef LK_TRAINER_FETCHES_H
#define LK_TRAINER_FETCHES_H

#include "collectives/world.h"
#include "executor/plan.h"
#include "trainer/ragged.h"

#include <pthread.h>

struct lk_task;

/* What one replica fetched in one part of a step. */
typedef struct lk_fetched_piece {
  lk_tensor tensor;
  lk_range places;
} lk_fetched_piece;

typedef struct lk_fetch {
  const char *name;
  int gradient_of;  /* A weight, or -1. */
  bool has_samples; /* Or their ragged rows, one after another on axis 0. */
  int set;          /* The ragged input whose rows it has, or -1. */
  lk_type type;     /* With no samples, if it has any. */
  lk_fetched_piece *pieces;
  size_t piece_count;
  lk_tensor whole;
} lk_fetch;

typedef struct lk_fetches {
  int count;
  lk_fetch *items;
  lk_arena step_arena;
  pthread_mutex_t lock;
  bool ran_out;
} lk_fetches;

/* `names` may be NULL. Close it even if this fails; a zeroed one may be closed too. */
lk_status lk_fetches_open(lk_fetches *fetches, const char *const *names, const lk_graph *model,
                          lk_arena *arena);
void lk_fetches_close(lk_fetches *fetches);

/* Makes the wanted values results of `model`, ahead of its own. `source` is the graph that it came
 * from, with all outputs. */
lk_status lk_add_fetched_values(const lk_fetches *fetches, const lk_graph *source, lk_graph *model,
                                lk_arena *arena);

/* Learns the types of a task's fetches from a step, before its passes. */
lk_status lk_describe_fetches(const struct lk_task *task, const lk_graph *step);

/* The step whose pieces are to be joined. */
typedef struct lk_fetched_step {
  lk_world *world;
  const struct lk_task *task;
  lk_batch batch;
  /* The samples that this process fed, if its replicas may have been dealt others. Or NULL. */
  const lk_range *own_places;
  double loss_scale;
} lk_fetched_step;

/* Before a step; after each run of a plan, on any thread; and, collectively, after the step. */
void lk_fetches_reset(lk_fetches *fetches);
void lk_fetches_take(void *fetches, const lk_plan *plan, lk_range places);
lk_status lk_fetches_join(lk_fetches *fetches, const lk_fetched_step *step);

#endif
