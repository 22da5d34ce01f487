/* Runs the built `lockstep` command. Arguments are split at spaces, and "@" stands for the test's
 * folder, as in "resume @run". */
#ifndef TESTS_SUPPORT_COMMAND_H
#define TESTS_SUPPORT_COMMAND_H

#include "tests/support/training.h"

#include <sys/types.h>

enum { WITHOUT_MPIRUN = 0 };

typedef struct outcome {
  int status;
  const char *out, *errors;
} outcome;

/* One at a time. */
pid_t start_lockstep(int ranks, const char *arguments);
outcome wait_for_lockstep(pid_t process);
outcome run_lockstep(int ranks, const char *arguments);

/* It must exit with 0 and write nothing to stderr. Returns its standard output. */
const char *lockstep_output(int ranks, const char *arguments);

/* The file @NAME. */
const char *text_of(const char *name);

/* Writes @model.onnx and @data. */
void save_job(const lk_graph *graph, samples set);

/* The steps in @RUN/metrics.jsonl, which must count up from 1. */
history history_of(const char *run);

/* The two runs' losses, and their checkpoints of `step`, bit for bit. */
void expect_same_checkpoint(const char *run, const char *other, int step);

/* A member of the JSON object in `text`. */
double number_in(const char *text, const char *key);

/* What `predict MODEL` gives for @data. `model` may have options after it. */
lk_tensor logits_of(int ranks, const char *model);

#endif
