/* Prepares attention's products, for every size of block that can occur, and its workspace. */
#include "ops/cpu/vector/attention.h"

#include "ops/attention.h"

#include <stdlib.h>

enum { SHORT_BLOCK_ROWS = 64, FEWEST_KEYS = 32, MOST_KEY_STEPS = 16 };

static void find_tensors(const lk_cpu_request *request, attention *kernel) {
  const lk_node *node = request->node;
  int *operands = kernel->operands;
  for (int k = 0; k < TENSORS; k++)
    operands[k] = k <= (kernel->is_gradient ? TOTALS : V) ? k : -1;
  for (int k = 0; k < node->output_count; k++)
    operands[(kernel->is_gradient ? DQ : Y) + k] = node->input_count + k;
  if (lk_attention_mask(node)) operands[MASK] = lk_attention_mask(node);
  if (lk_attention_random_key(node)) operands[RANDOM_KEY] = lk_attention_random_key(node);
  for (int k = 0; k < TENSORS; k++) {
    if (operands[k] >= 0) kernel->tensors[k] = *lk_operand_info(request, operands[k]);
  }
  lk_value_info *mask = &kernel->tensors[MASK];
  for (int axis = 0; axis < 3; axis++)
    if (mask->type.shape.dims[axis] == 1) mask->view.strides[axis] = 0;
}

static lk_matrix top_rows(const attention *kernel, int tensor, size_t rows) {
  const lk_value_info *info = &kernel->tensors[tensor];
  return (lk_matrix){info->type.dtype, (int64_t)rows, info->type.shape.dims[3],
                     info->view.strides[2], 1};
}

static lk_matrix dense_like(lk_matrix m) {
  return (lk_matrix){LK_F32, m.rows, m.columns, m.columns, 1};
}

static lk_status create_products(attention *kernel, block_plan *block, int callers) {
  lk_matrix q = top_rows(kernel, Q, block->rows);
  lk_matrix k = top_rows(kernel, K, block->keys);
  lk_matrix v = top_rows(kernel, V, block->keys);
  lk_matrix dy = top_rows(kernel, DY, block->rows);
  lk_matrix scores = {LK_F32, q.rows, k.rows, (int64_t)kernel->pitch, 1};
  lk_matrix weights = {q.dtype, q.rows, k.rows, (int64_t)kernel->pitch, 1};
  lk_product_plan plans[PRODUCTS] = {
      [SCORES] = {.a = q, .b = lk_transposed(k), .c = scores},
      [MIX] = {.a = weights, .b = v, .c = dense_like(top_rows(kernel, Y, block->rows))},
      [DWEIGHTS] = {.a = dy, .b = lk_transposed(v), .c = scores},
      [DQUERIES] = {.a = weights, .b = k, .c = top_rows(kernel, DQ, block->rows)},
      [DKEYS] = {.a = lk_transposed(weights), .b = q, .c = dense_like(k), .adds = true},
      [DVALUES] = {.a = lk_transposed(weights), .b = dy, .c = dense_like(v), .adds = true},
  };
  for (int p = 0; p < PRODUCTS; p++) {
    if (!takes_product(kernel, p)) continue;
    if (kernel->multiplies_itself) {
      block->multipliers[p] = lk_multiplier_for(plans[p].a, plans[p].b, plans[p].c);
      kernel->cpu.part_bytes = LK_MAX(kernel->cpu.part_bytes, block->multipliers[p].scratch_bytes);
      continue;
    }
    plans[p].threads = 1;
    plans[p].callers = callers;
    LK_TRY(lk_product_create(&plans[p], &block->products[p]));
    kernel->cpu.part_bytes =
        LK_MAX(kernel->cpu.part_bytes, lk_product_scratch_bytes(block->products[p]));
    kernel->cpu.base.is_slow |= lk_product_is_slow(block->products[p]);
  }
  return LK_OK;
}

/* A mask may leave a block any number of keys. */
static lk_status plan_blocks(attention *kernel, int callers) {
  kernel->plans = lk_calloc(2 * kernel->key_steps, sizeof *kernel->plans);
  LK_ALLOCATED(kernel->plans);
  for (size_t first = 0; first < kernel->queries; first += kernel->block_rows) {
    size_t rows = LK_MIN(kernel->queries - first, kernel->block_rows);
    size_t most = lk_round_up(keys_before_mask(kernel, first + rows - 1), kernel->key_step);
    size_t keys = kernel->operands[MASK] < 0 ? most : kernel->key_step;
    for (; keys <= most; keys += kernel->key_step) {
      block_plan *block = plan_for(kernel, rows, keys);
      if (block->rows) continue;
      *block = (block_plan){.rows = rows, .keys = LK_MIN(keys, kernel->keys)};
      LK_TRY(create_products(kernel, block, callers));
    }
  }
  return LK_OK;
}

