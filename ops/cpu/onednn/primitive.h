/* A thin wrapper around oneDNN's primitives. */
#ifndef LK_OPS_CPU_ONEDNN_PRIMITIVE_H
#define LK_OPS_CPU_ONEDNN_PRIMITIVE_H

#include "ops/cpu/cpu.h"

#include <dnnl.h>

enum { LK_PRIMITIVE_ARGUMENTS = 4, LK_DRAFT_DESCRIPTORS = 8 };

lk_status lk_dnnl_check(dnnl_status_t code, const char *call);
#define LK_DNNL(call) LK_TRY(lk_dnnl_check(call, #call))

/* What it takes to create a primitive, all freed by lk_draft_end(). Errors are sticky: check
 * `status` before handing anything to oneDNN. While it is open, oneDNN plans for `threads`. */
typedef struct lk_draft {
  lk_status status;
  dnnl_engine_t engine;
  dnnl_primitive_attr_t attr;
  dnnl_primitive_desc_t descriptor, hint;
  dnnl_memory_desc_t layouts[LK_DRAFT_DESCRIPTORS];
  int layout_count, threads, outer_threads;
} lk_draft;

/* `adds` sums into the output. ReLU is not offered: oneDNN's turns NaN into 0, which would hide a
 * run that has gone wrong. */
void lk_draft_begin(lk_draft *draft, int threads, bool adds);
void lk_draft_end(lk_draft *draft);

/* NULL strides leave the layout to oneDNN. */
dnnl_memory_desc_t lk_draft_layout(lk_draft *draft, lk_dtype dtype, const lk_shape *shape,
                                   const int64_t *strides);

typedef struct lk_primitive {
  dnnl_primitive_t handle;
  int threads, argument_count, caller_count;
  struct lk_primitive_caller *callers;
  size_t scratch_bytes;
  bool is_reference;
} lk_primitive;

/* Builds draft->descriptor, for up to `callers` threads that run it at once. */
lk_status lk_primitive_create(lk_primitive *primitive, const lk_draft *draft, int argument_count,
                              const int *argument_ids, int callers);
/* Accepts one that is zeroed or half built. */
void lk_primitive_destroy(lk_primitive *primitive);

/* `data` follows the argument ids. Each caller needs scratch of its own. */
lk_status lk_primitive_run(const lk_primitive *primitive, int caller, void *const *data,
                           void *scratch);

#endif
