/* Writes a run's checkpoints, one at a time. In the background, training pauses only while each
 * replica copies its shards, and a thread per process then streams them to rank 0. */
#ifndef LK_TRAINER_SAVER_H
#define LK_TRAINER_SAVER_H

#include "trainer/snapshot.h"

#include <pthread.h>
#include <stdatomic.h>

typedef struct lk_save {
  int64_t step;
  json_t *state; /* The saver takes it over. NULL means that memory ran out. */
  bool in_background;
  bool displaces_older; /* Whether it may push older ones out of those that are kept. */
} lk_save;

typedef struct lk_saver {
  lk_engine *engine;
  lk_run *run;
  lk_snapshot snapshot;
  lk_shard_copy copy;
  bool has_sought_room;
  int64_t saved_step; /* Of the newest whole checkpoint, or 0. */

  /* The save under way. Until it is done, all of this is its thread's. */
  bool is_busy, has_thread;
  pthread_t thread;
  atomic_bool is_done;
  lk_save save;
  int64_t committed_step;
  lk_status status;
  char message[LK_MESSAGE_BYTES];
} lk_saver;

/* Neither is collective. Closing waits for a save under way, and accepts a zeroed saver. */
lk_status lk_saver_open(lk_saver *saver, lk_engine *engine, lk_run *run, int64_t saved_step);
void lk_saver_close(lk_saver *saver);

/* True on rank 0 once lk_saver_finish() would not have to wait. Not collective. */
bool lk_saver_is_done(const lk_saver *saver);

/* The rest is collective. */

/* Reserves the copy, if every host has room for it beside `promised` bytes per process that are
 * reserved and not yet filled. Otherwise all saves are in the foreground. The first save in the
 * background does this, unless it was done before. */
lk_status lk_saver_seek_room(lk_saver *saver, size_t promised);

/* Finishes the save before, compares the replicas, and starts this one or does it whole. */
lk_status lk_saver_start(lk_saver *saver, lk_save save);

/* Waits for the save under way, if any, and returns its status. */
lk_status lk_saver_finish(lk_saver *saver);

#endif
