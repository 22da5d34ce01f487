/* What each of cuDNN's operations computes, on packed arrays of doubles. */
#include "dnn.h"

#include <math.h>

int64_t dnn_offset(const int64_t dims[DNN_RANK], const int64_t strides[DNN_RANK], int64_t index) {
  int64_t offset = 0;
  for (int axis = DNN_RANK - 1; axis >= 0; axis--) {
    offset += index % dims[axis] * strides[axis];
    index /= dims[axis];
  }
  return offset;
}

typedef struct {
  int64_t of[DNN_RANK];
} steps;

/* The strides of a packed array, with 0 along axes of size 1 so that they broadcast. */
static steps packed(const dnn_tensor *tensor) {
  steps strides;
  int64_t stride = 1;
  for (int axis = DNN_RANK - 1; axis >= 0; axis--) {
    strides.of[axis] = tensor->dims[axis] == 1 ? 0 : stride;
    stride *= tensor->dims[axis];
  }
  return strides;
}

/* The three convolutions visit the same triples of image, filter and response elements, and differ
 * in which of the three they accumulate. This visits those of one response element. */
static void convolve_at(const dnn_operation *op, double *const arrays[3], int64_t response) {
  const dnn_settings *s = &op->settings;
  const int64_t *dims[] = {op->inputs[0].dims, op->inputs[1].dims, op->output.dims};
  dnn_roles roles = dnn_roles_of(op);
  const int64_t *x = dims[roles.image], *w = dims[roles.filter], *y = dims[roles.response];
  int64_t column = response % y[3], row = response / y[3] % y[2];
  int64_t feature = response / (y[3] * y[2]) % y[1], sample = response / (y[3] * y[2] * y[1]);
  int64_t group = feature / (w[0] / (x[1] / w[1]));
  int64_t taps = w[2] * w[3];
  for (int64_t tap = 0; tap < taps; tap++) {
    int64_t top = row * s->strides[0] - s->before[0] + tap / w[3] * s->dilations[0];
    int64_t left = column * s->strides[1] - s->before[1] + tap % w[3] * s->dilations[1];
    if (top < 0 || top >= x[2] || left < 0 || left >= x[3]) continue;
    int64_t weight = s->mode == CUDNN_CROSS_CORRELATION ? tap : taps - 1 - tap;
    int64_t image = ((sample * x[1] + group * w[1]) * x[2] + top) * x[3] + left;
    double *at[3];
    int64_t step[3];
    at[roles.image] = arrays[roles.image] + image;
    step[roles.image] = x[2] * x[3];
    at[roles.filter] = arrays[roles.filter] + feature * w[1] * taps + weight;
    step[roles.filter] = taps;
    at[roles.response] = arrays[roles.response] + response;
    step[roles.response] = 0;
    for (int64_t channel = 0; channel < w[1]; channel++)
      at[2][channel * step[2]] += at[0][channel * step[0]] * at[1][channel * step[1]];
  }
}

static void convolve(const dnn_operation *op, double *const inputs[3], double *out) {
  double *arrays[] = {inputs[0], inputs[1], out};
  int response = dnn_roles_of(op).response;
  int64_t count = dnn_elements(response == 2 ? &op->output : &op->inputs[response]);
  for (int64_t i = 0; i < count; i++)
    convolve_at(op, arrays, i);
  for (int64_t i = 0; i < dnn_elements(&op->output); i++)
    out[i] *= op->alpha;
}

static void multiply(const dnn_operation *op, double *const inputs[3], double *out) {
  steps a = packed(&op->inputs[0]), b = packed(&op->inputs[1]);
  int64_t depth = op->inputs[0].dims[3], columns = op->output.dims[3];
  a.of[3] = b.of[2] = 0;
  for (int64_t i = 0; i < dnn_elements(&op->output); i++) {
    const double *row = inputs[0] + dnn_offset(op->output.dims, a.of, i);
    const double *column = inputs[1] + dnn_offset(op->output.dims, b.of, i);
    for (int64_t k = 0; k < depth; k++)
      out[i] += row[k] * column[k * columns];
  }
}

static double apply(int mode, double x, double b, double t) {
  switch (mode) {
  case CUDNN_POINTWISE_ADD:
    return x + b;
  case CUDNN_POINTWISE_SUB:
    return x - b;
  case CUDNN_POINTWISE_MUL:
    return x * b;
  case CUDNN_POINTWISE_DIV:
    return x / b;
  case CUDNN_POINTWISE_EXP:
    return exp(x);
  case CUDNN_POINTWISE_LOG:
    return log(x);
  case CUDNN_POINTWISE_CMP_GE:
    return x >= b;
  case CUDNN_POINTWISE_BINARY_SELECT:
    return t != 0 ? x : b;
  default:
    return x;
  }
}

static void map(const dnn_operation *op, double *const inputs[3], double *out) {
  steps strides[] = {packed(&op->inputs[0]), packed(&op->inputs[1]), packed(&op->inputs[2])};
  for (int64_t i = 0; i < dnn_elements(&op->output); i++) {
    double values[3] = {0};
    for (int input = 0; input < 3 && inputs[input]; input++)
      values[input] = inputs[input][dnn_offset(op->output.dims, strides[input].of, i)];
    out[i] = apply(op->settings.mode, op->alpha * values[0], op->alpha2 * values[1], values[2]);
  }
}

static void generate_index(const dnn_operation *op, double *out) {
  steps along = {{0}};
  along.of[op->settings.axis] = 1;
  for (int64_t i = 0; i < dnn_elements(&op->output); i++)
    out[i] = (double)dnn_offset(op->output.dims, along.of, i);
}

static void reduce(const dnn_operation *op, const double *in, double *out) {
  bool maximum = op->settings.mode == CUDNN_REDUCE_TENSOR_MAX;
  if (!maximum && op->settings.mode != CUDNN_REDUCE_TENSOR_ADD)
    sim_fail("reduction %d is not simulated", op->settings.mode);
  for (int64_t i = 0; maximum && i < dnn_elements(&op->output); i++)
    out[i] = -INFINITY;
  steps strides = packed(&op->output);
  for (int64_t i = 0; i < dnn_elements(&op->inputs[0]); i++) {
    double *total = out + dnn_offset(op->inputs[0].dims, strides.of, i);
    *total = maximum ? fmax(*total, in[i]) : *total + in[i];
  }
}

static void reshape(const dnn_operation *op, const double *in, double *out) {
  int sources[DNN_RANK];
  dnn_match_axes(op, sources);
  steps before = packed(&op->inputs[0]), after;
  for (int axis = 0; axis < DNN_RANK; axis++)
    after.of[axis] = before.of[sources[axis]];
  for (int64_t i = 0; i < dnn_elements(&op->output); i++)
    out[i] = in[dnn_offset(op->output.dims, after.of, i)];
}

void dnn_compute(const dnn_operation *operation, double *const inputs[3], double *out) {
  if (dnn_is_convolution(operation))
    convolve(operation, inputs, out);
  else if (operation->kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR)
    multiply(operation, inputs, out);
  else if (operation->kind == CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR)
    reduce(operation, inputs[0], out);
  else if (operation->kind == CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR)
    reshape(operation, inputs[0], out);
  else if (operation->settings.mode == CUDNN_POINTWISE_GEN_INDEX)
    generate_index(operation, out);
  else
    map(operation, inputs, out);
}
