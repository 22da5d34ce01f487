/* Batch norm, and the ops that work on rows: layer norm, softmax, cross-entropy and top-k. */
#include "ops/cuda/cuda.h"
#include "runtime/file.h"

/* Sums per column take two launches: one that tiles the matrix, and one that adds up the parts. */
typedef struct tiling {
  lk_launch tiled, totals;
} tiling;

static tiling tiling_of(const lk_cuda_request *request, const char *file, size_t columns, int count,
                        const lk_cuda_tensor *tensors) {
  const lk_attrs *attrs = &request->node->attrs;
  lk_launch launch = {.file = file,
                      .function = request->node->op->name,
                      .width = lk_cuda_width(columns, count, tensors)};
  size_t rows = lk_elements(&tensors[0].type.shape) / columns;
  lk_tiles tiles = lk_cut_tiles(request, &launch, 1, rows, columns);
  launch.arguments.norm = (lk_norm_arguments){tiles, lk_norm_rule_of(attrs), attrs->relu};
  return (tiling){launch,
                  {.file = file,
                   .width = 1,
                   .blocks = lk_ceil_div(columns, LK_TOTAL_LANES),
                   .arguments = launch.arguments}};
}

static lk_cuda_tensor room_for_parts(const lk_cuda_request *request, const tiling *launches) {
  const lk_tiles *tiles = &launches->tiled.arguments.norm.tiles;
  return lk_cuda_scratch(request, LK_F32, LK_SHAPE(tiles->parts, 2, tiles->columns), NULL);
}

static tiling by_channel(const lk_cuda_request *request, int count, const lk_cuda_tensor *tensors) {
  return tiling_of(request, "batch_norm", (size_t)tensors[0].type.shape.dims[1], count, tensors);
}

lk_status lk_cuda_channel_moments(const lk_cuda_request *request) {
  lk_cuda_tensor x = lk_cuda_operand(request, 0);
  tiling launches = by_channel(request, 1, &x);
  lk_cuda_tensor parts = room_for_parts(request, &launches);
  launches.tiled.function = "moment_parts";
  launches.totals.function = "moment_totals";
  LK_TRY(lk_cuda_launch(request, &launches.tiled, LK_TENSORS(x, parts)));
  return lk_cuda_launch(request, &launches.totals,
                        LK_TENSORS(x, parts, lk_cuda_operand(request, 1)));
}

lk_status lk_cuda_batch_statistics(const lk_cuda_request *request) {
  enum { OLD_MEAN = 1, OPERANDS = 6 };
  lk_cuda_tensor tensors[OPERANDS];
  lk_cuda_operands(request, OPERANDS, tensors);
  int64_t channels = tensors[OLD_MEAN].type.shape.dims[0];
  lk_launch launch = {.file = "batch_norm",
                      .function = "batch_statistics",
                      .width = 1,
                      .blocks = lk_blocks_for((size_t)channels),
                      .arguments.norm = {.tiles.columns = channels,
                                         .rule = lk_norm_rule_of(&request->node->attrs)}};
  return lk_cuda_launch(request, &launch, OPERANDS, tensors);
}

lk_status lk_cuda_normalize(const lk_cuda_request *request) {
  enum { OPERANDS = 6 };
  lk_cuda_tensor tensors[OPERANDS];
  lk_cuda_operands(request, OPERANDS, tensors);
  tiling launches = by_channel(request, OPERANDS, tensors);
  return lk_cuda_launch(request, &launches.tiled, OPERANDS, tensors);
}

/* The operands of normalize_sums, and then the two that rectified_sums has in place of Y and
 * PASSED. */
lk_status lk_cuda_normalize_sums(const lk_cuda_request *request) {
  enum { DY, X, STATISTICS, Y, PASSED, SUMS, DSCALE, DBIAS, SCALE, BIAS, OPERANDS };
  lk_cuda_tensor all[OPERANDS] = {{.operand = 0}};
  lk_cuda_operands(request, DBIAS + 1, all);
  if (request->node->op == &lk_op_rectified_sums) {
    all[SCALE] = all[Y];
    all[BIAS] = all[PASSED];
    all[Y] = LK_NO_TENSOR;
  }
  if (!lk_is_present(&all[Y])) all[PASSED] = LK_NO_TENSOR;
  tiling launches = by_channel(request, OPERANDS, all);
  lk_cuda_tensor parts = room_for_parts(request, &launches);
  launches.tiled.function = "gradient_parts";
  launches.totals.function = "gradient_totals";
  LK_TRY(lk_cuda_launch(request, &launches.tiled,
                        LK_TENSORS(all[DY], all[X], all[STATISTICS], all[SCALE], all[BIAS], all[Y],
                                   all[PASSED], parts)));
  return lk_cuda_launch(request, &launches.totals,
                        LK_TENSORS(all[STATISTICS], parts, all[SUMS], all[DSCALE], all[DBIAS]));
}

