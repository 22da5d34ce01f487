#include "executor/passes/passes.h"

#include "executor/passes/rewrite.h"

typedef struct placing {
  lk_rewrite rewrite;
  lk_value *copies; /* Per old value: its latest copy, which forward and backward can share. */
} placing;

static lk_view view_for(const lk_shape *shape, lk_layout layout, bool is_output) {
  if (layout == LK_CHANNELS_LAST) return lk_channels_last_view(shape);
  int order[LK_MAX_RANK] = {0, 1, 2, 3, 4, 5, 6, 7};
  if (layout == LK_HEADS && is_output) {
    order[1] = 2;
    order[2] = 1;
  }
  return lk_dense_view(shape, order);
}

static bool is_matrix(const lk_value_info *info, int row_axis, int column_axis) {
  const int64_t *dims = info->type.shape.dims;
  const int64_t *strides = info->view.strides;
  return (dims[column_axis] == 1 || strides[column_axis] == 1) &&
         (dims[row_axis] == 1 || strides[row_axis] >= dims[column_axis]);
}

/* `exact` is the view that a copy would get. */
static bool suits(const lk_value_info *info, lk_layout layout, const lk_view *exact) {
  int last = info->type.shape.rank - 1;
  switch (layout) {
  case LK_ANY_STRIDES:
    return true;
  case LK_DENSE:
    return lk_view_is_dense(&info->type.shape, &info->view);
  case LK_MATRICES:
    return is_matrix(info, last - 1, last) || is_matrix(info, last, last - 1);
  case LK_HEADS:
    return is_matrix(info, last - 1, last);
  default:
    return lk_same_strides(&info->type.shape, &info->view, exact);
  }
}

static void give_storage(lk_graph *g, lk_value value, lk_view view) {
  if (g->status != LK_OK) return;
  g->values[value]->storage = value;
  g->values[value]->view = view;
}

/* The old value `old` in the new graph, copied if it does not suit `layout`. */
static lk_value arranged(placing *pass, lk_value old, lk_layout layout, lk_view exact) {
  lk_graph *g = pass->rewrite.to;
  lk_value value = pass->rewrite.map[old];
  if (!value || suits(lk_info(g, value), layout, &exact)) return value;
  lk_value *copy = &pass->copies[old];
  if (*copy && suits(lk_info(g, *copy), layout, &exact)) return *copy;
  *copy = lk_emit(g, &lk_op_copy, NULL, LK_INPUTS(value));
  if (*copy) g->values[*copy]->type.dtype = lk_dtype_of(g, value);
  give_storage(g, *copy, exact);
  return *copy;
}

static lk_value arranged_as(placing *pass, lk_value old, lk_layout layout) {
  return arranged(pass, old, layout,
                  view_for(&lk_info(pass->rewrite.from, old)->type.shape, layout, false));
}

static size_t distinct_elements(const lk_value_info *info) {
  size_t count = 1;
  for (int axis = 0; axis < info->type.shape.rank; axis++)
    if (info->view.strides[axis]) count *= (size_t)info->type.shape.dims[axis];
  return count;
}

/* The order of the largest input that repeats nothing, so that channels-last spreads. */
static lk_view view_like_inputs(const lk_graph *g, const lk_node *node, const lk_shape *shape) {
  const lk_value_info *best = NULL;
  for (int i = 0; i < node->input_count; i++) {
    const lk_value_info *info = lk_info(g, node->inputs[i]);
    size_t count = distinct_elements(info);
    bool fits = node->inputs[i] && info->type.shape.rank == shape->rank &&
                count == lk_elements(&info->type.shape);
    if (node->op->traits & LK_POINTWISE) fits &= count == lk_elements(shape);
    if (fits && (!best || count > distinct_elements(best))) best = info;
  }
  int order[LK_MAX_RANK];
  if (best) lk_view_order(shape, &best->view, order);
  return lk_dense_view(shape, best ? order : NULL);
}

static lk_view output_view(const lk_rewrite *rewrite, int output) {
  const lk_node *node = &rewrite->node;
  const lk_shape *shape = &lk_info(rewrite->from, node->outputs[output])->type.shape;
  if (shape->rank != lk_rank_of(rewrite->from, node->outputs[0])) return lk_dense_view(shape, NULL);
  if (node->op->output_layout == LK_ANY_STRIDES) return view_like_inputs(rewrite->to, node, shape);
  return view_for(shape, node->op->output_layout, true);
}

static lk_layout input_layout(const lk_op_def *op, int input) {
  if (input > 0 && input == op->addend_input) return LK_LIKE_OUTPUT;
  return op->input_layouts[op->input_count == LK_VARIADIC ? 0 : input];
}

static void place_kernel(placing *pass) {
  lk_rewrite *rewrite = &pass->rewrite;
  lk_node *node = &rewrite->node;
  const lk_value *old = rewrite->old->inputs;
  for (int i = 0; i < node->input_count; i++)
    if (input_layout(node->op, i) != LK_LIKE_OUTPUT)
      node->inputs[i] = arranged_as(pass, old[i], input_layout(node->op, i));
  lk_view first = node->output_count ? output_view(rewrite, 0) : (lk_view){0};
  for (int i = 0; i < node->input_count; i++)
    if (input_layout(node->op, i) == LK_LIKE_OUTPUT)
      node->inputs[i] = arranged(pass, old[i], LK_LIKE_OUTPUT, first);
  lk_rewrite_keep(rewrite);
  for (int i = 0; i < node->output_count; i++)
    give_storage(rewrite->to, rewrite->outputs[i], i ? output_view(rewrite, i) : first);
}

static void place_view(placing *pass) {
  lk_rewrite *rewrite = &pass->rewrite;
  lk_node *node = &rewrite->node;
  const lk_shape *in = &lk_info(rewrite->from, rewrite->old->inputs[0])->type.shape;
  const lk_shape *out = &lk_info(rewrite->from, node->outputs[0])->type.shape;
  lk_view view = lk_info(rewrite->to, node->inputs[0])->view;
  if (lk_elements(out) == 0) {
    view = lk_dense_view(out, NULL);
  } else if (!node->op->view(node, in, out, &view)) {
    node->inputs[0] = arranged_as(pass, rewrite->old->inputs[0], LK_ROW_MAJOR);
    view = lk_dense_view(out, NULL);
  }
  lk_rewrite_keep(rewrite);
  if (rewrite->to->status != LK_OK) return;
  lk_value_info *info = rewrite->to->values[rewrite->outputs[0]];
  info->storage = lk_info(rewrite->to, node->inputs[0])->storage;
  info->view = view;
}

lk_status lk_lay_out(lk_graph **graph) {
  const lk_graph *from = *graph;
  placing pass = {.copies =
                      lk_arena_alloc(from->arena, (size_t)from->value_count, sizeof(lk_value))};
  LK_ALLOCATED(pass.copies);
  LK_TRY(lk_rewrite_begin(&pass.rewrite, from, from->arena));
  for (const lk_node *node; (node = lk_rewrite_next(&pass.rewrite));) {
    if (node->op->view) {
      place_view(&pass);
    } else {
      place_kernel(&pass);
    }
  }
  for (int i = 0; i < from->result_count; i++) {
    lk_result result = from->results[i];
    result.value = arranged_as(&pass, result.value, LK_ROW_MAJOR);
    lk_graph_add_result(pass.rewrite.to, result);
  }
  return lk_rewrite_end(&pass.rewrite, graph);
}
