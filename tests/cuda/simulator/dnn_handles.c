/* cuDNN's handles, version and error messages. */
#include "dnn.h"
#include "streams.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

static _Thread_local char last_error[1024];

cudnnStatus_t dnn_refuse(cudnnStatus_t status, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return status;
}

void cudnnGetLastErrorString(char *message, size_t max_size) {
  snprintf(message, max_size, "%s", last_error);
  last_error[0] = '\0';
}

const char *cudnnGetErrorString(cudnnStatus_t status) {
  switch (CUDNN_STATUS_CATEGORY(status)) {
  case CUDNN_STATUS_SUCCESS:
    return "CUDNN_STATUS_SUCCESS";
  case CUDNN_STATUS_BAD_PARAM:
    return "CUDNN_STATUS_BAD_PARAM";
  case CUDNN_STATUS_NOT_SUPPORTED:
    return "CUDNN_STATUS_NOT_SUPPORTED";
  case CUDNN_STATUS_INTERNAL_ERROR:
    return "CUDNN_STATUS_INTERNAL_ERROR";
  case CUDNN_STATUS_EXECUTION_FAILED:
    return "CUDNN_STATUS_EXECUTION_FAILED";
  default:
    return "CUDNN_STATUS_NOT_INITIALIZED";
  }
}

size_t cudnnGetVersion(void) {
  return CUDNN_VERSION;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  if (sim_refuse_in_capture())
    return dnn_refuse(CUDNN_STATUS_INTERNAL_ERROR, "a handle cannot be made during a capture");
  *handle = sim_allocate(sizeof **handle);
  (*handle)->device = sim_device();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  if (handle) sim_check_device(handle->device, "a cuDNN handle");
  free(handle);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t streamId) {
  if (!handle) return dnn_refuse(CUDNN_STATUS_BAD_PARAM_NULL_POINTER, "the handle is NULL");
  sim_check_device(handle->device, "a cuDNN handle");
  sim_check_stream(streamId);
  handle->stream = streamId;
  return CUDNN_STATUS_SUCCESS;
}
