/* The all-reduce, sync batch norm and checkpoints by themselves. Given a folder, this program is a
 * rank that runs the checks that need several. */
#include "checkpoint/checkpoint.h"
#include "tests/support/faults.h"

#include <math.h>
#include <unistd.h>

#define REQUIRE_REFUSED(call, part)                                                                \
  LK_REQUIRE((call) == LK_INVALID && strstr(lk_error_message(), part), "%s gave: %s", #call,       \
             lk_error_message())

/* ---- Sums ---- */

enum { BUCKET_BYTES = 512, FLOATS = 3000 };

/* Small whole numbers, so sums are exact. */
static float value_at(size_t index, int rank, int round) {
  return (float)(index % 251 * (size_t)(rank + 1) + (size_t)round);
}

/* Each rank weighs its number, so rank 0's values must not be read. Long and short sums go
 * different ways, and take turns. */
static lk_status check_sums(lk_world *world, lk_reducer *reducer, int round) {
  static float values[FLOATS];
  int rank = lk_world_rank(world);
  size_t count = (round % 2 ? FLOATS : FLOATS / 15) - 7 * (size_t)round;
  for (size_t i = 0; i < FLOATS; i++)
    values[i] = rank == 0 ? NAN : value_at(i, rank, round);
  values[count] = -1;
  lk_float_array tensors[] = {
      {values + 100, count - 100}, {NULL, 0}, {values, 1}, {values + 1, 99}};
  LK_TRY(lk_reducer_sum(reducer, LK_COUNT(tensors), tensors, rank));
  for (size_t i = 0; i < count; i++) {
    float want = 0;
    for (int other = 1; other < lk_world_size(world); other++)
      want += (float)other * value_at(i, other, round);
    LK_REQUIRE(values[i] == want, "element %zu is %g, and not %g", i, values[i], want);
  }
  LK_REQUIRE(values[count] == -1, "it wrote past the end");
  return LK_OK;
}

static lk_status check_unequal_sizes(lk_world *world, lk_reducer *reducer) {
  float values[] = {1, 2};
  lk_float_array tensor = {values, lk_world_rank(world) == 2 ? 1 : 2};
  REQUIRE_REFUSED(lk_reducer_sum(reducer, 1, &tensor, 1), "rank 2 differs from rank 0");
  tensor.count = 2;
  REQUIRE_REFUSED(lk_reducer_sum(reducer, 1, &tensor, lk_world_rank(world) == 1 ? NAN : 1),
                  "the weight is nan");
  LK_REQUIRE(values[0] == 1, "a refused sum changed a value");
  return lk_reducer_sum(reducer, 0, NULL, 1);
}

/* ---- Batch norm: five samples of [CHANNELS, INNER], over three ranks as 4, 0 and 1 ---- */

enum { SAMPLES = 5, CHANNELS = 2, INNER = 3, SAMPLE = CHANNELS * INNER, VALUES = SAMPLES * SAMPLE };
static const double epsilon = 1e-5;

static size_t channel_of(size_t index) {
  return index / INNER % CHANNELS;
}

static void two_pass_moments(const double *x, size_t channel, double *mean, double *variance) {
  *mean = *variance = 0;
  for (size_t i = 0; i < VALUES; i++)
    if (channel_of(i) == channel) *mean += x[i] / (SAMPLES * INNER);
  for (size_t i = 0; i < VALUES; i++)
    if (channel_of(i) == channel) *variance += pow(x[i] - *mean, 2) / (SAMPLES * INNER);
}

static double loss_of(const double *x, const float *dy) {
  double loss = 0;
  for (size_t i = 0; i < VALUES; i++) {
    double mean = 0;
    double variance = 0;
    two_pass_moments(x, channel_of(i), &mean, &variance);
    loss += dy[i] * (x[i] - mean) / sqrt(variance + epsilon);
  }
  return loss;
}

static double slope_at(double *x, const float *dy, size_t index) {
  const double step = 0x1p-12;
  x[index] += step;
  double above = loss_of(x, dy);
  x[index] -= 2 * step;
  double below = loss_of(x, dy);
  x[index] += step;
  return (above - below) / (2 * step);
}

static lk_status require_near(const char *what, double got, double want, double tolerance) {
  LK_REQUIRE(fabs(got - want) <= tolerance, "%s is %.9g, and not %.9g", what, got, want);
  return LK_OK;
}

static lk_status check_statistics(const lk_norm_statistics *got, const double *x) {
  for (size_t c = 0; c < CHANNELS; c++) {
    double mean = 0;
    double variance = 0;
    two_pass_moments(x, c, &mean, &variance);
    double unbiased = variance * SAMPLES * INNER / (SAMPLES * INNER - 1);
    LK_TRY(require_near("the mean", got->mean[c], mean, 1e-4));
    LK_TRY(require_near("the inverse deviation", got->inverse_deviation[c],
                        1 / sqrt(variance + epsilon), 1e-6));
    LK_TRY(require_near("the running mean", got->running_mean[c], 0.25 * mean, 1e-4));
    LK_TRY(require_near("the running variance", got->running_var[c], 0.75 + 0.25 * unbiased, 1e-6));
  }
  return LK_OK;
}

