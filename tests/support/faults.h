/* Faults in a running job, and what it leaves behind. A job's processes are those whose command
 * line names the test's folder, so no other process is ever touched. */
#ifndef TESTS_SUPPORT_FAULTS_H
#define TESTS_SUPPORT_FAULTS_H

#include "tests/support/command.h"

/* The --timeout of these tests, and how much longer a job may take to end. */
enum { TEST_TIMEOUT = 2, SECONDS_TO_END = 5 };

/* Whether LOCKSTEP_TEST_LONG asks for every case. */
bool wants_long_form(void);

/* Makes start_lockstep() run this test program in the command's place. */
void launch_this_program(void);

/* Starts a command that trains @run, and returns once it has taken a step. */
pid_t start_stepping(int ranks, const char *arguments);

/* Starts training @model.onnx without end, and returns once it has taken a step. */
pid_t start_endless_job(int ranks, const char *options);

/* The first gives 0 if the rank is not running, and the second fails. */
pid_t find_rank(int rank);
pid_t process_of_rank(int rank);

/* It leaves the job to be waited for. */
bool has_ended(pid_t job);

/* Waits for a job that must fail, and leave no process. */
outcome wait_for_failure(pid_t job);

/* The same for one that has just met a fault, and must end in time. */
outcome expect_prompt_end(pid_t job, const char *fault);

#endif
