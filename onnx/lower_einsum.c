/* ONNX's Einsum. Operands are contracted from left to right, each pair by one batched product. */
#include "onnx/lower.h"

#include <inttypes.h>

/* Labels are numbered in the order of an implicit output: the ellipsis's axes, A-Z, then a-z. */
enum { FIRST_LETTER = LK_MAX_RANK, LABELS = FIRST_LETTER + 2 * 26 };
typedef uint64_t label_set;

typedef struct term {
  lk_value value;
  int rank, labels[LK_MAX_RANK];
} term;

typedef struct einsum {
  lk_graph *g;
  int64_t dims[LABELS]; /* After broadcasting. */
  int uses[LABELS];
  int ellipsis_rank;
} einsum;

static label_set only(int label) {
  return (label_set)1 << label;
}

static label_set labels_of(const term *operand) {
  label_set set = 0;
  for (int axis = 0; axis < operand->rank; axis++)
    set |= only(operand->labels[axis]);
  return set;
}

/* The first axis with that label, or the rank. */
static int axis_of(const term *operand, int label) {
  int axis = 0;
  while (axis < operand->rank && operand->labels[axis] != label)
    axis++;
  return axis;
}

static lk_status add_label(term *out, int label) {
  LK_REQUIRE(out->rank < LK_MAX_RANK, "its equation needs more than %d axes", LK_MAX_RANK);
  out->labels[out->rank++] = label;
  return LK_OK;
}

/* ---- The equation ---- */

/* An ellipsis stands for `spare` axes, which are aligned at the right. */
static lk_status parse_term(const char *text, size_t length, int spare, term *out) {
  bool saw_ellipsis = false;
  for (const char *next = text; next < text + length; next++) {
    if (*next == ' ') continue;
    if (!saw_ellipsis && strncmp(next, "...", 3) == 0) {
      for (int label = FIRST_LETTER - spare; label < FIRST_LETTER; label++)
        LK_TRY(add_label(out, label));
      saw_ellipsis = true;
      next += 2;
      continue;
    }
    bool is_lower = *next >= 'a' && *next <= 'z';
    LK_REQUIRE(is_lower || (*next >= 'A' && *next <= 'Z'), "its equation is malformed");
    LK_TRY(add_label(out, FIRST_LETTER + (is_lower ? 26 + *next - 'a' : *next - 'A')));
  }
  return LK_OK;
}

static lk_status read_operand(einsum *self, const char *text, size_t length, term *out) {
  lk_shape shape = lk_shape_of(self->g, out->value);
  term letters = {0};
  LK_TRY(parse_term(text, length, 0, &letters));
  int spare = LK_MAX(shape.rank - letters.rank, 0);
  LK_TRY(parse_term(text, length, spare, out));
  LK_REQUIRE(out->value && out->rank == shape.rank, "'%.*s' does not describe %s", (int)length,
             text, LK_SHOW(shape));
  self->ellipsis_rank = LK_MAX(self->ellipsis_rank, spare);
  for (int axis = 0; axis < shape.rank; axis++) {
    int label = out->labels[axis];
    int64_t dim = shape.dims[axis];
    if (self->uses[label]++ == 0 || self->dims[label] == 1) self->dims[label] = dim;
    LK_REQUIRE((dim == 1 || dim == self->dims[label]) && dim == shape.dims[axis_of(out, label)],
               "its operands give one label the sizes %" PRId64 " and %" PRId64, self->dims[label],
               dim);
  }
  return LK_OK;
}

static lk_status read_result(const einsum *self, const char *text, term *out) {
  if (!text[0]) {
    for (int label = 0; label < LABELS; label++)
      if (label < FIRST_LETTER ? self->uses[label] : self->uses[label] == 1)
        LK_TRY(add_label(out, label));
    return LK_OK;
  }
  LK_REQUIRE(strncmp(text, "->", 2) == 0, "its equation does not have a term for each input");
  LK_TRY(parse_term(text + 2, strlen(text + 2), self->ellipsis_rank, out));
  for (int axis = 0; axis < out->rank; axis++)
    LK_REQUIRE(self->uses[out->labels[axis]] && axis_of(out, out->labels[axis]) == axis,
               "its output repeats a label, or has one that no input has");
  return LK_OK;
}

/* ---- The products ---- */

static void remove_axis(term *operand, int axis) {
  operand->rank--;
  memmove(operand->labels + axis, operand->labels + axis + 1,
          (size_t)(operand->rank - axis) * sizeof(int));
}

/* Leaves one axis per label, and none of length 1: so what broadcasts just lacks the label. */
static void simplify(lk_graph *g, term *operand) {
  for (int axis = operand->rank - 1; axis >= 0; axis--) {
    int first = axis_of(operand, operand->labels[axis]);
    lk_shape shape = lk_shape_of(g, operand->value);
    int64_t dim = shape.dims[axis];
    if (dim == 1) {
      operand->value = lk_squeeze(g, operand->value, 1, &axis);
    } else if (first != axis && g->status == LK_OK) {
      lk_value paired = lk_move_axis(g, operand->value, axis, first);
      memmove(shape.dims + axis, shape.dims + axis + 1,
              (size_t)(--shape.rank - axis) * sizeof(int64_t));
      shape.dims[first] = dim * dim;
      operand->value = lk_slice(g, lk_reshape(g, paired, shape), first, 0, INT64_MAX, dim + 1);
    } else {
      continue;
    }
    remove_axis(operand, axis);
  }
}

