/* Which convolutions go to AMX, how their cells lie, and the planes that they read. */
#include "ops/cpu/vector/amx_conv.h"

#ifdef __AMX_BF16__

/* Vectors are faster on groups up to this width. */
enum { WIDEST_FOR_VECTORS = 2 };

/* The cells of one line with the spare ones. The padding after a line is also that before the next,
 * as far as both are there. */
static size_t pitch_of(const lk_conv_axis *axis) {
  int64_t needed = (axis->cells - 1) * axis->step + axis->reach;
  int64_t shared = LK_MAX(axis->source - axis->origin, needed + axis->origin);
  return LK_MAX(lk_ceil_div((size_t)LK_MAX(LK_MIN(needed, shared), 0), (size_t)axis->step),
                (size_t)axis->cells);
}

static void merge_groups(lk_conv_grid *grid, size_t real_groups) {
  grid->source.per_real_group = grid->source.all / real_groups;
  grid->target.per_real_group = grid->target.all / real_groups;
  size_t widest = LK_MAX(grid->source.per_real_group, grid->target.per_real_group);
  size_t merged = LK_MAX(LK_TILE_SIDE / widest, 1);
  while (real_groups % merged)
    merged--;
  grid->groups = real_groups / merged;
  grid->source.per_group = grid->source.all / grid->groups;
  grid->target.per_group = grid->target.all / grid->groups;
  grid->units_per_group = lk_ceil_div(grid->target.per_group, LK_AMX_SIDE);
}

/* Parts that share rows each fill the same planes, and those that share units each pack the same
 * filters, which is slower by the element. */
static void share_out(lk_conv_grid *grid, size_t threads) {
  enum { FILTER_COST = 4, PRODUCTS_PER_COPY = 64 };
  size_t units = grid->groups * grid->units_per_group;
  size_t cells = grid->rows * grid->width;
  size_t least = SIZE_MAX;
  for (size_t unit_parts = 1; unit_parts <= LK_MIN(threads, units); unit_parts++) {
    size_t row_parts = LK_MIN(threads / unit_parts, grid->rows);
    size_t own_units = lk_ceil_div(units, unit_parts);
    size_t own_cells = lk_ceil_div(cells, row_parts);
    size_t planes = lk_ceil_div(own_units, grid->units_per_group) * own_cells;
    size_t filters = own_units * LK_AMX_SIDE * grid->area;
    size_t cost = planes + FILTER_COST * filters + filters * own_cells / PRODUCTS_PER_COPY;
    if (cost >= least) continue;
    least = cost;
    grid->unit_parts = unit_parts;
    grid->row_parts = row_parts;
  }
}

bool lk_lay_conv_grid(const lk_cpu_request *request, lk_cpu_kernel *cpu, lk_conv_grid *out) {
  const lk_node *node = request->node;
  const lk_window *window = &cpu->attrs.window;
  bool of_filter = node->op == &lk_op_conv_filter_grad;
  bool is_transposed = node->op == &lk_op_conv_input_grad;
  const lk_type *source = &lk_operand_info(request, of_filter)->type;
  const lk_shape *target = &lk_operand_info(request, of_filter ? 0 : node->input_count)->type.shape;
  if (!lk_multiplies_with_amx(source->dtype) || lk_elements(target) == 0) return false;
  const int64_t *dims = source->shape.dims;
  *out =
      (lk_conv_grid){.down = lk_conv_axis_of(window, 0, dims[2], target->dims[2], is_transposed),
                     .across = lk_conv_axis_of(window, 1, dims[3], target->dims[3], is_transposed),
                     .area = (size_t)(window->size[0] * window->size[1]),
                     .source.all = (size_t)dims[1],
                     .target.all = (size_t)target->dims[1],
                     .samples = (size_t)dims[0]};
  merge_groups(out, (size_t)cpu->attrs.groups);
  out->width = pitch_of(&out->across);
  out->height = pitch_of(&out->down);
  out->rows = (out->samples - 1) * out->height + (size_t)out->down.cells;
  bool is_narrow = cpu->attrs.groups > 1 && out->source.all == out->target.all &&
                   out->source.per_real_group <= WIDEST_FOR_VECTORS &&
                   LK_MAX(window->stride[0], window->stride[1]) <= LK_LONGEST_NARROW_STRIDE;
  /* oneDNN skips padding, but cannot take every filter gradient. */
  bool is_mostly_padding =
      !of_filter && LK_MAX(window->dilation[0], window->dilation[1]) > 1 &&
      out->width * out->height > 3 * (size_t)(out->down.cells * out->across.cells);
  if (is_narrow || is_mostly_padding) return false;
  lk_cpu_split(request, cpu, lk_elements(target) * out->area, 0);
  share_out(out, (size_t)cpu->parts);
  cpu->parts = (int)(out->row_parts * out->unit_parts);
  return true;
}

