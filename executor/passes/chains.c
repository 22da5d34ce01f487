#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"
#include "ops/chain.h"

typedef struct draft {
  lk_chain chain;
  int input_count;
  lk_value inputs[LK_CHAIN_INPUTS];
} draft;

/* These return a register, or -1 if the chain is full. */
static int add_input(draft *chain, lk_value value) {
  for (int i = 0; i < chain->input_count; i++)
    if (chain->inputs[i] == value) return i;
  if (chain->input_count == LK_CHAIN_INPUTS) return -1;
  chain->inputs[chain->input_count] = value;
  return chain->input_count++;
}

/* `registers` holds the node's inputs. */
static int add_steps(draft *chain, const lk_node *node, const int *registers) {
  lk_chain steps = lk_chain_of(node);
  int first = chain->chain.step_count;
  for (int i = 0; i < node->input_count; i++)
    if (registers[i] < 0) return -1;
  if (first + steps.step_count > LK_CHAIN_STEPS) return -1;
  for (int s = 0; s < steps.step_count; s++) {
    struct lk_chain_step step = steps.steps[s];
    for (int k = 0; k < LK_FORMULA_OPERANDS; k++)
      step.operands[k] = step.operands[k] < LK_CHAIN_INPUTS ? registers[step.operands[k]]
                                                            : step.operands[k] + first;
    chain->chain.steps[chain->chain.step_count++] = step;
  }
  return LK_CHAIN_INPUTS + chain->chain.step_count - 1;
}

static int add_node(draft *chain, const lk_node *node) {
  int registers[LK_CHAIN_INPUTS] = {0};
  for (int i = 0; i < node->input_count; i++)
    registers[i] = add_input(chain, node->inputs[i]);
  return add_steps(chain, node, registers);
}

static lk_value emit_draft(lk_graph *g, const lk_op_def *op, lk_attrs attrs, const draft *chain) {
  lk_chain *payload = lk_graph_alloc(g, 1, sizeof *payload);
  if (payload) *payload = chain->chain;
  attrs.data = payload;
  attrs.bytes = sizeof *payload;
  return lk_emit(g, op, &attrs, chain->input_count, chain->inputs);
}

/* It is cheaper for each reader to compare again than to store and load the bools. */
static const lk_node *comparison_with_scalar(const lk_graph *g, lk_value value) {
  const lk_node *less = lk_made_by(g, value, &lk_op_less);
  for (int side = 0; less && side < 2; side++)
    if (lk_made_by(g, less->inputs[side], &lk_op_constant) &&
        lk_size_of(g, less->inputs[side]) == 1)
      return less;
  return NULL;
}

/* A producer that is broadcast stays apart, or it would be computed many times over. */
static lk_value merge(lk_graph *g, const lk_node *node, const lk_type *out) {
  draft chain = {0};
  int registers[LK_CHAIN_INPUTS] = {0};
  for (int i = 0; i < node->input_count; i++) {
    lk_value input = node->inputs[i];
    const lk_node *producer = lk_private_producer(g, input, NULL);
    if (!producer) producer = comparison_with_scalar(g, input);
    bool merges =
        producer && lk_can_chain(g, producer) && lk_size_of(g, input) == lk_elements(&out->shape);
    registers[i] = merges ? add_node(&chain, producer) : add_input(&chain, input);
  }
  if (chain.chain.step_count == 0 || add_steps(&chain, node, registers) < 0) return LK_NO_VALUE;
  return emit_draft(g, &lk_op_chain, (lk_attrs){.dtype = out->dtype}, &chain);
}

lk_status lk_fuse_chains(lk_graph **graph) {
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, *graph, (*graph)->arena));
  for (const lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    bool can_chain = lk_can_chain(rewrite.from, rewrite.old);
    if (can_chain)
      rewrite.outputs[0] = merge(rewrite.to, node, &lk_info(rewrite.from, node->outputs[0])->type);
    if (!can_chain || !rewrite.outputs[0]) lk_rewrite_keep(&rewrite);
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}

/* ---- Reductions ---- */

static lk_value reduce_unstored(lk_graph *g, const lk_node *node, lk_dtype dtype) {
  lk_attrs attrs = node->attrs;
  attrs.dtype = dtype;
  attrs.index = (int)lk_join_of(node);
  const lk_node *producer = lk_private_producer(g, node->inputs[0], NULL);
  if (!producer || !lk_can_chain(g, producer) || lk_size_of(g, node->inputs[0]) == 0 ||
      (dtype != LK_F32 && dtype != LK_BF16))
    return LK_NO_VALUE;
  for (int i = 0; i < producer->input_count; i++)
    if (lk_dtype_of(g, producer->inputs[i]) == LK_F16) return LK_NO_VALUE;
  draft chain = {0};
  add_node(&chain, producer);
  attrs.shape = lk_shape_of(g, node->inputs[0]);
  return emit_draft(g, &lk_op_reduce_chain, attrs, &chain);
}

static bool sums_products(const lk_graph *g, const lk_node *node) {
  const lk_node *product =
      node->op == &lk_op_sum ? lk_made_by(g, node->inputs[0], &lk_op_mul) : NULL;
  return product && lk_shape_equal(&lk_info(g, product->inputs[0])->type.shape,
                                   &lk_info(g, product->inputs[1])->type.shape);
}

lk_status lk_fuse_reductions(lk_graph **graph, bool only_products) {
  lk_rewrite rewrite;
  LK_TRY(lk_rewrite_begin(&rewrite, *graph, (*graph)->arena));
  for (const lk_node *node; (node = lk_rewrite_next(&rewrite));) {
    bool reduces = node->op == &lk_op_sum || node->op == &lk_op_max || node->op == &lk_op_product;
    if (only_products) reduces = sums_products(rewrite.to, node);
    if (reduces)
      rewrite.outputs[0] =
          reduce_unstored(rewrite.to, node, lk_dtype_of(rewrite.from, node->outputs[0]));
    if (!reduces || !rewrite.outputs[0]) lk_rewrite_keep(&rewrite);
  }
  lk_rewrite_keep_results(&rewrite);
  return lk_rewrite_end(&rewrite, graph);
}
