/* What the files that wrap MPI share. */
#ifndef LK_COLLECTIVES_MPI_TRANSPORT_H
#define LK_COLLECTIVES_MPI_TRANSPORT_H

#include "collectives/watchdog.h"

#include <mpi.h>
#include <pthread.h>

struct lk_mpi {
  MPI_Comm all, group, leaders;
  MPI_Comm background, gradients, heartbeats; /* All ranks again, for a thread each. */
  bool started_here;
  pthread_rwlock_t lock;
  struct lk_roll_call *roll_call;
  struct lk_heart *heart;
};

lk_status lk_mpi_check(int code, const char *call);
#define LK_MPI(call) LK_TRY(lk_mpi_check(call, #call))

/* A wait that fails leaves its requests behind, and their buffers are soon freed. Any later call
 * of MPI, on any thread, could still write there. So calls that do not block share a lock, and are
 * refused once the world is broken. One that fails breaks it. */
lk_status lk_mpi_enter(lk_world *world);
lk_status lk_mpi_leave(lk_world *world, int code, const char *call);
#define LK_MPI_LOCKED(world, call)                                                                 \
  do {                                                                                             \
    LK_TRY(lk_mpi_enter(world));                                                                   \
    LK_TRY(lk_mpi_leave(world, call, #call));                                                      \
  } while (0)

lk_status lk_mpi_wait(lk_world *world, lk_deadline deadline, MPI_Request *request,
                      const char *for_what);

/* Shares memory among the processes of `comm`. They all succeed, or all fail. */
lk_status lk_mpi_share(lk_world *world, MPI_Comm comm, size_t bytes, void **out);

/* ---- roll_call.c ---- */

/* Watches start-up, from before MPI_Init until the heartbeats can begin. Ending is harmless if it
 * has not begun. */
lk_status lk_roll_call_begin(lk_world *world);
void lk_roll_call_end(lk_world *world);

/* ---- heartbeat.c ---- */

/* Collective, unless the world is broken. Stopping is harmless if they have not started. */
lk_status lk_heartbeats_start(lk_world *world);
lk_status lk_heartbeats_stop(lk_world *world);

#endif
