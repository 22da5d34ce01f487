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
  pixel *row;       /* The same at its own. */
  pixel scale, shift;
} resizing;

static lk_status start_resizing(const lk_decoding *job, resizing *self) {
  size_t width = (size_t)job->recipe->width;
  size_t height = (size_t)job->recipe->height;
  *self = (resizing){.job = job,
                     .across.taps = taps_for(job->box.width, (int)width, job->width),
                     .down.taps = taps_for(job->box.height, (int)height, job->height)};
  size_t weights = width * (size_t)self->across.taps + height * (size_t)self->down.taps;
  size_t bytes = ((size_t)job->width + width) * sizeof(pixel) + weights * sizeof(float) +
                 (width + height) * sizeof(int);
  self->line = lk_fit_block(&job->room->work, bytes);
  LK_ALLOCATED(self->line);
  self->row = self->line + job->width;
  self->across.weights = (float *)(self->row + width);
  self->down.weights = self->across.weights + width * (size_t)self->across.taps;
  self->across.first = (int *)(self->across.weights + weights);
  self->down.first = self->across.first + width;
  fill_filter(&self->across, job->box.left, job->box.width, (int)width, job->width);
  fill_filter(&self->down, job->box.top, job->box.height, (int)height, job->height);
  self->columns = (lk_range){(size_t)self->across.first[0],
                             (size_t)self->across.first[width - 1] + (size_t)self->across.taps};
  return LK_OK;
}

/* The functions from here to resize_rows() are compiled into it, once per instruction set. No sum
 * changes its order or is fused, so all give the same bits. */
#define INLINED static inline __attribute__((always_inline))

/* Two rows at a time, which halves the passes over the sums. */
INLINED void blend_rows(const resizing *self, int row) {
  const lk_decoding *job = self->job;
  const float *weights = self->down.weights + (size_t)row * (size_t)self->down.taps;
  size_t pitch = (size_t)job->width * LK_PIXEL_BYTES;
  size_t count = lk_range_size(self->columns) * LK_PIXEL_BYTES;
  const uint8_t *top = (const uint8_t *)job->room->pixels.data +
                       (size_t)self->down.first[row] * pitch + self->columns.begin * LK_PIXEL_BYTES;
  float *restrict sums = (float *)(self->line + self->columns.begin);
  memset(sums, 0, count * sizeof *sums);
  for (int tap = 0; tap < self->down.taps; tap += 2) {
    bool is_pair = tap + 1 < self->down.taps;
    const uint8_t *restrict upper = top + (size_t)tap * pitch;
    const uint8_t *restrict lower = is_pair ? upper + pitch : upper;
    float upper_weight = weights[tap];
    float lower_weight = is_pair ? weights[tap + 1] : 0;
    if (upper_weight == 0 && lower_weight == 0) continue;
    for (size_t i = 0; i < count; i++)
      sums[i] += upper_weight * (float)upper[i] + lower_weight * (float)lower[i];
  }
}

INLINED void blend_columns(const resizing *self, int taps, bool is_flipped) {
  int width = self->job->recipe->width;
  const pixel *line = self->line;
  const int *first = self->across.first;
  const float *weights = self->across.weights;
  pixel *to = is_flipped ? self->row + width - 1 : self->row;
  for (int x = 0; x < width; x++, weights += taps, to += is_flipped ? -1 : 1) {
    const pixel *from = line + first[x];
    pixel sum = weights[0] * from[0];
    for (int tap = 1; tap < taps; tap++)
      sum += weights[tap] * from[tap];
    *to = sum;
  }
}

/* Channels lie `plane` apart in `out`, and pixels `step`. */
INLINED void normalize_row(const resizing *self, size_t plane, size_t step, float *restrict out) {
  const lk_image_recipe *recipe = self->job->recipe;
  const float *restrict in = (const float *)self->row;
  size_t width = (size_t)recipe->width;
  pixel scale = self->scale;
  pixel shift = self->shift;
  if (recipe->channels == 1) {
    for (size_t x = 0; x < width; x++, in += LK_PIXEL_BYTES)
      out[x] = (0.299F * in[0] + 0.587F * in[1] + 0.114F * in[2]) * scale[0] + shift[0];
    return;
  }
#pragma omp simd
  for (size_t x = 0; x < width; x++) {
    out[x * step] = in[x * LK_PIXEL_BYTES] * scale[0] + shift[0];
    out[x * step + plane] = in[x * LK_PIXEL_BYTES + 1] * scale[1] + shift[1];
    out[x * step + 2 * plane] = in[x * LK_PIXEL_BYTES + 2] * scale[2] + shift[2];
  }
}

INLINED void resize_rows(const resizing *self, bool is_flipped, float *out) {
  const lk_image_recipe *recipe = self->job->recipe;
  size_t width = (size_t)recipe->width;
  for (int row = 0; row < recipe->height; row++) {
    blend_rows(self, row);
    /* A JPEG is decoded at under twice the output's size, so these few are unrolled. */
    switch (self->across.taps) {
    case 3:
      blend_columns(self, 3, is_flipped);
      break;
    case 4:
      blend_columns(self, 4, is_flipped);
      break;
    case 5:
      blend_columns(self, 5, is_flipped);
      break;
    default:
      blend_columns(self, self->across.taps, is_flipped);
    }
    if (recipe->is_channels_last) {
      normalize_row(self, 1, 3, out + (size_t)row * width * (size_t)recipe->channels);
    } else {
      normalize_row(self, (size_t)recipe->height * width, 1, out + (size_t)row * width);
    }
  }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void resize_rows_avx2(const resizing *self, bool is_flipped,
                                                             float *out) {
  resize_rows(self, is_flipped, out);
}
#endif

static lk_status resize(const lk_decoding *job, float *out) {
  const lk_image_recipe *recipe = job->recipe;
  resizing self;
  LK_TRY(start_resizing(job, &self));
  for (int channel = 0; channel < recipe->channels; channel++) {
    self.scale[channel] = 1 / (255 * recipe->deviation[channel]);
    self.shift[channel] = -recipe->mean[channel] / recipe->deviation[channel];
  }
  bool is_flipped = recipe->flips && lk_random_unit(job->key, FLIP) < 0.5;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) {
    resize_rows_avx2(&self, is_flipped, out);
    return LK_OK;
  }
#endif
  resize_rows(&self, is_flipped, out);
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
