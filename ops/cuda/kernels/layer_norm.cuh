/* Layer norm, with a team per row. */
#pragma once

#include "ops/cuda/kernels/teams.cuh"

template <int W, int SIZE, int HELD, class X, class Bias, class Y>
__forceinline__ void layer_norm(const lk_arguments &a, X *x, float *scale, Bias *bias, Y *y,
                                float *statistics) {
  team<SIZE> own;
  if (own.job >= a.row.rows) return;
  int64_t width = a.row.width;
  row_share<W, SIZE, HELD, X> row(own, x, width);
  float sum = 0;
  EACH_TURN(turn, i) {
    vector<W> values = row.at(turn, i);
    EACH_LANE(lane) sum += values[lane];
  }
  float mean = a.row.uncentred ? 0 : own.sum(sum) / (float)width;
  float squares = 0;
  EACH_TURN(turn, i) {
    vector<W> values = row.at(turn, i);
    EACH_LANE(lane) squares += (values[lane] - mean) * (values[lane] - mean);
  }
  float inverse = rsqrtf(own.sum(squares) / (float)width + a.row.epsilon);
  EACH_TURN(turn, i) {
    vector<W> values = row.at(turn, i);
    vector<W> scales = load<W>(scale, i);
    vector<W> biases = load<W>(bias, i);
    EACH_LANE(lane) values[lane] = (values[lane] - mean) * inverse * scales[lane] + biases[lane];
    store(y, own.job * width + i, values);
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
  auto add = [&](int64_t row, vector<W> gradient, vector<W> values, auto) {
    float mean = statistics[2 * row];
    float inverse = statistics[2 * row + 1];
    EACH_LANE(lane) {
      dscale[lane] += gradient[lane] * (values[lane] - mean) * inverse;
      dbias[lane] += gradient[lane];
    }
  };
  own.template walk<UP>(tiles.columns, add, dy, x);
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

template <int W, int SIZE, int HELD, class Dy, class X, class Addend, class Dx>
__forceinline__ void layer_norm_grad(const lk_arguments &a, Dy *dy, X *x, float *statistics,
                                     float *scale, Addend *addend, Dx *dx) {
  team<SIZE> own;
  if (own.job >= a.row.rows) return;
  int64_t width = a.row.width;
  row_share<W, SIZE, HELD, Dy> gradients(own, dy, width);
  row_share<W, SIZE, HELD, X> row(own, x, width);
  row_share<W, SIZE, HELD, Addend> addends(own, addend, width);
  float mean = statistics[2 * own.job];
  float inverse = statistics[2 * own.job + 1];
  float total = 0;
  float along = 0;
  EACH_TURN(turn, i) {
    vector<W> gradient = gradients.at(turn, i);
    vector<W> values = row.at(turn, i);
    vector<W> scales = load<W>(scale, i);
    EACH_LANE(lane) {
      total += gradient[lane] * scales[lane];
      along += gradient[lane] * scales[lane] * (values[lane] - mean);
    }
  }
  float shift = a.row.uncentred ? 0 : own.sum(total) / (float)width;
  float slope = own.sum(along) / (float)width * inverse * inverse;
  EACH_TURN(turn, i) {
    vector<W> gradient = gradients.at(turn, i);
    vector<W> values = row.at(turn, i);
    vector<W> scales = load<W>(scale, i);
    vector<W> results = addends.at(turn, i);
    EACH_LANE(lane)
    results[lane] +=
        (gradient[lane] * scales[lane] - shift - (values[lane] - mean) * slope) * inverse;
    store(dx, own.job * width + i, results);
  }
}
