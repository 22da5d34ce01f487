/* Reading settings from text, and checking them against each other. */
#include "trainer/settings_table.h"

#include "ops/cuda/backend.h"
#include "runtime/file.h"
#include "runtime/pulse.h"

#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

lk_status lk_settings_create(lk_settings **out) {
  *out = lk_calloc(1, sizeof **out);
  LK_ALLOCATED(*out);
  **out = lk_default_settings;
  return LK_OK;
}

void lk_settings_destroy(lk_settings *settings) {
  free(settings);
}

lk_settings lk_settings_or_defaults(const lk_settings *settings) {
  return settings ? *settings : lk_default_settings;
}

static int index_of(const char *name) {
  for (int i = 0; i < lk_setting_count; i++)
    if (strcmp(lk_setting_table[i].info.name, name) == 0) return i;
  return -1;
}

bool lk_settings_given(const lk_settings *settings, const char *name) {
  int index = index_of(name);
  return index >= 0 && (settings->given >> index & 1);
}

const char *lk_choice_at(const lk_setting *setting, int index, size_t *length) {
  const char *word = setting->info.argument;
  for (; word && index > 0; index--)
    word = strchr(word, '|') ? strchr(word, '|') + 1 : NULL;
  *length = word ? strcspn(word, "|") : 0;
  return word;
}

lk_status lk_parse_choice(const lk_setting *setting, const char *text, int *out) {
  size_t length = 0;
  const char *word = NULL;
  for (int index = 0; (word = lk_choice_at(setting, index, &length)); index++) {
    if (strlen(text) != length || strncmp(word, text, length) != 0) continue;
    *out = index;
    return LK_OK;
  }
  return lk_fail(LK_INVALID, "it must be one of %s", setting->info.argument);
}

lk_status lk_check_range(const lk_setting *setting, double value) {
  LK_REQUIRE(value >= setting->least, "it must be at least %g", setting->least);
  LK_REQUIRE(value <= setting->most, "it must be %s %g",
             setting->kind == LK_PAIR ? "below" : "at most", setting->most);
  return LK_OK;
}

/* Reads `count` numbers between commas, with a decimal point whatever the program's locale. */
static lk_status parse_numbers(const lk_setting *setting, const char *text, int count,
                               double *out) {
  double values[2] = {0};
  for (int i = 0; i < count; i++) {
    char *end = NULL;
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    LK_ALLOCATED(plain);
    values[i] = strtod_l(text, &end, plain);
    freelocale(plain);
    LK_REQUIRE(end != text && *end == (i + 1 < count ? ',' : '\0'), "it must be %s",
               count == 1 ? "a number" : "two numbers with a comma between");
    LK_TRY(lk_check_range(setting, values[i]));
    text = end + 1;
  }
  memcpy(out, values, (size_t)count * sizeof *out);
  return LK_OK;
}

static lk_status parse_integer(const lk_setting *setting, const char *text, int64_t *out) {
  char *end = NULL;
  errno = 0;
  int64_t value = strtoll(text, &end, 10);
  LK_REQUIRE(end != text && *end == '\0', "it must be a whole number");
  LK_REQUIRE(errno == 0, "it is too large");
  LK_TRY(lk_check_range(setting, (double)value));
  *out = value;
  return LK_OK;
}

static lk_status parse(const lk_setting *setting, const char *text, void *field) {
  LK_REQUIRE(text || setting->kind == LK_SWITCH, "it needs a value");
  size_t used = setting->kind == LK_PATTERNS ? strlen(field) : 0;
  switch (setting->kind) {
  case LK_SWITCH:
    LK_REQUIRE(!text || strcmp(text, "true") == 0 || strcmp(text, "false") == 0,
               "it must be true or false");
    *(bool *)field = !text || strcmp(text, "true") == 0;
    return LK_OK;
  case LK_CHOICE:
    return lk_parse_choice(setting, text, field);
  case LK_INTEGER:
    return parse_integer(setting, text, field);
  case LK_PATTERNS:
    LK_REQUIRE(text[0] && used + strlen(text) + 2 <= PATH_MAX,
               "patterns must not be empty, or take over %d bytes", PATH_MAX);
    snprintf((char *)field + used, PATH_MAX - used, "%s\n", text);
    return LK_OK;
  case LK_NEW_FILE:
    LK_REQUIRE(text[0] && strlen(text) < PATH_MAX, "it must be a path");
    memcpy(field, text, strlen(text) + 1);
    return LK_OK;
  case LK_FILE: {
    char absolute[PATH_MAX];
    if (!realpath(text, absolute)) return lk_fail_errno(LK_INVALID, "find", "it");
    memcpy(field, absolute, strlen(absolute) + 1);
    return LK_OK;
  }
  default:
    return parse_numbers(setting, text, setting->kind == LK_PAIR ? 2 : 1, field);
  }
}

