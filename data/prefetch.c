#include "data/prefetch.h"

#include "runtime/pulse.h"
#include "runtime/random.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

struct lk_prefetcher {
  const lk_image_folder *folder;
  const lk_image_recipe *recipe;
  const lk_sampler *sampler;
  size_t sample_size;
  float *samples;
  lk_image_room room; /* The taker's. */

  pthread_mutex_t lock;
  pthread_cond_t changed;
  lk_batch batch;
  lk_range waiting; /* Its places that no thread has started on. */
  float *target;    /* Where those go: `samples`, or straight to a taker that has come. */
  int busy;
  bool ends;
  lk_status status;
  char message[LK_MESSAGE_BYTES];

  int thread_count;
  pthread_t threads[];
};

static lk_status make(const lk_prefetcher *self, lk_batch batch, size_t place, lk_image_room *room,
                      float *target) {
  LK_DOING(LK_FILING, "the reading of an image");
  int64_t sample = 0;
  lk_list_samples(self->sampler, (lk_batch){batch.epoch, {place, place + 1}}, &sample);
  uint64_t key =
      lk_random(lk_random(self->sampler->seed, LK_STREAM_AUGMENT), (uint64_t)batch.epoch);
  lk_path path = lk_path_of("%s/%s", self->folder->path, self->folder->files[sample]);
  return lk_make_sample(path.text, self->recipe, lk_random(key, (uint64_t)sample), room,
                        target + (place - batch.places.begin) * self->sample_size);
}

/* This and the next two are called with the lock held. */
static void work(lk_prefetcher *self, lk_image_room *room) {
  while (lk_range_size(self->waiting)) {
    lk_batch batch = self->batch;
    size_t place = self->waiting.begin++;
    float *target = self->target;
    self->busy++;
    pthread_mutex_unlock(&self->lock);
    lk_status status = make(self, batch, place, room, target);
    pthread_mutex_lock(&self->lock);
    if (status != LK_OK && self->status == LK_OK) {
      self->status = status;
      snprintf(self->message, sizeof self->message, "%s", lk_error_message());
    }
    if (--self->busy == 0) pthread_cond_broadcast(&self->changed);
  }
}

static void wait_for_workers(lk_prefetcher *self) {
  LK_DOING(LK_FILING, "a wait for images");
  while (self->busy)
    pthread_cond_wait(&self->changed, &self->lock);
}

static void turn_to(lk_prefetcher *self, lk_batch batch) {
  if (batch.epoch == self->batch.epoch && batch.places.begin == self->batch.places.begin &&
      batch.places.end == self->batch.places.end)
    return;
  self->waiting = (lk_range){0};
  wait_for_workers(self);
  self->batch = batch;
  self->waiting = batch.places;
  self->target = self->samples;
  self->status = LK_OK;
  pthread_cond_broadcast(&self->changed);
}

static void free_room(const lk_image_room *room) {
  free(room->pixels.data);
  free(room->work.data);
}

static void *serve(void *argument) {
  lk_prefetcher *self = argument;
  lk_image_room room = {0};
  pthread_mutex_lock(&self->lock);
  for (work(self, &room); !self->ends; work(self, &room))
    pthread_cond_wait(&self->changed, &self->lock);
  pthread_mutex_unlock(&self->lock);
  free_room(&room);
  return NULL;
}

lk_status lk_prefetcher_create(const lk_image_folder *folder, const lk_image_recipe *recipe,
                               const lk_sampler *sampler, size_t most, int threads,
                               lk_prefetcher **out) {
  lk_prefetcher *self = *out = lk_calloc(1, sizeof *self + (size_t)threads * sizeof(pthread_t));
  LK_ALLOCATED(self);
  self->folder = folder;
  self->recipe = recipe;
  self->sampler = sampler;
  self->sample_size = (size_t)recipe->channels * (size_t)recipe->height * (size_t)recipe->width;
  pthread_mutex_init(&self->lock, NULL);
  pthread_cond_init(&self->changed, NULL);
  self->samples = lk_calloc(most, self->sample_size * sizeof(float));
  LK_ALLOCATED(self->samples);
  for (; self->thread_count < threads; self->thread_count++) {
    int error = pthread_create(&self->threads[self->thread_count], NULL, serve, self);
    if (error) return lk_fail(LK_FAILED, "cannot start a thread for images: %s", strerror(error));
  }
  return LK_OK;
}

void lk_prefetcher_destroy(lk_prefetcher *self) {
  if (!self) return;
  pthread_mutex_lock(&self->lock);
  self->waiting = (lk_range){0};
  self->ends = true;
  pthread_cond_broadcast(&self->changed);
  pthread_mutex_unlock(&self->lock);
  for (int i = 0; i < self->thread_count; i++)
    pthread_join(self->threads[i], NULL);
  pthread_cond_destroy(&self->changed);
  pthread_mutex_destroy(&self->lock);
  free_room(&self->room);
  free(self->samples);
  free(self);
}

void lk_prefetch(lk_prefetcher *self, lk_batch samples) {
  pthread_mutex_lock(&self->lock);
  turn_to(self, samples);
  pthread_mutex_unlock(&self->lock);
}

lk_status lk_take_prefetched(lk_prefetcher *self, lk_batch samples, float *out) {
  pthread_mutex_lock(&self->lock);
  turn_to(self, samples);
  size_t ahead = self->waiting.begin - samples.places.begin;
  self->target = out;
  work(self, &self->room);
  wait_for_workers(self);
  self->batch = (lk_batch){.epoch = -1}; /* `samples` does not hold all of it. */
  pthread_mutex_unlock(&self->lock);
  if (self->status != LK_OK) return lk_fail(self->status, "%s", self->message);
  memcpy(out, self->samples, ahead * self->sample_size * sizeof *out);
  return LK_OK;
}
