/* Array files, data sets and the sample order. The files are spelled out here from their formats'
 * descriptions, and do not come from our own writer. */
#include "tests/support/check.h"

#include "data/formats.h"
#include "data/sampler.h"

#include <unistd.h>
#include <zip.h>
#define ZLIB_CONST
#include <zlib.h>

static lk_data *data;

static int close_data(void **state) {
  lk_data_destroy(data);
  data = NULL;
  return clean_up(state);
}

#define DATA_TEST(function) cmocka_unit_test_teardown(function, close_data)

/* Starts the data set afresh. */
static lk_status open_data(const char *source) {
  lk_data_destroy(data);
  expect_ok(lk_data_create(&data));
  return lk_data_add(data, source);
}

static const char *write_bytes(const char *name, lk_mapping bytes) {
  const char *path = test_path(name);
  expect_ok(lk_make_folder(lk_parent_of(path).text));
  FILE *file = fopen(path, "wb");
  expect(file, "cannot open %s", path);
  size_t written = fwrite(bytes.data, 1, bytes.bytes, file);
  expect(fclose(file) == 0 && written == bytes.bytes, "cannot write %s", path);
  return path;
}

static lk_status open_as_x(lk_mapping bytes) {
  return open_data(test_text("x=%s", write_bytes("array", bytes)));
}

#define BYTES(literal) ((lk_mapping){(const unsigned char *)(literal), sizeof(literal) - 1})

static lk_mapping joined(lk_mapping first, lk_mapping second) {
  unsigned char *both = test_memory(first.bytes + second.bytes, 1);
  memcpy(both, first.data, first.bytes);
  memcpy(both + first.bytes, second.data, second.bytes);
  return (lk_mapping){both, first.bytes + second.bytes};
}

static lk_mapping with_flipped_byte(lk_mapping bytes, size_t place) {
  unsigned char *copy = memcpy(test_memory(bytes.bytes, 1), bytes.data, bytes.bytes);
  copy[place] ^= 0x55;
  return (lk_mapping){copy, bytes.bytes};
}

static lk_mapping npy_with_header(unsigned char version, const char *header, lk_mapping elements) {
  size_t length = strlen(header);
  unsigned char start[12] = {0x93, 'N', 'U', 'M', 'P', 'Y', version};
  lk_store_integer(start + 8, LK_U32, 0, (int64_t)length);
  lk_mapping text = {(const unsigned char *)header, length};
  return joined(joined((lk_mapping){start, version == 1 ? 10 : 12}, text), elements);
}

static lk_mapping npy(const char *descr, const char *shape, lk_mapping elements) {
  const char *header =
      test_text("{'descr': '%s', 'fortran_order': False, 'shape': %s, }\n", descr, shape);
  return npy_with_header(1, header, elements);
}

static lk_mapping one_to_six(void) {
  return npy("|u1", "(2, 3)", BYTES("\1\2\3\4\5\6"));
}

static lk_mapping gzipped(lk_mapping plain) {
  z_stream stream = {0};
  expect(deflateInit2(&stream, 6, Z_DEFLATED, 15 + 16, 8, Z_DEFAULT_STRATEGY) == Z_OK, "no zlib");
  stream.next_in = plain.data;
  stream.avail_in = (uInt)plain.bytes;
  stream.avail_out = (uInt)deflateBound(&stream, plain.bytes);
  unsigned char *packed = stream.next_out = test_memory(stream.avail_out, 1);
  expect(deflate(&stream, Z_FINISH) == Z_STREAM_END, "cannot compress");
  deflateEnd(&stream);
  return (lk_mapping){packed, stream.total_out};
}