static void sum_all_but(lk_graph *g, term *operand, label_set kept) {
  int count = 0;
  int axes[LK_MAX_RANK];
  for (int axis = operand->rank - 1; axis >= 0; axis--) {
    if (kept & only(operand->labels[axis])) continue;
    axes[count++] = axis;
    remove_axis(operand, axis);
  }
  if (count) operand->value = lk_reduce_sum(g, operand->value, count, axes, false);
}

/* Appends the labels of `from` that are in `set`. */
static lk_status add_labels(term *out, const term *from, label_set set) {
  for (int axis = 0; axis < from->rank; axis++)
    if (set & only(from->labels[axis])) LK_TRY(add_label(out, from->labels[axis]));
  return LK_OK;
}

static lk_shape shape_for(const einsum *self, const term *operand) {
  lk_shape shape = {.rank = operand->rank};
  for (int axis = 0; axis < shape.rank; axis++)
    shape.dims[axis] = self->dims[operand->labels[axis]];
  return shape;
}

/* The operand with its axes in the order that `like` gives them. */
static lk_value ordered(lk_graph *g, const term *operand, const term *like) {
  int count = 0;
  int order[LK_MAX_RANK];
  for (int axis = 0; axis < like->rank; axis++)
    if (axis_of(operand, like->labels[axis]) < operand->rank)
      order[count++] = axis_of(operand, like->labels[axis]);
  return lk_transpose(g, operand->value, count, order);
}

/* As [shared..., own, summed], with the last two groups flattened. Shared and summed labels take
 * their order from `leader`. */
static lk_status as_matrices(const einsum *self, const term *operand, const term *leader,
                             label_set shared, label_set summed, lk_value *out) {
  term layout = {0};
  LK_TRY(add_labels(&layout, leader, shared));
  int first_own = layout.rank;
  LK_TRY(add_labels(&layout, operand, ~(shared | summed)));
  int first_summed = layout.rank;
  LK_TRY(add_labels(&layout, leader, summed));
  LK_REQUIRE(first_own + 2 <= LK_MAX_RANK, "its equation needs more than %d axes", LK_MAX_RANK);
  lk_shape whole = shape_for(self, &layout);
  lk_shape shape = whole;
  shape.rank = first_own;
  shape.dims[shape.rank++] = (int64_t)lk_span(&whole, first_own, first_summed);
  shape.dims[shape.rank++] = (int64_t)lk_span(&whole, first_summed, whole.rank);
  *out = lk_reshape(self->g, ordered(self->g, operand, &layout), shape);
  return LK_OK;
}

/* Replaces `left` by its product with `right`, summed over the labels that are not `kept`. */
static lk_status contract(const einsum *self, term *left, const term *right, label_set kept) {
  lk_graph *g = self->g;
  label_set common = labels_of(left) & labels_of(right);
  lk_value a = LK_NO_VALUE;
  lk_value b = LK_NO_VALUE;
  LK_TRY(as_matrices(self, left, left, common & kept, common & ~kept, &a));
  LK_TRY(as_matrices(self, right, left, common & kept, common & ~kept, &b));
  term product = {0};
  LK_TRY(add_labels(&product, left, common & kept));
  LK_TRY(add_labels(&product, left, ~common));
  LK_TRY(add_labels(&product, right, ~common));
  b = lk_move_axis(g, b, -1, -2);
  lk_value y = common & ~kept ? lk_matmul(g, a, b) : lk_mul(g, a, b);
  product.value = lk_reshape(g, y, shape_for(self, &product));
  *left = product;
  return lk_graph_status(g);
}

static lk_status lower_einsum(const lk_onnx_call *call) {
  einsum self = {.g = call->g};
  size_t count = (size_t)call->input_count;
  term *operands = lk_graph_alloc(self.g, count, sizeof *operands);
  label_set *later = lk_graph_alloc(self.g, count, sizeof *later); /* Needed after each operand. */
  LK_ALLOCATED(operands && later);
  const char *text = lk_text_attribute(call->proto, "equation", "");
  for (size_t i = 0; i < count; i++) {
    LK_REQUIRE(i == 0 || *text++ == ',', "its equation does not have a term for each input");
    size_t length = strcspn(text, ",-");
    operands[i].value = call->inputs[i];
    LK_TRY(read_operand(&self, text, length, &operands[i]));
    simplify(self.g, &operands[i]);
    text += length;
  }
  term result = {0};
  LK_TRY(read_result(&self, text, &result));
  later[count - 1] = labels_of(&result);
  for (size_t i = count - 1; i > 0; i--)
    later[i - 1] = later[i] | labels_of(&operands[i]);

  sum_all_but(self.g, operands, later[0]);
  for (size_t i = 1; i < count; i++) {
    sum_all_but(self.g, &operands[i], later[i] | labels_of(operands));
    LK_TRY(contract(&self, operands, &operands[i], later[i]));
  }
  return lk_onnx_give(
      call, lk_reshape(self.g, ordered(self.g, operands, &result), shape_for(&self, &result)));
}

const lk_onnx_op lk_onnx_einsum_ops[] = {
    {"Einsum", lower_einsum},
    {0},
};
