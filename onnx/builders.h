/* Small formulas over our ops, which several lowerings share. They need known shapes. */
#ifndef LK_ONNX_BUILDERS_H
#define LK_ONNX_BUILDERS_H

#include "ops/ops.h"

lk_value lk_not(lk_graph *g, lk_value x);
lk_value lk_and(lk_graph *g, lk_value a, lk_value b);
lk_value lk_or(lk_graph *g, lk_value a, lk_value b);
lk_value lk_is_nan(lk_graph *g, lk_value x);
lk_value lk_is_negative(lk_graph *g, lk_value x);

/* x + offset. */
lk_value lk_shift(lk_graph *g, lk_value x, double offset);

/* Either bound may be LK_NO_VALUE. NaN passes, and so does the gradient at a bound. */
lk_value lk_clip(lk_graph *g, lk_value x, lk_value low, lk_value high);
lk_value lk_clip_to(lk_graph *g, lk_value x, double low, double high);

/* Half floats as float32, so that a formula of several steps rounds once. */
lk_value lk_widened(lk_graph *g, lk_value x);

/* Maps a type onto itself so that its order turns round. It is exact, and its own inverse. */
lk_value lk_mirrored(lk_graph *g, lk_value x);

/* The lowest and highest value of a type; infinite for floats. */
double lk_lowest(lk_dtype dtype);
double lk_highest(lk_dtype dtype);

/* Adds a dim of 1, which becomes axis `axis`; and removes one. */
lk_value lk_add_axis(lk_graph *g, lk_value x, int axis);
lk_value lk_drop_axis(lk_graph *g, lk_value x, int axis);

/* Entry `index` of an axis, without that axis. It is absent if x is. */
lk_value lk_entry_of(lk_graph *g, lk_value x, int axis, int64_t index);

/* Joins tensors along a new axis. */
lk_value lk_stack(lk_graph *g, int count, const lk_value *parts, int axis);

/* Merges the axes from `begin` up to `end` into one. */
lk_value lk_merge_axes(lk_graph *g, lk_value x, int begin, int end);

#endif
