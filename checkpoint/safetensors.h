/* Safetensors files: an 8-byte length, a JSON header of that length, and the tensors' bytes. */
#ifndef LK_CHECKPOINT_SAFETENSORS_H
#define LK_CHECKPOINT_SAFETENSORS_H

#include "checkpoint/json.h"
#include "runtime/file.h"
#include "runtime/tensor.h"

typedef struct lk_safetensors {
  lk_path path;
  lk_mapping file;
  json_t *header;
  size_t data_start;
} lk_safetensors;

/* Close it even if opening fails. */
lk_status lk_safetensors_open(const char *path, lk_safetensors *out);
void lk_safetensors_close(lk_safetensors *file);
/* The second half of opening, for one whose path and bytes are set. */
lk_status lk_safetensors_parse(lk_safetensors *self);

/* The data is the mapping's, and may not be aligned. */
lk_status lk_safetensors_tensor(const lk_safetensors *file, const char *name, lk_tensor *out);

/* The same for a weight: it refuses a tensor that is not of floats, or not of `shape`. */
lk_status lk_safetensors_find(const lk_safetensors *file, const char *name, const lk_shape *shape,
                              lk_tensor *out);

/* The tensors of a file to be written. One that has a dtype brings its elements. The others are
 * fp32, and are read in order, as lk_piece_at() cuts them. */
typedef struct lk_tensor_source {
  int count;
  struct lk_named_shape {
    const char *name;
    lk_shape shape;
    lk_dtype dtype;
    const void *elements;
  } *tensors;
  lk_status (*read)(void *context, int tensor, lk_range range, float *out);
  void *context;
} lk_tensor_source;

/* `*checksum` gets the file's XXH3. */
lk_status lk_safetensors_write(const char *path, const lk_tensor_source *source,
                               uint64_t *checksum);

#endif
