/* Which rows the ops on ragged tensors read. They take offsets that have been checked. */
#ifndef LK_OPS_SHARED_SEQUENCES_H
#define LK_OPS_SHARED_SEQUENCES_H

#include <stdbool.h>
#include <stdint.h>

enum { LK_NO_ROW = -1 };

typedef enum lk_row_move { LK_PADDING, LK_UNPADDING, LK_SPREADING } lk_row_move;
typedef enum lk_row_choice { LK_ALL_ROWS, LK_FIRST_ROW, LK_LAST_ROW } lk_row_choice;

typedef struct lk_sequences {
  int64_t count, length; /* Of the sequences, and of a padded one. */
  int64_t rows, width;   /* The output's. */
  lk_row_move move;
  lk_row_choice choice;
  bool repeats; /* Rows past the last sequence repeat its end. Otherwise they are zeros. */
} lk_sequences;

static inline int64_t lk_first_chosen(lk_row_choice choice, int64_t begin, int64_t end) {
  return choice == LK_LAST_ROW && begin < end ? end - 1 : begin;
}

static inline int64_t lk_end_of_chosen(lk_row_choice choice, int64_t begin, int64_t end) {
  return choice == LK_FIRST_ROW && begin < end ? begin + 1 : end;
}

/* `row` must be below the last offset. */
static inline int64_t lk_sequence_of(const int64_t *offsets, int64_t count, int64_t row) {
  int64_t low = 0;
  for (int64_t high = count; high - low > 1;) {
    int64_t middle = (low + high) / 2;
    if (offsets[middle] <= row) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

/* The input row that output row `row` is a copy of, or LK_NO_ROW. */
static inline int64_t lk_source_row(lk_sequences job, const int64_t *offsets, int64_t row) {
  if (job.move == LK_PADDING) {
    int64_t source = offsets[row / job.length] + row % job.length;
    return source < offsets[row / job.length + 1] ? source : LK_NO_ROW;
  }
  if (row >= offsets[job.count]) row = job.repeats ? offsets[job.count] - 1 : LK_NO_ROW;
  if (row < 0) return LK_NO_ROW;
  int64_t sequence = lk_sequence_of(offsets, job.count, row);
  int64_t begin = offsets[sequence];
  int64_t end = offsets[sequence + 1];
  if (job.move == LK_UNPADDING) return sequence * job.length + row - begin;
  bool is_chosen = row >= lk_first_chosen(job.choice, begin, end) &&
                   row < lk_end_of_chosen(job.choice, begin, end);
  return is_chosen ? sequence : LK_NO_ROW;
}

/* What a list of offsets must keep to. */
typedef struct lk_offset_rule {
  int64_t count, longest, least_end, most_end;
} lk_offset_rule;

#endif
