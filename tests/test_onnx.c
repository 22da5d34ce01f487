/* ONNX files: which weights train, the exporters' traps, refusals, external data and saving. */
#include "tests/test_onnx.h"

#define MODEL_TEST(function) cmocka_unit_test_teardown(function, forget_model)

static Pb__Entry *entry(const char *key, const char *value) {
  Pb__Entry *made = NEW(Pb__Entry, PB__ENTRY__INIT);
  made->key = copy_of(key);
  made->value = copy_of(value);
  return made;
}

/* Adds the input x, and the output y. */
static void describe_layers(const char *text) {
  describe(test_text("input x f32[?,2]; %s; output y f32[?,2]", text));
}

static void describe_torchscript(const char *text) {
  describe_layers(text);
  model.producer_name = "pytorch";
}

static void describe_dynamo(const char *text, const char *signature) {
  describe_torchscript(text);
  APPEND(&draft.proto, metadata,
         entry("pkg.torch.export.ExportedProgram.graph_signature", signature));
}

static void tag(const char *name, const char *kind) {
  Pb__Value *value = declared(copy_of(name), (lk_type){LK_F32});
  APPEND(value, metadata, entry("pkg.torch.export.graph_signature.InputSpec.kind", kind));
  APPEND(&draft.proto, values, value);
}

static void list_trainable(const char *names) {
  APPEND(&model, metadata, entry(LK_TRAINABLE_KEY, names));
}

/* Buffers are in brackets. */
static void expect_weights(const char *want) {
  lk_text got = {0};
  for (int i = 0; i < graph->weight_count; i++)
    lk_text_add(&got, " ", graph->weights[i].trainable ? "%s" : "(%s)", graph->weights[i].name);
  assert_string_equal(got.text, want);
}

static void expect_sound(void) {
  expect_ok(load());
  expect(!graph->objection, "%s", graph->objection);
}

static void expect_objection(const char *part) {
  expect_ok(load());
  expect(graph->objection, "there is no objection, but should be: %s", part);
  expect_contains(graph->objection, part);
}

static bool has_remark(const char *part) {
  return graph->remarks && strstr(graph->remarks, part);
}

/* The graph's one output for the input `x`, as it is in training. */
static void expect_output(const char *x, const char *y) {
  value_list inputs = {0};
  value_list want = {0};
  add_value(&inputs, "x", tensor_of(x));
  add_value(&want, "y", tensor_of(y));
  lk_graph *step = specialized(graph, &inputs);
  /* Weights do not fold, so they become constants here. */
  for (int i = 0; i < step->node_count; i++) {
    lk_node *node = step->nodes[i];
    if (node->op != &lk_op_weight) continue;
    node->op = &lk_op_constant;
    node->attrs.data = graph->weights[node->attrs.index].data;
  }
  /* The updates of running statistics come first, and are left out. */
  step->results += step->result_count - 1;
  step->result_count = 1;
  value_list got = run_reference(step, &inputs);
  expect_same_values(&got, &want, 1e-6);
}

static void save_and_load(lk_purpose purpose, size_t inline_limit) {
  expect_ok(lk_onnx_save(graph, purpose, test_path("saved.onnx"), inline_limit));
  expect_ok(load_file(test_path("saved.onnx")));
}

#define NORM_WEIGHTS                                                                               \
  "stored scale f32[2]{2,2}; stored bias f32[2]{10,20}; stored mean f32[2]{3,3}; "                 \
  "stored var f32[2]{0,0}; "
#define NORM "BatchNormalization x scale bias mean var epsilon=16.0"

/* ---- Which weights train ---- */

#define ASSORTED                                                                                   \
  NORM_WEIGHTS "stored mask f32[2]; stored gain f32[]; stored axes i64[1]; "                       \
               "y m v = " NORM " training_mode=1"

