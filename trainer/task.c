#include "trainer/task.h"

#include "ops/sequences.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct checker {
  lk_task *task;
  const lk_data *data;
  lk_text faults;
  bool lacks_array, is_rebinding;
  lk_path first_array; /* The one that set the sample count. */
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
  *out = &array->tensor;
  if (!self->is_rebinding) self->task->fingerprint = lk_fingerprint(*out, self->task->fingerprint);
  return LK_OK;
}

static lk_status count_samples(checker *self, const char *name, int64_t count) {
  int64_t *samples = &self->task->sampler.samples;
  if (!self->first_array.text[0]) {
    *samples = count;
    self->first_array = lk_path_of("%s", name);
  }
  LK_REQUIRE(count == *samples, "'%s' has %" PRId64 " samples, but '%s' has %" PRId64, name, count,
             self->first_array.text, *samples);
  return LK_OK;
}

/* An array has a row for each sample, or for each row of `set`. */
static lk_status count_rows(checker *self, const char *name, const lk_tensor *array,
                            const lk_sequence_set *set) {
  int64_t rows = array->type.shape.dims[0];
  if (!set) return count_samples(self, name, rows);
  LK_REQUIRE(rows == set->rows,
             "'%s' has %" PRId64 " rows, but '%s" LK_OFFSETS_ENDING "' ends at %" PRId64, name,
             rows, set->name, set->rows);
  return LK_OK;
}

static lk_status bind_sequences(checker *self, const char *offsets, lk_sequence_set *set) {
  LK_REQUIRE(self->data, "the input '%s' is ragged, so its size depends on --data", set->name);
  LK_TRY(find_array(self, offsets, &set->offsets));
  LK_TRY(lk_measure_sequences(set));
  return count_samples(self, offsets, set->offsets->type.shape.dims[0] - 1);
}

/* One sample's dims, without those of 1, which say nothing about the order of the elements. */
static lk_shape squeezed(const lk_shape *shape, int first) {
  lk_shape out = {0};
  for (int axis = first; axis < shape->rank; axis++)
    if (shape->dims[axis] != 1) out.dims[out.rank++] = shape->dims[axis];
  return out;
}

static lk_shape shape_of_images(const lk_image_recipe *recipe) {
  if (recipe->is_channels_last) return LK_SHAPE(0, recipe->height, recipe->width, recipe->channels);
  return LK_SHAPE(0, recipe->channels, recipe->height, recipe->width);
}

