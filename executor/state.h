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
  char **blocks;    /* Likewise. */
  float *pieces;    /* Host memory that values pass through: a piece per replica. */
  int *shard_ranks; /* On rank 0: who has each run of `replicas` shards. */
} lk_state;

/* The size of a group's block, and of one region in it. */
size_t lk_state_bytes(const lk_state_layout *layout, int members);
size_t lk_region_bytes(const lk_state_layout *layout, lk_region region, int members);

/* Collective. Reserves zeroed memory for a state whose first four fields are set. */
lk_status lk_state_reserve(lk_state *state);
/* Collective. On the host, gradients take no room until this call or their first use. So each
 * process can hold its copy of the model's first weights in their stead. */
lk_status lk_state_fill_gradients(const lk_state *state);
/* Accepts a state that has none. */
void lk_state_release(lk_state *state);

/* Sets the addresses of one of this process's replicas, for all regions from LK_UNTRAINED on. */
void lk_state_regions(const lk_state *state, int replica, char **regions);

/* These take a replica of this process too. */
lk_device *lk_state_device(const lk_state *state, int replica);
char *lk_state_address(const lk_state *state, int replica, lk_location where);

/* The shard of this process's replica 0. Those of its other replicas follow. */
int lk_state_first_shard(const lk_state *state);

/* Returns when the bytes have arrived. */
lk_status lk_copy_now(lk_device *device, void *to, const void *from, size_t bytes);

/* The calls below take LK_MASTER for a weight's values, or a moment's region for a trained one's.
 * No step may be running anywhere in the group. */

/* Every process gives the whole tensor, and takes what it holds. */
lk_status lk_state_write(const lk_state *state, int weight, lk_region region,
                         const lk_tensor *values);

/* The same for the elements from `first` on, as many as `values` has. */
lk_status lk_state_write_part(const lk_state *state, int weight, lk_region region, size_t first,
                              const lk_tensor *values);

#endif
