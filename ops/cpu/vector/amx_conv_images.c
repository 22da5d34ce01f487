/* Convolution and its input gradient on AMX. A tile's rows are cells, and its words are channels:
 * of one tap, or of taps side by side if there are few. Each part packs its own filters. */
#include "ops/cpu/vector/amx_conv.h"
#include "ops/cpu/vector/tally.h"
#include "ops/cpu/vector/transpose.h"

#include <stdlib.h>

#ifdef __AMX_BF16__

enum { SOURCE, FILTER };

/* A unit of one vector takes four tiles of cells at once. */
enum { COLUMN_CELLS = 4 * LK_TILE_SIDE };
enum {
  FIRST_LEVEL_FILTER_BYTES = 24 << 10,
  LEAST_BAND_BYTES = 256 << 10,
  MOST_BAND_BYTES = 2 << 20
};

/* Where a phase starts in the lists, which have one more at the end. */
typedef struct phase {
  size_t tap, step;
} phase;

/* Of a tap's packed words for the first slab, and from one slab to the next; in vectors. */
typedef struct packed_tap {
  size_t start, slab_pitch;
} packed_tap;

typedef struct image_conv {
  lk_cpu_kernel cpu;
  lk_conv_grid grid;
  lk_conv_plane plane;
  bool is_transposed;
  bool keeps_filters; /* For the later bands. */
  int bias, addend, out;
  size_t words; /* That one step sums over. */
  size_t phase_count;
  phase *phases;
  lk_conv_tap *taps;
  packed_tap *packed;  /* By a tap's place. */
  size_t *steps;       /* Their offsets in a slab. */
  size_t vector_pitch; /* A vector of target channels has its words as [phase][slab][tap]. */
} image_conv;

static const image_conv *conv_of(const lk_cpu_call *call) {
  return (const image_conv *)call->kernel;
}

static size_t unit_vectors(const image_conv *kernel) {
  return (kernel->grid.target.per_group > LK_LANES ? 2 : 1) * kernel->vector_pitch;
}

/* ---- The filter ---- */

/* Where each lane of target channels has its taps for the source channels of its real group. */
typedef struct lane_filters {
  const char *starts[LK_LANES];
  size_t first_channels[LK_LANES]; /* In the merged group. */
  size_t channels, pitch;
} lane_filters;

static lane_filters filters_of(const lk_cpu_call *call, size_t first, size_t lanes) {
  const image_conv *kernel = conv_of(call);
  const lk_conv_grid *grid = &kernel->grid;
  size_t sources = grid->source.per_real_group;
  size_t targets = grid->target.per_real_group;
  size_t bytes = 2 * grid->area;
  lane_filters own = {.channels = sources,
                      .pitch = kernel->is_transposed ? targets * bytes : bytes};
  for (size_t lane = 0; lane < LK_LANES; lane++) {
    size_t channel = first + LK_MIN(lane, lanes - 1); /* Spare lanes are not stored. */
    size_t group = channel / targets;
    size_t pair =
        kernel->is_transposed ? group * sources * targets + channel % targets : channel * sources;
    own.starts[lane] = (const char *)call->operands[FILTER] + pair * bytes;
    own.first_channels[lane] = group * sources % grid->source.per_group;
  }
  return own;
}

LK_INLINE const char *taps_at(const lane_filters *filters, size_t lane, size_t channel, size_t tap,
                              bool is_dense) {
  size_t own = is_dense ? channel : channel - filters->first_channels[lane];
  if (!is_dense && own >= filters->channels) return NULL;
  return filters->starts[lane] + own * filters->pitch + 2 * tap;
}

LK_INLINE void pack_word(const image_conv *kernel, const lane_filters *filters, size_t slab,
                         size_t word, bool is_dense, lk_real *to) {
  size_t channel = slab * kernel->plane.slab_channels + 2 * word;
  for (size_t first = 0; first < kernel->grid.area; first += LK_LANES) {
    size_t count = LK_MIN(kernel->grid.area - first, LK_LANES);
    lk_real taps[LK_LANES];
    LK_UNROLLED
    for (size_t lane = 0; lane < LK_LANES; lane++)
      taps[lane] = lk_load_pairs(taps_at(filters, lane, channel, first, is_dense),
                                 taps_at(filters, lane, channel + 1, first, is_dense), count);
    lk_transpose_square(taps);
    const packed_tap *packed = kernel->packed + first;
    LK_UNROLLED
    for (size_t tap = 0; tap < LK_LANES; tap++)
      if (tap < count) to[packed[tap].start + slab * packed[tap].slab_pitch + word] = taps[tap];
  }
}

