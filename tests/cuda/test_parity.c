/* The GPU trains as the CPU does, on one rank and two. It runs on the simulator or on real cards.
 */
#include "tests/support/command.h"
#include "tests/support/models.h"

#include "trainer/trainer.h"

#include <math.h>

#define RECIPE "--batch 6 --steps 8 --optimizer sgd --momentum 0.9 --lr 0.05 --weight-decay 0.01"

/* An epoch's last batch has one sample, so it leaves one of two ranks empty. */
enum { SAMPLES = 19 };

static void train(int ranks, const char *run, const char *options) {
  lockstep_output(
      ranks, test_text("train @model.onnx --data @data --out @%s " RECIPE " %s", run, options));
}

static void release_graph(void *graph) {
  lk_graph_destroy(graph);
}

static const lk_graph *trained_model(const char *run) {
  lk_graph *graph = NULL;
  expect_ok(lk_graph_load(test_path(run), &graph));
  release_later(release_graph, graph);
  return graph;
}

/* The distance between the two runs' weights, as a share of how far the wanted run's have moved. */
static double weight_gap(const char *run, const char *wanted_run) {
  const lk_graph *first = trained_model("model.onnx");
  const lk_graph *got = trained_model(run);
  const lk_graph *want = trained_model(wanted_run);
  double gap = 0;
  double change = 0;
  for (int i = 0; i < want->weight_count; i++) {
    for (size_t k = 0; k < lk_elements(&want->weights[i].shape); k++) {
      gap += pow(got->weights[i].data[k] - want->weights[i].data[k], 2);
      change += pow(first->weights[i].data[k] - want->weights[i].data[k], 2);
    }
  }
  return sqrt(gap / change);
}

static void expect_like_cpu(int ranks, const char *options, lk_dtype precision) {
  double tolerance = precision == LK_F32 ? 1e-4 : 2 * tolerance_of(precision);
  expect_ok(lk_remove_tree(test_path("gpu")));
  train(ranks, "gpu", test_text("--device cuda %s", options));
  expect_same_losses(history_of("gpu"), history_of("cpu"), tolerance);
  expect_near(weight_gap("gpu", "cpu"), 0, tolerance);
}

static int ranks_of(void **state) {
  return *(const int *)*state;
}

static void check_model(int ranks, const lk_graph *model, samples set) {
  save_job(model, set);
  train(WITHOUT_MPIRUN, "cpu", "--device cpu");
  expect_like_cpu(ranks, "", LK_F32);
  if (ranks == WITHOUT_MPIRUN) {
    expect_like_cpu(ranks, "--precision bf16 --nondeterministic", LK_BF16);
  } else {
    expect_like_cpu(ranks, "--strategy all-reduce --bucket-mb 0", LK_F32);
    expect_like_cpu(ranks, "--precision bf16 --bucket-mb 0.002", LK_BF16);
  }
}

static void a_residual_net_matches(void **state) {
  check_model(ranks_of(state), residual_net(lk_gelu), labelled_images(SAMPLES));
}

static void an_se_resnext_matches(void **state) {
  check_model(ranks_of(state), se_resnext(lk_gelu), labelled_images(SAMPLES));
}

/* Sequences have differing lengths, and ignored labels behind their ends. */
static samples padded_tokens(void) {
  enum { LENGTH = 12 };
  samples set = samples_of("i64[19,12]~0:20", "i64[19,12]~0:20");
  for (size_t i = 0; i < lk_size(&set.labels); i++)
    if (i % LENGTH > i / LENGTH) lk_set(&set.labels, i, LK_IGNORED_LABEL);
  return set;
}

static lk_graph *small_decoder(void) {
  return decoder(
      (decoder_size){.vocabulary = 21, .context = 12, .width = 16, .heads = 2, .depth = 2});
}

static void a_decoder_matches(void **state) {
  check_model(ranks_of(state), small_decoder(), padded_tokens());
}

static void ragged_models_match(void **state) {
  check_model(ranks_of(state), sequence_classifier(LK_LONGEST), ragged_tokens(SAMPLES, 9, false));
  expect_ok(lk_remove_tree(test_path("cpu")));
  check_model(ranks_of(state), sequence_tagger(), ragged_tokens(SAMPLES, 9, true));
}

/* Its logits are padded. */
static void a_decoder_with_an_odd_vocabulary_matches(void **state) {
  decoder_size size = {.vocabulary = 1027, .context = 12, .width = 16, .heads = 2, .depth = 1};
  save_job(decoder(size), padded_tokens());
  train(WITHOUT_MPIRUN, "cpu", "--device cpu");
  expect_like_cpu(ranks_of(state), "", LK_F32);
}

static int count_on_lane(const lk_trainer *trainer, lk_lane lane) {
  const lk_plan *plan = trainer->engine.replicas[0].plans[0].plan;
  int count = 0;
  for (int i = 0; i < plan->handle_count; i++)
    count += plan->handles[i].lane == lane;
  return count;
}

