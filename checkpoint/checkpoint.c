#include "checkpoint/checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static const char *const file_names[LK_CHECKPOINT_FILES] = {"model.safetensors",
                                                            "optimizer.safetensors"};

lk_path lk_checkpoint_folder(const char *run, int64_t step) {
  return lk_path_of("%s/checkpoints/step-%08" PRId64, run, step);
}

/* One name serves every checkpoint on its way in or out, so a kill leaves at most one behind. */
static lk_path draft_of(const char *run) {
  return lk_path_of("%s/checkpoints/partial", run);
}

static lk_status write_files(const char *folder, const lk_tensor_source *sources, json_t *state) {
  json_t *checksums = json_object();
  LK_ALLOCATED(json_object_set_new(state, "files", checksums) == 0);
  for (int file = 0; file < LK_CHECKPOINT_FILES; file++) {
    uint64_t checksum = 0;
    LK_TRY(lk_safetensors_write(lk_path_of("%s/%s", folder, file_names[file]).text, &sources[file],
                                &checksum));
    LK_ALLOCATED(json_object_set_new(checksums, file_names[file], lk_json_hash(checksum)) == 0);
  }
  return LK_OK;
}

static lk_status commit(const char *run, int64_t step, json_t *state) {
  lk_path draft = draft_of(run);
  lk_path folder = lk_checkpoint_folder(run, step);
  LK_ALLOCATED(json_object_set_new(state, "step", json_integer(step)) == 0);
  LK_TRY(lk_json_write_sealed(lk_path_of("%s/state.json", draft.text).text, state));
  /* A run only gets to a step that has a checkpoint if that one was found damaged. */
  LK_TRY(lk_remove_tree(folder.text));
  return lk_rename_durably(draft.text, folder.text);
}

lk_status lk_checkpoint_write(const char *run, int64_t step, const lk_tensor_source *sources,
                              json_t *state) {
  lk_path draft = draft_of(run);
  LK_TRY(lk_remove_tree(draft.text));
  lk_status status = lk_make_folder(draft.text);
  if (status == LK_OK) status = write_files(draft.text, sources, state);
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

lk_status lk_checkpoint_prune(const char *run, int64_t previous, int64_t step, int64_t keep) {
  int64_t *steps = NULL;
  int count = 0;
  LK_TRY(lk_checkpoint_list(run, &steps, &count));
  lk_path draft = draft_of(run);
  lk_status status = LK_OK;
  for (int i = 0; status == LK_OK && i < count; i++) {
    bool was_skipped = steps[i] > previous && steps[i] < step;
    if (steps[i] > step || (!was_skipped && keep-- > 0)) continue;
    status = lk_rename_durably(lk_checkpoint_folder(run, steps[i]).text, draft.text);
    if (status == LK_OK) status = lk_remove_tree(draft.text);
  }
  free(steps);
  return status;
}

lk_status lk_checkpoint_open(const char *run, int64_t step, lk_checkpoint *out) {
  *out = (lk_checkpoint){.step = step};
  lk_path folder = lk_checkpoint_folder(run, step);
  LK_TRY(lk_json_read_sealed(lk_path_of("%s/state.json", folder.text).text, &out->state));
  LK_REQUIRE(json_integer_value(json_object_get(out->state, "step")) == step,
             "%s holds another step", folder.text);
  for (int i = 0; i < LK_CHECKPOINT_FILES; i++) {
    lk_safetensors *file = &out->files[i];
    file->path = lk_path_of("%s/%s", folder.text, file_names[i]);
    LK_TRY(lk_map_file(file->path.text, &file->file));
    const json_t *checksum = json_object_get(json_object_get(out->state, "files"), file_names[i]);
    LK_TRY(lk_require_checksum(checksum, file->file, file->path.text));
    LK_TRY(lk_safetensors_parse(file));
  }
  return LK_OK;
}

void lk_checkpoint_close(lk_checkpoint *checkpoint) {
  json_decref(checkpoint->state);
  checkpoint->state = NULL;
  for (int i = 0; i < LK_CHECKPOINT_FILES; i++)
    lk_safetensors_close(&checkpoint->files[i]);
}

/* A job that is running may remove one meanwhile, but only once it has written a newer. */
static lk_status open_first_whole(const char *run, const int64_t *steps, int count,
                                  lk_checkpoint *out, bool *is_outdated) {
  for (int i = 0; i < count; i++) {
    lk_status status = lk_checkpoint_open(run, steps[i], out);
    if (status == LK_OK) return LK_OK;
    lk_checkpoint_close(out);
    lk_path folder = lk_checkpoint_folder(run, steps[i]);
    *is_outdated = lstat(folder.text, &(struct stat){0}) != 0 && errno == ENOENT;
    if (status != LK_INVALID || *is_outdated) return status;
    if (i + 1 == count) return lk_context(status, "%s has no whole checkpoint", run);
    lk_notice("skipping %s: %s", folder.text, lk_error_message());
  }
  return LK_OK;
}

lk_status lk_checkpoint_open_newest(const char *run, lk_checkpoint *out) {
  enum { TRIES = 5 };
  lk_status status = LK_OK;
  bool is_outdated = true;
  for (int try = 0; is_outdated && try < TRIES; try++) {
    int64_t *steps = NULL;
    int count = 0;
    *out = (lk_checkpoint){0};
    is_outdated = false;
    LK_TRY(lk_checkpoint_list(run, &steps, &count));
    status = open_first_whole(run, steps, count, out, &is_outdated);
    free(steps);
  }
  return status;
}