static void pack_filters(const lk_cpu_call *call, lk_conv_unit unit, lk_real *to) {
  const image_conv *kernel = conv_of(call);
  const lk_conv_plane *plane = &kernel->plane;
  bool is_dense = plane->slabs * plane->slab_channels == kernel->grid.source.per_real_group;
  for (size_t done = 0; done < unit.width; done += LK_LANES, to += kernel->vector_pitch) {
    lane_filters filters = filters_of(call, unit.first + done, LK_MIN(unit.width - done, LK_LANES));
    for (size_t slab = 0; slab < plane->slabs; slab++) {
      for (size_t word = 0; word < plane->slab_channels / 2; word++) {
        if (is_dense) pack_word(kernel, &filters, slab, word, true, to);
        if (!is_dense) pack_word(kernel, &filters, slab, word, false, to);
      }
    }
  }
}

static lk_lookahead filters_ahead(const lk_cpu_call *call, lk_conv_unit unit) {
  const image_conv *kernel = conv_of(call);
  if (kernel->grid.target.per_group > kernel->grid.target.per_real_group) return (lk_lookahead){0};
  lane_filters own = filters_of(call, unit.first, 1);
  size_t bytes = 2 * kernel->grid.area * unit.width;
  if (!kernel->is_transposed) return (lk_lookahead){own.starts[0], 0, bytes * own.channels, 1, 0};
  return (lk_lookahead){own.starts[0], 0, bytes, own.channels, (int64_t)own.pitch};
}

/* ---- Storing sums, cell after cell ---- */

typedef struct writer {
  const lk_conv_grid *grid;
  lk_floats out, addend; /* At the unit's channels of the phase's first pixel. */
  lk_real bias[2];
  size_t width;               /* Of the unit. */
  size_t rows, columns;       /* Of a sample's cells that have a pixel in this phase. */
  size_t sample, row, column; /* The next cell. */
} writer;

static writer writer_for(const lk_cpu_call *call, lk_conv_unit unit, size_t row, size_t number) {
  const image_conv *kernel = conv_of(call);
  const lk_conv_grid *grid = &kernel->grid;
  int64_t down = (int64_t)number / grid->across.phases;
  int64_t right = (int64_t)number % grid->across.phases;
  writer own = {.grid = grid,
                .width = unit.width,
                .rows = (size_t)lk_cells_in_phase(&grid->down, down),
                .columns = (size_t)lk_cells_in_phase(&grid->across, right),
                .sample = row / grid->height,
                .row = row % grid->height};
  if (own.rows == 0 || own.columns == 0) return own;
  int64_t start =
      (down * grid->across.target + right) * (int64_t)grid->target.all + (int64_t)unit.first;
  own.out = lk_skip(lk_operand(call, kernel->out), start);
  if (kernel->addend) own.addend = lk_skip(lk_operand(call, kernel->addend), start);
  for (size_t done = 0; kernel->bias && done < unit.width; done += LK_LANES)
    own.bias[done / LK_LANES] = lk_load(lk_fp32(call->operands[kernel->bias]), unit.first + done,
                                        LK_MIN(unit.width - done, LK_LANES));
  return own;
}