static void without_metadata_all_floats_but_statistics_train(void **state) {
  describe_torchscript(ASSORTED);
  expect_sound();
  expect_weights("scale bias (mean) (var) mask gain");
  assert_true(has_remark("does not say which weights to train"));

  describe_layers(ASSORTED);
  expect_sound();
  expect_weights("scale bias (mean) (var) mask");
}

static void describe_tagged(void) {
  describe_dynamo(ASSORTED, "p_scale: PARAMETER target='scale'\np_bias: PARAMETER target='bias'");
  tag("scale", "PARAMETER");
  tag("bias", "PARAMETER");
  tag("mask", "CONSTANT_TENSOR");
  tag("gain", "BUFFER");
}

static void dynamo_tags_say_what_trains(void **state) {
  describe_tagged();
  expect_sound();
  expect_weights("scale bias (mean) (var) (gain)");
  assert_false(has_remark("does not say"));
}

static void trainable_list_overrules_the_rest(void **state) {
  describe_torchscript(ASSORTED);
  list_trainable("bias\nmask\n");
  expect_sound();
  expect_weights("(scale) bias (mean) (var) mask (gain)");
  assert_null(graph->remarks);

  describe_tagged();
  list_trainable("bias");
  expect_sound();
  expect_weights("(scale) bias (mean) (var) (gain)");
}

static void trainable_list_must_name_weights(void **state) {
  describe_layers(ASSORTED);
  list_trainable("scale\nconv.bias");
  expect_objection("names 'conv.bias'");
}

/* ---- Traps ---- */

static void all_norms_in_eval_mode_is_an_objection_and_some_is_not(void **state) {
  describe_torchscript(NORM_WEIGHTS "y = " NORM);
  expect_objection("every batch norm is in eval mode");
  describe_torchscript(NORM_WEIGHTS "y = " NORM "; z m v = " NORM " training_mode=1");
  expect_sound();
  expect_output("f32[2,2]{1,1,7,7}", "f32[2,2]{9,19,12,22}");
}

static void norm_with_extra_outputs_trains_before_opset_14(void **state) {
  describe_layers(NORM_WEIGHTS "y m v sm sv = " NORM);
  model.opsets[0]->version = 12;
  expect_sound();
  expect_output("f32[2,2]{1,1,7,7}", "f32[2,2]{8.8,18.8,11.2,21.2}");
}

static void torchscript_folding_is_an_objection(void **state) {
  describe_torchscript("stored onnx::Conv_7 f32[2]; y = Mul x onnx::Conv_7");
  expect_objection("batch norm was folded into convolutions, such as 'onnx::Conv_7'");
  describe_torchscript("stored onnx::MatMul_9 f32[2,2]; y = MatMul x onnx::MatMul_9");
  expect_objection("'onnx::MatMul_9'");
  describe_torchscript("stored onnx::Reshape_3 i64[2]{-1,2}; y = Reshape x onnx::Reshape_3");
  expect_sound();
}

static void dynamo_folding_is_an_objection(void **state) {
  describe_dynamo("stored w f32[2]; y = Mul x w",
                  "p_w: PARAMETER target='w'\nb_m: BUFFER target='bn.running_mean'");
  tag("w", "PARAMETER");
  expect_objection("batch norm was folded");

  describe_dynamo("stored w f32[2,2]; stored val_1 f32[2,2]; y = MatMul x val_1",
                  "p_w: PARAMETER target='w'");
  tag("w", "PARAMETER");
  expect_objection("'val_1'");

  describe_dynamo("stored exp f32[]; y = Mul x exp", "p_gain: PARAMETER target='gain'");
  expect_objection("'exp'");
}

static void dynamo_shapes_and_rates_are_no_objection(void **state) {
  describe_dynamo("stored w f32[2]; stored val_1 i64[2]{-1,2}; stored val_2 f32[]{0.5}; "
                  "a = Reshape x val_1; b = Mul a w; y = Dropout b val_2 bool[]{0}",
                  "p_w: PARAMETER target='w'");
  tag("w", "PARAMETER");
  expect_sound();
  expect_weights("w");
}

