#include "ops/custom.h"

#include "ops/ops.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NAME_BYTES = 160 };

typedef struct registration registration;

typedef struct definition {
  lk_op_def def;
  const registration *owner;
  char name[2 * NAME_BYTES];
} definition;

/* A node of `backward` takes the inputs, y and dy, and gives the gradient of input attrs.index. */
struct registration {
  const lk_custom_op *op;
  definition forward, backward;
  const registration *next;
};

/* The list only grows, so readers need no lock. */
static _Atomic(const registration *) registrations;
static pthread_mutex_t registering = PTHREAD_MUTEX_INITIALIZER;

static const registration *registration_of(const lk_node *node) {
  return ((const definition *)node->op)->owner;
}

int lk_custom_attribute_count(const lk_custom_op *op) {
  int count = 0;
  while (count < LK_MAX_CUSTOM_ATTRIBUTES && op->attributes[count].name)
    count++;
  return count;
}

/* ---- What the callbacks see ---- */

static lk_custom_call bare_call(const lk_node *node) {
  lk_custom_call call = {.context = registration_of(node)->op->context};
  memcpy(call.attributes, node->attrs.data, node->attrs.bytes);
  return call;
}

static lk_array_view view_of(const lk_type *type, const void *elements) {
  return (lk_array_view){type->dtype, type->shape, elements};
}

static lk_custom_call kernel_call(const lk_node *node, const lk_tensor *in) {
  lk_custom_call call = bare_call(node);
  for (int i = 0; i < registration_of(node)->op->input_count; i++)
    call.inputs[i] = view_of(&in[i].type, in[i].data);
  return call;
}

static lk_custom_call builder_call(const lk_graph *g, const lk_node *node) {
  lk_custom_call call = bare_call(node);
  for (int i = 0; i < node->input_count; i++) {
    call.inputs[i] = view_of(&lk_info(g, node->inputs[i])->type, NULL);
    call.values[i] = node->inputs[i];
  }
  return call;
}

/* ---- Forward ---- */

static lk_status check_rows(const lk_node *node, const lk_type *in, const lk_shape *out) {
  for (int i = 0; i < node->input_count; i++) {
    const lk_shape *shape = &in[i].shape;
    bool lines_up = shape->rank > 0 && out->rank > 0 && lk_dims_agree(shape->dims[0], out->dims[0]);
    LK_REQUIRE(lines_up || !lk_mask_has(registration_of(node)->op->row_inputs, i),
               "input %d is in row_inputs, but is %s where the output is %s", i, LK_SHOW(*shape),
               LK_SHOW(*out));
  }
  return LK_OK;
}

/* Takes the output's type from the frontend, and holds it to what the passes rely on. */
static lk_status infer(lk_node *node, const lk_type *in, lk_type *out) {
  const lk_custom_op *op = registration_of(node)->op;
  lk_custom_call call = bare_call(node);
  bool are_known = true;
  for (int i = 0; i < node->input_count; i++) {
    LK_REQUIRE(!lk_is_half(in[i].dtype), "input %d holds %s: cast it to float32", i,
               lk_dtype_name(in[i].dtype));
    call.inputs[i] = view_of(&in[i], NULL);
    are_known &= lk_shape_is_known(&in[i].shape);
  }
  *out = in[0];
  if (op->infer) LK_TRY(op->infer(&call, &out->dtype, &out->shape));
  LK_REQUIRE(out->dtype > LK_NO_DTYPE && out->dtype <= LK_BOOL && !lk_is_half(out->dtype),
             "its infer gave a dtype that is 16-bit floats, or none");
  LK_TRY(lk_shape_check(&out->shape));
  LK_REQUIRE(!are_known || lk_shape_is_known(&out->shape), "its infer gave %s for known inputs",
             LK_SHOW(out->shape));
  return check_rows(node, in, &out->shape);
}

static lk_status run_kernel(const lk_node *node, const lk_tensor *in, const lk_tensor *out) {
  lk_custom_call call = kernel_call(node, in);
  return registration_of(node)->op->kernel(&call, &out->type.shape, out->data);
}

