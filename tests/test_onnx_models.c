/* What whole ONNX files mean: functions, dead branches, randomness, and `predict --whole`. */
#include "tests/support/command.h"
#include "tests/test_onnx.h"

#include "data/data.h"

#define MODEL_TEST(function) cmocka_unit_test_teardown(function, forget_model)

static lk_tensor array_in(const char *file, const char *name) {
  lk_data *data = NULL;
  expect_ok(lk_data_create(&data));
  expect_ok(lk_data_add(data, test_path(file)));
  const lk_array *array = lk_find_array(data, name);
  expect(array, "%s has no '%s'", file, name);
  lk_tensor copy = as_dtype(&array->tensor, array->tensor.type.dtype);
  lk_data_destroy(data);
  return copy;
}

static void expect_array(const char *name, const char *tensor) {
  lk_tensor got = array_in("out.npz", name);
  lk_tensor want = tensor_of(tensor);
  assert_int_equal(got.type.dtype, want.type.dtype);
  expect_same_tensor(name, &got, &want, 1e-6);
}

static lk_data *data_with(const char *x) {
  return data_of((samples){.x = tensor_of(x)});
}

static lk_status predict_whole(const char *x) {
  return lk_predict_whole(test_world(), graph, data_with(x), NULL, test_path("out.npz"));
}

static void expect_whole(const char *x, const char *y) {
  expect_ok(load());
  expect_ok(predict_whole(x));
  expect_array("y", y);
}

/* ---- predict --whole ---- */

static void whole_takes_scalars_and_empty_tensors(void **state) {
  describe("input x f32[]; stored w f32[2]{3,4}; y = Mul x w; output y f32[2]");
  expect_whole("f32[]{2}", "f32[2]{6,8}");
  describe("input x i8[?,2]; y = Neg x; output y i8[?,2]");
  expect_whole("i8[0,2]", "i8[0,2]");
  expect_refused(predict_whole("f32[1,2]{1,300}"), LK_INVALID, "'x' holds 300");
  expect_refused(predict_whole("i8[3]"), LK_INVALID, "node 'x'");
}

static void whole_computes_ahead_only_what_decides_a_shape(void **state) {
  describe("input x i64[2]; twice = Add x x; y = Expand x twice; z = Neg x; "
           "output y i64[?,?]; output z i64[2]");
  expect_whole("i64[2]{1,1}", "i64[2,2]{1,1,1,1}");
  lk_graph *step = NULL;
  graph->as_written = true;
  lk_binding x = {"x", tensor_of("i64[2]{1,1}")};
  expect_ok(lk_specialize(graph, 1, &x, false, test_arena(), &step));
  assert_non_null(lk_made_by(step, step->results[0].value, &lk_op_expand));
  assert_non_null(lk_made_by(step, step->results[1].value, &lk_op_neg));
}

static void whole_follows_each_nodes_own_mode(void **state) {
  describe("input x f32[2]; y = Dropout x f32[]{1}; output y f32[2]");
  expect_whole("f32[2]{1,2}", "f32[2]{1,2}");
  describe("input x f32[2]; y = Dropout x f32[]{1} bool[]{1}; output y f32[2]");
  expect_whole("f32[2]{1,2}", "f32[2]{0,0}");
  describe("input x f32[2,1]; y = BatchNormalization x f32[1]{2} f32[1]{10} f32[1]{3} f32[1]{1} "
           "epsilon=16.0 training_mode=1; output y f32[2,1]");
  expect_whole("f32[2,1]{1,7}", "f32[2,1]{8.8,11.2}");
}

static void the_command_runs_whole_in_one_process(void **state) {
  describe("input x f32[2,2]; y = ReduceSum x keepdims=0; output y f32[]");
  expect_ok(load());
  lk_tensor x = tensor_of("f32[2,2]");
  write_npy(test_path("x.npy"), &x);
  const char *arguments =
      test_text("predict @model.onnx --whole --data x=%s -o @out.npz", test_path("x.npy"));
  lockstep_output(WITHOUT_MPIRUN, arguments);
  expect_array("y", "f32[]{6}");
  outcome shared = run_lockstep(2, arguments);
  assert_int_equal(shared.status, 2);
  expect_contains(shared.errors, "run it as one process");
}

/* ---- Dead branches and functions ---- */

static void dead_branches_may_hold_anything(void **state) {
  describe("input x f32[2]; a = NonZero x; b = other:Thing a; y = Neg x; output y f32[2]");
  expect_whole("f32[2]{1,2}", "f32[2]{-1,-2}");
  APPEND(&draft.proto, outputs, declared("b", (lk_type){LK_F32}));
  expect_refused(load(), LK_UNSUPPORTED, "NonZero, other.Thing");
}

