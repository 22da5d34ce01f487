/* What only the simulator can show: planted faults, failures, and the calls that the backend makes.
 */
#include "tests/support/faults.h"
#include "tests/support/models.h"

#include <math.h>

#define TRAIN                                                                                      \
  "train @model.onnx --data @data --out @run --batch 6 --steps 9 --optimizer sgd --lr 0.05 "

static void save_images(void) {
  save_job(residual_net(lk_gelu), labelled_images(18));
}

static void save_tokens(void) {
  save_job(
      decoder((decoder_size){.vocabulary = 21, .context = 12, .width = 16, .heads = 2, .depth = 2}),
      samples_of("i64[18,12]~0:20", "i64[18,12]~0:20"));
}

static outcome train(int ranks, const char *options) {
  expect_ok(lk_remove_tree(test_path("run")));
  expect_ok(lk_remove_tree(test_path("calls")));
  set_variable("SIMULATOR_LOG", test_path("calls"));
  return run_lockstep(ranks, test_text(TRAIN "%s", options));
}

static history losses_of(int ranks, const char *options) {
  outcome result = train(ranks, options);
  expect(result.status == 0, "it exited with %d: %s", result.status, result.errors);
  return history_of("run");
}

static void check_plant(const char *fault, int ranks) {
  history want = losses_of(WITHOUT_MPIRUN, "--device cpu");
  expect_same_losses(losses_of(ranks, "--device cuda"), want, 1e-4);
  set_variable("SIMULATOR_PLANT", fault);
  outcome result = train(ranks, "--device cuda");
  expect(result.status == 0 || strstr(result.errors, "the loss of step"),
         "it failed for another reason: %s", result.errors);
  expect(result.status != 0 || largest_gap(history_of("run"), want) > 1e-3,
         "the fault went unseen");
}

static void a_wrong_leading_dimension_is_caught(void **state) {
  save_tokens();
  check_plant("leading-dimension", WITHOUT_MPIRUN);
}

static void a_missing_wait_is_caught(void **state) {
  save_images();
  check_plant("missing-wait", 2);
}

static void a_bias_works_without_an_epilogue(void **state) {
  save_tokens();
  history want = losses_of(WITHOUT_MPIRUN, "--device cpu");
  set_variable("SIMULATOR_PLANT", "no-epilogue");
  expect_same_losses(losses_of(WITHOUT_MPIRUN, "--device cuda"), want, 1e-4);
}

static void tf32_and_atomics_are_used_only_on_request(void **state) {
  save_images();
  history exact = losses_of(WITHOUT_MPIRUN, "--device cuda");
  expect_same_losses(losses_of(WITHOUT_MPIRUN, "--device cuda"), exact, 0);
  double gap = largest_gap(losses_of(WITHOUT_MPIRUN, "--device cuda --tf32"), exact);
  expect(gap > 1e-6 && gap < 1e-2, "TF32 changed the losses by %g", gap);
  gap = largest_gap(losses_of(WITHOUT_MPIRUN, "--device cuda --nondeterministic"), exact);
  expect(gap > 0 && gap < 1e-2, "the other engines changed the losses by %g", gap);
}

static void inspect_tells_the_gpus_memory_from_the_hosts(void **state) {
  save_images();
  const char *text =
      lockstep_output(WITHOUT_MPIRUN, "inspect @model.onnx --device cuda --ranks 4 --batch 4096");
  const char *gpu = strstr(text, "mib per gpu:");
  const char *rank = strstr(text, "mib per rank:");
  expect(gpu && rank > gpu, "a table is missing: %s", text);
  expect(strstr(gpu, "activations") && !strstr(rank, "activations"), "they are misplaced: %s", gpu);
  expect(strstr(gpu, "program") < rank, "the GPU has no room for the libraries: %s", gpu);
}

static void steps_are_replayed_and_allocate_nothing(void **state) {
  save_images();
  set_variable("XDG_CACHE_HOME", test_path("cache"));
  /* Both runs are long enough to keep their samples on the GPU. */
  losses_of(WITHOUT_MPIRUN, "--device cuda --steps 6");
  int allocations = count_of(text_of("calls"), "cudaMalloc");
  int convolutions = count_of(text_of("calls"), "cudnnBackendExecute");
  expect(count_of(text_of("calls"), "nvrtcCompileProgram") > 10, "nothing was compiled");
  losses_of(WITHOUT_MPIRUN, "--device cuda");
  assert_int_equal(count_of(text_of("calls"), "cudaGraphLaunch"), 8);
  assert_int_equal(count_of(text_of("calls"), "cudaMalloc"), allocations);
  assert_int_equal(count_of(text_of("calls"), "cudnnBackendExecute"), convolutions);
  assert_int_equal(count_of(text_of("calls"), "nvrtcCompileProgram"), 0);
}

