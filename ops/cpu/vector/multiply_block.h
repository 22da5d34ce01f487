/* One block of a matrix product, as the vector registers or the tile registers take it. */
#ifndef LK_OPS_CPU_VECTOR_MULTIPLY_BLOCK_H
#define LK_OPS_CPU_VECTOR_MULTIPLY_BLOCK_H

#include "ops/cpu/vector/multiply.h"

/* Runs of bytes, a stride apart. */
typedef struct lk_lookahead {
  const char *run;
  size_t done, run_bytes, runs;
  int64_t stride;
} lk_lookahead;

LK_INLINE void lk_look_ahead(lk_lookahead *own) {
  enum { LINE = 64 };
  if (own->runs == 0) return;
  __builtin_prefetch(own->run + own->done, 0, 2);
  own->done += LINE;
  if (own->done < own->run_bytes + LINE - 1) return; /* A run may start within a line. */
  own->done = 0;
  if (--own->runs) own->run += own->stride;
}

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

/* AMX's registers hold a square of sums with this side. */
enum { LK_AMX_SIDE = 32 };

/* The block's a must be packed. `ahead` holds two. */
void lk_multiply_with_amx(const lk_block *block, lk_lookahead *ahead);

#endif
