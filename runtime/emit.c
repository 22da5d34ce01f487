/* Checking a new node, and adding it, its expansion or its folded result. */
#include "runtime/graph.h"

#include <string.h>

/* Larger constants are left for the device to compute. */
enum { MAX_FOLDED_ELEMENTS = 1 << 26 };
enum { MAX_FOLDED_GIB = 4 };
enum { MAX_FIXED_OUTPUTS = 4 };

lk_status lk_node_context(lk_status status, const lk_node *node) {
  if (!node->name) return lk_context(status, "%s", node->op->name);
  return lk_context(status, "node '%s' (%s)", node->name, node->op->name);
}

static lk_status check_inputs(const lk_graph *g, const lk_node *node) {
  const lk_op_def *op = node->op;
  for (int i = 0; i < node->input_count; i++) {
    lk_value value = node->inputs[i];
    bool optional = lk_mask_has(op->optional_inputs, i);
    LK_REQUIRE(value != LK_NO_VALUE || optional, "input %d is missing", i);
    LK_REQUIRE(value >= 0 && value < g->value_count, "input %d is not a value of this graph", i);
  }
  return LK_OK;
}

/* `types` has room for the inputs' types, and gets the outputs' after them. */
static lk_status infer(const lk_graph *g, lk_node *node, lk_type *types) {
  lk_type *out = types + node->input_count;
  LK_TRY(check_inputs(g, node));
  bool ranks_known = true;
  for (int i = 0; i < node->input_count; i++) {
    types[i] = lk_info(g, node->inputs[i])->type;
    if (g->mixed && lk_is_half(types[i].dtype)) types[i].dtype = LK_F32;
    ranks_known &= types[i].shape.rank != LK_UNKNOWN;
  }
  if (!node->op->infer || !ranks_known) {
    for (int i = 0; i < node->output_count; i++)
      out[i] = (lk_type){.shape.rank = LK_UNKNOWN};
    return LK_OK;
  }
  LK_TRY(node->op->infer(node, types, out));
  for (int i = 0; i < node->output_count; i++)
    LK_TRY(lk_shape_check(&out[i].shape));
  return LK_OK;
}

lk_status lk_run_reference(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  if (node->op->reference) return node->op->reference(node, in, out);
  lk_view from = lk_dense_view(&in->type.shape, NULL);
  lk_view to = lk_dense_view(&out->type.shape, NULL);
  if (lk_size(out) && node->op->view(node, &in->type.shape, &out->type.shape, &from))
    lk_copy_strided(&out->type, out->data, &to, in->data, &from);
  return LK_OK;
}

static bool can_fold(const lk_graph *g, const lk_node *node, const lk_type *out) {
  if (!g->folding || (node->op->traits & (LK_LEAF | LK_EFFECT))) return false;
  if (node->op->traits & LK_COLLECTIVE && !g->is_alone) return false;
  for (int i = 0; i < node->input_count; i++)
    if (node->inputs[i] && !lk_made_by(g, node->inputs[i], &lk_op_constant)) return false;
  for (int i = 0; i < node->output_count; i++)
    if (lk_elements(&out[i].shape) > MAX_FOLDED_ELEMENTS) return false;
  return true;
}

static lk_status fold(lk_graph *g, const lk_node *node, const lk_type *types, lk_value *outputs) {
  size_t count = (size_t)node->input_count + (size_t)node->output_count;
  lk_tensor *in = lk_arena_alloc(g->arena, count, sizeof *in);
  LK_ALLOCATED(in);
  lk_tensor *out = in + node->input_count;
  for (int i = 0; i < node->input_count; i++)
    in[i] = lk_constant_of(g, node->inputs[i]);
  for (int i = 0; i < node->output_count; i++) {
    g->folded_bytes += lk_type_bytes(&types[i]);
    LK_REQUIRE(g->folded_bytes <= (size_t)MAX_FOLDED_GIB << 30,
               "the constants that the model computes come to more than %d GiB", MAX_FOLDED_GIB);
    out[i] = (lk_tensor){types[i], lk_arena_alloc(g->arena, lk_type_bytes(&types[i]), 1)};
    LK_ALLOCATED(out[i].data);
  }
  LK_TRY(lk_run_reference(node, in, out));
  lk_node *record = lk_arena_copy(g->arena, node, sizeof *node);
  LK_ALLOCATED(record);
  record->inputs =
      lk_arena_copy(g->arena, node->inputs, (size_t)node->input_count * sizeof(lk_value));
  LK_ALLOCATED(record->inputs);
  for (int i = 0; i < node->output_count; i++) {
    outputs[i] = lk_graph_add_constant(g, &out[i].type, out[i].data);
    if (outputs[i]) g->values[outputs[i]]->folded_from = record;
  }
  return LK_OK;
}

static lk_status add_node(lk_graph *g, lk_node *draft, lk_value *outputs) {
  const lk_op_def *op = draft->op;
  lk_type few[LK_MAX_FIXED_INPUTS + MAX_FIXED_OUTPUTS] = {0};
  size_t count = (size_t)draft->input_count + (size_t)draft->output_count;
  lk_type *types = count <= LK_COUNT(few) ? few : lk_arena_alloc(g->arena, count, sizeof *types);
  LK_ALLOCATED(types);
  LK_TRY(infer(g, draft, types));
  const lk_type *out = types + draft->input_count;

  bool folds = can_fold(g, draft, out);
  if (op->expand && (folds || (g->concrete && (op->traits & LK_SUGAR)))) {
    op->expand(g, draft, outputs);
    return LK_OK;
  }
  if (folds) return fold(g, draft, out, outputs);
  const lk_node *node = lk_graph_append(g, draft, out);
  for (int i = 0; node && i < node->output_count; i++)
    outputs[i] = node->outputs[i];
  return LK_OK;
}

