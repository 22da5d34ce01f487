// What NVRTC gives a kernel without being asked, for a host compiler. Comes before the program.
#include "hooks.h"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDA_ARCH__ 900
#define __global__ __attribute__((visibility("default")))
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __grid_constant__
// Blocks run one at a time. entry.cuh overwrites these variables between them.
#define __shared__ static

typedef unsigned long size_t;

__attribute__((section(".data"))) static const sim_hooks *simulator_hooks;
#define threadIdx (simulator_hooks->thread)
#define blockIdx (simulator_hooks->block)
#define blockDim (simulator_hooks->block_size)
#define gridDim (simulator_hooks->grid_size)

inline void __syncthreads() {
  simulator_hooks->barrier();
}

#define SIMULATOR_SHUFFLE(type, word)                                                              \
  inline type __shfl_xor_sync(unsigned mask, type value, int flip) {                               \
    word bits = (word)simulator_hooks->shuffle(mask, __builtin_bit_cast(word, value), flip);       \
    return __builtin_bit_cast(type, bits);                                                         \
  }
SIMULATOR_SHUFFLE(float, unsigned)
SIMULATOR_SHUFFLE(int, unsigned)
SIMULATOR_SHUFFLE(unsigned, unsigned)
SIMULATOR_SHUFFLE(double, unsigned long)
SIMULATOR_SHUFFLE(long, unsigned long)
SIMULATOR_SHUFFLE(long long, unsigned long)

inline unsigned __float_as_uint(float value) {
  return __builtin_bit_cast(unsigned, value);
}

inline float __uint_as_float(unsigned bits) {
  return __builtin_bit_cast(float, bits);
}

#define SIMULATOR_UNARY(name)                                                                      \
  extern "C" double name(double) noexcept;                                                         \
  extern "C" float name##f(float) noexcept;                                                        \
  inline float name(float x) {                                                                     \
    return name##f(x);                                                                             \
  }
SIMULATOR_UNARY(exp)
SIMULATOR_UNARY(log)
SIMULATOR_UNARY(expm1)
SIMULATOR_UNARY(log1p)
SIMULATOR_UNARY(sqrt)
SIMULATOR_UNARY(erf)
SIMULATOR_UNARY(tanh)
SIMULATOR_UNARY(fabs)
SIMULATOR_UNARY(sin)
SIMULATOR_UNARY(cos)
SIMULATOR_UNARY(asin)
SIMULATOR_UNARY(acos)
SIMULATOR_UNARY(atan)
SIMULATOR_UNARY(floor)
SIMULATOR_UNARY(rint)

#define SIMULATOR_BINARY(name)                                                                     \
  extern "C" double name(double, double) noexcept;                                                 \
  extern "C" float name##f(float, float) noexcept;                                                 \
  inline float name(float x, float y) {                                                            \
    return name##f(x, y);                                                                          \
  }
SIMULATOR_BINARY(pow)
SIMULATOR_BINARY(fmod)
SIMULATOR_BINARY(copysign)
SIMULATOR_BINARY(fmax)

template <typename T> bool isnan(T x) {
  return __builtin_isnan(x);
}

template <typename T> bool isfinite(T x) {
  return __builtin_isfinite(x);
}

inline float __expf(float x) {
  return expf(x);
}

inline float __fdividef(float x, float y) {
  return x / y;
}

extern "C" float fmaf(float, float, float) noexcept;

inline float rsqrtf(float x) {
  return 1 / sqrtf(x);
}

// In place of the header of inline PTX, which the program gets empty.
inline float lk_from_f16(unsigned short bits) {
  return simulator_hooks->from_f16(bits);
}

inline unsigned short lk_to_f16(float value) {
  return simulator_hooks->to_f16(value);
}

inline unsigned short lk_to_bf16(float value) {
  return simulator_hooks->to_bf16(value);
}

inline unsigned lk_to_bf16_pair(float low, float high) {
  return lk_to_bf16(low) | (unsigned)lk_to_bf16(high) << 16;
}

inline void lk_store_16_bytes(void *to, const unsigned *words) {
  struct alignas(16) piece {
    unsigned words[4];
  };
  *(piece *)to = *(const piece *)words;
}
