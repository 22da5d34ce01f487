/* ONNX's Attention and RotaryEmbedding. */
#include "onnx/spatial.h"

#include "ops/attention.h"

#include <inttypes.h>
#include <math.h>

enum { QUERIES, KEYS, VALUES, MASK, PAST_KEYS, PAST_VALUES, KEY_COUNTS };

/* As [batch, head, position, feature]. A 3-D input has its heads side by side in the last axis. */
static lk_status read_heads(const lk_onnx_call *call, int index, const char *count_name,
                            lk_value *out) {
  lk_graph *g = call->g;
  *out = lk_onnx_input(call, index);
  lk_shape shape = lk_shape_of(g, *out);
  LK_REQUIRE(shape.rank == 3 || shape.rank == 4, "its input %d must be 3-D or 4-D, not %s", index,
             LK_SHOW(shape));
  if (shape.rank == 4) return LK_OK;
  int64_t heads = lk_integer_attribute(call->proto, count_name, 0);
  LK_REQUIRE(heads > 0 && shape.dims[2] % heads == 0, "its %s is missing, or does not divide %s",
             count_name, LK_SHOW(shape));
  shape = LK_SHAPE(shape.dims[0], shape.dims[1], heads, shape.dims[2] / heads);
  *out = lk_move_axis(g, lk_reshape(g, *out, shape), 2, 1);
  return LK_OK;
}

static lk_status give_like_input(const lk_onnx_call *call, lk_value heads) {
  lk_graph *g = call->g;
  if (lk_rank_of(g, call->inputs[0]) == 4) return lk_onnx_give(call, heads);
  lk_shape shape = LK_SHAPE(LK_SAME_DIM, LK_SAME_DIM, lk_dim(g, heads, 1) * lk_dim(g, heads, 3));
  return lk_onnx_give(call, lk_reshape(g, lk_move_axis(g, heads, 1, 2), shape));
}

/* ---- Attention ---- */

static lk_value hide_unless(lk_graph *g, lk_value visible, lk_value scores) {
  return lk_where(g, visible, scores, lk_number(g, scores, -INFINITY));
}

static lk_value masked(const lk_onnx_call *call, lk_value scores) {
  lk_graph *g = call->g;
  int64_t keys = lk_dim(g, scores, 3);
  lk_value mask = lk_onnx_input(call, MASK);
  if (mask) {
    bool is_bool = lk_dtype_of(g, mask) == LK_BOOL;
    if (!is_bool) mask = lk_cast(g, mask, lk_dtype_of(g, scores));
    if (lk_rank_of(g, mask) > 0 && lk_dim(g, mask, -1) < keys)
      mask = lk_pad_axis(g, mask, lk_rank_of(g, mask) - 1, 0, keys - lk_dim(g, mask, -1),
                         lk_number(g, mask, is_bool ? 0 : -INFINITY));
    scores = is_bool ? hide_unless(g, mask, scores) : lk_add(g, scores, mask);
  }
  if (lk_integer_attribute(call->proto, "is_causal", 0)) {
    lk_value past = lk_onnx_input(call, PAST_KEYS);
    lk_value visible =
        lk_lower_triangle(g, lk_dim(g, scores, 2), keys, past ? lk_dim(g, past, 2) : 0);
    scores = hide_unless(g, visible, scores);
  }
  if (!lk_onnx_input(call, KEY_COUNTS)) return scores;
  lk_value counts = lk_align(g, call->inputs[KEY_COUNTS], 0, 4);
  return hide_unless(g, lk_less(g, lk_positions(g, LK_I64, keys, 1), counts), scores);
}

/* The fourth output is any one of the stages that the scores go through. */
static lk_status attend_in_stages(const lk_onnx_call *call, const lk_value *heads, double scale) {
  lk_graph *g = call->g;
  lk_dtype dtype = lk_dtype_of(g, heads[QUERIES]);
  lk_value wide[3];
  for (int i = 0; i < 3; i++)
    wide[i] = lk_cast(g, heads[i], lk_is_half(dtype) ? LK_F32 : dtype);
  lk_value stages[4];
  lk_value queries = lk_scale(g, wide[QUERIES], scale);
  stages[0] = lk_gemm(g, queries, false, lk_move_axis(g, wide[KEYS], 2, 3), false);
  stages[1] = masked(call, stages[0]);
  LK_TRY(lk_graph_status(g));
  LK_REQUIRE(lk_size_of(g, stages[1]) == lk_size_of(g, stages[0]) && lk_rank_of(g, stages[1]) == 4,
             "its mask does not broadcast to the scores");
  double cap = lk_real_attribute(call->proto, "softcap", 0);
  stages[2] = cap > 0 ? lk_scale(g, lk_tanh(g, lk_scale(g, stages[1], 1 / cap)), cap) : stages[1];
  stages[3] = lk_softmax(g, stages[2], -1);
  int64_t stage = lk_integer_attribute(call->proto, "qk_matmul_output_mode", 0);
  LK_REQUIRE(stage >= 0 && stage < 4, "its qk_matmul_output_mode must be from 0 to 3");
  if (call->output_count > 3) call->outputs[3] = lk_cast(g, stages[stage], dtype);
  return give_like_input(call,
                         lk_cast(g, lk_gemm(g, stages[3], false, wide[VALUES], false), dtype));
}

