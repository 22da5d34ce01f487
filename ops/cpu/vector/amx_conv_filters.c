/* A convolution's filter gradient on AMX. It sums over cells, which a word pairs from two bands, so
 * that a tap is still a whole number of words away. The output's gradient is turned, so that its
 * channels are a tile's rows. The plane's tiles have the source channels of a tap as columns, or
 * those of taps side by side if there are few. */
#include "ops/cpu/vector/amx_conv.h"
#include "ops/cpu/vector/transpose.h"

#include <stdlib.h>

#ifdef __AMX_BF16__

enum { DY, SOURCE, OUT };

/* A part's room has the plane, the turned gradient, each word's pixels, and then the sums. Those
 * are tiles, as [unit][tile][half of the unit]. */
typedef struct filter_conv {
  lk_cpu_kernel cpu;
  lk_conv_grid grid;
  lk_conv_plane plane;
  size_t steps; /* Tiles of words in a band. */
  size_t tile_count, halves;
  size_t *tiles;   /* Their offsets in the plane. */
  size_t *columns; /* By a tap's place: its first among those of a slab's tiles. */
  bool keeps_sums; /* For later bands, or for other parts. */
  size_t turned_at, pixels_at, sums_at;
} filter_conv;

static const filter_conv *conv_of(const lk_cpu_call *call) {
  return (const filter_conv *)call->kernel;
}

static size_t unit_bytes(const filter_conv *kernel) {
  return kernel->tile_count * kernel->halves * LK_TILE_BYTES;
}

static char *sums_of(const lk_cpu_call *call, int part, size_t unit) {
  const filter_conv *kernel = conv_of(call);
  size_t slot = kernel->keeps_sums ? unit - lk_units_of_part(&kernel->grid, part).begin : 0;
  return (char *)lk_part_room(call, part) + kernel->sums_at + slot * unit_bytes(kernel);
}

/* ---- The output's gradient ---- */

/* For each cell of a band, where the gradient has its pixel in bytes, or -1. */
static void locate_pixels(const filter_conv *kernel, lk_range rows, int64_t *out) {
  const lk_conv_grid *grid = &kernel->grid;
  const int64_t pitch = 2 * (int64_t)grid->target.all;
  memset(out, -1, kernel->steps * LK_TILE_SIDE * sizeof *out);
  for (size_t row = rows.begin; row < rows.end; row++, out += grid->width) {
    int64_t first = (int64_t)lk_pixels_before_row(grid, row);
    int64_t count = (int64_t)(row % grid->height) < grid->down.cells ? grid->across.cells : 0;
    for (int64_t column = 0; column < count; column++)
      out[column] = (first + column) * pitch;
  }
}

LK_INLINE void turn_tile(const char *dy, const int64_t *first, const int64_t *second, size_t lanes,
                         lk_real *to) {
  lk_real words[LK_LANES];
  LK_UNROLLED
  for (size_t i = 0; i < LK_LANES; i++)
    words[i] = lk_load_pairs(first[i] < 0 ? NULL : dy + first[i],
                             second[i] < 0 ? NULL : dy + second[i], lanes);
  lk_transpose_square(words);
  LK_UNROLLED
  for (size_t i = 0; i < LK_LANES; i++)
    to[i] = words[i];
}

/* Into tiles, as [step][half of the unit]. */
static void turn_gradient(const lk_cpu_call *call, lk_conv_unit unit, const int64_t *pixels,
                          lk_real *to) {
  const filter_conv *kernel = conv_of(call);
  const size_t words = kernel->steps * LK_TILE_SIDE;
  const char *dy = (const char *)call->operands[DY] + 2 * unit.first;
  for (size_t word = 0; word < words; word += LK_TILE_SIDE) {
    LK_EACH_VECTOR(unit.width,
                   turn_tile(dy + 2 * i, pixels + word, pixels + words + word, n, to + i));
    to += kernel->halves * LK_TILE_SIDE;
  }
}

/* ---- The products ---- */

