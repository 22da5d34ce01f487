#include "onnx/body.h"

#include "onnx/subgraphs.h"

static lk_status bind(lk_body *body, const char *name, lk_value value) {
  if (!name[0]) return LK_OK;
  LK_ALLOCATED(json_object_set_new_nocheck(body->values, name, json_integer(value)) == 0);
  return LK_OK;
}

lk_value lk_body_value(const lk_body *body, const char *name) {
  return (lk_value)json_integer_value(json_object_get(body->values, name));
}

static lk_status bind_constant(lk_body *body, const char *name, const lk_tensor *tensor) {
  return bind(body, name, lk_graph_add_constant(body->call->g, &tensor->type, tensor->data));
}

/* What is the same on every run. */
static lk_status bind_invariants(lk_body *body) {
  const lk_onnx_call *call = body->call;
  const Pb__Graph *graph = body->proto;
  lk_tensor tensor;
  for (int i = body->own_inputs; i < call->input_count; i++)
    LK_TRY(bind(body, call->proto->inputs[i], call->inputs[i]));
  for (size_t i = 0; i < graph->n_initializers; i++) {
    LK_TRY(lk_decode_tensor(graph->initializers[i], NULL, call->g->arena, &tensor));
    LK_TRY(bind_constant(body, graph->initializers[i]->name, &tensor));
  }
  for (size_t i = 0; i < graph->n_nodes; i++) {
    LK_REQUIRE(graph->nodes[i]->n_outputs > 0, "a node within has no output");
    if (!lk_is_constant_node(graph->nodes[i])) continue;
    LK_TRY(lk_decode_constant(graph->nodes[i], NULL, call->g->arena, &tensor));
    LK_REQUIRE(tensor.type.dtype != LK_NO_DTYPE, "a Constant within has strings or sparse data");
    LK_TRY(bind_constant(body, graph->nodes[i]->outputs[0], &tensor));
  }
  return LK_OK;
}

/* Only a subgraph that runs is checked, so a branch that is not taken may hold anything. */
static lk_status check_ops(const Pb__Graph *graph) {
  json_t *seen = json_object();
  lk_text missing = {0};
  for (size_t i = 0; i < graph->n_nodes; i++) {
    const Pb__Node *node = graph->nodes[i];
    if (lk_is_constant_node(node) || lk_find_onnx_op(node) || json_object_get(seen, node->op_type))
      continue;
    (void)json_object_set_new_nocheck(seen, node->op_type, json_true());
    lk_text_add(&missing, ", ", "%s%s%s", node->domain, node->domain[0] ? "." : "", node->op_type);
  }
  json_decref(seen);
  return missing.length ? lk_fail(LK_UNSUPPORTED, "these ops are not supported: %s", missing.text)
                        : LK_OK;
}

lk_status lk_with_body(const lk_onnx_call *call, const char *name, lk_status (*use)(lk_body *)) {
  lk_body body = {.call = call, .own_inputs = (int)lk_own_input_count(call->proto)};
  LK_TRY(lk_open_subgraph(call->proto, name, call->g->arena, &body.proto));
  LK_TRY(check_ops(body.proto));
  body.values = json_object();
  LK_ALLOCATED(body.values);
  lk_status status = bind_invariants(&body);
  if (status == LK_OK) status = use(&body);
  json_decref(body.values);
  return status;
}

static lk_status find(const lk_body *body, const char *name, lk_value *out) {
  *out = lk_body_value(body, name);
  LK_REQUIRE(*out || !name[0], "nothing before it gives '%s'", name);
  return LK_OK;
}

static lk_status run_node(lk_body *body, const Pb__Node *node) {
  lk_graph *g = body->call->g;
  lk_value *ids = lk_graph_alloc(g, node->n_inputs + node->n_outputs, sizeof *ids);
  LK_ALLOCATED(ids);
  for (size_t i = 0; i < node->n_inputs; i++)
    LK_TRY(find(body, node->inputs[i], &ids[i]));
  lk_onnx_call call = {.g = g,
                       .proto = node,
                       .opset = body->call->opset,
                       .input_count = (int)node->n_inputs,
                       .output_count = (int)node->n_outputs,
                       .inputs = ids,
                       .outputs = ids + node->n_inputs};
  LK_TRY(lk_lower_node(&call));
  for (size_t i = 0; i < node->n_outputs; i++)
    LK_TRY(bind(body, node->outputs[i], call.outputs[i]));
  return LK_OK;
}

lk_status lk_body_run(lk_body *body, const lk_value *inputs, lk_value *outputs) {
  const Pb__Graph *graph = body->proto;
  lk_graph *g = body->call->g;
  LK_TRY(lk_onnx_count_unrolled(body->call, (int64_t)graph->n_nodes + 1));
  for (size_t i = 0; i < graph->n_inputs; i++)
    LK_TRY(bind(body, graph->inputs[i]->name, inputs[i]));
  for (size_t i = 0; i < graph->n_nodes; i++) {
    const Pb__Node *node = graph->nodes[i];
    if (lk_is_constant_node(node)) continue;
    LK_TRY(lk_context(run_node(body, node), "within it, '%s' (%s)",
                      node->name[0] ? node->name : node->outputs[0], node->op_type));
    LK_TRY(lk_graph_status(g));
  }
  for (size_t i = 0; i < graph->n_outputs; i++) {
    LK_REQUIRE(graph->outputs[i]->name[0], "an output within has no name");
    LK_TRY(find(body, graph->outputs[i]->name, &outputs[i]));
  }
  return LK_OK;
}
