/* Pooling on channels-last images, with a thread per vector of channels in a pixel. */
#pragma once

#include "ops/cuda/kernels/vectors.cuh"

/* This thread's place in images of `height` by `width`. */
template <int W> struct pixel {
  int64_t at, image, row, column, channel;

  __forceinline__ pixel(const lk_pool_arguments &pool, int64_t height, int64_t width) {
    at = thread_number() * W;
    channel = at % pool.channels;
    column = at / pool.channels % width;
    row = at / pool.channels / width % height;
    image = at / pool.channels / width / height;
  }
};

/* `winners` gets the number of the cell, within its image, that holds each maximum. */
template <int W, bool IS_MAX, class X, class Y, class Winners>
__forceinline__ void pool(const lk_arguments &a, X *x, Y *y, Winners *winners) {
  const lk_pool_arguments &pool = a.pool;
  pixel<W> own(pool, pool.out_height, pool.out_width);
  if (own.image >= pool.images) return;
  lk_pool_span rows = lk_pool_span_at(pool.rows, own.row);
  lk_pool_span columns = lk_pool_span_at(pool.columns, own.column);
  int64_t first_cell = own.image * pool.rows.dim * pool.columns.dim;
  vector<W> results;
  vector<W, int> cells;
  EACH_LANE(lane) {
    results[lane] = IS_MAX ? -INFINITY : 0;
    cells[lane] = (int)(rows.begin * pool.columns.dim + columns.begin);
  }
  for (int64_t row = rows.begin; row < rows.end; row++) {
    for (int64_t column = columns.begin; column < columns.end; column++) {
      int64_t cell = row * pool.columns.dim + column;
      vector<W> values = load<W>(x, (first_cell + cell) * pool.channels + own.channel);
      EACH_LANE(lane) {
        if (!IS_MAX) {
          results[lane] += values[lane];
        } else if (values[lane] > results[lane] || isnan(values[lane])) {
          results[lane] = values[lane];
          cells[lane] = (int)cell;
        }
      }
    }
  }
  if (!IS_MAX)
    EACH_LANE(lane) results[lane] /= (float)lk_pool_divisor(pool.count_padding, rows, columns);
  store(y, own.at, results);
  store(winners, own.at, cells);
}

/* The windows, of `count` along an axis, that cover `position`. */
__forceinline__ lk_pool_span windows_over(lk_pool_axis axis, int64_t position, int64_t count) {
  if (axis.is_adaptive) return lk_pool_span_at({axis.size, axis.dim, 0, 0, 0, true}, position);
  int64_t padded = position + axis.pad_before;
  int64_t end = padded / axis.stride + 1;
  return {padded < axis.size ? 0 : (padded - axis.size) / axis.stride + 1,
          end < count ? end : count, 0};
}

/* Each cell gathers from the windows over it, so that no sum depends on timing. An average has no
 * winners. */
template <int W, class Winners, class Dy, class Dx>
__forceinline__ void pool_grad(const lk_arguments &a, Winners *winners, Dy *dy, Dx *dx) {
  const lk_pool_arguments &pool = a.pool;
  pixel<W> own(pool, pool.rows.dim, pool.columns.dim);
  if (own.image >= pool.images) return;
  lk_pool_span rows = windows_over(pool.rows, own.row, pool.out_height);
  lk_pool_span columns = windows_over(pool.columns, own.column, pool.out_width);
  int cell = (int)(own.row * pool.columns.dim + own.column);
  vector<W> sums = {};
  for (int64_t row = rows.begin; row < rows.end; row++) {
    for (int64_t column = columns.begin; column < columns.end; column++) {
      int64_t at = ((own.image * pool.out_height + row) * pool.out_width + column) * pool.channels +
                   own.channel;
      vector<W> gradient = load<W>(dy, at);
      if constexpr (is_present<Winners>) {
        vector<W, int> cells = load<W, int>(winners, at);
        EACH_LANE(lane) sums[lane] += cells[lane] == cell ? gradient[lane] : 0;
      } else {
        float share =
            1 / (float)lk_pool_divisor(pool.count_padding, lk_pool_span_at(pool.rows, row),
                                       lk_pool_span_at(pool.columns, column));
        EACH_LANE(lane) sums[lane] += gradient[lane] * share;
      }
    }
  }
  store(dx, own.at, sums);
}