/* An archive of x.npy and a note that is no array. */
static lk_mapping zipped(lk_mapping x, zip_int32_t method) {
  const char *path = test_path("draft.zip");
  zip_t *zip = zip_open(path, ZIP_CREATE | ZIP_TRUNCATE, NULL);
  expect(zip, "cannot open %s", path);
  zip_source_t *array = zip_source_buffer(zip, x.data, x.bytes, 0);
  zip_source_t *note = zip_source_buffer(zip, "note", 4, 0);
  expect(array && note, "cannot zip");
  zip_file_add(zip, "x.npy", array, 0);
  zip_file_add(zip, "note.txt", note, 0);

  expect(zip_set_file_compression(zip, 0, method, 0) == 0 && zip_close(zip) == 0, "cannot zip");
  return read_whole(path);
}

static const lk_array *array_named(const char *name) {
  const lk_array *array = lk_find_array(data, name);
  expect(array, "there is no array '%s'", name);
  return array;
}

static void expect_array(const char *name, lk_dtype dtype, lk_shape shape, const double *values) {
  const lk_array *array = array_named(name);
  expect(!array->problem, "%s", array->problem);
  const lk_type *type = &array->tensor.type;
  expect(type->dtype == dtype && lk_shape_equal(&type->shape, &shape), "'%s' is %s%s", name,
         lk_dtype_name(type->dtype), LK_SHOW(type->shape));
  for (size_t i = 0; i < lk_elements(&shape); i++)
    expect_near(lk_get(&array->tensor, i), values[i], 0);
}

static void expect_one_to_six(const char *name) {
  expect_array(name, LK_U8, LK_SHAPE(2, 3), (double[]){1, 2, 3, 4, 5, 6});
}

static void expect_problem(const char *name, const char *part) {
  const char *problem = array_named(name)->problem;
  expect(problem, "'%s' was read", name);
  expect_contains(problem, part);
}

static bool is_mapped(const char *name) {
  uintptr_t offset = (uintptr_t)array_named(name)->tensor.data - (uintptr_t)data->mappings[0].data;
  return offset < data->mappings[0].bytes;
}

/* ---- .npy and IDX ---- */

static const struct element {
  const char *npy_code;
  unsigned char idx_code; /* 0 if IDX lacks the type. */
  lk_dtype dtype;
  const char *big_endian;
  double value;
} elements[] = {
    {"f2", 0, LK_F16, "\xC1\x00", -2.5},
    {"f4", 0x0D, LK_F32, "\xC0\x20\0\0", -2.5},
    {"f8", 0x0E, LK_F64, "\xC0\x04\0\0\0\0\0\0", -2.5},
    {"i1", 0x09, LK_I8, "\xFE", -2},
    {"u1", 0x08, LK_U8, "\xFE", 254},
    {"i2", 0x0B, LK_I16, "\xFF\xFE", -2},
    {"u2", 0, LK_U16, "\xFF\xFE", 65534},
    {"i4", 0x0C, LK_I32, "\xFF\xFF\xFF\xFE", -2},
    {"u8", 0, LK_U64, "\x80\0\0\0\0\0\0\0", 0x1p63},
    {"u4", 0, LK_U32, "\xFF\xFF\xFF\xFE", 4294967294},
    {"i8", 0, LK_I64, "\0\0\1\0\0\0\0\2", 0x1p40 + 2},
    {"b1", 0, LK_BOOL, "\1", 1},
};

static void every_dtype_is_read_in_both_byte_orders(void **state) {
  for (const struct element *row = elements; row < elements + LK_COUNT(elements); row++) {
    size_t size = lk_dtype_size(row->dtype);
    lk_mapping big = {(const unsigned char *)row->big_endian, size};
    unsigned char reversed[8];
    for (size_t i = 0; i < size; i++)
      reversed[i] = big.data[size - 1 - i];
    lk_mapping little = {reversed, size};
    unsigned char idx_header[] = {0, 0, row->idx_code, 1, 0, 0, 0, 2};
    lk_mapping files[] = {npy(test_text("<%s", row->npy_code), "(2,)", joined(little, little)),
                          npy(test_text(">%s", row->npy_code), "(2,)", joined(big, big)),
                          joined((lk_mapping){idx_header, sizeof idx_header}, joined(big, big))};
    for (size_t i = 0; i < (row->idx_code ? 3 : 2); i++) {
      expect_ok(open_as_x(files[i]));
      expect_array("x", row->dtype, LK_SHAPE(2), (double[]){row->value, row->value});
    }
  }
}

