/* What a step computes: optimizers, schedules, losses and their weighting over replicas. */
#include "tests/support/models.h"

#include "checkpoint/checkpoint.h"
#include "trainer/trainer.h"

#include <math.h>

#define PLAIN_SGD " --optimizer sgd --lr 1 --steps 1 --no-shuffle"

/* The same job on one replica, on several, and in parts. */
static const char *const splits[] = {"", "--replicas 2", "--replicas 2 --strategy all-reduce",
                                     "--accumulate 2", "--replicas 3 --accumulate 2 --bucket-mb 0"};

static lk_graph *linear_model(const char *weight) {
  lk_graph *g = new_graph();
  lk_value w = parameter_of(g, "w", weight);
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, lk_dim(g, w, -1)));
  lk_output(g, "y", lk_linear(g, x, w, LK_NO_VALUE));
  return g;
}

static void optimizers_match_pytorch(void **state) {
  static const char *const rows[][2] = {
      {"--optimizer sgd --weight-decay 0.1", "0.1030219,0.3580565"},
      {"--optimizer sgd --momentum 0.9", "-0.2860914,2.785148"},
      {"--optimizer sgd --momentum 0.9 --nesterov --weight-decay 0.1", "0.3928419,1.509644"},
      {"--optimizer sgd --momentum 0.9 --weight-decay 0.1 --no-decay w", "-0.2860914,2.785148"},
      {"--optimizer adam --weight-decay 0.1 --betas 0.8,0.9 --eps 1e-2", "0.6048431,-1.601653"},
      {"", "0.6006055,-1.593816"},
  };
  samples set = samples_of("f32[3,2]=1,2,3,-1,0,1", "f32[3]=1,0,2");
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    for (size_t k = 0; k < LK_COUNT(splits); k++) {
      const char *options =
          test_text("--loss mse --lr 0.1 --batch 3 --steps 4 %s %s", rows[i][0], splits[k]);
      expect_weight(trained(linear_model("f32[1,2]=1,-2"), set, options), "w",
                    test_text("f32[1,2]=%s", rows[i][1]));
    }
  }
}

static void schedules_follow_their_formulas(void **state) {
  static const char *const rows[][2] = {
      {"--schedule constant --warmup 4", "0.25,0.5,0.75,1,1,1"},
      {"--schedule linear --warmup 2", "0.5,1,1,0.75,0.5,0.25"},
      {"--schedule cosine", "1,0.9330127,0.75,0.5,0.25,0.0669873"},
      {"--schedule step --step-size 2 --gamma 0.5", "1,1,0.5,0.5,0.25,0.25"},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    const char *options = test_text("--loss mse --lr 1 --steps 6 %s", rows[i][0]);
    history steps = finish_training(
        start_training(linear_model("f32[1,2]"), samples_of("f32[3,2]", "f32[3]"), options, NULL));
    lk_tensor want = parse_tensor(test_text("f64[6]=%s", rows[i][1]));
    expect_same_tensor("the rates", &(lk_tensor){want.type, steps.rates}, &want, 1e-7);
  }
}

static void losses_are_means_over_all_targets(void **state) {
  static const struct {
    const char *options, *labels;
    double loss;
  } rows[] = {
      {"--loss mse", "f32[2,2]=0,0,1,1", 0.75},
      {"--loss bce", "f32[2,2]=1,0,0.5,1", 0.4566210},
      {"--loss cross-entropy", "i64[2]=0,0", 1.2200948},
      {"--label-smoothing 0.5", "i64[2]=0,0", 1.0950948},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    samples set = samples_of("f32[2,2]=1,0,0,2", rows[i].labels);
    lk_trainer *trainer = trained(linear_model("f32[2,2]=1,0,0,1"), set, rows[i].options);
    expect_near(lk_trainer_progress(trainer)->loss, rows[i].loss, 1e-6);
  }
}

