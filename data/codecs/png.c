/* Gives a PNG's samples as they are stored. libpng's simple reader would apply a gamma tag, which
 * the tools that train and serve such models do not. */
#include "data/images.h"

#include <png.h>
#include <string.h>

static void give_up(png_structp png, const char *message) {
  lk_set_message("it is damaged: %s", message);
  png_longjmp(png, 1);
}

static void ignore_warning(png_structp png, const char *message) {}

static void read_bytes(png_structp png, png_bytep out, size_t count) {
  lk_mapping *rest = png_get_io_ptr(png);
  if (count > rest->bytes) png_error(png, "it is cut short");
  memcpy(out, rest->data, count);
  *rest = (lk_mapping){rest->data + count, rest->bytes - count};
}

static lk_status read_pixels(png_structp png, png_infop info, lk_decoding *job) {
  png_read_info(png, info);
  size_t width = png_get_image_width(png, info);
  size_t height = png_get_image_height(png, info);
  LK_TRY(lk_choose_box(job, width, height));
  png_set_expand(png);
  png_set_scale_16(png);
  png_set_gray_to_rgb(png);
  png_set_add_alpha(png, 0xFF, PNG_FILLER_AFTER);
  int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);

  uint8_t *pixels = lk_fit_block(&job->room->pixels, width * height * LK_PIXEL_BYTES);
  LK_ALLOCATED(pixels);
  for (int pass = 0; pass < passes; pass++)
    for (size_t row = 0; row < height; row++)
      png_read_row(png, pixels + row * width * LK_PIXEL_BYTES, NULL);
  return LK_OK;
}

static lk_status try_reading(png_structp png, png_infop info, lk_mapping *bytes, lk_decoding *job) {
  LK_ALLOCATED(info);
  if (setjmp(png_jmpbuf(png))) return LK_INVALID;
  png_set_read_fn(png, bytes, read_bytes);
  return read_pixels(png, info, job);
}

lk_status lk_decode_png(lk_mapping bytes, lk_decoding *job) {
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, NULL, give_up, ignore_warning);
  LK_ALLOCATED(png);
  png_infop info = png_create_info_struct(png);
  lk_status status = try_reading(png, info, &bytes, job);
  png_destroy_read_struct(&png, &info, NULL);
  return status;
}
