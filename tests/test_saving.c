/* Checkpoints as a user meets them: what they hold, which are kept, and what a resume refuses. With
 * an argument, this program is one rank of a job in which rank 1 drifts. */
#include "tests/support/evaluate.h"
#include "tests/support/faults.h"
#include "tests/support/models.h"

#include "trainer/trainer.h"

#include <math.h>
#include <unistd.h>

#define TRAIN "train @model.onnx --data @data --batch 8 --threads 1 "

static const char *checkpoint_file(const char *run, int step, const char *name) {
  return test_path(test_text("%s/checkpoints/step-%08d/%s", run, step, name));
}

static void flip_byte(const char *path, size_t from_end) {
  lk_mapping file = read_whole(path);
  ((unsigned char *)file.data)[file.bytes - from_end] ^= 1;
  expect_ok(lk_write_file(path, file.data, file.bytes));
}

static outcome expect_exit(const char *arguments, int status, const char *part) {
  outcome result = run_lockstep(WITHOUT_MPIRUN, arguments);
  expect(result.status == status, "`%s` exited with %d: %s", arguments, result.status,
         result.errors);
  expect_contains(result.errors, part);
  return result;
}

/* Its middle layer takes several pieces, and its first is left frozen by the tests. */
static lk_graph *wide_net(void) {
  lk_graph *g = new_graph();
  lk_value x = dense(g, "first", lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 5)), 701);
  x = dense(g, "middle", add_batch_norm(g, "norm", x), 800);
  lk_output(g, "logits", dense(g, "last", x, 3));
  return g;
}

static samples wide_samples(void) {
  return samples_of("f32[16,5]", "i64[16]~0:2");
}

/* Against the live weights, which come out by the other way. */
static void expect_saved_weights(lk_trainer *trainer, const char *run, int step,
                                 const lk_tensor *want) {
  const lk_graph *model = trainer->engine.model;
  lk_safetensors file;
  expect_ok(lk_safetensors_open(checkpoint_file(run, step, "model.safetensors"), &file));
  for (int i = 0; i < model->weight_count; i++) {
    lk_tensor got;
    expect_ok(lk_safetensors_find(&file, model->weights[i].name, &model->weights[i].shape, &got));
    expect(memcmp(got.data, want[i].data, lk_type_bytes(&got.type)) == 0, "'%s' differs",
           model->weights[i].name);
  }
  lk_safetensors_close(&file);
}

static void a_run_resumes_exactly_from_a_background_checkpoint(void **state) {
  static const char *const layouts[] = {"--replicas 1", "--replicas 2 --precision auto",
                                        "--replicas 2 --strategy all-reduce --bucket-mb 0"};
  for (size_t i = 0; i < LK_COUNT(layouts); i++) {
    const char *options =
        test_text("--batch 4 --steps 3 --checkpoint-every 1 --freeze first.* %s", layouts[i]);
    const char *run = test_text("run%zu", i);
    lk_trainer *whole = start_training(wide_net(), wide_samples(), options, test_path(run));
    expect_ok(lk_trainer_step(whole));
    const lk_graph *model = whole->engine.model;
    lk_tensor *after_one = test_memory((size_t)model->weight_count, sizeof *after_one);
    for (int weight = 0; weight < model->weight_count; weight++)
      after_one[weight] = read_weight(whole, model->weights[weight].name);
    expect(whole->saver.has_thread, "the save was not in the background");
    finish_training(whole);
    expect_saved_weights(whole, run, 1, after_one);

    for (int step = 2; step <= 3; step++)
      expect_ok(lk_remove_tree(checkpoint_file(run, step, "")));
    lk_trainer *resumed = start_training(NULL, wide_samples(), "", test_path(run));
    assert_int_equal(finish_training(resumed).count, 2);
    expect_same_weights(resumed, whole, 0);
  }
}

static void a_run_resumes_on_another_device(void **state) {
  if (!tests_on_gpu()) skip();
  const char *options = "--batch 8 --steps 6 --lr 0.01 --resume";
  samples set = labelled_images(24);
  finish_training(start_training(residual_net(lk_gelu), set, test_text("%s --device cpu", options),
                                 test_path("whole")));
  static const char *const launches[] = {"--device cpu --stop-after 2",
                                         "--device cuda --replicas 2 --stop-after 4",
                                         "--device cpu --replicas 3"};
  for (size_t i = 0; i < LK_COUNT(launches); i++)
    finish_training(start_training(residual_net(lk_gelu), set,
                                   test_text("%s %s", options, launches[i]), test_path("run")));
  expect_same_losses(history_of("run"), history_of("whole"), 1e-4);
}

