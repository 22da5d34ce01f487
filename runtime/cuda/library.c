#include "runtime/cuda/library.h"

#include "runtime/file.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static lk_status open_library(const char *file, void **out) {
  const char *folder = getenv("LOCKSTEP_CUDA_LIBRARIES");
  lk_path chosen = lk_path_of("%s/%s", folder ? folder : "", file);
  lk_path built_with = lk_path_of("%s/%s", LK_CUDA_LIBRARY_FOLDER, file);
  if (folder && lk_exists(chosen.text)) {
    *out = dlopen(chosen.text, RTLD_NOW);
  } else {
    *out = dlopen(file, RTLD_NOW);
    if (!*out && lk_exists(built_with.text)) *out = dlopen(built_with.text, RTLD_NOW);
  }
  if (*out) return LK_OK;
  return lk_fail(LK_UNSUPPORTED, "%s; LOCKSTEP_CUDA_LIBRARIES can name the folder that has it",
                 dlerror());
}

static lk_status load(lk_library *library) {
  void *handle = NULL;
  LK_TRY(open_library(library->file, &handle));
  for (size_t i = 0; library->names[i]; i++) {
    void *call = dlsym(handle, library->names[i]);
    if (!call)
      return lk_fail(LK_UNSUPPORTED, "%s is too old: it lacks %s", library->file,
                     library->names[i]);
    memcpy((char *)library->pointers + i * sizeof call, (void *)&call, sizeof call);
  }
  library->is_loaded = true;
  return LK_OK;
}

lk_status lk_load_library(lk_library *library) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&lock);
  lk_status status = library->is_loaded ? LK_OK : load(library);
  pthread_mutex_unlock(&lock);
  return status;
}

void lk_load_companion(const lk_library *library, const char *file) {
  void *call = NULL;
  Dl_info owner;
  memcpy((void *)&call, library->pointers, sizeof call);
  if (!dladdr(call, &owner)) return;
  lk_path path = lk_path_of("%s/%s", lk_parent_of(owner.dli_fname).text, file);
  if (lk_exists(path.text)) dlopen(path.text, RTLD_NOW);
}
