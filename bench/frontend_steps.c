/* The C side of frontend_steps.py: trains as the command would, and leaves the same metrics.
 *
 * usage: frontend_steps MODEL RUN DATA draw|feed [SETTING VALUE]...
 *
 * The trainer draws its batches from DATA, or each rank feeds all of DATA as its share of each.
 */
#include <lockstep/lockstep.h>
#include <stdio.h>
#include <string.h>

enum { MODEL = 1, RUN, DATA, WAY, FIRST_SETTING };

int main(int argc, char **argv) {
  if (argc < FIRST_SETTING) return 2;
  bool feeds = strcmp(argv[WAY], "feed") == 0;
  lk_world *world = NULL;
  lk_graph *graph = NULL;
  lk_data *data = NULL;
  lk_settings *settings = NULL;
  lk_trainer *trainer = NULL;
  bool failed = lk_world_create(&world) || lk_graph_load_on_all(world, argv[MODEL], &graph) ||
                lk_data_create(&data) || lk_data_add(data, argv[DATA]) ||
                lk_settings_create(&settings);
  for (int i = FIRST_SETTING; !failed && i + 1 < argc; i += 2)
    failed = lk_settings_set(settings, argv[i], argv[i + 1]);

  lk_job job = {.graph = graph,
                .data = data,
                .settings = settings,
                .folder = argv[RUN],
                .feeding = feeds ? LK_OWN_SHARES : LK_FROM_DATA};
  failed = failed || lk_trainer_create(world, &job, &trainer);
  while (!failed && !lk_trainer_progress(trainer)->finished)
    failed = feeds ? lk_trainer_feed(trainer, data) : lk_trainer_step(trainer);

  if (failed) fprintf(stderr, "%s\n", lk_error_message());
  lk_trainer_destroy(trainer);
  lk_settings_destroy(settings);
  lk_data_destroy(data);
  lk_graph_destroy(graph);
  lk_world_destroy(world);
  return failed;
}
