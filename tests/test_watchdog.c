/* The watchdog on one host: what it ends, whom it names, and what it leaves alone. Given arguments,
 * this program is a rank that misbehaves as they say. */
#include "collectives/survey.h"
#include "tests/support/faults.h"
#include "tests/support/models.h"

#include <glob.h>
#include <mpi.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define TRAIN "train @model.onnx --data @data --out @run --steps 3 "

/* ---- A rank ---- */

/* Well past the timeout, and the watchdog's slack. */
static const double slow_seconds = TEST_TIMEOUT + 1;
static const char *habit = "";

static bool does(const char *what, int rank) {
  const char *own = getenv("OMPI_COMM_WORLD_RANK");
  return strcmp(habit, what) == 0 && own && strtol(own, NULL, 10) == rank;
}

static void block_for_ever(void) {
  for (;;)
    pause();
}

/* These two take the place of the libraries' own. */
int MPI_Init_thread(int *count, char ***words, int required, int *provided) {
  if (does("stalls-in-mpi", 1)) block_for_ever();
  return PMPI_Init_thread(count, words, does("funnels", 1) ? MPI_THREAD_FUNNELED : required,
                          provided);
}

static atomic_bool next_sync_is_slow;

int fsync(int fd) {
  if (atomic_exchange(&next_sync_is_slow, false)) usleep((useconds_t)(1e6 * slow_seconds));
  return (int)syscall(SYS_fsync, fd);
}

static void compute_for(double seconds) {
  for (double began = lk_seconds(); lk_seconds() - began < seconds;)
    continue;
}

static void misbehave_after(int64_t step) {
  if (step == 2 && does("sleeps", 1)) block_for_ever();
  if (step == 0 && does("is-slow", 1)) compute_for(slow_seconds);
  if (step == 2 && does("is-slow", 0)) next_sync_is_slow = true;
}

static void end_rank(const char *message, bool reports, void *context) {
  if (reports) fprintf(stderr, "lockstep: %s\n", message);
  _exit(1);
}

static void tell(const char *message, void *context) {
  printf("%s\n", message);
}

static lk_status train(lk_world *world, char **paths) {
  lk_graph *graph = NULL;
  lk_data *data = NULL;
  lk_trainer *trainer = NULL;
  LK_TRY(lk_graph_load(paths[0], &graph));
  LK_TRY(lk_data_create(&data));
  LK_TRY(lk_data_add(data, paths[1]));
  lk_settings *settings = settings_of(test_text("--steps 3 --timeout %d", TEST_TIMEOUT));
  LK_TRY(lk_trainer_create(world, &(lk_job){graph, data, NULL, settings, paths[2]}, &trainer));
  while (!lk_trainer_progress(trainer)->finished) {
    misbehave_after(lk_trainer_progress(trainer)->step);
    LK_TRY(lk_trainer_step(trainer));
  }
  lk_trainer_destroy(trainer);
  return next_sync_is_slow ? lk_fail(LK_FAILED, "nothing was synced") : LK_OK;
}

static int be_a_rank(char **words) {
  habit = words[0];
  lk_world *world = NULL;
  lk_set_fatal_handler(end_rank, NULL);
  lk_set_notice_handler(tell, NULL);
  bool tests_start = strcmp(habit, "stalls-in-mpi") == 0;
  lk_status status =
      lk_world_create_within(tests_start ? TEST_TIMEOUT : LK_DEFAULT_TIMEOUT, &world);
  if (status == LK_OK) status = train(world, words + 1);
  if (status != LK_OK) end_rank(lk_error_message(), !world || lk_world_reports_errors(world), NULL);
  lk_world_destroy(world);
  return 0;
}

/* ---- Jobs ---- */

static void save_usual_job(void) {
  save_job(residual_net(lk_gelu), labelled_images(64));
}

static pid_t start_ranks(const char *what) {
  save_usual_job();
  launch_this_program();
  return start_lockstep(2, test_text("%s @model.onnx @data @run", what));
}

static void expect_named(outcome result, int rank, const char *what) {
  char host[HOST_NAME_MAX + 1] = "";
  gethostname(host, HOST_NAME_MAX);
  host[strcspn(host, ".")] = '\0'; /* The launcher may drop the domain. */
  expect_contains(result.errors, test_text("rank %d on %s", rank, host));
  expect_contains(result.errors, what);
  expect(count_of(result.errors, "lockstep: ") == 1, "it is not told once: %s", result.errors);
}

static void a_stopped_rank_is_named(void **state) {
  enum { RANKS = 3 };
  save_usual_job();
  for (int rank = 0; rank < (wants_long_form() ? RANKS : 1); rank++) {
    pid_t job = start_endless_job(RANKS, "");
    kill(process_of_rank(rank), SIGSTOP);
    expect_named(expect_prompt_end(job, test_text("SIGSTOP to rank %d", rank)), rank,
                 "has been silent for 2 s");
  }
}

