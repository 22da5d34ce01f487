#include "trainer/loss_scaler.h"

enum { CALM_STEPS_TO_GROW = 2000 };
static const double first_scale = 0x1p16;
static const double least_scale = 0x1p-16;
static const double largest_scale = 0x1p64;

lk_loss_scaler lk_loss_scaler_for(const lk_settings *settings) {
  bool is_on = settings->precision == LK_PRECISION_FP16;
  return (lk_loss_scaler){.is_on = is_on, .scale = is_on ? first_scale : 1};
}

lk_status lk_loss_scaler_adapt(lk_loss_scaler *scaler, bool overflowed) {
  if (overflowed) {
    scaler->scale /= 2;
    scaler->calm_steps = 0;
    scaler->skipped_steps++;
  } else if (scaler->is_on && ++scaler->calm_steps == CALM_STEPS_TO_GROW) {
    scaler->scale = LK_MIN(2 * scaler->scale, largest_scale);
    scaler->calm_steps = 0;
  }
  if (scaler->scale >= least_scale) return LK_OK;
  return lk_fail(LK_DIVERGED, "the gradients are not finite at any loss scale");
}

json_t *lk_loss_scaler_to_json(const lk_loss_scaler *scaler) {
  if (!scaler->is_on) return NULL;
  return json_pack("{s:f, s:I, s:I}", "scale", scaler->scale, "calm_steps",
                   (json_int_t)scaler->calm_steps, "skipped_steps",
                   (json_int_t)scaler->skipped_steps);
}

lk_status lk_loss_scaler_restore(lk_loss_scaler *scaler, json_t *stored) {
  if (!scaler->is_on) return LK_OK;
  json_int_t calm = 0;
  json_int_t skipped = 0;
  LK_REQUIRE(json_unpack(stored, "{s:F, s:I, s:I}", "scale", &scaler->scale, "calm_steps", &calm,
                         "skipped_steps", &skipped) == 0,
             "the checkpoint has no loss scale");
  scaler->calm_steps = calm;
  scaler->skipped_steps = skipped;
  return LK_OK;
}
