#include "trainer/snapshot.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

/* The moments go by PyTorch's names. */
static const char *suffix_of(const lk_engine *engine, lk_region region) {
  if (region == LK_MASTER) return "";
  if (region == LK_SECOND_MOMENT) return ".exp_avg_sq";
  return engine->settings.optimizer == LK_SGD ? ".momentum_buffer" : ".exp_avg";
}

static lk_status list_tensors(lk_engine *engine, lk_checkpoint_file file, struct lk_listing *out) {
  const lk_graph *model = engine->model;
  lk_arena *arena = &engine->arena;
  size_t most = 2 * (size_t)model->weight_count;
  *out = (struct lk_listing){0, lk_arena_alloc(arena, most, sizeof *out->tensors),
                             lk_arena_alloc(arena, most, sizeof *out->origins)};
  LK_ALLOCATED(out->tensors && out->origins);
  for (int weight = 0; weight < model->weight_count; weight++) {
    int moments = engine->layouts->slots[weight].bucket < 0 ? 0 : engine->layouts->moment_count;
    for (int i = 0; i < (file == LK_MODEL_FILE ? 1 : moments); i++) {
      lk_region region = file == LK_MODEL_FILE ? LK_MASTER : (lk_region)(LK_FIRST_MOMENT + i);
      const char *name =
          lk_arena_format(arena, "%s%s", model->weights[weight].name, suffix_of(engine, region));
      LK_ALLOCATED(name);
      out->origins[out->count] = (struct lk_origin){weight, region};
      out->tensors[out->count++] = (struct lk_named_shape){name, model->weights[weight].shape};
    }
  }
  return LK_OK;
}

lk_status lk_snapshot_init(lk_snapshot *snapshot, lk_engine *engine) {
  snapshot->engine = engine;
  for (lk_checkpoint_file file = LK_MODEL_FILE; file < LK_CHECKPOINT_FILES; file++)
    LK_TRY(list_tensors(engine, file, &snapshot->files[file]));
  return LK_OK;
}

/* ---- Writing ---- */

/* One file's pieces on their way to rank 0. All ranks go through them in the same order. */
typedef struct stream {
  const lk_engine *engine;
  const lk_shard_copy *copy;
  const struct lk_listing *list;
  int64_t step;
  int tensor;  /* Where the next piece starts. */
  size_t next; /* Within that tensor. */
} stream;

static lk_status move_piece(stream *self, int tensor, lk_range range, float *out) {
  struct lk_origin from = self->list->origins[tensor];
  self->tensor = tensor;
  self->next = range.end;
  return self->copy ? lk_shard_copy_read(self->copy, from.weight, from.region, range, out)
                    : lk_state_read(&self->engine->state, from.weight, from.region, range, out);
}

static bool are_finite(const float *values, size_t count) {
  int faults = 0;
  for (size_t i = 0; i < count; i++)
    faults |= !isfinite(values[i]);
  return !faults;
}

static lk_status read_piece(void *context, int tensor, lk_range range, float *out) {
  stream *self = context;
  LK_TRY(move_piece(self, tensor, range, out));
  struct lk_origin from = self->list->origins[tensor];
  lk_slot slot = self->engine->layouts->slots[from.weight];
  /* Other buffers may hold infinities on purpose, as masks do. */
  bool is_learned = from.region == LK_MASTER && (slot.bucket >= 0 || slot.is_statistic);
  if (!is_learned || are_finite(out, lk_range_size(range))) return LK_OK;
  return lk_fail(LK_DIVERGED, "the weights are not finite after step %" PRId64 ", in '%s'",
                 self->step, self->list->tensors[tensor].name);
}

/* All that the other ranks do. Rank 0 does it if writing fails, so that none is left waiting. */
static lk_status move_the_rest(stream *self, float *scratch) {
  for (; self->tensor < self->list->count; self->tensor++, self->next = 0) {
    size_t count = lk_elements(&self->list->tensors[self->tensor].shape);
    while (self->next < count)
      LK_TRY(move_piece(self, self->tensor, lk_piece_at(self->next, count), scratch));
  }
  return LK_OK;
}

