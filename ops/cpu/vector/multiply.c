/* A block of b is packed to stay in the second-level cache, and each strip of a's rows meets all
 * its panels. Meanwhile the next block's operands are prefetched, a line at a time, so that packing
 * them does not wait for memory. */
#include "ops/cpu/vector/multiply_block.h"
#include "ops/cpu/vector/tally.h"

enum { MOST_CACHED_ROWS = 256 };
enum { PANEL_BLOCK_WORDS = 1 << 16, ROW_BLOCK_WORDS = 1 << 18 };
enum { DEEPEST_IN_PLACE = 1024, DEEPEST_PACKED = 256 };

bool lk_multiplies_with_amx(lk_dtype dtype) {
  return dtype == LK_BF16 && lk_cpu_has_amx();
}

bool lk_can_multiply(lk_dtype dtype) {
#ifdef __AVX512BF16__
  return true;
#else
  return dtype == LK_F32 && LK_LANES > 4;
#endif
}

lk_panel_form lk_panel_form_of(lk_dtype dtype) {
  if (dtype == LK_F16 || !lk_can_multiply(dtype)) return (lk_panel_form){0};
  int word = dtype == LK_BF16 ? 2 : 1;
  return (lk_panel_form){(int)lk_panel_width(dtype == LK_BF16), word, word * LK_LANES};
}

size_t lk_pitch_of_panels(const lk_type *panels, int64_t depth) {
  const int64_t *dims = panels->shape.dims;
  lk_panel_form form = lk_panel_form_of(panels->dtype);
  bool suits =
      form.width > 0 && dims[2] == form.width && dims[3] == form.word &&
      (size_t)(dims[1] * dims[3]) == lk_round_up((size_t)depth, (size_t)form.depth_multiple);
  return suits ? (size_t)dims[1] * (size_t)form.width / LK_LANES : 0;
}

/* ---- One strip by one panel ---- */

typedef lk_real tile_sums[LK_STRIP_ROWS][LK_PANEL_VECTORS];

LK_INLINE void add_word(tile_sums sums, const char *const *rows, size_t word, const lk_real *panel,
                        size_t height, size_t width, bool is_bf16) {
  LK_EACH_CELL(height, width,
               sums[y][x] = lk_add_product(sums[y][x], rows[y] + 4 * word,
                                           panel[word * LK_PANEL_VECTORS + x], is_bf16));
}

/* Spare rows repeat the tile's last, so they store what it does. */
LK_INLINE lk_floats row_in(const lk_block *job, lk_grid own, size_t y, bool is_bf16) {
  own.start.is_bf16 = is_bf16;
  return lk_skip(own.start, (int64_t)(y == 0 ? 0 : LK_MIN(y, job->rows - 1)) * own.pitch);
}

LK_INLINE size_t lanes_in(const lk_block *job, size_t x, size_t width) {
  return x + 1 < width ? LK_LANES : job->columns - x * LK_LANES;
}

LK_INLINE void add_addend(const lk_block *job, tile_sums sums, size_t height, size_t width,
                          bool is_bf16) {
  LK_EACH_CELL(height, width,
               sums[y][x] += lk_load(row_in(job, job->addend, y, is_bf16), x * LK_LANES,
                                     lanes_in(job, x, width)));
}

LK_INLINE void store_sums(const lk_block *job, tile_sums sums, size_t height, size_t width,
                          bool is_bf16) {
  LK_EACH_CELL(height, width,
               lk_store(row_in(job, job->out, y, is_bf16), x * LK_LANES, lanes_in(job, x, width),
                        sums[y][x]));
}

LK_INLINE void prefetch_tile(const lk_block *job, lk_grid own, size_t height, size_t width) {
  size_t step = own.start.is_bf16 ? 2 * LK_LANES : 4 * LK_LANES;
  LK_EACH_CELL(height, width,
               __builtin_prefetch(row_in(job, own, y, own.start.is_bf16).data + x * step))
}

