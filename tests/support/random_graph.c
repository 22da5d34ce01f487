/* Each recipe takes a value and bends it to the rank that its op needs. Values stay near 1 in size.
 * Calls that draw or emit stand in statements of their own, so a seed means one graph. */
#include "tests/support/random_graph.h"

#include "runtime/random.h"

#include <math.h>

enum { FEWEST_STEPS = 3, MOST_STEPS = 10, MOST_INPUTS = 12, MOST_ELEMENTS = 1500, MOST_RANK = 5 };

typedef struct maker {
  lk_graph *g;
  random_graph *out;
  uint64_t seed, draws;
  int count;
  lk_value values[MOST_STEPS + 1];
  bool is_read[MOST_STEPS + 1];
} maker;

static int draw(maker *self, int64_t count) {
  return (int)(lk_random(self->seed, self->draws++) % (uint64_t)count);
}

/* Sizes of 1, odd ones, and those around a vector's width. */
static int64_t draw_dim(maker *self) {
  static const int64_t dims[] = {1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 16, 17};
  return dims[draw(self, LK_COUNT(dims))];
}

static int draw_axis(maker *self, lk_value x) {
  return draw(self, lk_rank_of(self->g, x));
}

static lk_tensor draw_tensor(maker *self, lk_type type, double least, double most) {
  return random_tensor(type, least, most, lk_random(self->seed, self->draws++));
}

static lk_value noise(maker *self, lk_shape shape) {
  lk_tensor values = draw_tensor(self, (lk_type){LK_F32, shape}, -1, 1);
  return lk_constant(self->g, LK_F32, shape, values.data);
}

static lk_value new_input(maker *self, lk_shape shape) {
  value_list *inputs = &self->out->inputs;
  if (inputs->count == MOST_INPUTS) return noise(self, shape);
  lk_tensor values = draw_tensor(self, (lk_type){LK_BF16, shape}, -1, 1);
  add_value(inputs, NULL, as_dtype(&values, LK_F32));
  return lk_input(self->g, inputs->items[inputs->count - 1].name, LK_F32, shape);
}

static lk_value shuffle_axes(maker *self, lk_value x) {
  int from = draw_axis(self, x);
  return lk_move_axis(self->g, x, from, draw_axis(self, x));
}

/* A tensor of this shape: an earlier value, cut from one, or new and perhaps stored transposed. */
static lk_value operand(maker *self, lk_shape shape) {
  lk_graph *g = self->g;
  for (int tries = 0; tries < 3; tries++) {
    int index = draw(self, self->count);
    lk_value earlier = self->values[index];
    size_t size = lk_elements(&shape);
    if (lk_size_of(g, earlier) != size && (tries || lk_size_of(g, earlier) < size)) continue;
    self->is_read[index] = true;
    if (lk_size_of(g, earlier) > size)
      earlier = lk_slice(g, lk_reshape(g, earlier, LK_SHAPE(LK_UNKNOWN)), 0, -(int64_t)size,
                         INT64_MAX, 1);
    return lk_reshape(g, earlier, shape);
  }
  if (shape.rank < 2 || draw(self, 3)) return new_input(self, shape);
  lk_shape stored = shape;
  stored.dims[shape.rank - 1] = shape.dims[shape.rank - 2];
  stored.dims[shape.rank - 2] = shape.dims[shape.rank - 1];
  return lk_move_axis(g, new_input(self, stored), -1, -2);
}

/* Merges the leading axes, or splits off factors and adds dims of 1. */
static lk_value with_rank(maker *self, lk_value x, int rank) {
  lk_shape shape = lk_shape_of(self->g, x);
  for (; shape.rank > rank; shape.rank--) {
    shape.dims[1] *= shape.dims[0];
    memmove(shape.dims, shape.dims + 1, (size_t)(shape.rank - 1) * sizeof(int64_t));
  }
  for (; shape.rank < rank; shape.rank++) {
    int axis = draw(self, shape.rank);
    int64_t factor = shape.dims[axis] % 2 == 0 ? 2 : shape.dims[axis] % 3 == 0 ? 3 : 1;
    memmove(shape.dims + axis + 1, shape.dims + axis,
            (size_t)(shape.rank - axis) * sizeof(int64_t));
    shape.dims[axis] = factor;
    shape.dims[axis + 1] /= factor;
  }
  return lk_reshape(self->g, x, shape);
}

