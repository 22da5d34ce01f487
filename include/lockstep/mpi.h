/* A world on a frontend's own communicator. <lockstep/lockstep.h> does not include this header. The
 * program must use the MPI library that Lockstep was built with. */
#ifndef LOCKSTEP_MPI_H
#define LOCKSTEP_MPI_H

#include <lockstep/world.h>

#include <mpi.h>

/* lk_world_create_within() for the ranks of `comm`, an intracommunicator, which alone call it. Its
 * collectives, shared memory, watchdog and checkpoints involve no other process, and its ranks are
 * those of `comm`. It works on duplicates, so the caller may go on using `comm`, or free it.
 *
 * MPI must be running, best with MPI_THREAD_MULTIPLE, and the world must be destroyed before MPI
 * ends. After LK_TIMEOUT, messages are left unfinished: exit, or call MPI_Abort() and no other. */
LK_API LK_MUST_USE lk_status lk_world_create_on(MPI_Comm comm, double timeout, lk_world **out);

#endif
