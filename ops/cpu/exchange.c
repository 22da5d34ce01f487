/* The collectives' kernels, which hand their operands to the communicator. */
#include "ops/cpu/cpu.h"

typedef struct exchange {
  lk_cpu_kernel cpu;
  lk_comm *comm;
  size_t count, size;
} exchange;

static lk_status all_reduce(const lk_cpu_call *call) {
  const exchange *kernel = (const exchange *)call->kernel;
  return kernel->comm->all_reduce(kernel->comm, call->operands[0], call->operands[1],
                                  kernel->count);
}

static lk_status reduce_scatter(const lk_cpu_call *call) {
  const exchange *kernel = (const exchange *)call->kernel;
  size_t stride = (size_t)kernel->cpu.attrs.step;
  return kernel->comm->reduce_scatter(kernel->comm, call->operands[0], stride, kernel->count);
}

static lk_status all_gather(const lk_cpu_call *call) {
  const exchange *kernel = (const exchange *)call->kernel;
  return kernel->comm->all_gather(kernel->comm, call->operands[0], kernel->size, kernel->count);
}

static lk_status barrier(const lk_cpu_call *call) {
  const exchange *kernel = (const exchange *)call->kernel;
  return kernel->comm->barrier(kernel->comm);
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  exchange *kernel = (exchange *)cpu;
  const lk_op_def *op = request->node->op;
  kernel->comm = request->target->comm;
  if (!kernel->comm) return lk_fail(LK_FAILED, "a collective has no communicator");
  cpu->begin = barrier;
  if (op == &lk_op_barrier) return LK_OK;
  if (op == &lk_op_all_reduce) cpu->begin = all_reduce;
  if (op == &lk_op_reduce_scatter) cpu->begin = reduce_scatter;
  if (op == &lk_op_all_gather) cpu->begin = all_gather;
  const lk_type *type = &lk_operand_info(request, 0)->type;
  kernel->count = lk_elements(&type->shape);
  kernel->size = lk_dtype_size(type->dtype);
  return LK_OK;
}

lk_cpu_entries lk_exchange_entries = {
    {&lk_op_all_reduce, prepare, sizeof(exchange), ~0U},
    {&lk_op_reduce_scatter, prepare, sizeof(exchange), 0},
    {&lk_op_all_gather, prepare, sizeof(exchange), 0},
    {&lk_op_barrier, prepare, sizeof(exchange), 0},
    {0},
};
