#include "trainer/task.h"

#include "executor/passes/passes.h"
#include "ops/ops.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct checker {
  lk_task *task;
  const lk_data *data;
  lk_text faults;
  bool lacks_array;
  const char *first_array; /* The one that set the sample count. */
} checker;

static void note(checker *self, lk_status status) {
  if (status != LK_OK) lk_text_add(&self->faults, "; ", "%s", lk_error_message());
}

static lk_status find_array(checker *self, const char *name, const lk_tensor **out) {
  const lk_array *array = lk_find_array(self->data, name);
  self->lacks_array |= !array;
  LK_REQUIRE(array, "there is no array '%s'", name);
  LK_REQUIRE(!array->problem, "%s", array->problem);
  const lk_shape *shape = &array->tensor.type.shape;
  LK_REQUIRE(shape->rank > 0 && shape->dims[0] > 0, "'%s' is %s, and so has no samples", name,
             LK_SHOW(*shape));
  int64_t *samples = &self->task->sampler.samples;
  if (!self->first_array) *samples = shape->dims[0];
  if (!self->first_array) self->first_array = name;
  LK_REQUIRE(shape->dims[0] == *samples, "'%s' has %" PRId64 " samples, but '%s' has %" PRId64,
             name, shape->dims[0], self->first_array, *samples);
  *out = &array->tensor;
  self->task->fingerprint = lk_fingerprint(*out, self->task->fingerprint);
  return LK_OK;
}

/* One sample's dims, without those of 1, which say nothing about the order of the elements. */
static lk_shape squeezed(const lk_shape *shape, int first) {
  lk_shape out = {0};
  for (int axis = first; axis < shape->rank; axis++)
    if (shape->dims[axis] != 1) out.dims[out.rank++] = shape->dims[axis];
  return out;
}

static lk_status fit_input(lk_feed *feed) {
  lk_shape *want = &feed->type.shape;
  lk_shape have = feed->array->type.shape;
  have.dims[0] = want->dims[0];
  if (lk_shapes_agree(want, &have)) {
    *want = have;
    return LK_OK;
  }
  lk_shape wanted = squeezed(want, 1);
  lk_shape offered = squeezed(&have, 1);
  LK_REQUIRE(lk_shapes_agree(&wanted, &offered), "'%s' is %s, but the model takes %s", feed->name,
             LK_SHOW(feed->array->type.shape), LK_SHOW(*want));
  for (int axis = 1, next = 0; axis < want->rank; axis++)
    if (want->dims[axis] != 1) want->dims[axis] = offered.dims[next++];
  return LK_OK;
}

static lk_status bind_input(checker *self, const lk_node *node, lk_feed *feed) {
  lk_task *task = self->task;
  *feed = (lk_feed){node->name, {node->attrs.dtype, node->attrs.shape}, NULL};
  LK_REQUIRE(feed->type.shape.rank > 0, "the input '%s' is a scalar, but axis 0 must be the sample",
             feed->name);
  if (feed->type.shape.dims[0] != LK_UNKNOWN) task->fixed_rows = feed->type.shape.dims[0];
  if (self->data) {
    LK_TRY(find_array(self, feed->name, &feed->array));
    return fit_input(feed);
  }
  lk_shape sample = squeezed(&feed->type.shape, 1);
  LK_REQUIRE(lk_shape_is_known(&sample), "the input '%s' is %s, so its size depends on --data",
             feed->name, LK_SHOW(feed->type.shape));
  return LK_OK;
}

static bool is_read(const lk_graph *model, lk_value value) {
  for (int i = 0; i < model->result_count; i++)
    if (model->results[i].value == value) return true;
  for (int i = 0; i < model->node_count; i++)
    for (int k = 0; k < model->nodes[i]->input_count; k++)
      if (model->nodes[i]->inputs[k] == value) return true;
  return false;
}

static lk_status report(checker *self) {
  if (self->faults.length == 0) return LK_OK;
  lk_text names = {0};
  for (int i = 0; self->data && i < self->data->array_count; i++)
    lk_text_add(&names, ", ", "'%s'", self->data->arrays[i].name);
  if (self->lacks_array)
    lk_text_add(&self->faults, "; ", "the data has %s", names.length ? names.text : "no arrays");
  return lk_fail(LK_INVALID, "the data does not suit the model: %s", self->faults.text);
}

