/* Runs a model once on whole arrays, with no sample axis. */
#include "data/formats.h"
#include "executor/plan.h"
#include "executor/team.h"
#include "ops/ops.h"
#include "runtime/random.h"
#include "trainer/settings.h"

#include <lockstep/train.h>

typedef struct whole_run {
  lk_settings settings;
  lk_arena arena;
  lk_graph *step;
  int input_count;
  lk_binding *inputs;
  lk_team *team;
  lk_plan *plan;
  void *workspace;
} whole_run;

/* An array must survive the cast to an input of integers. */
static lk_status convert_array(const lk_array *array, const lk_tensor *to) {
  const lk_tensor *from = &array->tensor;
  size_t count = lk_size(from);
  lk_dtype dtype = to->type.dtype;
  lk_convert(to->data, dtype, from->data, from->type.dtype, count);
  for (size_t i = 0; !lk_is_float(dtype) && dtype != from->type.dtype && i < count; i++)
    LK_REQUIRE(lk_get(to, i) == lk_get(from, i), "'%s' holds %.15g, but the model takes %s",
               array->name, lk_get(from, i), lk_dtype_name(dtype));
  return LK_OK;
}

/* An input with no array is left unbound, which matters only if something reads it. */
static lk_status bind_inputs(whole_run *self, const lk_graph *model, const lk_data *data) {
  self->inputs = lk_arena_alloc(&self->arena, (size_t)model->node_count, sizeof *self->inputs);
  LK_ALLOCATED(self->inputs);
  for (int i = 0; data && i < model->node_count; i++) {
    const lk_node *node = model->nodes[i];
    const lk_array *array = node->op == &lk_op_input ? lk_find_array(data, node->name) : NULL;
    if (!array) continue;
    LK_REQUIRE(!array->problem, "%s", array->problem);
    lk_tensor tensor = {{node->attrs.dtype, array->tensor.type.shape}, NULL};
    tensor.data = lk_arena_alloc(&self->arena, lk_type_bytes(&tensor.type), 1);
    LK_ALLOCATED(tensor.data);
    LK_TRY(convert_array(array, &tensor));
    self->inputs[self->input_count++] = (lk_binding){node->name, tensor};
  }
  return LK_OK;
}

static lk_status build_step(whole_run *self, const lk_graph *graph, const lk_data *data) {
  LK_TRY(lk_graph_status(graph));
  LK_TRY(lk_settings_resolve(&self->settings));
  LK_REQUIRE(
      self->settings.precision == LK_PRECISION_FP32 && self->settings.replicas == 1 &&
          !self->settings.weights[0],
      "--whole runs the file as it is, once: leave out --precision, --replicas and --weights");
  LK_REQUIRE(graph->result_count > 0, "the graph has no output: name one with lk_output()");
  LK_TRY(bind_inputs(self, graph, data));
  lk_graph model = *graph;
  model.as_written = true;
  LK_TRY(lk_specialize(&model, self->input_count, self->inputs, false, &self->arena, &self->step));
  LK_TRY(lk_raise(&self->step));
  /* NumPy has no bfloat16. */
  for (int i = 0; i < self->step->result_count; i++) {
    lk_value *output = &self->step->results[i].value;
    if (lk_dtype_of(self->step, *output) == LK_BF16) *output = lk_cast(self->step, *output, LK_F32);
  }
  return lk_graph_status(self->step);
}

static lk_status feed(lk_plan *plan, const char *name, const void *elements) {
  const lk_tensor *port = lk_plan_feed(plan, name);
  if (!port) return LK_OK;
  lk_convert(port->data, port->type.dtype, elements, port->type.dtype, lk_size(port));
  return lk_plan_send(plan, name);
}

static lk_status run_step(void *context, int replica) {
  whole_run *self = context;
  lk_target *target = lk_team_target(self->team, replica);
  lk_state_layout no_state = {.low = LK_F32};
  lk_duty duty = {
      .layout = &no_state, .comm = target->comm, .rows = 1, .is_for_gpu = !target->device.is_host};
  LK_TRY(lk_compile(self->step, &duty, target, &self->plan));
  LK_TRY(target->device.require_room(&target->device, self->plan->workspace_bytes));
  LK_TRY(target->device.alloc(&target->device, self->plan->workspace_bytes, &self->workspace));
  for (int i = 0; i < self->input_count; i++)
    LK_TRY(feed(self->plan, self->inputs[i].name, self->inputs[i].tensor.data));
  uint64_t key[] = {lk_random((uint64_t)self->settings.seed, LK_STREAM_DROPOUT), 0};
  LK_TRY(feed(self->plan, LK_RANDOM_INPUT, key));
  char *regions[LK_REGION_COUNT] = {[LK_WORKSPACE] = self->workspace};
  LK_TRY(lk_plan_start(self->plan, regions));
  return lk_plan_finish(self->plan);
}

static lk_status write_outputs(whole_run *self, const char *path) {
  int count = self->step->result_count;
  lk_array *arrays = lk_arena_alloc(&self->arena, (size_t)count, sizeof *arrays);
  LK_ALLOCATED(arrays);
  for (int i = 0; i < count; i++) {
    const char *name = self->step->results[i].name;
    arrays[i] = (lk_array){.name = name, .tensor = *lk_plan_fetch(self->plan, name)};
  }
  return lk_write_npz(path, count, arrays);
}

static lk_status run_whole(whole_run *self, lk_world *world, const lk_job *job, const char *path) {
  const lk_settings *settings = &self->settings;
  LK_REQUIRE(world->size == 1, "--whole has no samples to share out: run it as one process");
  LK_REQUIRE(job->graph, "a graph is needed");
  LK_TRY(lk_check_npz_path(job->data, path));
  LK_TRY(build_step(self, job->graph, job->data));
  int threads = settings->threads ? (int)settings->threads : LK_MAX(world->cores, 1);
  lk_team_shape shape = {1, threads, settings->uses_gpus, {settings->tf32}};
  LK_TRY(lk_team_create(world, &shape, &self->team));
  LK_TRY(lk_team_run(self->team, run_step, self));
  return write_outputs(self, path);
}

lk_status lk_predict_whole(lk_world *world, const lk_graph *graph, const lk_data *data,
                           const lk_settings *settings, const char *path) {
  whole_run self = {.settings = lk_settings_or_defaults(settings)};
  lk_status status = run_whole(&self, world, &(lk_job){.graph = graph, .data = data}, path);
  if (self.plan) {
    lk_device *device = &self.plan->target->device;
    device->release(device, self.workspace, self.plan->workspace_bytes);
  }
  lk_plan_destroy(self.plan);
  lk_team_destroy(self.team);
  lk_arena_free(&self.arena);
  return lk_world_agree(world, status);
}
