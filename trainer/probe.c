/* What a task learns from its model by specializing it for two small counts of samples. */
#include "trainer/task.h"

#include "ops/sequences.h"

#include <inttypes.h>
#include <string.h>

lk_step_size lk_probe_size(const lk_task *task, int probe) {
  lk_batch_share share = {0, task->probe_rows + probe, task->probe_rows + LK_PROBES};
  if (task->fixed_rows) share.rows = share.total = task->fixed_rows;
  return (lk_step_size){share, task->probe_extents[probe]};
}

/* Ragged inputs get the same row count only if their rows line up in the data. */
static lk_status choose_extents(lk_task *task, lk_arena *arena) {
  for (int probe = 0; probe < LK_PROBES; probe++) {
    lk_extent *extents = lk_arena_alloc(arena, (size_t)task->set_count, sizeof *extents);
    LK_ALLOCATED(extents);
    for (int i = 0; i < task->set_count; i++) {
      int twin = 0;
      while (twin < i && !lk_offsets_are_equal(task->sets[twin].offsets, task->sets[i].offsets))
        twin++;
      extents[i] = (lk_extent){11 + LK_PROBES * twin + probe, task->sets[i].longest};
    }
    task->probe_extents[probe] = extents;
  }
  return LK_OK;
}

lk_sequence_set *lk_find_sequences(const lk_task *task, const char *name, size_t length) {
  for (lk_sequence_set *set = task->sets; set < task->sets + task->set_count; set++)
    if (strlen(set->name) == length && strncmp(set->name, name, length) == 0) return set;
  return NULL;
}

static void note_length_needs(const lk_task *task, const lk_graph *probe) {
  for (int i = 0; i < probe->node_count; i++) {
    const lk_node *node = probe->nodes[i];
    if (node->op != &lk_op_pad_rows || node->attrs.start > 0) continue;
    const lk_node *input = lk_offsets_input(probe, node->inputs[1]);
    if (!input) continue;
    lk_sequence_set *set =
        lk_find_sequences(task, input->name, lk_sequences_name_length(input->name));
    lk_length_need need = node->attrs.start == LK_LONGEST ? LK_EXACT_LENGTH : LK_ROUNDED_LENGTH;
    if (set) set->need = LK_MAX(set->need, need);
  }
}

/* Axis 0 of an output holds the samples only if it grows with them. */
static lk_status check_dense_output(const lk_task *task, lk_graph *const *probes, int result) {
  int64_t rows = probes[0]->share.rows;
  lk_shape shape = lk_shape_of(probes[0], probes[0]->results[result].value);
  lk_shape larger = lk_shape_of(probes[1], probes[1]->results[result].value);
  lk_shape expected = shape;
  expected.dims[0] = shape.dims[0] / rows * probes[1]->share.rows;
  LK_REQUIRE(shape.rank > 0 && shape.dims[0] % rows == 0 && lk_shape_equal(&expected, &larger),
             "the output '%s' is %s for %" PRId64 " samples, but it must have them on axis 0%s",
             probes[0]->results[result].name, LK_SHOW(shape), rows,
             task->mode == LK_PREDICTING ? "" : "; if it is the loss itself, use --loss model");
  return LK_OK;
}

static lk_status check_outputs(lk_task *task, lk_graph *const *probes, lk_arena *arena) {
  const lk_graph *g = probes[0];
  const lk_samples *samples = lk_locate_samples(g);
  task->output_sets = (const lk_sequence_set **)lk_arena_alloc(
      arena, (size_t)task->model->result_count, sizeof(lk_sequence_set *));
  LK_ALLOCATED(samples && task->output_sets);
  if (lk_has_own_loss(task)) return LK_OK;
  for (int i = 0, output = 0; i < g->result_count; i++) {
    if (g->results[i].role != LK_FETCHED) continue;
    lk_samples where = samples[g->results[i].value];
    if (where.holds == LK_RAGGED_ROWS) {
      LK_REQUIRE(where.sequences && where.axis == 0 && where.step == 1,
                 "the rows of the ragged output '%s' are not those of an input: pad it",
                 g->results[i].name);
      task->output_sets[output] = lk_find_sequences(task, where.sequences, strlen(where.sequences));
    } else {
      LK_TRY(check_dense_output(task, probes, i));
    }
    output++;
  }
  return LK_OK;
}

