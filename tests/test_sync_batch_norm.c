/* Batch norm over replicas whose shards are uneven, empty or late. */
#include "tests/support/models.h"

#include "runtime/random.h"
#include "trainer/trainer.h"

#include <math.h>
#include <unistd.h>

#define OPTIONS "--loss mse --optimizer sgd --lr 1 --steps 1 --no-shuffle"

static lk_graph *norm_model(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 1));
  lk_value warp = lk_mul(g, lk_tanh(g, x), parameter_of(g, "warp", "f32[1]=0"));
  lk_output(g, "y", add_batch_norm(g, "norm", lk_add(g, x, warp)));
  return g;
}

/* The trainer only cuts batches evenly, so this runs a step on shards of our own choice. */
typedef struct sharding {
  lk_trainer *trainer;
  lk_range shards[2];
} sharding;

static lk_status run_plan(const sharding *job, int replica, lk_plan *plan) {
  const lk_task *task = &job->trainer->training;
  static const int64_t numbers[] = {0, 1, 2, 3};
  const int64_t *own = numbers + job->shards[replica].begin;
  if (lk_range_size(job->shards[replica])) {
    lk_gather_samples(task->inputs[0].array, own, lk_plan_feed(plan, "x"));
    lk_gather_samples(task->labels, own, lk_plan_feed(plan, LK_LABEL_INPUT));
    lk_set(lk_plan_feed(plan, LK_LOSS_SCALE_INPUT), 0, 0.25);
  }
  const lk_tensor *factors = lk_plan_feed(plan, LK_FACTORS_INPUT);
  for (size_t i = 0; factors && i < LK_FACTOR_COUNT; i++)
    lk_set(factors, i, 1);
  for (int i = 0; i < plan->feed_count; i++)
    LK_TRY(lk_plan_send(plan, plan->handles[i].name));

  lk_device *device = &plan->target->device;
  void *workspace = NULL;
  LK_TRY(device->alloc(device, plan->workspace_bytes, &workspace));
  char *regions[LK_REGION_COUNT] = {[LK_WORKSPACE] = workspace};
  lk_state_regions(&job->trainer->engine.state, replica, regions);
  lk_status status = lk_plan_start(plan, regions);
  if (status == LK_OK) status = lk_plan_finish(plan);
  device->release(device, workspace, plan->workspace_bytes);
  return status;
}

static lk_status step_on_shard(void *context, int replica) {
  const sharding *job = context;
  lk_engine *engine = &job->trainer->engine;
  lk_duty duty = engine->replicas[replica].plans[0].duty;
  duty.rows = (int64_t)lk_range_size(job->shards[replica]);
  lk_arena arena = {0};
  lk_graph *step = NULL;
  lk_plan *plan = NULL;
  lk_step_size size = {{.rows = LK_MAX(duty.rows, 1), .total = 4}};
  lk_status status = lk_build_step(&job->trainer->training, &size, &arena, &step);
  if (status == LK_OK)
    status = lk_compile(step, &duty, lk_team_target(engine->team, replica), &plan);
  if (status == LK_OK) status = run_plan(job, replica, plan);
  lk_plan_destroy(plan);
  lk_arena_free(&arena);
  return status;
}

static samples four_samples(void) {
  return samples_of("f32[4,1]=0,2,4,6", "f32[4]=1,-1,3,0");
}

static lk_trainer *stepped_on(size_t first_rows, size_t second_rows) {
  sharding job = {start_training(norm_model(), four_samples(), OPTIONS " --replicas 2", NULL),
                  {{0, first_rows}, {first_rows, first_rows + second_rows}}};
  expect_ok(lk_team_run(job.trainer->engine.team, step_on_shard, &job));
  return job.trainer;
}

/* The mean is 3 and the biased variance 5, so the unbiased one is 20 / 3. */
static void expect_whole_batch(lk_trainer *trainer) {
  expect_weight(trainer, "norm.mean", "f32[1]=0.3");
  expect_weight(trainer, "norm.variance", "f32[1]=1.5666667");
  lk_trainer *plain = trained(norm_model(), four_samples(), OPTIONS);
  expect(fabsf(*(float *)read_weight(plain, "warp").data) > 0.01, "nothing flowed backward");
  expect_same_weights(trainer, plain, tolerance_of(LK_F32));
}

static void uneven_shards_are_weighted(void **state) {
  expect_whole_batch(stepped_on(1, 3));
}

/* Shards {1,2,3} and {6} have mean 3 and variance 3.5. Each x is a parameter of its own, and the
 * labels are the outputs but for the first, which gets the gradient 1. */
