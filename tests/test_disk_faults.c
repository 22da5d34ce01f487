/* A run meets a failure at each call to the disk in turn, and a power cut before each. With an
 * argument, this program is one rank of a job that does the former. */
#include "tests/faults/disk.h"
#include "tests/support/faults.h"
#include "tests/support/models.h"

#include "checkpoint/checkpoint.h"
#include "collectives/world.h"

#include <errno.h>
#include <stdatomic.h>

/* Saves at step 2 and 4 in the background, and at 5 in the foreground. Each removes the last. */
#define OPTIONS                                                                                    \
  "--loss model --batch 3 --steps 5 --checkpoint-every 2 --keep 1 --threads 1 --resume"
enum { STEPS = 5, SAMPLES = 40, MOST_CUTS = 1000 };

static lk_world *world;
static lk_job job;
static _Atomic int64_t reported_step; /* The newest that the trainer has called saved. */

static void refuse_skipping(const char *message, void *context) {
  expect(!strstr(message, "skipping"), "%s", message);
}

static lk_status train(const char *folder) {
  lk_trainer *trainer = NULL;
  job.folder = folder;
  lk_status status = lk_trainer_create(world, &job, &trainer);
  while (status == LK_OK && !lk_trainer_progress(trainer)->finished) {
    status = lk_trainer_step(trainer);
    reported_step = lk_trainer_progress(trainer)->saved_step;
  }
  lk_trainer_destroy(trainer);
  return status;
}

static void train_unbroken(void) {
  world = test_world();
  job = (lk_job){sample_counter(SAMPLES), data_of(one_hot_samples(SAMPLES)), NULL,
                 settings_of(OPTIONS)};
  expect_ok(train(test_path("whole")));
}

/* No checkpoint is damaged, none that was reported is lost, and the run ends as if unbroken. */
static void expect_recovery(const char *run, int64_t least_step, const char *fault) {
  if (world->rank == 0) {
    lk_checkpoint newest;
    expect(lk_checkpoint_open_newest(test_path(run), &newest) == LK_OK, "after %s: %s", fault,
           lk_error_message());
    lk_checkpoint_close(&newest);
    expect(newest.step >= least_step, "%s lost the checkpoint of step %d", fault, (int)least_step);
  }
  expect(train(test_path(run)) == LK_OK, "after %s: %s", fault, lk_error_message());
  if (world->rank != 0) return;
  expect_same_checkpoint(run, "whole", STEPS);
  expect_ok(lk_verify_run(test_path(run), NULL, NULL));
}

/* Nothing depends on the lock's text, and the metrics are synced before they are closed. */
static bool is_harmless(const char *fault) {
  return (lk_ends_with(fault, "/lock") && !strstr(fault, "open ")) ||
         (strstr(fault, "close ") && lk_ends_with(fault, "metrics.jsonl"));
}

/* Returns false if the run made too few calls to meet the fault. */
static bool meet_fault(disk_fault fault) {
  expect_ok(lk_remove_tree(test_path("disk")));
  expect_ok(lk_make_folder(test_path("disk")));
  reported_step = 0;
  watch_disk(test_path("disk"), fault, NULL);
  lk_status status = train(test_path("disk/run"));
  const char *message = test_text("%s", lk_error_message());
  lk_path failed = lk_path_of("%s", stop_watching_disk());
  expect_ok(lk_world_broadcast(world, &failed, sizeof failed));
  if (status == LK_OK) {
    expect(!failed.text[0] || is_harmless(failed.text), "a failed %s went unnoticed", failed.text);
  } else {
    expect(failed.text[0] && strstr(message, "/disk") && strstr(message, strerror(fault.error)),
           "a failed %s was reported as: %s", failed.text, message);
  }
  expect_recovery("disk/run", reported_step, failed.text);
  return failed.text[0] != '\0';
}

