/* Turns the batches that a frontend feeds into tasks. Batches of other shapes get tasks of their
 * own, in a bounded cache that is the same on all processes. */
#ifndef LK_TRAINER_FEEDER_H
#define LK_TRAINER_FEEDER_H

#include "trainer/engine.h"

typedef struct lk_fed_task {
  lk_task *task;
  lk_arena arena;
  uint64_t shapes, last_use;
} lk_fed_task;

typedef struct lk_feeder {
  lk_feeding feeding;
  lk_arena own_arena, batch_arena;
  lk_data example; /* The job's, as a global batch. */
  bool is_joined;  /* Whether the last batch was put together from shares, in `joined`. */
  lk_data joined;
  lk_range own_places;             /* This process's share of that. */
  lk_fed_task tasks[LK_MAX_PLANS]; /* The first is the trainer's own, and stays. */
  int task_count;
  uint64_t uses;
} lk_feeder;

/* Collective. Fills in `example`, and its count of samples. Close it even if this fails. */
lk_status lk_feeder_open(lk_feeder *feeder, lk_world *world, const lk_job *job, int64_t *samples);
void lk_feeder_close(lk_feeder *feeder);

/* Takes the task that was made from `example`. */
void lk_feeder_adopt(lk_feeder *feeder, lk_task *task);

/* Collective. Checks a batch, and gives the task whose every batch it now is. */
lk_status lk_feeder_take(lk_feeder *feeder, lk_engine *engine, const lk_data *batch,
                         const lk_task **out);

#endif
