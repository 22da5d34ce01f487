/* What docs/ops.md says of each op in words. The rest it takes from the op's definition. */
#ifndef TOOLS_OP_SUMMARIES_H
#define TOOLS_OP_SUMMARIES_H

#include <stddef.h>

typedef struct op_summary {
  const char *op;
  const char *builders; /* NULL for an op that only the library emits. */
  const char *meaning;  /* Markdown for one cell of a table. */
} op_summary;

extern const op_summary op_summaries[];
extern const size_t op_summary_count;

#endif
