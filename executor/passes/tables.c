/* A table that is only looked up has a gradient of zeros, but for one row per lookup. This pass
 * keeps it as those rows and their indices. */
#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"

/* Takes the last term off a sum of whole gradients, and leaves the rest in `*sum`. */
static lk_value next_term(const lk_graph *g, lk_value *sum) {
  lk_value term = *sum;
  const lk_node *add = lk_made_by(g, term, &lk_op_add);
  bool splits = add && lk_shape_equal(&lk_info(g, add->inputs[0])->type.shape,
                                      &lk_info(g, add->inputs[1])->type.shape);
  *sum = splits ? add->inputs[0] : LK_NO_VALUE;
  return splits ? add->inputs[1] : term;
}

static const lk_node *lookup_behind(const lk_graph *g, lk_value term) {
  const lk_node *node = lk_made_by(g, term, &lk_op_scatter_add);
  return node && node->attrs.axis == 0 && !node->inputs[node->op->addend_input] ? node : NULL;
}

void lk_count_lookups(const lk_graph *step, int64_t *counts) {
  for (const lk_result *result = step->results; result < step->results + step->result_count;
       result++) {
    if (result->role != LK_GRADIENT) continue;
    counts[result->weight] = 0;
    for (lk_value rest = result->value; rest;) {
      lk_value term = next_term(step, &rest);
      const lk_node *lookup = lookup_behind(step, term);
      counts[result->weight] +=
          lookup ? (int64_t)lk_size_of(step, lookup->inputs[1]) : lk_dim(step, term, 0);
    }
  }
}

/* A term that comes from no lookup touches every row. */
static lk_value indices_of(lk_graph *g, lk_value term) {
  const lk_node *lookup = lookup_behind(g, term);
  if (!lookup) return lk_positions(g, LK_I64, lk_dim(g, term, 0), 1);
  lk_shape list = LK_SHAPE((int64_t)lk_size_of(g, lookup->inputs[1]));
  return lk_cast(g, lk_reshape(g, lookup->inputs[1], list), LK_I64);
}

/* The list is filled up to `length` with zeros for row 0. */
static lk_status add_row_results(lk_graph *g, lk_result dense, int64_t length) {
  const lk_shape *table = &g->weights[dense.weight].shape;
  int64_t width = (int64_t)lk_span(table, 1, table->rank);
  size_t most = 1;
  for (lk_value rest = dense.value; rest; most++)
    next_term(g, &rest);
  lk_value *rows = lk_arena_alloc(g->arena, most, 2 * sizeof *rows);
  LK_ALLOCATED(rows);
  lk_value *indices = rows + most;
  int count = 0;
  for (lk_value rest = dense.value; rest;) {
    lk_value term = next_term(g, &rest);
    const lk_node *lookup = lookup_behind(g, term);
    indices[count] = indices_of(g, term);
    int64_t own = lk_dim(g, indices[count], 0);
    rows[count] = lk_reshape(g, lookup ? lookup->inputs[0] : term, LK_SHAPE(own, width));
    length -= own;
    count += own > 0;
  }
  if (length < 0)
    return lk_fail(LK_UNSUPPORTED, "'%s' is looked up more often for fewer samples",
                   g->weights[dense.weight].name);
  if (length > 0) {
    indices[count] = lk_filled(g, LK_I64, LK_SHAPE(length), 0);
    rows[count++] = lk_filled(g, LK_F32, LK_SHAPE(length, width), 0);
  }
  lk_value all_indices = count > 1 ? lk_concat(g, count, indices, 0) : indices[0];
  lk_value all_rows = count > 1 ? lk_concat(g, count, rows, 0) : rows[0];
  lk_graph_add_result(g, (lk_result){all_indices, LK_ROW_INDICES, .weight = dense.weight});
  lk_graph_add_result(g, (lk_result){all_rows, LK_ROW_GRADIENTS, .weight = dense.weight});
  return LK_OK;
}

lk_status lk_keep_rows_apart(lk_graph **graph, const lk_duty *duty) {
  if (duty->layout->bytes[LK_TABLE_GRADIENTS] == 0) return LK_OK;
  const lk_graph *from = *graph;
  int64_t *own = lk_arena_alloc(from->arena, (size_t)from->weight_count, sizeof *own);
  LK_ALLOCATED(own);
  lk_count_lookups(from, own);
  const int64_t *lengths = duty->lookups ? duty->lookups : own;

  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, from, from->arena));
  while (lk_rewrite_next(&rewrite))
    lk_rewrite_keep(&rewrite);
  LK_TRY(lk_graph_status(rewrite.to));
  for (int i = 0; i < from->result_count; i++) {
    lk_result result = from->results[i];
    result.value = rewrite.map[result.value];
    if (result.role == LK_GRADIENT && lk_goes_by_rows(duty->layout, result.weight)) {
      LK_TRY(add_row_results(rewrite.to, result, LK_MAX(lengths[result.weight], 1)));
    } else {
      lk_graph_add_result(rewrite.to, result);
    }
  }
  return lk_rewrite_end(&rewrite, graph);
}
