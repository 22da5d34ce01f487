#include "collectives/root.h"

lk_status lk_gather_at_root(lk_world *world, void *items, size_t bytes) {
  for (int rank = 1; rank < world->size; rank++) {
    char *item = (char *)items + (size_t)rank * bytes;
    if (world->rank == 0) LK_TRY(lk_world_exchange(world, rank, NULL, 0, rank, item, bytes));
    if (world->rank == rank) LK_TRY(lk_world_exchange(world, 0, item, bytes, 0, NULL, 0));
  }
  return LK_OK;
}

lk_status lk_spread_from_root(lk_world *world, lk_mapping *bytes, lk_arena *arena) {
  LK_TRY(lk_world_broadcast(world, &bytes->bytes, sizeof bytes->bytes));
  if (world->rank != 0) bytes->data = lk_arena_alloc(arena, bytes->bytes, 1);
  bool has_room = world->rank == 0 || bytes->data;
  LK_TRY(lk_agree_on_memory(world, has_room));
  return lk_world_broadcast(world, (void *)bytes->data, bytes->bytes);
}
