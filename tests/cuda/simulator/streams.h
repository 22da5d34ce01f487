/* Streams and events, and their capture into graphs. */
#ifndef SIMULATOR_STREAMS_H
#define SIMULATOR_STREAMS_H

#include "queues.h"

#include <cuda_runtime_api.h>

typedef struct sim_capture sim_capture;

/* For each lane of a capture, how many of its items are known to come first. */
typedef struct {
  uint64_t counts[SIM_LANES];
} sim_clock;

struct CUstream_st {
  int device, queue;
  bool urgent; /* It has the greatest priority. */
  sim_capture *capture;
  int lane;
};

struct CUevent_st {
  int device;
  bool recorded;
  sim_point point;
  uint64_t capture; /* The number of the capture that it was last recorded in, or 0. */
  sim_clock clock;
};

/* Aborts unless the stream was created, and on the current device. */
void sim_check_stream(cudaStream_t stream);
/* Queues or captures a copy of the job. */
cudaError_t sim_submit(cudaStream_t stream, sim_work work, const void *job);

/* For calls that a capturing thread may not make: fails, and spoils the capture. */
cudaError_t sim_refuse_in_capture(void);
/* Makes the capture fail from now on, and returns `error`. */
cudaError_t sim_spoil(sim_capture *capture, cudaError_t error);
cudaError_t sim_capture_work(cudaStream_t stream, sim_work work, const void *job);
void sim_capture_record(cudaStream_t stream, cudaEvent_t event);
/* A wait in which the stream or the event is captured. If `dropped`, it joins but orders nothing.
 */
cudaError_t sim_capture_wait(cudaStream_t stream, cudaEvent_t event, bool dropped);

#endif
