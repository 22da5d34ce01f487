/* Blocked attention. Threads share out the heads. Within a head, a block of queries meets all the
 * keys that it can see at once, so its scores stay in cache, and the keys after the last that any
 * of them sees cost nothing. The gradient computes the probabilities and dropout's draws again. */
#include "ops/cpu/vector/attention.h"

#include "ops/attention.h"
#include "ops/cpu/vector/draws.h"
#include "ops/cpu/vector/rows.h"

/* One head, as one part sees it. */
typedef struct head {
  const attention *kernel;
  int part;
  lk_floats tensors[TENSORS];
  const struct head *next;
  char *rooms[ROOMS];
  float *sums;
  lk_mask_origin draws; /* Of its first weight. */
  float amends;         /* The factor that makes up for the weights that are dropped. */
} head;

static head head_at(const lk_cpu_call *call, size_t number) {
  const attention *kernel = (const attention *)call->kernel;
  head own = {.kernel = kernel, .part = call->part, .amends = 1};
  size_t heads = (size_t)kernel->tensors[Q].type.shape.dims[1];
  for (int k = 0; k < TENSORS; k++) {
    if (kernel->operands[k] < 0 || k == RANDOM_KEY) continue;
    const int64_t *strides = kernel->tensors[k].view.strides;
    bool is_shared = k == K || k == V || k == DK || k == DV;
    size_t place = number % heads / (is_shared ? kernel->group : 1);
    own.tensors[k] = lk_skip(lk_operand(call, kernel->operands[k]),
                             (int64_t)(number / heads) * strides[0] + (int64_t)place * strides[1]);
  }
  for (int k = 0; k < ROOMS; k++)
    own.rooms[k] = (char *)lk_part_room(call, call->part) + kernel->rooms[k];
  own.sums = (float *)own.rooms[ROOM_SUMS];
  if (kernel->operands[RANDOM_KEY] < 0) return own;
  own.draws = lk_mask_origin_of(call->operands[kernel->operands[RANDOM_KEY]],
                                kernel->cpu.attrs.index, kernel->cpu.attrs.step);
  own.amends = (float)lk_drop_scale(kernel->cpu.attrs.rate);
  own.draws.first_index += number * kernel->queries * kernel->keys;
  return own;
}

LK_INLINE lk_floats row_of(const head *own, int tensor, size_t row) {
  return lk_skip(own->tensors[tensor], (int64_t)row * own->kernel->tensors[tensor].view.strides[2]);
}

LK_INLINE void prefetch_row(const head *own, int tensor, size_t row) {
  enum { LINE = 64 };
  const lk_shape *shape = &own->kernel->tensors[tensor].type.shape;
  if ((int64_t)row >= shape->dims[2]) return;
  lk_floats start = row_of(own, tensor, row);
  for (size_t byte = 0; byte < (size_t)shape->dims[3] * (start.is_bf16 ? 2 : 4); byte += LINE)
    __builtin_prefetch(start.data + byte, 0, 2);
}

/* A head's rows lie far apart, where the processor would not look for them by itself. This asks for
 * a row of each of its outputs, and of the next head's inputs. */
LK_INLINE void prefetch_rows(const head *own, size_t row) {
  for (int k = Q; k <= DY; k++)
    prefetch_row(own->next, k, row);
  for (int k = DQ; own->kernel->is_gradient && k <= DV; k++)
    prefetch_row(own, k, row);
  if (!own->kernel->is_gradient) prefetch_row(own, Y, row);
}

/* ---- Products ---- */

static void pack_shared_operands(const head *own) {
  for (int p = 0; own->kernel->multiplies_itself && p < DKEYS; p++) {
    if (!takes_product(own->kernel, p)) continue;
    lk_lines lines = shared_operand(own->kernel, p, own->tensors[shared_tensor(p)].data);
    lk_pack_panels(&lines, (lk_real *)own->rooms[ROOM_PANELS + p], panel_pitch_of(lines));
  }
}

static lk_status multiply(const head *own, const block_plan *block, int product, const void *a,
                          const void *b, void *c) {
  char *scratch = own->rooms[ROOM_SCRATCH];
  if (!own->kernel->multiplies_itself)
    return lk_product_run(block->products[product], own->part, a, b, c, NULL, scratch);
  const lk_multiplier *plan = &block->multipliers[product];
  lk_factors factors = {a,
                        b,
                        c,
                        .addend = product >= DKEYS ? c : NULL,
                        .rows = (size_t)plan->c.rows,
                        .columns = (size_t)plan->c.columns};
  if (product < DKEYS) {
    factors.panels = (const lk_real *)own->rooms[ROOM_PANELS + product];
    factors.panel_pitch = panel_pitch_of(shared_operand(own->kernel, product, NULL));
  }
  lk_multiply(plan, &factors, scratch);
  return LK_OK;
}

