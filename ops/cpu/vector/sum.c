/* Sums, maxima and products over any axes of a dense tensor. Long sums are cut into short fp32
 * runs, whose totals are then added, so that their error does not grow with their length. */
#include "ops/cpu/vector/joins.h"

#include "ops/walk.h"

#include <stdalign.h>

enum { IN, OUT };
enum { RUN = 128, BAND = 2048, LINES_AT_ONCE = 4, AHEAD = 2048 };

typedef struct sum {
  lk_cpu_kernel cpu;
  lk_summation of;
  size_t band;
  lk_formula join;
  lk_term term;
  double scale;
} sum;

static lk_floats line_at(const sum *kernel, lk_floats first, size_t line) {
  if (kernel->of.summed.rank == 1)
    return lk_skip(first, (int64_t)line * kernel->of.summed_view.strides[0]);
  return lk_skip(first, lk_view_locate(&kernel->of.summed, &kernel->of.summed_view, line));
}

/* Calls a function with the kernel's join and term in front, as constants. */
#define WITH_ITS_KIND(kernel, function, ...)                                                       \
  ((kernel)->term == LK_SQUARED       ? function(LK_FORMULA_ADD, LK_SQUARED, __VA_ARGS__)          \
   : (kernel)->term == LK_NEGATED     ? function(LK_FORMULA_MAXIMUM, LK_NEGATED, __VA_ARGS__)      \
   : (kernel)->join == LK_FORMULA_ADD ? function(LK_FORMULA_ADD, LK_AS_IT_IS, __VA_ARGS__)         \
   : (kernel)->join == LK_FORMULA_MUL ? function(LK_FORMULA_MUL, LK_AS_IT_IS, __VA_ARGS__)         \
                                      : function(LK_FORMULA_MAXIMUM, LK_AS_IT_IS, __VA_ARGS__))

/* In their order, but going to the totals only once for them all. */
LK_INLINE void join_lines_into(lk_formula join, lk_term term, float *totals, lk_floats first,
                               size_t pitch, size_t width) {
  const size_t ahead = LK_MAX(LINES_AT_ONCE, AHEAD / width) * pitch;
  LK_EACH_VECTOR(width, {
    lk_real total = lk_load(lk_fp32(totals), i, n);
    LK_UNROLLED
    for (size_t line = 0; line < LINES_AT_ONCE; line++) {
      lk_fetch_early(first, line * pitch + i + ahead);
      total = lk_join(join, total, lk_load_term(term, first, line * pitch + i, n));
    }
    lk_store(lk_fp32(totals), i, n, total);
  });
}

LK_INLINE void join_across(lk_formula join, lk_term term, const sum *kernel, lk_floats in,
                           lk_range lines, lk_floats out, size_t width) {
  alignas(LK_ALIGNMENT) float recent[BAND];
  alignas(LK_ALIGNMENT) float total[BAND];
  for (size_t begin = lines.begin; begin < lines.end; begin += RUN) {
    float *run = begin == lines.begin ? total : recent;
    lk_start_totals(join, run, width);
    size_t end = LK_MIN(lines.end, begin + RUN);
    size_t line = begin;
    for (; kernel->of.summed.rank == 1 && line + LINES_AT_ONCE <= end; line += LINES_AT_ONCE)
      join_lines_into(join, term, run, line_at(kernel, in, line),
                      (size_t)kernel->of.summed_view.strides[0], width);
    for (; line < end; line++)
      lk_join_into(join, term, run, line_at(kernel, in, line), width);
    if (run != total) lk_join_into(join, LK_AS_IT_IS, total, lk_fp32(run), width);
  }
  float scale = (float)kernel->scale;
  LK_EACH_VECTOR(width, lk_store(out, i, n, lk_load(lk_fp32(total), i, n) * scale));
}

