/* The shared formulas on one number at a time: a double for reference kernels, unless the includer
 * defines LK_REAL_TYPE. */
#ifndef LK_OPS_SHARED_SCALAR_FORMULAS_H
#define LK_OPS_SHARED_SCALAR_FORMULAS_H

#include <math.h>

#ifndef LK_REAL_TYPE
#define LK_REAL_TYPE double
#endif

typedef LK_REAL_TYPE lk_real;
#define LK_REAL(x) ((lk_real)(x))
#define LK_PICK(test, yes, no) ((test) ? (yes) : (no))
#define LK_INLINE static inline
#define lk_real_exp exp
#define lk_real_expm1 expm1
#define lk_real_log log
#define lk_real_log1p log1p
#define lk_real_sqrt sqrt
#define lk_real_pow pow
#define lk_real_erf erf
#define lk_real_tanh tanh
#define lk_real_sin sin
#define lk_real_cos cos
#define lk_real_asin asin
#define lk_real_acos acos
#define lk_real_atan atan
#define lk_real_abs fabs
#define lk_real_floor floor
#define lk_real_round rint
#define lk_real_fmod fmod
#define lk_real_copysign copysign

#include "ops/shared/formulas.h"

#endif