static void npy_versions_1_to_3_are_mapped_and_others_refused(void **state) {
  const char *header = "{'shape': (2L, 3L), 'fortran_order': False, 'descr': '|u1'}\n";
  for (unsigned char version = 1; version <= 3; version++) {
    expect_ok(open_as_x(npy_with_header(version, header, BYTES("\1\2\3\4\5\6"))));
    expect_one_to_six("x");
    expect(is_mapped("x"), "version %d was copied", version);
  }
  expect_refused(open_as_x(npy_with_header(4, header, BYTES("\1\2\3\4\5\6"))), LK_INVALID,
                 "version 4");
}

static void fortran_order_becomes_row_major(void **state) {
  const char *header = "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 2, 2), }\n";
  expect_ok(open_as_x(npy_with_header(1, header, BYTES("\0\0\0\1\0\2\0\3\0\4\0\5\0\6\0\7"))));
  expect_array("x", LK_I16, LK_SHAPE(2, 2, 2), (double[]){0, 4, 2, 6, 1, 5, 3, 7});
}

static void scalars_and_empty_arrays_are_read(void **state) {
  expect_ok(open_as_x(npy("|u1", "()", BYTES("\7"))));
  expect_array("x", LK_U8, (lk_shape){0}, (double[]){7});
  expect_ok(open_as_x(npy(">f4", "(0, 3)", BYTES(""))));
  expect_array("x", LK_F32, LK_SHAPE(0, 3), (double[]){0});
}

static void unusable_npy_headers_are_refused_by_cause(void **state) {
  static const char *const rows[][3] = {
      {"|O", "(1,)", "pickled"},
      {"<U3", "(1,)", "'<U3' is not supported"},
      {"<c8", "(1,)", "'<c8' is not supported"},
      {"<f16", "(1,)", "'<f16' is not supported"},
      {"<f16", "(1,)", "'<f16' is not supported"},
      {"|u1", "(-1,)", "negative"},
      {"|u1", "(1, x)", "damaged"},
      {"|u1", "7", "no shape"},
      {"|u1", "(1, 1, 1, 1, 1, 1, 1, 1, 1)", "more than 8 axes"},
      {"|u1", "(4294967296, 4294967296)", "2^48"},
      {"<f8", "(3,)", "takes 24 bytes, and 16 are there"},
  };
  lk_mapping filling = BYTES("0123456789abcdef");
  for (size_t i = 0; i < LK_COUNT(rows); i++) {
    expect_refused(open_as_x(npy(rows[i][0], rows[i][1], filling)), LK_INVALID, rows[i][2]);
    expect_contains(lk_error_message(), test_path("array"));
  }
  const char *records = "{'descr': [('a', '<f4')], 'fortran_order': False, 'shape': (1,), }\n";
  expect_refused(open_as_x(npy_with_header(1, records, filling)), LK_INVALID, "named fields");
  const char *orderless = "{'descr': '|u1', 'shape': (2, 3), }\n";
  expect_refused(open_as_x(npy_with_header(1, orderless, filling)), LK_INVALID, "fortran_order");
}

static void idx_dims_are_big_endian(void **state) {
  lk_mapping zeros = {test_memory(258, 1), 258};
  expect_ok(open_as_x(joined(BYTES("\0\0\x08\2\0\0\1\2\0\0\0\1"), zeros)));
  expect_array("x", LK_U8, LK_SHAPE(258, 1), test_memory(258, sizeof(double)));
  expect(is_mapped("x"), "bytes were copied");
  expect_refused(open_as_x(joined(BYTES("\0\0\x08\x09"), zeros)), LK_INVALID, "more than 8 axes");
  expect_refused(open_as_x(BYTES("1,2,3\n")), LK_INVALID, "neither an .npy nor an IDX");
}

