/* Compiling our kernels at run time, with NVRTC. */
#ifndef LK_OPS_CUDA_NVRTC_COMPILER_H
#define LK_OPS_CUDA_NVRTC_COMPILER_H

#include "runtime/base.h"

lk_status lk_load_nvrtc(void);

/* The caller frees `code`. */
typedef struct lk_cubin {
  char *code;
  size_t bytes;
} lk_cubin;

/* `source` may include the files in lk_kernel_files. `architecture` is 90 for sm_90. If `report` is
 * set, it gets the assembler's account of registers and spills. */
lk_status lk_compile_cubin(const char *source, int architecture, lk_text *report, lk_cubin *out);

/* The same through the cache, which is $XDG_CACHE_HOME/lockstep or ~/.cache/lockstep. Without a
 * cache that it can write, it compiles each time. */
lk_status lk_get_cubin(const char *source, int architecture, lk_cubin *out);

/* The build embeds the kernels and the headers that they share with the host, up to a zeroed one.
 */
typedef struct lk_kernel_file {
  const char *name, *text;
} lk_kernel_file;
extern const lk_kernel_file lk_kernel_files[];

#endif
