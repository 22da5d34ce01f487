/* Data sets: named arrays whose axis 0 is the sample. A model needs one per input, named after
 * it, and a loss needs `label`. Arrays are cast to the input's type, never rescaled. */
#ifndef LOCKSTEP_DATA_H
#define LOCKSTEP_DATA_H

#include <lockstep/status.h>
#include <lockstep/types.h>

typedef struct lk_data lk_data;

/* The caller owns `*out` and frees it with lk_data_destroy(), which accepts NULL. */
LK_API LK_MUST_USE lk_status lk_data_create(lk_data **out);
LK_API void lk_data_destroy(lk_data *data);

/* Adds a folder of .npy and IDX files, an .npz or .safetensors, NAME=FILE, a .txt, a .bin of
 * tokens, or a folder of images. Files are mapped where their format allows, and must not change
 * while `data` lives. */
LK_API LK_MUST_USE lk_status lk_data_add(lk_data *data, const char *source);

/* Adds a row-major array without copying it. `elements` must outlive `data`, and must not change
 * while a trainer draws its batches from it. */
LK_API LK_MUST_USE lk_status lk_data_add_array(lk_data *data, const char *name, lk_dtype dtype,
                                               lk_shape shape, const void *elements);

#endif