lk_status lk_snapshot_write(const lk_snapshot *snapshot, const lk_shard_copy *copy, lk_run *run,
                            int64_t step, json_t *state) {
  const lk_engine *engine = snapshot->engine;
  stream streams[LK_CHECKPOINT_FILES];
  lk_tensor_source sources[LK_CHECKPOINT_FILES];
  for (int file = 0; file < LK_CHECKPOINT_FILES; file++) {
    const struct lk_listing *list = &snapshot->files[file];
    streams[file] = (stream){engine, copy, list, step};
    sources[file] = (lk_tensor_source){list->count, list->tensors, read_piece, &streams[file]};
  }
  bool writes = engine->world->rank == 0;
  lk_status status = writes ? lk_run_sync(run) : LK_OK;
  if (writes && status == LK_OK)
    status = lk_checkpoint_write(run->folder.text, step, sources, state);
  if (engine->world->size == 1 || (status != LK_OK && engine->world->broken)) return status;
  for (int file = 0; file < LK_CHECKPOINT_FILES; file++)
    LK_TRY(move_the_rest(&streams[file], engine->state.pieces));
  return status;
}

/* ---- Restoring ---- */

static lk_status find_tensors(const lk_snapshot *snapshot, const lk_checkpoint *checkpoint) {
  for (int file = 0; file < LK_CHECKPOINT_FILES; file++) {
    const struct lk_listing *list = &snapshot->files[file];
    for (int i = 0; i < list->count; i++)
      LK_TRY(lk_safetensors_find(&checkpoint->files[file], list->tensors[i].name,
                                 &list->tensors[i].shape, &(lk_tensor){0}));
  }
  return LK_OK;
}

/* A rank that fails to take a piece still receives the rest, and leaves the failure in `own`. */
static lk_status restore_file(const lk_engine *engine, const struct lk_listing *list,
                              const lk_safetensors *file, float *piece, lk_status *own) {
  lk_world *world = engine->world;
  for (int i = 0; i < list->count; i++) {
    lk_tensor stored = {0};
    if (world->rank == 0)
      LK_TRY(lk_safetensors_find(file, list->tensors[i].name, &list->tensors[i].shape, &stored));
    size_t count = lk_elements(&list->tensors[i].shape);
    for (size_t at = 0; at < count; at = lk_piece_at(at, count).end) {
      size_t length = lk_range_size(lk_piece_at(at, count));
      if (world->rank == 0)
        lk_convert(piece, LK_F32, (const char *)stored.data + at * lk_dtype_size(stored.type.dtype),
                   stored.type.dtype, length);
      LK_TRY(lk_world_broadcast(world, piece, length * sizeof *piece));
      if (*own == LK_OK)
        *own = lk_state_write_part(&engine->state, list->origins[i].weight, list->origins[i].region,
                                   at, &(lk_tensor){{LK_F32, LK_SHAPE((int64_t)length)}, piece});
    }
    lk_drop_pages(file->file);
  }
  return LK_OK;
}

lk_status lk_snapshot_restore(const lk_snapshot *snapshot, const lk_checkpoint *checkpoint) {
  lk_world *world = snapshot->engine->world;
  float *piece = lk_calloc(LK_PIECE_FLOATS, sizeof *piece);
  lk_status own = piece ? LK_OK : lk_fail(LK_NO_MEMORY, "out of memory");
  if (own == LK_OK && world->rank == 0) own = find_tensors(snapshot, checkpoint);
  lk_status status = lk_world_agree(world, own);
  for (int file = 0; status == LK_OK && file < LK_CHECKPOINT_FILES; file++)
    status = restore_file(snapshot->engine, &snapshot->files[file], &checkpoint->files[file], piece,
                          &own);
  free(piece);
  return status == LK_OK ? lk_world_agree(world, own) : status;
}
