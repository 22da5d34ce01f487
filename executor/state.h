/* The memory behind the replicas' lk_state_layouts: weights, gradients and the optimizer's state.
 * A group on the host keeps it in one shared block, so that its members can read each other's
 * gradients. A GPU is a group of one. */
#ifndef LK_EXECUTOR_STATE_H
#define LK_EXECUTOR_STATE_H

#include "executor/buckets.h"
#include "executor/team.h"

typedef struct lk_state {
  lk_world *world;
  lk_team *team;
  const lk_state_layout *layouts; /* Per replica of this process. */
  int replicas;
  char **blocks; /* Likewise. */
  float *piece;  /* Host memory that values pass through. */
} lk_state;

/* The size of a group's block. */
size_t lk_state_bytes(const lk_state_layout *layout, int members);

/* Collective. Reserves zeroed memory for a state whose first four fields are set. */
lk_status lk_state_reserve(lk_state *state);
/* Accepts a state that has none. */
void lk_state_release(lk_state *state);

/* Sets the addresses of one of this process's replicas, for all regions from LK_UNTRAINED on. */
void lk_state_regions(const lk_state *state, int replica, char **regions);

/* The calls below take LK_MASTER for a weight's values, or a moment's region for a trained one's.
 * No step may be running anywhere in the group. */

/* Every process gives the whole tensor, and takes what it holds. */
lk_status lk_state_write(const lk_state *state, int weight, lk_region region,
                         const lk_tensor *values);

/* Collective. Rank 0 gets the elements in `range`; elsewhere `out` is not used. */
lk_status lk_state_read(const lk_state *state, int weight, lk_region region, lk_range range,
                        float *out);

/* Looks at the shards of the trained weights that this process's replicas own, and at the running
 * statistics. Other buffers may hold infinities on purpose, as masks do. */
lk_status lk_state_is_finite(const lk_state *state, const lk_graph *model, bool *out);

#endif
