#include "ops/cuda/cuda.h"

lk_status lk_cuda_update(const lk_cuda_request *request) {
  const lk_node *node = request->node;
  if (node->input_count > LK_KERNEL_OPERANDS) return lk_no_cuda_kernel();
  lk_cuda_tensor tensors[LK_KERNEL_OPERANDS] = {{.operand = 0}};
  lk_cuda_operands(request, node->input_count, tensors);
  size_t count = lk_elements(&tensors[LK_UPDATE_MASTER].type.shape);
  lk_launch launch = {
      .file = "update",
      .function = "update",
      .width = lk_cuda_width(count, node->input_count, tensors),
      .arguments.update = {*(const lk_update_rule *)node->attrs.data, (int64_t)count,
                           (int64_t)lk_elements(&tensors[LK_UPDATE_SQUARES].type.shape)}};
  launch.blocks = LK_MIN(lk_blocks_for(count / (size_t)launch.width), lk_full_grid(request));
  return lk_cuda_launch(request, &launch, node->input_count, tensors);
}
