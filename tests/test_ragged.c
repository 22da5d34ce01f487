/* Ragged tensors, from the data through to the loss and the predictions. */
#include "tests/support/command.h"
#include "tests/support/models.h"

#include "data/data.h"
#include "ops/ops.h"
#include "trainer/trainer.h"

#define RECIPE " --optimizer sgd --lr 0.2 --batch 7 --steps 9 "

/* ---- The ops' rules, on constants ---- */

static lk_value constant_of(lk_graph *g, const char *text) {
  lk_tensor values = parse_tensor(text);
  return lk_constant(g, values.type.dtype, values.type.shape, values.data);
}

/* Its ops are computed as they are added. */
static lk_graph *folding_graph(void) {
  lk_graph *g = new_graph();
  g->concrete = g->folding = true;
  return g;
}

static lk_ragged ragged_of(lk_graph *g, const char *rows, const char *offsets) {
  lk_ragged plain = {.rows = constant_of(g, rows)};
  return lk_lod_reset(g, plain, constant_of(g, offsets), false);
}

static void expect_folded(const lk_graph *g, lk_value value, const char *text) {
  expect_ok(lk_graph_status(g));
  lk_tensor got = lk_constant_of(g, value);
  lk_tensor want = parse_tensor(text);
  expect_same_tensor(text, &got, &want, 0);
}

static void padding_never_truncates(void **state) {
  lk_graph *g = folding_graph();
  lk_ragged x = ragged_of(g, "f32[3,1]=1,2,3", "i64[3]=0,2,3");
  lk_value zero = lk_scalar(g, LK_F32, 0);
  lk_value lengths = LK_NO_VALUE;
  expect_folded(g, lk_sequence_pad(g, x, zero, LK_LONGEST, &lengths), "f32[2,2,1]=1,2,3,0");
  expect_folded(g, lengths, "i64[2]=2,1");
  lk_ragged five = ragged_of(g, "f32[5,1]=1,2,3,4,5", "i64[2]=0,5");
  expect_folded(g, lk_sequence_pad(g, five, zero, LK_AT_LEAST_LONGEST, NULL),
                "f32[1,6,1]=1,2,3,4,5,0");
  lk_sequence_pad(g, x, zero, 1, NULL);
  expect_refused(lk_graph_status(g), LK_INVALID, "has 2 rows, more than the length 1");
}

static void unpadding_checks_its_lengths(void **state) {
  lk_graph *g = folding_graph();
  lk_value x = constant_of(g, "f32[2,3]=1,2,3,4,5,6");
  lk_ragged rows = lk_sequence_unpad(g, x, constant_of(g, "i64[2]=1,2"));
  expect_folded(g, rows.rows, "f32[3,1]=1,4,5");
  expect_folded(g, rows.offsets[0], "i64[3]=0,1,3");
  lk_sequence_unpad(g, x, constant_of(g, "i64[2]=4,0"));
  expect_refused(lk_graph_status(g), LK_INVALID, "has 4 rows, but must have 0 to 3");
}

static void offsets_must_cover_the_rows(void **state) {
  static const char *const rows[][2] = {{"i64[3]=0,4,5", "end at 5, but there are 6 rows"},
                                        {"i64[2]=1,6", "start at 1"},
                                        {"i64[4]=0,5,4,6", "fall from 5 to 4"},
                                        {"i64[1]=0", "two entries or more"}};
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    lk_graph *g = folding_graph();
    ragged_of(g, "f32[6,1]", rows[i][0]);
    expect_refused(lk_graph_status(g), LK_INVALID, rows[i][1]);
  }
}

