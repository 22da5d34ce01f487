/* Text, token files, safetensors and folders of images as data. */
#include "tests/support/command.h"
#include "tests/support/models.h"

#include "data/data.h"

#include <jpeglib.h>
#include <math.h>
#include <png.h>

static void write_bytes(const char *name, const void *data, size_t bytes) {
  expect_ok(lk_make_folder(lk_parent_of(test_path(name)).text));
  expect_ok(lk_write_file(test_path(name), data, bytes));
}

static void release_data(void *data) {
  lk_data_destroy(data);
}

static lk_status open_data(const char *name, lk_data **out) {
  expect_ok(lk_data_create(out));
  release_later(release_data, *out);
  return lk_data_add(*out, test_path(name));
}

static lk_data *data_in(const char *name) {
  lk_data *data = NULL;
  expect_ok(open_data(name, &data));
  return data;
}

static lk_status try_score(const lk_graph *g, const lk_data *data, const char *options,
                           lk_evaluation *out) {
  return lk_evaluate(test_world(), g, data, settings_of(options), out);
}

static double loss_on(const lk_graph *g, const lk_data *data, const char *options) {
  lk_evaluation score;
  expect_ok(try_score(g, data, options, &score));
  return score.loss;
}

/* ---- Tokens ---- */

static lk_graph *bigram_model(void) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "x", LK_I64, LK_SHAPE(LK_UNKNOWN, LK_UNKNOWN));
  lk_output(g, "logits", lk_gather(g, parameter_of(g, "table", "f32[128,128]"), x, 0));
  return g;
}

static void every_form_of_a_text_gives_the_same_windows(void **state) {
  write_bytes("clean.txt", "ab\ncd\nef", 8);
  write_bytes("windows.TXT",
              "\xEF\xBB\xBF"
              "ab\r\ncd\r\nef",
              13);
  write_bytes("bare.bin", (uint16_t[]){'a', 'b', '\n', 'c', 'd', '\n', 'e'}, 14);
  uint32_t headed[256 + 7] = {20240801, 7, 7, [256] = 'a', 'b', '\n', 'c', 'd', '\n', 'e'};
  write_bytes("headed.bin", headed, sizeof headed);
  samples windows = samples_of("i64[2,3]=97,98,10,99,100,10", "i64[2,3]=98,10,99,100,10,101");
  double want = loss_on(bigram_model(), data_of(windows), "");
  for (char **name = split_words("clean.txt windows.TXT bare.bin headed.bin"); *name; name++)
    expect_near(loss_on(bigram_model(), data_in(*name), "--context 3"), want, 0);
}

static void bad_tokens_are_named(void **state) {
  lk_data *data = NULL;
  write_bytes("wide.txt", "\xFF\xFEh\0i\0", 6);
  expect_refused(open_data("wide.txt", &data), LK_INVALID, "save it as UTF-8");
  write_bytes("cut.bin", (uint32_t[256]){20240520, 1, 9}, 1024);
  expect_refused(open_data("cut.bin", &data), LK_INVALID, "promises 9 tokens");
  write_bytes("accent.txt", "caf\xC3\xA9 au lait", 13);
  static const char *const rows[][2] = {{"", "--context must give its size"},
                                        {"--context 13", "13 tokens, too few"},
                                        {"--context 4", "holds 195 in sample 0"}};
  lk_evaluation score;
  for (size_t i = 0; i < LK_COUNT(rows); i++)
    expect_refused(try_score(bigram_model(), data_in("accent.txt"), rows[i][0], &score), LK_INVALID,
                   rows[i][1]);
}

static void safetensors_hold_arrays(void **state) {
  static const char header[] =
      "{\"__metadata__\":{},"
      "\"x\":{\"dtype\":\"U8\",\"shape\":[1,2],\"data_offsets\":[0,2]},"
      "\"odd\":{\"dtype\":\"F4\",\"shape\":[2],\"data_offsets\":[2,3]},"
      "\"label\":{\"dtype\":\"I8\",\"shape\":[1,2],\"data_offsets\":[3,5]}}";
  const char *file = test_text("12345678%sab?cd", header);
  size_t bytes = strlen(file);
  memcpy((char *)file, &(uint64_t){strlen(header)}, sizeof(uint64_t));
  write_bytes("set.safetensors", file, bytes);
  samples set = samples_of("i64[1,2]=97,98", "i64[1,2]=99,100");
  expect_near(loss_on(bigram_model(), data_in("set.safetensors"), ""),
              loss_on(bigram_model(), data_of(set), ""), 0);
}

/* ---- Images ---- */

static void write_png(const char *name, png_image image, const void *pixels, const void *palette) {
  image.version = PNG_IMAGE_VERSION;
  expect_ok(lk_make_folder(lk_parent_of(test_path(name)).text));
  expect(png_image_write_to_file(&image, test_path(name), 0, pixels, 0, palette), "%s",
         image.message);
}

