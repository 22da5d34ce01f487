/* The real cuDNN has an engine for every graph of the six benchmark workloads, which are built here
 * as in bench/workloads.py, at batches that fill an H100. Nothing is executed. */
#include "tests/support/models.h"

#include "trainer/engine.h"

static lk_value conv_relu(lk_graph *g, const char *name, const char *part, lk_value x,
                          convolution layer) {
  return lk_relu(g, conv_norm(g, test_text("%s.%s", name, part), x, layer));
}

static lk_value residual(lk_graph *g, const char *name, lk_value x, lk_value body, int64_t stride) {
  if (stride > 1 || lk_dim(g, x, 1) != lk_dim(g, body, 1))
    x = conv_norm(g, test_text("%s.skip", name), x,
                  (convolution){lk_dim(g, body, 1), 1, stride, 1});
  return lk_relu(g, lk_add(g, body, x));
}

static lk_graph *mlp(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 784));
  x = lk_relu(g, dense(g, "second", lk_relu(g, dense(g, "first", x, 1024)), 1024));
  lk_output(g, "logits", dense(g, "head", x, 10));
  return g;
}

static lk_graph *resnet20(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 3, 32, 32));
  x = conv_relu(g, "stem", "conv", x, (convolution){16, 3, 1, 1});
  for (int block = 0; block < 9; block++) {
    const char *name = test_text("block%d", block);
    int64_t channels = 16 << block / 3;
    int64_t stride = block == 3 || block == 6 ? 2 : 1;
    lk_value body = conv_relu(g, name, "first", x, (convolution){channels, 3, stride, 1});
    x = residual(g, name, x, conv_norm(g, name, body, (convolution){channels, 3, 1, 1}), stride);
  }
  lk_output(g, "logits", dense(g, "head", mean_pixel(g, x), 10));
  return g;
}

static lk_graph *fifty_layers(int64_t side, bool is_se_resnext) {
  static const int depths[] = {3, 4, 6, 3};
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 3, side, side));
  x = conv_relu(g, "stem", "conv", x, (convolution){64, 7, 2, 1});
  x = lk_max_pool(
      g, x,
      (lk_window){.size = {3, 3}, .stride = {2, 2}, .pad_before = {1, 1}, .pad_after = {1, 1}});
  for (int stage = 0; stage < 4; stage++) {
    for (int block = 0; block < depths[stage]; block++) {
      const char *name = test_text("block%d.%d", stage, block);
      int64_t middle = (is_se_resnext ? 128 : 64) << stage;
      int64_t stride = stage && !block ? 2 : 1;
      lk_value body = conv_relu(g, name, "narrow", x, (convolution){middle, 1, 1, 1});
      body = conv_relu(g, name, "middle", body,
                       (convolution){middle, 3, stride, is_se_resnext ? 32 : 1});
      body = conv_norm(g, name, body, (convolution){256 << stage, 1, 1, 1});
      if (is_se_resnext) body = squeeze_and_excite(g, name, body, 16 << stage, lk_relu);
      x = residual(g, name, x, body, stride);
    }
  }
  lk_output(g, "logits", dense(g, "head", mean_pixel(g, x), 1000));
  return g;
}

/* A convolution that cuDNN refuses is an error, and an attention is expanded. */
static void check_plan(const lk_graph *model, const char *options, const char *expanded) {
  lk_settings *settings = settings_of(options);
  lk_engine engine;
  lk_task task = {0};
  expect_ok(lk_settings_resolve(settings));
  expect_ok(lk_engine_open(&engine, test_world(), model, settings));
  expect_ok(lk_engine_add_task(&engine, &task, LK_TRAINING, NULL, 1));
  const lk_plan *plan = engine.replicas[0].plans[0].plan;
  assert_string_equal(plan->expanded.text, expanded);
  print_message("%s: %d handles, %zu MiB of workspace\n", options, plan->handle_count,
                plan->workspace_bytes >> 20);
  lk_engine_close(&engine);
}

static void check_workload(const lk_graph *model, int batch, const char *expanded_in_fp32) {
  check_plan(model, test_text("--batch %d --precision bf16", batch), "");
  check_plan(model, test_text("--batch %d --precision fp16 --nondeterministic", batch), "");
  check_plan(model, test_text("--batch %d --precision fp32", batch), expanded_in_fp32);
}

static void mlp_plans(void **state) {
  check_workload(mlp(), 8192, "");
}

static void resnet20_plans(void **state) {
  check_workload(resnet20(), 1024, "");
}

static void resnet50_plans(void **state) {
  check_workload(fifty_layers(224, false), 256, "");
}

static void se_resnext50_plans(void **state) {
  check_workload(fifty_layers(112, true), 256, "");
}

static void gpt_mini_plans(void **state) {
  check_workload(decoder((decoder_size){256, 256, 384, 6, 6}), 128, "attention, attention_grad");
}

static void gpt2_plans(void **state) {
  lk_graph *model = decoder((decoder_size){50257, 256, 768, 12, 12});
  check_workload(model, 64, "attention, attention_grad");
  check_plan(decoder((decoder_size){1024, 1024, 768, 12, 1}), "--batch 32 --precision bf16", "");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(mlp_plans),          TEST(resnet20_plans), TEST(resnet50_plans),
      TEST(se_resnext50_plans), TEST(gpt_mini_plans), TEST(gpt2_plans),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
