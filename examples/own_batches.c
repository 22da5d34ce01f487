/* Trains on batches that the program makes itself, and watches the predictions. Each rank feeds its
 * own share. Run again, it goes on where it stopped.
 *
 * usage: [mpirun -np N] own_batches [RUN] */
#include <lockstep/lockstep.h>
#include <math.h>
#include <stdio.h>

enum { BATCH = 48, HIDDEN = 32, STEPS_PER_LAUNCH = 300 };

static void build(lk_graph *g) {
  lk_value x = lk_input(g, "x", LK_F32, LK_SHAPE(LK_UNKNOWN, 1));
  lk_value w1 = lk_parameter(g, "w1", LK_SHAPE(HIDDEN, 1), (lk_init){.deviation = 1});
  lk_value b1 = lk_parameter(g, "b1", LK_SHAPE(HIDDEN), (lk_init){.deviation = 1});
  lk_value w2 = lk_parameter(g, "w2", LK_SHAPE(1, HIDDEN), (lk_init){.deviation = 0.1});
  lk_output(g, "y", lk_linear(g, lk_tanh(g, lk_linear(g, x, w1, b1)), w2, LK_NO_VALUE));
}

typedef struct share {
  float x[BATCH], label[BATCH];
  lk_data *data;
} share;

/* Points on a sine. They follow from the step, so a resumed run sees the same ones. */
static bool fill(share *own, const lk_world *world, int64_t step) {
  int first = BATCH * lk_world_rank(world) / lk_world_size(world);
  int count = BATCH * (lk_world_rank(world) + 1) / lk_world_size(world) - first;
  for (int i = 0; i < count; i++) {
    own->x[i] = (float)fmod((double)(step * BATCH + first + i) * 0.618034, 6) - 3;
    own->label[i] = sinf(own->x[i]);
  }
  lk_data_destroy(own->data);
  return lk_data_create(&own->data) ||
         lk_data_add_array(own->data, "x", LK_F32, LK_SHAPE(count, 1), own->x) ||
         lk_data_add_array(own->data, "label", LK_F32, LK_SHAPE(count, 1), own->label);
}

int main(int argc, char **argv) {
  lk_world *world = NULL;
  lk_graph *graph = NULL;
  lk_settings *settings = NULL;
  lk_trainer *trainer = NULL;
  share own = {0};
  bool failed = lk_world_create(&world) || lk_graph_create(&graph) || fill(&own, world, 0) ||
                lk_settings_create(&settings) || lk_settings_set(settings, "loss", "mse") ||
                lk_settings_set(settings, "optimizer", "adam") ||
                lk_settings_set(settings, "lr", "0.01") ||
                lk_settings_set(settings, "resume", NULL);
  if (!failed) {
    build(graph);
    lk_job job = {.graph = graph,
                  .data = own.data,
                  .settings = settings,
                  .folder = argc > 1 ? argv[1] : "run",
                  .feeding = LK_OWN_SHARES,
                  .fetches = (const char *[]){"y", NULL}};
    failed = lk_trainer_create(world, &job, &trainer);
  }
  for (int i = 0; !failed && i < STEPS_PER_LAUNCH; i++)
    failed =
        fill(&own, world, lk_trainer_progress(trainer)->step) || lk_trainer_feed(trainer, own.data);

  lk_array_view y;
  failed = failed || lk_trainer_save(trainer) || lk_trainer_fetch(trainer, "y", &y);
  if (failed) {
    fprintf(stderr, "%s\n", lk_error_message());
  } else if (lk_world_rank(world) == 0) {
    const lk_progress *progress = lk_trainer_progress(trainer);
    printf("step %d, loss %.4f: sin(%.2f) is about %.2f\n", (int)progress->step, progress->loss,
           (double)own.x[0], (double)*(const float *)y.elements);
  }
  lk_trainer_destroy(trainer);
  lk_data_destroy(own.data);
  lk_settings_destroy(settings);
  lk_graph_destroy(graph);
  lk_world_destroy(world);
  return failed;
}
