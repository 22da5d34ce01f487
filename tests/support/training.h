/* Training in this process, through the public API. Options are spelled as on the command line.
 * Everything lasts until the test ends. */
#ifndef TESTS_SUPPORT_TRAINING_H
#define TESTS_SUPPORT_TRAINING_H

#include "tests/support/notation.h"

/* The input is named "x", and its offsets and the labels may be zeroed. */
typedef struct samples {
  lk_tensor x, labels, offsets;
} samples;

samples samples_of(const char *x, const char *labels);
lk_data *data_of(samples set);
lk_settings *settings_of(const char *options);
lk_world *test_world(void);

lk_value parameter_of(lk_graph *g, const char *name, const char *tensor);

typedef struct history {
  int count;
  double *losses, *rates;
} history;

/* A NULL graph resumes the run in `folder`, which is otherwise optional. */
lk_trainer *start_training(const lk_graph *graph, samples set, const char *options,
                           const char *folder);
/* Takes all the steps that are left, and lets go of the run folder. */
history finish_training(lk_trainer *trainer);
lk_trainer *trained(const lk_graph *graph, samples set, const char *options);

/* In the first replica's first plan. */
int launches_of(const lk_trainer *trainer, const lk_op_def *op);

lk_tensor read_weight(lk_trainer *trainer, const char *name);
void expect_weight(lk_trainer *trainer, const char *name, const char *values);
/* Of all parameters and buffers, as in expect_same_values(). */
void expect_same_weights(lk_trainer *got, lk_trainer *want, double tolerance);
void expect_same_losses(history got, history want, double relative_tolerance);
/* Relative, over the steps that both have. */
double largest_gap(history got, history want);

#endif
