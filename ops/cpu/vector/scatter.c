/* The gradient of a lookup. Threads split the columns, so each sum keeps the order of the rows. */
#include "ops/cpu/vector/vector.h"

enum { ROWS, INDICES, ADDEND, OUT };

typedef struct scatter {
  lk_cpu_kernel cpu;
  lk_lookup lookup;
  size_t out_bytes;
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

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  enum { MIN_SPLIT_WIDTH = 256 };
  scatter *kernel = (scatter *)cpu;
  const lk_type *out = &lk_operand_info(request, OUT)->type;
  kernel->lookup =
      lk_lookup_of(request->node, &out->shape, &lk_operand_info(request, INDICES)->type);
  kernel->out_bytes = lk_type_bytes(out);
  cpu->begin = begin;
  cpu->run = run;
  size_t width = kernel->lookup.width;
  lk_cpu_split(request, cpu, width < MIN_SPLIT_WIDTH ? 0 : kernel->lookup.rows * width, 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_scatter_entries) = {{&lk_op_scatter_add, prepare, sizeof(scatter), 0},
                                                  {0}};
