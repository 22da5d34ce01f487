/* Stream capture and replay. A graph keeps one lane for each captured stream, with the waits
 * between them, so a replay is scheduled as freely as the streams would have been. */
#include "streams.h"

#include <stdlib.h>

struct CUgraph_st {
  int device, lanes;
  sim_item *first, *last;
};

struct CUgraphExec_st {
  struct CUgraph_st graph;
};

struct sim_capture {
  uint64_t number; /* 0 while the thread is not capturing. */
  bool spoiled;
  struct CUgraph_st graph;
  cudaStream_t streams[SIM_LANES]; /* The first is the origin. */
  sim_clock clocks[SIM_LANES];
  sim_clock needed; /* What the origin must have waited for by the end. */
};

static _Thread_local sim_capture current;

static void append(cudaGraph_t graph, sim_item *item) {
  if (item->work.graph_uses) ++*item->work.graph_uses;
  *(graph->first ? &graph->last->next : &graph->first) = item;
  graph->last = item;
}

static void clear(cudaGraph_t graph) {
  while (graph->first) {
    sim_item *item = graph->first;
    graph->first = item->next;
    if (item->work.graph_uses) --*item->work.graph_uses;
    free(item);
  }
}

cudaError_t sim_spoil(sim_capture *capture, cudaError_t error) {
  capture->spoiled = true;
  return error;
}

cudaError_t sim_refuse_in_capture(void) {
  return current.number ? sim_spoil(&current, cudaErrorStreamCaptureUnsupported) : cudaSuccess;
}

static void join(cudaStream_t stream) {
  if (current.graph.lanes == SIM_LANES) sim_fail("a capture has more than %d streams", SIM_LANES);
  sim_check_device(current.graph.device, "the capture");
  stream->capture = &current;
  stream->lane = current.graph.lanes++;
  current.streams[stream->lane] = stream;
}

static cudaError_t capture_item(cudaStream_t stream, sim_point after, sim_work work,
                                const void *job) {
  sim_capture *capture = stream->capture;
  if (capture->spoiled) return cudaErrorStreamCaptureInvalidated;
  append(&capture->graph, sim_new_item(stream->lane, after, work, job));
  uint64_t count = ++capture->clocks[stream->lane].counts[stream->lane];
  if (work.run || count == 1) capture->needed.counts[stream->lane] = count;
  return cudaSuccess;
}

cudaError_t sim_capture_work(cudaStream_t stream, sim_work work, const void *job) {
  return capture_item(stream, (sim_point){0}, work, job);
}

void sim_capture_record(cudaStream_t stream, cudaEvent_t event) {
  event->capture = stream->capture->number;
  event->clock = stream->capture->clocks[stream->lane];
  event->point = (sim_point){stream->lane, event->clock.counts[stream->lane]};
}

cudaError_t sim_capture_wait(cudaStream_t stream, cudaEvent_t event, bool dropped) {
  if (!stream->capture) {
    if (event->capture != current.number) return cudaErrorCapturedEvent;
    join(stream);
  }
  if (event->capture != stream->capture->number)
    return sim_spoil(stream->capture, cudaErrorStreamCaptureIsolation);
  uint64_t *known = stream->capture->clocks[stream->lane].counts;
  for (int lane = 0; lane < SIM_LANES; lane++)
    if (known[lane] < event->clock.counts[lane]) known[lane] = event->clock.counts[lane];
  return capture_item(stream, dropped ? (sim_point){0} : event->point, (sim_work){0}, NULL);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  static uint64_t captures;
  SIM_LOCK();
  sim_check_stream(stream);
  if (stream->capture) return cudaErrorIllegalState;
  if (mode != cudaStreamCaptureModeThreadLocal || current.number)
    sim_fail("only one thread-local capture per thread is simulated");
  current = (sim_capture){.number = ++captures, .graph.device = stream->device};
  join(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *pGraph) {
  SIM_LOCK();
  sim_check_stream(stream);
  *pGraph = NULL;
  if (!stream->capture) return cudaErrorIllegalState;
  if (stream->capture != &current) return cudaErrorStreamCaptureWrongThread;
  if (stream->lane != 0) return sim_spoil(&current, cudaErrorStreamCaptureUnmatched);
  cudaError_t error = cudaSuccess;
  for (int lane = 0; lane < current.graph.lanes; lane++) {
    current.streams[lane]->capture = NULL;
    if (current.clocks[0].counts[lane] < current.needed.counts[lane])
      error = cudaErrorStreamCaptureUnjoined;
  }
  if (current.spoiled) error = cudaErrorStreamCaptureInvalidated;
  if (error) {
    clear(&current.graph);
  } else {
    *pGraph = sim_allocate(sizeof **pGraph);
    **pGraph = current.graph;
  }
  current = (sim_capture){0};
  return error;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
  if (!graph) return cudaErrorInvalidValue;
  if (flags & ~(unsigned long long)cudaGraphInstantiateFlagUseNodePriority)
    sim_fail("the instantiation flags %#llx are not simulated", flags);
  SIM_LOCK();
  sim_check_device(graph->device, "a graph");
  *pGraphExec = sim_allocate(sizeof **pGraphExec);
  cudaGraph_t copy = &(*pGraphExec)->graph;
  *copy = (struct CUgraph_st){graph->device, graph->lanes};
  for (const sim_item *item = graph->first; item; item = item->next)
    append(copy, sim_new_item(item->queue, item->after, item->work, item->job));
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
  sim_log("cudaGraphLaunch");
  while (sim_device() == 1 && sim_planted("stuck-launch"))
    continue; /* A driver spins. */
  if (!graphExec) return cudaErrorInvalidValue;
  SIM_LOCK();
  const struct CUgraph_st *graph = &graphExec->graph;
  sim_check_stream(stream);
  sim_check_device(graph->device, "a graph");
  if (stream->capture) return sim_spoil(stream->capture, cudaErrorStreamCaptureUnsupported);
  /* The origin's lane runs on the stream; the others on spare queues, and no earlier. */
  sim_point starts[SIM_LANES] = {sim_tail(graph->device, stream->queue)};
  for (int lane = 1; lane < graph->lanes; lane++) {
    sim_push(graph->device, sim_new_item(SIM_STREAMS + lane, starts[0], (sim_work){0}, NULL));
    starts[lane] = sim_tail(graph->device, SIM_STREAMS + lane);
  }
  for (const sim_item *item = graph->first; item; item = item->next) {
    sim_point after = starts[item->after.queue];
    after.count += item->after.count;
    sim_push(graph->device, sim_new_item(starts[item->queue].queue, after, item->work, item->job));
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  if (!graph) return cudaErrorInvalidValue;
  SIM_LOCK();
  clear(graph);
  free(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
  if (!graphExec) return cudaErrorInvalidValue;
  SIM_LOCK();
  clear(&graphExec->graph);
  free(graphExec);
  return cudaSuccess;
}
