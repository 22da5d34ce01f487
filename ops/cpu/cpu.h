/* What the CPU's kernels share. */
#ifndef LK_OPS_CPU_CPU_H
#define LK_OPS_CPU_CPU_H

#include "ops/kernel.h"
#include "ops/ops.h"

enum { LK_MAX_OPERANDS = 12 };

/* The node that a kernel is being prepared for. */
typedef struct lk_cpu_request {
  lk_target *target;
  const lk_graph *graph;
  const lk_node *node;
} lk_cpu_request;

const lk_value_info *lk_operand_info(const lk_cpu_request *request, int operand);

typedef struct lk_cpu_kernel lk_cpu_kernel;

/* One launch, as one of its parts sees it. */
typedef struct lk_cpu_call {
  const lk_cpu_kernel *kernel;
  void *const *operands;
  char *workspace; /* All parts' room, one after another. */
  int part;
} lk_cpu_call;

/* Of a kernel that also takes its output's moments; see vector/tally.h. */
typedef struct lk_cpu_tally {
  size_t channels, pixels;  /* 0 in any other kernel. */
  size_t start, part_bytes; /* In the workspace. */
} lk_cpu_tally;

/* A kernel runs `begin`, then `run` once per part and in parallel, then `run_next` likewise, then
 * `finish`. Any may be NULL. The part count depends on the shapes and the thread count alone, and
 * so do the results. */
struct lk_cpu_kernel {
  lk_kernel base;
  lk_status (*begin)(const lk_cpu_call *);
  lk_status (*run)(const lk_cpu_call *);
  lk_status (*run_next)(const lk_cpu_call *);
  void (*finish)(const lk_cpu_call *);
  void (*release)(lk_cpu_kernel *); /* Frees what it holds; may find it half built. */
  int parts;
  size_t part_bytes;
  lk_cpu_tally tally;
  lk_attrs attrs; /* Without its payload. */
  bool is_bf16[LK_MAX_OPERANDS];
};

/* An entry of the kernel table. `prepare` gets a zeroed kernel of `size` bytes, with the fields
 * above set for one part. Float operands are fp32 or bf16, or fp64 where `f64_operands` says. */
typedef struct lk_cpu_entry {
  const lk_op_def *op; /* NULL stands for any pointwise op. */
  lk_status (*prepare)(const lk_cpu_request *, lk_cpu_kernel *);
  size_t size;
  unsigned f64_operands;
} lk_cpu_entry;

/* The entries of one file, up to one with no `prepare`. */
typedef const lk_cpu_entry lk_cpu_entries[];

/* Gives each thread that `elements` can keep busy a part, with `part_bytes` of workspace. */
void lk_cpu_split(const lk_cpu_request *request, lk_cpu_kernel *kernel, size_t elements,
                  size_t part_bytes);

static inline lk_range lk_part_of(const lk_cpu_call *call, size_t count) {
  return lk_share(count, (size_t)call->part, (size_t)call->kernel->parts);
}

static inline void *lk_part_room(const lk_cpu_call *call, int part) {
  return call->workspace + (size_t)part * call->kernel->part_bytes;
}

/* The number of an optional input, or 0 if the node lacks it. */
static inline int lk_if_present(const lk_node *node, int input) {
  return node->inputs[input] ? input : 0;
}

/* An op with an addend adds to its output, so the addend must be there first. */
void lk_start_from_addend(const void *addend, void *out, size_t bytes);

/* Lookups locate this many rows, and then ask for the start of each, so that their misses overlap.
 */
enum { LK_ROWS_AT_ONCE = 32 };

static inline void lk_prefetch_rows(const char *table, const size_t *starts, size_t count,
                                    size_t size, size_t row_bytes) {
  enum { LINE = 64, MOST_BYTES = 4 * LINE };
  for (size_t i = 0; row_bytes >= LINE && i < count; i++)
    for (size_t byte = 0; byte < LK_MIN(row_bytes, MOST_BYTES); byte += LINE)
      __builtin_prefetch(table + starts[i] * size + byte);
}

static inline lk_status lk_no_kernel(void) {
  return lk_fail(LK_UNSUPPORTED, "the CPU has no kernel for these types");
}

extern lk_cpu_entries lk_gemm_entries, lk_conv_entries, lk_lookup_entries;

/* Tried where no other entry takes a node's types. These check the types themselves. */
extern lk_cpu_entries lk_integer_entries;

/* Runs the op's reference kernel, for any node that has one. */
extern const lk_cpu_entry lk_fallback_entry;

/* vector/ is compiled once per instruction set. */
typedef struct lk_vector_build {
  const lk_cpu_entry *const *files; /* Each one's entries, up to NULL. */
  lk_panel_form (*panel_form)(lk_dtype precision);
  void (*pack_bands)(const lk_bands *);
} lk_vector_build;
extern const lk_vector_build lk_vector_kernels_base, lk_vector_kernels_avx2,
    lk_vector_kernels_avx512, lk_vector_kernels_avx512bf16;

/* The widest build that both the processor and ONEDNN_MAX_CPU_ISA allow. */
const lk_vector_build *lk_best_vector_build(void);

#endif
