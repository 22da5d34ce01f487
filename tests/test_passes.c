/* The passes change how a graph runs, and never what it computes. */
#include "tests/support/formulas.h"

#include <float.h>
#include <math.h>

/* Holds the fully optimized step, with its gradients, against the plain graph's reference kernels.
 * Returns the ops that ran, each between spaces. */
static const char *check_formula(formula *build, const char *tensors, lk_dtype precision) {
  value_list inputs = parse_tensors(tensors, LK_BF16);
  value_list want = reference_of_formula(build, inputs);
  lk_graph *step = step_of_formula(build, &inputs);
  expect_ok(lk_raise(&step));
  add_gradients(step, &inputs);
  backend_choice choice = {precision, 2, true};
  value_list got = run_compiled(step, &inputs, &choice);
  /* Rounding adds up over the layers. */
  expect_same_values(&got, &want, 4 * tolerance_of(precision));
  expect(choice.slow_kernels == 0, "a slow kernel ran among: %s", choice.ops.text);
  return test_text(" %s ", choice.ops.text);
}

/* ---- Patterns, and near misses ---- */

static lk_value normed(lk_graph *g, const lk_value *x) {
  lk_value ones = lk_expand(g, lk_scalar(g, LK_F32, 1), LK_SHAPE(5));
  return lk_batch_norm(g, x[0], x[1], x[2], ones, ones, 0.1, 1e-5);
}

static lk_value residual_norm(lk_graph *g, const lk_value *x) {
  return lk_relu(g, lk_add(g, x[3], normed(g, x)));
}

static lk_value norm_read_twice(lk_graph *g, const lk_value *x) {
  lk_value y = normed(g, x);
  return lk_mul(g, lk_relu(g, y), y);
}

static lk_value strided_pointwise_conv(lk_graph *g, const lk_value *x) {
  return lk_conv(g, x[0], x[1], x[2], (lk_window){.stride = {2, 2}}, 1);
}

static lk_value padded_pointwise_conv(lk_graph *g, const lk_value *x) {
  return lk_conv(g, x[0], x[1], x[2], (lk_window){.pad_after = {0, 1}}, 1);
}

static lk_value patch_conv(lk_graph *g, const lk_value *x) {
  return lk_conv(g, x[0], x[1], x[2], (lk_window){.stride = {3, 8}}, 1);
}

static lk_value biased_product(lk_graph *g, const lk_value *x) {
  return lk_add(g, lk_matmul(g, x[0], x[1]), x[2]);
}

static lk_value bump(lk_graph *g, const lk_value *x) {
  return lk_mul(g, x[0], lk_exp(g, lk_neg(g, lk_mul(g, x[0], x[0]))));
}

static lk_value plus(lk_graph *g, lk_value x, double number) {
  return lk_add(g, x, lk_number(g, x, number));
}

static lk_value mean_along(lk_graph *g, lk_value x, int axis) {
  return lk_reduce_mean(g, x, 1, &axis, true);
}

static lk_value root_mean(lk_graph *g, lk_value a, lk_value b, int axis) {
  return lk_sqrt(g, plus(g, mean_along(g, lk_mul(g, a, b), axis), 0.25));
}

static lk_value spelled_rms_norm(lk_graph *g, const lk_value *x) {
  lk_value root = root_mean(g, x[0], x[0], -1);
  return lk_mul(g, x[1], lk_mul(g, x[0], lk_div(g, lk_number(g, root, 1), root)));
}

static lk_value scaled_by_another_root(lk_graph *g, const lk_value *x) {
  return lk_div(g, x[0], root_mean(g, x[1], x[1], -1));
}

static lk_value centred_and_normed(lk_graph *g, lk_value x, int mean_axis, int axis) {
  lk_value centred = lk_sub(g, x, mean_along(g, x, mean_axis));
  return lk_div(g, centred, root_mean(g, centred, centred, axis));
}

static lk_value spelled_layer_norm(lk_graph *g, const lk_value *x) {
  return lk_add(g, lk_mul(g, centred_and_normed(g, x[0], -1, -1), x[1]), x[2]);
}

static lk_value norm_of_channels(lk_graph *g, const lk_value *x) {
  return centred_and_normed(g, x[0], 1, 1);
}

/* Only its second half is a norm, so the difference stays. */
static lk_value centred_on_another_axis(lk_graph *g, const lk_value *x) {
  return centred_and_normed(g, x[0], 1, -1);
}

static lk_value normed_in_groups(lk_graph *g, lk_value x, int64_t groups, double scale) {
  lk_value rows = lk_reshape(g, x, LK_SHAPE(LK_SAME_DIM, groups, LK_UNKNOWN));
  lk_value scales = lk_expand(g, lk_number(g, x, scale), LK_SHAPE(lk_dim(g, rows, 2)));
  return lk_reshape(g, lk_layer_norm(g, rows, scales, LK_NO_VALUE, 1e-5), lk_shape_of(g, x));
}

