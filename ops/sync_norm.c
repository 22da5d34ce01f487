/* Sync batch norm's sums for a frontend's own layer. They are laid out as batch_norm.c says. */
#include "collectives/reducer.h"
#include "ops/shared/layers.h"

#include <stdlib.h>

enum { MAX_CHANNELS = 1 << 28 };

static size_t values_per_channel(const lk_norm_input *input) {
  return input->outer * input->inner;
}

static lk_status check(const lk_norm_input *input, const lk_norm_statistics *statistics) {
  LK_REQUIRE(input->channels > 0 && input->channels <= MAX_CHANNELS,
             "batch norm takes 1 to 2^28 channels, and not %zu", input->channels);
  LK_REQUIRE(input->x || values_per_channel(input) == 0, "batch norm's input is missing");
  LK_REQUIRE(statistics->running_mean && statistics->running_var && statistics->mean &&
                 statistics->inverse_deviation,
             "an array of batch norm's statistics is missing");
  LK_REQUIRE(statistics->epsilon >= 0 && statistics->momentum >= 0 && statistics->momentum <= 1,
             "epsilon must not be negative, and momentum must be from 0 to 1");
  return LK_OK;
}

/* Sums, per channel, w and w * (x - centre) * factor. Forward takes x for w, and has no centre. */
static void add_up(const lk_norm_input *input, const float *w, const lk_norm_statistics *centred,
                   double *sums) {
  size_t channels = input->channels;
  for (size_t outer = 0; outer < input->outer; outer++) {
    for (size_t c = 0; c < channels; c++) {
      size_t begin = (outer * channels + c) * input->inner;
      double centre = centred ? centred->mean[c] : 0;
      double plain = 0;
      double product = 0;
      for (size_t i = begin; i < begin + input->inner; i++) {
        plain += w[i];
        product += w[i] * (input->x[i] - centre);
      }
      sums[c] += plain;
      sums[channels + c] += centred ? product * centred->inverse_deviation[c] : product;
    }
  }
  sums[2 * channels] = (double)values_per_channel(input);
}

/* `checked` is this process's verdict on its arguments. Free `*out` even if this fails. */
static lk_status sum_over_all(lk_reducer *reducer, lk_status checked, const lk_norm_input *input,
                              const float *w, const lk_norm_statistics *centred, double **out) {
  size_t count = 2 * input->channels + 1;
  *out = checked == LK_OK ? lk_calloc(count, sizeof **out) : NULL;
  if (checked == LK_OK && !*out) checked = lk_fail(LK_NO_MEMORY, "out of memory");
  LK_TRY(lk_world_agree(reducer->world, checked));
  LK_ALLOCATED(*out);
  LK_TRY(lk_world_require_same(reducer->world, input->channels, "batch norm's channels"));
  if (values_per_channel(input)) add_up(input, w, centred, *out);
  return reducer->comm->all_reduce(reducer->comm, *out, *out, count);
}

lk_status lk_sync_norm_forward(lk_reducer *reducer, const lk_norm_input *input,
                               lk_norm_statistics *statistics) {
  double *moments = NULL;
  lk_status status =
      sum_over_all(reducer, check(input, statistics), input, input->x, NULL, &moments);
  lk_norm_rule rule = {statistics->epsilon, statistics->momentum};
  for (size_t c = 0; status == LK_OK && c < input->channels; c++) {
    lk_channel_statistics channel = lk_channel_statistics_of(
        rule, moments, input->channels, c, statistics->running_mean[c], statistics->running_var[c]);
    statistics->mean[c] = (float)channel.mean;
    statistics->inverse_deviation[c] = (float)channel.inverse_deviation;
    statistics->inverse_count = channel.inverse_count;
    statistics->running_mean[c] = (float)channel.running_mean;
    statistics->running_var[c] = (float)channel.running_var;
  }
  free(moments);
  return status;
}

lk_status lk_sync_norm_backward(lk_reducer *reducer, const lk_norm_input *input,
                                const lk_norm_statistics *statistics, const float *dy,
                                float *dscale, float *dbias) {
  bool is_complete = dscale && dbias && (dy || values_per_channel(input) == 0);
  lk_status status = is_complete ? check(input, statistics)
                                 : lk_fail(LK_INVALID, "a gradient of batch norm is missing");
  double *sums = NULL;
  status = sum_over_all(reducer, status, input, dy, statistics, &sums);
  for (size_t c = 0; is_complete && status == LK_OK && c < input->channels; c++) {
    dbias[c] = (float)sums[c];
    dscale[c] = (float)sums[input->channels + c];
  }
  free(sums);
  return status;
}
