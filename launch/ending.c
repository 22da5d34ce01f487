#include "launch/ending.h"

#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

void print_error(const char *message) {
  static bool has_printed;
  flockfile(stderr);
  if (!has_printed) fprintf(stderr, "lockstep: %s\n", message);
  has_printed = true;
  funlockfile(stderr);
}

/* Of the file that the process runs, whatever link it was started by. */
static bool runs_program(pid_t process, const char *name) {
  char link[64];
  char path[PATH_MAX] = "";
  snprintf(link, sizeof link, "/proc/%d/exe", (int)process);
  const char *slash = readlink(link, path, sizeof path - 1) > 0 ? strrchr(path, '/') : NULL;
  return slash && strcmp(slash + 1, name) == 0;
}

/* Whether this process's parent is mpirun or a daemon of it, serving this one job on several hosts.
 * Open MPI 4 has no other kind. In 5, daemons that stay for further jobs name their jobs otherwise.
 */
static bool has_launcher_of_its_own(pid_t parent) {
  static const char own_job[] = "prterun-";
  const char *job = getenv("PMIX_NAMESPACE");
  const char *all = getenv("OMPI_COMM_WORLD_SIZE");
  const char *here = getenv("OMPI_COMM_WORLD_LOCAL_SIZE");
  if (!all || !here || strcmp(all, here) == 0) return false;
  if (runs_program(parent, "orterun") || runs_program(parent, "orted")) return true;
  if (!job || strncmp(job, own_job, strlen(own_job)) != 0) return false;
  return runs_program(parent, "prte") || runs_program(parent, "prterun") ||
         runs_program(parent, "prted");
}

/* The launcher removes Open MPI's shared memory, unless it is ended first. A rank has mapped that
 * of all the ranks on its host. */
static void remove_segments(void) {
  FILE *mappings = fopen("/proc/self/maps", "re");
  if (!mappings) return;
  for (char line[512]; fgets(line, sizeof line, mappings);) {
    line[strcspn(line, "\n")] = '\0';
    const char *path = strstr(line, " /dev/shm/sm_segment.");
    if (!path) path = strstr(line, " /dev/shm/vader_segment."); /* Open MPI 4. */
    if (path) unlink(path + 1);
  }
  fclose(mappings);
}

/* Across a cut link, Open MPI's launchers wait for each other until TCP gives up, a quarter of an
 * hour later. So a rank leaves a child behind, which ends the launcher if that does not end by
 * itself. The child is cloned directly, since fork() runs the libraries' handlers. */
static void see_launcher_off(void) {
  enum { MILLISECONDS_TO_END = 1500, MILLISECONDS_TO_OBEY = 300 };
  pid_t parent = getppid();
  if (!has_launcher_of_its_own(parent)) return;
  remove_segments();
  int launcher = (int)syscall(SYS_pidfd_open, parent, 0);
  if (launcher < 0 || syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0) != 0) return;

  /* The launcher waits for a rank's output to close, and signals its process group. */
  struct pollfd ended = {dup2(launcher, 0), POLLIN};
  syscall(SYS_close_range, 1, ~0U, 0);
  setsid();
  if (poll(&ended, 1, MILLISECONDS_TO_END) == 0) kill(parent, SIGTERM);
  if (poll(&ended, 1, MILLISECONDS_TO_OBEY) == 0) kill(parent, SIGKILL);
  _exit(EXIT_DONE);
}

void end_at_once(const char *message, bool reports, void *context) {
  if (reports) print_error(message);
  see_launcher_off();
  _exit(EXIT_FAILED);
}

int end_with(lk_status status) {
  if (status == LK_TIMEOUT) see_launcher_off();
  if (status == LK_TIMEOUT || status == LK_FAILED || status == LK_PEER_FAILED) _exit(EXIT_FAILED);
  if (status == LK_OK) return EXIT_DONE;
  if (status == LK_STOPPED) return EXIT_STOPPED;
  return status == LK_INVALID || status == LK_UNSUPPORTED ? EXIT_BAD_INPUT : EXIT_FAILED;
}
