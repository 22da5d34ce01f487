/* Random graphs and their gradients, optimized by the passes, against the plain graph's reference
 * kernels. LOCKSTEP_TEST_SEEDS=FIRST-LAST tries other seeds than the usual ones. */
#include "tests/support/random_graph.h"

#include <inttypes.h>
#include <math.h>

enum { USUAL_SEEDS = 600, USUAL_SEEDS_ON_GPU = 12 /* Each compiles kernels of its own. */ };

typedef struct trial {
  uint64_t seed;
  lk_dtype precision;
  random_graph graph;
} trial;

static value_list reference_at(const lk_graph *plain, const value_list *inputs, double jitter) {
  value_list moved = converted(inputs, LK_F32);
  for (int i = 0; i < moved.count; i++) {
    const lk_tensor *input = &moved.items[i].tensor;
    if (input->type.dtype != LK_F32) continue;
    lk_tensor direction = random_tensor(input->type, -1, 1, (uint64_t)i);
    for (size_t k = 0; k < lk_size(input); k++)
      lk_set(input, k, lk_get(input, k) + jitter * lk_get(&direction, k));
  }
  return run_reference(plain, &moved);
}

/* Whether the reference itself leaves the allowance when its inputs move by a few roundings, as it
 * does where two candidates for a maximum nearly tie, or norms follow one another. */
static bool is_unstable(const trial *self, const lk_graph *plain, const value_list *inputs,
                        const value_list *want, double allowance) {
  double rounding = tolerance_of(self->precision) / 2;
  for (int sign = -1; sign <= 1; sign += 2) {
    int worst = 0;
    value_list moved = reference_at(plain, inputs, sign * rounding);
    if (gap_between(&moved, want, &worst) > allowance) return true;
  }
  return false;
}

typedef enum verdict { AGREES, UNSTABLE, DIFFERS, VERDICTS } verdict;

static verdict check_graph(const trial *self) {
  value_list plain_inputs = self->graph.inputs;
  lk_graph *plain = specialized(self->graph.model, &plain_inputs);
  add_gradients(plain, &plain_inputs);
  value_list want = run_reference(plain, &plain_inputs);

  value_list inputs = self->graph.inputs;
  lk_graph *step = specialized(self->graph.model, &inputs);
  expect_ok(lk_raise(&step));
  add_gradients(step, &inputs);
  backend_choice choice = {self->precision, 1 + (int)(self->seed % 2), true};
  value_list got = run_compiled(step, &inputs, &choice);

  int worst = 0;
  double allowance = 4 * tolerance_of(self->precision); /* Rounding adds up over the layers. */
  double gap = gap_between(&got, &want, &worst);
  if (gap <= allowance) return AGREES;
  if (isfinite(gap) && is_unstable(self, plain, &plain_inputs, &want, allowance)) return UNSTABLE;
  print_error("seed %" PRIu64 " in %s: '%s' is off by %g\n  %s\n  It ran: %s\n", self->seed,
              lk_dtype_name(self->precision), want.items[worst].name, gap, self->graph.recipe.text,
              choice.ops.text);
  return DIFFERS;
}

/* A low precision would decide many near ties, so its graphs are smooth. */
static bool is_for_low_precision(uint64_t seed) {
  return seed % 3 == 0;
}

static lk_dtype precision_for(uint64_t seed) {
  if (!is_for_low_precision(seed)) return LK_F32;
  lk_dtype wish = seed % 4 == 3 && runs_in(LK_F16) ? LK_F16 : LK_BF16;
  return runs_in(wish) ? wish : LK_F32;
}

static void optimized_graphs_keep_their_values_and_gradients(void **state) {
  lk_range seeds = seeds_to_try(tests_on_gpu() ? USUAL_SEEDS_ON_GPU : USUAL_SEEDS);
  uint64_t count = lk_range_size(seeds);
  uint64_t counts[VERDICTS] = {0};
  for (uint64_t seed = seeds.begin; seed < seeds.end; seed++) {
    trial self = {seed, precision_for(seed)};
    self.graph = random_graph_for(seed, is_for_low_precision(seed));
    if (count == 1) print_message("%s\n", self.graph.recipe.text);
    counts[check_graph(&self)]++;
    clean_up(state);
  }
  print_message("%" PRIu64 " of %" PRIu64 " graphs were too unstable to judge\n", counts[UNSTABLE],
                count);
  expect(counts[DIFFERS] == 0, "%" PRIu64 " graph(s) differ", counts[DIFFERS]);
  expect(counts[UNSTABLE] <= 1 + (count - 1) / 100, "that is too many");
}

int main(void) {
  const struct CMUnitTest tests[] = {TEST(optimized_graphs_keep_their_values_and_gradients)};
  return cmocka_run_group_tests(tests, NULL, NULL);
}
