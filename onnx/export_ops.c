/* The ONNX form of each op that the builder offers, as of opset 20. */
#include "onnx/custom_ops.h"
#include "onnx/draft.h"
#include "onnx/means.h"
#include "onnx/own_ops.h"
#include "onnx/subgraphs.h"

enum { BUILDER_OPSET = 20, ATTENTION_OPSET = 23, NOT_IN_ONNX = LK_NEWEST_OPSET + 1 };

typedef struct writing {
  lk_onnx_draft *draft;
  const lk_attrs *attrs;
  Pb__Node *proto;
} writing;

static void add_integer(const writing *to, const char *name, int64_t value) {
  lk_onnx_add_attribute(to->draft, to->proto, name,
                        (Pb__Attribute){.type = LK_ATTRIBUTE_INTEGER, .integer = value});
}

static void add_real(const writing *to, const char *name, double value) {
  lk_onnx_add_attribute(to->draft, to->proto, name,
                        (Pb__Attribute){.type = LK_ATTRIBUTE_REAL, .real = (float)value});
}

static void add_integers(const writing *to, const char *name, int count, const int64_t *values) {
  Pb__Attribute list = {
      .type = LK_ATTRIBUTE_INTEGERS, .n_integers = (size_t)count, .integers = (int64_t *)values};
  lk_onnx_add_attribute(to->draft, to->proto, name, list);
}

static void add_input(const writing *to, lk_type type, const void *data) {
  lk_tensor tensor = {type, lk_onnx_copy(to->draft, data, lk_type_bytes(&type))};
  lk_onnx_append(to->draft, (void *)&to->proto->inputs, &to->proto->n_inputs,
                 lk_onnx_add_constant(to->draft, NULL, &tensor));
}

static void add_list_input(const writing *to, int count, const int64_t *values) {
  add_input(to, (lk_type){LK_I64, LK_SHAPE(count)}, values);
}

static lk_shape axes_of(const lk_attrs *attrs) {
  lk_shape axes = {0};
  for (; axes.rank < attrs->axis_count; axes.rank++)
    axes.dims[axes.rank] = attrs->axes[axes.rank];
  return axes;
}

static void write_axis(const writing *to) {
  add_integer(to, "axis", to->attrs->axis);
}

static void write_cast(const writing *to) {
  add_integer(to, "to", lk_dtype_to_onnx(to->attrs->dtype));
}

static void write_gelu_tanh(const writing *to) {
  lk_onnx_add_attribute(to->draft, to->proto, "approximate",
                        (Pb__Attribute){.type = LK_ATTRIBUTE_TEXT, .text = "tanh"});
}

static void write_dropout(const writing *to) {
  add_input(to, (lk_type){.dtype = LK_F32}, (float[]){(float)to->attrs->rate});
  add_input(to, (lk_type){.dtype = LK_BOOL}, (uint8_t[]){1});
}

static void write_reshape(const writing *to) {
  lk_shape shape = to->attrs->shape;
  bool has_zero = false;
  for (int axis = 0; axis < shape.rank; axis++) {
    has_zero |= shape.dims[axis] == 0;
    if (shape.dims[axis] == LK_SAME_DIM) shape.dims[axis] = 0;
  }
  add_list_input(to, shape.rank, shape.dims);
  add_integer(to, "allowzero", has_zero);
}

static void write_expand(const writing *to) {
  add_list_input(to, to->attrs->shape.rank, to->attrs->shape.dims);
}

static void write_transpose(const writing *to) {
  lk_shape axes = axes_of(to->attrs);
  add_integers(to, "perm", axes.rank, axes.dims);
}

static void write_slice(const writing *to) {
  int64_t values[] = {to->attrs->start, to->attrs->end, to->attrs->axis, to->attrs->step};
  for (size_t i = 0; i < LK_COUNT(values); i++)
    add_list_input(to, 1, &values[i]);
}

static void write_reduce(const writing *to) {
  lk_shape axes = axes_of(to->attrs);
  if (to->attrs->mean) to->proto->op_type = "ReduceMean";
  if (to->attrs->largest) to->proto->op_type = "ReduceMax";
  if (axes.rank) add_list_input(to, axes.rank, axes.dims);
  add_integer(to, "keepdims", to->attrs->keep_dim);
}

static void write_squeeze(const writing *to) {
  lk_shape axes = axes_of(to->attrs);
  if (axes.rank) add_list_input(to, axes.rank, axes.dims);
}

static void write_fmod(const writing *to) {
  add_integer(to, "fmod", 1);
}

