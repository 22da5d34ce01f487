/* cuDNN's backend API. Descriptors are plain data, and setting one on another copies it. */
#ifndef SIMULATOR_DNN_H
#define SIMULATOR_DNN_H

#include "numbers.h"
#include "simulator.h"

#include <cudnn_graph.h>

enum { DNN_RANK = 4, DNN_MAX_OPERATIONS = 32, DNN_MAX_BINDINGS = 32, DNN_WORKSPACE = 2048 };

/* In the order that the heuristics offer them. */
typedef enum {
  DNN_NONDETERMINISTIC,
  DNN_TENSOR_CORE,
  DNN_BROKEN,
  DNN_PLAIN,
  DNN_ENGINES
} dnn_engine;

struct cudnnContext {
  int device;
  cudaStream_t stream;
};

typedef struct {
  int64_t id, alignment; /* The alignment is 0 in an operand that was not set. */
  int64_t dims[DNN_RANK], strides[DNN_RANK];
  cudnnDataType_t type;
  bool is_virtual, by_value;
} dnn_tensor;

/* A convolution, pointwise, matmul or reduction descriptor. */
typedef struct {
  cudnnDataType_t compute;
  int mode;
  int64_t axis, spatial_dims, before[2], after[2], strides[2], dilations[2];
} dnn_settings;

/* The inputs are X and W, DY and W, or X and DY of a convolution; A and B of a matmul; and X, B and
 * T of the others. */
typedef struct {
  cudnnBackendDescriptorType_t kind;
  dnn_settings settings;
  dnn_tensor inputs[3], output;
  double alpha, alpha2, beta;
} dnn_operation;

/* An operation graph, and what heuristics, engines, their configurations and plans add to it. */
typedef struct {
  int64_t count;
  dnn_operation operations[DNN_MAX_OPERATIONS]; /* Once finalized, producers come first. */
  dnn_engine engine;
} dnn_graph;

typedef struct {
  int64_t id_count, pointer_count, ids[DNN_MAX_BINDINGS];
  void *pointers[DNN_MAX_BINDINGS], *workspace;
} dnn_pack;

typedef struct {
  cudnnBackendDescriptorType_t kind;
  bool finalized;
  uint64_t given; /* A bit for each attribute that was set, by its row in the table. */
  int device;     /* Of the handle that was set, or -1. */
  cudnnBackendHeurMode_t mode;
  union {
    dnn_tensor tensor;
    dnn_settings settings;
    dnn_operation operation;
    dnn_graph graph;
    dnn_pack pack;
  } as;
} dnn_descriptor;

/* Keeps the reason for cudnnGetLastErrorString, and returns `status`. */
__attribute__((format(printf, 2, 3))) cudnnStatus_t dnn_refuse(cudnnStatus_t status,
                                                               const char *format, ...);

/* dnn_checks.c: what descriptors must satisfy. */
sim_type dnn_type(cudnnDataType_t type);
int64_t dnn_elements(const dnn_tensor *tensor);
bool dnn_is_convolution(const dnn_operation *operation);
/* Which of a convolution's operands (inputs 0 and 1, output 2) has each role. */
typedef struct {
  int image, filter, response;
} dnn_roles;
dnn_roles dnn_roles_of(const dnn_operation *convolution);
/* Finds for each axis of a reshape's output the same axis of its input, if each has one. */
bool dnn_match_axes(const dnn_operation *reshape, int sources[DNN_RANK]);
cudnnStatus_t dnn_finalize(dnn_descriptor *descriptor);
bool dnn_has_engines(const dnn_graph *graph);

/* dnn_operations.c: computes `out`, which starts at zero. All arrays are packed by rows. */
void dnn_compute(const dnn_operation *operation, double *const inputs[3], double *out);
/* Where the element with that packed index lies under other strides. */
int64_t dnn_offset(const int64_t dims[DNN_RANK], const int64_t strides[DNN_RANK], int64_t index);

/* dnn_real.c: the same calls, passed on to the real library. */
cudnnStatus_t dnn_real_create(cudnnBackendDescriptorType_t kind, cudnnBackendDescriptor_t *out);
cudnnStatus_t dnn_real_destroy(cudnnBackendDescriptor_t descriptor);
cudnnStatus_t dnn_real_set(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                           cudnnBackendAttributeType_t type, int64_t count, const void *values);
cudnnStatus_t dnn_real_get(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                           cudnnBackendAttributeType_t type, int64_t room, int64_t *count,
                           void *values);
cudnnStatus_t dnn_real_finalize(cudnnBackendDescriptor_t descriptor);

#endif
