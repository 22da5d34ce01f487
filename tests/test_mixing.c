/* Models that mix the samples of a batch give the same on any number of replicas. */
#include "tests/support/models.h"

#include "ops/ops.h"

#define RECIPE " --optimizer sgd --lr 0.1 --batch 7 --steps 6 "

static lk_value features(lk_graph *g) {
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 4));
  return lk_dropout(g, lk_tanh(g, dense(g, "first", x, 3)), 0.2);
}

static lk_value mean_of(lk_graph *g, lk_value x) {
  return lk_reduce_mean(g, x, 0, NULL, false);
}

static lk_value sum_of(lk_graph *g, lk_value x) {
  return lk_reduce_sum(g, x, 0, NULL, false);
}

static lk_value two_means(lk_graph *g, lk_value x) {
  lk_value squares = mean_of(g, lk_mul(g, x, x));
  return lk_add(g, lk_scale(g, mean_of(g, x), 0.5), squares);
}

static lk_value masked_mean(lk_graph *g, lk_value x) {
  lk_value kept = lk_less(g, x, lk_number(g, x, 0.3));
  lk_value count = lk_add(g, sum_of(g, lk_cast(g, kept, LK_I64)), lk_scalar(g, LK_I64, 1));
  lk_value total = sum_of(g, lk_where(g, kept, x, lk_number(g, x, 0)));
  return lk_div(g, total, lk_cast(g, count, LK_F32));
}

static lk_value variance(lk_graph *g, lk_value x) {
  x = lk_sub(g, x, lk_reduce_mean(g, x, 1, (int[]){0}, true));
  x = lk_dropout(g, dense(g, "second", x, 2), 0.3);
  return mean_of(g, lk_mul(g, x, x));
}

static lk_value by_own_all_reduce(lk_graph *g, lk_value x) {
  return lk_sin(g, lk_all_reduce(g, sum_of(g, x), LK_SUM));
}

static lk_value pairs(lk_graph *g, lk_value x) {
  lk_value scores = lk_linear(g, x, dense(g, "second", x, 3), LK_NO_VALUE);
  return mean_of(g, lk_mul(g, lk_softmax(g, scores, 0), scores));
}

/* The samples are on an inner axis, in two runs, and come with integers. */
static lk_value pairs_on_an_inner_axis(lk_graph *g, lk_value x) {
  lk_value best = LK_NO_VALUE;
  x = lk_top_k(g, x, 2, &best);
  x = lk_reshape(g, lk_transpose(g, x, 2, (int[]){1, 0}), LK_SHAPE(1, LK_UNKNOWN));
  lk_value scores = lk_matmul(g, lk_reshape(g, x, LK_SHAPE(LK_UNKNOWN, 2)),
                              lk_cast(g, lk_transpose(g, best, 2, (int[]){1, 0}), LK_F32));
  return mean_of(g, lk_sin(g, scores));
}

static lk_value largest(lk_graph *g, lk_value x) {
  return mean_of(g, lk_mul(g, x, lk_reduce_max(g, x, 0, NULL, false)));
}

typedef lk_value head(lk_graph *g, lk_value x);

static lk_graph *model_with(head *top) {
  lk_graph *g = new_graph();
  lk_value x = features(g);
  lk_graph_scope(g, "top");
  lk_output(g, "y", top(g, x));
  return g;
}

/* An epoch is 7, 7 and 2 samples, so replicas get one sample, and none. */
static samples some_samples(void) {
  return samples_of("f32[16,4]", "i64[16]~0:2");
}

static void expect_same_on(const lk_graph *g, const char *loss, const char *split) {
  lk_trainer *alone = start_training(g, some_samples(), test_text("%s" RECIPE, loss), NULL);
  lk_trainer *together =
      start_training(g, some_samples(), test_text("%s" RECIPE "%s", loss, split), NULL);
  history want = finish_training(alone);
  expect_same_losses(finish_training(together), want, 1e-4);
  expect_same_weights(together, alone, tolerance_of(LK_F32));
}

