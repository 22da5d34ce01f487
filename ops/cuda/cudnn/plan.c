/* From a described graph to a step: choosing an engine, keeping its plan, and executing it. */
#include "ops/cuda/cudnn/calls.h"

#include <stdlib.h>
#include <string.h>

enum { MAX_CONFIGS = 64, WORKSPACE_ALIGNMENT = 256 };

/* A plan, with all the descriptors that it was made from. */
typedef struct lk_dnn_plan {
  struct lk_dnn_plan *next;
  lk_dnn_graph source;
  cudnnBackendDescriptor_t graph, heuristic, configs[MAX_CONFIGS], plan;
  int64_t workspace_bytes;
} plan;

static void destroy_descriptors(const lk_dnn_graph *g) {
  for (int i = g->descriptor_count - 1; i >= 0; i--)
    lk_dnn_destroy(g->descriptors[i]);
}

static void forget_choices(plan *self) {
  for (int i = 0; i < MAX_CONFIGS; i++) {
    lk_dnn_destroy(self->configs[i]);
    self->configs[i] = NULL;
  }
  lk_dnn_destroy(self->heuristic);
  self->heuristic = NULL;
}

static void destroy_plan(plan *self) {
  lk_dnn_destroy(self->plan);
  forget_choices(self);
  lk_dnn_destroy(self->graph);
  destroy_descriptors(&self->source);
  free(self);
}

void lk_close_cudnn(lk_cuda_backend *backend) {
  while (backend->dnn_plans) {
    plan *first = backend->dnn_plans;
    backend->dnn_plans = first->next;
    destroy_plan(first);
  }
  if (backend->cudnn) lk_cudnn.cudnnDestroy(backend->cudnn);
}

/* ---- Choosing. It is the heuristics' order and never timing, so a resumed run chooses alike. ----
 */

static bool is_acceptable(const lk_dnn_graph *g, cudnnBackendNumericalNote_t note) {
  const lk_cuda_options *options = &g->request->backend->options;
  if (note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) return options->nondeterministic;
  if (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE) return !g->has_fp32_products || options->tf32;
  return note != CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS &&
         note != CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION;
}

static lk_status check_notes(const lk_dnn_graph *g, cudnnBackendDescriptor_t config,
                             cudnnBackendDescriptor_t engine) {
  cudnnBackendNumericalNote_t notes[CUDNN_NUMERICAL_NOTE_TYPE_COUNT];
  int64_t count = 0;
  LK_CUDNN(cudnnBackendGetAttribute(config, CUDNN_ATTR_ENGINECFG_ENGINE,
                                    CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, &count, (void *)&engine));
  LK_CUDNN(cudnnBackendGetAttribute(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                    CUDNN_TYPE_NUMERICAL_NOTE, LK_COUNT(notes), &count, notes));
  for (int64_t i = 0; i < LK_MIN(count, (int64_t)LK_COUNT(notes)); i++)
    if (!is_acceptable(g, notes[i]))
      return lk_fail(LK_UNSUPPORTED, "its engines are not exact enough");
  return LK_OK;
}

static lk_status try_config(plan *self, cudnnHandle_t handle, cudnnBackendDescriptor_t config) {
  cudnnBackendDescriptor_t engine = NULL;
  LK_CUDNN(cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINE_DESCRIPTOR, &engine));
  lk_status status = check_notes(&self->source, config, engine);
  lk_dnn_destroy(engine);
  LK_TRY(status);
  const lk_dnn_attribute attributes[] = {
      {CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, 1, (const void *)&handle},
      {CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
       (const void *)&config},
  };
  status = lk_dnn_describe(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, LK_COUNT(attributes),
                           attributes, &self->plan);
  if (status == LK_OK) return LK_OK;
  lk_dnn_destroy(self->plan);
  self->plan = NULL;
  return status;
}

static lk_status try_heuristic(plan *self, cudnnHandle_t handle, cudnnBackendHeurMode_t mode) {
  const lk_dnn_attribute attributes[] = {
      {CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
       (const void *)&self->graph},
      {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, 1, &mode},
  };
  forget_choices(self);
  LK_TRY(lk_dnn_describe(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, LK_COUNT(attributes), attributes,
                         &self->heuristic));
  for (int i = 0; i < MAX_CONFIGS; i++)
    LK_CUDNN(cudnnBackendCreateDescriptor(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, &self->configs[i]));
  int64_t count = 0;
  LK_CUDNN(cudnnBackendGetAttribute(self->heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                    CUDNN_TYPE_BACKEND_DESCRIPTOR, MAX_CONFIGS, &count,
                                    (void *)self->configs));
  lk_status status = lk_fail(LK_UNSUPPORTED, "it offers none");
  for (int64_t i = 0; status != LK_OK && i < LK_MIN(count, MAX_CONFIGS); i++)
    status = try_config(self, handle, self->configs[i]);
  return status;
}

