/* The kernels for ragged tensors. */
#include "ops/cpu/vector/vector.h"

#include "ops/sequences.h"

enum { X, OFFSETS, FILLER };

typedef struct sequences {
  lk_cpu_kernel cpu;
  lk_sequences job;
  size_t row_bytes;
  int out;
} sequences;

static lk_status move_rows(const lk_cpu_call *call) {
  const sequences *kernel = (const sequences *)call->kernel;
  void *const *operands = call->operands;
  lk_move_rows(&kernel->job, kernel->row_bytes, lk_part_of(call, (size_t)kernel->job.rows),
               operands[X], operands[OFFSETS], kernel->out > FILLER ? operands[FILLER] : NULL,
               operands[kernel->out]);
  return LK_OK;
}

/* The totals stay in fp32, in the part's room, until a sequence ends. */
static lk_status pool_rows(const lk_cpu_call *call) {
  const sequences *kernel = (const sequences *)call->kernel;
  const lk_sequences *job = &kernel->job;
  size_t width = (size_t)job->width;
  float *room = lk_part_room(call, call->part);
  lk_floats totals = lk_fp32(room);
  lk_range own = lk_part_of(call, (size_t)job->count);
  for (size_t sequence = own.begin; sequence < own.end; sequence++) {
    const int64_t *span = (const int64_t *)call->operands[OFFSETS] + sequence;
    int64_t first = lk_first_chosen(job->choice, span[0], span[1]);
    memset(room, 0, width * sizeof *room);
    for (int64_t row = first; row < lk_end_of_chosen(job->choice, span[0], span[1]); row++) {
      lk_floats from = lk_skip(lk_operand(call, X), row * job->width);
      if (kernel->cpu.attrs.largest && row > first) {
        LK_EACH_VECTOR(
            width,
            lk_store(totals, i, n, lk_real_maximum(lk_load(totals, i, n), lk_load(from, i, n))));
      } else {
        LK_EACH_VECTOR(width, lk_accumulate(totals, i, n, lk_load(from, i, n)));
      }
    }
    lk_floats to = lk_skip(lk_operand(call, kernel->out), (int64_t)(sequence * width));
    LK_EACH_VECTOR(width, lk_store(to, i, n, lk_load(totals, i, n)));
  }
  return LK_OK;
}

static lk_status prepare_rows(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  sequences *kernel = (sequences *)cpu;
  kernel->out = request->node->input_count;
  const lk_shape *in = &lk_operand_info(request, X)->type.shape;
  const lk_type *out = &lk_operand_info(request, kernel->out)->type;
  kernel->job =
      lk_sequences_of(request->node, in, &lk_operand_info(request, OFFSETS)->type, &out->shape);
  size_t width = (size_t)kernel->job.width;
  kernel->row_bytes = width * lk_dtype_size(out->dtype);
  bool pools = request->node->op == &lk_op_pool_rows;
  cpu->run = pools ? pool_rows : move_rows;
  lk_cpu_split(request, cpu, lk_elements(pools ? in : &out->shape),
               pools ? width * sizeof(float) : 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_sequence_entries) = {
    {&lk_op_pad_rows, prepare_rows, sizeof(sequences), ~0U},
    {&lk_op_unpad_rows, prepare_rows, sizeof(sequences), ~0U},
    {&lk_op_spread_rows, prepare_rows, sizeof(sequences), ~0U},
    {&lk_op_pool_rows, prepare_rows, sizeof(sequences), 0},
    {0}};
