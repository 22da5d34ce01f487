/* Sums and maxima over any axes of a dense tensor. Long sums are cut into short fp32 runs, whose
 * totals are then added, so that their error does not grow with their length. */
#include "ops/cpu/vector/rows.h"

#include "ops/walk.h"

#include <stdalign.h>

enum { IN, OUT };
enum { RUN = 128, BAND = 2048 };

typedef struct sum {
  lk_cpu_kernel cpu;
  lk_summation of;
  size_t band;
  bool is_max;
} sum;

static lk_floats line_at(const sum *kernel, lk_floats first, size_t line) {
  if (kernel->of.summed.rank == 1)
    return lk_skip(first, (int64_t)line * kernel->of.summed_view.strides[0]);
  return lk_skip(first, lk_view_locate(&kernel->of.summed, &kernel->of.summed_view, line));
}

static void sum_some_lines(const sum *kernel, lk_floats in, lk_range lines, lk_floats out,
                           size_t width) {
  alignas(LK_ALIGNMENT) float recent[BAND];
  alignas(LK_ALIGNMENT) float total[BAND];
  memset(total, 0, width * sizeof(float));
  for (size_t begin = lines.begin; begin < lines.end; begin += RUN) {
    memset(recent, 0, width * sizeof(float));
    for (size_t line = begin; line < LK_MIN(lines.end, begin + RUN); line++) {
      lk_floats from = line_at(kernel, in, line);
      LK_EACH_VECTOR(width, lk_accumulate(lk_fp32(recent), i, n, lk_load(from, i, n)));
    }
    LK_EACH_VECTOR(width, lk_accumulate(lk_fp32(total), i, n, lk_load(lk_fp32(recent), i, n)));
  }
  float scale = (float)kernel->cpu.attrs.scale;
  LK_EACH_VECTOR(width, lk_store(out, i, n, lk_load(lk_fp32(total), i, n) * scale));
}

static void sum_band(const sum *kernel, lk_floats in, lk_floats out, size_t width) {
  sum_some_lines(kernel, in, (lk_range){0, lk_elements(&kernel->of.summed)}, out, width);
}

/* Threads share out the lines, as they did to write them, and so find them in their own caches. */
static lk_status sum_own_lines(const lk_cpu_call *call) {
  const sum *kernel = (const sum *)call->kernel;
  lk_range lines = lk_part_of(call, lk_elements(&kernel->of.summed));
  for (size_t column = 0; column < kernel->of.length; column += BAND)
    sum_some_lines(kernel, lk_skip(lk_operand(call, IN), (int64_t)column), lines,
                   lk_skip(lk_fp32(lk_part_room(call, call->part)), (int64_t)column),
                   LK_MIN(BAND, kernel->of.length - column));
  return LK_OK;
}

static void add_own_lines(const lk_cpu_call *call) {
  LK_EACH_VECTOR(((const sum *)call->kernel)->of.length, {
    lk_real total = {0};
    for (int part = 0; part < call->kernel->parts; part++)
      total += lk_load(lk_fp32(lk_part_room(call, part)), i, n);
    lk_store(lk_operand(call, OUT), i, n, total);
  });
}

static void max_band(const sum *kernel, lk_floats in, lk_floats out, size_t width) {
  LK_EACH_VECTOR(width, lk_store(out, i, n, lk_load(in, i, n)));
  for (size_t line = 1; line < lk_elements(&kernel->of.summed); line++) {
    lk_floats from = line_at(kernel, in, line);
    LK_EACH_VECTOR(width,
                   lk_store(out, i, n, lk_real_maximum(lk_load(out, i, n), lk_load(from, i, n))));
  }
}

static lk_status sum_across_lines(const lk_cpu_call *call) {
  const sum *kernel = (const sum *)call->kernel;
  size_t bands = lk_ceil_div(kernel->of.length, kernel->band);
  lk_range jobs = lk_part_of(call, lk_elements(&kernel->of.kept) * bands);
  for (size_t job = jobs.begin; job < jobs.end; job++) {
    size_t column = job % bands * kernel->band;
    int64_t from =
        lk_view_locate(&kernel->of.kept, &kernel->of.kept_view, job / bands) + (int64_t)column;
    int64_t to = (int64_t)(job / bands * kernel->of.length + column);
    (kernel->is_max ? max_band : sum_band)(kernel, lk_skip(lk_operand(call, IN), from),
                                           lk_skip(lk_operand(call, OUT), to),
                                           LK_MIN(kernel->band, kernel->of.length - column));
  }
  return LK_OK;
}

LK_INLINE double sum_line(lk_floats line, size_t length, bool squares) {
  double total = 0;
  for (size_t begin = 0; begin < length; begin += BAND) {
    lk_turns recent = {0};
    LK_EACH_VECTOR(LK_MIN(BAND, length - begin), {
      lk_real values = lk_load(line, begin + i, n);
      lk_add_in_turn(&recent, squares ? values * values : values);
    });
    total += lk_sum_of_turns(recent);
  }
  return total;
}

