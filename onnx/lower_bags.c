/* PyTorch writes an embedding bag as a Loop with a trip per sample, whose body is
 *
 *   reduce(table[ids[starts[i]:ends[i]]] * weights[starts[i]:ends[i], None], axis=0)
 *
 * with or without the weights. Unrolled, that would be slow and would seem to mix samples. */
#include "onnx/body.h"
#include "onnx/builders.h"

#include <lockstep/sequences.h>

/* All of them come from outside the loop. */
typedef struct bag {
  lk_value table, ids, weights, starts, ends;
  lk_pooling pooling;
} bag;

/* The node within that makes `name`, if it is of `type` and has at least `inputs` inputs. */
static const Pb__Node *maker_of(const lk_body *body, const char *name, const char *type,
                                size_t inputs) {
  for (size_t i = 0; i < body->proto->n_nodes; i++) {
    const Pb__Node *node = body->proto->nodes[i];
    if (strcmp(node->outputs[0], name) != 0) continue;
    bool fits = lk_is_standard_domain(node->domain) && strcmp(node->op_type, type) == 0;
    return fits && node->n_inputs >= inputs ? node : NULL;
  }
  return NULL;
}

static bool is_number(const lk_body *body, const char *name, double number) {
  lk_tensor constant = lk_constant_of(body->call->g, lk_body_value(body, name));
  return constant.data && lk_size(&constant) == 1 && lk_get(&constant, 0) == number;
}

static bool has_only_axis(const lk_body *body, const Pb__Node *node, int axis) {
  const Pb__Attribute *axes = lk_find_attribute(node, "axes");
  if (axes) return axes->n_integers == 1 && axes->integers[0] == axis;
  return node->n_inputs == 2 && is_number(body, node->inputs[1], axis);
}

static lk_value outer_value(const lk_body *body, const char *name, int rank) {
  lk_value value = lk_body_value(body, name);
  return value && lk_rank_of(body->call->g, value) == rank ? value : LK_NO_VALUE;
}

/* The vector whose entry for this trip is the slice bound `name`. */
static lk_value bounds_behind(const lk_body *body, const char *name) {
  const Pb__Node *lift = maker_of(body, name, "Unsqueeze", 1);
  const Pb__Node *pick = lift ? maker_of(body, lift->inputs[0], "Gather", 2) : NULL;
  if (!pick || strcmp(pick->inputs[1], body->proto->inputs[0]->name) != 0) return LK_NO_VALUE;
  return outer_value(body, pick->inputs[0], 1);
}

/* The vector that `name` is this trip's run of. All runs must have the same bounds. */
static lk_value vector_behind(const lk_body *body, const char *name, bag *found) {
  const Pb__Node *slice = maker_of(body, name, "Slice", 3);
  if (!slice || (slice->n_inputs > 4 && !is_number(body, slice->inputs[4], 1))) return LK_NO_VALUE;
  lk_value starts = bounds_behind(body, slice->inputs[1]);
  lk_value ends = bounds_behind(body, slice->inputs[2]);
  if (!starts || !ends || (found->starts && (starts != found->starts || ends != found->ends)))
    return LK_NO_VALUE;
  found->starts = starts;
  found->ends = ends;
  return outer_value(body, slice->inputs[0], 1);
}

static bool always_goes_on(const lk_body *body) {
  const char *name = body->proto->outputs[0]->name;
  const Pb__Node *copy = maker_of(body, name, "Cast", 1);
  if (!copy) copy = maker_of(body, name, "Identity", 1);
  if (copy) name = copy->inputs[0];
  return is_number(body, name, 1) || strcmp(name, body->proto->inputs[1]->name) == 0;
}

