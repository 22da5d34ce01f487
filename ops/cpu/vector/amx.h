/* AMX's eight tile registers, each of 16 rows of 16 words. Tiles 0 to 3 hold sums, and the others
 * factors: words of a's rows, and words of b's columns as a panel has them.
 *
 * Linux grants a process these registers on request. oneDNN asks before it reports AMX. */
#ifndef LK_OPS_CPU_VECTOR_AMX_H
#define LK_OPS_CPU_VECTOR_AMX_H

#include "ops/cpu/vector/multiply.h"

/* Four tiles make a square of sums. */
enum { LK_TILE_SIDE = 16, LK_TILE_DEPTH = 2 * LK_TILE_SIDE, LK_AMX_SIDE = 2 * LK_TILE_SIDE };
enum { LK_TILE_ROW_BYTES = 64, LK_TILE_BYTES = LK_TILE_SIDE * LK_TILE_ROW_BYTES };

#ifdef __AMX_BF16__

/* GCC does not know that the tile instructions touch memory. */
LK_INLINE void lk_tile_fence(void) {
  __asm__ volatile("" ::: "memory");
}

/* A product of two tiles then sums over `words`. Tiles 4 and 5 are a's, and 6 and 7 b's. */
LK_INLINE void lk_claim_tiles(size_t words) {
  const uint16_t whole = LK_TILE_ROW_BYTES;
  const uint16_t of_a = (uint16_t)(words * sizeof(float));
  const uint8_t side = LK_TILE_SIDE;
  const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } layout = {.palette = 1,
              .row_bytes = {whole, whole, whole, whole, of_a, of_a, whole, whole},
              .rows = {side, side, side, side, side, side, (uint8_t)words, (uint8_t)words}};
  __asm__ volatile("ldtilecfg %0" ::"m"(layout) : "memory");
}

/* The system then need not save them when it switches threads. */
LK_INLINE void lk_release_tiles(void) {
  _tile_release();
  lk_tile_fence();
}

LK_INLINE void lk_clear_sums(void) {
  lk_tile_fence();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
}

/* A square of sums in rows `pitch` floats apart. */
LK_INLINE void lk_load_square(const float *from, size_t pitch) {
  lk_tile_fence();
  _tile_loadd(0, from, pitch * sizeof *from);
  _tile_loadd(1, from + LK_TILE_SIDE, pitch * sizeof *from);
  _tile_loadd(2, from + LK_TILE_SIDE * pitch, pitch * sizeof *from);
  _tile_loadd(3, from + LK_TILE_SIDE * pitch + LK_TILE_SIDE, pitch * sizeof *from);
}

LK_INLINE void lk_store_square(float *to, size_t pitch) {
  lk_tile_fence();
  _tile_stored(0, to, pitch * sizeof *to);
  _tile_stored(1, to + LK_TILE_SIDE, pitch * sizeof *to);
  _tile_stored(2, to + LK_TILE_SIDE * pitch, pitch * sizeof *to);
  _tile_stored(3, to + LK_TILE_SIDE * pitch + LK_TILE_SIDE, pitch * sizeof *to);
  lk_tile_fence();
}

/* A factor's two tiles, in bytes. With `second` 0, the sums that it would go into are left out. */
typedef struct lk_tile_pair {
  const char *first;
  size_t second, pitch;
} lk_tile_pair;

/* With `passes_b`, b does not push a out of the first-level cache. */
LK_INLINE void lk_add_to_square(lk_tile_pair a, lk_tile_pair b, bool passes_b) {
  _tile_loadd(4, a.first, a.pitch);
  if (passes_b) _tile_stream_loadd(6, b.first, b.pitch);
  if (!passes_b) _tile_loadd(6, b.first, b.pitch);
  _tile_dpbf16ps(0, 4, 6);
  if (b.second) {
    if (passes_b) _tile_stream_loadd(7, b.first + b.second, b.pitch);
    if (!passes_b) _tile_loadd(7, b.first + b.second, b.pitch);
    _tile_dpbf16ps(1, 4, 7);
  }
  if (a.second) {
    _tile_loadd(5, a.first + a.second, a.pitch);
    _tile_dpbf16ps(2, 5, 6);
    if (b.second) _tile_dpbf16ps(3, 5, 7);
  }
}

/* Four tiles of a, `a.second` apart, by one of b. */
LK_INLINE void lk_add_to_column(lk_tile_pair a, lk_tile_pair b) {
  _tile_loadd(6, b.first, b.pitch);
  _tile_loadd(4, a.first, a.pitch);
  _tile_dpbf16ps(0, 4, 6);
  _tile_loadd(5, a.first + a.second, a.pitch);
  _tile_dpbf16ps(1, 5, 6);
  _tile_loadd(4, a.first + 2 * a.second, a.pitch);
  _tile_dpbf16ps(2, 4, 6);
  _tile_loadd(5, a.first + 3 * a.second, a.pitch);
  _tile_dpbf16ps(3, 5, 6);
}

/* As rows of one vector. */
LK_INLINE void lk_store_column(float *to) {
  const size_t floats = LK_TILE_BYTES / sizeof *to;
  lk_tile_fence();
  _tile_stored(0, to, LK_TILE_ROW_BYTES);
  _tile_stored(1, to + floats, LK_TILE_ROW_BYTES);
  _tile_stored(2, to + 2 * floats, LK_TILE_ROW_BYTES);
  _tile_stored(3, to + 3 * floats, LK_TILE_ROW_BYTES);
  lk_tile_fence();
}

#endif

#endif
