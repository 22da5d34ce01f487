/* Worlds on the two halves of MPI_COMM_WORLD. Given arguments, this program is one of four ranks.
 */
#include <lockstep/mpi.h>

#include "collectives/world.h"
#include "tests/support/faults.h"
#include "tests/support/models.h"

#include <unistd.h>

/* The halves differ in their seed, batch and length, and so in every collective. */
static const char *const recipes[][3] = {{"1", "6", "9"}, {"2", "5", "4"}};

static lk_status train_half(lk_world *world, int half, const char *folder) {
  lk_graph *graph = NULL;
  lk_data *data = NULL;
  lk_settings *settings = NULL;
  lk_trainer *trainer = NULL;
  LK_REQUIRE(world->size == 2 && world->group_size == 2, "a half does not share its memory");
  LK_TRY(lk_graph_load(lk_path_of("%s/model.onnx", folder).text, &graph));
  LK_TRY(lk_data_create(&data));
  LK_TRY(lk_data_add(data, lk_path_of("%s/data", folder).text));
  LK_TRY(lk_settings_create(&settings));
  LK_TRY(lk_settings_set(settings, "seed", recipes[half][0]));
  LK_TRY(lk_settings_set(settings, "batch", recipes[half][1]));
  LK_TRY(lk_settings_set(settings, "steps", recipes[half][2]));
  LK_TRY(lk_settings_set(settings, "threads", "1"));
  LK_TRY(lk_settings_set(settings, "checkpoint-every", "2"));
  lk_path run = lk_path_of("%s/half%d", folder, half);
  lk_job job = {.graph = graph, .data = data, .settings = settings, .folder = run.text};
  LK_TRY(lk_trainer_create(world, &job, &trainer));
  while (!lk_trainer_progress(trainer)->finished)
    LK_TRY(lk_trainer_step(trainer));
  lk_trainer_destroy(trainer);
  return LK_OK;
}

static void wait_for_file(const char *folder, const char *name) {
  while (!lk_exists(lk_path_of("%s/%s", folder, name).text))
    usleep(10000);
}

/* The second rank of half 1 sleeps until its partner has given it up. Half 0 trains after that. */
static lk_status stall_one_half(lk_world *world, int half, const char *folder) {
  bool leads = world->rank == 0;
  if (half == 0) {
    wait_for_file(folder, "verdict");
    LK_TRY(train_half(world, half, folder));
    lk_world_destroy(world);
    if (leads) LK_TRY(lk_write_file(lk_path_of("%s/survived", folder).text, "", 0));
  } else if (leads) {
    world->timeout = 1;
    LK_REQUIRE(lk_world_agree(world, LK_OK) == LK_TIMEOUT, "the stall went unseen");
    const char *verdict = lk_error_message();
    LK_TRY(lk_write_file(lk_path_of("%s/verdict", folder).text, verdict, strlen(verdict)));
  }
  /* MPI_Finalize() needs all ranks, and half 1 may call MPI no more. */
  wait_for_file(folder, "survived");
  _exit(1);
}

static lk_status be_a_rank(const char *check, const char *folder) {
  lk_world *world = NULL;
  LK_REQUIRE(lk_world_create_on(MPI_COMM_WORLD, 1, &world) == LK_INVALID, "MPI is not running");
  int threading = 0;
  int rank = 0;
  MPI_Comm comm = MPI_COMM_NULL;
  MPI_Init_thread(NULL, NULL, MPI_THREAD_MULTIPLE, &threading);
  LK_REQUIRE(lk_world_create_on(comm, 1, &world) == LK_INVALID, "it took MPI_COMM_NULL");
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  /* The halves are interleaved and reversed, so no rank keeps its number. */
  int half = rank % 2;
  MPI_Comm_split(MPI_COMM_WORLD, half, -rank, &comm);
  LK_TRY(lk_world_create_on(comm, LK_DEFAULT_TIMEOUT, &world));
  MPI_Comm_free(&comm);
  LK_REQUIRE(lk_world_rank(world) == (rank < 2), "its rank is not the communicator's");
  LK_REQUIRE(world->host_rank == rank, "the halves would take the same GPUs");
  if (strcmp(check, "stall") == 0) return stall_one_half(world, half, folder);
  LK_TRY(train_half(world, half, folder));
  lk_world_destroy(world);
  MPI_Finalize();
  return LK_OK;
}

/* These ranks start MPI themselves, and are to keep off the network as the command does. */
static outcome run_halves(const char *check) {
  save_job(residual_net(lk_gelu), labelled_images(13));
  set_variable("OMPI_MCA_pml", "ob1");
  set_variable("OMPI_MCA_btl", "^tcp,ofi,openib,uct,usnic,smcuda");
  set_variable("OMPI_MCA_osc", "sm");
  set_variable("OMPI_MCA_coll", "^ucc,hcoll");
  launch_this_program();
  return run_lockstep(4, test_text("%s @", check));
}

static void each_half_trains_as_if_it_were_alone(void **state) {
  outcome result = run_halves("train");
  expect(result.status == 0, "%s", result.errors);
  set_variable("LOCKSTEP_TEST_COMMAND", LOCKSTEP_COMMAND);
  for (int half = 0; half < 2; half++) {
    const char *const *recipe = recipes[half];
    lockstep_output(2, test_text("train @model.onnx --data @data --out @alone%d --seed %s --batch "
                                 "%s --steps %s --threads 1",
                                 half, recipe[0], recipe[1], recipe[2]));
    expect_same_checkpoint(test_text("half%d", half), test_text("alone%d", half),
                           (int)strtol(recipe[2], NULL, 10));
  }
}

static void a_stall_ends_only_its_own_half(void **state) {
  outcome result = run_halves("stall");
  expect(lk_exists(test_path("survived")), "%s", result.errors);
  expect_contains(text_of("verdict"), "rank 1 on ");
  expect(history_of("half0").count == 9, "the other half did not finish");
}

int main(int count, char **words) {
  if (count > 2) {
    lk_status status = be_a_rank(words[1], words[2]);
    if (status != LK_OK) fprintf(stderr, "%s\n", lk_error_message());
    return status != LK_OK;
  }
  const struct CMUnitTest tests[] = {
      TEST(each_half_trains_as_if_it_were_alone),
      TEST(a_stall_ends_only_its_own_half),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
