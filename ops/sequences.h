/* What the ops on ragged tensors share with their kernels, the passes and the trainer. */
#ifndef LK_OPS_SEQUENCES_H
#define LK_OPS_SEQUENCES_H

#include "ops/ops.h"
#include "ops/shared/sequences.h"

#include <lockstep/sequences.h>

/* An input is ragged if the model has another whose name adds this. */
#define LK_OFFSETS_ENDING ".offsets"

/* The length of `name` before that ending, or 0 if it has none. */
size_t lk_sequences_name_length(const char *name);

/* The input that `offsets` are, checks aside, or NULL. */
const lk_node *lk_offsets_input(const lk_graph *g, lk_value offsets);

/* The next of 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on. */
int64_t lk_round_length(int64_t length);

/* ---- sequence_rows.c ---- */

lk_status lk_require_offsets(const lk_type *type);
int64_t lk_count_sequences(const lk_type *offsets);
/* `shape`, with `leading` in place of its first `dropped` dims. */
lk_shape lk_with_leading_dims(const lk_shape *shape, int dropped, lk_shape leading);
lk_status lk_infer_pooled_rows(lk_node *node, const lk_type *in, lk_type *out);

lk_offset_rule lk_offset_rule_of(const lk_attrs *attrs, const lk_type *output);
lk_sequences lk_sequences_of(const lk_node *node, const lk_shape *in, const lk_type *offsets,
                             const lk_shape *out);
/* Fills those rows of `out`. `filler` may be NULL. */
void lk_move_rows(const lk_sequences *job, size_t row_bytes, lk_range rows, const void *x,
                  const int64_t *offsets, const void *filler, void *out);

#endif