/* `height` rows by `width` vectors cover the tile. */
LK_INLINE void multiply_tile(const lk_block *job, size_t height, size_t width, bool is_bf16) {
  prefetch_tile(job, job->out, height, width);
  if (job->addend.start.data && job->addend.start.data != job->out.start.data)
    prefetch_tile(job, job->addend, height, width);
  const char *rows[LK_STRIP_ROWS];
  tile_sums sums;
  LK_EACH_CELL(height, width, rows[y] = job->a + LK_MIN(y, job->rows - 1) * job->a_pitch,
               sums[y][x] = lk_splat(0))
  if (job->bias)
    LK_EACH_CELL(height, width,
                 sums[y][x] =
                     y ? sums[0][x]
                       : lk_load(lk_fp32(job->bias), x * LK_LANES, lanes_in(job, x, width)))
  lk_lookahead ahead = *job->ahead;
  size_t word = 0;
  for (; ahead.runs && word + 2 <= job->words; word += 2) {
    lk_look_ahead(&ahead);
    add_word(sums, rows, word, job->panel, height, width, is_bf16);
    add_word(sums, rows, word + 1, job->panel, height, width, is_bf16);
  }
  *job->ahead = ahead;
  for (; word < job->words; word++)
    add_word(sums, rows, word, job->panel, height, width, is_bf16);
  const lk_block own = *job; /* No store can change a copy. */
  if (is_bf16 && own.addend.start.data && own.addend.start.is_bf16) {
    add_addend(&own, sums, height, width, true);
  } else if (own.addend.start.data) {
    add_addend(&own, sums, height, width, false);
  }
  if (is_bf16 && own.out.start.is_bf16) {
    store_sums(&own, sums, height, width, true);
  } else {
    store_sums(&own, sums, height, width, false);
  }
}

LK_INLINE void multiply_panel(const lk_block *job, size_t height, bool is_bf16) {
  size_t width = lk_ceil_div(job->columns, LK_LANES);
  if (width == LK_PANEL_VECTORS) {
    multiply_tile(job, height, LK_PANEL_VECTORS, is_bf16);
  } else if (width == 1) {
    multiply_tile(job, height, 1, is_bf16);
  } else if (LK_PANEL_VECTORS > 2) {
    if (width == 2) multiply_tile(job, height, 2, is_bf16);
    if (width == 3) multiply_tile(job, height, LK_PANEL_VECTORS - 1, is_bf16);
  }
}

/* What is prefetched, the most urgent first. */
enum { NEXT_STRIP, NEXT_COLUMNS, NEXT_ROWS, LOOKAHEADS };

/* Tiles are inline, so that their blocks stay in registers. Passing one through memory waits for
 * the stores of the tile before, and that costs as much as 30 words. */
LK_INLINE void multiply_strip(const lk_block *block, size_t row, size_t height, lk_lookahead *ahead,
                              bool is_bf16) {
  for (size_t column = 0; column < block->columns; column += LK_PANEL) {
    lk_block job = lk_part_of_block(block, row, column, LK_STRIP_ROWS, LK_PANEL);
    job.ahead = &ahead[ahead[NEXT_COLUMNS].runs ? NEXT_COLUMNS : NEXT_ROWS];
    if (ahead[NEXT_STRIP].runs) job.ahead = &ahead[NEXT_STRIP];
    multiply_panel(&job, height, is_bf16);
  }
}

LK_INLINE void multiply_any(const lk_block *block, size_t row, lk_lookahead *ahead, bool is_bf16) {
  if (block->rows - row > 4) {
    multiply_strip(block, row, LK_STRIP_ROWS, ahead, is_bf16);
  } else if (block->rows - row > 2) {
    multiply_strip(block, row, 4, ahead, is_bf16);
  } else {
    multiply_strip(block, row, 2, ahead, is_bf16);
  }
}

static __attribute__((noinline)) void run_strip(const lk_block *block, size_t row,
                                                lk_lookahead *ahead, bool is_bf16) {
#ifdef __AVX512BF16__
  if (is_bf16) {
    multiply_any(block, row, ahead, true);
    return;
  }
#endif
  multiply_any(block, row, ahead, false);
}

/* ---- Blocks ---- */

typedef struct position {
  size_t row, depth, column;
} position;

/* The depth changes second. Past the end, `row` is too large. */
static position following(const lk_multiplier *plan, const lk_factors *all, position own) {
  position next = {own.row + plan->block_rows, own.depth + plan->block_depth,
                   own.column + plan->block_columns};
  bool has_depth = next.depth < (size_t)plan->a.columns;
  if (plan->holds_b) {
    if (next.row < all->rows) return (position){next.row, own.depth, own.column};
    if (has_depth) return (position){0, next.depth, own.column};
    return next.column < all->columns ? (position){0, 0, next.column} : next;
  }
  if (next.column < all->columns) return (position){own.row, own.depth, next.column};
  return has_depth ? (position){own.row, next.depth, 0} : (position){next.row, 0, 0};
}

