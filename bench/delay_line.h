/* Latency for the simulated hosts of tests/hosts.sh, on kernels that have no netem. */
#ifndef BENCH_DELAY_LINE_H
#define BENCH_DELAY_LINE_H

/* Puts a relay into each host's link, for the rest of the process's life. */
void start_delay_line(int hosts);

/* How long a packet takes from any host to any other. Change it only between jobs. */
void set_delay(double seconds);

#endif