/* ---- gzip and .npz ---- */

static lk_mapping in_two_members(lk_mapping plain) {
  size_t first = plain.bytes - 3;
  return joined(gzipped((lk_mapping){plain.data, first}),
                gzipped((lk_mapping){plain.data + first, 3}));
}

static void gzip_members_are_joined(void **state) {
  expect_ok(open_as_x(gzipped(one_to_six())));
  expect_one_to_six("x");

  enum { COUNT = 200000 };
  lk_tensor noise = random_tensor((lk_type){LK_U8, LK_SHAPE(COUNT)}, 0, 255, 1);
  expect_ok(open_as_x(in_two_members(npy("|u1", "(200000,)", (lk_mapping){noise.data, COUNT}))));
  assert_memory_equal(array_named("x")->tensor.data, noise.data, COUNT);
}

static void damaged_gzip_is_refused(void **state) {
  lk_mapping whole = gzipped(one_to_six());
  expect_refused(open_as_x((lk_mapping){whole.data, whole.bytes - 1}), LK_INVALID,
                 "gzip stream is cut short");
  expect_refused(open_as_x(with_flipped_byte(whole, whole.bytes - 6)), LK_INVALID,
                 "gzip stream is damaged");
}

static void stored_npz_is_mapped_and_compressed_npz_unpacked(void **state) {
  expect_ok(open_data(write_bytes("stored.npz", zipped(one_to_six(), ZIP_CM_STORE))));
  expect_one_to_six("x");
  expect(is_mapped("x"), "a stored array was copied");
  assert_int_equal(data->array_count, 1);

  expect_ok(open_data(write_bytes("packed.npz", zipped(one_to_six(), ZIP_CM_DEFLATE))));
  expect_one_to_six("x");
  expect(!is_mapped("x"), "the array was not compressed");
}

static void unreadable_npz_entries_name_their_archive(void **state) {
  lk_mapping pickled = zipped(npy("|O", "(1,)", BYTES("pickle")), ZIP_CM_STORE);
  expect_ok(open_data(write_bytes("objects.npz", pickled)));
  expect_problem("x", "objects.npz: x.npy: it holds pickled");
}

static void no_flipped_byte_changes_a_compressed_array(void **state) {
  lk_mapping whole = zipped(one_to_six(), ZIP_CM_DEFLATE);
  size_t problems = 0;
  for (size_t place = 0; place < whole.bytes; place++) {
    lk_status status = open_data(write_bytes("flipped.npz", with_flipped_byte(whole, place)));
    expect(status == LK_OK || status == LK_INVALID, "byte %zu: %s", place, lk_error_message());
    const lk_array *x = status == LK_OK ? lk_find_array(data, "x") : NULL;
    if (x && !x->problem) expect_one_to_six("x");
    problems += x && x->problem;
  }
  expect(problems > 0, "no flipped byte hit the array");
}

static void every_truncation_is_refused(void **state) {
  lk_mapping arrays[] = {one_to_six(), BYTES("\0\0\x0B\1\0\0\0\2\0\1\0\2"), gzipped(one_to_six()),
                         in_two_members(one_to_six())};
  for (size_t i = 0; i < LK_COUNT(arrays); i++) {
    expect_ok(open_as_x(arrays[i]));
    for (size_t bytes = 0; bytes < arrays[i].bytes; bytes++)
      expect_refused(open_as_x((lk_mapping){arrays[i].data, bytes}), LK_INVALID, "array");
  }
  lk_mapping archive = zipped(one_to_six(), ZIP_CM_STORE);
  for (size_t bytes = 0; bytes < archive.bytes; bytes++)
    expect_refused(open_data(write_bytes("cut.npz", (lk_mapping){archive.data, bytes})), LK_INVALID,
                   "cut.npz");
}

