/* Logits that are taken a chunk of rows at a time. */
#include "tests/support/formulas.h"
#include "tests/support/training.h"

#include "trainer/trainer.h"

enum { SAMPLES = 3, LENGTH = 25, ROWS = SAMPLES * LENGTH, CLASSES = 1027 };

/* x holds the features, the weight, a bias and the labels. */
#define HEAD(weight, bias) "f32[3,25,4] f32[" weight "] f32[" bias "] i64[3,25]~0:1026"

static lk_value flat_labels(lk_graph *g, const lk_value *x) {
  lk_value labels = lk_reshape(g, x[3], LK_SHAPE(ROWS));
  lk_value is_ignored = lk_less(g, labels, lk_scalar(g, LK_I64, 300));
  return lk_where(g, is_ignored, lk_scalar(g, LK_I64, LK_IGNORED_LABEL), labels);
}

static lk_value losses_of(lk_graph *g, lk_value logits, const lk_value *x) {
  logits = lk_flatten(g, logits, 2);
  return lk_cross_entropy(g, logits, flat_labels(g, x), 0.125);
}

static lk_value biased(lk_graph *g, const lk_value *x) {
  return losses_of(g, lk_linear(g, x[0], x[1], x[2]), x);
}

static lk_value untransposed(lk_graph *g, const lk_value *x) {
  return losses_of(g, lk_matmul(g, x[0], x[1]), x);
}

static lk_value tied(lk_graph *g, const lk_value *x) {
  lk_value features = lk_mul(g, x[0], lk_gather(g, x[1], x[3], 0));
  return losses_of(g, lk_linear(g, features, x[1], LK_NO_VALUE), x);
}

/* As a model's own loss is lowered: classes on axis 1, and a count that comes after the sum. */
static lk_value own_mean(lk_graph *g, const lk_value *x) {
  lk_value logits = lk_move_axis(g, lk_linear(g, x[0], x[1], x[2]), 2, 1);
  lk_value sum = lk_reduce_sum(g, losses_of(g, lk_move_axis(g, logits, 1, 2), x), 0, NULL, false);
  lk_value counts = lk_less(g, lk_scalar(g, LK_I64, -1), flat_labels(g, x));
  return lk_div(g, sum, lk_reduce_sum(g, lk_cast(g, counts, LK_F32), 0, NULL, false));
}

static lk_value two_heads(lk_graph *g, const lk_value *x) {
  lk_value first = biased(g, x);
  return lk_add(g, first, biased(g, (lk_value[]){lk_tanh(g, x[0]), x[1], x[2], x[3]}));
}

static lk_value weighted_by_itself(lk_graph *g, const lk_value *x) {
  lk_value losses = biased(g, x);
  return lk_mul(g, losses, losses);
}

static lk_value with_penalty(lk_graph *g, const lk_value *x) {
  lk_value logits = lk_linear(g, x[0], x[1], x[2]);
  lk_value losses = losses_of(g, logits, x);
  return lk_add(g, losses, lk_reduce_mean(g, logits, 0, NULL, false));
}

static lk_value with_rows_turned(lk_graph *g, const lk_value *x) {
  return losses_of(g, lk_move_axis(g, lk_linear(g, x[0], x[1], x[2]), 0, 1), x);
}

static lk_value with_two_biases(lk_graph *g, const lk_value *x) {
  return losses_of(g, lk_add(g, lk_linear(g, x[0], x[1], x[2]), x[2]), x);
}

static int count_in(const lk_text *ops, const char *name) {
  int count = 0;
  for (char **word = split_words(ops->text); *word; word++)
    count += strcmp(*word, name) == 0;
  return count;
}

/* Returns how many cross-entropies ran. */
static int check_chunks(lk_graph *step, const value_list *inputs, lk_chunking least) {
  value_list want = run_reference(step, inputs);
  expect_ok(lk_chunk_logits(&step, least));
  backend_choice choice = {0};
  for (int is_low = tests_on_gpu(); is_low <= runs_in(LK_BF16); is_low++) {
    choice = (backend_choice){is_low ? LK_BF16 : LK_F32, 2, true};
    value_list got = run_compiled(step, inputs, &choice);
    expect_same_values(&got, &want, 4 * tolerance_of(choice.precision));
  }
  return count_in(&choice.ops, "cross_entropy");
}

