/* Trainers that a frontend feeds, and what it can fetch from them. */
#include "tests/support/command.h"
#include "tests/support/evaluate.h"
#include "tests/support/faults.h"
#include "tests/support/models.h"
#include "trainer/trainer.h"

#include <math.h>

enum { BATCH = 6, STEPS = 5, SAMPLES = BATCH * STEPS - 2 };
static const char recipe[] = "--optimizer sgd --lr 0.1 --momentum 0.9 --no-shuffle --batch 6";
static lk_world *world;

static lk_tensor rows_of(lk_tensor array, lk_range rows) {
  size_t row_bytes = lk_type_bytes(&array.type) / (size_t)array.type.shape.dims[0];
  array.type.shape.dims[0] = (int64_t)lk_range_size(rows);
  array.data = (char *)array.data + rows.begin * row_bytes;
  return array;
}

static samples slice_of(samples set, lk_range range) {
  samples part = {.labels = rows_of(set.labels, range)};
  if (set.offsets.data) {
    lk_tensor offsets = rows_of(set.offsets, (lk_range){range.begin, range.end + 1});
    range =
        (lk_range){(size_t)lk_get(&offsets, 0), (size_t)lk_get(&offsets, lk_size(&offsets) - 1)};
    part.offsets = (lk_tensor){offsets.type, test_memory(lk_type_bytes(&offsets.type), 1)};
    for (size_t i = 0; i < lk_size(&offsets); i++)
      lk_set(&part.offsets, i, lk_get(&offsets, i) - (double)range.begin);
  }
  part.x = rows_of(set.x, range);
  return part;
}

static lk_range batch_at(int64_t step) {
  return (lk_range){(size_t)step * BATCH, (size_t)LK_MIN((step + 1) * BATCH, SAMPLES)};
}

static void release_trainer(void *trainer) {
  lk_trainer_destroy(trainer);
}

static lk_trainer *created(lk_world *within, lk_job job, const char *options) {
  lk_trainer *trainer = NULL;
  job.settings = settings_of(options);
  expect_ok(lk_trainer_create(within, &job, &trainer));
  release_later(release_trainer, trainer);
  return trainer;
}

static lk_trainer *fed(const lk_graph *graph, samples example, const char *options) {
  return created(world, (lk_job){graph, data_of(example), .feeding = LK_WHOLE_BATCHES}, options);
}

static void release_world(void *alone) {
  lk_world_destroy(alone);
}

static lk_trainer *on_data_set(lk_job job, samples set, const char *options) {
  lk_world *alone = NULL;
  expect_ok(lk_world_create_alone(&alone));
  release_later(release_world, alone);
  job.data = data_of(set);
  job.feeding = LK_FROM_DATA;
  return created(alone, job, options);
}

static lk_tensor fetched(const lk_trainer *trainer, const char *name) {
  lk_array_view view;
  expect_ok(lk_trainer_fetch(trainer, name, &view));
  return (lk_tensor){{view.dtype, view.shape}, (void *)view.elements};
}

typedef lk_range dealer(lk_range batch);

static lk_range all_of_it(lk_range batch) {
  return batch;
}

static lk_range even_share(lk_range batch) {
  lk_batch own = lk_batch_part((lk_batch){0, batch}, lk_world_rank(world), lk_world_size(world));
  return own.places;
}

static lk_range one_and_none_and_the_rest(lk_range batch) {
  if (lk_world_size(world) == 1) return batch;
  size_t cuts[] = {batch.begin, batch.begin + 1, batch.begin + 1, batch.end};
  return (lk_range){cuts[lk_world_rank(world)], cuts[lk_world_rank(world) + 1]};
}

