#include "tests/support/models.h"

#include <math.h>

enum { CLASSES = 4, COLORS = 3, SIDE = 8 };

lk_value add_batch_norm(lk_graph *g, const char *name, lk_value x) {
  lk_shape shape = LK_SHAPE(lk_dim(g, x, 1));
  lk_value scale = lk_parameter(g, test_text("%s.scale", name), shape, (lk_init){.mean = 1});
  lk_value bias = lk_parameter(g, test_text("%s.bias", name), shape, (lk_init){0});
  lk_value mean = lk_buffer(g, test_text("%s.mean", name), shape, (lk_init){0});
  lk_value variance = lk_buffer(g, test_text("%s.variance", name), shape, (lk_init){.mean = 1});
  return lk_batch_norm(g, x, scale, bias, mean, variance, 0.1, 1e-5);
}

lk_value conv_norm(lk_graph *g, const char *name, lk_value x, convolution layer) {
  lk_shape shape = LK_SHAPE(layer.channels, lk_dim(g, x, 1) / layer.groups, layer.size, layer.size);
  lk_init init = {.deviation = sqrt(2 / (double)lk_span(&shape, 1, 4))};
  int64_t pad = layer.size / 2;
  lk_window window = {
      .stride = {layer.stride, layer.stride}, .pad_before = {pad, pad}, .pad_after = {pad, pad}};
  lk_value filter = lk_parameter(g, test_text("%s.filter", name), shape, init);
  return add_batch_norm(g, name, lk_conv(g, x, filter, LK_NO_VALUE, window, layer.groups));
}

lk_value dense(lk_graph *g, const char *name, lk_value x, int64_t width) {
  lk_value weight = lk_parameter(g, test_text("%s.weight", name), LK_SHAPE(width, lk_dim(g, x, -1)),
                                 (lk_init){.deviation = 0.3});
  lk_value bias = lk_parameter(g, test_text("%s.bias", name), LK_SHAPE(width), (lk_init){0});
  return lk_linear(g, x, weight, bias);
}

lk_value mean_pixel(lk_graph *g, lk_value x) {
  return lk_reduce_mean(g, x, 2, (int[]){2, 3}, false);
}

lk_value squeeze_and_excite(lk_graph *g, const char *name, lk_value x, int64_t width,
                            activation *activate) {
  int64_t channels = lk_dim(g, x, 1);
  lk_value gate = activate(g, dense(g, test_text("%s.squeeze", name), mean_pixel(g, x), width));
  gate = lk_sigmoid(g, dense(g, test_text("%s.excite", name), gate, channels));
  return lk_mul(g, x, lk_reshape(g, gate, LK_SHAPE(LK_SAME_DIM, channels, 1, 1)));
}

static lk_value stem(lk_graph *g, activation *activate) {
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, COLORS, SIDE, SIDE));
  return activate(g, conv_norm(g, "stem", x, (convolution){8, 3, 1, 1}));
}

static lk_graph *with_head(lk_graph *g, lk_value x) {
  lk_output(g, "logits", dense(g, "head", lk_dropout(g, mean_pixel(g, x), 0.2), CLASSES));
  return g;
}

lk_graph *residual_net(activation *activate) {
  lk_graph *g = new_graph();
  lk_value x = stem(g, activate);
  lk_value body = activate(g, conv_norm(g, "first", x, (convolution){12, 3, 1, 1}));
  body = conv_norm(g, "second", lk_dropout(g, body, 0.1), (convolution){8, 3, 1, 1});
  return with_head(g, activate(g, lk_add(g, body, x)));
}

static lk_value se_block(lk_graph *g, const char *name, lk_value x, int64_t stride,
                         activation *activate) {
  const int64_t channels = 16;
  lk_value body = conv_norm(g, test_text("%s.narrow", name), x, (convolution){8, 1, 1, 1});
  body = activate(g, body);
  body = activate(
      g, conv_norm(g, test_text("%s.grouped", name), body, (convolution){8, 3, stride, 4}));
  body = conv_norm(g, test_text("%s.widen", name), body, (convolution){channels, 1, 1, 1});
  body = squeeze_and_excite(g, name, body, 4, activate);
  if (stride > 1)
    x = conv_norm(g, test_text("%s.shortcut", name), x, (convolution){channels, 1, stride, 1});
  return activate(g, lk_add(g, body, x));
}

lk_graph *se_resnext(activation *activate) {
  lk_graph *g = new_graph();
  lk_value x = se_block(g, "down", stem(g, activate), 2, activate);
  return with_head(g, se_block(g, "same", x, 1, activate));
}

