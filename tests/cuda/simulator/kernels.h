/* From a program's source to its threads. */
#ifndef SIMULATOR_KERNELS_H
#define SIMULATOR_KERNELS_H

#include "hooks.h"
#include "simulator.h"

#define SIM_IMAGE_MAGIC "simulated cubin"

enum { SIM_MAX_THREADS = 1024 };

/* What NVRTC hands out as a cubin. */
typedef struct {
  char magic[16];
  uint64_t bytes; /* Of `texts`. */
  uint64_t architecture;
} sim_image;
/* Its texts follow, each ending in a zero: the -D options as directives, the source, and then the
 * name and content of each header. */

/* Writes the source to programs/HASH.cu. */
void sim_save_program(const char *texts);
/* Compiles for the host, unless that is cached, and returns a dlopen handle that is never closed.
 */
void *sim_compile(const char *texts, size_t bytes);

typedef struct {
  const sim_module *module;
  void *kernel;
  char name[64];
  sim_index grid;
  unsigned threads;
  max_align_t arguments[4096 / sizeof(max_align_t)];
} sim_launch;

/* Runs all blocks of a sim_launch. */
bool sim_run_grid(void *job);

#endif