static lk_status make_plan(plan *self, cudnnHandle_t handle) {
  const lk_dnn_attribute attributes[] = {
      {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, 1, (const void *)&handle},
      {CUDNN_ATTR_OPERATIONGRAPH_OPS, CUDNN_TYPE_BACKEND_DESCRIPTOR, self->source.operation_count,
       (const void *)self->source.operations},
  };
  LK_TRY(lk_dnn_describe(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, LK_COUNT(attributes), attributes,
                         &self->graph));
  if (try_heuristic(self, handle, CUDNN_HEUR_MODE_A) != LK_OK &&
      try_heuristic(self, handle, CUDNN_HEUR_MODE_FALLBACK) != LK_OK)
    return lk_context(LK_UNSUPPORTED, "cuDNN has no engine for it");
  int64_t count = 0;
  LK_CUDNN(cudnnBackendGetAttribute(self->plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                                    CUDNN_TYPE_INT64, 1, &count, &self->workspace_bytes));
  return LK_OK;
}

/* Takes over the graph's descriptors. */
static lk_status find_plan(const lk_dnn_graph *g, const plan **out) {
  lk_cuda_backend *backend = g->request->backend;
  lk_status status = g->status;
  if (status == LK_OK && !backend->cudnn)
    status = lk_cudnn_check(lk_cudnn.cudnnCreate(&backend->cudnn), "cudnnCreate");
  *out = backend->dnn_plans;
  while (*out && (*out)->source.hash != g->hash)
    *out = (*out)->next;
  plan *fresh = status == LK_OK && !*out ? lk_calloc(1, sizeof *fresh) : NULL;
  if (!fresh) {
    destroy_descriptors(g);
    LK_TRY(status);
    LK_ALLOCATED(*out);
    return LK_OK;
  }
  fresh->source = *g;
  status = make_plan(fresh, backend->cudnn);
  fresh->source.request = NULL;
  if (status != LK_OK) {
    destroy_plan(fresh);
    return status;
  }
  fresh->next = backend->dnn_plans;
  backend->dnn_plans = fresh;
  *out = fresh;
  return LK_OK;
}

/* ---- The step, whose last tensor is the workspace ---- */

typedef struct execution {
  lk_cuda_step step;
  cudnnHandle_t handle;
  cudnnBackendDescriptor_t plan;
  int scalar_count;
  float scalars[LK_DNN_SCALARS];
} execution;

static lk_status run(lk_cuda_step *step, cudaStream_t stream, void *const *addresses) {
  execution *self = (execution *)step;
  int64_t ids[LK_KERNEL_OPERANDS + LK_DNN_SCALARS];
  void *pointers[LK_COUNT(ids)];
  int count = 0;
  for (; count < step->tensor_count - 1; count++) {
    ids[count] = count + 1;
    pointers[count] = addresses[count];
  }
  char *workspace = addresses[count];
  workspace += lk_round_up((uintptr_t)workspace, WORKSPACE_ALIGNMENT) - (uintptr_t)workspace;
  for (int i = 0; i < self->scalar_count; i++, count++) {
    ids[count] = LK_DNN_FIRST_SCALAR_ID + i;
    pointers[count] = &self->scalars[i];
  }
  const lk_dnn_attribute attributes[] = {
      {CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, ids},
      {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count, (const void *)pointers},
      {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, 1, (const void *)&workspace},
  };
  LK_CUDNN(cudnnSetStream(self->handle, stream));
  cudnnBackendDescriptor_t pack = NULL;
  lk_status status = lk_dnn_describe(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, LK_COUNT(attributes),
                                     attributes, &pack);
  if (status == LK_OK)
    status = lk_cudnn_check(lk_cudnn.cudnnBackendExecute(self->handle, self->plan, pack),
                            "cudnnBackendExecute");
  lk_dnn_destroy(pack);
  return status;
}

lk_status lk_dnn_finish(lk_dnn_graph *g) {
  const plan *found = NULL;
  LK_TRY(find_plan(g, &found));
  g->tensors[g->tensor_count] = lk_cuda_scratch(
      g->request, LK_U8, LK_SHAPE(found->workspace_bytes + WORKSPACE_ALIGNMENT), NULL);
  execution *self = lk_cuda_add_step(g->request, sizeof *self, g->tensor_count + 1, g->tensors);
  LK_ALLOCATED(self);
  self->step.run = run;
  self->handle = g->request->backend->cudnn;
  self->plan = found->plan;
  self->scalar_count = g->scalar_count;
  memcpy(self->scalars, g->scalars, sizeof self->scalars);
  return LK_OK;
}
