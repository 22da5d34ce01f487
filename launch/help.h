/* What the command says of itself. */
#ifndef LK_LAUNCH_HELP_H
#define LK_LAUNCH_HELP_H

#include "launch/options.h"

void print_overview(void);
void print_help(const verb *chosen);
void print_man_page(void);

/* "; did you mean ...?" if a verb, or an option of `chosen`, is close to `word`; otherwise where to
 * find help. `chosen` is NULL for a verb. The text lasts until the next call. */
const char *hint_for(const verb *chosen, const char *word);

#endif
