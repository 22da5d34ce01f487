/* Layer norm, with a team per row. Later passes over a row find it in the cache. */
#pragma once

#include "ops/cuda/kernels/teams.cuh"

template <int W, int SIZE, class X, class Bias, class Y>
__forceinline__ void layer_norm(const lk_arguments &a, X *x, float *scale, Bias *bias, Y *y,
                                float *statistics) {
  team<SIZE> own;
  if (own.job >= a.row.rows) return;
  int64_t width = a.row.width;
  int64_t start = own.job * width;
  float sum = 0;
  EACH_VECTOR(i, a.row.uncentred ? 0 : width) {
    vector<W> values = load<W>(x, start + i);
    EACH_LANE(lane) sum += values[lane];
  }
  float mean = own.sum(sum) / (float)width;
  float squares = 0;
  EACH_VECTOR(i, width) {
    vector<W> values = load<W>(x, start + i);
    EACH_LANE(lane) squares += (values[lane] - mean) * (values[lane] - mean);
  }
  float inverse = rsqrtf(own.sum(squares) / (float)width + a.row.epsilon);
  EACH_VECTOR(i, width) {
    vector<W> values = load<W>(x, start + i);
    vector<W> scales = load<W>(scale, i);
    vector<W> biases = load<W>(bias, i);
    EACH_LANE(lane) values[lane] = (values[lane] - mean) * inverse * scales[lane] + biases[lane];
    store(y, start + i, values);
  }
  if (own.member != 0) return;
  statistics[2 * own.job] = mean;
  statistics[2 * own.job + 1] = inverse;
}

template <int W, class Dy, class X>
__forceinline__ void weight_grad_parts(const lk_arguments &a, Dy *dy, X *x, float *statistics,
                                       float *parts) {
  const lk_tiles &tiles = a.norm.tiles;
  tile<W> own(tiles, blockIdx.x);
  vector<W> dscale = {};
  vector<W> dbias = {};
  EACH_ROW(row) {
    vector<W> gradient = load<W>(dy, row * tiles.columns + own.column);
    vector<W> values = load<W>(x, row * tiles.columns + own.column);
    EACH_LANE(lane) {
      dscale[lane] +=
          gradient[lane] * (values[lane] - statistics[2 * row]) * statistics[2 * row + 1];
      dbias[lane] += gradient[lane];
    }
  }
  own.store_parts(parts, tiles, dscale, dbias);
}

template <int W>
__forceinline__ void weight_grad_totals(const lk_arguments &a, float *parts, float *dscale,
                                        float *dbias) {
  int64_t column;
  double product, sum;
  if (!add_parts(parts, a.norm.tiles, column, product, sum)) return;
  dscale[column] = (float)product;
  dbias[column] = (float)sum;
}

template <int W, int SIZE, class Dy, class X, class Addend, class Dx>
__forceinline__ void layer_norm_grad(const lk_arguments &a, Dy *dy, X *x, float *statistics,
                                     float *scale, Addend *addend, Dx *dx) {
  team<SIZE> own;
  if (own.job >= a.row.rows) return;
  int64_t width = a.row.width;
  int64_t start = own.job * width;
  float mean = statistics[2 * own.job];
  float inverse = statistics[2 * own.job + 1];
  float total = 0;
  float along = 0;
  EACH_VECTOR(i, width) {
    vector<W> gradient = load<W>(dy, start + i);
    vector<W> values = load<W>(x, start + i);
    vector<W> scales = load<W>(scale, i);
    EACH_LANE(lane) {
      total += gradient[lane] * scales[lane];
      along += gradient[lane] * scales[lane] * (values[lane] - mean);
    }
  }
  float shift = a.row.uncentred ? 0 : own.sum(total) / (float)width;
  float slope = own.sum(along) / (float)width * inverse * inverse;
  EACH_VECTOR(i, width) {
    vector<W> gradient = load<W>(dy, start + i);
    vector<W> values = load<W>(x, start + i);
    vector<W> scales = load<W>(scale, i);
    vector<W> results = load<W>(addend, start + i);
    EACH_LANE(lane)
    results[lane] +=
        (gradient[lane] * scales[lane] - shift - (values[lane] - mean) * slope) * inverse;
    store(dx, start + i, results);
  }
}
