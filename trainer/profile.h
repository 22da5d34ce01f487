/* Where a launch's steps spend their time: totals per op for the report, and a timeline of a few
 * steps. Only a CPU's handles can be timed, since a GPU's return before their work is done. */
#ifndef LK_TRAINER_PROFILE_H
#define LK_TRAINER_PROFILE_H

#include "checkpoint/json.h"
#include "collectives/world.h"
#include "executor/plan.h"

#define LK_PROFILE_FILE "profile.json"

/* One replica's. A zeroed one is empty. */
typedef struct lk_profile {
  int steps; /* That were timed. */
  int op_count;
  struct lk_op_time {
    const char *name;
    double seconds;
  } *ops;
  json_t *timeline;
  double origin;
  lk_arena arena;
} lk_profile;

typedef enum lk_timing { LK_UNTIMED, LK_TIMED, LK_TRACED } lk_timing;

/* For the step that follows `done` others of its launch. The first is unlike the rest. */
lk_timing lk_timing_of(int64_t done, bool traces);

/* Adds a plan that has just run with plan->is_timed. `began` is when its feeding did. */
lk_status lk_profile_add(lk_profile *self, const lk_plan *plan, double began, lk_timing timing,
                         int64_t step);
void lk_profile_clear(lk_profile *self);

/* The replica's entry in the profile's file; NULL without memory. */
json_t *lk_profile_to_json(const lk_profile *self);

/* Collective. Rank 0 writes {key: [...]} with every process's `items`, which this frees. NULL
 * stands for a lack of memory. */
lk_status lk_write_gathered(lk_world *world, json_t *items, const char *key, const char *path);

#endif
