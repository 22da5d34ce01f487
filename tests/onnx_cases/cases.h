/* The tables behind test_onnx_ops.c, a file per family. They are written as in test_onnx.h. */
#ifndef TESTS_ONNX_CASES_CASES_H
#define TESTS_ONNX_CASES_CASES_H

#include "runtime/base.h"

typedef struct onnx_case {
  /* A node without its outputs, after any other statements. A float tensor that is its first
   * operand is fed as an input, so that the lowering cannot look at it. */
  const char *text;
  /* Its outputs, or a part of the message that refuses it. */
  const char *want;
  int opset;     /* 0 means 20. */
  bool is_rough; /* It lies on a kink, a jump or a NaN, where differences show no gradient. */
} onnx_case;

void add_onnx_cases(const onnx_case *rows, size_t count, bool are_refused);

/* Ends a family's file, and adds its two tables to the tests. */
#define ONNX_FAMILY(cases, refusals)                                                               \
  __attribute__((constructor)) static void add_family(void) {                                      \
    add_onnx_cases(cases, LK_COUNT(cases), false);                                                 \
    add_onnx_cases(refusals, LK_COUNT(refusals), true);                                            \
  }

#endif