/* Repeated elements would be ties that rounding decides. */
static lk_value without_ties(maker *self, lk_value x) {
  x = lk_add(self->g, x, noise(self, lk_shape_of(self->g, x)));
  return draw(self, 2) ? shuffle_axes(self, x) : x;
}

/* ---- Pointwise ops ---- */

static lk_value broadcast_operand(maker *self, lk_value x) {
  lk_shape full = lk_shape_of(self->g, x);
  bool is_smaller = draw(self, 2);
  lk_shape shape = {0};
  for (int axis = is_smaller ? draw(self, full.rank + 1) : 0; axis < full.rank; axis++)
    shape.dims[shape.rank++] = is_smaller && draw(self, 3) == 0 ? 1 : full.dims[axis];
  return operand(self, shape);
}

static lk_value make_unary(maker *self, lk_value x) {
  static lk_value (*const functions[])(lk_graph *, lk_value) = {
      lk_tanh, lk_sigmoid, lk_gelu, lk_gelu_tanh, lk_erf, lk_sin, lk_neg, lk_atan};
  for (int count = 1 + draw(self, 3); count > 0; count--)
    x = functions[draw(self, LK_COUNT(functions))](self->g, x);
  return x;
}

static lk_value make_binary(maker *self, lk_value x) {
  static lk_value (*const functions[])(lk_graph *, lk_value, lk_value) = {lk_add, lk_add, lk_sub,
                                                                          lk_mul};
  lk_graph *g = self->g;
  lk_value other = broadcast_operand(self, x);
  if (draw(self, 6) == 0) return lk_div(g, x, lk_exp(g, lk_tanh(g, other)));
  int choice = draw(self, LK_COUNT(functions));
  return draw(self, 2) ? functions[choice](g, x, other) : functions[choice](g, other, x);
}

static lk_value make_kink(maker *self, lk_value x) {
  lk_graph *g = self->g;
  x = without_ties(self, x);
  int choice = draw(self, 4);
  if (choice < 2) return choice ? lk_relu(g, x) : lk_abs(g, x);
  lk_value other = broadcast_operand(self, x);
  if (choice == 2) return lk_maximum(g, other, x);
  lk_value is_less = lk_less(g, x, other);
  return lk_where(g, is_less, lk_tanh(g, x), other);
}

static lk_value make_dropout(maker *self, lk_value x) {
  return lk_dropout(self->g, x, 0.25);
}

/* ---- Views and indexing ---- */

static lk_value make_reshape(maker *self, lk_value x) {
  return with_rank(self, x, 1 + draw(self, MOST_RANK));
}

static lk_value make_slice(maker *self, lk_value x) {
  int axis = draw_axis(self, x);
  int64_t dim = lk_dim(self->g, x, axis);
  int64_t skipped = draw(self, (dim + 1) / 2);
  int64_t step = 1 + draw(self, 2);
  if (draw(self, 2)) return lk_slice(self->g, x, axis, skipped, INT64_MAX, step);
  return lk_slice(self->g, x, axis, -1 - skipped, INT64_MIN, -step);
}

static lk_value make_expand(maker *self, lk_value x) {
  int axis = draw_axis(self, x);
  lk_shape shape = lk_shape_of(self->g, x);
  shape.dims[axis] = draw_dim(self);
  return lk_expand(self->g, lk_slice(self->g, x, axis, -1, INT64_MAX, 1), shape);
}

static lk_value make_concat(maker *self, lk_value x) {
  int axis = draw_axis(self, x);
  lk_shape shape = lk_shape_of(self->g, x);
  shape.dims[axis] = 1 + draw(self, 3);
  lk_value parts[3] = {operand(self, shape), x};
  parts[2] = lk_slice(self->g, x, axis, 0, draw(self, 2), 1); /* It may be empty. */
  int first = draw(self, 2);
  return lk_concat(self->g, 3 - first, parts + first, axis);
}

static lk_value make_gather(maker *self, lk_value x) {
  int axis = draw_axis(self, x);
  bool is_batched = draw(self, 3) == 0;
  lk_shape shape = is_batched ? lk_shape_of(self->g, x) : LK_SHAPE(0);
  shape.dims[shape.rank - 1] = 1 + draw(self, 6);
  double dim = (double)lk_dim(self->g, x, is_batched ? -1 : axis);
  lk_dtype dtype = draw(self, 2) ? LK_I64 : LK_I32;
  lk_tensor places = draw_tensor(self, (lk_type){dtype, shape}, -dim, dim - 1);
  lk_value indices = lk_constant(self->g, dtype, shape, places.data);
  return is_batched ? lk_take_along_last(self->g, x, indices)
                    : lk_gather(self->g, x, indices, axis);
}

