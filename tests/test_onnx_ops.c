/* Each ONNX op's lowering, against values worked out from ONNX's definitions. */
#include "tests/test_onnx.h"

#include "onnx/lower.h"
#include "tests/onnx_cases/cases.h"

enum { MOST_ROWS = 2048 };
static struct CMUnitTest tests[MOST_ROWS];
static size_t test_count;

/* Loads the case as a model with the outputs in `want`, and returns its inputs: the float
 * tensors among the first `fed` operands. */
static value_list load_case(const onnx_case *row, const value_list *want, int fed) {
  const char *last = strrchr(row->text, ';');
  const char *node = last ? last + 2 : row->text;
  lk_text text = {0};
  lk_text_add(&text, "", "%.*s", (int)(node - row->text), row->text);
  for (int i = 0; i < want->count; i++)
    lk_text_add(&text, " ", "%s", want->items[i].name);

  value_list inputs = {0};
  char *rest = copy_of(node);
  lk_text_add(&text, " ", "= %s", next_word(&rest));
  for (char *word; (word = next_word(&rest)); fed--) {
    bool is_fed = fed > 0 && (strncmp(word, "f32[", 4) == 0 || strncmp(word, "f64[", 4) == 0);
    if (is_fed) add_value(&inputs, test_text("fed%d", inputs.count), tensor_of(word));
    lk_text_add(&text, " ", "%s", is_fed ? inputs.items[inputs.count - 1].name : word);
  }
  describe(text.text);
  for (const lk_binding *input = inputs.items; input < inputs.items + inputs.count; input++)
    APPEND(&draft.proto, inputs, declared(copy_of(input->name), input->tensor.type));
  for (const lk_binding *output = want->items; output < want->items + want->count; output++)
    APPEND(&draft.proto, outputs, declared(copy_of(output->name), output->tensor.type));
  if (row->opset) model.opsets[0]->version = row->opset;
  expect_ok(load());
  return inputs;
}

static void expect_outputs(value_list inputs, const value_list *want) {
  lk_graph *step = specialized(graph, &inputs);
  expect_ok(lk_graph_verify(step));
  value_list got = run_reference(step, &inputs);
  expect_same_values(&got, want, 1e-6);
  for (int i = 0; i < want->count; i++)
    assert_int_equal(got.items[i].tensor.type.dtype, want->items[i].tensor.type.dtype);
}

static void expect_compiled_outputs(value_list inputs, const value_list *want) {
  lk_graph *step = specialized(graph, &inputs);
  value_list got = run_compiled(step, &inputs, &(backend_choice){LK_F32, 1, true});
  expect_same_values(&got, want, tolerance_of(LK_F32));
}

/* The text with every float32 tensor in float64. */
static char *widened(const char *text) {
  char *copy = copy_of(text);
  for (char *type = copy; (type = strstr(type, "f32["));) {
    type[1] = '6';
    type[2] = '4';
  }
  return copy;
}

static value_list parse_outputs(const char *text) {
  value_list outputs = {0};
  for (char *rest = copy_of(text), *word; (word = next_word(&rest));)
    add_value(&outputs, NULL, tensor_of(word));
  return outputs;
}

/* Holds the first output's gradient in each float operand against differences. As under `predict
 * --whole`, a fed operand may still decide a shape, and then has no slope either way. */
static void check_gradients(const onnx_case *row) {
  onnx_case wide = {widened(row->text), widened(row->want), row->opset};
  value_list want = parse_outputs(wide.want);
  if (row->is_rough || want.items[0].tensor.type.dtype != LK_F64) return;
  value_list inputs = load_case(&wide, &want, MOST_VALUES - 2);
  lk_graph *step = NULL;
  graph->as_written = true;
  expect_ok(lk_specialize(graph, inputs.count, inputs.items, false, test_arena(), &step));
  step->as_written = false;
  add_value(&inputs, LK_RANDOM_INPUT, tensor_of("i64[2]"));
  add_gradients(step, &inputs);
  expect_slopes(step, &inputs, 0);
}

/* A run goes on from a saved copy of its model, so that must mean the same. */
static void check_case(void **state) {
  const onnx_case *row = *state;
  value_list want = parse_outputs(row->want);
  value_list inputs = load_case(row, &want, 1);
  expect_outputs(inputs, &want);
  expect_compiled_outputs(inputs, &want);
  expect_ok(lk_graph_save(graph, LK_FOR_TRAINING, test_path("saved.onnx")));
  expect_ok(load_file(test_path("saved.onnx")));
  expect_outputs(inputs, &want);
  check_gradients(row);
}

static void check_refusal(void **state) {
  const onnx_case *row = *state;
  value_list outputs = {0};
  add_value(&outputs, "culprit", tensor_of("f32[]"));
  value_list inputs = load_case(row, &outputs, 1);
  inputs.items[0].tensor.data = NULL;
  lk_graph *step = NULL;
  lk_status status = lk_specialize(graph, inputs.count, inputs.items, true, test_arena(), &step);
  expect(status == LK_INVALID || status == LK_UNSUPPORTED, "it gave status %d", status);
  expect_contains(lk_error_message(), row->want);
  expect_contains(lk_error_message(), "node 'culprit'");
}

void add_onnx_cases(const onnx_case *rows, size_t count, bool are_refused) {
  if (test_count + count >= MOST_ROWS) abort();
  for (const onnx_case *row = rows; row < rows + count; row++)
    tests[test_count++] = (struct CMUnitTest){.name = row->text,
                                              .test_func = are_refused ? check_refusal : check_case,
                                              .teardown_func = forget_model,
                                              .initial_state = (void *)row};
}

static bool has_case(const char *type) {
  const char *word = test_text("%s ", type);
  for (const struct CMUnitTest *test = tests; test < tests + test_count; test++) {
    const char *found = test->test_func == check_case ? strstr(test->name, word) : NULL;
    if (found && (found == test->name || strchr(" :", found[-1]))) return true;
  }
  return false;
}

static void every_op_has_a_case(void **state) {
  for (size_t i = 0; lk_onnx_tables[i]; i++)
    for (const lk_onnx_op *op = lk_onnx_tables[i]; op->type; op++)
      expect(has_case(op->type), "%s has no case", op->type);
}

int main(void) {
  tests[test_count++] = (struct CMUnitTest)TEST(every_op_has_a_case);
  return _cmocka_run_group_tests("ONNX ops", tests, test_count, NULL, NULL);
}
