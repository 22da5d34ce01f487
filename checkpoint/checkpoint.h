/* The checkpoints of a run: RUN/checkpoints/step-00000100/. Each is written under another name and
 * renamed once it is on the disk, so it is whole or absent. docs/runs.md has the format. */
#ifndef LK_CHECKPOINT_CHECKPOINT_H
#define LK_CHECKPOINT_CHECKPOINT_H

#include "checkpoint/safetensors.h"

typedef enum lk_checkpoint_file {
  LK_MODEL_FILE,
  LK_OPTIMIZER_FILE,
  LK_CHECKPOINT_FILES
} lk_checkpoint_file;

/* `sources` has one entry per file. `state` gains the step and the files' checksums, and becomes
 * state.json. With a NULL run, this only follows the writer's reads: see lk_safetensors_write(). */
lk_status lk_checkpoint_write(const char *run, int64_t step, const lk_tensor_source *sources,
                              json_t *state);

/* Of the checkpoints up to `step`, removes all but the newest `keep`. */
lk_status lk_checkpoint_prune(const char *run, int64_t step, int64_t keep);

/* The steps that have a checkpoint, whole or not, newest first. Free `*steps` with free(). */
lk_status lk_checkpoint_list(const char *run, int64_t **steps, int *count);

typedef struct lk_checkpoint {
  int64_t step;
  json_t *state;
  lk_safetensors files[LK_CHECKPOINT_FILES];
} lk_checkpoint;

/* Close it even if opening fails. `verify` reads every byte against its checksum. */
lk_status lk_checkpoint_open(const char *run, int64_t step, bool verify, lk_checkpoint *out);
void lk_checkpoint_close(lk_checkpoint *checkpoint);

/* The step of the newest whole checkpoint, with a notice for each newer one; 0 if there is no
 * checkpoint at all. If there are only damaged ones, that is an error. */
lk_status lk_checkpoint_find_newest(const char *run, int64_t *step);

#endif
