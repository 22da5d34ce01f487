#include "tests/support/training.h"

#include "trainer/trainer.h"

#include <math.h>

samples samples_of(const char *x, const char *labels) {
  samples set = {.x = parse_tensor(x)};
  if (labels) set.labels = parse_tensor(labels);
  return set;
}

static void release_data(void *data) {
  lk_data_destroy(data);
}

lk_data *data_of(samples set) {
  lk_data *data = NULL;
  expect_ok(lk_data_create(&data));
  release_later(release_data, data);
  expect_ok(lk_data_add_array(data, "x", set.x.type.dtype, set.x.type.shape, set.x.data));
  const lk_type *type = &set.labels.type;
  if (set.labels.data)
    expect_ok(lk_data_add_array(data, "label", type->dtype, type->shape, set.labels.data));
  type = &set.offsets.type;
  if (set.offsets.data)
    expect_ok(lk_data_add_array(data, "x.offsets", type->dtype, type->shape, set.offsets.data));
  return data;
}

lk_settings *settings_of(const char *options) {
  lk_settings *settings = test_memory(1, sizeof *settings);
  *settings = lk_settings_or_defaults(NULL);
  expect_ok(lk_settings_set(settings, "device", tests_on_gpu() ? "cuda" : "cpu"));
  for (char **word = split_words(options); *word; word++) {
    const char *name = *word + strlen("--");
    const char *value = word[1] && strncmp(word[1], "--", 2) != 0 ? *++word : NULL;
    expect_ok(lk_settings_set(settings, name, value));
  }
  return settings;
}

static void release_world(void *world) {
  lk_world_destroy(world);
}

lk_world *test_world(void) {
  lk_world *world = NULL;
  expect_ok(lk_world_create(&world));
  release_later(release_world, world);
  return world;
}

lk_value parameter_of(lk_graph *g, const char *name, const char *tensor) {
  lk_tensor values = parse_tensor(tensor);
  return lk_parameter(g, name, values.type.shape, (lk_init){.data = values.data});
}

static void release_trainer(void *trainer) {
  lk_trainer_destroy(trainer);
}

lk_trainer *start_training(const lk_graph *graph, samples set, const char *options,
                           const char *folder) {
  lk_job job = {.graph = graph, .data = data_of(set), .folder = folder};
  job.settings = settings_of(options);
  lk_trainer *trainer = NULL;
  expect_ok(lk_trainer_create(test_world(), &job, &trainer));
  release_later(release_trainer, trainer);
  return trainer;
}

history finish_training(lk_trainer *trainer) {
  const lk_progress *progress = lk_trainer_progress(trainer);
  size_t most = (size_t)progress->total_steps;
  history steps = {0, test_memory(most, sizeof(double)), test_memory(most, sizeof(double))};
  for (; !progress->finished; steps.count++) {
    expect_ok(lk_trainer_step(trainer));
    steps.losses[steps.count] = progress->loss;
    steps.rates[steps.count] = progress->learning_rate;
  }
  lk_run_close(&trainer->run);
  return steps;
}

lk_trainer *trained(const lk_graph *graph, samples set, const char *options) {
  lk_trainer *trainer = start_training(graph, set, options, NULL);
  finish_training(trainer);
  return trainer;
}

int launches_of(const lk_trainer *trainer, const lk_op_def *op) {
  const lk_plan *plan = trainer->engine.replicas[0].plans[0].plan;
  int count = 0;
  for (int i = 0; i < plan->handle_count; i++)
    count += plan->handles[i].kind == LK_LAUNCH && plan->handles[i].op == op;
  return count;
}

lk_tensor read_weight(lk_trainer *trainer, const char *name) {
  const lk_graph *model = trainer->engine.model;
  int index = lk_find_weight(model, name);
  expect(index >= 0, "there is no weight '%s'", name);
  lk_tensor values = {{LK_F32, model->weights[index].shape}, NULL};
  values.data = test_memory(lk_size(&values), sizeof(float));
  expect_ok(lk_trainer_read(trainer, name, values.data, lk_size(&values)));
  return values;
}

void expect_weight(lk_trainer *trainer, const char *name, const char *values) {
  lk_tensor got = read_weight(trainer, name);
  lk_tensor want = parse_tensor(values);
  expect_same_tensor(name, &got, &want, tolerance_of(LK_F32));
}

void expect_same_weights(lk_trainer *got, lk_trainer *want, double tolerance) {
  for (int i = 0; i < want->engine.model->weight_count; i++) {
    const char *name = want->engine.model->weights[i].name;
    lk_tensor a = read_weight(got, name);
    lk_tensor b = read_weight(want, name);
    expect_same_tensor(name, &a, &b, tolerance);
  }
}

void expect_same_losses(history got, history want, double relative_tolerance) {
  expect(got.count == want.count && want.count > 0, "%d steps, not %d", got.count, want.count);
  for (int i = 0; i < want.count; i++)
    expect(fabs(got.losses[i] - want.losses[i]) <= relative_tolerance * fabs(want.losses[i]),
           "the loss of step %d is %.12g, not %.12g", i + 1, got.losses[i], want.losses[i]);
}

double largest_gap(history got, history want) {
  double gap = 0;
  for (int i = 0; i < LK_MIN(got.count, want.count); i++)
    gap = fmax(gap, fabs(got.losses[i] - want.losses[i]) / want.losses[i]);
  return gap;
}
