#include "onnx/custom_ops.h"

#include "onnx/subgraphs.h"

lk_status lk_register_op(const lk_custom_op *op) {
  LK_REQUIRE(op && op->domain && op->name && op->name[0], "an op needs a domain and a name");
  LK_REQUIRE(lk_is_foreign_domain(op->domain),
             "the op %s needs a domain of its own, such as \"com.example\", and not \"%s\"",
             op->name, op->domain);
  return lk_add_custom_op(op);
}

/* An attribute that the op does not know would change its meaning, so it is not passed over. */
static lk_status read_attribute(const lk_custom_op *op, const Pb__Attribute *given,
                                double *values) {
  for (int i = 0; i < lk_custom_attribute_count(op); i++) {
    if (strcmp(op->attributes[i].name, given->name) != 0) continue;
    LK_REQUIRE(given->type == LK_ATTRIBUTE_REAL || given->type == LK_ATTRIBUTE_INTEGER,
               "its attribute '%s' must be one number", given->name);
    values[i] = given->type == LK_ATTRIBUTE_REAL ? (double)given->real : (double)given->integer;
    return LK_OK;
  }
  return lk_fail(LK_INVALID, "it has the attribute '%s', which the registered op lacks",
                 given->name);
}

static lk_status lower_custom(const lk_onnx_call *call) {
  const Pb__Node *proto = call->proto;
  const lk_custom_op *op = lk_find_custom_op(proto->domain, proto->op_type);
  LK_REQUIRE(call->input_count == op->input_count, "it has %d input(s), and the registered op %d",
             call->input_count, op->input_count);
  double values[LK_MAX_CUSTOM_ATTRIBUTES];
  for (int i = 0; i < LK_MAX_CUSTOM_ATTRIBUTES; i++)
    values[i] = op->attributes[i].fallback;
  for (size_t i = 0; i < proto->n_attributes; i++)
    LK_TRY(read_attribute(op, proto->attributes[i], values));
  return lk_onnx_give(call, lk_custom(call->g, op, call->inputs, values));
}

const lk_onnx_op lk_onnx_custom_op = {"a registered op", lower_custom};

void lk_write_custom_op(lk_onnx_draft *draft, const lk_node *node, Pb__Node *proto) {
  const lk_custom_op *op = lk_custom_op_of(node->op);
  const double *values = node->attrs.data;
  proto->domain = (char *)op->domain;
  proto->op_type = (char *)op->name;
  for (int i = 0; i < lk_custom_attribute_count(op); i++) {
    Pb__Attribute value = {.type = LK_ATTRIBUTE_REAL, .real = (float)values[i]};
    if (op->attributes[i].is_integer)
      value = (Pb__Attribute){.type = LK_ATTRIBUTE_INTEGER, .integer = (int64_t)values[i]};
    lk_onnx_add_attribute(draft, proto, op->attributes[i].name, value);
  }
}

// NOLINTBEGIN(misc-no-recursion): import has bounded the depth.

static lk_status note_subgraph(Pb__Graph *graph, void *draft) {
  for (size_t i = 0; i < graph->n_nodes; i++)
    LK_TRY(lk_note_custom_domains(draft, graph->nodes[i]));
  return LK_OK;
}

lk_status lk_note_custom_domains(lk_onnx_draft *draft, Pb__Node *proto) {
  const lk_custom_op *op = lk_find_custom_op(proto->domain, proto->op_type);
  if (!op) return lk_edit_own_subgraphs(proto, &draft->arena, note_subgraph, draft);
  for (size_t i = 0; i < draft->custom_domain_count; i++)
    if (strcmp(draft->custom_domains[i]->domain, op->domain) == 0) return LK_OK;
  lk_onnx_append(draft, (void *)&draft->custom_domains, &draft->custom_domain_count, op);
  return LK_OK;
}

// NOLINTEND(misc-no-recursion)
