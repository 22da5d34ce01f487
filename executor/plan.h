/* A plan: one replica's op handles for one shape of step, prepared once and replayed. */
#ifndef LK_EXECUTOR_PLAN_H
#define LK_EXECUTOR_PLAN_H

#include "executor/handle.h"
#include "executor/passes/passes.h"

typedef struct lk_plan {
  lk_arena arena;
  lk_device *device;
  lk_handle *handles;
  int handle_count;
  lk_handle **ports; /* The feeds and fetches. */
  int port_count;
  void **addresses; /* Room for any one handle's. */
  void *constants;
  size_t constant_bytes, workspace_bytes;
  uint64_t collectives; /* A hash of their kinds, sizes and order. Replicas must agree on it. */
} lk_plan;

/* Runs the passes from lk_fuse_epilogues() on, and prepares the kernels. The graph may be freed
 * afterwards; the target must outlive the plan. Destroying accepts NULL. */
lk_status lk_compile(lk_graph *step, const lk_duty *duty, lk_target *target, lk_plan **out);
void lk_plan_destroy(lk_plan *plan);

/* The host tensor to fill before a run, or NULL if the plan does not read that input. */
const lk_tensor *lk_plan_feed(const lk_plan *plan, const char *name);
/* The host tensor that a run fills, or NULL if there is no such result. */
const lk_tensor *lk_plan_fetch(const lk_plan *plan, const char *name);

/* Runs every handle and waits for them. `regions` has all but LK_CONSTANTS. */
lk_status lk_plan_run(lk_plan *plan, char *const *regions);

/* For compile.c: `*refused` is the op of a node that failed with LK_UNSUPPORTED. */
lk_status lk_plan_create(const lk_graph *laid_out, lk_target *target, lk_plan **out,
                         const lk_op_def **refused);

#endif
