/* Tables whose gradients go by rows train as dense ones do, on any layout. */
#include "tests/support/command.h"
#include "tests/support/models.h"

#include "ops/ops.h"

/* The last batch of each epoch has two samples, so it leaves some of three replicas empty. */
#define RECIPE "--batch 10 --steps 7 "
#define MOMENTUM RECIPE "--optimizer sgd --momentum 0.9 --lr 0.1 --weight-decay 0.01 "

static int tables_by_rows(const lk_graph *model, samples set, const char *options) {
  return launches_of(start_training(model, set, options, NULL), &lk_op_add_rows);
}

static void only_large_tables_with_few_lookups_go_by_rows(void **state) {
  samples set = clicks(700);
  expect(tables_by_rows(recommender(LOOKED_UP), set, RECIPE) == 2, "not both large tables do");
  expect(tables_by_rows(recommender(COMPUTED), set, RECIPE) == 0, "a computed table does");
  expect(tables_by_rows(recommender(TIED), set, RECIPE) == 1, "the tied table does");
  /* The first table has 8 lookups per sample, and the second 4. */
  static const char *const large_batches[] = {"--batch 400", "--batch 400 --accumulate 4",
                                              "--batch 400 --replicas 2"};
  for (size_t i = 0; i < LK_COUNT(large_batches); i++)
    expect(tables_by_rows(recommender(LOOKED_UP), set, large_batches[i]) == 1,
           "with %s, the global batch does not decide", large_batches[i]);
}

static void expect_dense_results(const char *recipe, const char *layout, double tolerance) {
  samples set = clicks(22);
  /* The simulated GPU is slow, so it stops just after the first short batch. */
  if (tests_on_gpu()) recipe = test_text("%s --steps 4", recipe);
  lk_trainer *want = start_training(recommender(COMPUTED), set, recipe, NULL);
  lk_trainer *got =
      start_training(recommender(LOOKED_UP), set, test_text("%s %s", recipe, layout), NULL);
  expect(launches_of(got, &lk_op_add_rows) == 2, "with %s, the tables are dense", layout);
  history losses = finish_training(want);
  expect_same_losses(finish_training(got), losses, tolerance);
  expect_same_weights(got, want, tolerance);
}

static void every_recipe_and_layout_gives_the_dense_results(void **state) {
  static const char *const recipes[] = {
      MOMENTUM, MOMENTUM "--clip-norm 0.2 --accumulate 3",
      RECIPE "--optimizer adamw --lr 0.01 --eps 1e-4 --weight-decay 0.1 --clip-norm 0.2"};
  static const char *const layouts[] = {"--threads 2", "--replicas 3",
                                        "--replicas 3 --strategy all-reduce"};
  /* The simulated GPU is slow, so there each recipe gets one layout. */
  for (size_t i = 0; i < LK_COUNT(recipes); i++)
    for (size_t k = 0; k < LK_COUNT(layouts); k++)
      if (!tests_on_gpu() || i == k) expect_dense_results(recipes[i], layouts[k], 1e-5);
}

static void low_precisions_give_the_dense_results(void **state) {
  static const lk_dtype lows[] = {LK_BF16, LK_F16};
  for (size_t i = 0; i < LK_COUNT(lows); i++)
    if (runs_in(lows[i]))
      expect_dense_results(lows[i] == LK_BF16 ? MOMENTUM "--precision bf16"
                                              : MOMENTUM "--precision fp16",
                           "--replicas 2", tolerance_of(lows[i]));
}

static lk_graph *bag_of_tokens(table_use use) {
  lk_graph *g = new_graph();
  lk_ragged x = lk_ragged_input(g, "x", LK_I64, LK_SHAPE(LK_UNKNOWN));
  x.rows = lk_gather(g, large_table(g, "tokens", use), x.rows, 0);
  lk_output(g, "logits", dense(g, "head", lk_sequence_pool(g, x, LK_POOL_MEAN), 10));
  return g;
}

static void ragged_lookups_give_the_dense_results(void **state) {
  samples set = ragged_tokens(22, 30, false);
  lk_trainer *got = trained(bag_of_tokens(LOOKED_UP), set, MOMENTUM "--replicas 3");
  expect(launches_of(got, &lk_op_join_replicas) == 2, "the rows are not exchanged");
  expect_same_weights(got, trained(bag_of_tokens(COMPUTED), set, MOMENTUM), 1e-5);
}

/* Without shared memory each process is a group, as if on a host of its own. */
static void groups_agree_and_resume_exactly(void **state) {
  if (tests_on_gpu()) skip();
  static const char options[] = MOMENTUM "--clip-norm 0.2 --accumulate 2";
  const char *train = test_text("train @model.onnx --data @data %s --replicas 2", options);
  history want = finish_training(start_training(recommender(COMPUTED), clicks(22), options, NULL));
  save_job(recommender(LOOKED_UP), clicks(22));
  set_variable("LOCKSTEP_SHARED_MEMORY", "0");
  lockstep_output(3, test_text("%s --out @whole", train));
  expect_same_losses(history_of("whole"), want, 1e-5);
  lockstep_output(3, test_text("%s --out @same --stop-after 4", train));
  lockstep_output(3, "resume @same");
  expect_same_checkpoint("same", "whole", 7);
  lockstep_output(3, test_text("%s --out @other --stop-after 4", train));
  lockstep_output(WITHOUT_MPIRUN, "resume @other");
  expect_same_losses(history_of("other"), want, 1e-5);
}

/* Each updates the whole table, and a save fails unless they have the same bits. */
static void hosts_with_different_instruction_sets_agree(void **state) {
  if (tests_on_gpu()) skip();
  static const char *const recipes[] = {MOMENTUM, RECIPE "--optimizer adamw"};
  save_job(recommender(LOOKED_UP), clicks(22));
  set_variable("LOCKSTEP_SHARED_MEMORY", "0");
  for (size_t i = 0; i < LK_COUNT(recipes); i++) {
    const char *train = test_text("train @model.onnx --data @data %s --out @run%zu", recipes[i], i);
    lockstep_output(1, test_text("%s : -np 1 env LSAN_OPTIONS=detect_leaks=0 "
                                 "ONEDNN_MAX_CPU_ISA=SSE41 lockstep %s",
                                 train, train));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(only_large_tables_with_few_lookups_go_by_rows),
      TEST(every_recipe_and_layout_gives_the_dense_results),
      TEST(low_precisions_give_the_dense_results),
      TEST(ragged_lookups_give_the_dense_results),
      TEST(groups_agree_and_resume_exactly),
      TEST(hosts_with_different_instruction_sets_agree),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
