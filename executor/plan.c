#include "executor/plan.h"

#include "executor/memory.h"
#include "executor/recompute.h"
#include "ops/ops.h"
#include "runtime/pulse.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

typedef struct builder {
  const lk_graph *graph;
  lk_plan *plan;
  lk_memory_plan memory;
  lk_kernel **kernels;   /* Per node, until a handle takes it. */
  size_t *scratch_bytes; /* Per node. */
  bool *is_aside;        /* Per node, or NULL if the side lane is not used. */
} builder;

static bool needs_kernel(const lk_graph *g, const lk_node *node) {
  if (node->op->traits & LK_LEAF || node->op->view) return false;
  for (int i = 0; i < node->output_count; i++)
    if (lk_size_of(g, node->outputs[i])) return true;
  return node->op->traits & LK_EFFECT;
}

static lk_status prepare_kernels(builder *self, lk_target *target, const lk_op_def **refused) {
  const lk_graph *g = self->graph;
  self->kernels =
      (lk_kernel **)lk_arena_alloc(g->arena, (size_t)g->node_count, sizeof(lk_kernel *));
  self->scratch_bytes = lk_arena_alloc(g->arena, (size_t)g->node_count, sizeof(size_t));
  LK_ALLOCATED(self->kernels && self->scratch_bytes);
  for (int i = 0; i < g->node_count; i++) {
    const lk_node *node = g->nodes[i];
    if (!needs_kernel(g, node)) continue;
    LK_DOING(LK_PREPARING, "the compilation of a kernel");
    lk_status status = target->prepare(target, g, node, &self->kernels[i]);
    if (status == LK_UNSUPPORTED) *refused = node->op;
    LK_TRY(lk_node_context(status, node));
    self->scratch_bytes[i] = self->kernels[i]->workspace_bytes;
  }
  if (target->has_side_lane && !target->workspace_limit) {
    self->is_aside = lk_find_side_work(g);
    LK_ALLOCATED(self->is_aside);
  }
  return lk_plan_memory(g, self->scratch_bytes, self->is_aside, &self->memory);
}

static void discard_kernels(builder *self) {
  for (int i = 0; self->kernels && i < self->graph->node_count; i++)
    if (self->kernels[i]) self->kernels[i]->discard(self->kernels[i]);
  self->kernels = NULL;
}

static lk_status prepare_within_limit(builder *self, lk_target *target, const lk_op_def **refused) {
  LK_TRY(prepare_kernels(self, target, refused));
  size_t limit = target->workspace_limit;
  size_t bytes = self->memory.workspace_bytes;
  const lk_graph *leaner = self->graph;
  if (limit && bytes > limit) {
    LK_TRY(lk_recompute(&leaner, self->scratch_bytes, limit, &self->plan->recomputed));
  } else if (target->large_workspace && bytes > target->large_workspace) {
    LK_TRY(lk_recompute_norms(&leaner, self->scratch_bytes, &self->plan->recomputed));
  }
  if (self->plan->recomputed == 0) return LK_OK;
  discard_kernels(self);
  self->graph = leaner;
  return prepare_kernels(self, target, refused);
}

static lk_access access_of(const builder *self, lk_value value, bool writes) {
  if (!value) return (lk_access){0};
  lk_value storage = lk_info(self->graph, value)->storage;
  lk_location whole = self->memory.storages[storage];
  size_t bytes = lk_type_bytes(&lk_info(self->graph, storage)->type);
  return (lk_access){true,
                     writes,
                     whole.region,
                     lk_value_location(self->graph, &self->memory, value).offset,
                     {whole.offset, whole.offset + bytes}};
}

static lk_status add_handle(lk_plan *plan, lk_handle handle, const char *name, lk_handle **out) {
  *out = &plan->handles[plan->handle_count++];
  **out = handle;
  (*out)->accesses = lk_arena_alloc(&plan->arena, (size_t)handle.access_count, sizeof(lk_access));
  if (name) (*out)->name = lk_arena_format(&plan->arena, "%s", name);
  LK_ALLOCATED((*out)->accesses && (!name || (*out)->name));
  return LK_OK;
}

