/* Executes a plan: binds its tensors to memory, then runs its operations one after another. */
#include "dnn.h"
#include "memory.h"
#include "streams.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct {
  dnn_graph graph;
  dnn_pack pack;
  double scalars[DNN_MAX_BINDINGS]; /* The by-value tensors, as they were at the call. */
} execution;

static int64_t binding(const dnn_pack *pack, const dnn_tensor *tensor) {
  for (int64_t i = 0; i < pack->id_count; i++)
    if (pack->ids[i] == tensor->id) return i;
  return -1;
}

/* Returns a packed copy for the caller to free. `results` are those of the operations so far. */
static double *fetch(const execution *e, const dnn_tensor *t, double *const *results) {
  int64_t count = dnn_elements(t);
  double *values = sim_allocate((size_t)count * sizeof *values);
  if (t->is_virtual) {
    for (int64_t i = 0; results[i]; i++)
      if (e->graph.operations[i].output.id == t->id)
        memcpy(values, results[i], (size_t)count * sizeof *values);
    return values;
  }
  int64_t bound = binding(&e->pack, t);
  sim_type type = dnn_type(t->type);
  if (t->by_value) values[0] = e->scalars[bound];
  for (int64_t i = 0; !t->by_value && i < count; i++)
    values[i] = sim_load(type, e->pack.pointers[bound], dnn_offset(t->dims, t->strides, i));
  return values;
}

/* Writes a real tensor: the values, or NaN if there are none. */
static void put(const execution *e, const dnn_tensor *t, const double *values) {
  if (t->is_virtual) return;
  void *start = e->pack.pointers[binding(&e->pack, t)];
  sim_type type = dnn_type(t->type);
  for (int64_t i = 0; i < dnn_elements(t); i++)
    sim_store(type, start, dnn_offset(t->dims, t->strides, i), values ? values[i] : NAN);
}

/* Errors that differ from run to run, and are large enough to survive some of the roundings. */
static void perturb(const dnn_tensor *t, double *values) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  uint64_t seed = sim_scramble((uint64_t)now.tv_nsec);
  double size = sim_size(dnn_type(t->type)) == 2 ? 0x1p-11 : 0x1p-14;
  for (int64_t i = 0; i < dnn_elements(t); i++)
    values[i] *= sim_scramble(seed + (uint64_t)i) & 1 ? 1 + size : 1 - size;
}

static double *run_operation(const execution *e, const dnn_operation *op, double *const *results) {
  bool sums = dnn_is_convolution(op) || op->kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR;
  double *inputs[3] = {NULL};
  for (int i = 0; i < 3 && op->inputs[i].alignment; i++) {
    const dnn_tensor *t = &op->inputs[i];
    inputs[i] = fetch(e, t, results);
    if (sums && e->graph.engine == DNN_TENSOR_CORE && t->type == CUDNN_DATA_FLOAT)
      for (int64_t j = 0; j < dnn_elements(t); j++)
        inputs[i][j] = sim_round_tf32(inputs[i][j]);
  }
  int64_t count = dnn_elements(&op->output);
  double *out = sim_allocate((size_t)count * sizeof *out);
  dnn_compute(op, inputs, out);
  for (int i = 0; i < 3; i++)
    free(inputs[i]);
  if (sums && e->graph.engine == DNN_NONDETERMINISTIC) perturb(&op->output, out);

  double *old = op->beta != 0 ? fetch(e, &op->output, results) : NULL;
  sim_type type = dnn_type(op->output.type);
  for (int64_t i = 0; i < count; i++)
    out[i] = sim_round(type, old ? out[i] + op->beta * old[i] : out[i]);
  free(old);
  put(e, &op->output, out);
  return out;
}

static bool run_plan(void *job) {
  const execution *e = job;
  const dnn_operation *ops = e->graph.operations;
  /* An input that shares memory with an output or the workspace must give a wrong answer. */
  memset(e->pack.workspace, SIM_NAN_BYTE, DNN_WORKSPACE);
  for (int64_t i = 0; i < e->graph.count; i++)
    if (ops[i].beta == 0) put(e, &ops[i].output, NULL);
  double *results[DNN_MAX_OPERATIONS + 1] = {NULL};
  for (int64_t i = 0; i < e->graph.count; i++)
    results[i] = run_operation(e, &ops[i], results);
  for (int64_t i = 0; i < e->graph.count; i++)
    free(results[i]);
  memset(e->pack.workspace, SIM_NAN_BYTE, DNN_WORKSPACE);
  return true;
}

static cudnnStatus_t bind_tensor(execution *e, const dnn_tensor *t) {
  if (!t->alignment || t->is_virtual) return CUDNN_STATUS_SUCCESS;
  int64_t bound = binding(&e->pack, t);
  if (bound < 0 || !e->pack.pointers[bound])
    return dnn_refuse(CUDNN_STATUS_BAD_PARAM, "the pack has no pointer for tensor %ld", t->id);
  const void *start = e->pack.pointers[bound];
  sim_type type = dnn_type(t->type);
  size_t count = (size_t)dnn_offset(t->dims, t->strides, dnn_elements(t) - 1) + 1;
  char what[64];
  snprintf(what, sizeof what, "cuDNN's tensor %ld", t->id);
  if (!t->by_value)
    sim_check_buffer(start, count * sim_size(type), (size_t)t->alignment, what);
  else if (sim_locate(start, sim_size(type), what) == SIM_ON_DEVICE)
    sim_fail("%s is passed by value, so it must be in host memory", what);
  else
    e->scalars[bound] = sim_load(type, start, 0);
  return CUDNN_STATUS_SUCCESS;
}

static bool is_ready(const dnn_descriptor *descriptor, cudnnBackendDescriptorType_t kind) {
  return descriptor && descriptor->kind == kind && descriptor->finalized;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t executionPlan,
                                  cudnnBackendDescriptor_t variantPack) {
  sim_log("cudnnBackendExecute");
  if (!handle) return dnn_refuse(CUDNN_STATUS_BAD_PARAM_NULL_POINTER, "the handle is NULL");
  sim_check_device(handle->device, "a cuDNN handle");
  if (sim_real_cudnn()) return CUDNN_STATUS_SUCCESS;
  const dnn_descriptor *plan = (const dnn_descriptor *)executionPlan;
  const dnn_descriptor *pack = (const dnn_descriptor *)variantPack;
  if (!is_ready(plan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) ||
      !is_ready(pack, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR))
    return dnn_refuse(CUDNN_STATUS_BAD_PARAM, "execution needs a finalized plan and pack");
  SIM_LOCK();
  sim_check_device(plan->device, "a cuDNN plan");
  execution e = {plan->as.graph, pack->as.pack};
  sim_check_buffer(e.pack.workspace, DNN_WORKSPACE, 16, "cuDNN's workspace");
  for (int64_t i = 0; i < e.graph.count; i++) {
    const dnn_operation *op = &e.graph.operations[i];
    cudnnStatus_t status = bind_tensor(&e, &op->output);
    for (int input = 0; input < 3 && !status; input++)
      status = bind_tensor(&e, &op->inputs[input]);
    if (status) return status;
  }
  cudaError_t error = sim_submit(handle->stream, (sim_work){run_plan, sizeof e}, &e);
  if (error) return dnn_refuse(CUDNN_STATUS_EXECUTION_FAILED, "%s", cudaGetErrorString(error));
  return CUDNN_STATUS_SUCCESS;
}
