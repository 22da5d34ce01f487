/* What the table of ONNX ops cannot show about branches and loops: their limits, how they are
 * saved, and what becomes of the forms that only seem to mix samples. */
#include "tests/test_onnx.h"

#include "executor/passes/samples.h"
#include "onnx/subgraphs.h"

#define MODEL_TEST(function) cmocka_unit_test_teardown(function, forget_model)

/* Each level's two branches are the level below. */
static lk_status load_nested(int depth) {
  lk_text text = {0};
  lk_text_add(&text, "",
              "input x f32[?]; go = Constant value=bool[]{1}; "
              "begin; v0 = Neg x; output v0 f32[?]; end b0");
  for (int level = 1; level < depth; level++)
    lk_text_add(&text, "; ",
                "begin; v%d = If go then_branch=@b%d else_branch=@b0; output v%d f32[?]; end b%d",
                level, level - 1, level, level);
  describe(test_text("%s; y = If go then_branch=@b%d else_branch=@b0; output y f32[?]", text.text,
                     depth - 1));
  return load();
}

static void expect_y(value_list inputs, const char *y) {
  value_list want = {0};
  add_value(&want, "y", tensor_of(y));
  value_list got = run_reference(specialized(graph, &inputs), &inputs);
  expect_same_values(&got, &want, 0);
}

static value_list only_x(const char *x) {
  value_list inputs = {0};
  add_value(&inputs, "x", tensor_of(x));
  return inputs;
}

static void nesting_is_limited(void **state) {
  expect_ok(load_nested(LK_MAX_NESTING));
  expect_y(only_x("f32[2]{1,2}"), "f32[2]{-1,-2}");
  expect_refused(load_nested(LK_MAX_NESTING + 1), LK_UNSUPPORTED, "nested more than 8 deep");
}

static void a_broken_subgraph_is_refused_on_loading(void **state) {
  describe("input x f32[?]; y = Loop i64[]{1}; output y f32[?]");
  expect_refused(load(), LK_INVALID, "it has no body");
  describe("input x f32[?]; y = lockstep:Loop i64[]{1}; output y f32[?]");
  expect_refused(load(), LK_INVALID, "it has no body");
  describe("input x f32[?]; begin; a = Neg lost; output a f32[?]; end b; "
           "y = If bool[]{1} then_branch=@b else_branch=@b; output y f32[?]");
  expect_refused(load(), LK_INVALID, "nothing before it makes 'lost'");
  lk_find_attribute(draft.proto.nodes[1], "else_branch")->graph.len -= 1;
  expect_refused(load(), LK_INVALID, "its else_branch: it is not a graph");
}

static void a_sequence_is_no_output(void **state) {
  describe("y = SequenceConstruct f32[2]; output y f32[?]");
  expect_ok(load());
  lk_graph *step = NULL;
  expect_refused(lk_specialize(graph, 0, NULL, false, test_arena(), &step), LK_INVALID,
                 "the output 'y' is a sequence");
}

/* Only the branch reads the constant k. A rate of 1 shows whether dropout is on. */
static void saving_for_inference_reaches_into_branches(void **state) {
  describe("input x f32[?]; k = Constant value=f32[]{3}; "
           "begin; a = Dropout x f32[]{1} bool[]{1}; b = Add a k; output b f32[?]; end branch; "
           "y = If bool[]{1} then_branch=@branch else_branch=@branch; output y f32[?]");
  expect_ok(load());
  expect_y(only_x("f32[2]{1,2}"), "f32[2]{3,3}");
  expect_ok(lk_graph_save(graph, LK_FOR_INFERENCE, test_path("saved.onnx")));
  expect_ok(load_file(test_path("saved.onnx")));
  expect_y(only_x("f32[2]{1,2}"), "f32[2]{4,5}");
}

