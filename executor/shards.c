#include "executor/shards.h"

#include "collectives/root.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* The untrained weights count as one more bucket, the last, which has no moments. */
static bool is_untrained(const lk_state_layout *layout, int bucket) {
  return bucket == layout->bucket_count;
}

static size_t floats_in(const lk_state_layout *layout, int bucket) {
  return is_untrained(layout, bucket) ? layout->bytes[LK_UNTRAINED] / sizeof(float)
                                      : layout->buckets[bucket].count;
}

/* The regions from LK_MASTER on that a bucket has. */
static size_t regions_in(const lk_state_layout *layout, int bucket) {
  return is_untrained(layout, bucket) ? 1 : 1 + (size_t)layout->moment_count;
}

/* Only the untrained weights' last shards may be shorter. */
static size_t shard_length(const lk_state_layout *layout, int bucket, int replicas) {
  return lk_ceil_div(floats_in(layout, bucket), (size_t)replicas);
}

static int job_size(const lk_state *state) {
  return lk_team_target(state->team, 0)->comm->size;
}

static const char *live_address(const lk_state *state, int replica, int bucket, lk_region region,
                                size_t index) {
  const lk_state_layout *layout = &state->layouts[replica];
  return lk_state_address(state, replica,
                          is_untrained(layout, bucket)
                              ? (lk_location){LK_UNTRAINED, index * sizeof(float)}
                              : lk_bucket_location(&layout->buckets[bucket], region, index));
}

/* ---- The copy ---- */

size_t lk_shard_copy_bytes(const lk_state_layout *layout, int replicas) {
  size_t floats = 0;
  for (int bucket = 0; bucket <= layout->bucket_count; bucket++)
    floats += regions_in(layout, bucket) * shard_length(layout, bucket, replicas);
  return floats * sizeof(float);
}

lk_status lk_shard_copy_reserve(lk_shard_copy *copy, const lk_state *state) {
  const lk_state_layout *layout = state->layouts;
  *copy = (lk_shard_copy){state, lk_calloc((size_t)layout->bucket_count + 1, sizeof *copy->starts),
                          (float **)lk_calloc((size_t)state->replicas, sizeof *copy->memory)};
  LK_ALLOCATED(copy->starts && copy->memory);
  for (int bucket = 0; bucket < layout->bucket_count; bucket++)
    copy->starts[bucket + 1] =
        copy->starts[bucket] +
        regions_in(layout, bucket) * shard_length(layout, bucket, job_size(state));
  for (int replica = 0; replica < state->replicas; replica++) {
    lk_device *device = lk_state_device(state, replica);
    LK_TRY(device->alloc_staging(device, lk_shard_copy_bytes(layout, job_size(state)),
                                 (void **)&copy->memory[replica]));
  }
  return LK_OK;
}

void lk_shard_copy_release(lk_shard_copy *copy) {
  const lk_state *state = copy->state;
  for (int replica = 0; copy->memory && replica < state->replicas; replica++) {
    lk_device *device = lk_state_device(state, replica);
    device->release_staging(device, copy->memory[replica],
                            lk_shard_copy_bytes(state->layouts, job_size(state)));
  }
  free(copy->starts);
  free((void *)copy->memory);
  *copy = (lk_shard_copy){0};
}

static float *copied_address(const lk_shard_copy *copy, int replica, int bucket, lk_region region,
                             size_t index) {
  size_t length = shard_length(copy->state->layouts, bucket, job_size(copy->state));
  return copy->memory[replica] + copy->starts[bucket] + (size_t)(region - LK_MASTER) * length +
         index % length;
}

static lk_status copy_floats(lk_device *device, float *to, const char *from, size_t count) {
  if (!device->is_host) return device->copy(device, LK_LANE_COPY, to, from, count * sizeof *to);
  size_t threads = (size_t)device->threads;
#pragma omp parallel for num_threads(device->threads)
  for (size_t thread = 0; thread < threads; thread++) {
    lk_range part = lk_share(count, thread, threads);
    memcpy(to + part.begin, from + part.begin * sizeof *to, lk_range_size(part) * sizeof *to);
  }
  return LK_OK;
}

