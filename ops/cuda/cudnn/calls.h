/* cuDNN's backend API, for the files that wrap it. */
#ifndef LK_OPS_CUDA_CUDNN_CALLS_H
#define LK_OPS_CUDA_CUDNN_CALLS_H

#include "ops/cuda/cudnn/graph.h"

// clang-format off
#define LK_CUDNN_CALLS(X) \
  X(cudnnGetErrorString) X(cudnnGetLastErrorString) X(cudnnCreate) X(cudnnDestroy) \
  X(cudnnGetVersion) X(cudnnSetStream) \
  X(cudnnBackendCreateDescriptor) X(cudnnBackendDestroyDescriptor) \
  X(cudnnBackendSetAttribute) X(cudnnBackendGetAttribute) X(cudnnBackendFinalize) \
  X(cudnnBackendExecute)
// clang-format on

extern struct lk_cudnn {
  LK_CUDNN_CALLS(LK_CALL_POINTER)
} lk_cudnn;

lk_status lk_cudnn_check(cudnnStatus_t code, const char *call);
#define LK_CUDNN(call) LK_TRY(lk_cudnn_check(lk_cudnn.call, #call))

/* A tensor in memory has its place in the step as its id, from 1. */
enum { LK_DNN_FIRST_SCALAR_ID = 50, LK_DNN_FIRST_VIRTUAL_ID = 100 };

typedef struct lk_dnn_attribute {
  cudnnBackendAttributeName_t name;
  cudnnBackendAttributeType_t type;
  int64_t count; /* With 0 it is left out. */
  const void *values;
} lk_dnn_attribute;

/* Creates, fills and finalizes a descriptor. Destroy `*out` even if this fails. */
lk_status lk_dnn_describe(cudnnBackendDescriptorType_t type, size_t count,
                          const lk_dnn_attribute *attributes, cudnnBackendDescriptor_t *out);
/* Accepts NULL. */
void lk_dnn_destroy(cudnnBackendDescriptor_t descriptor);

#endif
