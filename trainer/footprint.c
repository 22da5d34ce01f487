#include "trainer/footprint.h"

#include "collectives/shared_memory.h"
#include "executor/shards.h"
#include "runtime/host_memory.h"

#include <math.h>

/* MPI does not run during an inspection. Open MPI 5 on one host takes this much in each process,
 * and this much once, for its code and mpirun. */
enum { MPI_BYTES_PER_RANK = 2 << 20, MPI_BYTES_PER_HOST = 8 << 20 };

typedef enum part {
  WEIGHTS,
  OPTIMIZER,
  GRADIENTS,
  ACTIVATIONS,
  BATCHES,
  CHECKPOINT_COPY,
  PROGRAM,
  MPI,
  DATA_FILES,
  PART_COUNT
} part;

static const char *const part_names[PART_COUNT] = {
    "weights",         "optimizer_state", "gradients", "activations", "batches",
    "checkpoint_copy", "program",         "mpi",       "data_files"};

/* In bytes. */
typedef struct parts {
  double of[PART_COUNT];
} parts;

typedef struct footprint {
  lk_engine *engine;
  const lk_task *task;
  int ranks_on_host;
  parts own;     /* What each rank has to itself, by the measure of rank 0. */
  parts shared;  /* What the ranks of a host have together. */
  parts gpu;     /* What is on rank 0's first GPU. */
  double spared; /* The host's activations that replicas with one sample fewer do without. */
} footprint;

static int ranks_on_first_host(const lk_settings *settings) {
  return (int)lk_ceil_div((size_t)settings->ranks, (size_t)settings->hosts);
}

lk_status lk_engine_open_as_first_rank(lk_engine *engine, lk_world *world, const lk_graph *graph,
                                       const lk_settings *settings) {
  LK_REQUIRE(settings->hosts <= settings->ranks, "--hosts cannot be more than --ranks");
  int neighbours = ranks_on_first_host(settings);
  world->cores = LK_MAX(world->cores / neighbours, 1);
  LK_TRY(lk_engine_open(engine, world, graph, settings));
  for (int replica = 0; replica < settings->replicas; replica++) {
    lk_comm *comm = lk_team_target(engine->team, replica)->comm;
    comm->size = (int)(settings->ranks * settings->replicas);
    if (settings->uses_gpus) continue;
    comm->members = neighbours * (int)settings->replicas;
    comm->defers = settings->hosts > 1;
  }
  return LK_OK;
}

static void count_state(const footprint *self, parts *to) {
  static const part part_of[LK_REGION_COUNT] = {
      [LK_UNTRAINED] = WEIGHTS,   [LK_WEIGHTS] = WEIGHTS,          [LK_PANELS] = WEIGHTS,
      [LK_MASTER] = WEIGHTS,      [LK_FIRST_MOMENT] = OPTIMIZER,   [LK_SECOND_MOMENT] = OPTIMIZER,
      [LK_GRADIENTS] = GRADIENTS, [LK_TABLE_GRADIENTS] = GRADIENTS};
  int members = lk_team_target(self->engine->team, 0)->comm->members;
  for (lk_region region = LK_UNTRAINED; region < LK_REGION_COUNT; region++)
    to->of[part_of[region]] += (double)lk_region_bytes(self->engine->layouts, region, members);
}

static void count_replica(footprint *self, int index) {
  const lk_replica *replica = &self->engine->replicas[index];
  const lk_target *target = lk_team_target(self->engine->team, index);
  const lk_image_recipe *recipe = &self->task->recipe;
  bool on_gpu = !target->device.is_host;
  if (!on_gpu) self->own.of[ACTIVATIONS] += (double)replica->workspace_bytes;
  if (on_gpu && index == 0) self->gpu.of[ACTIVATIONS] = (double)replica->workspace_bytes;
  for (int i = 0; i < replica->plan_count; i++) {
    const lk_plan *plan = replica->plans[i].plan;
    size_t feeds = (size_t)plan->set_count * plan->feed_bytes;
    self->own.of[BATCHES] += (double)(feeds + plan->fetch_bytes);
    if (on_gpu && index == 0) self->gpu.of[BATCHES] += (double)feeds;
  }
  if (self->task->image_input)
    self->own.of[BATCHES] += (double)replica->most_rows * recipe->channels * recipe->height *
                             recipe->width * sizeof(float);
  self->own.of[CHECKPOINT_COPY] +=
      (double)lk_shard_copy_bytes(self->engine->layouts, target->comm->size);
}

/* This process has loaded the same libraries as a rank, and holds the same plans. */
static void count_program(footprint *self, const lk_data *data) {
  for (int i = 0; data && i < data->mapping_count; i++) {
    self->shared.of[DATA_FILES] += (double)data->mappings[i].bytes;
    lk_drop_pages(data->mappings[i]);
  }
  lk_trim_heap();
  lk_resident resident = lk_resident_memory();
  double pieces = (double)self->engine->settings.replicas * LK_PIECE_FLOATS * sizeof(float);
  self->own.of[PROGRAM] = (double)resident.own + pieces;
  /* Rank 0 has one more piece, for the checkpoint that it writes. */
  self->shared.of[PROGRAM] = (double)(resident.files + LK_PIECE_FLOATS * sizeof(float));
  if (self->engine->settings.ranks == 1) return;
  size_t state =
      lk_state_bytes(self->engine->layouts, lk_team_target(self->engine->team, 0)->comm->members);
  self->shared.of[PROGRAM] += (double)(lk_shared_size(state) - state);
  self->own.of[MPI] = MPI_BYTES_PER_RANK;
  self->shared.of[MPI] = MPI_BYTES_PER_HOST;
}

