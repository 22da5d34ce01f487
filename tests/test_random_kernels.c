/* The fast kernels at random sizes, views, precisions and thread counts, with their gradients,
 * against the reference kernels. LOCKSTEP_TEST_SEEDS=FIRST-LAST tries other seeds. */
#include "executor/packings.h"
#include "executor/passes/passes.h"
#include "runtime/random.h"
#include "tests/support/random_graph.h"

#include <inttypes.h>

enum { USUAL_SEEDS = 40, USUAL_SEEDS_ON_GPU = 2, SLOW_SEEDS = 4 };

typedef struct draft {
  uint64_t seed, draws;
  lk_graph *g;
  value_list inputs;
} draft;

static int64_t between(draft *self, int64_t least, int64_t most) {
  return least + (int64_t)(lk_random(self->seed, self->draws++) % (uint64_t)(most - least + 1));
}

static bool one_in(draft *self, int64_t count) {
  return between(self, 1, count) == 1;
}

/* Small sizes are as likely as large ones. */
static int64_t size_up_to(draft *self, int64_t most) {
  int64_t bound = most >> between(self, 0, 5);
  return between(self, 1, LK_MAX(bound, 1));
}

/* Three sizes up to `most` whose product is within `budget`, any of which may be the large one. */
static void draw_sizes(draft *self, int64_t most, int64_t budget, int64_t *out) {
  int64_t first = between(self, 0, 2);
  for (int64_t i = first; i < first + 3; i++) {
    out[i % 3] = size_up_to(self, LK_MIN(most, budget));
    budget /= out[i % 3];
  }
}

static lk_value input_of(draft *self, lk_dtype dtype, lk_shape shape, double least, double most) {
  lk_type drawn = {dtype == LK_F32 ? LK_BF16 : dtype, shape};
  lk_tensor values = random_tensor(drawn, least, most, self->seed + self->draws++);
  add_value(&self->inputs, NULL, as_dtype(&values, dtype));
  return lk_input(self->g, self->inputs.items[self->inputs.count - 1].name, dtype, shape);
}

static lk_value dense_floats(draft *self, lk_shape shape) {
  return input_of(self, LK_F32, shape, 0.25, 1.25);
}

/* An input, or one that is transposed, sliced or broadcast to that shape. */
static lk_value floats(draft *self, lk_shape shape) {
  int axis = (int)between(self, 0, shape.rank - 1);
  int other = (int)between(self, 0, shape.rank - 1);
  lk_shape stored = shape;
  switch (between(self, 0, 4)) {
  case 0: {
    int axes[LK_MAX_RANK];
    for (int i = 0; i < shape.rank; i++) {
      axes[i] = i == axis ? other : i == other ? axis : i;
      stored.dims[i] = shape.dims[axes[i]];
    }
    return lk_transpose(self->g, dense_floats(self, stored), shape.rank, axes);
  }
  case 1: {
    int64_t step = between(self, 1, 2);
    int64_t start = between(self, 0, 3);
    stored.dims[axis] = start + step * shape.dims[axis];
    lk_value x = dense_floats(self, stored);
    if (one_in(self, 4))
      return lk_slice(self->g, x, axis, -1, -1 - step * shape.dims[axis] + step - 1, -step);
    return lk_slice(self->g, x, axis, start, stored.dims[axis], step);
  }
  case 2:
    stored.dims[axis] = 1;
    return lk_expand(self->g, dense_floats(self, stored), shape);
  default:
    return dense_floats(self, shape);
  }
}

static lk_value perhaps_plus(draft *self, lk_value x, lk_shape shape) {
  return one_in(self, 2) ? lk_add(self->g, x, floats(self, shape)) : x;
}

static lk_value perhaps_with_addend(draft *self, lk_value x) {
  expect_ok(lk_graph_status(self->g));
  return perhaps_plus(self, x, lk_info(self->g, x)->type.shape);
}

