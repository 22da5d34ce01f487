/* Settings go by the names of the command's options, without the dashes in front. */
#ifndef LOCKSTEP_SETTINGS_H
#define LOCKSTEP_SETTINGS_H

#include <lockstep/status.h>
#include <lockstep/types.h>

typedef struct lk_settings lk_settings;

/* The caller owns `*out` and frees it with lk_settings_destroy(), which accepts NULL. */
LK_API LK_MUST_USE lk_status lk_settings_create(lk_settings **out);
LK_API void lk_settings_destroy(lk_settings *settings);

/* lk_settings_set(s, "lr", "3e-4"). A switch takes NULL, "true" or "false". A pattern adds to
 * those given before. Fails with LK_INVALID on an unknown name or a value out of range. */
LK_API LK_MUST_USE lk_status lk_settings_set(lk_settings *settings, const char *name,
                                             const char *value);

/* Where a setting has an effect. */
enum { LK_IN_TRAIN = 1, LK_IN_RESUME = 2, LK_IN_EVAL = 4, LK_IN_PREDICT = 8, LK_IN_INSPECT = 16 };

typedef struct lk_setting_info {
  const char *name;
  const char *argument; /* NULL for a switch. */
  const char *help;
  unsigned uses;
} lk_setting_info;

/* Lists the settings, from index 0 until it returns NULL. */
LK_API const lk_setting_info *lk_setting_at(int index);

#endif
