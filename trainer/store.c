/* Checkpoints of a frontend's own arrays. They lie as a run's do, all in the model's file. */
#include "checkpoint/checkpoint.h"
#include "collectives/world.h"
#include "trainer/run_folder.h"

#include <lockstep/parts.h>

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

/* All but the world is rank 0's alone. */
struct lk_store {
  lk_world *world;
  lk_run run;
  int keep;
  int64_t step;         /* Of the newest whole checkpoint, or 0. */
  lk_checkpoint newest; /* Stays open from its check to its first use, so that it is read once. */
};

static size_t bytes_of(const lk_named_array *array) {
  return lk_type_bytes(&(lk_type){array->dtype, array->shape});
}

static lk_status check_array(const lk_named_array *array) {
  LK_REQUIRE(array->dtype > LK_NO_DTYPE && array->dtype <= LK_BOOL, "it has no valid dtype");
  LK_TRY(lk_shape_check(&array->shape));
  LK_REQUIRE(lk_shape_is_known(&array->shape), "it has an unknown dim");
  LK_REQUIRE(array->elements || bytes_of(array) == 0, "it has no elements");
  return LK_OK;
}

static lk_status hash_listing(int count, const lk_named_array *arrays, uint64_t *hash) {
  LK_REQUIRE(count > 0 && arrays, "a checkpoint needs an array");
  for (const lk_named_array *array = arrays; array < arrays + count; array++) {
    LK_REQUIRE(array->name, "array %d has no name", (int)(array - arrays));
    LK_TRY(lk_context(check_array(array), "the array '%s'", array->name));
    *hash = XXH3_64bits_withSeed(array->name, strlen(array->name), *hash + array->dtype);
    *hash =
        XXH3_64bits_withSeed(array->shape.dims, (size_t)array->shape.rank * sizeof(int64_t), *hash);
  }
  return LK_OK;
}

static lk_status agree_on_listing(lk_world *world, int count, const lk_named_array *arrays) {
  uint64_t hash = 0;
  LK_TRY(lk_world_agree(world, hash_listing(count, arrays, &hash)));
  return lk_world_require_same(world, hash, "the names, dtypes or shapes of its arrays");
}

/* ---- Opening ---- */

static lk_status open_newest(lk_store *self) {
  if (self->newest.state) return LK_OK;
  LK_TRY(lk_checkpoint_open_newest(self->run.folder.text, &self->newest));
  self->step = self->newest.step;
  return LK_OK;
}

static lk_status take_folder(lk_store *self, const char *folder) {
  LK_REQUIRE(folder && folder[0], "a store needs a folder");
  LK_REQUIRE(self->keep > 0, "a store must keep at least one checkpoint, and not %d", self->keep);
  LK_REQUIRE(!lk_run_exists(folder), "%s holds a trainer's run: choose another folder", folder);
  LK_TRY(lk_run_lock(&self->run, folder));
  return open_newest(self);
}

lk_status lk_store_open(lk_world *world, const char *folder, int keep, lk_store **out) {
  *out = NULL;
  lk_store *self = lk_calloc(1, sizeof *self);
  if (!self) return lk_world_agree(world, lk_fail(LK_NO_MEMORY, "out of memory"));
  self->world = world;
  self->keep = keep;
  lk_status status = lk_world_agree(world, world->rank == 0 ? take_folder(self, folder) : LK_OK);
  if (status != LK_OK) {
    lk_store_close(self);
    return status;
  }
  *out = self;
  return LK_OK;
}

void lk_store_close(lk_store *store) {
  if (!store) return;
  lk_checkpoint_close(&store->newest);
  lk_run_close(&store->run);
  free(store);
}

/* ---- Restoring ---- */

static lk_status find_array(const lk_store *self, const lk_named_array *array, lk_tensor *out) {
  const lk_safetensors *file = &self->newest.files[LK_MODEL_FILE];
  LK_TRY(lk_safetensors_tensor(file, array->name, out));
  LK_REQUIRE(out->type.dtype == array->dtype && lk_shape_equal(&out->type.shape, &array->shape),
             "%s holds '%s' as %s%s, and not as %s%s", file->path.text, array->name,
             lk_dtype_name(out->type.dtype), LK_SHOW(out->type.shape), lk_dtype_name(array->dtype),
             LK_SHOW(array->shape));
  return LK_OK;
}

