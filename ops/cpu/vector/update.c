/* The optimizer in one pass over memory: sum the gradients, update, and write the compute copy.
 * With panels it goes by bands of rows, and packs each while it is in cache. */
#include "ops/cpu/vector/multiply.h"

enum { AHEAD = 512 };

typedef struct update {
  lk_cpu_kernel cpu;
  lk_update_rule rule;
  size_t count, square_count;
  int first_input, input_count; /* Those of update, after any panels. */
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
  const update *kernel = (const update *)call->kernel;
  const int input_count = kernel->input_count;
  void *const *operands = call->operands + kernel->first_input;
  lk_floats master = lk_fp32(operands[LK_UPDATE_MASTER]);
  lk_floats copy = {operands[LK_UPDATE_COPY], true};
  lk_floats first = lk_fp32(operands[LK_UPDATE_FIRST_MOMENT]);
  lk_floats second = lk_fp32(operands[LK_UPDATE_SECOND_MOMENT]);
  LK_EACH_VECTOR(lk_range_size(range), {
    size_t at = range.begin + i;
    for (int k = LK_UPDATE_GRADIENTS; k < input_count; k++)
      lk_fetch_early(lk_fp32(operands[k]), at + AHEAD);
    lk_fetch_early(master, at + AHEAD);
    if (first.data) lk_fetch_early(first, at + AHEAD);
    if (is_adam) lk_fetch_early(second, at + AHEAD);
    if (copy.data) lk_fetch_early(copy, at + AHEAD);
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

static void update_by_rule(const lk_cpu_call *call, lk_range range, const lk_update_terms *terms) {
  if (((const update *)call->kernel)->rule.is_adam) {
    update_range(call, range, *terms, true);
  } else {
    update_range(call, range, *terms, false);
  }
}

static void update_bands(const lk_cpu_call *call, const lk_update_terms *terms) {
  const update *kernel = (const update *)call->kernel;
  const lk_attrs *attrs = &kernel->cpu.attrs;
  size_t columns = (size_t)attrs->shape.dims[1];
  size_t band_size = LK_BAND_ROWS * columns;
  bool has_copy = call->operands[LK_PANEL_INPUTS + LK_UPDATE_COPY] != NULL;
  lk_floats weights =
      lk_operand(call, LK_PANEL_INPUTS + (has_copy ? LK_UPDATE_COPY : LK_UPDATE_MASTER));
  lk_range own = lk_part_of(call, lk_ceil_div(kernel->count, band_size));
  for (size_t band = own.begin; band < own.end; band++) {
    lk_range range = lk_up_to(band * band_size, band_size, kernel->count);
    update_by_rule(call, range, terms);
    size_t row = (size_t)attrs->start + band * LK_BAND_ROWS;
    lk_pack_bands(&(lk_bands){{has_copy ? LK_BF16 : LK_F32, attrs->shape},
                              {row, row + lk_range_size(range) / columns},
                              lk_skip(weights, (int64_t)range.begin).data,
                              {call->operands[0], call->operands[1]}});
  }
}

static lk_status run(const lk_cpu_call *call) {
  const update *kernel = (const update *)call->kernel;
  void *const *operands = call->operands + kernel->first_input;
  lk_update_terms terms = lk_update_terms_of(&kernel->rule, operands[LK_UPDATE_FACTORS],
                                             operands[LK_UPDATE_SQUARES], kernel->square_count);
  if (terms.skips) return LK_OK;
  unsigned before = flush_denormals();
  if (kernel->first_input) {
    update_bands(call, &terms);
  } else {
    lk_range part = {(size_t)call->part, (size_t)call->part + 1};
    update_by_rule(call, lk_shard_span(kernel->count, part, (size_t)kernel->cpu.parts), &terms);
  }
  restore_denormals(before);
  return LK_OK;
}

static bool takes_panels(const lk_cpu_request *request) {
  const lk_node *node = request->node;
  lk_dtype dtype = node->inputs[LK_PANEL_INPUTS + LK_UPDATE_COPY] ? LK_BF16 : LK_F32;
  for (int i = 0; i < LK_PANEL_INPUTS; i++) {
    const lk_type *panels = &lk_operand_info(request, i)->type;
    if (node->inputs[i] &&
        (panels->dtype != dtype || !lk_pitch_of_panels(panels, node->attrs.shape.dims[i])))
      return false;
  }
  return true;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  update *kernel = (update *)cpu;
  int first = request->node->op == &lk_op_update ? 0 : LK_PANEL_INPUTS;
  if (first && !takes_panels(request)) return lk_no_kernel();
  kernel->rule = *(const lk_update_rule *)request->node->attrs.data;
  kernel->count = lk_elements(&lk_operand_info(request, first + LK_UPDATE_MASTER)->type.shape);
  kernel->square_count =
      lk_elements(&lk_operand_info(request, first + LK_UPDATE_SQUARES)->type.shape);
  kernel->first_input = first;
  kernel->input_count = request->node->input_count - first;
  cpu->run = run;
  lk_cpu_split(request, cpu, kernel->count, 0);
  return LK_OK;
}

enum { F64_INPUTS = LK_BIT(LK_UPDATE_FACTORS) | LK_BIT(LK_UPDATE_SQUARES) };

lk_cpu_entries LK_OF_BUILD(lk_update_entries) = {
    {&lk_op_update, prepare, sizeof(update), F64_INPUTS},
    {&lk_op_update_and_pack, prepare, sizeof(update), F64_INPUTS << LK_PANEL_INPUTS},
    {0},
};
