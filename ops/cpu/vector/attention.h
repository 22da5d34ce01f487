/* What attention_plan.c prepares, and attention.c runs. */
#ifndef LK_OPS_CPU_VECTOR_ATTENTION_H
#define LK_OPS_CPU_VECTOR_ATTENTION_H

#include "ops/cpu/vector/multiply.h"

enum { Q, K, V, DY, Y, TOTALS, MASK, RANDOM_KEY, DQ, DK, DV, TENSORS };
enum { SCORES, MIX, DWEIGHTS, DQUERIES, DKEYS, DVALUES, PRODUCTS };
enum { MOST_BLOCK_ROWS = 128 };

/* The products of a block of queries with the first `keys` keys. */
typedef struct block_plan {
  size_t rows, keys;
  lk_product *products[PRODUCTS];
  lk_multiplier multipliers[PRODUCTS]; /* In their place, if the kernel multiplies itself. */
} block_plan;

/* What a row of the mask leaves of the keys. */
typedef struct mask_row {
  float peak;   /* Its largest entry among those that a causal mask leaves. */
  size_t reach; /* The keys from here on have no weight. */
} mask_row;

/* The pieces of a part's workspace. Matrices of scores have rows of `pitch`. */
enum {
  ROOM_SCORES,
  ROOM_WEIGHTS,
  ROOM_DWEIGHTS,
  ROOM_DSCORES,
  ROOM_MIXED,
  ROOM_MASK_ROWS,
  ROOM_SUMS,       /* The gradients of the keys and then of the values, in fp32. */
  ROOM_LATER_SUMS, /* The same, for a group of heads that an earlier part begins. */
  ROOM_PANELS,     /* Those of each product before DKEYS. */
};
enum { ROOM_SCRATCH = ROOM_PANELS + DKEYS, ROOMS = ROOM_SCRATCH + 1 };

typedef struct attention {
  lk_cpu_kernel cpu;
  int operands[TENSORS];          /* Each tensor's number, or -1. */
  lk_value_info tensors[TENSORS]; /* The mask has strides of 0 where it broadcasts. */
  bool is_gradient, multiplies_itself;
  size_t queries, keys, heads;
  size_t group; /* How many heads in a row share their keys and values. */
  size_t block_rows, pitch;
  /* A plan for each multiple of `key_step` keys, and then as many for a last, short block. */
  size_t key_step, key_steps;
  block_plan *plans;
  size_t rooms[ROOMS];
} attention;

static inline size_t features_of(const attention *kernel, int tensor) {
  return (size_t)kernel->tensors[tensor].type.shape.dims[3];
}

static inline size_t sum_count(const attention *kernel) {
  return kernel->keys * (features_of(kernel, K) + features_of(kernel, V));
}

/* How many keys a query sees, but for the mask. */
static inline size_t keys_before_mask(const attention *kernel, size_t query) {
  return kernel->cpu.attrs.causal ? LK_MIN(query + 1, kernel->keys) : kernel->keys;
}

static inline block_plan *plan_for(const attention *kernel, size_t rows, size_t keys) {
  size_t steps = lk_ceil_div(LK_MAX(keys, 1), kernel->key_step);
  return &kernel->plans[(rows < kernel->block_rows ? kernel->key_steps : 0) + steps - 1];
}

static inline bool takes_product(const attention *kernel, int product) {
  return product == SCORES || kernel->is_gradient != (product == MIX);
}

static inline int shared_tensor(int product) {
  return product == SCORES || product == DQUERIES ? K : V;
}

/* All keys or values, as the right operand of a product before DKEYS. */
static inline lk_lines shared_operand(const attention *kernel, int product, char *data) {
  int tensor = shared_tensor(product);
  lk_floats start = {data, kernel->cpu.is_bf16[tensor]};
  int64_t stride = kernel->tensors[tensor].view.strides[2];
  if (product == SCORES || product == DWEIGHTS)
    return (lk_lines){start, kernel->keys, features_of(kernel, tensor), stride, 1};
  return (lk_lines){start, features_of(kernel, tensor), kernel->keys, 1, stride};
}

static inline size_t panel_pitch_of(lk_lines lines) {
  return lk_panel_pitch(lk_words_in(lines.depth, lines.start.is_bf16), lines.start.is_bf16);
}

#define lk_run_attention LK_OF_BUILD(lk_run_attention)
#define lk_finish_attention LK_OF_BUILD(lk_finish_attention)

lk_status lk_run_attention(const lk_cpu_call *call);
/* Stores the gradients of the keys and values whose heads fell to several parts. */
void lk_finish_attention(const lk_cpu_call *call);

#endif
