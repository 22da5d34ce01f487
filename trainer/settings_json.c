/* Settings as a run stores them, and as ranks compare them. */
#include "trainer/settings_table.h"

#include "collectives/world.h"
#include "runtime/file.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

static json_t *to_json(const lk_setting *setting, const lk_settings *settings) {
  const void *field = (const char *)settings + setting->offset;
  const double *numbers = field;
  size_t length = 0;
  switch (setting->kind) {
  case LK_SWITCH:
    return json_boolean(*(const bool *)field);
  case LK_CHOICE: {
    const char *word = lk_choice_at(setting, *(const int *)field, &length);
    return json_stringn(word, length);
  }
  case LK_INTEGER:
    return json_integer(*(const int64_t *)field);
  case LK_NUMBER:
    return json_real(numbers[0]);
  case LK_PAIR:
    return json_pack("[ff]", numbers[0], numbers[1]);
  default:
    return json_string(field);
  }
}

/* Some defaults lie outside the range that a user may give. */
static lk_status check_stored(const lk_setting *setting, const json_t *value) {
  if (setting->kind != LK_INTEGER && setting->kind != LK_NUMBER && setting->kind != LK_PAIR)
    return LK_OK;
  json_t *usual = to_json(setting, &lk_default_settings);
  LK_ALLOCATED(usual);
  bool is_usual = json_equal(usual, value);
  json_decref(usual);
  if (is_usual) return LK_OK;
  if (setting->kind == LK_INTEGER)
    return lk_check_range(setting, (double)json_integer_value(value));
  if (setting->kind == LK_NUMBER) return lk_check_range(setting, json_number_value(value));
  LK_TRY(lk_check_range(setting, json_number_value(json_array_get(value, 0))));
  return lk_check_range(setting, json_number_value(json_array_get(value, 1)));
}

static lk_status from_json(const lk_setting *setting, const json_t *value, lk_settings *settings) {
  void *field = (char *)settings + setting->offset;
  double *numbers = field;
  const char *text = json_is_string(value) ? json_string_value(value) : "";
  switch (setting->kind) {
  case LK_SWITCH:
    *(bool *)field = json_is_true(value);
    break;
  case LK_CHOICE:
    return lk_context(lk_parse_choice(setting, text, field), "the run's --%s %s",
                      setting->info.name, text);
  case LK_INTEGER:
    *(int64_t *)field = json_integer_value(value);
    break;
  case LK_NUMBER:
    numbers[0] = json_number_value(value);
    break;
  case LK_PAIR:
    numbers[0] = json_number_value(json_array_get(value, 0));
    numbers[1] = json_number_value(json_array_get(value, 1));
    break;
  default:
    snprintf(field, PATH_MAX, "%s", text);
  }
  return LK_OK;
}

json_t *lk_settings_to_json(const lk_settings *settings) {
  json_t *object = json_object();
  for (int i = 0; i < lk_setting_count; i++) {
    const lk_setting *setting = &lk_setting_table[i];
    if (setting->is_passing ||
        json_object_set_new(object, setting->info.name, to_json(setting, settings)) == 0)
      continue;
    json_decref(object);
    return NULL;
  }
  return object;
}

static lk_status require_match(const lk_setting *setting, const lk_settings *settings,
                               const json_t *stored) {
  json_t *given = to_json(setting, settings);
  bool matches = json_equal(given, stored);
  json_decref(given);
  /* The run has stored what auto came to. */
  if (matches || (setting->offset == offsetof(lk_settings, precision) &&
                  settings->precision == LK_PRECISION_AUTO))
    return LK_OK;
  char text[256] = "";
  json_dumpb(stored, text, sizeof text - 1, JSON_ENCODE_ANY | JSON_REAL_PRECISION(15));
  return lk_fail(LK_INVALID, "--%s cannot change on a resume, and the run has %s",
                 setting->info.name, text);
}

lk_status lk_settings_inherit(lk_settings *settings, const json_t *stored, bool must_match) {
  bool has_length = settings->steps || settings->epochs;
  for (int i = 0; i < lk_setting_count; i++) {
    const lk_setting *setting = &lk_setting_table[i];
    const json_t *value = json_object_get(stored, setting->info.name);
    bool is_length = setting->offset == offsetof(lk_settings, steps) ||
                     setting->offset == offsetof(lk_settings, epochs);
    bool is_given = lk_settings_given(settings, setting->info.name);
    bool is_fixed = must_match && !(setting->info.uses & LK_IN_RESUME);
    if (!value || (is_length && has_length) || (is_given && !is_fixed)) continue;
    if (is_given) LK_TRY(require_match(setting, settings, value));
    LK_TRY(lk_context(check_stored(setting, value), "the run's --%s", setting->info.name));
    LK_TRY(from_json(setting, value, settings));
  }
  return LK_OK;
}

lk_status lk_settings_compare(lk_world *world, const lk_settings *settings) {
  for (int i = 0; world->size > 1 && i < lk_setting_count; i++) {
    const lk_setting *setting = &lk_setting_table[i];
    if (setting->offset == offsetof(lk_settings, threads))
      continue; /* Hosts may differ in cores. */
    json_t *value = to_json(setting, settings);
    char text[PATH_MAX] = "";
    json_dumpb(value, text, sizeof text - 1, JSON_ENCODE_ANY);
    json_decref(value);
    LK_TRY(lk_world_require_same(world, XXH3_64bits(text, strlen(text)),
                                 lk_path_of("--%s", setting->info.name).text));
  }
  return LK_OK;
}
