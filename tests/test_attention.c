/* Attention as exporters spell it: what becomes one op, and that it computes the same. */
#include "tests/support/formulas.h"
#include "tests/support/training.h"

#include "ops/attention.h"

#include <float.h>
#include <math.h>

enum masking {
  OPEN,
  CAUSAL,
  PEEKING,      /* A constant mask that is not quite causal. */
  ADDED,        /* x[3] is added. */
  PADDED,       /* 0 or `fill` is added, as the sample's entries of x[3] show a key or hide it. */
  FILLED,       /* The keys that they hide get `fill` for a score. */
  FILLED_FIRST, /* The same, before the scale. */
};

/* x holds q, k and v, and then what the mask needs. */
typedef struct spelling {
  const char *inputs;
  const char *op; /* What it must become, or NULL if it must stay as it is. */
  enum masking masking;
  double fill;
  bool is_also_causal, guards, shows_weights, drops_scores, tiles_heads, merges_batch;
  double rate;
} spelling;

static const spelling *current;

static lk_value fill_unless(lk_graph *g, lk_value shown, lk_value x, double fill) {
  return lk_where(g, shown, x, lk_scalar(g, LK_F32, fill));
}

static lk_value triangle(lk_graph *g, lk_value scores, int64_t diagonal) {
  lk_value shown = lk_lower_triangle(g, lk_dim(g, scores, -2), lk_dim(g, scores, -1), diagonal);
  return fill_unless(g, shown, scores, -INFINITY);
}

/* x[3] holds each sample's first key, and the one after its last. */
static lk_value real_keys(lk_graph *g, const lk_value *x) {
  int64_t keys = lk_dim(g, x[1], -2);
  int64_t *numbers = test_memory((size_t)keys, sizeof *numbers);
  for (int64_t i = 0; i < keys; i++)
    numbers[i] = i;
  lk_value places = lk_constant(g, LK_I64, LK_SHAPE(keys), numbers);
  lk_value is_early = lk_less(g, places, lk_slice(g, x[3], -1, 0, 1, 1));
  lk_value is_in_time = lk_less(g, places, lk_slice(g, x[3], -1, 1, 2, 1));
  return lk_where(g, is_early, lk_scalar(g, LK_BOOL, 0), is_in_time);
}

static lk_value with_all_heads(lk_graph *g, lk_value x, lk_value q) {
  int64_t own = lk_dim(g, x, -3);
  if (lk_rank_of(g, x) != 4 || own == 1) return x;
  if (!current->tiles_heads) return lk_repeat_heads(g, x, lk_dim(g, q, 1));
  lk_shape shape = lk_shape_of(g, x);
  x = lk_reshape(g, x, LK_SHAPE(shape.dims[0], 1, own, shape.dims[2], shape.dims[3]));
  shape.dims[1] = lk_dim(g, q, 1);
  return lk_reshape(g, lk_expand(g, x, LK_SHAPE(shape.dims[1] / own, 1, 1, 1)), shape);
}

static lk_value product_of(lk_graph *g, const lk_value *x) {
  lk_value k = with_all_heads(g, x[1], x[0]);
  if (!current->merges_batch) return lk_matmul(g, x[0], lk_move_axis(g, k, -2, -1));
  lk_shape shape = lk_shape_of(g, k);
  k = lk_move_axis(g, lk_reshape(g, k, LK_SHAPE(LK_UNKNOWN, shape.dims[2], shape.dims[3])), 1, 2);
  k = lk_reshape(g, k, LK_SHAPE(shape.dims[0], shape.dims[1], shape.dims[3], shape.dims[2]));
  return lk_matmul(g, x[0], k);
}

static lk_value scores_of(lk_graph *g, const lk_value *x) {
  enum masking masking = current->masking;
  lk_value scores = product_of(g, x);
  if (masking == FILLED_FIRST) scores = fill_unless(g, real_keys(g, x), scores, current->fill);
  scores = lk_div(g, scores, lk_scalar(g, LK_F32, 4));
  if (masking == CAUSAL || masking == PEEKING) scores = triangle(g, scores, masking == PEEKING);
  if (masking == ADDED) scores = lk_add(g, x[3], scores);
  if (masking == FILLED) scores = fill_unless(g, real_keys(g, x), scores, current->fill);
  if (masking == PADDED) {
    lk_value shown = real_keys(g, x);
    scores = lk_add(g, scores, fill_unless(g, shown, lk_scalar(g, LK_F32, 0), current->fill));
  }
  if (current->is_also_causal) scores = triangle(g, scores, 0);
  return current->drops_scores ? lk_dropout(g, scores, 0.25) : scores;
}

static lk_value mixed_by(lk_graph *g, lk_value weights, const lk_value *x) {
  weights = lk_dropout(g, weights, current->rate);
  lk_value y = lk_matmul(g, weights, with_all_heads(g, x[2], x[0]));
  return current->shows_weights ? lk_concat(g, 2, (lk_value[]){y, weights}, -1) : y;
}

