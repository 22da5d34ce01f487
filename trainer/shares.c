#include "trainer/shares.h"

#include "collectives/root.h"
#include "ops/sequences.h"
#include "runtime/random.h"
#include "trainer/ragged.h"

#include <string.h>
#include <xxhash.h>

static bool holds_offsets(const lk_array *array) {
  return lk_sequences_name_length(array->name) > 0;
}

static uint64_t hash_name(const lk_array *array) {
  return XXH3_64bits(array->name, strlen(array->name));
}

uint64_t lk_hash_batch_shapes(const lk_data *batch) {
  uint64_t sum = 0;
  for (const lk_array *a = batch->arrays; a < batch->arrays + batch->array_count; a++) {
    const lk_shape *shape = &a->tensor.type.shape;
    size_t bytes = (size_t)(shape->rank - 1) * sizeof(int64_t);
    sum += XXH3_64bits_withSeed(shape->dims + 1, bytes, hash_name(a));
    /* A model may count on the rows of two ragged inputs lining up. */
    for (const lk_array *b = batch->arrays; holds_offsets(a) && b < a; b++)
      if (holds_offsets(b) && lk_offsets_are_equal(&a->tensor, &b->tensor))
        sum += lk_random(hash_name(a) + hash_name(b), 0);
  }
  return sum;
}

lk_status lk_check_fed_arrays(const lk_data *batch) {
  LK_REQUIRE(batch && !batch->tokens.data && !batch->images.count,
             "a batch that is fed must consist of arrays");
  for (const lk_array *a = batch->arrays; a < batch->arrays + batch->array_count; a++) {
    LK_REQUIRE(!a->problem, "%s", a->problem);
    LK_REQUIRE(a->tensor.type.shape.rank > 0, "'%s' is a scalar, but axis 0 must be the sample",
               a->name);
  }
  return LK_OK;
}

lk_status lk_copy_batch(const lk_data *batch, lk_arena *arena, lk_data *out) {
  *out = (lk_data){.array_count = batch->array_count, .has_memory_arrays = true};
  out->arrays = lk_arena_alloc(arena, (size_t)batch->array_count, sizeof(lk_array));
  LK_ALLOCATED(out->arrays);
  for (int i = 0; i < batch->array_count; i++) {
    const lk_tensor *from = &batch->arrays[i].tensor;
    out->arrays[i].name = lk_arena_format(arena, "%s", batch->arrays[i].name);
    out->arrays[i].tensor =
        (lk_tensor){from->type, lk_arena_copy(arena, from->data, lk_type_bytes(&from->type))};
    LK_ALLOCATED(out->arrays[i].name && out->arrays[i].tensor.data);
  }
  return LK_OK;
}

/* `*out` gets every rank's `own`. */
static lk_status gather_all(lk_world *world, const void *own, size_t bytes, lk_arena *arena,
                            void **out) {
  char *all = lk_arena_alloc(arena, (size_t)world->size, bytes);
  LK_TRY(lk_agree_on_memory(world, all != NULL));
  memcpy(all + (size_t)world->rank * bytes, own, bytes);
  *out = all;
  LK_TRY(lk_gather_at_root(world, all, bytes));
  return lk_world_broadcast(world, all, (size_t)world->size * bytes);
}

/* 0 unless all arrays have the same count of rows, which are then samples. */
static int64_t count_dense_samples(const lk_data *share) {
  int64_t count = share->array_count ? share->arrays->tensor.type.shape.dims[0] : 0;
  for (const lk_array *a = share->arrays; a < share->arrays + share->array_count; a++)
    if (holds_offsets(a) || a->tensor.type.shape.dims[0] != count) return 0;
  return count;
}

lk_status lk_count_even_shares(lk_world *world, const lk_data *share, int replicas, lk_arena *arena,
                               int64_t *out) {
  struct outline {
    uint64_t samples, shapes;
  } own = {(uint64_t)count_dense_samples(share), lk_hash_batch_shapes(share)}, *all = NULL;
  LK_TRY(gather_all(world, &own, sizeof own, arena, (void **)&all));
  size_t total = 0;
  for (int rank = 0; rank < world->size; rank++)
    total += all[rank].samples;
  *out = (int64_t)total;
  size_t each = (size_t)replicas;
  for (size_t rank = 0, parts = (size_t)world->size * each; rank < (size_t)world->size; rank++) {
    size_t dealt = lk_share(total, (rank + 1) * each - 1, parts).end -
                   lk_share(total, rank * each, parts).begin;
    if (dealt == 0 || all[rank].samples != dealt || all[rank].shapes != all->shapes) *out = 0;
  }
  return LK_OK;
}

