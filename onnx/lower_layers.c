/* ONNX's convolution, pooling, norms and attention. */
#include "onnx/lower.h"

#include <math.h>

/* A 1-D signal is handled as an image of height 1. */
static lk_value as_image(lk_graph *g, lk_value x) {
  if (lk_rank_of(g, x) != 3) return x;
  return lk_reshape(g, x, LK_SHAPE(LK_SAME_DIM, LK_SAME_DIM, 1, lk_dim(g, x, 2)));
}

static lk_status give_like_input(const lk_onnx_call *call, lk_value image) {
  if (lk_rank_of(call->g, call->inputs[0]) != 3) return lk_onnx_give(call, image);
  return lk_onnx_give(
      call,
      lk_reshape(call->g, image, LK_SHAPE(LK_SAME_DIM, LK_SAME_DIM, lk_dim(call->g, image, 3))));
}

/* Reads `groups` runs of one number per spatial axis, into pairs. */
static lk_status read_pairs(const lk_onnx_call *call, const char *name, int groups,
                            int64_t *const *pairs) {
  enum { MAX_EXTENT = 1 << 24 };
  int axes = lk_rank_of(call->g, call->inputs[0]) - 2;
  lk_integers list;
  LK_TRY(lk_onnx_integers(call, -1, name, &list));
  LK_REQUIRE(!list.is_given || list.count == groups * axes, "its %s has %d entries, not %d", name,
             list.count, groups * axes);
  for (int i = 0; i < list.count; i++) {
    LK_REQUIRE(list.values[i] >= (groups == 1) && list.values[i] <= MAX_EXTENT,
               "its %s is out of range", name);
    pairs[i / axes][2 - axes + i % axes] = list.values[i];
  }
  return LK_OK;
}

static void pad_to_keep_size(lk_window *window, int axis, int64_t dim, bool extra_after) {
  int64_t stride = window->stride[axis];
  int64_t reach = (window->size[axis] - 1) * window->dilation[axis] + 1;
  int64_t total = LK_MAX(((dim + stride - 1) / stride - 1) * stride + reach - dim, 0);
  window->pad_before[axis] = extra_after ? total / 2 : total - total / 2;
  window->pad_after[axis] = total - window->pad_before[axis];
}

/* `filter` gives the size where kernel_shape does not; it may be absent. */
static lk_status read_window(const lk_onnx_call *call, lk_value image, lk_value filter,
                             lk_window *window) {
  int rank = lk_rank_of(call->g, call->inputs[0]);
  if (rank != 3 && rank != 4)
    return lk_fail(LK_UNSUPPORTED, "it is supported in 1-D and 2-D only, not on rank %d", rank);
  *window = (lk_window){.size = {lk_dim(call->g, filter, 2), lk_dim(call->g, filter, 3)},
                        .stride = {1, 1},
                        .dilation = {1, 1},
                        .ceil_mode = lk_integer_attribute(call->proto, "ceil_mode", 0),
                        .count_padding = lk_integer_attribute(call->proto, "count_include_pad", 0)};
  LK_TRY(read_pairs(call, "kernel_shape", 1, (int64_t *[]){window->size}));
  LK_TRY(read_pairs(call, "strides", 1, (int64_t *[]){window->stride}));
  LK_TRY(read_pairs(call, "dilations", 1, (int64_t *[]){window->dilation}));
  LK_TRY(read_pairs(call, "pads", 2, (int64_t *[]){window->pad_before, window->pad_after}));
  const char *mode = lk_text_attribute(call->proto, "auto_pad", "NOTSET");
  bool is_upper = strcmp(mode, "SAME_UPPER") == 0;
  bool keeps_size = is_upper || strcmp(mode, "SAME_LOWER") == 0;
  LK_REQUIRE(keeps_size || !mode[0] || strcmp(mode, "NOTSET") == 0 || strcmp(mode, "VALID") == 0,
             "its auto_pad, '%s', is not one of ONNX's", mode);
  for (int axis = 0; axis < 2 && keeps_size; axis++)
    pad_to_keep_size(window, axis, lk_dim(call->g, image, 2 + axis), is_upper);
  return LK_OK;
}

static lk_status lower_conv(const lk_onnx_call *call) {
  lk_value image = as_image(call->g, call->inputs[0]);
  lk_value filter = as_image(call->g, lk_onnx_input(call, 1));
  int64_t groups = lk_integer_attribute(call->proto, "group", 1);
  lk_window window;
  LK_TRY(read_window(call, image, filter, &window));
  LK_REQUIRE(groups > 0 && groups <= INT32_MAX, "its group count is out of range");
  return give_like_input(
      call, lk_conv(call->g, image, filter, lk_onnx_input(call, 2), window, (int)groups));
}

