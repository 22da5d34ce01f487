/* Creating cuDNN's descriptors, and setting and getting their attributes. */
#include "dnn.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
  cudnnBackendAttributeName_t name;
  const char *text;
  cudnnBackendDescriptorType_t owner;
  bool required;
  size_t offset, bytes; /* Of the field that takes it. */
  cudnnBackendAttributeType_t type;
  int64_t count;                      /* 0 for any number that fits. */
  cudnnBackendDescriptorType_t child; /* If the type is a descriptor. */
} attribute;

#define KIND(name) CUDNN_BACKEND_##name##_DESCRIPTOR
#define ROW(owner, name, required, field, ...)                                                     \
  {CUDNN_ATTR_##name,                                                                              \
   #name,                                                                                          \
   KIND(owner),                                                                                    \
   required,                                                                                       \
   offsetof(dnn_descriptor, field),                                                                \
   sizeof(((dnn_descriptor *)0)->field),                                                           \
   __VA_ARGS__}
#define VALUE(owner, name, required, field, type, count)                                           \
  ROW(owner, owner##_##name, required, field, CUDNN_TYPE_##type, count)
#define CHILD(owner, name, required, field, child)                                                 \
  ROW(owner, name, required, as.field, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, KIND(child))
#define PART(owner, name, required, field, child)                                                  \
  CHILD(OPERATION_##owner, OPERATION_##owner##_##name, required, operation.field, child)
#define CONVOLUTION(owner, name, first, second, result)                                            \
  ROW(owner, name##_ALPHA, true, as.operation.alpha, CUDNN_TYPE_DOUBLE, 1),                        \
      ROW(owner, name##_BETA, true, as.operation.beta, CUDNN_TYPE_DOUBLE, 1),                      \
      CHILD(owner, name##_CONV_DESC, true, operation.settings, CONVOLUTION),                       \
      CHILD(owner, name##_##first, true, operation.inputs[0], TENSOR),                             \
      CHILD(owner, name##_##second, true, operation.inputs[1], TENSOR),                            \
      CHILD(owner, name##_##result, true, operation.output, TENSOR)

static const attribute attributes[] = {
    VALUE(TENSOR, UNIQUE_ID, true, as.tensor.id, INT64, 1),
    VALUE(TENSOR, DATA_TYPE, true, as.tensor.type, DATA_TYPE, 1),
    VALUE(TENSOR, BYTE_ALIGNMENT, true, as.tensor.alignment, INT64, 1),
    VALUE(TENSOR, DIMENSIONS, true, as.tensor.dims, INT64, DNN_RANK),
    VALUE(TENSOR, STRIDES, true, as.tensor.strides, INT64, DNN_RANK),
    VALUE(TENSOR, IS_VIRTUAL, false, as.tensor.is_virtual, BOOLEAN, 1),
    VALUE(TENSOR, IS_BY_VALUE, false, as.tensor.by_value, BOOLEAN, 1),
    VALUE(CONVOLUTION, COMP_TYPE, true, as.settings.compute, DATA_TYPE, 1),
    VALUE(CONVOLUTION, CONV_MODE, true, as.settings.mode, CONVOLUTION_MODE, 1),
    VALUE(CONVOLUTION, SPATIAL_DIMS, true, as.settings.spatial_dims, INT64, 1),
    VALUE(CONVOLUTION, PRE_PADDINGS, true, as.settings.before, INT64, 2),
    VALUE(CONVOLUTION, POST_PADDINGS, true, as.settings.after, INT64, 2),
    VALUE(CONVOLUTION, FILTER_STRIDES, true, as.settings.strides, INT64, 2),
    VALUE(CONVOLUTION, DILATIONS, true, as.settings.dilations, INT64, 2),
    VALUE(POINTWISE, MODE, true, as.settings.mode, POINTWISE_MODE, 1),
    VALUE(POINTWISE, MATH_PREC, true, as.settings.compute, DATA_TYPE, 1),
    VALUE(POINTWISE, AXIS, false, as.settings.axis, INT64, 1),
    VALUE(MATMUL, COMP_TYPE, true, as.settings.compute, DATA_TYPE, 1),
    VALUE(REDUCTION, OPERATOR, true, as.settings.mode, REDUCTION_OPERATOR_TYPE, 1),
    VALUE(REDUCTION, COMP_TYPE, true, as.settings.compute, DATA_TYPE, 1),
    CONVOLUTION(OPERATION_CONVOLUTION_FORWARD, OPERATION_CONVOLUTION_FORWARD, X, W, Y),
    CONVOLUTION(OPERATION_CONVOLUTION_BACKWARD_DATA, OPERATION_CONVOLUTION_BWD_DATA, DY, W, DX),
    CONVOLUTION(OPERATION_CONVOLUTION_BACKWARD_FILTER, OPERATION_CONVOLUTION_BWD_FILTER, X, DY, DW),
    PART(POINTWISE, PW_DESCRIPTOR, true, settings, POINTWISE),
    PART(POINTWISE, XDESC, true, inputs[0], TENSOR),
    PART(POINTWISE, BDESC, false, inputs[1], TENSOR),
    PART(POINTWISE, TDESC, false, inputs[2], TENSOR),
    PART(POINTWISE, YDESC, true, output, TENSOR),
    VALUE(OPERATION_POINTWISE, ALPHA1, false, as.operation.alpha, DOUBLE, 1),
    VALUE(OPERATION_POINTWISE, ALPHA2, false, as.operation.alpha2, DOUBLE, 1),
    PART(MATMUL, DESC, true, settings, MATMUL),
    PART(MATMUL, ADESC, true, inputs[0], TENSOR),
    PART(MATMUL, BDESC, true, inputs[1], TENSOR),
    PART(MATMUL, CDESC, true, output, TENSOR),
    PART(REDUCTION, DESC, true, settings, REDUCTION),
    PART(REDUCTION, XDESC, true, inputs[0], TENSOR),
    PART(REDUCTION, YDESC, true, output, TENSOR),
    PART(RESHAPE, XDESC, true, inputs[0], TENSOR),
    PART(RESHAPE, YDESC, true, output, TENSOR),
    VALUE(OPERATIONGRAPH, HANDLE, false, device, HANDLE, 1),
    VALUE(OPERATIONGRAPH, OPS, true, as.graph.operations, BACKEND_DESCRIPTOR, 0),
    VALUE(ENGINEHEUR, MODE, true, mode, HEUR_MODE, 1),
    CHILD(ENGINEHEUR, ENGINEHEUR_OPERATION_GRAPH, true, graph, OPERATIONGRAPH),
    VALUE(EXECUTION_PLAN, HANDLE, false, device, HANDLE, 1),
    CHILD(EXECUTION_PLAN, EXECUTION_PLAN_ENGINE_CONFIG, true, graph, ENGINECFG),
    VALUE(VARIANT_PACK, UNIQUE_IDS, true, as.pack.ids, INT64, 0),
    VALUE(VARIANT_PACK, DATA_POINTERS, true, as.pack.pointers, VOID_PTR, 0),
    VALUE(VARIANT_PACK, WORKSPACE, false, as.pack.workspace, VOID_PTR, 1),
};
_Static_assert(SIM_COUNT(attributes) <= 64, "each row needs a bit of `given`");

static bool is_operation(cudnnBackendDescriptorType_t kind) {
  for (size_t i = 0; i < SIM_COUNT(attributes); i++)
    if (attributes[i].owner == kind && attributes[i].child == KIND(TENSOR)) return true;
  return false;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t descriptorType,
                                           cudnnBackendDescriptor_t *descriptor) {
  if (sim_real_cudnn()) return dnn_real_create(descriptorType, descriptor);
  dnn_descriptor *d = sim_allocate(sizeof *d);
  d->kind = descriptorType;
  d->device = -1;
  if (d->kind == KIND(POINTWISE)) d->as.settings.axis = -1;
  if (is_operation(d->kind)) d->as.operation = (dnn_operation){d->kind, .alpha = 1, .alpha2 = 1};
  *descriptor = (cudnnBackendDescriptor_t)d;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  if (sim_real_cudnn()) return dnn_real_destroy(descriptor);
  free(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t set_children(dnn_descriptor *d, const attribute *row, int64_t count,
                                  dnn_descriptor *const *children) {
  bool operations = row->name == CUDNN_ATTR_OPERATIONGRAPH_OPS;
  for (int64_t i = 0; i < count; i++) {
    const dnn_descriptor *child = children[i];
    if (!child || !(operations ? is_operation(child->kind) : child->kind == row->child))
      return dnn_refuse(CUDNN_STATUS_BAD_PARAM_DESCRIPTOR_TYPE, "%s is the wrong kind", row->text);
    if (!child->finalized)
      return dnn_refuse(CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED, "%s is not finalized", row->text);
    if (operations)
      d->as.graph.operations[i] = child->as.operation;
    else
      memcpy((char *)d + row->offset, &child->as, row->bytes);
    if (d->device < 0) d->device = child->device;
  }
  if (operations) d->as.graph.count = count;
  return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t set(dnn_descriptor *d, const attribute *row, cudnnBackendAttributeType_t type,
                         int64_t count, const void *values) {
  double widened;
  if (row->type == CUDNN_TYPE_DOUBLE && type == CUDNN_TYPE_FLOAT) {
    widened = *(const float *)values;
    values = &widened;
  } else if (type != row->type) {
    return dnn_refuse(CUDNN_STATUS_BAD_PARAM_ATTRIBUTE_TYPE, "%s has another type", row->text);
  }
  int64_t most = row->owner == KIND(VARIANT_PACK) ? DNN_MAX_BINDINGS : DNN_MAX_OPERATIONS;
  if (row->count ? count != row->count : count < 1 || count > most)
    return dnn_refuse(CUDNN_STATUS_BAD_PARAM, "%s cannot have %ld elements", row->text, count);
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR)
    return set_children(d, row, count, (dnn_descriptor *const *)values);
  if (type == CUDNN_TYPE_HANDLE) {
    cudnnHandle_t handle = *(const cudnnHandle_t *)values;
    if (!handle) return dnn_refuse(CUDNN_STATUS_BAD_PARAM_NULL_POINTER, "the handle is NULL");
    sim_check_device(handle->device, "a cuDNN handle");
    values = &handle->device;
  }
  memcpy((char *)d + row->offset, values, row->count ? row->bytes : (size_t)count * 8);
  if (row->name == CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS) d->as.pack.id_count = count;
  if (row->name == CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS) d->as.pack.pointer_count = count;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t elementCount, const void *arrayOfElements) {
  if (sim_real_cudnn())
    return dnn_real_set(descriptor, attributeName, attributeType, elementCount, arrayOfElements);
  dnn_descriptor *d = (dnn_descriptor *)descriptor;
  if (!d || !arrayOfElements) return dnn_refuse(CUDNN_STATUS_BAD_PARAM_NULL_POINTER, "NULL given");
  if (d->finalized) return dnn_refuse(CUDNN_STATUS_BAD_PARAM, "the descriptor is finalized");
  for (size_t i = 0; i < SIM_COUNT(attributes); i++) {
    if (attributes[i].name != attributeName || attributes[i].owner != d->kind) continue;
    cudnnStatus_t status = set(d, &attributes[i], attributeType, elementCount, arrayOfElements);
    if (!status) d->given |= 1ULL << i;
    return status;
  }
  sim_fail("attribute %d of descriptor type %d is wrong or not simulated", attributeName, d->kind);
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  if (sim_real_cudnn()) return dnn_real_finalize(descriptor);
  dnn_descriptor *d = (dnn_descriptor *)descriptor;
  if (!d) return dnn_refuse(CUDNN_STATUS_BAD_PARAM_NULL_POINTER, "the descriptor is NULL");
  if (d->finalized) return dnn_refuse(CUDNN_STATUS_BAD_PARAM, "the descriptor is finalized");
  if (!d->given) return dnn_refuse(CUDNN_STATUS_BAD_PARAM, "no attribute is set");
  for (size_t i = 0; i < SIM_COUNT(attributes); i++)
    if (attributes[i].owner == d->kind && attributes[i].required && !(d->given >> i & 1))
      return dnn_refuse(CUDNN_STATUS_BAD_PARAM, "%s is not set", attributes[i].text);
  cudnnStatus_t status = dnn_finalize(d);
  d->finalized = !status;
  return status;
}

/* Fills a descriptor that the caller created. */
static cudnnStatus_t hand_out(const dnn_descriptor *from, dnn_engine engine, dnn_descriptor *to,
                              cudnnBackendDescriptorType_t kind) {
  if (!to || to->kind != kind)
    return dnn_refuse(CUDNN_STATUS_BAD_PARAM, "results need descriptors that the caller created");
  *to = *from;
  to->kind = kind;
  to->as.graph.engine = engine;
  return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t get_results(const dnn_descriptor *d, int64_t room, int64_t *count,
                                 dnn_descriptor *const *out) {
  *count = 2 * (int64_t)DNN_ENGINES; /* Like cuDNN's, a count alone promises too much. */
  if (room == 0) return CUDNN_STATUS_SUCCESS;
  *count = dnn_has_engines(&d->as.graph) ? DNN_ENGINES : 0;
  if (*count > room) *count = room;
  cudnnStatus_t status = CUDNN_STATUS_SUCCESS;
  for (int64_t i = 0; i < *count && !status; i++)
    status = hand_out(d, (dnn_engine)i, out[i], KIND(ENGINECFG));
  return status;
}

static cudnnStatus_t get(const dnn_descriptor *d, int64_t room, int64_t *count, void *out) {
  dnn_engine engine = d->as.graph.engine;
  if (d->kind == KIND(ENGINEHEUR)) return get_results(d, room, count, (dnn_descriptor **)out);
  *count = d->kind != KIND(ENGINE) || engine == DNN_NONDETERMINISTIC || engine == DNN_TENSOR_CORE;
  if (room == 0 || *count == 0) return CUDNN_STATUS_SUCCESS;
  if (d->kind == KIND(ENGINECFG)) return hand_out(d, engine, *(dnn_descriptor **)out, KIND(ENGINE));
  if (d->kind == KIND(EXECUTION_PLAN))
    *(int64_t *)out = DNN_WORKSPACE;
  else if (engine == DNN_TENSOR_CORE)
    *(cudnnBackendNumericalNote_t *)out = CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
  else
    *(cudnnBackendNumericalNote_t *)out = CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t attributeName,
                                       cudnnBackendAttributeType_t attributeType,
                                       int64_t requestedElementCount, int64_t *elementCount,
                                       void *arrayOfElements) {
  static const attribute readable[] = {
      VALUE(ENGINEHEUR, RESULTS, false, as.graph, BACKEND_DESCRIPTOR, 0),
      VALUE(ENGINECFG, ENGINE, false, as.graph, BACKEND_DESCRIPTOR, 1),
      VALUE(ENGINE, NUMERICAL_NOTE, false, as.graph, NUMERICAL_NOTE, 0),
      VALUE(EXECUTION_PLAN, WORKSPACE_SIZE, false, as.graph, INT64, 1),
  };
  int64_t room = requestedElementCount, unwanted;
  if (sim_real_cudnn())
    return dnn_real_get(descriptor, attributeName, attributeType, room, elementCount,
                        arrayOfElements);
  const dnn_descriptor *d = (const dnn_descriptor *)descriptor;
  if (!d || room < 0 || (room && !arrayOfElements))
    return dnn_refuse(CUDNN_STATUS_BAD_PARAM_NULL_POINTER, "NULL given");
  if (!d->finalized) return dnn_refuse(CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED, "not finalized");
  for (const attribute *row = readable; row < readable + SIM_COUNT(readable); row++) {
    if (row->name != attributeName || row->owner != d->kind) continue;
    if (row->type != attributeType)
      return dnn_refuse(CUDNN_STATUS_BAD_PARAM_ATTRIBUTE_TYPE, "%s has another type", row->text);
    return get(d, room, elementCount ? elementCount : &unwanted, arrayOfElements);
  }
  sim_fail("attribute %d of descriptor type %d is wrong or not simulated", attributeName, d->kind);
}
