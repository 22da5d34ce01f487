/* Quantization-aware training, from the ops' gradients to the exported file. */
#include "onnx/quantize.h"
#include "tests/support/command.h"
#include "tests/support/models.h"

#include <math.h>

#define WEIGHT "f32[2,3]=0.5,-2,1.5,0.1,0.25,-0.4"

/* ---- The ops ---- */

static void gradients_pass_straight_through_unless_clipped(void **state) {
  value_list inputs = parse_tensors("f32[1,4]=-3,-2,0.3,2.5 f32[4,1]=1,0.004,-0.5,1", LK_F32);
  lk_graph *g = new_graph();
  lk_value ids[2];
  add_inputs(g, &inputs, ids);
  lk_value x = lk_quantize_activation(g, ids[0], lk_fixed_range(g, 2), 8);
  lk_output(g, "y", lk_matmul(g, x, lk_quantize_weight(g, ids[1], 1, 8)));
  lk_graph *step = specialized(g, &inputs);
  add_gradients(step, &inputs);
  lk_set(find_value(&inputs, "seed"), 0, 1);
  value_list got = run_compiled(step, &inputs, &(backend_choice){LK_F32, 1, true});
  /* Each operand's gradient is the other one as quantized. */
  value_list want = parse_tensors("f32[1,1]=-0.1665323 f32[1,4]=0,0.007874016,-0.503937,0 "
                                  "f32[4,1]=-2,-2,0.2992126,2",
                                  LK_F32);
  expect_same_values(&got, &want, tolerance_of(LK_F32));
}

static void bad_ranges_are_refused(void **state) {
  static const float limits[] = {INFINITY, NAN, -1};
  lk_binding x = {"x", {{LK_F32, LK_SHAPE(2)}, NULL}};
  for (size_t i = 0; i <= LK_COUNT(limits); i++) {
    lk_graph *g = new_graph();
    bool is_fixed = i < LK_COUNT(limits);
    lk_value range = is_fixed ? lk_fixed_range(g, limits[i]) : parameter_of(g, "r", "f32[3]");
    lk_output(g, "y", lk_quantize_activation(g, lk_input(g, "x", LK_F32, LK_SHAPE(2)), range, 8));
    expect_refused(lk_specialize(g, 1, &x, true, test_arena(), &g), LK_INVALID,
                   is_fixed ? "must be finite and not negative" : "'r' must be a buffer");
  }
}

static lk_graph *joined(const value_list *parts, const float *scales, float scale) {
  lk_graph *g = new_graph();
  lk_value ids[MOST_VALUES];
  add_inputs(g, parts, ids);
  lk_graph_scope(g, "join");
  lk_output(g, "y", lk_concat_int8(g, parts->count, ids, scales, 0, scale));
  return g;
}

static void check_concat(const char *parts, const float *scales, float scale, const char *whole) {
  value_list inputs = parse_tensors(parts, LK_F32);
  value_list want = parse_tensors(whole, LK_F32);
  lk_graph *built = joined(&inputs, scales, scale);
  lk_graph *loaded = NULL;
  expect_ok(lk_graph_save(built, LK_FOR_INFERENCE, test_path("join.onnx")));
  expect_ok(lk_graph_load(test_path("join.onnx"), &loaded));
  for (int i = 0; i < 2; i++) {
    lk_graph *step = specialized(i ? loaded : built, &inputs);
    value_list got = run_compiled(step, &inputs, &(backend_choice){LK_F32, 1, true});
    expect(got.items[0].tensor.type.dtype == want.items[0].tensor.type.dtype, "the type differs");
    expect_same_values(&got, &want, 0);
  }
  lk_graph_destroy(loaded);
}

static void int8_concat_rescales_and_saturates(void **state) {
  check_concat("i8[2]=10,5 i8[1]=7", (float[]){1, 2}, 0, "i8[3]=5,2,7");
  check_concat("i8[2]=-128,127 i8[1]=7", (float[]){0.3F, 0.3F}, 0, "i8[3]=-128,127,7");
  check_concat("i8[1]=7 i8[3]=100,-100,-3", (float[]){1, 2}, 1, "i8[4]=7,127,-128,-6");
  check_concat("u8[1]=255 u8[2]=200,100", (float[]){1, 2}, 1, "u8[3]=255,255,200");

  value_list mixed = parse_tensors("i8[1] u8[1]", LK_F32);
  expect_refused(lk_graph_status(joined(&mixed, (float[]){1, 1}, 0)), LK_INVALID,
                 "node 'join' (concat): the parts must be all int8 or all uint8");
  value_list alike = parse_tensors("i8[1] i8[1]", LK_F32);
  expect_refused(lk_graph_status(joined(&alike, NULL, 0)), LK_INVALID, "a scale for each");
  expect_refused(lk_graph_status(joined(&alike, (float[]){1, 0}, 0)), LK_INVALID,
                 "part 1 needs a finite scale");
}