static lk_value product(draft *self) {
  int64_t batch = one_in(self, 3) ? between(self, 2, 5) : 1;
  int64_t n[3] = {0};
  draw_sizes(self, 2400, 400000 / batch, n);
  lk_value a = floats(self, LK_SHAPE(one_in(self, 4) ? 1 : batch, n[0], n[1]));
  lk_value b = floats(self, one_in(self, 2) ? LK_SHAPE(n[1], n[2]) : LK_SHAPE(batch, n[1], n[2]));
  lk_value biased = perhaps_plus(self, lk_matmul(self->g, a, b), LK_SHAPE(n[2]));
  return perhaps_with_addend(self, biased);
}

/* With any window, on an image with up to `longest` pixels a side beyond the least. */
static lk_value convolution_of(draft *self, int groups, int64_t inputs_per_group,
                               int64_t outputs_per_group, int64_t longest) {
  lk_attrs attrs = {.groups = groups};
  int64_t channels = outputs_per_group * groups;
  lk_shape image = LK_SHAPE(between(self, 1, 3), inputs_per_group * groups, 0, 0);
  lk_shape filter = LK_SHAPE(channels, inputs_per_group, 0, 0);
  for (int i = 0; i < 2; i++) {
    lk_window *window = &attrs.window;
    filter.dims[2 + i] = between(self, 1, 5);
    window->stride[i] = one_in(self, 2) ? 1 : (int)between(self, 2, 4);
    window->dilation[i] = one_in(self, 2) ? 1 : (int)between(self, 2, 3);
    window->pad_before[i] = (int)between(self, 0, 4);
    window->pad_after[i] = (int)between(self, 0, 4);
    int64_t least = (filter.dims[2 + i] - 1) * window->dilation[i] - window->pad_before[i] -
                    window->pad_after[i];
    image.dims[2 + i] = LK_MAX(least, 0) + size_up_to(self, longest);
  }
  lk_value inputs[3] = {floats(self, image)};
  inputs[1] = floats(self, filter);
  if (one_in(self, 2)) inputs[2] = floats(self, LK_SHAPE(channels));
  return perhaps_with_addend(self, lk_emit(self->g, &lk_op_conv, &attrs, 3, inputs));
}

static lk_value grouped_convolution(draft *self) {
  int64_t group = (int64_t)1 << between(self, 0, 3);
  return convolution_of(self, (int)between(self, 2, 40 / group), group, group, 36 / group + 8);
}

static lk_value any_convolution(draft *self) {
  int groups = one_in(self, 3) ? (int)between(self, 2, 6) : 1;
  int64_t inputs = size_up_to(self, 80 / groups);
  int64_t outputs = between(self, 1, LK_MIN(800 / inputs, 80) / groups);
  return convolution_of(self, groups, inputs, outputs, 16);
}

/* Mostly of the sizes that minimal filtering takes. */
static lk_value three_by_three(draft *self) {
  lk_attrs attrs = {.groups = one_in(self, 4) ? (int)between(self, 2, 3) : 1};
  int64_t inputs_per_group = 16 * size_up_to(self, 9 / attrs.groups);
  int64_t outputs = 16 * size_up_to(self, 160 / inputs_per_group / attrs.groups + 1) * attrs.groups;
  if (one_in(self, 4)) { /* Narrow groups, which are merged. */
    inputs_per_group = 8;
    attrs.groups = 2 * (int)between(self, 1, 5);
    outputs = inputs_per_group * attrs.groups;
  }
  int64_t pixels = 100000 / LK_MAX(inputs_per_group, 16) / outputs;
  int stride = (int)between(self, 1, 2);
  lk_shape image = LK_SHAPE(size_up_to(self, 5), inputs_per_group * attrs.groups, 0, 0);
  pixels /= image.dims[0];
  for (int i = 0; i < 2; i++) {
    attrs.window.stride[i] = stride;
    attrs.window.dilation[i] = 1;
    attrs.window.pad_before[i] = one_in(self, 2) ? 1 : (int)between(self, 0, 3);
    attrs.window.pad_after[i] = one_in(self, 2) ? 1 : (int)between(self, 0, 3);
    int64_t side = between(self, 4, LK_MAX(pixels / (i ? 1 : 4), 4));
    pixels /= side;
    image.dims[2 + i] = side * stride - between(self, 0, 1);
  }
  lk_value inputs[3] = {floats(self, image)};
  inputs[1] = floats(self, LK_SHAPE(outputs, inputs_per_group, 3, 3));
  if (one_in(self, 2)) inputs[2] = floats(self, LK_SHAPE(outputs));
  lk_value y = lk_emit(self->g, &lk_op_conv, &attrs, 3, inputs);
  if (one_in(self, 4)) { /* A second use gives the input's gradient an addend. */
    inputs[1] = floats(self, lk_shape_of(self->g, inputs[1]));
    y = lk_add(self->g, y, lk_emit(self->g, &lk_op_conv, &attrs, 3, inputs));
  }
  return perhaps_with_addend(self, y);
}