static lk_value make_top_k(maker *self, lk_value x) {
  x = without_ties(self, x);
  lk_value indices = LK_NO_VALUE;
  lk_value values =
      lk_top_k(self->g, x, 1 + draw(self, LK_MIN(lk_dim(self->g, x, -1), 5)), &indices);
  if (draw(self, 2)) return values;
  lk_value table = operand(self, lk_shape_of(self->g, x));
  return lk_mul(self->g, values, lk_take_along_last(self->g, table, indices));
}

/* ---- Reductions ---- */

typedef lk_value reduction(lk_graph *g, lk_value x, int count, const int *axes, bool keep_dim);

static lk_value reduced(maker *self, reduction *reduce, lk_value x) {
  int rank = lk_rank_of(self->g, x);
  int axes[] = {draw_axis(self, x), 0};
  axes[1] = draw_axis(self, x);
  int count = axes[0] == axes[1] || draw(self, 2) ? 1 : 2;
  lk_value y = reduce(self->g, x, count, axes, count == rank || draw(self, 2));
  return lk_rank_of(self->g, y) == rank && draw(self, 2) ? lk_sub(self->g, x, y) : y;
}

static lk_value make_sum(maker *self, lk_value x) {
  if (draw(self, 2)) return reduced(self, lk_reduce_mean, x);
  return reduced(self, lk_reduce_sum, lk_scale(self->g, x, 0.125));
}

static lk_value make_max(maker *self, lk_value x) {
  return reduced(self, lk_reduce_max, without_ties(self, x));
}

static lk_value make_softmax(maker *self, lk_value x) {
  return lk_softmax(self->g, x, draw_axis(self, x));
}

/* ---- Layers ---- */

/* So that a sum of `terms` products stays near 1. */
static lk_value weight_for(maker *self, lk_shape shape, size_t terms) {
  return lk_scale(self->g, operand(self, shape), exp2(-floor(log2((double)terms) / 2)));
}

/* Biases and residuals, which the passes move into the op that made `y`. */
static lk_value with_epilogue(maker *self, lk_value y) {
  if (draw(self, 2)) y = lk_add(self->g, y, operand(self, LK_SHAPE(lk_dim(self->g, y, -1))));
  if (draw(self, 4) == 0) y = shuffle_axes(self, y);
  return draw(self, 2) ? lk_add(self->g, operand(self, lk_shape_of(self->g, y)), y) : y;
}

static lk_value make_matmul(maker *self, lk_value x) {
  lk_graph *g = self->g;
  if (lk_rank_of(g, x) < 2) x = with_rank(self, x, 2);
  lk_shape own = lk_shape_of(g, x);
  lk_shape shape = {0};
  for (int axis = draw(self, own.rank - 1); axis < own.rank - 2; axis++)
    shape.dims[shape.rank++] = draw(self, 3) ? own.dims[axis] : 1;
  bool is_left = draw(self, 4) == 0;
  int64_t inner = own.dims[own.rank - 1 - is_left];
  shape.dims[shape.rank + is_left] = inner;
  shape.dims[shape.rank + !is_left] = draw_dim(self);
  shape.rank += 2;
  lk_value other = weight_for(self, draw(self, 8) ? shape : LK_SHAPE(inner), (size_t)inner);
  return with_epilogue(self, is_left ? lk_matmul(g, other, x) : lk_matmul(g, x, other));
}

/* One that fits the image. */
static lk_window draw_window(maker *self, lk_value image, bool dilates) {
  lk_window window = {.same_padding = draw(self, 5) == 0};
  for (int axis = 0; axis < 2; axis++) {
    int64_t size = 1 + draw(self, 3);
    window.stride[axis] = 1 + draw(self, 2);
    window.dilation[axis] = dilates && draw(self, 4) == 0 ? 2 : 1;
    if (lk_dim(self->g, image, 2 + axis) <= (size - 1) * window.dilation[axis]) size = 1;
    window.size[axis] = size;
    window.pad_before[axis] = draw(self, size);
    window.pad_after[axis] = draw(self, size);
  }
  return window;
}

