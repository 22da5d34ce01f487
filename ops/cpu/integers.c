/* The kernels for what the float vectors do not take: arithmetic on integers and bools, in int64,
 * and casts and joins of any type. */
#include "ops/cpu/cpu.h"

#include "ops/walk.h"

#include <stdlib.h>

enum { CHUNK = 256 };

/* Converts `count` elements that lie the given strides apart. */
static void convert_run(char *to, lk_dtype to_dtype, int64_t to_stride, const char *from,
                        lk_dtype from_dtype, int64_t from_stride, size_t count) {
  if (to_stride == 1 && from_stride == 1) {
    lk_convert(to, to_dtype, from, from_dtype, count);
    return;
  }
  to_stride *= (int64_t)lk_dtype_size(to_dtype);
  from_stride *= (int64_t)lk_dtype_size(from_dtype);
  for (int64_t i = 0; i < (int64_t)count; i++)
    lk_convert(to + i * to_stride, to_dtype, from + i * from_stride, from_dtype, 1);
}

static void load_run(int64_t *to, const char *from, lk_dtype dtype, int64_t stride, size_t count) {
  convert_run((char *)to, LK_I64, 1, from, dtype, stride, stride ? count : 1);
  for (size_t i = 1; stride == 0 && i < count; i++)
    to[i] = to[0];
}

/* With a constant formula this compiles to a vector loop. */
static inline __attribute__((always_inline)) bool apply_each(lk_formula formula,
                                                             int64_t (*x)[CHUNK], size_t count) {
  bool is_defined = true;
  for (size_t i = 0; i < count; i++)
    is_defined &= lk_integer_formula(formula, x[0][i], x[1][i], x[2][i], &x[0][i]);
  return is_defined;
}

