/* For a program that runs under tests/hosts.sh. */
#ifndef TESTS_SUPPORT_HOSTS_H
#define TESTS_SUPPORT_HOSTS_H

#include "tests/support/command.h"

/* Whether it does, with at least that many hosts. If not, this prints how to start it. Nothing
 * below may be called then, since it would change the machine's own network. */
bool is_on_simulated_hosts(int count);

/* Gives mpirun the first hosts, which it fills in order, until the test ends. */
void use_hosts(int count, int ranks_each);

/* Runs a command, whose words are split at spaces. It must succeed. */
void run_command(const char *line);

/* Since the cluster was made, with headers. Not for host1, which holds the bridge. */
double bytes_sent_by(int host);

/* Trains @model.onnx on @data into a new @run. */
history train_on_hosts(int ranks, const char *options);

/* Writes a job of one square layer, whose gradients dwarf all other traffic. */
enum { WIDE_SIDE = 512, WIDE_PARAMETERS = WIDE_SIDE * (WIDE_SIDE + 1) };
void save_wide_job(void);

#endif