lk_conv_plane lk_conv_plane_for(const lk_conv_grid *grid, size_t slab_channels, size_t band,
                                size_t overshoot, bool has_pairs) {
  size_t line_pixels = grid->width * (size_t)grid->across.step;
  size_t beyond = overshoot * (size_t)grid->across.step + (size_t)grid->across.reach - 1;
  lk_conv_plane plane = {.has_pairs = has_pairs,
                         .slabs = lk_ceil_div(grid->source.per_group, slab_channels),
                         .slab_channels = slab_channels,
                         .band = band,
                         .lines = band + (size_t)((grid->down.reach - 1) / grid->down.step) +
                                  lk_ceil_div(beyond, line_pixels),
                         .pixel_bytes = slab_channels * (has_pairs ? 4 : 2)};
  plane.last_width = beyond % line_pixels ? beyond % line_pixels : line_pixels;
  plane.line_bytes = line_pixels * plane.pixel_bytes;
  /* The last tile of a run may be read whole. An odd pitch spreads slabs over the cache's sets. */
  size_t bytes = (size_t)grid->down.step * plane.lines * plane.line_bytes + LK_TILE_ROW_BYTES;
  plane.slab_bytes = (lk_ceil_div(bytes, LK_LINE) | 1) * LK_LINE;
  return plane;
}

size_t lk_list_conv_taps(const lk_conv_grid *grid, const lk_conv_plane *plane,
                         const lk_window *window, size_t phase, lk_conv_tap *out) {
  const lk_conv_axis *down = &grid->down;
  const lk_conv_axis *across = &grid->across;
  size_t count = 0;
  for (size_t i = 0; i < grid->area; i++) {
    int64_t place = (int64_t)(across->tap_step > 0 ? i : grid->area - 1 - i);
    int64_t row = lk_tap_distance(down, (int64_t)phase / across->phases, place / window->size[1]);
    int64_t column =
        lk_tap_distance(across, (int64_t)phase % across->phases, place % window->size[1]);
    if (row < 0 || column < 0) continue;
    size_t line = (size_t)(row % down->step) * plane->lines + (size_t)(row / down->step);
    out[count++] = (lk_conv_tap){(size_t)place,
                                 line * plane->line_bytes + (size_t)column * plane->pixel_bytes, 1};
  }
  for (size_t i = count; i-- > 1;)
    if (out[i].offset == out[i - 1].offset + plane->pixel_bytes) out[i - 1].run += out[i].run;
  return count;
}

/* ---- Filling a plane ---- */

/* The first pixel of the source's line, or NULL for padding. */
static const char *source_line(const lk_conv_grid *grid, const char *first, size_t row,
                               int64_t parity) {
  size_t sample = row / grid->height;
  int64_t line = (int64_t)(row % grid->height) * grid->down.step + parity + grid->down.origin;
  if (sample >= grid->samples || line < 0 || line >= grid->down.source) return NULL;
  size_t pixel = (sample * (size_t)grid->down.source + (size_t)line) * (size_t)grid->across.source;
  return first + 2 * pixel * grid->source.all;
}

LK_INLINE __mmask32 first_halves(size_t count) {
  return (__mmask32)((1ULL << LK_MIN(count, LK_TILE_DEPTH)) - 1);
}

/* Pixels `pitch` bytes apart, of which `channels` are read and `room` are written. */
typedef struct pixels {
  size_t count, pitch, channels, room;
} pixels;

static void copy_pixels(char *to, const char *from, pixels own) {
  if (own.pitch == 2 * own.room && own.channels == own.room) {
    memcpy(to, from, own.count * own.pitch);
    return;
  }
  for (size_t first = 0; first < own.room; first += LK_TILE_DEPTH) {
    __mmask32 read = first_halves(own.channels - LK_MIN(first, own.channels));
    __mmask32 written = first_halves(own.room - first);
    for (size_t i = 0; i < own.count; i++)
      _mm512_mask_storeu_epi16(to + 2 * (i * own.room + first), written,
                               _mm512_maskz_loadu_epi16(read, from + i * own.pitch + 2 * first));
  }
}

