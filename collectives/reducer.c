/* The fused all-reduce by itself, in three ways: by letter for a short sum on one host, by shards
 * for a longer one, and by buckets between hosts. */
#include "collectives/reducer.h"

#include "collectives/carrier.h"

#include <math.h>
#include <stdalign.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* A member may pack the next bucket while a slower one still unpacks the one before. */
enum { TURNS = 3 };
enum { DEFAULT_BUCKET_BYTES = 1 << 20, MAX_BUCKET_BYTES = 1 << 30 };

/* A member's shard of a piece stays in its second-level cache, and a block in the first. */
enum { LETTER_FLOATS = 1 << 8, SHARD_FLOATS = 1 << 14, BLOCK_FLOATS = 1 << 10 };

/* Each member has two, used in turn: nobody can be two barriers ahead of a reader. */
typedef struct lk_letter {
  alignas(128) uint64_t hash; /* Of the sizes of its tensors. */
  bool is_valid;
  alignas(16) float values[LETTER_FLOATS];
} letter;

static size_t letter_bytes(const lk_world *world) {
  return 2 * (size_t)world->group_size * sizeof(letter);
}

static lk_status reserve(lk_reducer *self, size_t bucket_bytes) {
  lk_world *world = self->world;
  LK_TRY(lk_world_require_same(world, bucket_bytes, "the size of a bucket"));
  LK_REQUIRE(bucket_bytes <= MAX_BUCKET_BYTES, "a bucket may have 1 GiB at most");
  self->bucket_floats = lk_round_up(lk_ceil_div(bucket_bytes, sizeof(float)), LK_SHARD_GRAIN);
  self->shared_bytes = TURNS * (size_t)world->group_size * self->bucket_floats * sizeof(float);
  LK_TRY(lk_world_agree(world, lk_host_comms_create(world, 1, LK_F32, &self->comms)));
  self->comm = lk_host_comm(self->comms, 0);
  LK_TRY(lk_world_share(world, letter_bytes(world), (void **)&self->letters));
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
  lk_world_unshare(reducer->world, reducer->letters, letter_bytes(reducer->world));
  free(reducer);
}

/* A place in the tensors, seen as one long vector. */
typedef struct cursor {
  const lk_float_array *tensor;
  size_t done;
} cursor;

/* The next values of one tensor, up to `most`. Some must be left. */
static lk_float_array take(cursor *self, size_t most) {
  while (self->done == self->tensor->count)
    *self = (cursor){self->tensor + 1, 0};
  lk_float_array run = {self->tensor->values + self->done,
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
    lk_float_array run = take(from, count - done);
    for (size_t i = 0; i < run.count; i++)
      bucket[done + i] = weight * run.values[i];
    done += run.count;
  }
}

static void unpack(cursor *to, lk_float_array bucket) {
  for (size_t done = 0; done < bucket.count;) {
    lk_float_array run = take(to, bucket.count - done);
    memcpy(run.values, bucket.values + done, run.count * sizeof *run.values);
    done += run.count;
  }
}

/* A bucket crosses between hosts while the one before it is unpacked and the one after it is
 * packed. */
