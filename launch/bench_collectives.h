#ifndef LK_LAUNCH_BENCH_COLLECTIVES_H
#define LK_LAUNCH_BENCH_COLLECTIVES_H

#include "launch/options.h"

/* Prints a row for each size, as text or as a line of JSON. */
lk_status bench_collectives(command *self);

#endif