static void written_npz_reads_back(void **state) {
  lk_array arrays[LK_COUNT(elements) + 1] = {{"empty", {{LK_F32, LK_SHAPE(0, 2)}, NULL}}};
  for (size_t i = 0; i < LK_COUNT(elements); i++) {
    lk_type type = {elements[i].dtype, i ? LK_SHAPE(3, (int64_t)i) : (lk_shape){0}};
    arrays[i + 1] = (lk_array){test_text("out/größe %zu", i), random_tensor(type, 0, 1, i)};
  }
  const char *path = write_bytes("out.npz", BYTES("an older file"));
  expect_ok(lk_write_npz(path, LK_COUNT(arrays), arrays));
  expect_ok(open_data(path));
  assert_int_equal(data->array_count, LK_COUNT(arrays));
  for (const lk_array *want = arrays; want < arrays + LK_COUNT(arrays); want++) {
    double *values = test_memory(lk_size(&want->tensor), sizeof *values);
    lk_convert(values, LK_F64, want->tensor.data, want->tensor.type.dtype, lk_size(&want->tensor));
    expect_array(want->name, want->tensor.type.dtype, want->tensor.type.shape, values);
  }
}

static void failed_npz_write_keeps_the_old_file(void **state) {
  const char *path = write_bytes("out.npz", BYTES("an older file"));
  lk_array array = {"x", random_tensor((lk_type){LK_BF16, LK_SHAPE(2)}, 0, 1, 0)};
  expect_refused(lk_write_npz(path, 1, &array), LK_UNSUPPORTED, "NumPy has no bfloat16");
  assert_string_equal((const char *)read_whole(path).data, "an older file");
  array.tensor.type.dtype = LK_F16;
  expect_refused(lk_write_npz(test_path("absent/out.npz"), 1, &array), LK_IO, "absent/out.npz");
}

/* ---- Naming ---- */

static void folder_names_arrays_after_their_files(void **state) {
  lk_mapping idx = BYTES("\0\0\x08\2\0\0\0\2\0\0\0\3\1\2\3\4\5\6");
  write_bytes("lr=3/a.npy", one_to_six());
  write_bytes("lr=3/b.c.npy.gz", gzipped(one_to_six()));
  write_bytes("lr=3/d.idx", idx);
  write_bytes("lr=3/e.idx.gz", gzipped(idx));
  write_bytes("lr=3/classes.npy", npy("<U3", "(1,)", BYTES("c\0\0\0a\0\0\0t\0\0\0")));
  write_bytes("lr=3/._a.npy", BYTES("hidden"));
  write_bytes("lr=3/notes.txt", BYTES("text"));
  expect_ok(open_data(test_path("lr=3")));
  assert_int_equal(data->array_count, 5);
  expect_one_to_six("a");
  expect_one_to_six("b.c");
  expect_one_to_six("d");
  expect_one_to_six("e");
  expect_problem("classes", "classes.npy: its dtype");
}

static void sources_are_remembered_by_absolute_path(void **state) {
  write_bytes("a=b.npy", one_to_six());
  char before[PATH_MAX];
  char here[PATH_MAX];
  expect(getcwd(before, sizeof before) && chdir(test_path("")) == 0 && getcwd(here, sizeof here),
         "cannot change folder");
  lk_status status = open_data("image=a=b.npy");
  if (status == LK_OK) status = lk_data_add(data, ".");
  expect(chdir(before) == 0, "cannot change back");
  expect_ok(status);
  expect_one_to_six("image");
  assert_int_equal(data->source_count, 2);
  assert_string_equal(data->sources[0], test_text("image=%s/a=b.npy", here));
  assert_string_equal(data->sources[1], here);
}