static lk_status bind_arrays(checker *self, lk_arena *arena) {
  lk_task *task = self->task;
  const lk_graph *model = task->model;
  for (int i = 0; i < model->node_count; i++) {
    const lk_node *node = model->nodes[i];
    if (node->op != &lk_op_input || !is_read(model, node->outputs[0])) continue;
    task->inputs = lk_arena_grow(arena, task->inputs, (size_t)task->input_count, sizeof(lk_feed));
    LK_ALLOCATED(task->inputs);
    note(self, bind_input(self, node, &task->inputs[task->input_count++]));
  }
  LK_REQUIRE(task->input_count > 0, "the model reads no input");
  if (self->data && task->mode != LK_PREDICTING && task->settings->loss != LK_MODEL_LOSS)
    note(self, find_array(self, "label", &task->labels));
  return report(self);
}

/* ---- The values in the arrays ---- */

typedef struct bounds {
  double least, most;
  bool whole;
  bool *saw_ignored; /* If set, LK_IGNORED_LABEL is allowed too. */
} bounds;

/* `rule` completes "but ...". */
static lk_status check_values(const char *name, const lk_tensor *array, bounds allowed,
                              const char *rule) {
  size_t count = lk_size(array);
  for (size_t i = 0; i < count; i++) {
    double value = lk_get(array, i);
    if (allowed.saw_ignored && value == LK_IGNORED_LABEL) {
      *allowed.saw_ignored = true;
      continue;
    }
    LK_REQUIRE(value >= allowed.least && value <= allowed.most &&
                   (!allowed.whole || value == floor(value)),
               "'%s' holds %.15g in sample %zu, but %s", name, value,
               i / (count / (size_t)array->type.shape.dims[0]), rule);
  }
  return LK_OK;
}

/* The input that reaches `value` with none of its elements left out or changed, or NULL. */
static const char *source_input(const lk_graph *g, lk_value value) {
  const lk_node *node = lk_info(g, value)->producer;
  while (node->op == &lk_op_reshape || node->op == &lk_op_transpose || node->op == &lk_op_cast)
    node = lk_info(g, node->inputs[0])->producer;
  return node->op == &lk_op_input ? node->name : NULL;
}

static lk_status check_integer_input(const lk_feed *feed, const lk_graph *forward) {
  lk_dtype dtype = feed->type.dtype;
  bool is_signed = dtype == LK_I8 || dtype == LK_I16 || dtype == LK_I32 || dtype == LK_I64;
  double span = dtype == LK_BOOL ? 2 : ldexp(1, 8 * (int)lk_dtype_size(dtype) - is_signed);
  if (feed->array->type.dtype != dtype)
    LK_TRY(check_values(feed->name, feed->array,
                        (bounds){is_signed ? -span : 0, span - 1, true, NULL},
                        lk_path_of("the model takes %s", lk_dtype_name(dtype)).text));
  int64_t rows = INT64_MAX;
  for (int i = 0; i < forward->node_count; i++) {
    const lk_node *node = forward->nodes[i];
    const char *source = node->op == &lk_op_gather ? source_input(forward, node->inputs[1]) : NULL;
    if (source && strcmp(source, feed->name) == 0)
      rows = LK_MIN(rows, lk_dim(forward, node->inputs[0], node->attrs.axis));
  }
  if (rows == INT64_MAX) return LK_OK;
  return check_values(feed->name, feed->array,
                      (bounds){(double)-rows, (double)(rows - 1), true, NULL},
                      lk_path_of("it indexes a table of %" PRId64 " rows", rows).text);
}