/* Without a cap, the raising pass makes the stages one op again. */
static lk_status lower_attention(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value heads[3];
  LK_REQUIRE(call->output_count <= 4, "it has more than 4 outputs");
  for (int i = 0; i < 3; i++)
    LK_TRY(read_heads(call, i, i == QUERIES ? "q_num_heads" : "kv_num_heads", &heads[i]));
  int64_t count = lk_dim(g, heads[QUERIES], 1);
  for (int i = KEYS; i <= VALUES; i++) {
    int64_t own = lk_dim(g, heads[i], 1);
    LK_REQUIRE(own > 0 && count % own == 0,
               "%" PRId64 " query heads cannot share %" PRId64 " heads", count, own);
    lk_value past = lk_onnx_input(call, PAST_KEYS + i - KEYS);
    if (past) heads[i] = lk_concat(g, 2, (lk_value[]){past, heads[i]}, 2);
    LK_TRY(lk_graph_status(g));
    if (i < call->output_count) call->outputs[i] = heads[i];
    heads[i] = lk_repeat_heads(g, heads[i], count);
  }
  double usual_scale = 1 / sqrt((double)lk_dim(g, heads[QUERIES], 3));
  return attend_in_stages(call, heads, lk_real_attribute(call->proto, "scale", usual_scale));
}

/* ---- RotaryEmbedding ---- */

/* The cosines or sines, to broadcast against [batch, head, position, pair]. */
static lk_status read_angles(const lk_onnx_call *call, int index, int64_t pairs, lk_value *out) {
  lk_graph *g = call->g;
  *out = lk_onnx_input(call, index);
  if (lk_onnx_input(call, 3)) *out = lk_gather(g, *out, call->inputs[3], 0);
  LK_TRY(lk_graph_status(g));
  lk_shape shape = lk_shape_of(g, *out);
  LK_REQUIRE(shape.rank == 3 && shape.dims[2] == pairs,
             "its caches must give %" PRId64 " angles for each sample and position, not %s", pairs,
             LK_SHOW(shape));
  *out = lk_reshape(g, *out, LK_SHAPE(shape.dims[0], 1, shape.dims[1], pairs));
  return LK_OK;
}

static lk_status lower_rotary_embedding(const lk_onnx_call *call) {
  lk_graph *g = call->g;
  lk_value x = LK_NO_VALUE;
  lk_value cosines = LK_NO_VALUE;
  lk_value sines = LK_NO_VALUE;
  LK_TRY(read_heads(call, 0, "num_heads", &x));
  lk_shape shape = lk_shape_of(g, x);
  int64_t width = lk_integer_attribute(call->proto, "rotary_embedding_dim", 0);
  if (width == 0) width = shape.dims[3];
  LK_REQUIRE(width > 0 && width <= shape.dims[3] && width % 2 == 0,
             "it cannot rotate %" PRId64 " of %" PRId64 " features", width, shape.dims[3]);
  LK_TRY(read_angles(call, 1, width / 2, &cosines));
  LK_TRY(read_angles(call, 2, width / 2, &sines));

  bool interleaves = lk_integer_attribute(call->proto, "interleaved", 0);
  lk_value first = lk_slice(g, x, 3, 0, interleaves ? width : width / 2, 1 + interleaves);
  lk_value second = lk_slice(g, x, 3, interleaves ? 1 : width / 2, width, 1 + interleaves);
  lk_value parts[2] = {lk_mul(g, first, cosines)};
  parts[0] = lk_sub(g, parts[0], lk_mul(g, second, sines));
  parts[1] = lk_mul(g, first, sines);
  parts[1] = lk_add(g, parts[1], lk_mul(g, second, cosines));
  for (int i = 0; interleaves && i < 2; i++)
    parts[i] = lk_align(g, parts[i], 0, 5);
  lk_value y = lk_reshape(g, lk_concat(g, 2, parts, -1),
                          LK_SHAPE(shape.dims[0], shape.dims[1], shape.dims[2], width));
  if (width < shape.dims[3])
    y = lk_concat(g, 2, (lk_value[]){y, lk_slice(g, x, 3, width, INT64_MAX, 1)}, 3);
  return give_like_input(call, y);
}

const lk_onnx_op lk_onnx_attention_ops[] = {
    {"Attention", lower_attention, .has_many_outputs = true},
    {"RotaryEmbedding", lower_rotary_embedding},
    {0},
};
