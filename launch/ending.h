/* How the command ends on an error, also where the library cannot return one. */
#ifndef LK_LAUNCH_ENDING_H
#define LK_LAUNCH_ENDING_H

#include <lockstep/lockstep.h>

enum { EXIT_DONE = 0, EXIT_FAILED = 1, EXIT_BAD_INPUT = 2, EXIT_STOPPED = 75 };

/* Prints the first error of the process, from any thread, and drops later ones. */
void print_error(const char *message);

lk_fatal_handler end_at_once;

/* Returns the exit status, or leaves with it where the libraries' exit handlers could hang. */
int end_with(lk_status status);

#endif
