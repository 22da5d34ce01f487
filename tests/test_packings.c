/* Weights that the optimizer packs give the same bits as those that each product packs. */
#include "tests/support/command.h"
#include "tests/support/models.h"

#include "ops/ops.h"
#include "tests/support/evaluate.h"

/* The last batch of each epoch has two samples, so it leaves one of three replicas empty. */
#define RECIPE "--batch 10 --steps 5 --lr 0.001 --threads 1 "
/* Under a limit nothing is packed. */
#define UNPACKED " --memory-limit 10000"

/* It has depths that fill no whole vector, a short last band, weights of both orientations, a
 * batch norm, a recurrence, and a matrix that two products see in different shapes. */
static lk_graph *wide_layers(void) {
  lk_graph *g = new_graph();
  lk_init small = {.deviation = 0.05};
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 213));
  x = lk_matmul(g, x, lk_parameter(g, "first", LK_SHAPE(213, 320), small));
  x = lk_tanh(g, add_batch_norm(g, "norm", x));
  lk_value shared = lk_parameter(g, "recurrent", LK_SHAPE(320, 320), small);
  for (int step = 0; step < 4; step++)
    x = lk_tanh(g, lk_linear(g, x, shared, LK_NO_VALUE));
  lk_value folded = lk_parameter(g, "folded", LK_SHAPE(256, 320, 1), small);
  x = lk_tanh(g, lk_linear(g, x, lk_reshape(g, folded, LK_SHAPE(256, 320)), LK_NO_VALUE));
  x = lk_tanh(g, lk_linear(g, x, lk_reshape(g, folded, LK_SHAPE(320, 256)), LK_NO_VALUE));
  lk_output(g, "logits", dense(g, "head", x, 10));
  return g;
}

static samples features(void) {
  return samples_of("f32[22,213]", "i64[22]~0:9");
}

static void expect_unpacked_results(const char *options) {
  lk_trainer *want =
      start_training(wide_layers(), features(), test_text("%s" UNPACKED, options), NULL);
  lk_trainer *got = start_training(wide_layers(), features(), options, NULL);
  int gained = launches_of(got, &lk_op_panel_gemm) - launches_of(want, &lk_op_panel_gemm);
  expect(gained == 3, "with %s, %d products outside the recurrence get panels", options, gained);
  expect(launches_of(got, &lk_op_pack_panels) == 0, "the recurrence packs for itself");
  expect_same_losses(finish_training(got), finish_training(want), 0);
  expect_same_weights(got, want, 0);
}

static void every_recipe_and_layout_gives_the_same_bits(void **state) {
  static const char *const recipes[] = {
      "--optimizer adamw --threads 2", "--optimizer sgd --momentum 0.9 --replicas 3",
      "--optimizer adam --clip-norm 0.2 --accumulate 2 --replicas 2"};
  static const lk_dtype precisions[] = {LK_F32, LK_BF16};
  if (!lk_cpu_target(1, NULL).pack_bands) skip();
  for (size_t k = 0; k < LK_COUNT(precisions); k++)
    for (size_t i = 0; tested_panel_form(precisions[k]).width && i < LK_COUNT(recipes); i++)
      expect_unpacked_results(
          test_text(RECIPE "%s --precision %s", recipes[i], k ? "bf16" : "fp32"));
}

static void many_rows_and_separate_states_pack_nothing(void **state) {
  static const char *const options[] = {"--batch 300",
                                        "--batch 10 --replicas 2 --strategy all-reduce"};
  for (size_t i = 0; i < LK_COUNT(options); i++) {
    lk_trainer *trainer = start_training(wide_layers(), samples_of("f32[300,213]", "i64[300]~0:9"),
                                         test_text("--threads 1 %s", options[i]), NULL);
    expect(launches_of(trainer, &lk_op_update_and_pack) == 0, "%s packs", options[i]);
  }
}

static void ranks_share_the_panels_and_resume_exactly(void **state) {
  static const char train[] = "train @model.onnx --data @data --precision fp32 " RECIPE;
  save_job(wide_layers(), features());
  lockstep_output(2, test_text("%s --out @whole" UNPACKED, train));
  lockstep_output(2, test_text("%s --out @resumed --stop-after 2", train));
  lockstep_output(2, "resume @resumed");
  expect_same_checkpoint("resumed", "whole", 5);

  lockstep_output(1, test_text("%s --out @mixed : -np 1 env LSAN_OPTIONS=detect_leaks=0 "
                               "ONEDNN_MAX_CPU_ISA=SSE41 lockstep %s --out @mixed",
                               train, train));
  expect_same_losses(history_of("mixed"), history_of("whole"), 1e-5);
}

/* A checkpoint is read in pieces, which end within a band of this weight. */
static void a_weight_of_several_pieces_resumes_exactly(void **state) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 213));
  lk_output(g, "logits", dense(g, "layer", x, (int64_t)lk_round_up(LK_PIECE_FLOATS / 200, 64)));
  save_job(g, features());
  static const char train[] = "train @model.onnx --data @data --optimizer sgd " RECIPE;
  lockstep_output(WITHOUT_MPIRUN, test_text("%s --out @whole" UNPACKED, train));
  lockstep_output(WITHOUT_MPIRUN, test_text("%s --out @resumed --stop-after 2", train));
  lockstep_output(WITHOUT_MPIRUN, "resume @resumed");
  expect_same_checkpoint("resumed", "whole", 5);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(every_recipe_and_layout_gives_the_same_bits),
      TEST(many_rows_and_separate_states_pack_nothing),
      TEST(ranks_share_the_panels_and_resume_exactly),
      TEST(a_weight_of_several_pieces_resumes_exactly),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
