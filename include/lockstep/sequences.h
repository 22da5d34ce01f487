/* Ragged tensors: sequences of differing lengths, whose rows lie one after another.
 *
 * Each sequence is a sample. Ops that treat each row by itself, such as lk_gather(), lk_linear()
 * and lk_dropout(), apply to `rows` directly. A step rounds the row count up, so ops that combine
 * rows, batch norm among them, are refused there: pool or pad the sequences first. */
#ifndef LOCKSTEP_SEQUENCES_H
#define LOCKSTEP_SEQUENCES_H

#include <lockstep/graph.h>

enum { LK_MAX_LEVELS = 4 };

/* Each level is an int64 vector that starts at 0 and never decreases. It ends at the next level's
 * count of sequences, and the last at the count of rows. Lengths 2, 0, 1 are offsets 0, 2, 2, 3. */
typedef struct lk_ragged {
  lk_value rows;
  int levels;
  lk_value offsets[LK_MAX_LEVELS]; /* The outermost first. */
} lk_ragged;

/* Adds the inputs `name`, whose axis 0 in `shape` must be LK_UNKNOWN, and `name`.offsets. */
LK_API lk_ragged lk_ragged_input(lk_graph *g, const char *name, lk_dtype dtype, lk_shape shape);

/* In place of a length. Both follow the global batch. Each length that occurs needs a plan, so a
 * model that ignores its padding should take the second, which rounds up by at most a half. */
enum { LK_LONGEST = -1, LK_AT_LEAST_LONGEST = -2 };

/* Turns rows [T,...] into [N,length,...], padded at the end with `value`, which is one element or
 * one row. A longer sequence is an error. `lengths` gets int64 [N], unless it is NULL. */
LK_API lk_value lk_sequence_pad(lk_graph *g, lk_ragged x, lk_value value, int64_t length,
                                lk_value *lengths);

/* Keeps the first lengths[i] rows of each x[i]. An x of rank 2 gives rows [T,1]. With the lengths
 * that lk_sequence_pad() gave, the result lines up with the rows that went into it. */
LK_API lk_ragged lk_sequence_unpad(lk_graph *g, lk_value x, lk_value lengths);

/* Gives the same rows `offsets` as their only level, or with `append` as a new innermost one.
 * They may be another tensor's, or any integer vector. Plain rows have 0 levels. */
LK_API lk_ragged lk_lod_reset(lk_graph *g, lk_ragged x, lk_value offsets, bool append);

typedef enum lk_pooling {
  LK_POOL_SUM,
  LK_POOL_MEAN,
  LK_POOL_SQRT, /* The sum over the root of the length. */
  LK_POOL_MAX,
  LK_POOL_FIRST,
  LK_POOL_LAST
} lk_pooling;

/* One row for each sequence of the innermost level. An empty one gives zeros. */
LK_API lk_value lk_sequence_pool(lk_graph *g, lk_ragged x, lk_pooling pooling);

#endif
