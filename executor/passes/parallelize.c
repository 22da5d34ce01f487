/* Turns a step on the local samples into one replica's share of the global step.
 *
 * A bucket is reduced as soon as backward has filled it and those before it. Updates come last,
 * after a barrier, since the group's members read the same weights. Where one group holds every
 * replica and nothing is clipped, there is no separate reduction: the owner of a shard reads its
 * peers' gradients as it updates.
 *
 * A table that goes by rows is not reduced. Every replica gets all rows, adds up those of the part
 * that it updates, and clears them afterwards. */
#include "executor/passes/passes.h"

#include "executor/packings.h"
#include "executor/passes/rewrite.h"

#include <math.h>

/* This replica's part of a table that goes by rows. */
typedef struct table {
  lk_attrs rows;
  lk_range elements;
  lk_value sums, indices;
} table;

typedef struct sharing {
  lk_rewrite rewrite;
  const lk_duty *duty;
  lk_graph *g;
  int *first_gradient, *next_gradient; /* Lists of results per old value, counted from 1. */
  int *stored;                         /* Per bucket: how many of its gradients are in place. */
  int reduced;                         /* How many buckets are. */
  table *tables;                       /* Per bucket. */
  lk_value factors, squares;           /* Of the update. */
} sharing;

static lk_value bucket_part(const sharing *pass, const lk_bucket *bucket, lk_region region,
                            lk_range range) {
  lk_dtype dtype = region == LK_WEIGHTS ? bucket->dtype : LK_F32;
  return lk_state_at(pass->g, lk_bucket_location(bucket, region, range.begin), dtype,
                     LK_SHAPE((int64_t)lk_range_size(range)));
}

static lk_value gradients_at(const sharing *pass, const lk_bucket *bucket, int member, size_t index,
                             lk_shape shape) {
  lk_location where = lk_bucket_location(bucket, LK_GRADIENTS, index);
  where.offset += (size_t)member * pass->duty->layout->bytes[LK_GRADIENTS];
  return lk_state_at(pass->g, where, LK_F32, shape);
}

static lk_value gradients_of(const sharing *pass, const lk_bucket *bucket, int member,
                             lk_range range) {
  if (bucket->by_rows) return bucket_part(pass, bucket, LK_TABLE_GRADIENTS, range);
  return gradients_at(pass, bucket, member, range.begin, LK_SHAPE((int64_t)lk_range_size(range)));
}

static bool sums_while_updating(const lk_duty *duty) {
  return duty->comm->size == 1 ||
         (duty->layout->sharded && duty->comm->members == duty->comm->size &&
          !lk_needs_gradient_norm(&duty->rule));
}

/* An idle replica must still take part, although nothing may read the sum. */
static lk_value all_reduce(const sharing *pass, lk_value x) {
  lk_graph *g = pass->g;
  lk_value sum = lk_emit(g, &lk_op_all_reduce, NULL, LK_INPUTS(x));
  lk_graph_add_result(g, (lk_result){.value = sum, .role = LK_KEPT});
  return sum;
}

static lk_value own_share(const sharing *pass, lk_value x) {
  return pass->duty->rows ? x : lk_zeros_like(pass->g, x);
}

/* A sum carries the other reductions too: each replica puts its values in a row of zeros of its
 * own. An idle one gives what changes nothing. */
static lk_value reduce_over_replicas(const sharing *pass, lk_value x, lk_reduction reduction) {
  static const double neutral[] = {
      [LK_SUM] = 0, [LK_PRODUCT] = 1, [LK_MAXIMUM] = -INFINITY, [LK_MINIMUM] = INFINITY};
  lk_graph *g = pass->g;
  const lk_comm *comm = pass->duty->comm;
  if (comm->size == 1) return x;
  int64_t count = (int64_t)lk_size_of(g, x);
  lk_value own = pass->duty->rows
                     ? lk_reshape(g, lk_cast(g, x, LK_F64), LK_SHAPE(count))
                     : lk_expand(g, lk_scalar(g, LK_F64, neutral[reduction]), LK_SHAPE(count));
  lk_attrs row = {.shape = LK_SHAPE(comm->size * count),
                  .start = comm->rank * count,
                  .end = (comm->rank + 1) * count,
                  .step = 1};
  lk_value all = all_reduce(
      pass, reduction == LK_SUM ? own : lk_emit(g, &lk_op_unslice, &row, LK_INPUTS(own)));
  all = lk_cast(g, all, lk_dtype_of(g, x));
  if (reduction == LK_SUM) return lk_reshape(g, all, lk_shape_of(g, x));

  lk_value result = lk_slice(g, all, 0, 0, count, 1);
  for (int rank = 1; rank < comm->size; rank++) {
    lk_value next = lk_slice(g, all, 0, rank * count, (rank + 1) * count, 1);
    const lk_op_def *extreme = reduction == LK_MAXIMUM ? &lk_op_maximum : &lk_op_minimum;
    result =
        lk_emit(g, reduction == LK_PRODUCT ? &lk_op_mul : extreme, NULL, LK_INPUTS(result, next));
  }
  return lk_reshape(g, result, lk_shape_of(g, x));
}