/* The logits of each token are its input times a parameter that starts at 1. */
static lk_graph *token_model(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 3, 2));
  lk_output(g, "logits", lk_mul(g, x, parameter_of(g, "w", "f32[2]=1,1")));
  return g;
}

/* The first token's loss is 4, and that of the last three is 0. */
#define TOKENS "f32[2,3,2]=0,3.9815146,0,0,0,0,50,0,50,0,50,0"

static void unequal_token_counts_are_weighted(void **state) {
  samples set = samples_of(TOKENS, "i64[2,3]=0,-100,-100,0,0,0");
  for (size_t i = 0; i < LK_COUNT(splits); i++) {
    lk_trainer *trainer = trained(token_model(), set, test_text("%s" PLAIN_SGD, splits[i]));
    expect_near(lk_trainer_progress(trainer)->loss, 1, 1e-6);
    expect_weight(trainer, "w", "f32[2]=1,0.02285232"); /* 1 - (1 - exp(-4)) * 3.9815146 / 4 */
  }
}

static void ignored_labels_add_zero(void **state) {
  for (size_t i = 0; i < LK_COUNT(splits); i++) {
    const char *options = test_text("%s" PLAIN_SGD, splits[i]);
    lk_trainer *trainer =
        trained(token_model(), samples_of(TOKENS, "i64[2,3]=0,-100,-100,-100,-100,-100"), options);
    expect_near(lk_trainer_progress(trainer)->loss, 4, 1e-6);
    expect_weight(trainer, "w", "f32[2]=1,-2.908591");

    trainer = trained(token_model(), samples_of(TOKENS, "i64[2,3]~-100:-100"), options);
    expect_near(lk_trainer_progress(trainer)->loss, 0, 0);
    expect_weight(trainer, "w", "f32[2]=1,1");
  }
}

static void clipping_comes_after_the_reduction(void **state) {
  lk_graph *g = linear_model("f32[1,2]=0,0");
  g->results[0].value = lk_reduce_mean(g, g->results[0].value, 0, NULL, false);
  samples set = samples_of("f32[2,2]=6,0,-6,16", NULL); /* Shares of (3,0) and (-3,8). */
  for (size_t i = 0; i < LK_COUNT(splits); i++) {
    const char *options = test_text("--loss model %s" PLAIN_SGD, splits[i]);
    expect_weight(trained(g, set, test_text("%s --clip-norm 1", options)), "w", "f32[1,2]=0,-1");
    expect_weight(trained(g, set, test_text("%s --clip-norm 9", options)), "w", "f32[1,2]=0,-8");
  }
}

static void a_models_own_mean_may_be_over_pairs_of_samples(void **state) {
  lk_graph *g = linear_model("f32[1,1]=1");
  lk_value pairs = lk_linear(g, g->results[0].value, g->results[0].value, LK_NO_VALUE);
  g->results[0].value = lk_reduce_mean(g, pairs, 0, NULL, false);
  lk_trainer *trainer =
      trained(g, samples_of("f32[5,1]=0,1,2,3,4", NULL), "--loss model" PLAIN_SGD);
  expect_near(lk_trainer_progress(trainer)->loss, 4, 1e-6); /* The square of the mean. */
  expect_weight(trainer, "w", "f32[1,1]=-7");
}

static void a_dead_branch_is_reported_and_left_alone(void **state) {
  lk_graph *g = linear_model("f32[1,2]=1,1");
  lk_output(g, "spare", lk_exp(g, parameter_of(g, "dead", "f32[2]=3,4")));
  collect_notices();
  lk_trainer *trainer = trained(g, samples_of("f32[2,2]=1,0,1,0", "f32[2]=0,0"),
                                "--loss mse --replicas 2 --weight-decay 0.25" PLAIN_SGD);
  expect_weight(trainer, "w", "f32[1,2]=-1.25,0.75");
  expect_weight(trainer, "dead", "f32[2]=3,4");
  expect_contains(notices(), "stay as they are: dead");
}