/* `bounds` makes the vectors ids, starts and ends from the inputs. */
static void load_bag(const char *bounds) {
  describe(
      test_text("%s; table = Constant value=f32[3,2]; bags = Size ends; "
                "begin; input i i64[]; input go bool[]; s = Gather starts i; e = Gather ends i; "
                "s1 = Unsqueeze s i64[1]{0}; e1 = Unsqueeze e i64[1]{0}; own = Slice ids s1 e1; "
                "rows = Gather table own; sum = ReduceSum rows i64[1]{0} keepdims=0; "
                "output go bool[]; output sum f32[2]; end bag; "
                "y = Loop bags bool[]{1} body=@bag; output y f32[?,2]",
                bounds));
  expect_ok(load());
}

static void even_bags_are_not_unrolled(void **state) {
  load_bag("input x i64[?,2]; ids = Reshape x i64[1]{-1}; n = Size x; "
           "starts = Range i64[]{0} n i64[]{2}; ends = Add starts i64[]{2}");
  expect_y(only_x("i64[2,2]{2,0,1,1}"), "f32[2,2]{4,6,4,6}");
  value_list few = only_x("i64[2,2]");
  value_list many = only_x("i64[50,2]");
  assert_int_equal(specialized(graph, &few)->node_count, specialized(graph, &many)->node_count);
}

static void bags_with_offsets_are_ragged(void **state) {
  value_list inputs = only_x("i64[4]{2,0,1,1}");
  add_value(&inputs, "x.offsets", tensor_of("i64[4]{0,1,1,4}"));
  load_bag("input x i64[?]; input x.offsets i64[?]; ids = Identity x; starts = Identity x.offsets; "
           "ends = Slice starts i64[1]{1} i64[1]{99}");
  expect_y(inputs, "f32[3,2]{4,5,0,0,4,7}");

  load_bag("input x i64[?]; input x.offsets i64[?]; ids = Identity x; n = Shape x; "
           "starts = Concat x.offsets n axis=0; ends = Slice starts i64[1]{1} i64[1]{99}");
  inputs.items[0].tensor.data = NULL;
  inputs.items[1].tensor.data = NULL;
  lk_graph *step = NULL;
  expect_refused(lk_specialize(graph, inputs.count, inputs.items, true, test_arena(), &step),
                 LK_UNSUPPORTED, "include_last_offset=True");
}

static bool mixes_samples(value_list inputs) {
  graph->share = (lk_batch_share){0, 2, 2};
  const lk_graph *step = specialized(graph, &inputs);
  return lk_locate_samples(step)[step->results[0].value].holds != LK_SAMPLES;
}

static void lookups_in_the_flattened_batch_stay_with_their_sample(void **state) {
  static const struct {
    const char *places, *y;
    bool mixes;
  } rows[] = {
      {"Constant value=i64[2,2]{2,0,5,3}", "f32[2,2]{2,0,5,3}", false},
      {"Constant value=i64[2,2]{2,0,5,1}", "f32[2,2]{2,0,5,1}", true},
      {"Constant value=i64[2,1]{3,0}", "f32[2,1]{3,0}", true},
      {"Add last i64[2,1]{0,3}", "f32[2,1]{2,5}", false},
      {"Add last i64[2,1]{3,0}", "f32[2,1]{5,2}", true},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    describe(test_text("input x f32[?,3]; flat = Reshape x i64[1]{-1}; last = ArgMax x axis=1; "
                       "places = %s; y = Gather flat places; output y f32[?,?]",
                       rows[i].places));
    expect_ok(load());
    expect_y(only_x("f32[2,3]"), rows[i].y);
    expect(mixes_samples(only_x("f32[2,3]")) == rows[i].mixes, "row %zu", i);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      MODEL_TEST(nesting_is_limited),
      MODEL_TEST(a_broken_subgraph_is_refused_on_loading),
      MODEL_TEST(a_sequence_is_no_output),
      MODEL_TEST(saving_for_inference_reaches_into_branches),
      MODEL_TEST(even_bags_are_not_unrolled),
      MODEL_TEST(bags_with_offsets_are_ragged),
      MODEL_TEST(lookups_in_the_flattened_batch_stay_with_their_sample),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
