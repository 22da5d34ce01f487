/* Exchanging tensors through DLPack 1.x. <lockstep/lockstep.h> does not include this header. */
#ifndef LOCKSTEP_DLPACK_H
#define LOCKSTEP_DLPACK_H

#include <lockstep/data.h>

#include <dlpack/dlpack.h>

/* lk_data_add_array() for a DLPack tensor, with any strides and byte offset. A row-major one is
 * read in place, and any other is copied now. So its elements must outlive `data`, and stay as they
 * are. Its deleter is the caller's to call.
 *
 * Fails with LK_UNSUPPORTED if it is not in the host's memory, or has no lk_dtype. */
LK_API LK_MUST_USE lk_status lk_data_add_dlpack(lk_data *data, const char *name,
                                                const DLTensor *tensor);

typedef enum lk_handover {
  LK_COPY,  /* The tensor owns a copy of the elements. */
  LK_BORROW /* It points at the view's, is marked read-only, and is valid only while they are. */
} lk_handover;

/* A view, such as a fetched value or a weight, as a tensor on the CPU. Its receiver must call its
 * deleter. */
LK_API LK_MUST_USE lk_status lk_view_to_dlpack(const lk_array_view *view, lk_handover handover,
                                               DLManagedTensorVersioned **out);

#endif
