#include "trainer/settings.h"

#include <math.h>

double lk_scheduled_rate(const lk_settings *settings, int64_t index, int64_t total) {
  if (index < settings->warmup)
    return settings->lr * (double)(index + 1) / (double)settings->warmup;
  int64_t done = index - settings->warmup;
  double progress = (double)done / (double)(total - settings->warmup);
  switch (settings->schedule) {
  case LK_COSINE_RATE:
    return settings->lr * (1 + cos(M_PI * progress)) / 2;
  case LK_LINEAR_RATE:
    return settings->lr * (1 - progress);
  case LK_STEP_RATE: {
    int64_t drops = done / settings->step_size;
    return settings->lr * pow(settings->gamma, (double)drops);
  }
  default:
    return settings->lr;
  }
}
