/* The real NVRTC compiles a sample of the programs that the simulator has been given, for each
 * architecture; the long form compiles them all. Register spills are listed. */
#include "tests/support/check.h"
#include "tests/support/faults.h"

#include "ops/cuda/nvrtc/compiler.h"

#include <glob.h>
#include <jansson.h>

static const char **sources;
static size_t source_count;

static void read_sources(void) {
  glob_t found;
  const char *pattern = test_text("%s/programs/*.cu", getenv("SIMULATOR_FOLDER"));
  expect(glob(pattern, 0, NULL, &found) == 0, "nothing matches %s", pattern);
  sources = (const char **)test_memory(found.gl_pathc, sizeof *sources);
  for (source_count = 0; source_count < found.gl_pathc; source_count++)
    sources[source_count] = (const char *)read_whole(found.gl_pathv[source_count]).data;
  globfree(&found);
}

/* Adds each of a program's words to the set, paired with its kernel. Returns whether any was new.
 */
static bool add_words(json_t *pairs, const char *source) {
  static const char separators[] = " \n()<>[]{},;*";
  const char *kernel = strstr(source, "\nlk_");
  expect(kernel, "this program has no kernel: %s", source);
  int name_length = (int)strcspn(kernel, "(");
  size_t known = json_object_size(pairs);
  for (const char *word = source; *word; word += strspn(word, separators)) {
    int length = (int)strcspn(word, separators);
    lk_path pair = lk_path_of("%.*s %.*s", name_length, kernel, length, word);
    expect(json_object_set_new(pairs, pair.text, json_true()) == 0, "out of memory");
    word += length;
  }
  return json_object_size(pairs) > known;
}

/* Every kernel stays, with each type, width and formula that any program gives it. */
static void keep_a_sample(void) {
  json_t *pairs = json_object();
  size_t kept = 0;
  for (size_t i = 0; i < source_count; i++)
    if (add_words(pairs, sources[i])) sources[kept++] = sources[i];
  source_count = kept;
  json_decref(pairs);
}

static bool some_source_has(const char *text) {
  for (size_t i = 0; i < source_count; i++)
    if (strstr(sources[i], text)) return true;
  return false;
}

/* A kernel is a function template that returns nothing, and takes the arguments and an operand. */
static void every_kernel_is_among_the_programs(void **state) {
  static const char start[] = "__forceinline__ void ";
  int kernels = 0;
  read_sources();
  for (const lk_kernel_file *file = lk_kernel_files; file->name; file++) {
    for (const char *name = file->text; (name = strstr(name, start));) {
      name += strlen(start);
      int length = (int)strcspn(name, "(");
      bool takes_arguments =
          strncmp(name + length, "(const lk_arguments &a,", strlen("(const lk_arguments &a,")) == 0;
      if (!takes_arguments || strstr(file->name, "vectors.cuh")) continue;
      expect(some_source_has(test_text("lk_%.*s(", length, name)), "no test launches %.*s", length,
             name);
      kernels++;
    }
  }
  print_message("%d kernels, in %zu programs\n", kernels, source_count);
  expect(kernels > 20, "the kernels were not found");
}

static long number_before(const char *text, const char *words) {
  const char *end = strstr(text, words);
  expect(end, "the assembler's report lacks '%s': %s", words, text);
  while (end > text && end[-1] != ' ')
    end--;
  return strtol(end, NULL, 10);
}

static void check_architecture(void **state) {
  int architecture = *(const int *)*state;
  long most_registers = 0;
  int spilling = 0;
  read_sources();
  if (!wants_long_form()) keep_a_sample();
  lk_text *reports = test_memory(source_count, sizeof *reports);
  size_t failures = 0;
#pragma omp parallel for schedule(dynamic) reduction(+ : failures)
  for (size_t i = 0; i < source_count; i++) {
    lk_cubin cubin;
    if (lk_compile_cubin(sources[i], architecture, &reports[i], &cubin) != LK_OK) {
      fprintf(stderr, "%s\n%s\n", sources[i], lk_error_message());
      failures++;
    }
    free(cubin.code);
  }
  expect(failures == 0, "%zu programs do not compile", failures);
  for (size_t i = 0; i < source_count; i++) {
    long spilled = number_before(reports[i].text, " bytes spill stores");
    most_registers = LK_MAX(most_registers, number_before(reports[i].text, " registers"));
    if (spilled) print_message("%ld bytes are spilled in %s", spilled, sources[i]);
    spilling += spilled > 0;
  }
  print_message("sm_%d: %d of %zu programs spill registers; the most that one uses is %ld\n",
                architecture, spilling, source_count, most_registers);
}

int main(void) {
  static int architectures[] = {80, 90, 100};
  const struct CMUnitTest tests[] = {
      TEST(every_kernel_is_among_the_programs),
      {"sm_80", check_architecture, NULL, clean_up, &architectures[0]},
      {"sm_90", check_architecture, NULL, clean_up, &architectures[1]},
      {"sm_100", check_architecture, NULL, clean_up, &architectures[2]},
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
