/* A signal makes every rank save the same step, and the run goes on as if it had not come. */
#include "tests/support/faults.h"
#include "tests/support/models.h"

#include "trainer/trainer.h"

#include <signal.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define LAYOUT "--batch 8 --threads 1"

enum { RANKS = 2, EXIT_STOPPED = 75 };

static pid_t start_job(const char *options) {
  expect_ok(lk_remove_tree(test_path("run")));
  return start_stepping(
      RANKS, test_text("train @model.onnx --data @data --out @run --quiet --steps 1000000000 %s",
                       options));
}

static void expect_stop(pid_t job) {
  outcome result = wait_for_lockstep(job);
  expect(result.status == EXIT_STOPPED, "it exited with %d: %s", result.status, result.errors);
  int step = history_of("run").count;
  expect_contains(result.errors,
                  test_text("after step %d. The newest checkpoint is that of step %d", step, step));
}

static void expect_exact_resume(void) {
  int last = history_of("run").count + 2;
  expect_contains(lockstep_output(RANKS, test_text("resume @run --stop-after %d", last)),
                  test_text("resuming after step %d ", last - 2));
  lockstep_output(RANKS, test_text("train @model.onnx --data @data --out @whole --steps 1000000000 "
                                   "--stop-after %d " LAYOUT,
                                   last));
  expect_same_checkpoint("run", "whole", last);
}

static void any_of_the_signals_to_any_rank_stops_all(void **state) {
  static const int signals[] = {SIGTERM, SIGINT, SIGUSR1};
  save_job(residual_net(lk_relu), labelled_images(27));
  for (size_t i = 0; i < LK_COUNT(signals); i++) {
    pid_t job = start_job(LAYOUT " --checkpoint-every 3");
    kill(process_of_rank((int)(i + 1) % RANKS), signals[i]);
    expect_stop(job);
  }
  expect_exact_resume();
}

static void mpirun_passes_sigusr1_on(void **state) {
  save_job(residual_net(lk_relu), labelled_images(27));
  pid_t job = start_job(LAYOUT);
  kill(job, SIGUSR1);
  expect_stop(job);
}

/* How long mpirun lets the ranks live depends on its version, so the last save may be cut short. */
static void sigterm_to_mpirun_leaves_a_run_that_goes_on(void **state) {
  save_job(residual_net(lk_relu), labelled_images(27));
  pid_t job = start_job(LAYOUT);
  kill(job, SIGTERM);
  expect(waitpid(job, NULL, 0) == job, "cannot wait for the job");
  int last = count_of(text_of("run/metrics.jsonl"), "\n") + 10;
  outcome resumed = run_lockstep(RANKS, test_text("resume @run --stop-after %d", last));
  expect(resumed.status == 0 && !strstr(resumed.errors, "skipping"), "%s", resumed.errors);
  assert_int_equal(history_of("run").count, last);
}

/* With one sample per batch, this evaluation would take minutes. */
static void a_signal_does_not_wait_for_an_evaluation(void **state) {
  save_job(sample_counter(1), one_hot_samples(1));
  lk_type many = {LK_U8, LK_SHAPE(20000000, 1)};
  write_npy(test_path("long/x.npy"), &(lk_tensor){many, test_memory(lk_type_bytes(&many), 1)});
  pid_t job = start_job("--loss model --batch 1 --eval-data @long --eval-every 1");
  kill(process_of_rank(1), SIGTERM);
  expect_stop(job);
  assert_int_equal(history_of("run").count, 1);
  assert_int_equal(count_of(text_of("run/metrics.jsonl"), "eval_loss"), 0);
}

static void a_resume_makes_up_for_the_evaluation(void **state) {
  const char *train = "train @model.onnx --data @data --eval-data @data --eval-every 2 --steps 4";
  save_job(residual_net(lk_relu), labelled_images(27));
  lockstep_output(WITHOUT_MPIRUN, test_text("%s --out @whole", train));
  lockstep_output(WITHOUT_MPIRUN, test_text("%s --out @run --stop-after 1", train));
  for (int step = 2; step <= 4; step += 2) {
    lk_trainer *trainer = NULL;
    expect_ok(lk_trainer_create(test_world(), &(lk_job){.folder = test_path("run")}, &trainer));
    while (trainer->progress.step < step - 1)
      expect_ok(lk_trainer_step(trainer));
    lk_trainer_request_stop(trainer);
    expect_refused(lk_trainer_step(trainer), LK_STOPPED, test_text("that of step %d", step));
    lk_trainer_destroy(trainer);
    assert_int_equal(count_of(text_of("run/metrics.jsonl"), "eval_loss"), step / 2 - 1);
  }
  expect_contains(lockstep_output(WITHOUT_MPIRUN, "resume @run"), "evaluation at step 4");
  expect_contains(lockstep_output(WITHOUT_MPIRUN, "resume @run"), "nothing to do");
  expect_same_checkpoint("run", "whole", 4);
  assert_string_equal(strrchr(text_of("run/metrics.jsonl"), '{'),
                      strrchr(text_of("whole/metrics.jsonl"), '{'));
}

/* The job waits for the lock, which keeps it in its start-up until the signal has come. */
static void a_signal_during_start_up_is_not_lost(void **state) {
  save_job(sample_counter(3), one_hot_samples(3));
  lk_run held = {0};
  expect_ok(lk_run_lock(&held, test_path("run")));
  pid_t job = start_lockstep(
      WITHOUT_MPIRUN, "train @model.onnx --data @data --out @run --loss model --steps 1000000000");
  const char *status_file = test_text("/proc/%d/status", (int)job);
  for (unsigned long long caught = 0; !(caught >> (SIGUSR1 - 1) & 1); usleep(1000)) {
    FILE *facts = fopen(status_file, "re");
    expect(facts && !has_ended(job), "the job ended: %s", text_of("stderr"));
    for (char line[256]; fgets(line, sizeof line, facts);)
      if (strncmp(line, "SigCgt:", 7) == 0) caught = strtoull(line + 7, NULL, 16);
    fclose(facts);
  }
  kill(job, SIGUSR1);
  lk_run_close(&held);
  expect_stop(job);
  assert_int_equal(history_of("run").count, 1);
}

static void a_limit_on_file_size_is_reported(void **state) {
  save_job(residual_net(lk_relu), labelled_images(27));
  struct rlimit usual;
  getrlimit(RLIMIT_FSIZE, &usual);
  /* The optimizer's file is twice the size of the weights. */
  rlim_t limit = read_whole(test_path("model.onnx")).bytes + 1000;
  expect(setrlimit(RLIMIT_FSIZE, &(struct rlimit){limit, usual.rlim_max}) == 0, "no limit");
  pid_t job = start_lockstep(WITHOUT_MPIRUN, "train @model.onnx --data @data --out @run");
  setrlimit(RLIMIT_FSIZE, &usual);
  outcome result = wait_for_lockstep(job);
  assert_int_equal(result.status, 1);
  expect_contains(result.errors, "optimizer.safetensors: File too large");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(any_of_the_signals_to_any_rank_stops_all),
      TEST(mpirun_passes_sigusr1_on),
      TEST(sigterm_to_mpirun_leaves_a_run_that_goes_on),
      TEST(a_signal_does_not_wait_for_an_evaluation),
      TEST(a_resume_makes_up_for_the_evaluation),
      TEST(a_signal_during_start_up_is_not_lost),
      TEST(a_limit_on_file_size_is_reported),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
