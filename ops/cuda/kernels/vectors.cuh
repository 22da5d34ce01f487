/* What every kernel uses: element types, and vectors of W elements that move 16 bytes at a time.
 *
 * A kernel here is a function template that takes the arguments and a typed pointer per operand.
 * The host writes the __global__ function that instantiates it: see launch.c. */
#pragma once

#include "ops/cuda/kernels/arguments.h"
#include "ops/cuda/kernels/ptx.cuh"
#include "runtime/truncate.h"

struct bf16 {
  uint16_t bits;
};
struct f16 {
  uint16_t bits;
};
struct boolean {
  uint8_t bits;
};
/* An optional operand that is left out. It loads as zeros, and is never stored. */
struct absent {};

template <class T> constexpr bool is_present = true;
template <> constexpr bool is_present<absent> = false;
template <class T> constexpr bool is_real = T(0.5) != T(0);

template <class N, class T> __forceinline__ N widen(T value) {
  return (N)value;
}
template <class N> __forceinline__ N widen(bf16 value) {
  return (N)__uint_as_float((uint32_t)value.bits << 16);
}
template <class N> __forceinline__ N widen(f16 value) {
  return (N)lk_from_f16(value.bits);
}
template <class N> __forceinline__ N widen(boolean value) {
  return (N)(value.bits != 0);
}

template <class T, class N> __forceinline__ void narrow(T &to, N value) {
  if constexpr (is_real<N> && !is_real<T>) {
    to = (T)lk_truncate(value);
  } else {
    to = (T)value;
  }
}
template <class N> __forceinline__ void narrow(uint64_t &to, N value) {
  to = is_real<N> ? lk_truncate_unsigned(value) : (uint64_t)value;
}
template <class N> __forceinline__ void narrow(bf16 &to, N value) {
  to.bits = lk_to_bf16((float)value);
}
template <class N> __forceinline__ void narrow(f16 &to, N value) {
  to.bits = lk_to_f16((float)value);
}
template <class N> __forceinline__ void narrow(boolean &to, N value) {
  to.bits = value != 0;
}

/* W elements as they lie in memory. */
template <int W, class T> struct alignas(W * sizeof(T) < 16 ? W * sizeof(T) : 16) stored {
  T elements[W];
};

/* Whole words stay packed in their registers until they are used. */
template <> struct alignas(16) stored<8, bf16> {
  uint32_t pairs[4];
};

template <int W, class N = float> struct vector {
  N lanes[W];

  __forceinline__ N &operator[](int lane) {
    return lanes[lane];
  }
};

#define EACH_LANE(lane) _Pragma("unroll") for (int lane = 0; lane < W; lane++)

/* A load in two halves, so that many can be under way in few registers. */
template <int W, class T> __forceinline__ stored<W, T> fetch(T *from, int64_t index) {
  if constexpr (is_present<T>) return *(const stored<W, T> *)(from + index);
  return {};
}

template <class N = float, int W, class T>
__forceinline__ vector<W, N> widen_all(stored<W, T> raw) {
  vector<W, N> values = {};
  if constexpr (is_present<T>) EACH_LANE(lane) values[lane] = widen<N>(raw.elements[lane]);
  return values;
}

template <class N = float> __forceinline__ vector<8, N> widen_all(stored<8, bf16> raw) {
  vector<8, N> values;
#pragma unroll
  for (int pair = 0; pair < 4; pair++) {
    values[2 * pair] = (N)__uint_as_float(raw.pairs[pair] << 16);
    values[2 * pair + 1] = (N)__uint_as_float(raw.pairs[pair] & 0xFFFF0000U);
  }
  return values;
}

template <int W, class N = float, class T>
__forceinline__ vector<W, N> load(T *from, int64_t index) {
  return widen_all<N>(fetch<W>(from, index));
}

template <int W, class N, class T>
__forceinline__ void narrow_all(stored<W, T> &to, vector<W, N> values) {
  EACH_LANE(lane) narrow(to.elements[lane], values[lane]);
}

template <class N> __forceinline__ void narrow_all(stored<8, bf16> &to, vector<8, N> values) {
#pragma unroll
  for (int pair = 0; pair < 4; pair++)
    to.pairs[pair] = lk_to_bf16_pair((float)values[2 * pair], (float)values[2 * pair + 1]);
}

template <int W, class N, class T>
__forceinline__ void store(T *to, int64_t index, vector<W, N> values) {
  if constexpr (is_present<T>) {
    stored<W, T> raw;
    narrow_all(raw, values);
    if constexpr (sizeof raw % 16 == 0) {
#pragma unroll
      for (int byte = 0; byte < sizeof raw; byte += 16)
        lk_store_16_bytes((char *)(to + index) + byte, (const unsigned *)((char *)&raw + byte));
    } else {
      *(stored<W, T> *)(to + index) = raw;
    }
  }
}

__forceinline__ int64_t thread_number() {
  return (int64_t)blockIdx.x * LK_BLOCK + threadIdx.x;
}

/* Where index `index` of the axes lies in each of the first COUNT tensors, if axis 0 goes W at a
 * time. */
template <int COUNT, int W = 1>
__forceinline__ vector<COUNT, int64_t> locate(const lk_axes &axes, uint64_t index) {
  vector<COUNT, int64_t> places = {};
#pragma unroll 1
  for (int axis = 0; axis < axes.rank; axis++) {
    uint64_t rest = axis + 1 < axes.rank ? index / (uint64_t)axes.dims[axis] : 0;
    int64_t position = (int64_t)(index - rest * (uint64_t)axes.dims[axis]) * (axis ? 1 : W);
#pragma unroll
    for (int k = 0; k < COUNT; k++)
      places[k] += position * axes.strides[k][axis];
    index = rest;
  }
  return places;
}

__forceinline__ void report(const lk_arguments &a, lk_fault_kind kind, int64_t value,
                            int64_t limit) {
  a.fault->value = value;
  a.fault->limit = limit;
  a.fault->kind = kind;
}