/* `count` cells of one row, whose sums have `vectors` each. */
LK_INLINE void write_run(const writer *own, const lk_real *sums, size_t count, size_t vectors,
                         size_t width, bool is_bf16) {
  const lk_conv_grid *grid = own->grid;
  const size_t pitch = (size_t)grid->across.phases * grid->target.all;
  const lk_floats out = {own->out.data, is_bf16};
  const lk_floats addend = {own->addend.data, is_bf16};
  const lk_real bias[2] = {own->bias[0], own->bias[1]};
  size_t line = own->sample * (size_t)grid->down.target + own->row * (size_t)grid->down.phases;
  size_t place = line * (size_t)grid->across.target * grid->target.all + own->column * pitch;
  for (size_t cell = 0; cell < count; cell++, place += pitch, sums += vectors) {
    lk_real values[2];
    LK_UNROLLED
    for (size_t i = 0; i < vectors; i++) {
      size_t lanes = i + 1 < vectors ? LK_LANES : LK_MIN(width - i * LK_LANES, LK_LANES);
      values[i] = sums[i] + bias[i];
      if (addend.data) values[i] += lk_load(addend, place + i * LK_LANES, lanes);
      if (width < LK_AMX_SIDE || !is_bf16) lk_store(out, place + i * LK_LANES, lanes, values[i]);
    }
    if (vectors == 2 && width == LK_AMX_SIDE && is_bf16)
      _mm512_storeu_si512(out.data + 2 * place, (__m512i)_mm512_cvtne2ps_pbh(values[1], values[0]));
  }
}

static void write_cells(writer *own, const lk_real *sums, size_t count) {
  const size_t vectors = lk_ceil_div(own->width, LK_LANES);
  while (count) {
    size_t passed = LK_MIN(count, own->grid->width - own->column);
    if (own->row < own->rows && own->column < own->columns) {
      size_t run = LK_MIN(passed, own->columns - own->column);
      if (own->out.is_bf16 && own->width == LK_AMX_SIDE) {
        write_run(own, sums, run, 2, LK_AMX_SIDE, true);
      } else if (own->out.is_bf16 && own->width == LK_LANES) {
        write_run(own, sums, run, 1, LK_LANES, true);
      } else if (vectors == 2) {
        write_run(own, sums, run, 2, own->width, own->out.is_bf16);
      } else {
        write_run(own, sums, run, 1, own->width, own->out.is_bf16);
      }
    }
    sums += passed * vectors;
    count -= passed;
    own->column += passed;
    if (own->column < own->grid->width) continue;
    own->column = 0;
    if (++own->row < own->grid->height) continue;
    own->row = 0;
    own->sample++;
  }
}

/* ---- The products ---- */

typedef enum shape { COLUMN, SQUARE, SQUARE_OF_LARGE_FILTER } shape;

/* All steps of one phase, for the cells from `corner` on. */
LK_INLINE void add_steps(const image_conv *kernel, const phase *own, const char *corner,
                         const lk_real *filters, lk_fetcher *fetches, shape kind) {
  const size_t pitch = (size_t)kernel->grid.across.step * kernel->plane.pixel_bytes;
  const size_t *first = kernel->steps + own[0].step;
  const size_t *end = kernel->steps + own[1].step;
  lk_tile_pair b = {(const char *)(filters + own->step * kernel->plane.slabs * kernel->words),
                    kernel->vector_pitch * sizeof(lk_real), LK_TILE_ROW_BYTES};
  for (size_t slab = 0; slab < kernel->plane.slabs; slab++, corner += kernel->plane.slab_bytes) {
    for (const size_t *step = first; step < end; step++) {
      lk_tile_pair a = {corner + *step, LK_TILE_SIDE * pitch, pitch};
      if (kind == COLUMN) lk_add_to_column(a, b);
      if (kind != COLUMN) lk_add_to_square(a, b, kind == SQUARE_OF_LARGE_FILTER);
      b.first += kernel->words * sizeof(lk_real);
      lk_fetch_some(fetches);
    }
  }
}