/* The large mean would spoil a variance from fp32 sums. */
static lk_status check_batch_norm(lk_world *world, lk_reducer *reducer) {
  static const size_t firsts[] = {0, 4, 4, SAMPLES};
  float x[VALUES];
  float dy[VALUES];
  double exact[VALUES];
  for (size_t i = 0; i < VALUES; i++) {
    exact[i] = x[i] = (float)(1000 + sin((double)(i * i)));
    dy[i] = (float)cos((double)(3 * i));
  }
  const size_t *own = &firsts[lk_world_rank(world)];
  lk_norm_input input = {own[1] > own[0] ? x + own[0] * SAMPLE : NULL, own[1] - own[0], CHANNELS,
                         INNER};
  float mean[CHANNELS];
  float inverse[CHANNELS];
  lk_norm_statistics statistics = {0.25, epsilon, (float[]){0, 0}, (float[]){1, 1}, mean, inverse};
  LK_TRY(lk_sync_norm_forward(reducer, &input, &statistics));
  LK_TRY(check_statistics(&statistics, exact));

  float dscale[CHANNELS];
  float dbias[CHANNELS];
  LK_TRY(lk_sync_norm_backward(reducer, &input, &statistics, dy + own[0] * SAMPLE, dscale, dbias));
  for (size_t i = 0; i < VALUES; i++) {
    size_t c = channel_of(i);
    double x_hat = (x[i] - mean[c]) * inverse[c];
    double dx = inverse[c] * (dy[i] - (dbias[c] + x_hat * dscale[c]) * statistics.inverse_count);
    LK_TRY(require_near("a gradient", dx, slope_at(exact, dy, i), 1e-4));
  }
  input.outer = 0;
  LK_TRY(lk_sync_norm_forward(reducer, &input, &statistics));
  LK_REQUIRE(statistics.inverse_count == 0 && mean[0] == statistics.running_mean[0],
             "an empty batch has statistics of its own");
  input.channels -= lk_world_rank(world) == 1;
  REQUIRE_REFUSED(lk_sync_norm_forward(reducer, &input, &statistics), "rank 1 differs");
  return LK_OK;
}

/* ---- Checkpoints ---- */

static lk_status check_store(lk_world *world, lk_store *store) {
  int64_t counters[] = {INT64_MAX, -3};
  lk_named_array array = {"counters", LK_I64, LK_SHAPE(2), counters};
  LK_TRY(lk_store_save(store, 4, 1, &array));
  counters[1] = lk_world_rank(world);
  REQUIRE_REFUSED(lk_store_save(store, 5, 1, &array), "rank 0 in the array 'counters'");
  int64_t step = 0;
  LK_TRY(lk_store_restore(store, 1, &array, &step));
  LK_REQUIRE(step == 4 && counters[0] == INT64_MAX && counters[1] == -3, "it restored wrongly");
  return LK_OK;
}

static lk_status be_a_rank(const char *folder) {
  lk_world *world = NULL;
  lk_reducer *reducer = NULL;
  lk_store *store = NULL;
  LK_TRY(lk_world_create(&world));
  LK_TRY(lk_reducer_create(world, BUCKET_BYTES, &reducer));
  LK_TRY(check_unequal_sizes(world, reducer));
  for (int round = 1; round <= 5; round++)
    LK_TRY(check_sums(world, reducer, round));
  LK_TRY(check_batch_norm(world, reducer));
  LK_TRY(lk_store_open(world, lk_world_rank(world) == 0 ? folder : NULL, 1, &store));
  LK_TRY(check_store(world, store));
  lk_store_close(store);
  lk_reducer_destroy(reducer);
  lk_world_destroy(world);
  return LK_OK;
}

static void three_ranks_meet_in_shared_memory(void **state) {
  launch_this_program();
  lockstep_output(3, "@store");
}

static void three_ranks_meet_over_mpi(void **state) {
  set_variable("LOCKSTEP_SHARED_MEMORY", "0");
  three_ranks_meet_in_shared_memory(state);
}

/* It checks every sum that it times. */
static void the_command_times_each_size(void **state) {
  for (int ranks = 2; ranks <= 3; ranks++) {
    const char *rows = lockstep_output(ranks, "bench-collectives --max-mb 0.25 --json");
    assert_int_equal(count_of(rows, "\n"), 9);
    const char *last = strstr(rows, "{\"bytes\": 262144");
    expect(last, "the largest size is missing: %s", rows);
    double sent = 262144.0 * 2 * (ranks - 1) / ranks;
    expect_near(number_in(last, "bus_gb_per_s"), 1e-3 * sent / number_in(last, "us"), 0.01);
  }
  expect_contains(run_lockstep(WITHOUT_MPIRUN, "bench-collectives").errors, "two ranks or more");
  expect_contains(run_lockstep(WITHOUT_MPIRUN, "bench-collectives --max-mb x").errors, "a number");
}

static lk_store *opened(int keep) {
  lk_store *store = NULL;
  expect_ok(lk_store_open(test_world(), test_path("store"), keep, &store));
  return store;
}

static void release_store(void *store) {
  lk_store_close(store);
}