/* Where a batch does not divide evenly, the later replicas get a sample less. This plans for one of
 * them. The task is a copy, since plans are found by their task. */
static lk_status count_spared(footprint *self) {
  lk_engine *engine = self->engine;
  lk_comm *comm = lk_team_target(engine->team, 0)->comm;
  int replicas = (int)engine->settings.replicas;
  lk_portion first = lk_portion_of(engine, 0, self->task, lk_batch_at(&self->task->sampler, 0), 0);
  int fuller = (int)(lk_range_size(first.part.places) % (size_t)comm->size);
  if (fuller == 0 || fuller >= comm->members || self->ranks_on_host == 1) return LK_OK;

  lk_task *task = lk_arena_copy(&engine->arena, self->task, sizeof *task);
  LK_ALLOCATED(task);
  double larger = (double)engine->replicas->workspace_bytes;
  engine->replicas->workspace_bytes = 0;
  comm->rank = fuller;
  lk_status status = lk_prepare_batch(engine, 0, task, 0);
  comm->rank = 0;
  double smaller = (double)engine->replicas->workspace_bytes;
  double on_host = fuller * larger + (self->ranks_on_host * replicas - fuller) * smaller;
  self->spared = self->ranks_on_host * self->own.of[ACTIVATIONS] - on_host;
  return status;
}

static double sum_of(const parts *sizes) {
  double sum = 0;
  for (part each = 0; each < PART_COUNT; each++)
    sum += sizes->of[each];
  return sum;
}

/* Every rank holds the model's first weights until the trainer is made: at first beside the file,
 * of which a resume gives each rank a copy, and then beside the state. */
static double start_up_bytes(const footprint *self, const parts *host, bool resumes) {
  const lk_graph *model = self->engine->model;
  double weights = 0;
  for (int i = 0; i < model->weight_count; i++)
    weights += (double)(lk_elements(&model->weights[i].shape) * sizeof(float));
  double files = weights * (resumes ? self->ranks_on_host : 1);
  return weights * self->ranks_on_host + fmax(files, host->of[WEIGHTS] + host->of[OPTIMIZER]) +
         host->of[PROGRAM] + host->of[MPI] + host->of[DATA_FILES];
}

static bool saves_on_the_way(const footprint *self) {
  const lk_settings *settings = &self->engine->settings;
  int64_t steps = settings->steps
                      ? settings->steps
                      : LK_MAX(settings->epochs, 1) * lk_steps_per_epoch(&self->task->sampler);
  /* Without data, the length of an epoch is unknown. */
  bool is_known = settings->steps || self->task->data;
  return settings->checkpoint_every > 0 && (!is_known || settings->checkpoint_every < steps);
}

static int put_mib(json_t *table, const char *name, double bytes) {
  return json_object_set_new(table, name, json_real(round(bytes * 10 / (1 << 20)) / 10));
}

/* Returns the table, which `report` owns, or NULL. */
static json_t *put_table(json_t *report, const char *name, const parts *sizes) {
  json_t *table = json_object();
  if (json_object_set_new(report, name, table) != 0) return NULL;
  for (part each = 0; each < PART_COUNT; each++)
    if (sizes->of[each] > 0 && put_mib(table, part_names[each], sizes->of[each]) != 0) return NULL;
  return put_mib(table, "total", sum_of(sizes)) == 0 ? table : NULL;
}

static lk_status write_report(footprint *self, bool resumes, json_t *report) {
  const lk_settings *settings = &self->engine->settings;
  double copy = self->ranks_on_host * self->own.of[CHECKPOINT_COPY];
  if (!saves_on_the_way(self)) self->own.of[CHECKPOINT_COPY] = 0;
  parts rank;
  parts host;
  for (part each = 0; each < PART_COUNT; each++) {
    rank.of[each] = self->own.of[each] + self->shared.of[each] / self->ranks_on_host;
    host.of[each] = rank.of[each] * self->ranks_on_host;
  }
  host.of[ACTIVATIONS] -= self->spared;
  double start_up = start_up_bytes(self, &host, resumes);
  double peak = fmax(sum_of(&host), start_up);

  LK_ALLOCATED(!settings->uses_gpus || put_table(report, "mib_per_gpu", &self->gpu));
  LK_ALLOCATED(put_table(report, "mib_per_rank", &rank));
  json_t *table = put_table(report, "mib_per_host", &host);
  LK_ALLOCATED(table && put_mib(table, "during_start_up", start_up) == 0);
  if (settings->checkpoint_every == LK_UNDECIDED)
    LK_ALLOCATED(put_mib(table, "from_first_timed_checkpoint", sum_of(&host) + copy) == 0);
  LK_ALLOCATED(put_mib(report, "peak_mib_per_host", peak) == 0);
  return LK_OK;
}

lk_status lk_predict_memory(lk_engine *engine, const lk_task *task, const lk_data *data,
                            bool resumes, json_t *report) {
  footprint self = {engine, task, ranks_on_first_host(&engine->settings)};
  lk_device *device = &lk_team_target(engine->team, 0)->device;
  count_program(&self, data);
  count_state(&self, device->is_host ? &self.shared : &self.gpu);
  for (int replica = 0; replica < engine->settings.replicas; replica++)
    count_replica(&self, replica);
  if (device->is_host) {
    LK_TRY(count_spared(&self));
  } else {
    size_t taken = 0;
    LK_TRY(device->taken_bytes(device, &taken));
    self.gpu.of[PROGRAM] = (double)taken - self.gpu.of[BATCHES];
  }
  return write_report(&self, resumes, report);
}