static void processes_of_several_replicas_match(void **state) {
  save_images();
  history want = losses_of(WITHOUT_MPIRUN, "--device cpu");
  losses_of(2, "--device cuda --replicas 2 --stop-after 4");
  lockstep_output(WITHOUT_MPIRUN, "resume @run --replicas 3");
  expect_same_losses(history_of("run"), want, 1e-4);
}

static void expect_refusal(int ranks, const char *options, const char *part) {
  outcome result = train(ranks, options);
  expect(result.status == 2 && count_of(result.errors, "lockstep: ") == 1, "it exited with %d: %s",
         result.status, result.errors);
  expect_contains(result.errors, part);
  expect(!lk_exists(test_path("run")), "a run was left behind");
}

static void too_few_gpus_are_reported(void **state) {
  save_images();
  set_variable("SIMULATOR_DEVICES", "1");
  expect_refusal(WITHOUT_MPIRUN, "--replicas 2",
                 "--replicas 2 needs as many GPUs, and this process sees 1");
  expect_refusal(2, "", "each replica needs a GPU of its own");
  set_variable("SIMULATOR_DEVICES", "0");
  expect_refusal(2, "--device cuda", "--device cuda: no GPU is visible");
  expect_refusal(WITHOUT_MPIRUN, "--precision fp16", "fp16 needs a GPU");
  expect_contains(train(WITHOUT_MPIRUN, "").out, "on the CPU");
}

static void too_little_memory_is_reported_with_the_size(void **state) {
  save_images();
  set_variable("SIMULATOR_MEMORY_MB", "200");
  expect_refusal(WITHOUT_MPIRUN, "", "GPU 0 needs 257 MiB");
}

static void a_narrow_wire_is_refused(void **state) {
  save_images();
  expect_refusal(WITHOUT_MPIRUN, "--gradient-wire bf16", "GPUs exchange gradients in fp32 only");
}

static void a_stalled_collective_ends_the_job(void **state) {
  save_images();
  set_variable("SIMULATOR_PLANT", "stalled-collective");
  outcome result = train(2, "--timeout 2");
  expect(result.status == 1, "it exited with %d: %s", result.status, result.errors);
  expect_contains(result.errors, "waits for its GPU's step");
  expect_contains(text_of("calls"), "ncclCommAbort");
}

static const char *errors_with_plant(const char *fault) {
  save_images();
  set_variable("SIMULATOR_PLANT", fault);
  outcome result = wait_for_failure(start_lockstep(2, TRAIN "--timeout 2"));
  expect(result.status == 1 && count_of(result.errors, "lockstep: ") == 1, "it exited with %d: %s",
         result.status, result.errors);
  return result.errors;
}

static void an_abort_that_hangs_ends_the_job(void **state) {
  expect_contains(errors_with_plant("hung-abort"), "waits for its GPU's step at step 1");
}

static void a_rank_stuck_in_the_driver_is_named(void **state) {
  const char *errors = errors_with_plant("stuck-launch");
  expect_contains(errors, "rank 1 on ");
  expect_contains(errors, "It is in cudaGraphLaunch at step 2");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(a_wrong_leading_dimension_is_caught),
      TEST(a_missing_wait_is_caught),
      TEST(a_bias_works_without_an_epilogue),
      TEST(tf32_and_atomics_are_used_only_on_request),
      TEST(inspect_tells_the_gpus_memory_from_the_hosts),
      TEST(steps_are_replayed_and_allocate_nothing),
      TEST(processes_of_several_replicas_match),
      TEST(too_few_gpus_are_reported),
      TEST(too_little_memory_is_reported_with_the_size),
      TEST(a_narrow_wire_is_refused),
      TEST(a_stalled_collective_ends_the_job),
      TEST(an_abort_that_hangs_ends_the_job),
      TEST(a_rank_stuck_in_the_driver_is_named),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
