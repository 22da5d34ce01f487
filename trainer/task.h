/* A task: a model, a data set and what to do with them, checked against each other. */
#ifndef LK_TRAINER_TASK_H
#define LK_TRAINER_TASK_H

#include "data/data.h"
#include "data/sampler.h"
#include "executor/passes/mixing.h"
#include "trainer/fetches.h"
#include "trainer/ragged.h"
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
  const lk_sequence_set *set; /* If it is ragged rows, or their offsets. */
  int64_t table_rows;         /* Of the shortest table that it indexes, or 0. */
} lk_feed;

/* What a loss asks of the labels, given the model's first output. */
typedef struct lk_targets {
  lk_shape shape; /* Of one sample's, or one ragged row's. */
  size_t classes; /* 0 unless they are class numbers. */
} lk_targets;

enum { LK_MAX_RAGGED_INPUTS = 256 };

typedef struct lk_task {
  /* Its maker's wishes. */
  bool is_fed;         /* Its data is one batch, and changes with each step. */
  bool is_repeat;      /* Its notices have been given for another. */
  lk_fetches *fetches; /* May be NULL. */

  const lk_graph *source, *model; /* As it was given, and as the task has adapted it. */
  const lk_settings *settings;
  lk_mode mode;
  json_t *classes; /* The names of images' classes, by number. The first task with any fills it. */

  const lk_data *data;
  const char *image_input; /* The one that takes the data's images, or NULL. */
  lk_image_recipe recipe;
  lk_sampler sampler;
  int parts;          /* That a batch is cut into. */
  int64_t fixed_rows; /* The batch that the model was exported for, or 0 for any. */
  int input_count;
  lk_feed *inputs;
  const lk_tensor *labels; /* NULL if the loss needs none. */
  bool ignores_labels;     /* Whether any is LK_IGNORED_LABEL. */
  lk_targets wanted;
  size_t targets;       /* The loss's terms per sample, or per row of ragged labels. */
  uint64_t fingerprint; /* Of the arrays that it reads. */

  int set_count;
  lk_sequence_set *sets;
  int64_t probe_rows;
  const lk_extent *probe_extents[LK_PROBES];
  const lk_sequence_set **output_sets; /* Per output: whose rows it has, or NULL. */
  const lk_node_sums *global_sums;
} lk_task;

static inline bool lk_has_own_loss(const lk_task *task) {
  return task->mode != LK_PREDICTING && task->settings->loss == LK_MODEL_LOSS;
}

/* What a step is built for. */
typedef struct lk_step_size {
  lk_batch_share share;
  const lk_extent *extents; /* Per sequence set. */
} lk_step_size;

/* Fills in a task that is set up to `classes`, for `replicas` in the job. Without data, it
 * only has shapes. Reports what is wrong with all the arrays at once. */
lk_status lk_task_init(lk_task *task, const lk_data *data, int replicas, lk_arena *arena);

/* Gives a fed task another batch, of the shapes that it was made for but for axis 0. */
lk_status lk_task_rebind(lk_task *task, const lk_data *batch);

/* For task.c, from sources.c: sets task->data, with any text or images as arrays. */
lk_status lk_adopt_data(lk_task *task, const lk_data *data, lk_arena *arena);

/* ---- probe.c ---- */

/* One of LK_PROBES sizes that show all of the model's behaviour, and are cheap to plan. */
lk_step_size lk_probe_size(const lk_task *task, int probe);

/* The set named by the first `length` characters of `name`, or NULL. */
lk_sequence_set *lk_find_sequences(const lk_task *task, const char *name, size_t length);

/* Checks the outputs, and settles how samples that mix are brought together. `*out` is the model
 * as it was, at the first probe size. */
lk_status lk_probe_model(lk_task *task, int replicas, lk_arena *arena, lk_arena *scratch,
                         lk_graph **out);

/* ---- step.c ---- */

/* Fails unless the model can take that many samples on one replica. */
lk_status lk_check_fixed_rows(const lk_task *task, int64_t rows);

/* The model alone. */
lk_status lk_build_forward(const lk_task *task, const lk_step_size *size, lk_arena *arena,
                           lk_graph **out);

lk_status lk_targets_of(const lk_task *task, const lk_graph *forward, lk_targets *out);

/* The whole local step: for training, with the sum of the losses and the gradients as results. */
lk_status lk_build_step(const lk_task *task, const lk_step_size *size, lk_arena *arena,
                        lk_graph **out);

#endif