static void reduce_full_buckets(sharing *pass) {
  const lk_state_layout *layout = pass->duty->layout;
  if (!pass->duty->updates || sums_while_updating(pass->duty)) return;
  for (; pass->reduced < layout->bucket_count; pass->reduced++) {
    const lk_bucket *bucket = &layout->buckets[pass->reduced];
    if (bucket->by_rows) continue;
    if (pass->stored[pass->reduced] < bucket->weight_count) return;
    lk_value sums = gradients_of(pass, bucket, 0, (lk_range){0, bucket->count});
    lk_value own =
        gradients_of(pass, bucket, pass->duty->comm->member, (lk_range){0, bucket->count});
    lk_attrs attrs = {.step = (int64_t)(layout->bytes[LK_GRADIENTS] / sizeof(float))};
    lk_emit(pass->g, &lk_op_reduce_scatter, &attrs, LK_INPUTS(sums, own));
    if (!layout->sharded) lk_emit(pass->g, &lk_op_all_gather, NULL, LK_INPUTS(sums));
  }
}

static void store_gradients(sharing *pass, lk_value old, lk_value value) {
  const lk_duty *duty = pass->duty;
  for (int number = pass->first_gradient[old]; number; number = pass->next_gradient[number]) {
    lk_slot slot = duty->layout->slots[pass->rewrite.from->results[number - 1].weight];
    const lk_bucket *bucket = &duty->layout->buckets[slot.bucket];
    lk_value place =
        gradients_at(pass, bucket, duty->comm->member, slot.offset, lk_shape_of(pass->g, value));
    lk_attrs attrs = {.accumulate = duty->accumulates, .direct = !duty->accumulates};
    lk_emit(pass->g, &lk_op_store, &attrs, LK_INPUTS(place, own_share(pass, value)));
    pass->stored[slot.bucket]++;
    reduce_full_buckets(pass);
  }
}

/* Replaces each value by its mean over the replicas, weighted by their rows, in one collective. */
static void average(const sharing *pass, int count, lk_value *values) {
  lk_graph *g = pass->g;
  values[count] = lk_constant(g, LK_F32, LK_SHAPE(1), (float[]){1});
  lk_value weighted =
      lk_scale(g, lk_cast(g, lk_concat(g, count + 1, values, 0), LK_F64), (double)pass->duty->rows);
  lk_value sums = all_reduce(pass, own_share(pass, weighted));
  lk_value means = lk_cast(g, lk_div(g, sums, lk_slice(g, sums, 0, -1, INT64_MAX, 1)), LK_F32);
  int64_t start = 0;
  for (int i = 0; i < count; i++) {
    int64_t end = start + lk_dim(g, values[i], 0);
    values[i] = lk_slice(g, means, 0, start, end, 1);
    start = end;
  }
}

static void store_running_statistics(const sharing *pass) {
  const lk_graph *from = pass->rewrite.from;
  lk_value *values = lk_graph_alloc(pass->g, (size_t)from->result_count + 1, sizeof *values);
  int count = 0;
  for (int i = 0; values && i < from->result_count; i++)
    if (from->results[i].role == LK_UPDATE)
      values[count++] = pass->rewrite.map[from->results[i].value];
  if (count && pass->duty->local_norms && pass->duty->comm->size > 1) average(pass, count, values);
  for (int i = 0, next = 0; next < count; i++) {
    if (from->results[i].role != LK_UPDATE) continue;
    int weight = from->results[i].weight;
    lk_value place = lk_state_at(pass->g, lk_weight_location(pass->duty->layout, weight), LK_F32,
                                 from->weights[weight].shape);
    lk_emit(pass->g, &lk_op_store, NULL, LK_INPUTS(place, values[next]));
    next++;
  }
}

