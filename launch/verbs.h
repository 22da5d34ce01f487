#ifndef LK_LAUNCH_VERBS_H
#define LK_LAUNCH_VERBS_H

#include "launch/options.h"

/* Up to one with no name. */
extern const verb verbs[];

#endif
