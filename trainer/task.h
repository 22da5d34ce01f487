/* A task: a model, a data set and what to do with them, checked against each other. */
#ifndef LK_TRAINER_TASK_H
#define LK_TRAINER_TASK_H

#include "data/data.h"
#include "data/sampler.h"
#include "runtime/graph.h"
#include "trainer/settings.h"

typedef enum lk_mode { LK_TRAINING, LK_SCORING, LK_PREDICTING } lk_mode;

/* The names of the inputs and results that a step adds to the model's. */
#define LK_LABEL_INPUT "lockstep.label"
#define LK_LOSS_SCALE_INPUT "lockstep.loss_scale"
#define LK_LOSS_RESULT "lockstep.loss"
#define LK_HITS_RESULT "lockstep.hits"

/* An input of the step, and the array that fills it. */
typedef struct lk_feed {
  const char *name;
  lk_type type; /* With any dim 0. */
  const lk_tensor *array;
} lk_feed;

typedef struct lk_task {
  const lk_graph *model;
  const lk_settings *settings;
  lk_mode mode;
  bool allows_mixing;

  lk_sampler sampler;
  int parts;          /* That a batch is cut into. */
  int64_t fixed_rows; /* The batch that the model was exported for, or 0 for any. */
  int input_count;
  lk_feed *inputs;
  const lk_tensor *labels; /* NULL if the loss needs none. */
  bool ignores_labels;     /* Whether any is LK_IGNORED_LABEL. */
  size_t targets;          /* The loss's terms per sample. */
  uint64_t fingerprint;    /* Of the arrays that it reads. */
} lk_task;

/* Fills in a task whose first three fields are set, for `replicas` in the job. Without data, it
 * only has shapes. Reports what is wrong with all the arrays at once. */
lk_status lk_task_init(lk_task *task, const lk_data *data, int replicas, lk_arena *arena);

/* A row count that shows all of the model's behaviour, and is cheap to plan. */
int64_t lk_probe_rows(const lk_task *task);

/* ---- step.c ---- */

/* The model alone, for `rows` samples. */
lk_status lk_build_forward(const lk_task *task, int64_t rows, lk_arena *arena, lk_graph **out);

/* What a loss asks of the labels, given the model's first output for `rows` samples. */
typedef struct lk_targets {
  lk_shape shape; /* Of one sample's. */
  size_t classes; /* 0 unless they are class numbers. */
} lk_targets;
lk_status lk_targets_of(const lk_task *task, const lk_graph *forward, int64_t rows,
                        lk_targets *out);

/* The whole local step: for training, with the sum of the losses and the gradients as results. */
lk_status lk_build_step(const lk_task *task, int64_t rows, lk_arena *arena, lk_graph **out);

#endif
