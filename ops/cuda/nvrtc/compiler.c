#include "ops/cuda/nvrtc/compiler.h"

#include "runtime/cuda/library.h"
#include "runtime/file.h"

#include <fcntl.h>
#include <inttypes.h>
#include <nvrtc.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <xxhash.h>

// clang-format off
#define CALLS(X) \
  X(nvrtcGetErrorString) X(nvrtcVersion) X(nvrtcCreateProgram) X(nvrtcDestroyProgram) \
  X(nvrtcCompileProgram) X(nvrtcGetProgramLogSize) X(nvrtcGetProgramLog) \
  X(nvrtcGetCUBINSize) X(nvrtcGetCUBIN)
// clang-format on

static struct {
  CALLS(LK_CALL_POINTER)
} nvrtc;
static lk_library library = LK_LIBRARY("libnvrtc.so.13", CALLS, nvrtc);

enum { MAX_HEADERS = 48 };
#define LANGUAGE "--std=c++17"
/* So that code shared with the host needs no __device__. */
#define EXECUTION_SPACE "--device-as-default-execution-space"

static lk_status check(nvrtcResult code, const char *call) {
  if (code == NVRTC_SUCCESS) return LK_OK;
  return lk_fail(LK_FAILED, "%.*s: %s", LK_NAME_IN(call), nvrtc.nvrtcGetErrorString(code));
}

#define NVRTC(call) LK_TRY(check(nvrtc.call, #call))

lk_status lk_load_nvrtc(void) {
  int major = 0;
  int minor = 0;
  LK_TRY(lk_load_library(&library));
  NVRTC(nvrtcVersion(&major, &minor));
  /* NVRTC looks for this only where the system looks, and not in its own folder. */
  lk_load_companion(&library, lk_path_of("libnvrtc-builtins.so.%d.%d", major, minor).text);
  return LK_OK;
}

static lk_status create_program(const char *source, nvrtcProgram *out) {
  const char *names[MAX_HEADERS] = {"math.h", "stdbool.h", "stddef.h", "stdint.h"};
  const char *texts[MAX_HEADERS];
  int count = 0;
  for (; names[count]; count++)
    texts[count] = "#include \"ops/cuda/kernels/standard.cuh\"\n";
  for (const lk_kernel_file *file = lk_kernel_files; file->name && count < MAX_HEADERS; file++) {
    names[count] = file->name;
    texts[count++] = file->text;
  }
  NVRTC(nvrtcCreateProgram(out, source, "lockstep.cu", count, texts, names));
  return LK_OK;
}

static lk_status read_log(nvrtcProgram program, lk_text *out) {
  size_t bytes = 0;
  NVRTC(nvrtcGetProgramLogSize(program, &bytes));
  char *log = lk_calloc(bytes + 1, 1);
  LK_ALLOCATED(log);
  if (nvrtc.nvrtcGetProgramLog(program, log) == NVRTC_SUCCESS) lk_text_add(out, "\n", "%s", log);
  free(log);
  return LK_OK;
}

static lk_status compile(nvrtcProgram program, int architecture, lk_text *report, lk_cubin *out) {
  lk_path target = lk_path_of("--gpu-architecture=sm_%d", architecture);
  const char *options[] = {target.text, LANGUAGE, EXECUTION_SPACE, "--ptxas-options=--verbose"};
  nvrtcResult code = nvrtc.nvrtcCompileProgram(program, (int)LK_COUNT(options) - !report, options);
  if (code != NVRTC_SUCCESS) {
    lk_text log = {0};
    LK_TRY(read_log(program, &log));
    return lk_fail(LK_FAILED, "compiling a kernel for sm_%d: %s: %s", architecture,
                   nvrtc.nvrtcGetErrorString(code), log.text);
  }
  if (report) LK_TRY(read_log(program, report));
  NVRTC(nvrtcGetCUBINSize(program, &out->bytes));
  out->code = lk_calloc(out->bytes, 1);
  LK_ALLOCATED(out->code);
  NVRTC(nvrtcGetCUBIN(program, out->code));
  return LK_OK;
}