static lk_status fit_input(const lk_task *task, lk_feed *feed) {
  lk_shape *want = &feed->type.shape;
  lk_shape have =
      feed->name == task->image_input ? shape_of_images(&task->recipe) : feed->array->type.shape;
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
  size_t stem = lk_sequences_name_length(feed->name);
  feed->set = lk_find_sequences(task, feed->name, stem ? stem : strlen(feed->name));
  bool is_fixed = feed->type.shape.dims[0] != LK_UNKNOWN;
  LK_REQUIRE(!is_fixed || !feed->set, "the input '%s' is ragged, so its axis 0 must be dynamic",
             feed->name);
  if (stem && feed->set) {
    feed->array = feed->set->offsets;
    return LK_OK;
  }
  if (is_fixed) task->fixed_rows = feed->type.shape.dims[0];
  if (self->data) {
    LK_TRY(find_array(self, feed->name, &feed->array));
    LK_TRY(count_rows(self, feed->name, feed->array, feed->set));
    return fit_input(task, feed);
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

static lk_status bind_offsets(checker *self, lk_arena *arena) {
  lk_task *task = self->task;
  for (int i = 0; i < task->model->node_count; i++) {
    const lk_node *node = task->model->nodes[i];
    size_t stem = node->op == &lk_op_input ? lk_sequences_name_length(node->name) : 0;
    if (stem == 0) continue;
    LK_REQUIRE(task->set_count < LK_MAX_RAGGED_INPUTS, "the model has more than %d ragged inputs",
               LK_MAX_RAGGED_INPUTS);
    const char *name = lk_arena_format(arena, "%.*s", (int)stem, node->name);
    task->sets = lk_arena_grow(arena, task->sets, (size_t)task->set_count, sizeof *task->sets);
    LK_ALLOCATED(name && task->sets);
    task->sets[task->set_count] = (lk_sequence_set){.name = name, .is_one_batch = task->is_fed};
    note(self, bind_sequences(self, node->name, &task->sets[task->set_count++]));
  }
  return report(self);
}

static lk_status bind_labels(checker *self) {
  lk_task *task = self->task;
  LK_TRY(find_array(self, "label", &task->labels));
  /* With ragged inputs, the model's output decides how many there must be. */
  return task->set_count ? LK_OK : count_rows(self, "label", task->labels, NULL);
}

static lk_status bind_arrays(checker *self, lk_arena *arena) {
  lk_task *task = self->task;
  const lk_graph *model = task->model;
  LK_TRY(bind_offsets(self, arena));
  for (int i = 0; i < model->node_count; i++) {
    const lk_node *node = model->nodes[i];
    if (node->op != &lk_op_input || !is_read(model, node->outputs[0])) continue;
    task->inputs = lk_arena_grow(arena, task->inputs, (size_t)task->input_count, sizeof(lk_feed));
    LK_ALLOCATED(task->inputs);
    note(self, bind_input(self, node, &task->inputs[task->input_count++]));
  }
  LK_REQUIRE(task->input_count > 0, "the model reads no input");
  if (self->data && task->mode != LK_PREDICTING && !lk_has_own_loss(task))
    note(self, bind_labels(self));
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

static int64_t shortest_table(const lk_feed *feed, const lk_graph *forward) {
  int64_t rows = INT64_MAX;
  for (int i = 0; i < forward->node_count; i++) {
    const lk_node *node = forward->nodes[i];
    const char *source = node->op == &lk_op_gather ? source_input(forward, node->inputs[1]) : NULL;
    if (source && strcmp(source, feed->name) == 0)
      rows = LK_MIN(rows, lk_dim(forward, node->inputs[0], node->attrs.axis));
  }
  return rows == INT64_MAX ? 0 : rows;
}

static lk_status check_integer_input(const lk_feed *feed) {
  lk_dtype dtype = feed->type.dtype;
  bool is_signed = dtype == LK_I8 || dtype == LK_I16 || dtype == LK_I32 || dtype == LK_I64;
  double span = dtype == LK_BOOL ? 2 : ldexp(1, 8 * (int)lk_dtype_size(dtype) - is_signed);
  if (feed->array->type.dtype != dtype)
    LK_TRY(check_values(feed->name, feed->array,
                        (bounds){is_signed ? -span : 0, span - 1, true, NULL},
                        lk_path_of("the model takes %s", lk_dtype_name(dtype)).text));
  int64_t rows = feed->table_rows;
  if (rows == 0) return LK_OK;
  return check_values(feed->name, feed->array,
                      (bounds){(double)-rows, (double)(rows - 1), true, NULL},
                      lk_path_of("it indexes a table of %" PRId64 " rows", rows).text);
}

static lk_status check_labels(checker *self) {
  lk_task *task = self->task;
  const lk_targets *targets = &task->wanted;
  /* Any process's share of any batch may. */
  task->ignores_labels |= task->is_fed && targets->classes;
  LK_TRY(count_rows(self, "label", task->labels, task->output_sets[0]));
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

static lk_status check_arrays(checker *self) {
  lk_task *task = self->task;
  if (task->labels) note(self, check_labels(self));
  for (int i = 0; self->data && i < task->input_count; i++)
    if (!lk_is_float(task->inputs[i].type.dtype)) note(self, check_integer_input(&task->inputs[i]));
  return report(self);
}

static lk_status check_contents(checker *self, int replicas, lk_arena *arena, lk_arena *scratch) {
  lk_task *task = self->task;
  lk_graph *graph = NULL;
  LK_TRY(lk_probe_model(task, replicas, arena, scratch, &graph));
  if (task->mode != LK_PREDICTING) LK_TRY(lk_targets_of(task, graph, &task->wanted));
  task->targets = lk_elements(&task->wanted.shape);
  for (lk_feed *feed = task->inputs; feed < task->inputs + task->input_count; feed++)
    feed->table_rows = shortest_table(feed, graph);
  LK_TRY(check_arrays(self));
  lk_step_size size = lk_probe_size(task, 0);
  LK_TRY(lk_build_step(task, &size, scratch, &graph));
  return task->fetches ? lk_describe_fetches(task, graph) : LK_OK;
}

/* A loss looks at the first output alone. */
static lk_status drop_other_outputs(lk_task *task, lk_arena *arena) {
  lk_graph *model = lk_arena_copy(arena, task->model, sizeof *model);
  LK_ALLOCATED(model);
  model->result_count = 1;
  task->model = model;
  return LK_OK;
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
                               .shuffles = trains && !settings->no_shuffle && !task->is_fed};

  LK_TRY(lk_adopt_data(task, data, arena));
  checker self = {.task = task, .data = task->data};
  LK_TRY(bind_arrays(&self, arena));
  if (task->mode != LK_PREDICTING) LK_TRY(drop_other_outputs(task, arena));
  if (task->fixed_rows && !trains) task->sampler.batch = task->fixed_rows * replicas;
  lk_arena scratch = {0};
  lk_status status = check_contents(&self, replicas, arena, &scratch);
  lk_arena_free(&scratch);
  return status;
}

static lk_status rebind_input(checker *self, lk_feed *feed) {
  if (feed->set && lk_sequences_name_length(feed->name)) {
    feed->array = feed->set->offsets;
    return LK_OK;
  }
  LK_TRY(find_array(self, feed->name, &feed->array));
  return count_rows(self, feed->name, feed->array, feed->set);
}

lk_status lk_task_rebind(lk_task *task, const lk_data *batch) {
  checker self = {.task = task, .data = batch, .is_rebinding = true};
  task->data = batch;
  for (lk_sequence_set *set = task->sets; set < task->sets + task->set_count; set++)
    note(&self, bind_sequences(&self, lk_path_of("%s" LK_OFFSETS_ENDING, set->name).text, set));
  LK_TRY(report(&self));
  for (int i = 0; i < task->input_count; i++)
    note(&self, rebind_input(&self, &task->inputs[i]));
  if (task->labels) note(&self, bind_labels(&self));
  LK_TRY(report(&self));
  return check_arrays(&self);
}
