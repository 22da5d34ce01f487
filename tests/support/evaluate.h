/* Runs a graph by its reference kernels, and as a compiled plan. All results live in the test's
 * arena. */
#ifndef TESTS_SUPPORT_EVALUATE_H
#define TESTS_SUPPORT_EVALUATE_H

#include "executor/plan.h"
#include "ops/ops.h"
#include "tests/support/check.h"

enum { MOST_VALUES = 24 };

typedef struct value_list {
  int count;
  lk_binding items[MOST_VALUES];
} value_list;

/* Adds a value named "x" and its place, unless `name` is given. */
void add_value(value_list *list, const char *name, lk_tensor tensor);

/* NULL if the list has no such value. */
const lk_tensor *find_value(const value_list *list, const char *name);

/* A converted copy. */
lk_tensor as_dtype(const lk_tensor *tensor, lk_dtype dtype);

/* The list with its fp32 values in `dtype`. */
value_list converted(const value_list *list, lk_dtype dtype);

/* An empty graph in the test's arena. */
lk_graph *new_graph(void);

/* Adds an input for each value, and gives their ids. */
void add_inputs(lk_graph *g, const value_list *inputs, lk_value *ids);

/* The model for training, at the inputs' shapes. Gives the inputs a key for random ops. */
lk_graph *specialized(const lk_graph *model, value_list *inputs);

/* Replaces the results by the first one and then each float input's gradient; zeros where there is
 * none. The output's own gradient is a new input, with random values. */
void add_gradients(lk_graph *step, value_list *inputs);

value_list run_reference(const lk_graph *step, const value_list *inputs);

/* Holds the gradients of a step from add_gradients() against central differences, along one random
 * direction per float64 input, but for those in the bit mask `constants`. */
void expect_slopes(const lk_graph *step, const value_list *inputs, unsigned constants);

typedef struct backend_choice {
  lk_dtype precision;
  int threads;
  bool fuses; /* Whether epilogues and chains are fused. */
  size_t workspace_limit, large_workspace;
  /* Set by a run. */
  int slow_kernels;
  lk_text ops; /* Of the launches, between spaces. */
} backend_choice;

/* LOCKSTEP_TEST_DEVICE=cuda runs the tests on a GPU. */
bool tests_on_gpu(void);
bool runs_in(lk_dtype precision);
lk_panel_form tested_panel_form(lk_dtype precision);

/* In a low precision, float inputs are stored as such. The workspace starts full of NaN, and
 * LK_WEIGHTS holds the floats 0, 1, 2 and so on. */
value_list run_compiled(lk_graph *step, const value_list *inputs, backend_choice *choice);

/* Within `tolerance` times the largest wanted value of each tensor. */
void expect_same_tensor(const char *name, const lk_tensor *got, const lk_tensor *want,
                        double tolerance);
void expect_same_values(const value_list *got, const value_list *want, double tolerance);

/* The largest error, relative to its tensor's largest value, or to 1 where terms of that size
 * cancel. NaN counts as infinite. `*worst` gets that tensor's place. */
double gap_between(const value_list *got, const value_list *want, int *worst);

/* The one table of tolerances, for values against the float64 reference. */
double tolerance_of(lk_dtype precision);

#endif