static lk_status add_feed(builder *self, const lk_node *node) {
  lk_plan *plan = self->plan;
  lk_access access = access_of(self, node->outputs[0], true);
  lk_handle draft = {
      .kind = LK_FEED,
      .lane = LK_LANE_COPY,
      .op = node->op,
      .host = {lk_info(self->graph, node->outputs[0])->type, plan->staging + access.address},
      .access_count = 1};
  lk_handle *handle = NULL;
  LK_TRY(add_handle(plan, draft, node->name, &handle));
  handle->accesses[0] = access;
  plan->feed_count++;
  return LK_OK;
}

static size_t room_for(const lk_graph *g, const lk_result *result) {
  if (result->role != LK_FETCHED) return 0;
  return lk_round_up(lk_type_bytes(&lk_info(g, result->value)->type), LK_ALIGNMENT);
}

static lk_status add_fetches(builder *self) {
  const lk_graph *g = self->graph;
  lk_plan *plan = self->plan;
  char *place = plan->staging + (size_t)plan->set_count * plan->feed_bytes;
  for (int i = 0; i < g->result_count; place += room_for(g, &g->results[i++])) {
    const lk_result *result = &g->results[i];
    if (result->role != LK_FETCHED) continue;
    lk_handle draft = {.kind = LK_FETCH,
                       .lane = LK_LANE_COMPUTE,
                       .host = {lk_info(g, result->value)->type, place},
                       .access_count = 1};
    lk_handle *handle = NULL;
    LK_TRY(add_handle(plan, draft, result->name, &handle));
    handle->accesses[0] = access_of(self, result->value, false);
    plan->fetch_count++;
  }
  return LK_OK;
}

static bool is_computed_in_place(const builder *self, const lk_node *node) {
  if (node->op != &lk_op_store) return false;
  lk_access state = access_of(self, node->inputs[0], true);
  lk_access value = access_of(self, node->inputs[1], false);
  return state.region == value.region && state.address == value.address;
}

static const char *describe_operands(const lk_graph *g, const lk_node *node, lk_arena *arena) {
  enum { MOST_SHOWN = 3 };
  lk_text text;
  text.length = 0;
  for (int i = 0; i < node->input_count + LK_MIN(node->output_count, 1); i++) {
    const lk_type *type = &lk_operand_of(g, node, i)->type;
    bool is_output = i == node->input_count;
    if (is_output || (i < MOST_SHOWN && node->inputs[i]))
      lk_text_add(&text, is_output ? " -> " : " ", "%s%s", lk_dtype_name(type->dtype),
                  LK_SHOW(type->shape));
  }
  return lk_arena_format(arena, "%s", text.length ? text.text : "");
}

static lk_status add_launch(builder *self, const lk_node *node) {
  lk_kernel *kernel = self->kernels[node->place];
  bool is_collective = node->op->traits & LK_COLLECTIVE;
  int operands = node->input_count + node->output_count;
  lk_handle draft = {.kind = LK_LAUNCH,
                     .lane = is_collective ? LK_LANE_COMMUNICATION : LK_LANE_COMPUTE,
                     .op = node->op,
                     .kernel = kernel,
                     .access_count = operands + 1};
  if (self->is_aside && self->is_aside[node->place]) draft.lane = LK_LANE_SIDE;
  draft.operands = describe_operands(self->graph, node, &self->plan->arena);
  LK_ALLOCATED(draft.operands);
  if (node->op->multiply_adds) draft.multiply_adds = node->op->multiply_adds(self->graph, node);
  self->kernels[node->place] = NULL;
  lk_handle *handle = NULL;
  LK_TRY(add_handle(self->plan, draft, node->name, &handle));
  for (int i = 0; i < node->input_count; i++)
    handle->accesses[i] =
        access_of(self, node->inputs[i], lk_mask_has(node->op->written_inputs, i));
  for (int i = 0; i < node->output_count; i++)
    handle->accesses[node->input_count + i] = access_of(self, node->outputs[i], true);
  size_t scratch = self->memory.scratch[node->place];
  handle->accesses[operands] =
      (lk_access){true, true, LK_WORKSPACE, scratch, {scratch, scratch + kernel->workspace_bytes}};

  /* Barriers concern one group alone, and groups may differ in size. */
  if (is_collective && node->op != &lk_op_barrier) {
    uint64_t seed = self->plan->collectives + lk_size_of(self->graph, node->inputs[0]);
    self->plan->collectives = XXH3_64bits_withSeed(node->op->name, strlen(node->op->name), seed);
  }
  return LK_OK;
}

