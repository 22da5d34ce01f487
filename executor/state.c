#include "executor/state.h"

#include <math.h>
#include <stdlib.h>

/* The update streams through several regions at once. This gap between them keeps their addresses
 * from falling on the same cache sets. */
enum { STAGGER = 5 * LK_ALIGNMENT };
enum { PIECE_FLOATS = 1 << 18 };

static size_t copies_of(const lk_state_layout *layout, lk_region region, int members) {
  bool per_member = region == LK_UNTRAINED || region == LK_GRADIENTS || !layout->sharded;
  return per_member ? (size_t)members : 1;
}

/* Where `region` starts in the block; for LK_REGION_COUNT, where the block ends. */
static size_t start_of(const lk_state_layout *layout, lk_region region, int members) {
  size_t start = 0;
  for (lk_region before = LK_UNTRAINED; before < region; before++)
    start += layout->bytes[before] * copies_of(layout, before, members) + STAGGER;
  return start;
}

size_t lk_state_bytes(const lk_state_layout *layout, int members) {
  return start_of(layout, LK_REGION_COUNT, members);
}

static lk_device *device_of(const lk_state *state, int replica) {
  return &lk_team_target(state->team, replica)->device;
}

static const lk_comm *comm_of(const lk_state *state, int replica) {
  return lk_team_target(state->team, replica)->comm;
}

static size_t block_bytes(const lk_state *state, int replica) {
  return lk_state_bytes(&state->layouts[replica], comm_of(state, replica)->members);
}

static lk_status reserve_blocks(lk_state *state) {
  void *block = NULL;
  for (int replica = 0; replica < state->replicas; replica++) {
    lk_device *device = device_of(state, replica);
    size_t bytes = block_bytes(state, replica);
    if (!device->is_host) LK_TRY(device->alloc(device, bytes, &block));
    if (device->is_host && replica == 0) LK_TRY(lk_world_share(state->world, bytes, &block));
    state->blocks[replica] = block;
  }
  return LK_OK;
}

lk_status lk_state_reserve(lk_state *state) {
  state->blocks = (char **)lk_calloc((size_t)state->replicas, sizeof *state->blocks);
  state->piece = lk_calloc(PIECE_FLOATS, sizeof *state->piece);
  lk_status status = state->blocks && state->piece ? LK_OK : lk_fail(LK_NO_MEMORY, "out of memory");
  status = lk_world_agree(state->world, status);
  if (status == LK_OK && state->blocks)
    status = lk_world_agree(state->world, reserve_blocks(state));
  return lk_context(status, "reserving the weights, gradients and optimizer state");
}

void lk_state_release(lk_state *state) {
  for (int replica = 0; state->blocks && replica < state->replicas; replica++) {
    lk_device *device = device_of(state, replica);
    size_t bytes = block_bytes(state, replica);
    if (!device->is_host) device->release(device, state->blocks[replica], bytes);
    if (device->is_host && replica == 0) lk_world_unshare(state->world, state->blocks[0], bytes);
  }
  free((void *)state->blocks);
  free(state->piece);
  *state = (lk_state){0};
}

static char *address_of(const lk_state *state, int replica, lk_location where) {
  const lk_state_layout *layout = &state->layouts[replica];
  const lk_comm *comm = comm_of(state, replica);
  bool has_own = where.region != LK_GRADIENTS && copies_of(layout, where.region, comm->members) > 1;
  size_t own = has_own ? (size_t)comm->member * layout->bytes[where.region] : 0;
  return state->blocks[replica] + start_of(layout, where.region, comm->members) + own +
         where.offset;
}

void lk_state_regions(const lk_state *state, int replica, char **regions) {
  for (lk_region region = LK_UNTRAINED; region < LK_REGION_COUNT; region++)
    regions[region] = address_of(state, replica, (lk_location){region, 0});
}

static lk_status copy_now(lk_device *device, void *to, const void *from, size_t bytes) {
  LK_TRY(device->copy(device, LK_LANE_COPY, to, from, bytes));
  return device->synchronize(device);
}

/* ---- Writing ---- */

static lk_status put(const lk_state *state, int replica, lk_location where, lk_dtype dtype,
                     const lk_tensor *values, lk_range range) {
  char *to = address_of(state, replica, where);
  for (size_t at = range.begin; at < range.end; at += PIECE_FLOATS) {
    size_t count = LK_MIN(range.end - at, PIECE_FLOATS);
    const char *from = (const char *)values->data + at * lk_dtype_size(values->type.dtype);
    lk_convert(state->piece, dtype, from, values->type.dtype, count);
    LK_TRY(copy_now(device_of(state, replica), to, state->piece, count * lk_dtype_size(dtype)));
    to += count * lk_dtype_size(dtype);
  }
  return LK_OK;
}

static lk_status write_part(const lk_state *state, int replica, int weight, lk_region region,
                            const lk_tensor *values) {
  lk_slot slot = state->layouts[replica].slots[weight];
  const lk_bucket *bucket = &state->layouts[replica].buckets[slot.bucket];
  lk_range part = {slot.offset, slot.offset + lk_size(values)};
  if (region != LK_WEIGHTS) part = lk_overlap(part, bucket->held);
  if (lk_range_size(part) == 0) return LK_OK;
  return put(state, replica, lk_bucket_location(bucket, region, part.begin),
             region == LK_WEIGHTS ? bucket->dtype : LK_F32, values,
             (lk_range){part.begin - slot.offset, part.end - slot.offset});
}

