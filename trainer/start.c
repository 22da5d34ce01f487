/* Starting or resuming a run. Everything is checked before anything is written. */
#include "trainer/trainer.h"

#include "checkpoint/checkpoint.h"
#include "trainer/model.h"
#include "trainer/snapshot.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

typedef struct start {
  lk_trainer *trainer;
  lk_world *world;
  lk_job job;
  lk_settings settings;
  struct {
    bool resumes;
    int64_t step;
  } origin; /* Rank 0 decides it. */
  json_t *stored;
  const lk_graph *given_graph;
  lk_graph *stored_graph, *adapted_graph;
} start;

static lk_status find_origin(start *self) {
  const char *folder = self->job.folder;
  LK_REQUIRE(!folder || folder[0], "the run folder's name is empty");
  LK_REQUIRE(self->job.graph || folder, "a job needs a graph, or a run folder to resume");
  if (!folder || self->world->rank != 0) return LK_OK;
  self->origin.resumes = !self->job.graph || (self->settings.resume && lk_run_exists(folder));
  if (!self->origin.resumes) return lk_run_check_vacant(folder);
  LK_TRY(lk_run_read(folder, &self->stored));
  LK_TRY(lk_run_lock(&self->trainer->run, folder));
  return lk_checkpoint_find_newest(folder, &self->origin.step);
}

static lk_status reopen_data(const json_t *stored, const char *option, lk_data **own,
                             const lk_data **out) {
  const json_t *sources = json_object_get(stored, "sources");
  if (*out || json_array_size(sources) == 0) return LK_OK;
  LK_TRY(lk_data_create(own));
  for (size_t i = 0; i < json_array_size(sources); i++) {
    const char *source = json_string_value(json_array_get(sources, i));
    LK_TRY(lk_context(lk_data_add(*own, source ? source : ""),
                      "if the run's data has moved, give %s", option));
  }
  *out = *own;
  return LK_OK;
}

static lk_status recall_run(start *self) {
  lk_job *job = &self->job;
  if (!self->stored) LK_TRY(lk_run_read(job->folder, &self->stored));
  LK_TRY(lk_settings_inherit(&self->settings, json_object_get(self->stored, "settings"), true));
  LK_TRY(reopen_data(json_object_get(self->stored, "data"), "--data", &self->trainer->own_data,
                     &job->data));
  LK_TRY(reopen_data(json_object_get(self->stored, "eval_data"), "--eval-data",
                     &self->trainer->own_eval_data, &job->eval_data));
  if (job->graph) {
    LK_REQUIRE(lk_json_is_hash(json_object_get(self->stored, "model"), lk_hash_weights(job->graph)),
               "%s was started from another model: use `lockstep resume` to go on with that one, "
               "or choose another --out",
               job->folder);
  }
  /* The run's own graph goes on, whatever has become of the file. It is absent only after a kill.
   */
  if (job->graph && self->origin.step == 0) return LK_OK;
  LK_TRY(lk_run_load_model(job->folder, self->stored, &self->stored_graph));
  job->graph = self->stored_graph;
  return LK_OK;
}

static lk_status gather_job(start *self) {
  if (self->origin.resumes) LK_TRY(recall_run(self));
  const lk_job *job = &self->job;
  LK_TRY(lk_graph_status(job->graph));
  LK_REQUIRE(job->data, "there is no data to train on");
  LK_REQUIRE(job->eval_data || !self->settings.eval_every, "--eval-every needs --eval-data");
  LK_REQUIRE(!job->graph->objection || self->settings.as_exported,
             "this model was exported for inference, and would train wrongly: %s. Export it again "
             "after model.train(), with "
             "torch.onnx.export(..., dynamo=False, training=torch.onnx.TrainingMode.PRESERVE, "
             "do_constant_folding=False, "
             "dynamic_axes=...), or train it as it stands with --as-exported",
             job->graph->objection);
  if (!self->stored_graph)
    LK_TRY(lk_adapt_model(&self->settings, &self->job.graph, &self->adapted_graph));
  return lk_settings_resolve(&self->settings);
}

/* An export can make a mask of -inf look like a parameter, and one update would turn it to NaN. */
static lk_status check_first_weights(const start *self) {
  const lk_graph *graph = self->job.graph;
  if (self->origin.step > 0) return LK_OK;
  for (int i = 0; i < graph->weight_count; i++) {
    const lk_weight *weight = &graph->weights[i];
    if (self->trainer->engine.layouts->slots[i].bucket < 0) continue;
    size_t count = lk_elements(&weight->shape);
    for (size_t k = 0; k < count; k++)
      LK_REQUIRE(isfinite(weight->data[k]),
                 "'%s' holds %g, and so cannot be trained: if it is a mask, add --freeze '%s'",
                 weight->name, (double)weight->data[k], weight->name);
  }
  return LK_OK;
}

static lk_status check_tasks(start *self) {
  lk_trainer *trainer = self->trainer;
  lk_engine *engine = &trainer->engine;
  const lk_settings *settings = &self->settings;
  LK_TRY(lk_engine_open(engine, self->world, self->job.graph, settings));
  LK_TRY(lk_engine_add_task(engine, &trainer->training, LK_TRAINING, self->job.data,
                            settings->steps ? settings->steps : INT64_MAX));
  const json_t *fingerprint = json_object_get(json_object_get(self->stored, "data"), "fingerprint");
  LK_REQUIRE(!self->stored || lk_json_is_hash(fingerprint, trainer->training.fingerprint),
             "the data differs from what %s was started on", self->job.folder);
  LK_TRY(lk_world_require_same(self->world, self->job.eval_data != NULL, "--eval-data"));
  if (!self->job.eval_data) return LK_OK;
  return lk_context(
      lk_engine_add_task(engine, &trainer->scoring, LK_SCORING, self->job.eval_data, INT64_MAX),
      "--eval-data");
}

