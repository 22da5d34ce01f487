/* A run as one HTML page, with no script and nothing to fetch. */
#include "checkpoint/checkpoint.h"
#include "data/sampler.h"
#include "trainer/chart.h"
#include "trainer/profile.h"
#include "trainer/run_folder.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

static const char style[] =
    "<style>:root{color-scheme:light dark}"
    "body{font:15px system-ui,sans-serif;max-width:1100px;margin:2em auto;padding:0 1em}"
    "h1,td{overflow-wrap:anywhere}h2{margin-top:1.6em}figcaption{font-weight:600}"
    ".charts{display:grid;grid-template-columns:repeat(auto-fit,minmax(min(420px,100%),1fr));gap:"
    "1em}"
    "figure{margin:0}text,circle{font-size:12px;fill:currentColor}.grid{stroke:#8884}"
    ".series0{color:#2f7ed8}.series1{color:#e07020}"
    "polyline{fill:none;stroke:currentColor;stroke-width:1.5}"
    ".band{stroke:currentColor;stroke-width:1.2;opacity:.2}"
    "table{border-collapse:collapse}th{text-align:left}"
    "td,th{padding:.2em 1.4em .2em 0;border-bottom:1px solid #8883}"
    ".n{text-align:right;font-variant-numeric:tabular-nums}"
    ".bar{height:.8em;background:#2f7ed8}</style>\n";

typedef struct report {
  const char *folder;
  json_t *description, *profile;
  lk_graph *model;
  lk_mapping metrics;
  lk_sampler sampler;
  lk_series loss, eval_loss, accuracy, rate, throughput;
  double seconds, last_loss;
  lk_writer page;
} report;

static double number_in(const json_t *object, const char *key) {
  const json_t *value = json_object_get(object, key);
  return json_is_number(value) ? json_number_value(value) : NAN;
}

static int64_t step_of(const json_t *row) {
  return json_integer_value(json_object_get(row, "step"));
}

/* ---- The metrics ---- */

static void note_last_step(report *self, const json_t *row) {
  self->loss.last_step = LK_MAX(self->loss.last_step, step_of(row));
}

static void add_row(report *self, const json_t *row) {
  int64_t step = step_of(row);
  lk_series_add(&self->eval_loss, step, number_in(row, "eval_loss"), 1);
  lk_series_add(&self->accuracy, step, 100 * number_in(row, "eval_accuracy"), 1);
  double seconds = 1e-3 * number_in(row, "step_ms");
  if (!isfinite(seconds) || step < 1) return;
  self->seconds += seconds;
  self->last_loss = number_in(row, "loss");
  lk_series_add(&self->loss, step, self->last_loss, 1);
  lk_series_add(&self->rate, step, number_in(row, "lr"), 1);
  size_t samples = lk_range_size(lk_batch_at(&self->sampler, step - 1).places);
  lk_series_add(&self->throughput, step, (double)samples / seconds, seconds);
}

/* A run that is still going may end in half a line. */
static void read_rows(report *self, void (*take)(report *, const json_t *)) {
  const char *text = (const char *)self->metrics.data;
  for (size_t place = 0, length = 0; place < self->metrics.bytes; place += length + 1) {
    const char *end = memchr(text + place, '\n', self->metrics.bytes - place);
    if (!end) return;
    length = (size_t)(end - text) - place;
    json_t *row = json_loadb(text + place, length, 0, NULL);
    if (row) take(self, row);
    json_decref(row);
  }
}

static lk_status read_metrics(report *self) {
  const json_t *data = json_object_get(self->description, "data");
  const json_t *settings = json_object_get(self->description, "settings");
  self->sampler.samples = LK_MAX(json_integer_value(json_object_get(data, "samples")), 1);
  self->sampler.batch = LK_MAX(json_integer_value(json_object_get(settings, "batch")), 1);
  lk_path path = lk_path_of("%s/" LK_RUN_METRICS, self->folder);
  struct stat facts;
  bool has_no_step_yet = stat(path.text, &facts) == 0 && facts.st_size == 0;
  if (!has_no_step_yet) LK_TRY(lk_map_file(path.text, &self->metrics));
  read_rows(self, note_last_step);
  lk_series *others[] = {&self->eval_loss, &self->accuracy, &self->rate, &self->throughput};
  for (size_t i = 0; i < LK_COUNT(others); i++)
    others[i]->last_step = self->loss.last_step;
  self->loss.name = "training";
  self->eval_loss.name = "evaluation";
  read_rows(self, add_row);
  return LK_OK;
}

