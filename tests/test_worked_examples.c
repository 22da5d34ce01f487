/* What tests/op_cases.c cannot express: shapes with unknown dims, gradients worked by hand, errors
 * at run time, and the builders that are made of several ops. */
#include "tests/support/training.h"

typedef lk_value formula(lk_graph *g, const lk_value *x);

#define FORMULA(name, expression)                                                                  \
  static lk_value name(lk_graph *g, const lk_value *x) {                                           \
    return expression;                                                                             \
  }

static const lk_window threes = {.size = {1, 3}, .stride = {1, 2}};
static const lk_window halves = {.size = {2, 2}, .stride = {2, 2}, .same_padding = true};
static const lk_window fours = {
    .size = {1, 4}, .stride = {1, 4}, .pad_before = {0, 2}, .pad_after = {0, 2}, .ceil_mode = true};
static const lk_window global = {.size = {1, 1}, .pad_before = {3, 3}, .adaptive = true};

FORMULA(mean_of_all, lk_reduce_mean(g, x[0], 0, NULL, false))
FORMULA(mean_on_0, lk_reduce_mean(g, x[0], 1, (int[]){0}, false))
FORMULA(mean_on_1, lk_reduce_mean(g, x[0], 1, (int[]){1}, false))
FORMULA(mean_on_2, lk_reduce_mean(g, x[0], 1, (int[]){2}, false))
FORMULA(mean_on_last, lk_reduce_mean(g, x[0], 1, (int[]){-1}, false))
FORMULA(mean_as_float, mean_of_all(g, (lk_value[]){lk_cast(g, x[0], LK_F32)}))
FORMULA(max_on_last, lk_reduce_max(g, x[0], 1, (int[]){-1}, false))
FORMULA(max_as_int32, lk_cast(g, max_on_last(g, x), LK_I32))
FORMULA(max_of_threes, lk_max_pool(g, x[0], threes))
FORMULA(max_of_halves, lk_max_pool(g, x[0], halves))
FORMULA(max_of_fours, lk_max_pool(g, x[0], fours))
FORMULA(mean_of_fours, lk_average_pool(g, x[0], fours))
FORMULA(global_mean, lk_average_pool(g, x[0], global))
FORMULA(backwards, lk_slice(g, x[0], 0, 4, -100, -2))
FORMULA(second_row, lk_squeeze(g, lk_slice(g, x[0], 0, 1, 2, 1), 1, (int[]){0}))
FORMULA(later_rows, lk_squeeze(g, lk_slice(g, x[0], 0, 1, INT64_MAX, 1), 1, (int[]){0}))
FORMULA(similarity, lk_cosine_similarity(g, x[0], x[1]))
FORMULA(product, lk_matmul(g, x[0], x[1]))
FORMULA(join_on_1, lk_concat(g, 2, x, 1))
FORMULA(join_nothing, lk_concat(g, 0, x, 0))
FORMULA(squeeze_1, lk_squeeze(g, x[0], 1, (int[]){1}))
FORMULA(top_two, lk_top_k(g, x[0], 2, NULL))
FORMULA(top_five, lk_top_k(g, x[0], 5, NULL))
FORMULA(top_none, lk_top_k(g, x[0], 0, NULL))
FORMULA(sum, lk_add(g, x[0], x[1]))
FORMULA(sum_at_1, lk_add(g, x[0], lk_align(g, x[1], 1, 3)))
FORMULA(sum_at_right, lk_add(g, x[0], lk_align(g, x[1], -1, 3)))
FORMULA(sum_at_minus_2, lk_add(g, x[0], lk_align(g, x[1], -2, 3)))
FORMULA(difference_at_0, lk_sub(g, lk_align(g, x[0], 0, 2), x[1]))
FORMULA(constant_minus, lk_sub(g, lk_constant(g, LK_F32, LK_SHAPE(2), (float[]){10, 20}), x[0]))
FORMULA(minus_constant, lk_sub(g, x[0], lk_constant(g, LK_F32, LK_SHAPE(2), (float[]){10, 20})))
FORMULA(floored, lk_floor_divide(g, x[0], x[1]))
FORMULA(truncated, lk_div(g, x[0], x[1]))
FORMULA(modulo, lk_mod(g, x[0], x[1]))
FORMULA(c_remainder, lk_fmod(g, x[0], x[1]))
FORMULA(inverse_modulo, lk_div(g, lk_scalar(g, LK_F32, 1), modulo(g, x)))
FORMULA(rows_at, lk_gather(g, x[0], x[1], 0))

