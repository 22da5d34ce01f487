/* Op handles: the units that a plan runs, each on one lane. */
#ifndef LK_EXECUTOR_HANDLE_H
#define LK_EXECUTOR_HANDLE_H

#include "executor/buckets.h"
#include "ops/kernel.h"

enum { LK_NO_EVENT = -1 };

/* The memory that a handle touches through one operand. */
typedef struct lk_access {
  bool is_present, writes;
  lk_region region;
  size_t address; /* Of element 0. */
  lk_range bytes; /* The whole buffer. */
} lk_access;

typedef struct lk_handle {
  enum { LK_FEED, LK_LAUNCH, LK_FETCH } kind;
  lk_lane lane;
  const lk_op_def *op;  /* NULL for a fetch. */
  const char *name;     /* A feed's input, a fetch's result, or the node's name; may be NULL. */
  lk_kernel *kernel;    /* For a launch. */
  const char *operands; /* The types of its first few, for a trace. */
  double multiply_adds;
  lk_tensor host; /* Where a feed copies from, and a fetch to. */
  int access_count;
  lk_access *accesses; /* The operands, and after a launch's its scratch. */

  int waits[LK_LANE_COUNT]; /* The event of each other lane that must come first. */
  int event;                /* Recorded after it. */
  double ended_at;          /* In the last timed run. */
} lk_handle;

/* Sets the events, so that handles on different lanes that touch the same memory keep their order.
 */
void lk_order_lanes(lk_handle *handles, int count);

/* Marks the nodes of a laid-out graph whose results are only stored, such as weights' gradients.
 * The marks are in the graph's arena; NULL without memory. */
bool *lk_find_side_work(const lk_graph *g);

#endif
