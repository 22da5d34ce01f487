/* Messages between processes. Every call is non-blocking and then polled, so that it has a limit.
 */
#include "collectives/mpi/transport.h"

#include "collectives/shared_memory.h"
#include "runtime/device.h"

#include <stdio.h>

/* MPI counts in int. Far shorter messages are as fast, and each one is a sign of progress. */
enum { MAX_MESSAGE_BYTES = 1 << 24 };

/* A process that has failed does not wait long to tell the others: they may be waiting for it
 * somewhere else, and never come. */
static const double seconds_to_tell_failure = 5;

lk_status lk_mpi_check(int code, const char *call) {
  if (code == MPI_SUCCESS) return LK_OK;
  char text[MPI_MAX_ERROR_STRING] = "";
  int length = 0;
  MPI_Error_string(code, text, &length);
  return lk_fail(LK_FAILED, "%s failed: %s", call, text);
}

/* Taking the lock waits for the calls that are under way. */
void lk_world_give_up(lk_world *world) {
  world->broken = true;
  if (!world->mpi) return;
  pthread_rwlock_wrlock(&world->mpi->lock);
  pthread_rwlock_unlock(&world->mpi->lock);
}

lk_status lk_mpi_enter(lk_world *world) {
  pthread_rwlock_rdlock(&world->mpi->lock);
  if (!world->broken) return LK_OK;
  pthread_rwlock_unlock(&world->mpi->lock);
  lk_world_give_up(world);
  return lk_world_check(world);
}

lk_status lk_mpi_leave(lk_world *world, int code, const char *call) {
  pthread_rwlock_unlock(&world->mpi->lock);
  if (code != MPI_SUCCESS) lk_world_give_up(world);
  return lk_mpi_check(code, call);
}

typedef struct pending {
  lk_world *world;
  MPI_Request *request;
} pending;

static lk_status is_complete(void *context, bool *is_done) {
  const pending *self = context;
  int flag = 0;
  LK_MPI_LOCKED(self->world, MPI_Test(self->request, &flag, MPI_STATUS_IGNORE));
  *is_done = flag;
  return LK_OK;
}

lk_status lk_mpi_wait(lk_world *world, lk_deadline deadline, MPI_Request *request,
                      const char *for_what) {
  lk_status status =
      lk_wait_until(world, deadline, for_what, is_complete, &(pending){world, request});
  if (status != LK_OK) lk_world_give_up(world);
  return status;
}

static lk_status broadcast(lk_world *world, MPI_Comm comm, int root, void *data, size_t bytes) {
  for (size_t done = 0; done < bytes; done += MAX_MESSAGE_BYTES) {
    MPI_Request request = MPI_REQUEST_NULL;
    int count = (int)LK_MIN(bytes - done, MAX_MESSAGE_BYTES);
    LK_MPI_LOCKED(world, MPI_Ibcast((char *)data + done, count, MPI_BYTE, root, comm, &request));
    LK_TRY(lk_mpi_wait(world, (lk_deadline){0}, &request, "a broadcast"));
  }
  return LK_OK;
}

lk_status lk_world_broadcast(lk_world *world, void *data, size_t bytes) {
  lk_world_begin_collective(world, "broadcast");
  return world->size > 1 ? broadcast(world, world->mpi->all, 0, data, bytes) : LK_OK;
}

lk_status lk_world_sum(lk_world *world, int64_t *counts, int length) {
  lk_world_begin_collective(world, "sum of counts");
  if (world->size == 1) return LK_OK;
  MPI_Request request = MPI_REQUEST_NULL;
  LK_MPI_LOCKED(world, MPI_Iallreduce(MPI_IN_PLACE, counts, length, MPI_INT64_T, MPI_SUM,
                                      world->mpi->all, &request));
  return lk_mpi_wait(world, (lk_deadline){0}, &request, "the other ranks");
}

typedef struct verdict {
  lk_status status;
  char message[LK_MESSAGE_BYTES];
} verdict;

/* Replaces `outcome` with that of the lowest rank that failed by itself, or else at all. */
static lk_status find_verdict(lk_world *world, MPI_Comm comm, verdict *outcome) {
  int rank = 0;
  LK_MPI(MPI_Comm_rank(comm, &rank));
  int claim = outcome->status == LK_PEER_FAILED ? world->size + rank : rank;
  if (outcome->status == LK_OK) claim = 2 * world->size;
  MPI_Request request = MPI_REQUEST_NULL;
  lk_deadline deadline = {.limit = outcome->status == LK_OK ? 0 : seconds_to_tell_failure};
  LK_MPI_LOCKED(world, MPI_Iallreduce(MPI_IN_PLACE, &claim, 1, MPI_INT, MPI_MIN, comm, &request));
  LK_TRY(lk_mpi_wait(world, deadline, &request, "the other ranks"));
  if (claim == 2 * world->size) return LK_OK;
  return broadcast(world, comm, claim % world->size, outcome, sizeof *outcome);
}

static lk_status agree(lk_world *world, MPI_Comm comm, lk_status status) {
  if (status == LK_TIMEOUT) lk_world_give_up(world);
  if (world->broken) return status != LK_OK ? status : lk_world_check(world);
  verdict outcome;
  outcome.status = status;
  snprintf(outcome.message, sizeof outcome.message, "%s",
           status == LK_OK ? "" : lk_error_message());
  lk_status reached = find_verdict(world, comm, &outcome);
  if (outcome.status == LK_OK) return reached;
  return lk_fail(outcome.status, "%s", outcome.message);
}

