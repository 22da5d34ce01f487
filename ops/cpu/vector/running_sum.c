/* Running sums. The totals are float64, so that their error does not grow with the axis. */
#include "ops/cpu/vector/vector.h"

enum { BAND = 512 };

/* The tensor as [blocks, length, width], summed along `length`. */
typedef struct running_sum {
  lk_cpu_kernel cpu;
  size_t blocks, length, width;
} running_sum;

static void sum_line(const float *x, float *y, size_t length) {
  double total = 0;
  for (size_t i = 0; i < length; i++) {
    total += x[i];
    y[i] = (float)total;
  }
}

static void sum_band(const running_sum *kernel, const float *x, float *y, size_t columns) {
  double totals[BAND];
  memset(totals, 0, columns * sizeof *totals);
  for (size_t start = 0; start < kernel->length * kernel->width; start += kernel->width) {
#pragma omp simd
    for (size_t i = 0; i < columns; i++) {
      totals[i] += x[start + i];
      y[start + i] = (float)totals[i];
    }
  }
}

static lk_status run(const lk_cpu_call *call) {
  const running_sum *kernel = (const running_sum *)call->kernel;
  size_t bands = lk_ceil_div(kernel->width, BAND);
  lk_range jobs = lk_part_of(call, kernel->blocks * bands);
  for (size_t job = jobs.begin; job < jobs.end; job++) {
    size_t column = job % bands * BAND;
    size_t start = job / bands * kernel->length * kernel->width + column;
    const float *x = (const float *)call->operands[0] + start;
    float *y = (float *)call->operands[1] + start;
    if (kernel->width == 1) {
      sum_line(x, y, kernel->length);
    } else {
      sum_band(kernel, x, y, LK_MIN(BAND, kernel->width - column));
    }
  }
  return LK_OK;
}

static lk_status prepare(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  running_sum *kernel = (running_sum *)cpu;
  const lk_shape *shape = &lk_operand_info(request, 0)->type.shape;
  int axis = cpu->attrs.axis;
  kernel->blocks = lk_span(shape, 0, axis);
  kernel->length = (size_t)shape->dims[axis];
  kernel->width = lk_span(shape, axis + 1, shape->rank);
  cpu->run = run;
  lk_cpu_split(request, cpu, lk_elements(shape), 0);
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_running_sum_entries) = {
    {&lk_op_running_sum, prepare, sizeof(running_sum), 0}, {0}};
