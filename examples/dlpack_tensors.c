/* Fits label = 2 a - 3 b to the columns of one table, which are given as strided DLPack tensors,
 * and hands the weight back as another.
 *
 * usage: [mpirun -np N] dlpack_tensors */
#include <lockstep/dlpack.h>
#include <lockstep/lockstep.h>
#include <math.h>
#include <stdio.h>

enum { ROWS = 32, COLUMNS = 3 };
static float table[ROWS][COLUMNS];

/* table[:, first : first + count], as another library would describe it. */
static lk_status add_columns(lk_data *data, const char *name, size_t first, int64_t count) {
  DLTensor tensor = {.data = table,
                     .device = {kDLCPU, 0},
                     .ndim = 2,
                     .dtype = {kDLFloat, 32, 1},
                     .shape = (int64_t[]){ROWS, count},
                     .strides = (int64_t[]){COLUMNS, 1},
                     .byte_offset = first * sizeof(float)};
  return lk_data_add_dlpack(data, name, &tensor);
}

static lk_status build(lk_graph *g) {
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 2));
  lk_value weight = lk_parameter(g, "weight", LK_SHAPE(1, 2), (lk_init){0});
  lk_output(g, "y", lk_linear(g, x, weight, LK_NO_VALUE));
  return lk_graph_status(g);
}

int main(void) {
  for (int row = 0; row < ROWS; row++) {
    table[row][0] = sinf((float)row);
    table[row][1] = cosf((float)row);
    table[row][2] = 2 * table[row][0] - 3 * table[row][1];
  }
  lk_world *world = NULL;
  lk_graph *model = NULL;
  lk_graph *trained = NULL;
  lk_data *data = NULL;
  lk_settings *settings = NULL;
  lk_trainer *trainer = NULL;
  bool failed = lk_world_create(&world) || lk_graph_create(&model) || build(model) ||
                lk_data_create(&data) || add_columns(data, "x", 0, 2) ||
                add_columns(data, "label", 2, 1) || lk_settings_create(&settings) ||
                lk_settings_set(settings, "loss", "mse") ||
                lk_settings_set(settings, "optimizer", "sgd") ||
                lk_settings_set(settings, "lr", "0.3") || lk_settings_set(settings, "steps", "200");
  lk_job job = {.graph = model, .data = data, .settings = settings};
  lk_array_view view;
  DLManagedTensorVersioned *weight = NULL;
  failed = failed || lk_trainer_create(world, &job, &trainer) ||
           lk_trainer_run(trainer, NULL, NULL) || lk_trainer_graph(trainer, &trained) ||
           !lk_graph_weight_at(trained, 0, &view) || lk_view_to_dlpack(&view, LK_COPY, &weight);
  if (failed) {
    fprintf(stderr, "%s\n", lk_error_message());
  } else {
    const float *values = weight->dl_tensor.data;
    if (lk_world_rank(world) == 0) printf("weight: %.2f %.2f\n", values[0], values[1]);
    weight->deleter(weight);
  }
  lk_trainer_destroy(trainer);
  lk_settings_destroy(settings);
  lk_data_destroy(data);
  lk_graph_destroy(trained);
  lk_graph_destroy(model);
  lk_world_destroy(world);
  return failed;
}