static lk_value make_conv(maker *self, lk_value x) {
  x = with_rank(self, x, 4);
  int64_t channels = lk_dim(self->g, x, 1);
  int64_t groups = draw(self, 3) ? 1 : channels;
  if (channels % 2 == 0 && draw(self, 4) == 0) groups = 2;
  lk_window window = draw_window(self, x, true);
  int64_t filters = groups > 1 ? groups * (1 + draw(self, 2)) : draw_dim(self);
  lk_shape shape = LK_SHAPE(filters, channels / groups, window.size[0], window.size[1]);
  lk_value filter = weight_for(self, shape, lk_span(&shape, 1, 4));
  lk_value bias = draw(self, 2) ? operand(self, LK_SHAPE(filters)) : LK_NO_VALUE;
  return with_epilogue(self, lk_conv(self->g, x, filter, bias, window, (int)groups));
}

static lk_window draw_pooling(maker *self, lk_value image) {
  lk_window window = draw_window(self, image, false);
  window.adaptive = draw(self, 5) == 0;
  window.ceil_mode = !window.same_padding && draw(self, 2);
  window.count_padding = draw(self, 2);
  return window;
}

static lk_value make_average_pool(maker *self, lk_value x) {
  x = with_rank(self, x, 4);
  return lk_average_pool(self->g, x, draw_pooling(self, x));
}

static lk_value make_max_pool(maker *self, lk_value x) {
  x = without_ties(self, with_rank(self, x, 4));
  return lk_max_pool(self->g, x, draw_pooling(self, x));
}

/* The norms' large epsilon keeps a few close values from magnifying their rounding. */
static const double epsilon = 0.25;

static lk_value make_batch_norm(maker *self, lk_value x) {
  lk_graph *g = self->g;
  x = with_rank(self, x, LK_MAX(lk_rank_of(g, x), 2));
  lk_shape vector = LK_SHAPE(lk_dim(g, x, 1));
  lk_value scale = operand(self, vector);
  lk_value bias = operand(self, vector);
  lk_value running = lk_expand(g, lk_scalar(g, LK_F32, 0.5), vector);
  x = lk_batch_norm(g, x, scale, bias, running, running, 0.1, epsilon);
  return draw(self, 2) ? lk_add(g, x, operand(self, lk_shape_of(g, x))) : x;
}

static lk_value make_residual_block(maker *self, lk_value x) {
  x = make_batch_norm(self, x);
  return lk_relu(self->g, x);
}

static lk_value make_layer_norm(maker *self, lk_value x) {
  lk_shape vector = LK_SHAPE(lk_dim(self->g, x, -1));
  lk_value scale = operand(self, vector);
  if (draw(self, 3) == 0) return lk_rms_norm(self->g, x, scale, epsilon);
  lk_value bias = draw(self, 3) ? operand(self, vector) : LK_NO_VALUE;
  return lk_layer_norm(self->g, x, scale, bias, epsilon);
}

/* As exporters write it. Another axis than the last, or other operands, make near misses. */
static lk_value make_spelled_norm(maker *self, lk_value x) {
  lk_graph *g = self->g;
  int axis = draw(self, 3) ? -1 : draw_axis(self, x);
  if (draw(self, 2)) x = lk_sub(g, x, lk_reduce_mean(g, x, 1, &axis, true));
  lk_value variance = lk_reduce_mean(g, lk_mul(g, x, x), 1, &axis, true);
  x = lk_div(g, x, lk_sqrt(g, lk_add(g, variance, lk_scalar(g, LK_F32, epsilon))));
  for (int count = draw(self, 4); count > 0; count--) {
    lk_value other =
        draw(self, 3) ? operand(self, LK_SHAPE(lk_dim(g, x, -1))) : broadcast_operand(self, x);
    x = draw(self, 2) ? lk_mul(g, other, x) : lk_add(g, x, other);
  }
  return x;
}

static lk_value make_spelled_gelu(maker *self, lk_value x) {
  lk_graph *g = self->g;
  lk_value gate = lk_erf(g, lk_scale(g, x, draw(self, 4) ? M_SQRT1_2 : 0.75));
  gate = lk_add(g, gate, lk_scalar(g, LK_F32, 1));
  return lk_scale(g, lk_mul(g, x, gate), draw(self, 4) ? 0.5 : 0.25);
}

