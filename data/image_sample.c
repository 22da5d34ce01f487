/* From an image file to a sample: choosing a box, and resizing it with antialiasing. */
#include "data/images.h"

#include "runtime/random.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* The draws of a sample's key. */
enum { FLIP, FIRST_TRY };
enum { DRAWS_PER_TRY = 4, TRIES = 10 };

void *lk_fit_block(struct lk_image_block *block, size_t bytes) {
  if (bytes <= block->bytes) return block->data;
  free(block->data);
  block->data = lk_calloc(bytes, 1);
  block->bytes = block->data ? bytes : 0;
  return block->data;
}

/* 8% to all of the area, at an aspect of 3/4 to 4/3. Few draws fit a very long image. */
static bool draw_box(lk_decoding *job, double width, double height) {
  for (uint64_t first = FIRST_TRY; first < FIRST_TRY + TRIES * DRAWS_PER_TRY;
       first += DRAWS_PER_TRY) {
    double area = width * height * (0.08 + 0.92 * lk_random_unit(job->key, first));
    double aspect = pow(4.0 / 3, 2 * lk_random_unit(job->key, first + 1) - 1);
    lk_box box = {.width = sqrt(area * aspect), .height = sqrt(area / aspect)};
    if (box.width > width || box.height > height) continue;
    box.left = (width - box.width) * lk_random_unit(job->key, first + 2);
    box.top = (height - box.height) * lk_random_unit(job->key, first + 3);
    job->box = box;
    return true;
  }
  return false;
}

lk_status lk_choose_box(lk_decoding *job, size_t width, size_t height) {
  const lk_image_recipe *recipe = job->recipe;
  LK_REQUIRE(width * height <= LK_MAX_IMAGE_PIXELS, "it is %zu by %zu, more than %d pixels", width,
             height, LK_MAX_IMAGE_PIXELS);
  job->width = (int)width;
  job->height = (int)height;
  if (recipe->crops && draw_box(job, job->width, job->height)) return LK_OK;
  double scale = recipe->centre_share *
                 fmin(job->width / (double)recipe->width, job->height / (double)recipe->height);
  lk_box box = {.width = scale * recipe->width, .height = scale * recipe->height};
  box.left = (job->width - box.width) / 2;
  box.top = (job->height - box.height) / 2;
  job->box = box;
  return LK_OK;
}

/* ---- Resizing, by a triangle filter that widens as the image shrinks ---- */

/* Each output pixel of one axis weighs `taps` input pixels, from its first on. */
typedef struct filter {
  int taps;
  int *first;
  float *weights;
} filter;

static int taps_for(double length, int count, int limit) {
  return LK_MIN((int)ceil(2 * fmax(length / count, 1)) + 1, limit);
}

static void fill_filter(const filter *self, double start, double length, int count, int limit) {
  double step = length / count;
  double reach = fmax(step, 1);
  for (int i = 0; i < count; i++) {
    double centre = start + (i + 0.5) * step;
    int first = LK_MAX(LK_MIN((int)ceil(centre - reach - 0.5), limit - self->taps), 0);
    float *weights = self->weights + (size_t)i * (size_t)self->taps;
    float total = 0;
    for (int tap = 0; tap < self->taps; tap++) {
      weights[tap] = (float)fmax(1 - fabs(first + tap + 0.5 - centre) / reach, 0);
      total += weights[tap];
    }
    for (int tap = 0; tap < self->taps; tap++)
      weights[tap] /= total;
    self->first[i] = first;
  }
}

typedef float pixel __attribute__((vector_size(LK_PIXEL_BYTES * sizeof(float)), aligned(4)));

typedef struct resizing {
  const lk_decoding *job;
  filter across, down;
  lk_range columns; /* Those that `across` reads. */
  pixel *line;      /* One output row, at the input's width. */
} resizing;

static lk_status start_resizing(const lk_decoding *job, resizing *self) {
  size_t width = (size_t)job->recipe->width;
  size_t height = (size_t)job->recipe->height;
  *self = (resizing){.job = job,
                     .across.taps = taps_for(job->box.width, (int)width, job->width),
                     .down.taps = taps_for(job->box.height, (int)height, job->height)};
  size_t weights = width * (size_t)self->across.taps + height * (size_t)self->down.taps;
  size_t bytes =
      (size_t)job->width * sizeof(pixel) + weights * sizeof(float) + (width + height) * sizeof(int);
  self->line = lk_fit_block(&job->room->work, bytes);
  LK_ALLOCATED(self->line);
  self->across.weights = (float *)(self->line + job->width);
  self->down.weights = self->across.weights + width * (size_t)self->across.taps;
  self->across.first = (int *)(self->across.weights + weights);
  self->down.first = self->across.first + width;
  fill_filter(&self->across, job->box.left, job->box.width, (int)width, job->width);
  fill_filter(&self->down, job->box.top, job->box.height, (int)height, job->height);
  self->columns = (lk_range){(size_t)self->across.first[0],
                             (size_t)self->across.first[width - 1] + (size_t)self->across.taps};
  return LK_OK;
}

