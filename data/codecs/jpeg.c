/* Decodes only the part of a JPEG that is needed, at the smallest scale that loses no detail. */
#include "data/images.h"

#include <math.h>
#include <setjmp.h>

#include <jpeglib.h>

#include <jerror.h>

typedef struct decoder {
  struct jpeg_decompress_struct jpeg;
  struct jpeg_error_mgr errors;
  jmp_buf escape;
} decoder;

static void give_up(j_common_ptr jpeg) {
  char message[JMSG_LENGTH_MAX];
  jpeg->err->format_message(jpeg, message);
  lk_set_message("it is damaged: %s", message);
  longjmp(((decoder *)jpeg)->escape, 1);
}

/* Other warnings are for flaws that viewers pass over too. */
static void take_warning(j_common_ptr jpeg, int level) {
  if (level < 0 && jpeg->err->msg_code == JWRN_JPEG_EOF) give_up(jpeg);
}

/* Only halves, quarters and eighths have fast transforms. */
static void choose_scale(struct jpeg_decompress_struct *jpeg, lk_decoding *job) {
  lk_box *box = &job->box;
  double surplus = fmin(box->width / job->recipe->width, box->height / job->recipe->height);
  while (jpeg->scale_denom < 8 && 2 * jpeg->scale_denom <= surplus)
    jpeg->scale_denom *= 2;
  double scale = jpeg->scale_denom;
  *box = (lk_box){box->left / scale, box->top / scale, box->width / scale, box->height / scale};
}

/* The pixels along one axis that resizing will read, with room for smoothing the colours. */
static lk_range needed(double start, double length, int count, JDIMENSION limit) {
  double margin = length / count + 4;
  return (lk_range){(size_t)fmax(start - margin, 0), (size_t)fmin(start + length + margin, limit)};
}

/* Adobe's programs, which write nearly all such files, store the inks inverted. */
static void from_inks(uint8_t *pixels, size_t count) {
  for (uint8_t *inks = pixels; inks < pixels + count * LK_PIXEL_BYTES; inks += LK_PIXEL_BYTES)
    for (int channel = 0; channel < 3; channel++)
      inks[channel] = (uint8_t)((inks[channel] * inks[3] + 127) / 255);
}

static lk_status read_pixels(struct jpeg_decompress_struct *jpeg, lk_decoding *job) {
  jpeg_read_header(jpeg, TRUE);
  LK_TRY(lk_choose_box(job, jpeg->image_width, jpeg->image_height));
  choose_scale(jpeg, job);
  bool has_inks = jpeg->num_components == 4;
  jpeg->out_color_space = has_inks ? JCS_CMYK : JCS_EXT_RGBX;
  jpeg_start_decompress(jpeg);

  lk_box *box = &job->box;
  lk_range columns = needed(box->left, box->width, job->recipe->width, jpeg->output_width);
  lk_range rows = needed(box->top, box->height, job->recipe->height, jpeg->output_height);
  JDIMENSION left = (JDIMENSION)columns.begin;
  JDIMENSION width = (JDIMENSION)lk_range_size(columns);
  jpeg_crop_scanline(jpeg, &left, &width);
  jpeg_skip_scanlines(jpeg, (JDIMENSION)rows.begin);
  box->left -= left;
  box->top -= (double)rows.begin;
  job->width = (int)width;
  job->height = (int)lk_range_size(rows);

  size_t count = width * lk_range_size(rows);
  uint8_t *pixels = lk_fit_block(&job->room->pixels, count * LK_PIXEL_BYTES);
  LK_ALLOCATED(pixels);
  for (size_t row = 0; row < lk_range_size(rows); row++)
    jpeg_read_scanlines(jpeg, (JSAMPROW[]){pixels + row * width * LK_PIXEL_BYTES}, 1);
  if (has_inks) from_inks(pixels, count);
  return LK_OK;
}

static lk_status try_reading(decoder *self, lk_mapping bytes, lk_decoding *job) {
  if (setjmp(self->escape)) return LK_INVALID;
  jpeg_create_decompress(&self->jpeg);
  jpeg_mem_src(&self->jpeg, bytes.data, bytes.bytes);
  return read_pixels(&self->jpeg, job);
}

lk_status lk_decode_jpeg(lk_mapping bytes, lk_decoding *job) {
  decoder self = {0};
  self.jpeg.err = jpeg_std_error(&self.errors);
  self.errors.error_exit = give_up;
  self.errors.emit_message = take_warning;
  lk_status status = try_reading(&self, bytes, job);
  jpeg_destroy_decompress(&self.jpeg);
  return status;
}