static void pair_pixels(char *to, const char *first, const char *second, pixels own) {
  size_t words = own.count * own.room;
  if (own.pitch == 2 * own.room && own.channels == own.room) {
    LK_EACH_VECTOR(words, lk_store((lk_floats){to, false}, i, n,
                                   lk_load_pairs(first ? first + 2 * i : NULL,
                                                 second ? second + 2 * i : NULL, n)));
    return;
  }
  for (size_t i = 0; i < own.count; i++)
    lk_store((lk_floats){to, false}, i * own.room, own.room,
             lk_load_pairs(first ? first + i * own.pitch : NULL,
                           second ? second + i * own.pitch : NULL, own.channels));
}

LK_INLINE void clear(char *to, size_t bytes) {
  for (size_t done = 0; done < bytes; done += LK_LINE)
    _mm512_mask_storeu_epi16(to + done, first_halves((bytes - done) / 2), _mm512_setzero_si512());
}

static void fill_line(const lk_conv_grid *grid, const lk_conv_plane *plane, const char *first,
                      const char *second, int64_t width, char *to) {
  const lk_conv_axis *across = &grid->across;
  int64_t begin = LK_MIN(LK_MAX(-across->origin, 0), width);
  int64_t end =
      first || second ? LK_MAX(LK_MIN(across->source - across->origin, width), begin) : begin;
  pixels own = {(size_t)(end - begin), 2 * grid->source.all, 0, plane->slab_channels};
  for (size_t slab = 0; slab < plane->slabs; slab++, to += plane->slab_bytes) {
    clear(to, (size_t)begin * plane->pixel_bytes);
    clear(to + (size_t)end * plane->pixel_bytes, (size_t)(width - end) * plane->pixel_bytes);
    if (own.count == 0) continue;
    own.channels = LK_MIN(grid->source.per_group - slab * own.room, own.room);
    size_t skipped = (size_t)(begin + across->origin) * own.pitch + 2 * slab * own.room;
    char *start = to + (size_t)begin * plane->pixel_bytes;
    if (plane->has_pairs) {
      pair_pixels(start, first ? first + skipped : NULL, second ? second + skipped : NULL, own);
    } else if (first) {
      copy_pixels(start, first + skipped, own);
    }
  }
}

void lk_fill_conv_plane(const lk_conv_grid *grid, const lk_conv_plane *plane, const char *source,
                        size_t group, size_t first_row, char *to) {
  const char *first = source + 2 * group * grid->source.per_group;
  for (size_t line = 0; line < plane->lines; line++) {
    int64_t width = line + 1 < plane->lines ? (int64_t)grid->width * grid->across.step
                                            : (int64_t)plane->last_width;
    for (int64_t parity = 0; parity < grid->down.step; parity++) {
      size_t row = first_row + line;
      fill_line(grid, plane, source_line(grid, first, row, parity),
                plane->has_pairs ? source_line(grid, first, row + plane->band, parity) : NULL,
                width, to + ((size_t)parity * plane->lines + line) * plane->line_bytes);
    }
  }
}

/* ---- What to prefetch ---- */

/* The source's lines that the rows before this one read. */
static size_t lines_before_row(const lk_conv_grid *grid, size_t row) {
  const lk_conv_axis *down = &grid->down;
  int64_t line = ((int64_t)(row % grid->height) - 1) * down->step + down->origin + down->reach;
  line = row % grid->height ? LK_MIN(LK_MAX(line, 0), down->source) : 0;
  return row / grid->height * (size_t)down->source + (size_t)line;
}

lk_lookahead lk_source_of_rows(const lk_conv_grid *grid, const char *source, lk_range rows) {
  size_t line_bytes = 2 * (size_t)grid->across.source * grid->source.all;
  size_t first = lines_before_row(grid, rows.begin);
  size_t lines = lines_before_row(grid, rows.end) - first;
  return (lk_lookahead){source + first * line_bytes, 0, lines * line_bytes, 1, 0};
}

lk_lookahead lk_target_of_rows(const lk_conv_grid *grid, lk_floats target, lk_range rows) {
  if (!target.data) return (lk_lookahead){0};
  size_t pixel_bytes = grid->target.all * (target.is_bf16 ? 2 : 4);
  size_t first = lk_pixels_before_row(grid, rows.begin);
  size_t count = lk_pixels_before_row(grid, rows.end) - first;
  return (lk_lookahead){target.data + first * pixel_bytes, 0, count * pixel_bytes, 1, 0};
}

#endif