static void compare_with_data_set(const lk_graph *graph, samples set, dealer *deal,
                                  const char *options) {
  const char *fetches[] = {"logits", "head.weight.grad", NULL};
  lk_job job = {graph, data_of(slice_of(set, deal(batch_at(0)))), .fetches = fetches,
                .feeding = deal == all_of_it ? LK_WHOLE_BATCHES : LK_OWN_SHARES};
  lk_trainer *want = on_data_set(job, set, test_text("%s %s", recipe, options));
  lk_trainer *got = created(world, job, test_text("%s %s", recipe, options));
  for (int step = 0; step < STEPS; step++) {
    expect_ok(lk_trainer_step(want));
    expect_ok(lk_trainer_feed(got, data_of(slice_of(set, deal(batch_at(step))))));
    expect_near(got->progress.loss, want->progress.loss, 1e-5);
    assert_int_equal(got->progress.samples, want->progress.samples);
    lk_tensor a = fetched(got, fetches[1]);
    lk_tensor b = fetched(want, fetches[1]);
    expect_same_tensor(fetches[1], &a, &b, 1e-4);
    lk_range all = {0, lk_range_size(batch_at(step))};
    a = fetched(got, "logits");
    b = rows_of(fetched(want, "logits"), deal == all_of_it ? even_share(all) : deal(all));
    expect_same_tensor("logits", &a, &b, 1e-4);
  }
}

static void fed_batches_train_like_a_data_set(void **state) {
  dealer *dealers[] = {all_of_it, even_share, one_and_none_and_the_rest};
  for (size_t i = 0; i < LK_COUNT(dealers); i++) {
    compare_with_data_set(residual_net(lk_gelu), labelled_images(SAMPLES), dealers[i], "");
    compare_with_data_set(sequence_classifier(9), ragged_tokens(SAMPLES, 9, false), dealers[i], "");
  }
  compare_with_data_set(residual_net(lk_gelu), labelled_images(SAMPLES), even_share,
                        "--accumulate 2");
  compare_with_data_set(residual_net(lk_gelu), labelled_images(SAMPLES), even_share,
                        "--replicas 2");
}

/* y = the sum of w x over any count of positions. */
static lk_graph *weighted_sum(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, LK_UNKNOWN));
  lk_value w = parameter_of(g, "w", "f32[1]=2");
  lk_graph_scope(g, "products");
  lk_value products = lk_mul(g, x, w);
  lk_graph_scope(g, "sum");
  lk_output(g, "y", lk_reduce_sum(g, products, 1, (int[]){1}, true));
  lk_output(g, "negative", lk_neg(g, x));
  return g;
}

static samples ones(int64_t count, int64_t length) {
  return (samples){random_tensor((lk_type){LK_F32, LK_SHAPE(count, length)}, 1, 1, 0),
                   random_tensor((lk_type){LK_F32, LK_SHAPE(count)}, 0, 0, 0)};
}

static void ranks_with_other_batches_are_named(void **state) {
  if (lk_world_size(world) == 1) skip();
  lk_trainer *trainer = fed(weighted_sum(), ones(3, 2), "--loss mse");
  samples own = ones(3, 2);
  lk_set(&own.x, 0, lk_world_rank(world));
  expect_refused(lk_trainer_feed(trainer, data_of(own)), LK_INVALID, "rank 1 differs");
  trainer = created(world, (lk_job){weighted_sum(), data_of(own), .feeding = LK_OWN_SHARES},
                    "--loss mse");
  expect_refused(lk_trainer_feed(trainer, data_of(ones(3, 2 + lk_world_rank(world)))), LK_INVALID,
                 "pad them alike");
  expect_ok(lk_trainer_feed(trainer, data_of(own)));
}

static void a_share_must_have_its_own_labels(void **state) {
  if (lk_world_size(world) == 1) skip();
  samples own = ones(2, 2);
  lk_job job = {weighted_sum(), data_of(own), .feeding = LK_OWN_SHARES};
  lk_trainer *trainer = created(world, job, "--loss mse");
  own.labels = ones(1 + lk_world_rank(world), 2).labels;
  expect_refused(lk_trainer_feed(trainer, data_of(own)), LK_INVALID,
                 "'label' has 1 rows on rank 0");
}

