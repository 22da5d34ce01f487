/* What cuDNN requires of a descriptor to finalize it, and of a graph to offer engines. */
#include "dnn.h"

#include <string.h>

static cudnnStatus_t require(bool holds, const char *complaint) {
  return holds ? CUDNN_STATUS_SUCCESS : dnn_refuse(CUDNN_STATUS_BAD_PARAM, "%s", complaint);
}

sim_type dnn_type(cudnnDataType_t type) {
  if (type == CUDNN_DATA_DOUBLE) return SIM_F64;
  if (type == CUDNN_DATA_FLOAT) return SIM_F32;
  if (type == CUDNN_DATA_HALF) return SIM_F16;
  if (type == CUDNN_DATA_BFLOAT16) return SIM_BF16;
  if (type == CUDNN_DATA_INT32) return SIM_I32;
  if (type == CUDNN_DATA_BOOLEAN) return SIM_U8;
  sim_fail("cuDNN's type %d is not simulated", type);
}

int64_t dnn_elements(const dnn_tensor *tensor) {
  return tensor->dims[0] * tensor->dims[1] * tensor->dims[2] * tensor->dims[3];
}

bool dnn_is_convolution(const dnn_operation *operation) {
  return operation->settings.spatial_dims != 0;
}

dnn_roles dnn_roles_of(const dnn_operation *convolution) {
  if (convolution->kind == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
    return (dnn_roles){.image = 0, .filter = 1, .response = 2};
  if (convolution->kind == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR)
    return (dnn_roles){.response = 0, .filter = 1, .image = 2};
  return (dnn_roles){.image = 0, .response = 1, .filter = 2};
}

static cudnnStatus_t check_tensor(const dnn_tensor *t) {
  for (int axis = 0; axis < DNN_RANK; axis++)
    if (t->dims[axis] < 1 || t->strides[axis] < 1)
      return require(false, "a tensor's dimensions and strides must be positive");
  if (t->alignment < (int64_t)sim_size(dnn_type(t->type)) || (t->alignment & (t->alignment - 1)))
    return require(false, "a tensor's alignment must be a power of two, and hold an element");
  return require(!t->by_value || (!t->is_virtual && dnn_elements(t) == 1),
                 "a tensor passed by value must be a real scalar");
}

static cudnnStatus_t check_window(const dnn_settings *s) {
  bool valid = s->spatial_dims == 2;
  for (int i = 0; i < 2; i++)
    valid &= s->before[i] >= 0 && s->after[i] >= 0 && s->strides[i] > 0 && s->dilations[i] > 0;
  return require(valid, "a convolution's rank, padding, stride or dilation is out of range");
}

static cudnnStatus_t check_convolution(const dnn_operation *op) {
  const dnn_settings *s = &op->settings;
  const int64_t *dims[] = {op->inputs[0].dims, op->inputs[1].dims, op->output.dims};
  dnn_roles roles = dnn_roles_of(op);
  const int64_t *x = dims[roles.image], *w = dims[roles.filter], *y = dims[roles.response];
  if (x[0] != y[0] || y[1] != w[0] || x[1] % w[1] || w[0] % (x[1] / w[1]))
    return require(false, "a convolution's batch or channel counts disagree");
  for (int i = 0; i < 2; i++) {
    int64_t room = x[2 + i] + s->before[i] + s->after[i] - (w[2 + i] - 1) * s->dilations[i] - 1;
    if (room < 0 || y[2 + i] != room / s->strides[i] + 1)
      return require(false, "a convolution's output has the wrong size");
  }
  return CUDNN_STATUS_SUCCESS;
}

/* Whether each of the first `axes` of `small` is 1 or as in `large`. */
static bool broadcasts(const dnn_tensor *small, const dnn_tensor *large, int axes) {
  for (int axis = 0; axis < axes; axis++)
    if (small->dims[axis] != 1 && small->dims[axis] != large->dims[axis]) return false;
  return true;
}

static cudnnStatus_t check_matmul(const dnn_operation *op) {
  const dnn_tensor *a = &op->inputs[0], *b = &op->inputs[1], *c = &op->output;
  return require(broadcasts(a, c, 2) && broadcasts(b, c, 2) && a->dims[3] == b->dims[2] &&
                     a->dims[2] == c->dims[2] && b->dims[3] == c->dims[3],
                 "a matmul's shapes disagree");
}

static int arity(int mode) {
  switch (mode) {
  case CUDNN_POINTWISE_EXP:
  case CUDNN_POINTWISE_LOG:
  case CUDNN_POINTWISE_IDENTITY:
  case CUDNN_POINTWISE_GEN_INDEX:
    return 1;
  case CUDNN_POINTWISE_ADD:
  case CUDNN_POINTWISE_SUB:
  case CUDNN_POINTWISE_MUL:
  case CUDNN_POINTWISE_DIV:
  case CUDNN_POINTWISE_CMP_GE:
    return 2;
  case CUDNN_POINTWISE_BINARY_SELECT:
    return 3;
  default:
    sim_fail("pointwise mode %d is not simulated", mode);
  }
}

static cudnnStatus_t check_pointwise(const dnn_operation *op) {
  const dnn_settings *s = &op->settings;
  for (int i = 0; i < 3; i++) {
    bool given = op->inputs[i].alignment != 0;
    if (given != (i < arity(s->mode)))
      return require(false, "a pointwise operation has the wrong number of inputs");
    if (given && !broadcasts(&op->inputs[i], &op->output, DNN_RANK))
      return require(false, "a pointwise input does not broadcast to the output");
  }
  return require(s->mode != CUDNN_POINTWISE_GEN_INDEX || (s->axis >= 0 && s->axis < DNN_RANK),
                 "GEN_INDEX needs an axis");
}

/* A reshape is a view: the same memory under other dimensions and strides. Attention only ever
 * transposes with it, so each axis reappears with its size and its stride. */
bool dnn_match_axes(const dnn_operation *reshape, int sources[DNN_RANK]) {
  const dnn_tensor *x = &reshape->inputs[0], *y = &reshape->output;
  bool used[DNN_RANK] = {false};
  for (int axis = 0; axis < DNN_RANK; axis++) {
    int source = 0;
    for (; source < DNN_RANK; source++) {
      bool same_stride = y->dims[axis] == 1 || x->strides[source] == y->strides[axis];
      if (!used[source] && x->dims[source] == y->dims[axis] && same_stride) break;
    }
    if (source == DNN_RANK) return false;
    used[source] = true;
    sources[axis] = source;
  }
  return true;
}

static bool same_tensor(const dnn_tensor *a, const dnn_tensor *b) {
  return a->type == b->type && a->is_virtual == b->is_virtual && a->by_value == b->by_value &&
         memcmp(a->dims, b->dims, sizeof a->dims) == 0 &&
         memcmp(a->strides, b->strides, sizeof a->strides) == 0;
}

/* The graph's operands, four to an operation. */
static const dnn_tensor *operand(const dnn_graph *graph, int64_t index) {
  const dnn_operation *op = &graph->operations[index / 4];
  return index % 4 == 3 ? &op->output : &op->inputs[index % 4];
}

/* The first operation from `first` on that writes the tensor, or -1. */
static int64_t producer(const dnn_graph *graph, int64_t first, const dnn_tensor *tensor) {
  for (int64_t i = first; tensor->alignment && i < graph->count; i++)
    if (graph->operations[i].output.id == tensor->id) return i;
  return -1;
}

static cudnnStatus_t check_ids(const dnn_graph *graph) {
  for (int64_t i = 0; i < 4 * graph->count; i++) {
    const dnn_tensor *t = operand(graph, i);
    if (!t->alignment) continue;
    if (t->is_virtual && producer(graph, 0, t) < 0)
      return require(false, "no operation writes a virtual tensor");
    if (i % 4 == 3 && (t->by_value || producer(graph, 0, t) != i / 4))
      return require(false, "a tensor is written twice, or is passed by value and written");
    for (int64_t j = 0; j < i; j++) {
      const dnn_tensor *other = operand(graph, j);
      if (other->alignment && other->id == t->id && !same_tensor(t, other))
        return require(false, "two different tensors have one id");
    }
  }
  return CUDNN_STATUS_SUCCESS;
}

static bool inputs_ready(const dnn_graph *graph, int64_t sorted, const dnn_operation *op) {
  for (int i = 0; i < 3; i++)
    if (producer(graph, sorted, &op->inputs[i]) >= 0) return false;
  return true;
}

static cudnnStatus_t sort_operations(dnn_graph *graph) {
  dnn_operation *ops = graph->operations;
  for (int64_t sorted = 0; sorted < graph->count; sorted++) {
    int64_t next = sorted;
    while (next < graph->count && !inputs_ready(graph, sorted, &ops[next]))
      next++;
    if (next == graph->count) return require(false, "the graph has a cycle");
    dnn_operation ready = ops[next];
    ops[next] = ops[sorted];
    ops[sorted] = ready;
  }
  return CUDNN_STATUS_SUCCESS;
}

static cudnnStatus_t check_pack(const dnn_pack *pack) {
  for (int64_t i = 0; i < pack->id_count; i++)
    for (int64_t j = 0; j < i; j++)
      if (pack->ids[i] == pack->ids[j]) return require(false, "a pack has an id twice");
  return require(pack->id_count == pack->pointer_count, "a pack needs one pointer for each id");
}

cudnnStatus_t dnn_finalize(dnn_descriptor *descriptor) {
  const dnn_operation *op = &descriptor->as.operation;
  int sources[DNN_RANK];
  switch (descriptor->kind) {
  case CUDNN_BACKEND_TENSOR_DESCRIPTOR:
    return check_tensor(&descriptor->as.tensor);
  case CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR:
    return check_window(&descriptor->as.settings);
  case CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR:
  case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR:
  case CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR:
    return check_convolution(op);
  case CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR:
    return check_matmul(op);
  case CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR:
    return check_pointwise(op);
  case CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR:
    return require(broadcasts(&op->output, &op->inputs[0], DNN_RANK),
                   "a reduction's shapes differ");
  case CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR:
    return require(dnn_match_axes(op, sources), "a reshape must permute dimensions with strides");
  case CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR: {
    cudnnStatus_t status = check_ids(&descriptor->as.graph);
    return status ? status : sort_operations(&descriptor->as.graph);
  }
  case CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR:
    if (descriptor->as.graph.engine == DNN_BROKEN)
      return dnn_refuse(CUDNN_STATUS_NOT_SUPPORTED, "this engine never yields a plan");
    if (descriptor->device < 0) descriptor->device = sim_device();
    return CUDNN_STATUS_SUCCESS;
  case CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR:
    return check_pack(&descriptor->as.pack);
  default:
    return CUDNN_STATUS_SUCCESS;
  }
}

static bool supports_convolution(const dnn_operation *op) {
  cudnnDataType_t type = op->output.type;
  cudnnDataType_t compute = type == CUDNN_DATA_DOUBLE ? type : CUDNN_DATA_FLOAT;
  return op->inputs[0].type == type && op->inputs[1].type == type &&
         op->settings.compute == compute;
}

/* Matmuls are only found in attention, whose inputs have 16 bits and heads of 8, 16, ... 128. */
static bool supports_matmul(const dnn_operation *op) {
  const dnn_tensor *a = &op->inputs[0], *b = &op->inputs[1];
  for (int i = 0; i < 2; i++)
    if (!op->inputs[i].is_virtual && sim_size(dnn_type(op->inputs[i].type)) != 2) return false;
  if (op->settings.compute != CUDNN_DATA_FLOAT) return false;
  if (a->is_virtual || b->is_virtual) return true;
  return a->type == b->type && a->dims[3] % 8 == 0 && a->dims[3] <= 128 && a->strides[3] == 1 &&
         b->strides[2] == 1;
}

bool dnn_has_engines(const dnn_graph *graph) {
  for (int64_t i = 0; i < graph->count; i++) {
    const dnn_operation *op = &graph->operations[i];
    if (dnn_is_convolution(op) && !supports_convolution(op)) return false;
    if (op->kind == CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR && !supports_matmul(op)) return false;
  }
  return true;
}
