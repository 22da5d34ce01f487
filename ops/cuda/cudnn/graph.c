/* Describing tensors and operations. plan.c turns the result into a step. */
#include "ops/cuda/cudnn/calls.h"

#include <xxhash.h>

enum { MOST_ALIGNMENT = 16 };

#define INTEGERS(name, count, values) {CUDNN_ATTR_##name, CUDNN_TYPE_INT64, count, values}
#define FLAG(name, value) {CUDNN_ATTR_##name, CUDNN_TYPE_BOOLEAN, 1, &(value)}
#define DATA_TYPE(name, value) {CUDNN_ATTR_##name, CUDNN_TYPE_DATA_TYPE, 1, &(value)}
#define PART(name, descriptor)                                                                     \
  {name, CUDNN_TYPE_BACKEND_DESCRIPTOR, (descriptor) != NULL, (const void *)&(descriptor)}

static const cudnnDataType_t fp32 = CUDNN_DATA_FLOAT;

static void add_to_hash(lk_dnn_graph *g, const lk_dnn_attribute *attribute) {
  /* The others that are used here are enums and floats. */
  size_t size = attribute->type == CUDNN_TYPE_INT64 ? sizeof(int64_t) : sizeof(int);
  if (attribute->type == CUDNN_TYPE_BOOLEAN) size = sizeof(bool);
  const void *values = attribute->values;
  int place = 0;
  if (attribute->type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    while (attribute->count && g->descriptors[place] != *(const cudnnBackendDescriptor_t *)values)
      place++;
    values = &place;
  }
  g->hash =
      XXH3_64bits_withSeed(values, (size_t)attribute->count * size, g->hash + attribute->name);
}

static cudnnBackendDescriptor_t describe(lk_dnn_graph *g, cudnnBackendDescriptorType_t type,
                                         size_t count, const lk_dnn_attribute *attributes) {
  if (g->status != LK_OK) return NULL;
  for (size_t i = 0; i < count; i++)
    add_to_hash(g, &attributes[i]);
  cudnnBackendDescriptor_t *out = &g->descriptors[g->descriptor_count++];
  g->status = lk_dnn_describe(type, count, attributes, out);
  return *out;
}

static void add_operation(lk_dnn_graph *g, cudnnBackendDescriptorType_t type, size_t count,
                          const lk_dnn_attribute *attributes) {
  g->operations[g->operation_count++] = describe(g, type, count, attributes);
}

/* ---- Values ---- */

typedef enum value_kind { STORED, BY_VALUE, VIRTUAL } value_kind;

static lk_dnn_value add_value(lk_dnn_graph *g, const lk_cuda_tensor *tensor, int64_t id,
                              value_kind kind) {
  static const cudnnDataType_t types[LK_DTYPE_COUNT] = {[LK_F32] = CUDNN_DATA_FLOAT,
                                                        [LK_F16] = CUDNN_DATA_HALF,
                                                        [LK_BF16] = CUDNN_DATA_BFLOAT16,
                                                        [LK_I32] = CUDNN_DATA_INT32,
                                                        [LK_BOOL] = CUDNN_DATA_BOOLEAN};
  int64_t alignment =
      kind == STORED ? (int64_t)LK_MIN(tensor->alignment, MOST_ALIGNMENT) : MOST_ALIGNMENT;
  bool is_virtual = kind == VIRTUAL;
  bool is_by_value = kind == BY_VALUE;
  const lk_dnn_attribute attributes[] = {
      DATA_TYPE(TENSOR_DATA_TYPE, types[tensor->type.dtype]),
      INTEGERS(TENSOR_DIMENSIONS, LK_DNN_RANK, tensor->type.shape.dims),
      INTEGERS(TENSOR_STRIDES, LK_DNN_RANK, tensor->view.strides),
      INTEGERS(TENSOR_UNIQUE_ID, 1, &id),
      INTEGERS(TENSOR_BYTE_ALIGNMENT, 1, &alignment),
      FLAG(TENSOR_IS_VIRTUAL, is_virtual),
      FLAG(TENSOR_IS_BY_VALUE, is_by_value),
  };
  return (lk_dnn_value){
      describe(g, CUDNN_BACKEND_TENSOR_DESCRIPTOR, LK_COUNT(attributes), attributes),
      tensor->type.shape};
}

lk_dnn_value lk_dnn_tensor(lk_dnn_graph *g, lk_cuda_tensor tensor) {
  g->tensors[g->tensor_count++] = tensor;
  return add_value(g, &tensor, g->tensor_count, STORED);
}

lk_dnn_value lk_dnn_scalar(lk_dnn_graph *g, float value) {
  lk_cuda_tensor scalar = {{LK_F32, LK_SHAPE(1, 1, 1, 1)}, {0, {1, 1, 1, 1}}};
  g->scalars[g->scalar_count] = value;
  return add_value(g, &scalar, LK_DNN_FIRST_SCALAR_ID + g->scalar_count++, BY_VALUE);
}

lk_dnn_value lk_dnn_virtual(lk_dnn_graph *g, lk_dtype dtype, lk_shape shape, lk_view view) {
  return add_value(g, &(lk_cuda_tensor){{dtype, shape}, view},
                   LK_DNN_FIRST_VIRTUAL_ID + g->virtual_count++, VIRTUAL);
}

/* ---- Operations ---- */