/* Makes the model's first `count` nodes the function my:NAME, from a and b to c. */
static Pb__Function *define(char *name, size_t count) {
  Pb__Function *function = NEW(Pb__Function, PB__FUNCTION__INIT);
  function->name = name;
  function->domain = "my";
  APPEND(function, inputs, "a");
  APPEND(function, inputs, "b");
  APPEND(function, outputs, "c");
  Pb__Graph rest = PB__GRAPH__INIT;
  for (size_t i = 0; i < draft.proto.n_nodes; i++) {
    if (i < count) APPEND(function, nodes, draft.proto.nodes[i]);
    if (i >= count) APPEND(&rest, nodes, draft.proto.nodes[i]);
  }
  draft.proto.nodes = rest.nodes;
  draft.proto.n_nodes = rest.n_nodes;
  APPEND(&model, functions, function);
  return function;
}

static void functions_take_attributes_defaults_and_absent_inputs(void **state) {
  describe("x = LeakyRelu a alpha=0.0; c = Clip x b; "
           "x = my:Leak a slope=0.0; c = my:Leak x; "
           "input x f32[2]; y = my:Twice x rate=0.25; output y f32[2]");
  Pb__Function *leak = define("Leak", 2);
  Pb__Function *twice = define("Twice", 2);
  leak->nodes[0]->attributes[0]->reference = "slope";
  twice->nodes[0]->attributes[0]->reference = "rate";
  expect_whole("f32[2]{-800,3}", "f32[2]{-2,3}");

  Pb__Node defaults = PB__NODE__INIT;
  lk_onnx_add_attribute(&draft, &defaults, "slope", parse_attribute(copy_of("0.5")));
  APPEND(leak, defaults, defaults.attributes[0]);
  expect_whole("f32[2]{-800,3}", "f32[2]{-100,3}");
}

static void functions_and_subgraphs_hold_each_other(void **state) {
  describe("c = Neg a; "
           "begin; t = my:Minus a; output t f32[2]; end yes; "
           "begin; t = Identity a; output t f32[2]; end no; "
           "c = If b then_branch=@yes else_branch=@no; "
           "input x f32[2]; a = my:Maybe x bool[]{1}; y = my:Maybe a bool[]{0}; output y f32[2]");
  define("Minus", 1);
  define("Maybe", 1);
  expect_whole("f32[2]{1,2}", "f32[2]{-1,-2}");
  expect_ok(lk_graph_save(graph, LK_FOR_TRAINING, test_path("saved.onnx")));
  expect_ok(load_file(test_path("saved.onnx")));
  expect_ok(predict_whole("f32[2]{3,4}"));
  expect_array("y", "f32[2]{-3,-4}");
}

static void endless_and_huge_functions_are_refused(void **state) {
  describe("c = my:F a; input x f32[2]; y = my:F x; output y f32[2]");
  define("F", 1);
  expect_refused(load(), LK_INVALID, "call themselves");

  enum { LEVELS = 30 };
  lk_text text = {0};
  for (int i = 0; i < LEVELS; i++)
    lk_text_add(&text, "", "t = my:F%d a; c = my:F%d t; ", i + 1, i + 1);
  describe(test_text("%sinput x f32[2]; y = my:F0 x; output y f32[2]", text.text));
  for (int i = 0; i < LEVELS; i++)
    define(copy_of(test_text("F%d", i)), 2);
  expect_refused(load(), LK_INVALID, "unfold into more than");
}

/* ---- Randomness and replicas ---- */

/* A draw u per sample, made as exporters make it: from a shape alone. */
#define DRAW                                                                                       \
  "n = Shape h end=1; s = Concat n i64[1]{1} axis=0; z = ConstantOfShape s; "                      \
  "u = RandomUniformLike z; "

/* These scale h by a mask whose mean is 1. */
static const char *const masks[] = {
    DRAW "b = Less u f32[]{0.75}; m = Cast b to=1; k = Div m f32[]{0.75}; y = Mul h k",
    DRAW "b = Greater u f32[]{0.25}; m = CastLike b h; k = Div m f32[]{0.75}; y = Mul h k",
    DRAW "b = Add f32[]{0.75} u; m = Floor b; k = Div m f32[]{0.75}; y = Mul h k",
    DRAW "p = Add z f32[]{0.75}; m = Bernoulli p; k = Div m f32[]{0.75}; y = Mul h k",
    "m = RandomNormalLike h mean=1.0; y = Mul h m",
    "m = RandomUniformLike h high=2.0; y = Mul h m",
};

static void load_layers(const char *layers) {
  describe(test_text("input x f32[?,4]; stored w f32[4]{1,2,-1,0.5}; h = Mul x w; %s; "
                     "output y f32[?,?]",
                     layers));
  expect_ok(load());
}

