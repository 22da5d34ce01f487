/* Training, evaluation and prediction. All of it is collective: see world.h. */
#ifndef LOCKSTEP_TRAIN_H
#define LOCKSTEP_TRAIN_H

#include <lockstep/data.h>
#include <lockstep/graph.h>
#include <lockstep/settings.h>
#include <lockstep/world.h>

/* lk_graph_load() on every process. Only rank 0 reads a run folder; all read an ONNX file. */
LK_API LK_MUST_USE lk_status lk_graph_load_on_all(lk_world *world, const char *path,
                                                  lk_graph **out);

typedef struct lk_trainer lk_trainer;

/* Where a trainer's batches come from. */
typedef enum lk_feeding {
  LK_FROM_DATA,     /* It draws them from the job's data. */
  LK_WHOLE_BATCHES, /* Each process gives lk_trainer_feed() the same, global batch. */
  LK_OWN_SHARES     /* Each gives its own samples, which may be none. In rank order, they are it. */
} lk_feeding;

/* What to train. The graph and the settings are copied; the world and the data must outlive the
 * trainer. */
typedef struct lk_job {
  /* NULL resumes the run in `folder`. */
  const lk_graph *graph;
  /* On a resume, NULL reopens the files that the run was started with. */
  const lk_data *data, *eval_data;
  /* NULL means the defaults; on a resume, the stored settings. */
  const lk_settings *settings;
  /* The run folder, on rank 0's host. NULL trains without writing anything. */
  const char *folder;
  /* If the trainer is fed, `data` is one typical batch, which is only checked and planned for. It
   * need not outlive lk_trainer_create(), and it decides the setting "batch". */
  lk_feeding feeding;
  /* For lk_trainer_fetch(), up to a NULL: names of outputs, of nodes or of ONNX values, and
   * "NAME.grad" for a parameter's gradient. May be NULL. */
  const char *const *fetches;
} lk_job;

/* Checks the model, data and settings against each other, and reserves all that a step needs.
 * Nothing is written unless they pass. A folder that holds a run is refused, unless `resume` is
 * set or the graph is NULL. Free `*out` with lk_trainer_destroy(), which accepts NULL, and waits
 * for a checkpoint that is being written. */
LK_API LK_MUST_USE lk_status lk_trainer_create(lk_world *world, const lk_job *job,
                                               lk_trainer **out);
LK_API void lk_trainer_destroy(lk_trainer *trainer);

typedef struct lk_evaluation {
  int64_t samples;
  double loss;
  bool has_accuracy;
  double accuracy; /* From 0 to 1. */
} lk_evaluation;

typedef struct lk_progress {
  int64_t step, total_steps; /* Steps done, and the length of the whole run. */
  bool finished;             /* At the end of the run, or at `stop-after`. */
  int64_t samples;           /* In this step's global batch. */
  double loss;               /* Of the global batch, before the update. */
  double learning_rate, step_ms;
  bool saved; /* The checkpoint of `saved_step` has become whole. */
  bool evaluated;
  lk_evaluation evaluation;
  double loss_scale;  /* 1, except in fp16. */
  bool skipped;       /* The gradients overflowed: the weights, moments and schedule held still. */
  int64_t saved_step; /* Of the newest whole checkpoint, or 0. */
  double save_ms;     /* How long training paused for checkpoints after this step. */
} lk_progress;

/* Where the run stands, and what its last step did. Not collective. */
LK_API const lk_progress *lk_trainer_progress(const lk_trainer *trainer);

/* Takes one step, then evaluates and saves if either is due. Call it until the progress says
 * `finished`. After any status but LK_OK the trainer takes no more steps. Checkpoints are written
 * while later steps run, except the last. If a stop cut an evaluation short, the first call after
 * the resume only makes up for that, and its progress has no samples. */
LK_API LK_MUST_USE lk_status lk_trainer_step(lk_trainer *trainer);

/* Takes all the steps that are left. `callback`, which may be NULL, is called after each, and may
 * use the trainer, except to step or destroy it. */
typedef void lk_step_callback(lk_trainer *trainer, const lk_progress *progress, void *context);
LK_API LK_MUST_USE lk_status lk_trainer_run(lk_trainer *trainer, lk_step_callback *callback,
                                            void *context);

/* Returns when the last step's checkpoint is whole. The job must have a folder. */
LK_API LK_MUST_USE lk_status lk_trainer_save(lk_trainer *trainer);

/* The model with its current weights, on every process: to save, score or predict with. Free `*out`
 * with lk_graph_destroy(). */
LK_API LK_MUST_USE lk_status lk_trainer_graph(lk_trainer *trainer, lk_graph **out);

/* Makes every process save after the same step and return LK_STOPPED. Not collective, and safe
 * in a signal handler. */
LK_API void lk_trainer_request_stop(lk_trainer *trainer);

/* Copies the current values of a parameter or buffer, which has `count` elements, on rank 0. */
LK_API LK_MUST_USE lk_status lk_trainer_read(lk_trainer *trainer, const char *name, float *out,
                                             size_t count);

/* One line on the device, replicas, threads and precision in use. Not collective. */
LK_API const char *lk_trainer_describe(const lk_trainer *trainer);

/* Scores each sample once, with dropout off and running statistics. For a graph loaded from a
 * run, settings that are not given are the run's loss and batch. */
LK_API LK_MUST_USE lk_status lk_evaluate(lk_world *world, const lk_graph *graph,
                                         const lk_data *data, const lk_settings *settings,
                                         lk_evaluation *out);

/* Rank 0 writes an .npz with one array per output, in sample order. */
LK_API LK_MUST_USE lk_status lk_predict(lk_world *world, const lk_graph *graph, const lk_data *data,
                                        const lk_settings *settings, const char *path);

/* The same with no sample axis: each array is fed once, whole, and every node runs as ONNX defines
 * it, in the training mode that it has itself. The world must be one process. */
LK_API LK_MUST_USE lk_status lk_predict_whole(lk_world *world, const lk_graph *graph,
                                              const lk_data *data, const lk_settings *settings,
                                              const char *path);

/* Describes an ONNX file or a run folder, and the step that would train it, as text or as JSON.
 * `data` may be NULL if only the batch dim is unknown. `dot_path`, unless it is NULL, gets the
 * graph before and after the passes as Graphviz DOT. A model with ops that are not supported fails,
 * and is still described. Not collective. Free `*out` with free(). */
LK_API LK_MUST_USE lk_status lk_inspect(const char *path, const lk_data *data,
                                        const lk_settings *settings, bool as_json,
                                        const char *dot_path, char **out);

/* Reads every byte of a run against its checksums, and fails with LK_INVALID if any part is
 * damaged. `handler`, which may be NULL, gets each part, with a `fault` of NULL if it is whole. Not
 * collective. */
typedef void lk_verdict_handler(const char *path, const char *fault, void *context);
LK_API LK_MUST_USE lk_status lk_verify_run(const char *folder, lk_verdict_handler *handler,
                                           void *context);

/* Writes a run's curves, time per op and replica, memory and checkpoints as one HTML page. The run
 * may still be going. Not collective. */
LK_API LK_MUST_USE lk_status lk_write_report(const char *folder, const char *path);

/* A line on each backend: what it found here, or why it cannot run. The text lasts until the
 * thread's next call. */
LK_API const char *lk_describe_backends(void);

#endif