/* The sums of up to four tiles, which lie `pitch` bytes apart. */
LK_INLINE void load_sums(const char *from, size_t pitch, size_t count) {
  lk_tile_fence();
  _tile_loadd(0, from, LK_TILE_ROW_BYTES);
  if (count > 1) _tile_loadd(1, from + pitch, LK_TILE_ROW_BYTES);
  if (count > 2) _tile_loadd(2, from + 2 * pitch, LK_TILE_ROW_BYTES);
  if (count > 3) _tile_loadd(3, from + 3 * pitch, LK_TILE_ROW_BYTES);
}

LK_INLINE void store_sums(char *to, size_t pitch, size_t count) {
  _tile_stored(0, to, LK_TILE_ROW_BYTES);
  if (count > 1) _tile_stored(1, to + pitch, LK_TILE_ROW_BYTES);
  if (count > 2) _tile_stored(2, to + 2 * pitch, LK_TILE_ROW_BYTES);
  if (count > 3) _tile_stored(3, to + 3 * pitch, LK_TILE_ROW_BYTES);
  lk_tile_fence();
}

/* What the tiles of one unit and band share. */
typedef struct job {
  const char *plane, *turned;
  size_t pitch; /* From one cell to the next, in the plane. */
  bool is_first;
  lk_fetcher fetches;
} job;

/* Both halves of a unit, by one or two tiles. */
LK_INLINE void sum_square(const filter_conv *kernel, job *own, const size_t *tiles, size_t count,
                          char *sums) {
  if (own->is_first) lk_clear_sums();
  if (!own->is_first) load_sums(sums, LK_TILE_BYTES, 2 * count);
  const char *a = own->turned;
  const char *left = own->plane + tiles[0];
  const char *right = own->plane + tiles[count - 1];
  for (size_t at = 0; at < kernel->steps * LK_TILE_SIDE * own->pitch;
       at += LK_TILE_SIDE * own->pitch) {
    _tile_loadd(4, a, LK_TILE_ROW_BYTES);
    _tile_stream_loadd(6, left + at, own->pitch);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(5, a + LK_TILE_BYTES, LK_TILE_ROW_BYTES);
    _tile_dpbf16ps(1, 5, 6);
    if (count > 1) {
      _tile_stream_loadd(7, right + at, own->pitch);
      _tile_dpbf16ps(2, 4, 7);
      _tile_dpbf16ps(3, 5, 7);
    }
    a += (size_t)2 * LK_TILE_BYTES;
    lk_fetch_some(&own->fetches);
  }
  store_sums(sums, LK_TILE_BYTES, 2 * count);
}

/* A unit's only half, by up to four tiles. */
LK_INLINE void sum_row(const filter_conv *kernel, job *own, const size_t *tiles, size_t count,
                       char *sums) {
  const size_t apart = kernel->halves * LK_TILE_BYTES;
  if (own->is_first) lk_clear_sums();
  if (!own->is_first) load_sums(sums, apart, count);
  const char *b = own->plane;
  for (size_t step = 0; step < kernel->steps; step++, b += LK_TILE_SIDE * own->pitch) {
    _tile_loadd(4, own->turned + step * apart, LK_TILE_ROW_BYTES);
    _tile_loadd(6, b + tiles[0], own->pitch);
    _tile_dpbf16ps(0, 4, 6);
    if (count > 1) {
      _tile_loadd(7, b + tiles[1], own->pitch);
      _tile_dpbf16ps(1, 4, 7);
    }
    if (count > 2) {
      _tile_loadd(5, b + tiles[2], own->pitch);
      _tile_dpbf16ps(2, 4, 5);
    }
    if (count > 3) {
      _tile_loadd(6, b + tiles[3], own->pitch);
      _tile_dpbf16ps(3, 4, 6);
    }
    lk_fetch_some(&own->fetches);
  }
  store_sums(sums, apart, count);
}

enum { NEXT_SOURCE, NEXT_DY, OWN_OUT, FETCHES };