static lk_status read_arrays(lk_store *self, int count, const lk_named_array *arrays) {
  LK_TRY(open_newest(self));
  if (self->step == 0) return LK_OK;
  lk_tensor stored;
  for (int i = 0; i < count; i++)
    LK_TRY(find_array(self, &arrays[i], &stored));
  LK_DOING(LK_FILING, "a read from the disk");
  for (int i = 0; i < count; i++) {
    LK_TRY(find_array(self, &arrays[i], &stored));
    if (bytes_of(&arrays[i])) memcpy(arrays[i].elements, stored.data, bytes_of(&arrays[i]));
  }
  lk_checkpoint_close(&self->newest);
  return LK_OK;
}

lk_status lk_store_restore(lk_store *store, int count, const lk_named_array *arrays,
                           int64_t *step) {
  lk_world *world = store->world;
  *step = 0;
  LK_TRY(agree_on_listing(world, count, arrays));
  LK_TRY(lk_world_agree(world, world->rank == 0 ? read_arrays(store, count, arrays) : LK_OK));
  *step = store->step;
  LK_TRY(lk_world_broadcast(world, step, sizeof *step));
  for (int i = 0; *step > 0 && i < count; i++)
    LK_TRY(lk_world_broadcast(world, arrays[i].elements, bytes_of(&arrays[i])));
  return LK_OK;
}

/* ---- Saving ---- */

static lk_status compare_elements(lk_world *world, int count, const lk_named_array *arrays) {
  for (int i = 0; world->size > 1 && i < count; i++) {
    lk_text what = {0};
    lk_text_add(&what, "", "the array '%s'", arrays[i].name);
    uint64_t hash = XXH3_64bits(arrays[i].elements, bytes_of(&arrays[i]));
    LK_TRY(lk_world_require_same(world, hash, what.text));
  }
  return LK_OK;
}

static lk_status write_arrays(const char *folder, int64_t step, int count,
                              const lk_named_array *arrays) {
  struct lk_named_shape *tensors = lk_calloc((size_t)count, sizeof *tensors);
  LK_ALLOCATED(tensors);
  for (int i = 0; i < count; i++)
    tensors[i] = (struct lk_named_shape){arrays[i].name, arrays[i].shape, arrays[i].dtype,
                                         arrays[i].elements};
  lk_tensor_source sources[LK_CHECKPOINT_FILES] = {[LK_MODEL_FILE] = {count, tensors}};
  json_t *state = json_object();
  lk_status status = state ? lk_checkpoint_write(folder, step, sources, state)
                           : lk_fail(LK_NO_MEMORY, "out of memory");
  json_decref(state);
  free(tensors);
  return status;
}

static lk_status write_and_prune(lk_store *self, int64_t step, int count,
                                 const lk_named_array *arrays) {
  const char *folder = self->run.folder.text;
  int64_t previous = self->step;
  LK_REQUIRE(step > 0, "a checkpoint's step must be above 0, and is %" PRId64, step);
  LK_REQUIRE(step > previous,
             "%s has a checkpoint of step %" PRId64 ", so it cannot take one of step %" PRId64
             ": restore it and go on from there, or choose another folder",
             folder, previous, step);
  lk_checkpoint_close(&self->newest);
  LK_TRY(write_arrays(folder, step, count, arrays));
  self->step = step;
  return lk_checkpoint_prune(folder, previous, step, self->keep);
}

lk_status lk_store_save(lk_store *store, int64_t step, int count, const lk_named_array *arrays) {
  lk_world *world = store->world;
  LK_TRY(agree_on_listing(world, count, arrays));
  LK_TRY(lk_world_require_same(world, (uint64_t)step, "the step"));
  LK_TRY(compare_elements(world, count, arrays));
  return lk_world_agree(world,
                        world->rank == 0 ? write_and_prune(store, step, count, arrays) : LK_OK);
}
