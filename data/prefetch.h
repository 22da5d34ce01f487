/* Threads that make one replica's next images into samples, while its step runs. */
#ifndef LK_DATA_PREFETCH_H
#define LK_DATA_PREFETCH_H

#include "data/images.h"
#include "data/sampler.h"

typedef struct lk_prefetcher lk_prefetcher;

/* The three must outlive it. It takes up to `most` samples at a time. Destroying accepts NULL. */
lk_status lk_prefetcher_create(const lk_image_folder *folder, const lk_image_recipe *recipe,
                               const lk_sampler *sampler, size_t most, int threads,
                               lk_prefetcher **out);
void lk_prefetcher_destroy(lk_prefetcher *self);

/* Starts on these samples, in place of any others. */
void lk_prefetch(lk_prefetcher *self, lk_batch samples);

/* Helps to finish them, whether or not they were asked for ahead, and copies them. */
lk_status lk_take_prefetched(lk_prefetcher *self, lk_batch samples, float *out);

#endif
