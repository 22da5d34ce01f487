/* The passes, in the order in which they run. Each replaces `*graph` by a verified graph in the
 * same arena, and drops the nodes that nothing depends on. */
#ifndef LK_EXECUTOR_PASSES_PASSES_H
#define LK_EXECUTOR_PASSES_PASSES_H

#include "collectives/comm.h"
#include "executor/buckets.h"
#include "ops/kernel.h"
#include "ops/shared/update.h"

/* An input's real type. With data, the input becomes a constant; in a model that runs as written,
 * only for the nodes whose shapes or attributes it decides. */
typedef struct lk_binding {
  const char *name;
  lk_tensor tensor;
  int64_t longest; /* For ragged rows and their offsets: the input keeps it in attrs.step. */
} lk_binding;

/* Binds the inputs, checks every shape again, expands sugar and folds constants. The result points
 * into `model` and the bindings' data. */
lk_status lk_specialize(const lk_graph *model, int binding_count, const lk_binding *bindings,
                        bool training, lk_arena *arena, lk_graph **out);

/* A value that is only repeated per sample, such as learned queries, shows no path from an input.
 * This finds the dropouts of such values by their growth in `doubled`, the same model specialized
 * for twice the rows, and marks them for lk_place_masks(). */
void lk_mark_growing_dropouts(lk_graph *graph, const lk_graph *doubled);

/* lk_sum_globally(), in mixing.h, comes here. */

/* Tells each dropout where its samples are. */
lk_status lk_place_masks(lk_graph **graph);

/* Keeps the spare rows of ragged activations out of their quantized ranges. */
lk_status lk_measure_real_rows(lk_graph *graph);

/* Matches the forward graph against the ops that have better kernels than their parts. */
lk_status lk_raise(lk_graph **graph);

/* Appends the gradients of the `count` values in `wanted`, given `seed` as the gradient of
 * `output`. One that `output` does not depend on is LK_NO_VALUE. This pass adds to the graph in
 * place. */
lk_status lk_differentiate(lk_graph *graph, lk_value output, lk_value seed, int count,
                           const lk_value *wanted, lk_value *gradients);

/* Replaces every node of `op` by its expansion. */
lk_status lk_expand_op(lk_graph **graph, const lk_op_def *op);

/* Turns the LK_MEASURED results into updates of their ranges. The moving sums change only if this
 * part of the batch ends the step. */
lk_status lk_update_ranges(lk_graph **graph, bool ends_step);

/* The least that a chunk of logits has. With 0 rows there are no chunks. */
typedef struct lk_chunking {
  int64_t rows, logits;
  int64_t class_multiple; /* If it is not 0, rows of logits are padded to a multiple of it. */
} lk_chunking;

/* Takes an output projection, its cross-entropy and their gradients a chunk of rows at a time. */
lk_status lk_chunk_logits(lk_graph **graph, lk_chunking least);

/* Has the gradient of a batch norm with a ReLU compute the mask again, where it has no residual. */
lk_status lk_rectify_norms(lk_graph **graph);

/* Moves biases and sums into the ops that produce their other operand. */
lk_status lk_fuse_epilogues(lk_graph **graph);

/* Makes one op of a run that sums the gradients of slices, or many shallow products. */
lk_status lk_join_long_sums(lk_graph **graph);

/* Packs once the right factor that several products of few rows share. */
lk_status lk_pack_shared_factors(lk_graph **graph, lk_panel_form form);

/* Stores activations in the layout's low type, and keeps statistics and gradients in fp32. */
lk_status lk_set_precision(lk_graph **graph, const lk_state_layout *layout);

/* Gives products the panels that the optimizer writes; see packings.h. */
lk_status lk_use_packed_weights(lk_graph **graph, const lk_state_layout *layout);

/* What one replica does with one part of a batch. */
typedef struct lk_duty {
  const lk_state_layout *layout;
  const lk_comm *comm;
  lk_update_rule rule;
  int64_t rows;     /* With 0 it adds zeros, and the graph's own row count does not matter. */
  bool accumulates; /* An earlier part has left gradients. */
  bool updates;     /* This is the batch's last part. */
  bool local_norms; /* Batch norm sees this replica's samples alone. */
  lk_chunking chunking;
  lk_panel_form panel_form;
  bool is_for_gpu; /* The backends have kernels for different fusions. */
  /* Per weight: lk_count_lookups() of the replica with the most samples. NULL if this is one. */
  const int64_t *lookups;
} lk_duty;

/* For each trained weight, how many rows its gradient is the sum of: one for each index that looks
 * it up on axis 0, and all of them for any other use. */
void lk_count_lookups(const lk_graph *step, int64_t *counts);

/* Turns the gradients of the tables that go by rows into lists, which are as long on every replica.
 * This pass comes right after differentiation. */
lk_status lk_keep_rows_apart(lk_graph **graph, const lk_duty *duty);

/* The name of the input that holds the optimizer's LK_UPDATE_FACTORS. */
#define LK_FACTORS_INPUT "lockstep.factors"
/* The name of the result that holds LK_UPDATE_SQUARES, if the rule skips an overflow. */
#define LK_SQUARES_RESULT "lockstep.squares"

/* Puts weights and gradients in their places, and adds the collectives and the update. */
lk_status lk_parallelize(lk_graph **graph, const lk_duty *duty);

/* Merges pointwise nodes into chains. */
lk_status lk_fuse_chains(lk_graph **graph);

/* Merges a chain into the reduction that alone reads it. A GPU has a kernel only for the sum of
 * the products of two values of one shape. */
lk_status lk_fuse_reductions(lk_graph **graph, bool only_products);

/* Gives every value its storage and strides, and adds a copy where a kernel needs other ones. */
lk_status lk_lay_out(lk_graph **graph);

/* Lets a product or convolution take batch norm's moments of its output, where `target` has a
 * kernel for that. This pass changes the graph in place. */
lk_status lk_fuse_moments(lk_graph *graph, lk_target *target);

#endif
