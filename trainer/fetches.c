#include "trainer/fetches.h"

#include "executor/passes/samples.h"
#include "onnx/onnx.h"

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

lk_status lk_describe_fetches(lk_fetches *fetches, const lk_graph *step) {
  const lk_samples *samples = fetches->count ? lk_locate_samples(step) : NULL;
  LK_ALLOCATED(samples || !fetches->count);
  for (lk_fetch *fetch = fetches->items; fetch < fetches->items + fetches->count; fetch++) {
    lk_value value = LK_NO_VALUE;
    for (const lk_result *r = step->results; r < step->results + step->result_count; r++)
      if (r->role == LK_FETCHED && strcmp(r->name, fetch->name) == 0) value = r->value;
    LK_REQUIRE(value, "cannot fetch '%s': that weight is not trained", fetch->name);
    fetch->has_samples =
        fetch->gradient_of < 0 && samples[value].holds == LK_SAMPLES && samples[value].axis == 0;
    fetch->type = lk_info(step, value)->type;
    if (fetch->has_samples) fetch->type.shape.dims[0] = 0;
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

static bool keep_piece(lk_fetch *fetch, const lk_tensor *result, size_t place, lk_arena *arena) {
  lk_fetched_piece piece = {
      {result->type, lk_arena_copy(arena, result->data, lk_type_bytes(&result->type))}, place};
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
        !keep_piece(fetch, lk_plan_fetch(plan, fetch->name), places.begin, &self->step_arena);
  pthread_mutex_unlock(&self->lock);
}

static int by_place(const void *a, const void *b) {
  size_t first = ((const lk_fetched_piece *)a)->first_place;
  size_t second = ((const lk_fetched_piece *)b)->first_place;
  return (first > second) - (first < second);
}

static void add_to(const lk_tensor *sum, const lk_tensor *term, double factor) {
  for (size_t i = 0; i < lk_size(sum); i++)
    lk_set(sum, i, lk_get(sum, i) + factor * lk_get(term, i));
}

static lk_status join_pieces(lk_fetch *fetch, double loss_scale, lk_arena *arena) {
  const lk_fetched_piece *pieces = fetch->pieces;
  if (fetch->piece_count) qsort(fetch->pieces, fetch->piece_count, sizeof *pieces, by_place);
  if (fetch->gradient_of < 0 && !fetch->has_samples) {
    if (fetch->piece_count) fetch->whole = pieces->tensor;
    return LK_OK;
  }
  lk_type type = fetch->piece_count ? pieces->tensor.type : fetch->type;
  for (size_t i = 1; fetch->has_samples && i < fetch->piece_count; i++)
    type.shape.dims[0] += pieces[i].tensor.type.shape.dims[0];
  /* A gradient has room behind it for another process's. */
  char *place = lk_arena_alloc(arena, lk_type_bytes(&type), fetch->has_samples ? 1 : 2);
  LK_ALLOCATED(place);
  fetch->whole = (lk_tensor){type, place};
  for (size_t i = 0; i < fetch->piece_count; i++) {
    size_t bytes = lk_type_bytes(&pieces[i].tensor.type);
    if (fetch->has_samples) {
      memcpy(place, pieces[i].tensor.data, bytes);
      place += bytes;
    } else {
      add_to(&fetch->whole, &pieces[i].tensor, 1 / loss_scale);
    }
  }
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

lk_status lk_fetches_join(lk_fetches *fetches, lk_world *world, double loss_scale) {
  if (fetches->count == 0) return LK_OK;
  lk_status status = fetches->ran_out ? lk_fail(LK_NO_MEMORY, "out of memory") : LK_OK;
  for (int i = 0; status == LK_OK && i < fetches->count; i++)
    status = join_pieces(&fetches->items[i], loss_scale, &fetches->step_arena);
  LK_TRY(lk_world_agree(world, status));
  for (int i = 0; i < fetches->count; i++)
    if (fetches->items[i].gradient_of >= 0)
      LK_TRY(sum_over_processes(world, &fetches->items[i].whole));
  return LK_OK;
}