/* Leaves the results in x[0]. Returns false for a zero divisor. */
static bool apply(lk_formula formula, int64_t (*x)[CHUNK], size_t count) {
#define CASE(name)                                                                                 \
  case LK_FORMULA_##name:                                                                          \
    return apply_each(LK_FORMULA_##name, x, count)
  switch (formula) {
    CASE(ADD);
    CASE(SUB);
    CASE(MUL);
    CASE(EQUAL);
    CASE(LESS);
    CASE(WHERE);
    CASE(MAXIMUM);
    CASE(MINIMUM);
  default:
    return apply_each(formula, x, count);
  }
#undef CASE
}

/* ---- Pointwise ops. Tensor 0 is the output, and the inputs follow. ---- */

typedef struct pointwise {
  lk_cpu_kernel cpu;
  lk_formula formula;
  bool only_converts;
  int input_count;
  lk_dtype dtypes[1 + LK_FORMULA_OPERANDS];
  lk_walk walk;
} pointwise;

static char *run_start(const lk_cpu_call *call, int tensor, size_t line, size_t column) {
  const pointwise *kernel = (const pointwise *)call->kernel;
  const lk_walk *walk = &kernel->walk;
  const struct lk_walk_tensor *own = &walk->tensors[tensor];
  int64_t place = lk_view_locate(&walk->outer, &own->outer, line / walk->rows) +
                  (int64_t)(line % walk->rows) * own->row_stride +
                  (int64_t)column * own->column_stride;
  char *data = call->operands[tensor ? tensor - 1 : kernel->input_count];
  return data + place * (int64_t)lk_dtype_size(kernel->dtypes[tensor]);
}

static lk_status run_pointwise(const lk_cpu_call *call) {
  const pointwise *kernel = (const pointwise *)call->kernel;
  const lk_walk *walk = &kernel->walk;
  const lk_dtype *dtypes = kernel->dtypes;
  int64_t out_stride = walk->tensors[0].column_stride;
  int64_t x[LK_FORMULA_OPERANDS][CHUNK] = {0};
  size_t across = lk_ceil_div(walk->columns, CHUNK);
  lk_range chunks = lk_part_of(call, lk_elements(&walk->outer) * walk->rows * across);
  for (size_t chunk = chunks.begin; chunk < chunks.end; chunk++) {
    size_t line = chunk / across;
    size_t column = chunk % across * CHUNK;
    size_t count = LK_MIN(CHUNK, walk->columns - column);
    char *out = run_start(call, 0, line, column);
    if (kernel->only_converts) {
      convert_run(out, dtypes[0], out_stride, run_start(call, 1, line, column), dtypes[1],
                  walk->tensors[1].column_stride, count);
      continue;
    }
    for (int k = 1; k <= kernel->input_count; k++)
      load_run(x[k - 1], run_start(call, k, line, column), dtypes[k],
               walk->tensors[k].column_stride, count);
    LK_REQUIRE(apply(kernel->formula, x, count), "an integer is divided by zero");
    convert_run(out, dtypes[0], out_stride, (char *)x[0], LK_I64, 1, count);
  }
  return LK_OK;
}

static lk_status prepare_pointwise(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  pointwise *kernel = (pointwise *)cpu;
  const lk_node *node = request->node;
  if (node->op == &lk_op_chain) return lk_no_kernel();
  kernel->formula = lk_chain_of(node).steps[0].formula;
  kernel->only_converts = node->op->formula == LK_FORMULA_COPY;
  kernel->input_count = node->input_count;
  const lk_shape *shape = &lk_operand_info(request, node->input_count)->type.shape;
  lk_view views[1 + LK_FORMULA_OPERANDS];
  for (int k = 0; k <= node->input_count; k++) {
    const lk_value_info *info = lk_operand_info(request, k ? k - 1 : node->input_count);
    if (lk_is_float(info->type.dtype) && !kernel->only_converts) return lk_no_kernel();
    kernel->dtypes[k] = info->type.dtype;
    views[k] = lk_broadcast_view(&info->type.shape, &info->view, shape);
    views[k].offset = 0;
  }
  kernel->walk = lk_walk_of(shape, node->input_count + 1, views);
  cpu->run = run_pointwise;
  lk_cpu_split(request, cpu, lk_elements(shape), 0);
  return LK_OK;
}

/* ---- sum and max ---- */

typedef struct reduction {
  lk_cpu_kernel cpu;
  lk_formula formula;
  lk_dtype dtype;
  lk_summation of;
} reduction;

/* Joins elements `column` to `column + count` of all the lines of one kept index, into x[0]. */
static void join_lines(const lk_cpu_call *call, size_t kept, size_t column, size_t count,
                       int64_t (*x)[CHUNK]) {
  const reduction *kernel = (const reduction *)call->kernel;
  const lk_summation *of = &kernel->of;
  int64_t first = lk_view_locate(&of->kept, &of->kept_view, kept) + (int64_t)column;
  for (size_t line = 0; line < lk_elements(&of->summed); line++) {
    size_t place = (size_t)(first + lk_view_locate(&of->summed, &of->summed_view, line));
    const char *from = (char *)call->operands[0] + place * lk_dtype_size(kernel->dtype);
    lk_convert(x[line > 0], LK_I64, from, kernel->dtype, count);
    if (line > 0) apply(kernel->formula, x, count);
  }
}

static lk_status run_reduction(const lk_cpu_call *call) {
  const reduction *kernel = (const reduction *)call->kernel;
  const lk_summation *of = &kernel->of;
  int64_t x[LK_FORMULA_OPERANDS][CHUNK] = {0};
  lk_range part = lk_part_of(call, lk_elements(&of->kept));
  for (size_t kept = part.begin; kept < part.end; kept++) {
    int64_t total = kernel->formula == LK_FORMULA_ADD ? 0 : INT64_MIN;
    for (size_t column = 0; column < of->length; column += CHUNK) {
      size_t count = LK_MIN(CHUNK, of->length - column);
      join_lines(call, kept, column, count, x);
      for (size_t i = 0; i < count; i++) {
        if (of->sums_lines) {
          lk_integer_formula(kernel->formula, total, x[0][i], 0, &total);
        } else {
          lk_store_integer(call->operands[1], kernel->dtype, kept * of->length + column + i,
                           x[0][i]);
        }
      }
    }
    if (of->sums_lines) lk_store_integer(call->operands[1], kernel->dtype, kept, total);
  }
  return LK_OK;
}

static lk_status prepare_reduction(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  reduction *kernel = (reduction *)cpu;
  const lk_value_info *in = lk_operand_info(request, 0);
  const lk_value_info *out = lk_operand_info(request, 1);
  if (lk_is_float(in->type.dtype) || lk_elements(&in->type.shape) == 0) return lk_no_kernel();
  kernel->formula = request->node->op == &lk_op_sum ? LK_FORMULA_ADD : LK_FORMULA_MAXIMUM;
  kernel->dtype = in->type.dtype;
  kernel->of = lk_summation_of(&in->type.shape, &in->view, &out->type.shape, &out->view);
  cpu->run = run_reduction;
  lk_cpu_split(request, cpu, lk_elements(&in->type.shape), 0);
  return LK_OK;
}

/* ---- concat ---- */

typedef struct concat {
  lk_cpu_kernel cpu;
  int count;
  struct part {
    lk_type type;
    lk_view from, to;
  } *parts;
} concat;

static lk_status run_concat(const lk_cpu_call *call) {
  const concat *kernel = (const concat *)call->kernel;
  for (int k = 0; k < kernel->count; k++) {
    const struct part *part = &kernel->parts[k];
    lk_copy_strided(&part->type, call->operands[kernel->count], &part->to, call->operands[k],
                    &part->from);
  }
  return LK_OK;
}

static void release_concat(lk_cpu_kernel *cpu) {
  free(((concat *)cpu)->parts);
}

static lk_status prepare_concat(const lk_cpu_request *request, lk_cpu_kernel *cpu) {
  concat *kernel = (concat *)cpu;
  kernel->count = request->node->input_count;
  kernel->parts = lk_calloc((size_t)kernel->count, sizeof *kernel->parts);
  LK_ALLOCATED(kernel->parts);
  cpu->run = run_concat;
  cpu->release = release_concat;
  const lk_value_info *out = lk_operand_info(request, kernel->count);
  lk_view to = out->view;
  for (int k = 0; k < kernel->count; k++) {
    const lk_value_info *info = lk_operand_info(request, k);
    if (info->type.dtype != out->type.dtype) return lk_no_kernel();
    kernel->parts[k] = (struct part){info->type, info->view, to};
    kernel->parts[k].from.offset = 0;
    to.offset += info->type.shape.dims[cpu->attrs.axis] * to.strides[cpu->attrs.axis];
  }
  return LK_OK;
}

lk_cpu_entries lk_integer_entries = {
    {NULL, prepare_pointwise, sizeof(pointwise)},
    {&lk_op_sum, prepare_reduction, sizeof(reduction)},
    {&lk_op_max, prepare_reduction, sizeof(reduction)},
    {&lk_op_concat, prepare_concat, sizeof(concat)},
    {0},
};
