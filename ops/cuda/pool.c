#include "ops/cuda/cuda.h"

static bool is_max(const lk_node *node) {
  return node->op == &lk_op_max_pool || node->op == &lk_op_max_pool_grad;
}

/* A launch with a thread per vector of `over`. Operand 1 has the pooled shape in both directions.
 */
static lk_status add_pooling(const lk_cuda_request *request, lk_launch launch, const lk_shape *over,
                             int count, const lk_cuda_tensor *tensors) {
  const lk_window *window = &request->node->attrs.window;
  lk_shape image = lk_cuda_operand(request, 0).type.shape;
  lk_shape pooled = lk_cuda_operand(request, 1).type.shape;
  if (lk_span(&image, 2, 4) > INT32_MAX) return lk_no_cuda_kernel();
  launch.file = "pool";
  launch.width = lk_cuda_width((size_t)image.dims[1], count, tensors);
  launch.blocks = lk_blocks_for(lk_elements(over) / (size_t)launch.width);
  launch.arguments.pool = (lk_pool_arguments){.rows = lk_pool_axis_of(window, 0, image.dims[2]),
                                              .columns = lk_pool_axis_of(window, 1, image.dims[3]),
                                              .images = image.dims[0],
                                              .channels = image.dims[1],
                                              .out_height = pooled.dims[2],
                                              .out_width = pooled.dims[3],
                                              .count_padding = window->count_padding};
  return lk_cuda_launch(request, &launch, count, tensors);
}

lk_status lk_cuda_pool(const lk_cuda_request *request) {
  lk_cuda_tensor y = lk_cuda_operand(request, 1);
  lk_launch launch = {.function = "pool", .parameters = is_max(request->node) ? "true" : "false"};
  return add_pooling(request, launch, &y.type.shape,
                     LK_TENSORS(lk_cuda_operand(request, 0), y, LK_NO_TENSOR));
}

lk_status lk_cuda_pool_grad(const lk_cuda_request *request) {
  enum { X, DY, DX, OPERANDS };
  lk_cuda_tensor all[OPERANDS];
  lk_cuda_operands(request, OPERANDS, all);
  lk_cuda_tensor winners = LK_NO_TENSOR;
  if (is_max(request->node)) {
    winners = lk_cuda_scratch(request, LK_I32, all[DY].type.shape, NULL);
    LK_TRY(add_pooling(request, (lk_launch){.function = "pool", .parameters = "true"},
                       &all[DY].type.shape, LK_TENSORS(all[X], LK_NO_TENSOR, winners)));
  }
  return add_pooling(request, (lk_launch){.function = "pool_grad"}, &all[DX].type.shape,
                     LK_TENSORS(winners, all[DY], all[DX]));
}