static lk_graph *doubled_sequences(void) {
  lk_graph *g = new_graph();
  lk_ragged x = lk_ragged_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 1));
  lk_value w = parameter_of(g, "w", "f32[1]=2");
  lk_value zero = lk_scalar(g, LK_F32, 0);
  lk_graph_scope(g, "rows");
  x.rows = lk_mul(g, x.rows, w);
  lk_graph_scope(g, "padded");
  lk_value padded = lk_sequence_pad(g, x, zero, LK_LONGEST, NULL);
  lk_graph_scope(g, "sum");
  lk_output(g, "y", lk_reduce_sum(g, padded, 1, (int[]){1}, false));
  return g;
}

static void ragged_values_are_fetched_whole(void **state) {
  samples set = samples_of("f32[9,1]=1,2,3,4,5,6,7,8,9", "f32[6]=0,0,0,0,0,0");
  set.offsets = parse_tensor("i64[7]=0,3,4,4,5,7,9");
  lk_tensor padded = parse_tensor("f32[6,3,1]=2,4,6,8,0,0,0,0,0,10,0,0,12,14,0,16,18,0");
  samples doubled = set;
  doubled.x = parse_tensor("f32[9,1]=2,4,6,8,10,12,14,16,18");
  lk_range own = one_and_none_and_the_rest(batch_at(0));
  lk_job job = {doubled_sequences(), data_of(slice_of(set, own)), .feeding = LK_OWN_SHARES,
                .fetches = (const char *[]){"rows", "padded", NULL}};
  for (int parts = 1; parts <= 2; parts++) {
    lk_trainer *trainer = created(world, job, test_text("--loss mse --accumulate %d", parts));
    expect_ok(lk_trainer_feed(trainer, job.data));
    lk_tensor got = fetched(trainer, "rows");
    lk_tensor want = slice_of(doubled, own).x;
    expect_same_tensor("rows", &got, &want, 0);
    got = fetched(trainer, "padded");
    want = rows_of(padded, own);
    expect_same_tensor("padded", &got, &want, 0);
  }
}

static void the_output_of_a_model_that_gathers_is_fetched_by_share(void **state) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 1));
  lk_value pairs = lk_linear(g, lk_mul(g, x, parameter_of(g, "w", "f32[1]=2")), x, LK_NO_VALUE);
  lk_output(g, "y", lk_matmul(g, pairs, x));
  lk_range own = one_and_none_and_the_rest(batch_at(0));
  samples share = slice_of(samples_of("f32[6,1]=1,0,2,0,0,-1", "f32[6]=0,0,0,0,0,0"), own);
  lk_job job = {g, data_of(share), .feeding = LK_OWN_SHARES,
                .fetches = (const char *[]){"y", NULL}};
  lk_trainer *trainer = created(world, job, "--loss mse");
  expect_ok(lk_trainer_feed(trainer, job.data));
  lk_tensor got = fetched(trainer, "y");
  lk_tensor want = rows_of(parse_tensor("f32[6,1]=12,0,24,0,0,-12"), own);
  expect_same_tensor("y", &got, &want, 0);
}

static void a_model_of_one_batch_size_refuses_others_and_goes_on(void **state) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(2, 1));
  lk_output(g, "y", lk_mul(g, x, parameter_of(g, "w", "f32[1]=2")));
  int64_t count = 2 * (int64_t)lk_world_size(world);
  lk_trainer *trainer = fed(g, ones(count, 1), "--loss mse");
  expect_refused(lk_trainer_feed(trainer, data_of(ones(count - 1, 1))), LK_INVALID, "exactly 2");
  expect_ok(lk_trainer_feed(trainer, data_of(ones(count, 1))));
}

static void the_same_holds_on_three_ranks(void **state) {
  if (tests_on_gpu()) skip();
  launch_this_program();
  outcome ranks = run_lockstep(3, "ranks");
  expect(ranks.status == 0, "%s%s", ranks.out, ranks.errors);
}

