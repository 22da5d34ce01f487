/* Each ONNX op's lowering, against values worked out from ONNX's definitions. */
#include "tests/test_onnx.h"

#include "onnx/lower.h"

typedef struct op_case {
  /* A node without its outputs, after any other statements. A float tensor that is its first
   * operand is fed as an input, so that the lowering cannot look at it. */
  const char *text;
  /* Its outputs, or a part of the message that refuses it. */
  const char *want;
  int opset; /* 0 means 20. */
} op_case;

// clang-format off
static const op_case cases[] = {
    {"Add f32[2,1]{1,2} f32[2]{10,20}", "f32[2,2]{11,21,12,22}"},
    {"Sub f32[2]{1,2} f32[]{10}", "f32[2]{-9,-8}"},
    {"Mod f32[2]{-7,7} f32[2]{2,-2} fmod=1", "f32[2]{-1,1}"},
    {"Abs f32[2]{-1,2}", "f32[2]{1,2}"},
    {"Floor f32[2]{-1.5,2.5}", "f32[2]{-2,2}"},
    {"Round f32[2]{-1.5,2.5}", "f32[2]{-2,2}"},
    {"Sin f32[1]{0.5}", "f32[1]{0.4794255}"},
    {"Cos f32[1]{0.5}", "f32[1]{0.8775826}"},
    {"Asin f32[1]{0.25}", "f32[1]{0.2526803}"},
    {"Acos f32[1]{0.25}", "f32[1]{1.318116}"},
    {"Atan f32[1]{0.5}", "f32[1]{0.4636476}"},
    {"Max f32[2]{1,5} f32[]{3}", "f32[2]{3,5}"},
    {"Min f32[2]{1,5} f32[]{3}", "f32[2]{1,3}"},
    {"BitwiseAnd i64[1]{12} i64[1]{10}", "i64[1]{8}"},
    {"BitwiseOr i64[1]{12} i64[1]{10}", "i64[1]{14}"},
    {"BitwiseXor i64[1]{12} i64[1]{10}", "i64[1]{6}"},
    {"ReduceMax f32[2,2]{1,5,3,2} i64[1]{1} keepdims=0", "f32[2]{5,3}"},
    {"Mul f32[2]{3,-2} f32[2]{4,5}", "f32[2]{12,-10}"},
    {"Div f32[2]{1,3} f32[]{4}", "f32[2]{0.25,0.75}"},
    {"Div i64[2]{7,-7} i64[]{2}", "i64[2]{3,-3}"},
    {"Mod i64[2]{-7,7} i64[2]{3,-3}", "i64[2]{2,-2}"},
    {"Mod i64[2]{-7,7} i64[2]{3,-3} fmod=1", "i64[2]{-1,1}"},
    {"Pow f32[2]{-3,2} f32[]{2}", "f32[2]{9,4}"},
    {"Pow f32[2]{-3,2} i64[]{3}", "f32[2]{-27,8}"},
    {"Pow f32[2]{-3,2} f32[1,1]{2}", "f32[1,2]{9,4}"},
    {"Pow f32[2]{9,2} f32[2]{0.5,-1}", "f32[2]{3,0.5}"},
    {"Pow i64[2]{10,2} f32[2]{0.5,4}", "i64[2]{3,16}"},
    {"Pow i64[2]{3,2} i32[2]{4,0}", "i64[2]{81,1}"},
    {"Equal f32[3] f32[]{1}", "bool[3]{0,1,0}"},
    {"Less f32[3] f32[]{1}", "bool[3]{1,0,0}"},
    {"Greater f32[3] f32[]{1}", "bool[3]{0,0,1}"},
    {"Not bool[2]{0,1}", "bool[2]{1,0}"},
    {"Where bool[2]{1,0} f32[]{5} f32[2]{7,8}", "f32[2]{5,8}"},
    {"Neg f32[2]{1,-2}", "f32[2]{-1,2}"},
    {"Reciprocal f32[2]{4,-0.5}", "f32[2]{0.25,-2}"},
    {"Sqrt f32[2]{9,0.25}", "f32[2]{3,0.5}"},
    {"Exp f32[2]", "f32[2]{1,2.7182818}"},
    {"Log f32[2]{1,2}", "f32[2]{0,0.6931472}"},
    {"Erf f32[2]", "f32[2]{0,0.8427008}"},
    {"Tanh f32[2]", "f32[2]{0,0.7615942}"},
    {"Sigmoid f32[2]", "f32[2]{0.5,0.7310586}"},
    {"Relu f32[2]{-1,2}", "f32[2]{0,2}"},
    {"Gelu f32[2]{1,-1}", "f32[2]{0.8413447,-0.1586553}"},
    {"Gelu f32[2]{1,-1} approximate='tanh'", "f32[2]{0.8411920,-0.1588080}"},
    {"Identity f32[2]", "f32[2]"},
    {"Cast f32[2]{2.7,-2.7} to=7", "i64[2]{2,-2}"},
    {"Cast f32[2]{0,0.5} to=9", "bool[2]{0,1}"},
    {"CastLike i64[2] f16[]", "f16[2]"},

    {"ReduceSum f32[2,3] i64[1]{-1}", "f32[2,1]{3,12}"},
    {"ReduceSum f32[2,3] axes=[0] keepdims=0", "f32[3]{3,5,7}", 11},
    {"ReduceSum f32[2,3] i64[0] noop_with_empty_axes=1", "f32[2,3]"},
    {"ReduceMean f32[2,3]", "f32[1,1]{2.5}"},
    {"ReduceMean f32[2,2,2] i64[2]{2,0} keepdims=0", "f32[2]{2.5,4.5}"},
    {"MatMul f32[2,1,2] f32[2,2]", "f32[2,1,2]{2,3,6,11}"},
    {"MatMul f32[2,3] f32[3]", "f32[2]{5,14}"},
    {"Gemm f32[1,2]{1,2} f32[3,2] f32[3]{10,20,30} transB=1", "f32[1,3]{12,28,44}"},
    {"Gemm f32[2,1]{1,2} f32[2,2] f32[]{4} transA=1 alpha=2.0 beta=0.25", "f32[1,2]{9,15}"},
    {"Gemm f32[1,2]{1,2} f32[2,2]", "f32[1,2]{4,7}"},

    {"Constant value_int=7", "i64[]{7}"},
    {"Constant value_ints=[7,8]", "i64[2]{7,8}"},
    {"Constant value_float=0.5", "f32[]{0.5}"},
    {"Constant value_floats=[0.5,2]", "f32[2]{0.5,2}"},
    {"Shape f32[2,3,4]", "i64[3]{2,3,4}"},
    {"Shape f32[2,3,4] start=1 end=-1", "i64[1]{3}"},
    {"Shape f32[]", "i64[0]"},
    {"ConstantOfShape i64[2]{1,2}", "f32[1,2]{0,0}"},
    {"ConstantOfShape i64[1]{2} value=i32[1]{7}", "i32[2]{7,7}"},
    {"Range i64[]{1} i64[]{8} i64[]{3}", "i64[3]{1,4,7}"},
    {"Range i32[]{4} i32[]{0} i32[]{-2}", "i32[2]{4,2}"},
    {"Range i64[]{4} i64[]{0} i64[]{1}", "i64[0]"},
    {"a = Constant value_float=1.0; Range a f32[]{2} f32[]{0.5}", "f32[2]{1,1.5}"},
    {"Reshape f32[2,3,2] i64[2]{0,-1}", "f32[2,6]"},
    {"Reshape f32[3,0] i64[2]{0,5} allowzero=1", "f32[0,5]"},
    {"Reshape f32[1] i64[0]", "f32[]"},
    {"Expand f32[2,1] i64[3]{1,1,2}", "f32[1,2,2]{0,0,1,1}"},
    {"Flatten f32[2,3,2]", "f32[2,6]"},
    {"Flatten f32[2,3,2] axis=0", "f32[1,12]"},
    {"Flatten f32[2,3,2] axis=-1", "f32[6,2]"},
    {"Flatten f32[2,3,2] axis=3", "f32[12,1]"},
    {"Squeeze f32[1,2,1]", "f32[2]"},
    {"Squeeze f32[1,2,1] i64[1]{-1}", "f32[1,2]"},
    {"Squeeze f32[1,2,1] axes=[0]", "f32[2,1]", 11},
    {"Unsqueeze f32[2,3] i64[2]{-1,1}", "f32[2,1,3,1]"},
    {"Unsqueeze f32[] axes=[0]", "f32[1]", 11},
    {"Transpose f32[2,3]", "f32[3,2]{0,3,1,4,2,5}"},
    {"Transpose f32[2,1,3] perm=[2,0,1]", "f32[3,2,1]{0,3,1,4,2,5}"},
    {"Slice f32[2,3] i64[2]{1,-2} i64[2]{2,1e19}", "f32[1,2]{4,5}"},
    {"Slice f32[1,5] i32[1]{-1} i32[1]{-99} i32[1]{-1} i32[1]{-2}", "f32[1,3]{4,2,0}"},
    {"Slice f32[5] i64[1]{-99} i64[1]{-99} - i64[1]{-1}", "f32[1]{0}"},
    {"Slice f32[2,3] starts=[1] ends=[2] axes=[1]", "f32[2,1]{1,4}", 9},
    {"Concat f32[2,1]{8,9} f32[2,0] f32[2,2] axis=-1", "f32[2,3]{8,0,1,9,2,3}"},
    {"Gather f32[3,2] i64[1,2]{2,-3}", "f32[1,2,2]{4,5,0,1}"},
    {"Gather f32[3,2] i32[]{1} axis=1", "f32[3]{1,3,5}"},
    {"Trilu f32[2,3]{1,2,3,4,5,6}", "f32[2,3]{1,2,3,0,5,6}"},
    {"Trilu f32[2,3]{1,2,3,4,5,6} i64[]{1}", "f32[2,3]{0,2,3,0,0,6}"},
    {"Trilu f32[1,2,3]{1,2,3,4,5,6} i64[]{-1} upper=0", "f32[1,2,3]{0,0,0,4,0,0}"},
    {"Trilu bool[2,2]{1,1,1,1} upper=0", "bool[2,2]{1,0,1,1}"},
    {"Split f32[5] num_outputs=2", "f32[3] f32[2]{3,4}"},
    {"Split f32[2,3] i64[2]{1,2} axis=-1", "f32[2,1]{0,3} f32[2,2]{1,2,4,5}"},
    {"Split f32[3] split=[2,1]", "f32[2] f32[1]{2}", 11},
    {"s = SplitToSequence f32[5] i64[]{2}; SequenceAt s i64[]{-1}", "f32[1]{4}"},
    {"s = SplitToSequence f32[1,5] i64[2]{2,3} axis=1; SequenceAt s i64[]{1}", "f32[1,3]{2,3,4}"},
    {"s = SplitToSequence f32[3,2]; SequenceAt s i64[]{1}", "f32[1,2]{2,3}"},

    {"Conv f32[1,1,2,3] f32[1,1,2,2] f32[1]{100}", "f32[1,1,1,2]{119,125}"},
    {"Conv f32[1,1,2,2]{1,2,3,4} f32[1,1,1,1]{2} pads=[1,0,0,1]", "f32[1,1,3,3]{0,0,0,2,4,0,6,8,0}"},
    {"Conv f32[1,1,3,3] f32[1,1,1,1]{1} strides=[2,1]", "f32[1,1,2,3]{0,1,2,6,7,8}"},
    {"Conv f32[1,2,1,1]{3,4} f32[2,1,1,1]{10,100} group=2", "f32[1,2,1,1]{30,400}"},
    {"Conv f32[1,1,4] f32[1,1,2]{1,10} dilations=[2] pads=[1,0]", "f32[1,1,3]{10,20,31}"},
    {"Conv f32[1,1,3]{1,2,3} f32[1,1,2]{1,10} auto_pad='SAME_UPPER'", "f32[1,1,3]{21,32,3}"},
    {"Conv f32[1,1,3]{1,2,3} f32[1,1,2]{1,10} auto_pad='SAME_LOWER' strides=[2]", "f32[1,1,2]{10,32}"},
    {"Conv f32[1,1,3]{1,2,3} f32[1,1,2]{1,10} auto_pad='VALID'", "f32[1,1,2]{21,32}"},
    {"MaxPool f32[1,1,3,3] kernel_shape=[2,2]", "f32[1,1,2,2]{4,5,7,8}"},
    {"MaxPool f32[1,1,5] kernel_shape=[2] strides=[2] ceil_mode=1", "f32[1,1,3]{1,3,4}"},
    {"MaxPool f32[1,1,2]{-3,-4} kernel_shape=[2] pads=[1,1]", "f32[1,1,3]{-3,-3,-4}"},
    {"AveragePool f32[1,1,2]{2,4} kernel_shape=[2] pads=[1,1]", "f32[1,1,3]{2,3,4}"},
    {"AveragePool f32[1,1,2]{2,4} kernel_shape=[2] pads=[1,1] count_include_pad=1", "f32[1,1,3]{1,3,2}"},
    {"GlobalAveragePool f32[1,2,2,2]", "f32[1,2,1,1]{1.5,5.5}"},
    {"BatchNormalization f32[2,1]{1,7} f32[1]{2} f32[1]{10} f32[1]{3} f32[1]{9} epsilon=7.0", "f32[2,1]{9,12}"},
    {"BatchNormalization f32[2,1]{1,7} f32[1]{2} f32[1]{10} f32[1]{3} f32[1]{1} epsilon=16.0 training_mode=1",
     "f32[2,1]{8.8,11.2}"},
    {"LayerNormalization f32[2,2]{1,7,4,4} f32[2]{5,10} f32[2]{1,2} epsilon=16.0", "f32[2,2]{-2,8,1,2}"},
    {"LayerNormalization f32[1,2,2]{1,1,7,7} f32[2]{5,10} axis=1 epsilon=16.0", "f32[1,2,2]{-3,-6,3,6}"},
    {"Softmax f32[1,2,2]{0,1.0986123,0,0}", "f32[1,2,2]{0.25,0.75,0.5,0.5}"},
    {"Softmax f32[1,2,2]{0,1.0986123,0,0} axis=1", "f32[1,2,2]{0.5,0.75,0.5,0.25}"},
    {"Softmax f32[1,2,2]{0,1.6094379,0,0}", "f32[1,2,2]{0.125,0.625,0.125,0.125}", 12},
    {"Attention f32[1,1,1,4]{2.1972246,0,0,0} f32[1,1,2,4]{0,0,0,0,1,0,0,0} f32[1,1,2,1]{4,8}", "f32[1,1,1,1]{7}", 23},
    {"Attention f32[1,1,2,1]{1,1} f32[1,1,2,1] f32[1,1,2,1]{4,8} scale=1.0986123 is_causal=1", "f32[1,1,2,1]{4,7}", 23},
    /* A rate of 1 shows whether dropout is on. */
    {"Dropout f32[2] f32[]{1} bool[]{1}", "f32[2]{0,0}"},
    {"Dropout f32[2] f32[]{1} bool[]{0}", "f32[2]"},
    {"Dropout f32[2] f32[]{1}", "f32[2]{0,0}"},
    {"Dropout f32[64]", "f32[64]"},
    {"Dropout f32[2] ratio=1.0", "f32[2]{0,0}", 10},
    {"lockstep:CrossEntropy f32[2,2]{0,1.0986123,0,0} i64[2]{0,-100}", "f32[2]{1.3862944,0}"},
    {"lockstep:CrossEntropy f32[1,2]{0,1.0986123} i64[1]{0} label_smoothing=0.5", "f32[1]{1.1116413}"},
    {"lockstep:BinaryCrossEntropy f32[2]{0,1.0986123} f32[2]{1,0}", "f32[2]{0.6931472,1.3862944}"},
    {"lockstep:Softmax f32[1,2,2]{0,1.0986123,0,0}", "f32[1,2,2]{0.25,0.75,0.5,0.5}", 12},
};