static void sum_unit(const lk_cpu_call *call, lk_conv_unit unit, bool is_first, char *sums,
                     lk_lookahead *ahead) {
  const filter_conv *kernel = conv_of(call);
  const char *room = lk_part_room(call, call->part);
  bool is_square = unit.width > LK_LANES;
  size_t at_once = is_square ? 2 : lk_even_block(kernel->tile_count, 4, 1);
  job own = {
      room, room + kernel->turned_at, (size_t)kernel->grid.across.step * kernel->plane.pixel_bytes,
      is_first,
      lk_fetcher_of(ahead, FETCHES, lk_ceil_div(kernel->tile_count, at_once) * kernel->steps)};
  for (size_t tile = 0; tile < kernel->tile_count; tile += at_once) {
    size_t count = LK_MIN(kernel->tile_count - tile, at_once);
    char *first = sums + tile * kernel->halves * LK_TILE_BYTES;
    if (is_square) sum_square(kernel, &own, kernel->tiles + tile, count, first);
    if (!is_square) sum_row(kernel, &own, kernel->tiles + tile, count, first);
  }
}

/* ---- From the sums to the filter's own order ---- */

/* `lanes` sums of one row, from a column of a slab's tiles on. They may go on in the next tile. */
LK_INLINE lk_real load_columns(const char *row, size_t tile_pitch, size_t column, size_t lanes) {
  const char *first = row + column / LK_TILE_SIDE * tile_pitch;
  size_t skipped = column % LK_TILE_SIDE;
  lk_real values = *(const lk_real *)first;
  if (skipped == 0) return values;
  lk_real next = skipped + lanes > LK_TILE_SIDE ? *(const lk_real *)(first + tile_pitch) : values;
  return _mm512_permutex2var_ps(values, (__m512i)(lk_lane_numbers() + (uint32_t)skipped), next);
}

/* All taps of `lanes` source channels, from `channel` of a slab on. */
LK_INLINE void store_taps(const filter_conv *kernel, const char *row, size_t channel, size_t lanes,
                          float *to) {
  const size_t area = kernel->grid.area;
  for (size_t first = 0; first < area; first += LK_LANES) {
    size_t count = LK_MIN(area - first, LK_LANES);
    lk_real taps[LK_LANES];
    LK_UNROLLED
    for (size_t tap = 0; tap < LK_LANES; tap++)
      taps[tap] = tap < count ? load_columns(row, kernel->halves * LK_TILE_BYTES,
                                             kernel->columns[first + tap] + channel, lanes)
                              : lk_splat(0);
    lk_transpose_square(taps);
    LK_UNROLLED
    for (size_t lane = 0; lane < LK_LANES; lane++)
      if (lane < lanes)
        _mm512_mask_storeu_ps(to + lane * area + first, (__mmask16)(LK_BIT(count) - 1), taps[lane]);
  }
}

static void store_unit(const lk_cpu_call *call, lk_conv_unit unit, const char *sums) {
  const filter_conv *kernel = conv_of(call);
  const lk_conv_grid *grid = &kernel->grid;
  const size_t sources = grid->source.per_real_group;
  const size_t slab_pitch = unit_bytes(kernel) / kernel->plane.slabs;
  for (size_t i = 0; i < unit.width; i++) {
    size_t target = unit.first + i;
    size_t channel = target / grid->target.per_real_group * sources % grid->source.per_group;
    float *to = (float *)call->operands[OUT] + target * sources * grid->area;
    const char *row = sums + i * LK_TILE_ROW_BYTES;
    for (size_t done = 0; done < sources; done += LK_LANES, row += slab_pitch)
      store_taps(kernel, row, channel, LK_MIN(sources - done, LK_LANES), to + done * grid->area);
  }
}

/* ---- Bands and parts ---- */