static void a_rank_that_lives_but_stalls_is_named(void **state) {
  expect_named(wait_for_failure(start_ranks("sleeps")), 1,
               "has made no progress for 2 s. It is in work of its own at step 2, having reached "
               "collective ");
}

static void a_rank_that_never_reaches_mpi_is_named(void **state) {
  save_usual_job();
  expect_ok(lk_write_file(test_path("idle"), "", 0));
  pid_t job = start_lockstep(1, TRAIN "--timeout 2 : -np 1 tail -f @idle");
  expect_named(wait_for_failure(job), 1, "has been silent for 2 s at start-up");
}

static void a_rank_that_stalls_in_mpi_init_is_named(void **state) {
  if (!wants_long_form()) skip();
  outcome result = wait_for_failure(start_ranks("stalls-in-mpi"));
  expect_contains(result.errors, "lockstep: rank 1 on ");
}

static void a_long_first_step_and_a_slow_disk_are_no_fault(void **state) {
  outcome result = wait_for_lockstep(start_ranks("is-slow"));
  expect(result.status == 0, "it exited with %d: %s", result.status, result.errors);
  assert_int_equal(history_of("run").count, 3);
}

static void mpi_for_one_thread_trains_with_a_notice(void **state) {
  set_variable("LOCKSTEP_SHARED_MEMORY", "0");
  outcome result = wait_for_lockstep(start_ranks("funnels"));
  expect(result.status == 0, "it exited with %d: %s", result.status, result.errors);
  expect_contains(result.out, "there are no heartbeats");
}

static void a_job_that_is_suspended_as_a_whole_goes_on(void **state) {
  if (!wants_long_form()) skip();
  save_usual_job();
  pid_t job = start_endless_job(2, "");
  pid_t ranks[] = {process_of_rank(0), process_of_rank(1)};
  for (size_t i = 0; i < LK_COUNT(ranks); i++)
    kill(ranks[i], SIGSTOP);
  sleep(3 * TEST_TIMEOUT);
  for (size_t i = 0; i < LK_COUNT(ranks); i++)
    kill(ranks[i], SIGCONT);
  sleep(TEST_TIMEOUT);
  kill(ranks[0], SIGUSR1);
  outcome result = wait_for_lockstep(job);
  expect(result.status == 75, "it exited with %d: %s", result.status, result.errors);
}

static const char *first_line_of(const char *folder, const char *name) {
  enum { LINE_BYTES = 128 };
  char *line = test_memory(LINE_BYTES, 1);
  FILE *file = fopen(test_text("%s/%s", folder, name), "re");
  expect(file && fgets(line, LINE_BYTES, file), "cannot read %s/%s", folder, name);
  fclose(file);
  return line;
}

static double watchdog_seconds(pid_t process) {
  glob_t threads = {0};
  expect(glob(test_text("/proc/%d/task/*", process), 0, NULL, &threads) == 0, "it has ended");
  double nanoseconds = 0;
  for (size_t i = 0; i < threads.gl_pathc; i++)
    if (strcmp(first_line_of(threads.gl_pathv[i], "comm"), "watchdog\n") == 0)
      nanoseconds += strtod(first_line_of(threads.gl_pathv[i], "schedstat"), NULL);
  globfree(&threads);
  return nanoseconds / 1e9;
}

/* With nine ranks, rank 0 has as many children as any rank of any job. */
static void watching_takes_little_of_a_core(void **state) {
  enum { SECONDS = 10 };
  if (!wants_long_form()) skip();
  save_usual_job();
  pid_t job = start_endless_job(9, "--timeout 60");
  pid_t first = process_of_rank(0);
  double before = watchdog_seconds(first);
  sleep(SECONDS);
  double share = (watchdog_seconds(first) - before) / SECONDS;
  print_message("rank 0's watching takes %.2f%% of a core\n", 100 * share);
  expect(share > 0 && share < 0.01, "that is too much");
  kill(first, SIGTERM);
  wait_for_failure(job);
}

static void expect_difference(const char *arguments, const char *field) {
  outcome result = run_lockstep(1, test_text(TRAIN ": -np 1 lockstep %s", arguments));
  expect(result.status == 2, "it exited with %d: %s", result.status, result.errors);
  expect_contains(result.errors, test_text("rank 1 differs from rank 0 in %s", field));
  expect(!lk_exists(test_path("run/metrics.jsonl")), "a step was taken");
}