static void write_window(const writing *to) {
  const lk_window *window = &to->attrs->window;
  add_integers(to, "strides", 2,
               (int64_t[]){LK_MAX(window->stride[0], 1), LK_MAX(window->stride[1], 1)});
  add_integers(to, "dilations", 2,
               (int64_t[]){LK_MAX(window->dilation[0], 1), LK_MAX(window->dilation[1], 1)});
  if (window->same_padding) {
    lk_onnx_add_attribute(to->draft, to->proto, "auto_pad",
                          (Pb__Attribute){.type = LK_ATTRIBUTE_TEXT, .text = "SAME_UPPER"});
    return;
  }
  add_integers(to, "pads", 4,
               (int64_t[]){window->pad_before[0], window->pad_before[1], window->pad_after[0],
                           window->pad_after[1]});
}

static void write_conv(const writing *to) {
  write_window(to);
  add_integer(to, "group", to->attrs->groups);
}

static void write_max_pool(const writing *to) {
  write_window(to);
  add_integers(to, "kernel_shape", 2, to->attrs->window.size);
  add_integer(to, "ceil_mode", to->attrs->window.ceil_mode);
}

static void write_average_pool(const writing *to) {
  write_max_pool(to);
  add_integer(to, "count_include_pad", to->attrs->window.count_padding);
}

static void write_epsilon(const writing *to) {
  add_real(to, "epsilon", to->attrs->epsilon);
}

static void write_batch_norm(const writing *to) {
  write_epsilon(to);
  add_real(to, "momentum", 1 - to->attrs->momentum);
  add_integer(to, "training_mode", 1);
  for (int i = 0; i < 2; i++)
    lk_onnx_append(to->draft, (void *)&to->proto->outputs, &to->proto->n_outputs,
                   lk_onnx_spare_name(to->draft));
}

static void write_attention(const writing *to) {
  add_real(to, "scale", to->attrs->scale);
  add_integer(to, "is_causal", to->attrs->causal);
}

static void write_cross_entropy(const writing *to) {
  add_real(to, "label_smoothing", to->attrs->rate);
}

typedef struct form {
  const lk_op_def *op;
  const char *type;
  void (*write)(const writing *);
  int opset; /* 0 means BUILDER_OPSET. */
} form;

static form form_of(const lk_op_def *op) {
  static const form forms[] = {
      {&lk_op_cast, "Cast", write_cast},
      {&lk_op_gelu_tanh, "Gelu", write_gelu_tanh},
      {&lk_op_dropout, "Dropout", write_dropout},
      {&lk_op_reshape, "Reshape", write_reshape},
      {&lk_op_expand, "Expand", write_expand},
      {&lk_op_squeeze, "Squeeze", write_squeeze},
      {&lk_op_fmod, "Mod", write_fmod},
      {&lk_op_transpose, "Transpose", write_transpose},
      {&lk_op_slice, "Slice", write_slice},
      {&lk_op_concat, "Concat", write_axis},
      {&lk_op_gather, "Gather", write_axis},
      {&lk_op_softmax, "Softmax", write_axis},
      {&lk_op_reduce, "ReduceSum", write_reduce},
      {&lk_op_conv, "Conv", write_conv},
      {&lk_op_max_pool, "MaxPool", write_max_pool},
      {&lk_op_average_pool, "AveragePool", write_average_pool},
      {&lk_op_batch_norm, "BatchNormalization", write_batch_norm},
      {&lk_op_layer_norm, "LayerNormalization", write_epsilon},
      {&lk_op_attention, "Attention", write_attention, ATTENTION_OPSET},
      {&lk_op_cross_entropy, "CrossEntropy", write_cross_entropy, NOT_IN_ONNX},
      {&lk_op_binary_cross_entropy, "BinaryCrossEntropy", NULL, NOT_IN_ONNX},
  };
  for (size_t i = 0; i < LK_COUNT(forms); i++)
    if (forms[i].op == op) return forms[i];
  for (const lk_onnx_op *plain = lk_onnx_math_ops; plain->type; plain++)
    if (plain->same == op) return (form){.op = op, .type = plain->type};
  return (form){0};
}

int lk_onnx_opset_for(const lk_graph *graph) {
  int opset = BUILDER_OPSET;
  for (int i = 0; i < graph->node_count; i++) {
    if (graph->nodes[i]->op == &lk_op_onnx) return graph->nodes[i]->attrs.index;
    if (graph->nodes[i]->op == &lk_op_attention) opset = ATTENTION_OPSET;
  }
  return opset;
}

static void switch_to_inference(Pb__Node *proto) {
  if (lk_is_onnx_op(proto, "Dropout")) {
    proto->op_type = "Identity";
    proto->n_attributes = 0;
    proto->n_inputs = 1;
    proto->n_outputs = 1;
  } else if (lk_is_onnx_op(proto, "BatchNormalization")) {
    Pb__Attribute *mode = lk_find_attribute(proto, "training_mode");
    if (mode) mode->integer = 0;
    proto->n_outputs = 1;
  }
}

