/* The command as a user meets it: its verbs, messages and exit statuses. */
#include "tests/support/command.h"
#include "tests/support/models.h"

#include <math.h>

#define TRAIN "train @model.onnx --data @data --out @run "

enum { SAMPLES = 21 };

static void save_usual_job(void) {
  save_job(residual_net(lk_relu), labelled_images(SAMPLES));
}

static void expect_failure(int ranks, const char *arguments, int status, const char *part) {
  outcome result = run_lockstep(ranks, arguments);
  expect(result.status == status, "`%s` exited with %d: %s", arguments, result.status,
         result.errors);
  expect_contains(result.errors, part);
  expect(count_of(result.errors, "lockstep: ") == 1, "there is not one message: %s", result.errors);
}

static void expect_bad_input(const char *arguments, const char *part) {
  expect_failure(WITHOUT_MPIRUN, arguments, 2, part);
  expect(!lk_exists(test_path("run")), "`%s` left a run behind", arguments);
}

static void wrong_usage_is_named(void **state) {
  static const char *const rows[][2] = {
      {"", "a verb is missing"},
      {"fit", "no verb 'fit'"},
      {"train @model.onnx --data @data", "--out is missing"},
      {TRAIN "--learning-rate 1", "--learning-rate: unknown option"},
      {TRAIN "--lr fast", "--lr fast: it must be a number"},
      {TRAIN "--lr nan", "--lr nan"},
      {TRAIN "--batch 0", "it must be at least 1"},
      {TRAIN "--optimizer lion", "one of sgd|adam|adamw"},
      {TRAIN "--steps 1 --epochs 1", "not both"},
      {TRAIN "--momentum 0.9", "need --optimizer sgd"},
      {TRAIN "--freeze nothing*", "matches no parameter"},
      {TRAIN "--freeze *", "nothing to train"},
      {TRAIN "--eval-every 5", "needs --eval-data"},
      {TRAIN "--loss mse", "'label' is [21]"},
      {TRAIN "extra", "one argument too many"},
      {"resume @data", "is not a run"},
      {"resume @data --lr 1", "--lr cannot change on a resume"},
      {"export @model.onnx -o @model.pt", "must end in .onnx or .safetensors"},
  };
  save_usual_job();
  for (size_t i = 0; i < LK_COUNT(rows); i++)
    expect_bad_input(rows[i][0], rows[i][1]);
}

static void bad_files_are_named(void **state) {
  static const char *const arrays[][3] = {
      {"x", "f32[21,3,8,9]", "'x' is [21,3,8,9], but the model takes [?,3,8,8]"},
      {"x", "f32[20,3,8,8]", "'label' has 21 samples, but 'x' has 20"},
      {"label", "i64[21]~4:4", "'label' holds 4 in sample 0, but the model's classes are 0 to 3"},
      {"label", "f32[21]~0.5:0.5", "'label' holds 0.5"},
      {"label", "f32[21,4]", "not one-hot rows"},
  };
  for (size_t i = 0; i < LK_COUNT(arrays); i++) {
    save_usual_job();
    lk_tensor array = parse_tensor(arrays[i][1]);
    write_npy(test_path(test_text("data/%s.npy", arrays[i][0])), &array);
    expect_bad_input(TRAIN, arrays[i][2]);
  }
  expect_ok(lk_remove_tree(test_path("data/label.npy")));
  expect_bad_input(TRAIN, "there is no array 'label'; the data has 'x'");
  expect_bad_input("train @absent.onnx --data @data --out @run", "absent.onnx: No such file");

  lk_mapping model = read_whole(test_path("model.onnx"));
  expect_ok(lk_write_file(test_path("model.onnx"), model.data, model.bytes / 2));
  expect_bad_input(TRAIN, "cut short");
}

static void many_ranks_give_one_message(void **state) {
  save_usual_job();
  expect_failure(3, TRAIN "--loss mse", 2, "'label' is [21]");
  expect_failure(2, TRAIN "--no-such-option", 2, "unknown option");
  expect_failure(1, TRAIN "--batch 8 : -np 1 lockstep " TRAIN "--batch 9", 2,
                 "rank 1 differs from rank 0 in --batch");
  expect(!lk_exists(test_path("run")), "a run was left behind");
}

static void a_run_is_never_overwritten(void **state) {
  save_usual_job();
  lockstep_output(WITHOUT_MPIRUN, TRAIN "--steps 4 --stop-after 2");
  const char *before = text_of("run/metrics.jsonl");
  expect_failure(WITHOUT_MPIRUN, TRAIN, 2, "holds a run already");
  expect_failure(WITHOUT_MPIRUN, TRAIN "--resume --lr 0.5", 2, "--lr cannot change on a resume");
  save_job(se_resnext(lk_relu), labelled_images(SAMPLES + 1));
  expect_failure(WITHOUT_MPIRUN, TRAIN "--resume", 2, "was started from another model");
  expect_failure(WITHOUT_MPIRUN, "resume @run", 2, "the data differs");
  assert_string_equal(text_of("run/metrics.jsonl"), before);

  save_usual_job();
  expect(rename(test_path("data"), test_path("moved")) == 0, "cannot move the data");
  expect_failure(WITHOUT_MPIRUN, "resume @run", 2, "if the run's data has moved, give --data");
  lockstep_output(WITHOUT_MPIRUN, "resume @run --data @moved");
  expect(history_of("run").count == 4, "the run did not finish");
}

