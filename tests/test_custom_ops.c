/* Registered ops, held against the same formulas built from Lockstep's own. */
#include "onnx/onnx.h"
#include "onnx/proto.h"
#include "tests/support/command.h"
#include "tests/support/models.h"

#include <math.h>

/* ---- wave(x [N,C], a [C]) = gain * sin(turns * a * x) ---- */

enum { GAIN, TURNS };

static lk_status wave_infer(const lk_custom_call *call, lk_dtype *dtype, lk_shape *shape) {
  if (shape->rank == 2 && shape->dims[1] == call->inputs[1].shape.dims[0]) return LK_OK;
  return lk_error(LK_INVALID, "it needs one factor per column");
}

static lk_status wave_kernel(const lk_custom_call *call, const lk_shape *shape, void *y) {
  const float *x = call->inputs[0].elements;
  const float *a = call->inputs[1].elements;
  if (call->inputs[0].dtype != LK_F32 || call->inputs[1].dtype != LK_F32)
    return lk_error(LK_FAILED, "the kernel got a low precision");
  if (call->attributes[GAIN] < 0) return lk_error(LK_INVALID, "the kernel dislikes this gain");
  for (size_t i = 0; i < lk_elements(shape); i++) {
    double angle = call->attributes[TURNS] * a[i % (size_t)shape->dims[1]] * x[i];
    ((float *)y)[i] = (float)(call->attributes[GAIN] * sin(angle));
  }
  return LK_OK;
}

static lk_status wave_gradient_kernel(const lk_custom_call *call, const lk_array_view *y,
                                      const void *dy, int input, void *dx) {
  const float *x = call->inputs[0].elements;
  const float *a = call->inputs[1].elements;
  double turns = call->attributes[TURNS];
  for (size_t i = 0; i < lk_elements(&y->shape); i++) {
    size_t c = i % (size_t)y->shape.dims[1];
    double slope =
        ((const float *)dy)[i] * call->attributes[GAIN] * turns * cos(turns * a[c] * x[i]);
    ((float *)dx)[input == 0 ? i : c] += (float)(slope * (input == 0 ? a[c] : x[i]));
  }
  return LK_OK;
}

static lk_value angle_of(lk_graph *g, const lk_custom_call *call) {
  return lk_scale(g, lk_mul(g, call->values[0], call->values[1]), call->attributes[TURNS]);
}

static lk_value wave_formula(lk_graph *g, const lk_custom_call *call) {
  return lk_scale(g, lk_sin(g, angle_of(g, call)), call->attributes[GAIN]);
}

static void wave_gradient(lk_graph *g, const lk_custom_call *call, lk_value y, lk_value dy,
                          lk_value *dx) {
  lk_value slope = lk_mul(g, dy, lk_cos(g, angle_of(g, call)));
  slope = lk_scale(g, slope, call->attributes[GAIN] * call->attributes[TURNS]);
  dx[0] = lk_mul(g, slope, call->values[1]);
  dx[1] = lk_mul(g, slope, call->values[0]);
}

static void misshapen_gradient(lk_graph *g, const lk_custom_call *call, lk_value y, lk_value dy,
                               lk_value *dx) {
  dx[0] = call->values[1];
}

#define WAVE(op_name, ...)                                                                         \
  {.domain = "com.example",                                                                        \
   .name = (op_name),                                                                              \
   .version = 3,                                                                                   \
   .input_count = 2,                                                                               \
   .attributes = {{"gain", 1}, {"turns", 1, true}},                                                \
   .row_inputs = LK_BIT(0),                                                                        \
   .infer = wave_infer,                                                                            \
   .kernel = wave_kernel,                                                                          \
   __VA_ARGS__}

/* An export for inference removes ONNX's op of the first one's name. */
static const lk_custom_op by_builder =
    WAVE("Dropout", .formula = wave_formula, .gradient = wave_gradient);
