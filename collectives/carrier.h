/* The part of a reduce-scatter or all-gather that runs between groups. Each group's leader has a
 * carrier, whose thread works through its loads in order while backward goes on. */
#ifndef LK_COLLECTIVES_CARRIER_H
#define LK_COLLECTIVES_CARRIER_H

#include "collectives/deadline.h"
#include "collectives/world.h"

typedef struct lk_carrier lk_carrier;

/* `wire` is the type in which gradients travel, fp32 or bf16. Destroying accepts NULL. */
lk_status lk_carrier_create(lk_world *world, int replicas, lk_dtype wire, lk_carrier **out);
void lk_carrier_destroy(lk_carrier *carrier);

typedef struct lk_load {
  /* A sum leaves the total of all groups' floats in this group's shards. Otherwise the other
   * groups' shards are filled in. */
  bool is_sum;
  void *elements;
  size_t size, count;
  bool is_join; /* Each replica's shard is one element, and `count` is not read. */
} lk_load;

/* The elements belong to the carrier until lk_carrier_is_idle() says so. */
lk_status lk_carrier_add(lk_carrier *carrier, lk_load load);

/* Takes the carrier, and fails if a load has. Asking makes it hurry until it is idle. */
lk_poll lk_carrier_is_idle;

/* Ends the thread, so that the loads' memory can be freed. Loads that the other groups do not
 * match soon break the world. Accepts NULL. */
void lk_carrier_stop(lk_carrier *carrier);

/* Fixed in order, like every sum. */
static inline void lk_add_floats(float *restrict to, const float *restrict from, size_t count) {
  for (size_t i = 0; i < count; i++)
    to[i] += from[i];
}

#endif
