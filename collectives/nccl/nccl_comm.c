#include "collectives/nccl/nccl_comm.h"

#include <nccl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// clang-format off
#define CALLS(X) \
  X(ncclGetErrorString) X(ncclGetLastError) X(ncclGetUniqueId) X(ncclCommInitRank) \
  X(ncclCommGetAsyncError) X(ncclCommAbort) X(ncclCommDestroy) \
  X(ncclAllReduce) X(ncclReduceScatter) X(ncclAllGather)
// clang-format on

static struct {
  CALLS(LK_CALL_POINTER)
} nccl;
static lk_library library = LK_LIBRARY("libnccl.so.2", CALLS, nccl);

_Static_assert(sizeof(ncclUniqueId) == LK_NCCL_ID_BYTES, "NCCL's id has another size");

static const double seconds_to_close = 5;

static lk_status check(ncclResult_t code, const char *call) {
  if (code == ncclSuccess) return LK_OK;
  return lk_fail(code == ncclInvalidUsage ? LK_INVALID : LK_FAILED, "%.*s: %s. %s",
                 LK_NAME_IN(call), nccl.ncclGetErrorString(code), nccl.ncclGetLastError(NULL));
}

#define NCCL(call) LK_DRIVER_CALL(#call, check(nccl.call, #call))

/* ---- Errands: connecting and ending can block for ever, so a thread of their own does them ----
 */

typedef struct lk_errand {
  enum { CONNECT, ABORT, DESTROY } kind;
  int ordinal, rank, size;
  ncclUniqueId id;
  ncclComm_t handle;
  ncclResult_t result;
  atomic_bool is_done;
  atomic_int holders; /* The last of the thread and its sender frees it. */
} errand;

static void let_go(errand *self) {
  if (atomic_fetch_sub(&self->holders, 1) == 1) free(self);
}

static void *run_errand(void *argument) {
  errand *self = argument;
  if (self->kind == CONNECT) lk_begin_activity(LK_PREPARING, "ncclCommInitRank");
  lk_cudart.cudaSetDevice(self->ordinal);
  if (self->kind == CONNECT)
    self->result = nccl.ncclCommInitRank(&self->handle, self->size, self->id, self->rank);
  if (self->kind == ABORT) self->result = nccl.ncclCommAbort(self->handle);
  if (self->kind == DESTROY) self->result = nccl.ncclCommDestroy(self->handle);
  atomic_store(&self->is_done, true);
  let_go(self);
  return NULL;
}

/* Takes over the communicator's handle. Returns NULL if no thread can start. */
static errand *send_errand(lk_nccl_comm *comm, int kind, const void *id) {
  errand *self = lk_calloc(1, sizeof *self);
  if (!self) return NULL;
  *self = (errand){.kind = kind,
                   .ordinal = comm->gpu->ordinal,
                   .rank = comm->comm.rank,
                   .size = comm->comm.size,
                   .handle = comm->handle,
                   .holders = 2};
  if (id) memcpy(&self->id, id, sizeof self->id);
  comm->handle = NULL;
  pthread_t thread;
  if (pthread_create(&thread, NULL, run_errand, self) != 0) {
    free(self);
    return NULL;
  }
  pthread_detach(thread);
  return self;
}

static lk_status load(void) {
  /* By default NCCL connects peers within their first collective, where no deadline can reach. */
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  /* A recording would register its buffers, which can change the order of a sum. A resumed run's
   * first step is not recorded, and must round as the recorded one did. */
  setenv("NCCL_GRAPH_REGISTER", "0", 0);
  return lk_load_library(&library);
}

lk_status lk_nccl_make_id(void *id) {
  LK_TRY(load());
  NCCL(ncclGetUniqueId(id));
  return LK_OK;
}

static lk_status is_run(void *context, bool *is_done) {
  *is_done = atomic_load(&((errand *)context)->is_done);
  return LK_OK;
}

lk_status lk_nccl_connect(lk_nccl_comm *comm, const void *id) {
  LK_TRY(load());
  errand *connecting = send_errand(comm, CONNECT, id);
  LK_ALLOCATED(connecting);
  lk_status status =
      comm->host->wait_until(comm->host, "the other GPUs to connect", is_run, connecting);
  if (status == LK_OK) status = check(connecting->result, "ncclCommInitRank");
  if (status == LK_OK) comm->handle = connecting->handle;
  let_go(connecting);
  if (status != LK_INVALID) return status;
  return lk_context(status,
                    "each replica needs a GPU of its own; start fewer, or use --device cpu");
}