static bool has_nan(lk_floats line, size_t length) {
  lk_mask found = {0};
  LK_EACH_VECTOR(length, found |= lk_is_nan(lk_load(line, i, n)));
  return lk_any_lane(found);
}

static float max_of_lines(const sum *kernel, lk_floats first) {
  const lk_real lowest = lk_splat(-INFINITY);
  lk_turns best = {lowest, lowest, lowest, lowest};
  for (size_t line = 0; line < lk_elements(&kernel->of.summed); line++) {
    lk_floats from = line_at(kernel, first, line);
    lk_turns sums = {0}; /* The cheapest sign that there may be a NaN. */
    LK_EACH_VECTOR(kernel->of.length, {
      lk_real values = lk_load(from, i, n);
      lk_compare_in_turn(&best, lk_first_lanes(values, n, -INFINITY));
      lk_add_in_turn(&sums, values);
    });
    if (isnan(lk_sum_of_turns(sums)) && has_nan(from, kernel->of.length)) return NAN;
  }
  return lk_max_of_turns(best);
}

static lk_status sum_along_lines(const lk_cpu_call *call) {
  const sum *kernel = (const sum *)call->kernel;
  size_t lines = lk_elements(&kernel->of.summed);
  lk_range outputs = lk_part_of(call, lk_elements(&kernel->of.kept));
  for (size_t index = outputs.begin; index < outputs.end; index++) {
    lk_floats first = lk_skip(lk_operand(call, IN),
                              lk_view_locate(&kernel->of.kept, &kernel->of.kept_view, index));
    if (kernel->is_max) {
      lk_store(lk_operand(call, OUT), index, 1, lk_splat(max_of_lines(kernel, first)));
      continue;
    }
    double total = 0;
    for (size_t line = 0; line < lines; line++)
      total += sum_line(line_at(kernel, first, line), kernel->of.length, false);
    lk_store(lk_operand(call, OUT), index, 1, LK_REAL(total * kernel->cpu.attrs.scale));
  }
  return LK_OK;
}

static lk_status prepare_sum(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  sum *kernel = (sum *)cpu;
  const lk_value_info *in = lk_operand_info(request, IN);
  const lk_value_info *out = lk_operand_info(request, OUT);
  if (!lk_is_float(in->type.dtype)) return lk_no_kernel();
  kernel->is_max = request->node->op == &lk_op_max;
  kernel->of = lk_summation_of(&in->type.shape, &in->view, &out->type.shape, &out->view);
  cpu->run = kernel->of.sums_lines ? sum_along_lines : sum_across_lines;
  lk_cpu_split(request, cpu, lk_elements(&in->type.shape), 0);
  if (cpu->parts > 1 && !kernel->is_max && !kernel->of.sums_lines &&
      lk_elements(&kernel->of.kept) == 1 &&
      lk_elements(&kernel->of.summed) >= RUN * (size_t)cpu->parts) {
    cpu->run = sum_own_lines;
    cpu->finish = add_own_lines;
    lk_cpu_split(request, cpu, lk_elements(&in->type.shape), kernel->of.length * sizeof(float));
  }
  size_t bands = lk_ceil_div((size_t)cpu->parts, lk_elements(&kernel->of.kept));
  kernel->band = LK_MIN(BAND, lk_round_up(lk_ceil_div(kernel->of.length, bands), LK_ALIGNMENT));
  return LK_OK;
}

/* ---- sum_squares ---- */

static lk_status square_part(const lk_cpu_call *call) {
  lk_range part = lk_part_of(call, ((const sum *)call->kernel)->of.length);
  lk_floats values = lk_skip(lk_operand(call, IN), (int64_t)part.begin);
  *(double *)lk_part_room(call, call->part) = sum_line(values, lk_range_size(part), true);
  return LK_OK;
}

static void add_parts(const lk_cpu_call *call) {
  double total = 0;
  for (int part = 0; part < call->kernel->parts; part++)
    total += *(double *)lk_part_room(call, part);
  *(double *)call->operands[OUT] = total;
}

static lk_status prepare_sum_squares(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  sum *kernel = (sum *)cpu;
  kernel->of.length = lk_elements(&lk_operand_info(request, IN)->type.shape);
  cpu->run = square_part;
  cpu->finish = add_parts;
  lk_cpu_split(request, cpu, kernel->of.length, sizeof(double));
  return LK_OK;
}

lk_cpu_entries LK_OF_BUILD(lk_sum_entries) = {
    {&lk_op_sum, prepare_sum, sizeof(sum), 0},
    {&lk_op_max, prepare_sum, sizeof(sum), 0},
    {&lk_op_sum_squares, prepare_sum_squares, sizeof(sum), LK_BIT(OUT)},
    {0},
};