lk_status lk_settings_set(lk_settings *settings, const char *name, const char *value) {
  int index = index_of(name);
  LK_REQUIRE(index >= 0, "there is no setting '%s'", name);
  const lk_setting *setting = &lk_setting_table[index];
  LK_TRY(lk_context(parse(setting, value, (char *)settings + setting->offset), "--%s %s", name,
                    value ? value : ""));
  settings->given |= (uint64_t)1 << index;
  return LK_OK;
}

static lk_status check_combinations(const lk_settings *s) {
  bool is_sgd = s->optimizer == LK_SGD;
  LK_REQUIRE(!s->steps || !s->epochs, "give --steps or --epochs, not both");
  LK_REQUIRE(is_sgd || (s->momentum == 0 && !s->nesterov),
             "--momentum and --nesterov need --optimizer sgd; Adam takes --betas");
  LK_REQUIRE(!is_sgd || !(lk_settings_given(s, "betas") || lk_settings_given(s, "eps")),
             "--betas and --eps do not apply to --optimizer sgd");
  LK_REQUIRE(!s->nesterov || s->momentum > 0, "--nesterov needs --momentum");
  LK_REQUIRE(s->schedule != LK_STEP_RATE || s->step_size, "--schedule step needs --step-size");
  LK_REQUIRE(s->schedule == LK_STEP_RATE || !(s->step_size || lk_settings_given(s, "gamma")),
             "--step-size and --gamma need --schedule step");
  LK_REQUIRE(s->loss == LK_CROSS_ENTROPY || s->label_smoothing == 0,
             "--label-smoothing needs --loss cross-entropy");
  LK_REQUIRE(s->accumulate <= s->batch,
             "--accumulate cuts --batch into parts, so it cannot be larger");
  return LK_OK;
}

static lk_status choose_device(lk_settings *settings) {
  LK_DOING(LK_PREPARING, "the search for a GPU");
  bool has_gpu = false;
  lk_status found = settings->device == LK_DEVICE_CPU ? LK_UNSUPPORTED : lk_cuda_find(&has_gpu);
  settings->uses_gpus = found == LK_OK;
  if (settings->device == LK_DEVICE_CUDA) return lk_context(found, "--device cuda");
  if (has_gpu && found != LK_OK)
    lk_notice("using the CPU, although there is a GPU: %s", lk_error_message());
  return LK_OK;
}

lk_status lk_settings_resolve(lk_settings *settings) {
  LK_TRY(check_combinations(settings));
  LK_TRY(choose_device(settings));
  LK_REQUIRE(!settings->trace[0] || !settings->uses_gpus,
             "--trace times the CPU; on a GPU, run under Nsight Systems");
  if (settings->weight_decay == LK_UNDECIDED)
    settings->weight_decay = settings->optimizer == LK_ADAMW ? 0.01 : 0;
  if (settings->precision == LK_PRECISION_AUTO)
    settings->precision =
        settings->uses_gpus || lk_cpu_has_bf16() ? LK_PRECISION_BF16 : LK_PRECISION_FP32;
  if (settings->uses_gpus && settings->gradient_wire == LK_WIRE_BF16)
    return lk_fail(LK_UNSUPPORTED,
                   "GPUs exchange gradients in fp32 only: use --gradient-wire fp32");
  if (settings->uses_gpus) return LK_OK;
  if (settings->precision == LK_PRECISION_FP16)
    return lk_fail(LK_UNSUPPORTED,
                   "fp16 needs a GPU: on the CPU, use --precision fp32, bf16 or auto");
  if (settings->precision == LK_PRECISION_BF16 && !lk_cpu_runs_bf16())
    return lk_fail(LK_UNSUPPORTED,
                   "bf16 needs AVX-512, and this processor has %s: use --precision fp32 or auto",
                   lk_cpu_instruction_set());
  return LK_OK;
}

lk_dtype lk_low_dtype(const lk_settings *settings) {
  if (settings->precision == LK_PRECISION_FP16) return LK_F16;
  return settings->precision == LK_PRECISION_BF16 ? LK_BF16 : LK_F32;
}
