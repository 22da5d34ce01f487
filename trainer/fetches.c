#include "trainer/fetches.h"

#include "executor/passes/samples.h"
#include "onnx/onnx.h"
#include "trainer/engine.h"
#include "trainer/shares.h"

#include <stdlib.h>
#include <string.h>

static const char gradient_ending[] = ".grad";

static int weight_behind(const lk_graph *model, const char *name) {
  if (!lk_ends_with(name, gradient_ending)) return -1;
  int length = (int)(strlen(name) - strlen(gradient_ending));
  return lk_find_weight(model, lk_path_of("%.*s", length, name).text);
}

lk_status lk_fetches_open(lk_fetches *fetches, const char *const *names, const lk_graph *model,
                          lk_arena *arena) {
  *fetches = (lk_fetches){.lock = PTHREAD_MUTEX_INITIALIZER};
  for (; names && *names; names++) {
    lk_fetch fetch = {lk_arena_format(arena, "%s", *names), weight_behind(model, *names)};
    fetches->items = lk_arena_grow(arena, fetches->items, (size_t)fetches->count, sizeof fetch);
    LK_ALLOCATED(fetches->items && fetch.name);
    fetches->items[fetches->count++] = fetch;
  }
  return LK_OK;
}

void lk_fetches_close(lk_fetches *fetches) {
  lk_arena_free(&fetches->step_arena);
}

/* Of the nodes that share a name, the last has the result of them all. */
static lk_value find_value(const lk_graph *g, const char *name, lk_arena *arena) {
  for (int i = 0; i < g->result_count; i++)
    if (strcmp(g->results[i].name, name) == 0) return g->results[i].value;
  for (int i = g->node_count - 1; i >= 0; i--) {
    const lk_node *node = g->nodes[i];
    int output =
        node->name && strcmp(node->name, name) == 0 ? 0 : lk_onnx_find_output(node, name, arena);
    if (output >= 0 && output < node->output_count) return node->outputs[output];
  }
  return LK_NO_VALUE;
}

lk_status lk_add_fetched_values(const lk_fetches *fetches, const lk_graph *source, lk_graph *model,
                                lk_arena *arena) {
  const lk_graph *named = source->nodes == model->nodes ? source : model;
  lk_result *results =
      lk_arena_alloc(arena, (size_t)fetches->count + (size_t)model->result_count, sizeof *results);
  LK_ALLOCATED(results);
  int count = 0;
  for (const lk_fetch *fetch = fetches->items; fetch < fetches->items + fetches->count; fetch++) {
    if (fetch->gradient_of >= 0) continue;
    lk_value value = find_value(named, fetch->name, arena);
    LK_REQUIRE(value || !lk_ends_with(fetch->name, gradient_ending),
               "cannot fetch '%s': the model has no parameter of that name; tied ones go by one of "
               "theirs, which `lockstep inspect --dot` shows",
               fetch->name);
    LK_REQUIRE(
        value,
        "cannot fetch '%s': no output, node or value has that name; `lockstep inspect --dot` "
        "shows them",
        fetch->name);
    results[count++] = (lk_result){.value = value, .name = fetch->name};
  }
  memcpy(results + count, model->results, (size_t)model->result_count * sizeof *results);
  model->results = results;
  model->result_count += count;
  return LK_OK;
}

static void note_samples(lk_fetch *fetch, const lk_task *task, lk_samples where) {
  const lk_sequence_set *set = NULL;
  if (where.holds == LK_RAGGED_ROWS && where.sequences && where.step == 1)
    set = lk_find_sequences(task, where.sequences, strlen(where.sequences));
  fetch->set = set ? (int)(set - task->sets) : -1;
  fetch->has_samples = fetch->gradient_of < 0 && (where.holds == LK_SAMPLES || set) &&
                       where.axis == 0 && where.step * where.count == fetch->type.shape.dims[0];
  /* Samples cannot be followed through a gathered batch, but the output is dealt out again. */
  fetch->has_samples |=
      !lk_has_own_loss(task) && strcmp(fetch->name, task->model->results->name) == 0;
  if (fetch->has_samples) fetch->type.shape.dims[0] = 0;
}

lk_status lk_describe_fetches(const lk_task *task, const lk_graph *step) {
  lk_fetches *fetches = task->fetches;
  const lk_samples *samples = fetches->count ? lk_locate_samples(step) : NULL;
  LK_ALLOCATED(samples || !fetches->count);
  for (lk_fetch *fetch = fetches->items; fetch < fetches->items + fetches->count; fetch++) {
    lk_value value = LK_NO_VALUE;
    for (const lk_result *r = step->results; r < step->results + step->result_count; r++)
      if (r->role == LK_FETCHED && strcmp(r->name, fetch->name) == 0) value = r->value;
    LK_REQUIRE(value, "cannot fetch '%s': that weight is not trained", fetch->name);
    fetch->type = lk_info(step, value)->type;
    note_samples(fetch, task, samples[value]);
  }
  return LK_OK;
}

