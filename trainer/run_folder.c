#include "trainer/run_folder.h"

#include "collectives/root.h"
#include "onnx/onnx.h"
#include "runtime/pulse.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* The second holds the weights of a model that is too large for one file. */
static const struct {
  const char *name, *checksum_key;
} model_files[] = {{LK_RUN_MODEL, "model_checksum"}, {LK_RUN_MODEL ".data", "model_data_checksum"}};
enum { MODEL_FILES = LK_COUNT(model_files) };

static lk_path file_in(const char *folder, const char *name) {
  return lk_path_of("%s/%s", folder, name);
}

bool lk_run_exists(const char *folder) {
  return lk_exists(file_in(folder, LK_RUN_DESCRIPTION).text);
}

lk_status lk_run_read(const char *folder, json_t **out) {
  *out = NULL;
  LK_REQUIRE(lk_run_exists(folder), "%s is not a run: it has no " LK_RUN_DESCRIPTION, folder);
  return lk_json_read_sealed(file_in(folder, LK_RUN_DESCRIPTION).text, out);
}

/* Unmap them even if this fails. */
static lk_status map_model(const char *folder, lk_mapping *files) {
  LK_REQUIRE(lk_exists(file_in(folder, LK_RUN_MODEL).text),
             "%s has no " LK_RUN_MODEL ": repeat its `lockstep train` command with --resume",
             folder);
  for (int i = 0; i < MODEL_FILES; i++) {
    lk_path path = file_in(folder, model_files[i].name);
    if (lk_exists(path.text)) LK_TRY(lk_map_file(path.text, &files[i]));
  }
  return LK_OK;
}

static void unmap_model(lk_mapping *files) {
  for (int i = 0; i < MODEL_FILES; i++)
    lk_unmap(&files[i]);
}

/* A run that was killed while it stored the model has no checksums yet. */
static lk_status check_model(const char *folder, const json_t *description,
                             const lk_mapping *files) {
  for (int i = 0; i < MODEL_FILES; i++) {
    const json_t *checksum = json_object_get(description, model_files[i].checksum_key);
    if (checksum)
      LK_TRY(lk_require_checksum(checksum, files[i], file_in(folder, model_files[i].name).text));
  }
  return LK_OK;
}

static lk_status parse_model(const char *folder, const lk_mapping *files, lk_graph **out) {
  LK_TRY(lk_onnx_parse(file_in(folder, LK_RUN_MODEL).text, files[0], &files[1], out));
  /* These were dealt with when the run started. */
  (*out)->objection = NULL;
  (*out)->remarks = NULL;
  return LK_OK;
}

lk_status lk_run_load_model(const char *folder, const json_t *description, lk_graph **out) {
  lk_mapping files[MODEL_FILES] = {0};
  lk_status status = map_model(folder, files);
  if (status == LK_OK) status = check_model(folder, description, files);
  if (status == LK_OK) status = parse_model(folder, files, out);
  unmap_model(files);
  return status;
}

lk_status lk_run_spread_model(lk_world *world, const char *folder, lk_graph **graph) {
  if (world->size == 1) return LK_OK;
  lk_mapping files[MODEL_FILES] = {0};
  lk_arena arena = {0};
  lk_status status = lk_world_agree(world, world->rank == 0 ? map_model(folder, files) : LK_OK);
  for (int i = 0; status == LK_OK && i < MODEL_FILES; i++)
    status = lk_spread_from_root(world, &files[i], &arena);
  if (status == LK_OK)
    status = lk_world_agree(world, world->rank == 0 ? LK_OK : parse_model(folder, files, graph));
  if (world->rank == 0) unmap_model(files);
  lk_arena_free(&arena);
  return status;
}

lk_status lk_spread_json(lk_world *world, json_t **value) {
  if (world->size == 1) return LK_OK;
  bool is_root = world->rank == 0;
  char *dump = is_root ? json_dumps(*value, JSON_COMPACT) : NULL;
  lk_mapping text = {(unsigned char *)dump, dump ? strlen(dump) : 0};
  lk_arena arena = {0};
  lk_status status = lk_agree_on_memory(world, dump || !is_root);
  if (status == LK_OK) status = lk_spread_from_root(world, &text, &arena);
  if (status == LK_OK)
    status = lk_world_agree(
        world, is_root ? LK_OK : lk_json_parse(text.data, text.bytes, "rank 0's message", value));
  lk_arena_free(&arena);
  free(dump);
  return status;
}

