/* Splits MPI_COMM_WORLD in two. The halves train at once, with different learning rates, into the
 * folders half0 and half1.
 *
 * usage: mpirun -np N two_jobs MODEL.onnx DATA */
#include <lockstep/lockstep.h>
#include <lockstep/mpi.h>
#include <stdio.h>

static void train(MPI_Comm comm, char **argv, const char *folder, const char *rate) {
  lk_world *world = NULL;
  lk_graph *model = NULL;
  lk_data *data = NULL;
  lk_settings *settings = NULL;
  lk_trainer *trainer = NULL;
  bool failed = lk_world_create_on(comm, LK_DEFAULT_TIMEOUT, &world) ||
                lk_graph_load(argv[1], &model) || lk_data_create(&data) ||
                lk_data_add(data, argv[2]) || lk_settings_create(&settings) ||
                lk_settings_set(settings, "lr", rate);
  lk_job job = {.graph = model, .data = data, .settings = settings, .folder = folder};
  if (failed || lk_trainer_create(world, &job, &trainer) || lk_trainer_run(trainer, NULL, NULL)) {
    fprintf(stderr, "%s: %s\n", folder, lk_error_message());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  if (lk_world_rank(world) == 0)
    printf("%s: loss %.4f at rate %s\n", folder, lk_trainer_progress(trainer)->loss, rate);
  lk_trainer_destroy(trainer);
  lk_settings_destroy(settings);
  lk_data_destroy(data);
  lk_graph_destroy(model);
  lk_world_destroy(world);
}

int main(int argc, char **argv) {
  if (argc != 3) return 2;
  int threading = 0;
  int rank = 0;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threading);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  bool is_odd = rank % 2;
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, is_odd, rank, &half);
  train(half, argv, is_odd ? "half1" : "half0", is_odd ? "0.01" : "0.001");
  MPI_Comm_free(&half);
  MPI_Finalize();
  return 0;
}
