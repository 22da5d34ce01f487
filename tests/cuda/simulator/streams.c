#include "streams.h"

#include <stdlib.h>

enum { LEAST_PRIORITY = 0, GREATEST_PRIORITY = -5 };

static bool taken[SIM_MAX_DEVICES][SIM_STREAMS];

void sim_check_stream(cudaStream_t stream) {
  if (!stream) sim_fail("the default stream is not simulated");
  sim_check_device(stream->device, "a stream");
}

cudaError_t sim_submit(cudaStream_t stream, sim_work work, const void *job) {
  sim_check_stream(stream);
  if (stream->capture) return sim_capture_work(stream, work, job);
  sim_push(stream->device, sim_new_item(stream->queue, (sim_point){0}, work, job));
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *leastPriority, int *greatestPriority) {
  if (leastPriority) *leastPriority = LEAST_PRIORITY;
  if (greatestPriority) *greatestPriority = GREATEST_PRIORITY;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *pStream, unsigned flags, int priority) {
  if (flags != cudaStreamDefault && flags != cudaStreamNonBlocking) return cudaErrorInvalidValue;
  SIM_LOCK();
  int device = sim_device();
  for (int queue = 0; queue < SIM_STREAMS; queue++) {
    if (taken[device][queue] || !sim_idle(device, queue)) continue;
    taken[device][queue] = true;
    *pStream = sim_allocate(sizeof **pStream);
    **pStream = (struct CUstream_st){device, queue, .urgent = priority <= GREATEST_PRIORITY};
    return cudaSuccess;
  }
  sim_fail("device %d has more than %d streams", device, SIM_STREAMS);
}

/* Work that is still queued outlives the stream. */
cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  SIM_LOCK();
  sim_check_stream(stream);
  if (stream->capture) sim_fail("a stream is destroyed while it is being captured");
  taken[stream->device][stream->queue] = false;
  free(stream);
  return cudaSuccess;
}

static cudaError_t check_waitable(cudaStream_t stream) {
  sim_check_stream(stream);
  if (stream->capture) return sim_spoil(stream->capture, cudaErrorStreamCaptureUnsupported);
  return sim_refuse_in_capture();
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  SIM_LOCK();
  cudaError_t error = check_waitable(stream);
  if (error || sim_drain(stream->device, stream->queue)) return error;
  sim_pause(); /* A caller that spins must not starve its peers of the lock. */
  return cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  SIM_LOCK();
  cudaError_t error = check_waitable(stream);
  if (!error) sim_finish(stream->device, stream->queue);
  return error;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  unsigned known = cudaEventBlockingSync | cudaEventDisableTiming;
  if (flags & ~known) return cudaErrorInvalidValue;
  *event = sim_allocate(sizeof **event);
  (*event)->device = sim_device();
  return cudaSuccess;
}

static void check_event(cudaEvent_t event) {
  if (!event) sim_fail("an event is NULL");
  sim_check_device(event->device, "an event");
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  check_event(event);
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  SIM_LOCK();
  sim_check_stream(stream);
  check_event(event);
  event->recorded = true;
  event->capture = 0;
  event->point = sim_tail(stream->device, stream->queue);
  if (stream->capture) sim_capture_record(stream, event);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  SIM_LOCK();
  sim_check_stream(stream);
  check_event(event);
  if (flags != cudaEventWaitDefault) sim_fail("waits on external events are not simulated");
  if (!event->recorded) return cudaSuccess;
  bool dropped = stream->urgent && sim_planted("missing-wait");
  if (stream->capture || event->capture) return sim_capture_wait(stream, event, dropped);
  if (!dropped)
    sim_push(stream->device, sim_new_item(stream->queue, event->point, (sim_work){0}, NULL));
  return cudaSuccess;
}
