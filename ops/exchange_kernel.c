/* The collectives' kernels on every backend: they hand their operands to the communicator. */
#include "ops/kernel.h"
#include "ops/ops.h"

#include <stdlib.h>

typedef struct exchange {
  lk_kernel base;
  const lk_op_def *op;
  lk_comm *comm;
  size_t count, size, stride;
} exchange;

static lk_status launch(lk_kernel *base, lk_lane lane, void *const *operands, void *workspace) {
  const exchange *self = (const exchange *)base;
  lk_comm *comm = self->comm;
  if (self->op == &lk_op_all_reduce)
    return comm->all_reduce(comm, operands[0], operands[1], self->count);
  if (self->op == &lk_op_join_replicas)
    return comm->join(comm, operands[0], operands[1], self->count * self->size);
  if (self->op == &lk_op_reduce_scatter)
    return comm->reduce_scatter(comm, operands[0], self->stride, self->count);
  if (self->op == &lk_op_all_gather)
    return comm->all_gather(comm, operands[0], self->size, self->count);
  return comm->barrier(comm);
}

static void discard(lk_kernel *base) {
  free(base);
}

lk_status lk_prepare_exchange(lk_comm *comm, const lk_graph *graph, const lk_node *node,
                              lk_kernel **out) {
  exchange *self = lk_calloc(1, sizeof *self);
  LK_ALLOCATED(self);
  lk_value values = node->input_count ? node->inputs[0] : LK_NO_VALUE;
  *self = (exchange){.base = {.launch = launch, .discard = discard},
                     .op = node->op,
                     .comm = comm,
                     .count = lk_size_of(graph, values),
                     .size = lk_dtype_size(lk_dtype_of(graph, values)),
                     .stride = (size_t)node->attrs.step};
  *out = &self->base;
  return LK_OK;
}
