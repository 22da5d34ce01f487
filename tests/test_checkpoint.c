/* Safetensors, sealed JSON, checkpoint folders, and a stored run that every release must open. */
#include "tests/support/check.h"

#include "checkpoint/checkpoint.h"

#include <inttypes.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>
#include <xxhash.h>

/* Without the syncs of lk_write_file(), which are slow in a loop. */
static void overwrite(const char *path, const void *data, size_t bytes) {
  FILE *file = fopen(path, "wb");
  expect(file, "cannot open %s", path);
  size_t written = fwrite(data, 1, bytes, file);
  expect(fclose(file) == 0 && written == bytes, "cannot write %s", path);
}

static void overwrite_flipped(const char *path, lk_mapping whole, size_t place) {
  unsigned char *copy = memcpy(test_memory(whole.bytes, 1), whole.data, whole.bytes);
  copy[place] ^= 1;
  overwrite(path, copy, whole.bytes);
}

/* ---- Safetensors ---- */

typedef struct ramp {
  int reads;
  int failing_read; /* From 1; 0 means none. */
} ramp;

/* Element i of tensor t is i + t / 4. */
static lk_status read_ramp(void *context, int tensor, lk_range range, float *out) {
  ramp *self = context;
  if (++self->reads == self->failing_read) return lk_fail(LK_PEER_FAILED, "a peer is gone");
  for (size_t i = range.begin; i < range.end; i++)
    *out++ = (float)i + (float)tensor / 4;
  return LK_OK;
}

static void safetensors_read_back_with_their_checksum(void **state) {
  struct lk_named_shape tensors[] = {{"layer.\"größe\"", LK_SHAPE(2, 3)},
                                     {"scalar", {0}},
                                     {"empty", LK_SHAPE(0, 4)},
                                     {"several pieces", LK_SHAPE(3, 100000)}};
  lk_tensor_source source = {LK_COUNT(tensors), tensors, read_ramp, &(ramp){0}};
  uint64_t checksum = 0;
  expect_ok(lk_safetensors_write(test_path("w"), &source, &checksum));

  lk_safetensors file;
  expect_ok(lk_safetensors_open(test_path("w"), &file));
  assert_int_equal(checksum, XXH3_64bits(file.file.data, file.file.bytes));
  assert_int_equal(file.data_start % 8, 0);
  assert_int_equal(file.file.bytes - file.data_start, 300007 * sizeof(float));
  for (int t = 0; t < source.count; t++) {
    lk_tensor values;
    expect_ok(lk_safetensors_find(&file, tensors[t].name, &tensors[t].shape, &values));
    for (size_t i = 0; i < lk_size(&values); i++)
      expect_near(lk_get(&values, i), (double)i + t / 4.0, 0);
  }
  lk_safetensors_close(&file);
}

/* A file whose one tensor 'w' is described by the arguments, before eight bytes of data. */
static const char *write_described(const char *dtype, const char *shape, const char *offsets) {
  const char *header = test_text("{\"w\":{\"dtype\":\"%s\",\"shape\":%s,\"data_offsets\":%s}}",
                                 dtype, shape, offsets);
  uint64_t length = strlen(header);
  char *bytes = test_memory(length + 16, 1);
  memcpy(bytes, &length, 8);
  memcpy(bytes + 8, header, length + 1);
  memcpy(bytes + 8 + length, (unsigned char[]){0, 0, 0, 0x40, 0, 0, 0x20, 0xC0}, 8);
  overwrite(test_path("w"), bytes, length + 16);
  return test_path("w");
}

static lk_status read_one(const char *path, const char *name, double *out) {
  lk_safetensors file;
  lk_tensor tensor;
  lk_status status = lk_safetensors_open(path, &file);
  if (status == LK_OK) status = lk_safetensors_find(&file, name, &LK_SHAPE(1), &tensor);
  if (status == LK_OK) *out = lk_get(&tensor, 0);
  lk_safetensors_close(&file);
  return status;
}

static void safetensors_of_every_float_type_are_read(void **state) {
  static const struct {
    const char *dtype, *offsets;
    double value;
  } rows[] = {{"F32", "[4,8]", -2.5},
              {"BF16", "[6,8]", -2.5},
              {"F16", "[6,8]", -2.0625},
              {"F64", "[0,8]", -8 - 0x1p-19}};
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    double value = 0;
    expect_ok(read_one(write_described(rows[i].dtype, "[1]", rows[i].offsets), "w", &value));
    expect_near(value, rows[i].value, 0);
  }
}