/* ---- Ranges ---- */

static lk_graph *linear_model(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 3));
  lk_output(g, "logits", lk_linear(g, x, parameter_of(g, "w", WEIGHT), LK_NO_VALUE));
  return g;
}

/* In batches of three, the largest magnitudes are 3 and then 1. */
static samples two_batches(void) {
  return samples_of("f32[6,3]=0,1,0,0,0,-3,2,0,0,0,0.5,0,0,0,0.25,-1,0,0", "i64[6]=0,1,0,1,0,1");
}

static double limit_of(lk_trainer *trainer) {
  lk_tensor range = read_weight(trainer, "w.input_range");
  return lk_get(&range, 0) / lk_get(&range, 1);
}

static void a_range_follows_the_global_batch_however_it_is_cut(void **state) {
  static const char *const cuts[] = {"", "--replicas 2", "--replicas 4", "--accumulate 3",
                                     "--replicas 3 --accumulate 2 --no-sync-bn"};
  for (size_t i = 0; i < LK_COUNT(cuts); i++) {
    const char *options = test_text("--quantize int8 --batch 3 --no-shuffle %s", cuts[i]);
    lk_trainer *trainer = start_training(linear_model(), two_batches(), options, NULL);
    expect_near(limit_of(trainer), 1, 0);
    expect_ok(lk_trainer_step(trainer));
    expect_near(limit_of(trainer), 2.0526, 5e-5);
    expect_ok(lk_trainer_step(trainer));
    expect_near(limit_of(trainer), 1.6642, 5e-5);
  }
}

/* The squared outputs are 0 but for -3 * {95 * 2, -127 * 0.4} / 127, and then its clipped form. */
static void the_first_step_measures_and_the_second_clips(void **state) {
  samples set = samples_of("f32[1,3]=0,0,-3", "f32[1,2]=0,0");
  history steps = finish_training(
      start_training(linear_model(), set, "--quantize int8 --loss mse --lr 0 --steps 2", NULL));
  double mean_square = (pow(95 * 2 / 127.0, 2) + 0.4 * 0.4) / 2;
  expect_near(steps.losses[0], 9 * mean_square, 1e-5);
  expect_near(steps.losses[1], pow(3.9 / 1.9, 2) * mean_square, 1e-5);
}

static int collectives_with(const char *options) {
  lk_trainer *trainer = start_training(residual_net(lk_relu), labelled_images(8),
                                       test_text("--replicas 2 --batch 8 %s", options), NULL);
  return launches_of(trainer, &lk_op_all_reduce);
}

static void all_ranges_share_one_collective(void **state) {
  expect(collectives_with("--quantize int8") == collectives_with("") + 1, "it takes more");
}

/* ---- Whole models ---- */

static void release_graph(void *graph) {
  lk_graph_destroy(graph);
}

static lk_graph *loaded_from(const char *name) {
  lk_graph *graph = NULL;
  expect_ok(lk_graph_load(test_path(name), &graph));
  release_later(release_graph, graph);
  return graph;
}

static lk_graph *quantized(const lk_graph *model) {
  lk_graph *graph = NULL;
  expect_ok(lk_quantize_model(model, 8, &graph));
  release_later(release_graph, graph);
  return graph;
}

/* Each quantizer: a weight and its axis, or a range. */
static const char *quantizers_in(const lk_graph *graph) {
  lk_text list = {0};
  for (int i = 0; i < graph->node_count; i++) {
    const lk_node *node = graph->nodes[i];
    lk_quantizer how;
    expect_ok(lk_quantizer_of(node, test_arena(), &how));
    if (!how.op) continue;
    lk_text_add(&list, " ", "%s",
                lk_info(graph, node->inputs[node->input_count - 1])->producer->name);
    if (how.op == &lk_op_quantize_weight) lk_text_add(&list, ":", "%d", how.axis);
  }
  return test_text("%s", list.text);
}

static void each_operand_is_quantized_once_along_its_output_channels(void **state) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 2, 3, 3));
  x = lk_conv(g, x, parameter_of(g, "filter", "f32[2,1,1,1]"), parameter_of(g, "bias", "f32[2]"),
              (lk_window){0}, 2);
  lk_value shared = parameter_of(g, "shared", "f32[3,3]");
  lk_value query = lk_matmul(g, x, shared);
  lk_value key = lk_linear(g, x, parameter_of(g, "linear", "f32[3,3]"), LK_NO_VALUE);
  x = lk_matmul(g, lk_matmul(g, query, key), shared);
  x = lk_matmul(g, parameter_of(g, "left", "f32[4,3]"), x);
  lk_output(g, "y", lk_matmul(g, x, parameter_of(g, "vector", "f32[3]")));
  expect_ok(lk_graph_save(g, LK_FOR_TRAINING, test_path("float.onnx")));
  expect_ok(lk_graph_save(quantized(g), LK_FOR_TRAINING, test_path("int8.onnx")));

  const char *want = "filter.input_range filter:0 shared.input_range shared:1 linear:0 "
                     "shared.input_range_2 left:0 left.input_range vector.input_range vector:-1";
  assert_string_equal(quantizers_in(quantized(g)), want);
  assert_string_equal(quantizers_in(quantized(loaded_from("float.onnx"))), want);
  assert_string_equal(quantizers_in(quantized(loaded_from("int8.onnx"))), want);
}

