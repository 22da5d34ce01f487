/* The collectives of a frontend that has no trainer. Its process is one replica. */
#ifndef LK_COLLECTIVES_REDUCER_H
#define LK_COLLECTIVES_REDUCER_H

#include "collectives/host_comm.h"

#include <lockstep/parts.h>

struct lk_reducer {
  lk_world *world;
  lk_host_comms *comms;
  lk_comm *comm;
  size_t bucket_floats;
  float *buckets; /* In the group's shared memory: for each turn, one per member. */
  size_t shared_bytes;
  struct lk_letter *letters; /* Shared too. */
  uint64_t letters_sent;
};

#endif