static const lk_custom_op by_kernels = WAVE("Wave", .gradient_kernel = wave_gradient_kernel);
static const lk_custom_op forward_only = WAVE("ForwardOnly", .formula = wave_formula);
static const lk_custom_op misshapen = WAVE("Misshapen", .gradient = misshapen_gradient);

/* ---- centre(x [N,C]) = x less its mean over the samples ---- */

static lk_value centred(lk_graph *g, lk_value x) {
  return lk_sub(g, x, lk_reduce_mean(g, x, 1, (int[]){0}, true));
}

static lk_status centre_kernel(const lk_custom_call *call, const lk_shape *shape, void *y) {
  const float *x = call->inputs[0].elements;
  size_t columns = (size_t)shape->dims[1];
  for (size_t i = 0; i < lk_elements(shape); i++) {
    double sum = 0;
    for (size_t k = i % columns; k < lk_elements(shape); k += columns)
      sum += x[k];
    ((float *)y)[i] = (float)(x[i] - sum / (double)shape->dims[0]);
  }
  return LK_OK;
}

static lk_value centre_formula(lk_graph *g, const lk_custom_call *call) {
  return centred(g, call->values[0]);
}

static void centre_gradient(lk_graph *g, const lk_custom_call *call, lk_value y, lk_value dy,
                            lk_value *dx) {
  dx[0] = centred(g, dy);
}

static const lk_custom_op centre = {.domain = "org.other",
                                    .name = "Centre",
                                    .input_count = 1,
                                    .kernel = centre_kernel,
                                    .formula = centre_formula,
                                    .gradient = centre_gradient};

/* ---- Models ---- */

/* The last batch of an epoch has two samples, and so leaves one of three replicas empty. */
#define RECIPE "--batch 7 --steps 12 --optimizer sgd --lr 0.2 "
enum { WIDTH = 6 };

static samples some_samples(void) {
  return samples_of("f32[16,4]~-1:1", "i64[16]~0:2");
}

/* Without `op`, it is all Lockstep's own ops. */
static lk_graph *model_with(const lk_custom_op *op, double gain, bool centres) {
  lk_graph *g = new_graph();
  lk_value x = dense(g, "first", lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 4)), WIDTH);
  lk_graph_scope(g, "wave");
  lk_value a = lk_parameter(g, "a", LK_SHAPE(WIDTH), (lk_init){.mean = 1, .deviation = 0.2});
  lk_custom_call call = {.values = {x, a}, .attributes = {gain, 2}};
  x = op ? lk_custom(g, op, call.values, call.attributes) : wave_formula(g, &call);
  if (centres) x = op ? lk_custom(g, &centre, &x, NULL) : centred(g, x);
  lk_output(g, "logits", dense(g, "last", x, 3));
  return g;
}

static history losses_of(const lk_graph *model, const char *options) {
  return finish_training(
      start_training(model, some_samples(), test_text(RECIPE "%s", options), NULL));
}

static lk_status creation_with(const lk_graph *model) {
  lk_job job = {.graph = model, .data = data_of(some_samples()), .settings = settings_of(RECIPE)};
  lk_trainer *trainer = NULL;
  lk_status status = lk_trainer_create(test_world(), &job, &trainer);
  lk_trainer_destroy(trainer);
  return status;
}

static void release_graph(void *graph) {
  lk_graph_destroy(graph);
}

static lk_graph *loaded(const char *name) {
  lk_graph *graph = NULL;
  expect_ok(lk_graph_load(test_path(name), &graph));
  release_later(release_graph, graph);
  return graph;
}

/* ---- Tests ---- */

static void expect_like_its_formula(const lk_custom_op *op) {
  history want = losses_of(model_with(NULL, 0.7, false), "");
  expect_same_losses(losses_of(model_with(op, 0.7, false), ""), want, 1e-5);
  expect_same_losses(losses_of(model_with(op, 0.7, false), "--replicas 3"), want, 1e-5);
  expect(!strstr(notices(), "whole batch"), "its rows were gathered");
  if (!runs_in(LK_BF16)) return;
  history low = losses_of(model_with(op, 0.7, false), "--replicas 2 --precision bf16");
  expect_same_losses(low, want, 0.03);
  expect(largest_gap(low, want) > 1e-5, "it did not run in bf16");
}

