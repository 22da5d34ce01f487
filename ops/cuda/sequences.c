/* The launches for ragged tensors. */
#include "ops/sequences.h"
#include "ops/cuda/cuda.h"

enum { X, OFFSETS, FILLER };
enum { MOST_OPERANDS = 3 };

lk_status lk_cuda_offsets(const lk_cuda_request *request) {
  const lk_node *node = request->node;
  lk_cuda_tensor all[MOST_OPERANDS];
  lk_cuda_operands(request, node->input_count + 1, all);
  lk_launch launch = {.file = "sequences", .function = node->op->name, .width = 1, .blocks = 1};
  launch.arguments.offsets.rule = lk_offset_rule_of(&node->attrs, &all[node->input_count].type);
  launch.arguments.offsets.other_count = lk_count_sequences(&all[1].type);
  return lk_cuda_launch(request, &launch, node->input_count + 1, all);
}

lk_status lk_cuda_sequence_rows(const lk_cuda_request *request) {
  const lk_node *node = request->node;
  lk_cuda_tensor x = lk_cuda_operand(request, X);
  lk_cuda_tensor offsets = lk_cuda_operand(request, OFFSETS);
  lk_cuda_tensor out = lk_cuda_operand(request, node->input_count);
  lk_cuda_tensor filler = {0};
  if (node->input_count > FILLER) filler = lk_cuda_operand(request, FILLER);
  lk_sequences job = lk_sequences_of(node, &x.type.shape, &offsets.type, &out.type.shape);
  lk_launch launch = {.file = "sequences",
                      .function = "move_rows",
                      .width = lk_cuda_width((size_t)job.width, LK_TENSORS(x, filler, out)),
                      .arguments.sequences = job};
  launch.blocks = lk_blocks_for(lk_elements(&out.type.shape) / (size_t)launch.width);
  if (node->op != &lk_op_pool_rows)
    return lk_cuda_launch(request, &launch, LK_TENSORS(x, offsets, filler, out));
  launch.function = "pool_rows";
  launch.parameters = node->attrs.largest ? "maximizing" : "adding";
  return lk_cuda_launch(request, &launch, LK_TENSORS(x, offsets, out));
}