/* ---- The mask ---- */

static mask_row survey_mask_row(lk_floats mask, size_t keys) {
  mask_row own = {lk_row_max(mask, keys), keys};
  if (own.peak == -INFINITY) return (mask_row){own.peak, 0};
  while (
      own.reach >= LK_LANES &&
      !lk_any_lane(~(lk_load(mask, own.reach - LK_LANES, LK_LANES) - own.peak <= LK_DROWNING_MASK)))
    own.reach -= LK_LANES;
  while (lk_load_one(mask, (int64_t)own.reach - 1) - own.peak <= LK_DROWNING_MASK)
    own.reach--;
  return own;
}

static void survey_mask(const head *own) {
  const attention *kernel = own->kernel;
  mask_row *rows = (mask_row *)own->rooms[ROOM_MASK_ROWS];
  bool repeats = kernel->tensors[MASK].view.strides[2] == 0 && !kernel->cpu.attrs.causal;
  for (size_t query = 0; query < kernel->queries; query++)
    rows[query] = repeats && query > 0
                      ? rows[0]
                      : survey_mask_row(lk_fp32((float *)row_of(own, MASK, query).data),
                                        keys_before_mask(kernel, query));
}

LK_INLINE mask_row mask_row_of(const head *own, size_t query) {
  if (!own->tensors[MASK].data) return (mask_row){0, keys_before_mask(own->kernel, query)};
  return ((const mask_row *)own->rooms[ROOM_MASK_ROWS])[query];
}

/* ---- One query's scores. They are taken in whole vectors, for which every room has space. ---- */

/* The loops over scores are compiled for each of these. */
typedef struct variant {
  bool is_bf16, drops;
} variant;

typedef struct dropping {
  lk_mask_origin draws;
  uint32_t threshold;
} dropping;

LK_INLINE dropping dropping_of(const head *own, size_t query) {
  dropping by = {own->draws, lk_drop_threshold(own->kernel->cpu.attrs.rate)};
  by.draws.first_index += query * own->kernel->keys;
  return by;
}

LK_INLINE lk_real kept(dropping by, size_t key, lk_real weights) {
  lk_bits draws = lk_draws_at(by.draws.key, by.draws.first_index + key, lk_lane_numbers());
  return lk_pick(draws < by.threshold, lk_splat(0), weights);
}

LK_INLINE lk_floats room_row(const head *own, int room, size_t row, bool is_bf16) {
  return lk_skip((lk_floats){own->rooms[room], is_bf16}, (int64_t)(row * own->kernel->pitch));
}

/* What the scores still need to be multiplied by after hide_scores(). */
static float remaining_scale(const head *own) {
  return own->tensors[MASK].data ? 1 : (float)own->kernel->cpu.attrs.scale;
}

/* Applies both masks, and returns how many scores are left. */
LK_INLINE size_t hide_scores(const head *own, size_t query, lk_floats scores) {
  mask_row seen = mask_row_of(own, query);
  if (own->tensors[MASK].data) {
    lk_floats mask = lk_fp32((float *)row_of(own, MASK, query).data);
    float scale = (float)own->kernel->cpu.attrs.scale;
    LK_EACH_VECTOR(seen.reach, {
      lk_real masked = lk_load(scores, i, LK_LANES) * scale + lk_load(mask, i, n);
      lk_store(scores, i, LK_LANES, lk_first_lanes(masked - seen.peak, n, -INFINITY));
    });
  } else if (seen.reach % LK_LANES) {
    size_t last = seen.reach / LK_LANES * LK_LANES;
    lk_store(scores, last, LK_LANES,
             lk_first_lanes(lk_load(scores, last, LK_LANES), seen.reach - last, -INFINITY));
  }
  return lk_round_up(seen.reach, LK_LANES);
}

LK_INLINE void fill_with_zeros(lk_floats row, size_t first, size_t end) {
  for (size_t i = first; i < end; i += LK_LANES)
    lk_store(row, i, LK_LANES, lk_splat(0));
}

/* ---- Forward. Each step goes over all rows, so that no row waits for its own sums. ---- */

