#include "trainer/settings_table.h"

#include <float.h>

enum {
  TRAIN = LK_IN_TRAIN,
  SCORING = TRAIN | LK_IN_EVAL,
  RUNNING = SCORING | LK_IN_PREDICT,
  TRAIN_LAYOUT = TRAIN | LK_IN_RESUME,
  LAYOUT = RUNNING | LK_IN_RESUME,
};

#define AT(field) offsetof(lk_settings, field)
#define MANY 0x1p53
#define BELOW_ONE (1 - DBL_EPSILON)

// clang-format off
const lk_setting lk_setting_table[] = {
    {{"loss", "cross-entropy|mse|bce|model", "on the first output (default cross-entropy)", SCORING},
     LK_CHOICE, AT(loss)},
    {{"label-smoothing", "X", "for cross-entropy (default 0)", SCORING},
     LK_NUMBER, AT(label_smoothing), 0, 1},
    {{"optimizer", "sgd|adam|adamw", "(default adamw)", TRAIN},
     LK_CHOICE, AT(optimizer)},
    {{"lr", "X", "learning rate (default 0.001)", TRAIN},
     LK_NUMBER, AT(lr), 0, FLT_MAX},
    {{"momentum", "X", "for sgd (default 0)", TRAIN},
     LK_NUMBER, AT(momentum), 0, 1},
    {{"nesterov", NULL, "for sgd with momentum", TRAIN},
     LK_SWITCH, AT(nesterov)},
    {{"weight-decay", "X", "(default 0.01 for adamw, else 0)", TRAIN},
     LK_NUMBER, AT(weight_decay), 0, FLT_MAX},
    {{"no-decay", "GLOB", "parameters without weight decay; may be repeated", TRAIN},
     LK_PATTERNS, AT(no_decay)},
    {{"betas", "A,B", "for adam and adamw (default 0.9,0.999)", TRAIN},
     LK_PAIR, AT(betas), 0, BELOW_ONE},
    {{"eps", "X", "for adam and adamw (default 1e-8)", TRAIN},
     LK_NUMBER, AT(eps), 1e-37, FLT_MAX},
    {{"clip-norm", "X", "limit on the global gradient's norm (default 0: none)", TRAIN},
     LK_NUMBER, AT(clip_norm), 0, FLT_MAX},
    {{"schedule", "constant|cosine|linear|step", "of the learning rate (default constant)", TRAIN},
     LK_CHOICE, AT(schedule)},
    {{"warmup", "STEPS", "linear rise before the schedule (default 0)", TRAIN},
     LK_INTEGER, AT(warmup), 0, MANY},
    {{"step-size", "STEPS", "between the step schedule's drops", TRAIN},
     LK_INTEGER, AT(step_size), 1, MANY},
    {{"gamma", "X", "factor of each of those drops (default 0.1)", TRAIN},
     LK_NUMBER, AT(gamma), 0, FLT_MAX},
    {{"batch", "N", "samples per step, over all ranks (default 32)", RUNNING},
     LK_INTEGER, AT(batch), 1, INT32_MAX},
    {{"accumulate", "K", "run each batch in K parts (default 1)", RUNNING},
     LK_INTEGER, AT(accumulate), 1, 1 << 20},
    {{"steps", "N", "length of the whole run", TRAIN_LAYOUT},
     LK_INTEGER, AT(steps), 1, MANY},
    {{"epochs", "N", "the same in passes over the data (default 1)", TRAIN_LAYOUT},
     LK_INTEGER, AT(epochs), 1, INT32_MAX},
    {{"seed", "N", "for the sample order and dropout (default 0)", TRAIN},
     LK_INTEGER, AT(seed), 0, 0x1p63},
    {{"no-shuffle", NULL, "take the samples in order", TRAIN},
     LK_SWITCH, AT(no_shuffle)},
    {{"precision", "fp32|bf16|fp16|auto", "auto is bf16 where the hardware has it (default fp32)", RUNNING},
     LK_CHOICE, AT(precision)},
    {{"quantize", "none|int8", "train for an export with int8 weights and activations (default none)", TRAIN},
     LK_CHOICE, AT(quantize)},
    {{"weights", "FILE", "start from the tensors in this safetensors file", TRAIN},
     LK_FILE, AT(weights)},
    {{"freeze", "GLOB", "parameters to leave as they are; may be repeated", TRAIN},
     LK_PATTERNS, AT(freeze)},
    {{"as-exported", NULL, "train an export that was made for inference", TRAIN},
     LK_SWITCH, AT(as_exported)},
    {{"no-sync-bn", NULL, "batch norm sees one replica's samples", TRAIN},
     LK_SWITCH, AT(no_sync_bn)},
    {{"per-replica", NULL, "accept a model that mixes a batch's samples", RUNNING},
     LK_SWITCH, AT(per_replica)},
    {{"device", "auto|cpu|cuda", "auto takes a GPU if there is one (default auto)", LAYOUT},
     LK_CHOICE, AT(device)},
    {{"tf32", NULL, "on a GPU, fp32 products may round their operands to TF32", LAYOUT},
     LK_SWITCH, AT(tf32)},
    {{"nondeterministic", NULL, "on a GPU, allow faster kernels that give up exact resume", LAYOUT},
     LK_SWITCH, AT(nondeterministic)},
    {{"replicas", "N", "per process (default 1)", LAYOUT},
     LK_INTEGER, AT(replicas), 1, 1024},
    {{"threads", "N", "per replica (default 0: its share of the cores)", LAYOUT},
     LK_INTEGER, AT(threads), 0, 1024},
    {{"strategy", "reduce|all-reduce", "each replica updates its share, or all (default reduce)", TRAIN_LAYOUT},
     LK_CHOICE, AT(strategy)},
    {{"bucket-mb", "N", "MiB of gradients per collective; 0 fuses none (default 25)", TRAIN_LAYOUT},
     LK_NUMBER, AT(bucket_mb), 0, 1 << 20},
    {{"gradient-wire", "fp32|bf16", "type in which gradients cross the network (default fp32)", TRAIN_LAYOUT},
     LK_CHOICE, AT(gradient_wire)},
    {{"timeout", "SECONDS", "longest wait for a silent or stalled rank (default 60)", LAYOUT},
     LK_NUMBER, AT(timeout), 0.1, 1e9},
    {{"checkpoint-every", "STEPS", "0 writes none (default: every 5 minutes, and at the end)", TRAIN_LAYOUT},
     LK_INTEGER, AT(checkpoint_every), 0, MANY},
    {{"keep", "N", "newest checkpoints to keep (default 3)", TRAIN_LAYOUT},
     LK_INTEGER, AT(keep), 1, MANY},
    {{"eval-every", "STEPS", "(default 0: at the end only)", TRAIN_LAYOUT},
     LK_INTEGER, AT(eval_every), 0, MANY},
    {{"stop-after", "STEP", "save at this step and stop, the schedule unchanged", TRAIN_LAYOUT},
     LK_INTEGER, AT(stop_after), 1, MANY, .is_passing = true},
    {{"resume", NULL, "go on if the folder holds a run, and start if not", TRAIN},
     LK_SWITCH, AT(resume), .is_passing = true},
};
// clang-format on

const int lk_setting_count = LK_COUNT(lk_setting_table);
_Static_assert(LK_COUNT(lk_setting_table) <= 64, "lk_settings.given has a bit per setting");

const lk_settings lk_default_settings = {
    .optimizer = LK_ADAMW,
    .lr = 1e-3,
    .weight_decay = LK_UNDECIDED,
    .betas = {0.9, 0.999},
    .eps = 1e-8,
    .gamma = 0.1,
    .batch = 32,
    .accumulate = 1,
    .replicas = 1,
    .bucket_mb = 25,
    .timeout = LK_DEFAULT_TIMEOUT,
    .checkpoint_every = LK_UNDECIDED,
    .keep = 3,
};

const lk_setting_info *lk_setting_at(int index) {
  return index >= 0 && index < lk_setting_count ? &lk_setting_table[index].info : NULL;
}
