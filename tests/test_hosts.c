/* Jobs across the simulated hosts of tests/hosts.sh: shared memory within a host, TCP between. */
#include "tests/support/faults.h"
#include "tests/support/hosts.h"
#include "tests/support/models.h"

#include <glob.h>
#include <signal.h>
#include <unistd.h>

enum { HOSTS = 4, SAMPLES = 38, STEPS = 30 };

/* ---- Results ---- */

static history losses_on(int ranks, const char *options) {
  return train_on_hosts(
      ranks, test_text("--batch 20 --steps %d --optimizer sgd --momentum 0.9 --lr 0.02 %s", STEPS,
                       options));
}

static void sixteen_ranks_on_four_hosts_match_one(void **state) {
  static const char *const recipes[] = {"--bucket-mb 0.002", "--strategy all-reduce --clip-norm 1",
                                        "--bucket-mb 0 --accumulate 2"};
  save_job(residual_net(lk_gelu), labelled_images(SAMPLES));
  use_hosts(HOSTS, 4);
  for (size_t i = 0; i < (wants_long_form() ? LK_COUNT(recipes) : 1); i++) {
    history want = losses_on(WITHOUT_MPIRUN, recipes[i]);
    history got = losses_on(4 * HOSTS, recipes[i]);
    expect_same_losses(got, want, 1e-4);
    print_message("the largest relative gap is %.2g\n", largest_gap(got, want));
  }
}

static history expect_traffic(const char *wire, double bytes_per_parameter) {
  double before = bytes_sent_by(2);
  history losses = losses_on(3, test_text("--checkpoint-every 0 --gradient-wire %s", wire));
  double sent = (bytes_sent_by(2) - before) / STEPS / WIDE_PARAMETERS;
  expect(sent > bytes_per_parameter && sent < 1.1 * bytes_per_parameter,
         "with %s, host2 sent %g bytes per parameter and step, and not %g", wire, sent,
         bytes_per_parameter);
  return losses;
}

/* host2 has one rank of three. It sends the other two's gradients, and its own fp32 weights. */
static void bf16_halves_the_gradients_on_the_wire(void **state) {
  save_wide_job();
  use_hosts(2, 2);
  history want = losses_on(WITHOUT_MPIRUN, "");
  expect_same_losses(expect_traffic("fp32", 2.0 / 3 * 4 + 1.0 / 3 * 4), want, 1e-5);
  history narrow = expect_traffic("bf16", 2.0 / 3 * 2 + 1.0 / 3 * 4);
  expect_same_losses(narrow, want, 1.0 / 256);
  print_message("bf16 moves the losses by %.2g\n", largest_gap(narrow, want));
}

/* The batch is large enough for a rank's rows to take several of its mailbox's slots. */
static void tables_send_only_the_rows_looked_up(void **state) {
  enum { BATCH = 200, LOOKUPS = 12, TABLE_BYTES = 2 * TABLE_ROWS * TABLE_WIDTH * 4 };
  const char *options = test_text(
      "--batch %d --steps %d --optimizer sgd --momentum 0.9 --lr 0.1 --checkpoint-every 0", BATCH,
      STEPS);
  use_hosts(2, 2);
  double sent[2];
  history losses[2];
  for (table_use use = LOOKED_UP; use <= COMPUTED; use++) {
    save_job(recommender(use), clicks(BATCH + 2));
    double before = bytes_sent_by(2);
    losses[use] = train_on_hosts(3, options);
    sent[use] = (bytes_sent_by(2) - before) / STEPS;
  }
  expect_same_losses(losses[LOOKED_UP], losses[COMPUTED], 1e-5);
  print_message("host2 sent %.0f bytes per step, and %.0f if dense\n", sent[0], sent[1]);
  double row_bytes = BATCH / 3.0 * LOOKUPS * (4 * TABLE_WIDTH + 8);
  expect(sent[COMPUTED] - sent[LOOKED_UP] > TABLE_BYTES - row_bytes, "the tables still travel");
}

