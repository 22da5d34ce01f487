/* Batch norm on channels-last data: a matrix of pixels by channels. */
#pragma once

#define LK_REAL_TYPE float
#include "ops/cuda/kernels/teams.cuh"
#include "ops/shared/scalar_formulas.h"

/* ---- channel_moments, centred on the first pixel ---- */

template <int W, class X>
__forceinline__ void moment_parts(const lk_arguments &a, X *x, float *parts) {
  const lk_tiles &tiles = a.norm.tiles;
  tile<W> own(tiles, blockIdx.x);
  vector<W> centre = load<W>(x, own.is_inside ? own.column : 0);
  vector<W> sums = {};
  vector<W> squares = {};
  EACH_ROW(pixel) {
    vector<W> values = load<W>(x, pixel * tiles.columns + own.column);
    EACH_LANE(lane) {
      float centred = values[lane] - centre[lane];
      sums[lane] += centred;
      squares[lane] += centred * centred;
    }
  }
  own.store_parts(parts, tiles, sums, squares);
}

template <int W, class X>
__forceinline__ void moment_totals(const lk_arguments &a, X *x, float *parts, double *moments) {
  const lk_tiles &tiles = a.norm.tiles;
  int64_t channel;
  double sum, squares;
  if (!add_parts(parts, tiles, channel, sum, squares)) return;
  lk_uncentre(widen<double>(x[channel]), (double)tiles.rows, &sum, &squares);
  moments[channel] = sum;
  moments[tiles.columns + channel] = squares;
  if (channel == 0) moments[2 * tiles.columns] = (double)tiles.rows;
}

template <int W>
__forceinline__ void batch_statistics(const lk_arguments &a, double *moments, float *old_mean,
                                      float *old_var, float *statistics, float *new_mean,
                                      float *new_var) {
  int64_t channels = a.norm.tiles.columns;
  int64_t c = thread_number();
  if (c >= channels) return;
  lk_channel_statistics channel =
      lk_channel_statistics_of(a.norm.rule, moments, channels, c, old_mean[c], old_var[c]);
  statistics[c] = (float)channel.mean;
  statistics[channels + c] = (float)channel.inverse_deviation;
  if (c == 0) statistics[2 * channels] = (float)channel.inverse_count;
  new_mean[c] = (float)channel.running_mean;
  new_var[c] = (float)channel.running_var;
}

template <int W, class X, class Residual, class Y>
__forceinline__ void normalize(const lk_arguments &a, X *x, float *statistics, float *scale,
                               float *bias, Residual *residual, Y *y) {
  const lk_tiles &tiles = a.norm.tiles;
  tile<W> own(tiles, blockIdx.x);
  if (!own.is_inside) return;
  vector<W> mean = load<W>(statistics, own.column);
  vector<W> factor = load<W>(statistics, tiles.columns + own.column);
  vector<W> shift = load<W>(bias, own.column);
  EACH_LANE(lane) factor[lane] *= scale[own.column + lane];
  EACH_ROW(pixel) {
    int64_t at = pixel * tiles.columns + own.column;
    vector<W> values = load<W>(x, at);
    vector<W> added = load<W>(residual, at);
    EACH_LANE(lane) {
      float value = (values[lane] - mean[lane]) * factor[lane] + shift[lane] + added[lane];
      values[lane] = a.norm.relu ? lk_real_relu(value) : value;
    }
    store(y, at, values);
  }
}

/* ---- normalize_sums, centred on the mean ---- */

template <int W, class Dy, class X, class Y, class Passed>
__forceinline__ void gradient_parts(const lk_arguments &a, Dy *dy, X *x, float *statistics, Y *y,
                                    Passed *passed, float *parts) {
  const lk_tiles &tiles = a.norm.tiles;
  tile<W> own(tiles, blockIdx.x);
  vector<W> mean = load<W>(statistics, own.is_inside ? own.column : 0);
  vector<W> sums = {};
  vector<W> products = {};
  EACH_ROW(pixel) {
    int64_t at = pixel * tiles.columns + own.column;
    vector<W> gradient = load<W>(dy, at);
    vector<W> values = load<W>(x, at);
    if constexpr (is_present<Y>) {
      vector<W> outputs = load<W>(y, at);
      EACH_LANE(lane) gradient[lane] = lk_real_relu_grad(outputs[lane], gradient[lane]);
      store(passed, at, gradient);
    }
    EACH_LANE(lane) {
      sums[lane] += gradient[lane];
      products[lane] += gradient[lane] * (values[lane] - mean[lane]);
    }
  }
  own.store_parts(parts, tiles, sums, products);
}

template <int W>
__forceinline__ void gradient_totals(const lk_arguments &a, float *statistics, float *parts,
                                     double *sums, float *dscale, float *dbias) {
  const lk_tiles &tiles = a.norm.tiles;
  int64_t channel;
  double sum, product;
  if (!add_parts(parts, tiles, channel, sum, product)) return;
  product *= statistics[tiles.columns + channel];
  sums[channel] = sum;
  sums[tiles.columns + channel] = product;
  dbias[channel] = (float)sum;
  dscale[channel] = (float)product;
}

template <int W, class Dy, class X, class Dx>
__forceinline__ void normalize_grad(const lk_arguments &a, Dy *dy, X *x, float *statistics,
                                    float *scale, double *sums, Dx *dx) {
  const lk_tiles &tiles = a.norm.tiles;
  tile<W> own(tiles, blockIdx.x);
  if (!own.is_inside) return;
  lk_channel_gradient terms[W];
  EACH_LANE(lane)
  terms[lane] = lk_channel_gradient_of(statistics, scale, sums, tiles.columns, own.column + lane);
  EACH_ROW(pixel) {
    int64_t at = pixel * tiles.columns + own.column;
    vector<W> gradient = load<W>(dy, at);
    vector<W> values = load<W>(x, at);
    EACH_LANE(lane)
    gradient[lane] = gradient[lane] * terms[lane].factor +
                     (values[lane] * terms[lane].slope + terms[lane].shift);
    store(dx, at, gradient);
  }
}