static lk_graph *model_of(formula *build, const value_list *inputs) {
  lk_graph *g = new_graph();
  lk_value ids[MOST_VALUES] = {LK_NO_VALUE};
  add_inputs(g, inputs, ids);
  lk_graph_scope(g, "subject");
  lk_output(g, "y", build(g, ids));
  return g;
}

/* ---- Shapes. A dim of -1 is unknown. ---- */

static void shapes_are_checked_as_far_as_they_are_known(void **state) {
  static const struct {
    formula *build;
    const char *inputs;
    const char *result; /* A shape, or a part of the refusal. */
  } rows[] = {
      {mean_on_1, "f32[2,-1,4]", "[2,4]"},
      {mean_on_2, "f32[2,-1,4]", "[2,?]"},
      {mean_on_2, "f32[2,-1]", "axis 2 is outside rank 2"},
      {max_of_halves, "f32[-1,-1,-1,5]", "[?,?,?,3]"},
      {global_mean, "f32[2,3,-1,-1]", "[2,3,1,1]"},
      {backwards, "f32[-1,3]", "[?,3]"},
      {later_rows, "f32[3,2]", "axis 0 of [2,2] is not 1"},
      {product, "f32[-1,2,3] f32[3,4]", "[?,2,4]"},
      {product, "f32[2,-1] f32[3,4]", "[2,4]"},
      {join_on_1, "f32[-1,3] f32[2,4]", "[2,7]"},
      {join_on_1, "f32[2,-1] f32[2,4]", "[2,?]"},
      {join_on_1, "f32[2,-1] f32[2,20]", "[2,?]"},
      {join_on_1, "f32[2,3] f32[2]", "each part must be"},
      {join_on_1, "f32[2,3] i64[2,3]", "each part must be"},
      {join_nothing, "f32[2]", "node 'subject' (concat)"},
      {squeeze_1, "f32[1,-1,1]", "[1,1]"},
      {squeeze_1, "f32[1,3,1]", "node 'subject' (squeeze): axis 1 of [1,3,1] is not 1"},
      {top_five, "f32[3,-1]", "[3,5]"},
      {top_five, "f32[4]", "k is 5"},
      {top_none, "f32[4]", "k is 0"},
      {similarity, "f32[-1,3] f32[1,-1]", "[?,1]"},
      {similarity, "f32[2,3] f32[2,4]", "the right operand"},
      {similarity, "f32[2,3] f32[2,3,1]", "the right operand"},
      {sum, "f32[-1,1,1] f32[5,0,-1]", "[5,0,?]"},
      {sum_at_1, "f32[2,3,4] f32[3]", "[2,3,4]"},
      {sum_at_1, "f32[2,3,4] f32[-1]", "[2,3,4]"},
      {sum_at_1, "f32[2,3,4] f32[2,3,4]", "does not fit from axis 1"},
      {sum_at_right, "f32[2,3,4] f32[3]", "[2,3,4] and [3] do not broadcast"},
      {sum_at_minus_2, "f32[2,3,4] f32[3]", "does not fit from axis -2"},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    value_list inputs = parse_tensors(rows[i].inputs, LK_F32);
    const lk_graph *g = model_of(rows[i].build, &inputs);
    if (strstr(rows[i].result, " ")) {
      expect_refused(lk_graph_status(g), LK_INVALID, rows[i].result);
      continue;
    }
    expect_ok(lk_graph_status(g));
    assert_string_equal(LK_SHOW(lk_info(g, g->results[0].value)->type.shape), rows[i].result);
  }
}

