/* Reading the parts of ONNX's messages. */
#ifndef LK_ONNX_PROTO_H
#define LK_ONNX_PROTO_H

#include "onnx/external.h"
#include "ops/ops.h"

#include <schema.pb-c.h>
#include <string.h>

enum { LK_OLDEST_OPSET = 9, LK_NEWEST_OPSET = 26 };

/* Holds the ops that ONNX lacks, and ONNX's own in their newest form. */
#define LK_ONNX_DOMAIN "lockstep"
/* The model's metadata entry that names the parameters to train, one per line. */
#define LK_TRAINABLE_KEY "lockstep.trainable"

/* ONNX's own codes. */
enum {
  LK_ATTRIBUTE_REAL = 1,
  LK_ATTRIBUTE_INTEGER = 2,
  LK_ATTRIBUTE_TEXT = 3,
  LK_ATTRIBUTE_TENSOR = 4,
  LK_ATTRIBUTE_GRAPH = 5,
  LK_ATTRIBUTE_REALS = 6,
  LK_ATTRIBUTE_INTEGERS = 7,
  LK_ATTRIBUTE_TEXTS = 8
};
enum { LK_DATA_IS_EXTERNAL = 1 };

/* Unpacks messages into `arena`. */
ProtobufCAllocator lk_proto_allocator(lk_arena *arena);

/* Two bytes of a file can stand for a message of 200, so its size alone is no limit. */
enum { LK_MAX_ONNX_NODES = 500000, LK_MAX_ONNX_PIECES = 16000000 };

/* Unpacks a whole file, which must have a graph and be within the limits. */
lk_status lk_unpack_model(lk_mapping file, lk_arena *arena, Pb__Model **out);
lk_status lk_unpack_graph(ProtobufCBinaryData packed, lk_arena *arena, Pb__Graph **out);

/* LK_NO_DTYPE for a type that Lockstep lacks. */
lk_dtype lk_dtype_from_onnx(int64_t code);
int32_t lk_dtype_to_onnx(lk_dtype dtype);

/* These return NULL for what is absent. */
const char *lk_find_entry(size_t count, Pb__Entry *const *entries, const char *key);
Pb__Attribute *lk_find_attribute(const Pb__Node *node, const char *name);

int64_t lk_integer_attribute(const Pb__Node *node, const char *name, int64_t fallback);
double lk_real_attribute(const Pb__Node *node, const char *name, double fallback);
const char *lk_text_attribute(const Pb__Node *node, const char *name, const char *fallback);

static inline bool lk_is_standard_domain(const char *domain) {
  return domain[0] == '\0' || strcmp(domain, "ai.onnx") == 0;
}

/* Neither ONNX's nor ours, so a name in it does not mean what it does in those. */
static inline bool lk_is_foreign_domain(const char *domain) {
  return !lk_is_standard_domain(domain) && strcmp(domain, LK_ONNX_DOMAIN) != 0;
}

static inline bool lk_is_onnx_op(const Pb__Node *node, const char *type) {
  return !lk_is_foreign_domain(node->domain) && strcmp(node->op_type, type) == 0;
}

/* Whether a BatchNormalization node uses the batch's statistics. */
bool lk_is_training_norm(const Pb__Node *node);

/* The data is the message's own, or else in `arena`. External data is read from `files`, and
 * refused if that is NULL. */
lk_status lk_decode_tensor(const Pb__Tensor *proto, lk_external_data *files, lk_arena *arena,
                           lk_tensor *out);

static inline bool lk_is_constant_node(const Pb__Node *node) {
  return lk_is_standard_domain(node->domain) && strcmp(node->op_type, "Constant") == 0;
}

/* Likewise, a Constant node's value. Strings and sparse data give a tensor of LK_NO_DTYPE. */
lk_status lk_decode_constant(const Pb__Node *node, lk_external_data *files, lk_arena *arena,
                             lk_tensor *out);

#endif
