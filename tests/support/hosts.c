#include "tests/support/hosts.h"

#include "tests/support/models.h"

#include <errno.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

bool is_on_simulated_hosts(int count) {
  const char *hosts = getenv("LOCKSTEP_SIMULATED_HOSTS");
  if (hosts && strtol(hosts, NULL, 10) >= count) return true;
  fprintf(stderr, "run this as: tests/hosts.sh %d %s\n", count, program_invocation_name);
  return false;
}

void use_hosts(int count, int ranks_each) {
  lk_text lines = {0};
  for (int host = 1; host <= count; host++)
    lk_text_add(&lines, "", "host%d slots=%d\n", host, ranks_each);
  expect_ok(lk_write_file(test_path("hosts"), lines.text, lines.length));
  set_variable("PRTE_MCA_prte_default_hostfile", test_path("hosts"));
  set_variable("OMPI_MCA_orte_default_hostfile", test_path("hosts")); /* Open MPI 4. */
}

void run_command(const char *line) {
  char **words = split_words(line);
  pid_t process = 0;
  int status = 0;
  expect(posix_spawnp(&process, words[0], NULL, NULL, words, environ) == 0 &&
             waitpid(process, &status, 0) == process && status == 0,
         "`%s` failed", line);
}

double bytes_sent_by(int host) {
  FILE *table = fopen("/proc/net/dev", "re");
  expect(table, "cannot read the links' counters");
  const char *name = test_text("port%d:", host);
  double bytes = -1;
  for (char line[512]; fgets(line, sizeof line, table);) {
    const char *row = strstr(line, name);
    if (row) bytes = strtod(row + strlen(name), NULL);
  }
  fclose(table);
  expect(bytes >= 0, "host%d has no link", host);
  return bytes;
}

history train_on_hosts(int ranks, const char *options) {
  expect_ok(lk_remove_tree(test_path("run")));
  outcome result =
      run_lockstep(ranks, test_text("train @model.onnx --data @data --out @run %s", options));
  /* mpirun itself may warn of a harmless race as it starts its daemons. */
  expect(result.status == 0 && !strstr(result.errors, "lockstep: "), "it exited with %d: %s",
         result.status, result.errors);
  return history_of("run");
}

void save_wide_job(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, WIDE_SIDE));
  lk_output(g, "logits", dense(g, "wide", x, WIDE_SIDE));
  save_job(g, samples_of(test_text("f32[40,%d]~-1:1", WIDE_SIDE), "i64[40]~0:9"));
}