static void uneven_shards_give_the_gradients_worked_by_hand(void **state) {
  lk_graph *g = new_graph();
  lk_value one_hot = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 4));
  lk_value x = lk_matmul(g, one_hot, parameter_of(g, "values", "f32[4,1]=1,2,3,6"));
  lk_output(g, "y", add_batch_norm(g, "norm", x));
  samples set = samples_of("f32[4,4]=1,0,0,0,0,1,0,0,0,0,1,0,0,0,0,1",
                           "f32[4]=-3.069045,-0.5345225,0,1.603567");
  sharding job = {start_training(g, set, OPTIONS " --replicas 2", NULL), {{0, 3}, {3, 4}}};
  expect_ok(lk_team_run(job.trainer->engine.team, step_on_shard, &job));
  /* The gradients are 0.2482, -0.2100, -0.1336 and 0.0955. */
  expect_weight(job.trainer, "values", "f32[4,1]=0.7518288,2.209991,3.133631,5.90455");
  expect_weight(job.trainer, "norm.scale", "f32[1]=2.069045");
  expect_weight(job.trainer, "norm.bias", "f32[1]=-1");
  expect_weight(job.trainer, "norm.mean", "f32[1]=0.3");
  expect_weight(job.trainer, "norm.variance", "f32[1]=1.3666667");
}

static void an_empty_shard_adds_nothing(void **state) {
  expect_whole_batch(stepped_on(0, 4));
  expect_whole_batch(stepped_on(4, 0));
}

static void all_shards_empty_leave_the_statistics(void **state) {
  lk_trainer *trainer = stepped_on(0, 0);
  expect_weight(trainer, "norm.mean", "f32[1]=0");
  expect_weight(trainer, "norm.variance", "f32[1]=1");
  expect_weight(trainer, "norm.scale", "f32[1]=1");
}

static void a_large_mean_does_not_spoil_the_variance(void **state) {
  samples set = samples_of("f32[2,1]=9999,10001", "f32[2]=0,0");
  for (int replicas = 1; replicas <= 2; replicas++) {
    lk_trainer *trainer = trained(norm_model(), set, test_text(OPTIONS " --replicas %d", replicas));
    expect_weight(trainer, "norm.variance", "f32[1]=1.1"); /* 0.9 + 0.1 * the unbiased 2. */
    expect_near(lk_trainer_progress(trainer)->loss, 1, 1e-4);
  }
}

static void unsynced_statistics_are_averaged(void **state) {
  lk_trainer *trainer = trained(norm_model(), four_samples(), OPTIONS " --replicas 2 --no-sync-bn");
  expect_weight(trainer, "norm.mean", "f32[1]=0.3");
  expect_weight(trainer, "norm.variance", "f32[1]=1.1"); /* {0,2} and {4,6} each have 2. */
}

/* ---- Replicas that dawdle before their collectives ---- */

enum { REPLICAS = 3 };
static lk_comm prompt;
static struct {
  uint64_t count, order;
} calls[REPLICAS];

static void dawdle(const lk_comm *comm, size_t signature) {
  uint64_t draw = lk_random((uint64_t)comm->rank, calls[comm->rank].count++);
  calls[comm->rank].order = lk_random(calls[comm->rank].order, signature);
  if (draw % 8 == 0) usleep((useconds_t)(draw / 8 % 200));
}

static lk_status late_all_reduce(lk_comm *comm, const double *in, double *out, size_t count) {
  dawdle(comm, 2 * count);
  return prompt.all_reduce(comm, in, out, count);
}

static lk_status late_reduce_scatter(lk_comm *comm, float *first, size_t stride, size_t count) {
  dawdle(comm, 2 * count + 1);
  return prompt.reduce_scatter(comm, first, stride, count);
}

static lk_graph *two_branches(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 4));
  lk_value branches[2];
  for (int i = 0; i < 2; i++) {
    lk_value weight = parameter_of(g, test_text("w%d", i), test_text("f32[%d,4]", 2 + i));
    branches[i] = add_batch_norm(g, test_text("norm%d", i), lk_linear(g, x, weight, LK_NO_VALUE));
  }
  lk_output(g, "logits", lk_concat(g, 2, branches, 1));
  return g;
}

static void parallel_branches_keep_one_order(void **state) {
  /* The last batch of each epoch leaves a replica empty. */
  const uint64_t steps = tests_on_gpu() ? 100 : 1000; /* The simulated GPU is slow. */
  const char *options = test_text(
      "--replicas 3 --threads 1 --batch 9 --steps %d --bucket-mb 0 --clip-norm 1", (int)steps);
  samples set = samples_of("f32[20,4]", "i64[20]~0:4");
  lk_trainer *trainer = start_training(two_branches(), set, options, NULL);
  for (int replica = 0; replica < REPLICAS; replica++) {
    lk_comm *comm = lk_team_target(trainer->engine.team, replica)->comm;
    prompt = *comm;
    comm->all_reduce = late_all_reduce;
    comm->reduce_scatter = late_reduce_scatter;
  }
  history late = finish_training(trainer);
  for (int replica = 0; replica < REPLICAS; replica++)
    expect(calls[replica].count > 10 * steps && calls[replica].order == calls[0].order,
           "replica %d took its own order", replica);
  expect_same_losses(late, finish_training(start_training(two_branches(), set, options, NULL)), 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(uneven_shards_are_weighted),
      TEST(uneven_shards_give_the_gradients_worked_by_hand),
      TEST(an_empty_shard_adds_nothing),
      TEST(all_shards_empty_leave_the_statistics),
      TEST(a_large_mean_does_not_spoil_the_variance),
      TEST(unsynced_statistics_are_averaged),
      TEST(parallel_branches_keep_one_order),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
