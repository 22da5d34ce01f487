/* The communicator: one replica's view of the collectives. Every replica of the job makes the same
 * calls in the same order. Sums run in an order that depends on the layout alone. */
#ifndef LK_COLLECTIVES_COMM_H
#define LK_COLLECTIVES_COMM_H

#include "collectives/deadline.h"
#include "runtime/base.h"

typedef struct lk_comm lk_comm;
struct lk_comm {
  int rank, size;      /* Among all replicas. The rank decides which samples it gets. */
  int member, members; /* Within its group: the replicas that share memory. */
  int first_shard;     /* Member m of this group owns shard first_shard + m. */
  bool defers; /* The results of reduce_scatter and all_gather are ready only after a barrier. */

  /* These five work on the device's memory, on its communication lane. */

  /* out = the sum of every replica's `in`, the same on all. For short vectors. */
  lk_status (*all_reduce)(lk_comm *, const double *in, double *out, size_t count);

  /* out = every replica's `bytes` of `in`, in the order of their shards. It is never deferred. */
  lk_status (*join)(lk_comm *, const void *in, void *out, size_t bytes);

  /* Member m's values start at first + m * stride. Leaves the sum over all replicas of this
   * replica's shard in member 0's values, and spoils the rest of them. */
  lk_status (*reduce_scatter)(lk_comm *, float *first, size_t stride, size_t count);

  /* `elements` is one array per group. Fills each shard of it from that shard's owner. */
  lk_status (*all_gather)(lk_comm *, void *elements, size_t size, size_t count);

  /* Waits for the group alone, and for what it has deferred. */
  lk_status (*barrier)(lk_comm *);

  /* all_reduce on host memory, done when it returns. */
  lk_status (*sum_on_host)(lk_comm *, const double *in, double *out, size_t count);

  /* For a wait on something else. It fails when a member does, or the watchdog ends the job. */
  lk_status (*wait_until)(lk_comm *, const char *for_what, lk_poll *poll, void *context);
};

enum { LK_SHARD_GRAIN = 32 };

/* The elements that the shards in `shards` cover, of `count` that are cut into `shard_count`. Cuts
 * fall between cache lines, so that no two owners write to one. */
static inline lk_range lk_shard_span(size_t count, lk_range shards, size_t shard_count) {

  size_t grains = lk_ceil_div(count, LK_SHARD_GRAIN);
  size_t begin = lk_share(grains, shards.begin, shard_count).begin * LK_SHARD_GRAIN;
  size_t end = lk_share(grains, shards.end - 1, shard_count).end * LK_SHARD_GRAIN;
  return (lk_range){LK_MIN(begin, count), LK_MIN(end, count)};
}

static inline lk_range lk_own_shard(const lk_comm *comm, size_t count) {
  size_t shard = (size_t)comm->first_shard + (size_t)comm->member;
  return lk_shard_span(count, (lk_range){shard, shard + 1}, (size_t)comm->size);
}

#endif