static const op_case refusals[] = {
    {"Relu", "it has no input"},
    {"Add f32[2]", "takes 2 input(s), not 1"},
    {"Add f32[2] f32[3]", "do not broadcast"},
    
    {"Cast f32[2] to=8", "casts to is not supported"},
    {"Gemm f32[2] f32[2,2]", "the left operand"},
    {"ReduceSum f32[2,3] i64[2]{1,-1}", "axis 1 is given twice"},
    {"Softmax f32[2] axis=4294967296", "outside rank 1"},
    {"ConstantOfShape f32[1]", "not from data or weights"},
    {"Range i64[]{0} i64[]{-3} i64[]{0}", "needs a limit and a delta"},
    {"Range i64[]{0} i64[]{3}", "needs a limit and a delta"},
    {"Range i64[]{0} i64[]{1e12} i64[]{1}", "at most"},
    {"Range i64[]{0} i64[]{1e18} i64[]{1e17}", "below 2^53"},
    {"Reshape f32[2,3] i64[1]{4}", "do not fill"},
    {"Reshape f32[2,3] i64[2]{-2,3}", "the dim -2"},
    {"Squeeze f32[2,1] i64[1]{0}", "is not 1"},
    {"Unsqueeze f32[1,1,1,1,1,1,1,1] i64[1]{0}", "too many axes"},
    {"Slice f32[2,2] i64[2]{0,0} i64[1]{1}", "differ in length"},
    {"Split f32[3] i64[1]{2}", "do not fill"},
    {"SequenceAt f32[2] i64[]{0}", "takes a sequence"},
    {"Conv f32[1,1,1,1,1] f32[1,1,1,1,1]", "1-D and 2-D only"},
    {"Conv f32[1,1,2] f32[1,1,1] strides=[0]", "out of range"},
    {"Conv f32[1,1,2] f32[1,1,1] pads=[1]", "1 entries, not 2"},
    {"Conv f32[1,1,2] f32[1,1,1] auto_pad='SAME'", "auto_pad"},
    {"MaxPool f32[1,1,2]", "no kernel_shape"},
    {"Attention f32[1,1,1,1] f32[1,1,1,1] f32[1,1,1,1] bool[1,1]", "no mask", 23},
};
// clang-format on

