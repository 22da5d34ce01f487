/* Group and instance norm come as a layer norm between two reshapes, and then a scale and a bias.
 * Those reshapes would each copy a channels-last image. */
#include "executor/passes/patterns.h"

static lk_value raise_between_reshapes(lk_graph *g, const lk_node *after) {
  const lk_node *norm = lk_private_producer(g, after->inputs[0], &lk_op_layer_norm);
  const lk_node *before = norm ? lk_made_by(g, norm->inputs[0], &lk_op_reshape) : NULL;
  if (!before || norm->attrs.uncentred || norm->inputs[2] ||
      !lk_is_filled_with(g, norm->inputs[1], 1))
    return LK_NO_VALUE;
  lk_value x = before->inputs[0];
  const lk_type *type = &lk_info(g, x)->type;
  const lk_shape *rows = &lk_info(g, norm->inputs[0])->type.shape;
  lk_node draft = *after;
  lk_type result;
  if (type->dtype != LK_F32 || type->shape.rank < 3 || rows->rank != 3 || !lk_size_of(g, x) ||
      rows->dims[0] != type->shape.dims[0] || type->shape.dims[1] % rows->dims[1] != 0 ||
      after->op->infer(&draft, &lk_info(g, after->inputs[0])->type, &result) != LK_OK ||
      !lk_shape_equal(&result.shape, &type->shape))
    return LK_NO_VALUE;
  lk_node grouped = {.op = &lk_op_group_norm,
                     .name = norm->name,
                     .attrs = {.groups = (int)rows->dims[1], .epsilon = norm->attrs.epsilon},
                     .input_count = 2};
  return lk_emit_like(g, &grouped, (lk_value[]){x, lk_ones(g, type->shape.dims[1])});
}

/* Makes `vector`, which has one element or one per channel, the scale or the bias of a group norm
 * that has none. */
static lk_value raise_affine(lk_graph *g, lk_value normalized, lk_value vector, bool scales) {
  const lk_node *norm = lk_private_producer(g, normalized, &lk_op_group_norm);
  if (!norm || norm->inputs[2] || (scales && !lk_is_filled_with(g, norm->inputs[1], 1)))
    return LK_NO_VALUE;
  int64_t channels = lk_dim(g, normalized, 1);
  int rank = lk_rank_of(g, normalized);
  int64_t count = (int64_t)lk_size_of(g, vector);
  if (lk_rank_of(g, vector) > rank || lk_dim(g, vector, 1 - rank) != count || count > channels)
    return LK_NO_VALUE;
  lk_value inputs[] = {norm->inputs[0], norm->inputs[1], LK_NO_VALUE};
  inputs[scales ? 1 : 2] = lk_expand(g, lk_reshape(g, vector, LK_SHAPE(count)), LK_SHAPE(channels));
  return lk_emit_like(g, norm, inputs);
}

lk_value lk_raise_group_norm(lk_graph *g, const lk_node *node) {
  if (node->op == &lk_op_reshape) return raise_between_reshapes(g, node);
  if (node->op != &lk_op_mul && node->op != &lk_op_add) return LK_NO_VALUE;
  lk_value raised = LK_NO_VALUE;
  for (int side = 0; side < 2 && !raised; side++)
    raised = raise_affine(g, node->inputs[side], node->inputs[1 - side], node->op == &lk_op_mul);
  return raised;
}