static lk_status check_formula(const lk_graph *g, const lk_node *node, lk_value y) {
  lk_type in[LK_MAX_CUSTOM_INPUTS] = {0};
  for (int i = 0; i < node->input_count; i++)
    in[i] = lk_info(g, node->inputs[i])->type;
  lk_type want;
  LK_TRY(infer((lk_node *)node, in, &want));
  LK_REQUIRE(lk_info(g, y)->producer, "its formula gave no value");
  return lk_require_type(&lk_info(g, y)->type, want.dtype, want.shape, "its formula's result");
}

static void expand(lk_graph *g, const lk_node *node, lk_value *out) {
  lk_custom_call call = builder_call(g, node);
  out[0] = registration_of(node)->op->formula(g, &call);
  lk_graph_fail(g, lk_node_context(check_formula(g, node, out[0]), node));
}

static int sample_axis(const lk_graph *g, const lk_node *node, int input, int axis) {
  bool keeps_rows = axis == 0 && lk_mask_has(registration_of(node)->op->row_inputs, input);
  return keeps_rows ? 0 : LK_MIXES_SAMPLES;
}

/* ---- Backward ---- */

static lk_status check_gradient(const lk_graph *g, int input, lk_value x, lk_value dx) {
  const lk_type *want = &lk_info(g, x)->type;
  const lk_type *got = &lk_info(g, dx)->type;
  lk_shape both;
  LK_REQUIRE(got->dtype == want->dtype && lk_broadcast(&want->shape, &got->shape, &both) == LK_OK &&
                 lk_shape_equal(&both, &got->shape),
             "the gradient of input %d is %s%s, and the input is %s%s", input,
             lk_dtype_name(got->dtype), LK_SHOW(got->shape), lk_dtype_name(want->dtype),
             LK_SHOW(want->shape));
  return LK_OK;
}

static void grad_by_builder(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  lk_custom_call call = builder_call(g, node);
  registration_of(node)->op->gradient(g, &call, node->outputs[0], dy, dx);
  for (int i = 0; i < node->input_count; i++)
    if (dx[i])
      lk_graph_fail(g, lk_node_context(check_gradient(g, i, node->inputs[i], dx[i]), node));
}

static void grad_by_kernel(lk_graph *g, const lk_node *node, lk_value dy, lk_value *dx) {
  int count = node->input_count;
  lk_value operands[LK_MAX_CUSTOM_INPUTS + 2];
  memcpy(operands, node->inputs, (size_t)count * sizeof *operands);
  operands[count] = node->outputs[0];
  operands[count + 1] = dy;
  lk_attrs attrs = node->attrs;
  for (attrs.index = 0; attrs.index < count; attrs.index++)
    if (lk_is_float(lk_dtype_of(g, operands[attrs.index])))
      dx[attrs.index] =
          lk_emit(g, &registration_of(node)->backward.def, &attrs, count + 2, operands);
}

static lk_status backward_infer(lk_node *node, const lk_type *in, lk_type *out) {
  *out = in[node->attrs.index];
  return LK_OK;
}

static lk_status run_gradient_kernel(const lk_node *node, const lk_tensor *in,
                                     const lk_tensor *out) {
  const lk_custom_op *op = registration_of(node)->op;
  lk_custom_call call = kernel_call(node, in);
  const lk_tensor *y = &in[op->input_count];
  const lk_tensor *dy = y + 1;
  lk_array_view output = view_of(&y->type, y->data);
  return op->gradient_kernel(&call, &output, dy->data, node->attrs.index, out->data);
}

/* ---- The registry ---- */

const lk_custom_op *lk_find_custom_op(const char *domain, const char *name) {
  for (const registration *each = registrations; each; each = each->next)
    if (strcmp(each->op->domain, domain) == 0 && strcmp(each->op->name, name) == 0) return each->op;
  return NULL;
}

const lk_custom_op *lk_custom_op_of(const lk_op_def *def) {
  bool is_custom = def->infer == infer || def->infer == backward_infer;
  return is_custom ? ((const definition *)def)->owner->op : NULL;
}