static void wrong_safetensors_are_refused_by_cause(void **state) {
  static const char *const rows[][4] = {
      {"I32", "[1]", "[0,4]", "as I32, not as floats"},
      {"F32", "[1,1]", "[0,4]", "as [1,1], but the model's is [1]"},
      {"F32", "[1,1,1,1,1,1,1,1,1]", "[0,4]", "describes 'w' wrongly"},
      {"F32", "1", "[0,4]", "describes 'w' wrongly"},
      {"F32", "[1]", "[0]", "describes 'w' wrongly"},
      {"F32", "[1]", "[0,8]", "damaged at 'w'"},
      {"F32", "[1]", "[-4,0]", "damaged at 'w'"},
      {"F32", "[1]", "[5,9]", "damaged at 'w'"},
      {"F32", "[1", "[0,4]", "is damaged"},
  };
  double value = 0;
  for (size_t i = 0; i < LK_COUNT(rows); i++)
    expect_refused(read_one(write_described(rows[i][0], rows[i][1], rows[i][2]), "w", &value),
                   LK_INVALID, rows[i][3]);
  const char *path = write_described("F32", "[1]", "[4,8]");
  expect_refused(read_one(path, "v", &value), LK_INVALID, "has no tensor 'v'");
  lk_mapping whole = read_whole(path);
  for (size_t bytes = 0; bytes < whole.bytes; bytes++) {
    overwrite(path, whole.data, bytes);
    expect_refused(read_one(path, "w", &value), LK_INVALID, path);
  }
}

static void names_that_safetensors_cannot_hold_are_refused(void **state) {
  static const char *const rows[][2] = {
      {"\xFF", "not UTF-8"}, {"w", "'w' would be used twice"}, {"__metadata__", "used twice"}};
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    struct lk_named_shape tensors[] = {{"w", LK_SHAPE(1)}, {rows[i][0], LK_SHAPE(1)}};
    lk_tensor_source source = {2, tensors, read_ramp, &(ramp){0}};
    expect_refused(lk_safetensors_write(test_path("w"), &source, &(uint64_t){0}), LK_INVALID,
                   rows[i][1]);
    expect(!lk_exists(test_path("w")) && !lk_exists(test_path("w.partial")), "a file is left");
  }
}

/* ---- Sealed JSON ---- */

static void sealed_json_reads_back_and_can_be_sealed_again(void **state) {
  const char *path = test_path("state.json");
  json_t *object = json_pack("{s:f, s:o}", "lr", 0.1 + 0.2, "hash", lk_json_hash(UINT64_MAX - 1));
  for (int round = 0; round < 2; round++) {
    expect_ok(lk_json_write_sealed(path, object));
    json_decref(object);
    expect_ok(lk_json_read_sealed(path, &object));
    expect_near(json_real_value(json_object_get(object, "lr")), 0.1 + 0.2, 0);
    assert_true(lk_json_is_hash(json_object_get(object, "hash"), UINT64_MAX - 1));
    assert_false(lk_json_is_hash(json_object_get(object, "hash"), UINT64_MAX));
  }
  json_decref(object);
}

static void any_change_to_sealed_json_is_refused(void **state) {
  const char *path = test_path("state.json");
  json_t *object = json_pack("{s:i}", "step", 100);
  expect_ok(lk_json_write_sealed(path, object));
  json_decref(object);
  lk_mapping whole = read_whole(path);
  for (size_t place = 0; place < whole.bytes; place++) {
    overwrite_flipped(path, whole, place);
    expect_refused(lk_json_read_sealed(path, &object), LK_INVALID, "damaged");
    overwrite(path, whole.data, place);
    expect_refused(lk_json_read_sealed(path, &object), LK_INVALID, path);
  }
}

static void write_newer_format(const char *path) {
  const char *start = test_text("{\n  \"format\": %d", LK_FORMAT_VERSION + 1);
  const char *text = test_text("%s,\n  \"checksum\": \"%016" PRIx64 "\"\n}\n", start,
                               (uint64_t)XXH3_64bits(start, strlen(start)));
  overwrite(path, text, strlen(text));
}

static void newer_format_asks_for_a_newer_release(void **state) {
  json_t *object = NULL;
  write_newer_format(test_path("state.json"));
  expect_refused(lk_json_read_sealed(test_path("state.json"), &object), LK_UNSUPPORTED,
                 "use a newer one");
  assert_null(object);
}