/* Labels and predictions have one shape for all batches. */
static lk_status check_shorter_sequences(const lk_task *task, const lk_graph *probe) {
  lk_extent *extents = lk_arena_alloc(probe->arena, (size_t)task->set_count, sizeof *extents);
  LK_ALLOCATED(extents);
  bool any_differs = false;
  for (int i = 0; i < task->set_count; i++) {
    const lk_sequence_set *set = &task->sets[i];
    extents[i] = task->probe_extents[0][i];
    if (set->need != LK_ANY_LENGTH)
      extents[i].longest = LK_MAX(LK_MAX(set->longest * 2 / 3, set->shortest), 1);
    any_differs |= extents[i].longest != set->longest;
  }
  if (!any_differs) return LK_OK;
  lk_graph *shorter = NULL;
  LK_TRY(lk_build_forward(task, &(lk_step_size){probe->share, extents}, probe->arena, &shorter));
  for (int i = 0; i < probe->result_count; i++) {
    lk_shape shape = lk_shape_of(shorter, shorter->results[i].value);
    LK_REQUIRE(lk_shape_equal(&shape, &lk_info(probe, probe->results[i].value)->type.shape),
               "the shape of '%s' follows the batch's longest sequence: pad to a fixed length, or "
               "unpad it",
               probe->results[i].name);
  }
  return LK_OK;
}

static lk_status build_probes(const lk_task *task, lk_arena *scratch, lk_graph **probes) {
  for (int i = 0; i < LK_PROBES; i++) {
    lk_step_size size = lk_probe_size(task, i);
    LK_TRY(lk_build_forward(task, &size, scratch, &probes[i]));
  }
  return LK_OK;
}

static lk_status settle_mixing(lk_task *task, int replicas, lk_graph **probes, lk_arena *arena) {
  bool has_parts = task->parts > 1;
  lk_mixing_rules rules = {.is_loss = lk_has_own_loss(task),
                           .is_split = !task->settings->per_replica && (replicas > 1 || has_parts),
                           .has_parts = has_parts,
                           .has_fixed_rows = task->fixed_rows > 0};
  const lk_node *gatherer = NULL;
  LK_TRY(lk_gather_where_mixed(&task->model, probes, &rules, arena, &gatherer));
  if (gatherer) LK_TRY(build_probes(task, probes[0]->arena, probes));
  if (gatherer && task->mode == LK_TRAINING && !task->is_repeat)
    lk_notice("node '%s' mixes the samples of a batch or uses their count, so from there on every "
              "replica computes on the whole batch; --per-replica would keep each to its own",
              gatherer->name ? gatherer->name : gatherer->op->name);
  return lk_find_global_sums(task->model, probes[0], &rules, arena, &task->global_sums);
}

lk_status lk_probe_model(lk_task *task, int replicas, lk_arena *arena, lk_arena *scratch,
                         lk_graph **out) {
  lk_graph *probes[LK_PROBES];
  LK_TRY(choose_extents(task, arena));
  task->probe_rows = 2;
  lk_status status = build_probes(task, scratch, probes);
  /* Some need more, as one does that takes the best k of a batch. */
  if (status == LK_INVALID) {
    task->probe_rows = LK_MAX(LK_MIN(task->sampler.batch, task->sampler.samples), 2);
    status = build_probes(task, scratch, probes);
  }
  LK_TRY(status);
  note_length_needs(task, probes[0]);
  LK_TRY(check_outputs(task, probes, arena));
  LK_TRY(check_shorter_sequences(task, probes[0]));
  *out = probes[0];
  return settle_mixing(task, replicas, probes, arena);
}