static lk_status read_profile(report *self) {
  lk_path path = lk_path_of("%s/" LK_PROFILE_FILE, self->folder);
  if (!lk_exists(path.text)) return LK_OK;
  lk_mapping file = {0};
  LK_TRY(lk_map_file(path.text, &file));
  lk_status status = lk_json_parse(file.data, file.bytes, path.text, &self->profile);
  lk_unmap(&file);
  return status;
}

/* ---- The sections ---- */

static void add_cell(lk_writer *page, const char *text) {
  lk_page_add(page, "<td>");
  lk_page_add_text(page, text ? text : "");
}

static void add_curves(report *self) {
  lk_writer *page = &self->page;
  lk_page_add(page, "<p>%" PRId64 " steps in %.1f seconds.", self->loss.last_step, self->seconds);
  if (self->loss.last_step) lk_page_add(page, " The last loss was %.4g.", self->last_loss);
  lk_page_add(page, "</p><div class=charts>\n");
  lk_page_add_chart(page, "Loss", &self->loss, &self->eval_loss);
  lk_page_add_chart(page, "Accuracy in evaluation, %", &self->accuracy, NULL);
  lk_page_add_chart(page, "Learning rate", &self->rate, NULL);
  lk_page_add_chart(page, "Samples per second", &self->throughput, NULL);
  lk_page_add(page, "</div>\n");
}

typedef struct op_share {
  const char *name;
  double mean, most;
} op_share;

static int by_falling_mean(const void *a, const void *b) {
  double left = ((const op_share *)a)->mean;
  double right = ((const op_share *)b)->mean;
  return (left < right) - (left > right);
}

static lk_status add_ops(report *self, const json_t *replicas) {
  json_t *first = json_object_get(json_array_get(replicas, 0), "op_ms");
  op_share *ops = lk_calloc(json_object_size(first), sizeof *ops);
  LK_ALLOCATED(ops);
  size_t count = 0;
  double total = 0;
  for (void *next = json_object_iter(first); next; next = json_object_iter_next(first, next)) {
    op_share *op = &ops[count++];
    op->name = json_object_iter_key(next);
    for (size_t i = 0; i < json_array_size(replicas); i++) {
      double own =
          fmax(number_in(json_object_get(json_array_get(replicas, i), "op_ms"), op->name), 0);
      op->mean += own / (double)json_array_size(replicas);
      op->most = fmax(op->most, own);
    }
    total += op->mean;
  }
  qsort(ops, count, sizeof *ops, by_falling_mean);
  lk_writer *page = &self->page;
  lk_page_add(page, "<h2>Time per op</h2>\n");
  lk_page_add(page, count ? "<table><tr><th>Op<th class=n>ms per step<th class=n>Slowest "
                            "replica<th class=n>Share<th width=300>\n"
                          : "<p>Ops are timed only on the CPU, from a launch's second step on.\n");
  for (const op_share *op = ops; op < ops + count; op++) {
    lk_page_add(page, "<tr>");
    add_cell(page, op->name);
    double share = 100 * op->mean / total;
    lk_page_add(page, "<td class=n>%.3f<td class=n>%.3f<td class=n>%.1f%%", op->mean, op->most,
                share);
    lk_page_add(page, "<td><div class=bar style='width:%.1f%%'></div>\n", share);
  }
  if (count) lk_page_add(page, "</table>\n");
  free(ops);
  return LK_OK;
}

static void add_replica(lk_writer *page, size_t number, const json_t *replica) {
  static const char *const collectives[] = {"all_reduce", "join_replicas", "reduce_scatter",
                                            "all_gather", "barrier"};
  static const char *const sizes[] = {"state_bytes", "workspace_bytes", "process_peak_bytes"};
  json_t *ops = json_object_get(replica, "op_ms");
  double feeding = fmax(number_in(ops, "feed"), 0);
  double meeting = 0;
  double total = 0;
  for (size_t i = 0; i < LK_COUNT(collectives); i++)
    meeting += fmax(number_in(ops, collectives[i]), 0);
  for (void *next = json_object_iter(ops); next; next = json_object_iter_next(ops, next))
    total += json_number_value(json_object_iter_value(next));
  lk_page_add(page, "<tr><td class=n>%zu<td class=n>%.0f", number, number_in(replica, "rank"));
  add_cell(page, json_string_value(json_object_get(replica, "host")));
  const double times[] = {total - feeding - meeting, meeting, feeding};
  for (size_t i = 0; i < LK_COUNT(times); i++)
    lk_page_add(page, total > 0 ? "<td class=n>%.3f" : "<td>", times[i]);
  for (size_t i = 0; i < LK_COUNT(sizes); i++)
    lk_page_add(page, "<td class=n>%.1f", number_in(replica, sizes[i]) / (1 << 20));
  lk_page_add(page, "\n");
}

