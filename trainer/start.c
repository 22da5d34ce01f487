/* Starting or resuming a run. Everything is checked before anything is written. */
#include "trainer/trainer.h"

#include "trainer/model.h"
#include "trainer/provenance.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

typedef struct start {
  lk_trainer *trainer;
  lk_world *world;
  lk_job job;
  lk_settings settings;
  struct {
    bool resumes, uses_own_graph, was_evaluated;
    int64_t step;
  } origin; /* Rank 0 decides it. */
  int64_t fed_samples;
  json_t *stored;
  const lk_graph *given_graph;
  lk_graph *stored_graph, *adapted_graph;
  lk_checkpoint checkpoint; /* Open on rank 0. The others have only its state. */
  json_t *data, *eval_data; /* Their descriptions, on rank 0. */
} start;

static lk_status open_run(start *self) {
  const char *folder = self->job.folder;
  if (lk_run_exists(folder)) LK_TRY(lk_run_lock(&self->trainer->run, folder));
  LK_TRY(lk_run_read(folder, &self->stored));
  if (self->job.graph) LK_TRY(lk_check_model(folder, self->stored, self->job.graph));
  LK_TRY(lk_checkpoint_open_newest(folder, &self->checkpoint));
  self->origin.step = self->checkpoint.step;
  LK_TRY(lk_run_was_evaluated(folder, self->origin.step, &self->origin.was_evaluated));
  /* Before the first checkpoint, a kill may have left the run without a graph. */
  self->origin.uses_own_graph = !self->job.graph || self->origin.step > 0;
  return self->origin.uses_own_graph ? lk_run_load_model(folder, self->stored, &self->stored_graph)
                                     : LK_OK;
}

static lk_status find_origin(start *self) {
  const char *folder = self->job.folder;
  LK_REQUIRE(!folder || folder[0], "the run folder's name is empty");
  LK_REQUIRE(self->job.graph || folder, "a job needs a graph, or a run folder to resume");
  if (self->job.graph) LK_TRY(lk_graph_status(self->job.graph));
  if (!folder || self->world->rank != 0) return LK_OK;
  self->origin.resumes = !self->job.graph || (self->settings.resume && lk_run_exists(folder));
  return self->origin.resumes ? open_run(self) : lk_run_check_vacant(folder);
}

static lk_status spread_origin(start *self) {
  lk_world *world = self->world;
  LK_TRY(lk_world_require_same(world, self->job.folder != NULL, "whether it has a run folder"));
  LK_TRY(lk_world_broadcast(world, &self->origin, sizeof self->origin));
  if (self->origin.resumes) LK_TRY(lk_spread_json(world, &self->stored));
  if (self->origin.step > 0) LK_TRY(lk_spread_json(world, &self->checkpoint.state));
  if (!self->origin.uses_own_graph) return LK_OK;
  LK_TRY(lk_run_spread_model(world, self->job.folder, &self->stored_graph));
  self->job.graph = self->stored_graph;
  return LK_OK;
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
  bool was_fed = json_is_true(json_object_get(json_object_get(self->stored, "data"), "fed"));
  LK_REQUIRE(!was_fed || job->feeding, "a program fed %s its batches, so that must resume it",
             job->folder);
  LK_REQUIRE(was_fed || !job->feeding, "%s draws its batches from a data set, and cannot be fed",
             job->folder);
  LK_TRY(lk_settings_inherit(&self->settings, json_object_get(self->stored, "settings"), true));
  LK_TRY(reopen_data(json_object_get(self->stored, "data"), "--data", &self->trainer->own_data,
                     &job->data));
  return reopen_data(json_object_get(self->stored, "eval_data"), "--eval-data",
                     &self->trainer->own_eval_data, &job->eval_data);
}

static lk_status take_example(start *self) {
  lk_feeding feeding = self->job.feeding;
  LK_TRY(lk_world_require_same(self->world, feeding, "how it is fed"));
  if (feeding == LK_FROM_DATA) return LK_OK;
  LK_TRY(lk_feeder_open(&self->trainer->feeder, self->world, &self->job, &self->fed_samples));
  self->job.data = &self->trainer->feeder.example;
  return LK_OK;
}