static void a_gradient_of_builder_calls_trains(void **state) {
  expect_like_its_formula(&by_builder);
}

static void a_gradient_kernel_trains_on_the_cpu_alone(void **state) {
  if (!tests_on_gpu()) {
    expect_like_its_formula(&by_kernels);
    return;
  }
  expect_refused(creation_with(model_with(&by_kernels, 1, false)), LK_UNSUPPORTED,
                 "node 'wave' (com.example.Wave): a registered op's kernels run only on the CPU");
}

static void an_op_that_mixes_samples_sees_the_whole_batch(void **state) {
  history want = losses_of(model_with(NULL, 0.7, true), "");
  expect_same_losses(losses_of(model_with(&by_builder, 0.7, true), "--replicas 3"), want, 1e-5);
  expect_contains(notices(), "whole batch");
}

static void it_survives_a_resume_and_an_export(void **state) {
  lk_graph *model = model_with(&by_builder, 0.7, true);
  lk_trainer *unbroken = trained(model, some_samples(), RECIPE);
  finish_training(start_training(model, some_samples(), RECIPE "--stop-after 5", test_path("run")));
  lk_trainer *resumed = start_training(NULL, some_samples(), "", test_path("run"));
  expect(finish_training(resumed).count == 7, "it did not resume at step 5");
  expect_same_weights(resumed, unbroken, 0);

  expect_ok(lk_graph_save(loaded("run"), LK_FOR_INFERENCE, test_path("out.onnx")));
  expect_same_losses(losses_of(loaded("out.onnx"), ""), losses_of(loaded("run"), ""), 0);
  Pb__Model *file = NULL;
  expect_ok(lk_unpack_model(read_whole(test_path("out.onnx")), test_arena(), &file));
  lk_text opsets = {0};
  for (size_t i = 1; i < file->n_opsets; i++)
    lk_text_add(&opsets, " ", "%s=%d", file->opsets[i]->domain, (int)file->opsets[i]->version);
  expect(strcmp(opsets.text, "com.example=3 org.other=1") == 0, "it imports %s", opsets.text);

  outcome result = run_lockstep(WITHOUT_MPIRUN, "export @run -o @other.onnx");
  expect(result.status != 0, "the command knows the op");
  expect_contains(result.errors, "not supported: com.example.Dropout, org.other.Centre. An op of "
                                 "another domain runs only in a program that has registered it");
}

/* Saves a model, with `edit` made to its registered op's node, and loads it. */
static lk_graph *edited(void (*edit)(Pb__Node *)) {
  const char *path = test_path("model.onnx");
  expect_ok(lk_graph_save(model_with(&by_builder, 0.7, false), LK_FOR_TRAINING, path));
  Pb__Model *file = NULL;
  expect_ok(lk_unpack_model(read_whole(path), test_arena(), &file));
  for (size_t i = 0; i < file->graph->n_nodes; i++)
    if (lk_is_foreign_domain(file->graph->nodes[i]->domain)) edit(file->graph->nodes[i]);
  uint8_t *bytes = test_memory(pb__model__get_packed_size(file), 1);
  expect_ok(lk_write_file(path, bytes, pb__model__pack(file, bytes)));
  return loaded("model.onnx");
}

static void drop_gain(Pb__Node *node) {
  node->attributes++;
  node->n_attributes--;
}

static void rename_gain(Pb__Node *node) {
  node->attributes[GAIN]->name = "grain";
}

static void make_gain_a_list(Pb__Node *node) {
  node->attributes[GAIN]->type = LK_ATTRIBUTE_REALS;
}

static void drop_input(Pb__Node *node) {
  node->n_inputs--;
}