static lk_status lower_pool(const lk_onnx_call *call) {
  lk_value image = as_image(call->g, call->inputs[0]);
  lk_attrs attrs = {0};
  LK_REQUIRE(lk_find_attribute(call->proto, "kernel_shape"), "it has no kernel_shape");
  LK_TRY(read_window(call, image, LK_NO_VALUE, &attrs.window));
  return give_like_input(call, lk_emit(call->g, call->op->same, &attrs, LK_INPUTS(image)));
}

static lk_status lower_global_average_pool(const lk_onnx_call *call) {
  int rank = lk_rank_of(call->g, call->inputs[0]);
  LK_REQUIRE(rank > 2, "its input has no spatial axes");
  return lk_onnx_give(
      call, lk_reduce_mean(call->g, call->inputs[0], rank - 2, (int[]){2, 3, 4, 5, 6, 7}, true));
}

/* ONNX's momentum is the share that stays, and ours the share that moves. */
static lk_status lower_batch_norm(const lk_onnx_call *call) {
  lk_attrs attrs = {.momentum = 1 - lk_real_attribute(call->proto, "momentum", 0.9),
                    .epsilon = lk_real_attribute(call->proto, "epsilon", 1e-5),
                    .frozen = !lk_is_training_norm(call->proto)};
  return lk_onnx_give(call,
                      lk_emit(call->g, &lk_op_batch_norm, &attrs, call->input_count, call->inputs));
}

static lk_status lower_layer_norm(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_shape shape = lk_shape_of(g, call->inputs[0]);
  int axis = 0;
  LK_TRY(lk_onnx_axis(call, -1, shape.rank, &axis));
  lk_shape normalized = {.rank = shape.rank - axis};
  memcpy(normalized.dims, shape.dims + axis, (size_t)normalized.rank * sizeof(int64_t));
  lk_shape rows = shape;
  rows.rank = axis + 1;
  rows.dims[axis] = (int64_t)lk_elements(&normalized);

  lk_value vectors[2] = {lk_onnx_input(call, 1), lk_onnx_input(call, 2)};
  if (!vectors[1]) vectors[1] = lk_number(g, call->inputs[0], 0);
  for (int i = 0; i < 2; i++)
    vectors[i] = lk_reshape(g, lk_expand(g, vectors[i], normalized), LK_SHAPE(rows.dims[axis]));
  lk_value y = lk_layer_norm(g, lk_reshape(g, call->inputs[0], rows), vectors[0], vectors[1],
                             lk_real_attribute(call->proto, "epsilon", 1e-5));
  return lk_onnx_give(call, lk_reshape(g, y, shape));
}

/* Before opset 13, softmax runs over all the axes from `axis` on. */
static lk_status lower_softmax(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = call->inputs[0];
  int axis = 0;
  LK_TRY(lk_onnx_axis(call, call->opset < 13 ? 1 : -1, lk_rank_of(g, x), &axis));
  if (call->opset >= 13 || axis == lk_rank_of(g, x) - 1)
    return lk_onnx_give(call, lk_softmax(g, x, axis));
  return lk_onnx_give(call,
                      lk_reshape(g, lk_softmax(g, lk_flatten(g, x, axis), 1), lk_shape_of(g, x)));
}

static lk_status lower_attention(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value q = call->inputs[0];
  lk_value k = lk_onnx_input(call, 1);
  bool is_plain = lk_rank_of(g, q) == 4 && lk_dim(g, q, 1) == lk_dim(g, k, 1) &&
                  lk_real_attribute(call->proto, "softcap", 0) == 0;
  for (int i = 3; i < call->input_count; i++)
    is_plain &= call->inputs[i] == LK_NO_VALUE;
  if (!is_plain)
    return lk_fail(LK_UNSUPPORTED,
                   "it is supported on 4-D inputs only, with no mask, cache, cap or grouped heads");
  double scale = lk_real_attribute(call->proto, "scale", 1 / sqrt((double)lk_dim(g, q, 3)));
  return lk_onnx_give(call, lk_attention(g, q, k, lk_onnx_input(call, 2), scale,
                                         lk_integer_attribute(call->proto, "is_causal", 0)));
}

static lk_status lower_cross_entropy(const lk_onnx_call *call) {
  double smoothing = lk_real_attribute(call->proto, "label_smoothing", 0);
  return lk_onnx_give(
      call, lk_cross_entropy(call->g, call->inputs[0], lk_onnx_input(call, 1), smoothing));
}

const lk_onnx_op lk_onnx_layer_ops[] = {
    {"Conv", lower_conv},
    {"MaxPool", lower_pool, &lk_op_max_pool},
    {"AveragePool", lower_pool, &lk_op_average_pool},
    {"GlobalAveragePool", lower_global_average_pool},
    {"BatchNormalization", lower_batch_norm},
    {"LayerNormalization", lower_layer_norm},
    {"Softmax", lower_softmax},
    {"Attention", lower_attention},
    {"CrossEntropy", lower_cross_entropy},
    {0},
};
