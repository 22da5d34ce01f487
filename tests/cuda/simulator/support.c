/* The lock, settings, files and failure reports that all parts share. */
#include "simulator.h"

#include <errno.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

int sim_lock(void) {
  return pthread_mutex_lock(&lock);
}

void sim_unlock(const int *held) {
  (void)held;
  pthread_mutex_unlock(&lock);
}

void sim_pause(void) {
  pthread_mutex_unlock(&lock);
  usleep(50);
  pthread_mutex_lock(&lock);
}

void sim_fail(const char *format, ...) {
  char message[2 * SIM_PATH];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "simulator: %s\n", message);
  abort();
}

void *sim_allocate(size_t bytes) {
  void *memory = calloc(1, bytes ? bytes : 1);
  if (!memory) sim_fail("the host cannot spare %zu bytes", bytes);
  return memory;
}

long sim_setting(const char *name, long fallback) {
  const char *text = getenv(name);
  if (!text || !*text) return fallback;
  char *end;
  long value = strtol(text, &end, 10);
  if (*end || value < 0) sim_fail("%s=%s is not a count", name, text);
  return value;
}

bool sim_planted(const char *fault) {
  const char *planted = getenv("SIMULATOR_PLANT");
  return planted && strcmp(planted, fault) == 0;
}

void sim_log(const char *call) {
  const char *path = getenv("SIMULATOR_LOG");
  if (!path || !*path) return;
  FILE *file = fopen(path, "ae");
  if (!file) sim_fail("cannot append to %s", path);
  fprintf(file, "%s\n", call);
  fclose(file);
}

const char *sim_real_cudnn(void) {
  const char *path = getenv("SIMULATOR_REAL_CUDNN");
  return path && *path ? path : NULL;
}

void sim_path(char path[SIM_PATH], const char *format, ...) {
  const char *folder = getenv("SIMULATOR_FOLDER");
  if (!folder || !*folder || strlen(folder) > SIM_PATH / 2)
    sim_fail("SIMULATOR_FOLDER must name a folder");
  size_t length = (size_t)snprintf(path, SIM_PATH, "%s/", folder);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(path + length, SIM_PATH - length, format, arguments);
  va_end(arguments);
  for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
    *slash = '\0';
    if (mkdir(path, 0777) != 0 && errno != EEXIST) sim_fail("cannot create %s", path);
    *slash = '/';
  }
}

uint64_t sim_scramble(uint64_t number) {
  return XXH3_64bits(&number, sizeof number);
}