static bool is_new_a(const lk_multiplier *plan, position own) {
  return plan->holds_b || own.column == 0;
}

static bool is_new_b(const lk_multiplier *plan, position own) {
  return !plan->holds_b || own.row == 0;
}

static lk_lines lines_of(lk_matrix m, const void *data, lk_range lines, lk_range depth) {
  lk_floats start = {(char *)data, m.dtype == LK_BF16};
  int64_t place = (int64_t)lines.begin * m.row_stride + (int64_t)depth.begin * m.column_stride;
  return (lk_lines){lk_skip(start, place), lk_range_size(lines), lk_range_size(depth), m.row_stride,
                    m.columns == 1 && m.row_stride != 1 ? 1 : m.column_stride};
}

static lk_lookahead lookahead_of(const lk_lines *lines) {
  size_t size = lines->start.is_bf16 ? 2 : 4;
  if (lines->depth_stride == 1)
    return (lk_lookahead){lines->start.data, 0, lines->depth * size, lines->count,
                          lines->stride * (int64_t)size};
  return (lk_lookahead){lines->start.data, 0, lines->count * size, lines->depth,
                        lines->depth_stride * (int64_t)size};
}

static lk_lines rows_of(const lk_multiplier *plan, const lk_factors *all, position own) {
  return lines_of(plan->a, all->a, lk_up_to(own.row, plan->block_rows, all->rows),
                  lk_up_to(own.depth, plan->block_depth, (size_t)plan->a.columns));
}

static lk_lines columns_of(const lk_multiplier *plan, const lk_factors *all, position own) {
  return lines_of(lk_transposed(plan->b), all->b,
                  lk_up_to(own.column, plan->block_columns, all->columns),
                  lk_up_to(own.depth, plan->block_depth, (size_t)plan->a.columns));
}

static const lk_real *panels_at(const lk_multiplier *plan, const lk_factors *all, position own) {
  return all->panels + own.column / plan->panel_width * all->panel_pitch +
         lk_words_in(own.depth, plan->a.dtype == LK_BF16) * plan->panel_width / LK_LANES;
}

static lk_lookahead lookahead_of_columns(const lk_multiplier *plan, const lk_factors *all,
                                         position own) {
  lk_lines columns = columns_of(plan, all, own);
  if (!all->panels) return lookahead_of(&columns);
  size_t words = lk_words_in(columns.depth, columns.start.is_bf16);
  return (lk_lookahead){
      (const char *)panels_at(plan, all, own), 0, words * plan->panel_width * sizeof(float),
      lk_ceil_div(columns.count, plan->panel_width), (int64_t)(all->panel_pitch * sizeof(lk_real))};
}

/* What a block's tiles share. Sums wait for the next depth in c, or in scratch if c is bf16. */
static lk_block corner_of(const lk_multiplier *plan, const lk_factors *all, position own,
                          char *scratch) {
  bool is_low = plan->c.dtype == LK_BF16;
  lk_grid c = lk_moved((lk_grid){{all->c, is_low}, plan->c.row_stride}, own.row, own.column);
  lk_grid sums =
      lk_moved((lk_grid){{scratch + plan->sums_at, false}, plan->c.columns}, 0, own.column);
  if (!is_low) sums = c;
  lk_block corner = {.panel = (const lk_real *)scratch,
                     .panel_pitch = plan->panel_pitch,
                     .addend = sums,
                     .out = sums};
  if (all->panels) {
    corner.panel_pitch = all->panel_pitch;
    corner.panel = panels_at(plan, all, own);
  }
  if (own.depth + plan->block_depth >= (size_t)plan->a.columns) {
    corner.out = c;
    corner.totals = all->totals ? all->totals + own.column : NULL;
  }
  if (own.depth > 0) return corner;
  corner.addend = lk_moved((lk_grid){{(char *)all->addend, is_low}, c.pitch}, own.row, own.column);
  corner.bias = all->bias ? all->bias + own.column : NULL;
  return corner;
}

