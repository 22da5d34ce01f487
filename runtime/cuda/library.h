/* NVIDIA's libraries are loaded by name and never linked, so that Lockstep starts without them.
 *
 * A wrapper lists the calls that it uses in a macro, and gets a struct of pointers that have the
 * header's own types: see LK_CUDART_CALLS. */
#ifndef LK_RUNTIME_CUDA_LIBRARY_H
#define LK_RUNTIME_CUDA_LIBRARY_H

#include "runtime/base.h"

#define LK_CALL_POINTER(name) __typeof__(name) *(name);
#define LK_CALL_NAME(name) #name,

typedef struct lk_library {
  const char *file;
  const char *const *names; /* Up to NULL. */
  void *pointers;
  bool is_loaded;
} lk_library;

#define LK_LIBRARY(file, CALLS, pointers)                                                          \
  {(file), (const char *const[]){CALLS(LK_CALL_NAME) NULL}, &(pointers), false}

/* Looks in $LOCKSTEP_CUDA_LIBRARIES, where the system looks, and where the build found CUDA. A
 * library stays loaded. Any thread may call this; it fails with LK_UNSUPPORTED. */
lk_status lk_load_library(lk_library *library);

/* Loads `file`, if it lies beside the loaded `library`, so that a search for it by name finds it.
 */
void lk_load_companion(const lk_library *library, const char *file);

/* The call's name, without its arguments, for "%.*s". */
#define LK_NAME_IN(call) (int)strcspn(call, "("), (call)

#endif
