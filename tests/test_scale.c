/* Memory does not grow with the steps, nor time faster than the graph and the data. The measures
 * are processor time and resident memory, which other work on the machine hardly changes. */
#include "tests/support/evaluate.h"
#include "tests/support/faults.h"
#include "tests/support/models.h"

#include "data/formats.h"

#include <sys/resource.h>
#include <unistd.h>

/* ASan holds freed memory back, and maps more than any cap allows. */
static void skip_under_asan(void) {
#ifdef __SANITIZE_ADDRESS__
  skip();
#endif
}

static double resident_mib(void) {
  char text[128] = "";
  FILE *file = fopen("/proc/self/statm", "re");
  expect(file && fgets(text, sizeof text, file) && fclose(file) == 0, "cannot read the memory use");
  return strtod(strchr(text, ' '), NULL) * (double)sysconf(_SC_PAGESIZE) / (1 << 20);
}

static void memory_is_flat(void **state) {
  skip_under_asan();
  int steps = wants_long_form() ? 100000 : 10000;
  lk_graph *g = new_graph();
  lk_value x = dense(g, "first", lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 5)), 8);
  x = lk_dropout(g, lk_relu(g, add_batch_norm(g, "norm", x)), 0.1);
  lk_output(g, "logits", dense(g, "last", x, 3));
  lk_data *data = data_of(samples_of("f32[30,5]", "i64[30]~0:2"));
  const char *options = test_text(
      "--steps %d --batch 8 --threads 1 --checkpoint-every 500 --eval-every 100", steps + 1);
  lk_job job = {g, data, data, settings_of(options), test_path("run")};
  lk_trainer *trainer = NULL;
  expect_ok(lk_trainer_create(test_world(), &job, &trainer));
  double early = 0;
  for (int step = 1; step <= steps; step++) {
    expect_ok(lk_trainer_step(trainer));
    if (step == 2499) early = resident_mib();
  }
  expect_ok(lk_trainer_step(trainer));
  double late = resident_mib();
  lk_trainer_destroy(trainer);
  print_message("%.1f MiB after step 2499, and %.1f after step %d\n", early, late, steps + 1);
  /* The writer's buffer of 1 MiB comes and goes. */
  expect(late - early < 2, "memory grows");
}

static double seconds_for(const char *arguments) {
  struct rusage use[2];
  getrusage(RUSAGE_CHILDREN, &use[0]);
  expect_ok(lk_remove_tree(test_path("run")));
  lockstep_output(WITHOUT_MPIRUN,
                  test_text("train @model.onnx --out @run --threads 1 --quiet %s", arguments));
  getrusage(RUSAGE_CHILDREN, &use[1]);
  double seconds[2];
  for (int i = 0; i < 2; i++)
    seconds[i] = (double)(use[i].ru_utime.tv_sec + use[i].ru_stime.tv_sec) +
                 1e-6 * (double)(use[i].ru_utime.tv_usec + use[i].ru_stime.tv_usec);
  return seconds[1] - seconds[0];
}

/* Four times the size would take 16 times as long if time went with its square. */
static void expect_proportion(const char *what, int64_t size, const double *seconds) {
  print_message("%.2f s for %lld %s, and %.2f s for a quarter of that\n", seconds[1],
                (long long)size, what, seconds[0]);
  expect(seconds[1] < 8 * seconds[0], "time grows faster than the size");
}

/* Residual blocks of five nodes and two parameters. */
static lk_graph *deep_net(int nodes) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 4));
  for (int block = 0; block < nodes / 5; block++) {
    lk_value weight = lk_parameter(g, lk_path_of("weight%d", block).text, LK_SHAPE(4, 4),
                                   (lk_init){.deviation = 0.01});
    lk_value gain = lk_parameter(g, lk_path_of("gain%d", block).text, LK_SHAPE(4),
                                 (lk_init){.deviation = 0.01});
    x = lk_add(g, x, lk_mul(g, lk_relu(g, lk_tanh(g, lk_matmul(g, x, weight))), gain));
  }
  lk_output(g, "logits", x);
  return g;
}

static void time_goes_with_the_graph(void **state) {
  skip_under_asan();
  int nodes = wants_long_form() ? 100000 : 8000;
  double seconds[2];
  for (int i = 0; i < 2; i++) {
    save_job(deep_net(i ? nodes : nodes / 4), samples_of("f32[4,4]", "i64[4]~0:3"));
    seconds[i] = seconds_for("--data @data --batch 4 --steps 2");
  }
  expect_proportion("nodes", nodes, seconds);
}

static void restore_cap(void *usual) {
  setrlimit(RLIMIT_DATA, usual);
}

/* The files are sparse. The cap is on the process's own memory, and not on the system's cache. */
static void time_goes_with_data_that_memory_cannot_hold(void **state) {
  enum { CAP_MIB = 128, WIDTH = 1024 };
  skip_under_asan();
  int64_t mib = wants_long_form() ? 4096 : 256;
  save_job(sample_counter(WIDTH), one_hot_samples(1));
  struct rlimit *usual = test_memory(1, sizeof *usual);
  getrlimit(RLIMIT_DATA, usual);
  release_later(restore_cap, usual);
  double seconds[2];
  for (int i = 0; i < 2; i++) {
    lk_type type = {LK_F32, LK_SHAPE((i ? mib : mib / 4) * (1 << 20) / WIDTH / 4, WIDTH)};
    char header[LK_NPY_HEADER_BYTES];
    expect_ok(lk_format_npy_header(&type, header));
    expect_ok(lk_write_file(test_path("data/x.npy"), header, sizeof header));
    expect(truncate(test_path("data/x.npy"), (off_t)(sizeof header + lk_type_bytes(&type))) == 0,
           "cannot make a sparse file");
    expect(setrlimit(RLIMIT_DATA, &(struct rlimit){CAP_MIB << 20, usual->rlim_max}) == 0, "no cap");
    seconds[i] = seconds_for("--data @data --loss model --batch 256 --device cpu");
    restore_cap(usual);
  }
  expect_proportion("MiB of data", mib, seconds);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(memory_is_flat),
      TEST(time_goes_with_data_that_memory_cannot_hold),
      TEST(time_goes_with_the_graph),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
