/* SIGUSR1, SIGTERM and SIGINT ask training to save and stop. */
#ifndef LK_LAUNCH_SIGNALS_H
#define LK_LAUNCH_SIGNALS_H

#include <lockstep/lockstep.h>

void catch_signals(void);

/* Passes on those that come from now on, and any that came before. NULL ends that. */
void pass_signals_to(lk_trainer *trainer);

#endif
