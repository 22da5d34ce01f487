/* Runs every `sh` block of the README and the manual, as it stands there. Each gets a folder with
 * small models and data under the names that it uses, and tests/doc_stand_ins.sh. Any other block
 * must be of a kind that another test runs. */
#include "tests/support/command.h"
#include "tests/support/models.h"

#include <glob.h>
#include <png.h>
#include <sys/wait.h>
#include <unistd.h>

#define SOURCE FIXTURES "/../.."

/* What may follow an opening fence. docs/architecture.md says which test runs each kind. */
static const char *const kinds[] = {"sh", "c", "python", "sh python", "sh checkout", "text"};

/* Its blocks go on from each other, in one shell. */
static const char tutorial[] = "/quick-start.md";

enum { CANNOT_RUN_HERE = 77 };

/* Gives the exit status, and leaves the output in @output. */
static int run_shell(const char *script) {
  expect_ok(lk_write_file(test_path("script"), script, strlen(script)));
  set_variable("FOLDER", test_path(""));
  // NOLINTNEXTLINE(cert-env33-c): a shell is the point.
  int status = system("cd \"$FOLDER\" && sh -ex script </dev/null >output 2>&1");
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

static void save_classifier(const char *name, lk_shape image) {
  lk_graph *g = new_graph();
  lk_value x = mean_pixel(g, lk_input(g, "image", LK_F32, image));
  x = lk_tanh(g, dense(g, "transformer.h.0", x, 4));
  lk_output(g, "logits", dense(g, "head", x, 10));
  expect_ok(lk_graph_save(g, LK_FOR_TRAINING, test_path(name)));
  expect_ok(lk_graph_save_weights(g, test_path("files/trained.safetensors")));
}

static void save_photos(const char *folder) {
  for (int class = 0; class < 2; class ++) {
    const char *path = test_path(test_text("files/photos/%s/%d/0.png", folder, class));
    lk_tensor pixels = random_tensor((lk_type){LK_U8, LK_SHAPE(8, 8, 3)}, 0, 255, 1);
    png_image image = {
        .version = PNG_IMAGE_VERSION, .width = 8, .height = 8, .format = PNG_FORMAT_RGB};
    expect_ok(lk_make_folder(lk_parent_of(path).text));
    expect(png_image_write_to_file(&image, path, 0, pixels.data, 0, NULL), "cannot write %s", path);
  }
}

/* An array is known by its content, so the gzipped ones need not be IDX. */
static void make_files(void) {
  samples set = samples_of("u8[8,1,28,28]~0:255", "i64[8]~0:9");
  write_npy(test_path("files/train/image.npy"), &set.x);
  write_npy(test_path("files/train/label.npy"), &set.labels);
  save_photos("train");
  save_photos("val");
  save_classifier("files/resnet18.onnx", LK_SHAPE(LK_UNKNOWN, 3, 8, 8));
  save_classifier("files/model.onnx", LK_SHAPE(LK_UNKNOWN, 1, 28, 28));
  lk_graph *gpt = decoder(
      (decoder_size){.vocabulary = 128, .context = 256, .width = 8, .heads = 1, .depth = 1});
  expect_ok(lk_graph_save(gpt, LK_FOR_TRAINING, test_path("files/gpt.onnx")));
  set_variable("SOURCE", SOURCE);
  set_variable("PROGRAMS", lk_parent_of(LOCKSTEP_COMMAND).text);
  set_variable("LAUNCHER", MPIRUN);
  int status = run_shell("cd files\n"
                         "cp -R train test\n"
                         "cp -R train data\n"
                         "seq 300 >input.txt\n"
                         "gzip <train/image.npy >train-images-idx3-ubyte.gz\n"
                         "gzip <train/label.npy >train-labels-idx1-ubyte.gz\n"
                         "mkdir -p build .deps/bin\n"
                         "ln -s \"$PROGRAMS\" build/bin\n"
                         "ln -s \"$SOURCE/tests\" tests\n"
                         "printf '#!/bin/sh\\nexec \"$LAUNCHER\" \"$@\"\\n' >.deps/bin/mpirun\n"
                         "chmod +x .deps/bin/mpirun\n");
  expect(status == 0, "cannot make the files: %s", text_of("output"));
}

/* An example that starts no run may expect one. */
static void run_example(const char *example) {
  const char *run = strstr(example, " run") && !strstr(example, "--out run")
                        ? "lockstep train model.onnx --data train --out run"
                        : "";
  int status = run_shell(test_text("rm -rf work\ncp -R files work\ncd work\n"
                                   ". \"$SOURCE/tests/doc_stand_ins.sh\"\n%s\n%s",
                                   run, example));
  bool is_skipped = status == CANNOT_RUN_HERE && strstr(example, " -H ");
  if (is_skipped) print_message("this machine cannot simulate hosts\n");
  expect(status == 0 || is_skipped, "this exited with %d:\n%s\n%s", status, example,
         text_of("output"));
}

/* Gives the next `sh` block, and moves `*text` past it. NULL if there are no more. */
static const char *next_block(const char **text) {
  for (const char *fence = NULL; (fence = strstr(*text, "```"));) {
    const char *kind = test_text("%.*s", (int)strcspn(fence + 3, "\n"), fence + 3);
    const char *start = fence + 3 + strlen(kind);
    const char *end = strstr(start, "```");
    expect(end, "a block has no end: %s", start);
    *text = end + 3;
    const char *block = test_text("%.*s", (int)(end - start), start);
    bool is_known = false;
    for (size_t i = 0; i < LK_COUNT(kinds); i++)
      is_known = is_known || strcmp(kind, kinds[i]) == 0;
    expect(is_known, "no test runs a block of the kind '%s':%s", kind, block);
    if (strcmp(kind, "sh") == 0) return block;
  }
  return NULL;
}

static void check_page(void **state) {
#if defined __SANITIZE_ADDRESS__ || defined __SANITIZE_THREAD__
  skip(); /* Other tests run the same code, on fewer ranks. */
#endif
  const char *page = *state;
  const char *text = (const char *)read_whole(page).data;
  const char *example = next_block(&text);
  expect(example || !lk_ends_with(page, tutorial), "no example was found");
  if (example) make_files();
  for (const char *next = NULL; example; example = next) {
    while ((next = next_block(&text)) && lk_ends_with(page, tutorial))
      example = test_text("%s%s", example, next);
    run_example(example);
  }
}

int main(void) {
  enum { MOST_PAGES = 64 };
  glob_t pages = {0};
  if (chdir(SOURCE) != 0 || glob("README.md", 0, NULL, &pages) != 0 ||
      glob("docs/*.md", GLOB_APPEND, NULL, &pages) != 0 || pages.gl_pathc > MOST_PAGES)
    return 1;
  struct CMUnitTest tests[MOST_PAGES];
  size_t count = 0;
  for (char **page = pages.gl_pathv; *page; page++)
    tests[count++] = (struct CMUnitTest){*page, check_page, NULL, clean_up, *page};
  int failed = _cmocka_run_group_tests("pages", tests, count, NULL, NULL);
  globfree(&pages);
  return failed;
}
