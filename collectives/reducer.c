/* The fused all-reduce by itself. A bucket crosses between hosts while the one before it is
 * unpacked and the one after it is packed. */
#include "collectives/reducer.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* A member may pack the next bucket while a slower one still unpacks the one before. */
enum { TURNS = 3 };
enum { DEFAULT_BUCKET_BYTES = 1 << 20, MAX_BUCKET_BYTES = 1 << 30 };

static lk_status reserve(lk_reducer *self, size_t bucket_bytes) {
  lk_world *world = self->world;
  LK_TRY(lk_world_require_same(world, bucket_bytes, "the size of a bucket"));
  LK_REQUIRE(bucket_bytes <= MAX_BUCKET_BYTES, "a bucket may have 1 GiB at most");
  self->bucket_floats = lk_round_up(lk_ceil_div(bucket_bytes, sizeof(float)), LK_SHARD_GRAIN);
  self->shared_bytes = TURNS * (size_t)world->group_size * self->bucket_floats * sizeof(float);
  LK_TRY(lk_world_agree(world, lk_host_comms_create(world, 1, LK_F32, &self->comms)));
  self->comm = lk_host_comm(self->comms, 0);
  return lk_world_share(world, self->shared_bytes, (void **)&self->buckets);
}

lk_status lk_reducer_create(lk_world *world, size_t bucket_bytes, lk_reducer **out) {
  *out = NULL;
  lk_reducer *self = lk_calloc(1, sizeof *self);
  if (!self) return lk_world_agree(world, lk_fail(LK_NO_MEMORY, "out of memory"));
  self->world = world;
  lk_status status = lk_world_agree(world, LK_OK);
  if (status == LK_OK) status = reserve(self, bucket_bytes ? bucket_bytes : DEFAULT_BUCKET_BYTES);
  if (status != LK_OK) {
    lk_reducer_destroy(self);
    return status;
  }
  *out = self;
  return LK_OK;
}

void lk_reducer_destroy(lk_reducer *reducer) {
  if (!reducer) return;
  lk_host_comms_destroy(reducer->comms);
  lk_world_unshare(reducer->world, reducer->buckets, reducer->shared_bytes);
  free(reducer);
}

/* A place in the tensors, seen as one long vector. */
typedef struct cursor {
  const lk_floats *tensor;
  size_t done;
} cursor;

/* The next values of one tensor, up to `most`. Some must be left. */
static lk_floats take(cursor *self, size_t most) {
  while (self->done == self->tensor->count)
    *self = (cursor){self->tensor + 1, 0};
  lk_floats run = {self->tensor->values + self->done,
                   LK_MIN(most, self->tensor->count - self->done)};
  self->done += run.count;
  return run;
}

static void pack(cursor *from, float weight, float *bucket, size_t count) {
  if (weight == 0) {
    memset(bucket, 0, count * sizeof *bucket);
    return;
  }
  for (size_t done = 0; done < count;) {
    lk_floats run = take(from, count - done);
    for (size_t i = 0; i < run.count; i++)
      bucket[done + i] = weight * run.values[i];
    done += run.count;
  }
}

static void unpack(cursor *to, lk_floats bucket) {
  for (size_t done = 0; done < bucket.count;) {
    lk_floats run = take(to, bucket.count - done);
    memcpy(run.values, bucket.values + done, run.count * sizeof *run.values);
    done += run.count;
  }
}

static lk_status sum_buckets(const lk_reducer *self, const lk_floats *tensors, size_t total,
                             float weight) {
  lk_comm *comm = self->comm;
  size_t stride = self->bucket_floats;
  cursor packed = {tensors};
  cursor unpacked = {tensors};
  lk_floats before = {0};
  for (size_t number = 0; number * stride < total; number++) {
    lk_floats sums = {self->buckets + number % TURNS * (size_t)comm->members * stride,
                      LK_MIN(stride, total - number * stride)};
    pack(&packed, weight, sums.values + (size_t)comm->member * stride, sums.count);
    LK_TRY(comm->barrier(comm));
    LK_TRY(comm->reduce_scatter(comm, sums.values, stride, sums.count));
    LK_TRY(comm->all_gather(comm, sums.values, sizeof(float), sums.count));
    unpack(&unpacked, before);
    before = sums;
  }
  LK_TRY(comm->barrier(comm));
  unpack(&unpacked, before);
  return LK_OK;
}

static lk_status measure(int count, const lk_floats *tensors, size_t *total, uint64_t *hash) {
  LK_REQUIRE(count == 0 || (count > 0 && tensors), "the list of tensors is missing");
  for (int i = 0; i < count; i++) {
    LK_REQUIRE(tensors[i].values || tensors[i].count == 0, "tensor %d has no values", i);
    *total += tensors[i].count;
    *hash = XXH3_64bits_withSeed(&tensors[i].count, sizeof tensors[i].count, *hash);
  }
  return LK_OK;
}

lk_status lk_reducer_sum(lk_reducer *reducer, int count, const lk_floats *tensors, double weight) {
  size_t total = 0;
  uint64_t hash = 0;
  lk_status status = isfinite(weight) ? measure(count, tensors, &total, &hash)
                                      : lk_fail(LK_INVALID, "the weight is %g", weight);
  /* This also keeps a member from packing while another still unpacks the last call's sums. */
  LK_TRY(lk_world_agree(reducer->world, status));
  LK_TRY(lk_world_require_same(reducer->world, hash, "the number or the sizes of its tensors"));
  status = sum_buckets(reducer, tensors, total, (float)weight);
  if (status != LK_OK) lk_host_comms_quiesce(reducer->comms);
  return status;
}