/* ---- Tables that go by rows ---- */

static lk_value from_all_replicas(const sharing *pass, lk_value old, lk_dtype dtype) {
  lk_value own = pass->rewrite.map[old];
  int replicas = pass->duty->comm->size;
  if (replicas == 1) return own;
  return lk_emit(pass->g, &lk_op_join_replicas, &(lk_attrs){.index = replicas},
                 LK_INPUTS(own_share(pass, lk_cast(pass->g, own, dtype))));
}

/* `listed` is the table's LK_ROW_INDICES result. */
static table sum_rows(const sharing *pass, const lk_result *listed) {
  const lk_duty *duty = pass->duty;
  const lk_shape *shape = &pass->g->weights[listed->weight].shape;
  const lk_bucket *bucket = &duty->layout->buckets[duty->layout->slots[listed->weight].bucket];
  size_t width = lk_span(shape, 1, shape->rank);
  lk_range rows = {0, (size_t)shape->dims[0]};
  if (duty->layout->sharded)
    rows = lk_share(rows.end, (size_t)duty->comm->member, (size_t)duty->comm->members);
  table own = {.rows = {.start = (int64_t)rows.begin, .end = (int64_t)rows.end},
               .elements = {rows.begin * width, rows.end * width}};
  own.sums = lk_state_at(pass->g, lk_bucket_location(bucket, LK_TABLE_GRADIENTS, 0), LK_F32,
                         LK_SHAPE(shape->dims[0], (int64_t)width));
  own.indices = from_all_replicas(pass, listed[0].value, LK_I64);
  lk_value gradients = from_all_replicas(pass, listed[1].value, LK_F32);
  lk_emit(pass->g, &lk_op_add_rows, &own.rows, LK_INPUTS(own.sums, own.indices, gradients));
  return own;
}

static void sum_tables(sharing *pass) {
  const lk_graph *from = pass->rewrite.from;
  for (const lk_result *each = from->results; each < from->results + from->result_count; each++)
    if (each->role == LK_ROW_INDICES && pass->g->status == LK_OK)
      pass->tables[pass->duty->layout->slots[each->weight].bucket] = sum_rows(pass, each);
}

/* The indices of a batch's earlier parts are gone. */
static void clear_table(const sharing *pass, const lk_bucket *bucket, const table *own) {
  if (!pass->duty->accumulates) {
    lk_emit(pass->g, &lk_op_clear_rows, &own->rows, LK_INPUTS(own->sums, own->indices));
    return;
  }
  lk_value sums = bucket_part(pass, bucket, LK_TABLE_GRADIENTS, own->elements);
  lk_emit(pass->g, &lk_op_store, NULL, LK_INPUTS(sums, lk_zeros_like(pass->g, sums)));
}

/* ---- The update ---- */

/* The part of a bucket's summed gradient that this replica alone counts, or LK_NO_VALUE. */
static lk_value counted_gradients(const sharing *pass, int index) {
  const lk_duty *duty = pass->duty;
  const lk_bucket *bucket = &duty->layout->buckets[index];
  lk_range own = lk_own_shard(duty->comm, bucket->count);
  /* Every group has a table's whole sum, and the first one speaks for all. */
  if (bucket->by_rows && duty->layout->sharded)
    own = duty->comm->first_shard == 0 ? pass->tables[index].elements : (lk_range){0};
  if (lk_range_size(own) == 0) return LK_NO_VALUE;
  return gradients_of(pass, bucket, 0, own);
}

/* The squared norm of the summed gradient, in one part per bucket. */
static lk_value gradient_squares(const sharing *pass) {
  const lk_duty *duty = pass->duty;
  lk_graph *g = pass->g;
  lk_value *parts = lk_graph_alloc(g, (size_t)duty->layout->bucket_count, sizeof *parts);
  if (!parts) return LK_NO_VALUE;
  for (int i = 0; i < duty->layout->bucket_count; i++) {
    lk_value own = counted_gradients(pass, i);
    parts[i] = own ? lk_emit(g, &lk_op_sum_squares, NULL, LK_INPUTS(own))
                   : lk_constant(g, LK_F64, LK_SHAPE(1), (double[]){0});
  }
  lk_value squares = lk_concat(g, duty->layout->bucket_count, parts, 0);
  return duty->comm->size > 1 ? all_reduce(pass, squares) : squares;
}

