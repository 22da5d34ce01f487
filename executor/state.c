#include "executor/state.h"

#include "collectives/root.h"
#include "executor/packings.h"
#include "ops/ops.h"

#include <stdlib.h>

/* The update streams through several regions at once. This gap between them keeps their addresses
 * from falling on the same cache sets. */
enum { STAGGER = 5 * LK_ALIGNMENT };

static size_t copies_of(const lk_state_layout *layout, lk_region region, int members) {
  bool per_member = region == LK_UNTRAINED || region == LK_GRADIENTS || !layout->sharded;
  return per_member ? (size_t)members : 1;
}

size_t lk_region_bytes(const lk_state_layout *layout, lk_region region, int members) {
  return layout->bytes[region] * copies_of(layout, region, members);
}

/* Where `region` starts in the block; for LK_REGION_COUNT, where the block ends. */
static size_t start_of(const lk_state_layout *layout, lk_region region, int members) {
  size_t start = 0;
  for (lk_region before = LK_UNTRAINED; before < region; before++)
    start += lk_region_bytes(layout, before, members) + STAGGER;
  return start;
}

size_t lk_state_bytes(const lk_state_layout *layout, int members) {
  return start_of(layout, LK_REGION_COUNT, members);
}

lk_device *lk_state_device(const lk_state *state, int replica) {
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
    lk_device *device = lk_state_device(state, replica);
    size_t bytes = block_bytes(state, replica);
    if (!device->is_host) LK_TRY(device->alloc(device, bytes, &block));
    if (device->is_host && replica == 0)
      LK_TRY(lk_world_share_unfilled(state->world, bytes, &block));
    state->blocks[replica] = block;
  }
  return LK_OK;
}

static lk_status fill_regions(const lk_state *state, lk_region first, lk_region end) {
  if (!lk_state_device(state, 0)->is_host) return LK_OK;
  int members = comm_of(state, 0)->members;
  lk_range part = {start_of(state->layouts, first, members),
                   start_of(state->layouts, end, members)};
  return lk_world_fill(state->world, state->blocks[0], block_bytes(state, 0), part);
}

lk_status lk_state_fill_gradients(const lk_state *state) {
  return fill_regions(state, LK_GRADIENTS, LK_REGION_COUNT);
}

int lk_state_first_shard(const lk_state *state) {
  return comm_of(state, 0)->first_shard + comm_of(state, 0)->member;
}

/* `firsts` has a place per rank. */
static lk_status find_shard_ranks(lk_state *state, int *firsts) {
  lk_world *world = state->world;
  firsts[world->rank] = lk_state_first_shard(state);
  LK_TRY(lk_gather_at_root(world, firsts, sizeof *firsts));
  for (int rank = 0; world->rank == 0 && rank < world->size; rank++)
    state->shard_ranks[firsts[rank] / state->replicas] = rank;
  return LK_OK;
}

lk_status lk_state_reserve(lk_state *state) {
  lk_world *world = state->world;
  int *firsts = lk_calloc((size_t)world->size, sizeof *firsts);
  state->shard_ranks = lk_calloc((size_t)world->size, sizeof *state->shard_ranks);
  state->blocks = (char **)lk_calloc((size_t)state->replicas, sizeof *state->blocks);
  state->pieces = lk_calloc((size_t)state->replicas * LK_PIECE_FLOATS, sizeof *state->pieces);
  bool has_room = firsts && state->shard_ranks && state->blocks && state->pieces;
  lk_status status = lk_agree_on_memory(world, has_room);
  if (status == LK_OK && has_room) status = find_shard_ranks(state, firsts);
  if (status == LK_OK && has_room) status = lk_world_agree(world, reserve_blocks(state));
  if (status == LK_OK && has_room) status = fill_regions(state, LK_UNTRAINED, LK_GRADIENTS);
  free(firsts);
  return lk_context(status, "reserving the weights, gradients and optimizer state");
}

void lk_state_release(lk_state *state) {
  for (int replica = 0; state->blocks && replica < state->replicas; replica++) {
    lk_device *device = lk_state_device(state, replica);
    size_t bytes = block_bytes(state, replica);
    if (!device->is_host) device->release(device, state->blocks[replica], bytes);
    if (device->is_host && replica == 0) lk_world_unshare(state->world, state->blocks[0], bytes);
  }
  free((void *)state->blocks);
  free(state->pieces);
  free(state->shard_ranks);
  *state = (lk_state){0};
}

