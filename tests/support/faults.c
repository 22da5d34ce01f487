#include "tests/support/faults.h"

#include <glob.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { POLL_MICROSECONDS = 10000, SECONDS_TO_GIVE_UP = 120 };

bool wants_long_form(void) {
  return getenv("LOCKSTEP_TEST_LONG") != NULL;
}

void launch_this_program(void) {
  char path[PATH_MAX];
  expect(realpath("/proc/self/exe", path), "cannot find this program");
  set_variable("LOCKSTEP_TEST_COMMAND", path);
}

/* In a file of /proc that holds strings, each ended by a zero. */
static bool has_entry(long process, const char *file, const char *part, bool is_whole) {
  FILE *entries = fopen(lk_path_of("/proc/%ld/%s", process, file).text, "re");
  if (!entries) return false;
  char *entry = NULL;
  size_t room = 0;
  bool found = false;
  while (!found && getdelim(&entry, &room, '\0', entries) > 0)
    found = is_whole ? strcmp(entry, part) == 0 : strstr(entry, part) != NULL;
  free(entry);
  fclose(entries);
  return found;
}

/* A process of the job with that entry in its environment, or with any for NULL; 0 if none. */
static pid_t find_process(const char *variable) {
  glob_t all = {0};
  expect(glob("/proc/[0-9]*", GLOB_NOSORT, NULL, &all) == 0, "cannot list the processes");
  const char *folder = test_path("");
  long found = 0;
  for (size_t i = 0; !found && i < all.gl_pathc; i++) {
    long process = strtol(all.gl_pathv[i] + strlen("/proc/"), NULL, 10);
    if (has_entry(process, "cmdline", folder, false) &&
        (!variable || has_entry(process, "environ", variable, true)))
      found = process;
  }
  globfree(&all);
  return (pid_t)found;
}

pid_t find_rank(int rank) {
  return find_process(lk_path_of("OMPI_COMM_WORLD_RANK=%d", rank).text);
}

pid_t process_of_rank(int rank) {
  pid_t process = find_rank(rank);
  expect(process, "rank %d is not running: %s", rank, text_of("stderr"));
  return process;
}

bool has_ended(pid_t job) {
  siginfo_t facts = {0};
  return waitid(P_PID, (id_t)job, &facts, WEXITED | WNOHANG | WNOWAIT) != 0 || facts.si_pid != 0;
}

static void kill_job(void *unused) {
  for (pid_t process = 0; (process = find_process(NULL)); usleep(POLL_MICROSECONDS))
    kill(process, SIGKILL);
}

pid_t start_stepping(int ranks, const char *arguments) {
  const char *metrics = test_path("run/metrics.jsonl");
  struct stat before = {0};
  stat(metrics, &before);
  pid_t job = start_lockstep(ranks, arguments);
  release_later(kill_job, NULL);
  double began = lk_seconds();
  for (struct stat facts; stat(metrics, &facts) != 0 || facts.st_size <= before.st_size;
       usleep(POLL_MICROSECONDS))
    expect(!has_ended(job) && lk_seconds() - began < SECONDS_TO_GIVE_UP, "no step was taken: %s",
           text_of("stderr"));
  return job;
}

pid_t start_endless_job(int ranks, const char *options) {
  expect_ok(lk_remove_tree(test_path("run")));
  /* A resumed job takes the run's timeout only after start-up, which a busy machine drags out. */
  lockstep_output(WITHOUT_MPIRUN, test_text("train @model.onnx --data @data --out @run --steps "
                                            "1000000000 --stop-after 1 --timeout %d",
                                            TEST_TIMEOUT));
  return start_stepping(ranks, test_text("resume @run --quiet %s", options));
}

/* mpirun writes zeros into some of its messages. */
static const char *errors_as_text(void) {
  if (!text_of("stderr")[0]) return "";
  lk_mapping file = read_whole(test_path("stderr"));
  char *text = test_memory(file.bytes + 1, 1);
  for (size_t i = 0; i < file.bytes; i++)
    text[i] = (char)(file.data[i] ? file.data[i] : ' ');
  return text;
}

outcome wait_for_failure(pid_t job) {
  release_later(kill_job, NULL);
  for (double began = lk_seconds(); !has_ended(job) || find_process(NULL);
       usleep(POLL_MICROSECONDS))
    expect(lk_seconds() - began < SECONDS_TO_GIVE_UP, "the job hangs: %s", text_of("stderr"));
  int status = 0;
  expect(waitpid(job, &status, 0) == job && status != 0, "the job exited with 0");
  return (outcome){WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status),
                   text_of("stdout"), errors_as_text()};
}

outcome expect_prompt_end(pid_t job, const char *fault) {
  double began = lk_seconds();
  outcome result = wait_for_failure(job);
  double seconds = lk_seconds() - began;
  print_message("%s: the job ended after %.1f s\n", fault, seconds);
  expect(seconds < TEST_TIMEOUT + SECONDS_TO_END, "that is too late: %s", result.errors);
  return result;
}
