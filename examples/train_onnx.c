/* Loads an ONNX file, trains it on as many ranks as mpirun starts, and exports it. Run again, it
 * resumes. Settings go by the names of the command's options. */
#include <lockstep/lockstep.h>
#include <stdio.h>

int main(int argc, char **argv) {
  if (argc < 5 || argc % 2 == 0) {
    fputs("usage: train_onnx MODEL.onnx DATA RUN OUT.onnx [SETTING VALUE]...\n", stderr);
    return 2;
  }
  lk_world *world = NULL;
  lk_graph *model = NULL;
  lk_graph *trained = NULL;
  lk_data *data = NULL;
  lk_settings *settings = NULL;
  lk_trainer *trainer = NULL;
  bool failed = lk_world_create(&world) || lk_graph_load(argv[1], &model) ||
                lk_data_create(&data) || lk_data_add(data, argv[2]) ||
                lk_settings_create(&settings) || lk_settings_set(settings, "resume", NULL);
  for (int i = 5; !failed && i < argc; i += 2)
    failed = lk_settings_set(settings, argv[i], argv[i + 1]);

  lk_job job = {.graph = model, .data = data, .settings = settings, .folder = argv[3]};
  failed = failed || lk_trainer_create(world, &job, &trainer) ||
           lk_trainer_run(trainer, NULL, NULL) || lk_trainer_graph(trainer, &trained);
  if (!failed && lk_world_rank(world) == 0)
    failed = lk_graph_save(trained, LK_FOR_INFERENCE, argv[4]);
  if (failed) fprintf(stderr, "%s\n", lk_error_message());

  lk_trainer_destroy(trainer);
  lk_settings_destroy(settings);
  lk_data_destroy(data);
  lk_graph_destroy(trained);
  lk_graph_destroy(model);
  lk_world_destroy(world);
  return failed;
}
