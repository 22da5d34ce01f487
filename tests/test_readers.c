/* The limits of the file readers, and a short form of tests/fuzz/run.sh. */
#include "tests/fuzz/readers.h"
#include "tests/support/command.h"
#include "tests/support/models.h"

#include "data/formats.h"
#include "onnx/onnx.h"
#include "onnx/proto.h"
#include "runtime/random.h"
#include "trainer/settings.h"

#include <unistd.h>
#include <zip.h>
#include <zlib.h>

enum { MUTANTS = 1500 };

static lk_mapping mutant_of(lk_mapping seed, uint64_t key) {
  size_t bytes = key % 8 == 0 ? 1 + lk_random(key, 0) % seed.bytes : seed.bytes;
  unsigned char *data = memcpy(test_memory(bytes, 1), seed.data, bytes);
  for (uint64_t change = 1; change <= 1 + key % 3; change++) {
    uint64_t draw = lk_random(key, change);
    data[draw % bytes] ^= (unsigned char)LK_BIT(draw >> 61);
  }
  return (lk_mapping){data, bytes};
}

/* The reader must accept the file, and survive what is made of it. */
static void try_seed(const char *name, const char *path) {
  const reader *chosen = readers;
  while (strcmp(chosen->name, name) != 0)
    chosen++;
  lk_mapping seed = read_whole(path);
  expect_ok(chosen->read(seed));
  keep_as_seed(name, seed);
  int refused = 0;
  for (uint64_t key = 0; key < MUTANTS; key++)
    refused += chosen->read(mutant_of(seed, key)) != LK_OK;
  expect(refused > 0, "no change to %s was noticed", path);
}

static const char *gzipped(const char *path) {
  lk_mapping plain = read_whole(path);
  gzFile file = gzopen(test_path("packed"), "wb");
  expect(file && gzwrite(file, plain.data, (unsigned)plain.bytes) > 0 && gzclose(file) == Z_OK,
         "cannot pack %s", path);
  return test_path("packed");
}

static const char *written(const void *data, size_t bytes) {
  expect_ok(lk_write_file(test_path("file"), data, bytes));
  return test_path("file");
}

static const char *npy_of(const char *notation) {
  lk_tensor tensor = parse_tensor(notation);
  write_npy(test_path("array.npy"), &tensor);
  return test_path("array.npy");
}

/* `count` entries with the bytes of `path`. */
static const char *zipped(const char *path, int count, int method) {
  lk_mapping file = read_whole(path);
  zip_t *zip = zip_open(test_path("arrays.npz"), ZIP_CREATE | ZIP_TRUNCATE, NULL);
  expect(zip, "cannot make an archive");
  for (int i = 0; i < count; i++) {
    zip_source_t *source = zip_source_buffer(zip, file.data, file.bytes, 0);
    zip_int64_t index = source ? zip_file_add(zip, lk_path_of("%d.npy", i).text, source, 0) : -1;
    expect(index >= 0 && zip_set_file_compression(zip, (zip_uint64_t)index, method, 0) == 0, "%s",
           zip_strerror(zip));
  }
  expect(zip_close(zip) == 0, "%s", zip_strerror(zip));
  return test_path("arrays.npz");
}

static void array_readers_survive_changed_files(void **state) {
  static const char column_major[] =
      "\x93NUMPY\2\0\x34\0\0\0{'descr':'>i2','fortran_order':True,'shape':(2,3,)}\n123456789012";
  static const char shorts[] = "\0\0\x0B\2\0\0\0\2\0\0\0\3"
                               "abcdefghijkl";
  try_seed("npy", written(column_major, sizeof column_major - 1));
  try_seed("npy", npy_of("f32[3,2]"));
  try_seed("npy", gzipped(npy_of("i64[5]")));
  try_seed("idx", written(shorts, sizeof shorts - 1));
  try_seed("idx", gzipped(test_path("file")));
  try_seed("npz", zipped(npy_of("u8[2,2]"), 2, ZIP_CM_STORE));
  try_seed("npz", zipped(npy_of("f64[4]"), 2, ZIP_CM_DEFLATE));
}

static void run_readers_survive_changed_files(void **state) {
  finish_training(start_training(sample_counter(3), one_hot_samples(3),
                                 "--loss model --steps 1 --schedule cosine", test_path("run")));
  try_seed("safetensors", test_path("run/checkpoints/step-00000001/optimizer.safetensors"));
  try_seed("state", test_path("run/checkpoints/step-00000001/state.json"));
  try_seed("state", test_path("run/run.json"));
}

static void the_onnx_reader_survives_changed_files(void **state) {
  const lk_graph *models[] = {sample_counter(3), decoder((decoder_size){3, 2, 2, 1, 1}),
                              residual_net(lk_gelu)};
  for (size_t i = 0; i < LK_COUNT(models); i++) {
    expect_ok(lk_graph_save(models[i], LK_FOR_TRAINING, test_path("model.onnx")));
    try_seed("onnx", test_path("model.onnx"));
  }
}

/* ---- Limits ---- */

static lk_status add_data(const char *source) {
  lk_data *data = NULL;
  expect_ok(lk_data_create(&data));
  lk_status status = lk_data_add(data, source);
  lk_data_destroy(data);
  return status;
}