static void sum_bands(const lk_cpu_call *call, lk_range rows) {
  const filter_conv *kernel = conv_of(call);
  const lk_conv_grid *grid = &kernel->grid;
  char *room = lk_part_room(call, call->part);
  int64_t *pixels = (int64_t *)(room + kernel->pixels_at);
  lk_range upper = lk_up_to(rows.begin, kernel->plane.band, rows.end);
  locate_pixels(kernel, upper, pixels);
  locate_pixels(kernel, (lk_range){upper.end, rows.end}, pixels + kernel->steps * LK_TILE_SIDE);

  lk_range all_rows = lk_rows_of_part(grid, call->part);
  lk_range next_rows = lk_up_to(rows.end, 2 * kernel->plane.band, all_rows.end);
  lk_lookahead next[OWN_OUT] = {lk_source_of_rows(grid, call->operands[SOURCE], next_rows)};
  if (grid->unit_parts == 1)
    next[NEXT_DY] = lk_target_of_rows(grid, lk_operand(call, DY), next_rows);
  bool stores = rows.end == all_rows.end && grid->row_parts == 1;
  size_t filter_bytes = grid->source.per_real_group * grid->area * sizeof(float);
  lk_range units = lk_units_of_part(grid, call->part);
  for (size_t number = units.begin; number < units.end; number++) {
    lk_conv_unit unit = lk_conv_unit_at(grid, number);
    if (number == units.begin || number % grid->units_per_group == 0)
      lk_fill_conv_plane(grid, &kernel->plane, call->operands[SOURCE], unit.group, rows.begin,
                         room);
    turn_gradient(call, unit, pixels, (lk_real *)(room + kernel->turned_at));
    char *sums = sums_of(call, call->part, number);
    lk_lookahead ahead[FETCHES] = {0};
    for (int i = 0; i < OWN_OUT; i++)
      ahead[i] = lk_take_share(&next[i], units.end - number);
    if (stores)
      ahead[OWN_OUT] = (lk_lookahead){(char *)call->operands[OUT] + unit.first * filter_bytes, 0,
                                      unit.width * filter_bytes, 1, 0};
    sum_unit(call, unit, rows.begin == all_rows.begin, sums, ahead);
    if (stores) store_unit(call, unit, sums);
  }
}

static lk_status run(const lk_cpu_call *call) {
  const filter_conv *kernel = conv_of(call);
  lk_range rows = lk_rows_of_part(&kernel->grid, call->part);
  lk_claim_tiles(LK_TILE_SIDE);
  for (size_t row = rows.begin; row < rows.end; row += 2 * kernel->plane.band)
    sum_bands(call, lk_up_to(row, 2 * kernel->plane.band, rows.end));
  lk_release_tiles();
  return LK_OK;
}

/* The parts that summed the same units over different rows now share them out. */
static lk_status join_parts(const lk_cpu_call *call) {
  const filter_conv *kernel = conv_of(call);
  const lk_conv_grid *grid = &kernel->grid;
  const int apart = (int)grid->unit_parts;
  lk_range all = lk_units_of_part(grid, call->part);
  lk_range own = lk_share(lk_range_size(all), (size_t)(call->part / apart), grid->row_parts);
  for (size_t number = all.begin + own.begin; number < all.begin + own.end; number++) {
    lk_real *sums = (lk_real *)sums_of(call, call->part % apart, number);
    for (int part = call->part % apart + apart; part < call->kernel->parts; part += apart) {
      const lk_real *other = (const lk_real *)sums_of(call, part, number);
      for (size_t i = 0; i < unit_bytes(kernel) / sizeof *sums; i++)
        sums[i] += other[i];
    }
    store_unit(call, lk_conv_unit_at(grid, number), (const char *)sums);
  }
  return LK_OK;
}

/* ---- Preparing ---- */