static void wrong_sources_say_what_to_give(void **state) {
  const char *single = write_bytes("x.npy", one_to_six());
  expect_refused(open_data(single), LK_INVALID, test_text("NAME=%s", single));
  expect_refused(open_data(test_text("=%s", single)), LK_INVALID, "needs a name");
  expect_refused(open_as_x(zipped(one_to_six(), ZIP_CM_STORE)), LK_INVALID, "without NAME=");
  expect_refused(open_data(test_path("absent.npz")), LK_INVALID, "absent.npz");
  expect_refused(open_data(test_path("lr=3/absent.npz")), LK_INVALID, test_path("lr=3/absent.npz"));
  expect_ok(lk_make_folder(test_path("bare")));
  expect_refused(open_data(test_path("bare")), LK_INVALID, "holds no .npy");
  expect_ok(open_as_x(one_to_six()));
  expect_refused(lk_data_add(data, test_path("")), LK_INVALID, "'x' is given twice");
}

static void arrays_in_memory_are_borrowed(void **state) {
  float values[] = {1, 2};
  expect_ok(lk_data_create(&data));
  expect_ok(lk_data_add_array(data, "x", LK_F32, LK_SHAPE(2), values));
  assert_ptr_equal(array_named("x")->tensor.data, values);
  expect_refused(lk_data_add_array(data, "y", LK_F32, LK_SHAPE(LK_UNKNOWN), values), LK_INVALID,
                 "unknown dim");
  expect_refused(lk_data_add_array(data, "y", LK_NO_DTYPE, LK_SHAPE(2), values), LK_INVALID,
                 "dtype");
}

/* ---- Samples ---- */

static void samples_are_cast_and_not_rescaled(void **state) {
  lk_tensor bytes = {{LK_U8, LK_SHAPE(3, 2)}, (uint8_t[]){0, 1, 2, 3, 254, 255}};
  float picked[4];
  lk_gather_samples(&bytes, (int64_t[]){2, 0}, &(lk_tensor){{LK_F32, LK_SHAPE(2, 2)}, picked});
  assert_memory_equal(picked, ((float[]){254, 255, 0, 1}), sizeof picked);
}

static void fingerprint_follows_values_and_shape_but_not_dtype(void **state) {
  lk_tensor bytes = {{LK_U8, LK_SHAPE(2, 2)}, (uint8_t[]){1, 2, 3, 4}};
  lk_tensor same = {{LK_F64, LK_SHAPE(2, 2)}, (double[]){1, 2, 3, 4}};
  lk_tensor other = {{LK_F64, LK_SHAPE(2, 2)}, (double[]){1, 2, 3, 5}};
  lk_tensor reshaped = {{LK_U8, LK_SHAPE(4, 1)}, bytes.data};
  assert_int_equal(lk_fingerprint(&bytes, 0), lk_fingerprint(&same, 0));
  assert_int_not_equal(lk_fingerprint(&bytes, 0), lk_fingerprint(&other, 0));
  assert_int_not_equal(lk_fingerprint(&bytes, 0), lk_fingerprint(&reshaped, 0));
}

/* An epoch's order, put together from `parts` parts of each batch. */
static int64_t *order_of(lk_sampler sampler, int64_t epoch, int parts) {
  int64_t *order = test_memory((size_t)sampler.samples, sizeof *order);
  size_t count = 0;
  int64_t steps = lk_steps_per_epoch(&sampler);
  for (int64_t step = 0; step < steps; step++) {
    for (int i = 0; i < parts; i++) {
      lk_batch part = lk_batch_part(lk_batch_at(&sampler, epoch * steps + step), i, parts);
      assert_int_equal(part.places.begin, count);
      lk_list_samples(&sampler, part, order + count);
      count += lk_range_size(part.places);
    }
  }
  assert_int_equal(count, sampler.samples);
  return order;
}

static void each_epoch_is_a_permutation(void **state) {
  static const int64_t sizes[] = {1, 2, 7, 63, 64, 65, 257, 5000};
  for (size_t i = 0; i < LK_COUNT(sizes); i++) {
    const int64_t *order = order_of((lk_sampler){sizes[i], 7, 3, true}, 2, 1);
    bool *seen = test_memory((size_t)sizes[i], sizeof *seen);
    for (const int64_t *sample = order; sample < order + sizes[i]; sample++) {
      expect(*sample >= 0 && *sample < sizes[i] && !seen[*sample], "a sample is wrong or repeated");
      seen[*sample] = true;
    }
  }
}

