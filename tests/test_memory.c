/* A job's memory against what `inspect` predicts, and the cost of its start. */
#include "tests/support/faults.h"
#include "tests/support/models.h"

#include <jansson.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <unistd.h>

enum { WIDTH = 3072, LAYERS = 2 };
static const double weight_mib = (double)LAYERS * WIDTH * WIDTH * sizeof(float) / (1 << 20);

static void save_wide_net(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, WIDTH));
  for (int layer = 0; layer < LAYERS; layer++)
    x = lk_tanh(g, dense(g, test_text("layer%d", layer), x, WIDTH));
  lk_output(g, "logits", x);
  save_job(g, samples_of(test_text("f32[8,%d]", WIDTH), "i64[8]~0:9"));
}

/* Its memory is nearly all activations. */
static void save_tall_net(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 1, 256, 256));
  for (int layer = 0; layer < 6; layer++)
    x = lk_relu(g, conv_norm(g, test_text("layer%d", layer), x, (convolution){16, 1, 1, 1}));
  lk_output(g, "logits", mean_pixel(g, x));
  save_job(g, samples_of("f32[3,1,256,256]", "i64[3]~0:9"));
}

/* `table` may be NULL, for the top level. */
static double predicted(const char *options, const char *table, const char *key) {
  const char *text = lockstep_output(
      WITHOUT_MPIRUN, test_text("inspect @model.onnx --data @data --json %s", options));
  json_t *report = json_loads(text, 0, NULL);
  double mib =
      json_number_value(json_object_get(table ? json_object_get(report, table) : report, key));
  json_decref(report);
  return mib;
}

static double mib_of(pid_t process, const char *file, const char *key) {
  FILE *figures = fopen(test_text("/proc/%d/%s", (int)process, file), "re");
  expect(figures, "process %d has ended: %s", (int)process, text_of("stderr"));
  double kib = -1;
  for (char line[256]; fgets(line, sizeof line, figures);)
    if (strncmp(line, key, strlen(key)) == 0) kib = strtod(line + strlen(key), NULL);
  fclose(figures);
  expect(kib >= 0, "%s has no %s", file, key);
  return kib / 1024;
}

/* Shared pages count once. The ranks have the same files, and mpirun few others. No rank may have
 * held more at its start than it does in a step. */
static double measured_mib(int ranks, const char *options) {
  expect_ok(lk_remove_tree(test_path("run")));
  pid_t job = start_stepping(
      ranks, test_text("train @model.onnx --data @data --out @run --quiet %s", options));
  double total = ranks == WITHOUT_MPIRUN ? 0 : mib_of(job, "status", "RssAnon:");
  double rise = 0;
  for (int rank = 0; rank < LK_MAX(ranks, 1); rank++) {
    pid_t process = ranks == WITHOUT_MPIRUN ? job : process_of_rank(rank);
    total += mib_of(process, "status", "RssAnon:") + mib_of(process, "smaps_rollup", "Pss_Shmem:");
    if (rank == 0) total += mib_of(process, "status", "RssFile:");
    rise = LK_MAX(rise, mib_of(process, "status", "VmHWM:") - mib_of(process, "status", "VmRSS:"));
  }
  kill(job, SIGUSR1);
  wait_for_lockstep(job);
  expect(rise < 0.05 * total, "a rank held %.0f MiB more during start-up", rise);
  return total;
}

static void check_prediction(int ranks, const char *own_options) {
#ifdef __SANITIZE_ADDRESS__
  skip(); /* It holds freed memory back. */
#endif
  const char *options = test_text("--steps 1000000 --threads 1 --lr 0 %s", own_options);
  double want = measured_mib(ranks, options);
  double got =
      predicted(test_text("--ranks %d %s", LK_MAX(ranks, 1), options), NULL, "peak_mib_per_host");
  print_message("%.1f MiB predicted, and %.1f measured\n", got, want);
  expect_near(got, want, 0.05 * want);
}

static void weights_are_predicted(void **state) {
  save_wide_net();
  check_prediction(WITHOUT_MPIRUN, "--batch 8");
  check_prediction(2, "--batch 8");
  check_prediction(2, "--batch 8 --optimizer sgd --strategy all-reduce --checkpoint-every 9999");
}

static void uneven_activations_are_predicted(void **state) {
  save_tall_net();
  check_prediction(2, "--batch 3");
}

static void a_rank_adds_one_copy_of_the_gradients_and_no_state(void **state) {
  save_wide_net();
  expect_near(predicted("--ranks 3", "mib_per_host", "gradients"), 3 * weight_mib, 1);
  expect_near(predicted("--ranks 3", "mib_per_host", "optimizer_state"), 2 * weight_mib, 1);
  expect_near(predicted("--ranks 8 --hosts 4", "mib_per_rank", "optimizer_state"), weight_mib / 4,
              1);
}

static void a_job_that_cannot_be_is_refused(void **state) {
  save_job(residual_net(lk_relu), labelled_images(4));
  expect_contains(run_lockstep(WITHOUT_MPIRUN, "inspect @model.onnx --hosts 2").errors,
                  "--hosts cannot be more than --ranks");
  expect_contains(run_lockstep(WITHOUT_MPIRUN, "train @model.onnx --ranks 2").errors,
                  "--ranks does not apply");
}

static double processor_seconds(const char *arguments) {
  struct rusage use[2];
  getrusage(RUSAGE_CHILDREN, &use[0]);
  lockstep_output(WITHOUT_MPIRUN, test_text("%s --threads 1", arguments));
  getrusage(RUSAGE_CHILDREN, &use[1]);
  struct timeval sum[2];
  for (int i = 0; i < 2; i++)
    timeradd(&use[i].ru_utime, &use[i].ru_stime, &sum[i]);
  return (double)(sum[1].tv_sec - sum[0].tv_sec) + 1e-6 * (double)(sum[1].tv_usec - sum[0].tv_usec);
}

/* Processor time, which other work on the machine hardly changes. */
static void a_start_and_a_resume_are_quick_with_no_compiler(void **state) {
#ifdef __SANITIZE_ADDRESS__
  skip();
#endif
  save_job(residual_net(lk_relu), labelled_images(4));
  set_variable("PATH", test_path("nothing"));
  set_variable("XDG_CACHE_HOME", test_path("nothing"));
  set_variable("UCX_MEM_EVENTS", "");
  unsetenv("UCX_MEM_EVENTS");
  double cold = processor_seconds("train @model.onnx --data @data --out @run --steps 1");
  double again = processor_seconds("resume @run --steps 2");
  expect(cold < 0.3 && again < 0.3, "they took %.2f s and %.2f s", cold, again);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(weights_are_predicted),
      TEST(uneven_activations_are_predicted),
      TEST(a_rank_adds_one_copy_of_the_gradients_and_no_state),
      TEST(a_job_that_cannot_be_is_refused),
      TEST(a_start_and_a_resume_are_quick_with_no_compiler),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
