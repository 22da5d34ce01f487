/* What must happen before the libraries start.
 *
 * An Open MPI that was built with UCX loads it with every process, and UCX then spends a third of a
 * second hooking the memory calls for a network. A job on one host has no use for that.
 *
 * OpenMP's threads spin for milliseconds before they sleep. On cores that other programs use too,
 * each kernel then waits a whole time slice for a thread that has lost its core.
 *
 * Only the environment can change either, and the C library takes up the environment that the
 * process came with after this code has run. So the command starts itself again. */
#include <stdbool.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

enum { MOST_VARIABLES = 4096 };

/* `start` is a name and "=". */
static const char *value_of(char **variables, const char *start) {
  for (; *variables; variables++)
    if (strncmp(*variables, start, strlen(start)) == 0) return *variables + strlen(start);
  return NULL;
}

static bool may_use_ucx(char **variables) {
  const char *all = value_of(variables, "OMPI_COMM_WORLD_SIZE=");
  const char *here = value_of(variables, "OMPI_COMM_WORLD_LOCAL_SIZE=");
  if (all && here) return strcmp(all, here) != 0 || value_of(variables, "OMPI_MCA_pml=");
  return all || value_of(variables, "PMIX_RANK=") || value_of(variables, "PMI_RANK=");
}

static void add_defaults(int count, char **words, char **variables) {
  char *extended[MOST_VARIABLES + 3] = {NULL};
  int added = 0;
  if (!value_of(variables, "UCX_MEM_EVENTS=") && !may_use_ucx(variables))
    extended[added++] = "UCX_MEM_EVENTS=no";
  if (!value_of(variables, "GOMP_SPINCOUNT=") && !value_of(variables, "OMP_WAIT_POLICY="))
    extended[added++] = "GOMP_SPINCOUNT=5000";
  /* A program that was handed to the loader by name has no base, and other words than it came with.
   */
  if (added == 0 || !getauxval(AT_BASE)) return;
  for (int i = 0; variables[i]; i++) {
    if (i == MOST_VARIABLES) return;
    extended[added + i] = variables[i];
  }
  /* If this fails, the job is only slower. */
  execve((const char *)getauxval(AT_EXECFN), words, extended); // NOLINT(performance-no-int-to-ptr)
}

#ifdef __GLIBC__ /* Others call it with no arguments, or not at all. */
__attribute__((section(".preinit_array"), used)) static void (*const first)(int, char **,
                                                                            char **) = add_defaults;
#endif
