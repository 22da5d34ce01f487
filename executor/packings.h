/* Weights that the optimizer also writes as panels, so that products need not pack them. That is
 * worth the memory where a product has few rows. It changes no bit of any result. */
#ifndef LK_EXECUTOR_PACKINGS_H
#define LK_EXECUTOR_PACKINGS_H

#include "executor/buckets.h"
#include "ops/kernel.h"

/* With more rows, packing is under 3% of a product. Such a product never takes the optimizer's
 * panels, and no other takes batch norm's moments, so that packing changes no bit of those. */
enum { LK_MOST_PACKED_ROWS = 256 };

struct lk_packing {
  int weight;
  lk_slot slot;
  lk_shape matrix;
  /* For products that take the matrix as it is, and transposed. Rank 0 if there are no panels. */
  lk_shape panels[2];
  size_t starts[2]; /* In bytes of LK_PANELS. */
};

typedef struct lk_packing_rules {
  lk_panel_form form;
  double growth;  /* How many times the rows of `step` a replica's products will have. */
  size_t workers; /* The group's threads, each of which needs a band of a weight. */
} lk_packing_rules;

/* Adds the packings to a layout whose one group holds every replica, with one state. */
lk_status lk_plan_packings(const lk_graph *step, const lk_packing_rules *rules, lk_arena *arena,
                           lk_state_layout *layout);

/* The weight that `value` is, but for reshapes; or -1. */
int lk_weight_behind(const lk_graph *g, lk_value value);

/* A packing's panels as a value of `g`, or LK_NO_VALUE. */
lk_value lk_panels_of(lk_graph *g, const lk_state_layout *layout, const lk_packing *packing,
                      bool transposed);

#endif