/* Noise, over a colour that depends on the class. */
samples labelled_images(int64_t count) {
  samples set = {random_tensor((lk_type){LK_F32, LK_SHAPE(count, COLORS, SIDE, SIDE)}, -1, 1, 1),
                 random_tensor((lk_type){LK_I64, LK_SHAPE(count)}, 0, CLASSES - 1, 2)};
  size_t plane = (size_t)SIDE * SIDE;
  for (size_t i = 0; i < lk_size(&set.x); i++) {
    bool is_tinted =
        lk_get_integer(&set.labels, i / plane / COLORS) == (int64_t)(i / plane % COLORS);
    if (is_tinted) lk_set(&set.x, i, lk_get(&set.x, i) + 0.5);
  }
  return set;
}

lk_graph *sample_counter(int64_t count) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, count));
  lk_value picked = lk_matmul(g, x, lk_parameter(g, "w", LK_SHAPE(count), (lk_init){0}));
  lk_output(g, "loss", lk_reduce_mean(g, picked, 0, NULL, false));
  return g;
}

samples one_hot_samples(int64_t count) {
  samples set = {.x = random_tensor((lk_type){LK_F32, LK_SHAPE(count, count)}, 0, 0, 0)};
  for (int64_t i = 0; i < count; i++)
    lk_set(&set.x, (size_t)(i * count + i), 1);
  return set;
}

static lk_value normed(lk_graph *g, const char *name, const char *part, lk_value x) {
  lk_shape shape = LK_SHAPE(lk_dim(g, x, -1));
  lk_value scale =
      lk_parameter(g, test_text("%s.%s.scale", name, part), shape, (lk_init){.mean = 1});
  lk_value bias = lk_parameter(g, test_text("%s.%s.bias", name, part), shape, (lk_init){0});
  return lk_layer_norm(g, x, scale, bias, 1e-5);
}

static lk_value decoder_block(lk_graph *g, const char *name, lk_value x, decoder_size size) {
  static const int swap[] = {0, 2, 1, 3};
  int64_t features = size.width / size.heads;
  lk_value packed =
      dense(g, test_text("%s.qkv", name), normed(g, name, "norm1", x), 3 * size.width);
  lk_value qkv[3];
  for (int i = 0; i < 3; i++) {
    lk_value part = lk_slice(g, packed, -1, i * size.width, (i + 1) * size.width, 1);
    part = lk_reshape(g, part, LK_SHAPE(LK_SAME_DIM, size.context, size.heads, features));
    qkv[i] = lk_transpose(g, part, 4, swap);
  }
  lk_value mixed = lk_attention(g, qkv[0], qkv[1], qkv[2], 1 / sqrt((double)features), true);
  mixed = lk_reshape(g, lk_transpose(g, mixed, 4, swap),
                     LK_SHAPE(LK_SAME_DIM, size.context, size.width));
  x = lk_add(g, x, dense(g, test_text("%s.out", name), mixed, size.width));
  lk_value wide = dense(g, test_text("%s.up", name), normed(g, name, "norm2", x), 4 * size.width);
  return lk_add(g, x, dense(g, test_text("%s.down", name), lk_gelu_tanh(g, wide), size.width));
}

lk_graph *decoder(decoder_size size) {
  const lk_init init = {.deviation = 0.3};
  lk_graph *g = new_graph();
  lk_value tokens = lk_parameter(g, "tokens", LK_SHAPE(size.vocabulary, size.width), init);
  lk_value positions = lk_parameter(g, "positions", LK_SHAPE(size.context, size.width), init);
  lk_value x =
      lk_gather(g, tokens, lk_input(g, "x", LK_I64, LK_SHAPE(LK_UNKNOWN, size.context)), 0);
  x = lk_add(g, x, positions);
  for (int i = 0; i < size.depth; i++)
    x = decoder_block(g, test_text("block%d", i), x, size);
  lk_output(g, "logits", lk_linear(g, normed(g, "final", "norm", x), tokens, LK_NO_VALUE));
  return g;
}

/* ---- Ragged ---- */

enum { TOKEN_KINDS = 21, TOKEN_WIDTH = 8, TOKEN_CLASSES = 3 };

static lk_ragged embedded_tokens(lk_graph *g) {
  lk_ragged x = lk_ragged_input(g, "x", LK_I64, LK_SHAPE(LK_UNKNOWN));
  lk_value table =
      lk_parameter(g, "table", LK_SHAPE(TOKEN_KINDS, TOKEN_WIDTH), (lk_init){.deviation = 1});
  x.rows = lk_dropout(g, lk_gather(g, table, x.rows, 0), 0.2);
  return x;
}

