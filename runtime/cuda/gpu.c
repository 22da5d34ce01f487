#include "runtime/cuda/gpu.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct lk_cudart lk_cudart;
static lk_library library = LK_LIBRARY("libcudart.so.13", LK_CUDART_CALLS, lk_cudart);

lk_status lk_cuda_check(cudaError_t code, const char *call) {
  if (code == cudaSuccess) return LK_OK;
  return lk_fail(code == cudaErrorMemoryAllocation ? LK_NO_MEMORY : LK_FAILED, "%.*s: %s",
                 LK_NAME_IN(call), lk_cudart.cudaGetErrorString(code));
}

lk_status lk_count_gpus(int *out) {
  *out = 0;
  LK_TRY(lk_load_library(&library));
  cudaError_t code = lk_cudart.cudaGetDeviceCount(out);
  if (code == cudaSuccess && *out > 0) return LK_OK;
  *out = 0;
  if (code == cudaErrorInsufficientDriver || code == cudaErrorStubLibrary)
    return lk_fail(LK_UNSUPPORTED, "this machine has no NVIDIA driver, or one too old for CUDA 13");
  return lk_fail(LK_UNSUPPORTED, "no GPU is visible: %s", lk_cudart.cudaGetErrorString(code));
}

lk_status lk_gpu_use(const lk_gpu *gpu) {
  LK_CUDA(cudaSetDevice(gpu->ordinal));
  return LK_OK;
}

/* Memory that any GPU and the host can address, by one pointer. */
static lk_status alloc_pinned(size_t bytes, void **out) {
  LK_CUDA(cudaHostAlloc(out, LK_MAX(bytes, 1), cudaHostAllocPortable | cudaHostAllocMapped));
  memset(*out, 0, bytes);
  return LK_OK;
}

lk_status lk_gpu_open(lk_gpu *gpu, int ordinal) {
  *gpu = (lk_gpu){.ordinal = ordinal};
  LK_TRY(lk_gpu_use(gpu));
  LK_CUDA(cudaGetDeviceProperties(&gpu->properties, ordinal));
  LK_TRY(alloc_pinned(sizeof *gpu->fault, (void **)&gpu->fault));
  /* Collectives go first, since other GPUs wait for them. */
  int least = 0;
  int greatest = 0;
  LK_CUDA(cudaDeviceGetStreamPriorityRange(&least, &greatest));
  const int priorities[LK_LANE_COUNT] = {[LK_LANE_COMMUNICATION] = greatest,
                                         [LK_LANE_COMPUTE] = (least + greatest) / 2,
                                         [LK_LANE_COPY] = least,
                                         [LK_LANE_SIDE] = least};
  for (int lane = 0; lane < LK_LANE_COUNT; lane++)
    LK_CUDA(
        cudaStreamCreateWithPriority(&gpu->streams[lane], cudaStreamNonBlocking, priorities[lane]));
  return LK_OK;
}

void lk_gpu_close(lk_gpu *gpu) {
  if (!gpu->fault) return;
  lk_cudart.cudaSetDevice(gpu->ordinal);
  for (size_t i = 0; i < gpu->event_count; i++)
    if (gpu->events[i]) lk_cudart.cudaEventDestroy(gpu->events[i]);
  for (int lane = 0; lane < LK_LANE_COUNT; lane++)
    if (gpu->streams[lane]) lk_cudart.cudaStreamDestroy(gpu->streams[lane]);
  lk_cudart.cudaFreeHost(gpu->fault);
  free((void *)gpu->events);
  *gpu = (lk_gpu){0};
}

