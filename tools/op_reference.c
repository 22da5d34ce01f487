/* Writes docs/ops.md from the op table, or checks that it is up to date:
 *
 *   op_reference --write FILE    op_reference --check FILE
 *
 * An op's types are found by trying each on its rows in tests/op_cases.c. */
#include "onnx/lower.h"
#include "ops/cuda/kernel_table.h"
#include "ops/pointwise_gradients.h"
#include "tests/op_cases.h"
#include "tests/support/notation.h"
#include "tools/op_summaries.h"

#define ADDRESS(name) &lk_op_##name,
static const lk_op_def *const ops[] = {LK_OPS(ADDRESS)};

static const char introduction[] =
    "# Ops\n\n"
    "`make op-reference` writes this page from the op table; a test fails when it is stale.\n\n"
    "Shapes are checked when a graph is built, as far as they are known, and again with the data's "
    "sizes\nbefore step 1. Negative axes count from the end. Operands share one type. Integers "
    "wrap, and dividing\none by zero is an error.\n\n"
    "| Column | Entry | Meaning |\n| --- | --- | --- |\n"
    "| Types | floats | float32, float64, float16 and bfloat16 |\n"
    "| | integers | int8, uint8, int16, uint16, int32, uint32, int64 and uint64 |\n"
    "| CPU, CUDA | kernel | It has one of its own. |\n"
    "| | expansion | It is replaced by other ops; after \"kernel\", where that refuses a node. |\n"
    "| | view | It changes strides, and copies only if they cannot express it. |\n"
    "| | reference | It runs by plain loops, on one thread. |\n\n"
    "The kernels are for float32 and bfloat16, and on CUDA for float16 too. Pointwise ops, sums\n"
    "and maxima also have them for integers, and casts, concat and gather for all types. On the\n"
    "CPU the rest run by the reference kernel, which `lockstep inspect` reports as a slow "
    "fallback;\n"
    "on CUDA they are expanded, or refused before step 1.\n";

static const lk_op_def *find_op(const char *name) {
  for (size_t i = 0; i < LK_COUNT(ops); i++)
    if (strcmp(ops[i]->name, name) == 0) return ops[i];
  return NULL;
}

static lk_status check_summaries(void) {
  lk_text faults = {0};
  for (size_t i = 0; i < LK_COUNT(ops); i++) {
    int count = 0;
    for (size_t k = 0; k < op_summary_count; k++)
      count += strcmp(op_summaries[k].op, ops[i]->name) == 0;
    if (count != 1) lk_text_add(&faults, ", ", "%s has %d", ops[i]->name, count);
  }
  for (size_t k = 0; k < op_summary_count; k++)
    if (!find_op(op_summaries[k].op)) lk_text_add(&faults, ", ", "%s is no op", op_summaries[k].op);
  LK_REQUIRE(!faults.length, "each op needs one line in tools/op_summaries.c: %s", faults.text);
  return LK_OK;
}

/* ---- Types and gradients ---- */

/* The type of the row's first output with `dtype` in place of its own data's, if that builds. */
static lk_dtype output_for(const op_case *row, lk_dtype dtype) {
  value_list inputs = parse_tensors(row->inputs, LK_F32);
  lk_dtype own = inputs.items[0].tensor.type.dtype;
  for (int i = 0; i < inputs.count; i++)
    if (inputs.items[i].tensor.type.dtype == LK_F32) own = LK_F32;
  for (int i = 0; i < inputs.count; i++) {
    lk_tensor *tensor = &inputs.items[i].tensor;
    if (tensor->type.dtype == own) tensor->type.dtype = dtype;
    tensor->data = NULL;
  }
  lk_graph *g = new_graph();
  lk_value ids[MOST_VALUES];
  add_inputs(g, &inputs, ids);
  lk_output(g, "y", lk_emit(g, row->op, &row->attrs, inputs.count, ids));
  if (lk_specialize(g, inputs.count, inputs.items, true, test_arena(), &g) != LK_OK)
    return LK_NO_DTYPE;
  return lk_dtype_of(g, g->results[0].value);
}

typedef struct typing {
  unsigned taken; /* A bit per dtype. */
  bool gives_floats;
} typing;

static typing typing_of(const lk_op_def *op) {
  typing out = {0};
  for (size_t i = 0; i < op_case_count; i++) {
    if (op_cases[i].op != op || !op_cases[i].inputs) continue;
    for (lk_dtype dtype = LK_F32; dtype < (lk_dtype)LK_DTYPE_COUNT; dtype++) {
      lk_dtype result = output_for(&op_cases[i], dtype);
      if (result != LK_NO_DTYPE) out.taken |= LK_BIT(dtype);
      out.gives_floats |= lk_is_float(result);
    }
  }
  return out;
}

static lk_text type_names(unsigned taken) {
  unsigned floats = 0;
  unsigned integers = 0;
  for (lk_dtype dtype = LK_F32; dtype < (lk_dtype)LK_DTYPE_COUNT; dtype++)
    if (dtype != LK_BOOL) *(lk_is_float(dtype) ? &floats : &integers) |= LK_BIT(dtype);
  lk_text names = {0};
  if (taken == (floats | integers | LK_BIT(LK_BOOL))) {
    lk_text_add(&names, "", "all");
    return names;
  }
  const unsigned families[] = {floats, integers};
  for (size_t i = 0; i < LK_COUNT(families); i++) {
    if ((taken & families[i]) != families[i]) continue;
    lk_text_add(&names, ", ", "%s", i == 0 ? "floats" : "integers");
    taken &= ~families[i];
  }
  for (lk_dtype dtype = LK_F32; dtype < (lk_dtype)LK_DTYPE_COUNT; dtype++)
    if (taken & LK_BIT(dtype)) lk_text_add(&names, ", ", "%s", lk_dtype_name(dtype));
  return names;
}