/* ---- Faults ---- */

static size_t count_matches(const char *pattern) {
  glob_t found = {0};
  size_t count = glob(pattern, 0, NULL, &found) == 0 ? found.gl_pathc : 0;
  globfree(&found);
  return count;
}

/* The cluster has its own /dev/shm and processes: this one, and the shell that started it. */
static void expect_nothing_left(double fault_time) {
  while (count_matches("/proc/[0-9]*") > 2 || count_matches("/dev/shm/*") > 0) {
    expect(lk_seconds() - fault_time < TEST_TIMEOUT + SECONDS_TO_END,
           "%zu processes and %zu files in /dev/shm are left", count_matches("/proc/[0-9]*") - 2,
           count_matches("/dev/shm/*"));
    usleep(10000);
  }
}

static const char *errors_after_signal(int ranks, int rank, int signal) {
  pid_t job = start_endless_job(ranks, "");
  double fault_time = lk_seconds();
  kill(process_of_rank(rank), signal);
  const char *fault = test_text("SIG%s to rank %d of %d", sigabbrev_np(signal), rank, ranks);
  const char *errors = expect_prompt_end(job, fault).errors;
  expect_nothing_left(fault_time);
  return errors;
}

/* The long form has enough ranks for the heartbeats' tree to have a second level. */
static int ranks_per_host(void) {
  return wants_long_form() ? 3 : 2;
}

static int prepare_faults(void) {
  int hosts = wants_long_form() ? HOSTS : 2;
  save_job(residual_net(lk_gelu), labelled_images(SAMPLES));
  use_hosts(hosts, ranks_per_host());
  return hosts * ranks_per_host();
}

static void a_killed_rank_ends_the_job(void **state) {
  int ranks = prepare_faults();
  for (int rank = wants_long_form() ? 0 : ranks - 1; rank < ranks; rank++)
    expect_contains(errors_after_signal(ranks, rank, SIGKILL),
                    test_text("noticed that process rank %d ", rank));
}

static void a_stopped_rank_is_named(void **state) {
  int ranks = prepare_faults();
  for (int rank = 0; rank < ranks; rank++) {
    if (!wants_long_form() && rank != 2) continue;
    const char *errors = errors_after_signal(ranks, rank, SIGSTOP);
    expect_contains(errors, test_text("rank %d on host%d has been silent for 2 s", rank,
                                      1 + rank / ranks_per_host()));
    expect_contains(errors, " at step ");
    expect_contains(errors, " collective ");
    expect(count_of(errors, "lockstep: ") == 1, "it is not told once: %s", errors);
  }
}

/* A port that has left the bridge drops packets in silence, as a failed switch does. */
static void set_link(int host, bool is_whole) {
  run_command(test_text("ip link set port%d %s", host, is_whole ? "master switch" : "nomaster"));
}

static void a_cut_link_ends_the_job(void **state) {
  int ranks = prepare_faults();
  int hosts = ranks / ranks_per_host();
  for (int host = 2; host <= hosts; host++) {
    pid_t job = start_endless_job(ranks, "");
    double fault_time = lk_seconds();
    set_link(host, false);
    const char *errors = expect_prompt_end(job, test_text("cutting off host%d", host)).errors;
    expect_contains(errors, test_text(" on host%d has been silent", host));
    expect_nothing_left(fault_time);
    set_link(host, true);
  }
}

int main(void) {
  if (!is_on_simulated_hosts(HOSTS)) return 1;
  const struct CMUnitTest tests[] = {
      TEST(sixteen_ranks_on_four_hosts_match_one),
      TEST(bf16_halves_the_gradients_on_the_wire),
      TEST(tables_send_only_the_rows_looked_up),
      TEST(a_killed_rank_ends_the_job),
      TEST(a_stopped_rank_is_named),
      TEST(a_cut_link_ends_the_job),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