/* Sums are stored while those of the next cells are still being made. */
LK_INLINE void convolve_cells(const lk_cpu_call *call, lk_conv_unit unit, lk_range rows,
                              const lk_real *filters, lk_fetcher fetches, shape kind) {
  const image_conv *kernel = conv_of(call);
  const size_t at_once = kind == COLUMN ? COLUMN_CELLS : LK_AMX_SIDE;
  const size_t pitch = (size_t)kernel->grid.across.step * kernel->plane.pixel_bytes;
  const size_t cells = lk_range_size(rows) * kernel->grid.width;
  const char *plane = lk_part_room(call, call->part);
  lk_real sums[COLUMN_CELLS];
  for (size_t number = 0; number < kernel->phase_count; number++) {
    writer out = writer_for(call, unit, rows.begin, number);
    size_t waiting = 0;
    for (size_t cell = 0; cell < cells; cell += at_once) {
      lk_clear_sums();
      add_steps(kernel, &kernel->phases[number], plane + cell * pitch, filters, &fetches, kind);
      write_cells(&out, sums, waiting);
      if (kind == COLUMN) lk_store_column((float *)sums);
      if (kind != COLUMN) lk_store_square((float *)sums, LK_AMX_SIDE);
      waiting = LK_MIN(cells - cell, at_once);
    }
    write_cells(&out, sums, waiting);
  }
}

enum { NEXT_SOURCE, NEXT_OUT, NEXT_ADDEND, NEXT_FILTERS, FETCHES };

static void convolve_unit(const lk_cpu_call *call, lk_conv_unit unit, lk_range rows,
                          const lk_real *filters, lk_lookahead *ahead) {
  const image_conv *kernel = conv_of(call);
  bool is_column = unit.width <= LK_LANES;
  size_t cells = lk_range_size(rows) * kernel->grid.width;
  size_t steps = lk_ceil_div(cells, is_column ? COLUMN_CELLS : LK_AMX_SIDE) * kernel->plane.slabs *
                 kernel->phases[kernel->phase_count].step;
  lk_fetcher fetches = lk_fetcher_of(ahead, FETCHES, steps);
  if (is_column) {
    convolve_cells(call, unit, rows, filters, fetches, COLUMN);
  } else if (unit_vectors(kernel) * sizeof(lk_real) <= FIRST_LEVEL_FILTER_BYTES) {
    convolve_cells(call, unit, rows, filters, fetches, SQUARE);
  } else {
    convolve_cells(call, unit, rows, filters, fetches, SQUARE_OF_LARGE_FILTER);
  }
}

static void tally_unit(const lk_cpu_call *call, lk_conv_unit unit, lk_range rows, double *totals) {
  const image_conv *kernel = conv_of(call);
  size_t channels = kernel->grid.target.all;
  size_t first = lk_pixels_before_row(&kernel->grid, rows.begin);
  lk_tally(totals + unit.first,
           lk_skip(lk_operand(call, kernel->out), (int64_t)(first * channels + unit.first)),
           channels, lk_pixels_before_row(&kernel->grid, rows.end) - first, unit.width);
}

static void convolve_band(const lk_cpu_call *call, lk_range rows, double *totals) {
  const image_conv *kernel = conv_of(call);
  const lk_conv_grid *grid = &kernel->grid;
  lk_range all_rows = lk_rows_of_part(grid, call->part);
  lk_range next_rows = lk_up_to(rows.end, kernel->plane.band, all_rows.end);
  lk_lookahead next[NEXT_FILTERS] = {lk_source_of_rows(grid, call->operands[SOURCE], next_rows)};
  if (grid->unit_parts == 1) {
    next[NEXT_OUT] = lk_target_of_rows(grid, lk_operand(call, kernel->out), next_rows);
    if (kernel->addend && call->operands[kernel->addend] != call->operands[kernel->out])
      next[NEXT_ADDEND] = lk_target_of_rows(grid, lk_operand(call, kernel->addend), next_rows);
  }
  char *plane = lk_part_room(call, call->part);
  lk_real *filters = (lk_real *)(plane + kernel->plane.slabs * kernel->plane.slab_bytes);
  bool packs = !kernel->keeps_filters || rows.begin == all_rows.begin;
  lk_range units = lk_units_of_part(grid, call->part);
  for (size_t number = units.begin; number < units.end; number++) {
    lk_conv_unit unit = lk_conv_unit_at(grid, number);
    if (number == units.begin || number % grid->units_per_group == 0)
      lk_fill_conv_plane(grid, &kernel->plane, call->operands[SOURCE], unit.group, rows.begin,
                         plane);
    if (packs) pack_filters(call, unit, filters);
    lk_lookahead ahead[FETCHES] = {0};
    for (int i = 0; i < NEXT_FILTERS; i++)
      ahead[i] = lk_take_share(&next[i], units.end - number);
    size_t bytes = unit_vectors(kernel) * sizeof(lk_real);
    if (number + 1 < units.end && packs) {
      ahead[NEXT_FILTERS] = filters_ahead(call, lk_conv_unit_at(grid, number + 1));
    } else if (number + 1 < units.end && bytes > FIRST_LEVEL_FILTER_BYTES) {
      ahead[NEXT_FILTERS] = (lk_lookahead){(const char *)filters + bytes, 0, bytes, 1, 0};
    }
    convolve_unit(call, unit, rows, filters, ahead);
    if (totals) tally_unit(call, unit, rows, totals);
    if (kernel->keeps_filters) filters += unit_vectors(kernel);
  }
}