static void add_weighted(float *restrict sums, const uint8_t *restrict bytes, float weight,
                         size_t count) {
  for (size_t i = 0; i < count; i++)
    sums[i] += weight * (float)bytes[i];
}

static void blend_rows(const resizing *self, int row) {
  const lk_decoding *job = self->job;
  pixel *sums = self->line + self->columns.begin;
  size_t count = lk_range_size(self->columns);
  memset(sums, 0, count * sizeof *sums);
  for (int tap = 0; tap < self->down.taps; tap++) {
    float weight = self->down.weights[row * self->down.taps + tap];
    size_t start = (size_t)(self->down.first[row] + tap) * (size_t)job->width + self->columns.begin;
    if (weight != 0)
      add_weighted((float *)sums, (const uint8_t *)job->room->pixels.data + start * LK_PIXEL_BYTES,
                   weight, count * LK_PIXEL_BYTES);
  }
}

static void write_row(const resizing *self, bool is_flipped, float *out) {
  const lk_image_recipe *recipe = self->job->recipe;
  pixel scale = {0};
  pixel shift = {0};
  for (int channel = 0; channel < recipe->channels; channel++) {
    scale[channel] = 1 / (255 * recipe->deviation[channel]);
    shift[channel] = -recipe->mean[channel] / recipe->deviation[channel];
  }
  size_t plane = recipe->is_channels_last ? 1 : (size_t)recipe->height * (size_t)recipe->width;
  size_t step = recipe->is_channels_last ? (size_t)recipe->channels : 1;
  for (int x = 0; x < recipe->width; x++) {
    const pixel *from = self->line + self->across.first[x];
    const float *weights = self->across.weights + (size_t)x * (size_t)self->across.taps;
    pixel sum = {0};
    for (int tap = 0; tap < self->across.taps; tap++)
      sum += weights[tap] * from[tap];
    if (recipe->channels == 1) sum[0] = 0.299F * sum[0] + 0.587F * sum[1] + 0.114F * sum[2];
    sum = sum * scale + shift;
    float *to = out + step * (size_t)(is_flipped ? recipe->width - 1 - x : x);
    to[0] = sum[0];
    if (recipe->channels == 1) continue;
    to[plane] = sum[1];
    to[2 * plane] = sum[2];
  }
}

static lk_status resize(const lk_decoding *job, float *out) {
  const lk_image_recipe *recipe = job->recipe;
  resizing self;
  LK_TRY(start_resizing(job, &self));
  bool is_flipped = recipe->flips && lk_random_unit(job->key, FLIP) < 0.5;
  size_t row_size =
      (size_t)recipe->width * (size_t)(recipe->is_channels_last ? recipe->channels : 1);
  for (int row = 0; row < recipe->height; row++) {
    blend_rows(&self, row);
    write_row(&self, is_flipped, out + (size_t)row * row_size);
  }
  return LK_OK;
}

/* By content, since an ending often lies. */
static lk_status decode(lk_mapping bytes, lk_decoding *job) {
  if (bytes.bytes > 4 && memcmp(bytes.data, "\xFF\xD8", 2) == 0) return lk_decode_jpeg(bytes, job);
  if (bytes.bytes > 4 && memcmp(bytes.data, "\x89PNG", 4) == 0) return lk_decode_png(bytes, job);
  return lk_fail(LK_INVALID, "it is neither a JPEG nor a PNG file");
}

lk_status lk_make_sample(const char *path, const lk_image_recipe *recipe, uint64_t key,
                         lk_image_room *room, float *out) {
  lk_mapping bytes = {0};
  LK_TRY(lk_map_file(path, &bytes));
  lk_decoding job = {recipe, key, room};
  lk_status status = decode(bytes, &job);
  lk_unmap(&bytes);
  LK_TRY(lk_context(status, "%s", path));
  return resize(&job, out);
}