static lk_value group_norm(lk_graph *g, const lk_value *x) {
  return lk_add(g, lk_mul(g, normed_in_groups(g, x[0], 3, 1), x[1]), x[2]);
}

static lk_value group_norm_of_channels_last(lk_graph *g, const lk_value *x) {
  return group_norm(g, (lk_value[]){lk_move_axis(g, x[0], -1, 1), x[1], x[2]});
}

static lk_value groups_across_channels(lk_graph *g, const lk_value *x) {
  return normed_in_groups(g, x[0], 4, 1);
}

static lk_value scaled_within_groups(lk_graph *g, const lk_value *x) {
  return normed_in_groups(g, x[0], 3, 2);
}

static lk_value gated_by_erf(lk_graph *g, lk_value x, double divisor) {
  lk_value gate = plus(g, lk_erf(g, lk_div(g, x, lk_number(g, x, divisor))), 1);
  return lk_scale(g, lk_mul(g, x, gate), 0.5);
}

static lk_value gated_by_tanh(lk_graph *g, lk_value x, double cubed) {
  lk_value cubic = lk_add(g, x, lk_scale(g, lk_mul(g, lk_mul(g, x, x), x), cubed));
  lk_value gate = plus(g, lk_tanh(g, lk_scale(g, cubic, sqrt(2 / M_PI))), 1);
  return lk_mul(g, lk_scale(g, x, 0.5), gate);
}

static lk_value spelled_gelu(lk_graph *g, const lk_value *x) {
  return gated_by_erf(g, x[0], M_SQRT2);
}

static lk_value wider_gelu(lk_graph *g, const lk_value *x) {
  return gated_by_erf(g, x[0], 1.4143);
}

static lk_value spelled_gelu_tanh(lk_graph *g, const lk_value *x) {
  return gated_by_tanh(g, x[0], 0.044715);
}

static lk_value spelled_silu(lk_graph *g, const lk_value *x) {
  return lk_mul(g, lk_sigmoid(g, x[0]), x[0]);
}

static lk_value gated_by_another(lk_graph *g, const lk_value *x) {
  return lk_mul(g, x[0], lk_sigmoid(g, lk_neg(g, x[0])));
}

static lk_value steeper_gelu_tanh(lk_graph *g, const lk_value *x) {
  return gated_by_tanh(g, x[0], 0.045);
}

static lk_value gate_by_slices(lk_graph *g, lk_value x, int64_t second_start) {
  lk_value first = lk_slice(g, x, 1, 0, 3, 1);
  return lk_mul(g, lk_tanh(g, first), lk_slice(g, x, 1, second_start, second_start + 3, 1));
}

static lk_value halves(lk_graph *g, const lk_value *x) {
  return gate_by_slices(g, x[0], 3);
}

static lk_value overlapping_halves(lk_graph *g, const lk_value *x) {
  return gate_by_slices(g, x[0], 2);
}

static lk_value recurrence(lk_graph *g, const lk_value *x) {
  lk_value state = x[0];
  for (int step = 0; step < 5; step++)
    state = lk_tanh(g, lk_linear(g, state, x[1], LK_NO_VALUE));
  return state;
}

