/* The one description of each setting, from which parsing, storing and the command's help follow.
 */
#ifndef LK_TRAINER_SETTINGS_TABLE_H
#define LK_TRAINER_SETTINGS_TABLE_H

#include "trainer/settings.h"

typedef enum lk_setting_kind {
  LK_SWITCH,
  LK_CHOICE, /* One of the words in info.argument, between bars. */
  LK_INTEGER,
  LK_NUMBER,
  LK_PAIR,
  LK_PATTERNS,
  LK_FILE,
  LK_NEW_FILE
} lk_setting_kind;

typedef struct lk_setting {
  lk_setting_info info;
  lk_setting_kind kind;
  size_t offset;
  double least, most;
  bool is_passing; /* For one launch only: not stored. */
} lk_setting;

extern const lk_setting lk_setting_table[];
extern const int lk_setting_count;
extern const lk_settings lk_default_settings;

/* Word `index` of a choice, which is not terminated; NULL past the last. */
const char *lk_choice_at(const lk_setting *setting, int index, size_t *length);
lk_status lk_parse_choice(const lk_setting *setting, const char *text, int *out);
lk_status lk_check_range(const lk_setting *setting, double value);

#endif
