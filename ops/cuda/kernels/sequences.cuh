/* The kernels for ragged tensors. Offsets that break a rule are reported and replaced by zeros, so
 * the kernels after them stay within their rows. */
#pragma once

#include "ops/cuda/kernels/teams.cuh"

/* One block. */
template <int W, class Other>
__forceinline__ void check_offsets(const lk_arguments &a, int64_t *offsets, Other *other,
                                   int64_t *copy) {
  lk_offset_rule rule = a.offsets.rule;
  if constexpr (is_present<Other>) rule.least_end = rule.most_end = other[a.offsets.other_count];
  int64_t end = offsets[rule.count];
  int faults = offsets[0] != 0 || end < rule.least_end || end > rule.most_end;
  if (faults) report(a, LK_BAD_OFFSETS, end, rule.most_end);
  for (int64_t i = threadIdx.x; i < rule.count; i += LK_BLOCK) {
    int64_t length = (int64_t)((uint64_t)offsets[i + 1] - (uint64_t)offsets[i]);
    if (offsets[i + 1] >= offsets[i] && length >= 0 && length <= rule.longest) continue;
    report(a, LK_BAD_LENGTH, length, rule.longest);
    faults = 1;
  }
  faults = team<LK_BLOCK>().combined(faults, adding());
  for (int64_t i = threadIdx.x; i <= rule.count; i += LK_BLOCK)
    copy[i] = faults ? 0 : offsets[i];
}

/* One block, whose threads take a run of the lengths each. */
template <int W>
__forceinline__ void add_up_lengths(const lk_arguments &a, int64_t *lengths, int64_t *offsets) {
  __shared__ int64_t totals[LK_BLOCK];
  const lk_offset_rule &rule = a.offsets.rule;
  auto length_of = [&](int64_t i) -> int64_t {
    if (lengths[i] >= 0 && lengths[i] <= rule.longest) return lengths[i];
    report(a, LK_BAD_LENGTH, lengths[i], rule.longest);
    return 0;
  };
  int64_t begin = rule.count * threadIdx.x / LK_BLOCK;
  int64_t end = rule.count * (threadIdx.x + 1) / LK_BLOCK;
  int64_t total = 0;
  for (int64_t i = begin; i < end; i++)
    total += length_of(i);
  totals[threadIdx.x] = total;
  __syncthreads();
  total = 0;
  for (unsigned earlier = 0; earlier < threadIdx.x; earlier++)
    total += totals[earlier];
  if (threadIdx.x == 0) offsets[0] = 0;
  for (int64_t i = begin; i < end; i++) {
    total += length_of(i);
    offsets[i + 1] = total;
  }
}

/* These two have a thread per vector of the output. */

template <int W, class T, class Filler>
__forceinline__ void move_rows(const lk_arguments &a, T *x, int64_t *offsets, Filler *filler,
                               T *out) {
  const lk_sequences &job = a.sequences;
  int64_t at = thread_number() * W;
  if (at >= job.rows * job.width) return;
  int64_t source = lk_source_row(job, offsets, at / job.width);
  stored<W, T> elements = {};
  if (source != LK_NO_ROW) {
    elements = *(stored<W, T> *)(x + source * job.width + at % job.width);
  } else if constexpr (is_present<Filler>) {
    elements = *(stored<W, T> *)(filler + at % job.width);
  }
  *(stored<W, T> *)(out + at) = elements;
}

template <int W, class Combine, class In, class Out>
__forceinline__ void pool_rows(const lk_arguments &a, In *x, int64_t *offsets, Out *out) {
  const lk_sequences &job = a.sequences;
  int64_t at = thread_number() * W;
  if (at >= job.rows * job.width) return;
  const int64_t *span = offsets + at / job.width;
  int64_t first = lk_first_chosen(job.choice, span[0], span[1]);
  int64_t end = lk_end_of_chosen(job.choice, span[0], span[1]);
  vector<W> totals = {};
  if (first < end) totals = load<W>(x, first * job.width + at % job.width);
#pragma unroll 4
  for (int64_t row = first + 1; row < end; row++) {
    vector<W> values = load<W>(x, row * job.width + at % job.width);
    EACH_LANE(lane) totals[lane] = Combine()(totals[lane], values[lane]);
  }
  store(out, at, totals);
}