static lk_status sum_buckets(const lk_reducer *self, const lk_float_array *tensors, size_t total,
                             float weight) {
  lk_comm *comm = self->comm;
  size_t stride = self->bucket_floats;
  cursor packed = {tensors};
  cursor unpacked = {tensors};
  lk_float_array before = {0};
  for (size_t number = 0; number * stride < total; number++) {
    lk_float_array sums = {self->buckets + number % TURNS * (size_t)comm->members * stride,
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

static void skip(cursor *self, size_t count) {
  while (count > 0)
    count -= take(self, count).count;
}

static void add_to_both(float *restrict own, float *restrict terms, size_t count) {
  for (size_t i = 0; i < count; i++)
    terms[i] = own[i] = own[i] + terms[i];
}

/* Each sum goes back into the cache lines that its terms came in, which this core has just taken
 * over. Writing anywhere else would cost another exchange between the cores. */
static void sum_own_shard(const lk_reducer *self, cursor *own, float weight, lk_range shard) {
  size_t member = (size_t)self->comm->member;
  size_t members = (size_t)self->comm->members;
  size_t last = member + 1 == members ? members - 2 : members - 1; /* Of the others. */
  for (size_t at = shard.begin; at < shard.end;) {
    lk_float_array run = take(own, LK_MIN(shard.end - at, BLOCK_FLOATS));
    float *terms = self->buckets + at;
    if (weight != 1) pack(&(cursor){&run}, weight, run.values, run.count);
    for (size_t other = 0; other < last; other++)
      if (other != member)
        lk_add_floats(run.values, terms + other * self->bucket_floats, run.count);
    add_to_both(run.values, terms + last * self->bucket_floats, run.count);
    for (size_t other = 0; other < last; other++)
      if (other != member)
        memcpy(terms + other * self->bucket_floats, run.values, run.count * sizeof *terms);
    at += run.count;
  }
}

static void swap_run(float *restrict sums, float *restrict bucket, const float *restrict terms,
                     float weight, size_t count) {
  for (size_t i = 0; i < count; i++) {
    sums[i] = bucket[i];
    bucket[i] = weight * terms[i];
  }
}

/* Unpacks and packs in one pass, which fetches each of the bucket's cache lines only once. */
static void swap_terms(cursor *to, cursor *from, float weight, float *bucket, size_t count) {
  while (count > 0) {
    lk_float_array terms = take(from, count);
    count -= terms.count;
    for (size_t done = 0; done < terms.count;) {
      lk_float_array sums = take(to, terms.count - done);
      swap_run(sums.values, bucket, terms.values + done, weight, sums.count);
      bucket += sums.count;
      done += sums.count;
    }
  }
}

/* A cursor with no tensor is left out. */
static void turn_run(cursor *summed, cursor *next, float weight, float *bucket, size_t count) {
  if (summed->tensor && next->tensor && weight != 0) {
    swap_terms(summed, next, weight, bucket, count);
    return;
  }
  if (summed->tensor) unpack(summed, (lk_float_array){bucket, count});
  if (next->tensor) pack(next, weight, bucket, count);
}

/* For the shards that others own, takes the sums of the piece at `summed` out of the bucket, and
 * puts in the terms of that at `next`. Both have `count` values. */
static void turn_bucket(const lk_reducer *self, cursor summed, cursor next, float weight,
                        size_t count) {
  float *bucket = self->buckets + (size_t)self->comm->member * self->bucket_floats;
  lk_range shard = lk_own_shard(self->comm, count);
  turn_run(&summed, &next, weight, bucket, shard.begin);
  if (summed.tensor) skip(&summed, lk_range_size(shard));
  if (next.tensor) skip(&next, lk_range_size(shard));
  turn_run(&summed, &next, weight, bucket + shard.end, count - shard.end);
}

/* Each member lays out the shards that the others own, and finds their sums in the same place. */
static lk_status sum_equal_pieces(const lk_reducer *self, cursor *place, float weight,
                                  size_t pieces, size_t count) {
  lk_comm *comm = self->comm;
  lk_range shard = lk_own_shard(comm, count);
  cursor summed = {0};
  for (size_t piece = 0; piece < pieces; piece++) {
    turn_bucket(self, summed, *place, weight, count);
    summed = *place;
    LK_TRY(comm->barrier(comm));
    skip(place, shard.begin);
    sum_own_shard(self, place, weight, shard);
    skip(place, count - shard.end);
    LK_TRY(comm->barrier(comm));
  }
  turn_bucket(self, summed, (cursor){0}, weight, count);
  return LK_OK;
}

static lk_status sum_pieces(const lk_reducer *self, cursor place, float weight, size_t total) {
  size_t count = LK_MIN(self->bucket_floats, (size_t)self->comm->members * SHARD_FLOATS);
  if (total >= count) LK_TRY(sum_equal_pieces(self, &place, weight, total / count, count));
  return total % count ? sum_equal_pieces(self, &place, weight, 1, total % count) : LK_OK;
}

#ifdef __x86_64__
/* Wider loads keep more cache lines on their way at once. The bits are the same. */
__attribute__((target("avx2"), flatten)) static lk_status
sum_pieces_avx2(const lk_reducer *self, cursor place, float weight, size_t total) {
  return sum_pieces(self, place, weight, total);
}
#endif

static lk_status sum_pieces_quickly(const lk_reducer *self, cursor place, float weight,
                                    size_t total) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return sum_pieces_avx2(self, place, weight, total);
#endif
  return sum_pieces(self, place, weight, total);
}

static void add_letters(const letter *letters, int members, cursor *to, size_t count) {
  for (size_t done = 0; done < count;) {
    lk_float_array run = take(to, count - done);
    const float *first = letters[0].values + done;
    const float *second = letters[1].values + done;
    for (size_t i = 0; i < run.count; i++)
      run.values[i] = first[i] + second[i];
    for (int member = 2; member < members; member++)
      lk_add_floats(run.values, letters[member].values + done, run.count);
    done += run.count;
  }
}

typedef struct request {
  const lk_float_array *tensors;
  size_t total;
  uint64_t hash;
  float weight;
  lk_status status; /* Of this process's arguments. */
} request;

static lk_status require_agreement(lk_world *world, const request *sum) {
  LK_TRY(lk_world_agree(world, sum->status));
  return lk_world_require_same(world, sum->hash, "the number or the sizes of its tensors");
}

/* Letters also show whether the members agree, which MPI would take longer to tell. */
static lk_status sum_on_one_host(lk_reducer *self, const request *sum) {
  lk_comm *comm = self->comm;
  letter *letters = self->letters + self->letters_sent++ % 2 * (size_t)comm->members;
  letter *own = &letters[comm->member];
  bool is_short = sum->total <= LETTER_FLOATS;
  own->hash = sum->hash;
  own->is_valid = sum->status == LK_OK;
  if (own->is_valid && is_short)
    pack(&(cursor){sum->tensors}, sum->weight, own->values, sum->total);
  LK_TRY(comm->barrier(comm));
  for (int member = 0; member < comm->members; member++)
    if (!letters[member].is_valid || letters[member].hash != sum->hash)
      return require_agreement(self->world, sum);

  cursor place = {sum->tensors};
  if (!is_short) return sum_pieces_quickly(self, place, sum->weight, sum->total);
  add_letters(letters, comm->members, &place, sum->total);
  return LK_OK;
}

static lk_status measure(int count, const lk_float_array *tensors, size_t *total, uint64_t *hash) {
  LK_REQUIRE(count == 0 || (count > 0 && tensors), "the list of tensors is missing");
  for (int i = 0; i < count; i++) {
    LK_REQUIRE(tensors[i].values || tensors[i].count == 0, "tensor %d has no values", i);
    *total += tensors[i].count;
    *hash = XXH3_64bits_withSeed(&tensors[i].count, sizeof tensors[i].count, *hash);
  }
  return LK_OK;
}

lk_status lk_reducer_sum(lk_reducer *reducer, int count, const lk_float_array *tensors,
                         double weight) {
  lk_world *world = reducer->world;
  request sum = {.tensors = tensors, .weight = (float)weight};
  sum.status = isfinite(weight) ? measure(count, tensors, &sum.total, &sum.hash)
                                : lk_fail(LK_INVALID, "the weight is %g", weight);
  if (world->size > 1 && world->group_count == 1 && !world->broken)
    return sum_on_one_host(reducer, &sum);
  /* This also keeps a member from packing while another still unpacks the last call's sums. */
  LK_TRY(require_agreement(world, &sum));
  lk_status status = sum_buckets(reducer, tensors, sum.total, sum.weight);
  if (status != LK_OK) lk_host_comms_quiesce(reducer->comms);
  return status;
}