static void multiply_block(const lk_multiplier *plan, const lk_block *corner, lk_lookahead *ahead) {
  size_t tallied = 0;
  for (size_t row = 0; row < corner->rows; row += LK_STRIP_ROWS) {
    size_t next = row + LK_STRIP_ROWS;
    ahead[NEXT_STRIP].runs = 0;
    if (!plan->packs_a && corner->rows > MOST_CACHED_ROWS && next < corner->rows)
      ahead[NEXT_STRIP] =
          (lk_lookahead){corner->a + next * corner->a_pitch, 0, 4 * corner->words,
                         LK_MIN(corner->rows - next, LK_STRIP_ROWS), (int64_t)corner->a_pitch};
    run_strip(corner, row, ahead, plan->a.dtype == LK_BF16);
    if (corner->totals && (next >= corner->rows || next - tallied >= LK_TALLY_PIXELS)) {
      lk_tally(corner->totals, lk_moved(corner->out, tallied, 0).start, (size_t)corner->out.pitch,
               LK_MIN(next, corner->rows) - tallied, corner->columns);
      tallied = next;
    }
  }
}

#ifdef __AMX_BF16__
static void multiply_block_with_amx(const lk_multiplier *plan, lk_block *corner, lk_real *room,
                                    lk_lookahead *ahead) {
  enum { LEAST_COLD_ROWS = 128, LEAST_STREAMED_BYTES = 1 << 20 };
  size_t c_bytes = (size_t)(plan->c.rows * plan->c.columns) * lk_dtype_size(plan->c.dtype);
  bool has_whole_lines = (uintptr_t)corner->out.start.data % sizeof(lk_real) == 0 &&
                         corner->out.pitch % LK_LANES == 0 && corner->columns % LK_LANES == 0;
  corner->edge = plan->packs_a ? NULL : room;
  corner->is_cold = plan->c.rows >= LEAST_COLD_ROWS;
  corner->streams = plan->c.dtype == LK_F32 && c_bytes >= LEAST_STREAMED_BYTES && has_whole_lines &&
                    plan->block_depth >= (size_t)plan->a.columns && !corner->addend.start.data &&
                    !corner->totals;
  lk_multiply_with_amx(corner, ahead);
}
#endif

static void multiply_blocks(const lk_multiplier *plan, const lk_factors *factors, char *scratch) {
  lk_real *packed_rows = (lk_real *)(scratch + plan->rows_at);
  for (position own = {0}, next; own.row < factors->rows; own = next) {
    lk_lines a = rows_of(plan, factors, own);
    lk_lines b = columns_of(plan, factors, own);
    if (plan->packs_a && is_new_a(plan, own)) lk_pack_rows(&a, packed_rows, plan->row_pitch);
    if (!factors->panels && is_new_b(plan, own))
      lk_pack_panels(&b, (lk_real *)scratch, plan->panel_pitch);

    lk_lookahead ahead[LOOKAHEADS] = {0};
    next = following(plan, factors, own);
    if (next.row < factors->rows) {
      lk_lines next_a = rows_of(plan, factors, next);
      if (is_new_b(plan, next)) ahead[NEXT_COLUMNS] = lookahead_of_columns(plan, factors, next);
      if (plan->packs_a && is_new_a(plan, next)) ahead[NEXT_ROWS] = lookahead_of(&next_a);
    }
    lk_block corner = corner_of(plan, factors, own, scratch);
    corner.a = plan->packs_a ? (char *)packed_rows : a.start.data;
    corner.a_pitch = plan->packs_a ? plan->row_pitch * sizeof(lk_real)
                                   : (size_t)a.stride * lk_dtype_size(plan->a.dtype);
    corner.rows = a.count;
    corner.columns = b.count;
    corner.words = lk_words_in(a.depth, a.start.is_bf16);
#ifdef __AMX_BF16__
    if (plan->uses_amx) multiply_block_with_amx(plan, &corner, packed_rows, &ahead[NEXT_COLUMNS]);
#endif
    if (!plan->uses_amx) multiply_block(plan, &corner, ahead);
  }
}

void lk_multiply(const lk_multiplier *plan, const lk_factors *factors, char *scratch) {
#ifdef __AMX_BF16__
  if (plan->uses_amx) {
    lk_claim_tiles(LK_TILE_SIDE);
    multiply_blocks(plan, factors, scratch);
    lk_release_tiles();
    return;
  }
#endif
  multiply_blocks(plan, factors, scratch);
}

/* Sums that wait for the next depth need more digits than c has. */
static bool keeps_sums(const lk_multiplier *plan) {
  return plan->c.dtype == LK_BF16 && plan->block_depth < (size_t)plan->a.columns;
}