static void order_depends_on_seed_and_epoch_alone(void **state) {
  size_t bytes = 50 * sizeof(int64_t);
  const int64_t *order = order_of((lk_sampler){50, 8, 1, true}, 1, 1);
  assert_memory_not_equal(order, order_of((lk_sampler){50, 8, 1, true}, 0, 1), bytes);
  assert_memory_not_equal(order, order_of((lk_sampler){50, 8, 0, true}, 1, 1), bytes);
  assert_memory_not_equal(order, order_of((lk_sampler){50, 8, 0, true}, 2, 1), bytes);
  assert_memory_equal(order, order_of((lk_sampler){50, 64, 1, true}, 1, 1), bytes);
  for (int parts = 2; parts <= 11; parts++)
    assert_memory_equal(order, order_of((lk_sampler){50, 8, 1, true}, 1, parts), bytes);
  assert_memory_equal(order_of((lk_sampler){5, 2, 1, false}, 3, 2), ((int64_t[]){0, 1, 2, 3, 4}),
                      5 * sizeof(int64_t));
}

/* A stored run holds a seed, a step and a fingerprint, so neither function may ever change. */
static void order_and_fingerprint_are_pinned(void **state) {
  static const int64_t small[] = {5, 8, 1, 9, 3, 7, 2, 4, 6, 0};
  static const int64_t large[] = {5755300803, 7184761335, 4222084103, 2169627080};
  assert_memory_equal(order_of((lk_sampler){10, 4, 0, true}, 0, 1), small, sizeof small);
  int64_t samples[LK_COUNT(large)];
  lk_sampler sampler = {10000000000, LK_COUNT(large), 42, true};
  lk_list_samples(&sampler, lk_batch_at(&sampler, 7000000000), samples);
  assert_memory_equal(samples, large, sizeof large);

  lk_tensor ramp = {{LK_U8, LK_SHAPE(300, 1100)}, test_memory(300, 1100)};
  for (size_t i = 0; i < lk_size(&ramp); i++)
    lk_set(&ramp, i, (double)(i % 251));
  assert_int_equal(lk_fingerprint(&ramp, 0), 0x6DE5FD21A1D4C5D8U);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      DATA_TEST(every_dtype_is_read_in_both_byte_orders),
      DATA_TEST(npy_versions_1_to_3_are_mapped_and_others_refused),
      DATA_TEST(fortran_order_becomes_row_major),
      DATA_TEST(scalars_and_empty_arrays_are_read),
      DATA_TEST(unusable_npy_headers_are_refused_by_cause),
      DATA_TEST(idx_dims_are_big_endian),
      DATA_TEST(gzip_members_are_joined),
      DATA_TEST(damaged_gzip_is_refused),
      DATA_TEST(stored_npz_is_mapped_and_compressed_npz_unpacked),
      DATA_TEST(unreadable_npz_entries_name_their_archive),
      DATA_TEST(no_flipped_byte_changes_a_compressed_array),
      DATA_TEST(every_truncation_is_refused),
      DATA_TEST(written_npz_reads_back),
      DATA_TEST(failed_npz_write_keeps_the_old_file),
      DATA_TEST(folder_names_arrays_after_their_files),
      DATA_TEST(sources_are_remembered_by_absolute_path),
      DATA_TEST(wrong_sources_say_what_to_give),
      DATA_TEST(arrays_in_memory_are_borrowed),
      DATA_TEST(samples_are_cast_and_not_rescaled),
      DATA_TEST(fingerprint_follows_values_and_shape_but_not_dtype),
      DATA_TEST(each_epoch_is_a_permutation),
      DATA_TEST(order_depends_on_seed_and_epoch_alone),
      DATA_TEST(order_and_fingerprint_are_pinned),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