/* Loads the case as a model with the outputs in `want`, and returns its inputs. */
static value_list load_case(const op_case *row, const value_list *want) {
  const char *last = strrchr(row->text, ';');
  const char *node = last ? last + 2 : row->text;
  lk_text text = {0};
  lk_text_add(&text, "", "%.*s", (int)(node - row->text), row->text);
  for (int i = 0; i < want->count; i++)
    lk_text_add(&text, " ", "%s", want->items[i].name);

  value_list inputs = {0};
  char *rest = copy_of(node);
  lk_text_add(&text, " ", "= %s", next_word(&rest));
  if (strncmp(rest, "f32[", 4) == 0) {
    add_value(&inputs, "fed", parse_tensor(next_word(&rest)));
    lk_text_add(&text, " ", "fed");
  }
  describe(test_text("%s %s", text.text, rest));
  if (inputs.count) APPEND(&draft.proto, inputs, declared("fed", inputs.items[0].tensor.type));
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

/* A run goes on from a saved copy of its model, so that must mean the same. */
static void check_case(void **state) {
  const op_case *row = *state;
  value_list want = {0};
  for (char *rest = copy_of(row->want), *word; (word = next_word(&rest));)
    add_value(&want, NULL, parse_tensor(word));
  value_list inputs = load_case(row, &want);
  expect_outputs(inputs, &want);
  expect_ok(lk_graph_save(graph, LK_FOR_TRAINING, test_path("saved.onnx")));
  expect_ok(load_file(test_path("saved.onnx")));
  expect_outputs(inputs, &want);
}

static void check_refusal(void **state) {
  const op_case *row = *state;
  value_list outputs = {0};
  add_value(&outputs, "culprit", parse_tensor("f32[]"));
  value_list inputs = load_case(row, &outputs);
  inputs.items[0].tensor.data = NULL;
  lk_graph *step = NULL;
  lk_status status = lk_specialize(graph, inputs.count, inputs.items, true, test_arena(), &step);
  expect(status == LK_INVALID || status == LK_UNSUPPORTED, "it gave status %d", status);
  expect_contains(lk_error_message(), row->want);
  expect_contains(lk_error_message(), "node 'culprit'");
}

static bool has_case(const char *type) {
  for (size_t i = 0; i < LK_COUNT(cases); i++) {
    const char *found = strstr(cases[i].text, test_text("%s ", type));
    if (found && (found == cases[i].text || strchr(" :", found[-1]))) return true;
  }
  return false;
}

static void every_op_has_a_case(void **state) {
  const lk_onnx_op *tables[] = {lk_onnx_math_ops, lk_onnx_shape_ops, lk_onnx_layer_ops};
  for (size_t i = 0; i < LK_COUNT(tables); i++)
    for (const lk_onnx_op *op = tables[i]; op->type; op++)
      expect(has_case(op->type), "%s has no case", op->type);
}

static struct CMUnitTest test_of(const op_case *row, CMUnitTestFunction check) {
  return (struct CMUnitTest){.name = row->text,
                             .test_func = check,
                             .teardown_func = forget_model,
                             .initial_state = (void *)row};
}

int main(void) {
  struct CMUnitTest tests[1 + LK_COUNT(cases) + LK_COUNT(refusals)] = {TEST(every_op_has_a_case)};
  for (size_t i = 0; i < LK_COUNT(cases); i++)
    tests[1 + i] = test_of(&cases[i], check_case);
  for (size_t i = 0; i < LK_COUNT(refusals); i++)
    tests[1 + LK_COUNT(cases) + i] = test_of(&refusals[i], check_refusal);
  return cmocka_run_group_tests(tests, NULL, NULL);
}