void lk_emit_all(lk_graph *g, const lk_op_def *op, const lk_attrs *attrs, int input_count,
                 const lk_value *inputs, lk_value *outputs) {
  lk_node draft = {.op = op, .name = g->scope, .input_count = input_count};
  if (attrs) draft.attrs = *attrs;
  draft.output_count =
      op->output_count == LK_VARIADIC ? draft.attrs.output_count : op->output_count;
  draft.inputs = (lk_value *)inputs;
  for (int i = 0; i < draft.output_count; i++)
    outputs[i] = LK_NO_VALUE;
  if (g->status != LK_OK) return;

  lk_value padded[LK_MAX_FIXED_INPUTS] = {LK_NO_VALUE};
  if (op->input_count != LK_VARIADIC) {
    for (int i = 0; i < LK_MIN(input_count, op->input_count); i++)
      padded[i] = inputs[i];
    draft.inputs = padded;
    draft.input_count = op->input_count;
  }
  lk_graph_fail(g, lk_node_context(add_node(g, &draft, outputs), &draft));
  for (int i = 0; g->status != LK_OK && i < draft.output_count; i++)
    outputs[i] = LK_NO_VALUE;
}

lk_value lk_emit(lk_graph *g, const lk_op_def *op, const lk_attrs *attrs, int input_count,
                 const lk_value *inputs) {
  lk_value outputs[MAX_FIXED_OUTPUTS] = {LK_NO_VALUE};
  lk_emit_all(g, op, attrs, input_count, inputs, outputs);
  return outputs[0];
}

static lk_value known_as(const lk_graph *g, lk_value value) {
  return lk_made_by(g, value, &lk_op_constant) ? value : lk_info(g, value)->known;
}

/* Emits the node again on its inputs' constants, where it folds. */
static void evaluate(lk_graph *g, const lk_node *node) {
  lk_value *inputs =
      lk_graph_alloc(g, (size_t)node->input_count + (size_t)node->output_count, sizeof *inputs);
  if (!inputs || node->op->traits & LK_LEAF) return;
  for (int i = 0; i < node->input_count; i++) {
    inputs[i] = known_as(g, node->inputs[i]);
    if (node->inputs[i] && !inputs[i]) return;
  }
  lk_value *outputs = inputs + node->input_count;
  lk_emit_all(g, node->op, &node->attrs, node->input_count, inputs, outputs);
  for (int i = 0; i < node->output_count; i++)
    g->values[node->outputs[i]]->known = known_as(g, outputs[i]);
}

lk_tensor lk_evaluate_now(lk_graph *g, lk_value value) {
  const lk_node *producer = lk_info(g, value)->producer;
  if (!g->as_written || !producer) return lk_constant_of(g, value);
  bool *needed =
      known_as(g, value) ? NULL : lk_graph_alloc(g, (size_t)producer->place + 1, sizeof *needed);
  if (needed) needed[producer->place] = true;
  for (int place = producer->place; needed && place >= 0; place--) {
    const lk_node *node = g->nodes[place];
    for (int i = 0; needed[place] && i < node->input_count; i++)
      if (node->inputs[i] && !known_as(g, node->inputs[i]))
        needed[lk_info(g, node->inputs[i])->producer->place] = true;
  }
  for (int place = 0; needed && place <= producer->place; place++)
    if (needed[place]) evaluate(g, g->nodes[place]);
  return lk_constant_of(g, known_as(g, value));
}

static lk_status verify_node(const lk_graph *g, const lk_node *node, lk_arena *scratch) {
  size_t count = (size_t)node->input_count + (size_t)node->output_count;
  lk_type *types = lk_arena_alloc(scratch, count, sizeof *types);
  LK_ALLOCATED(types);
  lk_node again = *node;
  LK_TRY(infer(g, &again, types));
  for (int i = 0; i < node->input_count; i++) {
    const lk_node *producer = lk_info(g, node->inputs[i])->producer;
    LK_REQUIRE(!producer || producer->place < node->place, "input %d is used too early", i);
  }
  for (int i = 0; node->op->infer && i < node->output_count; i++) {
    const lk_type *want = &types[node->input_count + i];
    const lk_type *have = &lk_info(g, node->outputs[i])->type;
    bool restored = g->mixed && lk_is_float(want->dtype) && lk_is_float(have->dtype);
    LK_REQUIRE((restored || want->dtype == have->dtype) &&
                   lk_shape_equal(&want->shape, &have->shape),
               "output %d is %s%s, not %s%s", i, lk_dtype_name(have->dtype), LK_SHOW(have->shape),
               lk_dtype_name(want->dtype), LK_SHOW(want->shape));
  }
  return LK_OK;
}

lk_status lk_graph_verify(const lk_graph *graph) {
  lk_status status = lk_graph_status(graph);
  lk_arena scratch = {0};
  for (int i = 0; status == LK_OK && i < graph->node_count; i++)
    status = lk_node_context(verify_node(graph, graph->nodes[i], &scratch), graph->nodes[i]);
  lk_arena_free(&scratch);
  return status;
}