static lk_status take_fault(lk_gpu *gpu) {
  lk_fault fault = *gpu->fault;
  gpu->fault->kind = LK_NO_FAULT;
  LK_REQUIRE(fault.kind != LK_BAD_INDEX, "index %" PRId64 " is outside an axis of %" PRId64,
             fault.value, fault.limit);
  LK_REQUIRE(fault.kind != LK_BAD_LABEL,
             "label %" PRId64 " is outside the model's %" PRId64 " classes", fault.value,
             fault.limit);
  LK_REQUIRE(fault.kind != LK_BAD_LENGTH,
             "a sequence has %" PRId64 " rows, but must have 0 to %" PRId64, fault.value,
             fault.limit);
  LK_REQUIRE(fault.kind != LK_BAD_OFFSETS,
             "the offsets end at %" PRId64 ", but must run from 0 to %" PRId64, fault.value,
             fault.limit);
  LK_REQUIRE(fault.kind != LK_ZERO_DIVISOR, "an integer is divided by zero");
  return LK_OK;
}

lk_status lk_gpu_poll(lk_gpu *gpu, bool *is_idle) {
  *is_idle = false;
  LK_TRY(lk_gpu_use(gpu));
  for (int lane = 0; lane < LK_LANE_COUNT; lane++) {
    cudaError_t code = lk_cudart.cudaStreamQuery(gpu->streams[lane]);
    if (code == cudaErrorNotReady) return LK_OK;
    LK_TRY(lk_cuda_check(code, "a kernel or copy"));
  }
  *is_idle = true;
  return take_fault(gpu);
}

/* ---- The device table ---- */

/* The libraries load their code, and a recording takes its memory, during the first steps. */
static const size_t headroom = (size_t)256 << 20;

static lk_status taken_bytes(lk_device *device, size_t *out) {
  size_t available = 0;
  size_t total = 0;
  LK_TRY(lk_gpu_use(device->self));
  LK_CUDA(cudaMemGetInfo(&available, &total));
  *out = total - available + headroom;
  return LK_OK;
}

static lk_status require_room(lk_device *device, size_t bytes) {
  const lk_gpu *gpu = device->self;
  size_t available = 0;
  size_t total = 0;
  LK_TRY(lk_gpu_use(gpu));
  LK_CUDA(cudaMemGetInfo(&available, &total));
  if (bytes + headroom <= available) return LK_OK;
  return lk_fail(LK_UNSUPPORTED, "GPU %d needs %zu MiB, and has %zu MiB free of %zu", gpu->ordinal,
                 lk_ceil_div(bytes + headroom, 1 << 20), available >> 20, total >> 20);
}

static lk_status alloc(lk_device *device, size_t bytes, void **out) {
  const lk_gpu *gpu = device->self;
  *out = NULL;
  LK_TRY(lk_gpu_use(gpu));
  lk_status status = lk_cuda_check(lk_cudart.cudaMalloc(out, LK_MAX(bytes, 1)), "cudaMalloc");
  LK_TRY(
      lk_context(status, "reserving %zu MiB on GPU %d", lk_ceil_div(bytes, 1 << 20), gpu->ordinal));
  LK_CUDA(cudaMemsetAsync(*out, 0, bytes, gpu->streams[LK_LANE_COPY]));
  LK_CUDA(cudaStreamSynchronize(gpu->streams[LK_LANE_COPY]));
  return LK_OK;
}

static void release(lk_device *device, void *memory, size_t bytes) {
  lk_cudart.cudaSetDevice(((const lk_gpu *)device->self)->ordinal);
  if (memory) lk_cudart.cudaFree(memory);
}

static lk_status alloc_staging(lk_device *device, size_t bytes, void **out) {
  *out = NULL;
  LK_TRY(lk_gpu_use(device->self));
  return alloc_pinned(bytes, out);
}

static void release_staging(lk_device *device, void *memory, size_t bytes) {
  if (memory) lk_cudart.cudaFreeHost(memory);
}

static lk_status copy(lk_device *device, lk_lane lane, void *to, const void *from, size_t bytes) {
  const lk_gpu *gpu = device->self;
  LK_TRY(lk_gpu_use(gpu));
  if (bytes) LK_CUDA(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, gpu->streams[lane]));
  return LK_OK;
}