static void patterns_fire_and_near_misses_do_not(void **state) {
  static const char image[] = "f32[3,5,4,4] f32[5] f32[5] f32[3,5,4,4]";
  static const char pixels[] = "f32[2,5,7,7] f32[6,5,1,1] f32[6]";
  static const struct {
    formula *build;
    const char *inputs, *op;
    bool runs;
  } rows[] = {
      {residual_norm, image, " relu ", false},
      {residual_norm, image, " add ", false},
      {norm_read_twice, image, " relu ", true},
      {strided_pointwise_conv, pixels, " conv ", false},
      {padded_pointwise_conv, pixels, " conv ", true},
      {patch_conv, "f32[2,3,6,24] f32[5,3,3,8] f32[5]", " conv ", false},
      {patch_conv, "f32[2,3,6,25] f32[5,3,3,8] f32[5]", " conv ", true},
      {patch_conv, "f32[2,3,6,24] f32[5,3,2,8] f32[5]", " conv ", true},
      {biased_product, "f32[2,4,4] f32[4,4] f32[4]", " add ", false},
      {biased_product, "f32[2,4,4] f32[4,4] f32[2,4,4]", " add ", false},
      {biased_product, "f32[2,4,4] f32[4,4] f32[4,1]", " add ", true},
      {bump, "f32[3,37]", " neg ", false},
      {spelled_rms_norm, "f32[3,4,9] f32[9]", " layer_norm_grad ", true},
      {spelled_rms_norm, "f32[3,4,9] f32[9]", " mul ", false},
      {spelled_rms_norm, "f32[3,4,9] f32[4,9]", " mul ", true},
      {scaled_by_another_root, "f32[3,9] f32[3,9]", " layer_norm ", false},
      {spelled_layer_norm, "f32[3,4,9] f32[9] f32[9]", " sum ", false},
      {norm_of_channels, "f32[3,9,4]", " sum ", false},
      {centred_on_another_axis, "f32[3,4,9]", " sum ", true},
      {group_norm, "f32[2,6,5,4] f32[6,1,1] f32[6,1,1]", " mul ", false},
      {group_norm, "f32[2,6,5,4] f32[6,1,1] f32[6,1,1]", " add ", false},
      {group_norm, "f32[2,6,6,4] f32[6,1] f32[6,1,1]", " layer_norm ", false},
      {group_norm_of_channels_last, "f32[5,19,21,21] f32[21,1,1] f32[21,1,1]", " layer_norm ",
       false},
      {group_norm, "f32[2,6,5,4] f32[1] f32[]", " add ", false},
      {groups_across_channels, "f32[2,6,5,4]", " group_norm ", false},
      {scaled_within_groups, "f32[2,6,5,4]", " group_norm ", false},
      {spelled_gelu, "f32[3,37]", " gelu_grad ", true},
      {wider_gelu, "f32[3,37]", " gelu_grad ", false},
      {spelled_gelu_tanh, "f32[3,37]", " gelu_tanh_grad ", true},
      {spelled_silu, "f32[3,37]", " silu_grad ", true},
      {gated_by_another, "f32[3,37]", " silu_grad ", false},
      {steeper_gelu_tanh, "f32[3,37]", " gelu_tanh_grad ", false},
      {halves, "f32[4,6]", " unslice ", false},
      {halves, "f32[4,7]", " unslice ", true},
      {overlapping_halves, "f32[4,6]", " unslice ", true},
      {recurrence, "f32[3,5] f32[5,5]~-0.5:0.5", " concat ", true},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    const char *ops = check_formula(rows[i].build, rows[i].inputs, LK_F32);
    if (runs_in(LK_BF16)) ops = check_formula(rows[i].build, rows[i].inputs, LK_BF16);
    bool is_expanded = tests_on_gpu() && (rows[i].build == group_norm ||
                                          rows[i].build == group_norm_of_channels_last);
    expect(is_expanded || (strstr(ops, rows[i].op) != NULL) == rows[i].runs, "row %zu ran:%s", i,
           ops);
  }
}

static lk_value long_recurrence(lk_graph *g, const lk_value *x) {
  lk_value hidden = x[0];
  for (int step = 0; step < 5; step++)
    hidden = lk_tanh(g, lk_add(g, lk_matmul(g, hidden, x[1]), x[0]));
  return hidden;
}

static void a_recurrence_packs_its_weights_once(void **state) {
  const lk_dtype precisions[] = {LK_F32, LK_BF16};
  for (size_t i = 0; i < LK_COUNT(precisions); i++) {
    if (tested_panel_form(precisions[i]).width == 0) continue;
    const char *ops =
        check_formula(long_recurrence, "f32[9,192] f32[192,192]~-0.06:0.06", precisions[i]);
    expect(strstr(ops, " pack_panels panel_gemm tanh panel_gemm "), "it ran:%s", ops);
    ops = check_formula(long_recurrence, "f32[9,70] f32[70,70]~-0.1:0.1", precisions[i]);
    expect(!strstr(ops, " pack_panels "), "it ran:%s", ops);
  }
}

static lk_value row_dots(lk_graph *g, const lk_value *x) {
  return lk_sum_axes(g, lk_mul(g, x[0], x[1]), LK_BIT(1), 1);
}

static lk_value shares_of_rows(lk_graph *g, const lk_value *x) {
  lk_value terms = lk_exp(g, x[0]);
  return lk_div(g, terms, lk_sum_axes(g, terms, LK_BIT(1), 1));
}

static void a_reduction_takes_over_a_chain_that_it_alone_reads(void **state) {
  /* Rows of several runs of tiles, which the threads share. */
  const char *ops = check_formula(row_dots, "f32[1,270000]~0:1 f32[1,270000]~0:1", LK_F32);
  expect(strstr(ops, " reduce_chain ") == ops, "it ran:%s", ops);
  ops = check_formula(shares_of_rows, "f32[3,37]", LK_F32);
  expect(strstr(ops, " exp sum div ") == ops, "it ran:%s", ops);
}

