/* A graph of cuDNN's operations on tensors of rank 4, under construction. Errors are sticky: they
 * come from lk_dnn_finish(), which must always be called. */
#ifndef LK_OPS_CUDA_CUDNN_GRAPH_H
#define LK_OPS_CUDA_CUDNN_GRAPH_H

#include "ops/cuda/cuda.h"

#include <cudnn.h>

enum { LK_DNN_RANK = 4, LK_DNN_DESCRIPTORS = 128, LK_DNN_OPERATIONS = 32, LK_DNN_SCALARS = 4 };

typedef struct lk_dnn_value {
  cudnnBackendDescriptor_t descriptor;
  lk_shape shape;
} lk_dnn_value;

/* Set `request`, and zero the rest. */
typedef struct lk_dnn_graph {
  const lk_cuda_request *request;
  lk_status status;
  uint64_t hash; /* Of all that has been described. */
  bool has_fp32_products;
  int descriptor_count, operation_count, tensor_count, scalar_count, virtual_count;
  cudnnBackendDescriptor_t descriptors[LK_DNN_DESCRIPTORS], operations[LK_DNN_OPERATIONS];
  lk_cuda_tensor tensors[LK_KERNEL_OPERANDS];
  float scalars[LK_DNN_SCALARS];
} lk_dnn_graph;

/* ---- Values: in memory, passed at launch, or never stored ---- */

lk_dnn_value lk_dnn_tensor(lk_dnn_graph *g, lk_cuda_tensor tensor);
lk_dnn_value lk_dnn_scalar(lk_dnn_graph *g, float value);
lk_dnn_value lk_dnn_virtual(lk_dnn_graph *g, lk_dtype dtype, lk_shape shape, lk_view view);

/* ---- Operations. Each writes its last value. ---- */

typedef enum lk_dnn_wanted { LK_DNN_Y, LK_DNN_DX, LK_DNN_DFILTER } lk_dnn_wanted;
/* This one writes the value that is `wanted`; for a gradient, `y` is dy. */
void lk_dnn_convolution(lk_dnn_graph *g, lk_dnn_wanted wanted, const lk_window *window,
                        lk_dnn_value x, lk_dnn_value filter, lk_dnn_value y);

/* The operands are x, b and t in cuDNN's terms. `axis` is for CUDNN_POINTWISE_GEN_INDEX. */
void lk_dnn_pointwise(lk_dnn_graph *g, cudnnPointwiseMode_t mode, int64_t axis, int count,
                      const lk_dnn_value *operands, lk_dnn_value y);
void lk_dnn_matmul(lk_dnn_graph *g, lk_dnn_value a, lk_dnn_value b, lk_dnn_value c);
void lk_dnn_reduce(lk_dnn_graph *g, cudnnReduceTensorOp_t operation, lk_dnn_value x,
                   lk_dnn_value y);
void lk_dnn_reshape(lk_dnn_graph *g, lk_dnn_value x, lk_dnn_value y);

/* Adds the graph to the kernel as one step. LK_UNSUPPORTED means that no engine takes it, and then
 * nothing is added. Equal graphs share a plan, since making one can take half a second. */
lk_status lk_dnn_finish(lk_dnn_graph *g);

#endif
