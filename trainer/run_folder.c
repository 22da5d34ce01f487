#include "trainer/run_folder.h"

#include "onnx/onnx.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/file.h>
#include <unistd.h>
#include <xxhash.h>

#define DESCRIPTION_FILE "run.json"
#define MODEL_FILE "initial.onnx"
#define METRICS_FILE "metrics.jsonl"

static lk_path file_in(const char *folder, const char *name) {
  return lk_path_of("%s/%s", folder, name);
}

bool lk_run_exists(const char *folder) {
  return lk_exists(file_in(folder, DESCRIPTION_FILE).text);
}

lk_status lk_run_read(const char *folder, json_t **out) {
  *out = NULL;
  LK_REQUIRE(lk_run_exists(folder), "%s is not a run: it has no " DESCRIPTION_FILE, folder);
  return lk_json_read_sealed(file_in(folder, DESCRIPTION_FILE).text, out);
}

static lk_status hash_file(const char *path, uint64_t *out) {
  lk_mapping file;
  LK_TRY(lk_map_file(path, &file));
  *out = XXH3_64bits(file.data, file.bytes);
  lk_unmap(&file);
  return LK_OK;
}

lk_status lk_run_load_model(const char *folder, const json_t *description, lk_graph **out) {
  lk_path path = file_in(folder, MODEL_FILE);
  LK_REQUIRE(lk_exists(path.text),
             "%s has no " MODEL_FILE ": repeat its `lockstep train` command with --resume", folder);
  /* A run that was killed while it stored the model has no checksum yet. */
  const json_t *checksum = json_object_get(description, "model_checksum");
  uint64_t hash = 0;
  LK_TRY(hash_file(path.text, &hash));
  LK_REQUIRE(!checksum || lk_json_is_hash(checksum, hash), "%s is damaged: its checksum is wrong",
             path.text);
  LK_TRY(lk_onnx_load(path.text, out));
  /* These were dealt with when the run started. */
  (*out)->objection = NULL;
  (*out)->remarks = NULL;
  return LK_OK;
}

lk_status lk_run_check_vacant(const char *folder) {
  static const char *const names[] = {MODEL_FILE, METRICS_FILE, "checkpoints"};
  LK_REQUIRE(!lk_run_exists(folder),
             "%s holds a run already: add --resume to go on with it, or choose another --out",
             folder);
  LK_REQUIRE(!lk_exists(folder) || lk_is_folder(folder), "%s is not a folder", folder);
  for (size_t i = 0; i < LK_COUNT(names); i++)
    LK_REQUIRE(!lk_exists(file_in(folder, names[i]).text),
               "%s is no run, but has a %s that one would overwrite: choose another --out", folder,
               names[i]);
  return LK_OK;
}

lk_status lk_run_lock(lk_run *run, const char *folder) {
  run->folder = lk_path_of("%s", folder);
  if (lk_make_folder(folder) != LK_OK) return LK_INVALID;
  lk_path path = file_in(folder, "lock");
  run->lock = fopen(path.text, "ae");
  if (!run->lock) return lk_fail_errno(LK_INVALID, "write", path.text);
  if (flock(fileno(run->lock), LOCK_EX | LOCK_NB) == 0) return LK_OK;
  LK_REQUIRE(errno != EWOULDBLOCK, "another job is writing %s", folder);
  lk_notice("%s cannot be locked on this file system: make sure that no other job writes it",
            folder);
  return LK_OK;
}

/* The length of the whole lines at the start that belong to steps up to `step`. */
static off_t length_up_to(FILE *metrics, int64_t step) {
  off_t length = 0;
  char *line = NULL;
  size_t room = 0;
  for (ssize_t bytes = 0; (bytes = getline(&line, &room, metrics)) > 0 && line[bytes - 1] == '\n';
       length += bytes) {
    json_t *row = json_loadb(line, (size_t)bytes, 0, NULL);
    json_int_t own = json_integer_value(json_object_get(row, "step"));
    json_decref(row);
    if (own > step) break;
  }
  free(line);
  return length;
}

lk_status lk_run_begin(lk_run *run, json_t *description, const lk_graph *graph, int64_t step) {
  lk_path description_file = file_in(run->folder.text, DESCRIPTION_FILE);
  lk_path model = file_in(run->folder.text, MODEL_FILE);
  if (step == 0) {
    /* The description comes first: from then on this is a run, which --resume can complete. */
    LK_TRY(lk_json_write_sealed(description_file.text, description));
    LK_TRY(lk_graph_save(graph, LK_FOR_TRAINING, model.text));
  }
  uint64_t checksum = 0;
  LK_TRY(hash_file(model.text, &checksum));
  LK_ALLOCATED(json_object_set_new(description, "model_checksum", lk_json_hash(checksum)) == 0);
  LK_TRY(lk_json_write_sealed(description_file.text, description));

  lk_path path = file_in(run->folder.text, METRICS_FILE);
  run->metrics = fopen(path.text, "a+e");
  if (!run->metrics || fseek(run->metrics, 0, SEEK_SET) != 0 ||
      ftruncate(fileno(run->metrics), length_up_to(run->metrics, step)) != 0 ||
      fseek(run->metrics, 0, SEEK_END) != 0)
    return lk_fail_errno(LK_IO, "write", path.text);
  return LK_OK;
}

static lk_status append_row(lk_run *run, json_t *row) {
  LK_ALLOCATED(row);
  bool written = json_dumpf(row, run->metrics, JSON_REAL_PRECISION(12)) == 0 &&
                 fputc('\n', run->metrics) != EOF && fflush(run->metrics) == 0;
  lk_status status =
      written ? LK_OK : lk_fail_errno(LK_IO, "write", file_in(run->folder.text, METRICS_FILE).text);
  json_decref(row);
  return status;
}

lk_status lk_run_log_step(lk_run *run, const lk_progress *progress) {
  /* JSON has no infinity: json_real() gives NULL for it, which "o?" writes as null. */
  return append_row(
      run, json_pack("{s:I, s:f, s:o?, s:f, s:o*, s:o*}", "step", (json_int_t)progress->step,
                     "loss", progress->loss, "lr", json_real(progress->learning_rate), "step_ms",
                     progress->step_ms, "loss_scale",
                     progress->loss_scale != 1 ? json_real(progress->loss_scale) : NULL, "skipped",
                     progress->skipped ? json_true() : NULL));
}

lk_status lk_run_log_evaluation(lk_run *run, const lk_progress *progress) {
  const lk_evaluation *score = &progress->evaluation;
  return append_row(run, json_pack("{s:I, s:o?, s:o*}", "step", (json_int_t)progress->step,
                                   "eval_loss", json_real(score->loss), "eval_accuracy",
                                   score->has_accuracy ? json_real(score->accuracy) : NULL));
}

lk_status lk_run_sync(lk_run *run) {
  return fsync(fileno(run->metrics)) == 0
             ? LK_OK
             : lk_fail_errno(LK_IO, "sync", file_in(run->folder.text, METRICS_FILE).text);
}

void lk_run_close(lk_run *run) {
  if (run->metrics) fclose(run->metrics);
  if (run->lock) fclose(run->lock);
  run->metrics = NULL;
  run->lock = NULL;
}
