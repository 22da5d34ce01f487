/* The memory planner: an address for every value of a laid-out graph, so that a step allocates
 * nothing. Values whose lives do not overlap share memory. */
#ifndef LK_EXECUTOR_MEMORY_H
#define LK_EXECUTOR_MEMORY_H

#include "executor/buckets.h"

typedef struct lk_memory_plan {
  lk_location *storages; /* Per value that is its own storage. */
  size_t *scratch;       /* Per node: where in the workspace its kernel's own room starts. */
  size_t workspace_bytes, constant_bytes, feed_bytes;
} lk_memory_plan;

/* `scratch_bytes` has an entry per node, and so has `is_aside` unless it is NULL. A node on the
 * side lane keeps its memory for a while, so that the next ones need not wait for it. The plan
 * lives in the graph's arena. */
lk_status lk_plan_memory(const lk_graph *graph, const size_t *scratch_bytes, const bool *is_aside,
                         lk_memory_plan *out);

/* Where a value's element 0 is. */
lk_location lk_value_location(const lk_graph *graph, const lk_memory_plan *plan, lk_value value);

#endif