static void dynamo_merge_is_an_objection_and_a_tie_is_not(void **state) {
  describe_dynamo("stored a f32[2]; h = Mul x a; y = Mul h a",
                  "# inputs\np_a: PARAMETER target='a'\np_b: PARAMETER target='b'");
  tag("a", "PARAMETER");
  APPEND(draft.proto.nodes[0], metadata, entry("pkg.torch.onnx.fx_node", "args = (%p_b_2, %p_a)"));
  expect_sound();
  APPEND(draft.proto.nodes[1], metadata, entry("pkg.torch.onnx.fx_node", "args = (%h, %p_b)"));
  expect_objection("the parameter 'b' was merged");
}

static void dynamo_dropping_a_zero_bias_is_an_objection(void **state) {
  describe_dynamo("stored 0.weight f32[2,2]; y = Gemm x 0.weight",
                  "p_0_weight: PARAMETER target='0.weight'\np_0_bias: PARAMETER target='0.bias'");
  tag("0.weight", "PARAMETER");
  expect_objection("the parameter '0.bias'");
  /* A node that has its source shows that the model never used the bias. */
  APPEND(draft.proto.nodes[0], metadata, entry("pkg.torch.onnx.fx_node", "args = (%p_0_weight,)"));
  expect_sound();
}

static void torchscript_merges_are_split_again(void **state) {
  describe_torchscript("stored scale f32[2]{1,1}; stored bias f32[2]{0,0}; var = Identity scale; "
                       "mean = Identity bias; 5.weight = Identity scale; /alias = Identity bias; "
                       "h m v = " NORM " training_mode=1; k = Mul h 5.weight; "
                       "12 = Identity bias; b = Add /alias 12; y = Add k b");
  expect_sound();
  expect_weights("scale bias (var) (mean) 5.weight");
  assert_ptr_not_equal(graph->weights[4].data, graph->weights[0].data);
  expect_output("f32[2,2]{1,1,7,7}", "f32[2,2]{-0.6,-0.6,0.6,0.6}");

  describe_layers("stored w f32[2]; alias = Identity w; y = Mul x alias");
  expect_sound();
  expect_weights("w");
}

static void suspected_copies_draw_a_remark_and_stay_apart(void **state) {
  static const struct {
    const char *first, *second;
    bool is_suspect;
  } rows[] = {{"f32[2,3]", "f32[2,3]", true},
              {"f32[2,3]", "f32[3,2]{0,3,1,4,2,5}", true},
              {"f32[2,3]", "f32[2,3]{0,1,2,3,4,6}", false},
              {"f32[2,3]", "f32[3,2]", false},
              {"f32[1,2]{0,0}", "f32[1,2]{0,0}", false}};
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    describe_torchscript(
        test_text("stored a %s; stored b %s; y = Relu x", rows[i].first, rows[i].second));
    expect_sound();
    expect_weights("a b");
    expect(has_remark("'a' and 'b' hold the same values") == rows[i].is_suspect, "row %zu", i);
  }
}

static void absent_and_modeless_dropout_draw_remarks(void **state) {
  describe_torchscript("y = Relu x");
  expect_sound();
  assert_true(has_remark("no Dropout node"));
  describe_torchscript("y = Dropout x f32[]{0.5} bool[]{1}");
  expect_sound();
  assert_false(has_remark("Dropout"));
  describe_torchscript("h = Dropout x f32[]{0.5}; y = Dropout h f32[]{0.5} -");
  expect_sound();
  assert_true(has_remark("2 Dropout node(s) have a rate but no training_mode"));
}