static void heads_are_cut_and_near_misses_are_not(void **state) {
  static const struct {
    formula *build;
    const char *inputs;
    lk_chunking least;
    int chunks;
  } rows[] = {
      {biased, HEAD("1027,4", "1027"), {25, 1}, 3},
      {biased, HEAD("1027,4", "1,1,1027"), {1, (int64_t)30 * CLASSES}, 2},
      {untransposed, HEAD("4,1027", "1"), {25, 1}, 3},
      {tied, HEAD("1027,4", "1"), {25, 1}, 3},
      {own_mean, HEAD("1027,4", "1027"), {25, 1}, 3},
      {two_heads, HEAD("1027,4", "1027"), {25, 1}, 6},
      {biased, HEAD("1027,4", "1027"), {25, 1, 64}, 3},
      {biased, HEAD("1027,4", "1027"), {38, 1, 8}, 1},
      {untransposed, HEAD("4,1027", "1"), {25, 1, 64}, 3},
      {tied, HEAD("1027,4", "1"), {25, 1, 64}, 3},
      {biased, HEAD("1027,4", "1027"), {38, 1}, 1},
      {biased, HEAD("1027,4", "1027"), {1, (int64_t)38 * CLASSES}, 1},
      {biased, HEAD("1027,4", "25,1027"), {25, 1}, 1},
      {weighted_by_itself, HEAD("1027,4", "1027"), {25, 1}, 1},
      {with_penalty, HEAD("1027,4", "1027"), {25, 1}, 1},
      {with_rows_turned, HEAD("1027,4", "1027"), {25, 1}, 1},
      {with_two_biases, HEAD("1027,4", "1027"), {25, 1}, 1},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    value_list inputs = parse_tensors(rows[i].inputs, LK_BF16);
    lk_graph *step = step_of_formula(rows[i].build, &inputs);
    add_gradients(step, &inputs);
    int chunks = check_chunks(step, &inputs, rows[i].least);
    expect(chunks == rows[i].chunks, "row %zu ran in %d chunks", i, chunks);
  }
}

/* The bias makes one class win, which is the label of most rows. */
static void scoring_is_cut_unless_the_logits_are_fetched(void **state) {
  value_list inputs = parse_tensors(HEAD("1027,4", "1027") " i64[75]", LK_BF16);
  const lk_tensor *bias = &inputs.items[2].tensor;
  lk_set(bias, 7, 64);
  for (size_t row = 0; row < ROWS; row++)
    lk_set(&inputs.items[4].tensor, row, row % 4 ? 7 : 8);
  for (int fetches = 0; fetches < 2; fetches++) {
    lk_graph *g = new_graph();
    lk_value x[MOST_VALUES];
    add_inputs(g, &inputs, x);
    lk_value logits = lk_reshape(g, lk_linear(g, x[0], x[1], x[2]), LK_SHAPE(ROWS, CLASSES));
    lk_output(g, "hits", lk_emit(g, &lk_op_is_top_class, NULL, LK_INPUTS(logits, x[4])));
    lk_output(g, "losses", lk_cross_entropy(g, logits, x[4], 0));
    if (fetches) lk_output(g, "logits", logits);
    value_list own = inputs;
    lk_graph *step = specialized(g, &own);
    assert_int_equal(check_chunks(step, &own, (lk_chunking){25, 1}), fetches ? 1 : 3);
    assert_int_equal(check_chunks(step, &own, (lk_chunking){25, 1, 64}), fetches ? 1 : 3);
  }
}

/* ---- At the sizes where a trainer cuts ---- */

enum { VOCABULARY = 4096, CONTEXT = 2048 };

/* It learns to repeat its input, by a loss of its own. Chunks swap that loss's two collectives. */
static lk_graph *echo(void) {
  lk_graph *g = new_graph();
  lk_value ids = lk_input(g, "x", LK_I64, LK_SHAPE(LK_UNKNOWN, CONTEXT));
  lk_value table = lk_parameter(g, "table", LK_SHAPE(VOCABULARY, 4), (lk_init){.deviation = 1});
  lk_value bias = lk_parameter(g, "bias", LK_SHAPE(VOCABULARY), (lk_init){0});
  lk_value logits = lk_linear(g, lk_gather(g, table, ids, 0), table, bias);
  logits = lk_reshape(g, logits, LK_SHAPE(LK_UNKNOWN, VOCABULARY));
  lk_value labels = lk_reshape(g, ids, LK_SHAPE(LK_UNKNOWN));
  lk_value sum = lk_reduce_sum(g, lk_cross_entropy(g, logits, labels, 0), 0, NULL, false);
  lk_value counts = lk_cast(g, lk_less(g, lk_scalar(g, LK_I64, 99), labels), LK_F32);
  lk_output(g, "loss", lk_div(g, sum, lk_reduce_sum(g, counts, 0, NULL, false)));
  return g;
}

static size_t workspace_of(const lk_trainer *trainer) {
  return trainer->engine.replicas[0].plans[0].plan->workspace_bytes;
}

/* Of two replicas, only the first has rows for two chunks. With four, one is idle. */
static void replicas_agree_whichever_of_them_cut(void **state) {
  if (tests_on_gpu()) skip();
#define RECIPE                                                                                     \
  "--batch 3 --steps 2 --loss model --optimizer sgd --lr 9 --precision fp32 --bucket-mb 0 "        \
  "--strategy all-reduce "
  samples set = samples_of("i64[3,2048]~0:4095", NULL);
  lk_trainer *whole = trained(echo(), set, RECIPE "--replicas 4");
  assert_int_equal(launches_of(whole, &lk_op_cross_entropy), 1);
  for (int replicas = 1; replicas <= 2; replicas++) {
    lk_trainer *cut = trained(echo(), set, test_text(RECIPE "--replicas %d", replicas));
    assert_int_equal(launches_of(cut, &lk_op_cross_entropy), 4 - replicas);
    expect_same_weights(cut, whole, 1e-5);
    expect(workspace_of(cut) < workspace_of(whole) / 4 * 5, "%zu bytes, against %zu for one sample",
           workspace_of(cut), workspace_of(whole));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(heads_are_cut_and_near_misses_are_not),
      TEST(scoring_is_cut_unless_the_logits_are_fetched),
      TEST(replicas_agree_whichever_of_them_cut),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
