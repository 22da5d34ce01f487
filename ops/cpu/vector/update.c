/* The optimizer in one pass over memory: sum the gradients, update, and write the compute copy. */
#include "ops/cpu/vector/vector.h"

typedef struct update {
  lk_cpu_kernel cpu;
  lk_update_rule rule;
  size_t count, square_count;
  int input_count;
} update;

/* The moments of a weight that gets no gradient decay into denormals, which are very slow. */
static unsigned flush_denormals(void) {
#ifdef __x86_64__
  unsigned before = _mm_getcsr();
  _mm_setcsr(before | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  return before;
#else
  return 0;
#endif
}

static void restore_denormals(unsigned before) {
#ifdef __x86_64__
  _mm_setcsr(before);
#endif
}

LK_INLINE void update_range(const lk_cpu_call *call, lk_range range, lk_update_terms terms,
                            bool is_adam) {
  const int input_count = ((const update *)call->kernel)->input_count;
  void *const *operands = call->operands;
  lk_floats master = lk_fp32(operands[LK_UPDATE_MASTER]);
  lk_floats copy = {operands[LK_UPDATE_COPY], true};
  lk_floats first = lk_fp32(operands[LK_UPDATE_FIRST_MOMENT]);
  lk_floats second = lk_fp32(operands[LK_UPDATE_SECOND_MOMENT]);
  LK_EACH_VECTOR(lk_range_size(range), {
    size_t at = range.begin + i;
    lk_real gradient = lk_load(lk_fp32(operands[LK_UPDATE_GRADIENTS]), at, n);
    for (int k = LK_UPDATE_GRADIENTS + 1; k < input_count; k++)
      gradient += lk_load(lk_fp32(operands[k]), at, n);
    lk_real weight = lk_load(master, at, n);
    lk_real mean = first.data ? lk_load(first, at, n) : lk_splat(0);
    if (is_adam) {
      lk_real square = lk_load(second, at, n);
      weight = lk_real_adam(&terms, weight, gradient, &mean, &square);
      lk_store(second, at, n, square);
    } else {
      weight = lk_real_sgd(&terms, weight, gradient, &mean);
    }
    if (first.data) lk_store(first, at, n, mean);
    lk_store(master, at, n, weight);
    if (copy.data) lk_store(copy, at, n, weight);
  });
}

static lk_status run(const lk_cpu_call *call) {
  const update *kernel = (const update *)call->kernel;
  lk_update_terms terms =
      lk_update_terms_of(&kernel->rule, call->operands[LK_UPDATE_FACTORS],
                         call->operands[LK_UPDATE_SQUARES], kernel->square_count);
  if (terms.skips) return LK_OK;
  lk_range part =
      lk_shard_span(kernel->count, (lk_range){(size_t)call->part, (size_t)call->part + 1},
                    (size_t)kernel->cpu.parts);
  unsigned before = flush_denormals();
  if (kernel->rule.is_adam) {
    update_range(call, part, terms, true);
  } else {
    update_range(call, part, terms, false);
  }
  restore_denormals(before);
  return LK_OK;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  update *kernel = (update *)cpu;
  kernel->rule = *(const lk_update_rule *)request->node->attrs.data;
  kernel->count = lk_elements(&lk_operand_info(request, LK_UPDATE_MASTER)->type.shape);
  kernel->square_count = lk_elements(&lk_operand_info(request, LK_UPDATE_SQUARES)->type.shape);
  kernel->input_count = request->node->input_count;
  cpu->run = run;
  lk_cpu_split(request, cpu, kernel->count, 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_update_entries) = {
    {&lk_op_update, prepare, sizeof(update), LK_BIT(LK_UPDATE_FACTORS) | LK_BIT(LK_UPDATE_SQUARES)},
    {0},
};