static void levels_nest(void **state) {
  lk_graph *g = folding_graph();
  lk_ragged x = ragged_of(g, "f32[3,1]", "i64[3]=0,2,3");
  x.rows = constant_of(g, "f32[6,1]=1,2,3,4,5,6");
  x = lk_lod_reset(g, x, constant_of(g, "i32[4]=0,1,4,6"), true);
  lk_ragged inner = {lk_sequence_pool(g, x, LK_POOL_SUM), 1, {x.offsets[0]}};
  expect_folded(g, lk_sequence_pool(g, inner, LK_POOL_MAX), "f32[2,1]=9,11");
  lk_sequence_pad(g, x, lk_scalar(g, LK_F32, 0), LK_LONGEST, NULL);
  expect_refused(lk_graph_status(g), LK_INVALID, "2 levels");

  g = folding_graph();
  x = ragged_of(g, "f32[6,1]", "i64[3]=0,4,6");
  lk_lod_reset(g, x, constant_of(g, "i64[3]=0,1,6"), true);
  expect_refused(lk_graph_status(g), LK_INVALID, "end at 6, but there are 2");
}

/* ---- Training ---- */

static void expect_same_on_any_split(const lk_graph *g, samples set) {
  static const char *const splits[] = {"--replicas 2", "--replicas 4 --strategy all-reduce"};
  lk_trainer *alone = start_training(g, set, RECIPE, NULL);
  history want = finish_training(alone);
  for (size_t i = 0; i < LK_COUNT(splits); i++) {
    lk_trainer *together = start_training(g, set, test_text(RECIPE "%s", splits[i]), NULL);
    expect_same_losses(finish_training(together), want, 1e-4);
    expect_same_weights(together, alone, tolerance_of(LK_F32));
  }
}

static void ranks_split_by_whole_sequences(void **state) {
  expect_same_on_any_split(sequence_classifier(LK_LONGEST), ragged_tokens(16, 9, false));
  expect_same_on_any_split(sequence_tagger(), ragged_tokens(16, 9, true));
}

/* Unshuffled, the second replica has no rows in step 1, and no replica has any in step 2. */
static samples mostly_empty(bool labels_each_token) {
  samples set = samples_of("i64[9]~0:20", labels_each_token ? "i64[9]~0:2" : "i64[12]~0:2");
  set.offsets = parse_tensor("i32[13]=0,1,3,3,3,3,3,3,3,3,4,8,9");
  return set;
}

static void a_replica_or_a_whole_batch_may_have_no_rows(void **state) {
  const char *options = "--batch 4 --steps 6 --no-shuffle --optimizer sgd --lr 0.1";
  for (int tags = 0; tags < 2; tags++) {
    lk_graph *g = tags ? sequence_tagger() : sequence_classifier(LK_LONGEST);
    lk_trainer *alone = start_training(g, mostly_empty(tags), options, NULL);
    lk_trainer *together =
        start_training(g, mostly_empty(tags), test_text("%s --replicas 2", options), NULL);
    history want = finish_training(alone);
    expect_same_losses(finish_training(together), want, 1e-4);
    expect_same_weights(together, alone, tolerance_of(LK_F32));
  }
}

static void bf16_follows_fp32(void **state) {
  if (!runs_in(LK_BF16)) skip();
  for (int tags = 0; tags < 2; tags++) {
    lk_graph *g = tags ? sequence_tagger() : sequence_classifier(LK_LONGEST);
    samples set = ragged_tokens(16, 9, tags);
    history full = finish_training(start_training(g, set, RECIPE, NULL));
    history low = finish_training(start_training(g, set, RECIPE "--precision bf16", NULL));
    expect(low.losses[0] != full.losses[0], "bf16 was not used");
    expect_same_losses(low, full, tolerance_of(LK_BF16));
  }
}