static lk_value attention(draft *self) {
  int64_t n[3] = {0};
  draw_sizes(self, 300, 40000, n);
  int64_t samples = between(self, 1, 2);
  int64_t heads = between(self, 1, 3);
  n[1] += 3; /* The gradient of a softmax over very few keys is mostly rounding. */
  int64_t group = one_in(self, 2) ? 1 : between(self, 2, 5);
  lk_value q = floats(self, LK_SHAPE(samples, heads * group, n[0], n[2]));
  lk_value k = input_of(self, LK_F32, LK_SHAPE(samples, heads, n[1], n[2]), -1, 1);
  lk_value v = floats(self, LK_SHAPE(samples, heads, n[1], size_up_to(self, n[2] + 8)));
  lk_attrs attrs = {.scale = 0.125, .causal = one_in(self, 2)};
  lk_shape shape = LK_SHAPE(samples, heads * group, n[0], n[1]);
  for (int axis = 0; axis < 3; axis++)
    if (one_in(self, 2)) shape.dims[axis] = 1;
  lk_value mask = one_in(self, 2) ? input_of(self, LK_F32, shape, -2, 2) : LK_NO_VALUE;
  const lk_op_def *op = mask || group > 1 ? &lk_op_general_attention : &lk_op_attention;
  return lk_emit(self->g, op, &attrs, LK_INPUTS(q, k, v, mask));
}

static lk_shape any_shape(draft *self) {
  lk_shape shape = {3};
  draw_sizes(self, 3000, 100000, shape.dims);
  return shape;
}

static lk_value pointwise(draft *self) {
  lk_graph *g = self->g;
  lk_shape shape = any_shape(self);
  lk_value x = floats(self, shape);
  if (one_in(self, 2)) x = lk_tanh(g, x);
  if (one_in(self, 2)) x = lk_mul(g, x, lk_sigmoid(g, x));
  lk_value other = floats(self, shape);
  if (one_in(self, 2)) return lk_mul(g, x, other);
  lk_value is_small = lk_less(g, floats(self, shape), lk_scalar(g, LK_F32, 0.75));
  return lk_where(g, is_small, x, lk_erf(g, other));
}

static lk_value reduced(draft *self, const lk_op_def *op, lk_value x) {
  lk_attrs attrs = {.scale = 0.5};
  for (int64_t axis = 0, chosen = between(self, 1, 7); axis < 3; axis++)
    if (chosen >> axis & 1) attrs.axes[attrs.axis_count++] = (int)axis;
  return lk_emit(self->g, op, &attrs, LK_INPUTS(x));
}

static lk_value sum(draft *self) {
  lk_value x = floats(self, any_shape(self));
  return reduced(self, one_in(self, 3) ? &lk_op_max : &lk_op_sum, x);
}

static lk_value sum_of_chain(draft *self) {
  lk_shape shape = any_shape(self);
  lk_value x = floats(self, shape);
  return reduced(self, &lk_op_sum, lk_mul(self->g, x, one_in(self, 3) ? x : floats(self, shape)));
}

