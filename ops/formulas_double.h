/* The shared formulas in double, for reference kernels. */
#ifndef LK_OPS_FORMULAS_DOUBLE_H
#define LK_OPS_FORMULAS_DOUBLE_H

#include <math.h>

typedef double lk_real;
#define LK_REAL(x) ((double)(x))
#define LK_PICK(test, yes, no) ((test) ? (yes) : (no))
#define LK_INLINE static inline
#define lk_real_exp exp
#define lk_real_log log
#define lk_real_log1p log1p
#define lk_real_sqrt sqrt
#define lk_real_pow pow
#define lk_real_erf erf
#define lk_real_tanh tanh

#include "ops/formulas.h"

#endif