static void write_jpeg(const char *name, JDIMENSION width, JDIMENSION height, J_COLOR_SPACE space,
                       int channels, uint8_t *pixels) {
  struct jpeg_error_mgr errors;
  struct jpeg_compress_struct jpeg = {.err = jpeg_std_error(&errors)};
  unsigned char *file = NULL;
  unsigned long bytes = 0;
  jpeg_create_compress(&jpeg);
  jpeg_mem_dest(&jpeg, &file, &bytes);
  jpeg.image_width = width;
  jpeg.image_height = height;
  jpeg.input_components = channels;
  jpeg.in_color_space = space;
  jpeg_set_defaults(&jpeg);
  jpeg_set_quality(&jpeg, 100, TRUE);
  jpeg_start_compress(&jpeg, TRUE);
  for (size_t row = 0; row < height; row++)
    jpeg_write_scanlines(&jpeg, (JSAMPROW[]){pixels + row * width * (size_t)channels}, 1);
  jpeg_finish_compress(&jpeg);
  jpeg_destroy_compress(&jpeg);
  write_bytes(name, file, bytes);
  free(file);
}

enum { SIDE = 4, PIXELS = SIDE * SIDE };

static void *filled(const void *pixel, size_t bytes) {
  char *pixels = test_memory(PIXELS, bytes);
  for (size_t i = 0; i < PIXELS; i++)
    memcpy(pixels + i * bytes, pixel, bytes);
  return pixels;
}

static lk_image_recipe plain_recipe(int height, int width) {
  return (lk_image_recipe){3, height, width, .deviation = {1 / 255.F, 1 / 255.F, 1 / 255.F},
                           .centre_share = 1};
}

/* In bytes, from 0 to 255. */
static lk_status sample_of(const char *name, lk_image_recipe recipe, uint64_t key, float **out) {
  *out = test_memory((size_t)recipe.height * (size_t)recipe.width, 3 * sizeof **out);
  lk_image_room room = {0};
  lk_status status = lk_make_sample(test_path(name), &recipe, key, &room, *out);
  free(room.pixels.data);
  free(room.work.data);
  return status;
}

static void expect_colour(const char *name, double red, double green, double blue) {
  float *colour = NULL;
  expect_ok(sample_of(name, plain_recipe(1, 1), 0, &colour));
  double most = strstr(name, "png") ? 1e-3 : 1.5;
  expect(fabs(colour[0] - red) + fabs(colour[1] - green) + fabs(colour[2] - blue) <= 3 * most,
         "%s is %g, %g, %g", name, colour[0], colour[1], colour[2]);
}

/* Interlaced, with 16 bits and a gamma tag, which must not change the numbers. */
static void write_deep_png(const char *name) {
  FILE *file = fopen(test_path(name), "wb");
  expect(file, "cannot write %s", name);
  png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, NULL, NULL, NULL);
  png_infop info = png_create_info_struct(png);
  png_init_io(png, file);
  png_set_IHDR(png, info, 1, 1, 16, PNG_COLOR_TYPE_RGB, PNG_INTERLACE_ADAM7, 0, 0);
  png_set_gAMA(png, info, 1);
  png_write_info(png, info);
  png_write_image(png, (png_bytep[]){(uint8_t[]){200, 200, 100, 100, 50, 50}});
  png_write_end(png, info);
  png_destroy_write_struct(&png, &info);
  fclose(file);
}

static void every_kind_of_pixel_is_read(void **state) {
  uint8_t colour[] = {200, 100, 50, 7};
  png_image image = {.width = SIDE, .height = SIDE, .format = PNG_FORMAT_RGBA};
  write_png("alpha.png", image, filled(colour, 4), NULL);
  image.format = PNG_FORMAT_GRAY;
  write_png("grey.png", image, filled(colour, 1), NULL);
  image.format = PNG_FORMAT_RGB_COLORMAP;
  image.colormap_entries = 1;
  write_png("palette.png", image, filled("", 1), colour);
  write_deep_png("deep.png");
  write_jpeg("colour.jpg", SIDE, SIDE, JCS_RGB, 3, filled(colour, 3));
  write_jpeg("grey.jpg", SIDE, SIDE, JCS_GRAYSCALE, 1, filled(colour, 1));
  write_jpeg("inks.jpg", SIDE, SIDE, JCS_CMYK, 4, filled((uint8_t[]){250, 125, 63, 204}, 4));
  for (char **name = split_words("alpha.png palette.png deep.png colour.jpg inks.jpg"); *name;
       name++)
    expect_colour(*name, 200, 100, 50);
  expect_colour("grey.png", 200, 200, 200);
  expect_colour("grey.jpg", 200, 200, 200);
}

/* Red is a pixel's column and green its row, so a sample shows where it was taken. */
static void write_ramps(const char *png, const char *jpeg) {
  enum { WIDTH = 240, HEIGHT = 160 };
  uint8_t *pixels = test_memory((size_t)WIDTH * HEIGHT, 3);
  for (size_t i = 0; i < (size_t)WIDTH * HEIGHT; i++) {
    pixels[3 * i] = (uint8_t)(i % WIDTH);
    pixels[3 * i + 1] = (uint8_t)(i / WIDTH);
    pixels[3 * i + 2] = 128;
  }
  write_png(png, (png_image){.width = WIDTH, .height = HEIGHT, .format = PNG_FORMAT_RGB}, pixels,
            NULL);
  write_jpeg(jpeg, WIDTH, HEIGHT, JCS_RGB, 3, pixels);
}