static void shapes_may_change_with_every_batch(void **state) {
  lk_job job = {weighted_sum(),
                data_of(ones(2, 3)),
                data_of(ones(3, 2)),
                .folder = test_path("run"),
                .feeding = LK_WHOLE_BATCHES,
                .fetches = (const char *[]){"products", NULL}};
  const char *trace = tests_on_gpu() ? "" : test_text("--trace %s", test_path("trace.json"));
  lk_trainer *trainer = created(world, job,
                                test_text("--loss mse --lr 0 --steps %d --eval-every 7 --keep 1 %s",
                                          3 * LK_MAX_PLANS, trace));
  for (int64_t step = 0; step < (int64_t)3 * LK_MAX_PLANS; step++) {
    int64_t length = 1 + step % (LK_MAX_PLANS + 5);
    expect_ok(lk_trainer_feed(trainer, data_of(ones(1 + step % 7, length))));
    expect_near(trainer->progress.loss, 4.0 * (double)(length * length), 1e-3);
    lk_tensor got = fetched(trainer, "products");
    lk_tensor want = random_tensor(ones(1 + step % 7, length).x.type, 2, 2, 0);
    expect_same_tensor("products", &got, &want, 0);
  }
}

static void nodes_outputs_and_gradients_are_fetched(void **state) {
  const char *names[] = {"products", "negative", "w.grad", NULL, NULL};
  const char *values[] = {"f32[2,2]=2,4,6,8", "f32[2,2]=-1,-2,-3,-4", "f32[1]=116"};
  lk_job job = {weighted_sum(), data_of(samples_of("f32[2,2]=1,2,3,4", "f32[2]=0,0")),
                .fetches = names};
  lk_trainer *trainer = created(world, job, "--loss mse --no-shuffle --clip-norm 1");
  lk_array_view view;
  expect_refused(lk_trainer_fetch(trainer, "products", &view), LK_INVALID, "no step");
  expect_ok(lk_trainer_step(trainer));
  for (size_t i = 0; i < LK_COUNT(values); i++) {
    lk_tensor got = fetched(trainer, names[i]);
    lk_tensor want = parse_tensor(values[i]);
    expect_same_tensor(names[i], &got, &want, 1e-6);
  }
  expect_refused(lk_trainer_fetch(trainer, "y", &view), LK_INVALID, "not among");
  names[3] = "prodcts";
  job.settings = settings_of("--loss mse");
  expect_refused(lk_trainer_create(world, &job, &trainer), LK_INVALID, "cannot fetch 'prodcts'");
  names[3] = "v.grad";
  expect_refused(lk_trainer_create(world, &job, &trainer), LK_INVALID, "no parameter");
}

static void a_bad_batch_takes_no_step(void **state) {
  samples good = ragged_tokens(BATCH, 9, false);
  lk_trainer *trainer = fed(sequence_classifier(9), good, "");
  samples bad = ragged_tokens(BATCH, 9, false);
  lk_set(&bad.labels, 2, 99);
  expect_refused(lk_trainer_feed(trainer, data_of(bad)), LK_INVALID, "holds 99 in sample 2");
  bad = ragged_tokens(BATCH, 9, false);
  lk_set(&bad.x, 0, 1e6);
  expect_refused(lk_trainer_feed(trainer, data_of(bad)), LK_INVALID, "indexes a table");
  bad.labels.data = NULL;
  expect_refused(lk_trainer_feed(trainer, data_of(bad)), LK_INVALID, "no array 'label'");
  expect_refused(lk_trainer_step(trainer), LK_INVALID, "lk_trainer_feed");
  expect_ok(lk_trainer_feed(trainer, data_of(good)));
  assert_int_equal(trainer->progress.step, 1);
}

