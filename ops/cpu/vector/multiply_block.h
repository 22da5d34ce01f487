/* One block of a matrix product, as the vector registers or the tile registers take it. */
#ifndef LK_OPS_CPU_VECTOR_MULTIPLY_BLOCK_H
#define LK_OPS_CPU_VECTOR_MULTIPLY_BLOCK_H

#include "ops/cpu/vector/amx.h"
#include "ops/cpu/vector/lookahead.h"

/* Rows of floats; `start.data` may be NULL. */
typedef struct lk_grid {
  lk_floats start;
  int64_t pitch;
} lk_grid;

static inline lk_grid lk_moved(lk_grid own, size_t row, size_t column) {
  if (own.start.data) own.start = lk_skip(own.start, (int64_t)row * own.pitch + (int64_t)column);
  return own;
}

/* Packed columns of b, the rows of a that meet them, and where their products go. */
typedef struct lk_block {
  const char *a;
  size_t a_pitch; /* In bytes. */
  const lk_real *panel;
  size_t panel_pitch, rows, columns, words;
  const float *bias;
  lk_grid addend, out;
  lk_lookahead *ahead;
  double *totals; /* If set, `out` is tallied there. */
  /* Only for AMX. */
  lk_real *edge; /* If a is not packed, room for one strip of it. */
  bool is_cold;  /* The strips are worth prefetching. */
  bool streams;  /* `out` is whole cache lines of fp32, which go past the cache. */
} lk_block;

/* Up to `rows` by `columns` of it, within one panel. */
LK_INLINE lk_block lk_part_of_block(const lk_block *block, size_t row, size_t column, size_t rows,
                                    size_t columns) {
  lk_block part = *block;
  part.a += row * block->a_pitch;
  part.panel += column / LK_PANEL * block->panel_pitch + column % LK_PANEL / LK_LANES;
  part.rows = LK_MIN(block->rows - row, rows);
  part.columns = LK_MIN(block->columns - column, columns);
  part.bias = block->bias ? block->bias + column : NULL;
  part.addend = lk_moved(block->addend, row, column);
  part.out = lk_moved(block->out, row, column);
  return part;
}

/* The caller has claimed whole tiles. `ahead` holds two. */
void lk_multiply_with_amx(const lk_block *block, lk_lookahead *ahead);

#endif
