/* A block of a bf16 product on AMX. A strip of a stays in the first-level cache, and the panels
 * pass by. The vector units have little to do meanwhile, so between the steps of one square they
 * finish the square before it, and ask for what the next strip and the next block will touch. */
#include "ops/cpu/vector/multiply_block.h"
#include "ops/cpu/vector/tally.h"

#ifdef __AMX_BF16__

/* ---- Prefetching ---- */

enum { SPARE_LINES_PER_STEP = 4 };
enum { NEXT_A, NEXT_ADDEND, NEXT_OUT, NEXT_BLOCK, NEXT_BLOCK_OF_A, FETCHES };

static lk_lookahead rows_ahead(lk_grid grid, size_t row, size_t rows, size_t columns) {
  if (!grid.start.data) return (lk_lookahead){0};
  size_t size = grid.start.is_bf16 ? 2 : 4;
  return (lk_lookahead){lk_moved(grid, row, 0).start.data, 0, columns * size, rows,
                        grid.pitch * (int64_t)size};
}

/* Lists what to ask for during the strip from `row`, evenly over its steps. */
static lk_fetcher plan_fetches(const lk_block *block, size_t row, lk_lookahead *ahead,
                               lk_lookahead *list) {
  memset(list, 0, FETCHES * sizeof *list);
  size_t next = row + LK_AMX_SIDE;
  if (next < block->rows && block->is_cold) {
    size_t rows = LK_MIN(block->rows - next, LK_AMX_SIDE);
    if (block->edge)
      list[NEXT_A] = (lk_lookahead){block->a + next * block->a_pitch, 0,
                                    block->words * sizeof(float), rows, (int64_t)block->a_pitch};
    if (block->addend.start.data != block->out.start.data)
      list[NEXT_ADDEND] = rows_ahead(block->addend, next, rows, block->columns);
    if (!block->streams) list[NEXT_OUT] = rows_ahead(block->out, next, rows, block->columns);
  }
  /* What memory cannot bring meanwhile would only hold the tiles up. */
  size_t steps = lk_ceil_div(block->columns, LK_AMX_SIDE) * lk_ceil_div(block->words, LK_TILE_SIDE);
  size_t spare = steps * SPARE_LINES_PER_STEP * LK_LINE;
  for (int i = 0; i < 2; i++) {
    size_t turns = LK_MAX(lk_ceil_div(block->rows - row, LK_AMX_SIDE),
                          ahead[i].runs * ahead[i].run_bytes / spare);
    list[NEXT_BLOCK + i] = lk_take_share(&ahead[i], turns);
  }
  return lk_fetcher_of(list, FETCHES, steps);
}

/* ---- Finishing a square ---- */

/* The rows of a square that are not stored yet. */
typedef struct unfinished {
  const lk_real *sums;
  size_t rows;
  __mmask32 columns;
  lk_real bias[2];
  char *addend, *out;
} unfinished;

/* How all of a block's squares are finished. */
typedef struct finishing {
  bool is_bf16, streams, starts_from_addend,
      ends_with_addend; /* Constants of each compiled case. */
  bool addend_is_bf16;
  int64_t addend_pitch, out_pitch; /* In bytes. */
} finishing;

LK_INLINE lk_real half_row(const char *row, size_t half, __mmask32 columns, bool is_bf16) {
  __mmask16 lanes = (__mmask16)(columns >> half * LK_LANES);
  if (!is_bf16) return _mm512_maskz_loadu_ps(lanes, row + half * sizeof(lk_real));
  __m256i halves = _mm256_maskz_loadu_epi16(lanes, row + half * sizeof(lk_halves));
  return (lk_real)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
}

LK_INLINE void finish_rows(unfinished *own, size_t most, finishing how) {
  size_t count = LK_MIN(own->rows, most);
  own->rows -= count;
  for (size_t row = 0; row < count; row++) {
    lk_real left = own->sums[0] + own->bias[0];
    lk_real right = own->sums[1] + own->bias[1];
    if (how.ends_with_addend) {
      left += half_row(own->addend, 0, own->columns, how.addend_is_bf16);
      right += half_row(own->addend, 1, own->columns, how.addend_is_bf16);
      own->addend += how.addend_pitch;
    }
    float *floats = (float *)own->out;
    if (how.is_bf16) {
      _mm512_mask_storeu_epi16(own->out, own->columns, (__m512i)_mm512_cvtne2ps_pbh(right, left));
    } else if (how.streams) {
      _mm512_stream_ps(floats, left);
      if (own->columns >> LK_LANES) _mm512_stream_ps(floats + LK_LANES, right);
    } else {
      _mm512_mask_storeu_ps(floats, (__mmask16)own->columns, left);
      _mm512_mask_storeu_ps(floats + LK_LANES, (__mmask16)(own->columns >> LK_LANES), right);
    }
    own->sums += 2;
    own->out += how.out_pitch;
  }
}

LK_INLINE unfinished square_at(const lk_block *block, size_t row, size_t column, const void *sums) {
  size_t columns = LK_MIN(block->columns - column, LK_AMX_SIDE);
  unfinished own = {.sums = sums,
                    .rows = LK_MIN(block->rows - row, LK_AMX_SIDE),
                    .columns = (__mmask32)((1ULL << columns) - 1),
                    .addend = lk_moved(block->addend, row, column).start.data,
                    .out = lk_moved(block->out, row, column).start.data};
  for (size_t half = 0; block->bias && half < 2; half++)
    own.bias[half] = half_row((const char *)(block->bias + column), half, own.columns, false);
  return own;
}

/* ---- Strips ---- */

