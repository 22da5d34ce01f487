/* Bad input that only a kernel can see. The kernel notes it here, in pinned host memory, and goes
 * on with a harmless value. This file is both C and CUDA C. */
#ifndef LK_RUNTIME_CUDA_FAULT_H
#define LK_RUNTIME_CUDA_FAULT_H

#include <stdint.h>

typedef enum lk_fault_kind {
  LK_NO_FAULT,
  LK_BAD_INDEX,
  LK_BAD_LABEL,
  LK_BAD_LENGTH,
  LK_BAD_OFFSETS,
  LK_ZERO_DIVISOR
} lk_fault_kind;

typedef struct lk_fault {
  lk_fault_kind kind;
  int64_t value, limit;
} lk_fault;

#endif
