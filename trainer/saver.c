#include "trainer/saver.h"

#include "runtime/host_memory.h"
#include "runtime/pulse.h"

#include <inttypes.h>

lk_status lk_saver_open(lk_saver *saver, lk_engine *engine, lk_run *run, int64_t saved_step) {
  *saver = (lk_saver){
      .engine = engine, .run = run, .saved_step = saved_step, .committed_step = saved_step};
  return lk_snapshot_init(&saver->snapshot, engine);
}

static lk_status reserve_copy(lk_saver *saver, size_t promised) {
  const lk_engine *engine = saver->engine;
  const lk_world *world = engine->world;
  if (!world->has_background)
    return lk_fail(LK_UNSUPPORTED, "MPI was started without MPI_THREAD_MULTIPLE");
  int replicas = engine->state.replicas;
  size_t own = (size_t)replicas * lk_shard_copy_bytes(engine->layouts, world->size * replicas);
  /* The last process of a host counts for all of them. A quarter more is left to others. */
  size_t needed = (own + own / 4 + promised) * ((size_t)world->host_rank + 1);
  size_t available = lk_available_memory();
  if (needed > available)
    return lk_fail(LK_NO_MEMORY, "the host of rank %d would need %zu MiB more, and has %zu MiB",
                   world->rank, lk_ceil_div(needed, 1 << 20), available >> 20);
  return lk_shard_copy_reserve(&saver->copy, &engine->state);
}

lk_status lk_saver_seek_room(lk_saver *saver, size_t promised) {
  lk_world *world = saver->engine->world;
  saver->has_sought_room = true;
  lk_status status = lk_world_agree(world, reserve_copy(saver, promised));
  if (status == LK_OK) return LK_OK;
  lk_shard_copy_release(&saver->copy);
  if (world->broken) return status;
  lk_notice("training will wait while each checkpoint is written: %s", lk_error_message());
  return LK_OK;
}

static lk_status write_and_prune(lk_saver *saver) {
  const lk_save *save = &saver->save;
  LK_TRY(lk_snapshot_write(&saver->snapshot, save->in_background ? &saver->copy : NULL, saver->run,
                           save->step, save->state));
  if (saver->engine->world->rank != 0) return LK_OK;
  saver->committed_step = save->step;
  int64_t keep = save->displaces_older ? saver->engine->settings.keep : INT64_MAX;
  return lk_checkpoint_prune(saver->run->folder.text, saver->saved_step, save->step, keep);
}

static void *do_save(void *argument) {
  lk_saver *saver = argument;
  LK_DOING(LK_WORKING, "a checkpoint");
  saver->status = write_and_prune(saver);
  if (saver->status != LK_OK)
    snprintf(saver->message, sizeof saver->message, "%s", lk_error_message());
  atomic_store(&saver->is_done, true);
  return NULL;
}

static lk_status prepare(lk_saver *saver, lk_save *save) {
  LK_TRY(lk_saver_finish(saver));
  LK_TRY(lk_agree_on_memory(saver->engine->world, save->state != NULL));
  LK_TRY(lk_context(lk_state_compare_replicas(&saver->engine->state), "step %" PRId64, save->step));
  if (save->in_background && !saver->has_sought_room) LK_TRY(lk_saver_seek_room(saver, 0));
  save->in_background &= saver->copy.memory != NULL;
  return save->in_background ? lk_shard_copy_take(&saver->copy) : LK_OK;
}

lk_status lk_saver_start(lk_saver *saver, lk_save save) {
  lk_status status = prepare(saver, &save);
  if (status != LK_OK) {
    json_decref(save.state);
    return status;
  }
  saver->save = save;
  saver->is_busy = true;
  atomic_store(&saver->is_done, false);
  saver->has_thread =
      save.in_background && pthread_create(&saver->thread, NULL, do_save, saver) == 0;
  /* A process that gets no thread does the thread's work, and the others need not know. */
  if (!saver->has_thread) do_save(saver);
  return save.in_background ? LK_OK : lk_saver_finish(saver);
}

bool lk_saver_is_done(const lk_saver *saver) {
  return saver->is_busy && saver->engine->world->rank == 0 && atomic_load(&saver->is_done);
}

static lk_status join(lk_saver *saver) {
  LK_DOING(LK_WAITING, "a checkpoint");
  if (saver->has_thread) pthread_join(saver->thread, NULL);
  json_decref(saver->save.state);
  saver->is_busy = false;
  return saver->status == LK_OK ? LK_OK : lk_fail(saver->status, "%s", saver->message);
}

lk_status lk_saver_finish(lk_saver *saver) {
  if (!saver->is_busy) return LK_OK;
  lk_world *world = saver->engine->world;
  lk_status status = join(saver);
  saver->saved_step = saver->committed_step;
  /* This comes first, since a rank that has failed does not wait long for the others to agree. */
  if (!world->broken)
    LK_TRY(lk_world_broadcast(world, &saver->saved_step, sizeof saver->saved_step));
  saver->committed_step = saver->saved_step;
  return lk_world_agree(world, status);
}

void lk_saver_close(lk_saver *saver) {
  if (saver->is_busy && join(saver) != LK_OK)
    lk_notice("the checkpoint of step %" PRId64 " failed: %s", saver->save.step, saver->message);
  lk_shard_copy_release(&saver->copy);
}
