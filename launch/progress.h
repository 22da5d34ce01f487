/* The progress line. It is whole lines that grow rarer, never redrawn: under mpirun, standard
 * output looks like a terminal even when it goes to a batch job's log. */
#ifndef LK_LAUNCH_PROGRESS_H
#define LK_LAUNCH_PROGRESS_H

#include <lockstep/lockstep.h>

/* The steps since the last line. Start with a zeroed one. */
typedef struct progress_printer {
  int64_t steps, samples;
  double loss_sum, seconds, total_seconds;
} progress_printer;

void print_progress(progress_printer *printer, const lk_progress *progress);
void print_evaluation(const lk_evaluation *evaluation);

#endif
