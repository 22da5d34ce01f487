/* Dynamic loss scaling, which keeps fp16's small gradients from rounding to zero. It follows
 * PyTorch's GradScaler. In other precisions the scale stays 1. */
#ifndef LK_TRAINER_LOSS_SCALER_H
#define LK_TRAINER_LOSS_SCALER_H

#include "trainer/settings.h"

typedef struct lk_loss_scaler {
  bool is_on;
  double scale;
  int64_t calm_steps;    /* Since the scale last changed. */
  int64_t skipped_steps; /* In the whole run. */
} lk_loss_scaler;

lk_loss_scaler lk_loss_scaler_for(const lk_settings *settings);

/* Takes a step's verdict. Fails with LK_DIVERGED once no scale helps. */
lk_status lk_loss_scaler_adapt(lk_loss_scaler *scaler, bool overflowed);

/* NULL if it is off, or without memory. */
json_t *lk_loss_scaler_to_json(const lk_loss_scaler *scaler);
lk_status lk_loss_scaler_restore(lk_loss_scaler *scaler, json_t *stored);

#endif