/* Updates the elements in `own`. With a packing, they are whole rows of its matrix. */
static void update_part(const sharing *pass, const lk_bucket *bucket, lk_range own,
                        const lk_packing *packing) {
  const lk_duty *duty = pass->duty;
  int sources = sums_while_updating(duty) && !bucket->by_rows ? duty->comm->members : 1;
  int count = LK_UPDATE_GRADIENTS + sources;
  lk_value *panels = lk_graph_alloc(pass->g, LK_PANEL_INPUTS + (size_t)count, sizeof *panels);
  lk_update_rule *rule = lk_graph_alloc(pass->g, 1, sizeof *rule);
  if (!panels || !rule || lk_range_size(own) == 0) return;
  *rule = duty->rule;
  if (!bucket->decays) rule->weight_decay = 0;

  lk_value *inputs = panels + LK_PANEL_INPUTS;
  inputs[LK_UPDATE_FACTORS] = pass->factors;
  inputs[LK_UPDATE_SQUARES] = pass->squares;
  inputs[LK_UPDATE_MASTER] = bucket_part(pass, bucket, LK_MASTER, own);
  if (bucket->dtype != LK_F32) inputs[LK_UPDATE_COPY] = bucket_part(pass, bucket, LK_WEIGHTS, own);
  for (int i = 0; i < duty->layout->moment_count; i++)
    inputs[LK_UPDATE_FIRST_MOMENT + i] =
        bucket_part(pass, bucket, (lk_region)(LK_FIRST_MOMENT + i), own);
  for (int member = 0; member < sources; member++)
    inputs[LK_UPDATE_GRADIENTS + member] = gradients_of(pass, bucket, member, own);
  lk_attrs attrs = {.data = rule, .bytes = sizeof *rule};
  if (!packing) {
    lk_emit(pass->g, &lk_op_update, &attrs, count, inputs);
    return;
  }
  for (int i = 0; i < LK_PANEL_INPUTS; i++)
    panels[i] = lk_panels_of(pass->g, duty->layout, packing, i);
  attrs.shape = packing->matrix;
  attrs.start = (int64_t)(own.begin - packing->slot.offset) / packing->matrix.dims[1];
  lk_emit(pass->g, &lk_op_update_and_pack, &attrs, LK_PANEL_INPUTS + count, panels);
}

/* The members take turns at the bands that do not divide evenly. */
static lk_range own_bands(const lk_duty *duty, const lk_packing *packing) {
  size_t rows = (size_t)packing->matrix.dims[0];
  size_t columns = (size_t)packing->matrix.dims[1];
  size_t members = (size_t)duty->comm->members;
  size_t turn = (size_t)(duty->comm->member + packing->weight) % members;
  lk_range bands = lk_share(lk_ceil_div(rows, LK_BAND_ROWS), turn, members);
  return (lk_range){packing->slot.offset + LK_MIN(bands.begin * LK_BAND_ROWS, rows) * columns,
                    packing->slot.offset + LK_MIN(bands.end * LK_BAND_ROWS, rows) * columns};
}

static void update_shard_of(const sharing *pass, const lk_bucket *bucket, lk_range whole) {
  size_t count = lk_range_size(whole);
  lk_range own =
      pass->duty->layout->sharded ? lk_own_shard(pass->duty->comm, count) : (lk_range){0, count};
  update_part(pass, bucket, (lk_range){whole.begin + own.begin, whole.begin + own.end}, NULL);
}

/* With packings the one group holds all state, so each packed weight, and each run between two,
 * can be shared out by itself. */
static void update_bucket(const sharing *pass, int index) {
  const lk_state_layout *layout = pass->duty->layout;
  const lk_bucket *bucket = &layout->buckets[index];
  if (bucket->by_rows) {
    const table *own = &pass->tables[index];
    update_part(pass, bucket, own->elements, NULL);
    if (lk_range_size(own->elements)) clear_table(pass, bucket, own);
    return;
  }
  size_t done = 0;
  for (int i = 0; i < layout->packing_count; i++) {
    const lk_packing *packing = &layout->packings[i];
    if (packing->slot.bucket != index) continue;
    update_shard_of(pass, bucket, (lk_range){done, packing->slot.offset});
    update_part(pass, bucket, own_bands(pass->duty, packing), packing);
    done = packing->slot.offset + lk_elements(&packing->matrix);
  }
  update_shard_of(pass, bucket, (lk_range){done, bucket->count});
}