/* A memory limit turns both off. */
static void kept_samples_and_the_side_lane_change_no_bit(void **state) {
  samples set = labelled_images(SAMPLES);
  lk_trainer *fast = trained(residual_net(lk_relu), set, RECIPE " --precision bf16");
  lk_trainer *lean =
      trained(residual_net(lk_relu), set, RECIPE " --precision bf16 --memory-limit 4096");
  assert_non_null(lk_find_resident(fast->engine.replicas, &fast->training, "x"));
  assert_non_null(lk_find_resident(fast->engine.replicas, &fast->training, LK_LABEL_INPUT));
  assert_null(lk_find_resident(lean->engine.replicas, &lean->training, "x"));
  expect(count_on_lane(fast, LK_LANE_SIDE) > launches_of(fast, &lk_op_conv_filter_grad),
         "the filters' gradients are not on the side lane");
  assert_int_equal(count_on_lane(lean, LK_LANE_SIDE), 0);
  expect_same_weights(fast, lean, 0);
}

static void masks_that_are_computed_again_match(void **state) {
  samples set = labelled_images(SAMPLES);
  lk_trainer *on_gpu = trained(residual_net(lk_relu), set,
                               "--batch 6 --steps 1 --optimizer sgd --lr 0.05 --precision fp32");
  lk_trainer *on_cpu =
      trained(residual_net(lk_relu), set,
              "--batch 6 --steps 1 --optimizer sgd --lr 0.05 --precision fp32 --device cpu");
  expect(launches_of(on_gpu, &lk_op_rectified_grad) > 0, "no mask is computed again");
  expect(launches_of(on_gpu, &lk_op_normalize_grad) > 0, "a residual is left out of a mask");
  expect_same_weights(on_gpu, on_cpu, 1e-5);
}

static void clipping_and_accumulation_match(void **state) {
  save_job(small_decoder(), padded_tokens());
  train(WITHOUT_MPIRUN, "cpu", "--device cpu --clip-norm 0.2 --accumulate 3");
  expect_like_cpu(2, "--clip-norm 0.2 --accumulate 3", LK_F32);
}

/* Buckets that divide by three must still leave the next one aligned. */
static void three_replicas_match(void **state) {
  save_job(small_decoder(), padded_tokens());
  train(WITHOUT_MPIRUN, "cpu", "--device cpu");
  expect_like_cpu(3, "--precision bf16 --bucket-mb 0.0001", LK_BF16);
}

static void unsynced_batch_norm_matches(void **state) {
  save_job(residual_net(lk_gelu), labelled_images(SAMPLES));
  train(2, "cpu", "--device cpu --no-sync-bn");
  expect_like_cpu(2, "--no-sync-bn", LK_F32);
}

static void check_resume(int ranks, const char *precision) {
  const char *options = test_text("--device cuda --precision %s", precision);
  expect_ok(lk_remove_tree(test_path("whole")));
  expect_ok(lk_remove_tree(test_path("halves")));
  train(ranks, "whole", options);
  train(ranks, "halves", test_text("%s --stop-after 3", options));
  lockstep_output(ranks, "resume @halves");
  expect_same_checkpoint("halves", "whole", 8);
}

static void every_precision_resumes_bit_for_bit(void **state) {
  int ranks = ranks_of(state);
  save_job(residual_net(lk_relu), labelled_images(SAMPLES));
  check_resume(ranks, ranks == WITHOUT_MPIRUN ? "fp32" : "bf16");
  check_resume(ranks, "fp16");
  save_job(small_decoder(), padded_tokens());
  if (ranks == WITHOUT_MPIRUN) check_resume(ranks, "bf16");
  check_resume(ranks, "fp16");
  expect_contains(text_of("halves/checkpoints/step-00000003/state.json"), "\"loss_scaler\"");
  assert_string_equal(text_of("halves/checkpoints/step-00000008/state.json"),
                      text_of("whole/checkpoints/step-00000008/state.json"));
}

static void checkpoints_move_between_devices(void **state) {
  save_job(residual_net(lk_gelu), labelled_images(SAMPLES));
  train(WITHOUT_MPIRUN, "cpu", "--device cpu");
  train(3, "moved", "--device cpu --stop-after 2");
  expect_contains(lockstep_output(ranks_of(state), "resume @moved --device auto --stop-after 6"),
                  "on the GPU");
  expect_contains(lockstep_output(WITHOUT_MPIRUN, "resume @moved --device cpu"), "on the CPU");
  expect_same_losses(history_of("moved"), history_of("cpu"), 1e-4);
  expect_near(weight_gap("moved", "cpu"), 0, 1e-4);
}

static void evaluation_and_prediction_match(void **state) {
  save_job(residual_net(lk_gelu), labelled_images(SAMPLES));
  train(WITHOUT_MPIRUN, "run", "--device cpu");
  const char *on_cpu =
      lockstep_output(WITHOUT_MPIRUN, "eval @run --data @data --json --device cpu");
  const char *on_gpu =
      lockstep_output(ranks_of(state), "eval @run --data @data --json --device cuda --batch 4");
  expect_near(number_in(on_gpu, "loss"), number_in(on_cpu, "loss"), 1e-5);
  expect_near(number_in(on_gpu, "accuracy"), number_in(on_cpu, "accuracy"), 0);
  lk_tensor want = logits_of(WITHOUT_MPIRUN, "@run --device cpu");
  lk_tensor got = logits_of(ranks_of(state), "@run --device cuda");
  expect_same_tensor("logits", &got, &want, tolerance_of(LK_F32));
}