/* Returns where the last piece, the products' scratch, starts. */
static size_t place_rooms(attention *kernel) {
  size_t rows = LK_MIN(kernel->block_rows, kernel->queries);
  size_t scores = rows * kernel->pitch * sizeof(float);
  size_t weights = rows * kernel->pitch * lk_dtype_size(kernel->tensors[Q].type.dtype);
  size_t bytes[ROOMS] = {[ROOM_SCORES] = scores, [ROOM_WEIGHTS] = weights};
  if (kernel->is_gradient) {
    bytes[ROOM_DWEIGHTS] = scores;
    bytes[ROOM_DSCORES] = weights;
    bytes[ROOM_SUMS] = sum_count(kernel) * sizeof(float);
    if (kernel->group > 1) bytes[ROOM_LATER_SUMS] = bytes[ROOM_SUMS];
  } else {
    bytes[ROOM_MIXED] = rows * features_of(kernel, Y) * sizeof(float);
  }
  if (kernel->operands[MASK] >= 0) bytes[ROOM_MASK_ROWS] = kernel->queries * sizeof(mask_row);
  for (int p = 0; kernel->multiplies_itself && p < DKEYS; p++) {
    lk_lines lines = shared_operand(kernel, p, NULL);
    if (takes_product(kernel, p))
      bytes[ROOM_PANELS + p] = lk_ceil_div(lines.count, lk_panel_width(lines.start.is_bf16)) *
                               panel_pitch_of(lines) * sizeof(lk_real);
  }
  for (int k = 1; k < ROOMS; k++)
    kernel->rooms[k] = kernel->rooms[k - 1] + lk_round_up(bytes[k - 1], LK_ALIGNMENT);
  return kernel->rooms[ROOM_SCRATCH];
}

static void release(lk_cpu_kernel *cpu) {
  attention *kernel = (attention *)cpu;
  for (size_t b = 0; kernel->plans && b < 2 * kernel->key_steps; b++)
    for (int p = 0; p < PRODUCTS; p++)
      lk_product_destroy(kernel->plans[b].products[p]);
  free(kernel->plans);
}

static void choose_blocks(attention *kernel) {
  /* Where queries see different keys, short blocks waste less. */
  bool varies = kernel->cpu.attrs.causal || kernel->tensors[MASK].view.strides[2] != 0;
  bool is_short = kernel->queries <= (size_t)8 * SHORT_BLOCK_ROWS;
  kernel->block_rows = varies && is_short ? SHORT_BLOCK_ROWS : MOST_BLOCK_ROWS;
  /* AMX would spend longer on the keys' sums than that saves. */
  bool is_by_vectors =
      kernel->multiplies_itself && !lk_multiplies_with_amx(kernel->tensors[Q].type.dtype);
  if (kernel->cpu.attrs.causal && is_by_vectors && kernel->queries <= (size_t)8 * FEWEST_KEYS)
    kernel->block_rows = FEWEST_KEYS;
  /* oneDNN takes a while to prepare each product. */
  size_t grain = kernel->multiplies_itself ? FEWEST_KEYS : 2 * FEWEST_KEYS;
  kernel->key_step = kernel->operands[MASK] < 0
                         ? kernel->block_rows
                         : lk_round_up(lk_ceil_div(kernel->keys, MOST_KEY_STEPS), grain);
  kernel->key_steps = lk_ceil_div(kernel->keys, kernel->key_step);
  kernel->pitch = lk_round_up(kernel->keys, (size_t)2 * LK_LANES) + (size_t)2 * LK_LANES;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  attention *kernel = (attention *)cpu;
  kernel->is_gradient = lk_is_attention_grad(request->node);
  find_tensors(request, kernel);
  const lk_type *q = &kernel->tensors[Q].type;
  const int64_t *key_dims = kernel->tensors[K].type.shape.dims;
  kernel->multiplies_itself = lk_can_multiply(q->dtype);
  kernel->queries = (size_t)q->shape.dims[2];
  kernel->keys = (size_t)key_dims[2];
  kernel->heads = lk_span(&q->shape, 0, 2);
  kernel->group = (size_t)(q->shape.dims[1] / key_dims[1]);
  choose_blocks(kernel);
  cpu->run = lk_run_attention;
  if (kernel->is_gradient) cpu->finish = lk_finish_attention;
  cpu->release = release;
  LK_TRY(plan_blocks(kernel, request->target->device.threads));
  size_t room = place_rooms(kernel) + cpu->part_bytes;
  lk_cpu_split(request, cpu, kernel->heads * kernel->queries * kernel->keys, room);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_attention_entries) = {
    {&lk_op_attention, prepare, sizeof(attention), 0},
    {&lk_op_attention_grad, prepare, sizeof(attention), 0},
    {&lk_op_general_attention, prepare, sizeof(attention), 0},
    {&lk_op_general_attention_grad, prepare, sizeof(attention), 0},
    {0},
};
