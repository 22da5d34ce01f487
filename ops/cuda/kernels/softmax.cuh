/* Softmax, and the cross-entropy that is built on it, with a team per row. */
#pragma once

#include "ops/cuda/kernels/teams.cuh"

/* The vector at `i` of a row that has `count` values, with `filler` in place of its padding. */
template <int W, class X>
__forceinline__ vector<W> load_padded(X *row, int64_t i, int64_t count, float filler) {
  vector<W> values = load<W>(row, i);
  if (i + W > count) EACH_LANE(lane) if (i + lane >= count) values[lane] = filler;
  return values;
}

/* The row's largest value, and the sum of the exponentials around it, in which any NaN shows. It
 * reads the row once: each member rescales its sum as its own largest value grows. */
template <int W, int SIZE, class X>
__forceinline__ void sum_exponentials(const team<SIZE> &own, X *row, int64_t count, float &largest,
                                      float &sum) {
  float own_largest = -FLT_MAX;
  sum = 0;
#pragma unroll 2
  EACH_VECTOR(i, count) {
    vector<W> values = load_padded<W>(row, i, count, -INFINITY);
    float before = own_largest;
    EACH_LANE(lane) own_largest = fmax(own_largest, values[lane]);
    sum *= __expf(before - own_largest);
    EACH_LANE(lane) sum += __expf(values[lane] - own_largest);
  }
  largest = own.largest(own_largest);
  sum = own.sum(sum * __expf(own_largest - largest));
}

template <int W, int SIZE, class X, class Y>
__forceinline__ void row_softmax(const lk_arguments &a, X *x, Y *y) {
  team<SIZE> own;
  if (own.job >= a.row.rows) return;
  int64_t start = own.job * a.row.width;
  float largest, sum;
  sum_exponentials<W>(own, x + start, a.row.width, largest, sum);
  float inverse = 1 / sum;
  EACH_VECTOR(i, a.row.width) {
    vector<W> values = load<W>(x, start + i);
    EACH_LANE(lane) values[lane] = __expf(values[lane] - largest) * inverse;
    store(y, start + i, values);
  }
}

template <int W, int SIZE, class Y, class Dy, class Dx>
__forceinline__ void row_softmax_grad(const lk_arguments &a, Y *y, Dy *dy, Dx *dx) {
  team<SIZE> own;
  if (own.job >= a.row.rows) return;
  int64_t start = own.job * a.row.width;
  float dot = 0;
  EACH_VECTOR(i, a.row.width) {
    vector<W> values = load<W>(y, start + i);
    vector<W> gradient = load<W>(dy, start + i);
    EACH_LANE(lane) dot += values[lane] * gradient[lane];
  }
  dot = own.sum(dot);
  EACH_VECTOR(i, a.row.width) {
    vector<W> values = load<W>(y, start + i);
    vector<W> gradient = load<W>(dy, start + i);
    EACH_LANE(lane) gradient[lane] = values[lane] * (gradient[lane] - dot);
    store(dx, start + i, gradient);
  }
}

template <int W, int SIZE, class X>
__forceinline__ void cross_entropy(const lk_arguments &a, X *logits, int64_t *labels, float *losses,
                                   float *totals) {
  team<SIZE> own;
  if (own.job >= a.row.rows) return;
  int64_t classes = a.row.width - a.row.padding;
  int64_t label = labels[own.job];
  X *row = logits + own.job * a.row.width;
  if (label < 0 || label >= classes) {
    if (own.member != 0) return;
    if (label != a.row.ignored_label) report(a, LK_BAD_LABEL, label, classes);
    losses[own.job] = 0;
    totals[own.job] = 0;
    return;
  }
  float largest, sum;
  sum_exponentials<W>(own, row, classes, largest, sum);
  float target = widen<float>(row[label]);
  if (a.row.smoothing > 0) {
    float plain_sum = 0;
    EACH_VECTOR(i, classes) {
      vector<W> values = load_padded<W>(row, i, classes, 0);
      EACH_LANE(lane) plain_sum += values[lane];
    }
    target += a.row.smoothing * (own.sum(plain_sum) / (float)classes - target);
  }
  if (own.member != 0) return;
  totals[own.job] = largest + log(sum);
  losses[own.job] = (largest - target) + log(sum);
}

template <int W, int SIZE, class X, class Dx>
__forceinline__ void cross_entropy_grad(const lk_arguments &a, X *logits, int64_t *labels,
                                        float *totals, float *weights, Dx *dx) {
  team<SIZE> own;
  if (own.job >= a.row.rows) return;
  int64_t start = own.job * a.row.width;
  int64_t label = labels[own.job];
  float total = totals[own.job];
  float weight = weights[own.job];
  int64_t classes = a.row.width - a.row.padding;
  int64_t counted = label == a.row.ignored_label ? 0 : classes;
  float spread = a.row.smoothing / (float)classes;
  EACH_VECTOR(i, a.row.width) {
    vector<W> values = load<W>(logits, start + i);
    EACH_LANE(lane) values[lane] = __expf(values[lane] - total) - spread;
    if (label >= i && label < i + W)
      EACH_LANE(lane) if (i + lane == label) values[lane] -= 1 - a.row.smoothing;
    EACH_LANE(lane) values[lane] *= weight;
    if (i + W > counted) EACH_LANE(lane) if (i + lane >= counted) values[lane] = 0;
    store(dx, start + i, values);
  }
}

template <int W, int SIZE, class X>
__forceinline__ void is_top_class(const lk_arguments &a, X *logits, int64_t *labels, float *hits) {
  team<SIZE> own;
  if (own.job >= a.row.rows) return;
  int64_t label = labels[own.job];
  int64_t classes = a.row.width - a.row.padding;
  bool is_class = label >= 0 && label < classes;
  X *row = logits + own.job * a.row.width;
  float target = is_class ? widen<float>(row[label]) : 0;
  int rivals = 0;
  EACH_VECTOR(i, classes) {
    vector<W> values = load_padded<W>(row, i, classes, -INFINITY);
    EACH_LANE(lane) rivals |= values[lane] > target || (values[lane] == target && i + lane < label);
  }
  rivals = own.sum(rivals);
  if (own.member == 0) hits[own.job] = is_class && rivals == 0 && !isnan(target);
}