/* One step of SGD at rate 1 on x = {1, 1, 7, 7}, towards zeros, and then a vector of two. */
static lk_status train_and_read(const char *extra_switch, const char *name, float *out) {
  static const char *const pairs[][2] = {
      {"loss", "mse"}, {"optimizer", "sgd"}, {"lr", "1"}, {"threads", "1"}};
  lk_world *world = NULL;
  lk_data *data = NULL;
  lk_settings *settings = NULL;
  lk_trainer *trainer = NULL;
  float x[] = {1, 1, 7, 7};
  float zeros[4] = {0};
  expect_ok(lk_world_create(&world));
  expect_ok(lk_data_create(&data));
  expect_ok(lk_data_add_array(data, "x", LK_F32, LK_SHAPE(2, 2), x));
  expect_ok(lk_data_add_array(data, "label", LK_F32, LK_SHAPE(2, 2), zeros));
  expect_ok(lk_settings_create(&settings));
  for (size_t i = 0; i < LK_COUNT(pairs); i++)
    expect_ok(lk_settings_set(settings, pairs[i][0], pairs[i][1]));
  if (extra_switch) expect_ok(lk_settings_set(settings, extra_switch, NULL));
  lk_job job = {.graph = graph, .data = data, .settings = settings};
  lk_status status = lk_trainer_create(world, &job, &trainer);
  if (status == LK_OK) status = lk_trainer_step(trainer);
  if (status == LK_OK) status = lk_trainer_read(trainer, name, out, 2);
  lk_trainer_destroy(trainer);
  lk_settings_destroy(settings);
  lk_data_destroy(data);
  lk_world_destroy(world);
  return status;
}

static void objection_stops_training_unless_as_exported(void **state) {
  float mean[2] = {0};
  describe_torchscript(NORM_WEIGHTS "y = " NORM);
  expect_ok(load());
  expect_refused(train_and_read(NULL, "mean", mean), LK_INVALID, "--as-exported");
  expect_ok(train_and_read("as-exported", "mean", mean));
  expect_near(mean[0], 3, 0);
}

/* The batch's mean is 4, and its unbiased variance 18. */
static void momentum_is_the_share_that_stays(void **state) {
  float values[2] = {0};
  describe_torchscript(NORM_WEIGHTS "y m v = " NORM " training_mode=1 momentum=0.75");
  expect_sound();
  expect_ok(train_and_read(NULL, "mean", values));
  expect_near(values[0], 3.25, 1e-6);
  expect_ok(train_and_read(NULL, "var", values));
  expect_near(values[0], 4.5, 1e-6);
}

/* At w = 1, y = x w + w is 2 and 8, so the gradient is 2 (2 * 2 + 8 * 8) / 4 = 34. */
static void tied_initializer_sums_its_gradients(void **state) {
  float w[2] = {0};
  describe_torchscript("stored w f32[2]{1,1}; h = Mul x w; y = Add h w");
  expect_sound();
  expect_ok(train_and_read(NULL, "w", w));
  expect_near(w[0], 1 - 34, 1e-5);
}

/* ---- Reading ---- */

static void settings_stored_like_weights_are_constants(void **state) {
  describe_layers("stored w f32[2]; stored half f32[2]{0.5,0.5}; stored v f32[2]{2,2}; "
                  "a = Mul x w; scales = Mul half v; b = Resize a - scales; s = Shape b; "
                  "y = Reshape b s");
  expect_sound();
  expect_weights("w");
}

static void paddle_keeps_weights_in_constant_nodes(void **state) {
  describe_layers("fc.w_0 = Constant value=f32[2]; helper.constant.0 = Constant value=f32[2]; "
                  "a = Mul x fc.w_0; y = Add a helper.constant.0");
  expect_sound();
  expect_weights("");
  draft.proto.name = "Model from PaddlePaddle.";
  expect_sound();
  expect_weights("fc.w_0");
}

static void shape_arithmetic_follows_the_batch(void **state) {
  describe("input x f32[?,?]; s = Shape x; n = Gather s i64[]{0}; r = Range i64[]{0} n i64[]{1}; "
           "u = Unsqueeze r i64[1]{1}; c = CastLike u x; y = Add x c; output y f32[?,?]");
  expect_sound();
  expect_output("f32[1,2]", "f32[1,2]");
  expect_output("f32[3,1]", "f32[3,1]{0,2,4}");
}