static lk_status suit_settings_to_feeding(start *self) {
  lk_settings *settings = &self->settings;
  settings->batch = LK_MAX(self->fed_samples, settings->accumulate);
  LK_REQUIRE(!settings->epochs, "a trainer that is fed knows no epochs: give steps");
  LK_REQUIRE(settings->steps ||
                 (settings->schedule != LK_COSINE_RATE && settings->schedule != LK_LINEAR_RATE),
             "this schedule needs the run's length: give steps");
  return LK_OK;
}

static lk_status gather_job(start *self) {
  if (self->origin.resumes) LK_TRY(recall_run(self));
  if (self->job.feeding) LK_TRY(suit_settings_to_feeding(self));
  const lk_job *job = &self->job;
  LK_REQUIRE(job->graph, "rank %d has no graph", self->world->rank);
  LK_REQUIRE(job->data, "there is no data to train on");
  const char *trace = self->settings.trace;
  LK_REQUIRE(!trace[0] || lk_ends_with(trace, ".json"), "--trace %s must end in .json", trace);
  LK_REQUIRE(job->eval_data || !self->settings.eval_every, "--eval-every needs --eval-data");
  LK_REQUIRE(
      !job->graph->objection || self->settings.as_exported,
      "this model was not exported for training, and would train wrongly: %s. Export it again "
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

static uint64_t hash_fetches(const lk_fetches *fetches) {
  uint64_t hash = 0;
  for (const lk_fetch *fetch = fetches->items; fetch < fetches->items + fetches->count; fetch++)
    hash = XXH3_64bits_withSeed(fetch->name, strlen(fetch->name), hash);
  return hash;
}

static lk_status check_tasks(start *self) {
  lk_trainer *trainer = self->trainer;
  lk_engine *engine = &trainer->engine;
  const lk_settings *settings = &self->settings;
  LK_TRY(lk_engine_open(engine, self->world, self->job.graph, settings));
  LK_TRY(lk_world_agree(self->world, lk_fetches_open(&trainer->fetches, self->job.fetches,
                                                     engine->model, &engine->arena)));
  LK_TRY(lk_world_require_same(self->world, hash_fetches(&trainer->fetches), "its fetches"));
  trainer->training = (lk_task){.is_fed = self->job.feeding, .fetches = &trainer->fetches};
  LK_TRY(lk_engine_add_task(engine, &trainer->training, LK_TRAINING, self->job.data,
                            settings->steps ? settings->steps : INT64_MAX));
  if (self->job.feeding) lk_feeder_adopt(&trainer->feeder, &trainer->training);
  if (self->job.folder && settings->keep == 1)
    LK_TRY(lk_engine_add_task(engine, &trainer->trial, LK_SCORING, self->job.data, 1));
  LK_TRY(lk_world_require_same(self->world, self->job.eval_data != NULL, "--eval-data"));
  if (!self->job.eval_data) return LK_OK;
  return lk_context(
      lk_engine_add_task(engine, &trainer->scoring, LK_SCORING, self->job.eval_data, INT64_MAX),
      "--eval-data");
}

static lk_status check_data(start *self) {
  const lk_job *job = &self->job;
  if (!job->folder || self->world->rank != 0) return LK_OK;
  LK_TRY(lk_describe_data(&self->trainer->training, &self->data));
  LK_ALLOCATED(!job->feeding || json_object_set_new(self->data, "fed", json_true()) == 0);
  if (self->stored && !job->feeding)
    LK_TRY(lk_check_data(job->folder, json_object_get(self->stored, "data"), self->data));
  return job->eval_data ? lk_describe_data(&self->trainer->scoring, &self->eval_data) : LK_OK;
}

static lk_status write_run(start *self) {
  lk_run *run = &self->trainer->run;
  const lk_job *job = &self->job;
  if (!self->stored) self->stored = json_object();
  if (!self->origin.uses_own_graph) LK_TRY(lk_record_model(self->stored, self->given_graph));
  json_t *launch = json_pack("{s:o, s:O, s:O?}", "settings", lk_settings_to_json(&self->settings),
                             "data", self->data, "eval_data", self->eval_data);
  LK_REQUIRE(launch, "a run cannot store a path or pattern that is not UTF-8");
  LK_ALLOCATED(json_object_update_new(self->stored, launch) == 0);
  if (!self->origin.resumes) {
    LK_TRY(lk_run_lock(run, job->folder));
    /* Another job may have come and gone since the first look. */
    LK_TRY(lk_run_check_vacant(job->folder));
  }
  LK_TRY(lk_run_begin(run, self->stored, self->origin.uses_own_graph ? NULL : job->graph,
                      self->origin.step));
  if (!self->settings.tensorboard) return LK_OK;
  return lk_events_open(&run->events, job->folder, self->origin.step);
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

static void set_progress(start *self) {
  lk_trainer *trainer = self->trainer;
  const lk_settings *settings = &self->settings;
  int64_t step = self->origin.step;
  int64_t per_epoch = self->job.feeding ? 0 : lk_steps_per_epoch(&trainer->training.sampler);
  trainer->has_folder = self->job.folder != NULL;
  trainer->first_step = step;
  trainer->scaler = lk_loss_scaler_for(settings);
  trainer->progress = (lk_progress){
      .step = step,
      .saved_step = step,
      .total_steps = settings->steps ? settings->steps : LK_MAX(settings->epochs, 1) * per_epoch};
  trainer->owes_evaluation =
      step > 0 && !self->origin.was_evaluated && lk_trainer_evaluates(trainer);
  trainer->progress.finished = lk_trainer_is_finished(trainer);
}

static lk_status load_state(start *self) {
  lk_trainer *trainer = self->trainer;
  LK_TRY(lk_world_agree(self->world, lk_saver_open(&trainer->saver, &trainer->engine, &trainer->run,
                                                   self->origin.step)));
  if (self->origin.step == 0) return lk_engine_load(&trainer->engine, self->job.graph);
  LK_TRY(lk_snapshot_restore(&trainer->saver.snapshot, &self->checkpoint));
  return lk_world_agree(
      self->world, lk_loss_scaler_restore(&trainer->scaler,
                                          json_object_get(self->checkpoint.state, "loss_scaler")));
}

/* A run that may end before it saves in the background takes no memory for that in advance. */
static lk_status prepare_saving(lk_trainer *trainer) {
  const lk_engine *engine = &trainer->engine;
  const lk_progress *progress = &trainer->progress;
  int64_t every = engine->settings.checkpoint_every;
  if (!trainer->has_folder || progress->finished || every <= 0 ||
      (progress->total_steps && (progress->step / every + 1) * every >= progress->total_steps))
    return LK_OK;
  const lk_target *target = lk_team_target(engine->team, 0);
  int members = target->comm->members;
  size_t unfilled = engine->replicas->workspace_bytes +
                    lk_state_bytes(engine->layouts, members) / (size_t)members;
  LK_TRY(lk_saver_seek_room(
      &trainer->saver, target->device.is_host ? unfilled * (size_t)engine->state.replicas : 0));
  /* The system hands out pages when they are first written, which takes longer than the copy. */
  return trainer->saver.copy.memory ? lk_shard_copy_take(&trainer->saver.copy) : LK_OK;
}

static lk_status set_up(start *self) {
  lk_trainer *trainer = self->trainer;
  lk_world *world = self->world;
  LK_TRY(lk_world_agree(world, find_origin(self)));
  LK_TRY(spread_origin(self));
  LK_TRY(take_example(self));
  LK_TRY(lk_world_agree(world, gather_job(self)));
  LK_TRY(lk_world_agree(world, check_tasks(self)));
  LK_TRY(lk_world_agree(world, check_data(self)));
  LK_TRY(lk_world_agree(world, check_first_weights(self)));
  set_progress(self);
  LK_TRY(lk_engine_reserve(&trainer->engine));
  LK_TRY(load_state(self));
  LK_TRY(prepare_saving(trainer));
  int64_t steps = trainer->progress.total_steps - trainer->progress.step;
  LK_TRY(lk_world_agree(world,
                        lk_keep_samples_on_devices(&trainer->engine, &trainer->training, steps)));
  bool writes = trainer->has_folder && world->rank == 0 && !trainer->progress.finished;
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
  json_decref(self.data);
  json_decref(self.eval_data);
  lk_checkpoint_close(&self.checkpoint);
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
  lk_saver_close(&trainer->saver);
  lk_run_close(&trainer->run);
  lk_engine_close(&trainer->engine);
  lk_feeder_close(&trainer->feeder);
  lk_fetches_close(&trainer->fetches);
  lk_data_destroy(trainer->own_data);
  lk_data_destroy(trainer->own_eval_data);
  free(trainer);
}
