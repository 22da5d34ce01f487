#include "trainer/profile.h"

#include "collectives/root.h"

#include <stdlib.h>
#include <string.h>

enum { TRACED_STEPS = 10, TIMED_EVERY = 16 };

lk_timing lk_timing_of(int64_t done, bool traces) {
  if (traces && done >= 1 && done <= TRACED_STEPS) return LK_TRACED;
  return done % TIMED_EVERY == 1 ? LK_TIMED : LK_UNTIMED;
}

static lk_status add_time(lk_profile *self, const char *name, double seconds) {
  int i = 0;
  while (i < self->op_count && self->ops[i].name != name)
    i++;
  if (i == self->op_count) {
    struct lk_op_time *ops = lk_arena_grow(&self->arena, self->ops, (size_t)i, sizeof *ops);
    LK_ALLOCATED(ops);
    self->ops = ops;
    ops[self->op_count++] = (struct lk_op_time){name, 0};
  }
  self->ops[i].seconds += seconds;
  return LK_OK;
}

/* In the Trace Event format, a replica is a process and a lane is a thread. */
static lk_status start_timeline(lk_profile *self, int replica, double began) {
  static const char *const lanes[] = {[LK_LANE_COMPUTE] = "compute",
                                      [LK_LANE_COMMUNICATION] = "communication",
                                      [LK_LANE_COPY] = "data"};
  self->origin = began;
  self->timeline = json_pack("[{s:s, s:s, s:i, s:{s:s}}]", "ph", "M", "name", "process_name", "pid",
                             replica + 1, "args", "name", lk_path_of("replica %d", replica).text);
  for (int lane = 0; lane < (int)LK_COUNT(lanes); lane++) {
    json_t *title = json_pack("{s:s, s:s, s:i, s:i, s:{s:s}}", "ph", "M", "name", "thread_name",
                              "pid", replica + 1, "tid", replica * LK_LANE_COUNT + lane + 1, "args",
                              "name", lanes[lane]);
    LK_ALLOCATED(json_array_append_new(self->timeline, title) == 0);
  }
  return LK_OK;
}

typedef struct span {
  const char *op, *node;
  lk_lane lane;
  double begin, end;
  const char *operands;
  double multiply_adds;
} span;

/* A name that is not UTF-8 is left out. */
static lk_status add_span(lk_profile *self, int replica, int64_t step, span own) {
  json_t *event =
      json_pack("{s:s, s:s, s:i, s:i, s:f, s:f, s:{s:I, s:o*, s:s*, s:o*}}", "ph", "X", "name",
                own.op, "pid", replica + 1, "tid", replica * LK_LANE_COUNT + (int)own.lane + 1,
                "ts", 1e6 * (own.begin - self->origin), "dur", 1e6 * (own.end - own.begin), "args",
                "step", (json_int_t)step, "node", json_string(own.node), "operands", own.operands,
                "multiply_adds", own.multiply_adds > 0 ? json_real(own.multiply_adds) : NULL);
  LK_ALLOCATED(json_array_append_new(self->timeline, event) == 0);
  return LK_OK;
}

lk_status lk_profile_add(lk_profile *self, const lk_plan *plan, double began, lk_timing timing,
                         int64_t step) {
  static const char feeding[] = "feed";
  static const char fetching[] = "fetch";
  int replica = plan->target->comm->rank;
  if (timing == LK_TRACED && !self->timeline) LK_TRY(start_timeline(self, replica, began));
  span own = {feeding, NULL, LK_LANE_COPY, began, plan->started_at};
  for (int i = plan->feed_count;; i++) {
    LK_TRY(add_time(self, own.op, own.end - own.begin));
    if (timing == LK_TRACED) LK_TRY(add_span(self, replica, step, own));
    if (i == plan->handle_count) return LK_OK;
    const lk_handle *handle = &plan->handles[i];
    own = (span){handle->op ? handle->op->name : fetching,
                 handle->name,
                 handle->lane,
                 own.end,
                 handle->ended_at,
                 handle->operands,
                 handle->multiply_adds};
  }
}

void lk_profile_clear(lk_profile *self) {
  json_decref(self->timeline);
  lk_arena_free(&self->arena);
  *self = (lk_profile){0};
}

json_t *lk_profile_to_json(const lk_profile *self) {
  json_t *ops = json_object();
  for (int i = 0; ops && i < self->op_count; i++) {
    json_t *milliseconds = json_real(1e3 * self->ops[i].seconds / self->steps);
    if (json_object_set_new(ops, self->ops[i].name, milliseconds) == 0) continue;
    json_decref(ops);
    return NULL;
  }
  return ops;
}

/* ---- Gathering ---- */

typedef struct gathering {
  lk_world *world;
  char *own;     /* This process's items, as text. */
  size_t *sizes; /* Of each process's. */
  char *room;
  json_t *all;
} gathering;

static lk_status make_room(gathering *self) {
  size_t most = 0;
  for (int rank = 1; self->world->rank == 0 && rank < self->world->size; rank++)
    most = LK_MAX(most, self->sizes[rank]);
  self->room = lk_calloc(most, 1);
  LK_ALLOCATED(self->room);
  return LK_OK;
}

/* Rank 0 receives all that it is owed, whatever fails. */
static lk_status collect(gathering *self) {
  lk_world *world = self->world;
  if (world->rank != 0)
    return lk_world_exchange(world, 0, self->own, self->sizes[world->rank], 0, NULL, 0);
  bool failed = false;
  for (int rank = 1; rank < world->size; rank++) {
    LK_TRY(lk_world_exchange(world, rank, NULL, 0, rank, self->room, self->sizes[rank]));
    json_t *items = json_loadb(self->room, self->sizes[rank], 0, NULL);
    failed |= json_array_extend(self->all, items) != 0;
    json_decref(items);
  }
  LK_ALLOCATED(!failed);
  return LK_OK;
}

static lk_status write_object(const char *key, json_t *items, const char *path) {
  json_t *object = json_pack("{s:O}", key, items);
  char *text = json_dumps(object, JSON_COMPACT | JSON_REAL_PRECISION(12));
  json_decref(object);
  LK_ALLOCATED(text);
  LK_DOING(LK_FILING, "a write of the profile");
  lk_status status = lk_write_file(path, text, strlen(text));
  free(text);
  return status;
}

static lk_status gather_and_write(gathering *self, const char *key, const char *path) {
  lk_world *world = self->world;
  LK_TRY(lk_agree_on_memory(world, self->own && self->sizes));
  self->sizes[world->rank] = strlen(self->own);
  LK_TRY(lk_gather_at_root(world, self->sizes, sizeof *self->sizes));
  LK_TRY(lk_world_agree(world, make_room(self)));
  LK_TRY(lk_world_agree(world, collect(self)));
  return lk_world_agree(world, world->rank == 0 ? write_object(key, self->all, path) : LK_OK);
}

lk_status lk_write_gathered(lk_world *world, json_t *items, const char *key, const char *path) {
  gathering self = {.world = world,
                    .own = json_dumps(items, JSON_COMPACT),
                    .sizes = lk_calloc((size_t)world->size, sizeof(size_t)),
                    .all = items};
  lk_status status = gather_and_write(&self, key, path);
  free(self.own);
  free(self.sizes);
  free(self.room);
  json_decref(items);
  return status;
}