lk_graph *sequence_classifier(int64_t length) {
  lk_graph *g = new_graph();
  lk_ragged x = embedded_tokens(g);
  lk_value padded = lk_sequence_pad(g, x, lk_scalar(g, LK_F32, 0.5), length, NULL);
  lk_value parts[] = {LK_NO_VALUE, LK_NO_VALUE, LK_NO_VALUE};
  parts[0] = lk_reduce_mean(g, lk_dropout(g, padded, 0.1), 1, (int[]){1}, false);
  x.rows = lk_tanh(g, dense(g, "token", x.rows, TOKEN_WIDTH));
  parts[1] = lk_sequence_pool(g, x, LK_POOL_MEAN);
  parts[2] = lk_sequence_pool(g, x, LK_POOL_LAST);
  lk_output(g, "logits", dense(g, "head", lk_concat(g, 3, parts, 1), TOKEN_CLASSES));
  return g;
}

lk_graph *sequence_tagger(void) {
  lk_graph *g = new_graph();
  lk_ragged x = embedded_tokens(g);
  lk_value lengths = LK_NO_VALUE;
  lk_value padded = lk_sequence_pad(g, x, lk_scalar(g, LK_F32, 0), LK_AT_LEAST_LONGEST, &lengths);
  lk_value context = lk_reduce_sum(g, padded, 1, (int[]){1}, true);
  lk_ragged seen = lk_sequence_unpad(g, lk_tanh(g, lk_mul(g, padded, context)), lengths);
  lk_value rows = lk_dropout(g, lk_add(g, seen.rows, x.rows), 0.1);
  lk_output(g, "logits", dense(g, "head", rows, TOKEN_CLASSES));
  return g;
}

samples ragged_tokens(int64_t count, int64_t longest, bool labels_each_token) {
  samples set = {.offsets =
                     random_tensor((lk_type){LK_I64, LK_SHAPE(count + 1)}, 0, (double)longest, 5)};
  int64_t *offsets = set.offsets.data;
  offsets[0] = offsets[2] = 0;
  for (int64_t i = 1; i <= count; i++)
    offsets[i] += offsets[i - 1];
  set.x = random_tensor((lk_type){LK_I64, LK_SHAPE(offsets[count])}, 0, TOKEN_KINDS - 1, 6);
  lk_shape labels = LK_SHAPE(labels_each_token ? offsets[count] : count);
  set.labels = random_tensor((lk_type){LK_I64, labels}, 0, TOKEN_CLASSES - 1, 7);
  return set;
}

lk_value large_table(lk_graph *g, const char *name, table_use use) {
  lk_value table =
      lk_parameter(g, name, LK_SHAPE(TABLE_ROWS, TABLE_WIDTH), (lk_init){.deviation = 0.3});
  return use == COMPUTED ? lk_mul(g, table, lk_scalar(g, LK_F32, 1)) : table;
}

lk_graph *recommender(table_use use) {
  lk_graph *g = new_graph();
  lk_value ids = lk_input(g, "x", LK_I64, LK_SHAPE(LK_UNKNOWN, 4));
  lk_value users = large_table(g, "users", use);
  lk_value items = large_table(g, "items", use);
  lk_value kinds = lk_parameter(g, "kinds", LK_SHAPE(999, TABLE_WIDTH), (lk_init){.deviation = 1});
  lk_value others = lk_cast(g, lk_mod(g, ids, lk_scalar(g, LK_I64, 999)), LK_I32);
  lk_value x = lk_gather(g, users, ids, 0);
  x = lk_mul(g, x, lk_gather(g, kinds, others, 0));
  x = lk_add(g, x, lk_gather(g, users, others, 0));
  x = lk_add(g, x, lk_gather(g, items, ids, 0));
  x = lk_tanh(g, lk_reduce_sum(g, x, 1, (int[]){1}, false));
  lk_output(g, "logits",
            use == TIED ? lk_linear(g, x, items, LK_NO_VALUE) : dense(g, "head", x, 2));
  return g;
}

samples clicks(int64_t count) {
  enum { STRIDE = (TABLE_ROWS - 1) / 17 };
  samples set = {random_tensor((lk_type){LK_I64, LK_SHAPE(count, 4)}, -17, 17, 8),
                 random_tensor((lk_type){LK_I64, LK_SHAPE(count)}, 0, 1, 9)};
  for (size_t i = 0; i < lk_size(&set.x); i++)
    lk_set(&set.x, i, lk_get(&set.x, i) * STRIDE);
  return set;
}
