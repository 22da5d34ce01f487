/* Convolution and its gradients on channels-last images. oneDNN wants the filter in a blocked
 * layout of its choice, so each launch repacks it, or its gradient, through the workspace. */
#include "ops/cpu/onednn/primitive.h"

#include <string.h>

typedef struct conv {
  lk_cpu_kernel cpu;
  lk_primitive main, repack;
  size_t packed_bytes, out_bytes;
  size_t bias_at, bias_bytes;                    /* Room in the workspace. */
  int bias_operand, addend_operand, out_operand; /* 0 for an operand that is absent. */
} conv;

/* The window as oneDNN takes it, whose dilations count from 0. */
typedef struct geometry {
  dnnl_dims_t strides, gaps, before, after;
} geometry;

static geometry geometry_of(const lk_window *window) {
  geometry out = {0};
  for (int axis = 0; axis < 2; axis++) {
    out.strides[axis] = window->stride[axis];
    out.gaps[axis] = window->dilation[axis] - 1;
    out.before[axis] = window->pad_before[axis];
    out.after[axis] = window->pad_after[axis];
  }
  return out;
}

static dnnl_memory_desc_t image_layout(lk_draft *draft, const lk_cpu_request *request,
                                       int operand) {
  const lk_type *type = &lk_operand_info(request, operand)->type;
  lk_view view = lk_dense_view(&type->shape, (int[]){0, 2, 3, 1});
  return lk_draft_layout(draft, type->dtype, &type->shape, view.strides);
}

/* A filter as [group,] out, in, height, width. `swapped` exchanges out and in. */
static dnnl_memory_desc_t filter_layout(lk_draft *draft, const lk_type *filter, int groups,
                                        bool swapped, bool plain) {
  const int64_t *dims = filter->shape.dims;
  lk_shape shape = LK_SHAPE(groups, dims[0] / groups, dims[1], dims[2], dims[3]);
  if (swapped) shape = LK_SHAPE(groups, dims[1], dims[0] / groups, dims[2], dims[3]);
  lk_view view = lk_dense_view(&shape, swapped ? (int[]){0, 2, 1, 3, 4} : NULL);
  const int64_t *strides = view.strides;
  if (groups == 1) {
    shape = LK_SHAPE(shape.dims[1], shape.dims[2], dims[2], dims[3]);
    strides++;
  }
  return lk_draft_layout(draft, filter->dtype, &shape, plain ? strides : NULL);
}

static lk_status create_repack(lk_draft *draft, conv *kernel, const_dnnl_memory_desc_t from,
                               const_dnnl_memory_desc_t to) {
  LK_TRY(draft->status);
  LK_DNNL(dnnl_reorder_primitive_desc_create(&draft->descriptor, from, draft->engine, to,
                                             draft->engine, draft->attr));
  return lk_primitive_create(&kernel->repack, draft, 2, (int[]){DNNL_ARG_FROM, DNNL_ARG_TO}, 1);
}

/* `ids` names the main primitive's arguments: two images, the filter, and perhaps a bias. */
static lk_status create_primitives(const lk_draft *draft, conv *kernel, const int *ids,
                                   const_dnnl_memory_desc_t plain) {
  LK_TRY(lk_primitive_create(&kernel->main, draft, kernel->bias_operand ? 4 : 3, ids, 1));
  const_dnnl_memory_desc_t packed =
      dnnl_primitive_desc_query_md(draft->descriptor, dnnl_query_exec_arg_md, ids[2]);
  kernel->packed_bytes = lk_round_up(dnnl_memory_desc_get_size(packed), LK_ALIGNMENT);

  bool unpacks = ids[2] == DNNL_ARG_DIFF_WEIGHTS;
  lk_draft repack;
  lk_draft_begin(&repack, draft->threads, false);
  lk_status status =
      create_repack(&repack, kernel, unpacks ? packed : plain, unpacks ? plain : packed);
  lk_draft_end(&repack);
  kernel->bias_at =
      kernel->packed_bytes + LK_MAX(kernel->main.scratch_bytes, kernel->repack.scratch_bytes);
  kernel->cpu.base.workspace_bytes =
      kernel->bias_at + lk_round_up(kernel->bias_bytes, LK_ALIGNMENT);
  kernel->cpu.base.is_slow = kernel->main.is_reference;
  return status;
}

/* The input's gradient is a transposed convolution, which can add to its output. */
static lk_status create_image_op(lk_draft *draft, const lk_cpu_request *request, conv *kernel) {
  static const int ids[] = {DNNL_ARG_SRC, DNNL_ARG_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS};
  const lk_attrs *attrs = &kernel->cpu.attrs;
  const lk_type *filter = &lk_operand_info(request, 1)->type;
  bool transposed = request->node->op == &lk_op_conv_input_grad;
  geometry window = geometry_of(&attrs->window);
  dnnl_memory_desc_t from = image_layout(draft, request, 0);
  dnnl_memory_desc_t to = image_layout(draft, request, kernel->out_operand);
  dnnl_memory_desc_t any = filter_layout(draft, filter, attrs->groups, transposed, false);
  dnnl_memory_desc_t plain = filter_layout(draft, filter, attrs->groups, transposed, true);
  dnnl_memory_desc_t bias = NULL;
  if (kernel->bias_operand)
    bias = lk_draft_layout(draft, LK_F32, &LK_SHAPE(filter->shape.dims[0]), (int64_t[]){1});
  LK_TRY(draft->status);
  if (transposed) {
    LK_DNNL(dnnl_deconvolution_forward_primitive_desc_create(
        &draft->descriptor, draft->engine, dnnl_forward_training, dnnl_deconvolution_direct, from,
        any, NULL, to, window.strides, window.gaps, window.before, window.after, draft->attr));
  } else {
    LK_DNNL(dnnl_convolution_forward_primitive_desc_create(
        &draft->descriptor, draft->engine, dnnl_forward_training, dnnl_convolution_direct, from,
        any, bias, to, window.strides, window.gaps, window.before, window.after, draft->attr));
  }
  return create_primitives(draft, kernel, ids, plain);
}

