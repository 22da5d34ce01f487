#include "executor/buckets.h"

#include "ops/ops.h"
#include "runtime/device.h"

#include <stdlib.h>

/* So that a weight starts on a cache line in either type. */
enum { ALIGNED_ELEMENTS = LK_ALIGNMENT / 2 };

/* A weight or a bucket, and the node that finishes its gradient. */
typedef struct finish {
  int place, index;
} finish;

static int by_place(const void *left, const void *right) {
  const finish *a = left;
  const finish *b = right;
  return a->place != b->place ? a->place - b->place : a->index - b->index;
}

/* Vectors (biases and norms' scales) are small, and sensitive to rounding: they stay in fp32. */
static bool is_matrix(const lk_shape *shape) {
  int long_axes = 0;
  for (int axis = 0; axis < shape->rank; axis++)
    long_axes += shape->dims[axis] > 1;
  return long_axes > 1;
}

/* Weights of one type and decay share buckets. `ends` gets each bucket's last weight's finish. */
static void fill_buckets(const lk_graph *step, const finish *order, int count,
                         const lk_bucket_rules *rules, lk_state_layout *layout, finish *ends) {
  int open[2][2] = {{-1, -1}, {-1, -1}};
  for (int i = 0; i < count; i++) {
    int weight = order[i].index;
    const lk_shape *shape = &step->weights[weight].shape;
    lk_dtype dtype = is_matrix(shape) ? layout->low : LK_F32;
    bool decays = rules->decays[weight];
    bool by_rows = rules->by_rows[weight];
    int alone = -1;
    int *index = by_rows ? &alone : &open[dtype != LK_F32][decays];
    if (*index < 0) {
      *index = layout->bucket_count++;
      layout->buckets[*index] = (lk_bucket){.dtype = dtype, .decays = decays, .by_rows = by_rows};
    }
    lk_bucket *bucket = &layout->buckets[*index];
    layout->slots[weight] = (lk_slot){*index, bucket->count};
    ends[*index] = (finish){i, *index};
    bucket->count += lk_round_up(LK_MAX(lk_elements(shape), 1), ALIGNED_ELEMENTS);
    bucket->weight_count++;
    if (bucket->count * sizeof(float) >= rules->bytes) *index = -1;
  }
}

static lk_status sort_buckets(lk_state_layout *layout, int weight_count, finish *ends,
                              lk_arena *arena) {
  size_t count = (size_t)layout->bucket_count;
  lk_bucket *sorted = lk_arena_alloc(arena, count, sizeof *sorted);
  int *renumbered = lk_arena_alloc(arena, count, sizeof *renumbered);
  LK_ALLOCATED(sorted && renumbered);
  qsort(ends, count, sizeof *ends, by_place);
  for (int i = 0; i < layout->bucket_count; i++) {
    sorted[i] = layout->buckets[ends[i].index];
    renumbered[ends[i].index] = i;
  }
  layout->buckets = sorted;
  for (int weight = 0; weight < weight_count; weight++)
    if (layout->slots[weight].bucket >= 0)
      layout->slots[weight].bucket = renumbered[layout->slots[weight].bucket];
  return LK_OK;
}

static void place_bucket(lk_state_layout *layout, lk_bucket *bucket, const lk_comm *comm) {
  /* NCCL needs shards of one size, and the next bucket must be aligned. */
  _Static_assert(ALIGNED_ELEMENTS % LK_SHARD_GRAIN == 0, "shards would differ");
  bucket->count = lk_round_up(bucket->count, ALIGNED_ELEMENTS * (size_t)comm->size);
  lk_range shards = {(size_t)comm->first_shard, (size_t)comm->first_shard + (size_t)comm->members};
  bucket->held = layout->sharded && !bucket->by_rows
                     ? lk_shard_span(bucket->count, shards, (size_t)comm->size)
                     : (lk_range){0, bucket->count};
  size_t held_bytes = lk_range_size(bucket->held) * sizeof(float);
  size_t bytes[LK_REGION_COUNT] = {[LK_WEIGHTS] = bucket->count * lk_dtype_size(bucket->dtype),
                                   [LK_MASTER] = bucket->dtype == LK_F32 ? 0 : held_bytes,
                                   [LK_FIRST_MOMENT] = layout->moment_count > 0 ? held_bytes : 0,
                                   [LK_SECOND_MOMENT] = layout->moment_count > 1 ? held_bytes : 0};
  bytes[bucket->by_rows ? LK_TABLE_GRADIENTS : LK_GRADIENTS] = bucket->count * sizeof(float);
  for (int region = 0; region < LK_REGION_COUNT; region++) {
    bucket->starts[region] = layout->bytes[region];
    layout->bytes[region] += bytes[region];
  }
}

