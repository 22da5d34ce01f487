/* Where the weights, their gradients and the optimizer's state lie. It is fixed once per run, and
 * every plan obeys it. */
#ifndef LK_EXECUTOR_BUCKETS_H
#define LK_EXECUTOR_BUCKETS_H

#include "collectives/comm.h"
#include "runtime/graph.h"

/* The blocks of memory that a plan's addresses are relative to. */
typedef enum lk_region {
  LK_WORKSPACE, /* Values that live within one step. */
  LK_CONSTANTS,
  LK_FEEDS,
  LK_UNTRAINED, /* Buffers and parameters that are in no bucket, in fp32. */
  LK_WEIGHTS,   /* The buckets as kernels read them. */
  LK_PANELS,    /* Some weights again; see packings.h. */
  LK_MASTER,    /* The fp32 originals of the buckets that have a low type. */
  LK_FIRST_MOMENT,
  LK_SECOND_MOMENT,
  LK_GRADIENTS,       /* Those of every member of the group, one after another. */
  LK_TABLE_GRADIENTS, /* The sums for the buckets that go by rows. They are zeros between steps. */
  LK_REGION_COUNT
} lk_region;

typedef struct lk_location {
  lk_region region;
  size_t offset; /* In bytes. */
} lk_location;

/* A flat run of parameters, with zeros between them. One bucket is one collective. */
typedef struct lk_bucket {
  lk_dtype dtype;
  bool decays;
  /* It is one table, whose gradient travels as the rows that were looked up. Every group holds all
   * of its state and updates all of it, so its weights never travel. */
  bool by_rows;
  size_t count;
  int weight_count;
  lk_range held;                  /* The elements whose optimizer state this group has. */
  size_t starts[LK_REGION_COUNT]; /* In bytes. */
} lk_bucket;

typedef struct lk_packing lk_packing;

typedef struct lk_slot {
  int bucket;                /* -1 for a weight that is not trained. */
  size_t offset;             /* In elements of its bucket, or of LK_UNTRAINED. */
  bool is_statistic;         /* A buffer that a step updates. */
  const lk_packing *packing; /* May be NULL. */
} lk_slot;

typedef struct lk_state_layout {
  lk_dtype low; /* LK_F32 without mixed precision. */
  bool sharded; /* Strategy `reduce`: a replica updates its own shard, and a group has one state. */
  int moment_count;
  int bucket_count;
  lk_bucket *buckets; /* In the order in which backward finishes them. */
  lk_slot *slots;     /* Per weight. */
  int packing_count;
  const lk_packing *packings;    /* In the order of their slots. */
  size_t bytes[LK_REGION_COUNT]; /* For LK_GRADIENTS, one member's. */
} lk_state_layout;

typedef struct lk_bucket_rules {
  const bool *decays, *by_rows; /* Per weight. */
  size_t bytes;                 /* Of gradients, at which a bucket closes. */
} lk_bucket_rules;

/* Fills in a layout whose first three fields are set. The trained weights are those with a gradient
 * among the results of `step`. */
lk_status lk_plan_buckets(const lk_graph *step, const lk_bucket_rules *rules, const lk_comm *comm,
                          lk_arena *arena, lk_state_layout *layout);

/* For a weight that is trained. */
static inline bool lk_goes_by_rows(const lk_state_layout *layout, int weight) {
  return layout->buckets[layout->slots[weight].bucket].by_rows;
}

lk_dtype lk_weight_dtype(const lk_state_layout *layout, int weight);

/* Where element `index` of a bucket lies in `region`. LK_MASTER is the weights if those are fp32.
 */
lk_location lk_bucket_location(const lk_bucket *bucket, lk_region region, size_t index);

/* Emits a tensor that lies at `where`. */
lk_value lk_state_at(lk_graph *g, lk_location where, lk_dtype dtype, lk_shape shape);

/* Where kernels read a weight. */
lk_location lk_weight_location(const lk_state_layout *layout, int weight);

#endif
