/* A kernel as a list of steps, and the tensors that they work on. */
#include "ops/cuda/cuda.h"

#include <stdlib.h>

typedef struct lk_cuda_kernel {
  lk_kernel base;
  const lk_gpu *gpu;
  lk_cuda_step *first, *last;
} kernel;

size_t lk_common_alignment(size_t alignment, int64_t bytes) {
  size_t bits = alignment | (size_t)bytes;
  return bits & (0 - bits);
}

lk_cuda_tensor lk_cuda_operand(const lk_cuda_request *request, int operand) {
  const lk_value_info *info = lk_operand_of(request->graph, request->node, operand);
  lk_cuda_tensor tensor = {.type = info->type, .view = info->view, .operand = operand};
  int64_t start = info->view.offset * (int64_t)lk_dtype_size(info->type.dtype);
  tensor.alignment = lk_common_alignment(LK_ALIGNMENT, start);
  tensor.view.offset = 0;
  return tensor;
}

void lk_cuda_operands(const lk_cuda_request *request, int count, lk_cuda_tensor *out) {
  for (int i = 0; i < count; i++)
    out[i] = lk_cuda_operand(request, i);
}

lk_cuda_tensor lk_cuda_scratch(const lk_cuda_request *request, lk_dtype dtype, lk_shape shape,
                               const int *order) {
  size_t *used = &request->kernel->base.workspace_bytes;
  lk_cuda_tensor tensor = {
      {dtype, shape}, lk_dense_view(&shape, order), LK_IN_WORKSPACE, *used, LK_ALIGNMENT};
  *used += lk_round_up(lk_type_bytes(&tensor.type), LK_ALIGNMENT);
  return tensor;
}

lk_cuda_tensor lk_cuda_viewed(lk_cuda_tensor tensor, lk_shape shape, lk_view view) {
  int64_t skipped = view.offset * (int64_t)lk_dtype_size(tensor.type.dtype);
  tensor.type.shape = shape;
  tensor.view = view;
  tensor.view.offset = 0;
  tensor.offset += (size_t)skipped;
  tensor.alignment = lk_common_alignment(tensor.alignment, skipped);
  return tensor;
}

lk_cuda_tensor lk_cuda_transposed(lk_cuda_tensor tensor) {
  lk_cuda_tensor out = tensor;
  int last = tensor.type.shape.rank - 1;
  for (int turn = 0; turn < 2; turn++) {
    out.type.shape.dims[last - turn] = tensor.type.shape.dims[last - 1 + turn];
    out.view.strides[last - turn] = tensor.view.strides[last - 1 + turn];
  }
  return out;
}

void *lk_cuda_add_step(const lk_cuda_request *request, size_t size, int count,
                       const lk_cuda_tensor *tensors) {
  kernel *owner = request->kernel;
  lk_cuda_step *step = lk_calloc(1, size);
  if (!step) return NULL;
  step->tensor_count = count;
  for (int i = 0; i < count; i++)
    step->places[i] =
        (struct lk_cuda_place){lk_is_present(&tensors[i]), tensors[i].operand, tensors[i].offset};
  *(owner->last ? &owner->last->next : &owner->first) = step;
  owner->last = step;
  return step;
}

typedef struct filling {
  lk_cuda_step step;
  size_t bytes;
} filling;

static lk_status fill(lk_cuda_step *step, cudaStream_t stream, void *const *addresses) {
  size_t bytes = ((const filling *)step)->bytes;
  if (!addresses[0]) {
    LK_CUDA(cudaMemsetAsync(addresses[1], 0, bytes, stream));
  } else if (addresses[0] != addresses[1]) {
    LK_CUDA(cudaMemcpyAsync(addresses[1], addresses[0], bytes, cudaMemcpyDefault, stream));
  }
  return LK_OK;
}

lk_status lk_cuda_start_from(const lk_cuda_request *request, lk_cuda_tensor addend,
                             lk_cuda_tensor out) {
  filling *self = lk_cuda_add_step(request, sizeof *self, LK_TENSORS(addend, out));
  LK_ALLOCATED(self);
  self->step.run = fill;
  self->bytes = lk_type_bytes(&out.type);
  return LK_OK;
}

static lk_status launch(lk_kernel *base, lk_lane lane, void *const *operands, void *workspace) {
  const kernel *self = (const kernel *)base;
  LK_TRY(lk_gpu_use(self->gpu));
  for (lk_cuda_step *step = self->first; step; step = step->next) {
    void *addresses[LK_KERNEL_OPERANDS] = {NULL};
    for (int i = 0; i < step->tensor_count; i++) {
      const struct lk_cuda_place *place = &step->places[i];
      if (!place->is_present) continue;
      char *start = place->operand == LK_IN_WORKSPACE ? workspace : operands[place->operand];
      addresses[i] = start + place->offset;
    }
    LK_TRY(step->run(step, self->gpu->streams[lane], addresses));
  }
  return LK_OK;
}

static void discard(lk_kernel *base) {
  kernel *self = (kernel *)base;
  while (self->first) {
    lk_cuda_step *step = self->first;
    self->first = step->next;
    if (step->release) step->release(step);
    free(step);
  }
  free(self);
}

lk_status lk_cuda_make_kernel(lk_cuda_request request, lk_cuda_preparer *prepare, lk_kernel **out) {
  LK_TRY(lk_gpu_use(&request.backend->gpu));
  request.kernel = lk_calloc(1, sizeof *request.kernel);
  LK_ALLOCATED(request.kernel);
  *request.kernel =
      (kernel){.base = {.launch = launch, .discard = discard}, .gpu = &request.backend->gpu};
  lk_status status = prepare(&request);
  if (status != LK_OK) {
    discard(&request.kernel->base);
    return status;
  }
  *out = &request.kernel->base;
  return LK_OK;
}