static lk_status copy_own_shards(void *context, int replica) {
  const lk_shard_copy *copy = context;
  const lk_state *state = copy->state;
  const lk_state_layout *layout = state->layouts;
  lk_device *device = lk_state_device(state, replica);
  size_t shard = (size_t)lk_state_first_shard(state) + (size_t)replica;
  for (int bucket = 0; bucket <= layout->bucket_count; bucket++) {
    size_t length = shard_length(layout, bucket, job_size(state));
    lk_range own = lk_overlap((lk_range){shard * length, (shard + 1) * length},
                              (lk_range){0, floats_in(layout, bucket)});
    for (size_t i = 0; lk_range_size(own) && i < regions_in(layout, bucket); i++) {
      lk_region region = (lk_region)(LK_MASTER + i);
      LK_TRY(copy_floats(device, copied_address(copy, replica, bucket, region, own.begin),
                         live_address(state, replica, bucket, region, own.begin),
                         lk_range_size(own)));
    }
  }
  return device->synchronize(device);
}

lk_status lk_shard_copy_take(lk_shard_copy *copy) {
  return lk_team_run(copy->state->team, copy_own_shards, copy);
}

/* ---- Reading ---- */

typedef struct reading {
  const lk_state *state;
  const lk_shard_copy *copy; /* NULL reads the state itself. */
  int bucket;
  lk_region region;
} reading;

/* Brings at most a piece, all of it in one shard, to rank 0, which alone has an `out`. */
static lk_status collect(const reading *self, int shard, lk_range part, float *out) {
  const lk_state *state = self->state;
  lk_world *world = state->world;
  size_t bytes = lk_range_size(part) * sizeof *out;
  int replica = shard - lk_state_first_shard(state);
  if (replica < 0 || replica >= state->replicas) {
    if (!out) return LK_OK;
    int owner = state->shard_ranks[shard / state->replicas];
    return self->copy ? lk_world_exchange_in_background(world, owner, NULL, 0, owner, out, bytes)
                      : lk_world_exchange(world, owner, NULL, 0, owner, out, bytes);
  }
  if (self->copy) {
    const float *from = copied_address(self->copy, replica, self->bucket, self->region, part.begin);
    if (!out) return lk_world_exchange_in_background(world, 0, from, bytes, 0, NULL, 0);
    memcpy(out, from, bytes);
    return LK_OK;
  }
  LK_TRY(lk_copy_now(lk_state_device(state, replica), out ? out : state->pieces,
                     live_address(state, replica, self->bucket, self->region, part.begin), bytes));
  return out ? LK_OK : lk_world_exchange(world, 0, state->pieces, bytes, 0, NULL, 0);
}

static lk_status read_weight(reading self, int weight, lk_range range, float *out) {
  const lk_state_layout *layout = self.state->layouts;
  lk_world *world = self.state->world;
  lk_slot slot = layout->slots[weight];
  self.bucket = slot.bucket < 0 ? layout->bucket_count : slot.bucket;
  size_t length = shard_length(layout, self.bucket, job_size(self.state));
  lk_range wanted = {slot.offset + range.begin, slot.offset + range.end};
  lk_status status = LK_OK;
  for (size_t at = wanted.begin; status == LK_OK && at < wanted.end;) {
    size_t shard = at / length;
    size_t end = LK_MIN(LK_MIN(wanted.end, (shard + 1) * length), at + LK_PIECE_FLOATS);
    status = collect(&self, (int)shard, (lk_range){at, end},
                     world->rank == 0 ? out + (at - wanted.begin) : NULL);
    at = end;
  }
  if (status != LK_OK && world->size > 1) lk_world_give_up(world);
  return status;
}