static void all_missing_ops_are_in_one_message(void **state) {
  describe_layers("a = NonZero x; b = NonZero a; c = com.example:Relu b; d = Relu c; "
                  "e = Constant value_string='text'; f where = Relu d; y = Add e where");
  expect_refused(load(), LK_UNSUPPORTED,
                 "not supported: NonZero, com.example.Relu, Constant with strings or sparse data, "
                 "output 1 of Relu");
  assert_null(graph);
}

static void broken_graphs_are_refused_by_name(void **state) {
  static const char *const rows[][2] = {
      {"y = Relu later; later = Relu x", "nothing before it makes 'later'"},
      {"z = Relu x", "output 'y'"},
      {"y = Relu x; y = Neg x", "two values are named 'y'"},
      {"stored w f32[1]; stored w f32[1]; y = Relu x", "two values are named 'w'"},
      {"y = Constant", "must have one value"},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    describe_layers(rows[i][0]);
    expect_refused(load(), LK_INVALID, rows[i][1]);
  }
  describe_layers("stored w f16[2]; y = Mul x w");
  expect_objection("its weight 'w' holds float16");
  describe_layers("stored w f32[2]; y = Mul x w");
  draft.proto.initializers[0]->dims[0] = 3;
  expect_refused(load(), LK_INVALID, "initializer 'w': its data does not fill [3]");
}

static void opsets_9_to_26_are_read(void **state) {
  describe_layers("y = Relu x");
  for (int opset = 8; opset <= 27; opset++) {
    model.opsets[0]->version = opset;
    if (opset == 8 || opset == 27) {
      expect_refused(load(), LK_UNSUPPORTED,
                     test_text("opset %d, and Lockstep reads 9 to 26", opset));
    } else {
      expect_ok(load());
    }
  }
}

static void listed_elements_are_read_like_raw_ones(void **state) {
  describe_layers("stored w f32[2]; stored n i64[2]; h = Constant value=f16[2]; a = CastLike n x; "
                  "b = CastLike h x; c = Mul x w; d = Add a b; y = Add c d");
  Pb__Tensor *w = draft.proto.initializers[0];
  Pb__Tensor *n = draft.proto.initializers[1];
  Pb__Tensor *h = draft.proto.nodes[0]->attributes[0]->tensor;
  w->has_raw_data = n->has_raw_data = h->has_raw_data = false;
  w->n_float_data = n->n_int64_data = h->n_int32_data = 2;
  w->float_data = (float[]){100, 200};
  n->int64_data = (int64_t[]){-10, 20};
  h->int32_data = (int32_t[]){0x3800, 0xC000}; /* The bits of 0.5 and -2. */
  expect_sound();
  expect_output("f32[1,2]{1,1}", "f32[1,2]{90.5,218}");
  n->n_int64_data = 1;
  expect_refused(load(), LK_INVALID, "does not fill");
}

static lk_mapping small_file(void) {
  describe_torchscript("stored w f32[2,2]; h = Gemm x w transB=1; s = Shape h; y = Reshape h s");
  expect_sound();
  return read_whole(test_path("model.onnx"));
}

static void every_truncation_is_refused(void **state) {
  lk_mapping whole = small_file();
  /* The last field is the opset, so no shorter file has all that it needs. */
  for (size_t bytes = 0; bytes < whole.bytes; bytes++)
    expect_refused(load_bytes(whole.data, bytes), LK_INVALID, "model.onnx");
}

