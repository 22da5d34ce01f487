/* Compiles programs for the host. Processes share the folder, so files appear by renaming. */
#include "kernels.h"

#include <dlfcn.h>
#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

/* The sanitizers' runtimes are not linked: the process has them already, and linking is slow. */
#define COMMON_FLAGS                                                                               \
  "-std=c++17 -shared -fPIC -pipe -w -nostdinc -nostdlib -fvisibility=hidden "                     \
  "-fno-strict-aliasing -fno-exceptions -fno-rtti -fno-math-errno "
#if SIMULATOR_SANITIZE
#define FLAGS                                                                                      \
  COMMON_FLAGS "-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all "                   \
               "--param=asan-use-after-return=0"
#else
#define FLAGS COMMON_FLAGS "-Og"
#endif

static const char *next_text(const char *text) {
  return text + strlen(text) + 1;
}

static void publish(const char *temporary, const char *path) {
  if (rename(temporary, path) != 0) sim_fail("cannot create %s", path);
}

/* Paths hold a hash of the content, so a file that exists is right. */
static void write_once(const char *path, const char *text) {
  if (access(path, F_OK) == 0) return;
  char temporary[SIM_PATH];
  sim_path(temporary, "partial.%d", getpid());
  FILE *file = fopen(temporary, "we");
  if (!file) sim_fail("cannot create %s", temporary);
  bool written = fputs(text, file) >= 0;
  if (fclose(file) != 0 || !written) sim_fail("cannot write %s", temporary);
  publish(temporary, path);
}

static void save_source(const char *source, char path[SIM_PATH]) {
  sim_path(path, "programs/%016lx.cu", XXH3_64bits(source, strlen(source)));
  write_once(path, source);
}

void sim_save_program(const char *texts) {
  char path[SIM_PATH];
  save_source(next_text(texts), path);
}

static void save_headers(const char *first, const char *end, char folder[SIM_PATH]) {
  uint64_t hash = XXH3_64bits(first, (size_t)(end - first));
  sim_path(folder, "headers/%016lx/", hash);
  for (const char *name = first; name < end; name = next_text(next_text(name))) {
    char path[SIM_PATH];
    sim_path(path, "headers/%016lx/%s", hash, name);
    write_once(path, strcmp(name, "ops/cuda/kernels/ptx.cuh") == 0 ? "" : next_text(name));
  }
}

static void build(const char *texts, size_t bytes, const char *path) {
  char definitions[SIM_PATH], source[SIM_PATH], headers[SIM_PATH], output[SIM_PATH];
  sim_path(definitions, "headers/%016lx.h", XXH3_64bits(texts, strlen(texts)));
  write_once(definitions, texts);
  save_source(next_text(texts), source);
  save_headers(next_text(next_text(texts)), texts + bytes, headers);
  sim_path(output, "partial.%d.so", getpid());

  char script[] = "exec g++ " FLAGS " -include \"$1/prelude.cuh\" -include \"$2\" -include \"$3\" "
                  "-I \"$4\" -o \"$5\" -x c++ \"$1/entry.cuh\" -lm";
  char sources[] = SIMULATOR_SOURCES;
  char *command[] = {"sh", "-c", script, "sh", sources, definitions, source, headers, output, NULL};
  pid_t child;
  int status;
  if (posix_spawn(&child, "/bin/sh", NULL, NULL, command, environ) != 0 ||
      TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) != child || status != 0)
    sim_fail("g++ could not compile %s", source);
  publish(output, path);
}

void *sim_compile(const char *texts, size_t bytes) {
  static const char recipe[] = FLAGS SIMULATOR_PRELUDE_HASH;
  uint64_t hash = XXH3_64bits_withSeed(texts, bytes, XXH3_64bits(recipe, sizeof recipe));
  char path[SIM_PATH];
  sim_path(path, "compiled/%016lx.so", hash);
  if (access(path, F_OK) != 0) build(texts, bytes, path);
  void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!handle) sim_fail("%s", dlerror());
  return handle;
}