lk_status lk_state_write(const lk_state *state, int weight, lk_region region,
                         const lk_tensor *values) {
  for (int replica = 0; replica < state->replicas; replica++) {
    const lk_state_layout *layout = &state->layouts[replica];
    const lk_comm *comm = comm_of(state, replica);
    if (layout->slots[weight].bucket < 0) {
      LK_TRY(put(state, replica, lk_weight_location(layout, weight), LK_F32, values,
                 (lk_range){0, lk_size(values)}));
      continue;
    }
    /* A group's one copy is written by its members in turns. */
    if (layout->sharded && weight % comm->members != comm->member) continue;
    if (region == LK_MASTER) LK_TRY(write_part(state, replica, weight, LK_WEIGHTS, values));
    if (region != LK_MASTER || lk_weight_dtype(layout, weight) != LK_F32)
      LK_TRY(write_part(state, replica, weight, region, values));
  }
  return LK_OK;
}

/* ---- Reading ---- */

/* The replica that speaks for a group, and the shards that the group owns. */
typedef struct holder {
  int rank, replica;
  lk_range shards;
} holder;

static holder holder_at(const lk_state *state, int index) {
  if (!device_of(state, 0)->is_host)
    return (holder){
        index / state->replicas, index % state->replicas, {(size_t)index, (size_t)index + 1}};
  const lk_group *group = &state->world->groups[index];
  size_t replicas = (size_t)state->replicas;
  return (holder){
      group->leader, 0, {group->members.begin * replicas, group->members.end * replicas}};
}

/* Brings elements of a bucket from their holder to rank 0. */
static lk_status collect(const lk_state *state, holder from, int bucket, lk_region region,
                         lk_range part, float *out) {
  lk_world *world = state->world;
  for (size_t at = part.begin; at < part.end; at += PIECE_FLOATS) {
    size_t bytes = LK_MIN(part.end - at, PIECE_FLOATS) * sizeof *out;
    float *to = world->rank == 0 ? out + (at - part.begin) : state->piece;
    if (world->rank == from.rank) {
      lk_location where =
          lk_bucket_location(&state->layouts[from.replica].buckets[bucket], region, at);
      LK_TRY(copy_now(device_of(state, from.replica), to, address_of(state, from.replica, where),
                      bytes));
      if (from.rank != 0) LK_TRY(lk_world_exchange(world, 0, to, bytes, 0, NULL, 0));
    } else if (world->rank == 0) {
      LK_TRY(lk_world_exchange(world, from.rank, NULL, 0, from.rank, to, bytes));
    }
  }
  return LK_OK;
}

lk_status lk_state_read(const lk_state *state, int weight, lk_region region, lk_range range,
                        float *out) {
  const lk_state_layout *layout = state->layouts;
  bool is_root = state->world->rank == 0;
  lk_slot slot = layout->slots[weight];
  if (slot.bucket < 0) {
    const char *from =
        address_of(state, 0, lk_weight_location(layout, weight)) + range.begin * sizeof *out;
    return is_root ? copy_now(device_of(state, 0), out, from, lk_range_size(range) * sizeof *out)
                   : LK_OK;
  }
  lk_range wanted = {slot.offset + range.begin, slot.offset + range.end};
  if (!layout->sharded)
    return collect(state, holder_at(state, 0), slot.bucket, region, wanted, out);

  int size = comm_of(state, 0)->size;
  int holders = device_of(state, 0)->is_host ? state->world->group_count : size;
  for (int index = 0; index < holders; index++) {
    holder from = holder_at(state, index);
    lk_range part = lk_overlap(
        wanted, lk_shard_span(layout->buckets[slot.bucket].count, from.shards, (size_t)size));
    if (lk_range_size(part))
      LK_TRY(collect(state, from, slot.bucket, region, part,
                     is_root ? out + (part.begin - wanted.begin) : NULL));
  }
  return LK_OK;
}

static lk_status count_faults(const lk_state *state, int replica, lk_location where, size_t count,
                              size_t *faults) {
  const float *values = (const float *)address_of(state, replica, where);
  for (size_t at = 0; at < count; at += PIECE_FLOATS) {
    size_t length = LK_MIN(count - at, PIECE_FLOATS);
    LK_TRY(copy_now(device_of(state, replica), state->piece, values + at, length * sizeof(float)));
    for (size_t i = 0; i < length; i++)
      *faults += isfinite(state->piece[i]) ? 0 : 1;
  }
  return LK_OK;
}

lk_status lk_state_is_finite(const lk_state *state, const lk_graph *model, bool *out) {
  size_t faults = 0;
  for (int replica = 0; replica < state->replicas; replica++) {
    const lk_state_layout *layout = &state->layouts[replica];
    for (const lk_bucket *bucket = layout->buckets; bucket < layout->buckets + layout->bucket_count;
         bucket++) {
      lk_range own = lk_own_shard(comm_of(state, replica), bucket->count);
      LK_TRY(count_faults(state, replica, lk_bucket_location(bucket, LK_MASTER, own.begin),
                          lk_range_size(own), &faults));
    }
  }
  for (int weight = 0; weight < model->weight_count; weight++)
    if (state->layouts->slots[weight].is_statistic)
      LK_TRY(count_faults(state, 0, lk_weight_location(state->layouts, weight),
                          lk_elements(&model->weights[weight].shape), &faults));
  *out = faults == 0;
  return LK_OK;
}
