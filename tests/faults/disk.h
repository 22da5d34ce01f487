/* A disk that fails on request, and knows what a power cut would leave. The linker puts it between
 * our code and the C library. It sees only what lies in the folder that it watches. */
#ifndef TESTS_FAULTS_DISK_H
#define TESTS_FAULTS_DISK_H

#include "runtime/file.h"

typedef struct disk_fault {
  int call; /* From 1, of those that open, write, sync, close, rename, make or remove; 0 is none. */
  bool in_background; /* The main thread and the others count apart, so that N means one call. */
  int error;
} disk_fault;

/* `folder` must exist and be empty. `before_call`, which may be NULL, runs before each call. */
void watch_disk(const char *folder, disk_fault fault, void (*before_call)(void));

/* Returns the call that failed, with its path, or "". */
const char *stop_watching_disk(void);

/* While this is set, other threads than the main one stand still at their next call. */
void hold_background(bool is_held);

typedef enum power_cut {
  ONLY_SYNCED,   /* Folders and files are as they were when last synced. */
  NAMES_AHEAD,   /* Every name has reached the disk, and no unsynced byte. */
  LENGTHS_AHEAD, /* The files' lengths have too, so unsynced bytes read as zeros. */
  POWER_CUTS
} power_cut;

/* For `before_call`: writes what the watched folder would hold, as the new folder `copy`. */
void copy_after_power_cut(power_cut kind, const char *copy);

#endif
