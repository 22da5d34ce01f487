/* Tensors as text: "f32[2,3] i64[2]=0,1 - f32[3]~0.5:2".
 *
 * After the shape, "=" gives the values and "~" a range for random ones, by default -2 to 2. A
 * lone "-" is an input that is left out. The text ends at its end or at a "!". */
#ifndef TESTS_SUPPORT_NOTATION_H
#define TESTS_SUPPORT_NOTATION_H

#include "tests/support/evaluate.h"

/* Random floats are those that `exact_in` holds exactly. */
value_list parse_tensors(const char *text, lk_dtype exact_in);
lk_tensor parse_tensor(const char *text);

#endif
