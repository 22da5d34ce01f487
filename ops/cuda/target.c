/* The CUDA backend's kernel table, and the life of a replica's GPU. */
#include "ops/cuda/cuda.h"
#include "ops/cuda/kernel_table.h"
#include "ops/cuda/nvrtc/compiler.h"
#include "ops/custom.h"

#include <stdlib.h>

_Static_assert(sizeof(lk_cuda_ticket) == LK_NCCL_ID_BYTES, "a ticket is NCCL's id");

enum { OLDEST_MAJOR = 8 }; /* The first with bf16. */
enum { CHUNK_ROWS = 4096, CLASS_MULTIPLE = 64 };

typedef struct entry {
  const lk_op_def *op;
  lk_cuda_preparer *prepare;
  unsigned f64_operands; /* Other float operands are fp32, bf16 or fp16. */
} entry;

#define ENTRY(name, preparer, f64_operands) {&lk_op_##name, preparer, f64_operands},
static const entry entries[] = {LK_CUDA_KERNELS(ENTRY)};

static const entry *entry_for(const lk_op_def *op) {
  static const entry pointwise = {NULL, lk_cuda_pointwise, ~0U};
  for (size_t i = 0; i < LK_COUNT(entries); i++)
    if (entries[i].op == op) return &entries[i];
  return op->traits & LK_POINTWISE ? &pointwise : NULL;
}

/* Only the kernels that take any type also take an empty input. */
static bool operands_suit(const lk_graph *graph, const lk_node *node, const entry *kernel) {
  for (int i = 0; i < node->input_count + node->output_count; i++) {
    const lk_type *type = &lk_operand_of(graph, node, i)->type;
    if (lk_is_half(type->dtype) && lk_needs_fp32(node, i)) return false;
    if (type->dtype == LK_F64 && !lk_mask_has(kernel->f64_operands, i)) return false;
    if (i < node->input_count && lk_elements(&type->shape) == 0 && kernel->f64_operands != ~0U)
      return false;
  }
  return true;
}

static lk_status prepare(lk_target *target, const lk_graph *graph, const lk_node *node,
                         lk_kernel **out) {
  *out = NULL;
  if (node->op->traits & LK_COLLECTIVE) return lk_prepare_exchange(target->comm, graph, node, out);
  if (lk_custom_op_of(node->op))
    return lk_fail(LK_UNSUPPORTED,
                   "a registered op's kernels run only on the CPU: give it a `formula` and a "
                   "`gradient` of builder calls, or set the device to cpu");
  const entry *kernel = entry_for(node->op);
  if (!kernel || !operands_suit(graph, node, kernel)) return lk_no_cuda_kernel();
  return lk_cuda_make_kernel((lk_cuda_request){target->self, graph, node, NULL}, kernel->prepare,
                             out);
}

static lk_status is_gpu_idle(void *context, bool *is_done) {
  lk_cuda_backend *backend = context;
  LK_TRY(lk_gpu_poll(&backend->gpu, is_done));
  return lk_nccl_check(&backend->comm);
}

static lk_status finish(lk_target *target) {
  lk_comm *comm = target->comm;
  if (comm->size == 1) return target->device.synchronize(&target->device);
  return comm->wait_until(comm, "its GPU's step", is_gpu_idle, target->self);
}

static void abandon(lk_target *target) {
  lk_nccl_abort(&((lk_cuda_backend *)target->self)->comm);
}

static void close_backend(lk_target *target) {
  lk_cuda_backend *backend = target->self;
  lk_nccl_close(&backend->comm);
  lk_cudart.cudaSetDevice(backend->gpu.ordinal);
  lk_close_cudnn(backend);
  lk_close_cublaslt(backend);
  lk_close_programs(backend);
  lk_gpu_close(&backend->gpu);
  free(backend);
}

lk_status lk_cuda_find(bool *has_gpu) {
  int count = 0;
  lk_status status = lk_count_gpus(&count);
  *has_gpu = count > 0;
  LK_TRY(status);
  struct cudaDeviceProp first;
  LK_CUDA(cudaGetDeviceProperties(&first, 0));
  if (first.major < OLDEST_MAJOR)
    return lk_fail(LK_UNSUPPORTED, "the %s has compute capability %d.%d, and Lockstep needs %d.0",
                   first.name, first.major, first.minor, OLDEST_MAJOR);
  /* cuDNN looks for the other two by name, and so finds these. */
  LK_TRY(lk_load_nvrtc());
  LK_TRY(lk_load_cublaslt());
  return lk_load_cudnn();
}

lk_status lk_cuda_open(lk_target *target, lk_cuda_seat seat, const lk_cuda_options *options) {
  bool has_gpu = false;
  int count = 0;
  LK_TRY(lk_cuda_find(&has_gpu));
  LK_TRY(lk_count_gpus(&count));
  LK_REQUIRE(seat.replicas <= count, "--replicas %d needs as many GPUs, and this process sees %d",
             seat.replicas, count);
  lk_cuda_backend *backend = lk_calloc(1, sizeof *backend);
  LK_ALLOCATED(backend);
  backend->options = *options;
  backend->comm = lk_nccl_comm_of(target->comm, &backend->gpu);
  *target = (lk_target){lk_gpu_device(&backend->gpu),
                        &backend->comm.comm,
                        backend,
                        prepare,
                        finish,
                        abandon,
                        close_backend,
                        .chunk_rows = CHUNK_ROWS,
                        .class_multiple = CLASS_MULTIPLE};
  /* The remainder serves a scheduler that shows each process only its own GPUs. */
  LK_TRY(lk_gpu_open(&backend->gpu, (seat.host_rank * seat.replicas + seat.replica) % count));
  /* On Blackwell, cuBLASLt before CUDA 13.2 can give a wrong product while another one runs. */
  target->has_side_lane = backend->gpu.properties.major < LK_BLACKWELL;
  /* Threads that each record and replay collectives can block one another inside the driver. */
  if (seat.replicas > 1) target->device.replay = NULL;
  backend->comm.shares_process = seat.replicas > 1;
  return LK_OK;
}

lk_status lk_cuda_issue_ticket(lk_cuda_ticket *out) {
  return lk_nccl_make_id(out->bytes);
}

lk_status lk_cuda_connect(lk_target *target, const lk_cuda_ticket *ticket) {
  return lk_nccl_connect(&((lk_cuda_backend *)target->self)->comm, ticket->bytes);
}