/* ---- Checkpoints ---- */

static const char *const checkpoint_files[] = {"model.safetensors", "optimizer.safetensors",
                                               "state.json"};

static lk_status save_from(const char *run, int64_t step, ramp *values) {
  struct lk_named_shape tensors[] = {{"a", LK_SHAPE(2)}, {"b", LK_SHAPE(3)}};
  lk_tensor_source source = {2, tensors, read_ramp, values};
  json_t *state = json_pack("{s:I}", "place", (json_int_t)step * 10);
  lk_status status = lk_checkpoint_write(run, step, (lk_tensor_source[]){source, source}, state);
  json_decref(state);
  return status;
}

static void save(int64_t step) {
  expect_ok(save_from(test_path("run"), step, &(ramp){0}));
}

static const char *folder_of(int step) {
  return test_path(test_text("run/checkpoints/step-%08d", step));
}

static const char *file_of(int step, const char *name) {
  return test_text("%s/%s", folder_of(step), name);
}

static int64_t newest(void) {
  lk_checkpoint checkpoint;
  expect_ok(lk_checkpoint_open_newest(test_path("run"), &checkpoint));
  lk_checkpoint_close(&checkpoint);
  return checkpoint.step;
}

static void expect_steps(const char *want) {
  int64_t *steps = NULL;
  int count = 0;
  expect_ok(lk_checkpoint_list(test_path("run"), &steps, &count));
  lk_text got = {0};
  for (int i = 0; i < count; i++)
    lk_text_add(&got, " ", "%" PRId64, steps[i]);
  free(steps);
  assert_string_equal(got.text, want);
  expect(!lk_exists(test_path("run/checkpoints/partial")), "a partial folder is left");
}

static void newest_checkpoint_is_found_by_number(void **state) {
  assert_int_equal(newest(), 0);
  save(99999999);
  save(100000000);
  save(7);
  expect_ok(lk_make_folder(test_path("run/checkpoints/step-200000000.copy")));
  expect_ok(lk_make_folder(test_path("run/checkpoints/step-8")));
  expect_steps("100000000 99999999 7");
  assert_int_equal(newest(), 100000000);
  assert_string_equal(notices(), "");

  lk_checkpoint checkpoint;
  lk_tensor b;
  expect_ok(lk_checkpoint_open(test_path("run"), 7, &checkpoint));
  assert_int_equal(json_integer_value(json_object_get(checkpoint.state, "place")), 70);
  expect_ok(lk_safetensors_find(&checkpoint.files[LK_OPTIMIZER_FILE], "b", &LK_SHAPE(3), &b));
  expect_near(lk_get(&b, 2), 2.25, 0);
  lk_checkpoint_close(&checkpoint);
}

static void keep_last_notice(const char *message, void *context) {
  *(lk_path *)context = lk_path_of("%s", message);
}

static void expect_fallback_from_2_to_1(const char *culprit) {
  static lk_path notice;
  notice.text[0] = '\0';
  lk_set_notice_handler(keep_last_notice, &notice);
  int64_t step = newest();
  collect_notices();
  assert_int_equal(step, 1);
  expect_contains(notice.text, test_text("skipping %s:", folder_of(2)));
  expect_contains(notice.text, culprit);
}

static void any_damage_falls_back_to_the_previous_checkpoint(void **state) {
  save(1);
  save(2);
  for (size_t i = 0; i < LK_COUNT(checkpoint_files); i++) {
    const char *path = file_of(2, checkpoint_files[i]);
    lk_mapping whole = read_whole(path);
    for (size_t place = 0; place < whole.bytes; place++) {
      overwrite_flipped(path, whole, place);
      expect_fallback_from_2_to_1(path);
      overwrite(path, whole.data, place);
      expect_fallback_from_2_to_1(path);
    }
    expect_ok(lk_remove_tree(path));
    expect_fallback_from_2_to_1(path);
    overwrite(path, whole.data, whole.bytes);
    assert_int_equal(newest(), 2);
  }
}

static void renamed_checkpoint_is_skipped_and_then_replaced(void **state) {
  save(1);
  save(3);
  expect_ok(lk_rename_durably(folder_of(3), folder_of(2)));
  expect_fallback_from_2_to_1("holds another step");
  save(2);
  assert_int_equal(newest(), 2);
}

