/* Threads share out a batch of products, or the pieces of a grid over each result. */
#include "ops/cpu/vector/multiply.h"
#include "ops/cpu/vector/tally.h"

enum { A, B, BIAS, ADDEND, OUT };

typedef struct gemm {
  lk_cpu_kernel cpu;
  lk_multiplier plan; /* Of one piece. */
  lk_matrices a, b;
  size_t down, across;
  size_t panel_pitch; /* 0 unless b comes packed. */
} gemm;

static size_t piece_count(const gemm *kernel) {
  return lk_elements(&kernel->a.batch) * kernel->down * kernel->across;
}

static lk_status run(const lk_cpu_call *call) {
  const gemm *kernel = (const gemm *)call->kernel;
  const lk_matrices *a = &kernel->a;
  const lk_matrices *b = &kernel->b;
  const float *bias = call->operands[BIAS];
  double *totals = lk_start_tally(call);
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
        .columns = (size_t)LK_MIN(b->columns - column, kernel->plan.c.columns),
        .totals = totals ? totals + column : NULL};
    if (kernel->panel_pitch) {
      factors.panels = (const lk_real *)call->operands[B] +
                       (size_t)column / kernel->plan.panel_width * kernel->panel_pitch;
      factors.panel_pitch = kernel->panel_pitch;
    }
    lk_multiply(&kernel->plan, &factors, lk_part_room(call, call->part));
  }
  return LK_OK;
}

/* The piece with which `threads` finish soonest. Packing a line costs about as much as its products
 * with PACKING_LINES others. */
static lk_matrix best_piece(lk_matrix whole, size_t threads, size_t column_multiple) {
  enum { PACKING_LINES = 16 };
  lk_matrix best = whole;
  for (size_t down = 1; down <= threads; down++) {
    lk_matrix piece = whole;
    size_t columns =
        lk_round_up(lk_ceil_div((size_t)whole.columns, threads / down), column_multiple);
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
  if (request->node->op == &lk_op_panel_gemm) {
    kernel->panel_pitch = lk_pitch_of_panels(&b->type, kernel->a.columns);
    kernel->b = (lk_matrices){.rows = kernel->a.columns,
                              .columns = out->shape.dims[1],
                              .row_stride = out->shape.dims[1],
                              .column_stride = 1};
    if (!kernel->panel_pitch) return lk_no_kernel();
  } else {
    kernel->b = lk_matrices_of(&b->type.shape, &b->view, cpu->attrs.transpose_b, &out->shape);
  }
  size_t work = lk_elements(&out->shape) * (size_t)kernel->a.columns / LK_LANES;
  lk_cpu_split(request, cpu, work, 0);
  size_t matrices = lk_elements(&kernel->a.batch);
  lk_matrix whole = {out->dtype, kernel->a.rows, kernel->b.columns, kernel->b.columns, 1};
  lk_matrix piece = best_piece(whole, lk_ceil_div((size_t)cpu->parts, matrices),
                               kernel->panel_pitch ? LK_PANEL : LK_LANES);
  kernel->down = lk_ceil_div((size_t)whole.rows, (size_t)piece.rows);
  kernel->across = lk_ceil_div((size_t)whole.columns, (size_t)piece.columns);
  kernel->plan = lk_multiplier_for(lk_one_matrix(&kernel->a, a->type.dtype),
                                   lk_one_matrix(&kernel->b, b->type.dtype), piece);
  lk_cpu_split(request, cpu, work, kernel->plan.scratch_bytes);
  cpu->run = run;
  lk_prepare_tally(request, cpu);
  return LK_OK;
}

/* ---- pack_panels ---- */

typedef struct packer {
  lk_cpu_kernel cpu;
  lk_lines lines;
  size_t pitch;
} packer;

static lk_status pack(const lk_cpu_call *call) {
  const packer *kernel = (const packer *)call->kernel;
  lk_lines lines = kernel->lines;
  size_t width = lk_panel_width(call->kernel->is_bf16[0]);
  lk_range panels = lk_part_of(call, lines.count / width);
  lines.start = lk_skip(lk_operand(call, 0), (int64_t)(panels.begin * width) * lines.stride);
  lines.count = lk_range_size(panels) * width;
  lk_pack_panels(&lines, (lk_real *)call->operands[1] + panels.begin * kernel->pitch,
                 kernel->pitch);
  return LK_OK;
}

static lk_status prepare_packer(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  packer *kernel = (packer *)cpu;
  const lk_value_info *b = lk_operand_info(request, 0);
  const lk_type *out = &lk_operand_info(request, 1)->type;
  kernel->pitch = lk_pitch_of_panels(out, b->type.shape.dims[cpu->attrs.transpose_b]);
  if (!kernel->pitch || out->dtype != b->type.dtype) return lk_no_kernel();
  int along = cpu->attrs.transpose_b;
  kernel->lines = (lk_lines){.count = (size_t)b->type.shape.dims[!along],
                             .depth = (size_t)b->type.shape.dims[along],
                             .stride = b->view.strides[!along],
                             .depth_stride = b->view.strides[along]};
  cpu->run = pack;
  lk_cpu_split(request, cpu, lk_elements(&out->shape), 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_gemm_entries) = {
    {&lk_op_gemm, prepare, sizeof(gemm), 0},
    {&lk_op_gemm_with_moments, prepare, sizeof(gemm), LK_BIT(LK_MOMENTS_OPERAND)},
    {&lk_op_panel_gemm, prepare, sizeof(gemm), 0},
    {&lk_op_pack_panels, prepare_packer, sizeof(packer), 0},
    {0},
};
