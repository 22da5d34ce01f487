#include "tests/support/check.h"

#include "data/formats.h"
#include "runtime/random.h"

#include <inttypes.h>
#include <math.h>
#include <xxhash.h>

static lk_arena arena;
static lk_path folder;
static lk_text notice_lines;

static struct debt {
  void (*release)(void *);
  void *object;
  struct debt *earlier;
} *debts;

void fail_at(const char *file, int line, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
  fputc('\n', stderr);
  _fail(file, line);
  abort();
}

void expect_near_at(const char *file, int line, double got, double want, double tolerance) {
  if (!(fabs(got - want) <= tolerance))
    fail_at(file, line, "%.12g is not within %g of %.12g", got, tolerance, want);
}

lk_arena *test_arena(void) {
  return &arena;
}

void *test_memory(size_t count, size_t size) {
  void *memory = lk_arena_alloc(&arena, count, size);
  expect(memory, "out of memory");
  return memory;
}

const char *test_text(const char *format, ...) {
  char *text = test_memory(LK_MESSAGE_BYTES, 1);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(text, LK_MESSAGE_BYTES, format, arguments);
  va_end(arguments);
  return text;
}

const char *test_path(const char *name) {
  if (!folder.text[0]) {
    folder = lk_path_of("%s/lockstep-test-XXXXXX", getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    expect(mkdtemp(folder.text), "cannot make %s", folder.text);
  }
  return test_text("%s/%s", folder.text, name);
}

void release_later(void (*release)(void *), void *object) {
  struct debt *debt = test_memory(1, sizeof *debt);
  *debt = (struct debt){release, object, debts};
  debts = debt;
}

int clean_up(void **state) {
  for (; debts; debts = debts->earlier)
    debts->release(debts->object);
  lk_status status = folder.text[0] ? lk_remove_tree(folder.text) : LK_OK;
  folder.text[0] = '\0';
  notice_lines = (lk_text){0};
  lk_arena_free(&arena);
  return status != LK_OK;
}

static void add_notice(const char *message, void *context) {
  lk_text_add(&notice_lines, "\n", "%s", message);
}

void collect_notices(void) {
  lk_set_notice_handler(add_notice, NULL);
}

const char *notices(void) {
  return notice_lines.text;
}

lk_tensor random_tensor(lk_type type, double least, double most, uint64_t seed) {
  lk_tensor tensor = {type, test_memory(lk_type_bytes(&type), 1)};
  bool whole = !lk_is_float(type.dtype);
  for (size_t i = 0; i < lk_size(&tensor); i++) {
    double value = least + (most - least + whole) * lk_random_unit(lk_random(seed, 0), i);
    lk_set(&tensor, i, whole ? floor(value) : value);
  }
  return tensor;
}

char **split_words(const char *text) {
  char **words = (char **)test_memory(strlen(text) + 1, sizeof *words);
  char *rest = (char *)test_text("%s", text);
  for (size_t count = 0; (words[count] = strtok_r(rest, " ", &rest));)
    count++;
  return words;
}

lk_mapping read_whole(const char *path) {
  lk_mapping file;
  expect_ok(lk_map_file(path, &file));
  unsigned char *copy = test_memory(file.bytes + 1, 1);
  lk_mapping out = {memcpy(copy, file.data, file.bytes), file.bytes};
  lk_unmap(&file);
  return out;
}

void write_npy(const char *path, const lk_tensor *tensor) {
  char header[LK_NPY_HEADER_BYTES];
  expect_ok(lk_format_npy_header(&tensor->type, header));
  expect_ok(lk_make_folder(lk_parent_of(path).text));
  lk_writer writer;
  lk_writer_open(&writer, path);
  lk_writer_write(&writer, header, sizeof header);
  lk_writer_write(&writer, tensor->data, lk_type_bytes(&tensor->type));
  expect_ok(lk_writer_close(&writer, LK_OK));
}

void keep_as_seed(const char *reader, lk_mapping file) {
  const char *seeds = getenv("LOCKSTEP_FUZZ_SEEDS");
  if (!seeds) return;
  const char *path =
      test_text("%s/%s/%" PRIx64, seeds, reader, (uint64_t)XXH3_64bits(file.data, file.bytes));
  expect_ok(lk_make_folder(lk_parent_of(path).text));
  expect_ok(lk_write_file(path, file.data, file.bytes));
}

int count_of(const char *text, const char *part) {
  int count = 0;
  for (; (text = strstr(text, part)); text++)
    count++;
  return count;
}

typedef struct variable {
  const char *name, *value;
} variable;

static void restore_variable(void *object) {
  const variable *old = object;
  if (old->value) {
    setenv(old->name, old->value, 1);
  } else {
    unsetenv(old->name);
  }
}

void set_variable(const char *name, const char *value) {
  variable *old = test_memory(1, sizeof *old);
  const char *before = getenv(name);
  *old = (variable){name, before ? test_text("%s", before) : NULL};
  release_later(restore_variable, old);
  setenv(name, value, 1);
}