static void expect_refused_on(const lk_graph *g, const char *options, const char *part) {
  lk_job job = {.graph = g, .data = data_of(some_samples()), .settings = settings_of(options)};
  lk_trainer *trainer = NULL;
  expect_refused(lk_trainer_create(test_world(), &job, &trainer), LK_UNSUPPORTED, part);
}

static void sums_become_global_without_gathering(void **state) {
  static head *const heads[] = {two_means, masked_mean, variance, sum_of, by_own_all_reduce};
  collect_notices();
  for (size_t i = 0; i < LK_COUNT(heads); i++)
    for (int replicas = 2; replicas <= 4; replicas += 2)
      expect_same_on(model_with(heads[i]), "--loss model", test_text("--replicas %d", replicas));
  expect(!strstr(notices(), "mixes"), "%s", notices());
}

static void other_mixing_runs_on_the_gathered_batch(void **state) {
  static head *const heads[] = {pairs, pairs_on_an_inner_axis, largest};
  for (size_t i = 0; i < LK_COUNT(heads); i++) {
    collect_notices();
    for (int replicas = 2; replicas <= 4; replicas += 2)
      expect_same_on(model_with(heads[i]), "--loss model", test_text("--replicas %d", replicas));
    expect_contains(notices(), "node 'top' mixes the samples");
  }
}

static lk_value across_the_batch(lk_graph *g, lk_value x) {
  return dense(g, "second", lk_softmax(g, x, 0), 3);
}

static void a_mixed_output_meets_its_own_labels(void **state) {
  lk_graph *g = model_with(across_the_batch);
  expect_same_on(g, "", "--replicas 3");
  lk_evaluation scores[2];
  for (int i = 0; i < 2; i++)
    expect_ok(lk_evaluate(test_world(), g, data_of(some_samples()),
                          settings_of(test_text("--batch 7 --replicas %d", 1 + 2 * i)),
                          &scores[i]));
  expect_near(scores[1].loss, scores[0].loss, 1e-6);
}

static void only_plain_means_can_be_accumulated(void **state) {
  expect_same_on(model_with(two_means), "--loss model", "--replicas 2 --accumulate 2");
  expect_refused_on(model_with(masked_mean), "--loss model --accumulate 2", "node 'top' (sum)");
  expect_refused_on(model_with(pairs), "--loss model --accumulate 2", "--per-replica");
  trained(model_with(pairs), some_samples(), "--loss model --accumulate 2 --per-replica" RECIPE);
}

static lk_value norm_after_mixing(lk_graph *g, lk_value x) {
  return add_batch_norm(g, "norm", lk_softmax(g, x, 0));
}

static void what_cannot_run_on_the_gathered_batch_is_named(void **state) {
  expect_refused_on(model_with(norm_after_mixing), "--replicas 2", "(batch_norm): it takes part");
  trained(model_with(norm_after_mixing), some_samples(), RECIPE);
}

static void all_reduce_combines_the_replicas_with_samples(void **state) {
  static const double losses[] = {
      [LK_SUM] = 407, [LK_PRODUCT] = 310, [LK_MAXIMUM] = 305, [LK_MINIMUM] = 102};
  for (lk_reduction reduction = LK_SUM; reduction <= LK_MINIMUM; reduction++) {
    lk_graph *g = new_graph();
    lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 2));
    x = lk_all_reduce(g, lk_reduce_sum(g, x, 1, (int[]){0}, false), reduction);
    lk_output(g, "y", lk_matmul(g, x, parameter_of(g, "w", "f32[2]=100,1")));
    lk_trainer *trainer =
        trained(g, samples_of("f32[2,2]=1,5,3,2", NULL), "--loss model --replicas 3 --steps 1");
    expect_near(lk_trainer_progress(trainer)->loss, losses[reduction], 0);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(sums_become_global_without_gathering),
      TEST(other_mixing_runs_on_the_gathered_batch),
      TEST(a_mixed_output_meets_its_own_labels),
      TEST(only_plain_means_can_be_accumulated),
      TEST(what_cannot_run_on_the_gathered_batch_is_named),
      TEST(all_reduce_combines_the_replicas_with_samples),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