/* The operands of rectified_grad, of which normalize_grad lacks the bias. */
lk_status lk_cuda_normalize_grad(const lk_cuda_request *request) {
  enum { DY, X, STATISTICS, SCALE, BIAS, SUMS, DX, OPERANDS };
  lk_cuda_tensor all[OPERANDS];
  lk_cuda_operands(request, SUMS, all);
  all[SUMS] = lk_cuda_operand(request, request->node->input_count - 1);
  all[DX] = lk_cuda_operand(request, request->node->input_count);
  if (request->node->op == &lk_op_normalize_grad) all[BIAS] = LK_NO_TENSOR;
  tiling launches = by_channel(request, OPERANDS, all);
  launches.tiled.function = "normalize_grad";
  return lk_cuda_launch(request, &launches.tiled, OPERANDS, all);
}

/* ---- Ops with a team of threads per row of operand 0's last axis ---- */

static size_t width_of(const lk_cuda_tensor *rows) {
  return (size_t)rows->type.shape.dims[rows->type.shape.rank - 1];
}

static lk_status add_rows(const lk_cuda_request *request, const char *file, int count,
                          const char *more_parameters) {
  const lk_node *node = request->node;
  lk_cuda_tensor tensors[LK_KERNEL_OPERANDS];
  lk_cuda_operands(request, count, tensors);
  size_t width = width_of(tensors);
  size_t rows = lk_elements(&tensors[0].type.shape) / width;
  int team = lk_team_size(width);
  lk_path parameters = lk_path_of("%d%s", team, more_parameters);
  lk_launch launch = {.file = file,
                      .function = node->op->name,
                      .width = lk_cuda_width(width, count, tensors),
                      .parameters = parameters.text,
                      .blocks = lk_blocks_for(rows * (size_t)team),
                      .arguments.row = {(int64_t)rows,
                                        (int64_t)width,
                                        LK_IGNORED_LABEL,
                                        (float)node->attrs.epsilon,
                                        (float)node->attrs.rate,
                                        {node->attrs.index},
                                        node->attrs.uncentred}};
  return lk_cuda_launch(request, &launch, count, tensors);
}

lk_status lk_cuda_softmax_rows(const lk_cuda_request *request) {
  return add_rows(request, "softmax", request->node->input_count + request->node->output_count, "");
}

/* Tells the kernel how many vectors of a row each member holds in registers: all, or none. */
static lk_status add_held_rows(const lk_cuda_request *request, int count) {
  enum { MOST_HELD = 4 };
  lk_cuda_tensor tensors[LK_KERNEL_OPERANDS];
  lk_cuda_operands(request, count, tensors);
  size_t width = width_of(tensors);
  size_t turns = lk_ceil_div(width, (size_t)lk_cuda_width(width, count, tensors) *
                                        (size_t)lk_team_size(width));
  return add_rows(request, "layer_norm", count,
                  lk_path_of(", %zu", turns <= MOST_HELD ? turns : 0).text);
}

lk_status lk_cuda_layer_norm(const lk_cuda_request *request) {
  return add_held_rows(request, request->node->input_count + request->node->output_count);
}

/* The weights' gradients come first, since dx may overwrite dy. */
lk_status lk_cuda_layer_norm_grad(const lk_cuda_request *request) {
  enum { DY, X, STATISTICS, SCALE, ADDEND, DX, DSCALE, DBIAS, OPERANDS };
  lk_cuda_tensor all[OPERANDS];
  lk_cuda_operands(request, OPERANDS, all);
  tiling launches = tiling_of(request, "layer_norm", width_of(all), X + 1, all);
  lk_cuda_tensor parts = room_for_parts(request, &launches);
  launches.tiled.function = "weight_grad_parts";
  launches.totals.function = "weight_grad_totals";
  LK_TRY(lk_cuda_launch(request, &launches.tiled,
                        LK_TENSORS(all[DY], all[X], all[STATISTICS], parts)));
  LK_TRY(lk_cuda_launch(request, &launches.totals, LK_TENSORS(parts, all[DSCALE], all[DBIAS])));
  return add_held_rows(request, DX + 1);
}

lk_status lk_cuda_top_k(const lk_cuda_request *request) {
  lk_cuda_tensor x = lk_cuda_operand(request, 0);
  if (width_of(&x) > UINT32_MAX) return lk_no_cuda_kernel();
  const char *number = x.type.dtype == LK_F64 ? ", double" : ", float";
  return add_rows(request, "top_k", 3, lk_is_float(x.type.dtype) ? number : ", int64_t");
}