static bool find_bag(const lk_body *body, bag *found) {
  const char *result = body->proto->outputs[1]->name;
  const Pb__Node *mean = maker_of(body, result, "ReduceMean", 1);
  const Pb__Node *largest = maker_of(body, result, "ReduceMax", 1);
  const Pb__Node *reduce = mean ? mean : largest;
  if (!reduce) reduce = maker_of(body, result, "ReduceSum", 1);
  if (!reduce || !has_only_axis(body, reduce, 0) || lk_integer_attribute(reduce, "keepdims", 1))
    return false;
  if (mean) found->pooling = LK_POOL_MEAN;
  if (largest) found->pooling = LK_POOL_MAX;

  const Pb__Node *product = maker_of(body, reduce->inputs[0], "Mul", 2);
  const Pb__Node *column = product ? maker_of(body, product->inputs[1], "Unsqueeze", 1) : NULL;
  if (column && has_only_axis(body, column, 1))
    found->weights = vector_behind(body, column->inputs[0], found);
  const Pb__Node *lookup =
      maker_of(body, (found->weights ? product : reduce)->inputs[0], "Gather", 2);
  if (!lookup || lk_integer_attribute(lookup, "axis", 0) != 0) return false;
  found->table = outer_value(body, lookup->inputs[0], 2);
  found->ids = vector_behind(body, lookup->inputs[1], found);
  return found->table && found->ids && always_goes_on(body);
}

/* Whether the bags cut all of the ids into runs of one length, as those of a 2-D input do. */
static bool are_even(const lk_graph *g, const bag *found, int64_t bags) {
  lk_tensor starts = lk_constant_of(g, found->starts);
  lk_tensor ends = lk_constant_of(g, found->ends);
  int64_t ids = lk_dim(g, found->ids, 0);
  bool even = starts.data && ends.data && ids > 0 && ids % bags == 0 &&
              LK_MIN(lk_size(&starts), lk_size(&ends)) >= (size_t)bags &&
              (!found->weights || lk_dim(g, found->weights, 0) == ids);
  for (int64_t i = 0; even && i < bags; i++)
    even = lk_get_integer(&starts, (size_t)i) == ids / bags * i &&
           lk_get_integer(&ends, (size_t)i) == ids / bags * (i + 1);
  return even;
}

/* Whether each bag ends where the next starts, so that `starts` are a ragged tensor's offsets. */
static bool are_offsets(const lk_graph *g, const bag *found, int64_t bags) {
  const lk_node *rest = lk_made_by(g, found->ends, &lk_op_slice);
  return rest && rest->inputs[0] == found->starts && rest->attrs.start == 1 &&
         rest->attrs.step == 1 && lk_dim(g, found->starts, 0) == bags + 1;
}

/* Offsets without the last would be read as one bag too many. */
static lk_status check_last_offset(const lk_graph *g, const bag *found) {
  const lk_node *join = lk_made_by(g, found->starts, &lk_op_concat);
  if (!join || g->as_written || !lk_made_by(g, join->inputs[0], &lk_op_input)) return LK_OK;
  return lk_fail(LK_UNSUPPORTED,
                 "an EmbeddingBag with offsets must be exported with include_last_offset=True, "
                 "and with its inputs named NAME and NAME.offsets");
}

lk_status lk_lower_embedding_bag(const lk_body *body, int64_t bags) {
  lk_graph *g = body->call->g;
  bag found = {.pooling = LK_POOL_SUM};
  if (!find_bag(body, &found)) return LK_OK;
  LK_TRY(check_last_offset(g, &found));
  bool is_ragged = !are_even(g, &found, bags);
  if (is_ragged && (g->as_written || !are_offsets(g, &found, bags))) return LK_OK;
  lk_shape shape = is_ragged ? lk_shape_of(g, found.ids) : LK_SHAPE(bags, LK_UNKNOWN);
  lk_value rows = lk_gather(g, found.table, lk_reshape(g, found.ids, shape), 0);
  if (found.weights)
    rows = lk_mul(g, rows, lk_add_axis(g, lk_reshape(g, found.weights, shape), shape.rank));
  lk_attrs reduction = {.mean = found.pooling == LK_POOL_MEAN,
                        .largest = found.pooling == LK_POOL_MAX};
  lk_ragged ragged = {rows, 1, {lk_cast(g, found.starts, LK_I64)}};
  body->call->outputs[0] = is_ragged
                               ? lk_sequence_pool(g, ragged, found.pooling)
                               : lk_emit_on_axes(g, &lk_op_reduce, reduction, rows, 1, (int[]){1});
  return LK_OK;
}
