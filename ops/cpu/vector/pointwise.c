/* The kernels that are chains over tiles: pointwise ops, and those that copy or add a tensor into
 * a part of another. */
#include "ops/cpu/vector/tiles.h"

#include <stdlib.h>

static const lk_chain copy_chain = {1, {{LK_FORMULA_COPY, {0}}}};
static const lk_chain add_chain = {1, {{LK_FORMULA_ADD, {0, 1}}}};

typedef struct tiled {
  lk_cpu_kernel cpu;
  lk_tiling tiling;
  size_t out_bytes;
} tiled;

/* Launches get the address of element 0, so the offset is already applied. */
static lk_view view_of(const lk_value_info *info) {
  lk_view view = info->view;
  view.offset = 0;
  return view;
}

/* ---- Pointwise ops ---- */

static lk_status run_pointwise(const lk_cpu_call *call) {
  const lk_tiling *tiling = &((const tiled *)call->kernel)->tiling;
  void *tensors[LK_WALK_TENSORS];
  lk_output_first(tiling, call, tensors);
  lk_run_tiles(tiling, call, tensors);
  return LK_OK;
}

static lk_status prepare_pointwise(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  const lk_node *node = request->node;
  if (!lk_can_chain(request->graph, node)) return lk_no_kernel();
  const lk_shape *shape = &lk_operand_info(request, node->input_count)->type.shape;
  lk_chain chain = lk_chain_of(node);
  ((tiled *)cpu)->tiling = lk_tiling_of_node(request, &chain, shape);
  cpu->run = run_pointwise;
  lk_cpu_split(request, cpu, lk_elements(shape), 0);
  return LK_OK;
}

/* ---- Writing `from` into the view `to`, or adding it there ---- */

static lk_tiling transfer_of(const lk_value_info *from, lk_dtype to_dtype, lk_view to, bool adds) {
  lk_dtype dtypes[] = {to_dtype, from->type.dtype, to_dtype};
  lk_view views[] = {to, view_of(from), to};
  return lk_tiling_of(adds ? &add_chain : &copy_chain, &from->type.shape, adds ? 3 : 2, dtypes,
                      views);
}

static void transfer(const lk_tiling *tiling, const lk_cpu_call *call, void *to, void *from) {
  lk_run_tiles(tiling, call, (void *[]){to, from, to});
}

static lk_status run_store(const lk_cpu_call *call) {
  transfer(&((const tiled *)call->kernel)->tiling, call, call->operands[0], call->operands[1]);
  return LK_OK;
}

static lk_status prepare_store(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  const lk_value_info *state = lk_operand_info(request, 0);
  ((tiled *)cpu)->tiling = transfer_of(lk_operand_info(request, 1), state->type.dtype,
                                       view_of(state), cpu->attrs.accumulate);
  cpu->run = run_store;
  lk_cpu_split(request, cpu, lk_elements(&state->type.shape), 0);
  return LK_OK;
}

static lk_status begin_unslice(const lk_cpu_call *call) {
  size_t bytes = ((const tiled *)call->kernel)->out_bytes;
  if (!call->operands[1]) memset(call->operands[2], 0, bytes);
  lk_start_from_addend(call->operands[1], call->operands[2], bytes);
  return LK_OK;
}

static lk_status run_unslice(const lk_cpu_call *call) {
  transfer(&((const tiled *)call->kernel)->tiling, call, call->operands[2], call->operands[0]);
  return LK_OK;
}

static lk_status prepare_unslice(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  tiled *kernel = (tiled *)cpu;
  const lk_value_info *part = lk_operand_info(request, 0);
  const lk_value_info *out = lk_operand_info(request, 2);
  lk_view to = view_of(out);
  lk_op_slice.view(request->node, &out->type.shape, &part->type.shape, &to);
  kernel->tiling = transfer_of(part, out->type.dtype, to, request->node->inputs[1]);
  kernel->out_bytes = lk_type_bytes(&out->type);
  cpu->begin = begin_unslice;
  cpu->run = run_unslice;
  lk_cpu_split(request, cpu, lk_elements(&part->type.shape), 0);
  return LK_OK;
}

/* ---- concat ---- */

typedef struct concat {
  lk_cpu_kernel cpu;
  int count;
  lk_tiling *parts;
} concat;

static lk_status run_concat(const lk_cpu_call *call) {
  const concat *kernel = (const concat *)call->kernel;
  for (int k = 0; k < kernel->count; k++)
    transfer(&kernel->parts[k], call, call->operands[kernel->count], call->operands[k]);
  return LK_OK;
}

static void release_concat(lk_cpu_kernel *cpu) {
  free(((concat *)cpu)->parts);
}

static lk_status prepare_concat(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  concat *kernel = (concat *)cpu;
  kernel->count = request->node->input_count;
  const lk_value_info *out = lk_operand_info(request, kernel->count);
  if (!lk_is_float(out->type.dtype)) return lk_no_kernel();
  cpu->run = run_concat;
  cpu->release = release_concat;
  kernel->parts = lk_calloc((size_t)kernel->count, sizeof *kernel->parts);
  LK_ALLOCATED(kernel->parts);
  lk_view to = view_of(out);
  for (int k = 0; k < kernel->count; k++) {
    const lk_value_info *part = lk_operand_info(request, k);
    kernel->parts[k] = transfer_of(part, out->type.dtype, to, false);
    to.offset += part->type.shape.dims[cpu->attrs.axis] * to.strides[cpu->attrs.axis];
  }
  lk_cpu_split(request, cpu, lk_elements(&out->type.shape), 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_pointwise_entries) = {
    {NULL, prepare_pointwise, sizeof(tiled), 0},
    {&lk_op_store, prepare_store, sizeof(tiled), 0},
    {&lk_op_unslice, prepare_unslice, sizeof(tiled), 0},
    {&lk_op_concat, prepare_concat, sizeof(concat), 0},
    {0},
};
