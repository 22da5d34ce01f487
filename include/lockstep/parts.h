/* For a frontend with its own autograd: the fused all-reduce, sync batch norm's statistics and
 * checkpoints, each by itself. All arrays are in the host's memory. Calls are collective, unless
 * they say otherwise: see world.h. The world must outlive a reducer or a store. */
#ifndef LOCKSTEP_PARTS_H
#define LOCKSTEP_PARTS_H

#include <lockstep/world.h>

/* ---- Sums over the processes ---- */

typedef struct lk_reducer lk_reducer;

/* Tensors are packed into buckets of `bucket_bytes`, where 0 means 1 MiB, and each process reserves
 * three. Free `*out` with lk_reducer_destroy(), which is not collective, and accepts NULL. */
LK_API LK_MUST_USE lk_status lk_reducer_create(lk_world *world, size_t bucket_bytes,
                                               lk_reducer **out);
LK_API void lk_reducer_destroy(lk_reducer *reducer);

typedef struct lk_float_array {
  float *values;
  size_t count;
} lk_float_array;

/* Replaces each tensor by the sum over all processes of `weight` times their own. For gradients of
 * a mean loss, `weight` is this process's share of the samples; with 0, its values are not read.
 * All get the same bits, which depend on the layout and never on timing. Fails with LK_INVALID, and
 * changes nothing, unless all give tensors of the same sizes. */
LK_API LK_MUST_USE lk_status lk_reducer_sum(lk_reducer *reducer, int count,
                                            const lk_float_array *tensors, double weight);

typedef struct lk_sum_timing {
  double seconds, mpi_seconds; /* Of one lk_reducer_sum(), and of one MPI_Allreduce(). */
} lk_sum_timing;

/* Checks both ways of summing `count` floats in place, and then times them in turns. It gives the
 * median round of the slowest process. The world must have two processes or more. */
LK_API LK_MUST_USE lk_status lk_reducer_time(lk_reducer *reducer, size_t count, lk_sum_timing *out);

/* ---- Sync batch norm ---- */

/* One process's input, as [outer, channels, inner]: that is [N, C, H * W] for NCHW images, and
 * [N * H * W, C, 1] for NHWC. Processes may differ in `outer` and `inner`, and may have no values.
 */
typedef struct lk_norm_input {
  const float *x;
  size_t outer, channels, inner;
} lk_norm_input;

/* A layer's statistics, in arrays of one value per channel that the caller owns. */
typedef struct lk_norm_statistics {
  double momentum, epsilon;          /* 0.1 and 1e-5 in PyTorch. */
  float *running_mean, *running_var; /* Moved towards the global batch's. */
  float *mean, *inverse_deviation;   /* Set: x_hat = (x - mean) * inverse_deviation. */
  double inverse_count;              /* Set: 1 / the global batch's values per channel. */
} lk_norm_statistics;

/* If the global batch has under two values per channel, the running statistics stand in for its
 * own and stay as they are, and `inverse_count` is 0. */
LK_API LK_MUST_USE lk_status lk_sync_norm_forward(lk_reducer *reducer, const lk_norm_input *input,
                                                  lk_norm_statistics *statistics);

/* `dy` is shaped like x, and is the gradient of the global batch's loss by scale * x_hat + bias.
 * Gives the sums per channel of dy * x_hat and of dy, over all processes. They are the gradients of
 * the scale and the bias, so those need no lk_reducer_sum(). The input's gradient is
 * scale * inverse_deviation * (dy - (dbias + x_hat * dscale) * inverse_count). */
LK_API LK_MUST_USE lk_status lk_sync_norm_backward(lk_reducer *reducer, const lk_norm_input *input,
                                                   const lk_norm_statistics *statistics,
                                                   const float *dy, float *dscale, float *dbias);

/* ---- Checkpoints ---- */

typedef struct lk_store lk_store;

typedef struct lk_named_array {
  const char *name;
  lk_dtype dtype;
  lk_shape shape;
  void *elements;
} lk_named_array;

/* Opens a folder on rank 0's host that keeps the newest `keep` checkpoints, and locks other jobs
 * out of it. It checks the newest against its checksums, and passes over damaged ones with a
 * notice. A folder that has only damaged ones is refused. Free `*out` with lk_store_close(), which
 * is not collective, and accepts NULL. */
LK_API LK_MUST_USE lk_status lk_store_open(lk_world *world, const char *folder, int keep,
                                           lk_store **out);
LK_API void lk_store_close(lk_store *store);

/* Fills the arrays, on every process, from the newest whole checkpoint, and gives its step. Each
 * must be in it with that dtype and shape, or none is filled. With no checkpoint, the step is 0 and
 * the arrays stay as they are. */
LK_API LK_MUST_USE lk_status lk_store_restore(lk_store *store, int count,
                                              const lk_named_array *arrays, int64_t *step);

/* Returns when the checkpoint is whole on the disk. `step` must be past the newest whole one's.
 * Arrays that differ between processes are refused, since any number of them may restore it. */
LK_API LK_MUST_USE lk_status lk_store_save(lk_store *store, int64_t step, int count,
                                           const lk_named_array *arrays);

#endif