static void masks_are_off_in_prediction_and_in_exports(void **state) {
  static const char x[] = "f32[2,4]{1,1,1,1,2,2,2,2}";
  static const char y[] = "f32[2,4]{1,2,-1,0.5,2,4,-2,1}";
  for (size_t i = 0; i < LK_COUNT(masks); i++) {
    load_layers(masks[i]);
    expect_ok(lk_predict(test_world(), graph, data_with(x), NULL, test_path("out.npz")));
    expect_array("y", y);
    expect_ok(lk_graph_save(graph, LK_FOR_INFERENCE, test_path("saved.onnx")));
    expect_ok(load_file(test_path("saved.onnx")));
    expect_ok(predict_whole(x));
    expect_array("y", y);
  }
}

static void draws_have_their_mean_and_spread(void **state) {
  static const struct {
    const char *node;
    double mean, variance;
  } rows[] = {{"RandomUniformLike p low=1.0 high=4.0", 2.5, 0.75},
              {"RandomNormalLike p mean=1.0 scale=0.5", 1, 0.25},
              {"Bernoulli p", 0.25, 0.1875}};
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    describe(test_text("input x f32[]; p = Expand x i64[1]{100000}; u = %s; "
                       "y = ReduceMean u; d = Sub u y; s = Mul d d; v = ReduceMean s; "
                       "output y f32[1]; output v f32[1]",
                       rows[i].node));
    expect_ok(load());
    expect_ok(predict_whole("f32[]{0.25}"));
    lk_tensor mean = array_in("out.npz", "y");
    lk_tensor variance = array_in("out.npz", "v");
    expect_near(lk_get(&mean, 0), rows[i].mean, 0.01);
    expect_near(lk_get(&variance, 0), rows[i].variance, 0.01);
  }
}

/* --per-replica skips the gathering of samples, so an op that mixed them would show. */
static void expect_same_on_three_replicas(const char *layers) {
  load_layers(layers);
  samples set = samples_of("f32[14,4]", "f32[14,4]");
  const char *recipe = "--loss mse --optimizer sgd --lr 0.05 --batch 7 --steps 3 --threads 1";
  lk_trainer *one = trained(graph, set, recipe);
  expect_same_weights(trained(graph, set, test_text("%s --replicas 3 --per-replica", recipe)), one,
                      1e-5);
  expect_same_weights(trained(graph, set, test_text("%s --replicas 3", recipe)), one, 1e-5);
  lk_tensor weight = read_weight(one, "w");
  expect(lk_get(&weight, 0) != 1 || lk_get(&weight, 1) != 2, "nothing was learned by: %s", layers);
}

static void replicas_draw_the_same_masks(void **state) {
  for (size_t i = 0; i < LK_COUNT(masks); i++)
    expect_same_on_three_replicas(masks[i]);
}

static void expansions_keep_the_samples_apart(void **state) {
  static const char *const layers[] = {
      "y = CumSum h i64[]{1} exclusive=1 reverse=1",
      "p = ReduceProd h i64[1]{1}; l = LogSoftmax h; y = Add p l",
      "v i = TopK h i64[1]{2} largest=0; y = ScatterElements x i v axis=1",
      "v i = TopK h i64[1]{2}; y = ScatterElements h i v axis=1 reduction='mul'",
      "i = ArgMax h axis=1; v = GatherElements h i axis=1; y = Tile v i64[2]{1,4}",
      "i = ArgMin h axis=1 keepdims=0; o = OneHot i i64[]{4} f32[2]{1,2}; y = Mul h o",
      "q = QuantizeLinear h f32[]{0.0625} i8[]{0}; y = DequantizeLinear q f32[]{0.0625}",
  };
  for (size_t i = 0; i < LK_COUNT(layers); i++)
    expect_same_on_three_replicas(layers[i]);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      MODEL_TEST(whole_takes_scalars_and_empty_tensors),
      MODEL_TEST(whole_computes_ahead_only_what_decides_a_shape),
      MODEL_TEST(whole_follows_each_nodes_own_mode),
      MODEL_TEST(the_command_runs_whole_in_one_process),
      MODEL_TEST(dead_branches_may_hold_anything),
      MODEL_TEST(functions_take_attributes_defaults_and_absent_inputs),
      MODEL_TEST(functions_and_subgraphs_hold_each_other),
      MODEL_TEST(endless_and_huge_functions_are_refused),
      MODEL_TEST(masks_are_off_in_prediction_and_in_exports),
      MODEL_TEST(draws_have_their_mean_and_spread),
      MODEL_TEST(replicas_draw_the_same_masks),
      MODEL_TEST(expansions_keep_the_samples_apart),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
