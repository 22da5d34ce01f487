/* A block of a bf16 product on AMX's tile registers. Each of the eight holds 16 rows of 64 bytes:
 * 0 to 3 a square of sums, 4 and 5 words of a's rows, and 6 and 7 words of b's columns, which a
 * panel already has in the order that the instruction wants.
 *
 * Linux grants a process these registers on request. oneDNN asks before it reports AMX. */
#include "ops/cpu/vector/multiply_block.h"

#ifdef __AMX_BF16__

enum { HALF = LK_AMX_SIDE / 2, PANEL_ROW_BYTES = LK_PANEL_VECTORS * sizeof(lk_real) };
enum { PREFETCHES_PER_STEP = 4 };

static const struct {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
} layout = {.palette = 1,
            .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
            .rows = {16, 16, 16, 16, 16, 16, 16, 16}};

static void load_sums(lk_grid from) {
  int64_t pitch = from.pitch * (int64_t)sizeof(float);
  _tile_loadd(0, from.start.data, pitch);
  _tile_loadd(1, lk_moved(from, 0, HALF).start.data, pitch);
  _tile_loadd(2, lk_moved(from, HALF, 0).start.data, pitch);
  _tile_loadd(3, lk_moved(from, HALF, HALF).start.data, pitch);
}

static void clear_sums(void) {
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

static void store_sums(lk_grid to) {
  int64_t pitch = to.pitch * (int64_t)sizeof(float);
  _tile_stored(0, to.start.data, pitch);
  _tile_stored(1, lk_moved(to, 0, HALF).start.data, pitch);
  _tile_stored(2, lk_moved(to, HALF, 0).start.data, pitch);
  _tile_stored(3, lk_moved(to, HALF, HALF).start.data, pitch);
}

/* Packing fills up to whole registers. Where a square has no second half, the first is repeated. */
static void add_products(const lk_block *square) {
  const char *lower = square->a + (square->rows > HALF ? HALF * square->a_pitch : 0);
  const lk_real *right = square->panel + (square->columns > HALF);
  for (size_t word = 0; word < square->words; word += HALF) {
    _tile_loadd(4, square->a + word * sizeof(float), square->a_pitch);
    _tile_loadd(6, square->panel + word * LK_PANEL_VECTORS, PANEL_ROW_BYTES);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right + word * LK_PANEL_VECTORS, PANEL_ROW_BYTES);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, lower + word * sizeof(float), square->a_pitch);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
    for (int i = 0; i < PREFETCHES_PER_STEP; i++)
      lk_look_ahead(square->ahead);
  }
}

/* For a square at an edge, with a bias, or in bf16. */
static void finish_by_vectors(const lk_block *square) {
  _Alignas(lk_real) float sums[LK_AMX_SIDE][LK_AMX_SIDE];
  store_sums((lk_grid){{(char *)sums, false}, LK_AMX_SIDE});
  for (size_t row = 0; row < square->rows; row++) {
    lk_floats addend = lk_moved(square->addend, row, 0).start;
    LK_EACH_VECTOR(square->columns, {
      lk_real sum = lk_load(lk_fp32(sums[row]), i, n);
      if (square->bias) sum += lk_load(lk_fp32(square->bias), i, n);
      if (addend.data) sum += lk_load(addend, i, n);
      lk_store(lk_moved(square->out, row, 0).start, i, n, sum);
    });
  }
}

static void multiply_square(const lk_block *square) {
  const lk_floats *addend = &square->addend.start;
  bool is_direct = square->rows == LK_AMX_SIDE && square->columns == LK_AMX_SIDE && !square->bias &&
                   !square->out.start.is_bf16 && !(addend->data && addend->is_bf16);
  if (is_direct && addend->data) {
    load_sums(square->addend);
  } else {
    clear_sums();
  }
  add_products(square);
  if (is_direct) {
    store_sums(square->out);
  } else {
    finish_by_vectors(square);
  }
}

void lk_multiply_with_amx(const lk_block *block, lk_lookahead *ahead) {
  __asm__ volatile("" ::: "memory"); /* GCC does not know that a tile's load reads memory. */
  _tile_loadconfig(&layout);
  for (size_t row = 0; row < block->rows; row += LK_AMX_SIDE) {
    for (size_t column = 0; column < block->columns; column += LK_AMX_SIDE) {
      lk_block square = lk_part_of_block(block, row, column, LK_AMX_SIDE, LK_AMX_SIDE);
      square.ahead = ahead[0].runs ? &ahead[0] : &ahead[1];
      multiply_square(&square);
    }
  }
  _tile_release();
}

#endif