/* A replica with no rows fills its spare ones with the data's first, which is not in the batch. */
static void spare_rows_move_no_quantized_range(void **state) {
  const char *options = "--batch 4 --steps 3 --no-shuffle --optimizer sgd --lr 0 --quantize int8";
  for (int tags = 0; tags < 2; tags++) {
    lk_graph *g = new_graph();
    lk_ragged x = lk_ragged_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 2));
    x.rows = dense(g, "token", x.rows, 3);
    lk_output(g, "logits", tags ? x.rows : lk_sequence_pool(g, x, LK_POOL_SUM));
    samples set = mostly_empty(tags);
    set.x = parse_tensor("f32[9,2]~-1:1");
    lk_set(&set.x, 0, 50);
    lk_trainer *alone = trained(g, set, options);
    expect_same_weights(trained(g, set, test_text("%s --replicas 4", options)), alone,
                        tolerance_of(LK_F32));
  }
}

static lk_value embedded(lk_graph *g, lk_value tokens) {
  return lk_gather(g, parameter_of(g, "table", "f32[21,3]"), tokens, 0);
}

/* Each row has a label, and the dense twin has a row for each of them. */
static void spare_rows_count_for_nothing(void **state) {
  lk_graph *ragged = new_graph();
  lk_output(ragged, "y",
            embedded(ragged, lk_ragged_input(ragged, "x", LK_I64, LK_SHAPE(LK_UNKNOWN)).rows));
  lk_graph *plain = new_graph();
  lk_output(plain, "y", embedded(plain, lk_input(plain, "x", LK_I64, LK_SHAPE(LK_UNKNOWN))));
  samples set = ragged_tokens(6, 9, true);
  for (int ignores = 0; ignores < 2; ignores++) {
    if (ignores) lk_set(&set.labels, 2, LK_IGNORED_LABEL);
    const char *options = "--batch 1000 --steps 3 --optimizer sgd --lr 1";
    lk_trainer *want = trained(plain, (samples){set.x, set.labels}, options);
    lk_trainer *got = trained(ragged, set, test_text("%s --replicas 2 --accumulate 2", options));
    expect_near(lk_trainer_progress(got)->loss, lk_trainer_progress(want)->loss, 1e-6);
    expect_same_weights(got, want, tolerance_of(LK_F32));
  }
}

static void a_thousand_batches_need_few_plans(void **state) {
  if (tests_on_gpu()) skip(); /* Only the count matters here, and a simulated step is slow. */
  lk_trainer *trainer = trained(sequence_classifier(LK_AT_LEAST_LONGEST),
                                ragged_tokens(8000, 60, false), "--batch 8 --steps 1000");
  const lk_replica *replica = &trainer->engine.replicas[0];
  expect(replica->plan_count <= 12, "it took %d plans", replica->plan_count);
}

static void the_plans_for_exact_lengths_are_bounded(void **state) {
  samples set = ragged_tokens(150, 120, false);
  const char *options = "--batch 1 --optimizer sgd --lr 0.01 --steps";
  lk_trainer *trainer =
      trained(sequence_classifier(LK_LONGEST), set, test_text("%s 150 --replicas 2", options));
  expect(trainer->engine.replicas[1].plan_count == LK_MAX_PLANS, "no plan was evicted");
  expect_same_weights(trainer,
                      trained(sequence_classifier(LK_LONGEST), set, test_text("%s 150", options)),
                      tolerance_of(LK_F32));
}

/* Unshuffled, the last batch has far more rows than memory was reserved for. */
static void the_workspace_grows_for_an_unusual_batch(void **state) {
  samples set = samples_of("i64[404]~0:20", "i64[24]~0:2");
  set.offsets = parse_tensor("i64[25]~0:0");
  for (size_t i = 0; i < lk_size(&set.offsets); i++)
    lk_set(&set.offsets, i, (double)(i <= 20 ? i : 20 + 96 * (i - 20)));
  const char *options = "--batch 4 --steps 12 --no-shuffle --optimizer sgd --lr 0.01";
  lk_trainer *trainer = start_training(sequence_classifier(LK_LONGEST), set, options, NULL);
  size_t reserved = trainer->engine.replicas[0].workspace_bytes;
  history alone = finish_training(trainer);
  expect(trainer->engine.replicas[0].workspace_bytes > reserved, "it did not have to grow");
  trainer = start_training(sequence_classifier(LK_LONGEST), set,
                           test_text("%s --replicas 2", options), NULL);
  expect_same_losses(finish_training(trainer), alone, 1e-4);
}

