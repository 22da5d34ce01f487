/* Our own matrix product on one thread, c = a * b.
 *
 * It works in words: an fp32, or two bf16 that follow each other along the inner dim. */
#ifndef LK_OPS_CPU_VECTOR_MULTIPLY_H
#define LK_OPS_CPU_VECTOR_MULTIPLY_H

#include "ops/cpu/product.h"
#include "ops/cpu/vector/vector.h"

/* The registers hold this many rows of c, by a panel of columns. */
enum { LK_STRIP_ROWS = 6, LK_PANEL_VECTORS = LK_LANES == 16 ? 4 : 2 };
enum { LK_PANEL = LK_PANEL_VECTORS * LK_LANES };

/* For each y of `height`, and each x of `width`, which must be constants. */
#define LK_EACH_CELL(height, width, ...)                                                           \
  LK_UNROLLED                                                                                      \
  for (size_t y = 0; y < (height); y++) {                                                          \
    LK_UNROLLED                                                                                    \
    for (size_t x = 0; x < (width); x++) {                                                         \
      __VA_ARGS__;                                                                                 \
    }                                                                                              \
  }

/* A part of an operand. Its lines are the rows of a, or the columns of b. One stride is 1. */
typedef struct lk_lines {
  lk_floats start;
  size_t count, depth;
  int64_t stride, depth_stride;
} lk_lines;

static inline size_t lk_words_in(size_t depth, bool is_bf16) {
  return is_bf16 ? (depth + 1) / 2 : depth;
}

LK_INLINE lk_real lk_add_product(lk_real sum, const char *word, lk_real b, bool is_bf16) {
  float a = 0;
  memcpy(&a, word, sizeof a);
#ifdef __AVX512BF16__
  if (is_bf16) return _mm512_dpbf16_ps(sum, (__m512bh)_mm512_set1_ps(a), (__m512bh)b);
#endif
  return sum + a * b;
}

#ifdef __AVX512BF16__
/* Words of `count` bf16 from each of two places. NULL stands for zeros. */
LK_INLINE lk_real lk_load_pairs(const char *first, const char *second, size_t count) {
  __mmask16 lanes = (__mmask16)(LK_BIT(count) - 1);
  __m256i low = first ? _mm256_maskz_loadu_epi16(lanes, first) : _mm256_setzero_si256();
  __m256i high = second ? _mm256_maskz_loadu_epi16(lanes, second) : _mm256_setzero_si256();
  lk_bits in_turns = lk_lane_numbers() * 0x10001U + (LK_LANES << 16);
  __m512i both = _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1);
  return (lk_real)_mm512_permutexvar_epi16((__m512i)in_turns, both);
}
#endif

static inline lk_range lk_up_to(size_t begin, size_t count, size_t end) {
  return (lk_range){begin, LK_MIN(begin + count, end)};
}

/* The size of even blocks of whole `multiple`s, none much above `most`. */
static inline size_t lk_even_block(size_t count, size_t most, size_t multiple) {
  return lk_round_up(lk_ceil_div(count, lk_ceil_div(count, LK_MAX(most, multiple))), multiple);
}

#define lk_pack_rows LK_OF_BUILD(lk_pack_rows)
#define lk_pack_panels LK_OF_BUILD(lk_pack_panels)
#define lk_pack_bands LK_OF_BUILD(lk_pack_bands)
#define lk_pitch_of_panels LK_OF_BUILD(lk_pitch_of_panels)
#define lk_can_multiply LK_OF_BUILD(lk_can_multiply)
#define lk_multiplies_with_amx LK_OF_BUILD(lk_multiplies_with_amx)
#define lk_panel_form_of LK_OF_BUILD(lk_panel_form_of)
#define lk_multiplier_for LK_OF_BUILD(lk_multiplier_for)
#define lk_multiply LK_OF_BUILD(lk_multiply)

bool lk_multiplies_with_amx(lk_dtype dtype);

/* A panel's width in vectors. With AMX it is a tile's, so that each tile is one run of memory. */
static inline size_t lk_panel_vectors(bool is_bf16) {
  return is_bf16 && lk_multiplies_with_amx(LK_BF16) ? 1 : LK_PANEL_VECTORS;
}

static inline size_t lk_panel_width(bool is_bf16) {
  return lk_panel_vectors(is_bf16) * LK_LANES;
}

/* ---- packing.c. These fill up with zeros, to whole vectors on both axes. ---- */

/* Each line becomes a row of words, `pitch` vectors after the one before. */
void lk_pack_rows(const lk_lines *from, lk_real *to, size_t pitch);

/* Each lk_panel_width() lines become a panel, in which the lines' first words come first, and then
 * their second ones. Panels lie `pitch` vectors apart. */
void lk_pack_panels(const lk_lines *from, lk_real *to, size_t pitch);

/* The panels have no gap between them, and no more zeros than fill a vector of words. */
void lk_pack_bands(const lk_bands *bands);

/* The odd count spreads the panels over the cache's sets. */
static inline size_t lk_panel_pitch(size_t words, bool is_bf16) {
  return lk_round_up(words, LK_LANES) * lk_panel_vectors(is_bf16) + 1;
}

/* ---- multiply.c ---- */

bool lk_can_multiply(lk_dtype dtype);
lk_panel_form lk_panel_form_of(lk_dtype dtype);

/* In vectors; 0 for a value that is not in this build's form, or is deeper than `depth` needs. */
size_t lk_pitch_of_panels(const lk_type *panels, int64_t depth);

/* How a product is cut into blocks that stay in cache. c is row-major. */
typedef struct lk_multiplier {
  lk_matrix a, b, c;
  bool packs_a, uses_amx;
  bool holds_b; /* A block of b meets all of a's, and not the other way round. */
  size_t panel_width;
  size_t block_rows, block_columns, block_depth;
  size_t row_pitch, panel_pitch;          /* In vectors. */
  size_t rows_at, sums_at, scratch_bytes; /* The panels come first. */
} lk_multiplier;

lk_multiplier lk_multiplier_for(lk_matrix a, lk_matrix b, lk_matrix c);

typedef struct lk_factors {
  const void *a, *b;
  void *c;
  const float *bias;     /* Per column; may be NULL. */
  const void *addend;    /* Like c, which it may be; may be NULL. */
  size_t rows, columns;  /* Of c, and no more than planned for. */
  const lk_real *panels; /* If set, all of b as lk_pack_panels() left it. */
  size_t panel_pitch;
  double *totals; /* If set, c is tallied there. */
} lk_factors;

void lk_multiply(const lk_multiplier *plan, const lk_factors *factors, char *scratch);

#endif
