/* What the CUDA backend's kernels share. A node's kernel is a list of steps, each a launch of our
 * own or a library's call, on tensors that lie in the node's operands or in its workspace. */
#ifndef LK_OPS_CUDA_CUDA_H
#define LK_OPS_CUDA_CUDA_H

#include "collectives/nccl/nccl_comm.h"
#include "ops/chain.h"
#include "ops/cuda/backend.h"
#include "ops/cuda/kernels/arguments.h"
#include "ops/ops.h"

enum { LK_HOPPER = 9, LK_BLACKWELL = 10 }; /* Major compute capabilities. */

/* One replica's GPU, and what the wrappers of the libraries keep for it. */
typedef struct lk_cuda_backend {
  lk_gpu gpu;
  lk_nccl_comm comm;
  lk_cuda_options options;
  struct lk_program *programs;
  struct cublasLtContext *cublaslt;
  struct cudnnContext *cudnn;
  struct lk_dnn_plan *dnn_plans;
} lk_cuda_backend;

/* The node that a kernel is being prepared for. */
typedef struct lk_cuda_request {
  lk_cuda_backend *backend;
  const lk_graph *graph;
  const lk_node *node;
  struct lk_cuda_kernel *kernel;
} lk_cuda_request;

static inline lk_status lk_no_cuda_kernel(void) {
  return lk_fail(LK_UNSUPPORTED, "the GPU has no kernel for these types and sizes");
}

/* ---- Tensors and steps (steps.c) ---- */

enum { LK_IN_WORKSPACE = -1 };

/* A zeroed one stands for an operand that is left out. */
typedef struct lk_cuda_tensor {
  lk_type type;
  lk_view view; /* With no offset. */
  int operand;
  size_t offset;    /* In bytes, from that operand's element 0. */
  size_t alignment; /* A power of two that divides its address. */
} lk_cuda_tensor;

#define LK_NO_TENSOR ((lk_cuda_tensor){.operand = 0})

static inline bool lk_is_present(const lk_cuda_tensor *tensor) {
  return tensor->type.dtype != LK_NO_DTYPE;
}

/* Operands are numbered through the inputs and then the outputs. */
lk_cuda_tensor lk_cuda_operand(const lk_cuda_request *request, int operand);
/* The first `count` of them. */
void lk_cuda_operands(const lk_cuda_request *request, int count, lk_cuda_tensor *out);
/* Dense room in the workspace. `order` is as in lk_dense_view(). */
lk_cuda_tensor lk_cuda_scratch(const lk_cuda_request *request, lk_dtype dtype, lk_shape shape,
                               const int *order);
/* The same memory under another shape. The view's offset must not be negative. */
lk_cuda_tensor lk_cuda_viewed(lk_cuda_tensor tensor, lk_shape shape, lk_view view);
/* With its last two axes swapped. */
lk_cuda_tensor lk_cuda_transposed(lk_cuda_tensor tensor);
/* The largest power of two that divides both. */
size_t lk_common_alignment(size_t alignment, int64_t bytes);

/* A step starts with this, and adds what it has prepared. */
typedef struct lk_cuda_step lk_cuda_step;
struct lk_cuda_step {
  /* Queues the work. `addresses` follows the step's tensors, with NULL for an absent one. */
  lk_status (*run)(lk_cuda_step *, cudaStream_t, void *const *addresses);
  void (*release)(lk_cuda_step *); /* Optional; may find it half built. */
  int tensor_count;
  struct lk_cuda_place {
    bool is_present;
    int operand;
    size_t offset;
  } places[LK_KERNEL_OPERANDS];
  lk_cuda_step *next;
};

/* Appends a zeroed step of `size` bytes to the kernel, which owns it. NULL without memory. */
void *lk_cuda_add_step(const lk_cuda_request *request, size_t size, int count,
                       const lk_cuda_tensor *tensors);

/* Makes the dense tensor `out` a copy of `addend`, or zeros if that is absent. */
lk_status lk_cuda_start_from(const lk_cuda_request *request, lk_cuda_tensor addend,
                             lk_cuda_tensor out);

/* Makes a kernel of the steps that `prepare` adds. */
typedef lk_status lk_cuda_preparer(const lk_cuda_request *request);
lk_status lk_cuda_make_kernel(lk_cuda_request request, lk_cuda_preparer *prepare, lk_kernel **out);