static void run_does_not_start_over_when_all_checkpoints_are_damaged(void **state) {
  lk_checkpoint checkpoint;
  save(1);
  expect_ok(lk_remove_tree(file_of(1, "state.json")));
  expect_refused(lk_checkpoint_open_newest(test_path("run"), &checkpoint), LK_INVALID,
                 "no whole checkpoint");
  expect_contains(lk_error_message(), folder_of(1));
}

static void checkpoint_of_a_newer_format_is_not_skipped(void **state) {
  lk_checkpoint checkpoint;
  save(1);
  save(2);
  write_newer_format(file_of(2, "state.json"));
  expect_refused(lk_checkpoint_open_newest(test_path("run"), &checkpoint), LK_UNSUPPORTED,
                 folder_of(2));
}

static void failed_read_leaves_no_checkpoint(void **state) {
  save(1);
  for (int read = 1; read <= 4; read++) {
    expect_refused(save_from(test_path("run"), 2, &(ramp){.failing_read = read}), LK_PEER_FAILED,
                   "a peer is gone");
    expect_steps("1");
  }
}

/* The limit on a file's size stands for a full disk: it stops the first file, or only the last. */
static void failed_write_leaves_no_checkpoint(void **state) {
  save(1);
  size_t tensor_bytes = read_whole(file_of(1, "model.safetensors")).bytes;
  size_t state_bytes = read_whole(file_of(1, "state.json")).bytes;
  expect(tensor_bytes < state_bytes, "state.json must be the largest file");
  struct rlimit usual;
  assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
  signal(SIGXFSZ, SIG_IGN);
  for (size_t limit = tensor_bytes - 1; limit <= tensor_bytes; limit++) {
    ramp values = {0};
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){limit, usual.rlim_max}), 0);
    lk_status status = save_from(test_path("run"), 2, &values);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
    expect_refused(status, LK_IO, (limit < tensor_bytes ? "model.safetensors" : "state.json"));
    expect_steps("1");
  }
}

static void folder_that_cannot_be_made_is_refused_by_cause(void **state) {
  expect(symlink("nowhere", test_path("link")) == 0, "cannot make a link");
  expect_refused(lk_make_folder(test_path("link")), LK_IO, "File exists");
}

static void leftover_partial_folder_is_ignored_and_removed(void **state) {
  save(1);
  save(2);
  expect_ok(lk_rename_durably(folder_of(2), test_path("run/checkpoints/partial")));
  overwrite(test_path("run/checkpoints/partial/stray"), "x", 1);
  assert_int_equal(newest(), 1);
  assert_string_equal(notices(), "");
  save(3);
  expect_steps("3 1");
  expect(!lk_exists(file_of(3, "stray")), "the leftover became part of a checkpoint");
}

static void retention_keeps_the_newest_up_to_the_step(void **state) {
  for (int step = 1; step <= 5; step++)
    save(step);
  expect_ok(lk_checkpoint_prune(test_path("run"), 4, 5, 5));
  expect_steps("5 4 3 2 1");
  /* Step 5 stands for a damaged checkpoint that the run fell back from: it takes no place. */
  expect_ok(lk_checkpoint_prune(test_path("run"), 3, 4, 2));
  expect_steps("5 4 3");
  save(6);
  expect_ok(lk_checkpoint_prune(test_path("run"), 4, 6, 2));
  expect_steps("6 4");
  expect_ok(lk_checkpoint_prune(test_path("run"), 4, 6, 1));
  expect_steps("6");
}

/* ---- The stored run. fixtures/README.md describes it. ---- */

enum { SAMPLES = 10, FEATURES = 4, STORED_STEP = 4, LAST_STEP = 9 };

static lk_data *stored_run_data(void) {
  static float x[SAMPLES * FEATURES];
  static int64_t label[SAMPLES];
  for (int i = 0; i < SAMPLES * FEATURES; i++)
    x[i] = (float)(i * i % 17 - 8) / 4;
  for (int i = 0; i < SAMPLES; i++)
    label[i] = i % 3;
  lk_data *data = NULL;
  expect_ok(lk_data_create(&data));
  expect_ok(lk_data_add_array(data, "x", LK_F32, LK_SHAPE(SAMPLES, FEATURES), x));
  expect_ok(lk_data_add_array(data, "label", LK_I64, LK_SHAPE(SAMPLES), label));
  return data;
}

