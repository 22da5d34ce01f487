/* The table behind test_ops.c. Tensors are written as in support/notation.h. */
#ifndef TESTS_OP_CASES_H
#define TESTS_OP_CASES_H

#include "ops/sequences.h"

typedef struct op_case {
  const lk_op_def *op;
  const char *inputs;
  /* The first results, worked out apart from this code; for an op with no output, the inputs that
   * it writes. Without it the op is held against its reference kernel alone. */
  const char *expected;
  /* Inputs that must be refused, then " ! " and a part of the message. */
  const char *refused;
  lk_attrs attrs;
  unsigned constants; /* A bit for each input that the op's gradient treats as a constant. */
  bool is_rare;       /* It may run by its reference kernel. */
  bool exceeds_fp16;
  bool is_cpu_only;  /* No pass emits it for a GPU. */
  bool is_from_pass; /* No builder makes this form, so it is never saved. */
} op_case;

extern const op_case op_cases[];
extern const size_t op_case_count;

#endif