static void archives_past_the_limits_are_refused(void **state) {
  expect_ok(add_data(zipped(npy_of("u8[1]"), LK_MAX_ARRAYS, ZIP_CM_STORE)));
  expect_refused(add_data(zipped(npy_of("u8[1]"), LK_MAX_ARRAYS + 1, ZIP_CM_STORE)), LK_INVALID,
                 "more than 4096 arrays");
  /* Each entry's claim is within the limit, and their sum is not. */
  enum { SIZE_IN_DIRECTORY = 24 };
  lk_mapping file = read_whole(zipped(npy_of("u8[1]"), 2, ZIP_CM_DEFLATE));
  uint32_t claim = (uint32_t)file.bytes * (LK_MAX_EXPANSION - 1);
  for (size_t at = 0; at + 4 < file.bytes; at++)
    if (memcmp(file.data + at, "PK\1\2", 4) == 0)
      memcpy((char *)file.data + at + SIZE_IN_DIRECTORY, &claim, sizeof claim);
  expect_refused(add_data(written(file.data, file.bytes)), LK_INVALID, "claims to unpack");
}

static lk_status load_model(const char *path) {
  lk_graph *graph = NULL;
  lk_status status = lk_onnx_load(path, &graph);
  lk_graph_destroy(graph);
  return status;
}

static void constants_past_the_limit_are_refused(void **state) {
  lk_graph *g = new_graph();
  g->concrete = g->folding = true;
  g->folded_bytes = ((size_t)4 << 30) - 32;
  lk_value row = lk_expand(g, lk_scalar(g, LK_F32, 1), LK_SHAPE(8));
  expect_ok(lk_graph_status(g));
  lk_neg(g, row);
  expect_refused(lk_graph_status(g), LK_INVALID, "more than 4 GiB");
}

static void models_past_the_limits_are_refused(void **state) {
  /* A graph, its length as a varint of three bytes, and nodes that are empty. */
  const size_t length = 2 * ((size_t)LK_MAX_ONNX_NODES + 1);
  unsigned char *bytes = test_memory(4 + length, 1);
  memcpy(bytes, (unsigned char[]){0x3A, length % 128 + 128, length / 128 % 128 + 128, length >> 14},
         4);
  for (size_t at = 4; at < 4 + length; at += 2)
    bytes[at] = 0x0A;
  expect_refused(load_model(written(bytes, 4 + length)), LK_INVALID, "more than 500000 nodes");
  expect(truncate(test_path("file"), (off_t)1 << 31) == 0, "cannot make a sparse file");
  expect_refused(load_model(test_path("file")), LK_INVALID, "over 2 GiB");
  expect_refused(lk_json_read_sealed(test_path("file"), &(json_t *){NULL}), LK_INVALID,
                 "over 32 MiB");
}

static void link_to(const char *target, const char *name) {
  expect_ok(lk_make_folder(lk_parent_of(test_path(name)).text));
  expect(symlink(test_path(target), test_path(name)) == 0, "cannot make the link %s", name);
}

static void links_do_not_lead_out_of_a_models_folder(void **state) {
  expect_ok(lk_make_folder(test_path("store")));
  expect_ok(lk_onnx_save(sample_counter(3), LK_FOR_TRAINING, test_path("store/m.onnx"), 0));
  /* A cache links both files into its store. */
  link_to("store/m.onnx", "cache/m.onnx");
  link_to("store/m.onnx.data", "cache/m.onnx.data");
  expect_ok(load_model(test_path("cache/m.onnx")));

  lk_mapping model = read_whole(test_path("store/m.onnx"));
  link_to("store/m.onnx.data", "stor/m.onnx.data");
  expect_ok(lk_write_file(test_path("stor/m.onnx"), model.data, model.bytes));
  expect_refused(load_model(test_path("stor/m.onnx")), LK_INVALID, "a link to a file outside");
}

static void one_file_is_not_copied_without_end(void **state) {
  lk_external_data files = {test_path("model.onnx")};
  written("12345678", 8);
  void *copy = NULL;
  for (int i = 0; i < 16; i++)
    expect_ok(lk_external_read(&files, i % 2 ? "file" : "./file", 0, 8, test_arena(), &copy));
  expect_refused(lk_external_read(&files, "file", 0, 8, test_arena(), &copy), LK_INVALID,
                 "over 16 times");
  lk_external_close(&files);
}

static void stored_settings_out_of_range_are_refused(void **state) {
  lk_settings settings = lk_settings_or_defaults(NULL);
  json_t *stored = json_pack("{s:i}", "batch", 0);
  lk_status status = lk_settings_inherit(&settings, stored, true);
  json_decref(stored);
  expect_refused(status, LK_INVALID, "the run's --batch: it must be at least 1");
}

int main(void) {
  const struct CMUnitTest tests[] = {
      TEST(array_readers_survive_changed_files),      TEST(run_readers_survive_changed_files),
      TEST(the_onnx_reader_survives_changed_files),   TEST(archives_past_the_limits_are_refused),
      TEST(models_past_the_limits_are_refused),       TEST(constants_past_the_limit_are_refused),
      TEST(links_do_not_lead_out_of_a_models_folder), TEST(one_file_is_not_copied_without_end),
      TEST(stored_settings_out_of_range_are_refused),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