static lk_value spelled(lk_graph *g, const lk_value *x) {
  lk_value weights = lk_softmax(g, scores_of(g, x), -1);
  if (!current->guards) return mixed_by(g, weights, x);
  lk_value is_number = lk_equal(g, weights, weights);
  lk_value is_nan = lk_equal(g, is_number, lk_scalar(g, LK_BOOL, 0));
  return mixed_by(g, lk_where(g, is_nan, lk_scalar(g, LK_F32, 0), weights), x);
}

/* What PyTorch means by its guard. Taken literally, that has a gradient of NaN. */
static lk_value meant(lk_graph *g, const lk_value *x) {
  lk_value scores = scores_of(g, x);
  if (!current->guards) return mixed_by(g, lk_softmax(g, scores, -1), x);
  lk_value largest = lk_reduce_max(g, lk_detach(g, scores), 1, (int[]){-1}, true);
  lk_value sees = lk_less(g, lk_scalar(g, LK_F32, -INFINITY), largest);
  lk_value weights = lk_softmax(g, fill_unless(g, sees, scores, 0), -1);
  return mixed_by(g, fill_unless(g, sees, weights, 0), x);
}

#define SMALL "f32[2,3,5,8] f32[2,3,5,8] f32[2,3,5,8]"
#define GROUPED "f32[2,6,5,8] f32[2,2,5,8] f32[2,2,5,8]"
/* The second sample has no keys at all. */
#define ONE_EMPTY SMALL " i64[2,1,1,2]=1,4,0,0"
/* Blocks of queries reach all keys, some, and none. */
#define LONG "f32[3,2,133,8] f32[3,1,133,8] f32[3,1,133,8] i64[3,1,1,2]=0,133,0,37,70,101"
#define PLAIN "attention"
#define GENERAL "general_attention"

static const spelling spellings[] = {
    {SMALL, PLAIN},
    {SMALL, PLAIN, CAUSAL},
    {SMALL, PLAIN, CAUSAL, .guards = true, .merges_batch = true},
    {"f32[6,5,8] f32[6,7,8] f32[6,7,8]", PLAIN},
    {SMALL, GENERAL, PEEKING},
    {SMALL, GENERAL, CAUSAL, .rate = 0.25},
    {SMALL " f32[5,5]", GENERAL, ADDED, .rate = 0.5},
    {SMALL " f32[3,5,1]", GENERAL, ADDED, .is_also_causal = true},
    {"f32[6,5,8] f32[6,7,8] f32[6,7,8] f32[6,1,7]", GENERAL, ADDED, .rate = 0.25},
    {ONE_EMPTY, GENERAL, PADDED, -INFINITY, .guards = true, .rate = 0.25},
    {ONE_EMPTY, GENERAL, PADDED, -FLT_MAX},
    {ONE_EMPTY, GENERAL, PADDED, -1e9},
    {ONE_EMPTY, GENERAL, FILLED, -INFINITY, .guards = true},
    {ONE_EMPTY, GENERAL, FILLED, -1e9},
    {ONE_EMPTY, GENERAL, FILLED_FIRST, -1e20},
    {LONG, GENERAL, PADDED, -INFINITY, .is_also_causal = true, .guards = true, .rate = 0.25},
    {LONG, GENERAL, PADDED, -FLT_MAX, .is_also_causal = true},
    {LONG, GENERAL, FILLED, -INFINITY},
    {GROUPED, GENERAL, CAUSAL, .merges_batch = true},
    {GROUPED, GENERAL, .rate = 0.25},
    /* Heads that take turns are no group. */
    {GROUPED, PLAIN, .tiles_heads = true},
    {"f32[2,6,5,8] f32[2,2,5,8] f32[2,3,5,8]", PLAIN},
    {SMALL, NULL, .shows_weights = true},
    {SMALL, NULL, .shows_weights = true, .rate = 0.25},
    {SMALL, NULL, .drops_scores = true},
    {ONE_EMPTY, NULL, FILLED, -2},
    {ONE_EMPTY, NULL, FILLED, -1e3, .is_also_causal = true},
    {ONE_EMPTY, NULL, PADDED, -INFINITY, .guards = true, .shows_weights = true},
    /* The mask is larger than the scores. */
    {"f32[1,3,5,8] f32[1,3,5,8] f32[2,3,5,8] f32[2,1,5,5]", NULL, ADDED},
};

static const char *fused_op(const lk_graph *step) {
  for (int i = 0; i < step->node_count; i++)
    if (step->nodes[i]->op == &lk_op_attention || step->nodes[i]->op == &lk_op_general_attention)
      return step->nodes[i]->op->name;
  return "nothing";
}