static void a_files_node_must_suit_the_op(void **state) {
  expect_same_losses(losses_of(edited(drop_gain), ""), losses_of(model_with(NULL, 1, false), ""),
                     1e-5);
  expect_refused(creation_with(edited(rename_gain)), LK_INVALID, "'grain', which the registered");
  expect_refused(creation_with(edited(make_gain_a_list)), LK_INVALID, "must be one number");
  expect_refused(creation_with(edited(drop_input)), LK_INVALID, "it has 1 input(s)");
}

static lk_status building(const lk_custom_op *op, lk_type x, double turns) {
  lk_graph *g = new_graph();
  lk_value inputs[2];
  inputs[0] = lk_input(g, "x", x.dtype, x.shape);
  inputs[1] = lk_parameter(g, "a", LK_SHAPE(WIDTH), (lk_init){0});
  lk_custom(g, op, inputs, (double[]){1, turns});
  return lk_graph_status(g);
}

static void mistakes_in_using_an_op_are_named(void **state) {
  static const lk_custom_op stranger = WAVE("Stranger", .context = NULL);
  lk_type sound = {LK_F32, LK_SHAPE(LK_UNKNOWN, WIDTH)};
  expect_ok(building(&by_kernels, sound, 2));
  expect_refused(building(&stranger, sound, 2), LK_INVALID, "lk_register_op() has not accepted");
  expect_refused(building(&by_kernels, sound, 2.5), LK_INVALID, "turns must be a whole number");
  expect_refused(building(&by_kernels, (lk_type){LK_F32, LK_SHAPE(2, 5)}, 2), LK_INVALID,
                 "com.example.Wave: it needs one factor per column");
  expect_refused(building(&by_kernels, (lk_type){LK_F16, sound.shape}, 2), LK_INVALID, "cast it");
  expect_refused(creation_with(model_with(&forward_only, 1, false)), LK_UNSUPPORTED,
                 "node 'wave' (com.example.ForwardOnly): it has no gradient");
  expect_refused(creation_with(model_with(&misshapen, 1, false)), LK_INVALID,
                 "the gradient of input 0 is");
}

static void a_kernels_error_ends_the_step(void **state) {
  if (tests_on_gpu()) skip();
  lk_trainer *trainer =
      start_training(model_with(&by_kernels, -1, false), some_samples(), "--replicas 2", NULL);
  expect_refused(lk_trainer_step(trainer), LK_INVALID, "(com.example.Wave): the kernel dislikes");
}

static void an_unsound_op_is_not_registered(void **state) {
  lk_custom_op op = by_kernels;
  expect_refused(lk_register_op(&op), LK_INVALID, "com.example.Wave: it is registered already");
  op.domain = "";
  expect_refused(lk_register_op(&op), LK_INVALID, "a domain of its own");
  op.domain = "com.example.next";
  op.gradient = wave_gradient;
  expect_refused(lk_register_op(&op), LK_INVALID, "both a gradient");
  op.kernel = NULL;
  expect_refused(lk_register_op(&op), LK_INVALID, "no kernel");
  op.input_count = LK_MAX_CUSTOM_INPUTS + 1;
  expect_refused(lk_register_op(&op), LK_INVALID, "1 to 8 inputs");
}

int main(void) {
  const lk_custom_op *ops[] = {&by_builder, &by_kernels, &forward_only, &misshapen, &centre};
  for (size_t i = 0; i < LK_COUNT(ops); i++)
    if (lk_register_op(ops[i]) != LK_OK) return 1;
  collect_notices();
  const struct CMUnitTest tests[] = {
      TEST(a_gradient_of_builder_calls_trains),
      TEST(a_gradient_kernel_trains_on_the_cpu_alone),
      TEST(an_op_that_mixes_samples_sees_the_whole_batch),
      TEST(it_survives_a_resume_and_an_export),
      TEST(a_files_node_must_suit_the_op),
      TEST(mistakes_in_using_an_op_are_named),
      TEST(a_kernels_error_ends_the_step),
      TEST(an_unsound_op_is_not_registered),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
