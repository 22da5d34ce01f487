#include "tests/support/notation.h"

#include <math.h>

static double dot(const lk_tensor *a, const lk_tensor *b) {
  double sum = 0;
  for (size_t i = 0; i < lk_size(a); i++)
    sum += lk_get(a, i) * lk_get(b, i);
  return sum;
}

static lk_tensor output_nearby(const lk_graph *step, value_list inputs, int moved,
                               const lk_tensor *direction, double distance) {
  lk_tensor *input = &inputs.items[moved].tensor;
  *input = as_dtype(input, LK_F64);
  for (size_t i = 0; i < lk_size(input); i++)
    lk_set(input, i, lk_get(input, i) + distance * lk_get(direction, i));
  return run_reference(step, &inputs).items[0].tensor;
}

void expect_slopes(const lk_graph *step, const value_list *inputs, unsigned constants) {
  const double distance = 1e-7;
  value_list gradients = run_reference(step, inputs);
  const lk_tensor *seed = find_value(inputs, "seed");
  lk_graph forward = *step;
  forward.result_count = 1;
  for (int i = 0; i < inputs->count; i++) {
    const lk_tensor *input = &inputs->items[i].tensor;
    if (input->type.dtype != LK_F64 || input == seed || lk_mask_has(constants, i)) continue;
    const lk_tensor *gradient = find_value(&gradients, inputs->items[i].name);
    lk_tensor direction = random_tensor(input->type, -1, 1, 77);
    lk_tensor change = output_nearby(&forward, *inputs, i, &direction, distance);
    lk_tensor before = output_nearby(&forward, *inputs, i, &direction, -distance);
    for (size_t k = 0; k < lk_size(&change); k++)
      lk_set(&change, k, lk_get(&change, k) - lk_get(&before, k));
    double slope = dot(&change, seed) / (2 * distance);
    expect_near(gradient ? dot(gradient, &direction) : 0, slope, 1e-5 * fmax(fabs(slope), 1));
  }
}