static lk_status check_op(const lk_custom_op *op) {
  LK_REQUIRE(strlen(op->domain) + strlen(op->name) < NAME_BYTES,
             "its domain and name must have under %d bytes", NAME_BYTES);
  LK_REQUIRE(op->input_count >= 1 && op->input_count <= LK_MAX_CUSTOM_INPUTS,
             "it must have 1 to %d inputs, and has %d", LK_MAX_CUSTOM_INPUTS, op->input_count);
  LK_REQUIRE(op->row_inputs >> op->input_count == 0, "row_inputs names an input that it lacks");
  LK_REQUIRE(op->kernel, "it has no kernel");
  LK_REQUIRE(!op->gradient || !op->gradient_kernel, "it has both a gradient and a gradient_kernel");
  for (int i = 0; i < lk_custom_attribute_count(op); i++)
    for (int k = 0; k < i; k++)
      LK_REQUIRE(strcmp(op->attributes[i].name, op->attributes[k].name) != 0,
                 "it has two attributes named '%s'", op->attributes[i].name);
  LK_REQUIRE(!lk_find_custom_op(op->domain, op->name), "it is registered already");
  return LK_OK;
}

static void define(definition *self, const registration *owner, const char *suffix, lk_op_def def) {
  snprintf(self->name, sizeof self->name, "%s.%s%s", owner->op->domain, owner->op->name, suffix);
  self->owner = owner;
  self->def = def;
  self->def.name = self->name;
  self->def.output_count = 1;
  self->def.full_inputs = ~0U;
  self->def.full_outputs = ~0U;
}

static lk_status add(const lk_custom_op *op) {
  LK_TRY(check_op(op));
  registration *self = lk_calloc(1, sizeof *self);
  LK_ALLOCATED(self);
  self->op = op;
  lk_op_def forward = {.input_count = op->input_count,
                       .infer = infer,
                       .reference = run_kernel,
                       .sample_axis = sample_axis};
  if (op->formula) forward.expand = expand;
  if (op->gradient) forward.grad = grad_by_builder;
  if (op->gradient_kernel) forward.grad = grad_by_kernel;
  define(&self->forward, self, "", forward);
  lk_op_def backward = {
      .input_count = LK_VARIADIC, .infer = backward_infer, .reference = run_gradient_kernel};
  define(&self->backward, self, "_grad", backward);
  self->next = registrations;
  registrations = self;
  return LK_OK;
}

lk_status lk_add_custom_op(const lk_custom_op *op) {
  pthread_mutex_lock(&registering);
  lk_status status = add(op);
  pthread_mutex_unlock(&registering);
  return lk_context(status, "the op %s.%s", op->domain, op->name);
}

/* ---- The builder ---- */

/* Rounding as the file does makes a saved graph train alike. */
static lk_status settle_attribute(const lk_custom_attribute *attribute, double *value) {
  LK_REQUIRE(!attribute->is_integer || (*value == trunc(*value) && fabs(*value) < 0x1p53),
             "its %s must be a whole number below 2^53, and is %g", attribute->name, *value);
  if (!attribute->is_integer) *value = (float)*value;
  return LK_OK;
}

lk_value lk_custom(lk_graph *g, const lk_custom_op *op, const lk_value *inputs,
                   const double *attributes) {
  const registration *self = registrations;
  while (self && self->op != op)
    self = self->next;
  if (!self)
    return lk_graph_fail(
        g, lk_fail(LK_INVALID, "lk_custom() got an op that lk_register_op() has not accepted"));
  int count = lk_custom_attribute_count(op);
  double *values = lk_graph_alloc(g, (size_t)count, sizeof *values);
  for (int i = 0; values && i < count; i++) {
    values[i] = attributes ? attributes[i] : op->attributes[i].fallback;
    lk_status status = settle_attribute(&op->attributes[i], &values[i]);
    lk_graph_fail(g, lk_context(status, "%s", self->forward.name));
  }
  lk_attrs attrs = {.data = values, .bytes = (size_t)count * sizeof *values};
  return lk_emit(g, &self->forward.def, &attrs, op->input_count, inputs);
}
