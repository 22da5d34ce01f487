/* Mixed precision. Kernels compute in fp32 whatever they read, so this decides storage alone: an
 * output is low if an input is, unless its op or its destination needs fp32. */
#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"

typedef struct precision {
  lk_rewrite rewrite;
  lk_dtype low;
  bool *wanted_full; /* Per old value. */
  lk_value *casts;   /* Per old value: the same in the other type, once something has needed it. */
} precision;

/* Results are fp32, and so is whatever flows only into one without being summed in between. */
static void find_full_values(precision *pass) {
  const lk_graph *g = pass->rewrite.from;
  const int *readers = pass->rewrite.readers;
  for (int i = 0; i < g->result_count; i++)
    pass->wanted_full[g->results[i].value] = readers[g->results[i].value] == 1;
  for (int i = g->node_count - 1; i >= 0; i--) {
    const lk_node *node = g->nodes[i];
    if (!pass->wanted_full[node->outputs[0]]) continue;
    for (int k = 0; k < node->input_count; k++) {
      bool passes = node->op->traits & (LK_POINTWISE | LK_ONE_DTYPE) ||
                    (k > 0 && k == node->op->addend_input);
      if (passes && readers[node->inputs[k]] == 1) pass->wanted_full[node->inputs[k]] = true;
    }
  }
}

static bool is_fp32_or_low(const precision *pass, lk_value value) {
  lk_dtype dtype = lk_dtype_of(pass->rewrite.to, value);
  return dtype == LK_F32 || dtype == pass->low;
}

static void convert_input(precision *pass, int input, lk_dtype dtype) {
  lk_value *value = &pass->rewrite.node.inputs[input];
  if (!is_fp32_or_low(pass, *value) || lk_dtype_of(pass->rewrite.to, *value) == dtype) return;
  lk_value *cast = &pass->casts[pass->rewrite.old->inputs[input]];
  if (!*cast) *cast = lk_cast(pass->rewrite.to, *value, dtype);
  *value = *cast;
}

static lk_dtype output_dtype(const precision *pass, int output, bool reads_low) {
  const lk_node *node = &pass->rewrite.node;
  bool copies_one = node->op->traits & LK_ONE_DTYPE && node->op->input_count != LK_VARIADIC;
  bool wanted_full = pass->wanted_full[node->outputs[output]] && !copies_one;
  return reads_low && !wanted_full && !lk_mask_has(node->op->full_outputs, output) ? pass->low
                                                                                   : LK_F32;
}

static void convert_node(precision *pass) {
  lk_rewrite *rewrite = &pass->rewrite;
  const lk_node *node = &rewrite->node;
  const lk_op_def *op = node->op;
  bool reads_low = false;
  for (int k = 0; k < node->input_count; k++) {
    if (lk_mask_has(op->low_inputs, k)) convert_input(pass, k, pass->low);
    if (lk_mask_has(op->full_inputs, k)) convert_input(pass, k, LK_F32);
    reads_low |= lk_dtype_of(rewrite->to, node->inputs[k]) == pass->low;
  }
  lk_dtype first = output_dtype(pass, 0, reads_low);
  if (op->addend_input) convert_input(pass, op->addend_input, first);
  for (int k = 0; op->traits & LK_ONE_DTYPE && k < node->input_count; k++)
    convert_input(pass, k, first);

  lk_rewrite_keep(rewrite);
  for (int i = 0; rewrite->to->status == LK_OK && i < node->output_count; i++) {
    lk_dtype *dtype = &rewrite->to->values[rewrite->outputs[i]]->type.dtype;
    if (*dtype == LK_F32) *dtype = output_dtype(pass, i, reads_low);
  }
}

lk_status lk_set_precision(lk_graph **graph, const lk_state_layout *layout) {
  if (layout->low == LK_F32) return LK_OK;
  lk_arena *arena = (*graph)->arena;
  precision pass = {
      .low = layout->low,
      .wanted_full = lk_arena_alloc(arena, (size_t)(*graph)->value_count, sizeof(bool)),
      .casts = lk_arena_alloc(arena, (size_t)(*graph)->value_count, sizeof(lk_value))};
  LK_ALLOCATED(pass.wanted_full && pass.casts);
  LK_TRY(lk_rewrite_begin(&pass.rewrite, *graph, arena));
  lk_graph *g = pass.rewrite.to;
  g->mixed = true;
  find_full_values(&pass);
  for (lk_node *node; (node = lk_rewrite_next(&pass.rewrite));) {
    if (node->op == &lk_op_weight) node->attrs.dtype = lk_weight_dtype(layout, node->attrs.index);
    convert_node(&pass);
  }
  lk_rewrite_keep_results(&pass.rewrite);
  for (int i = 0; i < g->result_count; i++) {
    lk_value value = g->results[i].value;
    if (g->results[i].role == LK_FETCHED && lk_dtype_of(g, value) == pass.low)
      g->results[i].value = lk_cast(g, value, LK_F32);
  }
  return lk_rewrite_end(&pass.rewrite, graph);
}
