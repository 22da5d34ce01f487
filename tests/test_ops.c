/* Puts every row of op_cases.c through the same checks. */
#include "tests/op_cases.h"
#include "tests/support/notation.h"

#include <math.h>

static lk_graph *model_of(const op_case *row, const value_list *inputs) {
  lk_graph *g = new_graph();
  lk_value ids[MOST_VALUES];
  lk_value outputs[MOST_VALUES];
  add_inputs(g, inputs, ids);
  lk_graph_scope(g, "subject");
  lk_emit_all(g, row->op, &row->attrs, inputs->count, ids, outputs);
  for (int i = 0; i < row->op->output_count; i++)
    lk_output(g, test_text("y%d", i), outputs[i]);
  for (int i = 0; i < inputs->count; i++)
    if (ids[i] && lk_mask_has(row->op->written_inputs, i))
      lk_output(g, test_text("y%d", i), ids[i]);
  return g;
}

static bool is_differentiable(const op_case *row, const value_list *inputs) {
  lk_graph *g = model_of(row, inputs);
  bool has_rule = row->op->grad || row->op->traits & LK_SUGAR;
  return has_rule && lk_is_float(lk_dtype_of(g, g->results[0].value));
}

static lk_graph *step_of(const op_case *row, value_list *inputs, bool with_gradients) {
  lk_graph *step = specialized(model_of(row, inputs), inputs);
  if (with_gradients) add_gradients(step, inputs);
  return step;
}

/* An op with no output cannot be folded, so its kernel runs on copies of the inputs. */
static value_list effect_of(const op_case *row, const value_list *inputs) {
  const lk_graph *g = model_of(row, inputs);
  lk_tensor tensors[MOST_VALUES] = {0};
  value_list written = {0};
  for (int i = 0; i < inputs->count; i++) {
    const lk_tensor *input = &inputs->items[i].tensor;
    if (!input->data) continue;
    tensors[i] = as_dtype(input, input->type.dtype);
    if (lk_mask_has(row->op->written_inputs, i)) add_value(&written, NULL, tensors[i]);
  }
  expect_ok(lk_run_reference(g->nodes[g->node_count - 1], tensors, NULL));
  return written;
}

static value_list reference_of(const op_case *row, const value_list *inputs, bool with_gradients) {
  if (row->op->traits & LK_EFFECT) return effect_of(row, inputs);
  value_list wide = converted(inputs, LK_F64);
  lk_graph *step = step_of(row, &wide, with_gradients);
  return run_reference(step, &wide);
}

static value_list compiled_of(const op_case *row, value_list inputs, bool with_gradients,
                              backend_choice choice) {
  lk_graph *step = step_of(row, &inputs, with_gradients);
  value_list results = run_compiled(step, &inputs, &choice);
  expect(row->is_rare || choice.slow_kernels == 0, "a slow kernel ran among: %s", choice.ops.text);
  return results;
}

static void check_values(const op_case *row) {
  value_list inputs = parse_tensors(row->inputs, LK_F32);
  value_list want = parse_tensors(row->expected, LK_F32);
  value_list got = compiled_of(row, inputs, false, (backend_choice){LK_F32, 1});
  expect_same_values(&got, &want, tolerance_of(LK_F32));
  if (row->op->traits & LK_LEAF) return;
  got = reference_of(row, &inputs, false);
  expect_same_values(&got, &want, 1e-6); /* The table has seven digits. */
}

static void check_kernels(const op_case *row) {
  static const backend_choice choices[] = {
      {LK_F32, 1}, {LK_F32, 3, true}, {LK_BF16, 1}, {LK_BF16, 3, true}, {LK_F16, 1, true}};
  value_list inputs = parse_tensors(row->inputs, LK_BF16);
  bool with_gradients = is_differentiable(row, &inputs);
  value_list want = reference_of(row, &inputs, with_gradients);
  for (size_t i = 0; i < LK_COUNT(choices); i++) {
    if (!runs_in(choices[i].precision) || (choices[i].precision == LK_F16 && row->exceeds_fp16))
      continue;
    /* Stored state is never low. */
    if (choices[i].precision != LK_F32 && row->op->traits & LK_EFFECT) continue;
    value_list got = compiled_of(row, inputs, with_gradients, choices[i]);
    expect_same_values(&got, &want, tolerance_of(choices[i].precision));
  }
}