static void flipped_bits_are_refused_or_give_a_valid_graph(void **state) {
  lk_mapping whole = small_file();
  unsigned char *bytes = (unsigned char *)whole.data;
  lk_binding x = {"x", {{LK_F32, LK_SHAPE(3, 2)}, NULL}};
  for (size_t bit = 0; bit < 8 * whole.bytes; bit++) {
    bytes[bit / 8] ^= (unsigned char)LK_BIT(bit % 8);
    lk_graph *step = NULL;
    lk_status status = load_bytes(bytes, whole.bytes);
    if (status == LK_OK) status = lk_specialize(graph, 1, &x, true, test_arena(), &step);
    if (status == LK_OK) expect_ok(lk_graph_verify(step));
    expect(status == LK_OK || status == LK_INVALID || status == LK_UNSUPPORTED, "bit %zu: %s", bit,
           lk_error_message());
    bytes[bit / 8] ^= (unsigned char)LK_BIT(bit % 8);
  }
}

/* ---- External data and saving ---- */

static lk_status load_external(const char *location, const char *offset, const char *length) {
  describe_layers("stored w f32[2]; y = Mul x w");
  Pb__Tensor *w = draft.proto.initializers[0];
  w->has_raw_data = false;
  w->has_data_location = true;
  w->data_location = LK_DATA_IS_EXTERNAL;
  APPEND(w, external_data, entry("location", location));
  if (offset) APPEND(w, external_data, entry("offset", offset));
  if (length) APPEND(w, external_data, entry("length", length));
  return load();
}

static void external_data_is_read_within_its_file_and_folder(void **state) {
  expect_ok(lk_make_folder(test_path("sub")));
  expect_ok(lk_write_file(test_path("sub/w..data"), (float[]){5, 6, 7}, 3 * sizeof(float)));
  expect_ok(load_external("sub/w..data", NULL, NULL));
  expect_output("f32[1,2]{1,1}", "f32[1,2]{5,6}");
  expect_ok(load_external("sub/w..data", "4", "8"));
  expect_output("f32[1,2]{1,1}", "f32[1,2]{6,7}");

  expect_refused(load_external("sub/w..data", "5", NULL), LK_INVALID, "cut short");
  expect_refused(load_external("sub/w..data", "99999999999999999999", NULL), LK_INVALID,
                 "cut short");
  expect_refused(load_external("sub/w..data", "four", NULL), LK_INVALID, "no count of bytes");
  expect_refused(load_external("sub/w..data", "0", "12"), LK_INVALID, "wrong length");
  expect_refused(load_external("absent.data", NULL, NULL), LK_INVALID, "absent.data");
  /* Both paths lead to the test's own file. */
  const char *absolute = test_path("sub/w..data");
  lk_path folder = lk_parent_of(test_path("sub"));
  const char *folder_name = strrchr(folder.text, '/');
  expect_refused(load_external(absolute, NULL, NULL), LK_INVALID, "outside the model's folder");
  expect_refused(load_external(test_text("sub/../..%s/sub/w..data", folder_name), NULL, NULL),
                 LK_INVALID, "outside the model's folder");
}

static void weights_over_the_limit_move_beside_the_model(void **state) {
  describe_torchscript(NORM_WEIGHTS "y = " NORM);
  expect_ok(load());
  save_and_load(LK_FOR_TRAINING, 10000);
  assert_false(lk_exists(test_path("saved.onnx.data")));
  save_and_load(LK_FOR_TRAINING, 0);
  assert_int_equal(read_whole(test_path("saved.onnx.data")).bytes, 8 * sizeof(float));
  expect_output("f32[2,2]{1,1,7,7}", "f32[2,2]{9,19,12,22}");
  expect_ok(lk_remove_tree(test_path("saved.onnx.data")));
  expect_refused(load_file(test_path("saved.onnx")), LK_INVALID, "saved.onnx.data");
}

static void saving_keeps_every_weight_and_its_role(void **state) {
  describe_tagged();
  expect_sound();
  save_and_load(LK_FOR_TRAINING, SIZE_MAX);
  expect_weights("scale bias (mean) (var) (gain)");
  assert_null(graph->objection);
}

