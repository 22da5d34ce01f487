/* Fails each allocation of our own in turn, from building a graph to exporting the trained one. The
 * linker puts the wrappers between our code and the C library. Under ASan every piece of an arena
 * is an allocation, and leaks are reported; there, only LOCKSTEP_TEST_LONG tries them all. */
#include "tests/support/faults.h"
#include "tests/support/models.h"

#include <errno.h>
#include <stdatomic.h>
#include <sys/mman.h>

static atomic_long calls, failing_call, mappings;

static bool must_fail(void) {
  if (++calls != failing_call) return false;
  errno = ENOMEM;
  return true;
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names
void *__real_malloc(size_t bytes);
void *__real_calloc(size_t count, size_t size);
void *__real_realloc(void *memory, size_t bytes);
void *__real_mmap(void *at, size_t bytes, int protection, int flags, int file, off_t offset);
int __real_munmap(void *memory, size_t bytes);

void *__wrap_malloc(size_t bytes) {
  return must_fail() ? NULL : __real_malloc(bytes);
}

void *__wrap_calloc(size_t count, size_t size) {
  return must_fail() ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *memory, size_t bytes) {
  return must_fail() ? NULL : __real_realloc(memory, bytes);
}

void *__wrap_mmap(void *at, size_t bytes, int protection, int flags, int file, off_t offset) {
  void *memory = must_fail() ? MAP_FAILED : __real_mmap(at, bytes, protection, flags, file, offset);
  mappings += memory != MAP_FAILED;
  return memory;
}

int __wrap_munmap(void *memory, size_t bytes) {
  mappings--;
  return __real_munmap(memory, bytes);
}

/* Syncs would take most of the time, and nothing here depends on them. */
int __wrap_fsync(int descriptor) {
  return 0;
}
// NOLINTEND(bugprone-reserved-identifier)

/* The test's own helpers allocate too, so all that they give is fetched beforehand. */
typedef struct journey {
  const char *model, *arrays, *run, *exported;
  const lk_settings *first_part, *second_part;
  lk_world *world;
  lk_graph *built, *imported, *trained;
  lk_data *data;
  double loss;
} journey;

static lk_status build(lk_graph *g) {
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 4));
  lk_value weight = lk_parameter(g, "weight", LK_SHAPE(3, 4), (lk_init){.deviation = 1});
  lk_value scale = lk_parameter(g, "scale", LK_SHAPE(3), (lk_init){.mean = 1});
  lk_value bias = lk_parameter(g, "bias", LK_SHAPE(3), (lk_init){0});
  lk_value mean = lk_buffer(g, "mean", LK_SHAPE(3), (lk_init){0});
  lk_value variance = lk_buffer(g, "variance", LK_SHAPE(3), (lk_init){.mean = 1});
  x = lk_batch_norm(g, lk_linear(g, x, weight, LK_NO_VALUE), scale, bias, mean, variance, 0.1,
                    1e-5);
  lk_output(g, "logits", lk_dropout(g, lk_relu(g, x), 0.1));
  return lk_graph_status(g);
}

static lk_status train(journey *self, const lk_settings *settings) {
  lk_job job = {self->imported, self->data, self->data, settings, self->run};
  lk_trainer *trainer = NULL;
  lk_status status = lk_trainer_create(self->world, &job, &trainer);
  while (status == LK_OK && !lk_trainer_progress(trainer)->finished)
    status = lk_trainer_step(trainer);
  if (status == LK_OK) self->loss = lk_trainer_progress(trainer)->evaluation.loss;
  lk_trainer_destroy(trainer);
  return status;
}

static lk_status travel(journey *self) {
  LK_TRY(lk_world_create(&self->world));
  LK_TRY(lk_graph_create(&self->built));
  LK_TRY(build(self->built));
  LK_TRY(lk_graph_save(self->built, LK_FOR_TRAINING, self->model));
  LK_TRY(lk_graph_load(self->model, &self->imported));
  LK_TRY(lk_data_create(&self->data));
  LK_TRY(lk_data_add(self->data, self->arrays));
  LK_TRY(train(self, self->first_part));
  LK_TRY(train(self, self->second_part));
  LK_TRY(lk_graph_load(self->run, &self->trained));
  return lk_graph_save(self->trained, LK_FOR_INFERENCE, self->exported);
}

static lk_status travel_with_fault(journey *self, long call) {
  expect_ok(lk_remove_tree(self->run));
  long mappings_before = mappings;
  calls = 0;
  failing_call = call;
  lk_status status = travel(self);
  failing_call = 0;
  lk_graph_destroy(self->built);
  lk_graph_destroy(self->imported);
  lk_graph_destroy(self->trained);
  lk_data_destroy(self->data);
  lk_world_destroy(self->world);
  expect(mappings == mappings_before, "failing call %ld leaks a mapping", call);
  return status;
}

static void any_allocation_may_fail(void **state) {
  enum { SHORT_FORM = 400 };
  save_job(sample_counter(4), samples_of("f32[4,4]", "i64[4]~0:2"));
  const journey start = {test_path("model.onnx"),
                         test_path("data"),
                         test_path("run"),
                         test_path("exported.onnx"),
                         settings_of("--steps 3 --checkpoint-every 1 --threads 1 --stop-after 2"),
                         settings_of("--resume")};
  journey unbroken = start;
  expect_ok(travel_with_fault(&unbroken, 0));
  long total = calls;
  long stride = wants_long_form() ? 1 : (total + SHORT_FORM - 1) / SHORT_FORM;
  lk_text wrong = {0};
  int tried = 0;
  int survived = 0;
  for (long call = 1; call <= total; call += stride, tried++) {
    journey broken = start;
    lk_status status = travel_with_fault(&broken, call);
    if (status != LK_NO_MEMORY && (status != LK_OK || broken.loss != unbroken.loss))
      lk_text_add(&wrong, "\n", "call %ld gives status %d: %s", call, status, lk_error_message());
    survived += status == LK_OK;
  }
  expect(!wrong.length, "%s", wrong.text);
  expect(!strstr(notices(), "skipping"), "a checkpoint was taken for damaged: %s", notices());
  expect(survived < tried / 4, "%d of %d failures had no effect", survived, tried);
  if (stride == 1)
    expect_contains(notices(), "training will wait while each checkpoint is written");
  print_message("%d of %ld allocations failed in turn; after %d, the run went on to the same end\n",
                tried, total, survived);
}

int main(void) {
  collect_notices();
  const struct CMUnitTest tests[] = {TEST(any_allocation_may_fail)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
