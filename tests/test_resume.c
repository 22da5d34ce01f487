/* A resumed run is the unbroken run. */
#include "tests/support/command.h"
#include "tests/support/models.h"

#include <signal.h>
#include <unistd.h>

#define RECIPE "--batch 8 --steps 20 --lr 0.01 --schedule cosine --warmup 3"

static void check_halves(int ranks, const char *options) {
  save_job(residual_net(lk_relu), labelled_images(27));
  const char *train = test_text("train @model.onnx --data @data " RECIPE " %s", options);
  lockstep_output(ranks, test_text("%s --out @whole", train));
  lockstep_output(ranks, test_text("%s --out @halves --stop-after 10", train));
  expect(history_of("halves").count == 10, "the run did not stop");
  expect_contains(lockstep_output(ranks, "resume @halves"), "resuming after step 10");
  expect_same_checkpoint("halves", "whole", 20);
}

static void fp32_resumes_bit_for_bit(void **state) {
  check_halves(2, "");
}

static void bf16_resumes_bit_for_bit(void **state) {
  if (!runs_in(LK_BF16)) skip();
  check_halves(2, "--precision bf16");
}

static void other_layouts_resume_bit_for_bit(void **state) {
  check_halves(WITHOUT_MPIRUN,
               "--precision auto --replicas 3 --threads 2 --strategy all-reduce --optimizer sgd "
               "--momentum 0.9 --accumulate 2 --clip-norm 0.5");
}

enum { SAMPLES = 10, STEPS = 9 };

/* Returns a bit for each sample that the step saw. */
static unsigned take_step(lk_trainer *trainer) {
  lk_tensor before = read_weight(trainer, "w");
  expect_ok(lk_trainer_step(trainer));
  lk_tensor after = read_weight(trainer, "w");
  unsigned seen = 0;
  for (size_t i = 0; i < SAMPLES; i++)
    if (lk_get(&after, i) != lk_get(&before, i)) seen |= LK_BIT(i);
  return seen;
}

static void the_sample_order_survives_a_stop_at_any_step(void **state) {
  const char *options = "--loss model --optimizer sgd --lr 1 --batch 4 --epochs 3";
  samples set = one_hot_samples(SAMPLES);
  lk_trainer *unbroken = start_training(sample_counter(SAMPLES), set, options, NULL);
  unsigned seen[STEPS];
  for (int step = 0; step < STEPS; step++)
    seen[step] = take_step(unbroken);
  expect((seen[3] | seen[4] | seen[5]) == LK_BIT(SAMPLES) - 1, "an epoch left samples out");
  expect(seen[0] != seen[3] && seen[3] != seen[6], "the epochs share one order");

  for (int step = 0; step < STEPS; step++) {
    const char *launch =
        test_text("%s --resume --stop-after %d --replicas %d", options, step + 1, 1 + step % 3);
    lk_trainer *trainer = start_training(sample_counter(SAMPLES), set, launch, test_path("run"));
    expect(take_step(trainer) == seen[step], "step %d took other samples", step + 1);
    finish_training(trainer);
  }
}

static void the_schedule_ignores_ranks_and_resumes(void **state) {
  save_job(residual_net(lk_gelu), labelled_images(27));
  lockstep_output(WITHOUT_MPIRUN, "train @model.onnx --data @data --out @whole " RECIPE);
  lockstep_output(4, "train @model.onnx --data @data --out @parts --stop-after 2 " RECIPE);
  lockstep_output(WITHOUT_MPIRUN, "resume @parts --stop-after 7 --strategy all-reduce");
  lockstep_output(3, "resume @parts --strategy reduce --bucket-mb 0");
  history parts = history_of("parts");
  history whole = history_of("whole");
  expect_same_losses(parts, whole, 1e-4);
  for (int step = 0; step < whole.count; step++)
    expect_near(parts.rates[step], whole.rates[step], 0);
}

static void steps_after_the_checkpoint_stand_once(void **state) {
  save_job(residual_net(lk_relu), labelled_images(27));
  lockstep_output(WITHOUT_MPIRUN, "train @model.onnx --data @data --out @whole " RECIPE);
  lockstep_output(WITHOUT_MPIRUN,
                  "train @model.onnx --data @data --out @cut --checkpoint-every 8 " RECIPE);
  expect_ok(lk_remove_tree(test_path("cut/checkpoints/step-00000020")));
  expect_contains(lockstep_output(WITHOUT_MPIRUN, "resume @cut"), "resuming after step 16");
  expect_same_checkpoint("cut", "whole", 20);
  expect_contains(lockstep_output(WITHOUT_MPIRUN, "resume @cut"), "nothing to do");
  lockstep_output(WITHOUT_MPIRUN, "resume @cut --steps 25");
  expect(history_of("cut").count == 25, "the run was not extended");
}

static void a_signal_saves_and_the_run_goes_on(void **state) {
  const char *train = "train @model.onnx --data @data --batch 8 --steps 100000000";
  save_job(residual_net(lk_relu), labelled_images(27));
  pid_t process =
      start_lockstep(WITHOUT_MPIRUN, test_text("%s --out @stopped --checkpoint-every 50", train));
  double deadline = lk_seconds() + 60;
  while (!lk_exists(test_path("stopped/checkpoints")) && lk_seconds() < deadline)
    usleep(10000);
  kill(process, SIGTERM);
  outcome result = wait_for_lockstep(process);
  expect(result.status == 75, "it exited with %d: %s", result.status, result.errors);
  int last = history_of("stopped").count + 3;
  expect_contains(
      lockstep_output(WITHOUT_MPIRUN, test_text("resume @stopped --stop-after %d", last)),
      test_text("resuming after step %d ", last - 3));
  lockstep_output(WITHOUT_MPIRUN, test_text("%s --out @whole --stop-after %d", train, last));
  expect_same_checkpoint("stopped", "whole", last);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(fp32_resumes_bit_for_bit),
      TEST(bf16_resumes_bit_for_bit),
      TEST(other_layouts_resume_bit_for_bit),
      TEST(the_sample_order_survives_a_stop_at_any_step),
      TEST(the_schedule_ignores_ranks_and_resumes),
      TEST(steps_after_the_checkpoint_stand_once),
      TEST(a_signal_saves_and_the_run_goes_on),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
