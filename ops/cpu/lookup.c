/* Kernels that copy whole rows, of any dtype. */
#include "ops/cpu/cpu.h"

#include <string.h>

typedef struct gather {
  lk_cpu_kernel cpu;
  lk_lookup lookup;
  size_t size;
} gather;

static lk_status run_gather(const lk_cpu_call *call) {
  const gather *kernel = (const gather *)call->kernel;
  size_t row_bytes = kernel->lookup.width * kernel->size;
  lk_range rows = lk_part_of(call, kernel->lookup.rows);
  for (size_t row = rows.begin; row < rows.end; row++) {
    size_t from = 0;
    LK_TRY(lk_locate_row(&kernel->lookup, call->operands[1], row, &from));
    memcpy((char *)call->operands[2] + row * row_bytes,
           (char *)call->operands[0] + from * kernel->size, row_bytes);
  }
  return LK_OK;
}

static lk_status prepare_gather(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  gather *kernel = (gather *)cpu;
  const lk_type *table = &lk_operand_info(request, 0)->type;
  kernel->lookup = lk_lookup_of(request->node, &table->shape, &lk_operand_info(request, 1)->type);
  kernel->size = lk_dtype_size(table->dtype);
  cpu->run = run_gather;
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
