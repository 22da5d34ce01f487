/* The report, the trace, TensorBoard's events, and the command's hints. */
#include "tests/support/command.h"
#include "tests/support/models.h"

#include "checkpoint/json.h"

#include "events.pb-c.h"
#include <glob.h>

#define MARKUP "<script>alert('&')</script>"
#define TRAIN "train @model.onnx --data @data --eval-data @data --out @run --batch 4 --steps 20"

static void save_small_job(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 4));
  lk_graph_scope(g, MARKUP "\"");
  lk_output(g, "logits", dense(g, MARKUP, x, 3));
  save_job(g, samples_of("f32[10,4]", "i64[10]~0:2"));
}

static void release_json(void *value) {
  json_decref(value);
}

static json_t *json_in(const char *name, const char *key) {
  json_t *value = json_loads(text_of(name), 0, NULL);
  expect(value, "%s is not JSON", name);
  release_later(release_json, value);
  return json_object_get(value, key);
}

static void every_rank_is_traced_and_reported(void **state) {
  save_small_job();
  lockstep_output(2, TRAIN " --trace @trace.json");
  const json_t *events = json_in("trace.json", "traceEvents");
  int products[2] = {0};
  for (size_t i = 0; i < json_array_size(events); i++) {
    const char *name = NULL;
    const char *node = NULL;
    int replica = 0;
    double duration = 0;
    if (json_unpack(json_array_get(events, i), "{s:s, s:i, s:f, s:{s:s}}", "name", &name, "pid",
                    &replica, "dur", &duration, "args", "node", &node) != 0 ||
        strcmp(name, "gemm") != 0)
      continue;
    expect(duration > 0 && strstr(node, MARKUP "\""), "'%s' took %g", node, duration);
    products[replica - 1]++;
  }
  /* Ten steps, each with a product forward and one for the weight's gradient. */
  expect(products[0] == 20 && products[1] == 20, "%d and %d", products[0], products[1]);
  expect(json_array_size(json_in("run/profile.json", "replicas")) == 2, "a rank is missing");

  lockstep_output(WITHOUT_MPIRUN, "report @run");
  const char *page = text_of("run/report.html");
  expect(count_of(page, "<svg") == 4, "it has %d plots", count_of(page, "<svg"));
  expect(!strstr(page, "<script") && !strstr(page, "nan"), "%s", page);
  expect_contains(page, "&#60;script&#62;alert(&#39;&#38;&#39;)");
  expect_contains(page, "<td>gemm<td");
  expect_contains(page, "After steps 20.");

  /* As a run has it that was killed at its start. */
  expect_ok(lk_write_file(test_path("run/metrics.jsonl"), "", 0));
  lockstep_output(WITHOUT_MPIRUN, "report @run");
  expect_contains(text_of("run/report.html"), "0 steps");
}

/* Checks the steps and the losses of one file, and returns the step at which it ends. */
static int64_t check_events(const char *path, history want, int64_t step) {
  lk_mapping file = read_whole(path);
  /* The checksum of a length of 26, as TensorBoard's own writer gives it. */
  expect(memcmp(file.data, "\x1A\0\0\0\0\0\0\0\x12\x9B\xD8\x2D", 12) == 0, "it starts wrongly");
  for (size_t place = 0, length = 0; place < file.bytes; place += length + 16) {
    memcpy(&length, file.data + place, sizeof length);
    Tb__Event *event = tb__event__unpack(NULL, length, file.data + place + 12);
    expect(event, "an event is damaged");
    if (event->launch) expect_near((double)event->step, (double)step + 1, 0);
    if (event->summary && strcmp(event->summary->scalars[0]->tag, "train/loss") == 0) {
      expect_near(event->summary->scalars[0]->value, want.losses[step++], 1e-6);
      expect_near((double)event->step, (double)step, 0);
    }
    tb__event__free_unpacked(event, NULL);
  }
  return step;
}

static void each_launch_writes_its_events(void **state) {
  save_small_job();
  lockstep_output(WITHOUT_MPIRUN, TRAIN " --tensorboard --stop-after 7");
  lockstep_output(WITHOUT_MPIRUN, "resume @run");
  glob_t files;
  expect(glob(test_path("run/events.out.tfevents.*"), 0, NULL, &files) == 0 && files.gl_pathc == 2,
         "there are not two files");
  int64_t step = check_events(files.gl_pathv[0], history_of("run"), 0);
  expect(step == 7 && check_events(files.gl_pathv[1], history_of("run"), step) == 20,
         "steps are missing");
  globfree(&files);
}

static void a_slip_gets_a_suggestion(void **state) {
  static const char *const rows[][2] = {
      {"trian", "did you mean train?"},
      {"train m --batch-size 4", "did you mean --batch?"},
      {"train m --weight_decay=1", "did you mean --weight-decay?"},
      {"train m --epoch 4", "did you mean --epochs?"},
      {"train m --learning-rate 1", "did you mean --lr?"},
      {"train m --colour", "see `lockstep train --help`"},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++)
    expect_contains(run_lockstep(WITHOUT_MPIRUN, rows[i][0]).errors, rows[i][1]);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(every_rank_is_traced_and_reported),
      TEST(each_launch_writes_its_events),
      TEST(a_slip_gets_a_suggestion),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
