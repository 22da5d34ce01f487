#include "ops/cpu/vector/rows.h"

static lk_status run_forward(const lk_cpu_call *call) {
  enum { X, SCALE, BIAS, Y, STATISTICS };
  size_t width = lk_row_width(call);
  lk_floats scale = lk_fp32(call->operands[SCALE]);
  lk_floats bias = lk_fp32(call->operands[BIAS]);
  float *statistics = call->operands[STATISTICS];
  lk_range rows = lk_own_rows(call);
  for (size_t row = rows.begin; row < rows.end; row++) {
    lk_floats x = lk_row_of(call, X, row);
    lk_floats y = lk_row_of(call, Y, row);
    float mean = call->kernel->attrs.uncentred ? 0 : lk_row_sum(x, width) / (float)width;
    lk_turns squares = {0};
    LK_EACH_VECTOR(width, {
      lk_real centred = lk_first_lanes(lk_load(x, i, n) - mean, n, 0);
      lk_fetch_early(y, i);
      lk_add_in_turn(&squares, centred * centred);
    });
    float inverse =
        1 / sqrtf(lk_sum_of_turns(squares) / (float)width + (float)call->kernel->attrs.epsilon);
    LK_EACH_VECTOR(width, {
      lk_real standard = (lk_load(x, i, n) - mean) * inverse;
      lk_fetch_early(x, width + i);
      lk_real shift = bias.data ? lk_load(bias, i, n) : lk_splat(0);
      lk_store(y, i, n, standard * lk_load(scale, i, n) + shift);
    });
    statistics[2 * row] = mean;
    statistics[2 * row + 1] = inverse;
  }
  return LK_OK;
}

enum { DY, X, STATISTICS, SCALE, ADDEND, DX, DSCALE, DBIAS };

/* `sums` is this part's dscale and then its dbias. */
static void gradient_row(const lk_cpu_call *call, size_t row, float *sums) {
  size_t width = lk_row_width(call);
  lk_floats dy = lk_row_of(call, DY, row);
  lk_floats x = lk_row_of(call, X, row);
  lk_floats addend = call->operands[ADDEND] ? lk_row_of(call, ADDEND, row) : lk_fp32(NULL);
  lk_floats dx = lk_row_of(call, DX, row);
  lk_floats scale = lk_fp32(call->operands[SCALE]);
  float mean = ((const float *)call->operands[STATISTICS])[2 * row];
  float inverse = ((const float *)call->operands[STATISTICS])[2 * row + 1];

  lk_real total = {0};
  lk_real along = {0};
  LK_EACH_VECTOR(width, {
    lk_fetch_early(addend.data ? addend : dx, 2 * width + i);
    lk_real gradient = lk_load(dy, i, n);
    lk_real product = gradient * (lk_load(x, i, n) - mean) * inverse;
    lk_accumulate(lk_fp32(sums), i, n, product);
    lk_accumulate(lk_fp32(sums + width), i, n, gradient);
    total += gradient * lk_load(scale, i, n);
    along += product * lk_load(scale, i, n);
  });
  float shift = call->kernel->attrs.uncentred ? 0 : lk_lane_sum(total) / (float)width;
  float slope = lk_lane_sum(along) / (float)width * inverse;
  LK_EACH_VECTOR(width, {
    lk_fetch_early(dy, 2 * width + i);
    lk_fetch_early(x, 2 * width + i);
    lk_real scaled = lk_load(dy, i, n) * lk_load(scale, i, n);
    lk_real value = (scaled - shift - (lk_load(x, i, n) - mean) * slope) * inverse;
    lk_store(dx, i, n, addend.data ? value + lk_load(addend, i, n) : value);
  });
}

static lk_status run_gradient(const lk_cpu_call *call) {
  float *sums = lk_part_room(call, call->part);
  memset(sums, 0, 2 * lk_row_width(call) * sizeof *sums);
  lk_range rows = lk_own_rows(call);
  for (size_t row = rows.begin; row < rows.end; row++)
    gradient_row(call, row, sums);
  return LK_OK;
}

static void finish_gradient(const lk_cpu_call *call) {
  size_t width = lk_row_width(call);
  float *sums = lk_part_room(call, 0);
  for (int part = 1; part < call->kernel->parts; part++) {
    lk_floats other = lk_fp32(lk_part_room(call, part));
    LK_EACH_VECTOR(2 * width, lk_accumulate(lk_fp32(sums), i, n, lk_load(other, i, n)));
  }
  memcpy(call->operands[DSCALE], sums, width * sizeof *sums);
  memcpy(call->operands[DBIAS], sums + width, width * sizeof *sums);
}

static lk_status prepare_forward(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  cpu->run = run_forward;
  lk_split_rows(request, cpu, 0);
  return LK_OK;
}

static lk_status prepare_gradient(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  cpu->run = run_gradient;
  cpu->finish = finish_gradient;
  lk_split_rows(request, cpu, 2);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_layer_norm_entries) = {
    {&lk_op_layer_norm, prepare_forward, sizeof(lk_row_kernel), 0},
    {&lk_op_layer_norm_grad, prepare_gradient, sizeof(lk_row_kernel), 0},
    {0},
};
