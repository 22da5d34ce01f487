#include "data/images.h"

#include <png.h>

static lk_status read_pixels(png_image *image, lk_decoding *job) {
  LK_TRY(lk_choose_box(job, image->width, image->height));
  /* Alpha is read and then ignored. Without the flag, 16 bits would be taken for linear light. */
  image->format = PNG_FORMAT_RGBA;
  image->flags |= PNG_IMAGE_FLAG_16BIT_sRGB;
  void *pixels =
      lk_fit_block(&job->room->pixels, (size_t)image->width * image->height * LK_PIXEL_BYTES);
  LK_ALLOCATED(pixels);
  LK_REQUIRE(png_image_finish_read(image, NULL, pixels, 0, NULL), "it is damaged: %s",
             image->message);
  return LK_OK;
}

lk_status lk_decode_png(lk_mapping bytes, lk_decoding *job) {
  png_image image = {.version = PNG_IMAGE_VERSION};
  LK_REQUIRE(png_image_begin_read_from_memory(&image, bytes.data, bytes.bytes), "it is damaged: %s",
             image.message);
  lk_status status = read_pixels(&image, job);
  png_image_free(&image);
  return status;
}