static void sizes_that_overflow_are_refused(void **state) {
  lk_graph *g = new_graph();
  lk_value rows = lk_input(g, "rows", LK_F32, LK_SHAPE((int64_t)1 << 40, 1));
  lk_add(g, rows, lk_input(g, "columns", LK_F32, LK_SHAPE((int64_t)1 << 40)));
  expect_refused(lk_graph_status(g), LK_INVALID, "[1099511627776,1099511627776]");
}

static void shapes_are_checked_again_with_real_sizes(void **state) {
  static const struct {
    formula *build;
    const char *declared, *good, *bad, *refusal;
  } rows[] = {
      {product, "f32[2,-1] f32[3,4]", "f32[2,3] f32[3,4]", "f32[2,5] f32[3,4]",
       "inner dims differ"},
      {squeeze_1, "f32[2,-1]", "f32[2,1]", "f32[2,3]", "is not 1"},
      {top_five, "f32[-1]", "f32[5]", "f32[4]", "k is 5"},
      {join_on_1, "f32[-1,3] f32[2,4]", "f32[2,3] f32[2,4]", "f32[3,3] f32[2,4]", "each part"},
      {sum, "f32[-1] f32[3]", "f32[1] f32[3]", "f32[2] f32[3]", "do not broadcast"},
      {max_of_threes, "f32[1,1,1,-1]", "f32[1,1,1,3]", "f32[1,1,1,2]", "does not fit"},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    value_list declared = parse_tensors(rows[i].declared, LK_F32);
    value_list good = parse_tensors(rows[i].good, LK_F32);
    value_list bad = parse_tensors(rows[i].bad, LK_F32);
    const lk_graph *model = model_of(rows[i].build, &declared);
    lk_graph *step = specialized(model, &good);
    expect_refused(lk_specialize(model, bad.count, bad.items, true, test_arena(), &step),
                   LK_INVALID, rows[i].refusal);
    expect_contains(lk_error_message(), "node 'subject'");
  }
}

/* ---- Values and gradients ---- */

/* `results` has the output, and with a `seed` for its gradient, each float input's after it. */
static void check_results(const lk_graph *model, const char *tensors, const char *seed,
                          const char *results) {
  value_list inputs = parse_tensors(tensors, LK_F32);
  value_list want = parse_tensors(results, LK_F32);
  lk_graph *step = specialized(model, &inputs);
  if (seed) {
    add_gradients(step, &inputs);
    inputs.items[inputs.count - 1].tensor = parse_tensor(seed);
  }
  value_list exact = run_reference(step, &inputs);
  value_list got = run_compiled(step, &inputs, &(backend_choice){LK_F32, 1, true});
  expect_same_values(&exact, &want, tolerance_of(LK_F32));
  expect_same_values(&got, &want, tolerance_of(LK_F32));
  expect(got.items[0].tensor.type.dtype == want.items[0].tensor.type.dtype, "the type differs");
}

#define SIGNS "i32[4]=-7,7,-7,-2147483648 i32[4]=2,-2,-2,-1"
#define NINE "f32[1,1,1,9]=1,2,3,4,5,6,7,8,9"

