#include "tests/support/formulas.h"

lk_graph *step_of_formula(formula *build, value_list *inputs) {
  lk_graph *model = new_graph();
  lk_value ids[MOST_VALUES];
  add_inputs(model, inputs, ids);
  lk_output(model, "y", build(model, ids));
  return specialized(model, inputs);
}

value_list reference_of_formula(formula *build, value_list inputs) {
  lk_graph *plain = step_of_formula(build, &inputs);
  add_gradients(plain, &inputs);
  return run_reference(plain, &inputs);
}