static lk_status run(const lk_cpu_call *call) {
  const image_conv *kernel = conv_of(call);
  double *totals = lk_start_tally(call);
  lk_range rows = lk_rows_of_part(&kernel->grid, call->part);
  lk_claim_tiles(kernel->words);
  for (size_t row = rows.begin; row < rows.end; row += kernel->plane.band)
    convolve_band(call, lk_up_to(row, kernel->plane.band, rows.end), totals);
  lk_release_tiles();
  return LK_OK;
}

/* ---- Preparing ---- */

/* Bands are small enough to leave the cache room for the next. With a large filter, which each
 * band reads again, they are larger. */
static size_t band_for(const lk_conv_grid *grid, size_t phases) {
  size_t row_bytes = 2 * grid->width *
                     ((size_t)(grid->down.step * grid->across.step) * grid->source.all +
                      phases * grid->target.all);
  size_t filter_bytes = 2 * grid->area * grid->source.per_group * grid->target.all;
  size_t bytes = LK_MIN(LK_MAX(2 * filter_bytes, LEAST_BAND_BYTES), MOST_BAND_BYTES);
  size_t least = 2 * (size_t)((grid->down.reach - 1) / grid->down.step);
  return lk_even_block(lk_ceil_div(grid->rows, grid->row_parts), LK_MAX(bytes / row_bytes, least),
                       1);
}

/* Lays the taps out for slabs of that width, and returns the number of steps. A step takes the most
 * words that divide all runs, so that no pixel meets a tap that is not its own. */
static size_t list_taps(image_conv *kernel, size_t slab_channels, size_t band) {
  kernel->plane = lk_conv_plane_for(&kernel->grid, slab_channels, band, 0, false);
  for (size_t i = 0; i < kernel->phase_count; i++) {
    size_t first = kernel->phases[i].tap;
    kernel->phases[i + 1].tap =
        first + lk_list_conv_taps(&kernel->grid, &kernel->plane, &kernel->cpu.attrs.window, i,
                                  kernel->taps + first);
  }
  for (kernel->words = LK_TILE_SIDE;; kernel->words--) {
    bool divides = true;
    for (size_t tap = 0; tap < kernel->grid.area; tap += kernel->taps[tap].run)
      divides &= kernel->taps[tap].run * slab_channels / 2 % kernel->words == 0;
    if (divides) return kernel->plane.slabs * kernel->grid.area * slab_channels / 2 / kernel->words;
  }
}

/* Slabs as wide as a tile, unless one that has all channels needs fewer steps. */
static void choose_slabs(image_conv *kernel, size_t band) {
  size_t channels = kernel->grid.source.per_group;
  size_t best = LK_TILE_DEPTH;
  size_t fewest = list_taps(kernel, best, band);
  for (size_t width = lk_round_up(channels, 2); width % LK_TILE_DEPTH; width += 2) {
    size_t steps = list_taps(kernel, width, band);
    if (steps < fewest) best = width;
    fewest = LK_MIN(fewest, steps);
  }
  list_taps(kernel, best, band);
}