lk_status lk_run_check_vacant(const char *folder) {
  static const char *const names[] = {LK_RUN_MODEL, LK_RUN_MODEL ".data", LK_RUN_METRICS,
                                      "checkpoints"};
  LK_REQUIRE(!lk_run_exists(folder),
             "%s holds a run already: add --resume to go on with it, or choose another --out",
             folder);
  LK_REQUIRE(!lk_exists(folder) || lk_is_folder(folder), "%s is not a folder", folder);
  for (size_t i = 0; i < LK_COUNT(names); i++)
    LK_REQUIRE(!lk_exists(file_in(folder, names[i]).text),
               "%s is no run, but holds %s, which one would overwrite: choose another --out",
               folder, names[i]);
  return LK_OK;
}

/* The processes of a job that was just killed take a moment to go. Sets errno if it fails. */
static bool take_lock(FILE *lock) {
  enum { TRIES = 300, PAUSE_MICROSECONDS = 10000 };
  for (int try = 1; flock(fileno(lock), LOCK_EX | LOCK_NB) != 0; try++) {
    if (errno != EWOULDBLOCK || try == TRIES) return false;
    usleep(PAUSE_MICROSECONDS);
    lk_pulse();
  }
  return true;
}

/* The lock is the system's, on the open file. What the file holds is only a help to the user. */
lk_status lk_run_lock(lk_run *run, const char *folder) {
  run->folder = lk_path_of("%s", folder);
  if (lk_make_folder(folder) != LK_OK) return LK_INVALID;
  lk_path path = file_in(folder, "lock");
  run->lock = fopen(path.text, "a+e");
  if (!run->lock) return lk_fail_errno(LK_INVALID, "write", path.text);
  char words[2 * HOST_NAME_MAX] = "";
  if (take_lock(run->lock)) {
    gethostname(words, HOST_NAME_MAX);
    if (ftruncate(fileno(run->lock), 0) == 0)
      dprintf(fileno(run->lock), "process %d on %s", (int)getpid(), words);
    return LK_OK;
  }
  if (errno != EWOULDBLOCK) {
    lk_notice("%s cannot be locked on this file system: make sure that no other job writes it",
              folder);
    return LK_OK;
  }
  bool has_name = pread(fileno(run->lock), words, sizeof words - 1, 0) > 0;
  return lk_fail(LK_INVALID, "another job is writing %s%s%s", folder, has_name ? ": " : "", words);
}

typedef struct metrics_so_far {
  off_t length;   /* Up to the end of the last whole row that belongs to a step up to the given. */
  bool evaluated; /* Whether that row is the given step's evaluation. */
} metrics_so_far;

/* A kill or a power cut may have left anything after the rows that were synced. */
static lk_status scan_metrics(FILE *metrics, const char *path, int64_t step, metrics_so_far *out) {
  static const char start[] = "{\"step\":";
  *out = (metrics_so_far){0};
  char *line = NULL;
  size_t room = 0;
  off_t end = 0;
  for (ssize_t bytes = 0; (bytes = getline(&line, &room, metrics)) > 0;) {
    end += bytes;
    bool is_whole = strlen(line) == (size_t)bytes && lk_ends_with(line, "}\n");
    if (!is_whole || strncmp(line, start, strlen(start)) != 0) continue;
    int64_t own = strtoll(line + strlen(start), NULL, 10);
    if (own <= step) *out = (metrics_so_far){end, own == step && strstr(line, "\"eval_loss\"")};
  }
  lk_status status = feof(metrics) ? LK_OK : lk_fail_errno(LK_IO, "read", path);
  free(line);
  return status;
}

lk_status lk_run_was_evaluated(const char *folder, int64_t step, bool *out) {
  lk_path path = file_in(folder, LK_RUN_METRICS);
  metrics_so_far found = {0};
  FILE *metrics = fopen(path.text, "re");
  lk_status status = metrics ? scan_metrics(metrics, path.text, step, &found) : LK_OK;
  if (metrics) fclose(metrics);
  *out = found.evaluated;
  return status;
}

