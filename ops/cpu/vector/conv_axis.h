/* One axis of a convolution or of its input's gradient, as a sum over a padded source image. */
#ifndef LK_OPS_CPU_VECTOR_CONV_AXIS_H
#define LK_OPS_CPU_VECTOR_CONV_AXIS_H

#include "ops/cpu/cpu.h"

/* narrow_conv.c takes none that is longer. */
enum { LK_LONGEST_NARROW_STRIDE = 4 };

/* The results form cells: an output pixel, or for the input's gradient the `phases` input pixels of
 * one stride, each of which meets other taps. */
typedef struct lk_conv_axis {
  int64_t source, target; /* The sizes of the image that is read, and of the other. */
  int64_t cells, phases, step;
  int64_t origin, reach;       /* Cell 0 reads the source from `origin` on, for `reach` pixels. */
  int64_t first_tap, tap_step; /* Where the taps meet the source, times `phases`. */
} lk_conv_axis;

static inline int64_t lk_floor_quotient(int64_t a, int64_t b) {
  return a / b - (a % b < 0);
}

static inline lk_conv_axis lk_conv_axis_of(const lk_window *window, int number, int64_t source,
                                           int64_t target, bool is_transposed) {
  int64_t stride = window->stride[number];
  int64_t pad = window->pad_before[number];
  int64_t dilation = window->dilation[number];
  int64_t span = (window->size[number] - 1) * dilation;
  if (!is_transposed)
    return (lk_conv_axis){source, target, target, 1, stride, -pad, span + 1, -pad, dilation};
  int64_t origin = -lk_floor_quotient(span - pad, stride);
  int64_t last = lk_floor_quotient(pad + stride - 1, stride);
  int64_t cells = (target + stride - 1) / stride;
  return (lk_conv_axis){source, target,   cells, stride, 1, origin, last - origin + 1,
                        pad,    -dilation};
}

/* How far from a cell's corner `phase` meets the filter's element `index`, or -1 if it does not. */
static inline int64_t lk_tap_distance(const lk_conv_axis *axis, int64_t phase, int64_t index) {
  int64_t shifted = phase + axis->first_tap + index * axis->tap_step;
  return shifted % axis->phases ? -1 : shifted / axis->phases - axis->origin;
}

static inline int64_t lk_cells_in_phase(const lk_conv_axis *axis, int64_t phase) {
  return (axis->target - phase + axis->phases - 1) / axis->phases;
}

#endif
