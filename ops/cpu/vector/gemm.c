/* Threads share out a batch of products, or the pieces of a grid over each result. */
#include "ops/cpu/vector/multiply.h"

enum { A, B, BIAS, ADDEND, OUT };

typedef struct gemm {
  lk_cpu_kernel cpu;
  lk_multiplier plan; /* Of one piece. */
  lk_matrices a, b;
  size_t down, across;
} gemm;

static size_t piece_count(const gemm *kernel) {
  return lk_elements(&kernel->a.batch) * kernel->down * kernel->across;
}

static lk_status run(const lk_cpu_call *call) {
  const gemm *kernel = (const gemm *)call->kernel;
  const lk_matrices *a = &kernel->a;
  const lk_matrices *b = &kernel->b;
  const float *bias = call->operands[BIAS];
  lk_range pieces = lk_part_of(call, piece_count(kernel));
  for (size_t piece = pieces.begin; piece < pieces.end; piece++) {
    size_t matrix = piece / kernel->across / kernel->down;
    int64_t row = (int64_t)(piece / kernel->across % kernel->down) * kernel->plan.c.rows;
    int64_t column = (int64_t)(piece % kernel->across) * kernel->plan.c.columns;
    int64_t left = lk_view_locate(&a->batch, &a->batch_view, matrix) + row * a->row_stride;
    int64_t right = lk_view_locate(&b->batch, &b->batch_view, matrix) + column * b->column_stride;
    int64_t out = ((int64_t)matrix * a->rows + row) * b->columns + column;
    lk_factors factors = {
        .a = lk_skip(lk_operand(call, A), left).data,
        .b = lk_skip(lk_operand(call, B), right).data,
        .c = lk_skip(lk_operand(call, OUT), out).data,
        .bias = bias ? bias + column : NULL,
        .addend = call->operands[ADDEND] ? lk_skip(lk_operand(call, ADDEND), out).data : NULL,
        .rows = (size_t)LK_MIN(a->rows - row, kernel->plan.c.rows),
        .columns = (size_t)LK_MIN(b->columns - column, kernel->plan.c.columns)};
    lk_multiply(&kernel->plan, &factors, lk_part_room(call, call->part));
  }
  return LK_OK;
}

/* The piece with which `threads` finish soonest. Packing a line costs about as much as its products
 * with PACKING_LINES others. */
static lk_matrix best_piece(lk_matrix whole, size_t threads) {
  enum { PACKING_LINES = 16 };
  lk_matrix best = whole;
  for (size_t down = 1; down <= threads; down++) {
    lk_matrix piece = whole;
    size_t columns = lk_round_up(lk_ceil_div((size_t)whole.columns, threads / down), LK_LANES);
    piece.rows = (int64_t)lk_ceil_div((size_t)whole.rows, down);
    piece.columns = LK_MIN((int64_t)columns, whole.columns);
    if ((piece.rows + PACKING_LINES) * (piece.columns + PACKING_LINES) <
        (best.rows + PACKING_LINES) * (best.columns + PACKING_LINES))
      best = piece;
  }
  return best;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  gemm *kernel = (gemm *)cpu;
  const lk_value_info *a = lk_operand_info(request, A);
  const lk_value_info *b = lk_operand_info(request, B);
  const lk_type *out = &lk_operand_info(request, OUT)->type;
  if (a->type.dtype == LK_F32 && out->dtype != LK_F32) return lk_no_kernel();
  if (!lk_can_multiply(a->type.dtype)) return lk_no_kernel();
  kernel->a = lk_matrices_of(&a->type.shape, &a->view, cpu->attrs.transpose_a, &out->shape);
  kernel->b = lk_matrices_of(&b->type.shape, &b->view, cpu->attrs.transpose_b, &out->shape);
  /* With AMX, oneDNN is slow only where a is transposed, as for a weight's gradient. */
  if (lk_multiplies_with_amx(a->type.dtype) && kernel->a.column_stride == 1) return lk_no_kernel();
  size_t work = lk_elements(&out->shape) * (size_t)kernel->a.columns / LK_LANES;
  lk_cpu_split(request, cpu, work, 0);
  size_t matrices = lk_elements(&kernel->a.batch);
  lk_matrix whole = {out->dtype, kernel->a.rows, kernel->b.columns, kernel->b.columns, 1};
  lk_matrix piece = best_piece(whole, lk_ceil_div((size_t)cpu->parts, matrices));
  kernel->down = lk_ceil_div((size_t)whole.rows, (size_t)piece.rows);
  kernel->across = lk_ceil_div((size_t)whole.columns, (size_t)piece.columns);
  kernel->plan = lk_multiplier_for(lk_one_matrix(&kernel->a, a->type.dtype),
                                   lk_one_matrix(&kernel->b, b->type.dtype), piece);
  lk_cpu_split(request, cpu, work, kernel->plan.scratch_bytes);
  cpu->run = run;
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_gemm_entries) = {{&lk_op_gemm, prepare, sizeof(gemm), 0}, {0}};
