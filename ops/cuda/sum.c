/* sum, max and sum_squares, in one launch, or in two where the parts of a long sum are worth
 * spreading.
 */
#include "ops/cuda/cuda.h"
#include "ops/walk.h"
#include "runtime/file.h"

enum { LEAST_VECTORS_PER_THREAD = 4 };

static lk_axes axes_of(const lk_shape *shape, const lk_view *view) {
  lk_axes axes = {.rank = shape->rank, .count = (int64_t)lk_elements(shape)};
  for (int axis = 0; axis < shape->rank; axis++) {
    axes.dims[axis] = shape->dims[shape->rank - 1 - axis];
    axes.strides[0][axis] = view->strides[shape->rank - 1 - axis];
  }
  return axes;
}

static lk_dtype accumulator_of(const lk_cuda_tensor *in, const lk_cuda_tensor *out) {
  if (!lk_is_float(in->type.dtype)) return LK_I64;
  return in->type.dtype == LK_F64 || out->type.dtype == LK_F64 ? LK_F64 : LK_F32;
}

/* The kernels' N and Combine. */
static lk_path arithmetic_of(const lk_cuda_request *request, lk_dtype accumulator) {
  const char *real = accumulator == LK_F64 ? "double" : "float";
  return lk_path_of("%s, %s", accumulator == LK_I64 ? "int64_t" : real,
                    request->node->op == &lk_op_max ? "maximizing" : "adding");
}

static lk_status add_parts(const lk_cuda_request *request, lk_cuda_tensor parts,
                           lk_cuda_tensor out) {
  const int64_t *dims = parts.type.shape.dims;
  lk_path arithmetic = arithmetic_of(request, parts.type.dtype);
  lk_launch launch = {
      .file = "sum", .function = "sum_across_lines", .width = 1, .parameters = arithmetic.text};
  lk_sum_arguments *job = &launch.arguments.sum;
  *job = (lk_sum_arguments){
      .kept.count = 1, .summed = {1, dims[0], {dims[0]}, {{dims[1]}}}, .scale = 1};
  job->tiles = lk_cut_tiles(request, &launch, 1, (size_t)dims[0], (size_t)dims[1]);
  job->tiles.part_rows = dims[0];
  launch.parts = 1;
  return lk_cuda_launch(request, &launch, LK_TENSORS(parts, out));
}

static lk_status add_sum(const lk_cuda_request *request, const lk_launch *launch, lk_cuda_tensor in,
                         lk_cuda_tensor out) {
  if (launch->parts == 1) return lk_cuda_launch(request, launch, LK_TENSORS(in, out));
  lk_shape shape = LK_SHAPE((int64_t)launch->parts, (int64_t)lk_elements(&out.type.shape));
  lk_cuda_tensor parts = lk_cuda_scratch(request, accumulator_of(&in, &out), shape, NULL);
  LK_TRY(lk_cuda_launch(request, launch, LK_TENSORS(in, parts)));
  return add_parts(request, parts, out);
}

lk_status lk_cuda_sum(const lk_cuda_request *request) {
  lk_cuda_tensor in = lk_cuda_operand(request, 0);
  lk_cuda_tensor out = lk_cuda_operand(request, 1);
  if (lk_elements(&in.type.shape) == 0)
    return lk_cuda_start_from(request, (lk_cuda_tensor){.operand = 0}, out);
  bool squares = request->node->op == &lk_op_sum_squares;
  lk_summation sum = lk_summation_of(&in.type.shape, &in.view, &out.type.shape, &out.view);
  size_t kept = lk_elements(&sum.kept);
  size_t lines = lk_elements(&sum.summed);
  lk_path arithmetic = arithmetic_of(request, accumulator_of(&in, &out));

  lk_launch launch = {.file = "sum", .width = lk_cuda_width(sum.length, LK_TENSORS(in, out))};
  lk_sum_arguments *job = &launch.arguments.sum;
  *job =
      (lk_sum_arguments){.tiles = {(int64_t)lines, (int64_t)sum.length},
                         .kept = axes_of(&sum.kept, &sum.kept_view),
                         .summed = axes_of(&sum.summed, &sum.summed_view),
                         .scale = request->node->op == &lk_op_sum ? request->node->attrs.scale : 1};
  if (!sum.sums_lines) {
    launch.function = "sum_across_lines";
    launch.parameters = arithmetic.text;
    job->tiles = lk_cut_tiles(request, &launch, kept, lines, sum.length);
    return add_sum(request, &launch, in, out);
  }
  size_t team = (size_t)lk_team_size(lines * sum.length);
  size_t most_parts = lines * sum.length / ((size_t)launch.width * team * LEAST_VECTORS_PER_THREAD);
  lk_path parameters = lk_path_of("%s, %zu, %s", arithmetic.text, team, squares ? "true" : "false");
  launch.function = "sum_along_lines";
  launch.parameters = parameters.text;
  launch.blocks = lk_blocks_for(kept * team);
  launch.parts =
      team == LK_WARP ? 1 : LK_MAX(LK_MIN(lk_full_grid(request) / launch.blocks, most_parts), 1);
  return add_sum(request, &launch, in, out);
}