void lk_dnn_convolution(lk_dnn_graph *g, lk_dnn_wanted wanted, const lk_window *window,
                        lk_dnn_value x, lk_dnn_value filter, lk_dnn_value y) {
#define NAMES(kind, x, filter, y)                                                                  \
  {CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_ALPHA,                                                \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_BETA,                                                 \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_CONV_DESC,                                            \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_##x,                                                  \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_##filter,                                             \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##kind##_##y}
  static const struct {
    cudnnBackendAttributeName_t alpha, beta, settings, x, filter, y;
  } names[] = {NAMES(FORWARD, X, W, Y), NAMES(BWD_DATA, DX, W, DY), NAMES(BWD_FILTER, X, DW, DY)};
#undef NAMES
  static const cudnnBackendDescriptorType_t types[] = {
      CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
      CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
      CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR};
  const int64_t axes = 2;
  const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
  const lk_dnn_attribute geometry[] = {
      DATA_TYPE(CONVOLUTION_COMP_TYPE, fp32),
      {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, 1, &mode},
      INTEGERS(CONVOLUTION_SPATIAL_DIMS, 1, &axes),
      INTEGERS(CONVOLUTION_PRE_PADDINGS, axes, window->pad_before),
      INTEGERS(CONVOLUTION_POST_PADDINGS, axes, window->pad_after),
      INTEGERS(CONVOLUTION_DILATIONS, axes, window->dilation),
      INTEGERS(CONVOLUTION_FILTER_STRIDES, axes, window->stride),
  };
  cudnnBackendDescriptor_t settings =
      describe(g, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, LK_COUNT(geometry), geometry);
  const float alpha = 1;
  const float beta = 0;
  const lk_dnn_attribute attributes[] = {
      PART(names[wanted].x, x.descriptor),
      PART(names[wanted].filter, filter.descriptor),
      PART(names[wanted].y, y.descriptor),
      PART(names[wanted].settings, settings),
      {names[wanted].alpha, CUDNN_TYPE_FLOAT, 1, &alpha},
      {names[wanted].beta, CUDNN_TYPE_FLOAT, 1, &beta},
  };
  add_operation(g, types[wanted], LK_COUNT(attributes), attributes);
}

void lk_dnn_pointwise(lk_dnn_graph *g, cudnnPointwiseMode_t mode, int64_t axis, int count,
                      const lk_dnn_value *operands, lk_dnn_value y) {
  cudnnDataType_t arithmetic = mode == CUDNN_POINTWISE_CMP_GE ? CUDNN_DATA_BOOLEAN : fp32;
  const lk_dnn_attribute formula[] = {
      {CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, 1, &mode},
      DATA_TYPE(POINTWISE_MATH_PREC, arithmetic),
      INTEGERS(POINTWISE_AXIS, mode == CUDNN_POINTWISE_GEN_INDEX, &axis),
  };
  cudnnBackendDescriptor_t settings =
      describe(g, CUDNN_BACKEND_POINTWISE_DESCRIPTOR, LK_COUNT(formula), formula);
  cudnnBackendDescriptor_t inputs[3] = {NULL};
  for (int i = 0; i < count; i++)
    inputs[i] = operands[i].descriptor;
  const lk_dnn_attribute attributes[] = {
      PART(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, settings),
      PART(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, inputs[0]),
      PART(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, inputs[1]),
      PART(CUDNN_ATTR_OPERATION_POINTWISE_TDESC, inputs[2]),
      PART(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y.descriptor),
  };
  add_operation(g, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, LK_COUNT(attributes), attributes);
}

void lk_dnn_matmul(lk_dnn_graph *g, lk_dnn_value a, lk_dnn_value b, lk_dnn_value c) {
  const lk_dnn_attribute arithmetic = DATA_TYPE(MATMUL_COMP_TYPE, fp32);
  cudnnBackendDescriptor_t settings = describe(g, CUDNN_BACKEND_MATMUL_DESCRIPTOR, 1, &arithmetic);
  const lk_dnn_attribute attributes[] = {
      PART(CUDNN_ATTR_OPERATION_MATMUL_DESC, settings),
      PART(CUDNN_ATTR_OPERATION_MATMUL_ADESC, a.descriptor),
      PART(CUDNN_ATTR_OPERATION_MATMUL_BDESC, b.descriptor),
      PART(CUDNN_ATTR_OPERATION_MATMUL_CDESC, c.descriptor),
  };
  add_operation(g, CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR, LK_COUNT(attributes), attributes);
}

void lk_dnn_reduce(lk_dnn_graph *g, cudnnReduceTensorOp_t operation, lk_dnn_value x,
                   lk_dnn_value y) {
  const lk_dnn_attribute reduction[] = {
      {CUDNN_ATTR_REDUCTION_OPERATOR, CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, 1, &operation},
      DATA_TYPE(REDUCTION_COMP_TYPE, fp32),
  };
  cudnnBackendDescriptor_t settings =
      describe(g, CUDNN_BACKEND_REDUCTION_DESCRIPTOR, LK_COUNT(reduction), reduction);
  const lk_dnn_attribute attributes[] = {
      PART(CUDNN_ATTR_OPERATION_REDUCTION_DESC, settings),
      PART(CUDNN_ATTR_OPERATION_REDUCTION_XDESC, x.descriptor),
      PART(CUDNN_ATTR_OPERATION_REDUCTION_YDESC, y.descriptor),
  };
  add_operation(g, CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR, LK_COUNT(attributes), attributes);
}

void lk_dnn_reshape(lk_dnn_graph *g, lk_dnn_value x, lk_dnn_value y) {
  const lk_dnn_attribute attributes[] = {
      PART(CUDNN_ATTR_OPERATION_RESHAPE_XDESC, x.descriptor),
      PART(CUDNN_ATTR_OPERATION_RESHAPE_YDESC, y.descriptor),
  };
  add_operation(g, CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR, LK_COUNT(attributes), attributes);
}
