/* Collectives on host memory: shared memory within a group, and MPI between the groups' leaders. */
#ifndef LK_COLLECTIVES_HOST_COMM_H
#define LK_COLLECTIVES_HOST_COMM_H

#include "collectives/comm.h"
#include "collectives/world.h"

/* The communicators of this process's replicas. */
typedef struct lk_host_comms lk_host_comms;

/* Collective. Gradients go between groups as `wire`. Destroy the result even if this fails; that is
 * not collective, and accepts NULL. */
lk_status lk_host_comms_create(lk_world *world, int replicas, lk_dtype wire, lk_host_comms **out);
void lk_host_comms_destroy(lk_host_comms *comms);

/* Replica 0 must run on the thread that created the world. */
lk_comm *lk_host_comm(lk_host_comms *comms, int replica);

/* Makes every wait in the group, now or later, fail with the calling thread's message. */
void lk_host_comms_abort(lk_host_comms *comms);

/* After a failure: ends what was deferred, so that its memory can be freed. */
void lk_host_comms_quiesce(lk_host_comms *comms);

#endif