static lk_status check_labels(lk_task *task, const lk_targets *targets) {
  const lk_shape *shape = &task->labels->type.shape;
  lk_shape wanted = squeezed(&targets->shape, 0);
  lk_shape offered = squeezed(shape, 1);
  LK_REQUIRE(
      lk_shape_equal(&wanted, &offered), "'label' is %s, but each sample needs %s of shape %s%s",
      LK_SHOW(*shape), targets->classes ? "class numbers" : "targets", LK_SHOW(targets->shape),
      targets->classes && lk_elements(&offered) == targets->classes ? ", not one-hot rows" : "");
  if (targets->classes)
    return check_values("label", task->labels,
                        (bounds){0, (double)targets->classes - 1, true, &task->ignores_labels},
                        lk_path_of("the model's classes are 0 to %zu", targets->classes - 1).text);
  if (task->settings->loss == LK_BCE)
    return check_values("label", task->labels, (bounds){.most = 1}, "bce takes 0 to 1");
  return check_values("label", task->labels, (bounds){.least = -0x1p127, .most = 0x1p127},
                      "a target must be finite");
}

/* Axis 0 of an output holds the samples only if it grows with them. */
static lk_status check_outputs(const lk_task *task, const lk_graph *forward, const lk_graph *larger,
                               int64_t more_rows) {
  int64_t rows = lk_probe_rows(task);
  for (int i = 0; i < forward->result_count; i++) {
    const lk_result *result = &forward->results[i];
    if (result->role != LK_FETCHED) continue;
    lk_shape shape = lk_shape_of(forward, result->value);
    lk_shape expected = shape;
    expected.dims[0] = shape.dims[0] / rows * more_rows;
    LK_REQUIRE(
        shape.rank > 0 && shape.dims[0] % rows == 0 &&
            lk_shape_equal(&expected, &lk_info(larger, larger->results[i].value)->type.shape),
        "the output '%s' is %s for %" PRId64 " samples, but it must have them on axis 0%s",
        result->name, LK_SHOW(shape), rows,
        task->mode == LK_PREDICTING ? "" : "; if it is the loss itself, use --loss model");
  }
  return LK_OK;
}

static lk_status check_contents(checker *self, lk_arena *scratch) {
  lk_task *task = self->task;
  lk_graph *forward = NULL;
  LK_TRY(lk_build_forward(task, lk_probe_rows(task), scratch, &forward));
  int64_t more_rows = lk_probe_rows(task) + !task->fixed_rows;
  lk_graph *larger = NULL;
  LK_TRY(lk_build_forward(task, more_rows, scratch, &larger));
  if (!task->allows_mixing) LK_TRY(lk_check_row_arithmetic(forward, larger));
  if (task->mode == LK_PREDICTING || task->settings->loss != LK_MODEL_LOSS)
    LK_TRY(check_outputs(task, forward, larger, more_rows));
  lk_targets targets = {0};
  if (task->mode != LK_PREDICTING)
    LK_TRY(lk_targets_of(task, forward, lk_probe_rows(task), &targets));
  task->targets = lk_elements(&targets.shape);
  if (task->labels) note(self, check_labels(task, &targets));
  for (int i = 0; self->data && i < task->input_count; i++)
    if (!lk_is_float(task->inputs[i].type.dtype))
      note(self, check_integer_input(&task->inputs[i], forward));
  LK_TRY(report(self));
  return lk_build_step(task, lk_probe_rows(task), scratch, &forward);
}

int64_t lk_probe_rows(const lk_task *task) {
  return task->fixed_rows ? task->fixed_rows : 2;
}

lk_status lk_task_init(lk_task *task, const lk_data *data, int replicas, lk_arena *arena) {
  const lk_settings *settings = task->settings;
  bool trains = task->mode == LK_TRAINING;
  task->parts = trains ? (int)settings->accumulate : 1;
  task->sampler = (lk_sampler){.samples = settings->batch,
                               .batch = trains ? settings->batch
                                               : (settings->batch + settings->accumulate - 1) /
                                                     settings->accumulate,
                               .seed = (uint64_t)settings->seed,
                               .shuffles = trains && !settings->no_shuffle};
  task->allows_mixing = settings->per_replica || (replicas == 1 && settings->accumulate == 1);
  checker self = {.task = task, .data = data};
  LK_TRY(bind_arrays(&self, arena));
  if (task->fixed_rows && !trains) task->sampler.batch = task->fixed_rows * replicas;
  lk_arena scratch = {0};
  lk_status status = check_contents(&self, &scratch);
  lk_arena_free(&scratch);
  return status;
}