/* Leaves the weights undivided, and gives each row's sum of them, and the score that has 1. */
LK_INLINE void weigh(const head *own, const block_plan *block, size_t first, float *largest,
                     float *sums, variant kind) {
  float scale = remaining_scale(own);
  size_t widths[MOST_BLOCK_ROWS];
  for (size_t row = 0; row < block->rows; row++) {
    lk_floats scores = room_row(own, ROOM_SCORES, row, false);
    widths[row] = hide_scores(own, first + row, scores);
    largest[row] = lk_row_max(scores, widths[row]);
  }
  for (size_t row = 0; row < block->rows; row++) {
    prefetch_rows(own, first + row);
    lk_floats scores = room_row(own, ROOM_SCORES, row, false);
    lk_floats weights = room_row(own, ROOM_WEIGHTS, row, kind.is_bf16);
    dropping by = dropping_of(own, first + row);
    const size_t width = widths[row];
    const float top = largest[row];
    lk_real sum = {0};
    for (size_t i = 0; i < width; i += LK_LANES) {
      lk_real terms = lk_softmax_term(lk_load(scores, i, LK_LANES) - top, scale);
      sum += terms;
      lk_store(weights, i, LK_LANES, kind.drops ? kept(by, i, terms) : terms);
    }
    fill_with_zeros(weights, width, block->keys);
    sums[row] = width ? lk_lane_sum(sum) : 1;
    largest[row] = width ? top * scale : 0;
  }
}

LK_INLINE lk_status attend(const head *own, const block_plan *block, size_t first, variant kind) {
  const attention *kernel = own->kernel;
  float largest[MOST_BLOCK_ROWS];
  float sums[MOST_BLOCK_ROWS];
  weigh(own, block, first, largest, sums, kind);
  const float *mixed = (const float *)own->rooms[ROOM_MIXED];
  LK_TRY(multiply(own, block, MIX, own->rooms[ROOM_WEIGHTS], own->tensors[V].data,
                  own->rooms[ROOM_MIXED]));
  size_t features = features_of(kernel, Y);
  for (size_t row = 0; row < block->rows; row++)
    lk_row_scale(row_of(own, Y, first + row), lk_fp32(mixed + row * features), features,
                 own->amends / sums[row]);
  lk_floats totals = lk_skip(own->tensors[TOTALS], (int64_t)first);
  LK_EACH_VECTOR(block->rows, {
    lk_real logarithms = lk_real_log(lk_first_lanes(lk_load(lk_fp32(sums), i, n), n, 1));
    lk_store(totals, i, n, lk_load(lk_fp32(largest), i, n) + logarithms);
  });
  return LK_OK;
}

/* ---- Backward ---- */

/* Leaves the probabilities in place of the scores, and the weights times their gradients in place
 * of those. Returns the sum of the latter. That is y times dy too, but y has been rounded. */
LK_INLINE float weigh_again(const head *own, size_t query, size_t row, size_t width, variant kind) {
  lk_floats scores = room_row(own, ROOM_SCORES, row, false);
  lk_floats dweights = room_row(own, ROOM_DWEIGHTS, row, false);
  lk_floats weights = room_row(own, ROOM_WEIGHTS, row, kind.is_bf16);
  dropping by = dropping_of(own, query);
  float scale = remaining_scale(own);
  float total = ((const float *)own->tensors[TOTALS].data)[query];
  lk_real dot = {0};
  for (size_t i = 0; i < width; i += LK_LANES) {
    lk_real probabilities = lk_softmax_term(lk_load(scores, i, LK_LANES) * scale - total, 1);
    lk_real used = kind.drops ? kept(by, i, probabilities * own->amends) : probabilities;
    lk_real products = used * lk_load(dweights, i, LK_LANES);
    lk_store(scores, i, LK_LANES, probabilities);
    lk_store(weights, i, LK_LANES, used);
    lk_store(dweights, i, LK_LANES, products);
    dot += products;
  }
  return lk_lane_sum(dot);
}

LK_INLINE void differentiate_scores(const head *own, const block_plan *block, size_t first,
                                    variant kind) {
  float scale = (float)own->kernel->cpu.attrs.scale;
  float dots[MOST_BLOCK_ROWS];
  size_t widths[MOST_BLOCK_ROWS];
  for (size_t row = 0; row < block->rows; row++) {
    widths[row] = hide_scores(own, first + row, room_row(own, ROOM_SCORES, row, false));
    fill_with_zeros(room_row(own, ROOM_DWEIGHTS, row, false), block->keys, widths[row]);
  }
  for (size_t row = 0; row < block->rows; row++) {
    prefetch_rows(own, first + row);
    dots[row] = weigh_again(own, first + row, row, widths[row], kind);
  }
  for (size_t row = 0; row < block->rows; row++) {
    lk_floats probabilities = room_row(own, ROOM_SCORES, row, false);
    lk_floats products = room_row(own, ROOM_DWEIGHTS, row, false);
    lk_floats dscores = room_row(own, ROOM_DSCORES, row, kind.is_bf16);
    for (size_t i = 0; i < widths[row]; i += LK_LANES) {
      lk_real shared = lk_load(probabilities, i, LK_LANES) * dots[row];
      lk_store(dscores, i, LK_LANES, (lk_load(products, i, LK_LANES) - shared) * scale);
    }
    fill_with_zeros(room_row(own, ROOM_WEIGHTS, row, kind.is_bf16), widths[row], block->keys);
    fill_with_zeros(dscores, widths[row], block->keys);
  }
}