lk_status lk_world_agree(lk_world *world, lk_status status) {
  lk_world_begin_collective(world, "status check");
  return world->size > 1 ? agree(world, world->mpi->all, status) : status;
}

lk_status lk_world_require_same(lk_world *world, uint64_t value, const char *what) {
  uint64_t first = value;
  lk_status status = lk_world_broadcast(world, &first, sizeof first);
  if (status == LK_OK && first != value)
    status = lk_fail(LK_INVALID, "rank %d differs from rank 0 in %s", world->rank, what);
  return lk_world_agree(world, status);
}

typedef struct channel {
  MPI_Comm comm;
  lk_deadline pace;
  int (*send)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);
} channel;

static lk_status exchange(lk_world *world, channel way, const lk_swap *swap) {
  size_t longer = LK_MAX(swap->send_bytes, swap->receive_bytes);
  for (size_t done = 0; done < longer; done += MAX_MESSAGE_BYTES) {
    MPI_Request incoming = MPI_REQUEST_NULL;
    MPI_Request outgoing = MPI_REQUEST_NULL;
    /* The send goes first. Otherwise the peer's leave to send queues behind the peer's own data,
     * and the two directions take turns. */
    if (done < swap->send_bytes) {
      int count = (int)LK_MIN(swap->send_bytes - done, MAX_MESSAGE_BYTES);
      LK_MPI_LOCKED(world, way.send((const char *)swap->send + done, count, MPI_BYTE, swap->to_rank,
                                    0, way.comm, &outgoing));
    }
    if (done < swap->receive_bytes) {
      int count = (int)LK_MIN(swap->receive_bytes - done, MAX_MESSAGE_BYTES);
      LK_MPI_LOCKED(world, MPI_Irecv((char *)swap->receive + done, count, MPI_BYTE, swap->from_rank,
                                     0, way.comm, &incoming));
    }
    LK_TRY(lk_mpi_wait(world, way.pace, &incoming, "another rank to send"));
    LK_TRY(lk_mpi_wait(world, way.pace, &outgoing, "another rank to receive"));
  }
  return LK_OK;
}

lk_status lk_world_exchange(lk_world *world, int to_rank, const void *send, size_t send_bytes,
                            int from_rank, void *receive, size_t receive_bytes) {
  return exchange(world, (channel){world->mpi->all, {0}, MPI_Isend},
                  &(lk_swap){to_rank, from_rank, send, receive, send_bytes, receive_bytes});
}

lk_status lk_world_exchange_in_background(lk_world *world, int to_rank, const void *send,
                                          size_t send_bytes, int from_rank, void *receive,
                                          size_t receive_bytes) {
  static const atomic_bool never = false;
  return exchange(world, (channel){world->mpi->background, {.is_urgent = &never}, MPI_Issend},
                  &(lk_swap){to_rank, from_rank, send, receive, send_bytes, receive_bytes});
}

lk_status lk_world_exchange_gradients(lk_world *world, const lk_swap *swap,
                                      const atomic_bool *is_urgent) {
  return exchange(world, (channel){world->mpi->gradients, {.is_urgent = is_urgent}, MPI_Isend},
                  swap);
}

lk_status lk_world_sum_leaders(lk_world *world, double *values, size_t count) {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Comm comm = world->mpi->leaders;
  LK_MPI_LOCKED(
      world, MPI_Iallreduce(MPI_IN_PLACE, values, (int)count, MPI_DOUBLE, MPI_SUM, comm, &request));
  return lk_mpi_wait(world, (lk_deadline){0}, &request, "the other hosts");
}

lk_status lk_mpi_share(lk_world *world, MPI_Comm comm, size_t bytes, void **out) {
  *out = NULL;
  int rank = 0;
  LK_MPI(MPI_Comm_rank(comm, &rank));
  lk_shared_handle handle = {.descriptor = -1};
  LK_TRY(agree(world, comm, rank == 0 ? lk_shared_create(bytes, &handle) : LK_OK));
  lk_status status = broadcast(world, comm, 0, &handle, sizeof handle);
  if (status == LK_OK) status = lk_shared_map(&handle, bytes, out);
  status = agree(world, comm, status);
  if (rank == 0) lk_shared_close(&handle);
  if (status != LK_OK) {
    lk_free_pages(*out, lk_shared_size(bytes));
    *out = NULL;
  }
  return status;
}

lk_status lk_world_share_unfilled(lk_world *world, size_t bytes, void **out) {
  if (world->group_size == 1) return lk_world_agree(world, lk_alloc_pages(bytes, out));
  return lk_world_agree(world, lk_mpi_share(world, world->mpi->group, bytes, out));
}

lk_status lk_world_fill(lk_world *world, void *memory, size_t bytes, lk_range part) {
  if (world->group_size == 1) return lk_world_agree(world, LK_OK);
  lk_range own =
      lk_share(lk_range_size(part), (size_t)world->group_rank, (size_t)world->group_size);
  own = (lk_range){part.begin + own.begin, part.begin + own.end};
  return lk_world_agree(world, lk_shared_fill(memory, bytes, own));
}

lk_status lk_world_share(lk_world *world, size_t bytes, void **out) {
  LK_TRY(lk_world_share_unfilled(world, bytes, out));
  lk_status status = lk_world_fill(world, *out, bytes, (lk_range){0, bytes});
  if (status == LK_OK) return LK_OK;
  lk_world_unshare(world, *out, bytes);
  *out = NULL;
  return status;
}

void lk_world_unshare(const lk_world *world, void *memory, size_t bytes) {
  lk_free_pages(memory, world->group_size == 1 ? bytes : lk_shared_size(bytes));
}