/* There is at least one line. */
static void sum_some_lines(const sum *kernel, lk_floats in, lk_range lines, lk_floats out,
                           size_t width) {
  WITH_ITS_KIND(kernel, join_across, kernel, in, lines, out, width);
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

static lk_status sum_across_lines(const lk_cpu_call *call) {
  const sum *kernel = (const sum *)call->kernel;
  size_t bands = lk_ceil_div(kernel->of.length, kernel->band);
  lk_range jobs = lk_part_of(call, lk_elements(&kernel->of.kept) * bands);
  for (size_t job = jobs.begin; job < jobs.end; job++) {
    size_t column = job % bands * kernel->band;
    int64_t from =
        lk_view_locate(&kernel->of.kept, &kernel->of.kept_view, job / bands) + (int64_t)column;
    int64_t to = (int64_t)(job / bands * kernel->of.length + column);
    sum_some_lines(
        kernel, lk_skip(lk_operand(call, IN), from), (lk_range){0, lk_elements(&kernel->of.summed)},
        lk_skip(lk_operand(call, OUT), to), LK_MIN(kernel->band, kernel->of.length - column));
  }
  return LK_OK;
}

LK_INLINE double sum_line(lk_term term, lk_floats line, size_t length) {
  double total = 0;
  for (size_t begin = 0; begin < length; begin += BAND)
    total += lk_join_line(LK_FORMULA_ADD, term, lk_skip(line, (int64_t)begin),
                          LK_MIN(BAND, length - begin));
  return total;
}

LK_INLINE double join_along(lk_formula join, lk_term term, const sum *kernel, lk_floats first,
                            size_t lines) {
  double total = lk_neutral_of(join);
  for (size_t line = 0; line < lines; line++) {
    lk_floats from = line_at(kernel, first, line);
    if (join == LK_FORMULA_ADD) {
      total += sum_line(term, from, kernel->of.length);
    } else {
      total = lk_join_two(join, (float)total, lk_join_line(join, term, from, kernel->of.length));
    }
  }
  return total;
}

static lk_status sum_along_lines(const lk_cpu_call *call) {
  const sum *kernel = (const sum *)call->kernel;
  size_t lines = lk_elements(&kernel->of.summed);
  lk_range outputs = lk_part_of(call, lk_elements(&kernel->of.kept));
  for (size_t index = outputs.begin; index < outputs.end; index++) {
    lk_floats first = lk_skip(lk_operand(call, IN),
                              lk_view_locate(&kernel->of.kept, &kernel->of.kept_view, index));
    double total = WITH_ITS_KIND(kernel, join_along, kernel, first, lines);
    lk_store(lk_operand(call, OUT), index, 1, LK_REAL(total * kernel->scale));
  }
  return LK_OK;
}

/* A minimum and a sum of squares are chains of one step, which need no tiles. */
static lk_term term_of_chain(const lk_node *node, lk_formula join) {
  const lk_chain *chain = node->attrs.data;
  if (node->input_count != 1 || chain->step_count != 1) return LK_AS_IT_IS;
  lk_formula formula = chain->steps[0].formula;
  if (formula == LK_FORMULA_NEG && join == LK_FORMULA_MAXIMUM) return LK_NEGATED;
  return formula == LK_FORMULA_MUL && join == LK_FORMULA_ADD ? LK_SQUARED : LK_AS_IT_IS;
}

static lk_status prepare_sum(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  sum *kernel = (sum *)cpu;
  const lk_value_info *in = lk_operand_info(request, IN);
  const lk_value_info *out = lk_operand_info(request, OUT);
  if (!lk_is_float(in->type.dtype)) return lk_no_kernel();
  kernel->join = lk_join_of(request->node);
  kernel->scale = kernel->join == LK_FORMULA_ADD ? cpu->attrs.scale : 1;
  if (request->node->op == &lk_op_reduce_chain) {
    kernel->term = term_of_chain(request->node, kernel->join);
    if (kernel->term == LK_AS_IT_IS || !lk_view_is_dense(&in->type.shape, &in->view))
      return lk_no_kernel();
  }
  kernel->of = lk_summation_of(&in->type.shape, &in->view, &out->type.shape, &out->view);
  cpu->run = kernel->of.sums_lines ? sum_along_lines : sum_across_lines;
  lk_cpu_split(request, cpu, lk_elements(&in->type.shape), 0);
  if (cpu->parts > 1 && kernel->join == LK_FORMULA_ADD && !kernel->of.sums_lines &&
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
  *(double *)lk_part_room(call, call->part) = sum_line(LK_SQUARED, values, lk_range_size(part));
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
    {&lk_op_product, prepare_sum, sizeof(sum), 0},
    {&lk_op_reduce_chain, prepare_sum, sizeof(sum), 0},
    {&lk_op_sum_squares, prepare_sum_squares, sizeof(sum), LK_BIT(OUT)},
    {0},
};