static lk_status add_node(builder *self, const lk_node *node) {
  lk_plan *plan = self->plan;
  lk_device *device = &plan->target->device;
  if (node->op == &lk_op_constant) {
    char *to = (char *)plan->constants + self->memory.storages[node->outputs[0]].offset;
    return device->copy(device, LK_LANE_COPY, to, node->attrs.data, node->attrs.bytes);
  }
  return self->kernels[node->place] && !is_computed_in_place(self, node) ? add_launch(self, node)
                                                                         : LK_OK;
}

static size_t staging_bytes(const lk_plan *plan) {
  return (size_t)plan->set_count * plan->feed_bytes + plan->fetch_bytes;
}

static lk_status reserve_memory(builder *self) {
  lk_plan *plan = self->plan;
  lk_device *device = &plan->target->device;
  plan->workspace_bytes = self->memory.workspace_bytes;
  plan->constant_bytes = self->memory.constant_bytes;
  plan->feed_bytes = self->memory.feed_bytes;
  plan->set_count = device->is_host ? 1 : LK_FEED_SETS;
  for (int i = 0; i < self->graph->result_count; i++)
    plan->fetch_bytes += room_for(self->graph, &self->graph->results[i]);

  LK_TRY(device->alloc(device, plan->constant_bytes, &plan->constants));
  void *memory = NULL;
  LK_TRY(device->alloc_staging(device, staging_bytes(plan), &memory));
  plan->staging = memory;
  if (!device->is_host) LK_TRY(device->alloc(device, LK_FEED_SETS * plan->feed_bytes, &memory));
  plan->feeds = memory;
  return LK_OK;
}

static lk_status add_handles(builder *self) {
  const lk_graph *g = self->graph;
  lk_plan *plan = self->plan;
  size_t most = (size_t)g->node_count + (size_t)g->result_count;
  int widest = 0;
  for (int i = 0; i < g->node_count; i++)
    widest = LK_MAX(widest, g->nodes[i]->input_count + g->nodes[i]->output_count);
  plan->handles = lk_arena_alloc(&plan->arena, most, sizeof(lk_handle));
  plan->addresses = (void **)lk_arena_alloc(&plan->arena, (size_t)widest + 1, sizeof(void *));
  LK_ALLOCATED(plan->handles && plan->addresses);
  LK_TRY(reserve_memory(self));

  for (int i = 0; i < g->node_count; i++)
    if (g->nodes[i]->op == &lk_op_input) LK_TRY(add_feed(self, g->nodes[i]));
  for (int i = 0; i < g->node_count; i++)
    LK_TRY(add_node(self, g->nodes[i]));
  LK_TRY(add_fetches(self));
  /* A run waits for all of its feeds at once. */
  lk_order_lanes(plan->handles + plan->feed_count, plan->handle_count - plan->feed_count);
  return plan->target->device.synchronize(&plan->target->device);
}

lk_status lk_plan_create(const lk_graph *laid_out, lk_target *target, lk_plan **out,
                         const lk_op_def **refused) {
  *out = NULL;
  builder self = {.graph = laid_out};
  self.plan = lk_calloc(1, sizeof *self.plan);
  LK_ALLOCATED(self.plan);
  self.plan->target = target;

  lk_status status = prepare_within_limit(&self, target, refused);
  if (status == LK_OK) status = add_handles(&self);
  discard_kernels(&self);
  if (status != LK_OK) {
    lk_plan_destroy(self.plan);
    return status;
  }
  *out = self.plan;
  return LK_OK;
}

void lk_plan_discard_recordings(lk_plan *plan) {
  lk_device *device = &plan->target->device;
  for (int set = 0; set < LK_FEED_SETS; set++) {
    if (plan->recordings[set]) device->discard_recording(device, plan->recordings[set]);
    plan->recordings[set] = NULL;
  }
}

void lk_plan_destroy(lk_plan *plan) {
  if (!plan) return;
  lk_device *device = &plan->target->device;
  lk_plan_discard_recordings(plan);
  for (int i = 0; i < plan->handle_count; i++)
    if (plan->handles[i].kernel) plan->handles[i].kernel->discard(plan->handles[i].kernel);
  device->release(device, plan->constants, plan->constant_bytes);
  if (!device->is_host) device->release(device, plan->feeds, LK_FEED_SETS * plan->feed_bytes);
  device->release_staging(device, plan->staging, staging_bytes(plan));
  lk_arena_free(&plan->arena);
  free(plan);
}
