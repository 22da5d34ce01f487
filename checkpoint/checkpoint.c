#include "checkpoint/checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static const char *const file_names[LK_CHECKPOINT_FILES] = {"model.safetensors",
                                                            "optimizer.safetensors"};

static lk_path folder_of(const char *run, int64_t step) {
  return lk_path_of("%s/checkpoints/step-%08" PRId64, run, step);
}

/* One name serves every checkpoint on its way in or out, so a kill leaves at most one behind. */
static lk_path draft_of(const char *run) {
  return lk_path_of("%s/checkpoints/partial", run);
}

static lk_status write_files(const char *folder, const lk_tensor_source *sources,
                             json_t *checksums) {
  char message[LK_MESSAGE_BYTES] = "";
  lk_status first = LK_OK;
  for (int file = 0; file < LK_CHECKPOINT_FILES && first != LK_TIMEOUT; file++) {
    uint64_t checksum = 0;
    lk_path path = lk_path_of("%s/%s", folder ? folder : "", file_names[file]);
    lk_status status = lk_safetensors_write(folder && first == LK_OK ? path.text : NULL,
                                            &sources[file], &checksum);
    if (status == LK_OK &&
        json_object_set_new(checksums, file_names[file], lk_json_hash(checksum)) != 0)
      status = lk_fail(LK_NO_MEMORY, "out of memory");
    if (first == LK_OK && status != LK_OK) {
      first = status;
      snprintf(message, sizeof message, "%s", lk_error_message());
    }
  }
  return first == LK_OK ? LK_OK : lk_fail(first, "%s", message);
}

static lk_status commit(const char *run, int64_t step, json_t *state) {
  lk_path draft = draft_of(run);
  lk_path folder = folder_of(run, step);
  LK_ALLOCATED(json_object_set_new(state, "step", json_integer(step)) == 0);
  LK_TRY(lk_json_write_sealed(lk_path_of("%s/state.json", draft.text).text, state));
  /* A run only gets to a step that has a checkpoint if that one was found damaged. */
  LK_TRY(lk_remove_tree(folder.text));
  return lk_rename_durably(draft.text, folder.text);
}

lk_status lk_checkpoint_write(const char *run, int64_t step, const lk_tensor_source *sources,
                              json_t *state) {
  json_t *checksums = json_object();
  LK_ALLOCATED(json_object_set_new(state, "files", checksums) == 0);
  if (!run) return write_files(NULL, sources, checksums);
  lk_path draft = draft_of(run);
  lk_status status = lk_remove_tree(draft.text);
  if (status == LK_OK) status = lk_make_folder(draft.text);
  lk_status written = write_files(status == LK_OK ? draft.text : NULL, sources, checksums);
  if (written != LK_OK) status = written;
  if (status == LK_OK) status = commit(run, step, state);
  if (status != LK_OK) {
    char message[LK_MESSAGE_BYTES];
    snprintf(message, sizeof message, "%s", lk_error_message());
    lk_remove_tree(draft.text);
    lk_set_message("%s", message);
  }
  return status;
}

static int64_t step_named(const char *name) {
  static const char prefix[] = "step-";
  if (strncmp(name, prefix, strlen(prefix)) != 0) return 0;
  int64_t step = strtoll(name + strlen(prefix), NULL, 10);
  char canonical[32];
  snprintf(canonical, sizeof canonical, "%s%08" PRId64, prefix, step);
  return strcmp(canonical, name) == 0 ? step : 0;
}

static int is_checkpoint(const struct dirent *entry) {
  return step_named(entry->d_name) > 0;
}

static int newest_first(const struct dirent **a, const struct dirent **b) {
  return step_named((*a)->d_name) < step_named((*b)->d_name) ? 1 : -1;
}

lk_status lk_checkpoint_list(const char *run, int64_t **steps, int *count) {
  *steps = NULL;
  *count = 0;
  lk_path folder = lk_path_of("%s/checkpoints", run);
  struct dirent **entries = NULL;
  int found = scandir(folder.text, &entries, is_checkpoint, newest_first);
  if (found < 0) return errno == ENOENT ? LK_OK : lk_fail_errno(LK_IO, "list", folder.text);
  *steps = lk_calloc((size_t)found, sizeof **steps);
  for (int i = 0; i < found; i++) {
    if (*steps) (*steps)[(*count)++] = step_named(entries[i]->d_name);
    free(entries[i]);
  }
  free((void *)entries);
  LK_ALLOCATED(*steps);
  return LK_OK;
}

lk_status lk_checkpoint_prune(const char *run, int64_t step, int64_t keep) {
  int64_t *steps = NULL;
  int count = 0;
  LK_TRY(lk_checkpoint_list(run, &steps, &count));
  lk_path draft = draft_of(run);
  lk_status status = LK_OK;
  for (int i = 0; status == LK_OK && i < count; i++) {
    if (steps[i] > step || keep-- > 0) continue;
    status = lk_rename_durably(folder_of(run, steps[i]).text, draft.text);
    if (status == LK_OK) status = lk_remove_tree(draft.text);
  }
  free(steps);
  return status;
}

lk_status lk_checkpoint_open(const char *run, int64_t step, bool verify, lk_checkpoint *out) {
  *out = (lk_checkpoint){.step = step};
  lk_path folder = folder_of(run, step);
  LK_TRY(lk_json_read_sealed(lk_path_of("%s/state.json", folder.text).text, &out->state));
  LK_REQUIRE(json_integer_value(json_object_get(out->state, "step")) == step,
             "%s holds another step", folder.text);
  for (int i = 0; i < LK_CHECKPOINT_FILES; i++) {
    lk_safetensors *file = &out->files[i];
    LK_TRY(lk_safetensors_open(lk_path_of("%s/%s", folder.text, file_names[i]).text, file));
    const json_t *checksum = json_object_get(json_object_get(out->state, "files"), file_names[i]);
    LK_REQUIRE(!verify || lk_json_is_hash(checksum, XXH3_64bits(file->file.data, file->file.bytes)),
               "%s is damaged: its checksum is wrong", file->path.text);
  }
  return LK_OK;
}

void lk_checkpoint_close(lk_checkpoint *checkpoint) {
  json_decref(checkpoint->state);
  checkpoint->state = NULL;
  for (int i = 0; i < LK_CHECKPOINT_FILES; i++)
    lk_safetensors_close(&checkpoint->files[i]);
}

lk_status lk_checkpoint_find_newest(const char *run, int64_t *step) {
  int64_t *steps = NULL;
  int count = 0;
  *step = 0;
  LK_TRY(lk_checkpoint_list(run, &steps, &count));
  lk_status status = LK_OK;
  for (int i = 0; i < count; i++) {
    lk_checkpoint checkpoint;
    status = lk_checkpoint_open(run, steps[i], true, &checkpoint);
    lk_checkpoint_close(&checkpoint);
    if (status == LK_OK) *step = steps[i];
    if (status != LK_INVALID) break;
    if (i + 1 < count)
      lk_notice("skipping %s: %s", folder_of(run, steps[i]).text, lk_error_message());
  }
  free(steps);
  return status == LK_INVALID ? lk_context(status, "%s has no whole checkpoint", run) : status;
}