static void update_weights(sharing *pass) {
  const lk_duty *duty = pass->duty;
  const lk_state_layout *layout = duty->layout;
  lk_graph *g = pass->g;
  pass->factors = lk_input(g, LK_FACTORS_INPUT, LK_F64, LK_SHAPE(LK_FACTOR_COUNT));
  if (duty->comm->defers) lk_emit(g, &lk_op_barrier, NULL, 0, NULL);
  pass->squares = lk_needs_gradient_norm(&duty->rule) ? gradient_squares(pass) : LK_NO_VALUE;
  if (duty->rule.skips_overflow)
    lk_graph_add_result(g, (lk_result){.value = pass->squares, .name = LK_SQUARES_RESULT});
  if (layout->sharded && duty->comm->members > 1 && !duty->comm->defers)
    lk_emit(g, &lk_op_barrier, NULL, 0, NULL);
  for (int i = 0; i < layout->bucket_count; i++)
    update_bucket(pass, i);

  bool gathers = layout->sharded && duty->comm->members < duty->comm->size;
  for (int i = 0; gathers && i < layout->bucket_count; i++) {
    if (layout->buckets[i].by_rows) continue;
    lk_value weights =
        bucket_part(pass, &layout->buckets[i], LK_WEIGHTS, (lk_range){0, layout->buckets[i].count});
    lk_emit(g, &lk_op_all_gather, NULL, LK_INPUTS(weights));
  }
  /* The next step must not read weights, or overwrite gradients, that a peer is still busy with. */
  if (duty->comm->defers || (!gathers && duty->comm->members > 1))
    lk_emit(g, &lk_op_barrier, NULL, 0, NULL);
}

static void share_node(sharing *pass, const lk_node *node) {
  lk_value *outputs = pass->rewrite.outputs;
  if (node->op == &lk_op_weight) {
    outputs[0] = lk_state_at(pass->g, lk_weight_location(pass->duty->layout, node->attrs.index),
                             node->attrs.dtype, node->attrs.shape);
  } else if (node->op == &lk_op_all_reduce) {
    bool is_local = pass->duty->comm->size == 1 || pass->duty->local_norms;
    outputs[0] = is_local ? node->inputs[0] : all_reduce(pass, own_share(pass, node->inputs[0]));
  } else if (node->op == &lk_op_replica_reduce) {
    outputs[0] = reduce_over_replicas(pass, node->inputs[0], (lk_reduction)node->attrs.index);
  } else {
    lk_rewrite_keep(&pass->rewrite);
  }
  for (int i = 0; i < node->output_count; i++)
    store_gradients(pass, node->outputs[i], outputs[i]);
}

lk_status lk_parallelize(lk_graph **graph, const lk_duty *duty) {
  const lk_graph *from = *graph;
  sharing pass = {
      .duty = duty,
      .first_gradient = lk_arena_alloc(from->arena, (size_t)from->value_count, sizeof(int)),
      .next_gradient = lk_arena_alloc(from->arena, (size_t)from->result_count + 1, sizeof(int)),
      .stored = lk_arena_alloc(from->arena, (size_t)duty->layout->bucket_count, sizeof(int)),
      .tables = lk_arena_alloc(from->arena, (size_t)duty->layout->bucket_count, sizeof(table))};
  LK_ALLOCATED(pass.first_gradient && pass.next_gradient && pass.stored && pass.tables);
  LK_TRY(lk_rewrite_begin(&pass.rewrite, from, from->arena));
  pass.g = pass.rewrite.to;
  for (int i = 0; i < from->result_count; i++) {
    if (from->results[i].role != LK_GRADIENT) continue;
    pass.next_gradient[i + 1] = pass.first_gradient[from->results[i].value];
    pass.first_gradient[from->results[i].value] = i + 1;
  }

  for (const lk_node *node; (node = lk_rewrite_next(&pass.rewrite));)
    share_node(&pass, node);
  store_running_statistics(&pass);
  sum_tables(&pass);
  if (duty->updates) update_weights(&pass);
  for (int i = 0; duty->rows && i < from->result_count; i++) {
    lk_result result = from->results[i];
    result.value = pass.rewrite.map[result.value];
    if (result.role == LK_FETCHED) lk_graph_add_result(pass.g, result);
  }
  return lk_rewrite_end(&pass.rewrite, graph);
}