/* Without a gradient, a maximum or a product is its chain's only reader. */
static lk_value extreme_of_chain(draft *self) {
  lk_graph *g = self->g;
  lk_value x = floats(self, any_shape(self));
  lk_value y = reduced(self, &lk_op_max, one_in(self, 2) ? lk_neg(g, x) : lk_exp(g, x));
  return perhaps_with_addend(self, lk_detach(g, y));
}

/* The factors are 1 but for a few of 2 and -0.5, so that any precision holds their product. */
static lk_value product_of_axes(draft *self) {
  lk_graph *g = self->g;
  lk_value x = input_of(self, LK_F32, any_shape(self), 1, 1);
  const lk_tensor *factors = &self->inputs.items[0].tensor;
  for (int i = 0; i < 12; i++)
    lk_set(factors, (size_t)between(self, 0, (int64_t)lk_size(factors) - 1), i % 2 ? 2 : -0.5);
  if (one_in(self, 2)) x = lk_move_axis(g, x, 2, 0);
  if (one_in(self, 2)) return reduced(self, &lk_op_product, x);
  return lk_detach(g, reduced(self, &lk_op_product, lk_neg(g, x)));
}

static lk_value pad(draft *self) {
  lk_attrs attrs = {.index = (int)between(self, LK_PAD_CONSTANT, LK_PAD_WRAP), .shape = {4}};
  attrs.shape.dims[0] = between(self, 1, 3);
  draw_sizes(self, 200, 15000, attrs.shape.dims + 1);
  lk_value x = floats(self, attrs.shape);
  for (int axis = 0; axis < 4; axis++) {
    if (one_in(self, 2)) continue;
    attrs.axes[axis] = (int)between(self, 0, 3);
    attrs.shape.dims[axis] += attrs.axes[axis] + between(self, 0, 2);
  }
  return lk_emit(self->g, &lk_op_pad, &attrs, LK_INPUTS(x, lk_scalar(self->g, LK_F32, 2)));
}

static lk_value batch_norm(draft *self) {
  lk_shape shape = any_shape(self);
  shape.dims[0] += 7;
  lk_value inputs[5] = {input_of(self, LK_F32, shape, -1, 2)};
  for (int i = 1; i < 5; i++)
    inputs[i] = dense_floats(self, LK_SHAPE(shape.dims[1]));
  lk_value outputs[MOST_VALUES];
  lk_emit_all(self->g, &lk_op_batch_norm, &(lk_attrs){.epsilon = 0x1p-4}, 5, inputs, outputs);
  return perhaps_with_addend(self, outputs[0]);
}

/* Adds each channel's mean and mean square. */
static lk_value plus_moments(lk_graph *g, lk_value y) {
  if (lk_rank_of(g, y) == 3) y = lk_flatten(g, y, 2);
  int64_t channels = lk_dim(g, y, 1);
  lk_value sums = lk_emit(g, &lk_op_channel_moments, NULL, LK_INPUTS(y));
  lk_value means = lk_cast(g, lk_div(g, sums, lk_slice(g, sums, 0, -1, INT64_MAX, 1)), LK_F32);
  lk_value both = lk_add(g, lk_slice(g, means, 0, 0, channels, 1),
                         lk_sqrt(g, lk_slice(g, means, 0, channels, 2 * channels, 1)));
  return lk_add(g, y, lk_per_channel(g, both, lk_rank_of(g, y)));
}

/* Of a layer that can take its output's moments. */
static lk_value moments(draft *self) {
  lk_value (*const layers[])(draft *) = {product, grouped_convolution, three_by_three};
  return plus_moments(self->g, layers[between(self, 0, 2)](self));
}

/* With fewer rows, a product leaves its moments to another kernel. */
static lk_value tall_product(draft *self) {
  int64_t rows = LK_MOST_PACKED_ROWS + size_up_to(self, 200);
  int64_t depth = size_up_to(self, 1200);
  int64_t columns = between(self, 1, LK_MIN(2400 / depth, 80));
  lk_value a = dense_floats(self, LK_SHAPE(rows, depth));
  lk_value y = lk_matmul(self->g, a, dense_floats(self, LK_SHAPE(depth, columns)));
  return plus_moments(self->g, perhaps_with_addend(self, y));
}

