/* Kernels that copy whole rows, of any dtype. */
#include "ops/cpu/cpu.h"

#include <string.h>

typedef struct gather {
  lk_cpu_kernel cpu;
  lk_lookup lookup;
  size_t size;
} gather;

/* Inlined with a constant `row_bytes`, a copy is one move. */
static inline void copy_rows(char *to, const char *table, const size_t *starts, size_t count,
                             size_t size, size_t row_bytes) {
  for (size_t i = 0; i < count; i++)
    memcpy(to + i * row_bytes, table + starts[i] * size, row_bytes);
}

static lk_status gather_rows(const lk_cpu_call *call, lk_range rows) {
  const gather *kernel = (const gather *)call->kernel;
  const char *table = call->operands[0];
  size_t row_bytes = kernel->lookup.width * kernel->size;
  for (size_t first = rows.begin; first < rows.end; first += LK_ROWS_AT_ONCE) {
    size_t starts[LK_ROWS_AT_ONCE];
    size_t count = LK_MIN(rows.end - first, LK_ROWS_AT_ONCE);
    LK_TRY(lk_locate_rows(&kernel->lookup, call->operands[1], (lk_range){first, first + count},
                          starts));
    char *to = (char *)call->operands[2] + first * row_bytes;
    if (row_bytes == sizeof(float)) {
      copy_rows(to, table, starts, count, kernel->size, sizeof(float));
    } else if (row_bytes == sizeof(uint16_t)) {
      copy_rows(to, table, starts, count, kernel->size, sizeof(uint16_t));
    } else {
      lk_prefetch_rows(table, starts, count, kernel->size, row_bytes);
      copy_rows(to, table, starts, count, kernel->size, row_bytes);
    }
  }
  return LK_OK;
}

static lk_status run_gather(const lk_cpu_call *call) {
  return gather_rows(call, lk_part_of(call, ((const gather *)call->kernel)->lookup.rows));
}

/* Stops at an index that is negative or too large. Returns how many it has copied. */
static inline size_t copy_elements(char *to, const char *table, size_t dim, const int64_t *indices,
                                   size_t count, size_t size) {
  size_t i = 0;
#pragma GCC unroll 4
  for (; i < count; i++) {
    if ((size_t)indices[i] >= dim) break;
    memcpy(to + i * size, table + (size_t)indices[i] * size, size);
  }
  return i;
}

/* Along the last axis, locating the rows first would cost more than copying them. */
static lk_status run_gather_of_elements(const lk_cpu_call *call) {
  const gather *kernel = (const gather *)call->kernel;
  const lk_lookup *lookup = &kernel->lookup;
  lk_range rows = lk_part_of(call, lookup->rows);
  for (size_t first = rows.begin; first < rows.end;) {
    size_t within = first % lookup->index_count;
    size_t count = LK_MIN(rows.end - first, lookup->index_count - within);
    const char *table =
        (char *)call->operands[0] + first / lookup->index_count * lookup->dim * kernel->size;
    const int64_t *indices = (int64_t *)call->operands[1] + (lookup->is_batched ? first : within);
    char *to = (char *)call->operands[2] + first * kernel->size;
    size_t done = kernel->size == sizeof(float)
                      ? copy_elements(to, table, lookup->dim, indices, count, sizeof(float))
                      : copy_elements(to, table, lookup->dim, indices, count, sizeof(uint16_t));
    LK_TRY(gather_rows(call, (lk_range){first + done, first + count}));
    first += count;
  }
  return LK_OK;
}

static lk_status prepare_gather(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  gather *kernel = (gather *)cpu;
  const lk_type *table = &lk_operand_info(request, 0)->type;
  kernel->lookup = lk_lookup_of(request->node, &table->shape, &lk_operand_info(request, 1)->type);
  kernel->size = lk_dtype_size(table->dtype);
  const lk_lookup *lookup = &kernel->lookup;
  bool takes_elements = lookup->width == 1 && lookup->index_dtype == LK_I64 &&
                        lookup->index_count >= LK_ROWS_AT_ONCE &&
                        (kernel->size == sizeof(float) || kernel->size == sizeof(uint16_t));
  cpu->run = takes_elements ? run_gather_of_elements : run_gather;
  lk_cpu_split(request, cpu, kernel->lookup.rows * kernel->lookup.width, 0);
  return LK_OK;
}

static lk_status run_links(const lk_cpu_call *call) {
  const lk_lookup *lookup = &((const gather *)call->kernel)->lookup;
  lk_range rows = lk_part_of(call, lookup->rows);
  for (size_t row = rows.begin; row < rows.end; row++)
    LK_TRY(lk_link_row(lookup, call->operands[0], row, call->operands[1], call->operands[2]));
  return LK_OK;
}

static lk_status prepare_links(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  lk_lookup *lookup = &((gather *)cpu)->lookup;
  *lookup = lk_links_of(request->node, &lk_operand_info(request, 0)->type);
  cpu->run = run_links;
  lk_cpu_split(request, cpu, lookup->rows * (lookup->dim + lookup->index_count), 0);
  return LK_OK;
}

lk_cpu_entries lk_lookup_entries = {
    {&lk_op_gather, prepare_gather, sizeof(gather), ~0U},
    {&lk_op_link_indices, prepare_links, sizeof(gather), 0},
    {0},
};