static lk_settings *stored_run_settings(void) {
  static const char *const pairs[][2] = {
      {"optimizer", "adamw"}, {"lr", "0.05"}, {"weight-decay", "0.1"}, {"schedule", "cosine"},
      {"batch", "4"},         {"steps", "9"}, {"seed", "7"},           {"threads", "1"}};
  lk_settings *settings = NULL;
  expect_ok(lk_settings_create(&settings));
  for (size_t i = 0; i < LK_COUNT(pairs); i++)
    expect_ok(lk_settings_set(settings, pairs[i][0], pairs[i][1]));
  return settings;
}

typedef struct outcome {
  int64_t first_step;
  double losses[LAST_STEP + 1];
  float variances[5];
} outcome;

static outcome train(const lk_job *job) {
  lk_world *world = NULL;
  lk_trainer *trainer = NULL;
  expect_ok(lk_world_create(&world));
  expect_ok(lk_trainer_create(world, job, &trainer));
  const lk_progress *progress = lk_trainer_progress(trainer);
  outcome out = {.first_step = progress->step + 1};
  assert_int_equal(progress->total_steps, LAST_STEP);
  while (!progress->finished) {
    expect_ok(lk_trainer_step(trainer));
    out.losses[progress->step] = progress->loss;
  }
  expect_ok(lk_trainer_read(trainer, "norm.running_var", out.variances, LK_COUNT(out.variances)));
  lk_trainer_destroy(trainer);
  lk_world_destroy(world);
  return out;
}

static void copy_stored_file(const char *name) {
  const char *path = test_path(test_text("run/%s", name));
  lk_mapping file = read_whole(test_text(FIXTURES "/run-format-1/%s", name));
  expect_ok(lk_make_folder(lk_parent_of(path).text));
  overwrite(path, file.data, file.bytes);
}

static void stored_run_of_format_1_resumes(void **state) {
  copy_stored_file("run.json");
  copy_stored_file("initial.onnx");
  copy_stored_file("metrics.jsonl");
  for (size_t i = 0; i < LK_COUNT(checkpoint_files); i++)
    copy_stored_file(test_text("checkpoints/step-%08d/%s", STORED_STEP, checkpoint_files[i]));
  lk_data *data = stored_run_data();
  lk_settings *settings = stored_run_settings();
  lk_graph *graph = NULL;
  expect_ok(lk_graph_load(test_path("run/initial.onnx"), &graph));

  outcome unbroken = train(&(lk_job){.graph = graph, .data = data, .settings = settings});
  outcome resumed = train(&(lk_job){.data = data, .folder = test_path("run")});
  assert_int_equal(resumed.first_step, STORED_STEP + 1);
  for (int step = STORED_STEP + 1; step <= LAST_STEP; step++)
    expect_near(resumed.losses[step], unbroken.losses[step], 1e-5 * unbroken.losses[step]);
  for (size_t i = 0; i < LK_COUNT(resumed.variances); i++)
    expect_near(resumed.variances[i], unbroken.variances[i], 1e-5 * unbroken.variances[i]);
  assert_int_equal(newest(), LAST_STEP);
  lk_graph_destroy(graph);
  lk_settings_destroy(settings);
  lk_data_destroy(data);
}

int main(void) {
  collect_notices();
  const struct CMUnitTest tests[] = {
      TEST(safetensors_read_back_with_their_checksum),
      TEST(safetensors_of_every_float_type_are_read),
      TEST(wrong_safetensors_are_refused_by_cause),
      TEST(names_that_safetensors_cannot_hold_are_refused),
      TEST(sealed_json_reads_back_and_can_be_sealed_again),
      TEST(any_change_to_sealed_json_is_refused),
      TEST(newer_format_asks_for_a_newer_release),
      TEST(newest_checkpoint_is_found_by_number),
      TEST(any_damage_falls_back_to_the_previous_checkpoint),
      TEST(renamed_checkpoint_is_skipped_and_then_replaced),
      TEST(run_does_not_start_over_when_all_checkpoints_are_damaged),
      TEST(checkpoint_of_a_newer_format_is_not_skipped),
      TEST(failed_read_leaves_no_checkpoint),
      TEST(failed_write_leaves_no_checkpoint),
      TEST(folder_that_cannot_be_made_is_refused_by_cause),
      TEST(leftover_partial_folder_is_ignored_and_removed),
      TEST(retention_keeps_the_newest_up_to_the_step),
      TEST(stored_run_of_format_1_resumes),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
