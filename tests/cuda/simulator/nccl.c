/* NCCL. Ranks meet in a shared mapping, where each posts its input to a collective and then
 * computes its own result from everyone's. */
#include "memory.h"
#include "numbers.h"
#include "streams.h"

#include <fcntl.h>
#include <nccl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

/* The file is sparse, so only the bytes that are posted cost anything. */
enum { SEAT_BYTES = 256 << 20 };

typedef enum { ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER } collective_kind;

typedef struct {
  collective_kind kind;
  sim_type type;
  size_t count;
} signature;

/* A rank's part of the mapping, which only that rank writes. */
typedef struct {
  atomic_int ranks; /* The size of its communicator, once it has joined. */
  int device;
  char host[256];
  atomic_ulong posted, finished; /* Counts of collectives. */
  signature call;
  max_align_t input[SEAT_BYTES / sizeof(max_align_t)];
} seat;

/* Never freed, since queued work may outlive an abort. */
struct ncclComm {
  ncclComm_t next;
  seat *seats; /* NULL once it has been destroyed or aborted. */
  int rank, ranks, device, graph_uses;
  unsigned long issued;
};

typedef struct {
  ncclComm_t comm;
  signature call;
  const void *input;
  void *output;
  unsigned long ticket; /* A communicator runs collectives in the order of their issue. */
} collective;

static ncclComm_t communicators;
static _Thread_local const char *last_error = "";

static ncclResult_t refuse(ncclResult_t result, const char *reason) {
  last_error = reason;
  return result;
}

const char *ncclGetLastError(ncclComm_t comm) {
  return last_error;
}

const char *ncclGetErrorString(ncclResult_t result) {
  switch (result) {
  case ncclSuccess:
    return "no error";
  case ncclInvalidArgument:
    return "invalid argument";
  case ncclInvalidUsage:
    return "invalid usage";
  default:
    return "unhandled error";
  }
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *uniqueId) {
  uint64_t number;
  if (getrandom(&number, sizeof number, 0) != sizeof number) sim_fail("no random numbers");
  /* The number goes last, so that an id sent only in part is noticed. */
  memset(uniqueId->internal, 'n', sizeof uniqueId->internal);
  snprintf(uniqueId->internal + NCCL_UNIQUE_ID_BYTES - 17, 17, "%016lx", number);
  return ncclSuccess;
}

static seat *map_seats(const char *path, int ranks) {
  size_t bytes = (size_t)ranks * sizeof(seat);
  int file = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (file < 0 || ftruncate(file, (off_t)bytes) != 0) sim_fail("cannot create %s", path);
  seat *seats = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (seats == MAP_FAILED) sim_fail("cannot map %s", path);
  close(file);
  return seats;
}

static void meet(seat *seats, int ranks, int rank) {
  const char *host = getenv("NCCL_HOSTID");
  seats[rank].device = sim_device();
  snprintf(seats[rank].host, sizeof seats[rank].host, "%s", host ? host : "");
  if (atomic_exchange(&seats[rank].ranks, ranks)) sim_fail("two ranks claim to be rank %d", rank);
  for (int peer = 0; peer < ranks; peer++) {
    while (!seats[peer].ranks)
      sim_pause();
    if (seats[peer].ranks != ranks) sim_fail("the ranks disagree on how many they are");
  }
}

static bool share_a_device(const seat *seats, int ranks) {
  for (int a = 0; a < ranks; a++)
    for (int b = 0; b < a; b++)
      if (seats[a].device == seats[b].device && strcmp(seats[a].host, seats[b].host) == 0)
        return true;
  return false;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId commId, int rank) {
  *comm = NULL;
  const char *name = commId.internal + NCCL_UNIQUE_ID_BYTES - 17;
  if (rank < 0 || rank >= nranks) return refuse(ncclInvalidArgument, "the rank is out of range");
  if (commId.internal[0] != 'n' || name[16] || strspn(name, "0123456789abcdef") != 16)
    return refuse(ncclInvalidArgument, "the id is not from ncclGetUniqueId");
  SIM_LOCK();
  char path[SIM_PATH];
  sim_path(path, "nccl-%s", name);
  seat *seats = map_seats(path, nranks);
  meet(seats, nranks, rank);
  unlink(path);
  if (share_a_device(seats, nranks)) {
    munmap(seats, (size_t)nranks * sizeof *seats);
    return refuse(ncclInvalidUsage, "Duplicate GPU detected: two ranks are on one device");
  }
  *comm = sim_allocate(sizeof **comm);
  **comm = (struct ncclComm){communicators, seats, rank, nranks, sim_device()};
  communicators = *comm;
  return ncclSuccess;
}

static void check_open(ncclComm_t comm) {
  if (!comm || !comm->seats) sim_fail("a communicator is NULL, destroyed or aborted");
}

/* A peer that has gone is not reported: on one node, NCCL does not notice either. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *asyncError) {
  SIM_LOCK();
  check_open(comm);
  *asyncError = ncclSuccess;
  return ncclSuccess;
}

static void close_communicator(ncclComm_t comm) {
  check_open(comm);
  munmap(comm->seats, (size_t)comm->ranks * sizeof(seat));
  comm->seats = NULL;
}

/* As in NCCL, collectives end at once, but the call returns only when no graph holds any. */
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  sim_log("ncclCommAbort");
  while (sim_planted("hung-abort"))
    pause();
  SIM_LOCK();
  if (!comm) return ncclSuccess;
  close_communicator(comm);
  while (comm->graph_uses)
    sim_pause();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  SIM_LOCK();
  check_open(comm);
  if (comm->graph_uses)
    sim_fail("NCCL would hang: a graph still holds the communicator's collectives");
  if (comm->seats[comm->rank].finished < comm->issued) sim_finish(comm->device, SIM_ALL_QUEUES);
  close_communicator(comm);
  return ncclSuccess;
}