static void every_dtype_is_restored(void **state) {
  enum { COUNT = LK_BOOL };
  lk_named_array saved[COUNT];
  lk_named_array restored[COUNT];
  for (int i = 0; i < COUNT; i++) {
    lk_type type = {(lk_dtype)(i + 1),
                    LK_SHAPE(i == 0 ? 0 : LK_PIECE_FLOATS / 2 + i, i == 1 ? 5 : 1)};
    saved[i] = (lk_named_array){lk_dtype_name(type.dtype), type.dtype, type.shape,
                                i == 0 ? NULL : random_tensor(type, 0, 100, 1).data};
    restored[COUNT - 1 - i] = saved[i];
    restored[COUNT - 1 - i].elements = test_memory(lk_type_bytes(&type), 1);
  }
  lk_store *store = opened(1);
  expect_ok(lk_store_save(store, 1, COUNT, saved));
  lk_store_close(store);
  store = opened(1);
  release_later(release_store, store);
  int64_t step = 0;
  expect_ok(lk_store_restore(store, COUNT, restored, &step));
  for (int i = 1; i < COUNT; i++)
    expect(memcmp(saved[i].elements, restored[COUNT - 1 - i].elements,
                  lk_type_bytes(&(lk_type){saved[i].dtype, saved[i].shape})) == 0,
           "%s differs", saved[i].name);
}

static void damage(int64_t step) {
  lk_path folder = lk_checkpoint_folder(test_path("store"), step);
  const char *path = test_text("%s/model.safetensors", folder.text);
  lk_mapping file = read_whole(path);
  ((unsigned char *)file.data)[file.bytes - 1] ^= 1;
  expect_ok(lk_write_file(path, file.data, file.bytes));
}

static bool has_step(int64_t step) {
  return lk_exists(lk_checkpoint_folder(test_path("store"), step).text);
}

static void the_newest_are_kept_and_a_damaged_one_is_passed_over(void **state) {
  float value = -1;
  int64_t step = -1;
  lk_named_array array = {"w", LK_F32, LK_SHAPE(1), &value};
  lk_store *store = opened(2);
  expect_ok(lk_store_restore(store, 1, &array, &step));
  expect(step == 0 && value == -1, "an empty store restored something");
  for (step = 10; step <= 30; step += 10) {
    value = (float)step;
    expect_ok(lk_store_save(store, step, 1, &array));
  }
  lk_store_close(store);
  expect(!has_step(10) && has_step(20) && has_step(30), "it kept the wrong ones");

  damage(30);
  store = opened(2);
  expect_ok(lk_store_restore(store, 1, &array, &step));
  expect(step == 20 && value == 20, "it restored %g", value);
  expect_contains(notices(), "step-00000030");
  expect_ok(lk_store_save(store, 40, 1, &array));
  lk_store_close(store);
  expect(has_step(20) && !has_step(30), "the damaged one displaced a whole one");

  damage(20);
  damage(40);
  expect_refused(lk_store_open(test_world(), test_path("store"), 2, &store), LK_INVALID,
                 "no whole checkpoint");
}

static void mistakes_lose_nothing(void **state) {
  float values[] = {1, 2};
  lk_named_array arrays[] = {{"a", LK_F32, LK_SHAPE(1), values},
                             {"b", LK_F32, LK_SHAPE(1), values + 1}};
  lk_store *store = opened(1);
  expect_ok(lk_store_save(store, 5, 2, arrays));
  lk_store_close(store);
  store = opened(1);
  release_later(release_store, store);
  values[0] = 9;
  expect_refused(lk_store_save(store, 5, 2, arrays), LK_INVALID, "has a checkpoint of step 5");
  int64_t step = 0;
  arrays[1].dtype = LK_I32;
  expect_refused(lk_store_restore(store, 2, arrays, &step), LK_INVALID, "holds 'b' as");
  expect(values[0] == 9, "a refused restore filled an array");
  arrays[1].name = "a";
  expect_refused(lk_store_save(store, 6, 2, arrays), LK_INVALID, "'a' would be used twice");
  expect_ok(lk_store_restore(store, 1, arrays, &step));
  expect(step == 5 && values[0] == 1, "the checkpoint was lost");

  lk_store *other = NULL;
  expect_refused(lk_store_open(test_world(), FIXTURES "/run-format-1", 1, &other), LK_INVALID,
                 "a trainer's run");
  expect_refused(lk_store_open(test_world(), test_path("other"), 0, &other), LK_INVALID,
                 "at least one");
}

int main(int count, char **words) {
  if (count > 1) {
    lk_status status = be_a_rank(words[1]);
    if (status != LK_OK) fprintf(stderr, "%s\n", lk_error_message());
    return status != LK_OK;
  }
  collect_notices();
  const struct CMUnitTest tests[] = {
      TEST(three_ranks_meet_in_shared_memory),
      TEST(three_ranks_meet_over_mpi),
      TEST(the_command_times_each_size),
      TEST(every_dtype_is_restored),
      TEST(the_newest_are_kept_and_a_damaged_one_is_passed_over),
      TEST(mistakes_lose_nothing),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
