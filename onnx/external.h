/* The files beside an ONNX model that hold its tensors' bytes. */
#ifndef LK_ONNX_EXTERNAL_H
#define LK_ONNX_EXTERNAL_H

#include "runtime/arena.h"
#include "runtime/file.h"

#include <jansson.h>

/* Set the first field or both, and zero the rest. */
typedef struct lk_external_data {
  const char *model_path;
  const lk_mapping *in_memory; /* Stands for every file, so that none is opened. */
  json_t *seen;                /* The set of the files so far. */
  size_t file_bytes, copied_bytes;
} lk_external_data;

/* Copies bytes of the file `location` into `arena`. Refuses a file outside the model's folder. */
lk_status lk_external_read(lk_external_data *from, const char *location, size_t offset,
                           size_t bytes, lk_arena *arena, void **out);
void lk_external_close(lk_external_data *from);

#endif