static void check_gradients(const op_case *row) {
  value_list narrow = parse_tensors(row->inputs, LK_F32);
  if (!is_differentiable(row, &narrow)) return;
  value_list inputs = converted(&narrow, LK_F64);
  lk_graph *step = step_of(row, &inputs, true);
  expect_slopes(step, &inputs, row->constants);
}

static bool has_public_builder(const lk_op_def *op) {
  static const char names[] =
      " add sub mul div mod pow equal less where cast neg sqrt exp log erf tanh sigmoid relu gelu"
      " gelu_tanh dropout reshape transpose slice expand concat gather reduce matmul conv max_pool"
      " average_pool batch_norm layer_norm softmax attention cross_entropy binary_cross_entropy"
      " abs floor round sin cos asin acos atan log1p maximum minimum floor_divide fmod bit_and "
      "bit_or"
      " bit_xor squeeze top_k cosine_similarity replica_reduce quantize_weight quantize_activation"
      " sequence_pad sequence_unpad sequence_pool sequence_lengths sequence_offsets lod_reset ";
  return strstr(names, test_text(" %s ", op->name)) != NULL;
}

static void check_round_trip(const op_case *row) {
  value_list inputs = parse_tensors(row->inputs, LK_F32);
  lk_graph *built = model_of(row, &inputs);
  bool has_addend = row->op->addend_input && inputs.count > row->op->addend_input;
  if (!has_public_builder(row->op) || has_addend || row->is_from_pass) return;
  built->result_count = 1;
  lk_graph *loaded = NULL;
  expect_ok(lk_graph_save(built, LK_FOR_TRAINING, test_path("op.onnx")));
  expect_ok(lk_graph_load(test_path("op.onnx"), &loaded));
  lk_graph *step = specialized(built, &inputs);
  value_list want = run_reference(step, &inputs);
  value_list got = run_reference(specialized(loaded, &inputs), &inputs);
  expect_same_values(&got, &want, 0);
  lk_graph_destroy(loaded);
}

static void check_refusal(const op_case *row) {
  value_list inputs = parse_tensors(row->refused, LK_F32);
  expect_refused(lk_graph_status(model_of(row, &inputs)), LK_INVALID,
                 strchr(row->refused, '!') + 2);
  expect_contains(lk_error_message(), test_text("node 'subject' (%s)", row->op->name));
}

static void check_row(void **state) {
  const op_case *row = *state;
  if (row->refused) check_refusal(row);
  if (row->is_cpu_only && tests_on_gpu()) return;

  if (row->expected) check_values(row);
  if (!row->inputs || row->op->traits & LK_LEAF) return;
  check_kernels(row);
  check_gradients(row);
  check_round_trip(row);
}

static void every_op_has_values_and_a_refusal(void **state) {
#define ADDRESS(name) &lk_op_##name,
  static const lk_op_def *const ops[] = {LK_OPS(ADDRESS)};
  for (size_t i = 0; i < LK_COUNT(ops); i++) {
    bool has_values = false;
    bool has_refusal = ops[i]->input_count == 0;
    for (size_t k = 0; k < op_case_count; k++) {
      has_values |= op_cases[k].op == ops[i] && op_cases[k].expected;
      has_refusal |= op_cases[k].op == ops[i] && op_cases[k].refused;
    }
    expect(has_values && has_refusal, "%s lacks a row", ops[i]->name);
  }
}

int main(void) {
  enum { MOST_ROWS = 512, NAME_BYTES = 72 };
  static struct CMUnitTest tests[MOST_ROWS + 1] = {TEST(every_op_has_values_and_a_refusal)};
  static char names[MOST_ROWS][NAME_BYTES];
  if (op_case_count > MOST_ROWS) return EXIT_FAILURE;
  for (size_t i = 0; i < op_case_count; i++) {
    const op_case *row = &op_cases[i];
    snprintf(names[i], NAME_BYTES, "%s %s", row->op->name,
             row->inputs ? row->inputs : row->refused);
    tests[i + 1] = (struct CMUnitTest){names[i], check_row, NULL, clean_up, (void *)row};
  }
  return _cmocka_run_group_tests("ops", tests, op_case_count + 1, NULL, NULL);
}
