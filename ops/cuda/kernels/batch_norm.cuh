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
  auto add = [&](int64_t, vector<W> values, auto...) {
    EACH_LANE(lane) {
      float centred = values[lane] - centre[lane];
      sums[lane] += centred;
      squares[lane] += centred * centred;
    }
  };
  own.template walk<UP>(tiles.columns, add, x);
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

/* What batch norm does to a thread's channels. The gradient must round as the forward pass did. */
template <int W> struct channel_map {
  vector<W> mean, factor, shift;

  template <class Scale, class Bias>
  __forceinline__ channel_map(float *statistics, Scale *scale, Bias *bias, int64_t channels,
                              int64_t first) {
    mean = load<W>(statistics, first);
    factor = load<W>(scale, first);
    shift = load<W>(bias, first);
    vector<W> inverse_deviation = load<W>(statistics, channels + first);
    EACH_LANE(lane) factor[lane] *= inverse_deviation[lane];
  }

  __forceinline__ float operator()(int lane, float x) {
    return fmaf(x - mean[lane], factor[lane], shift[lane]);
  }
};

template <int W, class X, class Residual, class Y>
__forceinline__ void normalize(const lk_arguments &a, X *x, float *statistics, float *scale,
                               float *bias, Residual *residual, Y *y) {
  const lk_tiles &tiles = a.norm.tiles;
  tile<W> own(tiles, blockIdx.x);
  if (!own.is_inside) return;
  channel_map<W> normalized(statistics, scale, bias, tiles.columns, own.column);
  auto apply = [&](int64_t pixel, vector<W> values, vector<W> added, auto) {
    EACH_LANE(lane) {
      float value = normalized(lane, values[lane]);
      if constexpr (is_present<Residual>) value += added[lane];
      values[lane] = a.norm.relu ? lk_real_relu(value) : value;
    }
    store(y, pixel * tiles.columns + own.column, values);
  };
  own.template walk<DOWN>(tiles.columns, apply, x, residual);
}

/* ---- The gradient, centred on the mean. A ReLU's mask comes from y, or with a bias from x. ----
 */

template <int W, class Dy, class X, class Scale, class Bias, class Y, class Passed>
__forceinline__ void gradient_parts(const lk_arguments &a, Dy *dy, X *x, float *statistics,
                                    Scale *scale, Bias *bias, Y *y, Passed *passed, float *parts) {
  const lk_tiles &tiles = a.norm.tiles;
  tile<W> own(tiles, blockIdx.x);
  channel_map<W> normalized(statistics, scale, bias, tiles.columns, own.is_inside ? own.column : 0);
  vector<W> sums = {};
  vector<W> products = {};
  auto add = [&](int64_t pixel, vector<W> gradient, vector<W> values, vector<W> outputs) {
    EACH_LANE(lane) {
      if constexpr (is_present<Bias>) outputs[lane] = normalized(lane, values[lane]);
      if constexpr (is_present<Bias> || is_present<Y>)
        gradient[lane] = lk_real_relu_grad(outputs[lane], gradient[lane]);
      sums[lane] += gradient[lane];
      products[lane] += gradient[lane] * (values[lane] - normalized.mean[lane]);
    }
    store(passed, pixel * tiles.columns + own.column, gradient);
  };
  own.template walk<UP>(tiles.columns, add, dy, x, y);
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

template <int W, class Dy, class X, class Bias, class Dx>
__forceinline__ void normalize_grad(const lk_arguments &a, Dy *dy, X *x, float *statistics,
                                    float *scale, Bias *bias, double *sums, Dx *dx) {
  const lk_tiles &tiles = a.norm.tiles;
  tile<W> own(tiles, blockIdx.x);
  /* A block works out each of its channels once, since float64 is slow. */
  __shared__ lk_channel_gradient shared_terms[LK_WARP * W];
  int64_t channel = (int64_t)blockIdx.x * own.lanes * W + threadIdx.x;
  if (threadIdx.x < own.lanes * W && channel < tiles.columns)
    shared_terms[threadIdx.x] =
        lk_channel_gradient_of(statistics, scale, sums, tiles.columns, channel);
  __syncthreads();
  if (!own.is_inside) return;
  channel_map<W> normalized(statistics, scale, bias, tiles.columns, own.column);
  lk_channel_gradient terms[W];
  EACH_LANE(lane) terms[lane] = shared_terms[threadIdx.x % own.lanes * W + lane];
  auto apply = [&](int64_t pixel, vector<W> gradient, vector<W> values, auto) {
    EACH_LANE(lane) {
      if constexpr (is_present<Bias>)
        gradient[lane] = lk_real_relu_grad(normalized(lane, values[lane]), gradient[lane]);
      gradient[lane] = gradient[lane] * normalized.factor[lane] +
                       (values[lane] * terms[lane].slope + terms[lane].shift);
    }
    store(dx, pixel * tiles.columns + own.column, gradient);
  };
  own.template walk<DOWN>(tiles.columns, apply, dy, x);
}