/* The filter says how many groups there are. */
static lk_value normed_conv(lk_graph *g, const lk_value *x) {
  int pad = (int)lk_dim(g, x[1], 2) / 2;
  lk_window window = {.pad_before = {pad, pad}, .pad_after = {pad, pad}};
  lk_value y = lk_conv(g, x[0], x[1], x[2], window, (int)(lk_dim(g, x[0], 1) / lk_dim(g, x[1], 1)));
  lk_value ones = lk_expand(g, lk_scalar(g, LK_F32, 1), LK_SHAPE(lk_dim(g, y, 1)));
  return lk_batch_norm(g, y, ones, ones, ones, ones, 0.1, 1e-5);
}

/* Squares of values near 1000 would leave fp32 nothing of their variance. */
static void a_convolution_takes_its_moments_despite_a_large_mean(void **state) {
  static const struct {
    const char *inputs, *op;
  } rows[] = {
      {"f32[2,16,15,13] f32[21,16,1,1] f32[21]~999:1001", "gemm_with_moments"},
      {"f32[2,16,15,13] f32[16,16,3,3] f32[16]~999:1001", "conv_with_moments"},
      {"f32[2,21,15,13] f32[21,1,5,5] f32[21]~999:1001", "conv_with_moments"},
      {"f32[2,3,15,13] f32[16,3,5,5] f32[16]~999:1001", "channel_moments"},
  };
  const double rounding_at_1000 = 1000 * FLT_EPSILON;
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    value_list inputs = parse_tensors(rows[i].inputs, LK_F32);
    value_list want = reference_of_formula(normed_conv, inputs);
    lk_graph *step = step_of_formula(normed_conv, &inputs);
    expect_ok(lk_raise(&step));
    backend_choice choice = {LK_F32, 2, true};
    value_list got = run_compiled(step, &inputs, &choice);
    expect_same_tensor("y", &got.items[0].tensor, &want.items[0].tensor, 2 * rounding_at_1000);
    bool has_own_products = tested_panel_form(LK_F32).width > 0;
    if (has_own_products) expect_contains(choice.ops.text, rows[i].op);
  }
}

/* The kernel first measures each group from its first element. */
static void group_norm_survives_a_far_first_element(void **state) {
  value_list inputs = parse_tensors("f32[1,3,200,200]~999:1001 f32[3,1,1] f32[3,1,1]", LK_F32);
  lk_set(&inputs.items[0].tensor, 0, 0);
  value_list want = reference_of_formula(group_norm, inputs);
  lk_graph *step = step_of_formula(group_norm, &inputs);
  expect_ok(lk_raise(&step));
  value_list got = run_compiled(step, &inputs, &(backend_choice){LK_F32, 1});
  expect_same_tensor("y", &got.items[0].tensor, &want.items[0].tensor, tolerance_of(LK_F32));
}

/* ---- Lanes ---- */

static lk_handle touching(lk_lane lane, bool writes, size_t begin, size_t end) {
  lk_access *access = test_memory(1, sizeof *access);
  *access = (lk_access){true, writes, LK_WORKSPACE, begin, {begin, end}};
  return (lk_handle){.kind = LK_LAUNCH, .lane = lane, .access_count = 1, .accesses = access};
}

static void lanes_wait_only_for_what_they_touch(void **state) {
  lk_handle handles[] = {
      touching(LK_LANE_COMPUTE, true, 0, 8),        touching(LK_LANE_COMPUTE, true, 8, 16),
      touching(LK_LANE_COMMUNICATION, false, 0, 8), touching(LK_LANE_COMPUTE, false, 0, 8),
      touching(LK_LANE_COMPUTE, true, 4, 12),       touching(LK_LANE_COMPUTE, true, 0, 8),
  };
  lk_order_lanes(handles, LK_COUNT(handles));
  assert_int_equal(handles[2].waits[LK_LANE_COMPUTE], handles[0].event);
  assert_int_equal(handles[4].waits[LK_LANE_COMMUNICATION], handles[2].event);
  expect(handles[0].event != LK_NO_EVENT && handles[2].event != LK_NO_EVENT, "an event is missing");
  assert_int_equal(handles[1].event, LK_NO_EVENT);
  assert_int_equal(handles[3].waits[LK_LANE_COMMUNICATION], LK_NO_EVENT);
  assert_int_equal(handles[5].waits[LK_LANE_COMMUNICATION], LK_NO_EVENT);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(patterns_fire_and_near_misses_do_not),
      TEST(a_recurrence_packs_its_weights_once),
      TEST(a_reduction_takes_over_a_chain_that_it_alone_reads),
      TEST(a_convolution_takes_its_moments_despite_a_large_mean),
      TEST(group_norm_survives_a_far_first_element),
      TEST(lanes_wait_only_for_what_they_touch),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
