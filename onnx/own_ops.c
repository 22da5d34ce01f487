/* The builder's ops that ONNX lacks. In the domain "lockstep" they go by their own names, with
 * their attributes under the names below. Stored runs depend on both. */
#include "onnx/own_ops.h"

#include <stddef.h>
#include <string.h>

static const lk_op_def *const own_ops[] = {
    &lk_op_floor_divide,
    &lk_op_mod,
    &lk_op_log1p,
    &lk_op_top_k,
    &lk_op_gather,
    &lk_op_max_pool,
    &lk_op_average_pool,
    &lk_op_cosine_similarity,
    &lk_op_layer_norm,
    &lk_op_replica_reduce,
    &lk_op_sequence_pad,
    &lk_op_sequence_unpad,
    &lk_op_sequence_pool,
    &lk_op_sequence_lengths,
    &lk_op_sequence_offsets,
    &lk_op_lod_reset,
    &lk_op_quantize_weight,
    &lk_op_quantize_activation,
};

typedef struct field {
  const char *name;
  enum { FLAG, INT, INT64, REAL } kind;
  size_t offset;
} field;

#define AT(member) offsetof(lk_attrs, member)
static const field fields[] = {
    {"axis", INT, AT(axis)},
    {"index", INT, AT(index)},
    {"length", INT64, AT(end)},
    {"epsilon", REAL, AT(epsilon)},
    {"batched", FLAG, AT(batched)},
    {"uncentred", FLAG, AT(uncentred)},
    {"adaptive", FLAG, AT(window.adaptive)},
    {"height", INT64, AT(window.size[0])},
    {"width", INT64, AT(window.size[1])},
};

const lk_op_def *lk_find_own_op(const char *name) {
  for (size_t i = 0; i < LK_COUNT(own_ops); i++)
    if (strcmp(own_ops[i]->name, name) == 0) return own_ops[i];
  return NULL;
}

void lk_write_own_attributes(lk_onnx_draft *draft, const lk_attrs *attrs, Pb__Node *proto) {
  for (const field *each = fields; each < fields + LK_COUNT(fields); each++) {
    const void *value = (const char *)attrs + each->offset;
    Pb__Attribute attribute = {.type =
                                   each->kind == REAL ? LK_ATTRIBUTE_REAL : LK_ATTRIBUTE_INTEGER};
    if (each->kind == FLAG) attribute.integer = *(const bool *)value;
    if (each->kind == INT) attribute.integer = *(const int *)value;
    if (each->kind == INT64) attribute.integer = *(const int64_t *)value;
    if (each->kind == REAL) attribute.real = (float)*(const double *)value;
    if (attribute.integer || attribute.real != 0)
      lk_onnx_add_attribute(draft, proto, each->name, attribute);
  }
}

static lk_status lower_own(const lk_onnx_call *call) {
  const lk_op_def *op = lk_find_own_op(call->proto->op_type);
  LK_REQUIRE(call->input_count <= op->input_count && call->output_count == op->output_count,
             "it takes %d input(s) and gives %d output(s)", op->input_count, op->output_count);
  lk_attrs attrs = {0};
  for (const field *each = fields; each < fields + LK_COUNT(fields); each++) {
    void *value = (char *)&attrs + each->offset;
    int64_t integer = lk_integer_attribute(call->proto, each->name, 0);
    LK_REQUIRE(each->kind != INT || (integer >= INT32_MIN && integer <= INT32_MAX),
               "its %s is out of range", each->name);
    if (each->kind == FLAG) *(bool *)value = integer != 0;
    if (each->kind == INT) *(int *)value = (int)integer;
    if (each->kind == INT64) *(int64_t *)value = integer;
    if (each->kind == REAL) *(double *)value = lk_real_attribute(call->proto, each->name, 0);
  }
  lk_emit_all(call->g, op, &attrs, call->input_count, call->inputs, call->outputs);
  return LK_OK;
}

const lk_onnx_op lk_onnx_own_op = {LK_ONNX_DOMAIN, lower_own, .has_many_outputs = true};
