/* A gemm is one product on all threads, or a batch of products shared out among them. */
#include "ops/cpu/product.h"

enum { A, B, BIAS, ADDEND, OUT };

typedef struct gemm {
  lk_cpu_kernel cpu;
  lk_product *product;
  lk_matrices a, b;
  size_t operand_size, matrix_bytes;
} gemm;

static lk_status run(const lk_cpu_call *call) {
  const gemm *kernel = (const gemm *)call->kernel;
  char *const *operands = (char *const *)call->operands;
  lk_range batch = lk_part_of(call, lk_elements(&kernel->a.batch));
  for (size_t i = batch.begin; i < batch.end; i++) {
    int64_t size = (int64_t)kernel->operand_size;
    const char *a = operands[A] + lk_view_locate(&kernel->a.batch, &kernel->a.batch_view, i) * size;
    const char *b = operands[B] + lk_view_locate(&kernel->b.batch, &kernel->b.batch_view, i) * size;
    size_t offset = i * kernel->matrix_bytes;
    if (operands[ADDEND])
      lk_start_from_addend(operands[ADDEND] + offset, operands[OUT] + offset, kernel->matrix_bytes);
    LK_TRY(lk_product_run(kernel->product, call->part, a, b, operands[OUT] + offset, operands[BIAS],
                          lk_part_room(call, call->part)));
  }
  return LK_OK;
}

static void release(lk_cpu_kernel *cpu) {
  lk_product_destroy(((gemm *)cpu)->product);
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  gemm *kernel = (gemm *)cpu;
  const lk_value_info *a = lk_operand_info(request, A);
  const lk_value_info *b = lk_operand_info(request, B);
  const lk_type *out = &lk_operand_info(request, OUT)->type;
  cpu->run = run;
  cpu->release = release;
  kernel->a = lk_matrices_of(&a->type.shape, &a->view, cpu->attrs.transpose_a, &out->shape);
  kernel->b = lk_matrices_of(&b->type.shape, &b->view, cpu->attrs.transpose_b, &out->shape);
  kernel->operand_size = lk_dtype_size(a->type.dtype);
  kernel->matrix_bytes = (size_t)(kernel->a.rows * kernel->b.columns) * lk_dtype_size(out->dtype);

  int threads = request->target->device.threads;
  bool splits_batch = lk_elements(&kernel->a.batch) >= (size_t)threads;
  lk_product_plan plan = {
      .a = lk_one_matrix(&kernel->a, a->type.dtype),
      .b = lk_one_matrix(&kernel->b, b->type.dtype),
      .c = {out->dtype, kernel->a.rows, kernel->b.columns, kernel->b.columns, 1},
      .has_bias = request->node->inputs[BIAS],
      .adds = request->node->inputs[ADDEND],
      .threads = splits_batch ? 1 : threads,
      .callers = splits_batch ? threads : 1};
  LK_TRY(lk_product_create(&plan, &kernel->product));
  lk_cpu_split(request, cpu, splits_batch ? lk_elements(&out->shape) : 0,
               lk_product_scratch_bytes(kernel->product));
  cpu->base.is_slow = lk_product_is_slow(kernel->product);
  return LK_OK;
}

lk_cpu_entries lk_gemm_entries = {{&lk_op_gemm, prepare, sizeof(gemm), 0}, {0}};
