/* Copies and fills on a stream. */
#include "memory.h"
#include "streams.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
  void *to;
  const void *from; /* NULL if the bytes were staged. */
  size_t bytes;
  char staged[];
} copy;

typedef struct {
  void *to;
  int value;
  size_t bytes;
} fill;

static bool run_copy(void *data) {
  const copy *job = data;
  memcpy(job->to, job->from ? job->from : job->staged, job->bytes);
  return true;
}

static bool run_fill(void *data) {
  const fill *job = data;
  memset(job->to, job->value, job->bytes);
  return true;
}

/* A pageable source is read at the call, though the device gets its bytes in stream order. */
static cudaError_t submit_staged(cudaStream_t stream, void *to, const void *from, size_t bytes) {
  copy *job = sim_allocate(sizeof *job + bytes);
  job->to = to;
  job->bytes = bytes;
  memcpy(job->staged, from, bytes);
  cudaError_t error = sim_submit(stream, (sim_work){run_copy, sizeof *job + bytes}, job);
  free(job);
  return error;
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t count, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  SIM_LOCK();
  sim_check_stream(stream);
  if (kind != cudaMemcpyDefault) sim_fail("only cudaMemcpyDefault is simulated");
  if (count == 0) return cudaSuccess;
  if (!dst || !src) return cudaErrorInvalidValue;
  sim_place to = sim_locate(dst, count, "a copy's destination");
  sim_place from = sim_locate(src, count, "a copy's source");
  if (sim_overlap(dst, count, src, count)) sim_fail("a copy's source and destination overlap");
  if (stream->capture && (to == SIM_PAGEABLE || from == SIM_PAGEABLE))
    return sim_spoil(stream->capture, cudaErrorStreamCaptureUnsupported);
  if (from == SIM_PAGEABLE && to == SIM_ON_DEVICE) return submit_staged(stream, dst, src, count);

  copy job = {.to = dst, .from = src, .bytes = count};
  cudaError_t error = sim_submit(stream, (sim_work){run_copy, sizeof job}, &job);
  bool blocks = to == SIM_PAGEABLE || (to != SIM_ON_DEVICE && from != SIM_ON_DEVICE);
  if (blocks && !stream->capture) sim_finish(stream->device, stream->queue);
  return error;
}

cudaError_t cudaMemsetAsync(void *devPtr, int value, size_t count, cudaStream_t stream) {
  SIM_LOCK();
  sim_check_stream(stream);
  if (count == 0) return cudaSuccess;
  if (sim_locate(devPtr, count, "a fill") == SIM_PAGEABLE) return cudaErrorInvalidValue;
  fill job = {devPtr, value, count};
  return sim_submit(stream, (sim_work){run_fill, sizeof job}, &job);
}
