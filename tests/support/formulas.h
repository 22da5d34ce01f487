/* Small models, each a function of its inputs. */
#ifndef TESTS_SUPPORT_FORMULAS_H
#define TESTS_SUPPORT_FORMULAS_H

#include "tests/support/notation.h"

typedef lk_value formula(lk_graph *g, const lk_value *x);

/* The model, as specialized() gives it. */
lk_graph *step_of_formula(formula *build, value_list *inputs);

/* Its result and gradients by the reference kernels, with no pass before. */
value_list reference_of_formula(formula *build, value_list inputs);

#endif