lk_status lk_state_read(const lk_state *state, int weight, lk_region region, lk_range range,
                        float *out) {
  return read_weight((reading){.state = state, .region = region}, weight, range, out);
}

lk_status lk_shard_copy_read(const lk_shard_copy *copy, int weight, lk_region region,
                             lk_range range, float *out) {
  return read_weight((reading){.state = copy->state, .copy = copy, .region = region}, weight, range,
                     out);
}

/* ---- Comparing ---- */

typedef struct hashing {
  const lk_state *state;
  uint64_t *own; /* Per replica of this process. */
} hashing;

static bool has_several_copies(const lk_state *state, lk_region region) {
  if (region == LK_UNTRAINED || !state->layouts->sharded) return true;
  return region == LK_WEIGHTS && lk_team_target(state->team, 0)->comm->members < job_size(state);
}

static lk_status hash_replica(void *context, int replica) {
  const hashing *self = context;
  const lk_state *state = self->state;
  const size_t piece_bytes = LK_PIECE_FLOATS * sizeof(float);
  float *piece = state->pieces + (size_t)replica * LK_PIECE_FLOATS;
  lk_device *device = lk_state_device(state, replica);
  for (lk_region region = LK_UNTRAINED; region < LK_GRADIENTS; region++) {
    size_t total = has_several_copies(state, region) ? state->layouts->bytes[region] : 0;
    for (size_t at = 0; at < total; at += piece_bytes) {
      size_t bytes = LK_MIN(total - at, piece_bytes);
      const void *from = lk_state_address(state, replica, (lk_location){region, at});
      if (!device->is_host) LK_TRY(lk_copy_now(device, piece, from, bytes));
      self->own[replica] =
          XXH3_64bits_withSeed(device->is_host ? from : piece, bytes, self->own[replica]);
    }
  }
  return LK_OK;
}

/* A replica whose hash is that of the majority, if there is one. */
static int likely_majority(const uint64_t *hashes, int count) {
  int candidate = 0;
  for (int i = 0, lead = 0; i < count; i++) {
    if (lead == 0) candidate = i;
    lead += hashes[i] == hashes[candidate] ? 1 : -1;
  }
  return candidate;
}

static lk_text name_of(const lk_state *state, int replica) {
  lk_text name = {0};
  if (state->replicas > 1) lk_text_add(&name, "", "replica %d of ", replica % state->replicas);
  lk_text_add(&name, "", "rank %d", replica / state->replicas);
  return name;
}

static lk_status judge(const lk_state *state, const uint64_t *hashes) {
  int sound = likely_majority(hashes, job_size(state));
  for (int i = 0; i < job_size(state); i++)
    if (hashes[i] != hashes[sound])
      return lk_fail(LK_FAILED,
                     "the weights or optimizer state of %s have drifted from those of %s, so they "
                     "are not saved; suspect its memory or its device",
                     name_of(state, i).text, name_of(state, sound).text);
  return LK_OK;
}

static lk_status compare(const lk_state *state, uint64_t *hashes) {
  lk_world *world = state->world;
  hashing self = {state, hashes + (size_t)world->rank * (size_t)state->replicas};
  LK_TRY(lk_team_run(state->team, hash_replica, &self));
  LK_TRY(lk_gather_at_root(world, hashes, (size_t)state->replicas * sizeof *hashes));
  return lk_world_agree(world, world->rank == 0 ? judge(state, hashes) : LK_OK);
}

lk_status lk_state_compare_replicas(const lk_state *state) {
  if (job_size(state) == 1) return LK_OK;
  uint64_t *hashes = lk_calloc((size_t)job_size(state), sizeof *hashes);
  lk_status status = lk_agree_on_memory(state->world, hashes != NULL);
  if (status == LK_OK) status = compare(state, hashes);
  free(hashes);
  return status;
}