/* More pixels than a cache holds, so that kernels take them in several bands. */
static lk_value large_convolution(draft *self) {
  lk_attrs attrs = {.groups = 1};
  lk_shape image = LK_SHAPE(3, 1, 0, 0);
  lk_shape filter = LK_SHAPE(between(self, 33, 40), 1, 3, 2);
  for (int i = 0; i < 2; i++) {
    attrs.window.stride[i] = (int)between(self, 1, 2);
    attrs.window.dilation[i] = 1;
    attrs.window.pad_before[i] = (int)between(self, 0, 1);
    attrs.window.pad_after[i] = (int)between(self, 0, 1);
    image.dims[2 + i] = between(self, 55, 70) * attrs.window.stride[i];
  }
  lk_value x = floats(self, image);
  lk_value y = lk_emit(self->g, &lk_op_conv, &attrs, LK_INPUTS(x, floats(self, filter)));
  return plus_moments(self->g, perhaps_with_addend(self, y));
}

/* The samples' inputs come first, and then the weights. */
static lk_value linear_of(draft *self, int64_t rows, int64_t depth, int64_t columns) {
  lk_graph *g = self->g;
  bool transposes = one_in(self, 2);
  lk_shape weight = transposes ? LK_SHAPE(columns, depth) : LK_SHAPE(depth, columns);
  lk_value x = input_of(self, LK_F32, LK_SHAPE(rows, depth), -1, 1);
  lk_value addend = input_of(self, LK_F32, LK_SHAPE(rows, columns), -1, 1);
  lk_value y = lk_gemm(g, x, false, input_of(self, LK_F32, weight, -1, 1), transposes);
  if (one_in(self, 3)) y = lk_add(g, y, dense_floats(self, LK_SHAPE(columns)));
  return one_in(self, 2) ? lk_add(g, y, addend) : y;
}

static lk_value exact_product(draft *self) {
  int64_t n[3] = {0};
  draw_sizes(self, 2400, 400000, n);
  return linear_of(self, n[0], n[1], n[2]);
}

/* Two sizes are large, so that one of the three products has a result that goes past the cache,
 * and the others have many blocks. */
static lk_value large_product(draft *self) {
  int64_t rows = between(self, 2, 4);
  int64_t depth = 16 * between(self, 66, 80);
  return linear_of(self, rows, depth, 16 * between(self, 50, 60));
}

static lk_value lookup(draft *self) {
  lk_shape shape = any_shape(self);
  int axis = (int)between(self, 0, 2);
  double rows = (double)shape.dims[axis];
  lk_value table = floats(self, shape);
  lk_shape count = LK_SHAPE(size_up_to(self, 2 * shape.dims[axis]));
  lk_value indices = input_of(self, one_in(self, 2) ? LK_I32 : LK_I64, count, -rows, rows - 1);
  return lk_emit(self->g, &lk_op_gather, &(lk_attrs){.axis = axis}, LK_INPUTS(table, indices));
}

static lk_value top_k(draft *self) {
  lk_shape shape = any_shape(self);
  lk_value x = floats(self, shape);
  lk_value outputs[2];
  lk_attrs attrs = {.index = (int)size_up_to(self, shape.dims[2])};
  lk_emit_all(self->g, &lk_op_top_k, &attrs, 1, &x, outputs);
  return outputs[0];
}