/* A ragged square starts from a copy. Adding it at the end would round a row by where it lies. */
static void load_ragged_addend(const lk_block *block, size_t row, size_t column) {
  lk_real copy[LK_AMX_SIDE][2] = {0};
  unfinished own = square_at(block, row, column, NULL);
  for (size_t y = 0; y < own.rows; y++) {
    const char *from = lk_moved(block->addend, row + y, column).start.data;
    for (size_t half = 0; half < 2; half++)
      copy[y][half] = half_row(from, half, own.columns, false);
  }
  lk_load_square((const float *)copy, LK_AMX_SIDE);
  lk_tile_fence();
}

/* Tiles take whole rows, so a ragged strip is copied where there is room after it. */
static lk_tile_pair strip_at(const lk_block *block, size_t row) {
  size_t rows = LK_MIN(block->rows - row, LK_AMX_SIDE);
  lk_tile_pair strip = {block->a + row * block->a_pitch, 0, block->a_pitch};
  if (block->edge && rows % LK_TILE_SIDE) {
    size_t vectors = block->words / LK_LANES;
    lk_lines lines = {
        {(char *)strip.first, true}, rows, 2 * block->words, (int64_t)strip.pitch / 2, 1};
    lk_pack_rows(&lines, block->edge, vectors);
    strip = (lk_tile_pair){(const char *)block->edge, 0, vectors * sizeof(lk_real)};
  }
  if (rows > LK_TILE_SIDE) strip.second = LK_TILE_SIDE * strip.pitch;
  return strip;
}

LK_INLINE void multiply_strip(const lk_block *block, size_t row, lk_fetcher fetches, float *sums,
                              unfinished *before, finishing how) {
  const lk_tile_pair strip = strip_at(block, row);
  const size_t steps = lk_ceil_div(block->words, LK_TILE_SIDE);
  const size_t rows_per_step = lk_ceil_div(LK_AMX_SIDE, steps);
  /* Whole squares in fp32 need no vectors. */
  const bool is_direct = !how.is_bf16 && !how.streams && !block->bias && !how.ends_with_addend &&
                         row + LK_AMX_SIDE <= block->rows;
  for (size_t column = 0; column < block->columns; column += LK_AMX_SIDE) {
    bool is_whole = is_direct && column + LK_AMX_SIDE <= block->columns;
    if (!how.starts_from_addend) {
      lk_clear_sums();
    } else if (is_whole) {
      lk_load_square((float *)lk_moved(block->addend, row, column).start.data,
                     (size_t)block->addend.pitch);
    } else {
      load_ragged_addend(block, row, column);
    }
    lk_tile_pair a = strip;
    lk_tile_pair b = {(const char *)(block->panel + column / LK_TILE_SIDE * block->panel_pitch), 0,
                      LK_TILE_ROW_BYTES};
    if (column + LK_TILE_SIDE < block->columns) b.second = block->panel_pitch * sizeof(lk_real);
    for (size_t step = 0; step < steps; step++) {
      lk_add_to_square(a, b, true);
      a.first += LK_TILE_ROW_BYTES;
      b.first += LK_TILE_BYTES;
      lk_fetch_some(&fetches);
      finish_rows(before, rows_per_step, how);
    }
    if (is_whole) {
      lk_store_square((float *)lk_moved(block->out, row, column).start.data,
                      (size_t)block->out.pitch);
    } else {
      lk_store_square(sums, LK_AMX_SIDE);
      *before = square_at(block, row, column, sums);
    }
  }
}

LK_INLINE void multiply_strips(const lk_block *whole, lk_lookahead *ahead, finishing how) {
  const lk_block block = *whole; /* No store can change a copy. */
  _Alignas(lk_real) float sums[LK_AMX_SIDE * LK_AMX_SIDE];
  how.addend_is_bf16 = how.ends_with_addend && block.addend.start.is_bf16;
  how.addend_pitch = block.addend.pitch * (how.addend_is_bf16 ? 2 : 4);
  how.out_pitch = block.out.pitch * (how.is_bf16 ? 2 : 4);
  unfinished before = {0};
  size_t tallied = 0;
  for (size_t row = 0; row < block.rows; row += LK_AMX_SIDE) {
    lk_lookahead list[FETCHES];
    multiply_strip(&block, row, plan_fetches(whole, row, ahead, list), sums, &before, how);
    size_t done = LK_MIN(row + LK_AMX_SIDE, block.rows);
    bool tallies = block.totals && (done == block.rows || done - tallied >= LK_TALLY_PIXELS);
    if (tallies || done == block.rows) finish_rows(&before, LK_AMX_SIDE, how);
    if (!tallies) continue;
    lk_tally(block.totals, lk_moved(block.out, tallied, 0).start, (size_t)block.out.pitch,
             done - tallied, block.columns);
    tallied = done;
  }
}

void lk_multiply_with_amx(const lk_block *block, lk_lookahead *ahead) {
  bool is_bf16 = block->out.start.is_bf16;
  bool has_addend = block->addend.start.data != NULL;
  if (has_addend && is_bf16) {
    multiply_strips(block, ahead, (finishing){.is_bf16 = true, .ends_with_addend = true});
  } else if (has_addend && (block->bias || block->addend.start.is_bf16)) {
    multiply_strips(block, ahead, (finishing){.ends_with_addend = true});
  } else if (has_addend) {
    multiply_strips(block, ahead, (finishing){.starts_from_addend = true});
  } else if (is_bf16) {
    multiply_strips(block, ahead, (finishing){.is_bf16 = true});
  } else if (block->streams) {
    multiply_strips(block, ahead, (finishing){.streams = true});
    _mm_sfence(); /* Nothing else orders streaming stores. */
  } else {
    multiply_strips(block, ahead, (finishing){0});
  }
}

#endif
