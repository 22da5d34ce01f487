/* Assertions, and what every test needs. */
#ifndef TESTS_SUPPORT_CHECK_H
#define TESTS_SUPPORT_CHECK_H

#include "runtime/arena.h"
#include "runtime/file.h"
#include "runtime/tensor.h"

#include <lockstep/lockstep.h>

#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

/* Fails the test. Unlike CMocka's own, it tells static analysis that it does not return. */
LK_PRINTF(3) _Noreturn void fail_at(const char *file, int line, const char *format, ...);

#define expect(condition, ...) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, __VA_ARGS__))
#define expect_ok(call) expect((call) == LK_OK, "%s: %s", #call, lk_error_message())
#define expect_contains(text, part) expect(strstr(text, part), "'%s' is not in: %s", part, text)

#define expect_refused(call, status, part)                                                         \
  do {                                                                                             \
    expect((call) == (status), "%s did not fail with %s: %s", #call, #status, lk_error_message()); \
    expect_contains(lk_error_message(), part);                                                     \
  } while (0)

/* NaN is near nothing. */
void expect_near_at(const char *file, int line, double got, double want, double tolerance);
#define expect_near(got, want, tolerance) expect_near_at(__FILE__, __LINE__, got, want, tolerance)

/* Memory and a folder that last until the test ends. Every test runs with clean_up() after it. */
lk_arena *test_arena(void);
void *test_memory(size_t count, size_t size);
LK_PRINTF(1) const char *test_text(const char *format, ...);
const char *test_path(const char *name);
void release_later(void (*release)(void *), void *object); /* In reverse order. */
int clean_up(void **state);
#define TEST(function) cmocka_unit_test_teardown(function, clean_up)

/* The notices since the test began, a line each. */
const char *notices(void);
void collect_notices(void);

/* Evenly spread from `least` to `most`, and the same for the same seed. */
lk_tensor random_tensor(lk_type type, double least, double most, uint64_t seed);

/* In the environment, until the test ends. */
void set_variable(const char *name, const char *value);

int count_of(const char *text, const char *part);

/* The words of `text`, up to a NULL. */
char **split_words(const char *text);

/* A file's bytes, with a 0 after them. */
lk_mapping read_whole(const char *path);
void write_npy(const char *path, const lk_tensor *tensor);

/* Leaves the file as a seed for fuzzing that reader, if LOCKSTEP_FUZZ_SEEDS names a folder. */
void keep_as_seed(const char *reader, lk_mapping file);

#endif