static void saving_for_inference_drops_dropout_and_batch_statistics(void **state) {
  describe_torchscript(NORM_WEIGHTS "h m v = " NORM " training_mode=1; "
                                    "y mask = Dropout h f32[]{1} bool[]{1}");
  expect_sound();
  save_and_load(LK_FOR_TRAINING, SIZE_MAX);
  expect_output("f32[2,2]{1,1,7,7}", "f32[2,2]{0,0,0,0}");
  save_and_load(LK_FOR_INFERENCE, SIZE_MAX);
  for (int i = 0; i < graph->node_count; i++)
    expect(graph->nodes[i]->op != &lk_op_constant, "an operand of dropout is left");
  expect_output("f32[2,2]{1,1,7,7}", "f32[2,2]{9,19,12,22}");
}

static void builder_nodes_keep_their_meaning_on_an_old_opset(void **state) {
  describe("input x f32[?,2,2]; h = Relu x; output h f32[?,2,2]");
  model.opsets[0]->version = 11;
  expect_ok(load());
  graph->result_count = 0;
  lk_output(graph, "y", lk_softmax(graph, graph->value_count - 1, 1));
  save_and_load(LK_FOR_TRAINING, SIZE_MAX);
  expect_output("f32[1,2,2]{0,1.0986123,-1,0}", "f32[1,2,2]{0.5,0.75,0.5,0.25}");
}

/* Our reader ignores an attribute's type, but other runtimes refuse a file where it is wrong. Each
 * pattern is the name, the value's field, and field 20 with the type. */
static void attributes_are_written_with_onnx_type_codes(void **state) {
  static const char *const patterns[] = {
      "strides\x40\x02\x40\x03\xA0\x01\x07", "axis\x18\x01\xA0\x01\x02",
      "approximate\x22\x04tanh\xA0\x01\x03", "epsilon\x15\xCD\xCC\xCC\x3D\xA0\x01\x01"};
  expect_ok(lk_graph_create(&graph));
  lk_value x = lk_input(graph, "x", LK_F32, LK_SHAPE(1, 1, 1, 1));
  lk_value one = lk_parameter(graph, "one", LK_SHAPE(1), (lk_init){.mean = 1});
  x = lk_max_pool(graph, x, (lk_window){.size = {1, 1}, .stride = {2, 3}});
  x = lk_gelu_tanh(graph, lk_softmax(graph, x, 1));
  lk_output(graph, "y", lk_layer_norm(graph, x, one, one, 0.1));
  expect_ok(lk_graph_save(graph, LK_FOR_TRAINING, test_path("saved.onnx")));
  lk_mapping file = read_whole(test_path("saved.onnx"));
  for (size_t i = 0; i < LK_COUNT(patterns); i++)
    expect(memmem(file.data, file.bytes, patterns[i], strlen(patterns[i])), "pattern %zu", i);
}

static void output_cannot_take_the_name_of_another_value(void **state) {
  expect_ok(lk_graph_create(&graph));
  lk_value x = lk_input(graph, "x", LK_F32, LK_SHAPE(LK_UNKNOWN));
  lk_output(graph, "x", lk_relu(graph, x));
  expect_refused(lk_graph_save(graph, LK_FOR_TRAINING, test_path("saved.onnx")), LK_INVALID,
                 "the output 'x' has the name of an input");
  assert_false(lk_exists(test_path("saved.onnx")));
}

static double first_loss(const char *replicas) {
  lk_tensor x = tensor_of("f32[7,3,8]");
  lk_world *world = NULL;
  lk_data *data = NULL;
  lk_settings *settings = NULL;
  lk_trainer *trainer = NULL;
  expect_ok(lk_world_create(&world));
  expect_ok(lk_data_create(&data));
  expect_ok(lk_data_add_array(data, "x", LK_F32, x.type.shape, x.data));
  expect_ok(lk_data_add_array(data, "label", LK_F32, x.type.shape, x.data));
  expect_ok(lk_settings_create(&settings));
  expect_ok(lk_settings_set(settings, "loss", "mse"));
  expect_ok(lk_settings_set(settings, "replicas", replicas));
  lk_job job = {.graph = graph, .data = data, .settings = settings};
  expect_ok(lk_trainer_create(world, &job, &trainer));
  expect_ok(lk_trainer_step(trainer));
  double loss = lk_trainer_progress(trainer)->loss;
  lk_trainer_destroy(trainer);
  lk_settings_destroy(settings);
  lk_data_destroy(data);
  lk_world_destroy(world);
  return loss;
}