/* Arrays in memory cannot be reopened, so data with any has no sources. */
static json_t *describe_data(const lk_data *data, const lk_task *task) {
  json_t *sources = json_array();
  int failed = 0;
  for (int i = 0; !data->has_memory_arrays && i < data->source_count; i++)
    failed |= json_array_append_new(sources, json_string(data->sources[i]));
  return json_pack("{s:o, s:I, s:o}", "sources", sources, "samples",
                   (json_int_t)task->sampler.samples, "fingerprint",
                   failed ? NULL : lk_json_hash(task->fingerprint));
}

static lk_status write_run(start *self) {
  lk_trainer *trainer = self->trainer;
  const lk_job *job = &self->job;
  json_t *model = self->stored ? json_incref(json_object_get(self->stored, "model"))
                               : lk_json_hash(lk_hash_weights(self->given_graph));
  json_t *description = json_pack(
      "{s:o, s:o, s:o, s:o}", "model", model, "settings", lk_settings_to_json(&self->settings),
      "data", describe_data(job->data, &trainer->training), "eval_data",
      job->eval_data ? describe_data(job->eval_data, &trainer->scoring) : json_null());
  LK_REQUIRE(description, "a run cannot store a path or pattern that is not UTF-8");
  lk_status status = LK_OK;
  if (!self->origin.resumes) {
    status = lk_run_lock(&trainer->run, job->folder);
    /* Another job may have come and gone since the first look. */
    if (status == LK_OK) status = lk_run_check_vacant(job->folder);
  }
  if (status == LK_OK)
    status = lk_run_begin(&trainer->run, description, job->graph, self->origin.step);
  json_decref(description);
  return status;
}

static void tell_user(start *self) {
  lk_trainer *trainer = self->trainer;
  const lk_engine *engine = &trainer->engine;
  lk_text idle = {0};
  for (int i = 0; i < engine->model->weight_count; i++)
    if (engine->model->weights[i].trainable && engine->layouts->slots[i].bucket < 0)
      lk_text_add(&idle, ", ", "%s", engine->model->weights[i].name);
  if (idle.length)
    lk_notice("the loss does not depend on these parameters, which stay as they are: %s",
              idle.text);
  if (self->origin.resumes && self->origin.step == 0)
    lk_notice("%s has no checkpoint, so it starts again from step 1", self->job.folder);
  if (self->job.graph->remarks && !self->origin.resumes) lk_notice("%s", self->job.graph->remarks);
  const lk_device *device = &lk_team_target(engine->team, 0)->device;
  lk_text *text = &trainer->description;
  lk_text_add(text, " ", "%d x %" PRId64 " replica(s)", self->world->size, self->settings.replicas);
  if (device->is_host) {
    lk_text_add(text, " ", "of %d thread(s) on the CPU (%s),", engine->threads,
                lk_cpu_instruction_set());
  } else {
    lk_text_add(text, " ", "on the GPU (%s),", device->name);
  }
  lk_text_add(text, " ", "in %s", lk_dtype_name(engine->layouts->low));
}

static lk_status set_up(start *self) {
  lk_trainer *trainer = self->trainer;
  lk_world *world = self->world;
  const char *folder = self->job.folder;
  LK_TRY(lk_world_agree(world, find_origin(self)));
  LK_TRY(lk_world_broadcast(world, &self->origin, sizeof self->origin));
  LK_TRY(lk_world_agree(world, gather_job(self)));
  LK_TRY(lk_world_agree(world, check_tasks(self)));
  LK_TRY(lk_world_agree(world, check_first_weights(self)));

  int64_t step = self->origin.step;
  int64_t per_epoch = lk_steps_per_epoch(&trainer->training.sampler);
  trainer->folder = lk_path_of("%s", folder ? folder : "");
  trainer->saved_step = step;
  trainer->scaler = lk_loss_scaler_for(&self->settings);
  trainer->progress.step = step;
  trainer->progress.total_steps =
      self->settings.steps ? self->settings.steps : LK_MAX(self->settings.epochs, 1) * per_epoch;
  trainer->progress.finished = lk_trainer_is_finished(trainer);

  LK_TRY(lk_engine_reserve(&trainer->engine));
  LK_TRY(step ? lk_snapshot_restore(&trainer->engine, &trainer->scaler, folder, step)
              : lk_engine_load(&trainer->engine, self->job.graph));
  bool writes = folder && world->rank == 0 && !trainer->progress.finished;
  LK_TRY(lk_world_agree(world, writes ? write_run(self) : LK_OK));
  tell_user(self);
  trainer->saved_at = lk_seconds();
  return LK_OK;
}

lk_status lk_trainer_create(lk_world *world, const lk_job *job, lk_trainer **out) {
  *out = NULL;
  start self = {.trainer = lk_calloc(1, sizeof(lk_trainer)),
                .world = world,
                .job = *job,
                .given_graph = job->graph,
                .settings = lk_settings_or_defaults(job->settings)};
  if (!self.trainer) return lk_world_agree(world, lk_fail(LK_NO_MEMORY, "out of memory"));
  lk_status status = set_up(&self);
  json_decref(self.stored);
  lk_graph_destroy(self.stored_graph);
  lk_graph_destroy(self.adapted_graph);
  if (status != LK_OK) {
    lk_trainer_destroy(self.trainer);
    return status;
  }
  *out = self.trainer;
  return LK_OK;
}

void lk_trainer_destroy(lk_trainer *trainer) {
  if (!trainer) return;
  lk_run_close(&trainer->run);
  lk_engine_close(&trainer->engine);
  lk_data_destroy(trainer->own_data);
  lk_data_destroy(trainer->own_eval_data);
  free(trainer);
}