static void a_loss_that_is_not_finite_keeps_the_last_checkpoint(void **state) {
  samples set = labelled_images(SAMPLES);
  lk_set(&set.x, lk_size(&set.x) - 1, NAN);
  save_job(residual_net(lk_relu), set);
  expect_failure(2, TRAIN "--batch 5 --no-shuffle --checkpoint-every 3 --epochs 2", 1,
                 "the loss of step 5 is NaN");
  expect(history_of("run").count == 4, "the failed step was recorded");
  write_npy(test_path("data/x.npy"), (lk_tensor[]){labelled_images(SAMPLES).x});
  expect(!strstr(lockstep_output(WITHOUT_MPIRUN, "eval @run --data @data"), "nan"),
         "the checkpoint is spoiled");
  expect(lk_exists(test_path("run/checkpoints/step-00000003")), "the checkpoint is gone");
}

static double accuracy_of(const lk_tensor *logits, const lk_tensor *labels) {
  size_t classes = (size_t)logits->type.shape.dims[1];
  double hits = 0;
  for (size_t row = 0; row < SAMPLES; row++) {
    size_t best = 0;
    for (size_t choice = 1; choice < classes; choice++)
      if (lk_get(logits, row * classes + choice) > lk_get(logits, row * classes + best))
        best = choice;
    hits += (int64_t)best == lk_get_integer(labels, row);
  }
  return hits / SAMPLES;
}

static void eval_predict_and_export_agree(void **state) {
  save_usual_job();
  const char *log = lockstep_output(2, TRAIN "--steps 12 --lr 0.02 --eval-data @data");
  expect(count_of(log, "step 12/12") == 1 && strstr(log, "samples/s"), "the progress is: %s", log);
  const char *score = lockstep_output(3, "eval @run --data @data --json --batch 5");
  const char *recorded = strrchr(text_of("run/metrics.jsonl"), '{');
  expect_near(number_in(score, "samples"), SAMPLES, 0);
  expect_near(number_in(score, "loss"), number_in(recorded, "eval_loss"), 1e-5);
  expect_near(number_in(score, "accuracy"), number_in(recorded, "eval_accuracy"), 0);

  lk_tensor logits = logits_of(WITHOUT_MPIRUN, "@run");
  samples set = labelled_images(SAMPLES);
  expect_near(accuracy_of(&logits, &set.labels), number_in(score, "accuracy"), 1e-9);
  lockstep_output(WITHOUT_MPIRUN, "export @run -o @trained.onnx");
  lk_tensor exported = logits_of(3, "@trained.onnx");
  expect_same_tensor("logits", &exported, &logits, tolerance_of(LK_F32));
}

static void exported_weights_start_another_run(void **state) {
  save_usual_job();
  lockstep_output(WITHOUT_MPIRUN, TRAIN "--steps 3 --lr 0.1");
  lockstep_output(WITHOUT_MPIRUN, "export @run -o @weights.safetensors");
  lockstep_output(WITHOUT_MPIRUN, "train @model.onnx --data @data --out @tuned --steps 1 --lr 0 "
                                  "--weights @weights.safetensors");
  lockstep_output(WITHOUT_MPIRUN, "resume @run --steps 4");
  /* Both see all samples; only the dropout masks differ. */
  double first = history_of("tuned").losses[0];
  history run = history_of("run");
  expect(fabs(first - run.losses[3]) < fabs(first - run.losses[0]) / 3,
         "the new run starts at %g, and the old went from %g to %g", first, run.losses[0],
         run.losses[3]);
}

static void a_damaged_model_in_a_run_is_refused(void **state) {
  save_usual_job();
  lockstep_output(WITHOUT_MPIRUN, TRAIN "--steps 2 --stop-after 1");
  lk_mapping model = read_whole(test_path("run/initial.onnx"));
  ((unsigned char *)model.data)[model.bytes / 2] ^= 1;
  expect_ok(lk_write_file(test_path("run/initial.onnx"), model.data, model.bytes));
  expect_failure(WITHOUT_MPIRUN, "resume @run", 2, "initial.onnx is damaged");
  expect_failure(WITHOUT_MPIRUN, "eval @run --data @data", 2, "initial.onnx is damaged");
}

static void predict_leaves_its_data_alone(void **state) {
  save_usual_job();
  logits_of(WITHOUT_MPIRUN, "@model.onnx");
  expect_failure(WITHOUT_MPIRUN, "predict @model.onnx --data @data --data @out.npz -o @out.npz", 2,
                 "is the data");
}

static void quiet_is_quiet_and_help_helps(void **state) {
  save_usual_job();
  assert_string_equal(lockstep_output(2, TRAIN "--quiet"), "");
  expect_contains(lockstep_output(WITHOUT_MPIRUN, "--help"), "resume");
  expect_contains(lockstep_output(WITHOUT_MPIRUN, "help"), "resume");
  expect_contains(lockstep_output(WITHOUT_MPIRUN, "train --help"), "--clip-norm");
  expect_contains(lockstep_output(WITHOUT_MPIRUN, "--version"), lk_version());
}

static void a_rank_that_finds_no_others_does_not_train_alone(void **state) {
  save_usual_job();
  set_variable("OMPI_COMM_WORLD_SIZE", "2");
  set_variable("OMPI_COMM_WORLD_LOCAL_SIZE", "2");
  set_variable("LSAN_OPTIONS", "detect_leaks=0"); /* Open MPI has some. */
  expect_failure(WITHOUT_MPIRUN, TRAIN, 2, "one of 2, but MPI finds no others");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(wrong_usage_is_named),
      TEST(bad_files_are_named),
      TEST(many_ranks_give_one_message),
      TEST(a_run_is_never_overwritten),
      TEST(a_loss_that_is_not_finite_keeps_the_last_checkpoint),
      TEST(eval_predict_and_export_agree),
      TEST(exported_weights_start_another_run),
      TEST(a_damaged_model_in_a_run_is_refused),
      TEST(predict_leaves_its_data_alone),
      TEST(quiet_is_quiet_and_help_helps),
      TEST(a_rank_that_finds_no_others_does_not_train_alone),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
