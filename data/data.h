/* Data sets: named, row-major arrays in the host's byte order. */
#ifndef LK_DATA_DATA_H
#define LK_DATA_DATA_H

#include "data/images.h"
#include "runtime/tensor.h"

#include <lockstep/data.h>

typedef struct lk_array {
  const char *name;
  lk_tensor tensor;    /* Its data may not be aligned. */
  const char *problem; /* Why it cannot be read, which matters only if a model asks for it. */
} lk_array;

struct lk_data {
  lk_arena arena;
  lk_array *arrays;
  lk_mapping *mappings;
  const char **sources; /* As given to lk_data_add(), with absolute paths. */
  int array_count, mapping_count, source_count;
  bool has_memory_arrays;
  /* At most one of these. A task makes arrays of them, to suit its model. */
  lk_tensor tokens;
  lk_image_folder images;
};

/* NULL if there is none of that name. */
const lk_array *lk_find_array(const lk_data *data, const char *name);

/* Whether `path` is a file that the data was read from. */
bool lk_data_reads(const lk_data *data, const char *path);

/* Copies the samples with the given numbers into `out`, which takes their type and number. */
void lk_gather_samples(const lk_tensor *array, const int64_t *samples, const lk_tensor *out);

/* Tells data sets apart by shape, and by a spread of at most 256 samples. The dtype plays no part.
 */
uint64_t lk_fingerprint(const lk_tensor *array, uint64_t seed);

#endif