static void values_and_gradients_are_as_worked_by_hand(void **state) {
  // clang-format off
  static const struct {
    formula *build;
    const char *inputs, *seed, *results;
  } rows[] = {
      {mean_on_last, "f32[2,3]=1,2,3,4,5,9", "f32[2]=3,6", "f32[2]=2,6 f32[2,3]=1,1,1,2,2,2"},
      {mean_on_0, "f32[0,2]", NULL, "f32[2]=nan,nan"},
      {mean_on_last, "f32[2,2]=1,nan,1,2", NULL, "f32[2]=nan,1.5"},
      {mean_as_float, "i64[2]=1,2", NULL, "f32[]=1.5"},
      {max_as_int32, "f32[2]=-3.5,2.75", NULL, "i32[]=2"},
      {max_on_last, "f32[3]=3,1,3", "f32[]=1", "f32[]=3 f32[3]=0.5,0,0.5"},
      {max_on_last, "f32[2,2]=1,nan,1,2", "f32[2]=1,1", "f32[2]=nan,2 f32[2,2]=nan,nan,0,1"},
      {max_of_threes, "f32[1,1,1,5]=1,0,7,7,2", "f32[1,1,1,2]=1,2", "f32[1,1,1,2]=7,7 f32[1,1,1,5]=0,0,3,0,0"},
      {max_of_threes, "f32[1,1,1,5]=9,nan,1,2,3", NULL, "f32[1,1,1,2]=nan,3"},
      {max_of_fours, NINE, "f32[1,1,1,3]=2,4,3", "f32[1,1,1,3]=2,6,9 f32[1,1,1,9]=0,2,0,0,0,4,0,0,3"},
      {mean_of_fours, NINE, "f32[1,1,1,3]=2,8,9", "f32[1,1,1,3]=1.5,4.5,8 f32[1,1,1,9]=1,1,2,2,2,2,3,3,3"},
      {global_mean, "f32[1,1,2,2]=1,2,3,6", "f32[1,1,1,1]=4", "f32[1,1,1,1]=3 f32[1,1,2,2]=1,1,1,1"},
      {backwards, "f32[5]=0,1,2,3,4", "f32[3]=1,2,3", "f32[3]=4,2,0 f32[5]=3,0,2,0,1"},
      {second_row, "f32[2,2]=1,2,3,4", "f32[2]=5,6", "f32[2]=3,4 f32[2,2]=0,0,5,6"},
      {similarity, "f32[1,2]=3,4 f32[1,2]=4,3", "f32[1,1]=1", "f32[1,1]=0.96 f32[1,2]=0.0448,-0.0336 f32[1,2]=-0.0336,0.0448"},
      {similarity, "f32[2,2]=3,4,3,4 f32[1,2]=4,3", "f32[2,1]=1,1",
       "f32[2,1]=0.96,0.96 f32[2,2]=0.0448,-0.0336,0.0448,-0.0336 f32[1,2]=-0.0672,0.0896"},
      {similarity, "f32[1,2]=0,0 f32[1,2]=4,3", NULL, "f32[1,1]=0"},
      {product, "f32[2]=1,2 f32[2]=3,4", "f32[]=1", "f32[]=11 f32[2]=3,4 f32[2]=1,2"},
      {join_on_1, "f32[1,0] f32[1,2]=1,2", "f32[1,2]=3,4", "f32[1,2]=1,2 f32[1,0] f32[1,2]=3,4"},
      {top_two, "f32[4]=1,3,3,2", "f32[2]=5,7", "f32[2]=3,3 f32[4]=0,5,7,0"},
      {difference_at_0, "f32[2]=10,20 f32[2,2]=1,2,3,4", "f32[2,2]=1,2,3,4", "f32[2,2]=9,8,17,16 f32[2]=3,7 f32[2,2]=-1,-2,-3,-4"},
      {constant_minus, "f32[2,2]=1,2,3,4", NULL, "f32[2,2]=9,18,7,16"},
      {minus_constant, "f32[2,2]=1,2,3,4", NULL, "f32[2,2]=-9,-18,-7,-16"},
      {floored, SIGNS, NULL, "i32[4]=-4,-4,3,-2147483648"},
      {modulo, SIGNS, NULL, "i32[4]=1,-1,-1,0"},
      {truncated, SIGNS, NULL, "i32[4]=-3,-3,3,-2147483648"},
      {c_remainder, SIGNS, NULL, "i32[4]=-1,1,-1,0"},
      {c_remainder, "i64[]=-9223372036854775808 i64[]=-1", NULL, "i64[]=0"},
      {floored, "i8[2]=-128,-7 i8[2]=-1,2", NULL, "i8[2]=-128,-4"},
      {modulo, "u8[2]=200,7 u8[2]=255,4", NULL, "u8[2]=200,3"},
      {inverse_modulo, "f32[2]=4,-4 f32[2]=-2,2", NULL, "f32[2]=-inf,inf"}, /* The zero has b's sign. */
      {modulo, "f32[]=-7 f32[]=2", "f32[]=3", "f32[]=1 f32[]=3 f32[]=12"},
      {floored, "f32[]=-7 f32[]=2", "f32[]=3", "f32[]=-4 f32[]=0 f32[]=0"},
  };
  // clang-format on
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    value_list inputs = parse_tensors(rows[i].inputs, LK_F32);
    check_results(model_of(rows[i].build, &inputs), rows[i].inputs, rows[i].seed, rows[i].results);
  }
}

