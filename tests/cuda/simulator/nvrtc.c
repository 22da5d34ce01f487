/* NVRTC only packs the source into an image here. It is compiled when first launched. */
#include "kernels.h"

#include <nvrtc.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  char *start;
  size_t bytes;
} buffer;

struct _nvrtcProgram { // NOLINT(bugprone-reserved-identifier)
  buffer sources, image;
};

static void append(buffer *to, const void *from, size_t bytes) {
  char *grown = realloc(to->start, to->bytes + bytes + 1);
  if (!grown) sim_fail("the host is out of memory");
  if (bytes) memcpy(grown + to->bytes, from, bytes);
  *to = (buffer){grown, to->bytes + bytes};
}

static void append_text(buffer *to, const char *text) {
  append(to, text, strlen(text) + 1);
}

/* Turns NAME or NAME=VALUE into a directive. */
static void append_definition(buffer *to, const char *definition) {
  size_t name = strcspn(definition, "=");
  const char *value = definition[name] ? definition + name + 1 : "1";
  append(to, "#define ", strlen("#define "));
  append(to, definition, name);
  append(to, " ", 1);
  append(to, value, strlen(value));
  append(to, "\n", 1);
}

/* The rest of the option if it starts with either spelling, else NULL. */
static const char *value_of(const char *option, const char *full, const char *brief) {
  if (strncmp(option, full, strlen(full)) == 0) return option + strlen(full);
  return strncmp(option, brief, strlen(brief)) == 0 ? option + strlen(brief) : NULL;
}

nvrtcResult nvrtcVersion(int *major, int *minor) {
  *major = 0;
  *minor = 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram *prog, const char *src, const char *name,
                               int numHeaders, const char *const *headers,
                               const char *const *includeNames) {
  (void)name;
  if (!src || numHeaders < 0 || (numHeaders && (!headers || !includeNames)))
    return NVRTC_ERROR_INVALID_INPUT;
  *prog = sim_allocate(sizeof **prog);
  append_text(&(*prog)->sources, src);
  for (int i = 0; i < numHeaders; i++) {
    append_text(&(*prog)->sources, includeNames[i]);
    append_text(&(*prog)->sources, headers[i]);
  }
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram prog, int numOptions, const char *const *options) {
  sim_log("nvrtcCompileProgram");
  if (!prog) return NVRTC_ERROR_INVALID_PROGRAM;
  sim_image image = {SIM_IMAGE_MAGIC};
  buffer *out = &prog->image;
  out->bytes = 0;
  append(out, &image, sizeof image);
  for (int i = 0; i < numOptions; i++) {
    if (options[i][0] != '-') return NVRTC_ERROR_INVALID_OPTION;
    const char *target = value_of(options[i], "--gpu-architecture=sm_", "-arch=sm_");
    if (target) image.architecture = strtoul(target, NULL, 10);
    const char *definition = value_of(options[i], "--define-macro=", "-D");
    if (definition) append_definition(out, definition);
  }
  append_text(out, "");
  append(out, prog->sources.start, prog->sources.bytes);
  image.bytes = out->bytes - sizeof image;
  memcpy(out->start, &image, sizeof image);
  if (!image.architecture) out->bytes = 0; /* A virtual architecture yields no cubin. */
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram prog, size_t *logSizeRet) {
  *logSizeRet = 1;
  return prog ? NVRTC_SUCCESS : NVRTC_ERROR_INVALID_PROGRAM;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram prog, char *log) {
  *log = '\0';
  return prog ? NVRTC_SUCCESS : NVRTC_ERROR_INVALID_PROGRAM;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram prog, size_t *cubinSizeRet) {
  if (!prog) return NVRTC_ERROR_INVALID_PROGRAM;
  *cubinSizeRet = prog->image.bytes;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram prog, char *cubin) {
  if (!prog) return NVRTC_ERROR_INVALID_PROGRAM;
  if (prog->image.bytes) memcpy(cubin, prog->image.start, prog->image.bytes);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram *prog) {
  if (!prog || !*prog) return NVRTC_ERROR_INVALID_PROGRAM;
  free((*prog)->sources.start);
  free((*prog)->image.start);
  free(*prog);
  *prog = NULL;
  return NVRTC_SUCCESS;
}

const char *nvrtcGetErrorString(nvrtcResult result) {
  switch (result) {
  case NVRTC_SUCCESS:
    return "NVRTC_SUCCESS";
  case NVRTC_ERROR_INVALID_INPUT:
    return "NVRTC_ERROR_INVALID_INPUT";
  case NVRTC_ERROR_INVALID_PROGRAM:
    return "NVRTC_ERROR_INVALID_PROGRAM";
  case NVRTC_ERROR_INVALID_OPTION:
    return "NVRTC_ERROR_INVALID_OPTION";
  default:
    return "NVRTC_ERROR unknown";
  }
}
