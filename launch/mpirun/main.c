/* `lockstep-mpirun`: starts the mpirun that an install or a wheel carries.
 *
 * On SIGINT or SIGTERM, Open MPI 5 gives the ranks a quarter of a second before it kills them,
 * which is too short for a save and has no setting. So mpirun runs as a child that has both signals
 * blocked, and gets SIGUSR1 in their place, which it passes on. It stays in our process group, so
 * it reads the terminal as ever. It unblocks all signals for the ranks. */
#include <errno.h>
#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { KILLED_BY = 128, ABORT_JOB = SIGHUP };

static _Noreturn void fail(const char *what) {
  fprintf(stderr, "lockstep-mpirun: %s: %s\n", what, strerror(errno));
  exit(1);
}

/* This program is ROOT/bin/mpirun. */
static void find_root(char root[PATH_MAX]) {
  if (!realpath("/proc/self/exe", root)) fail("/proc/self/exe");
  for (int level = 0; level < 2; level++) {
    char *slash = strrchr(root, '/');
    if (slash) *slash = '\0';
  }
}

static _Noreturn void become_mpirun(char **words, pid_t parent, sigset_t blocked) {
  char root[PATH_MAX];
  find_root(root);
  /* Open MPI has the folder where it was first installed compiled in. */
  setenv("OPAL_PREFIX", root, true);
  setenv("PRTE_PREFIX", root, true);
  setenv("PMIX_PREFIX", root, true);

  prctl(PR_SET_PDEATHSIG, ABORT_JOB);
  if (getppid() != parent) exit(1);
  sigaddset(&blocked, SIGINT);
  sigaddset(&blocked, SIGTERM);
  sigprocmask(SIG_SETMASK, &blocked, NULL);

  char program[PATH_MAX + sizeof "/libexec/mpirun"];
  snprintf(program, sizeof program, "%s/libexec/mpirun", root);
  words[0] = program;
  execv(program, words);
  fail(program);
}

/* Before mpirun has started a process, it may drop a signal that it should pass on. Where the
 * kernel does not list children, this is always true. */
static bool has_started_any(pid_t mpirun) {
  char pattern[64];
  snprintf(pattern, sizeof pattern, "/proc/%d/task/*/children", (int)mpirun);
  glob_t lists = {0};
  bool has_any = glob(pattern, 0, NULL, &lists) != 0;
  for (size_t i = 0; !has_any && i < lists.gl_pathc; i++) {
    FILE *list = fopen(lists.gl_pathv[i], "re");
    if (!list) continue;
    has_any = fgetc(list) != EOF;
    fclose(list);
  }
  globfree(&lists);
  return has_any;
}

/* Gives the child's exit status. A second SIGINT ends the job at once. A second SIGTERM does not,
 * as with the command. */
static int relay_signals(pid_t child, const sigset_t *awaited) {
  bool is_stopping = false;
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    int number = sigwaitinfo(awaited, NULL);
    if (number == SIGINT && is_stopping) {
      kill(child, ABORT_JOB);
    } else if (number == SIGINT || number == SIGTERM) {
      kill(child, SIGCONT); /* Suspended ranks cannot save. */
      kill(child, has_started_any(child) ? SIGUSR1 : ABORT_JOB);
      is_stopping = true;
    } else if (number > 0 && number != SIGCHLD) {
      kill(child, number);
    }
  }
  return WIFEXITED(status) ? WEXITSTATUS(status) : KILLED_BY + WTERMSIG(status);
}

int main(int count, char **words) {
  /* On SIGTSTP, mpirun suspends the ranks and not itself. If we stopped, the shell would take the
   * terminal back, and mpirun could hang in reading it. */
  static const int numbers[] = {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGCONT, SIGCHLD};
  sigset_t awaited;
  sigset_t blocked_before;
  sigemptyset(&awaited);
  for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++)
    sigaddset(&awaited, numbers[i]);
  signal(SIGCHLD, SIG_DFL); /* If it came ignored, the child's status would be lost. */
  sigprocmask(SIG_BLOCK, &awaited, &blocked_before);

  pid_t parent = getpid();
  pid_t child = fork();
  if (child < 0) fail("cannot start mpirun");
  if (child == 0) become_mpirun(words, parent, blocked_before);
  return relay_signals(child, &awaited);
}