/* As one op, or spelled out for the passes to find. */
static lk_value make_attention(maker *self, lk_value x) {
  lk_graph *g = self->g;
  lk_value q = with_rank(self, x, 4);
  lk_shape shape = lk_shape_of(g, q);
  shape.dims[2] = draw_dim(self);
  lk_value k = operand(self, shape);
  lk_value v = operand(self, shape);
  double scale = 1 / sqrt((double)shape.dims[3]);
  bool is_causal = draw(self, 2);
  if (draw(self, 2)) return lk_attention(g, q, k, v, scale, is_causal);
  lk_value scores = lk_scale(g, lk_matmul(g, q, lk_move_axis(g, k, 2, 3)), scale);
  lk_value shown = lk_lower_triangle(g, lk_dim(g, q, 2), shape.dims[2], 0);
  if (is_causal) scores = lk_where(g, shown, scores, lk_scalar(g, LK_F32, -INFINITY));
  return lk_matmul(g, lk_softmax(g, scores, -1), v);
}

/* ---- Whole graphs ---- */

typedef struct recipe {
  const char *name;
  lk_value (*make)(maker *, lk_value);
  bool jumps;
} recipe;

static const recipe recipes[] = {
    {"unary", make_unary},
    {"binary", make_binary},
    {"binary", make_binary},
    {"dropout", make_dropout},
    {"transpose", shuffle_axes},
    {"transpose", shuffle_axes},
    {"reshape", make_reshape},
    {"slice", make_slice},
    {"expand", make_expand},
    {"concat", make_concat},
    {"gather", make_gather},
    {"sum", make_sum},
    {"softmax", make_softmax},
    {"matmul", make_matmul},
    {"matmul", make_matmul},
    {"conv", make_conv},
    {"average_pool", make_average_pool},
    {"batch_norm", make_batch_norm},
    {"layer_norm", make_layer_norm},
    {"spelled_norm", make_spelled_norm},
    {"spelled_gelu", make_spelled_gelu},
    {"attention", make_attention},
    {"kink", make_kink, true},
    {"max", make_max, true},
    {"max_pool", make_max_pool, true},
    {"top_k", make_top_k, true},
    {"residual_block", make_residual_block, true},
};

static lk_value trimmed(maker *self, lk_value x) {
  while (lk_size_of(self->g, x) > MOST_ELEMENTS)
    x = make_slice(self, x);
  return x;
}

static void add_step(maker *self, bool is_smooth) {
  const recipe *chosen = &recipes[draw(self, LK_COUNT(recipes))];
  while (is_smooth && chosen->jumps)
    chosen = &recipes[draw(self, LK_COUNT(recipes))];
  int source = draw(self, 4) ? self->count - 1 : draw(self, self->count);
  self->is_read[source] = true;
  lk_value x = trimmed(self, chosen->make(self, self->values[source]));
  if (self->count % 3 == 0) x = lk_tanh(self->g, x);
  self->values[self->count++] = x;
  lk_text_add(&self->out->recipe, ", ", "%s(%d)%s", chosen->name, source,
              LK_SHOW(lk_info(self->g, x)->type.shape));
  expect(lk_graph_status(self->g) == LK_OK, "%s: %s", self->out->recipe.text, lk_error_message());
}

/* Joins the values that nothing has read, so that every step counts. */
static lk_value loose_ends(const maker *self) {
  lk_value parts[MOST_STEPS + 1];
  int count = 0;
  for (int i = 0; i < self->count; i++)
    if (!self->is_read[i])
      parts[count++] = lk_reshape(self->g, self->values[i], LK_SHAPE(LK_UNKNOWN));
  return count == 1 ? self->values[self->count - 1] : lk_concat(self->g, count, parts, 0);
}

random_graph random_graph_for(uint64_t seed, bool is_smooth) {
  random_graph out = {.model = new_graph()};
  maker self = {.g = out.model, .out = &out, .seed = seed};
  lk_shape shape = {.rank = 2 + draw(&self, 3)};
  for (int axis = shape.rank - 1; axis >= 0; axis--)
    shape.dims[axis] = lk_span(&shape, axis + 1, shape.rank) > 80 ? 2 : draw_dim(&self);
  self.values[self.count++] = new_input(&self, shape);
  lk_text_add(&out.recipe, "", "input%s", LK_SHOW(shape));
  for (int steps = FEWEST_STEPS + draw(&self, MOST_STEPS - FEWEST_STEPS + 1); steps > 0; steps--)
    add_step(&self, is_smooth);
  lk_output(out.model, "y", loose_ends(&self));
  return out;
}

lk_range seeds_to_try(size_t usual) {
  char *text = getenv("LOCKSTEP_TEST_SEEDS");
  if (!text) return (lk_range){0, usual};
  size_t first = strtoull(text, &text, 10);
  return (lk_range){first, (*text == '-' ? strtoull(text + 1, NULL, 10) : first) + 1};
}
