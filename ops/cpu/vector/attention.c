/* Blocked attention. Threads share out the heads. Within a head, a block of queries meets all the
 * keys that it can see at once, so its scores stay in cache and keys behind a causal mask cost
 * nothing. The gradient computes the probabilities again. */
#include "ops/cpu/vector/rows.h"

#include "ops/cpu/vector/multiply.h"

#include <stdlib.h>

enum { Q, K, V, DY, SAVED_Y, SAVED_TOTALS, DQ, DK, DV, TENSORS };
enum { Y = DY, TOTALS = SAVED_Y }; /* The forward pass's outputs. */
enum { SCORES, MIX, DWEIGHTS, DQUERIES, DKEYS, DVALUES, PRODUCTS };
enum { MIN_BLOCK = 64, MAX_BLOCK = 128 };

typedef struct block {
  size_t first, rows, keys;
  lk_product *products[PRODUCTS];
  lk_multiplier multipliers[PRODUCTS]; /* In their place, if the kernel multiplies itself. */
} block;

/* The pieces of a part's workspace. Matrices of scores have rows of `pitch`. */
enum {
  ROOM_SCORES,
  ROOM_WEIGHTS,
  ROOM_DWEIGHTS,
  ROOM_DSCORES,
  ROOM_DKEYS,
  ROOM_DVALUES,
  ROOM_PANELS, /* Those of each product before DKEYS. */
};
enum { ROOM_SCRATCH = ROOM_PANELS + DKEYS, ROOMS = ROOM_SCRATCH + 1 };

typedef struct attention {
  lk_cpu_kernel cpu;
  lk_value_info tensors[TENSORS];
  bool is_gradient, multiplies_itself;
  size_t block_count, pitch;
  block *blocks;
  size_t rooms[ROOMS];
} attention;

/* One head, as one part sees it. */
typedef struct head {
  const attention *kernel;
  int part;
  lk_floats tensors[TENSORS];
  const struct head *next;
  char *rooms[ROOMS];
} head;

static int tensor_count(const attention *kernel) {
  return kernel->is_gradient ? TENSORS : TOTALS + 1;
}

static head head_at(const lk_cpu_call *call, size_t number) {
  const attention *kernel = (const attention *)call->kernel;
  head own = {.kernel = kernel, .part = call->part};
  int64_t heads = kernel->tensors[Q].type.shape.dims[1];
  for (int k = 0; k < tensor_count(kernel); k++) {
    const int64_t *strides = kernel->tensors[k].view.strides;
    own.tensors[k] = lk_skip(lk_operand(call, k), (int64_t)number / heads * strides[0] +
                                                      (int64_t)number % heads * strides[1]);
  }
  for (int k = 0; k < ROOMS; k++)
    own.rooms[k] = (char *)lk_part_room(call, call->part) + kernel->rooms[k];
  return own;
}

static char *rows_from(const head *own, int tensor, size_t first) {
  return lk_skip(own->tensors[tensor],
                 (int64_t)first * own->kernel->tensors[tensor].view.strides[2])
      .data;
}

static bool takes_product(const attention *kernel, int product) {
  return product == SCORES || kernel->is_gradient != (product == MIX);
}

/* All keys or values, as the right operand of a product before DKEYS. */
static lk_lines shared_operand(const attention *kernel, int product, const lk_floats *tensors) {
  int tensor = product == SCORES || product == DQUERIES ? K : V;
  const lk_value_info *info = &kernel->tensors[tensor];
  size_t keys = (size_t)info->type.shape.dims[2];
  size_t features = (size_t)info->type.shape.dims[3];
  lk_floats start = tensors ? tensors[tensor] : (lk_floats){NULL, kernel->cpu.is_bf16[tensor]};
  if (product == SCORES || product == DWEIGHTS)
    return (lk_lines){start, keys, features, info->view.strides[2], 1};
  return (lk_lines){start, features, keys, 1, info->view.strides[2]};
}

static size_t panel_pitch_of(lk_lines lines) {
  return lk_panel_pitch(lk_words_in(lines.depth, lines.start.is_bf16));
}

static void pack_shared_operands(const head *own) {
  for (int p = 0; own->kernel->multiplies_itself && p < DKEYS; p++) {
    if (!takes_product(own->kernel, p)) continue;
    lk_lines lines = shared_operand(own->kernel, p, own->tensors);
    lk_pack_panels(&lines, (lk_real *)own->rooms[ROOM_PANELS + p], panel_pitch_of(lines));
  }
}

