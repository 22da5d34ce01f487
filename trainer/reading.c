/* What a frontend can read of a trainer: its weights, its model and the last step's values. */
#include "trainer/trainer.h"

#include "trainer/model.h"

#include <lockstep/feeding.h>
#include <string.h>

lk_status lk_trainer_read(lk_trainer *trainer, const char *name, float *out, size_t count) {
  lk_engine *engine = &trainer->engine;
  int weight = lk_find_weight(engine->model, name);
  LK_REQUIRE(weight >= 0, "the model has no parameter or buffer '%s'", name);
  const lk_shape *shape = &engine->model->weights[weight].shape;
  LK_REQUIRE(count == lk_elements(shape), "'%s' is %s, which is not %zu elements", name,
             LK_SHOW(*shape), count);
  return lk_world_agree(
      engine->world, lk_state_read(&engine->state, weight, LK_MASTER, (lk_range){0, count}, out));
}

static lk_status make_empty_model(const lk_trainer *trainer, lk_graph **out) {
  const lk_engine *engine = &trainer->engine;
  LK_TRY(lk_graph_copy_structure(engine->model, out));
  lk_graph *g = *out;
  for (int i = 0; i < g->weight_count; i++) {
    g->weights[i].trainable = engine->was_trainable[i];
    g->weights[i].data = lk_graph_alloc(g, lk_elements(&g->weights[i].shape), sizeof(float));
  }
  LK_TRY(lk_graph_status(g));
  json_t *settings = lk_settings_to_json(&engine->settings);
  lk_status status = lk_attach_run_settings(
      g, settings, json_array_size(engine->classes) ? engine->classes : NULL);
  json_decref(settings);
  return status;
}

static lk_status fill_model(lk_trainer *trainer, lk_graph **out) {
  lk_world *world = trainer->engine.world;
  LK_TRY(lk_world_agree(world, make_empty_model(trainer, out)));
  for (int i = 0; i < (*out)->weight_count; i++) {
    const lk_weight *weight = &(*out)->weights[i];
    size_t count = lk_elements(&weight->shape);
    LK_TRY(lk_world_agree(world, lk_state_read(&trainer->engine.state, i, LK_MASTER,
                                               (lk_range){0, count}, weight->data)));
    LK_TRY(lk_world_broadcast(world, weight->data, count * sizeof(float)));
  }
  return LK_OK;
}

lk_status lk_trainer_graph(lk_trainer *trainer, lk_graph **out) {
  *out = NULL;
  lk_status status = fill_model(trainer, out);
  if (status != LK_OK) {
    lk_graph_destroy(*out);
    *out = NULL;
  }
  return status;
}

lk_status lk_trainer_fetch(const lk_trainer *trainer, const char *name, lk_array_view *out) {
  const lk_fetches *fetches = &trainer->fetches;
  for (const lk_fetch *fetch = fetches->items; fetch < fetches->items + fetches->count; fetch++) {
    if (strcmp(fetch->name, name) != 0) continue;
    LK_REQUIRE(fetch->whole.data,
               "there is no '%s' to fetch: this process has taken no step, or had no samples in it",
               name);
    *out = (lk_array_view){fetch->whole.type.dtype, fetch->whole.type.shape, fetch->whole.data};
    return LK_OK;
  }
  return lk_fail(LK_INVALID, "'%s' is not among the job's fetches", name);
}