char *lk_state_address(const lk_state *state, int replica, lk_location where) {
  const lk_state_layout *layout = &state->layouts[replica];
  const lk_comm *comm = comm_of(state, replica);
  bool has_own = where.region != LK_GRADIENTS && copies_of(layout, where.region, comm->members) > 1;
  size_t own = has_own ? (size_t)comm->member * layout->bytes[where.region] : 0;
  return state->blocks[replica] + start_of(layout, where.region, comm->members) + own +
         where.offset;
}

void lk_state_regions(const lk_state *state, int replica, char **regions) {
  for (lk_region region = LK_UNTRAINED; region < LK_REGION_COUNT; region++)
    regions[region] = lk_state_address(state, replica, (lk_location){region, 0});
}

lk_status lk_copy_now(lk_device *device, void *to, const void *from, size_t bytes) {
  LK_TRY(device->copy(device, LK_LANE_COPY, to, from, bytes));
  return device->synchronize(device);
}

static lk_status put(const lk_state *state, int replica, lk_location where, lk_dtype dtype,
                     const lk_tensor *values, lk_range range) {
  char *to = lk_state_address(state, replica, where);
  for (size_t at = range.begin; at < range.end; at += LK_PIECE_FLOATS) {
    size_t count = LK_MIN(range.end - at, LK_PIECE_FLOATS);
    const char *from = (const char *)values->data + at * lk_dtype_size(values->type.dtype);
    lk_convert(state->pieces, dtype, from, values->type.dtype, count);
    LK_TRY(lk_copy_now(lk_state_device(state, replica), to, state->pieces,
                       count * lk_dtype_size(dtype)));
    to += count * lk_dtype_size(dtype);
  }
  return LK_OK;
}

/* `first` is the place of `values` in the bucket. */
static lk_status put_held(const lk_state *state, int replica, int index, lk_region region,
                          size_t first, const lk_tensor *values) {
  const lk_bucket *bucket = &state->layouts[replica].buckets[index];
  lk_range part = {first, first + lk_size(values)};
  if (region != LK_WEIGHTS) part = lk_overlap(part, bucket->held);
  if (lk_range_size(part) == 0) return LK_OK;
  return put(state, replica, lk_bucket_location(bucket, region, part.begin),
             region == LK_WEIGHTS ? bucket->dtype : LK_F32, values,
             (lk_range){part.begin - first, part.end - first});
}

/* Packs the bands that hold a weight's `elements`. */
static void pack_again(const lk_state *state, int replica, const lk_packing *packing,
                       lk_range elements) {
  const lk_state_layout *layout = &state->layouts[replica];
  size_t columns = (size_t)packing->matrix.dims[1];
  size_t end = lk_round_up(lk_ceil_div(elements.end, columns), LK_BAND_ROWS);
  lk_bands bands = {{layout->low, packing->matrix},
                    {elements.begin / columns / LK_BAND_ROWS * LK_BAND_ROWS,
                     LK_MIN(end, (size_t)packing->matrix.dims[0])}};
  bands.elements = lk_state_address(state, replica, lk_weight_location(layout, packing->weight)) +
                   bands.rows.begin * columns * lk_dtype_size(layout->low);
  for (int i = 0; i < 2; i++)
    if (packing->panels[i].rank)
      bands.panels[i] =
          lk_state_address(state, replica, (lk_location){LK_PANELS, packing->starts[i]});
  lk_team_target(state->team, replica)->pack_bands(&bands);
}

lk_status lk_state_write_part(const lk_state *state, int weight, lk_region region, size_t first,
                              const lk_tensor *values) {
  for (int replica = 0; replica < state->replicas; replica++) {
    const lk_state_layout *layout = &state->layouts[replica];
    const lk_comm *comm = comm_of(state, replica);
    int bucket = layout->slots[weight].bucket;
    size_t place = layout->slots[weight].offset + first;
    if (bucket < 0) {
      LK_TRY(put(state, replica, (lk_location){LK_UNTRAINED, place * sizeof(float)}, LK_F32, values,
                 (lk_range){0, lk_size(values)}));
      continue;
    }
    /* A group's one copy is written by its members in turns. */
    if (layout->sharded && weight % comm->members != comm->member) continue;
    if (region == LK_MASTER) LK_TRY(put_held(state, replica, bucket, LK_WEIGHTS, place, values));
    if (region != LK_MASTER || lk_weight_dtype(layout, weight) != LK_F32)
      LK_TRY(put_held(state, replica, bucket, region, place, values));
    const lk_packing *packing = layout->slots[weight].packing;
    if (region == LK_MASTER && packing)
      pack_again(state, replica, packing, (lk_range){first, first + lk_size(values)});
  }
  return LK_OK;
}

lk_status lk_state_write(const lk_state *state, int weight, lk_region region,
                         const lk_tensor *values) {
  return lk_state_write_part(state, weight, region, 0, values);
}
