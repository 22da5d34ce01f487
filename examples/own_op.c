/* Registers the activation snake(x) = x + sin^2(a x) / a, fits a curve with it, exports the model
 * and scores the exported file.
 *
 * usage: [mpirun -np N] own_op OUT.onnx */
#include <lockstep/lockstep.h>
#include <math.h>
#include <stdio.h>

static lk_status snake_infer(const lk_custom_call *call, lk_dtype *dtype, lk_shape *shape) {
  if (*dtype == LK_F32 && shape->rank == 2) return LK_OK;
  return lk_error(LK_INVALID, "it takes a float32 matrix");
}

static lk_status snake_kernel(const lk_custom_call *call, const lk_shape *shape, void *out) {
  const float *x = call->inputs[0].elements;
  float *y = out;
  float a = (float)call->attributes[0];
  for (int64_t i = 0; i < shape->dims[0] * shape->dims[1]; i++)
    y[i] = x[i] + sinf(a * x[i]) * sinf(a * x[i]) / a;
  return LK_OK;
}

/* The slope is 1 + sin(2 a x). */
static void snake_gradient(lk_graph *g, const lk_custom_call *call, lk_value y, lk_value dy,
                           lk_value *dx) {
  lk_value angle = lk_mul(g, call->values[0], lk_scalar(g, LK_F32, 2 * call->attributes[0]));
  dx[0] = lk_add(g, dy, lk_mul(g, dy, lk_sin(g, angle)));
}

static const lk_custom_op snake = {.domain = "com.example",
                                   .name = "Snake",
                                   .input_count = 1,
                                   .attributes = {{.name = "a", .fallback = 1}},
                                   .row_inputs = 1,
                                   .infer = snake_infer,
                                   .kernel = snake_kernel,
                                   .gradient = snake_gradient};

enum { SAMPLES = 64, HIDDEN = 16 };

static lk_status build(lk_graph *g) {
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 1));
  lk_value w1 = lk_parameter(g, "w1", LK_SHAPE(HIDDEN, 1), (lk_init){.deviation = 1});
  lk_value w2 = lk_parameter(g, "w2", LK_SHAPE(1, HIDDEN), (lk_init){.deviation = 0.1});
  lk_value hidden = lk_linear(g, x, w1, LK_NO_VALUE);
  hidden = lk_custom(g, &snake, &hidden, (double[]){2});
  lk_output(g, "y", lk_linear(g, hidden, w2, LK_NO_VALUE));
  return lk_graph_status(g);
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  float x[SAMPLES];
  float label[SAMPLES];
  for (int i = 0; i < SAMPLES; i++) {
    x[i] = 4.0F * (float)i / SAMPLES - 2;
    label[i] = 1 - cosf(3 * x[i]);
  }
  lk_world *world = NULL;
  lk_graph *model = NULL;
  lk_graph *trained = NULL;
  lk_graph *exported = NULL;
  lk_data *data = NULL;
  lk_settings *settings = NULL;
  lk_trainer *trainer = NULL;
  bool failed = lk_register_op(&snake) || lk_world_create(&world) || lk_graph_create(&model) ||
                build(model) || lk_data_create(&data) ||
                lk_data_add_array(data, "x", LK_F32, LK_SHAPE(SAMPLES, 1), x) ||
                lk_data_add_array(data, "label", LK_F32, LK_SHAPE(SAMPLES, 1), label) ||
                lk_settings_create(&settings) || lk_settings_set(settings, "loss", "mse") ||
                lk_settings_set(settings, "lr", "0.03") ||
                lk_settings_set(settings, "steps", "400") ||
                lk_settings_set(settings, "device", "cpu");
  lk_job job = {.graph = model, .data = data, .settings = settings};
  failed = failed || lk_trainer_create(world, &job, &trainer) ||
           lk_trainer_run(trainer, NULL, NULL) || lk_trainer_graph(trainer, &trained);

  bool leads = !failed && lk_world_rank(world) == 0;
  lk_evaluation score;
  failed =
      failed ||
      lk_world_agree(world, leads ? lk_graph_save(trained, LK_FOR_INFERENCE, argv[1]) : LK_OK) ||
      lk_graph_load(argv[1], &exported) || lk_evaluate(world, exported, data, settings, &score);
  if (failed) fprintf(stderr, "%s\n", lk_error_message());
  if (!failed && leads) printf("the exported model's loss is %.4f\n", score.loss);
  lk_trainer_destroy(trainer);
  lk_settings_destroy(settings);
  lk_data_destroy(data);
  lk_graph_destroy(exported);
  lk_graph_destroy(trained);
  lk_graph_destroy(model);
  lk_world_destroy(world);
  return failed;
}
