/* Convolutions in bf16 on AMX, by their definition.
 *
 * The cells of all samples lie on one flat grid, with spare cells where the padding is. A band of
 * the grid's rows has its source pixels copied into a plane of the same pitch. So what a tap brings
 * to any 16 cells in a row is one tile, at a fixed offset. Narrow groups are merged, with zeros
 * between them. */
#ifndef LK_OPS_CPU_VECTOR_AMX_CONV_H
#define LK_OPS_CPU_VECTOR_AMX_CONV_H

#include "ops/cpu/vector/amx.h"
#include "ops/cpu/vector/conv_axis.h"
#include "ops/cpu/vector/lookahead.h"

typedef struct lk_conv_channels {
  size_t all, per_group, per_real_group;
} lk_conv_channels;

typedef struct lk_conv_grid {
  lk_conv_axis down, across;
  size_t area; /* Of the filter. */
  size_t groups;
  lk_conv_channels source, target;
  size_t samples, width, height, rows; /* A sample's cells with the spare ones, and all rows. */
  size_t units_per_group;
  size_t row_parts, unit_parts; /* The threads' grid. */
} lk_conv_grid;

/* Up to LK_AMX_SIDE target channels of one group. */
typedef struct lk_conv_unit {
  size_t group, first, width;
} lk_conv_unit;

/* One group's source pixels for a band, as [slab][row % step][row / step][column][channel]. */
typedef struct lk_conv_plane {
  bool has_pairs; /* Each channel is a word: of a pixel, and of the one a band further on. */
  size_t slabs, slab_channels;
  size_t band, lines, last_width; /* Only so many pixels of the last line are read. */
  size_t pixel_bytes, line_bytes, slab_bytes;
} lk_conv_plane;

/* Where a tap meets the plane's first slab, for the band's first cell. */
typedef struct lk_conv_tap {
  size_t place;  /* In one channel's filter of [height, width]. */
  size_t offset; /* In bytes. */
  size_t run;    /* How many taps from this one on have pixels that follow each other. */
} lk_conv_tap;

/* Returns false for a node that AMX does not suit. That never depends on the batch, so that a
 * sample is rounded alike on any rank count. It sets the kernel's part count. */
bool lk_lay_conv_grid(const lk_cpu_request *request, lk_cpu_kernel *cpu, lk_conv_grid *out);

/* For a band of so many rows, of which tiles may read up to `overshoot` cells too many. */
lk_conv_plane lk_conv_plane_for(const lk_conv_grid *grid, size_t slab_channels, size_t band,
                                size_t overshoot, bool has_pairs);

/* Lists the taps of one phase in the order of their pixels, and returns how many it has. */
size_t lk_list_conv_taps(const lk_conv_grid *grid, const lk_conv_plane *plane,
                         const lk_window *window, size_t phase, lk_conv_tap *out);

void lk_fill_conv_plane(const lk_conv_grid *grid, const lk_conv_plane *plane, const char *source,
                        size_t group, size_t first_row, char *to);

/* The bytes of whole pixels that some rows of the grid read, or write. */
lk_lookahead lk_source_of_rows(const lk_conv_grid *grid, const char *source, lk_range rows);
lk_lookahead lk_target_of_rows(const lk_conv_grid *grid, lk_floats target, lk_range rows);

/* How many of the target's pixels belong to the rows before this one. */
static inline size_t lk_pixels_before_row(const lk_conv_grid *grid, size_t row) {
  size_t height = (size_t)grid->down.target;
  size_t line = LK_MIN(row % grid->height * (size_t)grid->down.phases, height);
  return (row / grid->height * height + line) * (size_t)grid->across.target;
}

static inline lk_range lk_rows_of_part(const lk_conv_grid *grid, int part) {
  return lk_share(grid->rows, (size_t)part / grid->unit_parts, grid->row_parts);
}

static inline lk_range lk_units_of_part(const lk_conv_grid *grid, int part) {
  return lk_share(grid->groups * grid->units_per_group, (size_t)part % grid->unit_parts,
                  grid->unit_parts);
}

static inline size_t lk_most_units(const lk_conv_grid *grid) {
  return lk_ceil_div(grid->groups * grid->units_per_group, grid->unit_parts);
}

static inline lk_conv_unit lk_conv_unit_at(const lk_conv_grid *grid, size_t number) {
  size_t group = number / grid->units_per_group;
  size_t first = number % grid->units_per_group * LK_AMX_SIDE;
  return (lk_conv_unit){group, group * grid->target.per_group + first,
                        LK_MIN(grid->target.per_group - first, LK_AMX_SIDE)};
}

#endif
