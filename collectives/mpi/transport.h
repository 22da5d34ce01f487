/* What the files that wrap MPI share. */
#ifndef LK_COLLECTIVES_MPI_TRANSPORT_H
#define LK_COLLECTIVES_MPI_TRANSPORT_H

#include "collectives/world.h"

#include <mpi.h>

struct lk_mpi {
  MPI_Comm all, background, group, leaders;
  bool started_here;
};

lk_status lk_mpi_check(int code, const char *call);
#define LK_MPI(call) LK_TRY(lk_mpi_check(call, #call))

/* Waits for at most the world's patience, and then marks the world as broken. */
lk_status lk_mpi_wait(lk_world *world, MPI_Request *request, const char *for_what);

/* Shares memory among the processes of `comm`. They all succeed, or all fail. */
lk_status lk_mpi_share(lk_world *world, MPI_Comm comm, size_t bytes, void **out);

#endif
