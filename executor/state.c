#include "executor/state.h"

#include "runtime/device.h"

#include <string.h>

/* The update streams through several regions at once. This gap between them keeps their addresses
 * from falling on the same cache sets. */
enum { STAGGER = 5 * LK_ALIGNMENT };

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

lk_status lk_state_reserve(lk_state *state) {
  state->block_bytes = lk_state_bytes(state->layout, state->world->group_size * state->replicas);
  void *block = NULL;
  lk_status status = lk_world_share(state->world, state->block_bytes, &block);
  state->block = block;
  return lk_context(status, "reserving the weights, gradients and optimizer state");
}

void lk_state_release(lk_state *state) {
  if (state->block) lk_world_unshare(state->world, state->block, state->block_bytes);
  state->block = NULL;
}

static char *address_of(const lk_state *state, int replica, lk_location where) {
  int members = state->world->group_size * state->replicas;
  int member = state->world->group_rank * state->replicas + replica;
  bool has_own =
      where.region != LK_GRADIENTS && copies_of(state->layout, where.region, members) > 1;
  size_t own = has_own ? (size_t)member * state->layout->bytes[where.region] : 0;
  return state->block + start_of(state->layout, where.region, members) + own + where.offset;
}

void lk_state_regions(const lk_state *state, int replica, char **regions) {
  for (lk_region region = LK_UNTRAINED; region < LK_REGION_COUNT; region++)
    regions[region] = address_of(state, replica, (lk_location){region, 0});
}

static void write_part(const lk_state *state, int replica, int weight, lk_region region,
                       const lk_tensor *values) {
  lk_slot slot = state->layout->slots[weight];
  const lk_bucket *bucket = &state->layout->buckets[slot.bucket];
  lk_range part = {slot.offset, slot.offset + lk_size(values)};
  if (region != LK_WEIGHTS) part = lk_overlap(part, bucket->held);
  if (lk_range_size(part) == 0) return;
  const char *from =
      (const char *)values->data + (part.begin - slot.offset) * lk_dtype_size(values->type.dtype);
  lk_convert(address_of(state, replica, lk_bucket_location(bucket, region, part.begin)),
             region == LK_WEIGHTS ? bucket->dtype : LK_F32, from, values->type.dtype,
             lk_range_size(part));
}

void lk_state_write(const lk_state *state, int weight, lk_region region, const lk_tensor *values) {
  const lk_state_layout *layout = state->layout;
  for (int replica = 0; replica < state->replicas; replica++) {
    if (layout->slots[weight].bucket < 0) {
      lk_convert(address_of(state, replica, lk_weight_location(layout, weight)), LK_F32,
                 values->data, values->type.dtype, lk_size(values));
      continue;
    }
    /* A group's one copy is written by its processes in turns. */
    if (layout->sharded &&
        (replica > 0 || weight % state->world->group_size != state->world->group_rank))
      continue;
    if (region == LK_MASTER) write_part(state, replica, weight, LK_WEIGHTS, values);
    if (region != LK_MASTER || lk_weight_dtype(layout, weight) != LK_F32)
      write_part(state, replica, weight, region, values);
  }
}

lk_status lk_state_read(const lk_state *state, int weight, lk_region region, lk_range range,
                        float *out) {
  lk_world *world = state->world;
  lk_slot slot = state->layout->slots[weight];
  if (slot.bucket < 0) {
    const float *values =
        (const float *)address_of(state, 0, lk_weight_location(state->layout, weight));
    if (world->rank == 0) memcpy(out, values + range.begin, lk_range_size(range) * sizeof *out);
    return LK_OK;
  }
  const lk_bucket *bucket = &state->layout->buckets[slot.bucket];
  lk_range wanted = {slot.offset + range.begin, slot.offset + range.end};
  for (int group = 0; group < (state->layout->sharded ? world->group_count : 1); group++) {
    lk_range part = state->layout->sharded
                        ? lk_overlap(wanted, lk_group_span(state->comms, group, bucket->count))
                        : wanted;
    size_t bytes = lk_range_size(part) * sizeof *out;
    int leader = world->groups[group].leader;
    if (bytes == 0 || (world->rank != 0 && world->rank != leader)) continue;
    float *to = world->rank == 0 ? out + (part.begin - wanted.begin) : NULL;
    if (world->rank != leader) {
      LK_TRY(lk_world_exchange(world, leader, NULL, 0, leader, to, bytes));
      continue;
    }
    const char *from = address_of(state, 0, lk_bucket_location(bucket, region, part.begin));
    if (to) memcpy(to, from, bytes);
    if (!to) LK_TRY(lk_world_exchange(world, 0, from, bytes, 0, NULL, 0));
  }
  return LK_OK;
}
