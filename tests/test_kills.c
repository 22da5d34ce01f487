/* SIGKILL at random moments, each followed by `train --resume`. LOCKSTEP_TEST_KILLS sets how many,
 * and LOCKSTEP_TEST_SEED picks other moments. */
#include "tests/support/faults.h"
#include "tests/support/models.h"

#include "runtime/random.h"

#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 2, STEPS = 120, KILLS_PER_RUN = 20, POLL_MICROSECONDS = 300 };

#define TRAIN                                                                                      \
  "train @model.onnx --data @data --batch 8 --steps 120 --lr 0.01 --schedule cosine --threads 1 "  \
  "--checkpoint-every 2 --keep 2 --eval-data @data --eval-every 7 --quiet --resume --out "

static struct tally {
  int kills, of_all, before_first, during_save, runs;
} tally;

static int number_from(const char *variable, int fallback) {
  const char *text = getenv(variable);
  return text ? (int)strtol(text, NULL, 10) : fallback;
}

static unsigned draw(unsigned limit) {
  static uint64_t count;
  uint64_t key = lk_random((uint64_t)number_from("LOCKSTEP_TEST_SEED", 0), 0);
  return (unsigned)(lk_random(key, count++) % limit);
}

/* Returns once the file has been written `times`, or the job has ended. */
static void wait_for_writes(pid_t job, const char *path, unsigned times) {
  struct stat before = {0};
  stat(path, &before);
  for (struct stat now; times && !has_ended(job); usleep(POLL_MICROSECONDS)) {
    if (stat(path, &now) != 0 || memcmp(&now.st_mtim, &before.st_mtim, sizeof now.st_mtim) == 0)
      continue;
    before = now;
    times--;
  }
}

/* Start-up takes far longer than a step or a save, so an even spread would hit little else. */
static void wait_for_moment(pid_t job) {
  unsigned phase = lk_exists(test_path("run")) ? draw(8) : 1;
  if (phase == 0) usleep(draw(300000));
  if (phase == 1) wait_for_writes(job, test_path("run/lock"), 1);
  if (phase > 1) wait_for_writes(job, test_path("run/metrics.jsonl"), 1 + draw(8));
  usleep(draw(5000));
}

/* Returns false if the run was finished first. */
static bool launch_and_kill(void) {
  pid_t job = start_lockstep(RANKS, TRAIN "@run");
  pid_t ranks[RANKS] = {0};
  for (int rank = 0; rank < RANKS; rank++)
    while (!(ranks[rank] = find_rank(rank)) && !has_ended(job))
      usleep(10 * POLL_MICROSECONDS);
  wait_for_moment(job);
  unsigned victim = draw(2 * RANKS);
  for (unsigned rank = 0; rank < RANKS && !has_ended(job); rank++)
    if (ranks[rank] && (victim == rank || victim >= RANKS)) kill(ranks[rank], SIGKILL);
  int status = 0;
  expect(waitpid(job, &status, 0) == job, "cannot wait for the job");
  const char *errors = text_of("stderr");
  expect(!strstr(errors, "skipping"), "a checkpoint was not whole: %s", errors);
  if (status == 0) return false;
  expect(WEXITSTATUS(status) == 128 + SIGKILL, "the job ended with status %x: %s", status, errors);
  tally.kills++;
  tally.of_all += victim >= RANKS;
  tally.before_first += !lk_exists(test_path("run/checkpoints"));
  tally.during_save += lk_exists(test_path("run/checkpoints/partial"));
  return true;
}

static void killed_runs_end_where_the_unbroken_run_does(void **state) {
  int wanted = number_from("LOCKSTEP_TEST_KILLS", wants_long_form() ? 1000 : 6);
  save_job(residual_net(lk_relu), labelled_images(27));
  lockstep_output(RANKS, TRAIN "@whole");
  for (; tally.kills < wanted; tally.runs++) {
    expect_ok(lk_remove_tree(test_path("run")));
    for (int i = 0; i < KILLS_PER_RUN && tally.kills < wanted && launch_and_kill();)
      i++;
    outcome last = run_lockstep(RANKS, TRAIN "@run");
    expect(last.status == 0 && !strstr(last.errors, "skipping"), "the resume failed: %s",
           last.errors);
    expect_same_checkpoint("run", "whole", STEPS);
    assert_int_equal(count_of(text_of("run/metrics.jsonl"), "eval_loss"), STEPS / 7 + 1);
    print_message("%d kills in %d runs: %d of all ranks, %d before the first checkpoint, %d with "
                  "one half written or removed\n",
                  tally.kills, tally.runs + 1, tally.of_all, tally.before_first, tally.during_save);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {TEST(killed_runs_end_where_the_unbroken_run_does)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