lk_status lk_compile_cubin(const char *source, int architecture, lk_text *report, lk_cubin *out) {
  *out = (lk_cubin){0};
  nvrtcProgram program = NULL;
  LK_TRY(lk_load_nvrtc());
  LK_TRY(create_program(source, &program));
  lk_status status = compile(program, architecture, report, out);
  nvrtc.nvrtcDestroyProgram(&program);
  if (status != LK_OK) {
    free(out->code);
    *out = (lk_cubin){0};
  }
  return status;
}

/* ---- The cache. An entry ends in a checksum, so a damaged one counts as absent. ---- */

static lk_status key_of(const char *source, int architecture, uint64_t *out) {
  int versions[] = {0, 0, architecture};
  LK_TRY(lk_load_nvrtc());
  NVRTC(nvrtcVersion(&versions[0], &versions[1]));
  *out = XXH3_64bits(LANGUAGE EXECUTION_SPACE, sizeof LANGUAGE EXECUTION_SPACE);
  *out = XXH3_64bits_withSeed(versions, sizeof versions, *out);
  for (const lk_kernel_file *file = lk_kernel_files; file->name; file++)
    *out = XXH3_64bits_withSeed(file->text, strlen(file->text), *out);
  *out = XXH3_64bits_withSeed(source, strlen(source), *out);
  return LK_OK;
}

static bool find_entry(uint64_t key, lk_path *out) {
  const char *cache = getenv("XDG_CACHE_HOME");
  const char *home = getenv("HOME");
  bool has_cache = cache && cache[0] == '/';
  if (!has_cache && !home) return false;
  *out = lk_path_of("%s%s/lockstep/%016" PRIx64 ".cubin", has_cache ? cache : home,
                    has_cache ? "" : "/.cache", key);
  return true;
}

static bool read_entry(const char *path, uint64_t key, lk_cubin *out) {
  lk_mapping file;
  uint64_t checksum = 0;
  if (lk_map_file(path, &file) != LK_OK) return false;
  if (file.bytes > sizeof checksum) {
    out->bytes = file.bytes - sizeof checksum;
    out->code = lk_calloc(out->bytes, 1);
    memcpy(&checksum, file.data + out->bytes, sizeof checksum);
    if (out->code) memcpy(out->code, file.data, out->bytes);
  }
  lk_unmap(&file);
  if (out->code && XXH3_64bits_withSeed(out->code, out->bytes, key) == checksum) return true;
  free(out->code);
  return false;
}

/* Each writer has a draft of its own, so a file that a reader has mapped never changes. */
static void write_entry(const char *path, uint64_t key, const lk_cubin *cubin) {
  uint64_t checksum = XXH3_64bits_withSeed(cubin->code, cubin->bytes, key);
  if (lk_make_folder(lk_parent_of(path).text) != LK_OK) return;
  lk_path draft = lk_path_of("%s.XXXXXX", path);
  int descriptor = mkostemp(draft.text, O_CLOEXEC);
  if (descriptor < 0) return;
  bool is_written = write(descriptor, cubin->code, cubin->bytes) > 0 &&
                    write(descriptor, &checksum, sizeof checksum) > 0;
  if (close(descriptor) != 0 || !is_written || rename(draft.text, path) != 0) unlink(draft.text);
}

lk_status lk_get_cubin(const char *source, int architecture, lk_cubin *out) {
  *out = (lk_cubin){0};
  uint64_t key = 0;
  lk_path entry;
  LK_TRY(key_of(source, architecture, &key));
  bool has_cache = find_entry(key, &entry);
  if (has_cache && read_entry(entry.text, key, out)) return LK_OK;
  LK_TRY(lk_compile_cubin(source, architecture, NULL, out));
  if (has_cache) write_entry(entry.text, key, out);
  return LK_OK;
}