/* As with learned queries, the batch's size reaches the dropout, but none of its data does. */
static void dropout_of_a_weight_repeated_per_sample_ignores_the_split(void **state) {
  static const char *const orders[] = {"[0,1,2]", "[1,0,2]"};
  for (size_t i = 0; i < LK_COUNT(orders); i++) {
    describe(test_text("input x f32[?,3,8]; stored w f32[1,3,8]; s = Shape x; a = Expand w s;"
                       "b = Transpose a perm=%s; c = Dropout b f32[]{0.5} bool[]{1};"
                       "d = Transpose c perm=%s; y = Mul x d; output y f32[?,3,8]",
                       orders[i], orders[i]));
    expect_sound();
    double whole = first_loss("1");
    expect_near(first_loss("2") / whole, 1, 1e-6);
    expect_near(first_loss("5") / whole, 1, 1e-6);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      MODEL_TEST(without_metadata_all_floats_but_statistics_train),
      MODEL_TEST(dynamo_tags_say_what_trains),
      MODEL_TEST(trainable_list_overrules_the_rest),
      MODEL_TEST(trainable_list_must_name_weights),
      MODEL_TEST(all_norms_in_eval_mode_is_an_objection_and_some_is_not),
      MODEL_TEST(norm_with_extra_outputs_trains_before_opset_14),
      MODEL_TEST(torchscript_folding_is_an_objection),
      MODEL_TEST(dynamo_folding_is_an_objection),
      MODEL_TEST(dynamo_shapes_and_rates_are_no_objection),
      MODEL_TEST(dynamo_merge_is_an_objection_and_a_tie_is_not),
      MODEL_TEST(dynamo_dropping_a_zero_bias_is_an_objection),
      MODEL_TEST(torchscript_merges_are_split_again),
      MODEL_TEST(suspected_copies_draw_a_remark_and_stay_apart),
      MODEL_TEST(absent_and_modeless_dropout_draw_remarks),
      MODEL_TEST(objection_stops_training_unless_as_exported),
      MODEL_TEST(momentum_is_the_share_that_stays),
      MODEL_TEST(tied_initializer_sums_its_gradients),
      MODEL_TEST(settings_stored_like_weights_are_constants),
      MODEL_TEST(paddle_keeps_weights_in_constant_nodes),
      MODEL_TEST(shape_arithmetic_follows_the_batch),
      MODEL_TEST(all_missing_ops_are_in_one_message),
      MODEL_TEST(broken_graphs_are_refused_by_name),
      MODEL_TEST(opsets_9_to_26_are_read),
      MODEL_TEST(listed_elements_are_read_like_raw_ones),
      MODEL_TEST(every_truncation_is_refused),
      MODEL_TEST(flipped_bits_are_refused_or_give_a_valid_graph),
      MODEL_TEST(external_data_is_read_within_its_file_and_folder),
      MODEL_TEST(weights_over_the_limit_move_beside_the_model),
      MODEL_TEST(saving_keeps_every_weight_and_its_role),
      MODEL_TEST(saving_for_inference_drops_dropout_and_batch_statistics),
      MODEL_TEST(builder_nodes_keep_their_meaning_on_an_old_opset),
      MODEL_TEST(attributes_are_written_with_onnx_type_codes),
      MODEL_TEST(output_cannot_take_the_name_of_another_value),
      MODEL_TEST(dropout_of_a_weight_repeated_per_sample_ignores_the_split),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
