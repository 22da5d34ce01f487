/* The replicas of one process, each with a thread, a device and a communicator of its own. */
#ifndef LK_EXECUTOR_TEAM_H
#define LK_EXECUTOR_TEAM_H

#include "collectives/host_comm.h"
#include "ops/cuda/backend.h"

typedef struct lk_team lk_team;

typedef struct lk_team_shape {
  int replicas, threads;
  bool uses_gpus;
  lk_cuda_options cuda;
  lk_dtype wire; /* Of gradients between hosts. */
} lk_team_shape;

/* Collective. Destroying is not, and accepts NULL. */
lk_status lk_team_create(lk_world *world, const lk_team_shape *shape, lk_team **out);
void lk_team_destroy(lk_team *team);

lk_target *lk_team_target(lk_team *team, int replica);

/* Runs `work` for every replica of the job at once, replica 0 on the calling thread. Collective.
 * The first failure ends the others' waits, is returned everywhere, and spoils the team. */
typedef lk_status lk_team_work(void *context, int replica);
lk_status lk_team_run(lk_team *team, lk_team_work *work, void *context);

#endif
