/* The gradient of a lookup. Threads split the columns, so each sum keeps the order of the rows. */
#include "ops/cpu/vector/vector.h"

enum { ROWS, INDICES, ADDEND, OUT };

typedef struct scatter {
  lk_cpu_kernel cpu;
  lk_lookup lookup;
  size_t out_bytes;
  bool adds;
} scatter;

static lk_status begin(const lk_cpu_call *call) {
  size_t bytes = ((const scatter *)call->kernel)->out_bytes;
  if (!call->operands[ADDEND]) memset(call->operands[OUT], 0, bytes);
  lk_start_from_addend(call->operands[ADDEND], call->operands[OUT], bytes);
  return LK_OK;
}

static lk_status run(const lk_cpu_call *call) {
  const lk_lookup *lookup = &((const scatter *)call->kernel)->lookup;
  lk_range columns = lk_part_of(call, lookup->width);
  const lk_floats rows = lk_skip(lk_operand(call, ROWS), (int64_t)columns.begin);
  const lk_floats out = lk_skip(lk_operand(call, OUT), (int64_t)columns.begin);
  size_t size = out.is_bf16 ? 2 : 4;
  for (size_t first = 0; first < lookup->rows; first += LK_ROWS_AT_ONCE) {
    size_t starts[LK_ROWS_AT_ONCE];
    size_t count = LK_MIN(lookup->rows - first, LK_ROWS_AT_ONCE);
    LK_TRY(
        lk_locate_rows(lookup, call->operands[INDICES], (lk_range){first, first + count}, starts));
    lk_prefetch_rows(out.data, starts, count, size, lk_range_size(columns) * size);
    for (size_t row = 0; row < count; row++) {
      lk_floats from = lk_skip(rows, (int64_t)((first + row) * lookup->width));
      if (lookup->width == 1 && !out.is_bf16) {
        ((float *)out.data)[starts[row]] += lk_load_one(from, 0);
        continue;
      }
      LK_EACH_VECTOR(lk_range_size(columns),
                     lk_accumulate(out, starts[row] + i, n, lk_load(from, i, n)));
    }
  }
  return LK_OK;
}

/* Along the last axis a table is short, so each is started just before it is added to, and threads
 * split the tables. */
static lk_status run_on_elements(const lk_cpu_call *call) {
  const lk_lookup lookup = ((const scatter *)call->kernel)->lookup;
  const float *addend = call->operands[ADDEND];
  lk_range tables = lk_part_of(call, lookup.rows / lookup.index_count);
  for (size_t table = tables.begin; table < tables.end; table++) {
    size_t first = table * lookup.index_count;
    const int64_t *indices = (int64_t *)call->operands[INDICES] + (lookup.is_batched ? first : 0);
    const lk_floats terms = lk_skip(lk_operand(call, ROWS), (int64_t)first);
    float *out = (float *)call->operands[OUT] + table * lookup.dim;
    if (addend) lk_start_from_addend(addend + table * lookup.dim, out, lookup.dim * sizeof *out);
    if (!addend) memset(out, 0, lookup.dim * sizeof *out);
    for (size_t i = 0; i < lookup.index_count; i++) {
      size_t place = (size_t)indices[i];
      if (place >= lookup.dim) {
        size_t wrapped = 0;
        LK_TRY(lk_resolve_index(indices[i], (int64_t)lookup.dim, &wrapped));
        place = wrapped;
      }
      out[place] += lk_load_one(terms, (int64_t)i);
    }
  }
  return LK_OK;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  enum { MIN_SPLIT_WIDTH = 256 };
  scatter *kernel = (scatter *)cpu;
  const lk_type *out = &lk_operand_info(request, OUT)->type;
  kernel->lookup =
      lk_lookup_of(request->node, &out->shape, &lk_operand_info(request, INDICES)->type);
  kernel->out_bytes = lk_type_bytes(out);
  size_t width = kernel->lookup.width;
  if (width == 1 && kernel->lookup.index_dtype == LK_I64 && out->dtype == LK_F32) {
    cpu->run = run_on_elements;
    lk_cpu_split(request, cpu, kernel->lookup.rows, 0);
    return LK_OK;
  }
  cpu->begin = begin;
  cpu->run = run;
  lk_cpu_split(request, cpu, width < MIN_SPLIT_WIDTH ? 0 : kernel->lookup.rows * width, 0);
  return LK_OK;
}

/* ---- add_rows and clear_rows. Threads split the table's rows. ---- */

enum { TABLE = 0, ADDED = 2 };

static lk_status run_on_table(const lk_cpu_call *call) {
  const scatter *kernel = (const scatter *)call->kernel;
  const size_t width = kernel->lookup.width;
  const lk_floats table = lk_fp32(call->operands[TABLE]);
  const lk_floats added = kernel->adds ? lk_operand(call, ADDED) : lk_fp32(NULL);
  const lk_attrs *attrs = &kernel->cpu.attrs;
  lk_range part = lk_part_of(call, (size_t)(attrs->end - attrs->start));
  size_t begin = ((size_t)attrs->start + part.begin) * width;
  size_t length = lk_range_size(part) * width;
  for (size_t first = 0; first < kernel->lookup.rows; first += LK_ROWS_AT_ONCE) {
    size_t starts[LK_ROWS_AT_ONCE];
    size_t sources[LK_ROWS_AT_ONCE];
    lk_range rows = {first, LK_MIN(kernel->lookup.rows, first + LK_ROWS_AT_ONCE)};
    LK_TRY(lk_locate_rows(&kernel->lookup, call->operands[INDICES], rows, starts));
    size_t count = 0;
    for (size_t row = rows.begin; row < rows.end; row++) {
      starts[count] = starts[row - first];
      sources[count] = row * width;
      count += starts[count] - begin < length;
    }
    lk_prefetch_rows(table.data, starts, count, sizeof(float), width * sizeof(float));
    for (size_t k = 0; k < count; k++) {
      if (added.data) {
        LK_EACH_VECTOR(width,
                       lk_accumulate(table, starts[k] + i, n, lk_load(added, sources[k] + i, n)));
      } else {
        LK_EACH_VECTOR(width, lk_store(table, starts[k] + i, n, lk_splat(0)));
      }
    }
  }
  return LK_OK;
}

static lk_status prepare_on_table(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  scatter *kernel = (scatter *)cpu;
  kernel->lookup = lk_lookup_of(request->node, &lk_operand_info(request, TABLE)->type.shape,
                                &lk_operand_info(request, INDICES)->type);
  kernel->adds = request->node->op == &lk_op_add_rows;
  cpu->run = run_on_table;
  lk_cpu_split(request, cpu, kernel->lookup.rows * kernel->lookup.width, 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_scatter_entries) = {
    {&lk_op_scatter_add, prepare, sizeof(scatter), 0},
    {&lk_op_add_rows, prepare_on_table, sizeof(scatter), 0},
    {&lk_op_clear_rows, prepare_on_table, sizeof(scatter), 0},
    {0},
};