static lk_status add_profile(report *self) {
  const json_t *replicas = json_object_get(self->profile, "replicas");
  lk_writer *page = &self->page;
  if (!replicas) {
    lk_page_add(page, "<h2>Time and memory</h2><p>These are recorded when a launch ends.\n");
    return LK_OK;
  }
  LK_TRY(add_ops(self, replicas));
  lk_page_add(page, "<h2>Time and memory per replica</h2><table><tr><th>Replica<th>Rank<th>Host"
                    "<th class=n>Computing, ms<th class=n>Collectives and waiting, ms"
                    "<th class=n>Data, ms<th class=n>State, MiB<th class=n>Workspace, MiB"
                    "<th class=n>Process's peak, MiB\n");
  for (size_t i = 0; i < json_array_size(replicas); i++)
    add_replica(page, i, json_array_get(replicas, i));
  lk_page_add(page, "</table><p>Both tables are of the last launch that ended.\n");
  return LK_OK;
}

static lk_status add_checkpoints(report *self) {
  int64_t *steps = NULL;
  int count = 0;
  LK_TRY(lk_checkpoint_list(self->folder, &steps, &count));
  lk_page_add(&self->page, "<h2>Checkpoints</h2><p>%s", count ? "After steps " : "None");
  for (int i = 0; i < count; i++)
    lk_page_add(&self->page, "%s%" PRId64, i ? ", " : "", steps[count - 1 - i]);
  lk_page_add(&self->page, ".\n");
  free(steps);
  return LK_OK;
}

static lk_status add_settings(report *self) {
  json_t *settings = json_object_get(self->description, "settings");
  lk_page_add(&self->page,
              "<h2>Settings and tensors</h2><details><summary>Settings</summary><table>\n");
  for (void *next = json_object_iter(settings); next;
       next = json_object_iter_next(settings, next)) {
    char *text =
        json_dumps(json_object_iter_value(next), JSON_ENCODE_ANY | JSON_REAL_PRECISION(12));
    LK_ALLOCATED(text);
    lk_page_add(&self->page, "<tr>");
    add_cell(&self->page, json_object_iter_key(next));
    add_cell(&self->page, text);
    free(text);
  }
  lk_page_add(&self->page, "</table></details>\n");
  return LK_OK;
}

static void add_tensors(report *self) {
  const lk_graph *model = self->model;
  lk_page_add(&self->page, "<details %s><summary>%d tensors</summary><table>\n",
              model->weight_count <= 20 ? "open" : "", model->weight_count);
  for (const lk_weight *weight = model->weights; weight < model->weights + model->weight_count;
       weight++) {
    lk_page_add(&self->page, "<tr>");
    add_cell(&self->page, weight->name);
    lk_page_add(&self->page, "<td>%s<td class=n>%zu\n", LK_SHOW(weight->shape),
                lk_elements(&weight->shape));
  }
  lk_page_add(&self->page, "</table></details>\n");
}

static lk_status add_sections(report *self) {
  lk_page_add(&self->page,
              "<!doctype html><html lang=en><meta charset=utf-8>"
              "<meta name=viewport content='width=device-width'>\n%s<title>",
              style);
  lk_page_add_text(&self->page, self->folder);
  lk_page_add(&self->page, "</title><h1>");
  lk_page_add_text(&self->page, self->folder);
  lk_page_add(&self->page, "</h1>\n");
  add_curves(self);
  LK_TRY(add_profile(self));
  LK_TRY(add_checkpoints(self));
  LK_TRY(add_settings(self));
  add_tensors(self);
  return LK_OK;
}

static lk_status make_report(report *self, const char *path) {
  LK_TRY(lk_run_read(self->folder, &self->description));
  LK_REQUIRE(lk_ends_with(path, ".html"), "%s must end in .html", path);
  LK_TRY(lk_run_load_model(self->folder, self->description, &self->model));
  LK_TRY(read_metrics(self));
  LK_TRY(read_profile(self));
  lk_writer_open(&self->page, path);
  return lk_writer_close(&self->page, add_sections(self));
}

lk_status lk_write_report(const char *folder, const char *path) {
  report *self = lk_calloc(1, sizeof *self);
  LK_ALLOCATED(self);
  self->folder = folder;
  lk_status status = make_report(self, path);
  json_decref(self->description);
  json_decref(self->profile);
  lk_graph_destroy(self->model);
  lk_unmap(&self->metrics);
  free(self);
  return status;
}