static void crops_are_where_they_should_be(void **state) {
  enum { OUT = 16, AREA = OUT * OUT, KEYS = 40 };
  write_ramps("ramps.png", "ramps.jpg");
  lk_image_recipe recipe = plain_recipe(OUT, OUT);
  float *png = NULL;
  float *jpeg = NULL;
  expect_ok(sample_of("ramps.png", recipe, 0, &png));
  expect_near(png[3 * OUT + 5], 40 + 55 - 0.5, 1e-3);
  expect_near(png[AREA + 3 * OUT + 5], 35 - 0.5, 1e-3);

  recipe.crops = recipe.flips = true;
  int flips = 0;
  for (uint64_t key = 0; key < KEYS; key++) {
    expect_ok(sample_of("ramps.png", recipe, key, &png));
    expect_ok(sample_of("ramps.jpg", recipe, key, &jpeg));
    for (int i = 0; i < 3 * AREA; i++)
      expect_near(jpeg[i], png[i], 3);
    flips += png[0] > png[OUT - 1];
  }
  expect(flips > KEYS / 4 && flips < 3 * KEYS / 4, "%d of %d were flipped", flips, KEYS);
}

static void a_damaged_image_is_named(void **state) {
  write_ramps("ramps.png", "ramps.jpg");
  float *sample = NULL;
  for (char **name = split_words("ramps.png ramps.jpg"); *name; name++) {
    lk_mapping whole = read_whole(test_path(*name));
    write_bytes("cut.jpg", whole.data, whole.bytes / 2);
    expect_refused(sample_of("cut.jpg", plain_recipe(8, 8), 0, &sample), LK_INVALID,
                   "cut.jpg: it is damaged");
  }
  write_bytes("page.jpg", "<html>", 6);
  expect_refused(sample_of("page.jpg", plain_recipe(8, 8), 0, &sample), LK_INVALID, "neither");
}

static void write_class(const char *folder, int count, double brightness) {
  for (int i = 0; i < count; i++) {
    lk_tensor pixels = random_tensor((lk_type){LK_U8, LK_SHAPE(10, 12, 3)}, brightness,
                                     brightness + 90, (uint64_t)i);
    write_png(test_text("%s/%d.%s", folder, i, i % 2 ? "PNG" : "png"),
              (png_image){.width = 12, .height = 10, .format = PNG_FORMAT_RGB}, pixels.data, NULL);
  }
}

#define IMAGE_RUN                                                                                  \
  "train @model.onnx --data @train --image-size 6 --augment crop-flip --batch 5 --steps 30 --lr "  \
  "0.05"

static void a_folder_trains_alike_on_any_ranks_and_resumes(void **state) {
  lk_graph *g = new_graph();
  lk_value x = lk_input(g, "image", LK_F32, LK_SHAPE(LK_UNKNOWN, 3, LK_UNKNOWN, LK_UNKNOWN));
  lk_output(g, "logits", dense(g, "head", mean_pixel(g, x), 2));
  expect_ok(lk_graph_save(g, LK_FOR_TRAINING, test_path("model.onnx")));
  write_class("train/dark", 6, 0);
  write_class("train/light/indoors", 5, 160);
  write_class("test/light", 3, 160);
  write_class("other/grey", 1, 80);
  for (char **stray = split_words("notes.txt dark/Thumbs.db dark/._0.png empty/a.csv"); *stray;
       stray++)
    write_bytes(test_text("train/%s", *stray), "stray", 5);

  lockstep_output(WITHOUT_MPIRUN, IMAGE_RUN " --out @alone");
  lockstep_output(WITHOUT_MPIRUN, IMAGE_RUN " --out @split --replicas 3 --accumulate 2");
  expect_same_losses(history_of("split"), history_of("alone"), 1e-4);
  lockstep_output(WITHOUT_MPIRUN, IMAGE_RUN " --out @halves --stop-after 4");
  lockstep_output(WITHOUT_MPIRUN, "resume @halves");
  expect_same_checkpoint("halves", "alone", 30);

  /* Its only class is the run's second. */
  const char *score = lockstep_output(WITHOUT_MPIRUN, "eval @alone --data @test --json");
  expect_near(number_in(score, "accuracy"), 1, 0);
  expect_contains(run_lockstep(WITHOUT_MPIRUN, "eval @alone --data @other").errors,
                  "the class 'grey', which the training data lacks");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(every_form_of_a_text_gives_the_same_windows),
      TEST(bad_tokens_are_named),
      TEST(safetensors_hold_arrays),
      TEST(every_kind_of_pixel_is_read),
      TEST(crops_are_where_they_should_be),
      TEST(a_damaged_image_is_named),
      TEST(a_folder_trains_alike_on_any_ranks_and_resumes),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