static lk_status list_steps(image_conv *kernel) {
  size_t tap_words = kernel->plane.slab_channels / 2;
  kernel->vector_pitch = kernel->plane.slabs * kernel->grid.area * tap_words;
  kernel->steps = lk_calloc(kernel->grid.area * tap_words / kernel->words, sizeof *kernel->steps);
  LK_ALLOCATED(kernel->steps);
  size_t count = 0;
  for (size_t i = 0; i < kernel->phase_count; i++) {
    lk_range own = {kernel->phases[i].tap, kernel->phases[i + 1].tap};
    for (size_t tap = own.begin; tap < own.end; tap++)
      kernel->packed[kernel->taps[tap].place] =
          (packed_tap){(own.begin * kernel->plane.slabs + tap - own.begin) * tap_words,
                       lk_range_size(own) * tap_words};
    for (size_t tap = own.begin; tap < own.end; tap += kernel->taps[tap].run)
      for (size_t word = 0; word < kernel->taps[tap].run * tap_words; word += kernel->words)
        kernel->steps[count++] = kernel->taps[tap].offset + word * sizeof(float);
    kernel->phases[i + 1].step = count;
  }
  return LK_OK;
}

/* As with a long filter of prime length on very few channels, which no step divides. */
static bool has_empty_tiles(const image_conv *kernel) {
  enum { FEW_STEPS = 8 };
  size_t least = lk_ceil_div(kernel->grid.area * kernel->grid.source.per_group, LK_TILE_DEPTH);
  return kernel->vector_pitch / kernel->words > 4 * least + FEW_STEPS;
}

static void release(lk_cpu_kernel *cpu) {
  image_conv *kernel = (image_conv *)cpu;
  free(kernel->phases);
  free(kernel->taps);
  free(kernel->packed);
  free(kernel->steps);
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  image_conv *kernel = (image_conv *)cpu;
  const lk_node *node = request->node;
  const lk_conv_grid *grid = &kernel->grid;
  if (!lk_lay_conv_grid(request, cpu, &kernel->grid)) return lk_no_kernel();
  kernel->is_transposed = node->op == &lk_op_conv_input_grad;
  kernel->bias = lk_if_present(node, node->op->bias_input);
  kernel->addend = lk_if_present(node, node->op->addend_input);
  kernel->out = node->input_count;
  cpu->run = run;
  cpu->release = release;
  kernel->phase_count = (size_t)(grid->down.phases * grid->across.phases);
  kernel->phases = lk_calloc(kernel->phase_count + 1, sizeof *kernel->phases);
  kernel->taps = lk_calloc(grid->area, sizeof *kernel->taps);
  kernel->packed = lk_calloc(grid->area, sizeof *kernel->packed);
  LK_ALLOCATED(kernel->phases && kernel->taps && kernel->packed);
  choose_slabs(kernel, band_for(grid, kernel->phase_count));
  LK_TRY(list_steps(kernel));
  if (has_empty_tiles(kernel)) return lk_no_kernel();

  kernel->keeps_filters = kernel->plane.band < lk_ceil_div(grid->rows, grid->row_parts);
  size_t filter_bytes =
      (kernel->keeps_filters ? lk_most_units(grid) : 1) * unit_vectors(kernel) * sizeof(lk_real);
  /* The last tiles of a band reach into what follows the plane, for cells that are not stored. */
  size_t overshoot = COLUMN_CELLS * (size_t)grid->across.step * kernel->plane.pixel_bytes;
  cpu->part_bytes =
      lk_round_up(kernel->plane.slabs * kernel->plane.slab_bytes + LK_MAX(filter_bytes, overshoot),
                  LK_ALIGNMENT);
  cpu->base.workspace_bytes = (size_t)cpu->parts * cpu->part_bytes;
  lk_prepare_tally(request, cpu);
  return LK_OK;
}

#endif

lk_cpu_entries LK_OF_BUILD(lk_amx_image_entries) = {
#ifdef __AMX_BF16__
    {&lk_op_conv, prepare, sizeof(image_conv), 0},
    {&lk_op_conv_with_moments, prepare, sizeof(image_conv), LK_BIT(LK_MOMENTS_OPERAND)},
    {&lk_op_conv_input_grad, prepare, sizeof(image_conv), 0},
#endif
    {0},
};
