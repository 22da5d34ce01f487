#include "trainer/snapshot.h"

#include "checkpoint/checkpoint.h"

#include <inttypes.h>

/* The tensors of one of a checkpoint's files. */
typedef struct listing {
  const lk_state *state;
  lk_tensor_source source;
  struct entry {
    int weight;
    lk_region region;
  } *entries;
} listing;

static lk_status read_entry(void *context, int tensor, lk_range range, float *out) {
  const listing *list = context;
  return lk_state_read(list->state, list->entries[tensor].weight, list->entries[tensor].region,
                       range, out);
}

/* The moments go by PyTorch's names. */
static const char *suffix_of(const lk_engine *engine, lk_region region) {
  if (region == LK_MASTER) return "";
  if (region == LK_SECOND_MOMENT) return ".exp_avg_sq";
  return engine->settings.optimizer == LK_SGD ? ".momentum_buffer" : ".exp_avg";
}

static lk_status list_tensors(const lk_engine *engine, lk_checkpoint_file file, lk_arena *arena,
                              listing *out) {
  const lk_graph *model = engine->model;
  size_t most = 2 * (size_t)model->weight_count;
  *out = (listing){&engine->state,
                   {0, lk_arena_alloc(arena, most, sizeof *out->source.tensors), read_entry, out},
                   lk_arena_alloc(arena, most, sizeof *out->entries)};
  LK_ALLOCATED(out->source.tensors && out->entries);
  for (int weight = 0; weight < model->weight_count; weight++) {
    int moments = engine->layouts->slots[weight].bucket < 0 ? 0 : engine->layouts->moment_count;
    for (int i = 0; i < (file == LK_MODEL_FILE ? 1 : moments); i++) {
      lk_region region = file == LK_MODEL_FILE ? LK_MASTER : (lk_region)(LK_FIRST_MOMENT + i);
      const char *name =
          lk_arena_format(arena, "%s%s", model->weights[weight].name, suffix_of(engine, region));
      LK_ALLOCATED(name);
      out->entries[out->source.count] = (struct entry){weight, region};
      out->source.tensors[out->source.count++] =
          (struct lk_named_shape){name, model->weights[weight].shape};
    }
  }
  return LK_OK;
}

static lk_status write_checkpoint(lk_engine *engine, const char *folder, int64_t step,
                                  json_t *state, lk_arena *arena) {
  listing lists[LK_CHECKPOINT_FILES];
  lk_tensor_source sources[LK_CHECKPOINT_FILES];
  LK_ALLOCATED(state);
  for (lk_checkpoint_file file = LK_MODEL_FILE; file < LK_CHECKPOINT_FILES; file++) {
    LK_TRY(list_tensors(engine, file, arena, &lists[file]));
    sources[file] = lists[file].source;
  }
  bool writes = engine->world->rank == 0;
  LK_TRY(lk_checkpoint_write(writes ? folder : NULL, step, sources, state));
  return writes ? lk_checkpoint_prune(folder, step, engine->settings.keep) : LK_OK;
}

lk_status lk_snapshot_save(lk_engine *engine, const lk_task *task, const lk_loss_scaler *scaler,
                           const char *folder, int64_t step) {
  bool is_finite = false;
  lk_status status = lk_state_is_finite(&engine->state, engine->model, &is_finite);
  if (status == LK_OK && !is_finite)
    status = lk_fail(LK_DIVERGED, "the weights are not finite after step %" PRId64, step);
  LK_TRY(lk_world_agree(engine->world, status));

  lk_batch next = lk_batch_at(&task->sampler, step);
  json_t *state =
      json_pack("{s:I, s:I, s:o, s:o*}", "epoch", (json_int_t)next.epoch, "place",
                (json_int_t)next.places.begin, "settings", lk_settings_to_json(&engine->settings),
                "loss_scaler", lk_loss_scaler_to_json(scaler));
  lk_arena arena = {0};
  status = write_checkpoint(engine, folder, step, state, &arena);
  lk_arena_free(&arena);
  json_decref(state);
  return lk_world_agree(engine->world, status);
}

static lk_status load_files(lk_engine *engine, const lk_checkpoint *checkpoint, lk_arena *arena) {
  for (lk_checkpoint_file file = LK_MODEL_FILE; file < LK_CHECKPOINT_FILES; file++) {
    listing list;
    LK_TRY(list_tensors(engine, file, arena, &list));
    for (int i = 0; i < list.source.count; i++) {
      lk_tensor values;
      LK_TRY(lk_safetensors_find(&checkpoint->files[file], list.source.tensors[i].name,
                                 &list.source.tensors[i].shape, &values));
      LK_TRY(
          lk_state_write(&engine->state, list.entries[i].weight, list.entries[i].region, &values));
    }
  }
  return LK_OK;
}

lk_status lk_snapshot_restore(lk_engine *engine, lk_loss_scaler *scaler, const char *folder,
                              int64_t step) {
  lk_checkpoint checkpoint;
  lk_arena arena = {0};
  lk_status status = lk_checkpoint_open(folder, step, false, &checkpoint);
  if (status == LK_OK) status = load_files(engine, &checkpoint, &arena);
  if (status == LK_OK)
    status = lk_loss_scaler_restore(scaler, json_object_get(checkpoint.state, "loss_scaler"));
  lk_checkpoint_close(&checkpoint);
  lk_arena_free(&arena);
  return lk_world_agree(engine->world, status);
}
