/* Composes a model, its loss and their gradients into the graph of one step. */
#include "trainer/task.h"

#include "executor/passes/passes.h"
#include "ops/ops.h"

#include <inttypes.h>
#include <string.h>

static lk_binding binding_of(const lk_task *task, const lk_feed *feed, const lk_step_size *size) {
  lk_binding binding = {feed->name, {feed->type, NULL}};
  int64_t *rows = &binding.tensor.type.shape.dims[0];
  *rows = size->share.rows;
  if (!feed->set) return binding;
  lk_extent extent = size->extents[feed->set - task->sets];
  *rows = feed->array == feed->set->offsets ? *rows + 1 : extent.rows;
  binding.longest = extent.longest;
  return binding;
}

lk_status lk_check_fixed_rows(const lk_task *task, int64_t rows) {
  LK_REQUIRE(!task->fixed_rows || rows == task->fixed_rows,
             "the model was exported for batches of exactly %" PRId64
             ", but a replica would get %" PRId64
             ": export it with a dynamic axis 0, or choose --batch and a sample count that give "
             "each replica that many",
             task->fixed_rows, rows);
  return LK_OK;
}

static lk_status specialize(const lk_task *task, lk_graph model, const lk_step_size *size,
                            lk_arena *arena, lk_graph **out) {
  LK_TRY(lk_check_fixed_rows(task, size->share.rows));
  lk_binding *bindings = lk_arena_alloc(arena, (size_t)task->input_count, sizeof *bindings);
  LK_ALLOCATED(bindings);
  for (int i = 0; i < task->input_count; i++)
    bindings[i] = binding_of(task, &task->inputs[i], size);
  model.share = size->share;
  return lk_specialize(&model, task->input_count, bindings, task->mode == LK_TRAINING, arena, out);
}

lk_status lk_build_forward(const lk_task *task, const lk_step_size *size, lk_arena *arena,
                           lk_graph **out) {
  return specialize(task, *task->model, size, arena, out);
}

/* Updates of running statistics and a frontend's fetches come before the model's output. */
static lk_value first_output(const lk_graph *forward) {
  return forward->results[forward->result_count - 1].value;
}

static int class_axis(int rank) {
  return rank >= 4 ? 1 : rank - 1;
}

/* The samples, or for a ragged output its rows. */
static int64_t labelled_rows(const lk_task *task, const lk_graph *forward) {
  return task->output_sets[0] ? lk_dim(forward, first_output(forward), 0) : forward->share.rows;
}

lk_status lk_targets_of(const lk_task *task, const lk_graph *forward, lk_targets *out) {
  int64_t rows = labelled_rows(task, forward);
  lk_value output = first_output(forward);
  const lk_type *type = &lk_info(forward, output)->type;
  LK_REQUIRE(type->dtype == LK_F32, "the loss needs a float32 output, not %s",
             lk_dtype_name(type->dtype));
  *out = (lk_targets){.shape = type->shape};
  if (task->settings->loss == LK_MODEL_LOSS) {
    LK_REQUIRE(lk_elements(&type->shape) == 1, "--loss model needs a scalar first output, not %s",
               LK_SHOW(type->shape));
    out->shape = LK_SHAPE(1);
    return LK_OK;
  }
  LK_REQUIRE(!task->output_sets[0] || task->settings->loss == LK_CROSS_ENTROPY,
             "only cross-entropy takes a ragged output: pool or pad it");
  out->shape.dims[0] /= rows;
  if (task->settings->loss == LK_CROSS_ENTROPY) {
    int axis = class_axis(type->shape.rank);
    LK_REQUIRE(axis > 0 && type->shape.dims[axis] > 1,
               "cross-entropy needs an output with two classes or more, but it is %s for %" PRId64
               " samples: try --loss bce or mse",
               LK_SHOW(type->shape), rows);
    out->classes = (size_t)type->shape.dims[axis];
    for (out->shape.rank--; axis < out->shape.rank; axis++)
      out->shape.dims[axis] = out->shape.dims[axis + 1];
  }
  if (out->shape.dims[0] == 1) {
    out->shape.rank--;
    for (int axis = 0; axis < out->shape.rank; axis++)
      out->shape.dims[axis] = out->shape.dims[axis + 1];
  }
  return LK_OK;
}

static void fetch(lk_graph *g, const char *name, lk_value value) {
  lk_graph_add_result(g, (lk_result){.value = value, .name = name});
}