static const char *gradient_of(const lk_op_def *op, typing types) {
  if (!types.gives_floats || !(op->grad || op->traits & LK_SUGAR)) return "none";
  return op->grad == lk_flat_grad ? "zero" : "yes";
}

/* ---- Backends ---- */

static bool has_cuda_kernel(const lk_op_def *op) {
#define OP_OF_ENTRY(name, prepare, f64_operands) &lk_op_##name,
  static const lk_op_def *const listed[] = {LK_CUDA_KERNELS(OP_OF_ENTRY)};
  for (size_t i = 0; i < LK_COUNT(listed); i++)
    if (listed[i] == op) return true;
  return op->traits & LK_POINTWISE;
}

static const char *way_to_run(const lk_op_def *op, bool has_kernel, const char *otherwise) {
  if (op->traits & LK_LEAF) return "stored";
  if (op->traits & LK_COLLECTIVE) return "collective";
  if (op->view) return "view";
  if (has_kernel) return op->expand ? "kernel, expansion" : "kernel";
  return op->expand ? "expansion" : otherwise;
}

static void write_backends(FILE *out, const lk_op_def *op) {
  fprintf(out, " %s | %s |\n", way_to_run(op, lk_cpu_has_kernel(op), "reference"),
          way_to_run(op, has_cuda_kernel(op), "none"));
}

/* ---- The page ---- */

static void write_public_ops(FILE *out, bool pointwise) {
  fputs("| Builders | Meaning | Types | Gradient | CPU | CUDA |\n"
        "| --- | --- | --- | --- | --- | --- |\n",
        out);
  for (const op_summary *each = op_summaries; each < op_summaries + op_summary_count; each++) {
    const lk_op_def *op = find_op(each->op);
    if (!each->builders || pointwise != ((op->traits & LK_POINTWISE) != 0)) continue;
    fputc('|', out);
    for (char **builder = split_words(each->builders); *builder; builder++)
      fprintf(out, " `%s`", *builder);
    typing types = typing_of(op);
    fprintf(out, " | %s | %s | %s |", each->meaning, type_names(types.taken).text,
            gradient_of(op, types));
    write_backends(out, op);
  }
}

static void write_inner_ops(FILE *out) {
  fputs("| Op | Meaning | CPU | CUDA |\n| --- | --- | --- | --- |\n", out);
  for (const op_summary *each = op_summaries; each < op_summaries + op_summary_count; each++) {
    if (each->builders) continue;
    fprintf(out, "| `%s` | %s |", each->op, each->meaning);
    write_backends(out, find_op(each->op));
  }
}

/* The first in the alphabet after `previous`, or NULL. */
static const char *next_onnx_op(const char *previous) {
  const char *next = NULL;
  for (const lk_onnx_op *const *table = lk_onnx_tables; *table; table++)
    for (const lk_onnx_op *op = *table; op->type; op++)
      if (strcmp(op->type, previous) > 0 && (!next || strcmp(op->type, next) < 0)) next = op->type;
  return next;
}

static void write_onnx_ops(FILE *out) {
  fputs("| | Ops |\n| --- | --- |", out);
  const char *previous = "";
  for (const char *type; (type = next_onnx_op(previous)); previous = type) {
    if (type[0] != previous[0]) fprintf(out, "%s\n| %c |", previous[0] ? " |" : "", type[0]);
    fprintf(out, " %s", type);
  }
  fputs(" |\n", out);
}

static void write_page(FILE *out) {
  fputs(introduction, out);
  fputs("\n## Pointwise ops\n\nOperands broadcast as in NumPy, and a gradient is summed over the "
        "broadcast dims.\n\n",
        out);
  write_public_ops(out, true);
  fputs("\n## Shapes, reductions and layers\n\n", out);
  write_public_ops(out, false);
  fputs(
      "\n## Inner ops\n\nExpansions, gradients and passes emit these, and `lockstep inspect` shows "
      "them.\n\n",
      out);
  write_inner_ops(out);
  fputs(
      "\n## ONNX ops\n\nBesides Constant, a file may use these. Each is lowered to the ops above, "
      "and so has their gradients and\nbackends. [ONNX](onnx.md) has the limits.\n\n",
      out);
  write_onnx_ops(out);
}

static lk_status check_page(const char *path, const char *page, size_t bytes) {
  lk_mapping file;
  LK_TRY(lk_map_file(path, &file));
  bool is_same = file.bytes == bytes && memcmp(file.data, page, bytes) == 0;
  lk_unmap(&file);
  LK_REQUIRE(is_same, "%s is stale: run `make op-reference`", path);
  return LK_OK;
}

static lk_status run(int count, char **words) {
  bool writes = count == 3 && strcmp(words[1], "--write") == 0;
  LK_REQUIRE(writes || (count == 3 && strcmp(words[1], "--check") == 0),
             "usage: op_reference --write|--check FILE");
  LK_TRY(check_summaries());
  char *page = NULL;
  size_t bytes = 0;
  FILE *out = open_memstream(&page, &bytes);
  LK_ALLOCATED(out);
  write_page(out);
  lk_status status = fclose(out) == 0 ? LK_OK : lk_fail(LK_NO_MEMORY, "out of memory");
  if (status == LK_OK)
    status = writes ? lk_write_file(words[2], page, bytes) : check_page(words[2], page, bytes);
  free(page);
  return status;
}

int main(int count, char **words) {
  lk_status status = run(count, words);
  if (status != LK_OK) fprintf(stderr, "op_reference: %s\n", lk_error_message());
  clean_up(NULL);
  return status == LK_OK ? EXIT_SUCCESS : EXIT_FAILURE;
}
