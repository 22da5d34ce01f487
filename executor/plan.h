/* A plan: one replica's op handles for one shape of step, prepared once and replayed. */
#ifndef LK_EXECUTOR_PLAN_H
#define LK_EXECUTOR_PLAN_H

#include "executor/handle.h"
#include "executor/passes/passes.h"

/* A device that works while the host goes on has two sets of feeds, used in turn, so that the next
 * run's can travel during this one. */
enum { LK_FEED_SETS = 2 };

typedef struct lk_plan {
  lk_arena arena;
  lk_target *target;
  lk_handle *handles; /* The feeds come first, and the fetches last. */
  int handle_count, feed_count, fetch_count;
  void **addresses; /* Room for any one handle's. */
  size_t constant_bytes, workspace_bytes, feed_bytes, fetch_bytes;
  void *constants;
  int set_count, next_set;
  char *staging; /* Host memory: each set of feeds, and then the fetches. */
  char *feeds;   /* The sets on the device. The host as a device reads them from `staging`. */
  bool has_run;
  bool is_timed; /* Set it to have a run note when it starts, and when each handle returns. */
  double started_at;
  void *recordings[LK_FEED_SETS];
  int recomputed;       /* How many kernels run twice, to save memory. */
  lk_text expanded;     /* The ops that the target refused, between commas. */
  uint64_t collectives; /* A hash of their kinds, sizes and order. Replicas must agree on it. */
} lk_plan;

/* Runs the passes from lk_update_ranges() on, and prepares the kernels. The graph may be freed
 * afterwards; the target must outlive the plan. Destroying accepts NULL. */
lk_status lk_compile(lk_graph *step, const lk_duty *duty, lk_target *target, lk_plan **out);
void lk_plan_destroy(lk_plan *plan);

/* Its next runs record anew, so they may have other regions. */
void lk_plan_discard_recordings(lk_plan *plan);

/* The same with `lower` as those passes. An op that the target refuses is expanded. */
typedef lk_status lk_lowering(lk_graph **graph, const void *context);
lk_status lk_compile_by(lk_graph *step, lk_lowering *lower, const void *context, lk_target *target,
                        lk_plan **out);

/* The passes of lk_compile(), with the duty as `context`. */
lk_lowering lk_lower_step;

/* For compile.c: `*refused` is the op of a node that failed with LK_UNSUPPORTED. */
lk_status lk_plan_create(const lk_graph *laid_out, lk_target *target, lk_plan **out,
                         const lk_op_def **refused);

/* ---- run.c ---- */

/* The host tensor to fill for the next run, or NULL if the plan does not read that input. Each
 * must then be sent, which may happen while the run before is under way. */
const lk_tensor *lk_plan_feed(const lk_plan *plan, const char *name);
lk_status lk_plan_send(lk_plan *plan, const char *name);

/* All samples of one input in device memory, and room there for the numbers of one run's. */
typedef struct lk_held_samples {
  lk_tensor samples;
  int64_t *numbers;
} lk_held_samples;

/* In place of filling and sending: has the device pick these samples. Each must take at least as
 * many bytes as its number does. */
lk_status lk_plan_pick(lk_plan *plan, const char *name, const lk_held_samples *from,
                       const int64_t *numbers);

/* Starts the other handles. `regions` has all but LK_CONSTANTS and LK_FEEDS, and must be the same
 * in every run. */
lk_status lk_plan_start(lk_plan *plan, char *const *regions);
lk_status lk_plan_finish(lk_plan *plan);

/* The host tensor that a finished run has filled, or NULL if there is no such result. */
const lk_tensor *lk_plan_fetch(const lk_plan *plan, const char *name);

#endif