/* Slices that mostly cover an axis, each of which meets the same weight. */
static lk_value recurrence(draft *self) {
  lk_graph *g = self->g;
  int64_t steps = between(self, 2, 7);
  int64_t width = one_in(self, 3) ? 64 * between(self, 1, 3) : size_up_to(self, 40);
  int64_t rows = size_up_to(self, 20);
  lk_value x = floats(self, LK_SHAPE(steps * rows + one_in(self, 4), width));
  lk_value weight = floats(self, LK_SHAPE(width, width));
  bool transposes = one_in(self, 2);
  lk_value total = LK_NO_VALUE;
  for (int64_t step = 0, first = between(self, 0, steps); step < steps; step++) {
    int64_t start = (first + step + one_in(self, 12)) % steps * rows;
    lk_value part = lk_slice(g, x, 0, start, start + rows, 1);
    part = transposes ? lk_linear(g, part, weight, LK_NO_VALUE) : lk_matmul(g, part, weight);
    part = lk_mul(g, part, lk_scalar(g, LK_F32, 1 + (double)step));
    total = total ? lk_add(g, total, part) : part;
  }
  return total;
}

typedef struct family {
  lk_value (*build)(draft *self);
  size_t seeds;
  bool is_exact; /* Given fp32 results, bf16 has nothing to round. */
} family;

static bool multiplies_bf16_itself(void) {
  return tested_panel_form(LK_BF16).width > 0;
}

/* As for weights' gradients and logits: the factors are bf16, but the results are fp32. */
static value_list run_with_wide_results(lk_graph *step, const value_list *inputs, int threads) {
  expect_ok(lk_fuse_epilogues(&step));
  expect_ok(lk_set_precision(&step, &(lk_state_layout){.low = LK_BF16}));
  return run_compiled(step, inputs, &(backend_choice){LK_F32, threads});
}

static void check_seed(const family *kind, uint64_t seed) {
  draft self = {lk_random(seed, 0), .g = new_graph()};
  lk_output(self.g, "y", kind->build(&self));
  expect_ok(lk_graph_status(self.g));
  value_list inputs = self.inputs;
  lk_graph *plain = specialized(self.g, &inputs);
  add_gradients(plain, &inputs);
  value_list want = run_reference(plain, &inputs);

  for (int is_low = 0; is_low <= runs_in(LK_BF16); is_low++) {
    inputs = self.inputs;
    lk_graph *step = specialized(self.g, &inputs);
    expect_ok(lk_raise(&step));
    add_gradients(step, &inputs);
    backend_choice choice = {is_low ? LK_BF16 : LK_F32, (int)between(&self, 1, 4), true};
    value_list got = run_compiled(step, &inputs, &choice);
    int worst = 0;
    double gap = gap_between(&got, &want, &worst);
    expect(gap <= 4 * tolerance_of(choice.precision),
           "seed %" PRIu64 " in %s on %d threads: '%s' is off by %g. It ran: %s", seed,
           lk_dtype_name(choice.precision), choice.threads, want.items[worst].name, gap,
           choice.ops.text);
  }
  if (!kind->is_exact || !multiplies_bf16_itself()) return;
  value_list got = run_with_wide_results(plain, &inputs, (int)between(&self, 1, 4));
  int worst = 0;
  double gap = gap_between(&got, &want, &worst);
  expect(gap <= 4 * tolerance_of(LK_F32), "seed %" PRIu64 " with wide results: '%s' is off by %g",
         seed, want.items[worst].name, gap);
}

static void check_family(void **state) {
  const family *kind = *state;
  lk_range seeds = seeds_to_try(tests_on_gpu() ? USUAL_SEEDS_ON_GPU : kind->seeds);
  for (uint64_t seed = seeds.begin; seed < seeds.end; seed++) {
    check_seed(kind, seed);
    clean_up(state);
  }
}

/* ---- A sample's bits ---- */

static lk_tensor rows_of(lk_tensor whole, lk_range rows) {
  size_t row_bytes = lk_type_bytes(&whole.type) / (size_t)whole.type.shape.dims[0];
  whole.data = (char *)whole.data + rows.begin * row_bytes;
  whole.type.shape.dims[0] = (int64_t)lk_range_size(rows);
  return whole;
}

/* The output and the input's gradient for some of a batch's rows, from a product with several
 * blocks of depth. */