static size_t part_bytes(signature call) {
  return call.count * sim_size(call.type);
}

static size_t input_bytes(const collective *c) {
  return part_bytes(c->call) * (size_t)(c->call.kind == REDUCE_SCATTER ? c->comm->ranks : 1);
}

static void check_agreement(const collective *c) {
  static const char *const kinds[] = {"an all-reduce", "a reduce-scatter", "an all-gather"};
  for (int peer = 0; peer < c->comm->ranks; peer++) {
    signature ours = c->call, theirs = c->comm->seats[peer].call;
    if (ours.kind != theirs.kind || ours.type != theirs.type || ours.count != theirs.count)
      sim_fail("collective %lu is %s of %zu (type %d) on rank %d, but %s of %zu (type %d) on rank "
               "%d",
               c->ticket, kinds[ours.kind], ours.count, ours.type, c->comm->rank,
               kinds[theirs.kind], theirs.count, theirs.type, peer);
  }
}

static void combine(const collective *c) {
  const seat *seats = c->comm->seats;
  if (c->call.kind == ALL_GATHER) {
    size_t bytes = part_bytes(c->call);
    for (int peer = 0; peer < c->comm->ranks; peer++)
      memcpy((char *)c->output + (size_t)peer * bytes, seats[peer].input, bytes);
    return;
  }
  sim_type type = c->call.type;
  int64_t count = (int64_t)c->call.count;
  int64_t first = c->call.kind == REDUCE_SCATTER ? c->comm->rank * count : 0;
  for (int64_t i = 0; i < count; i++) {
    double sum = sim_load(type, seats[0].input, first + i);
    for (int peer = 1; peer < c->comm->ranks; peer++)
      sum = sim_round(type, sum + sim_load(type, seats[peer].input, first + i));
    sim_store(type, c->output, i, sum);
  }
}

static bool run_collective(void *job) {
  const collective *c = job;
  ncclComm_t comm = c->comm;
  if (!comm->seats) return true;
  bool stalls = sim_planted("stalled-collective") || sim_planted("hung-abort");
  if (comm->rank == 1 && c->ticket >= 2 && stalls) return false;
  seat *own = &comm->seats[comm->rank];
  if (own->posted <= c->ticket) {
    for (int peer = 0; peer < comm->ranks; peer++)
      if (comm->seats[peer].finished < c->ticket) return false; /* It may still read our seat. */
    own->call = c->call;
    memcpy(own->input, c->input, input_bytes(c));
    own->posted = c->ticket + 1;
  }
  for (int peer = 0; peer < comm->ranks; peer++)
    if (comm->seats[peer].posted <= c->ticket) return false;
  check_agreement(c);
  combine(c);
  own->finished = c->ticket + 1;
  return true;
}

static void issue_collective(void *job) {
  collective *c = job;
  check_open(c->comm);
  c->ticket = c->comm->issued++;
}

static void check_buffers(const collective *c) {
  size_t part = part_bytes(c->call), in = input_bytes(c);
  size_t out = part * (size_t)(c->call.kind == ALL_GATHER ? c->comm->ranks : 1);
  if (in > SEAT_BYTES) sim_fail("collectives of over %d bytes are not simulated", SEAT_BYTES);
  sim_check_buffer(c->input, in, sim_size(c->call.type), "a collective's input");
  sim_check_buffer(c->output, out, sim_size(c->call.type), "a collective's output");
  /* In place, the smaller buffer is this rank's part of the larger. */
  uintptr_t input = (uintptr_t)c->input, output = (uintptr_t)c->output;
  if (c->call.kind == REDUCE_SCATTER) input += (size_t)c->comm->rank * part;
  if (c->call.kind == ALL_GATHER) output += (size_t)c->comm->rank * part;
  if (input != output && sim_overlap(c->input, in, c->output, out))
    sim_fail("a collective's buffers overlap, but not as an in-place call's must");
}

static sim_type type_of(ncclDataType_t type) {
  if (type == ncclFloat64) return SIM_F64;
  if (type == ncclFloat32) return SIM_F32;
  if (type == ncclFloat16) return SIM_F16;
  if (type == ncclBfloat16) return SIM_BF16;
  if (type == ncclUint8) return SIM_U8;
  sim_fail("NCCL's type %d is not simulated", type);
}

static ncclResult_t submit(collective c, ncclRedOp_t op, cudaStream_t stream) {
  SIM_LOCK();
  check_open(c.comm);
  sim_check_device(c.comm->device, "a communicator");
  if (op != ncclSum) sim_fail("only ncclSum is simulated");
  if (c.call.count == 0) return ncclSuccess;
  check_buffers(&c);
  sim_work work = {run_collective, sizeof c, issue_collective, &c.comm->graph_uses};
  cudaError_t error = sim_submit(stream, work, &c);
  return error ? refuse(ncclUnhandledCudaError, cudaGetErrorString(error)) : ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *sendbuff, void *recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  signature call = {ALL_REDUCE, type_of(datatype), count};
  return submit((collective){comm, call, sendbuff, recvbuff}, op, stream);
}

ncclResult_t ncclReduceScatter(const void *sendbuff, void *recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  signature call = {REDUCE_SCATTER, type_of(datatype), recvcount};
  return submit((collective){comm, call, sendbuff, recvbuff}, op, stream);
}

ncclResult_t ncclAllGather(const void *sendbuff, void *recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  signature call = {ALL_GATHER, type_of(datatype), sendcount};
  return submit((collective){comm, call, sendbuff, recvbuff}, ncclSum, stream);
}
