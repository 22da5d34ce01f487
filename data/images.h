/* Folders of images, and how a file becomes a sample. */
#ifndef LK_DATA_IMAGES_H
#define LK_DATA_IMAGES_H

#include "runtime/arena.h"
#include "runtime/file.h"

/* A folder per class, or images with no class. Both are in the byte order of their names. */
typedef struct lk_image_folder {
  const char *path;
  size_t count, class_count;
  const char **files; /* Within `path`. */
  const char **classes;
  int64_t *labels;
} lk_image_folder;

/* Finds none in a folder that has no images. */
lk_status lk_list_images(const char *path, lk_arena *arena, lk_image_folder *out);

enum { LK_MAX_IMAGE_PIXELS = 1 << 28 };

typedef struct lk_image_recipe {
  int channels, height, width;
  bool is_channels_last;
  float mean[3], deviation[3]; /* Of values from 0 to 1. */
  bool crops, flips;           /* At random. */
  double centre_share;         /* Otherwise: how much of the largest centred box to keep. */
} lk_image_recipe;

/* Memory that one thread reuses from image to image. Free its two blocks with free(). */
typedef struct lk_image_room {
  struct lk_image_block {
    void *data;
    size_t bytes;
  } pixels, work;
} lk_image_room;

/* Reads, crops, resizes and normalizes. The random choices depend on `key` alone. */
lk_status lk_make_sample(const char *path, const lk_image_recipe *recipe, uint64_t key,
                         lk_image_room *room, float *out);

/* ---- Between image_sample.c and codecs/ ---- */

typedef struct lk_box {
  double left, top, width, height;
} lk_box;

typedef struct lk_decoding {
  const lk_image_recipe *recipe;
  uint64_t key;
  lk_image_room *room;
  /* The result: 8-bit RGBx rows in room->pixels, and the part of them to resize. A codec may shrink
   * the image, and leave out what lies far from the box. */
  int width, height;
  lk_box box;
} lk_decoding;

enum { LK_PIXEL_BYTES = 4 };

/* Refuses too large an image, and sets the box. */
lk_status lk_choose_box(lk_decoding *job, size_t width, size_t height);
/* NULL without memory. The old contents are lost. */
void *lk_fit_block(struct lk_image_block *block, size_t bytes);

lk_status lk_decode_jpeg(lk_mapping bytes, lk_decoding *job);
lk_status lk_decode_png(lk_mapping bytes, lk_decoding *job);

#endif