/* oneDNN's SSE4.1 kernel faults on a bias that is not aligned, as a slice may be. */
static void *aligned_bias(const lk_cpu_call *call) {
  const conv *kernel = (const conv *)call->kernel;
  void *bias = kernel->bias_operand ? call->operands[kernel->bias_operand] : NULL;
  if (!bias || (uintptr_t)bias % LK_ALIGNMENT == 0) return bias;
  return memcpy(call->workspace + kernel->bias_at, bias, kernel->bias_bytes);
}

static lk_status run_image_op(const lk_cpu_call *call) {
  const conv *kernel = (const conv *)call->kernel;
  void *const *operands = call->operands;
  void *out = operands[kernel->out_operand];
  char *packed = call->workspace;
  char *scratch = packed + kernel->packed_bytes;
  if (kernel->addend_operand)
    lk_start_from_addend(operands[kernel->addend_operand], out, kernel->out_bytes);
  LK_TRY(lk_primitive_run(&kernel->repack, 0, (void *[]){operands[1], packed}, scratch));
  return lk_primitive_run(&kernel->main, 0,
                          (void *[]){operands[0], out, packed, aligned_bias(call)}, scratch);
}

static lk_status create_filter_grad(lk_draft *draft, const lk_cpu_request *request, conv *kernel) {
  static const int ids[] = {DNNL_ARG_DIFF_DST, DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS};
  const lk_attrs *attrs = &kernel->cpu.attrs;
  const lk_type *gradient = &lk_operand_info(request, kernel->out_operand)->type;
  lk_type filter = {lk_operand_info(request, 0)->type.dtype, gradient->shape};
  geometry window = geometry_of(&attrs->window);
  dnnl_memory_desc_t dy = image_layout(draft, request, 0);
  dnnl_memory_desc_t x = image_layout(draft, request, 1);
  dnnl_memory_desc_t forward_filter = filter_layout(draft, &filter, attrs->groups, false, false);
  dnnl_memory_desc_t any = filter_layout(draft, gradient, attrs->groups, false, false);
  dnnl_memory_desc_t plain = filter_layout(draft, gradient, attrs->groups, false, true);
  LK_TRY(draft->status);
  LK_DNNL(dnnl_convolution_forward_primitive_desc_create(
      &draft->hint, draft->engine, dnnl_forward_training, dnnl_convolution_direct, x,
      forward_filter, NULL, dy, window.strides, window.gaps, window.before, window.after,
      draft->attr));
  LK_DNNL(dnnl_convolution_backward_weights_primitive_desc_create(
      &draft->descriptor, draft->engine, dnnl_convolution_direct, x, any, NULL, dy, window.strides,
      window.gaps, window.before, window.after, draft->hint, draft->attr));
  return create_primitives(draft, kernel, ids, plain);
}

static lk_status run_filter_grad(const lk_cpu_call *call) {
  const conv *kernel = (const conv *)call->kernel;
  void *const *operands = call->operands;
  char *packed = call->workspace;
  char *scratch = packed + kernel->packed_bytes;
  LK_TRY(lk_primitive_run(&kernel->main, 0, (void *[]){operands[0], operands[1], packed}, scratch));
  return lk_primitive_run(&kernel->repack, 0, (void *[]){packed, operands[kernel->out_operand]},
                          scratch);
}

static void release(lk_cpu_kernel *cpu) {
  lk_primitive_destroy(&((conv *)cpu)->main);
  lk_primitive_destroy(&((conv *)cpu)->repack);
}

/* oneDNN's bf16 filter gradient reads past an image that is narrower than the stride, and
 * gives NaN if it finds one there. */
static bool reads_past_image(const lk_cpu_request *request) {
  const lk_type *image = &lk_operand_info(request, 1)->type;
  return image->dtype == LK_BF16 && image->shape.dims[3] < request->node->attrs.window.stride[1];
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  conv *kernel = (conv *)cpu;
  const lk_node *node = request->node;
  bool of_filter = node->op == &lk_op_conv_filter_grad;
  if (of_filter && reads_past_image(request)) return lk_no_kernel();
  cpu->begin = of_filter ? run_filter_grad : run_image_op;
  cpu->release = release;
  kernel->bias_operand = lk_if_present(node, node->op->bias_input);
  kernel->addend_operand = lk_if_present(node, node->op->addend_input);
  kernel->out_operand = node->input_count;
  kernel->out_bytes = lk_type_bytes(&lk_operand_info(request, kernel->out_operand)->type);
  if (kernel->bias_operand)
    kernel->bias_bytes = lk_type_bytes(&lk_operand_info(request, kernel->bias_operand)->type);

  lk_draft draft;
  lk_draft_begin(&draft, request->target->device.threads, kernel->addend_operand);
  lk_status status = of_filter ? create_filter_grad(&draft, request, kernel)
                               : create_image_op(&draft, request, kernel);
  lk_draft_end(&draft);
  return status;
}

lk_cpu_entries lk_conv_entries = {
    {&lk_op_conv, prepare, sizeof(conv), 0},
    {&lk_op_conv_input_grad, prepare, sizeof(conv), 0},
    {&lk_op_conv_filter_grad, prepare, sizeof(conv), 0},
    {0},
};