/* A plan's first run makes the events that it needs. */
static lk_status make_event(lk_gpu *gpu, size_t event) {
  if (event >= gpu->event_count) {
    size_t count = 2 * (event + 1);
    cudaEvent_t *events = (cudaEvent_t *)realloc((void *)gpu->events, count * sizeof(cudaEvent_t));
    LK_ALLOCATED(events);
    for (gpu->events = events; gpu->event_count < count; gpu->event_count++)
      events[gpu->event_count] = NULL;
  }
  if (!gpu->events[event])
    LK_CUDA(cudaEventCreateWithFlags(&gpu->events[event], cudaEventDisableTiming));
  return LK_OK;
}

static lk_status record(lk_device *device, lk_lane lane, int event) {
  lk_gpu *gpu = device->self;
  LK_TRY(lk_gpu_use(gpu));
  LK_TRY(make_event(gpu, (size_t)event));
  LK_CUDA(cudaEventRecord(gpu->events[event], gpu->streams[lane]));
  return LK_OK;
}

static lk_status wait_for(lk_device *device, lk_lane lane, int event) {
  const lk_gpu *gpu = device->self;
  LK_TRY(lk_gpu_use(gpu));
  LK_CUDA(cudaStreamWaitEvent(gpu->streams[lane], gpu->events[event], cudaEventWaitDefault));
  return LK_OK;
}

static lk_status synchronize(lk_device *device) {
  lk_gpu *gpu = device->self;
  LK_TRY(lk_gpu_use(gpu));
  for (int lane = 0; lane < LK_LANE_COUNT; lane++)
    LK_CUDA(cudaStreamSynchronize(gpu->streams[lane]));
  return take_fault(gpu);
}

static lk_status begin_recording(lk_device *device) {
  const lk_gpu *gpu = device->self;
  LK_TRY(lk_gpu_use(gpu));
  LK_CUDA(cudaStreamBeginCapture(gpu->streams[LK_LANE_COMPUTE], cudaStreamCaptureModeThreadLocal));
  return LK_OK;
}

static lk_status end_recording(lk_device *device, lk_status status, void **out) {
  const lk_gpu *gpu = device->self;
  cudaGraph_t graph = NULL;
  cudaGraphExec_t recording = NULL;
  cudaError_t code = lk_cudart.cudaStreamEndCapture(gpu->streams[LK_LANE_COMPUTE], &graph);
  if (status == LK_OK) status = lk_cuda_check(code, "cudaStreamEndCapture");
  if (status == LK_OK)
    status = lk_cuda_check(
        lk_cudart.cudaGraphInstantiate(&recording, graph, cudaGraphInstantiateFlagUseNodePriority),
        "cudaGraphInstantiate");
  if (graph) lk_cudart.cudaGraphDestroy(graph);
  *out = recording;
  return status;
}

static lk_status replay(lk_device *device, void *recording) {
  const lk_gpu *gpu = device->self;
  LK_TRY(lk_gpu_use(gpu));
  LK_CUDA(cudaGraphLaunch(recording, gpu->streams[LK_LANE_COMPUTE]));
  return LK_OK;
}

static void discard_recording(lk_device *device, void *recording) {
  lk_cudart.cudaSetDevice(((const lk_gpu *)device->self)->ordinal);
  lk_cudart.cudaGraphExecDestroy(recording);
}

lk_device lk_gpu_device(lk_gpu *gpu) {
  return (lk_device){.name = gpu->properties.name,
                     .threads = 1,
                     .self = gpu,
                     .require_room = require_room,
                     .taken_bytes = taken_bytes,
                     .alloc = alloc,
                     .release = release,
                     .alloc_staging = alloc_staging,
                     .release_staging = release_staging,
                     .copy = copy,
                     .record = record,
                     .wait = wait_for,
                     .synchronize = synchronize,
                     .begin_recording = begin_recording,
                     .end_recording = end_recording,
                     .replay = replay,
                     .discard_recording = discard_recording};
}