/* Replaces the model's output by the terms of the loss, and for scoring classes, the hits. */
static void add_terms(const lk_task *task, lk_graph *g) {
  int64_t rows = labelled_rows(task, g);
  const lk_settings *settings = task->settings;
  lk_value output = first_output(g);
  g->result_count--;
  lk_graph_scope(g, "loss");
  if (settings->loss == LK_MODEL_LOSS) {
    /* Each sample counts as one target, so the replicas' losses are weighted by their rows. */
    fetch(g, LK_LOSS_RESULT, lk_scale(g, output, (double)rows));
    return;
  }
  bool by_class = settings->loss == LK_CROSS_ENTROPY;
  lk_value labels = lk_input(g, LK_LABEL_INPUT, by_class ? LK_I64 : LK_F32,
                             LK_SHAPE(rows, (int64_t)task->targets));
  if (!by_class) {
    labels = lk_reshape(g, labels, lk_shape_of(g, output));
    fetch(
        g, LK_LOSS_RESULT,
        (settings->loss == LK_MSE ? lk_squared_error : lk_binary_cross_entropy)(g, output, labels));
    return;
  }
  int rank = lk_rank_of(g, output);
  lk_value logits = lk_flatten(g, lk_move_axis(g, output, class_axis(rank), -1), rank - 1);
  labels = lk_reshape(g, labels, LK_SHAPE(LK_UNKNOWN));
  if (task->mode == LK_SCORING)
    fetch(g, LK_HITS_RESULT, lk_emit(g, &lk_op_is_top_class, NULL, LK_INPUTS(logits, labels)));
  fetch(g, LK_LOSS_RESULT, lk_cross_entropy(g, logits, labels, settings->label_smoothing));
}

/* The seed is 1 / the global count of terms, so the replicas' gradients just add up. */
static lk_status add_gradients(lk_graph *g, const lk_fetches *fetches) {
  lk_value loss = first_output(g);
  lk_value *weights = lk_graph_alloc(g, (size_t)g->weight_count, 2 * sizeof *weights);
  LK_ALLOCATED(weights);
  lk_value *gradients = weights + g->weight_count;
  for (int i = 0; i < g->node_count; i++) {
    const lk_node *node = g->nodes[i];
    if (node->op == &lk_op_weight && g->weights[node->attrs.index].trainable)
      weights[node->attrs.index] = node->outputs[0];
  }
  lk_value seed = lk_input(g, LK_LOSS_SCALE_INPUT, LK_F32, (lk_shape){0});
  LK_TRY(lk_differentiate(g, loss, seed, g->weight_count, weights, gradients));
  for (int i = 0; i < g->weight_count; i++)
    if (gradients[i])
      lk_graph_add_result(g, (lk_result){.value = gradients[i], .role = LK_GRADIENT, .weight = i});
  for (int i = 0; fetches && i < fetches->count; i++) {
    int weight = fetches->items[i].gradient_of;
    if (weight >= 0 && gradients[weight]) fetch(g, fetches->items[i].name, gradients[weight]);
  }
  return lk_graph_status(g);
}

static lk_status mark_dropouts(const lk_task *task, const lk_graph *model, lk_graph *forward,
                               lk_step_size size) {
  if (forward->random_streams == 0 || task->fixed_rows) return LK_OK;
  lk_arena scratch = {0};
  lk_graph *doubled = NULL;
  size.share = (lk_batch_share){0, 2 * size.share.rows, 2 * size.share.total};
  lk_status status = specialize(task, *model, &size, &scratch, &doubled);
  if (status == LK_OK) lk_mark_growing_dropouts(forward, doubled);
  lk_arena_free(&scratch);
  /* A model that cannot take twice the rows has nothing that grows with them. */
  return status == LK_INVALID ? LK_OK : status;
}

static bool is_term(const lk_result *result) {
  return result->role == LK_FETCHED &&
         (strcmp(result->name, LK_LOSS_RESULT) == 0 || strcmp(result->name, LK_HITS_RESULT) == 0);
}

lk_status lk_build_step(const lk_task *task, const lk_step_size *size, lk_arena *arena,
                        lk_graph **out) {
  lk_graph model = *task->model;
  if (task->fetches) LK_TRY(lk_add_fetched_values(task->fetches, task->source, &model, arena));
  LK_TRY(specialize(task, model, size, arena, out));
  LK_TRY(mark_dropouts(task, &model, *out, *size));
  LK_TRY(lk_sum_globally(out, task->model, task->global_sums));
  LK_TRY(lk_place_masks(out));
  if (task->set_count) LK_TRY(lk_measure_real_rows(*out));
  if (task->mode != LK_PREDICTING) add_terms(task, *out);
  LK_TRY(lk_raise(out));
  lk_graph *g = *out;
  lk_graph_scope(g, "loss");
  for (int i = 0; task->mode != LK_PREDICTING && i < g->result_count; i++)
    if (is_term(&g->results[i]))
      g->results[i].value = lk_reduce_sum(g, g->results[i].value, 0, NULL, false);
  return task->mode == LK_TRAINING ? add_gradients(g, task->fetches) : lk_graph_status(g);
}
