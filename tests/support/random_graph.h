/* Small random graphs with ragged sizes, for holding the passes against the reference kernels. */
#ifndef TESTS_SUPPORT_RANDOM_GRAPH_H
#define TESTS_SUPPORT_RANDOM_GRAPH_H

#include "tests/support/evaluate.h"

typedef struct random_graph {
  lk_graph *model;   /* It has one output. */
  value_list inputs; /* In fp32, with values that bf16 holds exactly. */
  lk_text recipe;    /* What it was made of, for a failure's message. */
} random_graph;

/* The same for the same seed. A smooth one has no op whose gradient jumps, as a maximum's does. */
random_graph random_graph_for(uint64_t seed, bool is_smooth);

/* The first `usual`, unless LOCKSTEP_TEST_SEEDS gives one, or FIRST-LAST. */
lk_range seeds_to_try(size_t usual);

#endif