static void an_infinite_mask_must_be_frozen(void **state) {
  lk_graph *g = linear_model("f32[3,2]");
  lk_value mask =
      lk_parameter(g, "mask", LK_SHAPE(3), (lk_init){.data = (float[]){0, 0, -INFINITY}});
  g->results[0].value = lk_add(g, g->results[0].value, mask);
  samples set = samples_of("f32[4,2]", "i64[4]~0:1");
  lk_job job = {.graph = g, .data = data_of(set)};
  lk_trainer *trainer = NULL;
  expect_refused(lk_trainer_create(test_world(), &job, &trainer), LK_INVALID, "--freeze 'mask'");
  trained(g, set, "--steps 2 --freeze mask");
}

static void running_statistics_that_are_not_finite_are_not_saved(void **state) {
  lk_graph *g = linear_model("f32[1,1]=1");
  g->results[0].value = add_batch_norm(g, "norm", g->results[0].value);
  /* The variance overflows, which leaves the loss and the gradients finite. */
  samples set = samples_of("f32[2,1]=0,1e20", "f32[2]=0,0");
  lk_trainer *trainer = start_training(g, set, "--loss mse", test_path("run"));
  expect_refused(lk_trainer_step(trainer), LK_DIVERGED, "not finite after step 1");
  expect(!lk_exists(test_path("run/checkpoints/step-00000001")), "they were saved");
  expect(!lk_exists(test_path("run/checkpoints/partial")), "a part of them was left");
}

static void frozen_parameters_stay(void **state) {
  lk_graph *g = residual_net(lk_gelu);
  lk_trainer *before = start_training(g, labelled_images(8), "", NULL);
  lk_trainer *after =
      trained(g, labelled_images(8), "--steps 2 --freeze stem.* --freeze head.bias");
  for (int i = 0; i < g->weight_count; i++) {
    const char *name = g->weights[i].name;
    bool is_frozen =
        g->weights[i].trainable && (strstr(name, "stem.") || strstr(name, "head.bias"));
    lk_tensor first = read_weight(before, name);
    bool stayed =
        memcmp(first.data, read_weight(after, name).data, lk_type_bytes(&first.type)) == 0;
    expect(stayed == is_frozen, "'%s' %s", name, stayed ? "did not train" : "was not frozen");
  }
}

/* The net has three convolutions, each with a norm, and then a linear head. */
static void frozen_parameters_cost_no_gradient_work(void **state) {
  static const struct {
    const char *options;
    int filter_gradients, input_gradients, norm_gradients, tensors;
  } rows[] = {
      {"", 3, 2, 3, 11},
      {"--freeze first.filter", 2, 2, 3, 10},
      {"--freeze stem.*", 2, 1, 2, 8},
      {"--freeze [sf]*", 0, 0, 0, 2},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    lk_trainer *trainer =
        start_training(residual_net(lk_relu), labelled_images(32), rows[i].options, NULL);
    assert_int_equal(launches_of(trainer, &lk_op_conv_filter_grad), rows[i].filter_gradients);
    assert_int_equal(launches_of(trainer, &lk_op_conv_input_grad), rows[i].input_gradients);
    int norm_gradients =
        launches_of(trainer, &lk_op_normalize_grad) + launches_of(trainer, &lk_op_rectified_grad);
    assert_int_equal(norm_gradients, rows[i].norm_gradients);
    /* Only what is in a bucket has a gradient and moments. */
    assert_int_equal(trainer->engine.layouts->buckets->weight_count, rows[i].tensors);
  }
}

static lk_graph *language_model(bool is_tied) {
  lk_graph *g = new_graph();
  lk_value table = parameter_of(g, "table", "f32[5,4]");
  lk_value head = is_tied ? table : parameter_of(g, "head", "f32[5,4]");
  lk_value x = lk_gather(g, table, lk_input(g, "x", LK_I64, LK_SHAPE(LK_UNKNOWN, 3)), 0);
  lk_output(g, "logits", lk_linear(g, lk_tanh(g, x), head, LK_NO_VALUE));
  return g;
}

