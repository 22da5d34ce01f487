/* A launch's profile and trace, from every replica to their files. */
#include "trainer/trainer.h"

#include <sys/resource.h>

static json_t *describe_replica(lk_engine *engine, int replica) {
  const lk_replica *own = &engine->replicas[replica];
  const lk_world *world = engine->world;
  size_t members = (size_t)lk_team_target(engine->team, replica)->comm->members;
  size_t state = lk_state_bytes(&engine->layouts[replica], (int)members) / members;
  struct rusage usage = {0};
  getrusage(RUSAGE_SELF, &usage);
  return json_pack("{s:i, s:s, s:o, s:I, s:I, s:I}", "rank", (int)world->rank, "host",
                   lk_world_host(world, world->rank), "op_ms", lk_profile_to_json(&own->profile),
                   "state_bytes", (json_int_t)state, "workspace_bytes",
                   (json_int_t)own->workspace_bytes, "process_peak_bytes",
                   (json_int_t)usage.ru_maxrss * 1024);
}

static lk_status write_all(lk_trainer *trainer, bool as_trace) {
  lk_engine *engine = &trainer->engine;
  json_t *items = json_array();
  for (int replica = 0; items && replica < engine->settings.replicas; replica++) {
    json_t *timeline = engine->replicas[replica].profile.timeline;
    int failed = as_trace ? timeline && json_array_extend(items, timeline)
                          : json_array_append_new(items, describe_replica(engine, replica));
    if (!failed) continue;
    json_decref(items);
    items = NULL;
  }
  if (as_trace)
    return lk_write_gathered(engine->world, items, "traceEvents", engine->settings.trace);
  return lk_write_gathered(engine->world, items, "replicas",
                           lk_path_of("%s/" LK_PROFILE_FILE, trainer->run.folder.text).text);
}

lk_status lk_write_timings(lk_trainer *trainer, bool ends) {
  char *trace = trainer->engine.settings.trace;
  int64_t done = trainer->progress.step - trainer->first_step;
  if (trace[0] && (ends || (done > 0 && lk_timing_of(done, true) != LK_TRACED))) {
    /* Training is worth more than its trace. */
    lk_status status = write_all(trainer, true);
    if (status != LK_IO) LK_TRY(status);
    if (status == LK_IO) lk_notice("%s", lk_error_message());
    trace[0] = '\0';
  }
  return ends && trainer->has_folder ? write_all(trainer, false) : LK_OK;
}
