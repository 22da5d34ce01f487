/* The engine holds a model's state on this process's replicas, and runs tasks on it batch by batch.
 * Training, evaluation and prediction all go through it. Its calls are collective, and are listed
 * in the order of their use. */
#ifndef LK_TRAINER_ENGINE_H
#define LK_TRAINER_ENGINE_H

#include "data/prefetch.h"
#include "executor/plan.h"
#include "executor/state.h"
#include "executor/team.h"
#include "trainer/profile.h"
#include "trainer/task.h"

#include <lockstep/train.h>
#include <stdatomic.h>

/* Dense data needs at most ten: a full and a short batch, each in four kinds of part, and two for
 * scoring. */
enum { LK_MAX_PLANS = 48 };
enum { LK_MAX_TASKS = 3 };

typedef struct lk_cached_plan {
  const lk_task *task;
  lk_duty duty;
  lk_plan *plan;
  uint64_t key, last_use;
  bool is_stocked; /* Its next run's samples are on their way. */
  lk_batch stock;
} lk_cached_plan;

typedef struct lk_replica {
  lk_cached_plan plans[LK_MAX_PLANS];
  int plan_count;
  uint64_t uses;
  uint64_t collectives; /* A hash of all that it will take part in. */
  size_t workspace_bytes, most_rows;
  char *regions[LK_REGION_COUNT];
  int64_t *samples; /* Room for one part's sample numbers: `listed_rows` of them. */
  size_t listed_rows;
  struct lk_image_reader {
    const lk_task *task;
    lk_prefetcher *prefetcher;
  } readers[LK_MAX_TASKS];
  struct lk_kept_array *kept_arrays;
  lk_profile profile;
} lk_replica;

typedef struct lk_engine {
  lk_world *world;
  lk_settings settings;
  lk_graph *model;     /* Without its weights' data, and with the frozen ones marked. */
  bool *was_trainable; /* Per weight, before any was frozen. */
  lk_arena arena;
  json_t *classes;
  lk_team *team;
  int threads;
  lk_panel_form shared_form; /* Of the panels that all ranks take; may be none. */
  lk_replica *replicas;
  lk_state_layout *layouts; /* Per replica. They differ only in what each holds. */
  lk_state state;
  bool has_settled;
} lk_engine;

/* Takes resolved settings. Close it even if opening fails; closing is not collective. */
lk_status lk_engine_open(lk_engine *engine, lk_world *world, const lk_graph *graph,
                         const lk_settings *settings);
void lk_engine_close(lk_engine *engine);

/* Checks a task, and compiles all that its first `steps` batches need. The first task decides which
 * weights are trained. `task` must stay where it is, and be zeroed but for its wishes. */
lk_status lk_engine_add_task(lk_engine *engine, lk_task *task, lk_mode mode, const lk_data *data,
                             int64_t steps);

/* Not collective: the checks of that call alone, for a task that lives in `arena` and whose plans
 * are compiled as they are needed. */
lk_status lk_engine_check_task(lk_engine *engine, lk_task *task, lk_mode mode, const lk_data *data,
                               lk_arena *arena);

/* Not collective. After memory is reserved: makes room for a batch of more samples. */
lk_status lk_engine_fit_rows(lk_engine *engine, size_t samples);

/* Reserves all memory. The state is then zero. */
lk_status lk_engine_reserve(lk_engine *engine);

/* Fills the state from the graph that the engine was opened with, and then from --weights. */
lk_status lk_engine_load(lk_engine *engine, const lk_graph *graph);

/* Trades what the start-up has freed for the gradients' memory. Only the first call does anything.
 */
lk_status lk_engine_settle(lk_engine *engine);

/* ---- batch.c ---- */

enum {
  LK_LOSS_SUM,
  LK_TARGET_COUNT,
  LK_HIT_COUNT,
  LK_OVERFLOWS,
  LK_STOP_VOTES,
  LK_SAVE_VOTES,
  LK_SAVED_VOTES,
  LK_TOTAL_COUNT
};

typedef struct lk_batch_job {
  const lk_task *task;
  int64_t index;  /* Of the batch, from 0. */
  int64_t update; /* Which this would be, from 1. */
  double rate, loss_scale;
  lk_timing timing;
  /* Called on each replica's thread after its plan has run, with the places that it covered. */
  void (*take_results)(void *context, const lk_plan *plan, lk_range places);
  void *context;
  /* This process's votes on the way in, and the sums over the job on the way out. */
  double totals[LK_TOTAL_COUNT];
} lk_batch_job;

lk_status lk_engine_run(lk_engine *engine, lk_batch_job *job);

/* Runs a scoring task over all its samples. If any process sets `wants_stop`, which may be NULL,
 * all return LK_STOPPED. */
lk_status lk_engine_score(lk_engine *engine, const lk_task *task, const atomic_bool *wants_stop,
                          lk_evaluation *out);

/* ---- plans.c ---- */

/* One replica's share of one part of a batch. */
typedef struct lk_portion {
  const lk_task *task;
  lk_batch batch, part, samples;
  int number; /* Of the part. */
  lk_duty duty;
} lk_portion;

int lk_parts_of(const lk_task *task, lk_batch batch);
lk_portion lk_portion_of(lk_engine *engine, int replica, const lk_task *task, lk_batch batch,
                         int part);

/* More than nearly any part will have: the longest sequence, and half as much again as the mean. */
void lk_imagine_large(const lk_portion *own, lk_extent *extents);

/* Before memory is reserved: compiles what one replica needs for batch `index`, or with ragged
 * data, for a large batch of as many samples. */
lk_status lk_prepare_batch(lk_engine *engine, int replica, const lk_task *task, int64_t index);

/* NULL if there is none yet. The second call then compiles it, while the device is idle. */
lk_cached_plan *lk_find_plan(lk_replica *replica, const lk_portion *own);
lk_status lk_obtain_plan(lk_engine *engine, int replica, const lk_portion *own,
                         lk_cached_plan **out);

/* Between steps, before the task goes away. */
void lk_forget_plans(lk_engine *engine, const lk_task *task);

/* ---- residents.c ---- */

/* Not collective, and after memory is reserved. Copies the task's arrays to each GPU that has room
 * to spare, if `steps` more batches would send them there several times over. */
lk_status lk_keep_samples_on_devices(lk_engine *engine, const lk_task *task, int64_t steps);
void lk_release_samples(lk_replica *replica, lk_device *device);

/* NULL if that input's samples are on the host alone. */
const lk_held_samples *lk_find_resident(const lk_replica *replica, const lk_task *task,
                                        const char *input);

/* ---- tables.c ---- */

/* Marks the weights of which a global batch looks up few rows. `probe` is a step of any size. */
lk_status lk_choose_tables(lk_engine *engine, const lk_task *task, const lk_graph *probe,
                           bool *by_rows);

/* Sets duty->lookups, in `arena`, if another replica may have more than this one. */
lk_status lk_agree_on_lookups(const lk_task *task, const lk_step_size *size, lk_arena *arena,
                              lk_duty *duty);

#endif
