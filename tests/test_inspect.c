/* `lockstep inspect`: its report and its drawing. */
#include "tests/support/command.h"
#include "tests/support/models.h"

static const char *inspect(const char *options) {
  return lockstep_output(WITHOUT_MPIRUN, test_text("inspect @model.onnx %s", options));
}

static void it_describes_the_step(void **state) {
  save_job(residual_net(lk_relu), labelled_images(4));
  const char *text = inspect("--freeze stem.*");
  expect_contains(text, "stem.filter  frozen  [8,3,3,3]");
  expect_contains(text, "first.filter  trained");
  expect_contains(text, "first.mean  buffer");
  expect_contains(text, "frozen parameters: 232");
  expect_contains(text, "unsupported nodes: none");
  expect_contains(text, "slow fallbacks: none");
  expect(count_of(text, " tensors ") == 1, "there should be one bucket: %s", text);
  expect(count_of(inspect("--bucket-mb 0"), " tensors ") == 11, "each tensor should be alone");
  expect_near(number_in(inspect("--json"), "trained_parameters"),
              216 + 864 + 864 + 2 * (8 + 12 + 8) + 36, 0);
  expect_contains(inspect("--quantize int8"),
                  "quantized weights:\n  stem.filter\n  first.filter\n  second.filter\n");
}

/* Returns the sum of the input and a parameter. */
static lk_value start_model(lk_graph *g, const char *parameter) {
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 3));
  return lk_add(g, x, parameter_of(g, parameter, "f32[3]"));
}

static void save_model(lk_graph *g, lk_value output) {
  lk_output(g, "y", output);
  expect_ok(lk_graph_save(g, LK_FOR_TRAINING, test_path("model.onnx")));
}

static void it_names_slow_fallbacks_and_unused_parameters(void **state) {
  lk_graph *g = new_graph();
  parameter_of(g, "spare", "f32[2]");
  lk_value wide = lk_cast(g, start_model(g, "w"), LK_F64);
  lk_graph_scope(g, "wide");
  save_model(g, lk_cast(g, lk_softmax(g, wide, -1), LK_F32));
  const char *text = inspect("");
  expect_contains(text, "spare  unused");
  expect_contains(strstr(text, "slow fallbacks:"), "  wide/");
}

static void it_lists_every_unsupported_node(void **state) {
  lk_graph *g = new_graph();
  lk_value x = start_model(g, "w");
  lk_graph_scope(g, "first");
  x = lk_tanh(g, x);
  lk_graph_scope(g, "second");
  save_model(g, lk_tanh(g, x));
  lk_mapping file = read_whole(test_path("model.onnx"));
  for (char *type; (type = memmem(file.data, file.bytes, "Tanh", 4));)
    type[0] = 'X';
  expect_ok(lk_write_file(test_path("model.onnx"), file.data, file.bytes));

  outcome result = run_lockstep(WITHOUT_MPIRUN, "inspect @model.onnx --dot @graph.dot");
  expect(result.status == 2, "it exited with %d", result.status);
  expect_contains(result.errors, "not supported: Xanh");
  expect_contains(result.out, "w  parameter  [3]");
  expect_contains(result.out, "unsupported nodes:\n  Xanh  first/3\n  Xanh  second/4\n");
  expect(count_of(text_of("graph.dot"), "salmon") == 2, "the nodes are not marked");
}

static void it_draws_the_graph_before_and_after_the_passes(void **state) {
  save_job(residual_net(lk_relu), labelled_images(4));
  const char *report = inspect("--replicas 2 --dot @first.dot");
  /* The memory comes last, and is in part measured. */
  assert_memory_equal(report, inspect("--replicas 2"), (size_t)(strstr(report, "mib") - report));
  inspect("--replicas 2 --dot @second.dot");
  const char *drawing = text_of("first.dot");
  assert_string_equal(drawing, text_of("second.dot"));

  const char *step = strstr(drawing, "subgraph cluster_step");
  expect(step, "the step is missing");
  expect(count_of(drawing, "\"BatchNormalization\\n") == 3, "the model's norms are missing");
  expect(!strstr(step, "BatchNormalization"), "the step is not lowered");
  expect(count_of(step, "\"conv_filter_grad\\n") == 3, "the gradients are missing");
  expect_contains(step, "\"all_reduce\\n");
  expect_contains(step, "\\nfloat32[16,8,8,8]\"]");
}

static void names_stay_text(void **state) {
  lk_graph *g = new_graph();
  lk_value x = start_model(g, "a\"];b->c[x=\"\\N&lt;\t\xC3\xA9\\");
  lk_graph_scope(g, test_text("%0199d\xC3\xA9tail", 0));
  x = lk_relu(g, x);
  lk_graph_scope(g, "line\n\xFF");
  save_model(g, lk_relu(g, x));
  inspect("--dot @graph.dot");
  const char *drawing = text_of("graph.dot");
  expect_contains(
      drawing, "\"parameter\\na\\\"];b->c[x=\\\"\\\\N&amp;lt;\\\\x09\xC3\xA9\\\\\\nfloat32[3]\",");
  expect_contains(drawing, "00\xC3\xA9...");
  expect_contains(drawing, "\"Relu\\nline\\\\x0A\\\\xFF/");
}

static void drawing_never_replaces_the_model_or_data(void **state) {
  save_job(residual_net(lk_relu), labelled_images(4));
  static const char *const targets[] = {"model.onnx", "data/x.npy", "absent/graph.dot"};
  for (size_t i = 0; i < LK_COUNT(targets); i++) {
    outcome result = run_lockstep(
        WITHOUT_MPIRUN, test_text("inspect @model.onnx --data @data --dot @%s", targets[i]));
    expect(result.status == 2, "it exited with %d", result.status);
    expect_contains(result.errors, targets[i]);
  }
  inspect("--data @data");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(it_describes_the_step),
      TEST(it_names_slow_fallbacks_and_unused_parameters),
      TEST(it_lists_every_unsupported_node),
      TEST(it_draws_the_graph_before_and_after_the_passes),
      TEST(names_stay_text),
      TEST(drawing_never_replaces_the_model_or_data),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
