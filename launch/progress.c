#include "launch/progress.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>

/* The gap between lines is a tenth of the time so far, within these limits. */
static const double shortest_gap = 1;
static const double longest_gap = 60;

static void print_line(const progress_printer *printer, const lk_progress *progress) {
  double steps = (double)printer->steps;
  long long left = llround(
      fmin(printer->seconds / steps * (double)(progress->total_steps - progress->step), 1e15));
  int width = snprintf(NULL, 0, "%" PRId64, progress->total_steps);
  printf("step %*" PRId64 "/%" PRId64
         "  loss %.4f  lr %.2e  %.*f samples/s  %lld:%02lld:%02lld left\n",
         width, progress->step, progress->total_steps, printer->loss_sum / steps,
         progress->learning_rate, (double)printer->samples < 100 * printer->seconds ? 1 : 0,
         (double)printer->samples / printer->seconds, left / 3600, left / 60 % 60, left % 60);
}

void print_evaluation(const lk_evaluation *evaluation) {
  printf("%" PRId64 " samples  loss %.4f", evaluation->samples, evaluation->loss);
  if (evaluation->has_accuracy) printf("  accuracy %.2f%%", 100 * evaluation->accuracy);
  printf("\n");
}

static void count_step(progress_printer *printer, const lk_progress *progress) {
  bool is_first = printer->total_seconds == 0;
  printer->steps++;
  printer->samples += progress->samples;
  printer->loss_sum += progress->loss;
  printer->seconds += progress->step_ms / 1e3;
  printer->total_seconds += progress->step_ms / 1e3;
  double gap = fmin(fmax(printer->total_seconds / 10, shortest_gap), longest_gap);
  if (is_first || progress->finished || printer->seconds >= gap) {
    print_line(printer, progress);
    *printer = (progress_printer){.total_seconds = printer->total_seconds};
  }
}

void print_progress(progress_printer *printer, const lk_progress *progress) {
  if (progress->samples) count_step(printer, progress);
  if (progress->evaluated) {
    printf("evaluation at step %" PRId64 ": ", progress->step);
    print_evaluation(&progress->evaluation);
  }
  if (progress->saved) printf("saved step %" PRId64 "\n", progress->saved_step);
  if (progress->save_ms > 0 && progress->saved_step < progress->step)
    printf("saving step %" PRId64 " in the background, after a pause of %.1f ms\n", progress->step,
           progress->save_ms);
  fflush(stdout);
}
