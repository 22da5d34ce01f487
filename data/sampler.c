#include "data/sampler.h"

#include "runtime/random.h"

enum { ROUNDS = 8, MIN_HALF_BITS = 3, MOST_LISTED_DRAWS = 1 << 14 };

int64_t lk_steps_per_epoch(const lk_sampler *sampler) {
  return (sampler->samples + sampler->batch - 1) / sampler->batch;
}

lk_batch lk_batch_at(const lk_sampler *sampler, int64_t index) {
  int64_t steps = lk_steps_per_epoch(sampler);
  int64_t begin = index % steps * sampler->batch;
  return (lk_batch){index / steps,
                    {(size_t)begin, (size_t)LK_MIN(begin + sampler->batch, sampler->samples)}};
}

lk_batch lk_batch_part(lk_batch batch, int part, int parts) {
  lk_range share = lk_share(lk_range_size(batch.places), (size_t)part, (size_t)parts);
  return (lk_batch){batch.epoch,
                    {batch.places.begin + share.begin, batch.places.begin + share.end}};
}

/* A Feistel network, which permutes the numbers of 2 * half_bits bits. */
typedef struct network {
  int half_bits;
  uint64_t key;
  const uint16_t *draws; /* The low bits of all its draws, or NULL. */
} network;

/* Applied again until the result is below `count`, the network permutes those numbers. */
static uint64_t permute(const network *self, uint64_t place, uint64_t count) {
  uint64_t mask = ((uint64_t)1 << self->half_bits) - 1;
  do {
    uint64_t left = place >> self->half_bits;
    uint64_t right = place & mask;
    for (uint64_t round = 0; round < ROUNDS; round++) {
      uint64_t index = right * ROUNDS + round;
      uint64_t draw = self->draws ? self->draws[index] : lk_random(self->key, index);
      uint64_t next = left ^ (draw & mask);
      left = right;
      right = next;
    }
    place = left << self->half_bits | right;
  } while (place >= count);
  return place;
}

void lk_list_samples(const lk_sampler *sampler, lk_batch batch, int64_t *out) {
  uint64_t count = (uint64_t)sampler->samples;
  uint64_t key = lk_random(lk_random(sampler->seed, LK_STREAM_SHUFFLE), (uint64_t)batch.epoch);
  network shuffle = {MIN_HALF_BITS, key, NULL};
  while (count > (uint64_t)1 << (2 * shuffle.half_bits))
    shuffle.half_bits++;
  /* A large batch would make each draw many times over, and keep a GPU waiting. */
  uint16_t draws[MOST_LISTED_DRAWS];
  size_t draw_count = (size_t)ROUNDS << shuffle.half_bits;
  if (sampler->shuffles &&
      draw_count <= LK_MIN(ROUNDS * lk_range_size(batch.places), LK_COUNT(draws))) {
    for (size_t i = 0; i < draw_count; i++)
      draws[i] = (uint16_t)lk_random(key, i);
    shuffle.draws = draws;
  }
  for (size_t place = batch.places.begin; place < batch.places.end; place++)
    *out++ = (int64_t)(sampler->shuffles ? permute(&shuffle, place, count) : place) -
             sampler->first_held;
}