/* The short form tries every `stride`th call. */
static void sweep(int error, int stride) {
  if (wants_long_form()) stride = 1;
  int faults[2] = {0};
  for (int thread = 0; thread < 2; thread++)
    while (meet_fault((disk_fault){faults[thread] * stride + 1, thread, error}))
      faults[thread]++;
  expect(faults[0] > 0 && faults[1] > 0, "one thread met no fault");
  if (world->rank == 0)
    printf("%s at %d calls, and at %d in the background\n", strerror(error), faults[0], faults[1]);
}

static void any_call_may_fail(void **state) {
  train_unbroken();
  sweep(ENOSPC, 1);
  sweep(EIO, 7);
}

static void all_ranks_learn_of_a_failed_call(void **state) {
  launch_this_program();
  print_message("%s", lockstep_output(wants_long_form() ? 3 : 2, "rank"));
}

static struct {
  lk_path folder;
  int count;
  int64_t reported_steps[MOST_CUTS];
} cuts;

static void cut_power(void) {
  for (power_cut kind = ONLY_SYNCED; kind < POWER_CUTS && cuts.count < MOST_CUTS; kind++) {
    cuts.reported_steps[cuts.count] = reported_step;
    copy_after_power_cut(kind, lk_path_of("%s/%d", cuts.folder.text, cuts.count++).text);
  }
}

static void the_power_may_fail_before_any_call(void **state) {
  train_unbroken();
  cuts.folder = lk_path_of("%s", test_path("cuts"));
  expect_ok(lk_make_folder(cuts.folder.text));
  expect_ok(lk_make_folder(test_path("disk")));
  reported_step = 0;
  watch_disk(test_path("disk"), (disk_fault){0}, cut_power);
  expect_ok(train(test_path("disk/run")));
  stop_watching_disk();
  expect(cuts.count < MOST_CUTS && cuts.reported_steps[cuts.count - 1] == STEPS,
         "the cuts do not cover the run");
  for (int cut = 0; cut < cuts.count; cut++)
    expect_recovery(test_text("cuts/%d/run", cut), cuts.reported_steps[cut],
                    test_text("a cut of kind %d at call %d", cut % POWER_CUTS, cut / POWER_CUTS));
  print_message("%d power cuts\n", cuts.count);
}

static void steps_go_on_while_the_disk_stands_still(void **state) {
  const char *options = "--loss model --batch 3 --steps 9 --checkpoint-every 4";
  expect_ok(lk_make_folder(test_path("disk")));
  watch_disk(test_path("disk"), (disk_fault){0}, NULL);
  hold_background(true);
  lk_trainer *trainer = start_training(sample_counter(SAMPLES), one_hot_samples(SAMPLES), options,
                                       test_path("disk/run"));
  for (int step = 1; step <= 7; step++)
    expect_ok(lk_trainer_step(trainer));
  int64_t saved_meanwhile = lk_trainer_progress(trainer)->saved_step;
  hold_background(false);
  finish_training(trainer);
  stop_watching_disk();
  assert_int_equal(saved_meanwhile, 0);
  /* The checkpoint has the weights of its own step, although it was written after step 7. */
  finish_training(start_training(sample_counter(SAMPLES), one_hot_samples(SAMPLES),
                                 test_text("%s --stop-after 4", options), test_path("stopped")));
  const char *state_file = "checkpoints/step-00000004/state.json";
  assert_string_equal(text_of(test_text("disk/run/%s", state_file)),
                      text_of(test_text("stopped/%s", state_file)));
}

int main(int count, char **words) {
  lk_set_notice_handler(refuse_skipping, NULL);
  if (count > 1) {
    train_unbroken();
    sweep(ENOSPC, 7);
    return clean_up(NULL);
  }
  const struct CMUnitTest tests[] = {
      TEST(any_call_may_fail),
      TEST(all_ranks_learn_of_a_failed_call),
      TEST(the_power_may_fail_before_any_call),
      TEST(steps_go_on_while_the_disk_stands_still),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