LK_INLINE lk_status differentiate(const head *own, const block_plan *block, size_t first,
                                  variant kind) {
  char *const *rooms = own->rooms;
  const char *dy = row_of(own, DY, first).data;
  LK_TRY(multiply(own, block, DWEIGHTS, dy, own->tensors[V].data, rooms[ROOM_DWEIGHTS]));
  differentiate_scores(own, block, first, kind);
  LK_TRY(multiply(own, block, DQUERIES, rooms[ROOM_DSCORES], own->tensors[K].data,
                  row_of(own, DQ, first).data));
  LK_TRY(multiply(own, block, DKEYS, rooms[ROOM_DSCORES], row_of(own, Q, first).data, own->sums));
  return multiply(own, block, DVALUES, rooms[ROOM_WEIGHTS], dy,
                  own->sums + own->kernel->keys * features_of(own->kernel, K));
}

static void store_sums(const head *own) {
  const float *sums = own->sums;
  for (int tensor = DK; tensor <= DV; tensor++) {
    size_t width = features_of(own->kernel, tensor);
    for (size_t row = 0; row < own->kernel->keys; row++, sums += width)
      lk_row_scale(row_of(own, tensor, row), lk_fp32(sums), width, 1);
  }
}

/* ---- Blocks and heads ---- */

LK_INLINE lk_status use_scores(const head *own, const block_plan *block, size_t first,
                               variant kind) {
  if (own->kernel->is_gradient) return differentiate(own, block, first, kind);
  return attend(own, block, first, kind);
}

static lk_status run_block(const head *own, size_t first) {
  const attention *kernel = own->kernel;
  size_t rows = LK_MIN(kernel->queries - first, kernel->block_rows);
  size_t keys = 0;
  for (size_t row = 0; row < rows; row++)
    keys = LK_MAX(keys, mask_row_of(own, first + row).reach);
  const block_plan *block = plan_for(kernel, rows, keys);
  LK_TRY(multiply(own, block, SCORES, row_of(own, Q, first).data, own->tensors[K].data,
                  own->rooms[ROOM_SCORES]));
  bool drops = kernel->operands[RANDOM_KEY] >= 0;
  if (own->tensors[Q].is_bf16)
    return drops ? use_scores(own, block, first, (variant){true, true})
                 : use_scores(own, block, first, (variant){true, false});
  return drops ? use_scores(own, block, first, (variant){false, true})
               : use_scores(own, block, first, (variant){false, false});
}

lk_status lk_run_attention(const lk_cpu_call *call) {
  const attention *kernel = (const attention *)call->kernel;
  lk_range heads = lk_part_of(call, kernel->heads);
  const char *surveyed = NULL;
  for (size_t number = heads.begin; number < heads.end; number++) {
    head own = head_at(call, number);
    head next = head_at(call, LK_MIN(number + 1, heads.end - 1));
    own.next = &next;
    size_t leader = number - number % kernel->group;
    if (leader < heads.begin) own.sums = (float *)own.rooms[ROOM_LATER_SUMS];
    if (number == LK_MAX(leader, heads.begin)) {
      pack_shared_operands(&own);
      if (kernel->is_gradient) memset(own.sums, 0, sum_count(kernel) * sizeof(float));
    }
    if (own.tensors[MASK].data != surveyed) survey_mask(&own);
    surveyed = own.tensors[MASK].data;
    for (size_t first = 0; first < kernel->queries; first += kernel->block_rows)
      LK_TRY(run_block(&own, first));
    if (kernel->is_gradient && leader >= heads.begin && number + 1 == leader + kernel->group)
      store_sums(&own);
  }
  return LK_OK;
}

void lk_finish_attention(const lk_cpu_call *call) {
  const attention *kernel = (const attention *)call->kernel;
  lk_cpu_call part = *call;
  float *sums = NULL; /* Those of the part that began the current group. */
  for (part.part = 0; part.part < kernel->cpu.parts; part.part++) {
    lk_range heads = lk_part_of(&part, kernel->heads);
    if (heads.begin == heads.end) continue;
    head own = head_at(&part, heads.begin);
    size_t next_leader = lk_round_up(heads.begin, kernel->group);
    if (sums && heads.begin < next_leader) {
      lk_floats later = {own.rooms[ROOM_LATER_SUMS], false};
      LK_EACH_VECTOR(sum_count(kernel), lk_accumulate(lk_fp32(sums), i, n, lk_load(later, i, n)));
      own.sums = sums;
      if (next_leader <= heads.end) store_sums(&own);
    }
    if (next_leader < heads.end) sums = (float *)own.rooms[ROOM_SUMS];
  }
}