/* A head's rows lie far apart, where the processor would not look for them by itself. */
static void prefetch_next_head(const head *own, size_t row) {
  enum { LINE = 64 };
  for (int k = 0; k <= DY; k++) {
    const lk_type *type = &own->kernel->tensors[k].type;
    size_t bytes = (size_t)type->shape.dims[3] * (own->tensors[k].is_bf16 ? 2 : 4);
    for (size_t byte = 0; (int64_t)row < type->shape.dims[2] && byte < bytes; byte += LINE)
      __builtin_prefetch(rows_from(own->next, k, row) + byte, 0, 2);
  }
}

static lk_status multiply(const head *own, const block *queries, int product, const void *a,
                          const void *b, void *c) {
  char *scratch = own->rooms[ROOM_SCRATCH];
  if (!own->kernel->multiplies_itself)
    return lk_product_run(queries->products[product], own->part, a, b, c, NULL, scratch);
  const lk_multiplier *plan = &queries->multipliers[product];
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

static float *fp32_row(const head *own, int room, size_t row) {
  return (float *)own->rooms[room] + row * own->kernel->pitch;
}

static lk_floats operand_row(const head *own, int room, size_t row) {
  return lk_skip((lk_floats){own->rooms[room], own->tensors[Q].is_bf16},
                 (int64_t)(row * own->kernel->pitch));
}

typedef struct row_sum {
  float largest, sum;
} row_sum;

/* Replaces a row's scores by their exponentials around the largest, with zeros behind the mask. */
LK_INLINE row_sum exponentiate(const head *own, const block *queries, size_t row) {
  const lk_attrs *attrs = &own->kernel->cpu.attrs;
  prefetch_next_head(own, queries->first + row);
  float *scores = fp32_row(own, ROOM_SCORES, row);
  size_t visible = attrs->causal ? LK_MIN(queries->first + row + 1, queries->keys) : queries->keys;
  size_t whole = visible / LK_LANES * LK_LANES;
  size_t width = lk_round_up(visible, LK_LANES);
  if (whole < visible) {
    lk_real last = lk_load(lk_fp32(scores), whole, LK_LANES);
    lk_store(lk_fp32(scores), whole, LK_LANES, lk_first_lanes(last, visible - whole, -INFINITY));
  }
  float largest = lk_row_max(lk_fp32(scores), width);
  float sum = lk_row_exp(lk_fp32(scores), width, (float)attrs->scale, largest, scores);
  for (size_t i = width; i < queries->keys; i += LK_LANES)
    lk_store(lk_fp32(scores), i, LK_LANES, lk_splat(0));
  return (row_sum){largest * (float)attrs->scale, sum};
}

static lk_status attend(const head *own, const block *queries) {
  LK_TRY(multiply(own, queries, SCORES, rows_from(own, Q, queries->first), own->tensors[K].data,
                  own->rooms[ROOM_SCORES]));
  for (size_t row = 0; row < queries->rows; row++) {
    row_sum terms = exponentiate(own, queries, row);
    ((float *)own->tensors[TOTALS].data)[queries->first + row] = terms.largest + logf(terms.sum);
    lk_row_scale(operand_row(own, ROOM_WEIGHTS, row), lk_fp32(fp32_row(own, ROOM_SCORES, row)),
                 queries->keys, 1 / terms.sum);
  }
  return multiply(own, queries, MIX, own->rooms[ROOM_WEIGHTS], own->tensors[V].data,
                  rows_from(own, Y, queries->first));
}

static size_t head_count(const attention *kernel) {
  return lk_span(&kernel->tensors[Q].type.shape, 0, 2);
}

static void differentiate_row(const head *own, const block *queries, size_t row) {
  float inverse = 1 / exponentiate(own, queries, row).sum;
  float scale = (float)own->kernel->cpu.attrs.scale;
  lk_floats terms = lk_fp32(fp32_row(own, ROOM_SCORES, row));
  lk_floats dweights = lk_fp32(fp32_row(own, ROOM_DWEIGHTS, row));
  lk_floats weights = operand_row(own, ROOM_WEIGHTS, row);
  lk_floats dscores = operand_row(own, ROOM_DSCORES, row);
  float dot = lk_row_dot(terms, dweights, queries->keys) * inverse;
  LK_EACH_VECTOR(queries->keys, {
    lk_real weight = lk_load(terms, i, n) * inverse;
    lk_store(weights, i, n, weight);
    lk_store(dscores, i, n, weight * (lk_load(dweights, i, n) - dot) * scale);
  });
}

static lk_status differentiate_block(const head *own, const block *queries) {
  char *const *rooms = own->rooms;
  const char *q = rows_from(own, Q, queries->first);
  const char *dy = rows_from(own, DY, queries->first);
  LK_TRY(multiply(own, queries, SCORES, q, own->tensors[K].data, rooms[ROOM_SCORES]));
  LK_TRY(multiply(own, queries, DWEIGHTS, dy, own->tensors[V].data, rooms[ROOM_DWEIGHTS]));
  for (size_t row = 0; row < queries->rows; row++)
    differentiate_row(own, queries, row);
  LK_TRY(multiply(own, queries, DQUERIES, rooms[ROOM_DSCORES], own->tensors[K].data,
                  rows_from(own, DQ, queries->first)));
  LK_TRY(multiply(own, queries, DKEYS, rooms[ROOM_DSCORES], q, rooms[ROOM_DKEYS]));
  return multiply(own, queries, DVALUES, rooms[ROOM_WEIGHTS], dy, rooms[ROOM_DVALUES]);
}

static void store_sums(const head *own, int tensor, int room) {
  const int64_t *dims = own->kernel->tensors[tensor].type.shape.dims;
  size_t width = (size_t)dims[3];
  for (size_t row = 0; row < (size_t)dims[2]; row++) {
    lk_floats to = {rows_from(own, tensor, row), own->tensors[tensor].is_bf16};
    lk_row_scale(to, lk_fp32((float *)own->rooms[room] + row * width), width, 1);
  }
}

static lk_status run_head(const head *own) {
  const attention *kernel = own->kernel;
  pack_shared_operands(own);
  memset(own->rooms[ROOM_DKEYS], 0, kernel->rooms[ROOM_PANELS] - kernel->rooms[ROOM_DKEYS]);
  for (size_t b = 0; b < kernel->block_count; b++)
    LK_TRY((kernel->is_gradient ? differentiate_block : attend)(own, &kernel->blocks[b]));
  if (!kernel->is_gradient) return LK_OK;
  store_sums(own, DK, ROOM_DKEYS);
  store_sums(own, DV, ROOM_DVALUES);
  return LK_OK;
}

static lk_status run(const lk_cpu_call *call) {
  lk_range heads = lk_part_of(call, head_count((const attention *)call->kernel));
  for (size_t number = heads.begin; number < heads.end; number++) {
    head own = head_at(call, number);
    head next = head_at(call, LK_MIN(number + 1, heads.end - 1));
    own.next = &next;
    LK_TRY(run_head(&own));
  }
  return LK_OK;
}

/* ---- Preparing ---- */

static lk_matrix top_rows(const attention *kernel, int tensor, size_t rows) {
  const lk_value_info *info = &kernel->tensors[tensor];
  return (lk_matrix){info->type.dtype, (int64_t)rows, info->type.shape.dims[3],
                     info->view.strides[2], 1};
}

static lk_status create_products(attention *kernel, block *queries, int callers) {
  lk_matrix q = top_rows(kernel, Q, queries->rows);
  lk_matrix k = top_rows(kernel, K, queries->keys);
  lk_matrix v = top_rows(kernel, V, queries->keys);
  lk_matrix y = top_rows(kernel, Y, queries->rows);
  lk_matrix scores = {LK_F32, q.rows, k.rows, (int64_t)kernel->pitch, 1};
  lk_matrix weights = {q.dtype, q.rows, k.rows, (int64_t)kernel->pitch, 1};
  lk_product_plan plans[PRODUCTS] = {
      [SCORES] = {.a = q, .b = lk_transposed(k), .c = scores},
      [MIX] = {.a = weights, .b = v, .c = y},
      [DWEIGHTS] = {.a = y, .b = lk_transposed(v), .c = scores},
      [DQUERIES] = {.a = weights, .b = k, .c = top_rows(kernel, DQ, queries->rows)},
      [DKEYS] = {.a = lk_transposed(weights),
                 .b = q,
                 .c = {LK_F32, k.rows, k.columns, k.columns, 1},
                 .adds = true},
      [DVALUES] = {.a = lk_transposed(weights),
                   .b = y,
                   .c = {LK_F32, v.rows, v.columns, v.columns, 1},
                   .adds = true},
  };
  for (int p = 0; p < PRODUCTS; p++) {
    if (!takes_product(kernel, p)) continue;
    if (kernel->multiplies_itself) {
      queries->multipliers[p] = lk_multiplier_for(plans[p].a, plans[p].b, plans[p].c);
      kernel->cpu.part_bytes =
          LK_MAX(kernel->cpu.part_bytes, queries->multipliers[p].scratch_bytes);
      continue;
    }
    plans[p].threads = 1;
    plans[p].callers = callers;
    LK_TRY(lk_product_create(&plans[p], &queries->products[p]));
    kernel->cpu.part_bytes =
        LK_MAX(kernel->cpu.part_bytes, lk_product_scratch_bytes(queries->products[p]));
    kernel->cpu.base.is_slow |= lk_product_is_slow(queries->products[p]);
  }
  return LK_OK;
}

/* Returns where the last piece, the products' scratch, starts. */
static size_t place_rooms(attention *kernel, size_t block_rows) {
  size_t scores = block_rows * kernel->pitch;
  size_t sizes[ROOMS] = {scores,
                         scores,
                         scores,
                         scores,
                         lk_span(&kernel->tensors[K].type.shape, 2, 4),
                         lk_span(&kernel->tensors[V].type.shape, 2, 4)};
  for (int k = ROOM_DWEIGHTS; !kernel->is_gradient && k < ROOM_PANELS; k++)
    sizes[k] = 0;
  for (int p = 0; kernel->multiplies_itself && p < DKEYS; p++) {
    lk_lines lines = shared_operand(kernel, p, NULL);
    if (takes_product(kernel, p))
      sizes[ROOM_PANELS + p] =
          lk_ceil_div(lines.count, LK_PANEL) * panel_pitch_of(lines) * LK_LANES;
  }
  for (int k = 1; k < ROOMS; k++)
    kernel->rooms[k] =
        kernel->rooms[k - 1] + lk_round_up(sizes[k - 1] * sizeof(float), LK_ALIGNMENT);
  return kernel->rooms[ROOM_SCRATCH];
}

static void release(lk_cpu_kernel *cpu) {
  attention *kernel = (attention *)cpu;
  for (size_t b = 0; kernel->blocks && b < kernel->block_count; b++)
    for (int p = 0; p < PRODUCTS; p++)
      lk_product_destroy(kernel->blocks[b].products[p]);
  free(kernel->blocks);
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  attention *kernel = (attention *)cpu;
  kernel->is_gradient = request->node->op == &lk_op_attention_grad;
  for (int k = 0; k < tensor_count(kernel); k++)
    kernel->tensors[k] = *lk_operand_info(request, k);
  kernel->multiplies_itself = lk_can_multiply(kernel->tensors[Q].type.dtype);
  size_t queries = (size_t)kernel->tensors[Q].type.shape.dims[2];
  size_t keys = (size_t)kernel->tensors[K].type.shape.dims[2];
  /* Under a causal mask, short blocks waste less on the diagonal. */
  size_t block_rows = cpu->attrs.causal && queries <= (size_t)8 * MIN_BLOCK ? MIN_BLOCK : MAX_BLOCK;
  kernel->pitch = lk_round_up(keys, (size_t)2 * LK_LANES) + (size_t)2 * LK_LANES;
  kernel->block_count = lk_ceil_div(queries, block_rows);
  cpu->run = run;
  cpu->release = release;
  kernel->blocks = lk_calloc(kernel->block_count, sizeof *kernel->blocks);
  LK_ALLOCATED(kernel->blocks);

  for (size_t b = 0; b < kernel->block_count; b++) {
    size_t end = LK_MIN(queries, (b + 1) * block_rows);
    kernel->blocks[b] = (block){.first = b * block_rows,
                                .rows = end - b * block_rows,
                                .keys = cpu->attrs.causal ? LK_MIN(end, keys) : keys};
    LK_TRY(create_products(kernel, &kernel->blocks[b], request->target->device.threads));
  }
  size_t room = place_rooms(kernel, block_rows) + cpu->part_bytes;
  lk_cpu_split(request, cpu, head_count(kernel) * queries * keys, room);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_attention_entries) = {
    {&lk_op_attention, prepare, sizeof(attention), 0},
    {&lk_op_attention_grad, prepare, sizeof(attention), 0},
    {0},
};
