#include "data/sampler.h"

#include "runtime/random.h"

enum { ROUNDS = 8, MIN_HALF_BITS = 3 };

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

/* A Feistel network permutes the numbers of 2 * half_bits bits. Applied again until the result is
 * below `count`, it permutes those. */
static uint64_t permute(uint64_t place, uint64_t count, int half_bits, uint64_t key) {
  uint64_t mask = ((uint64_t)1 << half_bits) - 1;
  do {
    uint64_t left = place >> half_bits;
    uint64_t right = place & mask;
    for (uint64_t round = 0; round < ROUNDS; round++) {
      uint64_t next = left ^ (lk_random(key, right * ROUNDS + round) & mask);
      left = right;
      right = next;
    }
    place = left << half_bits | right;
  } while (place >= count);
  return place;
}

void lk_list_samples(const lk_sampler *sampler, lk_batch batch, int64_t *out) {
  uint64_t count = (uint64_t)sampler->samples;
  uint64_t key = lk_random(lk_random(sampler->seed, LK_STREAM_SHUFFLE), (uint64_t)batch.epoch);
  int half_bits = MIN_HALF_BITS;
  while (count > (uint64_t)1 << (2 * half_bits))
    half_bits++;
  for (size_t place = batch.places.begin; place < batch.places.end; place++)
    *out++ = (int64_t)(sampler->shuffles ? permute(place, count, half_bits, key) : place) -
             sampler->first_held;
}
