/* GELU and its gradient at every bf16, since a kernel may fit them piece by piece. */
#include "tests/support/notation.h"

#include <math.h>

enum { BF16_COUNT = 1 << 16 };

static lk_tensor every_bf16(void) {
  uint16_t *bits = test_memory(BF16_COUNT, sizeof *bits);
  for (size_t i = 0; i < BF16_COUNT; i++)
    bits[i] = (uint16_t)i;
  return as_dtype(&(lk_tensor){{LK_BF16, LK_SHAPE(BF16_COUNT)}, bits}, LK_F32);
}

static void check_op(const lk_op_def *op) {
  value_list inputs = parse_tensors("f32[65536] f32[65536]~0.5:1", LK_BF16);
  inputs.items[0].tensor = every_bf16();
  inputs.count = op->input_count;
  lk_graph *g = new_graph();
  lk_value ids[MOST_VALUES];
  add_inputs(g, &inputs, ids);
  lk_output(g, "y", lk_emit(g, op, NULL, inputs.count, ids));
  lk_graph *step = specialized(g, &inputs);
  lk_tensor want = run_reference(step, &inputs).items[0].tensor;
  lk_tensor got = run_compiled(step, &inputs, &(backend_choice){LK_BF16, 3}).items[0].tensor;
  for (size_t i = 0; i < BF16_COUNT; i++) {
    double x = lk_get(&inputs.items[0].tensor, i);
    if (isnan(x)) expect(isnan(lk_get(&got, i)), "%s lost a NaN", op->name);
    if (!(fabs(x) < 1e12)) continue; /* Its cube must be an fp32. */
    /* Rounding takes up to 2^-8, and a slope crosses 0. */
    double allowed = 1.25 * 0x1p-8 * fabs(lk_get(&want, i)) + (op->input_count == 2 ? 1e-4 : 1e-5);
    expect(fabs(lk_get(&got, i) - lk_get(&want, i)) <= allowed, "%s(%g) is %g, not %g", op->name, x,
           lk_get(&got, i), lk_get(&want, i));
  }
}

static void each_result_is_little_more_than_rounded(void **state) {
  static const lk_op_def *const ops[] = {&lk_op_gelu, &lk_op_gelu_grad, &lk_op_gelu_tanh,
                                         &lk_op_gelu_tanh_grad};
  if (!runs_in(LK_BF16)) skip();
  for (size_t i = 0; i < LK_COUNT(ops); i++)
    check_op(ops[i]);
}

int main(void) {
  const struct CMUnitTest tests[] = {TEST(each_result_is_little_more_than_rounded)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