static void only_rank_0_needs_the_run_folder(void **state) {
  const char *recipe = TRAIN "--steps 4 --checkpoint-every 1 --freeze first.*";
  save_job(wide_net(), wide_samples());
  set_variable("LOCKSTEP_SHARED_MEMORY", "0");
  lockstep_output(3, test_text("%s --out @whole", recipe));
  lockstep_output(1, test_text("%s --out @run --stop-after 3 : -np 2 lockstep %s --out @absent "
                               "--stop-after 3",
                               recipe, recipe));
  expect_ok(lk_remove_tree(checkpoint_file("run", 3, "")));
  expect_contains(lockstep_output(1, "resume @run : -np 2 lockstep resume @absent"),
                  "resuming after step 2");
  expect_same_checkpoint("run", "whole", 4);
  const char *split = lockstep_output(
      1, "eval @run --data @data --json : -np 1 lockstep eval @absent --data @data --json");
  double loss = number_in(lockstep_output(WITHOUT_MPIRUN, "eval @run --data @data --json"), "loss");
  expect_near(number_in(split, "loss"), loss, 1e-5 * loss);
  expect(!lk_exists(test_path("absent")), "another rank wrote");
}

static void four_ranks_resume_on_1_3_and_8(void **state) {
  static const int counts[] = {WITHOUT_MPIRUN, 3, 8};
  save_job(residual_net(lk_gelu), labelled_images(27));
  lockstep_output(4, TRAIN "--out @run --steps 40 --lr 0.01 --checkpoint-every 10 --keep 9");
  history unbroken = history_of("run");
  for (size_t i = 0; i < LK_COUNT(counts); i++) {
    for (int step = 20; step <= 40; step += 10)
      expect_ok(lk_remove_tree(checkpoint_file("run", step, "")));
    expect_contains(lockstep_output(counts[i], "resume @run"), "resuming after step 10");
    expect_same_losses(history_of("run"), unbroken, 1e-4);
    print_message("on %d rank(s), the largest relative gap is %.1e\n", LK_MAX(counts[i], 1),
                  largest_gap(history_of("run"), unbroken));
  }
}

/* The weights are finite at every step that is saved. After the last of them the loss is not. */
static void the_last_good_checkpoint_is_never_removed(void **state) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 5));
  lk_output(g, "logits", dense(g, "last", dense(g, "first", x, 4), 3));
  save_job(g, wide_samples());
  const char *recipe = TRAIN "--checkpoint-every 1 --keep 1 --weight-decay 0 --schedule step "
                             "--step-size 2 --gamma 1e33";
  expect_exit(test_text("%s --out @ended --steps 3", recipe), 0, "before it are kept");
  expect_exit(test_text("%s --out @failed --steps 9", recipe), 1, "the loss of step 4 is");
  for (int i = 0; i < 2; i++) {
    const char *run = i ? "failed" : "ended";
    expect(!lk_exists(checkpoint_file(run, 1, "")), "too many are kept");
    expect_ok(lk_remove_tree(checkpoint_file(run, 3, "")));
    const char *score =
        lockstep_output(WITHOUT_MPIRUN, test_text("eval @%s --data @data --json", run));
    expect(isfinite(number_in(score, "loss")), "the checkpoint that is left is spoiled");
  }
}

static void damage_is_named_and_passed_over(void **state) {
  save_job(residual_net(lk_relu), labelled_images(27));
  lockstep_output(WITHOUT_MPIRUN, TRAIN "--out @run --steps 6 --checkpoint-every 2");
  assert_int_equal(count_of(lockstep_output(WITHOUT_MPIRUN, "inspect @run --verify"), "whole"), 5);
  const char *good = text_of("run/checkpoints/step-00000006/state.json");
  flip_byte(checkpoint_file("run", 6, "optimizer.safetensors"), 1);
  flip_byte(checkpoint_file("run", 4, "state.json"), 50);
  outcome found =
      expect_exit("inspect @run --verify", 2, "step-00000006/optimizer.safetensors is damaged");
  expect_contains(found.errors, "step-00000004/state.json is damaged");
  assert_int_equal(count_of(found.out, "damaged"), 2);
  expect_contains(expect_exit("inspect @run --verify --json", 2, "damaged").out,
                  "\"whole\": false");

  outcome resumed = expect_exit("resume @run", 0, "step-00000006");
  assert_int_equal(count_of(resumed.errors, "skipping"), 2);
  assert_string_equal(text_of("run/checkpoints/step-00000006/state.json"), good);
  lockstep_output(WITHOUT_MPIRUN, "inspect @run --verify");
}

