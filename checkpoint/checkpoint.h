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

lk_path lk_checkpoint_folder(const char *run, int64_t step);

/* `sources` has one entry per file. `state` gains the step and the files' checksums, and becomes
 * state.json. */
lk_status lk_checkpoint_write(const char *run, int64_t step, const lk_tensor_source *sources,
                              json_t *state);

/* Of the checkpoints up to `step`, removes all but the newest `keep`. `previous` is the whole one
 * before `step`: any between the two was skipped as damaged, and is removed too. */
lk_status lk_checkpoint_prune(const char *run, int64_t previous, int64_t step, int64_t keep);

/* The steps that have a checkpoint, whole or not, newest first. Free `*steps` with free(). */
lk_status lk_checkpoint_list(const char *run, int64_t **steps, int *count);

typedef struct lk_checkpoint {
  int64_t step;
  json_t *state;
  lk_safetensors files[LK_CHECKPOINT_FILES];
} lk_checkpoint;

/* Reads every byte against its checksum. Close it even if opening fails. */
lk_status lk_checkpoint_open(const char *run, int64_t step, lk_checkpoint *out);
void lk_checkpoint_close(lk_checkpoint *checkpoint);

/* Opens the newest whole checkpoint, with a notice for each newer one. Its step is 0 if there is no
 * checkpoint at all. If there are only damaged ones, that is an error. */
lk_status lk_checkpoint_open_newest(const char *run, lk_checkpoint *out);

#endif