static void patterns_fire_and_near_misses_do_not(void **state) {
  for (current = spellings; current < spellings + LK_COUNT(spellings); current++) {
    value_list inputs = parse_tensors(current->inputs, LK_BF16);
    lk_graph *step = step_of_formula(spelled, &inputs);
    expect_ok(lk_raise(&step));
    expect(strcmp(fused_op(step), current->op ? current->op : "nothing") == 0, "row %td became %s",
           current - spellings, fused_op(step));
  }
}

/* A backend that has no kernel runs the expansions. */
static void fused_and_expanded_match_the_spelling(void **state) {
  for (current = spellings; current < spellings + LK_COUNT(spellings); current++) {
    value_list inputs = parse_tensors(current->inputs, LK_BF16);
    value_list want = reference_of_formula(meant, inputs);
    lk_graph *step = step_of_formula(spelled, &inputs);
    expect_ok(lk_raise(&step));
    add_gradients(step, &inputs);
    for (int expands = 0; expands <= !tests_on_gpu(); expands++) {
      if (expands) expect_ok(lk_expand_op(&step, &lk_op_general_attention));
      if (expands) expect_ok(lk_expand_op(&step, &lk_op_general_attention_grad));
      for (int is_low = tests_on_gpu(); is_low <= runs_in(LK_BF16); is_low++) {
        backend_choice choice = {is_low ? LK_BF16 : LK_F32, 4, true};
        value_list got = run_compiled(step, &inputs, &choice);
        int worst = 0;
        double gap = gap_between(&got, &want, &worst);
        expect(gap <= 4 * tolerance_of(choice.precision) && choice.slow_kernels == 0,
               "row %td in %s: '%s' is off by %g. It ran: %s", current - spellings,
               lk_dtype_name(choice.precision), want.items[worst].name, gap, choice.ops.text);
        if (current->op && !expands && !tests_on_gpu())
          expect_contains(choice.ops.text, test_text("%s_grad", current->op));
      }
    }
  }
}

/* A GPU must not lose its fused kernels to a form that it lacks. */
static void shared_heads_expand_to_plain_attention(void **state) {
  static const spelling grouped = {GROUPED, GENERAL, CAUSAL};
  current = &grouped;
  value_list inputs = parse_tensors(current->inputs, LK_BF16);
  lk_graph *step = step_of_formula(spelled, &inputs);
  expect_ok(lk_raise(&step));
  expect_ok(lk_expand_op(&step, &lk_op_general_attention));
  assert_string_equal(fused_op(step), PLAIN);
}

static lk_value with_learned_bias(lk_graph *g, const lk_value *x) {
  lk_value bias = lk_parameter(g, "bias", LK_SHAPE(5, 5), (lk_init){0});
  return spelled(g, (lk_value[]){x[0], x[1], x[2], lk_neg(g, bias)});
}

static void a_learned_mask_is_fused_only_outside_training(void **state) {
  static const spelling added = {SMALL, NULL, ADDED};
  current = &added;
  for (int trains = 0; trains < 2; trains++) {
    value_list inputs = parse_tensors(current->inputs, LK_BF16);
    lk_graph *step = step_of_formula(with_learned_bias, &inputs);
    step->training = trains;
    expect_ok(lk_raise(&step));
    assert_string_equal(fused_op(step), trains ? "nothing" : GENERAL);
  }
}

/* Keys whose first feature is negative count as padding. */
static lk_graph *self_attention(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 2, 5, 8));
  lk_value q = lk_matmul(g, x, lk_parameter(g, "w", LK_SHAPE(8, 8), (lk_init){.deviation = 0.3}));
  lk_value keys = lk_transpose(g, x, 4, (int[]){0, 1, 3, 2});
  lk_value shown = lk_less(g, lk_scalar(g, LK_F32, 0), lk_slice(g, keys, 2, 0, 1, 1));
  lk_value weights = lk_softmax(g, fill_unless(g, shown, lk_matmul(g, q, keys), -1e9), -1);
  lk_output(g, "y", lk_matmul(g, lk_dropout(g, weights, 0.5), x));
  return g;
}

static void dropped_weights_follow_the_sample(void **state) {
#define RECIPE "--batch 7 --steps 4 --loss mse --optimizer sgd --lr 0.5 --precision fp32 "
  samples set = samples_of("f32[9,2,5,8]", "f32[9,2,5,8]");
  lk_trainer *alone = trained(self_attention(), set, RECIPE);
  assert_int_equal(launches_of(alone, &lk_op_general_attention_grad), !tests_on_gpu());
  expect_same_weights(trained(self_attention(), set, RECIPE "--accumulate 2"), alone, 1e-5);
  if (tests_on_gpu()) return;
  expect_same_weights(trained(self_attention(), set, RECIPE "--replicas 3"), alone, 1e-5);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(patterns_fire_and_near_misses_do_not),
      TEST(fused_and_expanded_match_the_spelling),
      TEST(shared_heads_expand_to_plain_attention),
      TEST(dropped_weights_follow_the_sample),
      TEST(a_learned_mask_is_fused_only_outside_training),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