static void cut_for_vectors(lk_multiplier *plan, size_t depth_words) {
  size_t words =
      lk_even_block(depth_words, plan->packs_a ? DEEPEST_PACKED : DEEPEST_IN_PLACE, LK_LANES);
  plan->block_depth = plan->a.dtype == LK_BF16 ? 2 * words : words;
  plan->block_columns = lk_even_block((size_t)plan->c.columns, PANEL_BLOCK_WORDS / words, LK_PANEL);
  size_t rows = (size_t)plan->c.rows;
  size_t most_rows = plan->packs_a || keeps_sums(plan) ? ROW_BLOCK_WORDS / words : rows;
  plan->block_rows = lk_even_block(rows, most_rows, LK_STRIP_ROWS);
}

/* AMX outruns the third-level cache. So one factor's block is as large as the second can hold, and
 * the other's pass by in small ones. A strip that is read in place fills the first. */
static void cut_for_amx(lk_multiplier *plan, size_t depth_words) {
  enum { STRIP_WORDS = 384, LONGEST_UNCUT = 512, HELD_WORDS = 192 << 10, PASSING_WORDS = 64 << 10 };
  enum { LEAST_ROWS = 512, MOST_SUMS = 1 << 20 };
  size_t rows = (size_t)plan->c.rows;
  size_t columns = (size_t)plan->c.columns;
  size_t deepest = plan->packs_a ? DEEPEST_PACKED : STRIP_WORDS;
  if (!plan->packs_a && depth_words <= LONGEST_UNCUT) deepest = depth_words;
  size_t words = lk_even_block(depth_words, deepest, LK_LANES);
  plan->block_depth = 2 * words;
  size_t held = HELD_WORDS / words;
  size_t passing = PASSING_WORDS / words;
  plan->holds_b = plan->packs_a && !keeps_sums(plan) && rows > columns;
  size_t most_rows = keeps_sums(plan) ? LK_MAX(MOST_SUMS / columns, LEAST_ROWS) : rows;
  if (plan->packs_a) most_rows = plan->holds_b ? passing : held;
  bool passes_b = plan->packs_a && !plan->holds_b;
  plan->block_rows = lk_even_block(rows, most_rows, LK_AMX_SIDE);
  plan->block_columns = lk_even_block(columns, passes_b ? passing : held, LK_AMX_SIDE);
}

/* Vectors read a in whole words, and tiles in whole cache lines. */
static bool reads_in_place(lk_matrix a, bool uses_amx) {
  if (a.column_stride != 1) return false;
  if (uses_amx)
    return a.columns % LK_TILE_DEPTH == 0 && a.row_stride % LK_TILE_DEPTH == 0 && a.row_stride > 0;
  return a.dtype != LK_BF16 || a.columns % 2 == 0;
}

lk_multiplier lk_multiplier_for(lk_matrix a, lk_matrix b, lk_matrix c) {
  bool is_bf16 = a.dtype == LK_BF16;
  size_t depth = (size_t)a.columns;
  lk_multiplier plan = {a, b, c, .uses_amx = lk_multiplies_with_amx(a.dtype),
                        .panel_width = lk_panel_width(is_bf16)};
  plan.packs_a = !reads_in_place(a, plan.uses_amx);
  if (plan.uses_amx) cut_for_amx(&plan, lk_words_in(depth, is_bf16));
  if (!plan.uses_amx) cut_for_vectors(&plan, lk_words_in(depth, is_bf16));
  size_t words = lk_words_in(plan.block_depth, is_bf16);
  /* An odd pitch spreads the rows over the cache's sets. */
  plan.row_pitch = words / LK_LANES | 1;
  plan.panel_pitch = lk_panel_pitch(words, is_bf16);
  plan.rows_at = plan.block_columns / plan.panel_width * plan.panel_pitch * sizeof(lk_real);
  size_t packed_rows = plan.uses_amx ? LK_AMX_SIDE : 0;
  if (plan.packs_a) packed_rows = lk_round_up(plan.block_rows, LK_LANES);
  plan.sums_at = plan.rows_at + packed_rows * plan.row_pitch * sizeof(lk_real);
  plan.scratch_bytes =
      plan.sums_at + (keeps_sums(&plan) ? plan.block_rows * (size_t)c.columns * sizeof(float) : 0);
  return plan;
}