static void one_graph_pads_each_size_anew(void **state) {
  value_list declared = parse_tensors("f32[1,1,-1,-1]", LK_F32);
  const lk_graph *model = model_of(max_of_halves, &declared);
  check_results(model, "f32[1,1,1,1]=-1", NULL, "f32[1,1,1,1]=-1");
  check_results(model, "f32[1,1,1,4]=1,2,3,4", NULL, "f32[1,1,1,2]=2,4");
  check_results(model, "f32[1,1,3,2]=-1,-2,-3,-4,-5,-6", NULL, "f32[1,1,2,1]=-1,-5");
}

static void a_half_slice_survives_saving(void **state) {
  value_list inputs = parse_tensors("f16[5]=0,1,2,3,4", LK_F32);
  lk_graph *loaded = NULL;
  expect_ok(lk_graph_save(model_of(backwards, &inputs), LK_FOR_TRAINING, test_path("slice.onnx")));
  expect_ok(lk_graph_load(test_path("slice.onnx"), &loaded));
  check_results(loaded, "f16[5]=0,1,2,3,4", NULL, "f16[3]=4,2,0");
  lk_graph_destroy(loaded);
}

/* ---- Errors that only the data shows ---- */

static void zero_divisors_and_bad_indices_are_errors(void **state) {
  static const struct {
    formula *build;
    const char *x, *error;
  } rows[] = {
      {floored, "i64[3,1]=1,0,2", "divided by zero"},
      {floored, "i32[3,1]=1,2,0", "divided by zero"},
      {modulo, "i64[3,1]=0,1,2", "divided by zero"},
      {modulo, "u8[3,1]=1,0,2", "divided by zero"},
      {truncated, "i32[3,1]=1,0,2", "divided by zero"},
      {c_remainder, "i8[3,1]=1,0,2", "divided by zero"},
      {rows_at, "i64[3,1]=0,-2,1", "index -4 is outside an axis of 3"},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    samples set = samples_of(rows[i].x, NULL);
    lk_dtype dtype = set.x.type.dtype;
    lk_graph *g = new_graph();
    lk_value operands[] = {lk_expand(g, lk_scalar(g, dtype, 7), LK_SHAPE(3, 1, 1)), LK_NO_VALUE};
    if (rows[i].build != rows_at) operands[0] = lk_scalar(g, dtype, 7);
    /* Computed, so that no check of the data sees it beforehand. */
    lk_value x = lk_input(g, "x", dtype, LK_SHAPE(LK_UNKNOWN, 1));
    operands[1] = lk_add(g, x, x);
    lk_output(g, "y", rows[i].build(g, operands));
    expect_refused(lk_predict(test_world(), g, data_of(set), settings_of(""), test_path("y.npz")),
                   LK_INVALID, rows[i].error);
    expect(!lk_exists(test_path("y.npz")), "a result was written");
    clean_up(state);
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(shapes_are_checked_as_far_as_they_are_known),
      TEST(sizes_that_overflow_are_refused),
      TEST(shapes_are_checked_again_with_real_sizes),
      TEST(values_and_gradients_are_as_worked_by_hand),
      TEST(one_graph_pads_each_size_anew),
      TEST(a_half_slice_survives_saving),
      TEST(zero_divisors_and_bad_indices_are_errors),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