static lk_status store_model(const char *folder, json_t *description, const lk_graph *graph) {
  for (int i = 0; i < MODEL_FILES; i++)
    json_object_del(description, model_files[i].checksum_key);
  /* The description comes first: from then on this is a run, which --resume can complete. */
  LK_TRY(lk_json_write_sealed(file_in(folder, LK_RUN_DESCRIPTION).text, description));
  return lk_graph_save(graph, LK_FOR_TRAINING, file_in(folder, LK_RUN_MODEL).text);
}

static lk_status add_checksums(const char *folder, json_t *description) {
  lk_mapping files[MODEL_FILES] = {0};
  lk_status status = map_model(folder, files);
  for (int i = 0; status == LK_OK && i < MODEL_FILES; i++) {
    const char *key = model_files[i].checksum_key;
    if (files[i].data && !json_object_get(description, key) &&
        json_object_set_new(description, key, lk_json_hash(lk_checksum(files[i]))) != 0)
      status = lk_fail(LK_NO_MEMORY, "out of memory");
  }
  unmap_model(files);
  return status;
}

lk_status lk_run_begin(lk_run *run, json_t *description, const lk_graph *graph, int64_t step) {
  const char *folder = run->folder.text;
  if (graph) LK_TRY(store_model(folder, description, graph));
  LK_TRY(add_checksums(folder, description));
  LK_TRY(lk_json_write_sealed(file_in(folder, LK_RUN_DESCRIPTION).text, description));

  lk_path path = file_in(folder, LK_RUN_METRICS);
  metrics_so_far kept;
  run->metrics = fopen(path.text, "a+e");
  if (!run->metrics || fseek(run->metrics, 0, SEEK_SET) != 0)
    return lk_fail_errno(LK_IO, "write", path.text);
  LK_TRY(scan_metrics(run->metrics, path.text, step, &kept));
  if (ftruncate(fileno(run->metrics), kept.length) != 0 || fseek(run->metrics, 0, SEEK_END) != 0)
    return lk_fail_errno(LK_IO, "write", path.text);
  return LK_OK;
}

static lk_status append_row(lk_run *run, json_t *row) {
  LK_ALLOCATED(row);
  bool written = json_dumpf(row, run->metrics, JSON_REAL_PRECISION(12)) == 0 &&
                 fputc('\n', run->metrics) != EOF && fflush(run->metrics) == 0;
  lk_status status =
      written ? LK_OK
              : lk_fail_errno(LK_IO, "write", file_in(run->folder.text, LK_RUN_METRICS).text);
  json_decref(row);
  return status;
}

lk_status lk_run_log_step(lk_run *run, const lk_progress *progress) {
  LK_TRY(lk_events_log_step(&run->events, progress));
  /* JSON has no infinity: json_real() gives NULL for it, which "o?" writes as null. */
  return append_row(
      run, json_pack("{s:I, s:f, s:o?, s:f, s:o*, s:o*}", "step", (json_int_t)progress->step,
                     "loss", progress->loss, "lr", json_real(progress->learning_rate), "step_ms",
                     progress->step_ms, "loss_scale",
                     progress->loss_scale != 1 ? json_real(progress->loss_scale) : NULL, "skipped",
                     progress->skipped ? json_true() : NULL));
}

lk_status lk_run_log_evaluation(lk_run *run, const lk_progress *progress) {
  LK_TRY(lk_events_log_evaluation(&run->events, progress));
  const lk_evaluation *score = &progress->evaluation;
  return append_row(run, json_pack("{s:I, s:o?, s:o*}", "step", (json_int_t)progress->step,
                                   "eval_loss", json_real(score->loss), "eval_accuracy",
                                   score->has_accuracy ? json_real(score->accuracy) : NULL));
}

lk_status lk_run_sync(lk_run *run) {
  LK_DOING(LK_FILING, "a write of the metrics");
  return fsync(fileno(run->metrics)) == 0
             ? LK_OK
             : lk_fail_errno(LK_IO, "sync", file_in(run->folder.text, LK_RUN_METRICS).text);
}

void lk_run_close(lk_run *run) {
  if (run->metrics) fclose(run->metrics);
  lk_events_close(&run->events);
  if (run->lock) fclose(run->lock);
  run->metrics = NULL;
  run->lock = NULL;
}
