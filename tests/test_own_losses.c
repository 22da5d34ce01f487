/* Losses that come within an ONNX file give the same on any number of replicas. */
#include "tests/support/models.h"
#include "tests/test_onnx.h"

/* An epoch is 7, 7 and 2 samples. */
#define RECIPE "--loss model --optimizer sgd --lr 0.05 --batch 7 --steps 6 --no-shuffle "

/* Each sample has three scores `s` and a loss `each`. `n` is their count, and `places` is 0 to n.
 */
#define START                                                                                      \
  "input x f32[?,4]; input label i64[?]; stored b f32[3]{0.5,-1,2}; "                              \
  "stored w f32[4,3]{0.1,-0.2,0.3,0.5,0.1,-0.4,-0.3,0.2,0.2,0.4,-0.1,0.6}; s = Gemm x w b; "       \
  "each = SoftmaxCrossEntropyLoss s label reduction='none'; dims = Shape x; "                      \
  "n = Gather dims i64[]{0}; places = Range i64[]{0} n i64[]{1}; "

static void load_ending_in(const char *ending) {
  describe(test_text(START "%s; output y f32[]", ending));
  expect_ok(load());
}

static samples some_samples(bool ignores) {
  samples set = samples_of("f32[16,4]", "i64[16]~0:2");
  /* The second replica then has no target in the first step. */
  for (size_t i = 2; ignores && i < 6; i++)
    lk_set(&set.labels, i, LK_IGNORED_LABEL);
  return set;
}

/* Returns whether it had to gather. */
static bool expect_same_on_three(samples set) {
  lk_trainer *alone = start_training(graph, set, RECIPE, NULL);
  collect_notices();
  lk_trainer *together = start_training(graph, set, RECIPE "--replicas 3", NULL);
  history want = finish_training(alone);
  expect_same_losses(finish_training(together), want, 1e-4);
  expect_same_weights(together, alone, tolerance_of(LK_F32));
  return strstr(notices(), "whole batch");
}

static void cross_entropy_becomes_global_sums(void **state) {
  static const char *const endings[] = {
      "y = SoftmaxCrossEntropyLoss s label ignore_index=-100",
      "y = SoftmaxCrossEntropyLoss s label f32[3]{0.2,1,3} ignore_index=-100",
      "y = SoftmaxCrossEntropyLoss s label ignore_index=-100 reduction='sum'",
      "logs = LogSoftmax s; y = NegativeLogLikelihoodLoss logs label ignore_index=-100",
  };
  for (size_t i = 0; i < LK_COUNT(endings); i++) {
    load_ending_in(endings[i]);
    expect(!expect_same_on_three(some_samples(true)), "'%s' gathered", endings[i]);
  }
}

#define WEIGHTED "k = Cast by to=1; terms = Mul each k; y = ReduceMean terms keepdims=0"

static void the_size_of_the_batch_is_the_global_one(void **state) {
  static const char *const endings[] = {
      "total = ReduceSum each keepdims=0; k = Cast n to=1; y = Div total k",
      "quarter = Div n i64[]{4}; by = Add quarter i64[]{1}; " WEIGHTED,
      "by = Less places i64[]{4}; " WEIGHTED,
      "by = Mod places i64[]{2}; " WEIGHTED,
      "turn = Mod places i64[]{3}; by = Gather b turn; " WEIGHTED,
      "first = Slice each i64[1]{0} i64[1]{4}; y = ReduceMean first keepdims=0",
      "wide = Shape s; copies = Expand b wide; y = ReduceSumSquare copies keepdims=0",
  };
  for (size_t i = 0; i < LK_COUNT(endings); i++) {
    load_ending_in(endings[i]);
    expect_same_on_three(some_samples(false));
    lk_job job = {.graph = graph,
                  .data = data_of(some_samples(false)),
                  .settings = settings_of(RECIPE "--accumulate 2")};
    lk_trainer *trainer = NULL;
    expect_refused(lk_trainer_create(test_world(), &job, &trainer), LK_UNSUPPORTED,
                   "depend on how the batch is split");
  }
}

static void other_uses_of_a_shape_stay_local(void **state) {
  static const char *const endings[] = {
      "by = Gather dims i64[]{1}; " WEIGHTED,
      "long = Shape each; by = Expand f32[1]{2} long; " WEIGHTED,
      "flat = Reshape s i64[1]{-1}; starts = Mul places i64[]{3}; own = Add starts label; "
      "by = Gather flat own; " WEIGHTED,
  };
  for (size_t i = 0; i < LK_COUNT(endings); i++) {
    load_ending_in(endings[i]);
    expect(!expect_same_on_three(some_samples(false)), "'%s' gathered", endings[i]);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test_teardown(cross_entropy_becomes_global_sums, forget_model),
      cmocka_unit_test_teardown(the_size_of_the_batch_is_the_global_one, forget_model),
      cmocka_unit_test_teardown(other_uses_of_a_shape_stay_local, forget_model),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