static void a_checkpoint_of_other_shapes_is_refused(void **state) {
  const char *options = "--loss model --steps 2 --stop-after 1";
  finish_training(start_training(sample_counter(3), one_hot_samples(3), options, test_path("a")));
  finish_training(start_training(sample_counter(4), one_hot_samples(4), options, test_path("b")));
  expect_ok(lk_remove_tree(test_path("a/checkpoints")));
  expect_ok(lk_rename_durably(test_path("b/checkpoints"), test_path("a/checkpoints")));
  const char *message = "holds 'w' as [4], but the model's is [3]";
  lk_job job = {.data = data_of(one_hot_samples(3)), .folder = test_path("a")};
  expect_refused(lk_trainer_create(test_world(), &job, &(lk_trainer *){NULL}), LK_INVALID, message);
  expect_refused(lk_verify_run(test_path("a"), NULL, NULL), LK_INVALID, message);
}

static void a_changed_model_or_data_set_is_named(void **state) {
  const char *again = TRAIN "--out @run --steps 9 --resume";
  samples set = labelled_images(600);
  save_job(residual_net(lk_relu), set);
  lockstep_output(WITHOUT_MPIRUN, test_text("%s --stop-after 1", again));
  save_job(residual_net(lk_sigmoid), set);
  expect_exit(again, 2, "is Sigmoid, and was Relu");
  lk_graph *nudged = residual_net(lk_relu);
  nudged->weights[lk_find_weight(nudged, "head.bias")].data[0] = 1;
  save_job(nudged, set);
  expect_exit(again, 2, "'head.bias' has other values");

  lk_set(&set.x, lk_size(&set.x) - 1, 7);
  save_job(residual_net(lk_relu), set);
  expect_exit(again, 2, "started on: 'x' has other values\n");
  save_job(residual_net(lk_relu), labelled_images(599));
  expect_exit("resume @run", 2, "'label' is int64[599], and was int64[600]");
  /* The same values in another type are the same data. */
  set = labelled_images(600);
  set.labels = as_dtype(&set.labels, LK_U8);
  save_job(residual_net(lk_relu), set);
  lockstep_output(WITHOUT_MPIRUN, again);
}

static void two_jobs_cannot_write_one_run(void **state) {
  lk_trainer *first = start_training(sample_counter(3), one_hot_samples(3),
                                     "--loss model --steps 2", test_path("run"));
  outcome second = expect_exit("resume @run", 2, "another job is writing");
  expect_contains(second.errors, test_text("process %d on ", (int)getpid()));
  assert_int_equal(finish_training(first).count, 2);
}

/* Flips the lowest bit of a weight after step 1, which must keep step 2 from being saved. */
static void drift(const char *layout, int rank, int replica, const char *culprit) {
  const char *options =
      test_text("--loss model --optimizer sgd --lr 0 --steps 3 --checkpoint-every 1 %s", layout);
  lk_graph *graph = sample_counter(8);
  graph->weights[0].data[0] = 1;
  lk_trainer *trainer = start_training(graph, one_hot_samples(8), options, test_path("run"));
  const lk_engine *engine = &trainer->engine;
  expect_ok(lk_trainer_step(trainer));
  lk_device *device = lk_state_device(&engine->state, replica);
  char *place = lk_state_address(&engine->state, replica, lk_weight_location(engine->layouts, 0));
  char lowest = 0;
  expect_ok(lk_copy_now(device, &lowest, place, 1));
  if (engine->world->rank == rank) lowest ^= 1;
  expect_ok(lk_copy_now(device, place, &lowest, 1));
  expect_refused(lk_trainer_step(trainer), LK_FAILED, test_text("of %s have drifted", culprit));
  expect_contains(lk_error_message(), "The newest checkpoint is that of step 1");
  expect(!lk_exists(checkpoint_file("run", 2, "")), "it was saved");
}

static void a_replica_that_drifts_is_named(void **state) {
  drift("--replicas 3 --strategy all-reduce", 0, 0, "replica 0 of rank 0");
}

static void a_rank_that_drifts_is_named(void **state) {
  launch_this_program();
  lockstep_output(3, "rank");
}

int main(int count, char **words) {
  if (count > 1) {
    drift("--strategy all-reduce", 1, 0, "rank 1");
    return clean_up(NULL);
  }
  const struct CMUnitTest on_any_device[] = {
      TEST(a_run_resumes_exactly_from_a_background_checkpoint),
      TEST(a_run_resumes_on_another_device),
      TEST(a_replica_that_drifts_is_named),
  };
  const struct CMUnitTest on_the_cpu[] = {
      TEST(only_rank_0_needs_the_run_folder),
      TEST(four_ranks_resume_on_1_3_and_8),
      TEST(the_last_good_checkpoint_is_never_removed),
      TEST(damage_is_named_and_passed_over),
      TEST(a_checkpoint_of_other_shapes_is_refused),
      TEST(a_changed_model_or_data_set_is_named),
      TEST(two_jobs_cannot_write_one_run),
      TEST(a_rank_that_drifts_is_named),
  };
  int failures = cmocka_run_group_tests(on_any_device, NULL, NULL);
  return failures + (tests_on_gpu() ? 0 : cmocka_run_group_tests(on_the_cpu, NULL, NULL));
}