lk_status lk_nccl_check(lk_nccl_comm *comm) {
  ncclResult_t code = ncclSuccess;
  if (comm->handle) NCCL(ncclCommGetAsyncError(comm->handle, &code));
  return code == ncclInProgress ? LK_OK : check(code, "a collective");
}

void lk_nccl_abort(lk_nccl_comm *comm) {
  if (comm->handle) comm->aborting = send_errand(comm, ABORT, NULL);
}

void lk_nccl_close(lk_nccl_comm *comm) {
  errand *ending = comm->handle ? send_errand(comm, DESTROY, NULL) : comm->aborting;
  if (!ending) return;
  lk_deadline deadline = {.limit = seconds_to_close};
  while (!atomic_load(&ending->is_done))
    if (!lk_keep_waiting(&deadline)) break;
  let_go(ending);
  comm->aborting = NULL;
}

/* ---- The communicator's table ---- */

static cudaStream_t stream_of(const lk_nccl_comm *self) {
  return self->gpu->streams[LK_LANE_COMMUNICATION];
}

/* A thread's next CUDA call may wait for its collective, holding a lock of the whole process: to
 * load a kernel, or for room in the launch queue. So none goes on until all have launched theirs.
 */
static lk_status meet_other_threads(const lk_nccl_comm *self) {
  return self->shares_process ? self->host->barrier(self->host) : LK_OK;
}

static lk_status copy_own(const lk_nccl_comm *self, const void *in, void *out, size_t bytes) {
  LK_TRY(lk_gpu_use(self->gpu));
  LK_CUDA(cudaMemcpyAsync(out, in, bytes, cudaMemcpyDefault, stream_of(self)));
  return LK_OK;
}

static lk_status all_reduce(lk_comm *comm, const double *in, double *out, size_t count) {
  const lk_nccl_comm *self = (const lk_nccl_comm *)comm;
  if (comm->size == 1) return copy_own(self, in, out, count * sizeof *out);
  LK_TRY(lk_gpu_use(self->gpu));
  NCCL(ncclAllReduce(in, out, count, ncclFloat64, ncclSum, self->handle, stream_of(self)));
  return meet_other_threads(self);
}

static lk_status join(lk_comm *comm, const void *in, void *out, size_t bytes) {
  const lk_nccl_comm *self = (const lk_nccl_comm *)comm;
  if (comm->size == 1) return copy_own(self, in, out, bytes);
  LK_TRY(lk_gpu_use(self->gpu));
  NCCL(ncclAllGather(in, out, bytes, ncclUint8, self->handle, stream_of(self)));
  return meet_other_threads(self);
}

static lk_status reduce_scatter(lk_comm *comm, float *first, size_t stride, size_t count) {
  const lk_nccl_comm *self = (const lk_nccl_comm *)comm;
  lk_range own = lk_own_shard(comm, count);
  if (comm->size == 1) return LK_OK;
  LK_TRY(lk_gpu_use(self->gpu));
  NCCL(ncclReduceScatter(first, first + own.begin, lk_range_size(own), ncclFloat32, ncclSum,
                         self->handle, stream_of(self)));
  return meet_other_threads(self);
}

static lk_status all_gather(lk_comm *comm, void *elements, size_t size, size_t count) {
  const lk_nccl_comm *self = (const lk_nccl_comm *)comm;
  lk_range own = lk_own_shard(comm, count);
  if (comm->size == 1) return LK_OK;
  LK_TRY(lk_gpu_use(self->gpu));
  NCCL(ncclAllGather((char *)elements + own.begin * size, elements, lk_range_size(own) * size,
                     ncclUint8, self->handle, stream_of(self)));
  return meet_other_threads(self);
}

static lk_status barrier(lk_comm *comm) {
  return LK_OK;
}

static lk_status sum_on_host(lk_comm *comm, const double *in, double *out, size_t count) {
  lk_comm *host = ((lk_nccl_comm *)comm)->host;
  return host->sum_on_host(host, in, out, count);
}

static lk_status wait_until(lk_comm *comm, const char *for_what, lk_poll *poll, void *context) {
  lk_comm *host = ((lk_nccl_comm *)comm)->host;
  return host->wait_until(host, for_what, poll, context);
}

lk_nccl_comm lk_nccl_comm_of(lk_comm *host, lk_gpu *gpu) {
  lk_comm comm = {.rank = host->rank,
                  .size = host->size,
                  .members = 1,
                  .first_shard = host->rank,
                  .all_reduce = all_reduce,
                  .join = join,
                  .reduce_scatter = reduce_scatter,
                  .all_gather = all_gather,
                  .barrier = barrier,
                  .sum_on_host = sum_on_host,
                  .wait_until = wait_until};
  return (lk_nccl_comm){.comm = comm, .host = host, .gpu = gpu};
}
