/* Exchanges between rank 0 and all the others, for what only rank 0 reads or writes. Collective. */
#ifndef LK_COLLECTIVES_ROOT_H
#define LK_COLLECTIVES_ROOT_H

#include "collectives/world.h"
#include "runtime/arena.h"
#include "runtime/file.h"

/* `items` has `bytes` per rank. Each fills its own, and rank 0 gets them all. */
lk_status lk_gather_at_root(lk_world *world, void *items, size_t bytes);

/* Gives every other rank a copy, in `arena`, of rank 0's `bytes`. */
lk_status lk_spread_from_root(lk_world *world, lk_mapping *bytes, lk_arena *arena);

#endif
