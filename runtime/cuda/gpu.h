/* A GPU behind the device table: a lane is a stream, and a recording a CUDA Graph. */
#ifndef LK_RUNTIME_CUDA_GPU_H
#define LK_RUNTIME_CUDA_GPU_H

#include "runtime/cuda/fault.h"
#include "runtime/cuda/library.h"
#include "runtime/device.h"
#include "runtime/pulse.h"

#include <cuda_runtime_api.h>

// clang-format off
#define LK_CUDART_CALLS(X) \
  X(cudaGetErrorString) X(cudaGetDeviceCount) X(cudaGetDeviceProperties) X(cudaSetDevice) \
  X(cudaMemGetInfo) X(cudaMalloc) X(cudaFree) X(cudaHostAlloc) X(cudaFreeHost) \
  X(cudaMemcpyAsync) X(cudaMemsetAsync) \
  X(cudaDeviceGetStreamPriorityRange) X(cudaStreamCreateWithPriority) X(cudaStreamDestroy) \
  X(cudaStreamQuery) X(cudaStreamSynchronize) X(cudaStreamWaitEvent) \
  X(cudaEventCreateWithFlags) X(cudaEventDestroy) X(cudaEventRecord) \
  X(cudaStreamBeginCapture) X(cudaStreamEndCapture) \
  X(cudaGraphInstantiate) X(cudaGraphLaunch) X(cudaGraphDestroy) X(cudaGraphExecDestroy) \
  X(cudaLibraryLoadData) X(cudaLibraryGetKernel) X(cudaLibraryUnload) X(cudaLaunchKernel)
// clang-format on

extern struct lk_cudart {
  LK_CUDART_CALLS(LK_CALL_POINTER)
} lk_cudart;

lk_status lk_cuda_check(cudaError_t code, const char *call);

/* LK_TRY, telling the watchdog that this thread is in a driver. */
#define LK_DRIVER_CALL(name, call)                                                                 \
  do {                                                                                             \
    LK_DOING(LK_CALLING, name);                                                                    \
    LK_TRY(call);                                                                                  \
  } while (0)

#define LK_CUDA(call) LK_DRIVER_CALL(#call, lk_cuda_check(lk_cudart.call, #call))

typedef struct lk_gpu {
  int ordinal;
  struct cudaDeviceProp properties;
  cudaStream_t streams[LK_LANE_COUNT];
  cudaEvent_t *events;
  size_t event_count;
  lk_fault *fault;
} lk_gpu;

/* The GPUs that CUDA_VISIBLE_DEVICES shows. Having none is LK_UNSUPPORTED, with the reason. */
lk_status lk_count_gpus(int *out);

/* Close it even if opening fails. Closing accepts a zeroed one. */
lk_status lk_gpu_open(lk_gpu *gpu, int ordinal);
void lk_gpu_close(lk_gpu *gpu);
lk_device lk_gpu_device(lk_gpu *gpu);

/* Makes it the calling thread's device, as calls on its streams and handles need. */
lk_status lk_gpu_use(const lk_gpu *gpu);

/* Whether all lanes are done. If so, it fails on what a kernel has reported. */
lk_status lk_gpu_poll(lk_gpu *gpu, bool *is_idle);

#endif