/* ---- Refusals ---- */

static void expect_job_refused(const lk_graph *g, samples set, const char *part) {
  lk_job job = {.graph = g, .data = data_of(set), .settings = settings_of("--replicas 2")};
  lk_trainer *trainer = NULL;
  expect(lk_trainer_create(test_world(), &job, &trainer) != LK_OK, "it was accepted");
  expect_contains(lk_error_message(), part);
}

static void bad_offsets_are_named_before_step_1(void **state) {
  static const char *const rows[][2] = {
      {"i64[4]=0,3,2,6", "'x.offsets' falls from 3 to 2 at entry 2"},
      {"i64[4]=1,2,3,6", "'x.offsets' starts at 1"},
      {"i64[4]=0,2,3,5", "'x' has 6 rows, but 'x.offsets' ends at 5"},
      {"i64[3]=0,2,6", "'label' has 3 samples, but 'x.offsets' has 2"},
      {"f32[4]=0,2,3,6", "must be a vector of two integers or more"},
      {"i32[4]=0,0,1,6", "has 5 rows, more than the length 4"},
      {NULL, "there is no array 'x.offsets'"},
  };
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    samples set = samples_of("i64[6]~0:20", "i64[3]~0:2");
    if (rows[i][0]) set.offsets = parse_tensor(rows[i][0]);
    expect_job_refused(sequence_classifier(4), set, rows[i][1]);
  }
}

static void what_would_see_the_spare_rows_is_refused(void **state) {
  for (int kind = 0; kind < 3; kind++) {
    lk_graph *g = new_graph();
    lk_ragged x = lk_ragged_input(g, "x", LK_I64, LK_SHAPE(LK_UNKNOWN));
    x.rows = embedded(g, x.rows);
    if (kind == 0) x.rows = add_batch_norm(g, "norm", x.rows);
    if (kind == 1) x.rows = lk_softmax(g, x.rows, 0);
    lk_output(g, "y",
              kind < 2 ? lk_sequence_pool(g, x, LK_POOL_SUM)
                       : lk_sequence_pad(g, x, lk_number(g, x.rows, 0), LK_LONGEST, NULL));
    expect_job_refused(g, ragged_tokens(16, 9, false),
                       kind < 2 ? "combines the rows of a ragged" : "follows the batch's longest");
  }
}

static void a_computed_length_out_of_range_is_an_error(void **state) {
  lk_graph *g = new_graph();
  lk_value tokens = lk_input(g, "x", LK_I64, LK_SHAPE(LK_UNKNOWN, 3));
  lk_value lengths = lk_reduce_max(g, tokens, 1, (int[]){1}, false);
  lk_ragged x = lk_sequence_unpad(g, embedded(g, tokens), lengths);
  lk_output(g, "y", lk_sequence_pool(g, x, LK_POOL_MEAN));
  expect_same_on_any_split(g, samples_of("i64[16,3]~0:3", "i64[16]~0:2"));
  lk_trainer *trainer =
      start_training(g, samples_of("i64[2,3]=1,1,1,0,4,0", "i64[2]=0,0"), "", NULL);
  expect(lk_trainer_step(trainer) != LK_OK, "the step went through");
  expect_contains(lk_error_message(), "has 4 rows, but must have 0 to 3");
}

/* ---- The command ---- */