static void ranks_that_differ_are_named_with_the_field(void **state) {
  save_usual_job();
  expect_ok(lk_graph_save(se_resnext(lk_gelu), LK_FOR_TRAINING, test_path("other.onnx")));
  lk_graph *drifted = residual_net(lk_gelu);
  drifted->weights[0].data[0] += 1;
  expect_ok(lk_graph_save(drifted, LK_FOR_TRAINING, test_path("drifted.onnx")));
  samples other = labelled_images(64);
  lk_set(&other.x, 0, 7);
  write_npy(test_path("other/x.npy"), &other.x);
  write_npy(test_path("other/label.npy"), &other.labels);

  expect_difference(TRAIN "--bucket-mb 1", "--bucket-mb");
  expect_difference("train @other.onnx --data @data --out @run --steps 3", "the model");
  expect_difference("train @drifted.onnx --data @data --out @run --steps 3",
                    "the model's first weights");
  expect_difference("train @model.onnx --data @other --out @run --steps 3", "the data");
  expect_difference("eval @model.onnx --data @data", "the verb");
}

/* ---- Within this process ---- */

static void destroy_world(void *world) {
  lk_world_destroy(world);
}

static lk_world *world_within(double timeout) {
  lk_world *world = NULL;
  expect_ok(lk_world_create_within(timeout, &world));
  release_later(destroy_world, world);
  return world;
}

/* The clock here is made up: every look is a timeout after the last. */
static int timeouts_until_still(lk_world *world, lk_doing doing, bool computes) {
  LK_DOING(doing, "a test");
  lk_survey *survey = test_memory(1, sizeof *survey);
  int timeouts = 0;
  while (lk_take_survey(survey, world, world->timeout).still_seconds < world->timeout &&
         timeouts < 100) {
    timeouts++;
    for (clock_t began = clock(); computes && clock() - began < CLOCKS_PER_SEC / 20;)
      continue;
  }
  return timeouts;
}

static void slow_work_gets_ten_timeouts_and_no_more(void **state) {
  lk_world *world = world_within(2);
  assert_int_equal(timeouts_until_still(world, LK_WORKING, false), 1);
  assert_int_equal(timeouts_until_still(world, LK_WAITING, true), 1);
  assert_int_equal(timeouts_until_still(world, LK_CALLING, true), 1);
  assert_int_equal(timeouts_until_still(world, LK_FILING, false), 9);
  assert_int_equal(timeouts_until_still(world, LK_PREPARING, false), 9);
  assert_int_equal(timeouts_until_still(world, LK_WORKING, true), 9);
}

static int blamed(lk_sighting first, lk_sighting second) {
  second.rank = 1;
  lk_report one_way = {.suspect = first};
  lk_report other_way = {.suspect = second};
  lk_merge_reports(&one_way, &(lk_report){.suspect = second});
  lk_merge_reports(&other_way, &(lk_report){.suspect = first});
  if (one_way.is_tie && other_way.is_tie) return -1;
  assert_int_equal(one_way.suspect.rank, other_way.suspect.rank);
  return one_way.suspect.rank;
}

static void the_rank_that_holds_up_the_rest_is_blamed(void **state) {
  const lk_sighting waiting = {0, LK_WAITING, 5, 3};
  assert_int_equal(blamed(waiting, (lk_sighting){0, LK_WORKING, 5, 4}), 1);
  assert_int_equal(blamed(waiting, (lk_sighting){0, LK_WAITING, 4, 9}), 1);
  assert_int_equal(blamed(waiting, (lk_sighting){0, LK_WAITING, 5, 2}), 1);
  assert_int_equal(blamed(waiting, (lk_sighting){0, LK_CALLING, 5, 3}), 1);
  assert_int_equal(blamed(waiting, (lk_sighting){0, LK_CALLING, 5, 4}), 0);
  assert_int_equal(blamed(waiting, waiting), -1);
}

int main(int count, char **words) {
  if (count > 1) return be_a_rank(words + 1);
  const struct CMUnitTest tests[] = {
      TEST(a_stopped_rank_is_named),
      TEST(a_rank_that_lives_but_stalls_is_named),
      TEST(a_rank_that_never_reaches_mpi_is_named),
      TEST(a_rank_that_stalls_in_mpi_init_is_named),
      TEST(a_long_first_step_and_a_slow_disk_are_no_fault),
      TEST(mpi_for_one_thread_trains_with_a_notice),
      TEST(a_job_that_is_suspended_as_a_whole_goes_on),
      TEST(watching_takes_little_of_a_core),
      TEST(ranks_that_differ_are_named_with_the_field),
      TEST(slow_work_gets_ten_timeouts_and_no_more),
      TEST(the_rank_that_holds_up_the_rest_is_blamed),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