static void a_model_without_layers_is_refused(void **state) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 3));
  lk_output(g, "y", lk_mul(g, x, parameter_of(g, "w", "f32[3]")));
  lk_graph *out = NULL;
  expect_refused(lk_quantize_model(g, 8, &out), LK_INVALID, "nothing to quantize");
}

static bool file_holds(const char *name, const void *bytes, size_t count) {
  lk_mapping file = read_whole(test_path(name));
  return memmem(file.data, file.bytes, bytes, count) != NULL;
}

/* With a limit of 1, the input 1 becomes 127. Times the weight 32 that is 4064, and times the
 * scales 0.50394. */
static void freezing_stores_the_weights_as_int8(void **state) {
  save_job(linear_model(), samples_of("f32[1,3]=1,0,0", NULL));
  lk_graph *model = quantized(linear_model());
  expect_ok(lk_graph_save(model, LK_FOR_INFERENCE, test_path("frozen.onnx")));
  expect(file_holds("frozen.onnx", (int8_t[]){32, -127, 95, 32, 79, -127}, 6), "no int8 weights");
  expect(!file_holds("frozen.onnx", model->weights[0].data, 6 * sizeof(float)), "floats remain");
  expect(!file_holds("frozen.onnx", "quantize_", strlen("quantize_")), "own ops remain");
  lk_tensor got = logits_of(WITHOUT_MPIRUN, "@frozen.onnx");
  lk_tensor want = parse_tensor("f32[1,2]=0.503937,0.1007874");
  expect_same_tensor("logits", &got, &want, tolerance_of(LK_F32));

  model->weights[0].data[1] = INFINITY;
  expect_refused(lk_graph_save(model, LK_FOR_INFERENCE, test_path("bad.onnx")), LK_INVALID,
                 "so has no scale");
}

#define TRAIN "train @model.onnx --data @data --quantize int8 --batch 12 --steps 10 --lr 0.01 "

static void a_run_resumes_exactly_and_exports_what_it_predicts(void **state) {
  save_job(residual_net(lk_relu), labelled_images(25));
  const char *options = runs_in(LK_BF16) ? "--precision bf16" : "";
  lockstep_output(2, test_text(TRAIN "--out @whole %s", options));
  lockstep_output(2, test_text(TRAIN "--out @halves --stop-after 4 %s", options));
  lockstep_output(2, test_text(TRAIN "--out @halves --resume %s", options));
  expect_same_checkpoint("halves", "whole", 10);

  lockstep_output(WITHOUT_MPIRUN, "export @whole -o @frozen.onnx");
  lk_tensor want = logits_of(WITHOUT_MPIRUN, "@whole");
  lk_tensor got = logits_of(WITHOUT_MPIRUN, "@frozen.onnx");
  expect_same_tensor("logits", &got, &want, tolerance_of(LK_F32));
}

/* One layer, since in a deep net a last bit moves some value to the next level. */
static void training_does_not_depend_on_replicas_or_parts(void **state) {
  samples set = samples_of("f32[23,3]", "i64[23]~0:1");
  const char *options = "--quantize int8 --batch 10 --steps 12 --optimizer sgd --lr 0.1";
  lk_trainer *want = trained(linear_model(), set, options);
  lk_trainer *got =
      trained(linear_model(), set, test_text("%s --replicas 4 --accumulate 2", options));
  expect_same_weights(got, want, tolerance_of(LK_F32));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(gradients_pass_straight_through_unless_clipped),
      TEST(bad_ranges_are_refused),
      TEST(int8_concat_rescales_and_saturates),
      TEST(a_range_follows_the_global_batch_however_it_is_cut),
      TEST(the_first_step_measures_and_the_second_clips),
      TEST(all_ranges_share_one_collective),
      TEST(each_operand_is_quantized_once_along_its_output_channels),
      TEST(a_model_without_layers_is_refused),
      TEST(freezing_stores_the_weights_as_int8),
      TEST(a_run_resumes_exactly_and_exports_what_it_predicts),
      TEST(training_does_not_depend_on_replicas_or_parts),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