lk_status lk_plan_buckets(const lk_graph *step, const lk_bucket_rules *rules, const lk_comm *comm,
                          lk_arena *arena, lk_state_layout *layout) {
  size_t weight_count = (size_t)step->weight_count;
  finish *order = lk_arena_alloc(arena, weight_count, sizeof *order);
  finish *ends = lk_arena_alloc(arena, weight_count, sizeof *ends);
  layout->buckets = lk_arena_alloc(arena, weight_count, sizeof *layout->buckets);
  layout->slots = lk_arena_alloc(arena, weight_count, sizeof *layout->slots);
  LK_ALLOCATED(order && ends && layout->buckets && layout->slots);

  int count = 0;
  for (int i = 0; i < step->result_count; i++) {
    const lk_result *result = &step->results[i];
    if (result->role == LK_UPDATE || result->role == LK_MEASURED)
      layout->slots[result->weight].is_statistic = true;
    if (result->role == LK_GRADIENT)
      order[count++] = (finish){lk_info(step, result->value)->producer->place, result->weight};
  }
  qsort(order, (size_t)count, sizeof *order, by_place);
  for (size_t weight = 0; weight < weight_count; weight++)
    layout->slots[weight].bucket = -1;
  fill_buckets(step, order, count, rules, layout, ends);
  LK_TRY(sort_buckets(layout, step->weight_count, ends, arena));

  for (int i = 0; i < layout->bucket_count; i++)
    place_bucket(layout, &layout->buckets[i], comm);
  for (size_t weight = 0; weight < weight_count; weight++) {
    if (layout->slots[weight].bucket >= 0) continue;
    layout->slots[weight].offset = layout->bytes[LK_UNTRAINED] / sizeof(float);
    layout->bytes[LK_UNTRAINED] +=
        lk_round_up(lk_elements(&step->weights[weight].shape) * sizeof(float), LK_ALIGNMENT);
  }
  return LK_OK;
}

lk_dtype lk_weight_dtype(const lk_state_layout *layout, int weight) {
  int bucket = layout->slots[weight].bucket;
  return bucket < 0 ? LK_F32 : layout->buckets[bucket].dtype;
}

lk_location lk_bucket_location(const lk_bucket *bucket, lk_region region, size_t index) {
  if (region == LK_MASTER && bucket->dtype == LK_F32) region = LK_WEIGHTS;
  size_t size = region == LK_WEIGHTS ? lk_dtype_size(bucket->dtype) : sizeof(float);
  size_t first = region == LK_WEIGHTS || region == LK_GRADIENTS ? 0 : bucket->held.begin;
  return (lk_location){region, bucket->starts[region] + (index - first) * size};
}

lk_location lk_weight_location(const lk_state_layout *layout, int weight) {
  lk_slot slot = layout->slots[weight];
  if (slot.bucket < 0) return (lk_location){LK_UNTRAINED, slot.offset * sizeof(float)};
  return lk_bucket_location(&layout->buckets[slot.bucket], LK_WEIGHTS, slot.offset);
}

lk_value lk_state_at(lk_graph *g, lk_location where, lk_dtype dtype, lk_shape shape) {
  lk_attrs attrs = {
      .dtype = dtype, .shape = shape, .index = (int)where.region, .start = (int64_t)where.offset};
  return lk_emit(g, &lk_op_state, &attrs, 0, NULL);
}
