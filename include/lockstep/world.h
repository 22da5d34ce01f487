/* The processes of one job. A function that takes a world is collective unless it says otherwise:
 * every process calls it, in the same order, on the thread that created the world, and all get
 * the same status. */
#ifndef LOCKSTEP_WORLD_H
#define LOCKSTEP_WORLD_H

#include <lockstep/status.h>
#include <lockstep/types.h>

typedef struct lk_world lk_world;

/* Joins the processes that a launcher such as mpirun started. Without a launcher, the world is
 * this process and MPI is not started. If MPI is running already it is used and left running;
 * otherwise a launched process can create only one world in its life. */
LK_API LK_MUST_USE lk_status lk_world_create(lk_world **out);

enum { LK_DEFAULT_TIMEOUT = 60 };

/* The same, with another timeout in seconds. A watchdog thread ends the job with LK_TIMEOUT when a
 * rank is silent for that long, or when ranks wait and none makes progress. It holds from start-up
 * until a trainer, an evaluation or a prediction brings its own setting "timeout". */
LK_API LK_MUST_USE lk_status lk_world_create_within(double timeout, lk_world **out);

/* Some calls cannot be made to return: MPI's start and end, or a GPU's driver. So the watchdog
 * calls this handler, on a thread of its own, if the world still exists a second after it has ended
 * the job. The handler should print `message` if `reports` is true, which it is on one rank as a
 * rule, and call _exit(). Without a handler, such a call blocks for ever. Set it before any other
 * call. */
typedef void lk_fatal_handler(const char *message, bool reports, void *context);
LK_API void lk_set_fatal_handler(lk_fatal_handler *handler, void *context);

/* Accepts NULL. After LK_TIMEOUT it waits for nobody: exit non-zero and mpirun ends the rest. */
LK_API void lk_world_destroy(lk_world *world);

/* Not collective. */
LK_API int lk_world_rank(const lk_world *world);
LK_API int lk_world_size(const lk_world *world);

/* Turns each process's own status into the job's: if any failed, all return the first such
 * status and its message. Call it after work that can fail on one process alone. */
LK_API LK_MUST_USE lk_status lk_world_agree(lk_world *world, lk_status status);

/* Fails with LK_INVALID on all processes, naming the lowest rank that differs in `what`, unless all
 * give the same value. */
LK_API LK_MUST_USE lk_status lk_world_require_same(lk_world *world, uint64_t value,
                                                   const char *what);

/* Copies rank 0's bytes to every process. All give the same size. */
LK_API LK_MUST_USE lk_status lk_world_broadcast(lk_world *world, void *data, size_t bytes);

/* Sums counts in place over the processes. */
LK_API LK_MUST_USE lk_status lk_world_sum(lk_world *world, int64_t *counts, int length);

/* Whether this process should print the error just returned, so that it appears once: rank 0, the
 * one whose watchdog has ended the job, or one that has lost touch with the others. Not collective.
 */
LK_API bool lk_world_reports_errors(const lk_world *world);

#endif