/* ---- fp16 ---- */

static void fp16_learns_as_fp32_does(void **state) {
  samples set = labelled_images(16);
  const char *options = "--batch 16 --optimizer sgd --lr 0.1";
  history want = finish_training(start_training(
      residual_net(lk_gelu), set, test_text("%s --steps 3 --device cpu", options), NULL));
  lk_trainer *trainer = start_training(residual_net(lk_gelu), set,
                                       test_text("%s --steps 3 --precision fp16", options), NULL);
  expect_same_losses(finish_training(trainer), want, tolerance_of(LK_F16));
  expect(lk_trainer_progress(trainer)->loss_scale > 1000, "the loss was not scaled");
}

static void fp16_statistics_count_past_its_largest_number(void **state) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 2, 125, 150));
  x = lk_conv(g, x, parameter_of(g, "mix", "f32[2,2,1,1]=1,0,0,1"), LK_NO_VALUE, (lk_window){0}, 1);
  lk_output(g, "logits", lk_reduce_mean(g, add_batch_norm(g, "norm", x), 2, (int[]){2, 3}, false));
  samples set = samples_of("f32[4,2,125,150]~1:5", "i64[4]~0:1");
  double sum = 0;
  double squares = 0;
  const double count = 75000;
  for (size_t i = 0; i < lk_size(&set.x); i++) {
    if (i / 18750 % 2 != 0) continue;
    sum += lk_get(&set.x, i);
    squares += pow(lk_get(&set.x, i), 2);
  }
  lk_trainer *trainer = trained(g, set, "--precision fp16");
  expect_near(*(float *)read_weight(trainer, "norm.mean").data, 0.1 * sum / count, 1e-5);
  expect_near(*(float *)read_weight(trainer, "norm.variance").data,
              0.9 + 0.1 * (squares - sum * sum / count) / (count - 1), 1e-5);
}

/* At first the gradient of the second sample, which only rank 1 sees, is too large for fp16. */
static void an_overflow_on_one_rank_skips_the_step_on_all(void **state) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 2));
  lk_output(g, "y", lk_linear(g, x, parameter_of(g, "w", "f32[2,2]=0,0,0,0"), LK_NO_VALUE));
  save_job(g, samples_of("f32[2,2]=1,0,0,1", "f32[2,2]=0.25,0.25,6,6"));
  const char *job =
      "train @model.onnx --data @data --no-shuffle --loss mse --lr 0.5 --warmup 4 --steps 9";
  lockstep_output(WITHOUT_MPIRUN, test_text("%s --out @cpu --device cpu --stop-after 2", job));
  lockstep_output(2, test_text("%s --out @gpu --device cuda --precision fp16 --stop-after 2", job));
  expect_contains(text_of("gpu/metrics.jsonl"), "\"loss_scale\": 32768.0, \"skipped\": true");
  expect_near(weight_gap("gpu", "cpu"), 1, 0);

  lockstep_output(2, "resume @gpu --stop-after 4");
  history steps = history_of("gpu");
  expect(steps.rates[2] == 0.125 && steps.rates[3] == 0.25, "the schedule did not hold still");
  expect_near(weight_gap("gpu", "cpu"), 0, tolerance_of(LK_F16));
}

/* A name starts with the part of tools/check-gpu.sh that picks the test. */
#define IN_PART(part, ranks, function) {part ": " #function, function, NULL, clean_up, &(ranks)}
#define ON_ONE_AND_TWO(part, function) IN_PART(part, one, function), IN_PART("ranks", two, function)

int main(void) {
  static int one = WITHOUT_MPIRUN;
  static int two = 2;
  const struct CMUnitTest tests[] = {
      ON_ONE_AND_TWO("parity", a_residual_net_matches),
      ON_ONE_AND_TWO("parity", an_se_resnext_matches),
      ON_ONE_AND_TWO("parity", a_decoder_matches),
      ON_ONE_AND_TWO("parity", a_decoder_with_an_odd_vocabulary_matches),
      IN_PART("parity", one, kept_samples_and_the_side_lane_change_no_bit),
      IN_PART("parity", one, masks_that_are_computed_again_match),
      ON_ONE_AND_TWO("parity", ragged_models_match),
      IN_PART("ranks", two, clipping_and_accumulation_match),
      IN_PART("ranks", two, three_replicas_match),
      IN_PART("ranks", two, unsynced_batch_norm_matches),
      ON_ONE_AND_TWO("resume", every_precision_resumes_bit_for_bit),
      ON_ONE_AND_TWO("resume", checkpoints_move_between_devices),
      ON_ONE_AND_TWO("parity", evaluation_and_prediction_match),
      IN_PART("parity", one, fp16_learns_as_fp32_does),
      IN_PART("parity", one, fp16_statistics_count_past_its_largest_number),
      IN_PART("ranks", two, an_overflow_on_one_rank_skips_the_step_on_all),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
