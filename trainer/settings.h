#ifndef LK_TRAINER_SETTINGS_H
#define LK_TRAINER_SETTINGS_H

#include "checkpoint/json.h"

#include <limits.h>
#include <lockstep/settings.h>
#include <lockstep/world.h>

/* Each in the order of its setting's choices. */
enum { LK_CROSS_ENTROPY, LK_MSE, LK_BCE, LK_MODEL_LOSS };
enum { LK_SGD, LK_ADAM, LK_ADAMW };
enum { LK_CONSTANT_RATE, LK_COSINE_RATE, LK_LINEAR_RATE, LK_STEP_RATE };
enum { LK_PRECISION_FP32, LK_PRECISION_BF16, LK_PRECISION_FP16, LK_PRECISION_AUTO };
enum { LK_LIKE_IMAGENET, LK_UNIT_RANGE, LK_SIGNED_RANGE };
enum { LK_AUGMENT_FLIP = 1, LK_AUGMENT_CROP = 2 }; /* Bits. */
enum { LK_QUANTIZE_NONE, LK_QUANTIZE_INT8 };
enum { LK_DEVICE_AUTO, LK_DEVICE_CPU, LK_DEVICE_CUDA };
enum { LK_WIRE_FP32, LK_WIRE_BF16 };
enum { LK_STRATEGY_REDUCE, LK_STRATEGY_ALL_REDUCE };

/* A default that depends on something else. */
enum { LK_UNDECIDED = -1 };

/* Plain data, so it can be copied. The table in settings.c describes each field. */
struct lk_settings {
  uint64_t given; /* A bit per setting. */
  int loss, optimizer, schedule, precision, quantize, device, strategy, gradient_wire;
  int normalize, augment;
  int64_t context, image_size;
  double label_smoothing, lr, momentum, weight_decay, betas[2], eps, clip_norm, gamma, bucket_mb,
      timeout;
  int64_t warmup, step_size, batch, accumulate, steps, epochs, seed;
  int64_t replicas, threads, checkpoint_every, keep, stop_after, eval_every;
  bool nesterov, no_shuffle, as_exported, no_sync_bn, per_replica, tf32, nondeterministic, resume;
  char no_decay[PATH_MAX], freeze[PATH_MAX]; /* Patterns, one per line. */
  char weights[PATH_MAX], trace[PATH_MAX];
  int64_t ranks, hosts; /* Of the job that an inspection describes. */
  double memory_limit;  /* In MiB. */
  bool tensorboard;
  bool uses_gpus; /* What `device` comes to on this machine. */
};

/* A copy of `settings`, or the defaults for NULL. */
lk_settings lk_settings_or_defaults(const lk_settings *settings);
bool lk_settings_given(const lk_settings *settings, const char *name);

/* Decides the defaults that depend on other settings or on the hardware, and refuses those that
 * contradict each other. */
lk_status lk_settings_resolve(lk_settings *settings);

/* The type in which resolved settings store activations. */
lk_dtype lk_low_dtype(const lk_settings *settings);

/* What a run stores. NULL without memory, or if a text is not UTF-8. */
json_t *lk_settings_to_json(const lk_settings *settings);

/* Takes from `stored` what is not given. With `must_match`, a given one that
 * may not change on a resume must equal the stored one. */
lk_status lk_settings_inherit(lk_settings *settings, const json_t *stored, bool must_match);

/* Collective. Names a rank and a setting that differs from rank 0's. */
lk_status lk_settings_compare(lk_world *world, const lk_settings *settings);

/* The learning rate of step `index`, counted from 0, in a run of `total` steps. */
double lk_scheduled_rate(const lk_settings *settings, int64_t index, int64_t total);

#endif
