/* sum, max, and the sums of squares and of products, in one launch, or in two where the parts of a
 * long sum are worth spreading. */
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
  job->tiles.lanes = LK_MIN(job->tiles.lanes, LK_TOTAL_LANES);
  launch.blocks = lk_ceil_div((size_t)dims[1], (size_t)job->tiles.lanes);
  launch.parts = 1;
  return lk_cuda_launch(request, &launch, LK_TENSORS(parts, LK_NO_TENSOR, out));
}

static lk_status launch_sum(const lk_cuda_request *request, const lk_launch *launch,
                            lk_cuda_tensor in, lk_cuda_tensor factors, lk_cuda_tensor out) {
  if (launch->parts == 1) return lk_cuda_launch(request, launch, LK_TENSORS(in, factors, out));
  lk_shape shape = LK_SHAPE((int64_t)launch->parts, (int64_t)lk_elements(&out.type.shape));
  lk_cuda_tensor parts = lk_cuda_scratch(request, accumulator_of(&in, &out), shape, NULL);
  LK_TRY(lk_cuda_launch(request, launch, LK_TENSORS(in, factors, parts)));
  return add_parts(request, parts, out);
}

static lk_status add_sum(const lk_cuda_request *request, lk_cuda_tensor in,
                         lk_cuda_tensor factors) {
  const lk_node *node = request->node;
  lk_cuda_tensor out = lk_cuda_operand(request, node->input_count);
  if (lk_elements(&in.type.shape) == 0) return lk_cuda_start_from(request, LK_NO_TENSOR, out);
  bool is_scaled = node->op == &lk_op_sum || node->op == &lk_op_reduce_chain;
  lk_summation sum = lk_summation_of(&in.type.shape, &in.view, &out.type.shape, &out.view);
  size_t kept = lk_elements(&sum.kept);
  size_t lines = lk_elements(&sum.summed);
  lk_path arithmetic = arithmetic_of(request, accumulator_of(&in, &out));

  lk_launch launch = {.file = "sum",
                      .width = lk_cuda_width(sum.length, LK_TENSORS(in, factors, out))};
  lk_sum_arguments *job = &launch.arguments.sum;
  *job = (lk_sum_arguments){.tiles = {(int64_t)lines, (int64_t)sum.length},
                            .kept = axes_of(&sum.kept, &sum.kept_view),
                            .summed = axes_of(&sum.summed, &sum.summed_view),
                            .scale = is_scaled ? node->attrs.scale : 1};
  if (!sum.sums_lines) {
    launch.function = "sum_across_lines";
    launch.parameters = arithmetic.text;
    job->tiles = lk_cut_tiles(request, &launch, kept, lines, sum.length);
    return launch_sum(request, &launch, in, factors, out);
  }
  size_t team = (size_t)lk_team_size(lines * sum.length);
  size_t most_parts = lines * sum.length / ((size_t)launch.width * team * LEAST_VECTORS_PER_THREAD);
  lk_path parameters = lk_path_of("%s, %zu", arithmetic.text, team);
  launch.function = "sum_along_lines";
  launch.parameters = parameters.text;
  launch.blocks = lk_blocks_for(kept * team);
  launch.parts =
      team == LK_WARP ? 1 : LK_MAX(LK_MIN(lk_full_grid(request) / launch.blocks, most_parts), 1);
  return launch_sum(request, &launch, in, factors, out);
}

lk_status lk_cuda_sum(const lk_cuda_request *request) {
  lk_cuda_tensor in = lk_cuda_operand(request, 0);
  return add_sum(request, in, request->node->op == &lk_op_sum_squares ? in : LK_NO_TENSOR);
}

/* Copies the tensor unless it has that view. */
static lk_status arrange(const lk_cuda_request *request, const int *order, lk_cuda_tensor *tensor) {
  lk_cuda_tensor given = *tensor;
  lk_view wanted = lk_dense_view(&given.type.shape, order);
  if (lk_same_strides(&given.type.shape, &given.view, &wanted)) return LK_OK;
  *tensor = lk_cuda_scratch(request, given.type.dtype, given.type.shape, order);
  return lk_cuda_copy(request, *tensor, given);
}

static bool sums_products(const lk_cuda_request *request) {
  const lk_node *node = request->node;
  const lk_chain *chain = node->attrs.data;
  for (int i = 0; i < node->input_count; i++)
    if (!lk_shape_equal(&lk_operand_of(request->graph, node, i)->type.shape, &node->attrs.shape))
      return false;
  return lk_join_of(node) == LK_FORMULA_ADD && chain->step_count == 1 &&
         chain->steps[0].formula == LK_FORMULA_MUL;
}

static bool repeats(const lk_cuda_tensor *tensor) {
  for (int axis = 0; axis < tensor->type.shape.rank; axis++)
    if (tensor->type.shape.dims[axis] > 1 && tensor->view.strides[axis] == 0) return true;
  return false;
}

/* The only reduce_chain that passes make for a GPU. Its output lies in the order of the first input
 * that repeats nothing, or else by rows. */
lk_status lk_cuda_sum_of_products(const lk_cuda_request *request) {
  const lk_node *node = request->node;
  if (!sums_products(request)) return lk_no_cuda_kernel();
  lk_cuda_tensor left = lk_cuda_operand(request, 0);
  lk_cuda_tensor right = lk_cuda_operand(request, node->input_count - 1);
  const lk_cuda_tensor *leader = repeats(&left) ? &right : &left;
  int axes[LK_MAX_RANK];
  lk_view_order(&leader->type.shape, &leader->view, axes);
  const int *order = repeats(leader) ? NULL : axes;
  LK_TRY(arrange(request, order, &left));
  LK_TRY(arrange(request, order, &right));
  return add_sum(request, left, right);
}
