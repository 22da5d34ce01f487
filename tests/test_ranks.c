/* The rank count is not a hyperparameter: real processes under mpirun give what one gives. */
#include "tests/support/command.h"
#include "tests/support/models.h"

#include <math.h>

/* The last batch of each epoch has two samples, so on three ranks and more it leaves some empty. */
enum { SAMPLES = 38 };
#define TRAIN                                                                                      \
  "train @model.onnx --data @data --batch 12 --steps 30 --optimizer sgd --momentum 0.9 --lr 0.02"

typedef struct layout {
  int ranks, replicas;
} layout;

static const layout layouts[] = {{2, 1}, {3, 1}, {5, 1}, {2, 2}};
static const char *const exchanges[] = {"", "--bucket-mb 0", "--strategy all-reduce",
                                        "--strategy all-reduce --bucket-mb 0"};

static history losses_on(layout where, const char *options) {
  expect_ok(lk_remove_tree(test_path("run")));
  lockstep_output(where.ranks,
                  test_text(TRAIN " --out @run --replicas %d %s", where.replicas, options));
  return history_of("run");
}

static history losses_alone(const lk_graph *model, samples set, const char *options) {
  save_job(model, set);
  return losses_on((layout){1, 1}, options);
}

static void check_layouts(history want, double tolerance) {
  double gap = 0;
  for (size_t i = 0; i < LK_COUNT(layouts); i++) {
    for (size_t k = 0; k < LK_COUNT(exchanges); k++) {
      history got = losses_on(layouts[i], exchanges[k]);
      expect_same_losses(got, want, tolerance);
      gap = fmax(gap, largest_gap(got, want));
    }
  }
  print_message("the largest relative gap is %.2g, of %.2g allowed\n", gap, tolerance);
}

static void a_smooth_residual_net_agrees(void **state) {
  check_layouts(losses_alone(residual_net(lk_gelu), labelled_images(SAMPLES), ""), 1e-4);
}

static void a_smooth_se_resnext_agrees(void **state) {
  check_layouts(losses_alone(se_resnext(lk_gelu), labelled_images(SAMPLES), ""), 1e-4);
}

static history losses_with_jitter(double jitter) {
  lk_graph *model = se_resnext(lk_relu);
  for (int i = 0; i < model->weight_count; i++) {
    const lk_weight *weight = &model->weights[i];
    lk_tensor noise = random_tensor((lk_type){LK_F32, weight->shape}, 1 - jitter, 1 + jitter, 5);
    for (size_t k = 0; k < lk_size(&noise); k++)
      weight->data[k] *= (float)lk_get(&noise, k);
  }
  return losses_alone(model, labelled_images(SAMPLES), "");
}

/* Rounding can flip a ReLU, and then runs part ways. So the allowance adds four times the gap that
 * one rank opens to itself when its first weights are slightly jittered. */
static void a_relu_se_resnext_agrees(void **state) {
  history slightly = losses_with_jitter(1e-6);
  history further = losses_with_jitter(1e-5);
  history want = losses_with_jitter(0);
  double noise = fmax(largest_gap(slightly, want), largest_gap(further, want));
  check_layouts(want, 1e-4 + 4 * noise);
}

static void the_comparison_sees_unsynced_batch_norm(void **state) {
  history want = losses_alone(residual_net(lk_gelu), labelled_images(SAMPLES), "");
  double gap = largest_gap(losses_on((layout){2, 1}, "--no-sync-bn"), want);
  expect(gap > 1e-2, "the losses differ by only %g", gap);
}

/* Without shared memory each process is a group, as if on a host of its own. */
static void processes_that_share_no_memory_agree(void **state) {
  static const char *const recipes[] = {"", "--clip-norm 0.5 --accumulate 2"};
  set_variable("LOCKSTEP_SHARED_MEMORY", "0");
  for (size_t i = 0; i < LK_COUNT(recipes); i++) {
    history want = losses_alone(residual_net(lk_gelu), labelled_images(SAMPLES), recipes[i]);
    for (size_t k = 0; k < LK_COUNT(exchanges); k++) {
      const char *options = test_text("%s %s --stop-after 15", recipes[i], exchanges[k]);
      losses_on((layout){3, 1 + (int)i}, options);
      lockstep_output(2, "resume @run");
      expect_same_losses(history_of("run"), want, 1e-4);
    }
  }
}

static lk_tensor counts_after_an_epoch(int ranks) {
  const char *run = test_text("run%d", ranks);
  lockstep_output(
      ranks,
      test_text(
          "train @model.onnx --data @data --out @%s --batch 8 --loss model --optimizer sgd --lr 40",
          run));
  lk_graph *graph = NULL;
  expect_ok(lk_graph_load(test_path(run), &graph));
  lk_tensor counts =
      as_dtype(&(lk_tensor){{LK_F32, graph->weights[0].shape}, graph->weights[0].data}, LK_F32);
  lk_graph_destroy(graph);
  return counts;
}

static void thirteen_samples_on_eight_ranks_are_used_once(void **state) {
  save_job(sample_counter(13), one_hot_samples(13));
  lk_tensor got = counts_after_an_epoch(8);
  int in_full_batch = 0;
  int in_short_batch = 0;
  for (size_t i = 0; i < lk_size(&got); i++) {
    in_full_batch += fabs(lk_get(&got, i) + 40.0 / 8) < 1e-5;
    in_short_batch += fabs(lk_get(&got, i) + 40.0 / 5) < 1e-5;
  }
  expect(in_full_batch == 8 && in_short_batch == 5, "the batches had %d and %d samples",
         in_full_batch, in_short_batch);
  lk_tensor want = counts_after_an_epoch(1);
  expect_same_tensor("w", &got, &want, 0);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(a_smooth_residual_net_agrees),
      TEST(a_smooth_se_resnext_agrees),
      TEST(a_relu_se_resnext_agrees),
      TEST(the_comparison_sees_unsynced_batch_norm),
      TEST(processes_that_share_no_memory_agree),
      TEST(thirteen_samples_on_eight_ranks_are_used_once),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
