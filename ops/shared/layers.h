/* The parts of batch norm, pooling and dropout that every backend computes alike. Like all of this
 * folder, it is both C and CUDA C. */
#ifndef LK_OPS_SHARED_LAYERS_H
#define LK_OPS_SHARED_LAYERS_H

#include "runtime/random.h"

#include <math.h>
#include <stdbool.h>
#include <stddef.h>

/* ---- Batch norm ---- */

typedef struct lk_norm_rule {
  double epsilon, momentum;
} lk_norm_rule;

/* One channel of a batch_statistics node. */
typedef struct lk_channel_statistics {
  double mean, inverse_deviation, inverse_count, running_mean, running_var;
} lk_channel_statistics;

static inline lk_channel_statistics lk_channel_statistics_of(lk_norm_rule rule,
                                                             const double *moments, size_t channels,
                                                             size_t channel, double running_mean,
                                                             double running_var) {
  double count = moments[2 * channels];
  /* One value has no spread: use the running statistics, as constants, and leave them alone. */
  lk_channel_statistics out = {running_mean, 1 / sqrt(running_var + rule.epsilon), 0, running_mean,
                               running_var};
  if (count < 2) return out;
  out.mean = moments[channel] / count;
  double variance = moments[channels + channel] / count - out.mean * out.mean;
  if (variance < 0) variance = 0;
  double unbiased = variance * count / (count - 1);
  out.inverse_deviation = 1 / sqrt(variance + rule.epsilon);
  out.inverse_count = 1 / count;
  out.running_mean += rule.momentum * (out.mean - running_mean);
  out.running_var += rule.momentum * (unbiased - running_var);
  return out;
}

/* Turns a channel's sums around `centre` into its sum and its sum of squares. */
static inline void lk_uncentre(double centre, double count, double *sum, double *squares) {
  *squares += centre * (2 * *sum + count * centre);
  *sum += count * centre;
}

/* One channel of a normalize_grad node: dx = dy * factor + x * slope + shift. */
typedef struct lk_channel_gradient {
  float factor, slope, shift;
} lk_channel_gradient;

static inline lk_channel_gradient lk_channel_gradient_of(const float *statistics,
                                                         const float *scale, const double *sums,
                                                         size_t channels, size_t channel) {
  double factor = (double)scale[channel] * statistics[channels + channel];
  double share = -factor * statistics[2 * channels];
  float slope = (float)(share * sums[channels + channel] * statistics[channels + channel]);
  lk_channel_gradient out = {(float)factor, slope,
                             (float)(share * sums[channel] - (double)slope * statistics[channel])};
  return out;
}

/* ---- Pooling ---- */

/* A window along the rows or the columns of an input that has `dim` of them. */
typedef struct lk_pool_axis {
  int64_t dim, size, stride, pad_before, pad_after;
  bool is_adaptive; /* Then `size` is the number of windows, which share the input evenly. */
} lk_pool_axis;

/* The input rows or columns that one window covers, and how many with its padding. */
typedef struct lk_pool_span {
  int64_t begin, end, padded_count;
} lk_pool_span;

static inline lk_pool_span lk_pool_span_at(lk_pool_axis axis, int64_t place) {
  if (axis.is_adaptive) {
    int64_t first = place * axis.dim / axis.size;
    int64_t past = ((place + 1) * axis.dim + axis.size - 1) / axis.size;
    lk_pool_span share = {first, past, past - first};
    return share;
  }
  int64_t begin = place * axis.stride - axis.pad_before;
  int64_t limit = axis.dim + axis.pad_after;
  int64_t end = begin + axis.size < limit ? begin + axis.size : limit;
  lk_pool_span out = {begin > 0 ? begin : 0, end < axis.dim ? end : axis.dim, end - begin};
  return out;
}

static inline int64_t lk_pool_divisor(bool count_padding, lk_pool_span rows, lk_pool_span columns) {
  if (count_padding) return rows.padded_count * columns.padded_count;
  return (rows.end - rows.begin) * (columns.end - columns.begin);
}

/* ---- Dropout ---- */

/* The stream that a random_drop node draws from, and the index of its first element's draw. */
typedef struct lk_mask_origin {
  uint64_t key, first_index;
} lk_mask_origin;

static inline lk_mask_origin lk_mask_origin_of(const int64_t *key, int layer, int64_t sample_size) {
  lk_mask_origin out = {lk_random((uint64_t)key[0], (uint64_t)layer),
                        (uint64_t)key[1] * (uint64_t)sample_size};
  return out;
}

/* The elements whose 32-bit draw is below a threshold are dropped, and the rest are scaled. */
static inline uint32_t lk_drop_threshold(double rate) {
  return rate < 1 ? (uint32_t)(rate * 4294967296.0) : ~(uint32_t)0;
}

static inline double lk_drop_scale(double rate) {
  return rate < 1 ? 1 / (1 - rate) : 0;
}

/* As a number in [0, 1), a draw keeps the 24 bits that a float holds. */
enum { LK_SPARE_DRAW_BITS = 8 };
#define LK_DRAW_UNIT 0x1p-24F

static inline uint32_t lk_draw_at(lk_mask_origin origin, uint64_t place) {
  uint64_t index = origin.first_index + place;
  uint32_t draw = 0;
  LK_RANDOM32(draw, origin.key, (uint32_t)index, (uint32_t)(index >> 32));
  return draw;
}

#endif
