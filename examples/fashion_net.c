/* Builds a small residual net for Fashion-MNIST through the C API, and saves it as ONNX. */
#include <lockstep/lockstep.h>

#include <math.h>
#include <stdio.h>

typedef struct name {
  char text[64];
} name;

static name join(const char *layer, const char *part) {
  name joined;
  snprintf(joined.text, sizeof joined.text, "%.40s.%s", layer, part);
  return joined;
}

static lk_value conv_norm(lk_graph *g, const char *layer, lk_value x, int64_t channels,
                          int64_t stride) {
  int64_t in = lk_shape_of(g, x).dims[1];
  lk_shape vector = LK_SHAPE(channels);
  lk_graph_scope(g, layer);
  lk_value filter = lk_parameter(g, join(layer, "weight").text, LK_SHAPE(channels, in, 3, 3),
                                 (lk_init){.deviation = sqrt(2.0 / (double)(9 * in))});
  lk_value scale = lk_parameter(g, join(layer, "norm.weight").text, vector, (lk_init){.mean = 1});
  lk_value bias = lk_parameter(g, join(layer, "norm.bias").text, vector, (lk_init){0});
  lk_value mean = lk_buffer(g, join(layer, "norm.running_mean").text, vector, (lk_init){0});
  lk_value variance =
      lk_buffer(g, join(layer, "norm.running_var").text, vector, (lk_init){.mean = 1});

  lk_window window = {.stride = {stride, stride}, .pad_before = {1, 1}, .pad_after = {1, 1}};
  x = lk_conv(g, x, filter, LK_NO_VALUE, window, 1);
  return lk_batch_norm(g, x, scale, bias, mean, variance, 0.1, 1e-5);
}

/* Halves the image, and then adds a residual block. */
static lk_value stage(lk_graph *g, const char *layer, lk_value x, int64_t channels) {
  x = lk_relu(g, conv_norm(g, join(layer, "down").text, x, channels, 2));
  lk_value body = lk_relu(g, conv_norm(g, join(layer, "first").text, x, channels, 1));
  body = conv_norm(g, join(layer, "second").text, body, channels, 1);
  return lk_relu(g, lk_add(g, body, x));
}

static void build(lk_graph *g) {
  /* The data is bytes, and Lockstep never rescales, so the model does. */
  lk_value x = lk_input(g, "image", LK_F32, LK_SHAPE(LK_UNKNOWN, 1, 28, 28));
  x = lk_div(g, x, lk_scalar(g, LK_F32, 255));

  x = lk_relu(g, conv_norm(g, "stem", x, 16, 1));
  x = stage(g, "stage1", x, 32);
  x = stage(g, "stage2", x, 64);

  lk_graph_scope(g, "head");
  x = lk_dropout(g, lk_reduce_mean(g, x, 2, (int[]){2, 3}, false), 0.05);
  lk_value weight = lk_parameter(g, "head.weight", LK_SHAPE(10, 64), (lk_init){.deviation = 0.1});
  lk_value bias = lk_parameter(g, "head.bias", LK_SHAPE(10), (lk_init){0});
  lk_output(g, "logits", lk_linear(g, x, weight, bias));
}

int main(int count, char **words) {
  if (count != 2) {
    fprintf(stderr, "usage: fashion_net OUT.onnx\n");
    return 2;
  }
  lk_graph *graph = NULL;
  lk_status status = lk_graph_create(&graph);
  if (status == LK_OK) {
    build(graph);
    status = lk_graph_save(graph, LK_FOR_TRAINING, words[1]);
  }
  if (status != LK_OK) fprintf(stderr, "fashion_net: %s\n", lk_error_message());
  lk_graph_destroy(graph);
  return status == LK_OK ? 0 : 1;
}