void lk_fetches_reset(lk_fetches *fetches) {
  lk_arena_free(&fetches->step_arena);
  fetches->ran_out = false;
  for (lk_fetch *fetch = fetches->items; fetch < fetches->items + fetches->count; fetch++) {
    fetch->pieces = NULL;
    fetch->piece_count = 0;
    fetch->whole = (lk_tensor){0};
  }
}

static bool keep_piece(lk_fetch *fetch, const lk_tensor *result, lk_range places, lk_arena *arena) {
  lk_fetched_piece piece = {
      {result->type, lk_arena_copy(arena, result->data, lk_type_bytes(&result->type))}, places};
  lk_fetched_piece *pieces = lk_arena_grow(arena, fetch->pieces, fetch->piece_count, sizeof piece);
  if (!pieces || !piece.tensor.data) return false;
  fetch->pieces = pieces;
  pieces[fetch->piece_count++] = piece;
  return true;
}

void lk_fetches_take(void *fetches, const lk_plan *plan, lk_range places) {
  lk_fetches *self = fetches;
  pthread_mutex_lock(&self->lock);
  for (lk_fetch *fetch = self->items; fetch < self->items + self->count; fetch++)
    self->ran_out |=
        !keep_piece(fetch, lk_plan_fetch(plan, fetch->name), places, &self->step_arena);
  pthread_mutex_unlock(&self->lock);
}

static int by_place(const void *a, const void *b) {
  size_t first = ((const lk_fetched_piece *)a)->places.begin;
  size_t second = ((const lk_fetched_piece *)b)->places.begin;
  return (first > second) - (first < second);
}

static void add_to(const lk_tensor *sum, const lk_tensor *term, double factor) {
  for (size_t i = 0; i < lk_size(sum); i++)
    lk_set(sum, i, lk_get(sum, i) + factor * lk_get(term, i));
}

/* The rows of a piece that belong to the samples at some places. Ragged rows end in spare ones. */
static lk_range rows_within(const lk_fetch *fetch, const lk_fetched_step *step,
                            const lk_fetched_piece *piece, lk_range places) {
  places = lk_overlap(places, piece->places);
  if (lk_range_size(places) == 0) return (lk_range){0};
  lk_range before = {piece->places.begin, places.begin};
  if (fetch->set < 0) {
    size_t each = (size_t)piece->tensor.type.shape.dims[0] / lk_range_size(piece->places);
    return (lk_range){each * lk_range_size(before), each * (places.end - before.begin)};
  }
  const lk_sequence_set *set = &step->task->sets[fetch->set];
  const lk_sampler *sampler = &step->task->sampler;
  int64_t first = lk_extent_at(set, sampler, (lk_batch){step->batch.epoch, before}).rows;
  int64_t count = lk_extent_at(set, sampler, (lk_batch){step->batch.epoch, places}).rows;
  return (lk_range){(size_t)first, (size_t)(first + count)};
}

/* The rows of `to` may be larger, if its sequences are padded to a greater length. */
static void copy_rows(const lk_tensor *from, lk_range rows, const lk_tensor *to, size_t first) {
  const lk_shape *shape = &from->type.shape;
  size_t size = lk_dtype_size(from->type.dtype);
  size_t width = lk_span(shape, 1, shape->rank);
  size_t room = lk_span(&to->type.shape, 1, shape->rank);
  const char *source = (char *)from->data + rows.begin * width * size;
  char *target = (char *)to->data + first * room * size;
  if (width == room) {
    memcpy(target, source, lk_range_size(rows) * width * size);
    return;
  }
  lk_view places = lk_dense_view(&to->type.shape, NULL);
  for (size_t i = 0; i < lk_range_size(rows) * width; i++)
    memcpy(target + (size_t)lk_view_locate(shape, &places, i) * size, source + i * size, size);
}