/* Holds the table under its other name, as PyTorch's save_model() would. */
static const char *tied_weights_file(const lk_tensor *table) {
  static const char header[] =
      "{\"__metadata__\":{\"table\":\"head\"},"
      "\"head\":{\"dtype\":\"F32\",\"shape\":[5,4],\"data_offsets\":[0,80]}}";
  uint64_t length = strlen(header);
  lk_writer writer;
  lk_writer_open(&writer, test_path("tied.safetensors"));
  lk_writer_write(&writer, &length, sizeof length);
  lk_writer_write(&writer, header, length);
  lk_writer_write(&writer, table->data, lk_type_bytes(&table->type));
  expect_ok(lk_writer_close(&writer, LK_OK));
  return test_path("tied.safetensors");
}

static void a_weights_file_may_hold_a_tied_weight_under_its_other_name(void **state) {
  samples set = samples_of("i64[4,3]~0:4", "i64[4,3]~1:3");
  lk_tensor table = parse_tensor("f32[5,4]~5:6");
  const char *options = test_text("--quantize int8 --weights %s", tied_weights_file(&table));
  collect_notices();
  lk_tensor got = read_weight(start_training(language_model(true), set, options, NULL), "table");
  expect_same_tensor("table", &got, &table, 0);
  assert_string_equal(notices(), "");

  lk_set(&table, 7, NAN);
  tied_weights_file(&table);
  lk_job job = {language_model(true), data_of(set), .settings = settings_of(options)};
  lk_trainer *trainer = NULL;
  expect_refused(lk_trainer_create(test_world(), &job, &trainer), LK_INVALID,
                 "holds nan in 'head'");
}

static void a_tied_weight_gets_both_gradients_and_one_state(void **state) {
  samples set = samples_of("i64[4,3]~0:4", "i64[4,3]~1:3");
  lk_trainer *apart = trained(language_model(false), set, PLAIN_SGD);
  lk_tensor want = read_weight(apart, "table");
  lk_tensor head = read_weight(apart, "head");
  lk_tensor first = parse_tensor("f32[5,4]");
  for (size_t i = 0; i < lk_size(&want); i++)
    lk_set(&want, i, lk_get(&want, i) + lk_get(&head, i) - lk_get(&first, i));

  lk_graph *tied = NULL;
  expect_ok(lk_graph_save(language_model(true), LK_FOR_TRAINING, test_path("tied.onnx")));
  expect_ok(lk_graph_load(test_path("tied.onnx"), &tied));
  lk_trainer *trainer =
      start_training(tied, set, "--replicas 2 --momentum 0.9" PLAIN_SGD, test_path("run"));
  lk_graph_destroy(tied);
  finish_training(trainer);
  lk_tensor got = read_weight(trainer, "table");
  expect_same_tensor("table", &got, &want, tolerance_of(LK_F32));

  lk_checkpoint checkpoint;
  expect_ok(lk_checkpoint_open(test_path("run"), 1, &checkpoint));
  json_t *tensors = checkpoint.files[LK_OPTIMIZER_FILE].header;
  json_object_del(tensors, "__metadata__");
  expect(json_object_size(tensors) == 1 && json_object_get(tensors, "table.momentum_buffer"),
         "the tied weight has no single state");
  lk_checkpoint_close(&checkpoint);
}

static void evaluation_counts_each_sample_once(void **state) {
  samples set = samples_of("f32[10,1]~1:1", "i64[10]=0,0,1,1,1,1,1,1,1,1");
  for (int batch = 3; batch < 20; batch *= 2) {
    lk_evaluation score;
    lk_settings *settings = settings_of(test_text("--replicas 4 --batch %d", batch));
    lk_data *data = data_of(set);
    expect_ok(lk_evaluate(test_world(), linear_model("f32[2,1]=1,0"), data, settings, &score));
    expect(score.samples == 10 && score.has_accuracy, "not all samples were scored");
    expect_near(score.accuracy, 0.2, 1e-12);
    expect_near(score.loss, log(1 + M_E) - 0.2, 1e-6);
  }
}

