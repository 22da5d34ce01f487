/* The files of a run, other than its checkpoints. Only rank 0 touches them. */
#ifndef LK_TRAINER_RUN_FOLDER_H
#define LK_TRAINER_RUN_FOLDER_H

#include "checkpoint/json.h"
#include "trainer/events.h"

#include <lockstep/train.h>

#define LK_RUN_DESCRIPTION "run.json"
#define LK_RUN_MODEL "initial.onnx"
#define LK_RUN_METRICS "metrics.jsonl"

bool lk_run_exists(const char *folder);

/* Reads run.json. The caller owns `*out`. */
lk_status lk_run_read(const char *folder, json_t **out);

/* The graph with the weights that the run started from. */
lk_status lk_run_load_model(const char *folder, const json_t *description, lk_graph **out);

/* Collective. The other ranks get their own copy of the graph that rank 0 has loaded, or of its
 * JSON object. */
lk_status lk_run_spread_model(lk_world *world, const char *folder, lk_graph **graph);
lk_status lk_spread_json(lk_world *world, json_t **value);

/* Whether the metrics hold an evaluation at `step`. */
lk_status lk_run_was_evaluated(const char *folder, int64_t step, bool *out);

/* Refuses a folder that holds a run, or files that one would overwrite. */
lk_status lk_run_check_vacant(const char *folder);

/* A run that this process is writing. A zeroed one is closed. */
typedef struct lk_run {
  lk_path folder;
  FILE *lock, *metrics;
  lk_events events; /* If it is opened, it gets the metrics too. */
} lk_run;

/* Makes the folder if need be, and keeps other jobs out until this process closes it or dies. */
lk_status lk_run_lock(lk_run *run, const char *folder);

/* Stores the description, and the graph unless that is NULL. Drops the metrics after `step`. */
lk_status lk_run_begin(lk_run *run, json_t *description, const lk_graph *graph, int64_t step);

lk_status lk_run_log_step(lk_run *run, const lk_progress *progress);
lk_status lk_run_log_evaluation(lk_run *run, const lk_progress *progress);
/* Puts the metrics so far on the disk, as they must be before a checkpoint is. Any thread may. */
lk_status lk_run_sync(lk_run *run);

void lk_run_close(lk_run *run);

#endif