/* The type of the pieces, one after another. Those without rows have no say. */
static lk_status join_types(const char *name, const lk_type *pieces, int count, lk_type *out) {
  int first = 0;
  while (first < count - 1 && pieces[first].shape.dims[0] == 0)
    first++;
  *out = pieces[first];
  for (int rank = first + 1; rank < count; rank++) {
    lk_type expected = pieces[first];
    expected.shape.dims[0] = pieces[rank].shape.dims[0];
    if (expected.shape.dims[0] == 0) continue;
    LK_REQUIRE(expected.dtype == pieces[rank].dtype &&
                   lk_shape_equal(&expected.shape, &pieces[rank].shape),
               "'%s' is %s%s on rank %d, but %s%s on rank %d: shares may differ only on axis 0, so "
               "pad them alike",
               name, lk_dtype_name(pieces[first].dtype), LK_SHOW(pieces[first].shape), first,
               lk_dtype_name(pieces[rank].dtype), LK_SHOW(pieces[rank].shape), rank);
    out->shape.dims[0] += expected.shape.dims[0];
  }
  return LK_OK;
}

/* Each piece counts from 0. Afterwards they count on, with one entry where two pieces meet. */
static lk_status chain_offsets(lk_array *array, const lk_type *pieces, int count, lk_arena *arena) {
  lk_tensor *joined = &array->tensor;
  LK_TRY(lk_context(lk_require_offsets(&joined->type), "'%s'", array->name));
  int64_t *chained = lk_arena_alloc(arena, lk_size(joined), sizeof *chained);
  LK_ALLOCATED(chained);
  size_t last = 0;
  for (size_t rank = 0, next = 0; rank < (size_t)count; rank++) {
    if (pieces[rank].shape.dims[0] == 0) continue;
    LK_REQUIRE(lk_get_integer(joined, next) == 0, "'%s' does not start at 0 on rank %zu",
               array->name, rank);
    int64_t before = chained[last];
    for (int64_t i = 1; i < pieces[rank].shape.dims[0]; i++)
      chained[++last] = (int64_t)((uint64_t)before + (uint64_t)lk_get_integer(joined, ++next));
    next++;
  }
  *joined = (lk_tensor){{LK_I64, LK_SHAPE((int64_t)last + 1)}, chained};
  return LK_OK;
}

static lk_status join_array(lk_world *world, const lk_data *share, lk_arena *arena, lk_array *out) {
  const lk_array *found = lk_find_array(share, out->name);
  lk_tensor own = found ? found->tensor : (lk_tensor){{LK_U8, LK_SHAPE(0)}};
  lk_type *pieces = NULL;
  LK_TRY(gather_all(world, &own.type, sizeof own.type, arena, (void **)&pieces));
  LK_TRY(join_types(out->name, pieces, world->size, &out->tensor.type));
  char *place = out->tensor.data = lk_arena_alloc(arena, lk_type_bytes(&out->tensor.type), 1);
  LK_TRY(lk_agree_on_memory(world, place != NULL));
  for (int rank = 0; rank < world->size; rank++) {
    size_t bytes = lk_type_bytes(&pieces[rank]);
    if (world->rank == rank && own.data) memcpy(place, own.data, bytes);
    if (rank > 0 && world->rank == rank)
      LK_TRY(lk_world_exchange(world, 0, place, bytes, 0, NULL, 0));
    if (rank > 0 && world->rank == 0)
      LK_TRY(lk_world_exchange(world, rank, NULL, 0, rank, place, bytes));
    place += bytes;
  }
  LK_TRY(lk_world_broadcast(world, out->tensor.data, lk_type_bytes(&out->tensor.type)));
  if (!holds_offsets(out)) return LK_OK;
  return lk_world_agree(world, chain_offsets(out, pieces, world->size, arena));
}

/* The names of the arrays on the lowest rank that has any. */
static lk_status agree_on_names(lk_world *world, const lk_data *share, lk_arena *arena,
                                lk_data *out) {
  enum { NAME_BYTES = 1024 };
  int *counts = NULL;
  LK_TRY(gather_all(world, &share->array_count, sizeof(int), arena, (void **)&counts));
  int source = 0;
  while (source < world->size - 1 && counts[source] == 0)
    source++;
  *out = (lk_data){.array_count = counts[source], .has_memory_arrays = true};
  out->arrays = lk_arena_alloc(arena, (size_t)out->array_count, sizeof(lk_array));
  LK_TRY(lk_agree_on_memory(world, out->arrays != NULL));
  for (int i = 0; i < out->array_count; i++) {
    char name[NAME_BYTES] = {0};
    if (world->rank == source) snprintf(name, sizeof name, "%s", share->arrays[i].name);
    char *names = NULL;
    LK_TRY(gather_all(world, name, sizeof name, arena, (void **)&names));
    out->arrays[i].name = names + (size_t)source * sizeof name;
  }
  return LK_OK;
}

lk_status lk_join_shares(lk_world *world, const lk_data *share, lk_arena *arena, lk_data *out) {
  LK_TRY(agree_on_names(world, share, arena, out));
  for (int i = 0; i < out->array_count; i++)
    LK_TRY(join_array(world, share, arena, &out->arrays[i]));
  return LK_OK;
}