/* The last two arguments of several calls here: LK_TENSORS(x, y). */
#define LK_TENSORS(...)                                                                            \
  (int)(sizeof((lk_cuda_tensor[]){__VA_ARGS__}) / sizeof(lk_cuda_tensor)), (lk_cuda_tensor[]) {    \
    __VA_ARGS__                                                                                    \
  }

/* ---- Our own kernels (launch.c) ---- */

enum { LK_VECTOR_WIDTH = 8 };

/* A function template in kernels/, and how to launch it. Blocks have LK_BLOCK threads. */
typedef struct lk_launch {
  const char *file, *function;
  int width;              /* Its first template argument. */
  const char *parameters; /* The others that its operands do not give; may be NULL. */
  const char *real_type;  /* LK_REAL_TYPE, if the file needs one. */
  bool is_rough;          /* Whether it defines LK_ROUGH_SIGMOID. */
  const char *code;       /* Definitions that the parameters name; may be NULL. */
  size_t blocks, parts;   /* The grid. 0 parts means 1. */
  int resident_blocks;    /* If not 0, how many must fit on a multiprocessor. */
  lk_arguments arguments; /* Without the operands and the fault. */
} lk_launch;

lk_status lk_cuda_launch(const lk_cuda_request *request, const lk_launch *launch, int count,
                         const lk_cuda_tensor *tensors);

/* LK_VECTOR_WIDTH if every run of `length` elements in these dense tensors allows it, or else 1. */
int lk_cuda_width(size_t length, int count, const lk_cuda_tensor *tensors);

static inline size_t lk_blocks_for(size_t threads) {
  return lk_ceil_div(threads, LK_BLOCK);
}

/* How many blocks keep the whole GPU busy. */
size_t lk_full_grid(const lk_cuda_request *request);

/* The threads that share a row of `length`: a warp, or a block. */
int lk_team_size(size_t length);

/* Cuts up a matrix for `launch`, whose width is set, and sets its grid. The launch works on
 * `matrices` of them. */
lk_tiles lk_cut_tiles(const lk_cuda_request *request, lk_launch *launch, size_t matrices,
                      size_t rows, size_t columns);

/* ---- Pointwise steps, which other kernels also use (map.c) ---- */

/* to = from, broadcast and converted. */
lk_status lk_cuda_copy(const lk_cuda_request *request, lk_cuda_tensor to, lk_cuda_tensor from);
/* to = a + b + c, where `c` may be absent. `to` may be any of them. */
lk_status lk_cuda_add(const lk_cuda_request *request, lk_cuda_tensor to, lk_cuda_tensor a,
                      lk_cuda_tensor b, lk_cuda_tensor c);

/* out = a * b + bias + addend, as for a gemm node (cublaslt/gemm.c). */
lk_status lk_cuda_multiply(const lk_cuda_request *request, lk_cuda_tensor a, lk_cuda_tensor b,
                           lk_cuda_tensor bias, lk_cuda_tensor addend, lk_cuda_tensor out);

/* ---- The kernel table's entries ---- */

lk_cuda_preparer lk_cuda_pointwise, lk_cuda_store, lk_cuda_unslice, lk_cuda_concat,
    lk_cuda_random_drop;
lk_cuda_preparer lk_cuda_sum, lk_cuda_sum_of_products, lk_cuda_pool, lk_cuda_pool_grad,
    lk_cuda_gather, lk_cuda_scatter_add, lk_cuda_table_rows, lk_cuda_link_indices, lk_cuda_update;
lk_cuda_preparer lk_cuda_channel_moments, lk_cuda_batch_statistics, lk_cuda_normalize,
    lk_cuda_normalize_sums, lk_cuda_normalize_grad;
lk_cuda_preparer lk_cuda_softmax_rows, lk_cuda_top_k, lk_cuda_layer_norm, lk_cuda_layer_norm_grad;
lk_cuda_preparer lk_cuda_gemm, lk_cuda_conv, lk_cuda_conv_input_grad, lk_cuda_conv_filter_grad;
lk_cuda_preparer lk_cuda_offsets, lk_cuda_sequence_rows;
lk_cuda_preparer lk_cuda_attention, lk_cuda_attention_grad;

/* Each wrapper loads its library, and frees what it keeps in the backend. */
lk_status lk_load_cublaslt(void);
lk_status lk_load_cudnn(void);
void lk_close_cublaslt(lk_cuda_backend *backend);
void lk_close_cudnn(lk_cuda_backend *backend);
void lk_close_programs(lk_cuda_backend *backend);

#endif