static value_list run_rows(uint64_t seed, size_t batch, lk_range rows, bool has_wide_results) {
  enum { X, ADDEND };
  draft whole = {lk_random(seed, 0), .g = new_graph()};
  int64_t columns = between(&whole, 32, 70);
  int64_t depth = one_in(&whole, 2) ? 32 * between(&whole, 33, 60) : between(&whole, 1025, 1900);
  draft self = whole;
  self.g = new_graph();
  linear_of(&whole, (int64_t)batch, depth, columns);
  lk_output(self.g, "y", linear_of(&self, (int64_t)lk_range_size(rows), depth, columns));
  for (int i = X; i <= ADDEND; i++)
    self.inputs.items[i].tensor = rows_of(whole.inputs.items[i].tensor, rows);
  lk_graph *step = specialized(self.g, &self.inputs);
  add_gradients(step, &self.inputs);
  step->result_count = 2;
  /* Any values do as the output's gradient, as long as they go with the sample. */
  self.inputs.items[self.inputs.count - 1].tensor = self.inputs.items[ADDEND].tensor;
  int threads = (int)between(&self, 1, 2) + (int)(rows.begin % 2);
  if (has_wide_results) return run_with_wide_results(step, &self.inputs, threads);
  return run_compiled(step, &self.inputs, &(backend_choice){LK_BF16, threads, true});
}

static void rows_round_alike_anywhere_in_a_product(void **state) {
  enum { BATCH = 70 };
  /* The addend of a single row would be fused as a bias. */
  static const lk_range shards[] = {{0, 2}, {5, 25}, {30, BATCH}};
  if (!multiplies_bf16_itself()) skip();
  lk_range seeds = seeds_to_try(SLOW_SEEDS);
  for (uint64_t seed = seeds.begin; seed < seeds.end; seed++) {
    for (int is_wide = 0; is_wide < 2; is_wide++) {
      value_list whole = run_rows(seed, BATCH, (lk_range){0, BATCH}, is_wide);
      for (size_t i = 0; i < LK_COUNT(shards); i++) {
        value_list want = whole;
        for (int k = 0; k < want.count; k++)
          want.items[k].tensor = rows_of(whole.items[k].tensor, shards[i]);
        value_list got = run_rows(seed, BATCH, shards[i], is_wide);
        expect_same_values(&got, &want, 0);
      }
    }
    clean_up(state);
  }
}

int main(void) {
#define FAMILY_OF(build, ...)                                                                      \
  {                                                                                                \
    #build, check_family, NULL, clean_up, &(family) {                                              \
      build, __VA_ARGS__                                                                           \
    }                                                                                              \
  }
#define FAMILY(build) FAMILY_OF(build, USUAL_SEEDS)
  const struct CMUnitTest tests[] = {FAMILY(product),        FAMILY(grouped_convolution),
                                     FAMILY(three_by_three), FAMILY(attention),
                                     FAMILY(pointwise),      FAMILY(sum),
                                     FAMILY(batch_norm),     FAMILY(lookup),
                                     FAMILY(top_k),          FAMILY(recurrence)};
  /* On a GPU these are made of kernels that the others check. */
  const struct CMUnitTest on_cpu[] = {FAMILY(sum_of_chain),
                                      FAMILY(extreme_of_chain),
                                      FAMILY(product_of_axes),
                                      FAMILY(pad),
                                      FAMILY(moments),
                                      FAMILY(any_convolution),
                                      FAMILY_OF(tall_product, USUAL_SEEDS / 4),
                                      FAMILY_OF(large_convolution, SLOW_SEEDS),
                                      FAMILY_OF(exact_product, USUAL_SEEDS, .is_exact = true),
                                      FAMILY_OF(large_product, SLOW_SEEDS, .is_exact = true),
                                      TEST(rows_round_alike_anywhere_in_a_product)};
  int failures = cmocka_run_group_tests(tests, NULL, NULL);
  return failures + (tests_on_gpu() ? 0 : cmocka_run_group_tests(on_cpu, NULL, NULL));
}
