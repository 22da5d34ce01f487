/* Reading every byte of a run against its checksums. */
#include "checkpoint/checkpoint.h"
#include "runtime/graph.h"
#include "trainer/run_folder.h"

#include <lockstep/train.h>
#include <stdlib.h>

typedef struct verifier {
  lk_verdict_handler *handler;
  void *context;
  lk_text faults;
} verifier;

/* Damage is noted, and any other failure returned. */
static lk_status tell(verifier *self, const char *path, lk_status status) {
  if (status != LK_OK && status != LK_INVALID) return status;
  if (status != LK_OK) lk_text_add(&self->faults, "; ", "%s", lk_error_message());
  if (self->handler)
    self->handler(path, status == LK_OK ? NULL : lk_error_message(), self->context);
  return LK_OK;
}

static lk_status verify_checkpoint(const char *folder, int64_t step, const lk_graph *graph) {
  lk_checkpoint checkpoint;
  lk_status status = lk_checkpoint_open(folder, step, &checkpoint);
  for (int i = 0; status == LK_OK && graph && i < graph->weight_count; i++)
    status = lk_safetensors_find(&checkpoint.files[LK_MODEL_FILE], graph->weights[i].name,
                                 &graph->weights[i].shape, &(lk_tensor){0});
  lk_checkpoint_close(&checkpoint);
  return status;
}

static lk_status verify_checkpoints(verifier *self, const char *folder, const lk_graph *graph) {
  int64_t *steps = NULL;
  int count = 0;
  lk_status status = lk_checkpoint_list(folder, &steps, &count);
  for (int i = 0; status == LK_OK && i < count; i++) {
    lk_path path = lk_checkpoint_folder(folder, steps[i]);
    lk_status found = verify_checkpoint(folder, steps[i], graph);
    /* A job that is running may have removed it since. */
    if (found == LK_OK || lk_exists(path.text)) status = tell(self, path.text, found);
  }
  free(steps);
  return status;
}

lk_status lk_verify_run(const char *folder, lk_verdict_handler *handler, void *context) {
  LK_REQUIRE(lk_run_exists(folder), "%s is not a run, and only a run has checksums", folder);
  verifier self = {handler, context};
  json_t *description = NULL;
  lk_graph *graph = NULL;
  lk_status status = tell(&self, lk_path_of("%s/" LK_RUN_DESCRIPTION, folder).text,
                          lk_run_read(folder, &description));
  if (status == LK_OK && description)
    status = tell(&self, lk_path_of("%s/" LK_RUN_MODEL, folder).text,
                  lk_run_load_model(folder, description, &graph));
  if (status == LK_OK) status = verify_checkpoints(&self, folder, graph);
  json_decref(description);
  lk_graph_destroy(graph);
  LK_TRY(status);
  LK_REQUIRE(!self.faults.length, "%s", self.faults.text);
  return LK_OK;
}