static void a_sequence_past_its_padding_is_an_error(void **state) {
  samples fits = samples_of("i64[6]=1,2,3,1,2,3", "i64[2]=0,1");
  fits.offsets = parse_tensor("i64[3]=0,3,6");
  lk_trainer *trainer = fed(sequence_classifier(3), fits, "");
  expect_ok(lk_trainer_feed(trainer, data_of(fits)));
  fits.offsets = parse_tensor("i64[3]=0,2,6");
  expect_refused(lk_trainer_feed(trainer, data_of(fits)), LK_INVALID, "4");
}

static void feed_up_to(lk_trainer *trainer, samples set, int64_t last) {
  while (trainer->progress.step < last)
    expect_ok(lk_trainer_feed(trainer, data_of(slice_of(set, batch_at(trainer->progress.step)))));
}

static void a_fed_run_resumes_exactly(void **state) {
  samples set = ragged_tokens(SAMPLES, 9, false);
  lk_trainer *want = fed(sequence_classifier(9), slice_of(set, batch_at(0)), recipe);
  feed_up_to(want, set, STEPS);
  lk_job job = {sequence_classifier(9), data_of(slice_of(set, batch_at(0))),
                .folder = test_path("run"), .feeding = LK_WHOLE_BATCHES};
  lk_trainer *got = created(world, job, test_text("%s --keep 1", recipe));
  feed_up_to(got, set, 2);
  expect_ok(lk_trainer_save(got));
  lk_run_close(&got->run);
  expect_contains(run_lockstep(WITHOUT_MPIRUN, "resume @run").errors, "a program fed");
  job.graph = NULL;
  job.data = data_of(slice_of(set, batch_at(STEPS - 1)));
  got = created(world, job, "");
  assert_int_equal(got->progress.step, 2);
  feed_up_to(got, set, STEPS);
  expect_same_weights(got, want, 0);
}

static void count_step(lk_trainer *trainer, const lk_progress *progress, void *count) {
  assert_int_equal(progress->step, ++*(int *)count);
}

static void the_trained_model_can_be_scored(void **state) {
  samples set = labelled_images(SAMPLES);
  lk_job job = {residual_net(lk_gelu), data_of(set), data_of(set)};
  lk_trainer *trainer = created(world, job, test_text("%s --label-smoothing 0.1", recipe));
  int count = 0;
  expect_ok(lk_trainer_run(trainer, count_step, &count));
  assert_int_equal(count, STEPS);
  lk_graph *graph = NULL;
  expect_ok(lk_trainer_graph(trainer, &graph));
  lk_evaluation score;
  lk_status status = lk_evaluate(world, graph, job.data, settings_of(""), &score);
  lk_graph_destroy(graph);
  expect_ok(status);
  expect_near(score.loss, trainer->progress.evaluation.loss, 1e-6);
}

int main(int count, char **words) {
  const struct CMUnitTest on_any_ranks[] = {
      TEST(fed_batches_train_like_a_data_set),
      TEST(ranks_with_other_batches_are_named),
      TEST(a_share_must_have_its_own_labels),
      TEST(ragged_values_are_fetched_whole),
      TEST(the_output_of_a_model_that_gathers_is_fetched_by_share),
      TEST(a_model_of_one_batch_size_refuses_others_and_goes_on),
      TEST(the_trained_model_can_be_scored),
  };
  const struct CMUnitTest alone[] = {
      TEST(the_same_holds_on_three_ranks),           TEST(shapes_may_change_with_every_batch),
      TEST(nodes_outputs_and_gradients_are_fetched), TEST(a_bad_batch_takes_no_step),
      TEST(a_sequence_past_its_padding_is_an_error), TEST(a_fed_run_resumes_exactly),
  };
  if (lk_world_create(&world) != LK_OK) return 1;
  int failures = cmocka_run_group_tests(on_any_ranks, NULL, NULL);
  if (count == 1) failures += cmocka_run_group_tests(alone, NULL, NULL);
  lk_world_destroy(world);
  return failures;
}
