/* Moves the activations' ranges towards this step's largest magnitudes. All of them cross the
 * replicas in one collective per part of the batch. */
#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"
#include "executor/passes/samples.h"
#include "ops/quantize.h"
#include "ops/sequences.h"
#include "runtime/file.h"

typedef struct ranging {
  lk_rewrite rewrite;
  int *first_result, *next_result; /* Lists of LK_MEASURED results per old value, from 1. */
  lk_value *ranges, *peaks;        /* Per weight. */
} ranging;

/* Right after the value is made, so that it lives no longer for this. */
static void measure(const ranging *pass, lk_value old, lk_value value) {
  lk_graph *g = pass->rewrite.to;
  for (int number = pass->first_result[old]; number; number = pass->next_result[number]) {
    lk_value *peak = &pass->peaks[pass->rewrite.from->results[number - 1].weight];
    lk_value own = lk_size_of(g, value) ? lk_reduce_max(g, lk_abs(g, value), 0, NULL, true)
                                        : lk_number(g, value, 0);
    own = lk_reshape(g, own, LK_SHAPE(1, 1));
    *peak = *peak ? lk_maximum(g, *peak, own) : own;
  }
}

static lk_value column(lk_graph *g, lk_value ranges, int entry) {
  return lk_slice(g, ranges, 1, entry, entry + 1, 1);
}

/* Both have a row per range. */
static lk_value next_ranges(lk_graph *g, lk_value ranges, lk_value peaks, bool ends_step) {
  lk_value columns[LK_RANGE_SIZE];
  for (int entry = 0; entry < LK_RANGE_SIZE; entry++)
    columns[entry] = column(g, ranges, entry);
  lk_value *peak = &columns[LK_RANGE_PEAK];
  *peak = lk_maximum(g, *peak, lk_all_reduce(g, peaks, LK_MAXIMUM));
  if (ends_step) {
    lk_value one = lk_number(g, ranges, 1);
    columns[LK_RANGE_SUM] = lk_add(g, lk_scale(g, columns[LK_RANGE_SUM], LK_RANGE_DECAY), *peak);
    columns[LK_RANGE_STEPS] = lk_add(g, lk_scale(g, columns[LK_RANGE_STEPS], LK_RANGE_DECAY), one);
    *peak = lk_zeros_like(g, *peak);
  }
  return lk_concat(g, LK_RANGE_SIZE, columns, 1);
}

static void add_updates(const ranging *pass, bool ends_step) {
  lk_graph *g = pass->rewrite.to;
  lk_value *ranges = lk_graph_alloc(g, (size_t)g->weight_count, 2 * sizeof *ranges);
  if (!ranges) return;
  lk_value *peaks = ranges + g->weight_count;
  int count = 0;
  for (int weight = 0; weight < g->weight_count; weight++) {
    if (!pass->peaks[weight]) continue;
    ranges[count] = lk_reshape(g, pass->ranges[weight], LK_SHAPE(1, LK_RANGE_SIZE));
    peaks[count++] = pass->peaks[weight];
  }
  lk_value all = lk_concat(g, count, ranges, 0);
  all = next_ranges(g, all, lk_concat(g, count, peaks, 0), ends_step);
  for (int weight = 0, row = 0; weight < g->weight_count; weight++) {
    if (!pass->peaks[weight]) continue;
    lk_value next = lk_reshape(g, lk_slice(g, all, 0, row, row + 1, 1), LK_SHAPE(LK_RANGE_SIZE));
    lk_graph_add_result(g, (lk_result){.value = next, .role = LK_UPDATE, .weight = weight});
    row++;
  }
}

static lk_status rewrite_ranges(ranging *pass, bool ends_step, lk_graph **graph) {
  lk_rewrite *rewrite = &pass->rewrite;
  for (const lk_node *node; (node = lk_rewrite_next(rewrite));) {
    lk_rewrite_keep(rewrite);
    if (node->op == &lk_op_weight) pass->ranges[node->attrs.index] = rewrite->outputs[0];
    for (int i = 0; i < node->output_count; i++)
      measure(pass, node->outputs[i], rewrite->outputs[i]);
  }
  lk_graph *g = rewrite->to;
  lk_graph_scope(g, "ranges");
  add_updates(pass, ends_step);
  for (int i = 0; i < rewrite->from->result_count; i++) {
    lk_result result = rewrite->from->results[i];
    result.value = rewrite->map[result.value];
    if (result.role != LK_MEASURED) lk_graph_add_result(g, result);
  }
  return lk_rewrite_end(rewrite, graph);
}

lk_status lk_update_ranges(lk_graph **graph, bool ends_step) {
  const lk_graph *from = *graph;
  lk_arena *arena = from->arena;
  ranging pass = {.first_result = lk_arena_alloc(arena, (size_t)from->value_count, sizeof(int)),
                  .next_result = lk_arena_alloc(arena, (size_t)from->result_count + 1, sizeof(int)),
                  .ranges = lk_arena_alloc(arena, (size_t)from->weight_count, sizeof(lk_value)),
                  .peaks = lk_arena_alloc(arena, (size_t)from->weight_count, sizeof(lk_value))};
  LK_ALLOCATED(pass.first_result && pass.next_result && pass.ranges && pass.peaks);
  bool measures = false;
  for (int i = 0; i < from->result_count; i++) {
    if (from->results[i].role != LK_MEASURED) continue;
    pass.next_result[i + 1] = pass.first_result[from->results[i].value];
    pass.first_result[from->results[i].value] = i + 1;
    measures = true;
  }
  if (!measures) return LK_OK;
  LK_TRY(lk_rewrite_begin(&pass.rewrite, from, arena));
  return rewrite_ranges(&pass, ends_step, graph);
}

lk_status lk_measure_real_rows(lk_graph *graph) {
  const lk_samples *known = lk_locate_samples(graph);
  LK_ALLOCATED(known);
  for (int i = 0; i < graph->result_count; i++) {
    lk_result *result = &graph->results[i];
    lk_samples where = known[result->value];
    if (result->role != LK_MEASURED || where.holds != LK_RAGGED_ROWS || !where.sequences) continue;
    if (lk_dim(graph, result->value, where.axis) != where.count) continue;
    lk_value offsets = lk_integer_input(
        graph, lk_path_of("%s" LK_OFFSETS_ENDING, where.sequences).text, graph->share.rows + 1);
    lk_value sizes = lk_abs(graph, lk_move_axis(graph, result->value, where.axis, 0));
    result->value =
        lk_emit(graph, &lk_op_pool_rows, &(lk_attrs){.largest = true}, LK_INPUTS(sizes, offsets));
  }
  return lk_graph_status(graph);
}