static void a_ragged_run_resumes_and_predicts(void **state) {
  if (tests_on_gpu()) skip(); /* See cuda/test_parity.c. */
  samples set = ragged_tokens(16, 9, true);
  save_job(sequence_tagger(), set);
  lockstep_output(2, "train @model.onnx --data @data --out @whole" RECIPE);
  lockstep_output(2, "train @model.onnx --data @data --out @halves --stop-after 4" RECIPE);
  lockstep_output(2, "resume @halves");
  expect_same_checkpoint("halves", "whole", 9);

  lk_tensor want = logits_of(WITHOUT_MPIRUN, "@whole");
  lk_tensor got = logits_of(3, "@whole");
  expect(want.type.shape.dims[0] == set.x.type.shape.dims[0], "each token needs a row");
  expect_same_tensor("logits", &got, &want, tolerance_of(LK_F32));
  lk_data *written = data_of((samples){set.x});
  expect_ok(lk_data_add(written, test_path("out.npz")));
  expect_same_tensor("offsets", &lk_find_array(written, "logits.offsets")->tensor, &set.offsets, 0);
}

static void two_ragged_inputs_go_through_every_verb(void **state) {
  if (tests_on_gpu()) skip();
  lk_graph *g = new_graph();
  lk_value table = parameter_of(g, "table", "f32[21,3]");
  lk_value towers[2];
  for (int i = 0; i < 2; i++) {
    lk_ragged x = lk_ragged_input(g, i ? "other" : "x", LK_I64, LK_SHAPE(LK_UNKNOWN));
    x.rows = lk_dropout(g, lk_gather(g, table, x.rows, 0), 0.2);
    x.rows = dense(g, i ? "right" : "left", x.rows, 3);
    towers[i] = lk_sequence_pool(g, x, i ? LK_POOL_MAX : LK_POOL_MEAN);
  }
  lk_output(g, "logits", dense(g, "head", lk_concat(g, 2, towers, 1), 3));
  save_job(g, mostly_empty(false));
  samples other = ragged_tokens(12, 20, false);
  write_npy(test_path("data/other.npy"), &other.x);
  write_npy(test_path("data/other.offsets.npy"), &other.offsets);

  lockstep_output(WITHOUT_MPIRUN, "inspect @model.onnx --data @data --dot @graph.dot");
  lockstep_output(WITHOUT_MPIRUN, "train @model.onnx --data @data --out @run" RECIPE);
  lockstep_output(WITHOUT_MPIRUN,
                  "train @model.onnx --data @data --out @split --replicas 3" RECIPE);
  expect_same_losses(history_of("split"), history_of("run"), 1e-4);
  const char *alone = lockstep_output(WITHOUT_MPIRUN, "eval @run --data @data --json");
  const char *split = lockstep_output(WITHOUT_MPIRUN, "eval @run --data @data --json --replicas 3");
  expect_near(number_in(split, "loss"), number_in(alone, "loss"), 1e-5);
  lockstep_output(WITHOUT_MPIRUN, "export @run -o @trained.onnx");
  lk_tensor want = logits_of(WITHOUT_MPIRUN, "@run");
  lk_tensor got = logits_of(WITHOUT_MPIRUN, "@trained.onnx --replicas 3");
  expect_same_tensor("logits", &got, &want, tolerance_of(LK_F32));
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(padding_never_truncates),
      TEST(unpadding_checks_its_lengths),
      TEST(offsets_must_cover_the_rows),
      TEST(levels_nest),
      TEST(ranks_split_by_whole_sequences),
      TEST(a_replica_or_a_whole_batch_may_have_no_rows),
      TEST(bf16_follows_fp32),
      TEST(spare_rows_move_no_quantized_range),
      TEST(spare_rows_count_for_nothing),
      TEST(a_thousand_batches_need_few_plans),
      TEST(the_plans_for_exact_lengths_are_bounded),
      TEST(the_workspace_grows_for_an_unusual_batch),
      TEST(bad_offsets_are_named_before_step_1),
      TEST(what_would_see_the_spare_rows_is_refused),
      TEST(a_computed_length_out_of_range_is_an_error),
      TEST(a_ragged_run_resumes_and_predicts),
      TEST(two_ragged_inputs_go_through_every_verb),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
