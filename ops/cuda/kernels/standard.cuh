/* Stands for the C headers that shared code includes. NVRTC has none, but builds in the maths. */
#pragma once

typedef decltype(sizeof 0) size_t;
typedef signed char int8_t;
typedef unsigned char uint8_t;
typedef short int16_t;
typedef unsigned short uint16_t;
typedef int int32_t;
typedef unsigned uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;

#define INT64_MAX 0x7FFFFFFFFFFFFFFFLL
#define INT64_MIN (-INT64_MAX - 1)
#define FLT_MAX 0x1.fffffep127F
#define INFINITY __uint_as_float(0x7F800000U)