// NOLINTNEXTLINE(misc-no-recursion): import has bounded the depth.
static lk_status switch_subgraph(Pb__Graph *graph, void *arena) {
  for (size_t i = 0; i < graph->n_nodes; i++) {
    switch_to_inference(graph->nodes[i]);
    LK_TRY(lk_use_mean(graph->nodes[i], LK_NO_MASK_PART, arena));
    LK_TRY(lk_edit_own_subgraphs(graph->nodes[i], arena, switch_subgraph, arena));
  }
  return LK_OK;
}

static void name_operands(lk_onnx_draft *draft, const lk_node *node, int output_count,
                          Pb__Node *proto) {
  int input_count = node->input_count;
  while (!lk_has_subgraphs(proto) && input_count > 0 && !node->inputs[input_count - 1])
    input_count--;
  proto->n_inputs = 0;
  proto->n_outputs = 0;
  for (int i = 0; i < input_count; i++)
    lk_onnx_append(draft, (void *)&proto->inputs, &proto->n_inputs, draft->names[node->inputs[i]]);
  for (int i = 0; i < output_count; i++)
    lk_onnx_append(draft, (void *)&proto->outputs, &proto->n_outputs,
                   draft->names[node->outputs[i]]);
}

/* Whether the node is of a kind that its op's ONNX form does not cover. */
static bool exceeds_form(const lk_graph *graph, const lk_node *node) {
  if (node->op == &lk_op_mod) return lk_is_float(lk_dtype_of(graph, node->outputs[0]));
  return node->attrs.batched || node->attrs.uncentred || node->attrs.window.adaptive;
}

static lk_status write_builder_node(lk_onnx_draft *draft, const lk_node *node, Pb__Node *proto) {
  /* ONNX Runtime wants distinct names, and a scope covers many nodes. */
  proto->name = lk_arena_format(&draft->arena, "%s/%d", node->name ? node->name : "", node->place);
  LK_ALLOCATED(proto->name);
  if (lk_custom_op_of(node->op)) {
    name_operands(draft, node, 1, proto);
    lk_write_custom_op(draft, node, proto);
    return LK_OK;
  }
  form own = form_of(node->op);
  bool is_own = !own.op || exceeds_form(draft->graph, node);
  if (is_own && !lk_find_own_op(node->op->name))
    return lk_node_context(lk_fail(LK_UNSUPPORTED, "it has no ONNX form"), node);
  if (is_own) own = (form){node->op, node->op->name, NULL, NOT_IN_ONNX};
  proto->op_type = (char *)own.type;
  if (draft->opset < LK_MAX(own.opset, BUILDER_OPSET)) proto->domain = LK_ONNX_DOMAIN;
  name_operands(draft, node, is_own ? node->output_count : 1, proto);
  if (is_own) lk_write_own_attributes(draft, &node->attrs, proto);
  if (own.write) own.write(&(writing){draft, &node->attrs, proto});
  return LK_OK;
}

lk_status lk_onnx_add_node(lk_onnx_draft *draft, const lk_node *node) {
  Pb__Node blank = PB__NODE__INIT;
  Pb__Node *proto = node->op == &lk_op_onnx ? lk_unpack_node(node, &draft->arena)
                                            : lk_onnx_copy(draft, &blank, sizeof blank);
  LK_ALLOCATED(proto);
  if (node->op == &lk_op_onnx) {
    size_t own_inputs = lk_own_input_count(proto);
    name_operands(draft, node, node->output_count, proto);
    proto->n_inputs = LK_MIN(proto->n_inputs, own_inputs);
    if (draft->purpose == LK_FOR_INFERENCE) {
      LK_TRY(lk_use_mean(proto, (lk_mask_part)node->attrs.step, &draft->arena));
      LK_TRY(lk_edit_own_subgraphs(proto, &draft->arena, switch_subgraph, &draft->arena));
    }
  } else {
    LK_TRY(write_builder_node(draft, node, proto));
  }
  LK_ALLOCATED(!draft->out_of_memory);
  if (draft->purpose == LK_FOR_INFERENCE) switch_to_inference(proto);
  draft->uses_own_domain |= strcmp(proto->domain, LK_ONNX_DOMAIN) == 0;
  LK_TRY(lk_note_custom_domains(draft, proto));
  lk_onnx_append(draft, (void *)&draft->proto.nodes, &draft->proto.n_nodes, proto);
  return LK_OK;
}
