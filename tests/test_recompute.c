/* Recomputation under a memory limit: less memory, and the same bits. */
#include "tests/support/models.h"
#include "tests/support/random_graph.h"

#include "trainer/trainer.h"

static size_t workspace_of(const lk_trainer *trainer) {
  return trainer->engine.replicas->workspace_bytes;
}

/* Leaves `share` of the workspace that `unlimited` has. */
static const char *limit_for(lk_trainer *unlimited, double share) {
  int members = lk_team_target(unlimited->engine.team, 0)->comm->members;
  double state = (double)lk_state_bytes(unlimited->engine.layouts, members) / members;
  return test_text("--memory-limit %.9f",
                   (state + share * (double)workspace_of(unlimited)) / (1 << 20));
}

/* Returns how many kernels the first plan repeats. */
static int check_limit(const lk_graph *model, samples set, const char *own_options, double share) {
  const char *options = test_text("--steps 3 --threads 1 %s", own_options);
  lk_trainer *want = start_training(model, set, options, NULL);
  lk_trainer *got =
      start_training(model, set, test_text("%s %s", options, limit_for(want, share)), NULL);
  expect((double)workspace_of(got) <= share * (double)workspace_of(want) + 1,
         "it takes %zu bytes of %zu", workspace_of(got), workspace_of(want));
  history losses = finish_training(want);
  expect_same_losses(finish_training(got), losses, 0);
  expect_same_weights(got, want, 0);
  return got->engine.replicas->plans->plan->recomputed;
}

static lk_graph *deep_net(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 3, 8, 8));
  x = conv_norm(g, "stem", x, (convolution){8, 1, 1, 1});
  for (int layer = 0; layer < 8; layer++) {
    lk_value body = conv_norm(g, test_text("layer%d", layer), x, (convolution){8, 1, 1, 1});
    x = lk_add(g, x, lk_dropout(g, lk_relu(g, body), 0.1));
  }
  lk_output(g, "logits", mean_pixel(g, x));
  return g;
}

static void batch_norm_and_dropout_give_the_same_bits(void **state) {
  samples set = samples_of("f32[70,3,8,8]", "i64[70]~0:7");
  check_limit(deep_net(), set, "--batch 64", 0.7);
  check_limit(deep_net(), set, "--batch 64 --replicas 2 --accumulate 2 --clip-norm 1", 0.7);
  check_limit(deep_net(), set, "--batch 64 --quantize int8", 0.7);
}

static lk_graph *deep_decoder(void) {
  return decoder(
      (decoder_size){.vocabulary = 21, .context = 16, .width = 16, .heads = 2, .depth = 6});
}

static void a_tighter_limit_repeats_more(void **state) {
  samples set = samples_of("i64[16,16]~0:20", "i64[16,16]~0:20");
  const char *options = runs_in(LK_BF16) ? "--batch 16 --precision bf16" : "--batch 16";
  assert_int_equal(check_limit(deep_decoder(), set, options, 1.01), 0);
  int few = check_limit(deep_decoder(), set, options, 0.9);
  int many = check_limit(deep_decoder(), set, options, 0.5);
  expect(few > 0 && many > 2 * few, "they repeat %d and %d kernels", few, many);
}

static void a_limit_out_of_reach_is_refused(void **state) {
  lk_job job = {deep_decoder(), data_of(samples_of("i64[16,16]~0:20", "i64[16,16]~0:20")), NULL,
                settings_of("--memory-limit 0.01")};
  lk_trainer *trainer = NULL;
  expect_refused(lk_trainer_create(test_world(), &job, &trainer), LK_INVALID,
                 "--memory-limit 0.01 is too low: a replica needs");
}

static value_list run_random_graph(uint64_t seed, backend_choice *choice) {
  random_graph graph = random_graph_for(seed, false);
  lk_graph *step = specialized(graph.model, &graph.inputs);
  expect_ok(lk_raise(&step));
  add_gradients(step, &graph.inputs);
  return run_compiled(step, &graph.inputs, choice);
}

static void random_graphs_give_the_same_bits(void **state) {
  const uint64_t seeds = 300;
  if (tests_on_gpu()) skip(); /* There, each would compile kernels of its own. */
  uint64_t changed = 0;
  for (uint64_t seed = 0; seed < seeds; seed++) {
    backend_choice plain = {LK_F32, 1, true};
    backend_choice tight = {LK_F32, 1, true, .workspace_limit = 1};
    value_list want = run_random_graph(seed, &plain);
    value_list got = run_random_graph(seed, &tight);
    expect_same_values(&got, &want, 0);
    changed += strcmp(plain.ops.text, tight.ops.text) != 0;
    clean_up(state);
  }
  expect(changed > seeds / 5, "only %d graphs repeat anything", (int)changed);
}

static value_list run_normed_layers(backend_choice *choice) {
  lk_graph *g = new_graph();
  value_list inputs = {0};
  lk_type types[] = {{LK_F32, LK_SHAPE(64, 8)}, {LK_F32, LK_SHAPE(8, 8)}, {LK_F32, LK_SHAPE(8)}};
  lk_value leaves[LK_COUNT(types)];
  for (size_t i = 0; i < LK_COUNT(types); i++) {
    add_value(&inputs, NULL, random_tensor(types[i], -1, 1, i));
    leaves[i] = lk_input(g, inputs.items[i].name, LK_F32, types[i].shape);
  }
  lk_value x = leaves[0];
  for (int layer = 0; layer < 6; layer++) {
    x = lk_batch_norm(g, x, leaves[2], leaves[2], leaves[2], leaves[2], 0.1, 1e-5);
    lk_value weight = lk_mul(g, leaves[1], lk_scalar(g, LK_F32, 2 + layer));
    x = lk_tanh(g, lk_matmul(g, lk_relu(g, x), weight));
  }
  lk_output(g, "y", x);
  lk_graph *step = specialized(g, &inputs);
  expect_ok(lk_raise(&step));
  add_gradients(step, &inputs);
  return run_compiled(step, &inputs, choice);
}

static int runs_of(const backend_choice *choice, const char *op) {
  int count = 0;
  for (const char *at = choice->ops.text; (at = strstr(at, op)); at++)
    count++;
  return count;
}

static void a_large_workspace_repeats_norms_alone(void **state) {
  backend_choice plain = {LK_F32, 1, true};
  backend_choice large = {LK_F32, 1, true, .large_workspace = 1};
  value_list want = run_normed_layers(&plain);
  value_list got = run_normed_layers(&large);
  expect_same_values(&got, &want, 0);
  expect(runs_of(&large, "normalize ") >= runs_of(&plain, "normalize ") + 3, "it ran: %s",
         large.ops.text);
  assert_int_equal(runs_of(&large, "tanh "), runs_of(&plain, "tanh "));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(batch_norm_and_dropout_give_the_same_bits), TEST(a_tighter_limit_repeats_more),
      TEST(a_limit_out_of_reach_is_refused),           TEST(random_graphs_give_the_same_bits),
      TEST(a_large_workspace_repeats_norms_alone),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