/* Long bands go over the sums less often, but the plane must stay in the second-level cache. */
static size_t band_for(const lk_conv_grid *grid) {
  enum { LEAST_WORDS = 256, USUAL_WORDS = 384, CACHED_BYTES = 1 << 20 };
  size_t word_bytes =
      (size_t)(grid->down.step * grid->across.step) * grid->source.per_group * sizeof(float);
  size_t sum_bytes = grid->area * grid->source.per_group * grid->target.all * sizeof(float);
  size_t words =
      sum_bytes > CACHED_BYTES ? LK_MAX(CACHED_BYTES / word_bytes, LEAST_WORDS) : USUAL_WORDS;
  size_t rows = LK_MAX(words / grid->width, (size_t)(grid->down.reach / grid->down.step));
  return lk_even_block(lk_ceil_div(grid->rows, 2 * grid->row_parts), rows, 1);
}

static lk_status list_tiles(filter_conv *kernel) {
  const lk_conv_plane *plane = &kernel->plane;
  const size_t area = kernel->grid.area;
  kernel->tiles = lk_calloc(plane->slabs * area, sizeof *kernel->tiles);
  kernel->columns = lk_calloc(area, sizeof *kernel->columns);
  LK_ALLOCATED(kernel->tiles && kernel->columns);
  lk_conv_tap *taps = lk_calloc(area, sizeof *taps);
  LK_ALLOCATED(taps);
  lk_list_conv_taps(&kernel->grid, plane, &kernel->cpu.attrs.window, 0, taps);
  size_t count = 0;
  for (const lk_conv_tap *first = taps; first < taps + area; first += first->run) {
    for (size_t i = 0; i < first->run; i++)
      kernel->columns[first[i].place] = count * LK_TILE_SIDE + i * plane->slab_channels;
    for (size_t done = 0; done < first->run * plane->pixel_bytes; done += LK_TILE_ROW_BYTES)
      kernel->tiles[count++] = first->offset + done;
  }
  free(taps);
  kernel->tile_count = plane->slabs * count;
  for (size_t i = count; i < kernel->tile_count; i++)
    kernel->tiles[i] = kernel->tiles[i - count] + plane->slab_bytes;
  return LK_OK;
}

static void release(lk_cpu_kernel *cpu) {
  free(((filter_conv *)cpu)->tiles);
  free(((filter_conv *)cpu)->columns);
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  filter_conv *kernel = (filter_conv *)cpu;
  const lk_conv_grid *grid = &kernel->grid;
  if (!lk_lay_conv_grid(request, cpu, &kernel->grid)) return lk_no_kernel();
  cpu->run = run;
  cpu->run_next = grid->row_parts > 1 ? join_parts : NULL;
  cpu->release = release;
  size_t band = band_for(grid);
  kernel->steps = lk_ceil_div(band * grid->width, LK_TILE_SIDE);
  size_t words = kernel->steps * LK_TILE_SIDE;
  kernel->plane = lk_conv_plane_for(grid, LK_MIN(grid->source.per_group, LK_TILE_SIDE), band,
                                    words - band * grid->width, true);
  LK_TRY(list_tiles(kernel));
  kernel->halves = grid->target.per_group > LK_LANES ? 2 : 1;
  kernel->keeps_sums = grid->row_parts > 1 || 2 * band < grid->rows;
  kernel->turned_at = kernel->plane.slabs * kernel->plane.slab_bytes;
  kernel->pixels_at = kernel->turned_at + kernel->steps * kernel->halves * LK_TILE_BYTES;
  kernel->sums_at = kernel->pixels_at + 2 * words * sizeof(int64_t);
  size_t sum_bytes = (kernel->keeps_sums ? lk_most_units(grid) : 1) * unit_bytes(kernel);
  cpu->part_bytes = lk_round_up(kernel->sums_at + sum_bytes, LK_ALIGNMENT);
  cpu->base.workspace_bytes = (size_t)cpu->parts * cpu->part_bytes;
  return LK_OK;
}

#endif

lk_cpu_entries LK_OF_BUILD(lk_amx_filter_entries) = {
#ifdef __AMX_BF16__
    {&lk_op_conv_filter_grad, prepare, sizeof(filter_conv), 0},
#endif
    {0},
};