/* What the pieces have of the samples at `places`, in order. */
static lk_status collect(const lk_fetch *fetch, const lk_fetched_step *step, lk_range places,
                         lk_arena *arena, lk_tensor *out) {
  lk_type type = fetch->type;
  size_t count = 0;
  for (size_t i = 0; i < fetch->piece_count; i++) {
    const lk_type *own = &fetch->pieces[i].tensor.type;
    size_t rows = lk_range_size(rows_within(fetch, step, &fetch->pieces[i], places));
    if (rows && count == 0) type = *own;
    for (int axis = 1; rows && axis < type.shape.rank; axis++)
      type.shape.dims[axis] = LK_MAX(type.shape.dims[axis], own->shape.dims[axis]);
    count += rows;
  }
  type.shape.dims[0] = (int64_t)count;
  *out = (lk_tensor){type, lk_arena_alloc(arena, lk_type_bytes(&type), 1)};
  LK_ALLOCATED(out->data);
  for (size_t i = 0, done = 0; i < fetch->piece_count; i++) {
    lk_range rows = rows_within(fetch, step, &fetch->pieces[i], places);
    if (lk_range_size(rows)) copy_rows(&fetch->pieces[i].tensor, rows, out, done);
    done += lk_range_size(rows);
  }
  return LK_OK;
}

/* Gives every process all pieces: one for each part of the batch. */
static lk_status pool_pieces(lk_fetch *fetch, const lk_fetched_step *step, lk_arena *arena) {
  int parts = lk_parts_of(step->task, step->batch);
  lk_fetched_piece *pooled = lk_arena_alloc(arena, (size_t)parts, sizeof *pooled);
  for (int part = 0; part < parts; part++) {
    lk_range places = lk_batch_part(step->batch, part, parts).places;
    lk_array own = {.name = "fetched"};
    lk_status status = pooled ? collect(fetch, step, places, arena, &own.tensor)
                              : lk_fail(LK_NO_MEMORY, "out of memory");
    LK_TRY(lk_world_agree(step->world, status));
    LK_ALLOCATED(pooled);
    lk_data all;
    LK_TRY(lk_join_shares(step->world, &(lk_data){.array_count = 1, .arrays = &own}, arena, &all));
    pooled[part] = (lk_fetched_piece){all.arrays->tensor, places};
  }
  fetch->pieces = pooled;
  fetch->piece_count = (size_t)parts;
  return LK_OK;
}

static lk_status add_pieces(lk_fetch *fetch, double loss_scale, lk_arena *arena) {
  lk_type type = fetch->piece_count ? fetch->pieces->tensor.type : fetch->type;
  /* It has room behind it for another process's. */
  fetch->whole = (lk_tensor){type, lk_arena_alloc(arena, lk_type_bytes(&type), 2)};
  LK_ALLOCATED(fetch->whole.data);
  for (size_t i = 0; i < fetch->piece_count; i++)
    add_to(&fetch->whole, &fetch->pieces[i].tensor, 1 / loss_scale);
  return LK_OK;
}

static lk_status sum_over_processes(lk_world *world, const lk_tensor *sum) {
  size_t bytes = lk_type_bytes(&sum->type);
  lk_tensor other = {sum->type, (char *)sum->data + bytes};
  if (world->rank != 0) LK_TRY(lk_world_exchange(world, 0, sum->data, bytes, 0, NULL, 0));
  for (int rank = 1; world->rank == 0 && rank < world->size; rank++) {
    LK_TRY(lk_world_exchange(world, rank, NULL, 0, rank, other.data, bytes));
    add_to(sum, &other, 1);
  }
  return lk_world_broadcast(world, sum->data, bytes);
}

static lk_status join_pieces(lk_fetch *fetch, const lk_fetched_step *step, lk_arena *arena) {
  if (fetch->piece_count) qsort(fetch->pieces, fetch->piece_count, sizeof *fetch->pieces, by_place);
  if (fetch->gradient_of >= 0) {
    LK_TRY(lk_world_agree(step->world, add_pieces(fetch, step->loss_scale, arena)));
    return sum_over_processes(step->world, &fetch->whole);
  }
  if (!fetch->has_samples) {
    if (fetch->piece_count) fetch->whole = fetch->pieces->tensor;
    return LK_OK;
  }
  if (step->own_places) LK_TRY(pool_pieces(fetch, step, arena));
  lk_range places = step->own_places ? *step->own_places : step->batch.places;
  return lk_world_agree(step->world, collect(fetch, step, places, arena, &fetch->whole));
}

lk_status lk_fetches_join(lk_fetches *fetches, const lk_fetched_step *step) {
  if (fetches->count == 0) return LK_OK;
  lk_status status = fetches->ran_out ? lk_fail(LK_NO_MEMORY, "out of memory") : LK_OK;
  LK_TRY(lk_world_agree(step->world, status));
  for (int i = 0; i < fetches->count; i++)
    LK_TRY(join_pieces(&fetches->items[i], step, &fetches->step_arena));
  return LK_OK;
}
