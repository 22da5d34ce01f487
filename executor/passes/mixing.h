/* Makes a model that mixes samples give on any split of a batch what it gives on the whole.
 *
 * A sum or mean over the samples becomes a global one. Any other mixing, and all that follows from
 * it, runs on every replica on the gathered batch. Both are decided once, on probes: the model
 * specialized for two row counts. */
#ifndef LK_EXECUTOR_PASSES_MIXING_H
#define LK_EXECUTOR_PASSES_MIXING_H

#include "executor/passes/samples.h"

enum { LK_PROBES = 2 };

typedef struct lk_mixing_rules {
  bool is_loss;  /* The output is the loss, of which the replicas take the mean by their rows. */
  bool is_split; /* A replica sees only a share of the batch, and should give the whole's result. */
  bool has_parts;      /* The batch comes in parts, which cannot see each other. */
  bool has_fixed_rows; /* The model takes one row count, which both probes then have. */
} lk_mixing_rules;

/* The sums in the expansion of one node of a model: how many, and a bit for each global one. */
typedef struct lk_node_sums {
  int count;
  uint64_t global;
} lk_node_sums;

/* Refuses what cannot be made to work, and replaces `*model` by one in `arena` if it must gather.
 * `*gatherer` is then the first node that needs it, and otherwise NULL. */
lk_status lk_gather_where_mixed(const lk_graph **model, lk_graph *const *probes,
                                const lk_mixing_rules *rules, lk_arena *arena,
                                const lk_node **gatherer);

/* Takes the model that the call above has left, and a probe of that. Gives an entry per node, or
 * NULL if no sum is global. */
lk_status lk_find_global_sums(const lk_graph *model, const lk_graph *probe,
                              const lk_mixing_rules *rules, lk_arena *arena,
                              const lk_node_sums **out);

/* The pass, for that model specialized for any share. */
lk_status lk_sum_globally(lk_graph **graph, const lk_graph *model, const lk_node_sums *sums);

/* ---- For mixing.c, from gathering.c ---- */

/* What the probes show of each node of a model. */
typedef struct lk_node_mixing {
  bool is_whole;    /* It runs on the gathered batch. */
  bool sums;        /* It has a sum over the samples, so its result is global as it is. */
  bool stays_local; /* It draws masks or calls collectives, and so cannot run twice or whole. */
} lk_node_mixing;

lk_status lk_gather_for_nodes(const lk_graph **model, const lk_graph *probe,
                              const lk_node_mixing *nodes, bool is_loss, lk_arena *arena);

/* ---- For mixing.c, from batch_size.c ---- */

/* What stays the same in a constant that merely repeats for each sample. */
typedef struct lk_summary {
  double least, most, mean;
} lk_summary;

lk_summary lk_summarize(const lk_tensor *numbers);
bool lk_summaries_differ(lk_summary a, lk_summary b);

/* For each value of `probe`, whether it is a constant whose elements follow from the batch's size
 * or a place in it. It is in the probe's arena, or NULL without memory. */
const bool *lk_follow_batch_size(const lk_graph *model, const lk_graph *probe,
                                 const lk_graph *other);

#define LK_DEPENDS_ON_SPLIT                                                                        \
  "so the result would depend on how the batch is split. Use one replica and no --accumulate, or " \
  "accept that with --per-replica"

#endif