static void dropout_drops_its_share_anew_each_step(void **state) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 5000));
  x = lk_dropout(g, lk_mul(g, x, parameter_of(g, "w", "f32[]=1")), 0.75);
  lk_output(g, "y", x);
  samples set = samples_of("f32[8,5000]~1:1", "f32[8,5000]~0:0");
  const char *options = "--loss mse --lr 0 --steps 2";
  history steps = finish_training(start_training(g, set, options, NULL));
  /* A quarter of the elements is 4. The bound is five standard deviations. */
  expect_near(steps.losses[0], 4, 0.18);
  expect(steps.losses[0] != steps.losses[1], "two steps drew the same mask");
  history other = finish_training(start_training(g, set, test_text("%s --seed 1", options), NULL));
  expect(steps.losses[0] != other.losses[0], "two seeds drew the same mask");
  for (size_t i = 0; i < LK_COUNT(splits); i++)
    expect_same_losses(
        finish_training(start_training(g, set, test_text("%s %s", options, splits[i]), NULL)),
        steps, 0);
}

/* No check before step 1 can see what the model itself computes. */
static void a_bad_computed_index_is_an_error(void **state) {
  static const char *const rows[][2] = {{"i64[2]=1,2", "index 6 is outside an axis of 5"},
                                        {"i64[2]=0,0", "an integer is divided by zero"}};
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_I64, LK_SHAPE(LK_UNKNOWN));
  lk_value indices = lk_div(g, lk_scalar(g, LK_I64, 6), x);
  lk_output(g, "logits", lk_gather(g, parameter_of(g, "table", "f32[5,2]"), indices, 0));
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    lk_trainer *trainer =
        start_training(g, samples_of(rows[i][0], "i64[2]=0,1"), "--replicas 2", NULL);
    expect(lk_trainer_step(trainer) != LK_OK, "the step went through");
    expect_contains(lk_error_message(), rows[i][1]);
  }
}

static void bf16_learns_as_fp32_does(void **state) {
  if (!runs_in(LK_BF16)) skip();
  const char *options = "--batch 16 --steps 40 --lr 0.01 --replicas 2";
  samples set = labelled_images(64);
  history full = finish_training(start_training(se_resnext(lk_gelu), set, options, NULL));
  history low = finish_training(
      start_training(se_resnext(lk_gelu), set, test_text("%s --precision bf16", options), NULL));
  expect(low.losses[39] < low.losses[0] / 4, "the loss went from %g to %g", low.losses[0],
         low.losses[39]);
  expect(low.losses[0] != full.losses[0], "bf16 was not used");
  low.count = full.count = 5;
  expect_same_losses(low, full, tolerance_of(LK_BF16));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(optimizers_match_pytorch),
      TEST(schedules_follow_their_formulas),
      TEST(losses_are_means_over_all_targets),
      TEST(unequal_token_counts_are_weighted),
      TEST(ignored_labels_add_zero),
      TEST(clipping_comes_after_the_reduction),
      TEST(a_models_own_mean_may_be_over_pairs_of_samples),
      TEST(a_dead_branch_is_reported_and_left_alone),
      TEST(an_infinite_mask_must_be_frozen),
      TEST(running_statistics_that_are_not_finite_are_not_saved),
      TEST(frozen_parameters_stay),
      TEST(frozen_parameters_cost_no_gradient_work),
      TEST(a_weights_file_may_hold_a_tied_weight_under_its_other_name),
      TEST(a_tied_weight_gets_both_gradients_and_one_state),
      TEST(evaluation_counts_each_sample_once),
      TEST(dropout_drops_its_share_anew_each_step),
      TEST(a_bad_computed_index_is_an_error),
      TEST(bf16_learns_as_fp32_does),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
